"""What a head is, the part of a classifier that predicts from the core, and the head that any oracle makes."""

from dataclasses import dataclass
from typing import Any, Protocol, runtime_checkable

import torch
from torch import Tensor

from torch_unlearn.core import fixed, regression
from torch_unlearn.core.confidence import FOR_NON_LINEAR_HEADS
from torch_unlearn.core.describe import describe
from torch_unlearn.core.inputs import measure
from torch_unlearn.core.limits import MAX_CORE
from torch_unlearn.core.stored import StoredCore
from torch_unlearn.errors import UnlearningError


class FittedHead(Protocol):
    """A head on one core. All that it holds is a function of the surviving core, to the bit."""

    def remove(self, rows: Tensor, labels: Tensor) -> None:
        """Forget these fixed-point rows, which have just left the core."""

    def scores(self, features: Any) -> Tensor:
        """(n, classes) scores of features."""

    def temperature(self) -> float:
        """The number to divide scores by, so that their softmax is calibrated."""

    def state(self) -> dict[str, Tensor]:
        """The tensors to save beside the core."""

    def serving_state(self) -> dict[str, Tensor]:
        """The tensors that predict without the core, `temperature` among them."""

    def to(self, device: torch.device) -> None:
        """Follow the core to another device."""


@runtime_checkable
class Head(Protocol):
    """A way to predict from a core. It holds settings only, so classifiers may share one.

    A config can name a head only if its methods have exactly these annotations.
    """

    @property
    def state_keys(self) -> tuple[str, ...]:
        """The keys of a fitted head's `state()`."""

    @property
    def max_core(self) -> int:
        """The size at which a core that sizes itself must stop."""

    @property
    def confidence(self) -> float:
        """How confident the oracle must be before a core that sizes itself is large enough for this head."""

    def settings(self) -> dict[str, Any]:
        """The entries that name this head in a saved state: `{"head": describe(self)}` for any new kind."""

    def check_size(self, count: int) -> None:
        """Refuse a core of `count` examples, if that is too many."""

    def fit_core(self, core: StoredCore) -> FittedHead:
        """The head on this core."""

    def load(self, state: dict[str, Tensor], core: StoredCore | None) -> FittedHead:
        """The head of a saved state. A serving state has no core."""


_BLOCK = 4096


class Predictor(Protocol):
    """A fitted oracle. What it says of a row must not depend on the other rows that it is given."""

    def scores(self, features: Tensor) -> Tensor:
        """(n, classes) estimates of the one-hot label."""

    def widths(self, features: Tensor) -> Tensor:
        """(n,) positive numbers: how far the scores of each row might be off."""


class Oracle(Protocol):
    """A deterministic regression method. It keeps nothing between fits."""

    def fit(self, features: Tensor, labels: Tensor, num_classes: int) -> Predictor:
        """Fit float64 features to labels in which each of 0..num_classes-1 occurs, or to (n, num_classes) flags."""


def fit_oracle(oracle: Oracle, rows: Tensor, labels: Tensor) -> tuple[Predictor, Tensor]:
    """The oracle fitted to fixed-point rows, and the classes that its scores stand for."""
    if labels.ndim == 1:
        present, numbers = labels.unique(return_inverse=True)
    else:
        present = labels.bool().any(0).nonzero()[:, 0]
        numbers = labels[:, present]
    with fixed.full_precision(rows.device):
        return oracle.fit(fixed.dequantize(rows), numbers, len(present)), present


@dataclass(frozen=True)
class OracleHead:
    """A head that fits an oracle to the core's rows, and fits it again after a request."""

    oracle: Oracle
    state_keys = ()
    confidence = FOR_NON_LINEAR_HEADS

    @property
    def max_core(self) -> int:
        return getattr(self.oracle, "max_core", MAX_CORE)

    def settings(self) -> dict[str, Any]:
        return {"oracle": describe(self.oracle)}

    def check_size(self, count: int) -> None:
        if hasattr(self.oracle, "check_size"):
            self.oracle.check_size(count)

    def fit_core(self, core: StoredCore) -> "FittedOracle":
        return FittedOracle(self.oracle, core)

    def load(self, state: dict[str, Tensor], core: StoredCore | None) -> "FittedOracle":
        assert core is not None, "an oracle has no serving state"
        return self.fit_core(core)


class FittedOracle:
    """An oracle on one core. It is fitted at its first use."""

    def __init__(self, oracle: Oracle, core: StoredCore) -> None:
        self.oracle, self.core = oracle, core
        self._fit: tuple[Predictor, Tensor] | None = None
        self._temperature: float | None = None

    def remove(self, rows: Tensor, labels: Tensor) -> None:
        self._fit = self._temperature = None

    def scores(self, features: Any) -> Tensor:
        features, _ = measure(features, self.core.rows.shape[1] - fixed.EXTRA, self.core.rows.device)
        shape = (*features.shape[:-1], self.core.num_classes)
        if not self.core.slots:
            return features.new_full(shape, 0.0 if self.core.labels.ndim == 1 else regression.ABSENT)
        self._fit = self._fit or fit_oracle(self.oracle, *self.core.survivors())
        blocks = features.reshape(-1, features.shape[-1]).split(_BLOCK)
        return torch.cat([self._all_classes(*self._fit, block.double()).float() for block in blocks]).reshape(shape)

    def _all_classes(self, predictor: Predictor, present: Tensor, features: Tensor) -> Tensor:
        scores = features.new_full((len(features), self.core.num_classes), regression.ABSENT)
        # A score of one label among several is positive where the label is likelier than not.
        border = 0.0 if self.core.labels.ndim == 1 else 0.5
        return scores.index_copy_(1, present, predictor.scores(features).to(scores.dtype) - border)

    def temperature(self) -> float:
        if self._temperature is None and len(self.core.slots) > 1:
            rows, labels = self.core.survivors()
            held = torch.arange(len(rows), device=rows.device) % 5 == 0
            scores = self._all_classes(
                *fit_oracle(self.oracle, rows[~held], labels[~held]), fixed.dequantize(rows[held])
            )
            self._temperature = regression.fit_temperature(scores.clamp_min(-1), labels[held])
        return self._temperature or 1.0

    def state(self) -> dict[str, Tensor]:
        return {}

    def serving_state(self) -> dict[str, Tensor]:
        raise UnlearningError(
            f"{type(self.oracle).__name__} predicts from the core itself, so there are no weights to export. "
            "Serve the whole state_dict(), or use Ridge() or RandomFeatures() as the head."
        )

    def to(self, device: torch.device) -> None:
        self._fit = None
