"""The columns and class names of a Hugging Face dataset, whatever its format or transform."""

import sys
from collections.abc import Sequence
from typing import Any

from torch_unlearn.data.keys import INPUT_KEYS, LABEL_KEYS, Key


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
