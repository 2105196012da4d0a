"""Reading a dataset's rows as an input and a label."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np
from torch import Tensor
from torch.utils.data import IterableDataset, Subset

from torch_unlearn.data.folders import Folders
from torch_unlearn.errors import UnlearningError, some

INPUT_KEYS = ("pixel_values", "image", "img", "input", "inputs", "x", "features", "embedding", "data", "text")
LABEL_KEYS = ("label", "labels", "target", "y", "class")
_SEQUENCES = (tuple, list)

Label = int | str


def check_dataset(dataset: Any, what: str) -> None:
    if isinstance(dataset, dict) and isinstance(next(iter(dataset), None), str):
        raise UnlearningError(f"The {what} is a {type(dataset).__name__} of {some(dataset)}. Pass one split of it.")
    if isinstance(dataset, IterableDataset) or not (hasattr(dataset, "__getitem__") and hasattr(dataset, "__len__")):
        raise UnlearningError(
            f"The {what} is a {type(dataset).__name__}, which is iterable at most: an example cannot be read again "
            "by its index. Pass a map-style dataset, with __getitem__ and __len__."
        )
    if len(dataset) == 0:
        raise UnlearningError(f"The {what} is empty. Pass one with examples.")


def unwrap(dataset: Any) -> tuple[Any, Sequence[int]]:
    """The dataset under any `Subset`s, and the indices in it of the given dataset's examples."""
    if not isinstance(dataset, Subset):
        return dataset, range(len(dataset))
    base, indices = unwrap(dataset.dataset)
    return base, [indices[int(index)] for index in dataset.indices]


@contextmanager
def naming(id_: object) -> Iterator[None]:
    """Say which example an error in the block is about."""
    try:
        yield
    except Exception as error:
        raise _unreadable(id_, error) from error


def _unreadable(id_: object, error: Exception) -> UnlearningError:
    kind = "" if isinstance(error, UnlearningError) else f"{type(error).__name__}: "
    return UnlearningError(f"Example {id_!r} cannot be read: {kind}{error}")


class Rows:
    """A dataset whose rows are (input, label, ...) tuples or dicts."""

    def __init__(self, dataset: Any, input_key: str | None = None, label_key: str | None = None) -> None:
        self.dataset, self.keys = dataset, (input_key, label_key)
        self.folders = Folders.of(dataset)
        self.folder_classes = None if self.folders is None else self.folders.classes

    @property
    def plain_folders(self) -> Folders | None:
        """The folders, if the library may open their files itself."""
        return self.folders if self.folders is not None and self.folders.is_plain() else None

    def __deepcopy__(self, memo: dict[int, Any]) -> "Rows":
        return self

    def read(self, index: int, id_: object) -> Any:
        try:
            return self.dataset[index]
        except Exception as error:
            raise _unreadable(id_, error) from error

    def places(self, row: Any, id_: object) -> tuple[Any, Any]:
        try:
            return places(row, *self.keys)
        except UnlearningError as error:
            raise _unreadable(id_, error) from error

    def split(self, row: Any, index: int, id_: object) -> tuple[Any, Label]:
        input_at, label_at = self.places(row, id_)
        label = row[label_at]
        if isinstance(label, Tensor | np.ndarray | np.generic) and label.reshape(-1).shape == (1,):
            label = label.item()
        if isinstance(label, str):
            return row[input_at], str.__str__(label)
        if not (isinstance(label, int) or (isinstance(label, float) and label.is_integer())):
            raise UnlearningError(f"The label of {id_!r} is {label!r:.60}. A label is one class number or one name.")
        if self.folders is None:
            return row[input_at], int(label)
        with naming(id_):
            return row[input_at], self.folders.label(index, int(label))

    def rebuild(self, row: Any, inputs: Any, label: int | None) -> Any:
        """The row with another input and, unless it is None, another label."""
        input_at, label_at = places(row, *self.keys)
        label = row[label_at] if label is None else label
        if isinstance(row, Mapping):
            return {**row, input_at: inputs, label_at: label}
        values = (inputs, label, *row[2:])
        return type(row)(*values) if hasattr(row, "_fields") else type(row)(values)


def places(row: Any, input_key: str | None = None, label_key: str | None = None) -> tuple[Any, Any]:
    """Where a row has its input and its label."""
    if isinstance(row, _SEQUENCES) and len(row) >= 2:
        return 0, 1
    if isinstance(row, Mapping):
        return _key(row, input_key, INPUT_KEYS, "input"), _key(row, label_key, LABEL_KEYS, "label")
    raise UnlearningError(f"A row must be an (input, label) tuple or a dict, but one is {row!r:.80}.")


def input_of(batch: Any, input_key: str | None = None) -> Any:
    """The input of a batch that need not have a label."""
    if isinstance(batch, Mapping):
        return batch[_key(batch, input_key, INPUT_KEYS, "input")]
    return batch[0] if isinstance(batch, _SEQUENCES) else batch


def _key(row: Mapping[str, Any], chosen: str | None, usual: tuple[str, ...], what: str) -> str:
    for name in (chosen,) if chosen else usual:
        if name in row:
            return name
    raise UnlearningError(f"A row has the keys {list(row)}, and which is the {what} is unclear. Set `{what}_key`.")
