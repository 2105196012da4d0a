"""Margins and widths of a pool's rows under an oracle fitted to the rows queried so far.

Law 1 needs both to be the same bits whatever other rows the pool holds. With several labels an example, a label's
rarity is counted on the queried examples, and an example's lot comes from its id.
"""

import math
from collections.abc import Callable
from itertools import pairwise

import numpy as np
import torch
from torch import Tensor

from torch_unlearn.core import fixed, regression
from torch_unlearn.core.heads.head import Oracle, fit_oracle
from torch_unlearn.core.heads.ridge import Ridge
from torch_unlearn.core.ids import mix
from torch_unlearn.core.pool import BATCH, Pool, seating
from torch_unlearn.errors import UnlearningError

_SLACK = 1.001
# With several labels an example, a core that sizes itself stops when half of its labels have this many examples.
ENOUGH_EXAMPLES = 500


def top_gap(scores: Tensor) -> Tensor:
    """The gap between the two largest entries in each column of a (classes, n) matrix, which is overwritten."""
    if len(scores) < 2:
        return scores.new_zeros(scores.shape[1])
    best, where = scores.max(0, keepdim=True)
    return best[0] - scores.scatter_(0, where, -math.inf).amax(0)


def _top_two(scores: Tensor, classes: Tensor) -> Tensor:
    """The best two of the `classes` for each row of (n, classes) scores. The lower class wins a tie."""
    return classes[scores.argsort(dim=1, descending=True, stable=True)[:, :2]]


class RidgeRanker:
    """Ranks by ridge. Its matrices are rounded to integers, so that every product with a row is an exact sum."""

    def __init__(self, pool: Pool) -> None:
        self.pool = pool
        columns = pool.rows.shape[1]
        self.statistics = regression.Statistics(columns, int(pool.labels.max()) + 1, pool.device)
        self.stale = torch.full((len(pool.rows),), math.inf, dtype=torch.float64, device=pool.device)
        self.penalty = 0.0

    def learn(self, positions: Tensor) -> None:
        rows = self.pool.take(positions)
        self.statistics.add(rows, self.pool.labels[positions])
        # In float32 the rounding of the factor, which depends on the number of threads, would change the core.
        solution = regression.solve(self.statistics)
        weight = torch.cat((solution.weight, solution.bias[None] / fixed.ONE))
        self.weight, self.weight_unit = fixed.to_grid(weight.T.contiguous(), 30)
        self.whitener, self.whitener_unit = fixed.to_grid(regression.whitener(solution), 30)
        # More rows only shrink a width. A penalty that falls by a factor r can widen it by √r.
        if solution.penalty < self.penalty:
            self.stale *= math.sqrt(self.penalty / solution.penalty)
        self.penalty, self.classes = solution.penalty, solution.present
        latest = rows[:: -(-len(rows) // 32)].double() @ self.whitener
        leverage = min(float(latest.mul_(self.whitener_unit).square_().sum(1).mean()), 0.99)
        # Widths are capped at the typical one of the latest queried rows, had they been left out. The cap keeps
        # outliers from crowding the core, and bounds the width of a row that was never measured.
        self.cap = math.sqrt(leverage / (1 - leverage))

    def _blocks(self, index: Tensor, measure: Callable[[Tensor], Tensor]) -> Tensor:
        parts = index.split(fixed.block_rows(self.pool.rows.shape[1], self.pool.device))
        # Fresh memory for each block would take as long as the arithmetic.
        block = self.weight.new_empty(len(parts[0]), self.pool.rows.shape[1])
        return torch.cat([measure(block[: len(part)].copy_(self.pool.local(part))) for part in parts])

    def margins(self, index: Tensor) -> Tensor:
        return self._blocks(index, lambda block: top_gap(self.weight @ block.T)).mul_(self.weight_unit)

    def guesses(self, positions: Tensor) -> Tensor:
        blocks = self.pool.take(positions).split(fixed.block_rows(self.pool.rows.shape[1], self.pool.device))
        return torch.cat([_top_two(block.double() @ self.weight.T, self.classes) for block in blocks])

    def width_bounds(self, index: Tensor) -> Tensor:
        return self.stale[index].clamp_max_(self.cap)

    def _whitened(self, block: Tensor) -> Tensor:
        """block @ whitener, without the products with its zeros. The sums are exact, so their order does not matter."""
        product, last = torch.outer(block[:, -1], self.whitener[-1]), len(self.whitener) - 1
        for left, right in pairwise(regression.strip_edges(block)):
            depth = min(right, last)
            product[:, left:right].addmm_(block[:, :depth], self.whitener[:depth, left:right])
        return product

    def widths(self, index: Tensor) -> Tensor:
        # On this grid the sum of squares is exact for every width that the cap lets through.
        unit = self.cap / 2**24
        scale = self.whitener_unit / unit
        widths = self._blocks(index, lambda block: self._whitened(block).mul_(scale).round_().square_().sum(1))
        widths.sqrt_().clamp_min_(1).mul_(unit)
        self.stale[index] = widths * _SLACK
        return widths.clamp_max_(self.cap)


class OracleRanker:
    """Ranks by any `Oracle`, in batches of a fixed shape with a fixed position for each example."""

    cap = math.inf

    def __init__(self, pool: Pool, oracle: Oracle) -> None:
        self.pool, self.oracle = pool, oracle
        self.rows, self.labels = pool.rows[:0].to(pool.device), pool.labels[:0]

    def learn(self, positions: Tensor) -> None:
        self.rows = torch.cat((self.rows, self.pool.take(positions)))
        self.labels = torch.cat((self.labels, self.pool.labels[positions]))
        self.predictor, self.classes = fit_oracle(self.oracle, self.rows, self.labels)

    def _batched(self, index: Tensor, measure: Callable[[Tensor], Tensor]) -> Tensor:
        values = torch.empty(len(index), dtype=torch.float64, device=self.pool.device)
        table = torch.from_numpy(seating(self.pool.hashes[self.pool.shard][index.cpu().numpy()]))
        for seats in table.to(index.device):
            measured = measure(fixed.dequantize(self.pool.local(index[seats])))
            values[seats[seats >= 0]] = measured[seats >= 0].double()
        if not values.isfinite().all():
            raise UnlearningError(f"{type(self.oracle).__name__} gave NaN or infinity. Mend its scores and widths.")
        return values

    def margins(self, index: Tensor) -> Tensor:
        return self._batched(index, lambda features: top_gap(self.predictor.scores(features).T.clone()))

    def guesses(self, positions: Tensor) -> Tensor:
        # These rows are all queried, so no unused one shares their batch.
        blocks = self.pool.take(positions).split(BATCH)
        return torch.cat([_top_two(self.predictor.scores(fixed.dequantize(block)), self.classes) for block in blocks])

    def width_bounds(self, index: Tensor) -> Tensor:
        return torch.full_like(index, math.inf, dtype=torch.float64)

    def widths(self, index: Tensor) -> Tensor:
        return self._batched(index, self.predictor.widths).clamp_min_(1e-300)


def has_enough(labels: Tensor) -> bool:
    """Whether a core with these flags is large enough."""
    counts = labels.sum(0).cpu().numpy()
    return bool(counts.any() and np.median(counts[counts > 0]) >= ENOUGH_EXAMPLES)


class RareLabelRanker:
    """Priority sampling (Duffield, Lund and Thorup, 2007). A label weighs one over the root of its count in the core.

    It stands in for an oracle: the margin is an example's lot over the weight of its labels, and every width is 1.
    """

    cap = math.inf

    def __init__(self, pool: Pool, seed: int) -> None:
        self.pool = pool
        # Having no label counts as a label of its own.
        self.flags = torch.cat((pool.labels, ~pool.labels.bool().any(1, keepdim=True)), 1)
        lots = (mix(pool.hashes[pool.shard], seed) >> np.uint64(11)).astype(np.float64)
        self.lots = torch.from_numpy(lots).to(pool.device)
        self.counts = torch.ones(self.flags.shape[1], dtype=torch.float64, device=pool.device)

    def learn(self, positions: Tensor) -> None:
        self.counts += self.flags[positions].sum(0)

    def margins(self, index: Tensor) -> Tensor:
        # Integer weights have exact sums, whatever rows they are computed with.
        weights = (2**30 / self.counts.sqrt()).round()
        flags = self.flags[self.pool.shard]
        return self.lots[index] / torch.cat([flags[part].double() @ weights for part in index.split(4096)])

    def widths(self, index: Tensor) -> Tensor:
        return torch.ones_like(index, dtype=torch.float64)

    width_bounds = widths


Ranker = RidgeRanker | OracleRanker | RareLabelRanker


def make_ranker(pool: Pool, oracle: Oracle | Ridge) -> Ranker:
    """The ranker for an oracle. It has learned nothing yet."""
    return RidgeRanker(pool) if isinstance(oracle, Ridge) else OracleRanker(pool, oracle)
