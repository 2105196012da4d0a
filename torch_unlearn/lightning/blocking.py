"""Keeping a model that holds an erased example from being served."""

import weakref
from typing import Any

import torch
from torch import nn
from torch.utils.hooks import RemovableHandle

from torch_unlearn.core.classifier import CoreSetClassifier
from torch_unlearn.errors import UnlearningError
from torch_unlearn.files.record import RunRecord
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
