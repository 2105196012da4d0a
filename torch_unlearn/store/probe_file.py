"""The head inside a LinearProbe's checkpoint, handled without Lightning or the encoder's code."""

import hashlib
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from torch_unlearn.core.classifier import CoreSetClassifier
from torch_unlearn.core.ids import Id, keys
from torch_unlearn.errors import UnlearningError

HEAD = "head."


def head_state(state: Mapping[str, Any]) -> dict[str, Tensor]:
    return {name.removeprefix(HEAD): value for name, value in state.items() if name.startswith(HEAD)}


def load_head(checkpoint: dict[str, Any], path: Path | str) -> CoreSetClassifier:
    head = CoreSetClassifier()
    try:
        head.load_state_dict(head_state(checkpoint["state_dict"]))
    except (RuntimeError, ValueError, KeyError) as error:
        raise UnlearningError(
            f"The head in {path} is damaged ({error}). It was left as it is: use a backup."
        ) from error
    return head


def shrink_head(head: CoreSetClassifier, ids: list[Id]) -> list[Id]:
    """Erase from the head all but these ids, and return those among them that are copies of an erased one."""
    return head.remove(list(head.core.slots.keys() - keys(ids)))


def with_head(state: Mapping[str, Any], head: dict[str, Tensor]) -> dict[str, Any]:
    return _outside_head(state) | {HEAD + name: tensor for name, tensor in head.items()}


def _outside_head(state: Mapping[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in state.items() if not name.startswith(HEAD)}


def tensor_bytes(tensor: Tensor) -> Any:
    """A buffer of a tensor's values, of any dtype."""
    return tensor.detach().cpu().contiguous().reshape(-1).view(torch.uint8).numpy()


def state_digest(state: Mapping[str, Any]) -> str:
    digest = hashlib.sha256()
    for name, value in sorted(state.items()):
        if isinstance(value, Tensor):
            digest.update(name.encode())
            digest.update(tensor_bytes(value))
    return digest.hexdigest()


def frozen_digest(state: Mapping[str, Any]) -> str:
    return state_digest(_outside_head(state))
