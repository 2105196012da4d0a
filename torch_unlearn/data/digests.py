"""The digests by which an example is recognised."""

import dataclasses
import hashlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import numpy as np
from PIL.Image import Image
from torch import Tensor

from torch_unlearn.core.ids import encode
from torch_unlearn.data.pixels import PhotoLoader
from torch_unlearn.data.targets import Label
from torch_unlearn.errors import UnlearningError
from torch_unlearn.store.record import DIGEST_SIZE
from torch_unlearn.store.tensors import tensor_bytes


def digests(inputs: Any, label: Label | None = None, rest: Sequence[Any] = ()) -> tuple[bytes, bytes]:
    """The digest of an input alone, which is its content, and that with the rest of its row: its fingerprint."""
    content, fingerprint = hashlib.sha256(), hashlib.sha256(encode(repr(label)))
    for part in _parts(inputs):
        content.update(part)
        fingerprint.update(part)
    for value in rest:
        # An object of the user's own has no bytes that are the same in every process.
        with suppress(UnlearningError):
            for part in _parts(value):
                fingerprint.update(part)
    return content.digest()[:DIGEST_SIZE], fingerprint.digest()[:DIGEST_SIZE]


def bytes_content(content: bytes) -> bytes:
    """The content of a file that has been read."""
    return hashlib.sha256(content).digest()[:DIGEST_SIZE]


def file_fingerprint(content: bytes, loader: PhotoLoader, label: Label) -> bytes:
    """The fingerprint of a file that the library opens itself. Its bytes and the loader settle every pixel."""
    return bytes_content(content + encode(repr((loader.size, loader.as_torchvision, label))))


def file_content(path: Any) -> bytes | None:
    """The content of an example that is a file, whichever way it is decoded."""
    with suppress(OSError, TypeError), Path(path).open("rb") as file:
        return hashlib.file_digest(file, "sha256").digest()[:DIGEST_SIZE]
    return None


class TransformTap:
    """Stands in for a dataset's `transform`, and notes the content of the first thing that it is given."""

    def __init__(self, transform: Callable[..., Any] | None) -> None:
        self.transform = transform
        self.content: bytes | None = None

    def __call__(self, *arguments: Any, **named: Any) -> Any:
        assert self.transform is not None
        if self.content is None and (given := [*arguments, *named.values()]):
            with suppress(UnlearningError):
                self.content = digests(given[0])[0]
        return self.transform(*arguments, **named)

    def __getattr__(self, name: str) -> Any:
        return getattr(vars(self).get("transform"), name)


@contextmanager
def tapped(dataset: Any) -> Iterator[TransformTap]:
    """Listen to a dataset's `transform` for the time being, so that a content does not depend on preprocessing."""
    attributes = getattr(dataset, "__dict__", {})
    tap = TransformTap(attributes.get("transform"))
    if not callable(tap.transform):
        yield tap
        return
    attributes["transform"] = tap
    try:
        yield tap
    finally:
        attributes["transform"] = tap.transform


def _parts(value: Any) -> Iterator[Any]:
    if isinstance(value, Tensor):
        yield str(tuple(value.shape)).encode()
        yield tensor_bytes(value)
    elif isinstance(value, np.ndarray) and value.dtype != object:
        yield str(value.shape).encode() + value.tobytes()
    elif isinstance(value, Image):
        yield f"{value.mode}{value.size}{value.getpalette()}".encode() + value.tobytes()
    elif isinstance(value, Mapping):
        for name, part in value.items():
            yield from _parts((name, part))
    elif dataclasses.is_dataclass(value):
        yield from _parts([getattr(value, field.name) for field in dataclasses.fields(value)])
    elif isinstance(value, list) and value and isinstance(value[0], int | float):
        yield repr(value).encode()
    elif isinstance(value, tuple | list | np.ndarray):
        for part in value:
            yield from _parts(part)
    elif isinstance(value, str | bytes | int | float | np.generic | None):
        yield encode(repr(value.item() if isinstance(value, np.generic) else value))
    else:
        raise UnlearningError(
            f"An input is a {type(value).__name__}. Inputs must be tensors, arrays, images, numbers or strings, "
            "or lists and dicts of them."
        )
