"""The numbering of the classes."""

from collections.abc import Collection, Sequence

from torch import Tensor

from torch_unlearn.core.ids import Id
from torch_unlearn.core.inputs import check_labels
from torch_unlearn.data.rows import Label
from torch_unlearn.errors import UnlearningError, some

Classes = list[str | None]


def number_labels(
    labels: list[Label],
    ids: list[Id],
    known: Sequence[str | None] | None,
    num_classes: int | None,
    reserved: Collection[int] = (),
) -> tuple[Tensor, Classes | None]:
    """Class numbers and, where the labels are names, the names by number.

    Names in `known` keep their numbers, and no new name takes one of the `reserved` ones.
    """
    names = {label for label in labels if isinstance(label, str)}
    if not names:
        return check_labels(labels, ids, num_classes), None if known is None else list(known)
    if numbers := [label for label in labels if not isinstance(label, str)]:
        raise UnlearningError(f"Some labels are names ({some(names)}) and some numbers ({numbers[0]}). Use one kind.")
    classes = extend(known or [], names, reserved)
    if num_classes is not None and len(classes) > num_classes:
        raise UnlearningError(
            f"The labels have {len(classes)} classes and the model {num_classes}, which leaves "
            f"{some(classes[num_classes:])} out of range. Raise num_classes, or mend the labels."
        )
    number = {name: place for place, name in enumerate(classes)}
    return check_labels([number[str(label)] for label in labels], ids, num_classes), classes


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
    """Numbers the labels of rows as they are read."""

    def __init__(self, classes: Sequence[str | None] | None) -> None:
        self._numbers = {name: number for number, name in enumerate(classes or ())}
        self.named = bool(classes)

    def __call__(self, label: str) -> int:
        # A class whose name was erased takes a vacant number, which the model never learned to predict.
        number = self._numbers.get(label, self._numbers.get(None))
        if number is None:
            raise UnlearningError(
                f"The label {label!r} is none of the training set's classes ({some(self._numbers)}). "
                "Mend the label, or list every class in the DataModule's `classes`."
            )
        return number
