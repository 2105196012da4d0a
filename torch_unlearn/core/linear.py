"""Predicting with the ridge head's weights."""

import math
from typing import Any, TypeVar

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from torch_unlearn.core.inputs import LONGEST, SHORTEST, measure

Array = TypeVar("Array", Tensor, NDArray[np.float32])
# Up to this many weights, a call into torch takes longer than the product of one row, and NumPy starts no threads.
_FEW_WEIGHTS = 2**16


class Linear:
    """Scores are [x / ‖x‖, log₂ ‖x‖] @ weightᵀ + bias."""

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
