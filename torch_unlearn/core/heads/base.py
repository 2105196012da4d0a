"""What a head is: the part of a classifier that predicts from the core."""

from typing import Any, Protocol, runtime_checkable

import torch
from torch import Tensor

from torch_unlearn.core.stored import StoredCore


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
