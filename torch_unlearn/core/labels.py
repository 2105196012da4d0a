"""Labels as the core keeps them: a class number for each example or, for several labels, a row of flags."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from torch_unlearn.errors import UnlearningError

MULTICLASS, MULTILABEL = "multiclass", "multilabel"
UNLABELLED = -1
# The second is what torch's losses ignore by default.
UNLABELLED_MARKS = (UNLABELLED, -100)
MANY_CLASSES = 100

OTHER_TARGETS = (
    "A network can learn any target: select with Uniform(), or name a column of classes as `label_key`. "
    'For several classes an example, set task="multilabel".'
)


def check_task(task: object) -> None:
    if task not in (MULTICLASS, MULTILABEL):
        raise UnlearningError(f'The task is {task!r}. Give "{MULTICLASS}" or "{MULTILABEL}".')


def count_classes(labels: NDArray[Any], least: int = 0) -> NDArray[np.int64]:
    """The number of examples in each of at least `least` classes."""
    if labels.ndim == 2:
        return np.pad(labels.sum(0, dtype=np.int64), (0, max(least - labels.shape[1], 0)))
    return np.bincount(labels[labels >= 0], minlength=least)


def refuse_quantity(values: NDArray[Any], are_floats: bool) -> None:
    """Refuse whole numbers that look like a count or a measurement, where nobody has declared classes."""
    distinct, sizes = np.unique(values[values >= 0], return_counts=True)
    if not len(distinct) or distinct[-1] < MANY_CLASSES:
        return
    # Classes are numbered without gaps, and each has several examples. A quantity thins out towards its ends.
    lone = np.count_nonzero(sizes == 1)
    if are_floats or lone > len(distinct) / 10 or (lone and len(distinct) < distinct[-1] / 2):
        raise UnlearningError(
            f"The labels take {len(distinct):,} values from {distinct[0]:g} to {distinct[-1]:g}, like a quantity. "
            "As classes, each value would be unrelated to the next. If they are classes, say so with the model's "
            f"`num_classes` or the DataModule's `classes`. {OTHER_TARGETS}"
        )


def labelled(labels: NDArray[Any]) -> NDArray[np.int64]:
    """The positions of the examples that have a label."""
    positions = np.flatnonzero(labels >= 0) if labels.ndim == 1 else np.arange(len(labels))
    if len(positions) < len(labels) and len(np.unique(labels[positions])) < 2:
        raise UnlearningError(
            f"{len(labels) - len(positions):,} of {len(labels):,} labels are -1, which means unlabelled, and that "
            "leaves fewer than two classes to tell apart. Number the classes from 0."
        )
    return positions
