"""What one example's target says about its classes."""

import math
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import numpy as np
from torch import Tensor

from torch_unlearn.core.labels import OTHER_TARGETS, UNLABELLED
from torch_unlearn.errors import UnlearningError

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
