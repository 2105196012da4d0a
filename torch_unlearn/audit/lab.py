"""What the experiments work on: a run's surviving examples, its sampler, and simulated fits. No erased one is read."""

import dataclasses
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Protocol

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from tqdm import tqdm

from torch_unlearn.core import fixed
from torch_unlearn.core.classifier import CoreSetClassifier
from torch_unlearn.core.describe import describe
from torch_unlearn.core.heads import Head
from torch_unlearn.core.ids import Id, id_order, keys
from torch_unlearn.core.pool import Pool
from torch_unlearn.core.samplers.general_bbq import GeneralBBQ
from torch_unlearn.core.samplers.sampler import Sampler, query, resolve
from torch_unlearn.data.classes import Classes, Numbering
from torch_unlearn.data.encoders import eval_mode
from torch_unlearn.data.keys import places
from torch_unlearn.data.source import Source
from torch_unlearn.errors import UnlearningError
from torch_unlearn.files import tracking
from torch_unlearn.files.record import DIGEST_SIZE, NO_EXAMPLES, Manifest, RunRecord
from torch_unlearn.ledger.ledger import Ledger
from torch_unlearn.lightning import _compat
from torch_unlearn.lightning.callback import sampling_of
from torch_unlearn.lightning.run import Run
from torch_unlearn.lightning.selection import HeldOut
from torch_unlearn.requests.probe import ProbeLearner
from torch_unlearn.requests.protocols import CoreRows

# Places in the pool. Those of a core or a request are in ascending order.
Positions = NDArray[np.int64]
# People by their numbers in `Lab.owners`.
People = NDArray[np.int64]


class Simulation(Protocol):
    """A way to train the audited model on any core. It holds one model at a time.

    Scores are (examples, classes) tensors on the CPU.

    Attributes:
        steps: The shares of deletions at which accuracy is measured. They are fewer where a fit is dear.
        rounds: How often the attack is repeated by default.
    """

    @property
    def steps(self) -> tuple[float, ...]: ...

    @property
    def rounds(self) -> int: ...

    def train(self, core: Positions) -> None:
        """Start again, on these examples alone."""

    def erase(self, request: Positions) -> None:
        """Erase examples as the library does. Most may be outside the core."""

    def scores(self, positions: Positions) -> Tensor:
        """The scores of examples in the pool."""

    def test(self) -> tuple[Tensor, Tensor]:
        """The scores and labels of the test or validation set."""


@dataclass(frozen=True)
class Lab:
    """The data and the training procedure that erasures are simulated on.

    Every simulated request names a *person*: a subject or, where the pool has no subjects, a single example.

    Attributes:
        pool: The surviving examples.
        sampler: The run's sampler. It is resolved, so every simulated core has the budget of the real one.
        simulation: Trains the model.
        progress: Whether the experiments show progress bars.
    """

    pool: Pool
    sampler: Sampler
    simulation: Simulation
    progress: bool = False

    @cached_property
    def examples(self) -> Positions:
        """The positions of all examples."""
        return np.arange(len(self.pool))

    @cached_property
    def labels(self) -> NDArray[np.int64]:
        """The class number of each example."""
        return self.pool.labels.cpu().numpy()

    @cached_property
    def owners(self) -> People:
        """The person of each example. People are numbered from 0 in the order of their first examples."""
        names = keys(self.pool.ids if self.pool.subjects is None else self.pool.subjects)
        numbers = {name: number for number, name in enumerate(dict.fromkeys(names))}
        return np.array([numbers[name] for name in names], dtype=np.int64)

    @cached_property
    def fresh_core(self) -> Positions:
        """The core of a first fit on the whole pool."""
        return self.select(self.examples)

    def people_in(self, positions: Positions) -> People:
        """The people who own any of these examples, in ascending order."""
        return np.unique(self.owners[positions])

    def people_outside(self, positions: Positions) -> People:
        """The people who own none of these examples, in ascending order."""
        return np.setdiff1d(self.owners, self.owners[positions])

    def examples_of(self, people: People) -> Positions:
        """All examples of these people."""
        return np.flatnonzero(np.isin(self.owners, people))

    def without(self, people: People) -> Positions:
        """The examples of everyone else."""
        return np.flatnonzero(~np.isin(self.owners, people))

    def select(self, present: Positions, sampler: Sampler | None = None) -> Positions:
        """The core that the run's sampler, or another, selects from a dataset of these examples alone."""
        if not len(present):
            return present
        smaller = self.pool.part(present)
        return present[query(self.sampler if sampler is None else sampler, smaller).cpu().numpy()]

    def progress_bar(self, description: str, steps: int) -> tqdm:
        """A bar on standard error for one experiment."""
        return tqdm(desc=description, total=steps, unit="step", disable=not self.progress, leave=False)


_BLOCK = 4096


def _keeping(everyone: RunRecord, core: Positions) -> RunRecord:
    return everyone.keeping(np.isin(np.arange(len(everyone.manifest.ids)), core))


class ProbeSimulation:
    """A LinearProbe's head, on rows that were embedded once. `held_out` is the test set's rows and labels."""

    steps, rounds = (0.1, 0.2, 0.3, 0.4, 0.5, 0.6, 0.7, 0.8), 3

    def __init__(
        self, pool: Pool, classes: int, held_out: tuple[Tensor, Tensor] | None = None, head: Head | None = None
    ) -> None:
        self.pool, self.classes, self.held_out = pool, classes, held_out
        unread = np.zeros((len(pool), DIGEST_SIZE), np.uint8)
        manifest = Manifest(pool.ids, None, unread, pool.labels.cpu().numpy(), unread, None, {})
        self.everyone = RunRecord(manifest, "", 0, 0, len(pool), "", False, False, True, 0, classes)
        self.learner = ProbeLearner(CoreSetClassifier(head=head).to(pool.device), self.everyone, device=pool.device)
        self._core: Positions = np.arange(0)

    def train(self, core: Positions) -> None:
        self._core = core
        self.learner.refit(
            _keeping(self.everyone, core), CoreRows(self.pool.take(torch.from_numpy(core)), self.classes)
        )

    def erase(self, request: Positions) -> None:
        self._core = np.setdiff1d(self._core, request)
        self.learner.refit(_keeping(self.everyone, self._core))

    def scores(self, positions: Positions) -> Tensor:
        return torch.cat([self._score(self.pool.take(part)) for part in torch.from_numpy(positions).split(_BLOCK)])

    def test(self) -> tuple[Tensor, Tensor]:
        assert self.held_out is not None
        rows, labels = self.held_out
        return torch.cat([self._score(block) for block in rows.split(_BLOCK)]), labels

    def _score(self, rows: Tensor) -> Tensor:
        scores: Tensor = self.learner.head(fixed.dequantize(rows))
        return scores.cpu()


class NetworkSimulation:
    """The run's fit, repeated on other cores.

    Args:
        everyone: A record that lists the whole pool as its core.
        held_out: The test set, and the indices in it that are not erased.
    """

    steps, rounds = (0.4, 0.8), 1

    def __init__(self, run: Run, everyone: RunRecord, held_out: HeldOut | None) -> None:
        self.run, self.everyone, self.held_out = run, everyone, held_out
        self._core: Positions | None = None

    def train(self, core: Positions) -> None:
        if self._core is None or not np.array_equal(core, self._core):
            self.run.refit(_keeping(self.everyone, core))
            self._core = core

    def erase(self, request: Positions) -> None:
        assert self._core is not None
        self.train(np.setdiff1d(self._core, request))

    def scores(self, positions: Positions) -> Tensor:
        source, ids = self.run.sets.source, self.everyone.manifest.ids
        return self._predict(source, source.indices_of([ids[position] for position in positions.tolist()]))[0]

    def test(self) -> tuple[Tensor, Tensor]:
        assert self.held_out is not None
        return self._predict(self.held_out.source, self.held_out.indices)

    def _predict(self, source: Source, indices: Sequence[int]) -> tuple[Tensor, Tensor]:
        model, sets, trainer = self.run.model, self.run.sets, self.run.trainer
        batches = sets.batches(source, indices, self.everyone.manifest.classes)
        scores, labels = [], []
        trainer.strategy.model_to_device()
        with eval_mode(model), torch.no_grad(), trainer.precision_plugin.forward_context():
            for start in range(0, len(indices), sets.batch_size):
                batch = batches.__getitems__(list(range(start, min(start + sets.batch_size, len(indices)))))
                batch = _compat.before_transfer(model, trainer.precision_plugin.convert_input(batch))
                batch = trainer.strategy.batch_to_device(batch)
                inputs, label = (batch[place] for place in places(batch, *source.rows.keys))
                is_one_hot = label.numel() > len(label)
                labels.append((label.argmax(1) if is_one_hot else label.reshape(-1)).long().cpu())
                scores.append(self._forward(inputs, len(label)))
        is_labelled = torch.cat(labels) >= 0
        return torch.cat(scores)[is_labelled], torch.cat(labels)[is_labelled]

    def _forward(self, inputs: Any, count: int) -> Tensor:
        model, classes = self.run.model, int(self.everyone.manifest.labels.max()) + 1
        need = f"The audit needs {type(model).__name__}.forward to turn a batch of inputs into a score for each class"
        try:
            scores = model(inputs)
        except (NotImplementedError, TypeError) as error:
            raise UnlearningError(f"{need}, but it raised {error!r}. Give the model such a forward.") from error
        scores = getattr(scores, "logits", scores)
        if not isinstance(scores, Tensor):
            raise UnlearningError(f"{need}, but it returned a {type(scores).__name__}. Return the scores alone.")
        if classes <= 2 and scores.shape in ((count,), (count, 1)):
            # One logit stands for two classes.
            scores = torch.nn.functional.pad(scores.reshape(count, 1), (1, 0))
        if scores.ndim != 2 or len(scores) != count or scores.shape[1] < classes:
            raise UnlearningError(f"{need}, of shape ({count}, {classes}), but got {tuple(scores.shape)}. Mend it.")
        if not scores.amax(1).isfinite().all():
            raise UnlearningError(f"{need}, but a retrained model gave NaN or infinity. Make its training stable.")
        return scores.float().cpu()


_FEWEST_SURVIVORS = 10


@dataclass(frozen=True)
class Survivors:
    """What is left of a run's data.

    Attributes:
        lab: The surviving examples, with the run's sampler and model.
        core: The checkpoint's core.
        names: For every class, its name or None.
        tested_on: The name of the set that the simulation tests on, or None without one.
    """

    lab: Lab
    core: Positions
    names: Classes
    tested_on: str | None


def read_survivors(run: Run, ledger: Ledger, progress: bool) -> Survivors:
    """Embed the examples that were not erased, and set up the run's sampler and model to simulate on them."""
    source, record, selector = run.sets.source, run.record, dataclasses.replace(run.selector(), progress=progress)
    indices, owners = _indices(run, ledger), source.dataset_ids.subjects
    sampler = _frozen_sampler(run, len(indices), owners and [owners[index] for index in indices])
    pool, manifest, classes, count = selector.labelled(selector.read(source, indices, lambda _: record))
    count, held_out = max(count, record.num_classes), selector.held_out(("test", "val"), run.usable)
    tested_on = held_out.name if held_out else None
    simulation: Simulation
    if selector.head is None:
        everyone = dataclasses.replace(record, manifest=manifest, validation=NO_EXAMPLES)
        simulation = NetworkSimulation(run, everyone, held_out)
    elif held_out is None or manifest.labels.ndim == 2:
        simulation = ProbeSimulation(pool, count, head=selector.head)
    else:
        test = selector.embed(held_out.source, held_out.indices).labelled(Numbering(classes))
        if (test[1] >= count).any():
            raise UnlearningError(f"A label of the {tested_on} is out of range: classes are numbered 0 to {count - 1}.")
        simulation = ProbeSimulation(pool, count, test, selector.head)
    places = {key: place for place, key in enumerate(keys(pool.ids))}
    core = np.array([places[key] for key in keys(record.manifest.ids)], dtype=np.int64)
    lab = Lab(pool, sampler, simulation, progress)
    return Survivors(lab, core, [*(classes or ()), *[None] * count][:count], tested_on)


def _indices(run: Run, ledger: Ledger) -> list[int]:
    """The indices of the surviving examples, in the order of their ids."""
    source, record = run.sets.source, run.record
    # In a dataset that has shifted, an erased example may stand at a surviving index, so this comes before any read.
    size, now = tracking.dataset_of(ledger, record).size, source.dataset_ids
    if now.positional and (not record.positional or size not in (None, len(now.ids))):
        raise UnlearningError(
            f"This dataset's ids are the positions of its {len(now.ids):,} examples, and the run's are not. Pass `ids` "
            "that give each example the id or the index that it had."
        )
    if source.dataset_ids.subjects is None and record.manifest.subjects is not None:
        raise UnlearningError("The run has subjects and this dataset has none. Pass `subjects` to the DataModule.")
    source.check_core(record.manifest)
    # A core example may be the surviving copy of an erased one.
    usable = {*run.usable(source), *source.indices_of(record.manifest.ids)}
    if len(usable) < _FEWEST_SURVIVORS:
        raise UnlearningError(
            f"Only {len(usable)} examples have not been erased, and the audit simulates on at least "
            f"{_FEWEST_SURVIVORS}. Use verify_checkpoint, which needs none."
        )
    return [index for index in id_order(source.dataset_ids.ids) if index in usable]


def _frozen_sampler(run: Run, count: int, subjects: list[Id] | None) -> Sampler:
    """The callback's sampler with the settings that the run froze, such as its budget as a count."""
    sampler: Any = resolve(sampling_of(run.trainer).sampler, count, subjects)
    recorded = run.record.manifest.sampler
    if isinstance(sampler, GeneralBBQ) and sampler.sizes_itself:
        sampler = dataclasses.replace(sampler, budget=recorded.get("budget"), confidence=recorded.get("confidence"))
    given = describe(sampler)
    if dataclasses.is_dataclass(type(sampler)) and given.keys() == recorded.keys():
        numbers = {name: value for name, value in recorded.items() if isinstance(value, int | float)}
        sampler = dataclasses.replace(sampler, **numbers)
    if describe(sampler) != recorded:
        raise UnlearningError(
            f"The run selected with {recorded}, and the Trainer from `build` would with {given}, so the audit would "
            "describe another run. Give SelectiveSampling the run's sampler."
        )
    frozen: Sampler = sampler
    return frozen
