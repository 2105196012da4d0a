"""Trying a range of budgets on data that is embedded once. No erased example is read, and nothing is written."""

import dataclasses
import time
from collections.abc import Iterator
from dataclasses import dataclass
from statistics import median

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from torch_unlearn.audit.statistics import wilson
from torch_unlearn.checkpoint.opened import Build
from torch_unlearn.checkpoint.rebuild import call_build
from torch_unlearn.core import fixed
from torch_unlearn.core.classifier import CoreSetClassifier
from torch_unlearn.core.heads import Head, Ridge
from torch_unlearn.core.ids import id_order
from torch_unlearn.core.labels import MULTICLASS
from torch_unlearn.core.pool import Pool
from torch_unlearn.core.samplers.general_bbq import GeneralBBQ
from torch_unlearn.core.samplers.growth import grow
from torch_unlearn.core.samplers.sampler import Sampler, Uniform, query, resolve
from torch_unlearn.data.classes import Numbering
from torch_unlearn.data.seeding import isolated
from torch_unlearn.data.source import Source
from torch_unlearn.errors import UnlearningError
from torch_unlearn.files import disk
from torch_unlearn.lightning.run import Run
from torch_unlearn.places import PathLike
from torch_unlearn.planning.options import BudgetPlan, Option, check_plot, draw
from torch_unlearn.requests.screening import Screening

# Without a validation or a test set, one in this many people is held out.
_HOLD_OUT_EVERY = 5
_FEWEST = 10


@dataclass(frozen=True)
class Embeddings:
    """A pool to select from, and the fixed-point rows and labels that accuracy is measured on."""

    pool: Pool
    classes: int
    rows: Tensor
    labels: Tensor
    tested_on: str


def _embed_survivors(run: Run) -> Embeddings:
    """The training set, with the validation set, else the test set, else a part of itself to test on."""
    sets, selector = run.sets, dataclasses.replace(run.selector(), takes_any_target=False)
    if selector.task != MULTICLASS:
        raise UnlearningError("A plan compares accuracy, which needs one class an example. Fit a few budgets instead.")
    found, dataset = sets.ledger_for(run.trainer, make=False), sets.described(sets.source, None)
    ledger = found and found.scratch()

    def survivors(source: Source) -> list[int]:
        order = id_order(source.dataset_ids.ids)
        if ledger is None:
            return order
        # A held-out set has no core to be recognised by, so it answers to the training set's ids.
        screening = Screening(ledger, dataset, list(dict.fromkeys([source, sets.source])))
        keep = screening.survivors(reads_erased=False, reads_all=True).tolist()
        return [index for index in order if keep[index]]

    if len(indices := survivors(sets.source)) < _FEWEST:
        raise UnlearningError(f"Only {len(indices)} examples are left, and a plan needs {_FEWEST}. Add data.")
    pool, _, names, classes = selector.labelled(selector.read(sets.source, indices, lambda _: None))
    if (held := selector.held_out(("val", "test"), survivors)) is None:
        return _holding_out(pool, classes)
    rows, labels = selector.embed(held.source, held.indices).labelled(Numbering(names))
    return Embeddings(pool, classes, rows, labels, f"the {held.name}")


def people_of(pool: Pool) -> NDArray[np.int64]:
    """Each example's person, numbered from 0 in hash order. Without subjects, each example is a person."""
    return pool.shuffled(1).argsort().cpu().numpy() if pool.subjects is None else pool.shuffled_owners(1)


def _holding_out(pool: Pool, classes: int) -> Embeddings:
    is_held = people_of(pool) % _HOLD_OUT_EVERY == 0
    if is_held.all():
        raise UnlearningError("One subject owns all examples, so nobody can be held out. Pass a `val_dataset`.")
    held, kept = torch.from_numpy(np.flatnonzero(is_held)), np.flatnonzero(~is_held)
    name = "a fifth of the training set, which was held out"
    return Embeddings(pool.part(kept), classes, pool.take(held), pool.labels[held].cpu(), name)


BUDGETS, SUBJECTS = (0.02, 0.05, 0.1, 0.2, 0.4), (0.1, 0.2, 0.4)
_TIMED_REQUESTS = 3
_BLOCK = 4096


def plan_budgets(build: Build, *, plot: PathLike | None = None) -> BudgetPlan:
    """Show what a range of budgets would cost, before committing to one.

    The data is embedded once. No erased example is read, and no file is written but the plot.

    Accuracy is on the validation set, else on the test set, else on a held-out fifth of the people. For a network it is
    that of ridge on the selecting encoder, and a request is priced in trainings on all rows.

    Args:
        build: Makes a new (trainer, model, data), as for a fit.
        plot: A .png, .svg or .pdf file for a plot of accuracy against the share of people stored.

    Returns:
        The accuracy, size and cost of a request for all rows, for the run's own sampler, for a core that sizes
        itself, and for budgets by example and by person. For a network, the accuracies are a linear probe's.

    Raises:
        UnlearningError: If the data could not be fitted, its ledger is lost, or the plot cannot be written.

    Example:
        >>> print(plan_budgets(build, plot="budgets.png"))
    """
    path = None if plot is None else disk.locate(plot)
    if path is not None:
        check_plot(path)
    run = call_build(build).new_run()
    selector = run.selector()
    with isolated():
        embeddings = _embed_survivors(run)
    pool, trials = embeddings.pool, _Trials(embeddings, selector.head)
    with fixed.full_precision(pool.device):
        tried = [trials.run(*named) for named in _samplers(selector.sampler, pool.subjects is not None)]
    options = [option for option in tried if option is not None]
    notes = trials.notes()
    if len(options) < len(tried):
        notes.append("Cores that are too large for this head are left out.")
    plan = BudgetPlan(options, len(pool), None if pool.subjects is None else trials.count, notes)
    if path is not None:
        draw(plan, path)
    return plan


def _samplers(own: Sampler, has_subjects: bool) -> Iterator[tuple[str, Sampler]]:
    seed = getattr(own, "seed", 0)
    yield "all rows", Uniform(1.0)
    if own != GeneralBBQ(seed=seed):
        yield "as configured", own
    yield "self-sized", GeneralBBQ(seed=seed)
    for budget in BUDGETS:
        yield f"budget={budget}", GeneralBBQ(budget, seed)
    for share in SUBJECTS if has_subjects else ():
        yield f"subjects={share}", GeneralBBQ(seed=seed, subjects=share)


class _Trials:
    """Selects, fits and measures. `head` is a probe's, or None for a network, which ridge then stands in for."""

    def __init__(self, embeddings: Embeddings, head: Head | None) -> None:
        self.embeddings, self.pool, self.head = embeddings, embeddings.pool, head
        self.people = people_of(self.pool)
        self.count = int(self.people.max()) + 1

    def run(self, name: str, sampler: Sampler) -> Option | None:
        """The figures of one sampler, or None if its core is too large for the head."""
        pool = self.pool
        size = getattr(resolve(sampler, len(pool), pool.subjects), "budget", None) or 0
        if self.head is not None and min(size, len(pool)) > self.head.max_core:
            return None
        core = grow(sampler, pool, self.head).positions
        stored = np.unique(self.people[core.cpu().numpy()])
        share, by_person = len(stored) / self.count, getattr(sampler, "subjects", None) is not None

        classifier = self._fit(core)
        accuracy = uniform = self._accuracy(classifier)
        if 0 < len(core) < len(pool):
            rival = Uniform(len(core), getattr(sampler, "seed", 0), subjects=len(stored) if by_person else None)
            uniform = self._accuracy(self._fit(query(rival, pool)))
        figures = name, by_person, len(core), share, accuracy, wilson(accuracy, len(self.embeddings.labels)), uniform
        if self.head is None:
            return Option(*figures, None, None, share * len(core) / len(pool))
        size = sum(tensor.nbytes for tensor in classifier.state_dict().values())
        times = [self._time_request(classifier, person) for person in stored[:_TIMED_REQUESTS]]
        return Option(*figures, size, share * median(times or [0.0]), None)

    def _fit(self, core: Tensor) -> CoreSetClassifier:
        classifier, pool = CoreSetClassifier(head=self.head or Ridge()), self.pool
        return classifier.fit_core(pool.take(core), pool.labels[core], core.tolist(), {}, self.embeddings.classes)

    def _accuracy(self, classifier: CoreSetClassifier) -> float:
        blocks = self.embeddings.rows.split(_BLOCK)
        predicted = torch.cat([classifier(fixed.dequantize(block)).argmax(1).cpu() for block in blocks])
        return float((predicted == self.embeddings.labels).double().mean())

    def _time_request(self, classifier: CoreSetClassifier, person: int) -> float:
        """Seconds to erase a stored person, and to predict again."""
        request, row = np.flatnonzero(self.people == person).tolist(), fixed.dequantize(self.embeddings.rows[:1])
        start = time.perf_counter()
        classifier.unlearn(request)
        classifier(row).cpu()
        return time.perf_counter() - start

    def notes(self) -> list[str]:
        tested = f"{len(self.embeddings.labels):,} examples of {self.embeddings.tested_on}"
        who = "example" if self.pool.subjects is None else "person"
        notes = [
            f"Accuracy is on {tested}, with a 95% interval. 'uniform' is a uniform sample of the same size.",
            f"A request is for one {who}, on average over all. It is free outside the core.",
        ]
        if self.head is not None:
            return [*notes, "Times are in memory, on this machine. The ledger and the checkpoint add their writes."]
        return [
            *notes,
            "These accuracies are a linear probe's on the selecting encoder, not the network's, which needs more "
            "examples than a probe. Costs are in trainings on all rows, at an equal number of epochs.",
        ]
