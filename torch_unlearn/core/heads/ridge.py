"""The ridge head: linear weights, solved from the core's integer statistics."""

import math
from dataclasses import dataclass
from typing import Any, TypeVar

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from torch_unlearn.core import fixed, ridge
from torch_unlearn.core.inputs import LONGEST, SHORTEST, measure
from torch_unlearn.core.stored import StoredCore

Array = TypeVar("Array", Tensor, NDArray[np.float32])
# Up to this many weights, a call into torch takes longer than the product of one row, and NumPy starts no threads.
_FEW_WEIGHTS = 2**16
_MOST_LEFT_OUT = 8192


@dataclass(frozen=True)
class Ridge:
    """Ridge regression on one-hot labels, the default head. Its penalty follows from the core.

    Example:
        >>> clf = CoreSetClassifier(GeneralBBQ(oracle=KernelRidge()), head=Ridge())  # the kernel only selects
    """

    state_keys = ("weight", "bias")

    def settings(self) -> dict[str, Any]:
        return {}

    def check_size(self, count: int) -> None:
        """Any core will do."""

    def fit_core(self, core: StoredCore) -> "FittedRidge":
        return FittedRidge(core)

    def load(self, state: dict[str, Tensor], core: StoredCore | None) -> "FittedRidge":
        linear = Linear(state["weight"].clone(), state["bias"].clone())
        return FittedRidge(core, linear, float(state["temperature"]) if core is None else None)


class FittedRidge:
    """Ridge on one core, or from an export. A request drops the weights, and their next use solves for them."""

    def __init__(
        self, core: StoredCore | None, linear: "Linear | None" = None, temperature: float | None = None
    ) -> None:
        self.core, self._linear, self._temperature = core, linear, temperature

    def remove(self, rows: Tensor, labels: Tensor) -> None:
        self._linear = self._temperature = None

    def _solved(self) -> "Linear":
        if self._linear is None:
            assert self.core is not None
            with fixed.full_precision(self.core.rows.device):
                self._linear = Linear(*ridge.head_weights(self.core.statistics))
        return self._linear

    def scores(self, features: Any) -> Tensor:
        return self._solved()(features)

    def temperature(self) -> float:
        if self._temperature is None and self.core is not None and len(self.core.slots) > 1:
            rows, labels = self.core.survivors()
            step = -(-len(rows) // _MOST_LEFT_OUT)
            left_out = ridge.leave_one_out(self.core.statistics, rows[::step], labels[::step])
            self._temperature = ridge.fit_temperature(*left_out)
        return self._temperature or 1.0

    def state(self) -> dict[str, Tensor]:
        return {"weight": self._solved().weight.clone(), "bias": self._solved().bias.clone()}

    def serving_state(self) -> dict[str, Tensor]:
        return self.state() | {"temperature": torch.tensor(self.temperature(), dtype=torch.float64)}

    def to(self, device: torch.device) -> None:
        if self._linear is not None:
            self._linear = Linear(self._linear.weight.to(device), self._linear.bias.to(device))


class Linear:
    """The head's weights. Scores are [x / ‖x‖, log₂ ‖x‖] @ weightᵀ + bias."""

    def __init__(self, weight: Tensor, bias: Tensor) -> None:
        self.weight, self.bias = weight, bias
        self._one_row = (1, weight.shape[1] - 1)
        self._arrays = _parts(weight.numpy(), bias.numpy()) if weight.is_cpu and weight.numel() <= _FEW_WEIGHTS else ()

    def __call__(self, features: Any) -> Tensor:
        if self._arrays and _is_plain(features) and features.shape == self._one_row:
            row = features.numpy()
            length = math.sqrt(np.vdot(row, row))
            if SHORTEST <= length <= LONGEST:
                return torch.from_numpy(_score(row, length, math.log2(length), *self._arrays))
        features, lengths = measure(features, self._one_row[1], self.weight.device)
        return _score(features, lengths, lengths.log2(), *_parts(self.weight, self.bias))


def _is_plain(features: Any) -> bool:
    """Whether NumPy may take over: nothing is recording what torch does to this tensor."""
    return (
        type(features) is Tensor
        and features.dtype is torch.float32
        and features.is_cpu
        and not (features.requires_grad or torch.jit.is_tracing() or torch.compiler.is_compiling())
    )


def _parts(weight: Array, bias: Array) -> tuple[Array, Array, Array]:
    return weight[:, :-1].T, weight[:, -1], bias


def _score(features: Array, length: Any, level: Any, direction: Array, per_octave: Array, bias: Array) -> Array:
    scores = features @ direction
    scores /= length
    scores += level * per_octave + bias
    return scores
