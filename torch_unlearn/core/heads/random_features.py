"""Ridge on random non-linear features (Rahimi and Recht, 2007), from exact integer statistics."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from torch_unlearn.core import fixed, regression
from torch_unlearn.core.confidence import FOR_NON_LINEAR_HEADS
from torch_unlearn.core.describe import describe
from torch_unlearn.core.heads.head import FittedHead
from torch_unlearn.core.heads.ridge import FittedRidge, Weights
from torch_unlearn.core.inputs import measure
from torch_unlearn.core.limits import MAX_CORE, MAX_FEATURES, check_count, check_limit
from torch_unlearn.core.stored import StoredCore, pack

# The projection holds Gaussian numbers in units of 1 / _STEPS, as int8.
_STEPS = 32
# The penalty is a row's variance times this, over the part of that variance which lies between the classes.
_PENALTY, _LIGHTEST, _HEAVIEST = 0.11, 0.2, 4.0
_BLOCK = 2048


@dataclass(frozen=True)
class RandomFeatures:
    """Ridge regression on a row's direction u beside |uW|, where W is a seeded Gaussian matrix.

    W holds nothing of the data, so a request subtracts integer sums as it does under `Ridge`, and an export holds no
    row. The penalty follows from the core. A request inside the core takes time cubic in `width`.

    In an export, with W = `projection` / 32, the scores are [|uW| · √(2 / width), u, log₂ ‖x‖] @ `weight`ᵀ + `bias`.

    Args:
        width: The number of columns of W.
        seed: Seeds W.

    Raises:
        UnlearningError: If a setting is out of range.

    Example:
        >>> clf = CoreSetClassifier(head=RandomFeatures()).fit(features, labels)
    """

    width: int = 2048
    seed: int = 0

    state_keys = ("weight", "bias", "projection")
    max_core = MAX_CORE
    confidence = FOR_NON_LINEAR_HEADS

    def __post_init__(self) -> None:
        check_count(self.width, "The width")
        check_limit(self.width, MAX_FEATURES, "random features", "Lower the width.")
        check_count(self.seed, "The seed", least=0)

    def settings(self) -> dict[str, Any]:
        return {"head": describe(self)}

    def check_size(self, count: int) -> None:
        """Any core will do."""

    def fit_core(self, core: StoredCore) -> FittedHead:
        # The stream of NumPy's legacy generator is frozen, so every version draws the same matrix.
        random = np.random.RandomState(np.random.MT19937(self.seed))
        gaussian = torch.from_numpy(random.standard_normal((core.rows.shape[1] - fixed.EXTRA, self.width)))
        projection = gaussian.mul_(_STEPS).round_().clamp_(-127, 127).to(core.rows.device, torch.int8)
        return FittedRandomFeatures(self, projection, core)

    def load(self, state: dict[str, Tensor], core: StoredCore | None) -> FittedHead:
        weights = state["weight"].clone(), state["bias"].clone()
        temperature = float(state["temperature"]) if core is None else None
        return FittedRandomFeatures(self, state["projection"].clone(), core, weights, temperature)


class FittedRandomFeatures(FittedRidge):
    """`RandomFeatures` on one core, or from an export.

    The statistics of the wide rows are larger than the core, so no state holds them. They are summed at the first
    solve, and downdated from then on.
    """

    most_left_out = 2048

    def __init__(
        self,
        head: RandomFeatures,
        projection: Tensor,
        core: StoredCore | None,
        weights: Weights | None = None,
        temperature: float | None = None,
    ) -> None:
        super().__init__(core, weights, temperature)
        self.head, self.projection = head, projection
        self.scale = math.sqrt(2 / head.width) / _STEPS
        self._statistics: regression.Statistics | None = None

    def regressors(self, rows: Tensor) -> Tensor:
        # The product is a sum of integers, so it is exact, whatever rows it is computed with.
        folded = (rows[:, : -fixed.EXTRA].double() @ self.projection.double()).abs_()
        folded = folded.mul_(self.scale).round_().clamp_max_(2 * fixed.ONE - 1)
        return torch.cat((folded.to(rows.dtype), rows), 1)

    def statistics(self) -> regression.Statistics:
        assert self.core is not None
        if self._statistics is None:
            rows, labels = self.core.survivors()
            statistics = regression.Statistics(self.head.width + rows.shape[1], self.core.num_classes, rows.device)
            self._add(statistics, rows, labels, 1)
            self._statistics = statistics
        return self._statistics

    def _add(self, statistics: regression.Statistics, rows: Tensor, labels: Tensor, sign: int) -> None:
        for block, block_labels in zip(rows.split(_BLOCK), labels.split(_BLOCK), strict=True):
            statistics.add(self.regressors(block), block_labels, sign)

    def penalty(self) -> float:
        """Light where the classes lie far apart, and heavy where most of the variance is noise."""
        statistics = self.statistics()
        counts, sums = statistics.counts, statistics.sums[:, :-1]
        count = max(statistics.count, 1.0)
        mean = statistics.gram[-1, :-1] / fixed.ONE / count
        total = float(statistics.gram.diagonal()[:-1].sum() - count * mean.square().sum())
        between = float((torch.addr(sums, counts, mean, alpha=-1).square().sum(1) / counts.clamp_min(1)).sum())
        factor = min(max(_PENALTY * total / max(between, 1.0), _LIGHTEST), _HEAVIEST)
        # The floor is the size of the rounding to fixed point. It keeps a core of equal rows solvable.
        return max(total / count * factor, 1.0)

    def remove(self, rows: Tensor, labels: Tensor) -> None:
        super().remove(rows, labels)
        if self._statistics is not None:
            self._add(self._statistics, rows, labels, -1)

    def scores(self, features: Any) -> Tensor:
        """[scale · |uW|, u, log₂ ‖x‖] @ weightᵀ + bias, where u = x / ‖x‖."""
        weight, bias = self.solved()
        features, lengths = measure(features, len(self.projection), weight.device)
        directions = features / lengths
        folded = (directions @ self.projection.float()).abs() * self.scale
        return torch.cat((folded, directions, lengths.log2()), -1) @ weight.T + bias

    def state(self) -> dict[str, Tensor]:
        return super().state() | {"projection": self.projection.clone()}

    def serving_state(self) -> dict[str, Tensor]:
        return super().serving_state() | {"settings": pack(self.head.settings())}

    def to(self, device: torch.device) -> None:
        super().to(device)
        self.projection = self.projection.to(device)
        if self._statistics is not None:
            self._statistics.to(device)
