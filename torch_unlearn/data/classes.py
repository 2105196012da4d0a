"""What a target says about an example's classes, and the numbering of those."""

import math
from collections import Counter
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from torch_unlearn.core.ids import Id
from torch_unlearn.core.inputs import check_labels
from torch_unlearn.core.labels import (
    MANY_CLASSES,
    MULTICLASS,
    MULTILABEL,
    OTHER_TARGETS,
    UNLABELLED,
    UNLABELLED_MARKS,
    refuse_quantity,
)
from torch_unlearn.core.limits import check_classes
from torch_unlearn.errors import UnlearningError, some

# A longer list of numbers is a sequence to predict, and no list of classes.
_MOST_LISTED = 256


class WholeFloat(int):
    """A label that came as a float without a fraction. It may be a class number or a measurement."""


@dataclass(frozen=True, slots=True)
class Several:
    """A list of classes or, with a `width`, the places of the ones in a vector of that many zeros and ones."""

    entries: tuple[int | str, ...]
    width: int | None = None


@dataclass(frozen=True, slots=True)
class OtherTarget:
    """A target that names no class, such as a mask. `kind` describes it, and holds none of its values."""

    kind: str

    def refusal(self, id_: object) -> UnlearningError:
        return UnlearningError(
            f"The label of {id_!r} is {self.kind}, but this sampler or model needs a class number, a name or a "
            f"one-hot vector. {OTHER_TARGETS}"
        )


Label = int | str | Several | OtherTarget


def entries_of(label: Label) -> tuple[int | str, ...]:
    """The class names or numbers that a label mentions."""
    if isinstance(label, Several):
        return label.entries
    return () if isinstance(label, OtherTarget) else (label,)


def names_in(labels: Iterable[Label]) -> set[str]:
    return {entry for label in set(labels) for entry in entries_of(label) if isinstance(entry, str)}


def parse_label(target: Any) -> Label:
    """The label that a target stands for. It depends on no other example."""
    if type(target) is int:
        return target
    if isinstance(target, Tensor | np.ndarray | np.generic):
        if math.prod(target.shape) == 1:
            return parse_label(target.item())
        return _several(target.tolist()) if target.ndim == 1 else OtherTarget(f"of shape {tuple(target.shape)}")
    if isinstance(target, list | tuple | set):
        return _several(sorted(target, key=str) if isinstance(target, set) else list(target))
    if isinstance(target, str):
        return str.__str__(target)
    if isinstance(target, int):
        return int(target)
    if isinstance(target, float) and math.isnan(target):
        return UNLABELLED
    if isinstance(target, float):
        return WholeFloat(target) if target.is_integer() else OtherTarget("a number with a fraction")
    return OtherTarget(f"a {type(target).__name__}")


def _several(values: list[Any]) -> Label:
    if len(values) == 1:
        return parse_label(values[0])
    if all(isinstance(value, str) for value in values):
        return Several(tuple(map(str, values)))
    if all(isinstance(value, int | float | np.number | np.bool_) and float(value).is_integer() for value in values):
        if set(values) <= {0, 1}:
            return Several(tuple(place for place, value in enumerate(values) if value), len(values))
        if len(values) <= _MOST_LISTED:
            return Several(tuple(map(int, values)))
    return OtherTarget(f"a list of {len(values):,} values that are no classes")


Classes = list[str | None]


def number_labels(
    labels: list[Label],
    ids: list[Id],
    known: Sequence[str | None] | None,
    num_classes: int | None,
    reserved: Collection[int] = (),
    task: str = MULTICLASS,
    are_classes: bool = False,
) -> tuple[Tensor, Classes | None]:
    """Class numbers or rows of flags and, where the classes have names, the names by number.

    Names in `known` keep their numbers, and no new name takes one of the `reserved` ones. Unless `are_classes`, or
    the classes are `known` or counted, numbers that look like a quantity are refused.

    Raises:
        UnlearningError: If the labels do not suit the task.
    """
    entries = {entry for label in set(labels) for entry in entries_of(label)}
    names, are_classes = names_in(labels), are_classes or bool(known or num_classes)
    if names and task == MULTICLASS and not are_classes:
        _refuse_texts(labels)
    if names and (numbers := entries - names - {*UNLABELLED_MARKS}):
        raise UnlearningError(f"Some labels are names ({some(names)}) and some numbers ({min(numbers)}). Use one kind.")
    classes = extend(known or [], names, reserved) if names or known is not None else None
    if names and classes and num_classes is not None and len(classes) > num_classes:
        raise UnlearningError(
            f"The labels have {len(classes)} classes and the model {num_classes}, which leaves "
            f"{some(classes[num_classes:])} out of range. Raise num_classes, or mend the labels."
        )
    width = (num_classes or len(classes or ()) or _width(labels, entries)) if task == MULTILABEL else None
    if (
        width == 2
        and not names
        and {isinstance(label, Several) and label.width == 2 for label in labels} == {True, False}
    ):
        raise UnlearningError("With two classes, [0, 1] may be two flags or list both. Give every example two flags.")
    numbering = Numbering(classes, width)
    numbered = np.array([numbering.of(label, id_) for label, id_ in zip(labels, ids, strict=True)])
    if width is None and not (are_classes or names):
        refuse_quantity(numbered, any(isinstance(label, WholeFloat) for label in labels))
    return check_labels(numbered, ids, num_classes, task), classes


def _refuse_texts(labels: list[Label]) -> None:
    lone = sum(count == 1 for count in Counter(labels).values())
    if lone > max(MANY_CLASSES, len(labels) / 2):
        raise UnlearningError(
            f"{lone:,} of {len(labels):,} labels occur once, like texts. If they are classes, list them as the "
            f"DataModule's `classes`. {OTHER_TARGETS}"
        )


def _width(labels: list[Label], entries: set[int | str]) -> int:
    """The number of classes: the length of the flags if every label is as many of them, else one above the largest."""
    widths = {label.width if isinstance(label, Several) else None for label in labels}
    width = (widths.pop() if len(widths) == 1 else None) or max([1, *map(int, entries)]) + 1
    check_classes(width)
    return width


def extend(known: Sequence[str | None], names: set[str], reserved: Collection[int]) -> Classes:
    """Give new names the vacant numbers, in alphabetical order where that is possible, and then new numbers."""
    classes = list(known)
    for name in sorted(names.difference(classes)):
        vacant = [place for place, taken in enumerate(classes) if taken is None and place not in reserved]
        if vacant:
            after = max((place for place, taken in enumerate(classes) if taken and taken < name), default=-1)
            classes[next((place for place in vacant if place > after), vacant[0])] = name
        else:
            classes.append(name)
    return classes


class Numbering:
    """Numbers the labels of rows as they are read.

    Args:
        width: For several labels an example, the number of classes.
    """

    def __init__(self, classes: Sequence[str | None] | None, width: int | None = None) -> None:
        self._numbers = {name: number for number, name in enumerate(classes or ())}
        self.named, self.width = bool(classes), width

    def of(self, label: Label, id_: object) -> int | NDArray[np.uint8]:
        """A class number, which is -1 for an unlabelled example, or with a `width`, a flag for each class."""
        if isinstance(label, OtherTarget):
            raise label.refusal(id_)
        if self.width is not None:
            return self._flags(label, self.width, id_)
        if isinstance(label, Several):
            if label.width is None or len(label.entries) != 1:
                raise UnlearningError(f"The label of {id_!r} is a list that is not one-hot. {OTHER_TARGETS}")
            label = label.entries[0]
        return self(label) if isinstance(label, str) else int(label)

    def _flags(self, label: int | str | Several, width: int, id_: object) -> NDArray[np.uint8]:
        entries = entries_of(label)
        if isinstance(label, Several) and label.width not in (None, width):
            # Zeros and ones that are not a flag for each class can only be the list of the classes 0 and 1.
            if (label.width, len(entries)) != (2, 1):
                raise UnlearningError(
                    f"The label of {id_!r} has {label.width} flags for {width} classes. Give one each."
                )
            entries = (0, 1)
        numbers = [self(entry) if isinstance(entry, str) else entry for entry in entries]
        if not all(0 <= number < width for number in numbers) or len(set(entries)) < len(entries):
            raise UnlearningError(
                f"The label of {id_!r} lists {some(numbers)}, but classes are numbered 0 to {width - 1}. Give a flag "
                "of 0 or 1 for each class, or a list of distinct classes."
            )
        flags = np.zeros(width, np.uint8)
        flags[numbers] = 1
        return flags

    def __call__(self, label: str) -> int:
        # A class whose name was erased takes a vacant number, which the model never learned to predict.
        number = self._numbers.get(label, self._numbers.get(None))
        if number is None:
            raise UnlearningError(
                f"The label {label!r} is none of the training set's classes ({some(self._numbers)}). "
                "Mend the label, or list every class in the DataModule's `classes`."
            )
        return number
