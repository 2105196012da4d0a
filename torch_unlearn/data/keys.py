"""Where a row or a batch has its input and its label."""

from collections.abc import Mapping
from typing import Any

from torch_unlearn.errors import UnlearningError

TOKEN_KEYS = ("input_ids", "token_ids")
INPUT_KEYS = (
    *("pixel_values", "image", "img", "input", "inputs", "x", "features", "embedding", "data", "text"),
    *TOKEN_KEYS,
)
LABEL_KEYS = ("label", "labels", "target", "y", "class")

# A key of a dict, a place in a tuple, or columns of a DataFrame.
Key = int | str | list[str] | None


def find(row: Any, input_key: Key = None, label_key: Key = None) -> tuple[Any, Any]:
    """Where a row has its input and its label. The second is None if nothing says."""
    if isinstance(row, tuple | list) and row:
        input_at, label_at = _place(row, input_key, "input"), _place(row, label_key, "label")
        input_at = int(label_at == 0) if input_at is None else input_at
        if label_at is None and len(row) > 1:
            label_at = int(input_at != 1)
        return input_at, label_at
    if not isinstance(row, Mapping):
        raise UnlearningError(f"A row must be an (input, label) tuple or a dict, but one is {row!r:.80}.")
    input_at = _key(row, input_key, INPUT_KEYS, "input")
    if label_key is None and not any(name in row for name in LABEL_KEYS):
        return input_at, None
    return input_at, _key(row, label_key, LABEL_KEYS, "label")


def places(batch: Any, input_key: Key = None, label_key: Key = None) -> tuple[Any, Any]:
    """Where a batch has its inputs and its labels. A `collate_fn` may have made a tuple of dict rows."""
    if isinstance(batch, tuple | list) and not hasattr(batch, "_fields"):
        input_key, label_key = (key if isinstance(key, int) else None for key in (input_key, label_key))
    input_at, label_at = find(batch, input_key, label_key)
    if label_at is None:
        raise UnlearningError(f"The label of a batch is {missing(batch)}.")
    return input_at, label_at


def input_of(batch: Any, input_key: Key = None) -> Any:
    """The input of a batch that need not have a label."""
    if isinstance(batch, Mapping):
        return batch[_key(batch, input_key, INPUT_KEYS, "input")]
    return batch[input_key if isinstance(input_key, int) else 0] if isinstance(batch, tuple | list) else batch


def missing(row: Any) -> str:
    """Why no label was found in a row."""
    if isinstance(row, Mapping):
        return f"unclear among the keys {list(row)} (set `label_key`)"
    return "missing from its tuple"


def _place(row: Any, chosen: Key, what: str) -> int | None:
    fields = getattr(row, "_fields", ())
    if chosen is None:
        return None
    if chosen in fields:
        return int(fields.index(chosen))
    if isinstance(chosen, int) and -len(row) <= chosen < len(row):
        return chosen % len(row)
    raise UnlearningError(
        f"`{what}_key` is {chosen!r}, but a row is a tuple of {len(row)}. Give a place from 0 to {len(row) - 1}."
    )


def _key(row: Mapping[Any, Any], chosen: Key, usual: tuple[str, ...], what: str) -> Any:
    for name in usual if chosen is None else (chosen,):
        if not isinstance(name, list) and name in row:
            return name
    raise UnlearningError(f"A row has the keys {list(row)}, and which is the {what} is unclear. Set `{what}_key`.")
