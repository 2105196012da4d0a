"""Loading and saving whole checkpoints, and handling a probe's head in one without Lightning or its encoder."""

import io
import os
from collections import OrderedDict
from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from lightning_utilities.core.apply_func import apply_to_collection
from torch import Tensor

from torch_unlearn.core.classifier import CoreSetClassifier
from torch_unlearn.core.heads import Head, saved_head
from torch_unlearn.core.stored import unpack
from torch_unlearn.errors import StorageError, UnlearningError, some
from torch_unlearn.files import tracking
from torch_unlearn.files.headers import unreadable
from torch_unlearn.files.record import KEY, RunRecord
from torch_unlearn.files.tensors import have_same_bits, note_weights, state_digest, uncompiled
from torch_unlearn.ledger.index import File
from torch_unlearn.ledger.ledger import Ledger
from torch_unlearn.places import is_remote

_NUMPY_NUMBERS: list[Any] = [
    np.float64(0).__reduce__()[0],
    np.dtype,
    *(type(np.dtype(code)) for code in ("f2", "f4", "f8", "i4", "i8", "?")),
]


class Model(NamedTuple):
    """A checkpoint in memory, and its record."""

    checkpoint: dict[str, Any]
    record: RunRecord


def load(path: Path, may_run_code: bool = False) -> Any:
    """Read a file without mapping it, so that it can be replaced on any system. A remote one is fetched at once."""
    try:
        file = io.BytesIO(path.read_bytes()) if is_remote(path) else path.open("rb")
        # Format 1 may hold NumPy numbers, as from a schedule.
        with file, torch.serialization.safe_globals(_NUMPY_NUMBERS):
            return torch.load(file, map_location="cpu", weights_only=not may_run_code, mmap=False)
    except StorageError:
        raise
    except Exception as error:
        raise unreadable(path, error) from error


def open_checkpoint(path: Path) -> Model:
    checkpoint = load(path)
    return Model(checkpoint, RunRecord.of(checkpoint, path))


def dump(checkpoint: dict[str, Any], file: Any) -> None:
    has_checksums = torch.serialization.get_crc32_options()
    # A file's signature rests on them, whatever the project has asked of torch.
    torch.serialization.set_crc32_options(True)
    try:
        torch.save(checkpoint, file)
    except RuntimeError as error:
        # When a write fails, as on a full disk, torch goes on to fail at closing its archive.
        raise error.__context__ or error from None
    finally:
        torch.serialization.set_crc32_options(has_checksums)


def serialize(checkpoint: dict[str, Any]) -> io.BytesIO:
    dump(checkpoint, content := io.BytesIO())
    return content


def _is_plain(value: Any) -> bool:
    if type(value) in (dict, OrderedDict):
        return _is_plain([*value, *value.values()])
    if type(value) in (list, tuple):
        return all(map(_is_plain, value))
    return type(value) in (torch.Tensor, str, int, float, bool, type(None))


def unsafe_types(value: Any) -> list[str]:
    """The types in a value that would keep a checkpoint from loading with weights_only=True."""
    if _is_plain(value):
        return []
    try:
        # The values of tensors do not matter here, and may be large.
        content = serialize({"value": apply_to_collection(value, torch.Tensor, lambda _: 0, allow_frozen=True)})
    except Exception as error:
        return [str(error)]
    content.seek(0)
    return sorted(torch.serialization.get_unsafe_globals_in_checkpoint(content))


def made_plain(checkpoint: dict[str, Any]) -> dict[str, Any]:
    """A Trainer's checkpoint with plain values in place of NumPy's and of paths. Other objects are refused."""

    def plain(value: Any) -> Any:
        if isinstance(value, np.ndarray) and value.dtype.kind in "biuf":
            return torch.tensor(value.copy())
        return os.fspath(value) if isinstance(value, Path) else value.tolist()

    if not unsafe_types(checkpoint):
        return checkpoint
    checkpoint = checkpoint | {
        name: apply_to_collection(value, (np.generic, np.ndarray, Path), plain, allow_frozen=True)
        for name, value in checkpoint.items()
        if unsafe_types(value)
    }
    if unsafe := {name: types for name, value in checkpoint.items() if (types := unsafe_types(value))}:
        raise UnlearningError(
            f"The checkpoint's {some(unsafe)} would hold {some(next(iter(unsafe.values())))}, so it could not be "
            "opened safely for a request. Save tensors and plain values there."
        )
    return checkpoint


def note_head(ledger: Ledger, model: Model) -> None:
    """Enter a probe's weights. A network's are entered as it trains."""
    if model.record.probe:
        note_weights(ledger, model.record, head_state(model.checkpoint["state_dict"]).values())


def _initial_to_save(model: Model) -> dict[str, Tensor]:
    """A network's starting point. A tensor that is still the same is the checkpoint's own, and so is stored once."""
    state = {uncompiled(name): value for name, value in model.checkpoint["state_dict"].items()}
    kept = {name: start for name, start in model.record.initial.items() if name not in model.record.left_out}
    return {name: state[name] if have_same_bits(start, state.get(name)) else start for name, start in kept.items()}


def save(ledger: Ledger, path: Path, model: Model, home: Path | None = None, **flags: bool) -> File:
    """Write a checkpoint with its record, under the caller's lock. `home` is where it will end up, if elsewhere."""
    record = tracking.addressed(ledger, replace(model.record, initial=_initial_to_save(model)), home or path)
    note_head(ledger, model)
    content = partial(dump, model.checkpoint | {KEY: record.state(torch.from_numpy)})
    flags["weights_only"] = "optimizer_states" not in model.checkpoint
    return tracking.write(ledger, path, content, record, record.kind, **flags)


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
