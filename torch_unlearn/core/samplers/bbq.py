"""BBQ (Cesa-Bianchi, Gentile and Orabona, 2009), the selective sampler for linear models."""

import dataclasses
import math
from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor

from torch_unlearn.core import fixed
from torch_unlearn.core.limits import check_count
from torch_unlearn.core.pool import Pool
from torch_unlearn.errors import UnlearningError

_RUN = 128


@dataclass(frozen=True)
class BBQ:
    """Goes through the examples once, in the order of their ids, and queries x when xᵀA⁻¹x > T^(−κ).

    x is the example's direction, and A is λI plus the sum of xxᵀ over the examples queried so far.

    Args:
        kappa: κ, between 0 and 1. A larger one queries more.
        horizon: T. By default the size of the dataset.
        penalty: λ.
    """

    kappa: float = 0.3
    horizon: int | None = None
    penalty: float = 1.0

    def __post_init__(self) -> None:
        if not (0 < self.kappa < 1 and 0 < self.penalty < math.inf):
            raise UnlearningError(f"BBQ needs 0 < kappa < 1 and a positive penalty, but got {self}.")
        if self.horizon is not None:
            check_count(self.horizon, "The horizon")

    def resolve(self, count: int) -> Self:
        return dataclasses.replace(self, horizon=self.horizon or max(count, 1))

    def select(self, pool: Pool) -> Tensor:
        if fixed.are_whole(pool.rows):
            raise UnlearningError(
                "BBQ compares directions, and a table's unscaled columns have none. Use GeneralBBQ() or Uniform()."
            )
        # The factor moves the threshold off the exact ties that repeated rows produce, where rounding would decide.
        threshold = (self.horizon or max(len(pool), 1)) ** -self.kappa * (1 + 1e-9)
        columns = pool.rows.shape[1] - fixed.EXTRA
        inverse = torch.eye(columns, dtype=torch.float64, device=pool.device) / (self.penalty * fixed.ONE**2)
        queried: list[int] = []
        for rank in range(pool.group.size):
            if rank == pool.group.rank:
                queried += [pool.shard.start + place for place in _scan(pool, inverse, threshold)]
            queried, inverse = pool.group.gather((queried, inverse.cpu()))[rank]
            inverse = inverse.to(pool.device)
        return torch.tensor(queried, dtype=torch.int64)


def _scan(pool: Pool, inverse: Tensor, threshold: float) -> list[int]:
    """Query this rank's rows, and update A⁻¹ in place.

    Widths only shrink, so matrix products on a stale A⁻¹ rule most rows out. The rest are decided one at a time,
    by arithmetic that involves the row and the rows queried before it and nothing else.
    """
    queried = []
    step = fixed.block_rows(len(inverse), pool.device)
    row, direction = inverse.new_empty(len(inverse)), inverse.new_empty(len(inverse))
    for start in range(0, len(pool.rows), step):
        block = pool.rows[start : start + step, : -fixed.EXTRA].to(pool.device)
        for run in _maybe_wide(block, inverse, threshold).split(_RUN):
            run = run[_maybe_wide(block[run], inverse, threshold)]
            for place, values in zip(run.tolist(), block[run].double(), strict=True):
                width = float(torch.mv(inverse, row.copy_(values), out=direction).dot(row))
                if width > threshold:
                    inverse.addr_(direction, direction, alpha=-1 / (1 + width))
                    queried.append(start + place)
    return queried


def _maybe_wide(block: Tensor, inverse: Tensor, threshold: float) -> Tensor:
    """The rows that a quick product cannot rule out, even with the worst rounding that it could have."""
    dtype = torch.float32 if _float32_is_honest() else torch.float64
    error = 2 * (len(inverse) + 2) * torch.finfo(dtype).eps * float(torch.linalg.vector_norm(inverse)) * fixed.ONE**2
    block = block.to(dtype)
    return ((block @ inverse.to(dtype)).mul_(block).sum(1) > threshold - error).nonzero()[:, 0]


def _float32_is_honest() -> bool:
    """Whether the user has left float32 products at full precision. torch raises where the backends differ."""
    try:
        return torch.get_float32_matmul_precision() == "highest"
    except RuntimeError:
        return False
