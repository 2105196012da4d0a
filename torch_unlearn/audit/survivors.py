"""From a checkpoint's run to a lab of its surviving examples. No erased one is read."""

import dataclasses
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from torch_unlearn.audit.lab import Lab, Positions, Simulation
from torch_unlearn.audit.simulations import NetworkSimulation, ProbeSimulation
from torch_unlearn.core.fixed import exact_device
from torch_unlearn.core.ids import Id, id_order, keys
from torch_unlearn.core.labels import count_classes
from torch_unlearn.core.pool import Pool
from torch_unlearn.core.samplers import GeneralBBQ, Sampler, describe, resolve
from torch_unlearn.data.classes import Classes, Numbering
from torch_unlearn.data.embedding import Embedded, embed
from torch_unlearn.data.source import Source
from torch_unlearn.errors import UnlearningError
from torch_unlearn.files import tracking
from torch_unlearn.files.record import NO_EXAMPLES, Manifest
from torch_unlearn.ledger.ledger import Ledger
from torch_unlearn.lightning import preflight
from torch_unlearn.lightning.learner import NetworkLearner
from torch_unlearn.lightning.run import Run
from torch_unlearn.lightning.sampling import sampling_of
from torch_unlearn.lightning.selection import head_of
from torch_unlearn.lightning.targets import number_targets, selection_encoder, takes_any_target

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
    source, record, device = run.data.source, run.current, exact_device(run.trainer.strategy.root_device)
    indices = _indices(run, ledger)
    ids, owners = [source.dataset_ids.ids[index] for index in indices], source.dataset_ids.subjects
    subjects = None if owners is None else [owners[index] for index in indices]
    sampler = _frozen_sampler(run, len(indices), subjects)
    rows, seen = _embed(run, source, indices, progress)
    labels, classes = number_targets(run.trainer, run.model, run.data, source, record, seen.labels.tolist(), ids)
    count = len(count_classes(labels.numpy(), max(record.num_classes, len(classes or ()))))
    pool = Pool(ids, labels.to(device), rows, device, subjects=subjects)
    manifest = Manifest(ids, subjects, seen.contents, labels.numpy(), seen.fingerprints, classes, {})
    if not takes_any_target(run.trainer, run.model):
        pool, positions = pool.labelled()
        manifest = manifest.keeping(np.isin(np.arange(len(ids)), positions.cpu().numpy()))
    tested_on, held_out = _held_out(run)
    simulation: Simulation
    if isinstance(run.learner, NetworkLearner):
        everyone = dataclasses.replace(record, manifest=manifest, validation=NO_EXAMPLES)
        simulation = NetworkSimulation(run.learner, everyone, held_out)
    elif held_out is None or labels.ndim == 2:
        simulation = ProbeSimulation(pool, count, head=head_of(run.model))
    else:
        test = _embed(run, *held_out, progress).labelled(Numbering(classes))
        if (test[1] >= count).any():
            raise UnlearningError(f"A label of the {tested_on} is out of range: classes are numbered 0 to {count - 1}.")
        simulation = ProbeSimulation(pool, count, test, head_of(run.model))
    places = {key: place for place, key in enumerate(keys(pool.ids))}
    core = np.array([places[key] for key in keys(record.manifest.ids)], dtype=np.int64)
    lab = Lab(pool, sampler, simulation, progress)
    return Survivors(lab, core, [*(classes or ()), *[None] * count][:count], tested_on)


def _indices(run: Run, ledger: Ledger) -> list[int]:
    """The indices of the surviving examples, in the order of their ids."""
    source, record = run.data.source, run.current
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
    recorded = run.current.manifest.sampler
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


def _embed(run: Run, source: Source, indices: Sequence[int], progress: bool) -> Embedded:
    encoder, device = selection_encoder(run.trainer, run.model), run.trainer.strategy.root_device
    return embed(source, list(indices), encoder, device, run.data.worker_options(), progress)


def _held_out(run: Run) -> tuple[str | None, tuple[Source, Sequence[int]] | None]:
    """The test set, else the validation set, with its surviving indices. One that is trained on says nothing."""
    data = run.data
    for split, name in (("test", "test set"), ("val", "validation set")):
        source = data.held_out.get(split)
        if source is None or preflight.overlap(data.source.rows.dataset, source.rows.dataset):
            continue
        if indices := run.usable(source):
            return name, (source, indices)
    return None, None
