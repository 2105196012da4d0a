"""Any head on a table's columns, which it standardises by the surviving core."""

from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from torch_unlearn.core import fixed
from torch_unlearn.core.heads.head import FittedHead, Head
from torch_unlearn.core.modes import untraced
from torch_unlearn.core.pool import Pool, allocate, as_tensor
from torch_unlearn.core.stored import StoredCore
from torch_unlearn.errors import UnlearningError

# A value further out than this many deviations would drown the rest of its row.
_FARTHEST = 16.0


class Scaling(NamedTuple):
    """Each column's mean, and one over its deviation. That is 0 for a column that does not vary."""

    mean: Tensor
    gain: Tensor

    @classmethod
    def of(cls, values: Tensor) -> "Scaling":
        # NumPy adds the rows in their order, on one thread, so these are the same bits on every device.
        known = np.ma.masked_invalid(values.numpy(force=True))
        mean, deviation = known.mean(0).filled(0), known.std(0).filled(0)
        gain = np.divide(1, deviation, out=np.zeros_like(deviation), where=deviation > 1e-9 * np.abs(mean) + 1e-30)
        return cls(*(torch.tensor(part, dtype=torch.float32, device=values.device) for part in (mean, gain)))

    def __call__(self, values: Tensor) -> Tensor:
        """Standardised values. A missing one becomes its column's mean."""
        return ((values.float() - self.mean) * self.gain).nan_to_num(0.0).clamp(-_FARTHEST, _FARTHEST)


def standardized_pool(pool: Pool, queried: Tensor) -> Pool:
    """A table's pool with its columns scaled by the `queried` examples alone. Any other pool is left as it is."""
    if not fixed.are_whole(pool.rows):
        return pool
    mean, gain = Scaling.of(pool.features(queried))
    # A column that these few agree on may yet tell others apart.
    scaling, rows = Scaling(mean, gain.where(gain > 0, 1)), allocate(len(pool.rows), len(mean), pool.device)
    step = fixed.block_rows(pool.rows.shape[1], pool.device)
    for whole, block in zip(pool.rows.split(step), rows.split(step), strict=True):
        block.copy_(fixed.quantize(scaling(fixed.dequantize(whole.to(pool.device)))))
    return replace(pool, rows=rows)


@dataclass(frozen=True)
class Standardized:
    """A head for rows that keep their columns whole. The classifier puts it around the head that was chosen."""

    head: Head

    @property
    def state_keys(self) -> tuple[str, ...]:
        return (*self.head.state_keys, "column_mean", "column_gain")

    @property
    def max_core(self) -> int:
        return self.head.max_core

    @property
    def confidence(self) -> float:
        return self.head.confidence

    def settings(self) -> dict[str, Any]:
        return self.head.settings()

    def check_size(self, count: int) -> None:
        self.head.check_size(count)

    def fit_core(self, core: StoredCore) -> "FittedStandardized":
        return FittedStandardized(self.head, core)

    def load(self, state: dict[str, Tensor], core: StoredCore | None) -> "FittedStandardized":
        scaling = Scaling(state["column_mean"].clone(), state["column_gain"].clone())
        scaled = None if core is None else _scaled_core(core, scaling)
        return FittedStandardized(self.head, core, _Fit(scaling, self.head.load(state, scaled), scaled))


class _Fit(NamedTuple):
    scaling: Scaling
    head: FittedHead
    scaled: StoredCore | None


class FittedStandardized:
    """`Standardized` on one core, or from an export. A request moves every mean, so the head is then fitted anew."""

    def __init__(self, head: Head, core: StoredCore | None, fit: _Fit | None = None) -> None:
        self.head, self.core, self._fit = head, core, fit

    def _fitted(self) -> _Fit:
        if self._fit is None:
            self._fit = untraced(self._fit_anew)
        return self._fit

    def _fit_anew(self) -> _Fit:
        assert self.core is not None
        with fixed.full_precision(self.core.rows.device):
            scaling = Scaling.of(_values(self.core))
            scaled = _scaled_core(self.core, scaling)
            return _Fit(scaling, self.head.fit_core(scaled), scaled)

    def remove(self, rows: Tensor, labels: Tensor) -> None:
        self._fit = None

    def scores(self, features: Any) -> Tensor:
        scaling, head, _ = self._fitted()
        features = as_tensor(features).to(scaling.mean.device)
        if features.shape[-1:] != scaling.mean.shape:
            raise UnlearningError(
                f"Expected {len(scaling.mean)} values an example, as at training, but got {tuple(features.shape)}. "
                "Pass a DataFrame with the same columns, of the same types."
            )
        return head.scores(scaling(features))

    def temperature(self) -> float:
        return self._fitted().head.temperature()

    def _scaling_state(self) -> dict[str, Tensor]:
        mean, gain = self._fitted().scaling
        return {"column_mean": mean.clone(), "column_gain": gain.clone()}

    def state(self) -> dict[str, Tensor]:
        return self._fitted().head.state() | self._scaling_state()

    def serving_state(self) -> dict[str, Tensor]:
        return self._fitted().head.serving_state() | self._scaling_state()

    def to(self, device: torch.device) -> None:
        if self._fit is not None:
            (mean, gain), head, scaled = self._fit
            for part in (head,) if scaled is None else (scaled, head):
                part.to(device)
            self._fit = _Fit(Scaling(mean.to(device), gain.to(device)), head, scaled)


def _values(core: StoredCore) -> Tensor:
    rows = core.survivors()[0]
    return fixed.dequantize(rows) if len(rows) else rows.new_zeros(0, (rows.shape[1] - fixed.EXTRA) // 2).double()


def _scaled_core(core: StoredCore, scaling: Scaling) -> StoredCore:
    rows = fixed.quantize(scaling(_values(core).to(scaling.mean.device)))
    return StoredCore.of(rows, core.survivors()[1].to(rows.device), list(range(len(rows))), None, core.num_classes)
