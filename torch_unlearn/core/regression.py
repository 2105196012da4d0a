"""Ridge regression on one-hot targets, from exact integer statistics."""

import math
from dataclasses import dataclass
from itertools import pairwise

import torch
from torch import Tensor

from torch_unlearn.core import fixed
from torch_unlearn.core.fixed import ONE, PER_OCTAVE

# The score of a class that has no example in the core. It is finite so that losses stay finite.
ABSENT = -1e4
# The part of the head's scores that is plain ridge. It is the more accurate on an untouched core.
RIDGE_SHARE = 0.08
_WELL_CONDITIONED = 2**14
_STRIPS, _MANY_ROWS = 8, 128
_SMALL_TRIANGLE = 256


def strip_edges(rows: Tensor) -> list[int]:
    """Where to cut the columns, so that a product with these rows can leave out one triangle of a matrix."""
    strips = _STRIPS if len(rows) >= _MANY_ROWS else 1
    return [rows.shape[1] * number // strips for number in range(strips + 1)]


class Statistics:
    """XᵀX and YᵀX of a set of rows. They are integers held in float64."""

    def __init__(self, columns: int, num_classes: int, device: torch.device) -> None:
        self.gram = torch.zeros(columns, columns, dtype=torch.float64, device=device)
        self.sums = torch.zeros(num_classes, columns, dtype=torch.float64, device=device)

    def add(self, rows: Tensor, labels: Tensor, sign: int = 1) -> None:
        # Integer sums are exact, so subtracting a row leaves no trace of it.
        step = 4 * fixed.block_rows(rows.shape[1], rows.device)
        # XᵀX is symmetric. For many rows it pays to compute the upper half in strips, and to mirror it.
        edges = strip_edges(rows)
        for start in range(0, len(rows), step):
            block = rows[start : start + step].double()
            for left, right in pairwise(edges):
                self.gram[left:right, left:].addmm_(block[:, left:right].T, block[:, left:], alpha=sign)
            if labels.ndim == 1:
                self.sums.index_add_(0, labels[start : start + step], block, alpha=sign)
            else:
                self.sums.addmm_(labels[start : start + step].T.double(), block, alpha=sign)
        for left, right in pairwise(edges[:-1]):
            self.gram[right:, left:right] = self.gram[left:right, right:].T

    def to(self, device: torch.device) -> None:
        self.gram, self.sums = self.gram.to(device), self.sums.to(device)

    @property
    def counts(self) -> Tensor:
        return self.sums[:, -1] / ONE

    @property
    def count(self) -> float:
        """The number of rows. With several labels a row, that is not the sum of the `counts`."""
        return float(self.gram[-1, -1]) / ONE**2


@dataclass(frozen=True)
class Solution:
    """scores = (row without its constant) @ weight + bias, for the classes that are `present`."""

    weight: Tensor
    bias: Tensor
    present: Tensor
    share: Tensor
    mean: Tensor
    moments: Tensor
    factor: Tensor
    count: float
    penalty: float


def choose_penalty(trace: float, size: float, count: float) -> float:
    """The variance of a row, times a twentieth of the effective dimension tr(C)² / tr(C²), kept within [1/4, 4].

    Where a few directions hold most of the variance, the useful ones are small and a light penalty keeps them.
    `trace` and `size`, the Frobenius norm, cost one pass over the scatter matrix C, which every deletion can afford.
    """
    dimension = (trace / size) ** 2 if size else 0.0
    # The floor is the size of the rounding to fixed point. It keeps a core of equal rows solvable.
    return max(trace / count * min(max(dimension / 20, 0.25), 4.0), 1.0)


def solve(statistics: Statistics, penalty: float | None = None, quick: bool = False) -> Solution:
    """Ridge with a free intercept, for statistics of at least one row.

    With `quick`, a well-conditioned system is factored in float32, whose error is then about that of the rows.
    """
    counts = statistics.counts
    present = counts.nonzero()[:, 0]
    count = statistics.count
    total = statistics.gram[-1, :-1] / ONE
    mean, share = total / count, counts.index_select(0, present) / count
    scatter = torch.addr(statistics.gram[:-1, :-1], total, mean, alpha=-1)
    moments = torch.addr(statistics.sums.index_select(0, present)[:, :-1], share, total, alpha=-1).T
    size = math.sqrt(scatter.view(-1).dot(scatter.view(-1)))
    if penalty is None:
        penalty = choose_penalty(float(scatter.trace()), size, count)
    if quick and size < _WELL_CONDITIONED * penalty:
        scatter = scatter.float()
    scatter.diagonal().add_(penalty)
    # The transpose has LAPACK's layout, so it is factored where it stands.
    factor = scatter.T
    torch.linalg.cholesky(factor, upper=True, out=factor)
    half = torch.linalg.solve_triangular(scatter, moments.to(scatter.dtype), upper=False)
    weight = torch.linalg.solve_triangular(factor, half, upper=True).double()
    return Solution(weight, share - mean @ weight, present, share, mean, moments, factor, count, penalty)


def whitener(solution: Solution) -> Tensor:
    """The matrix M for which ‖row @ M‖² is xᵀA⁻¹x, where x is the whole row, with its constant.

    It is an upper triangle, but for its last row.
    """
    size = len(solution.factor)
    matrix = solution.factor.new_zeros(size + 1, size + 1)
    _invert(solution.factor, matrix[:-1, :-1])
    matrix[-1, :-1] = (-solution.mean / ONE) @ matrix[:-1, :-1]
    matrix[-1, -1] = solution.count**-0.5 / ONE
    return matrix


def _invert(upper: Tensor, out: Tensor) -> None:
    """Write an upper triangle's inverse into zeros. By halves it takes a third of the work of one solve."""
    if len(upper) <= _SMALL_TRIANGLE:
        identity = torch.eye(len(upper), dtype=upper.dtype, device=upper.device)
        out.copy_(torch.linalg.solve_triangular(upper, identity, upper=True))
        return
    half = len(upper) // 2
    first, second = upper[:half, :half], upper[half:, half:]
    corner = torch.linalg.solve_triangular(first, upper[:half, half:], upper=True)
    out[:half, half:] = torch.linalg.solve_triangular(second, corner, upper=True, left=False).neg_()
    _invert(first, out[:half, :half])
    _invert(second, out[half:, half:])


def balance(solution: Solution) -> tuple[Tensor, Tensor]:
    """The matrix and offset that turn centred ridge scores, score − share, into the head's scores.

    Ridge lets a class that has lost examples sink below its neighbours. Linear discriminant analysis of the scores
    puts each border between the class means instead, and those do not move when a class is thinned out. All that it
    needs follows from the statistics, and as a linear map it folds into the weights.
    """
    weight, share = solution.weight, solution.share
    identity = torch.eye(len(share), dtype=share.dtype, device=share.device)
    covariance = solution.moments.T @ weight / solution.count
    means, spread = covariance / share[:, None], float(covariance.trace())
    if spread < 1e-9:
        return identity, share
    within = torch.addmm(covariance, covariance.T, means, alpha=-1)
    within.addmm_(weight.T, weight, alpha=-solution.penalty / solution.count)
    directions = torch.linalg.solve(within.add_(identity, alpha=1e-3 * spread / len(share)), means.T)
    distances = (means * directions.T).sum(1)
    # The discriminant is brought to the scale of the ridge scores, so that the two can be mixed.
    scale = (1 - RIDGE_SHARE) * float(means.trace()) / float(distances.sum())
    offset = share.log().sub_(distances).mul_(scale / 2).add_(share, alpha=RIDGE_SHARE)
    return directions.mul_(scale).add_(identity, alpha=RIDGE_SHARE), offset


def log_odds(solution: Solution) -> tuple[Tensor, Tensor]:
    """As `balance`, for labels that do not exclude each other: the map from centred scores to each label's log-odds.

    It is linear discriminant analysis of one label's score at a time.
    """
    weight, count = solution.weight, solution.count
    # Half an example on each side keeps the odds of a label finite, even if every row has it.
    share = (solution.share * count + 0.5) / (count + 1)
    covariance = (solution.moments * weight).sum(0) / count
    gap = covariance / (share * (1 - share))
    within = covariance * (1 - gap) - weight.square().sum(0) * solution.penalty / count
    slope = gap / (within + 0.01 * gap.square()).clamp_min(1e-12)
    return torch.diag(slope), share.logit() - slope * gap * (0.5 - share)


def head_weights(
    statistics: Statistics, penalty: float | None = None, multilabel: bool = False
) -> tuple[Tensor, Tensor]:
    """The ridge head's float32 `weight` and `bias`. An empty core scores every class alike."""
    classes, columns = statistics.sums.shape
    weight = statistics.sums.new_zeros(classes, columns - 1, dtype=torch.float32)
    if multilabel and not statistics.counts.any():
        return weight, weight.new_full((classes,), ABSENT)
    if not statistics.gram[-1, -1]:
        return weight, weight.new_zeros(classes)
    solution = solve(statistics, penalty, quick=True)
    matrix, offset = log_odds(solution) if multilabel else balance(solution)
    mixed = solution.weight @ matrix
    weight.index_copy_(0, solution.present, mixed.T.float()).mul_(ONE)
    weight[:, -1].mul_(PER_OCTAVE / ONE)
    bias = (offset - solution.mean @ mixed).float()
    return weight, weight.new_full((classes,), ABSENT).index_copy_(0, solution.present, bias)


def leave_one_out(
    statistics: Statistics, rows: Tensor, labels: Tensor, penalty: float | None = None
) -> tuple[Tensor, Tensor]:
    """Each row's scores had ridge left it out at the same penalty, and its label among the classes present."""
    solution = solve(statistics, penalty)
    block = rows.double()
    labels = torch.searchsorted(solution.present, labels) if labels.ndim == 1 else labels[:, solution.present]
    targets = as_flags(labels, len(solution.present))
    leverage = (block @ whitener(solution)).square().sum(1, keepdim=True)
    residual = targets - (block[:, :-1] @ solution.weight + solution.bias)
    matrix, offset = balance(solution) if labels.ndim == 1 else log_odds(solution)
    return (targets - residual / (1 - leverage).clamp_min(1e-6) - solution.share) @ matrix + offset, labels


def as_flags(labels: Tensor, classes: int) -> Tensor:
    """(n, classes) zeros and ones, for class numbers or for labels that are that already."""
    return torch.nn.functional.one_hot(labels, classes) if labels.ndim == 1 else labels.long()


def fit_temperature(scores: Tensor, labels: Tensor) -> float:
    """The T at which softmax(scores / T) is likeliest, by bisection on the slope of the convex loss."""
    if labels.ndim == 2:
        # Each label is a choice between two classes, of which the first scores 0.
        scores, labels = torch.nn.functional.pad(scores.reshape(-1, 1), (1, 0)), labels.reshape(-1).long()
    count, classes = scores.shape
    # Smoothed targets (Platt, 1999) keep T away from zero when every row is classified correctly.
    true = (scores.gather(1, labels[:, None]).sum() * count + scores.sum() / classes) / (count + 1)
    low, high = 2.0**-10, 4.0
    for _ in range(16):
        middle = (low * high) ** 0.5
        too_sharp = (scores.div(middle).softmax(1) * scores).sum() > true
        low, high = (middle, high) if too_sharp else (low, middle)
    return high
