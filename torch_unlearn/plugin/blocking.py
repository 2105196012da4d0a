"""Keeping a model that holds an erased example from being served."""

from typing import Any

import torch
from torch import nn

from torch_unlearn.errors import UnlearningError


class _Refusal:
    def __init__(self, reason: str) -> None:
        self.reason = reason

    def __call__(self, *_: Any) -> None:
        raise UnlearningError(self.reason)


def block(model: nn.Module, reason: str, spare: nn.Module | None = None) -> None:
    """Make the model and its parts refuse to be called, except for the parts that it shares with `spare`."""
    shared = set(spare.modules()) if spare is not None else set()
    for module in model.modules():
        if module not in shared and not isinstance(module, torch.jit.ScriptModule):
            module.register_forward_pre_hook(_Refusal(reason))


def unblock(model: nn.Module) -> None:
    for module in model.modules():
        for key in [key for key, hook in module._forward_pre_hooks.items() if isinstance(hook, _Refusal)]:
            del module._forward_pre_hooks[key]
