"""The head inside a LinearProbe's checkpoint, handled without Lightning or the encoder's code."""

from collections.abc import Mapping
from typing import Any

from torch import Tensor

from torch_unlearn.core.classifier import CoreSetClassifier
from torch_unlearn.core.heads import Head, saved_head
from torch_unlearn.core.stored import unpack
from torch_unlearn.errors import UnlearningError
from torch_unlearn.files.tensors import state_digest

_PREFIX = "head."


def head_state(state: Mapping[str, Any]) -> dict[str, Tensor]:
    return {name.removeprefix(_PREFIX): value for name, value in state.items() if name.startswith(_PREFIX)}


def load_head(checkpoint: dict[str, Any]) -> CoreSetClassifier:
    head = CoreSetClassifier()
    try:
        head.load_state_dict(head_state(checkpoint["state_dict"]))
    except (RuntimeError, ValueError, KeyError, TypeError) as error:
        raise UnlearningError(f"The probe's head is damaged ({error}). It was left as it is: use a backup.") from error
    return head


def named_head(state: Mapping[str, Any]) -> Head:
    """The kind of head, with its settings, that a probe's state names."""
    head = head_state(state)
    return saved_head(head, unpack(head["settings"]), None)


def with_head(state: Mapping[str, Any], head: Mapping[str, Tensor]) -> dict[str, Any]:
    """A probe's state with another head."""
    others = {name: value for name, value in state.items() if not name.startswith(_PREFIX)}
    return others | {_PREFIX + name: tensor for name, tensor in head.items()}


def frozen_digest(state: Mapping[str, Any]) -> str:
    """A digest of a probe's tensors outside its head."""
    return state_digest(with_head(state, {}))


def holds_a_head(value: Any) -> bool:
    """Whether a part of a checkpoint has a copy of the head somewhere in it, as an average of the weights does."""
    if isinstance(value, Mapping):
        return any(str(name).endswith(f"{_PREFIX}rows") or holds_a_head(part) for name, part in value.items())
    return isinstance(value, list | tuple) and any(map(holds_a_head, value))
