"""Datasets with columns: a pandas DataFrame, and a Hugging Face dataset under any format or transform."""

import sys
from collections.abc import Sequence
from typing import Any

import torch
from torch.utils.data import Dataset

from torch_unlearn.core.labels import UNLABELLED
from torch_unlearn.core.tables import Columns, check_columns, is_numeric
from torch_unlearn.data.keys import INPUT_KEYS, LABEL_KEYS, Key
from torch_unlearn.errors import UnlearningError, some


class Frame(Dataset[tuple[Any, Any]]):
    """The rows of a DataFrame as (input, target) tuples.

    Args:
        input_key: The input's columns. By default a column of texts or arrays with a usual name, else all that are
            left. One column of texts or arrays is passed on as it is, and other columns as one float vector.
        label_key: The target's column, or a list of columns that make a float vector.
        reserved: The columns that hold ids and subjects.
        kinds: Those of the input's columns, if an earlier table has fixed them.
    """

    def __init__(
        self, frame: Any, input_key: Any, label_key: Any, reserved: Sequence[str], kinds: Sequence[str] | None = None
    ) -> None:
        self.frame, self.column_names = frame, frame.columns.tolist()
        if label_key is None:
            label_key = next((name for name in LABEL_KEYS if name in frame.columns), None)
        if label_key is None:
            raise UnlearningError(
                f"The table has the columns {some(self.column_names, 10)}, and which is the label is unclear. "
                "Set `label_key`."
            )
        targets: list[Any] = label_key if isinstance(label_key, list) else [label_key]
        if input_key is None:
            left = [name for name in self.column_names if name not in (*targets, *reserved)]
            input_key = next((name for name in INPUT_KEYS if name in left and not is_numeric(frame[name])), left)
        check_columns(frame, [*targets, *(input_key if isinstance(input_key, list) else [input_key])])
        if not isinstance(input_key, list) and is_numeric(frame[input_key]):
            input_key = [input_key]
        self.keys = input_key, label_key
        self._targets = Columns.first(frame, label_key) if isinstance(label_key, list) else frame[label_key].array
        if not isinstance(input_key, list):
            self._inputs = frame[input_key].array
        else:
            self._inputs = Columns(frame, input_key, kinds) if kinds else Columns.first(frame, input_key)
        self._length = len(frame)

    @property
    def columns(self) -> list[Any] | None:
        """The names of the columns that make the input, if that is a vector of them."""
        return self._inputs.names if isinstance(self._inputs, Columns) else None

    @property
    def kinds(self) -> list[str] | None:
        """The kinds of those columns."""
        return self._inputs.kinds if isinstance(self._inputs, Columns) else None

    def convert(self, kinds: Sequence[str]) -> None:
        """Read the columns as an earlier table's from now on."""
        self._inputs = Columns(self.frame, self.columns, kinds)

    def ids(self) -> list[Any] | None:
        """The DataFrame's index, where it names each row and is more than their positions."""
        index = self.frame.index
        is_usable = index.is_unique and index.inferred_type in ("integer", "string")
        return index.tolist() if is_usable and index.tolist() != list(range(len(index))) else None

    def __len__(self) -> int:
        return self._length

    def __getitem__(self, index: int) -> tuple[Any, Any]:
        index = range(self._length)[index]
        part, targets = slice(index, index + 1), self._targets
        inputs = self._inputs[part][0]
        if self.columns is not None:
            inputs = torch.from_numpy(inputs)
        if isinstance(targets, Columns):
            return inputs, torch.from_numpy(targets[part][0])
        if targets.dtype.kind == "f":
            return inputs, torch.tensor(targets[part].to_numpy("float32", na_value=float("nan"))[0])
        return inputs, UNLABELLED if targets[part].isna()[0] else targets[index]


def is_hugging_face(dataset: Any) -> bool:
    # A folder named "datasets" in the working folder can be imported too.
    kind = getattr(sys.modules.get("datasets"), "Dataset", None)
    return kind is not None and isinstance(dataset, kind)


def with_dict_rows(dataset: Any) -> Any:
    """The dataset, in the plain format if its own makes a table of each row."""
    if not is_hugging_face(dataset) or dataset.format["type"] not in ("pandas", "arrow", "polars"):
        return dataset
    return dataset.with_format(None, dataset.format["columns"])


def as_stored(dataset: Any) -> Any:
    """A Hugging Face dataset without its format or its transform, or None for one that has neither."""
    return dataset.with_format(None) if is_hugging_face(dataset) and dataset.format["type"] is not None else None


def stored_input(row: dict[str, Any], input_key: Key, others: Sequence[Any]) -> Any:
    """The input in a stored row. Where a transform makes it, that is all but the label and some `others`."""
    for name in (input_key, *INPUT_KEYS):
        if isinstance(name, str) and name in row:
            return row[name]
    rest = [value for name, value in row.items() if name not in (*LABEL_KEYS, *others)]
    return rest[0] if len(rest) == 1 else rest


def stored_column(dataset: Any, name: str) -> list[Any]:
    """A column as it is stored, with names in place of a `ClassLabel`'s numbers. No transform runs."""
    values, names = dataset.with_format(None)[name][:], _names(dataset.features[name])
    return values if names is None else [None if value in (None, -1) else names[value] for value in values]


def stored_numbers(dataset: Any, name: Any, indices: Sequence[int]) -> list[int] | None:
    """The numbers at some indices, if `name` is that of a `ClassLabel` column."""
    if not (is_hugging_face(dataset) and isinstance(name, str) and name in dataset.column_names):
        return None
    if _names(dataset.features[name]) is None:
        return None
    numbers = dataset.with_format(None)[name][:]
    return [numbers[index] for index in indices]


def class_names(dataset: Any, label_key: Key) -> list[str] | None:
    """The names that the label's column gives to its numbers."""
    keys = LABEL_KEYS if label_key is None else (label_key,)
    column = next((key for key in keys if key in dataset.column_names), None)
    return None if column is None else _names(dataset.features[column])


def _names(feature: Any) -> list[str] | None:
    """The names of a `ClassLabel`, or of a list of them."""
    names: list[str] | None = getattr(getattr(feature, "feature", feature), "names", None)
    return names
