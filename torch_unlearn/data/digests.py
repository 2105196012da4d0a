"""The digests by which an example is recognised."""

import copy
import dataclasses
import hashlib
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence, Sized
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from PIL.Image import Image
from torch import Tensor

from torch_unlearn.core.ids import encode
from torch_unlearn.data.classes import Label
from torch_unlearn.data.pixels import PhotoLoader
from torch_unlearn.errors import UnlearningError
from torch_unlearn.files.record import DIGEST_SIZE
from torch_unlearn.files.tensors import tensor_bytes
from torch_unlearn.requests.protocols import Identities

# torchvision applies the first to an input, and the second to an input and its target together.
TRANSFORMS = ("transform", "transforms")
# Short texts and integers can equal a few other examples by chance, as the name of a class may.
_CHANCE_MATCHES = 10
ONE_EXAMPLE_A_ROW = (
    "With pairs, triplets or mixup in the dataset, examples outside the core would be trained on. Give each row one "
    "example, and combine them within a batch: the DataModule's `per_class` draws several of each class."
)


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
    settings = loader.size, loader.as_torchvision, label, *filter(None, [loader.white])
    return bytes_content(content + encode(repr(settings)))


def file_content(path: Any) -> bytes | None:
    """The content of an example that is a file, whichever way it is decoded."""
    with suppress(OSError, TypeError), Path(path).open("rb") as file:
        return hashlib.file_digest(file, "sha256").digest()[:DIGEST_SIZE]
    return None


class _Tap:
    """Stands in for a dataset's transform, and notes the content of the first argument of each call."""

    def __init__(self, transform: Callable[..., Any], heard: list[bytes]) -> None:
        self._transform, self._heard = transform, heard

    def __call__(self, *arguments: Any, **named: Any) -> Any:
        if given := [*arguments, *named.values()]:
            with suppress(UnlearningError):
                self._heard.append(digests(given[0])[0])
        return self._transform(*arguments, **named)

    def __getattr__(self, name: str) -> Any:
        return getattr(vars(self).get("_transform"), name)


def transforms_of(dataset: Any, names: Sequence[str] = TRANSFORMS) -> dict[str, Callable[..., Any]]:
    attributes = getattr(dataset, "__dict__", {})
    return {name: attributes[name] for name in names if callable(attributes.get(name))}


@contextmanager
def tapped(datasets: Sequence[Any], names: Sequence[str]) -> Iterator[list[bytes]]:
    """Listen to some datasets' transforms for the time being, so that a content does not depend on preprocessing."""
    heard: list[bytes] = []
    found = [(dataset, transforms_of(dataset, names)) for dataset in datasets]
    for dataset, transforms in found:
        getattr(dataset, "__dict__", {}).update({name: _Tap(one, heard) for name, one in transforms.items()})
    try:
        yield heard
    finally:
        for dataset, transforms in found:
            getattr(dataset, "__dict__", {}).update(transforms)


class SeveralInputs(NamedTuple):
    """The contents of a row's own input, before and after any transform, and of the further inputs that it holds."""

    own: set[bytes]
    others: set[bytes]
    may_match_by_chance: bool


def several_inputs(inputs: Any, rest: Sequence[Any], *heard: list[bytes]) -> SeveralInputs | None:
    """What a row holds that is of its input's kind, and what else its transforms were given, if there is any."""
    is_single = not rest and not isinstance(inputs, tuple | list | Mapping)
    if is_single and all(len(contents) < 2 for contents in heard):
        return None
    first, *more = list(_values([inputs, rest])) or [None]
    alike = [part for part in more if type(part) is type(first) and np.ndim(part) == np.ndim(first)]
    listed = [*heard, [digests(part)[0] for part in (first, *alike)]] if alike else heard
    own = {contents[0] for contents in listed if contents}
    if not (others := {content for contents in listed for content in contents} - own):
        return None
    is_fine = isinstance(first, Image) or np.ndim(first) > 1 or "float" in str(getattr(first, "dtype", ""))
    return SeveralInputs(own | {digests(first)[0]}, others, not is_fine)


def _values(part: Any) -> Iterator[Any]:
    """The arrays, images, texts and lists of numbers in a part of a row."""
    is_numbers = isinstance(part, list) and bool(part) and isinstance(part[0], int | float)
    if is_numbers or isinstance(part, Image | str) or (isinstance(part, Tensor | np.ndarray) and part.ndim):
        yield part
    elif isinstance(part, Mapping | tuple | list):
        for inner in part.values() if isinstance(part, Mapping) else part:
            yield from _values(inner)


class _Noting:
    """Stands in for a dataset's list, array, table or inner dataset, and notes which of its entries are read."""

    def __init__(self, entries: Any, read: set[int]) -> None:
        self._entries, self._read = entries, read

    def __len__(self) -> int:
        return len(self._entries)

    def __getattr__(self, name: str) -> Any:
        value = getattr(self._entries, name)
        return _Noting(value, self._read) if name in ("iloc", "loc") else value

    def __getitem__(self, index: Any) -> Any:
        first = index[0] if isinstance(index, tuple) else index
        if np.asarray(first).dtype.kind in "iu":
            self._read.update(np.asarray(first).ravel().tolist())
        return self._entries[index]


def per_example_attributes(dataset: Any) -> list[str]:
    """The names under which a dataset of the user's own has an entry for each example."""
    if type(dataset).__module__.partition(".")[0] in ("torch", "torchvision", "datasets", "torch_unlearn"):
        return []
    sized = {name: part for name, part in getattr(dataset, "__dict__", {}).items() if isinstance(part, Sized)}
    lists = (name for name, part in sized.items() if getattr(part, "ndim", 1) and not isinstance(part, str | Mapping))
    return [name for name in lists if len(sized[name]) == len(dataset)]


def reads_others(dataset: Any, index: int) -> str | None:
    """An attribute of which a dataset reads several examples' entries for one row, whatever it then does to them."""
    for name in per_example_attributes(dataset):
        twin, read = copy.copy(dataset), set[int]()
        vars(twin)[name] = _Noting(vars(dataset)[name], read)
        # The stand-in cannot do all that the original can.
        with suppress(Exception):
            twin[index]
        if len(read) > 1:
            return name
    return None


def refuse_borrowed(seen: Identities, ids: Sequence[object]) -> None:
    """Refuse rows that hold another example's input, which would be trained on without being in the core."""
    if not (rows := [(id_, parts) for id_, parts in zip(ids, seen.parts, strict=True) if parts is not None]):
        return
    each = [
        {bytes(content), *(parts.own if parts else ())}
        for content, parts in zip(seen.contents, seen.parts, strict=True)
    ]
    counts = Counter(content for own in each for content in own)
    owners = {content: id_ for id_, own in zip(ids, each, strict=True) for content in own if counts[content] == 1}
    holders = {
        owners[content]: id_ for id_, parts in rows for content in parts.others if owners.get(content, id_) != id_
    }
    if len(holders) > _CHANCE_MATCHES * rows[0][1].may_match_by_chance:
        owner = min(holders, key=str)
        raise UnlearningError(f"The row of {holders[owner]!r} holds the input of {owner!r} too. {ONE_EXAMPLE_A_ROW}")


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
