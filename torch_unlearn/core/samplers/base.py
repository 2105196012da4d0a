"""What a sampler is, how one is run, and the base of those with a budget."""

import dataclasses
import math
from dataclasses import dataclass
from fractions import Fraction
from numbers import Integral, Real
from typing import Protocol, Self

import torch
from torch import Tensor

from torch_unlearn.core.fixed import full_precision
from torch_unlearn.core.ids import Id
from torch_unlearn.core.limits import check_core, check_count
from torch_unlearn.core.pool import Pool
from torch_unlearn.errors import UnlearningError


class Sampler(Protocol):
    """Picks the core. `check_sampler` tests one against the laws."""

    def resolve(self, count: int) -> Self:
        """A sampler whose settings no longer depend on the size of the dataset, such as a budget as a count."""

    def select(self, pool: Pool) -> Tensor:
        """The positions of the examples to query."""


@dataclass(frozen=True)
class Budgeted:
    """A base for samplers with a budget. It keeps a pool within the budget whole, which gives law 2.

    Args:
        budget: The size of the core: a float is a fraction of the dataset, rounded up, and an int is a count.
        seed: Seeds the hash of the ids that decides ties.
    """

    budget: int | float = 0.1
    seed: int = 0

    def __post_init__(self) -> None:
        budget = self.budget
        if isinstance(budget, Integral) and not isinstance(budget, bool) and budget >= 1:
            object.__setattr__(self, "budget", int(budget))
        elif isinstance(budget, Real) and not isinstance(budget, bool) and 0 < budget <= 1:
            object.__setattr__(self, "budget", float(budget))
        else:
            raise UnlearningError(f"The budget is {budget!r}. Give a float in (0, 1] for a fraction, or an int count.")
        if isinstance(self.seed, Integral):
            object.__setattr__(self, "seed", int(self.seed))
        check_count(self.seed, "The seed", least=0)

    def resolve(self, count: int) -> Self:
        # Through the decimal form, 7% of 100 is 7 and not 7.000000000000001.
        budget = self.budget if isinstance(self.budget, int) else math.ceil(Fraction(str(self.budget)) * count)
        check_core(min(budget, count))
        return dataclasses.replace(self, budget=max(budget, 1))

    def select(self, pool: Pool) -> Tensor:
        budget = int(self.resolve(len(pool)).budget)
        return torch.arange(len(pool)) if len(pool) <= budget else self.choose(pool, budget)

    def choose(self, pool: Pool, budget: int) -> Tensor:
        """Exactly `budget` positions from a larger pool. With fewer, a pool kept whole would break law 1."""
        raise NotImplementedError


def resolve(sampler: Sampler, count: int, subjects: list[Id] | None = None) -> Sampler:
    if isinstance(sampler, type) or not (hasattr(sampler, "resolve") and hasattr(sampler, "select")):
        raise UnlearningError(f"{sampler!r} is not a sampler. Pass one such as GeneralBBQ(budget=0.1).")
    return sampler.resolve(count)


def query(sampler: Sampler, pool: Pool) -> Tensor:
    """The sorted positions that a resolved sampler picks."""
    with full_precision(pool.device):
        chosen = torch.as_tensor(sampler.select(pool), device=pool.device)
    if chosen.numel() == 0:
        return pool.labels[:0].clone()
    if chosen.dtype not in (torch.int32, torch.int64) or chosen.min() < 0 or chosen.max() >= len(pool):
        raise UnlearningError(f"{type(sampler).__name__}.select must return integer positions below {len(pool):,}.")
    check_core(len(chosen))
    return chosen.long().unique()
