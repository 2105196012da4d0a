"""The ridge head: linear weights, solved from the core's integer statistics."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from torch_unlearn.core import fixed, regression
from torch_unlearn.core.confidence import FOR_RIDGE
from torch_unlearn.core.heads.head import FittedHead
from torch_unlearn.core.inputs import measure
from torch_unlearn.core.limits import MAX_CORE
from torch_unlearn.core.modes import untraced
from torch_unlearn.core.stored import StoredCore

Weights = tuple[Tensor, Tensor]


@dataclass(frozen=True)
class Ridge:
    """Ridge regression on one-hot labels, the default head. Its penalty follows from the core.

    It regresses on a row's direction and on log₂ ‖x‖ / 16, with a free intercept. The penalty is
    tr(C) · clip(tr(C)² / (20 tr(C²)), 1/4, 4), where C is the covariance of the core's rows. The scores are 92% a
    linear discriminant of the ridge scores, whose class means do not move when a class is thinned out. Probabilities
    use a temperature that is fitted to leave-one-out scores.

    Example:
        >>> clf = CoreSetClassifier(GeneralBBQ(oracle=KernelRidge()), head=Ridge())  # the kernel only selects
    """

    state_keys = ("weight", "bias")
    max_core = MAX_CORE
    confidence = FOR_RIDGE

    def settings(self) -> dict[str, Any]:
        return {}

    def check_size(self, count: int) -> None:
        """Any core will do."""

    def fit_core(self, core: StoredCore) -> FittedHead:
        return FittedRidge(core)

    def load(self, state: dict[str, Tensor], core: StoredCore | None) -> FittedHead:
        weights = state["weight"].clone(), state["bias"].clone()
        return FittedRidge(core, weights, float(state["temperature"]) if core is None else None)


class FittedRidge:
    """Ridge on one core, or from an export. A request drops the weights, and their next use solves for them."""

    # The most rows that the temperature is fitted to.
    most_left_out = 8192

    def __init__(self, core: StoredCore | None, weights: Weights | None = None, temperature: float | None = None):
        self.core, self._weights, self._temperature = core, weights, temperature

    def remove(self, rows: Tensor, labels: Tensor) -> None:
        self._weights = self._temperature = None

    def regressors(self, rows: Tensor) -> Tensor:
        """The fixed-point rows that are regressed on, for some of the core's."""
        return rows

    def statistics(self) -> regression.Statistics:
        """The statistics of the core's regressors."""
        assert self.core is not None
        return self.core.statistics

    def penalty(self) -> float | None:
        """The penalty, or None for that of `regression.choose_penalty`."""
        return None

    def solved(self) -> Weights:
        if self._weights is None:
            self._weights = untraced(self._solve)
        return self._weights

    def _solve(self) -> Weights:
        assert self.core is not None
        with fixed.full_precision(self.core.rows.device):
            return regression.head_weights(self.statistics(), self.penalty(), self.core.labels.ndim == 2)

    def scores(self, features: Any) -> Tensor:
        """[x / ‖x‖, log₂ ‖x‖] @ weightᵀ + bias."""
        weight, bias = self.solved()
        features, lengths = measure(features, weight.shape[1] - 1, weight.device)
        scores = features @ weight[:, :-1].T
        scores /= lengths
        scores += lengths.log2() * weight[:, -1] + bias
        return scores

    def temperature(self) -> float:
        if self._temperature is None and self.core is not None and len(self.core.slots) > 1:
            rows, labels = self.core.survivors()
            step = -(-len(rows) // self.most_left_out)
            rows, labels = self.regressors(rows[::step]), labels[::step]
            left_out = regression.leave_one_out(self.statistics(), rows, labels, self.penalty())
            self._temperature = regression.fit_temperature(*left_out)
        return self._temperature or 1.0

    def state(self) -> dict[str, Tensor]:
        weight, bias = self.solved()
        return {"weight": weight.clone(), "bias": bias.clone()}

    def serving_state(self) -> dict[str, Tensor]:
        return self.state() | {"temperature": torch.tensor(self.temperature(), dtype=torch.float64)}

    def to(self, device: torch.device) -> None:
        if self._weights is not None:
            weight, bias = self._weights
            self._weights = weight.to(device), bias.to(device)
