"""Keeping a model that holds an erased example from being served."""

from typing import Any

import torch
from torch import nn

from torch_unlearn.core.classifier import CoreSetClassifier
from torch_unlearn.errors import UnlearningError


class _Refusal:
    def __init__(self, reason: str) -> None:
        self.reason = reason

    def __call__(self, *_: Any) -> None:
        raise UnlearningError(self.reason)


def block(model: nn.Module, reason: str, spare: nn.Module | None = None) -> None:
    """Make the model and its learning parts refuse to be called, until it is given other weights.

    Frozen parts, and those that it shares with `spare`, may be serving another model and are left alone.
    """
    shared = set(spare.modules()) if spare is not None else set()
    unblock(model)
    for module in model.modules():
        learns = (
            module is model
            or isinstance(module, CoreSetClassifier)
            or any(p.requires_grad for p in module.parameters())
        )
        if learns and module not in shared and not isinstance(module, torch.jit.ScriptModule):
            module.register_forward_pre_hook(_Refusal(reason))
    if _on_load not in model._load_state_dict_post_hooks.values():
        model.register_load_state_dict_post_hook(_on_load)


def _on_load(model: nn.Module, _: Any) -> None:
    unblock(model)


def unblock(model: nn.Module) -> None:
    for module in model.modules():
        for key in [key for key, hook in module._forward_pre_hooks.items() if isinstance(hook, _Refusal)]:
            del module._forward_pre_hooks[key]
