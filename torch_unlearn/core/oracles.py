"""Regression oracles other than the built-in ridge: the protocol, and kernel ridge."""

import math
from dataclasses import dataclass
from typing import Protocol

import torch
from torch import Tensor

from torch_unlearn.core.limits import check_limit
from torch_unlearn.errors import UnlearningError

MAX_KERNEL_CORE = 20_000


class Predictor(Protocol):
    """A fitted oracle. What it says of a row must not depend on the other rows that it is given."""

    def scores(self, features: Tensor) -> Tensor:
        """(n, classes) estimates of the one-hot label."""

    def widths(self, features: Tensor) -> Tensor:
        """(n,) positive numbers: how far the scores of each row might be off."""


class Oracle(Protocol):
    """A deterministic regression method. It keeps nothing between fits."""

    def fit(self, features: Tensor, labels: Tensor, num_classes: int) -> Predictor:
        """Fit float64 features to labels in which each of 0..num_classes-1 occurs."""


@dataclass(frozen=True)
class KernelRidge:
    """Ridge regression with the kernel exp(−‖x − z‖² / (bandwidth · v)), v being the variance of the fitted rows.

    The penalty makes it uniformly stable (Bousquet and Elisseeff, 2002). A fit takes time cubic in the core's size.
    """

    penalty: float = 0.1
    bandwidth: float = 0.5

    def __post_init__(self) -> None:
        if not (0 < self.penalty < math.inf and 0 < self.bandwidth < math.inf):
            raise UnlearningError(f"The penalty and the bandwidth must be positive numbers, but got {self}.")

    def fit(self, features: Tensor, labels: Tensor, num_classes: int) -> Predictor:
        check_limit(len(features), MAX_KERNEL_CORE, "core examples for KernelRidge", "Lower the budget.")
        scale = self.bandwidth * float(features.var(0, correction=0).sum()) or 1.0
        kernel = _kernel(features, features, scale)
        kernel.diagonal().add_(self.penalty)
        factor = torch.linalg.cholesky(kernel)
        targets = torch.nn.functional.one_hot(labels, num_classes).double()
        return _KernelFit(features, scale, factor, torch.cholesky_solve(targets, factor))


def _kernel(left: Tensor, right: Tensor, scale: float) -> Tensor:
    return torch.cdist(left, right).square_().div_(-scale).exp_()


@dataclass(frozen=True)
class _KernelFit:
    features: Tensor
    scale: float
    factor: Tensor
    coefficients: Tensor

    def scores(self, features: Tensor) -> Tensor:
        return _kernel(features, self.features, self.scale) @ self.coefficients

    def widths(self, features: Tensor) -> Tensor:
        kernel = _kernel(self.features, features, self.scale)
        explained = torch.linalg.solve_triangular(self.factor, kernel, upper=False).square_().sum(0)
        return (1 - explained).clamp_min_(1e-12).sqrt_()
