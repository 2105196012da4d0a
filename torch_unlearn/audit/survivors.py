"""From a checkpoint's run to a lab: its surviving examples are read once, and no erased one at all."""

import dataclasses
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from torch_unlearn.audit.lab import Lab, Learner, Positions, ProbeLearner
from torch_unlearn.audit.network import NetworkLearner
from torch_unlearn.core.ids import Id, keys
from torch_unlearn.core.pool import Pool
from torch_unlearn.core.samplers import Sampler, describe, resolve
from torch_unlearn.data.classes import Classes, Numbering, number_labels
from torch_unlearn.data.embedding import Embedded, embed
from torch_unlearn.data.encoders import BuiltinEncoder
from torch_unlearn.data.source import Source
from torch_unlearn.errors import UnlearningError
from torch_unlearn.lightning import preflight
from torch_unlearn.lightning.run import Run
from torch_unlearn.lightning.selection import surviving_indices
from torch_unlearn.store import layouts
from torch_unlearn.store.ledger import Ledger
from torch_unlearn.store.record import Manifest

_FEWEST_SURVIVORS = 10


@dataclass(frozen=True)
class Survivors:
    """What is left of a run's data.

    Attributes:
        lab: The surviving examples, with the run's sampler and model.
        core: The checkpoint's core.
        names: For every class, its name or None.
        tested_on: The name of the set that the learner tests on, or None without one.
    """

    lab: Lab
    core: Positions
    names: Classes
    tested_on: str | None


def read_survivors(run: Run, ledger: Ledger, progress: bool) -> Survivors:
    """Embed the examples that were not erased, and set up the run's sampler and model to simulate on them."""
    source, manifest, device = run.data.source, run.current.manifest, run.trainer.strategy.root_device
    indices = _indices(source, manifest, ledger)
    ids, owners = [source.dataset_ids.ids[index] for index in indices], source.dataset_ids.subjects
    subjects = None if owners is None else [owners[index] for index in indices]
    sampler = _frozen_sampler(run, len(indices), subjects)
    embedded = _embed(run, source, indices, progress)
    limit = None if run.probe is None else run.probe.num_classes
    labels, classes = number_labels(embedded.labels, ids, manifest.classes or source.rows.folder_classes, limit)
    count = limit or max(int(labels.max()) + 1, len(classes or ()))
    pool = Pool(ids, labels.to(device), embedded.rows, device, subjects=subjects)
    tested_on, held_out = _held_out(run)
    learner: Learner
    if run.probe is None:
        everyone = Manifest(ids, None, labels, torch.from_numpy(embedded.fingerprints), classes, manifest.sampler)
        learner = NetworkLearner(run, everyone, held_out)
    elif held_out is None:
        learner = ProbeLearner(pool, count)
    else:
        test = _embed(run, held_out, list(range(len(held_out.dataset_ids.ids))), progress)
        numbering = Numbering(classes)
        numbers = [numbering(label) if isinstance(label, str) else label for label in test.labels]
        learner = ProbeLearner(
            pool, count, (test.rows, number_labels([*numbers], held_out.dataset_ids.ids, None, count)[0])
        )
    places = {key: place for place, key in enumerate(keys(ids))}
    core = np.array([places[key] for key in keys(manifest.ids)], dtype=np.int64)
    lab = Lab(pool, sampler, learner, progress)
    return Survivors(lab, core, [*(classes or ()), *[None] * count][:count], tested_on)


def _indices(source: Source, manifest: Manifest, ledger: Ledger) -> list[int]:
    # In a dataset that has shifted, an erased example may stand at a surviving index, so this comes before the pass.
    if source.dataset_ids.positional:
        layouts.refuse_shifted(ledger, np.zeros(len(source.dataset_ids.ids), dtype=np.uint8))
    indices = surviving_indices(ledger, source.dataset_ids)
    if len(indices) < _FEWEST_SURVIVORS:
        raise UnlearningError(
            f"Only {len(indices)} examples have not been erased, and the audit simulates on at least "
            f"{_FEWEST_SURVIVORS}. Use verify_checkpoint, which needs none."
        )
    source.check_core(manifest)
    return indices


def _frozen_sampler(run: Run, count: int, subjects: list[Id] | None) -> Sampler:
    """The callback's sampler with the settings that the run froze, such as its budget as a count."""
    assert run.callback is not None
    sampler: Any = resolve(run.callback.sampler, count, subjects)
    recorded, given = run.current.manifest.sampler, describe(sampler)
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


def _embed(run: Run, source: Source, indices: list[int], progress: bool) -> Embedded:
    assert run.callback is not None
    encoder = run.callback.encoder if run.probe is None else run.probe.encoder
    device, loading = run.trainer.strategy.root_device, run.data.worker_options()
    return embed(source, indices, BuiltinEncoder() if encoder is None else encoder, device, loading, progress)


def _held_out(run: Run) -> tuple[str | None, Source | None]:
    """The test set, else the validation set. One that overlaps the training set may hold an erased example."""
    data = run.data
    datasets: dict[str, Any] = {"test set": data.test_dataset, "validation set": data.val_dataset}
    for name, dataset in datasets.items():
        if dataset is not None and not preflight.overlap(data.train_dataset, dataset):
            return name, Source(dataset, range(len(dataset)), None, *data.source.rows.keys)
    return None, None
