"""The columns of a pandas DataFrame as numbers. A cell is read by its column's kind, and with no statistic."""

import hashlib
import sys
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from torch_unlearn.core.ids import encode
from torch_unlearn.errors import UnlearningError, some

# A category sets two of this many flags. A list of the categories would tell of examples outside the core.
_CATEGORY_FLAGS = 64
# The kinds of column. The last three are categories, which pandas holds as integers, as floats or as anything else.
NUMBER, DATE, DURATION, CODE, FLOAT_CODE, TEXT = "number", "date", "duration", "code", "float code", "text"
_MEASURES = NUMBER, DATE, DURATION
_OF_DTYPES = dict.fromkeys("biuf", NUMBER) | {"M": DATE, "m": DURATION}
_OF_OBJECTS = {"decimal": NUMBER, "date": DATE, "datetime": DATE, "timedelta": DURATION}
_OF_CATEGORIES = {"integer": CODE, "floating": FLOAT_CODE}
_TEXTS_TRIED = 1000


def is_frame(thing: Any) -> bool:
    pandas = sys.modules.get("pandas")
    return pandas is not None and isinstance(thing, pandas.DataFrame)


def kind_of(column: Any) -> str:
    """The kind of a column, by its type alone."""
    import pandas as pd

    if isinstance(column.dtype, pd.CategoricalDtype):
        return _OF_CATEGORIES.get(column.cat.categories.inferred_type, TEXT)
    if column.dtype.kind in _OF_DTYPES:
        return _OF_DTYPES[column.dtype.kind]
    return (_OF_OBJECTS | _OF_CATEGORIES).get(pd.api.types.infer_dtype(column, skipna=True), TEXT)


def is_numeric(column: Any) -> bool:
    return kind_of(column) in _MEASURES


def _refuse_numbers_as_texts(frame: Any, names: Sequence[Any]) -> None:
    """Refuse a first table with a column that could be a quantity or a category, as after one odd cell in a file."""
    import pandas as pd

    for name in names:
        if frame[name].dtype != "category" and pd.api.types.infer_dtype(frame[name], skipna=True) == "string":
            texts = pd.Series(frame[name].dropna().unique()[:_TEXTS_TRIED], dtype=object)
            if pd.to_numeric(texts, errors="coerce").notna().mean() > 0.5:
                raise UnlearningError(
                    f"The column {name!r} holds texts, and most of them are numbers. Say what it is: a quantity by "
                    'pandas.to_numeric(column, errors="coerce"), or a category by column.astype("category").'
                )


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
    """Some columns of a DataFrame, by default all. One that has its kind is not copied until rows are asked for.

    Args:
        kinds: Those that the columns had at the first fit, to which they are converted. By default their own.
    """

    def __init__(self, frame: Any, names: Sequence[Any] | None = None, kinds: Sequence[str] | None = None) -> None:
        self.names = frame.columns.tolist() if names is None else list(names)
        check_columns(frame, self.names)
        if not self.names:
            raise UnlearningError("The table has no column to learn from. Add one, or set `input_key`.")
        self.kinds = list(kinds or (kind_of(frame[name]) for name in self.names))
        self._arrays = [_array(frame[name], kind) for name, kind in zip(self.names, self.kinds, strict=True)]
        self._starts = np.cumsum([0, *(1 if kind in _MEASURES else _CATEGORY_FLAGS for kind in self.kinds)]).tolist()
        self.shape = len(frame), self._starts[-1]

    @classmethod
    def first(cls, frame: Any, names: Sequence[Any] | None = None) -> "Columns":
        """The columns of a table that fixes their kinds."""
        columns = cls(frame, names)
        _refuse_numbers_as_texts(frame, columns.names)
        return columns

    @classmethod
    def later(cls, frame: Any, settings: Mapping[str, Any]) -> "Columns":
        """The columns of a table, as a head with these settings has met them."""
        return cls(frame, settings.get("columns"), settings.get("kinds"))

    def __len__(self) -> int:
        return self.shape[0]

    def __getitem__(self, rows: slice) -> NDArray[np.float32]:
        """(rows, width) numbers. A missing number is NaN, and a missing category sets no flag."""
        values = np.zeros((len(range(self.shape[0])[rows]), self.shape[1]), np.float32)
        for start, kind, array in zip(self._starts, self.kinds, self._arrays, strict=False):
            cells = array[rows]
            if kind in _MEASURES:
                values[:, start] = _numbers(cells)
                continue
            for row in np.flatnonzero(~np.asarray(cells.isna())):
                for flag in _flags(cells[row]):
                    values[row, start + flag] = 1
        return values


def _array(column: Any, kind: str) -> Any:
    """The values of a column as its kind. NumPy's arrays are by far the quickest to slice."""
    try:
        column = _converted(column, kind)
    except (ValueError, TypeError, OverflowError) as error:
        raise UnlearningError(
            f"The column {column.name!r} must hold a {kind} or a blank in each row, as at the first fit: "
            f"{str(error).splitlines()[0]:.200}. Nothing was changed: convert or mend it."
        ) from error
    return column.to_numpy() if isinstance(column.dtype, np.dtype) and kind == NUMBER else column.array


def _converted(column: Any, kind: str) -> Any:
    import pandas as pd

    own = kind_of(column)
    is_native = column.dtype.kind in _OF_DTYPES and (kind == NUMBER or not isinstance(column.dtype, pd.ArrowDtype))
    if own == kind and (is_native or kind not in _MEASURES):
        return column
    cells = column.astype(object).where(column.notna(), None)
    if own == TEXT:
        cells = cells.where(cells.astype(str).str.strip() != "", None)
    # Leading zeros are lost in a number, and a number says nothing of its unit.
    if kind in (TEXT, DATE, DURATION) and pd.api.types.infer_dtype(cells, skipna=True) in _OF_CATEGORIES:
        raise TypeError("it holds numbers")
    if kind == DATE:
        return pd.to_datetime(cells, utc=True, format="ISO8601")
    if kind == DURATION:
        return pd.to_timedelta(cells)
    if kind == TEXT:
        return cells
    if own in (DATE, DURATION):
        raise TypeError(f"it holds {own}s")
    return pd.to_numeric(cells).astype("Int64" if kind == CODE else float)


def _numbers(cells: Any) -> Any:
    if isinstance(cells, np.ndarray):
        return cells
    if _OF_DTYPES[cells.dtype.kind] == NUMBER:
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
