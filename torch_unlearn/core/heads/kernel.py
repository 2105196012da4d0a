"""Kernel ridge regression, as a head or as a sampler's oracle."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from torch_unlearn.core.heads.head import Predictor
from torch_unlearn.core.limits import check_limit, check_positive
from torch_unlearn.core.regression import as_flags

_WELL_CONDITIONED = 2**16


@dataclass(frozen=True)
class KernelRidge:
    """Ridge regression with the kernel exp(−‖x − z‖² / (bandwidth · v)), v being the variance of the fitted rows.

    The penalty makes it uniformly stable (Bousquet and Elisseeff, 2002). A fit takes time cubic in the core's size.
    A class's target is 1 / √(classes · its share), so that a class that has lost examples does not sink.

    Args:
        penalty: What is added to the diagonal of the kernel matrix.
        bandwidth: The kernel's width, in units of the rows' total variance.

    Raises:
        UnlearningError: If a setting is not positive, or the core has more than 20,000 examples.

    Example:
        >>> clf = CoreSetClassifier(GeneralBBQ(0.15), head=KernelRidge(penalty=0.4, bandwidth=2))
    """

    penalty: float = 0.1
    bandwidth: float = 0.5

    max_core = 20_000

    def __post_init__(self) -> None:
        check_positive(self.penalty, "The penalty")
        check_positive(self.bandwidth, "The bandwidth")

    def check_size(self, count: int) -> None:
        check_limit(count, self.max_core, "core examples for KernelRidge", "Lower the budget.")

    def fit(self, features: Tensor, labels: Tensor, num_classes: int) -> Predictor:
        self.check_size(len(features))
        # The kernel matrix has no eigenvalue above the number of rows, which bounds the condition number.
        precision = torch.float32 if len(features) < _WELL_CONDITIONED * self.penalty else torch.float64
        kernel = _Kernel(features, self.bandwidth, precision)
        matrix = kernel(features)
        matrix.diagonal().add_(self.penalty)
        # The transpose has LAPACK's layout, so it is factored where it stands.
        factor = matrix.T
        torch.linalg.cholesky(factor, out=factor)
        targets = as_flags(labels, num_classes).to(precision)
        if labels.ndim == 1:
            targets *= (num_classes * targets.mean(0)).rsqrt()
        # Far from every row the scores fall back to this. For several labels that must be each one's share.
        offset = None if labels.ndim == 1 else targets.mean(0)
        half = torch.linalg.solve_triangular(factor, targets if offset is None else targets - offset, upper=False)
        return _KernelFit(kernel, factor, torch.linalg.solve_triangular(matrix, half, upper=True), offset)


class _Kernel:
    """Gives the (n, fitted rows) similarities of any rows to the fitted ones."""

    def __init__(self, features: Tensor, bandwidth: float, precision: torch.dtype) -> None:
        self.mean, self.precision = features.mean(0), precision
        self.unit = math.sqrt(bandwidth * float((features - self.mean).square_().mean(0).sum())) or 1.0
        self.points = self._points(features)
        self.squares = self.points.square().sum(1)

    def _points(self, features: Tensor) -> Tensor:
        # A row that is this far out resembles none, and the clamp keeps its square finite.
        return (features - self.mean).div_(self.unit).clamp_(-1e12, 1e12).to(self.precision)

    def __call__(self, features: Tensor) -> Tensor:
        points = self._points(features)
        exponents = torch.addmm(self.squares, points, self.points.T, beta=-1, alpha=2)
        return exponents.sub_(points.square().sum(1, keepdim=True)).clamp_max_(0).exp_()


@dataclass(frozen=True)
class _KernelFit:
    kernel: _Kernel
    factor: Tensor
    coefficients: Tensor
    offset: Tensor | None

    def scores(self, features: Tensor) -> Tensor:
        scores = (self.kernel(features) @ self.coefficients).double()
        return scores if self.offset is None else scores + self.offset

    def widths(self, features: Tensor) -> Tensor:
        explained = torch.linalg.solve_triangular(self.factor, self.kernel(features).T, upper=False).square_().sum(0)
        return (1 - explained.double()).clamp_min_(1e-12).sqrt_()
