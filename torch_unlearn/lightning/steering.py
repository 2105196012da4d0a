"""Validation that steers a fit. Its examples count as used, so a request must be able to reach them."""

from collections.abc import Sequence
from functools import reduce
from typing import Any

import numpy as np
from lightning.pytorch import LightningModule, Trainer
from lightning.pytorch.utilities.model_helpers import is_overridden
from torch.optim.lr_scheduler import ReduceLROnPlateau

from torch_unlearn.data.batches import Batches
from torch_unlearn.data.source import Source
from torch_unlearn.errors import UnlearningError, some
from torch_unlearn.files.record import Examples
from torch_unlearn.lightning import _compat
from torch_unlearn.lightning.datasets import Datasets
from torch_unlearn.lightning.loaders import loaders_in
from torch_unlearn.lightning.probe import LinearProbe

_COUNTERS = {"step", "global_step", "epoch"}


def _monitors(trainer: Trainer) -> set[str]:
    """The names of the metrics that callbacks and schedules act on."""
    parts = (*_compat.callbacks(trainer), *trainer.lr_scheduler_configs)
    return {str(name) for part in parts if (name := getattr(part, "monitor", None))} - _COUNTERS


def steers(trainer: Trainer, model: LightningModule, data: Datasets) -> bool:
    """Whether a network is validated, and a callback or a schedule may act on the result.

    A metric such as `train_loss` is taken at its name, which `of_metrics` checks.
    """
    validates = is_overridden("validation_step", model) and is_overridden("val_dataloader", data)
    if isinstance(model, LinearProbe) or not (validates and trainer.limit_val_batches):
        return False
    schedules = trainer.lr_scheduler_configs
    is_by_hand = any(isinstance(config.scheduler, ReduceLROnPlateau) and not config.monitor for config in schedules)
    return is_by_hand or any("train" not in name or "val" in name for name in map(str.lower, _monitors(trainer)))


def of_clock(trainer: Trainer, model: LightningModule, data: Datasets) -> list[str]:
    """The problem of steering at moments that no retraining could repeat."""
    if not (steers(trainer, model, data) and _compat.validates_by_clock(trainer)):
        return []
    return ["A time for val_check_interval lets the clock steer the fit. Give a number of batches."]


def of_subjects(trainer: Trainer, model: LightningModule, data: Datasets) -> list[str]:
    """The problem of steering examples that a request by person could not find."""
    is_owned = [source.dataset_ids.subjects is not None for source in (data.source, *data.sets_of("val"))]
    if all(is_owned[1:]) or not any(is_owned) or not steers(trainer, model, data):
        return []
    return [
        "Validation steers this fit, and has no subjects, so an erased person's examples would go on steering it. "
        "Pass `val_subjects`."
    ]


def of_loader(loader: Any) -> list[str]:
    """The problem of steering batches that are not the library's."""
    if (loaders := loaders_in(loader)) and all(isinstance(part.dataset, Batches) for part in loaders):
        return []
    return [
        "Validation steers this fit, and its batches do not come from the DataModule's own loader, so erased examples "
        "could not be left out. Pass the examples as `val_dataset`."
    ]


def of_metrics(trainer: Trainer) -> list[str]:
    """The problem of a validation that was taken not to steer, and has logged a monitored metric."""
    monitors = {name.partition("/dataloader_idx_")[0] for name in _monitors(trainer)}
    if not (misnamed := sorted(monitors & _compat.validation_metrics(trainer))):
        return []
    return [
        f"Validation logs {some(misnamed)}, which steers the fit under the name of a training metric, so its examples "
        "would not count as used. Put 'val' in the name."
    ]


def examples(usable: dict[Source, Sequence[int]]) -> Examples:
    """The steering examples, as a record keeps them, from the usable indices of each validation set."""
    if not any(usable.values()):
        raise UnlearningError("Validation steers this fit, and all its examples are erased. Give it new ones.")
    return reduce(joined, (_examples_of(source, indices) for source, indices in usable.items() if indices))


def _examples_of(source: Source, indices: Sequence[int]) -> Examples:
    ids, subjects = source.dataset_ids.ids, source.dataset_ids.subjects
    owners = None if subjects is None else [subjects[index] for index in indices]
    return Examples([ids[index] for index in indices], owners, source.identify(indices).contents)


def joined(before: Examples, now: Examples) -> Examples:
    """The examples of two validation sets, or those that steered either part of a resumed fit."""
    if not before.ids or not now.ids:
        return before if before.ids else now
    known = set(zip(now.ids, map(bytes, now.contents), strict=True))
    is_gone = [pair not in known for pair in zip(before.ids, map(bytes, before.contents), strict=True)]
    gone = before.keeping(np.array(is_gone))
    subjects = None if gone.subjects is None or now.subjects is None else gone.subjects + now.subjects
    return Examples(gone.ids + now.ids, subjects, np.concatenate([gone.contents, now.contents]))
