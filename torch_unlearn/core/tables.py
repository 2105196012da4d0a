"""The columns of a pandas DataFrame as numbers. Each cell is read by itself, with no statistic of its column."""

import hashlib
import sys
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from torch_unlearn.core.ids import encode
from torch_unlearn.errors import UnlearningError, some

# A category sets two of this many flags. A list of the categories would tell of examples outside the core.
_CATEGORY_FLAGS = 64
_NUMBERS, _TIMES = "biuf", "Mm"


def is_frame(thing: Any) -> bool:
    pandas = sys.modules.get("pandas")
    return pandas is not None and isinstance(thing, pandas.DataFrame)


def is_numeric(column: Any) -> bool:
    return column.dtype.kind in _NUMBERS + _TIMES


def check_columns(frame: Any, names: Sequence[Any]) -> None:
    if missing := [name for name in names if name not in frame.columns]:
        raise UnlearningError(
            f"The table has no column {some(missing)}. It has {some(list(frame.columns), 10)}: check the names."
        )
    if odd := [name for name in names if not isinstance(name, str | int)]:
        raise UnlearningError(f"A checkpoint cannot keep the column names {some(odd)}. Rename them to strings.")
    if not frame.columns.is_unique:
        repeated = list(frame.columns[frame.columns.duplicated()])
        raise UnlearningError(f"The table has several columns named {some(repeated)}. Give each its own name.")


class Columns:
    """Some columns of a DataFrame, by default all. It copies nothing until rows are asked for."""

    def __init__(self, frame: Any, names: Sequence[Any] | None = None) -> None:
        self.names = frame.columns.tolist() if names is None else list(names)
        check_columns(frame, self.names)
        if not self.names:
            raise UnlearningError("The table has no column to learn from. Add one, or set `input_key`.")
        self._arrays = [_array(frame[name]) for name in self.names]
        self._starts = np.cumsum([0, *(1 if is_numeric(a) else _CATEGORY_FLAGS for a in self._arrays)]).tolist()
        self.shape = len(frame), self._starts[-1]

    def __len__(self) -> int:
        return self.shape[0]

    def __getitem__(self, rows: slice) -> NDArray[np.float32]:
        """(rows, width) numbers. A missing number is NaN, and a missing category sets no flag."""
        values = np.zeros((len(range(self.shape[0])[rows]), self.shape[1]), np.float32)
        for start, array in zip(self._starts, self._arrays, strict=False):
            cells = array[rows]
            if is_numeric(array):
                values[:, start] = _numbers(cells)
                continue
            for row in np.flatnonzero(~np.asarray(cells.isna())):
                for flag in _flags(cells[row]):
                    values[row, start + flag] = 1
        return values


def _array(column: Any) -> Any:
    """A view of a column. NumPy's is by far the quickest to slice."""
    is_plain = isinstance(column.dtype, np.dtype) and column.dtype.kind in _NUMBERS
    return column.to_numpy() if is_plain else column.array


def _numbers(cells: Any) -> Any:
    if isinstance(cells, np.ndarray):
        return cells
    if cells.dtype.kind in _NUMBERS:
        return cells.to_numpy(np.float32, na_value=np.nan)
    times = cells.to_numpy(f"{cells.dtype.kind}8[ms]")
    return np.where(np.isnat(times), np.nan, times.view(np.int64) / 1000)


def _flags(category: Any) -> tuple[int, int]:
    if np.ndim(category):
        raise UnlearningError(
            "A column holds lists or arrays. Name it alone as `input_key`, or spread it over columns."
        )
    first, second = hashlib.sha256(encode(str(category))).digest()[:2]
    half = _CATEGORY_FLAGS // 2
    return first % half, half + second % half
