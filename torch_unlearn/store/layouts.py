"""Layouts: the order of a dataset whose ids are only positions, as one check byte each. 0 stands for "not read"."""

import numpy as np
from numpy.typing import NDArray

from torch_unlearn.errors import UnlearningError

Layout = NDArray[np.uint8]


def layout_of(fingerprints: NDArray[np.uint8]) -> Layout:
    return np.where(fingerprints.any(1), np.maximum(fingerprints[:, 0], 1), 0).astype(np.uint8)


def agree(first: Layout, second: Layout) -> bool:
    """Whether the positions that both know hold the same examples, and there are some."""
    first, second = first[: len(second)], second[: len(first)]
    known = (first != 0) & (second != 0)
    return bool(known.any() and (first == second)[known].all())


def shifted(name: str, change: str) -> UnlearningError:
    return UnlearningError(
        f"The examples of {name!r} are known by position only, and {change}, so an index may now mean another "
        "example. Nothing was changed. Pass `ids` that give each example its original index and new examples new "
        "ones, or repeat the earlier requests with the dataset as it was. If this is another dataset, give it its "
        "own `name`."
    )
