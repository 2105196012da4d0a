"""Keeping a model that holds an erased example from being served or loaded."""

import os
import weakref
from pathlib import Path
from typing import Any, Self

import torch
from lightning.pytorch import LightningModule
from torch import nn
from torch.utils.hooks import RemovableHandle

from torch_unlearn.core.classifier import CoreSetClassifier
from torch_unlearn.errors import UnlearningError
from torch_unlearn.files import checkpoints, disk, tracking
from torch_unlearn.files.project import find_ledger
from torch_unlearn.files.record import KEY, RunRecord
from torch_unlearn.files.tracking import verdict_of
from torch_unlearn.ledger.ledger import Ledger
from torch_unlearn.requests.driver import LISTENERS

_STALE = (
    "This model holds an erased example: it was trained on one that has since been erased. Call data.unlearn([]) on "
    "its DataModule, or load an updated checkpoint."
)


class _Refusal:
    """The hooks that stop one model. A copy of the model gets its own, which new weights lift too."""

    def __init__(self, reason: str) -> None:
        self.reason = reason
        self.handles: list[RemovableHandle] = []

    def __call__(self, *_: Any) -> None:
        raise UnlearningError(self.reason)

    def lift(self, *_: Any) -> None:
        # Handles for forward hooks only: this runs while torch goes through the hooks of a load.
        while self.handles:
            self.handles.pop().remove()


_refusals: weakref.WeakKeyDictionary[nn.Module, tuple[_Refusal, RemovableHandle]] = weakref.WeakKeyDictionary()
_watched: weakref.WeakKeyDictionary[nn.Module, tuple[Ledger, RunRecord]] = weakref.WeakKeyDictionary()


def block(model: nn.Module, reason: str) -> None:
    """Make the model and its learning parts refuse to be called, until it is given other weights.

    Frozen parts may be serving another model, and are left alone.
    """
    unblock(model)
    refusal = _Refusal(reason)
    learning = {name.rpartition(".")[0] for name, parameter in model.named_parameters() if parameter.requires_grad}
    for name, module in model.named_modules():
        learns = (
            not name or isinstance(module, CoreSetClassifier) or any(f"{n}.".startswith(f"{name}.") for n in learning)
        )
        if learns and not isinstance(module, torch.jit.ScriptModule):
            refusal.handles.append(module.register_forward_pre_hook(refusal))
    _refusals[model] = refusal, model.register_load_state_dict_post_hook(refusal.lift)


def unblock(model: nn.Module) -> None:
    if model in _refusals:
        refusal, on_load = _refusals.pop(model)
        refusal.lift()
        on_load.remove()


def is_blocked(model: nn.Module) -> bool:
    return model in _refusals and bool(_refusals[model][0].handles)


def watch(model: nn.Module, ledger: Ledger | None, record: RunRecord | None) -> None:
    """Stop the model as soon as this process erases one of the record's examples. Without a record, do not."""
    _watched.pop(model, None)
    if ledger is not None and record is not None:
        _watched[model] = ledger, record


def is_watched(model: nn.Module) -> bool:
    return model in _watched


def block_if_stale(model: nn.Module) -> None:
    """Stop a watched model that holds an erased example, and let any other run."""
    ledger, record = _watched.get(model, (None, None))
    if ledger is not None and record is not None and verdict_of(ledger, record).hits:
        block(model, _STALE)
    else:
        unblock(model)


def _stop_stale_models(changed: Ledger) -> None:
    for model, (ledger, _) in list(_watched.items()):
        if (ledger.path, ledger.id) == (changed.path, changed.id) and not is_blocked(model):
            block_if_stale(model)


LISTENERS.append(_stop_stale_models)


class CheckedModule(LightningModule):
    """A LightningModule whose `load_from_checkpoint` asks the ledger first."""

    loaded_from: Path | None = None

    def log_metric(self, path: str, dataloader_idx: int, *values: Any, **options: Any) -> None:
        """Update and log the metric at an attribute's path. Each further loader gets a copy of its own."""
        holder, _, name = path.rpartition(".")
        owner: Any = self.get_submodule(holder)
        suffix = f"_{dataloader_idx}" if dataloader_idx else ""
        if not hasattr(owner, name + suffix):
            with torch.inference_mode(False):
                owner.add_module(name + suffix, getattr(owner, name).clone())
                getattr(owner, name + suffix).reset()
        metric = getattr(owner, name + suffix)
        metric.update(*values)
        self.log(name, metric, metric_attribute=path + suffix, **options)

    @classmethod
    def load_from_checkpoint(cls, checkpoint_path: Any, *args: Any, **kwargs: Any) -> Self:
        """Lightning's method, for a file that holds no erased example.

        Raises:
            UnlearningError: If the file is stale, or its ledger is older than it is.
        """
        kwargs.setdefault("weights_only", True)
        if not isinstance(checkpoint_path, str | os.PathLike):
            return super().load_from_checkpoint(checkpoint_path, *args, **kwargs)
        path = disk.locate(checkpoint_path).resolve()
        checkpoint, record, ledger = checkpoints.load(path), None, None
        if KEY in checkpoint:
            record = RunRecord.of(checkpoint, path)
            if (ledger := find_ledger(record.ledger, path)) is not None:
                tracking.refuse_stale(ledger, record, path)
        cls.check_arguments(path, checkpoint, kwargs)
        # What was checked is what is loaded, even if another process replaces the file meanwhile.
        content = checkpoints.serialize(checkpoints.made_plain(checkpoint))
        content.seek(0)
        model: Self = super().load_from_checkpoint(content, *args, **kwargs)
        model.loaded_from = path
        watch(model, ledger, record)
        return model

    @classmethod
    def check_arguments(cls, path: Path, checkpoint: dict[str, Any], arguments: dict[str, Any]) -> None:
        """Refuse arguments with which the checkpoint cannot be loaded."""
