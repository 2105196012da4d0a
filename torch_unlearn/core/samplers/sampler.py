"""What a sampler is, how one is run, the bases of those with a budget, and the simplest of them, `Uniform`."""

import dataclasses
import math
from collections.abc import Callable
from dataclasses import dataclass, field
from fractions import Fraction
from numbers import Integral, Real
from typing import Protocol, Self

import numpy as np
import torch
from torch import Tensor

from torch_unlearn.core.describe import OMIT_NONE
from torch_unlearn.core.fixed import full_precision
from torch_unlearn.core.ids import Id, keys
from torch_unlearn.core.limits import check_core, check_count
from torch_unlearn.core.pool import NO_POSITIONS, Index, Pool, turns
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
        object.__setattr__(self, "budget", _check_amount(self.budget, "The budget"))
        self._check_seed()

    def _check_seed(self) -> None:
        if isinstance(self.seed, Integral):
            object.__setattr__(self, "seed", int(self.seed))
        check_count(self.seed, "The seed", least=0)

    def resolve(self, count: int) -> Self:
        budget = as_count(self.budget, count, math.ceil)
        check_core(min(budget, count))
        return dataclasses.replace(self, budget=budget)

    def select(self, pool: Pool) -> Tensor:
        budget = int(self.resolve(len(pool)).budget)
        return torch.arange(len(pool)) if len(pool) <= budget else self.choose(pool, budget)

    def choose(self, pool: Pool, budget: int) -> Tensor:
        """Exactly `budget` positions from a larger pool. With fewer, a pool kept whole would break law 1."""
        raise NotImplementedError

    def grow(self, pool: Pool, kept: Index) -> Index:
        """The positions that a resolved sampler adds to a core, whose own are `kept`. Its counts limit the whole."""
        new = np.setdiff1d(np.arange(len(pool)), kept)
        with_room = dataclasses.replace(self, budget=self.budget - len(kept))
        return new[query(with_room, pool.part(new)).cpu().numpy()]


@dataclass(frozen=True)
class BySubject(Budgeted):
    """A budgeted sampler whose core may be limited to a share or a count of the subjects."""

    budget: int | float | None = None  # type: ignore[assignment]
    subjects: int | float | None = field(default=None, kw_only=True, metadata=OMIT_NONE)

    def __post_init__(self) -> None:
        if self.subjects is not None:
            object.__setattr__(self, "subjects", _check_amount(self.subjects, "`subjects`"))
        if self.budget is None:
            self._check_seed()
        else:
            super().__post_init__()

    def resolve_subjects(self, count: int, owners: int) -> Self:
        """The sampler for `count` examples of `owners` subjects, with `subjects` as a count and with a budget."""
        if self.subjects is None:
            return self
        subjects = as_count(self.subjects, owners, math.floor)
        stored = min(subjects, owners)
        # Half of what that many average subjects own, and at least two examples each.
        budget = self.budget or max(math.ceil(count * stored / (2 * owners)), 2 * stored)
        return dataclasses.replace(self, budget=budget, subjects=subjects)

    def resolve(self, count: int) -> Self:
        return self if self.budget is None else super().resolve(count)

    def select(self, pool: Pool) -> Tensor:
        if self.subjects is None:
            return super().select(pool)
        if pool.subjects is None:
            raise UnlearningError(
                f"{type(self).__name__} is to keep subjects={self.subjects}, but the examples have no subjects, so "
                "it cannot tell whose they are. Pass `subjects` with the data, or take it off the sampler."
            )
        frozen = self.resolve_subjects(len(pool), len(pool.owners[0])).resolve(len(pool))
        assert isinstance(frozen.budget, int) and isinstance(frozen.subjects, int)
        if frozen.budget <= frozen.subjects:
            return Budgeted.select(frozen, pool)
        # A small pool is not kept whole here: dropping unused subjects could make one small, which would break law 1.
        return torch.from_numpy(frozen.grow(pool, NO_POSITIONS))


def _check_amount(amount: object, what: str) -> int | float:
    """A count or a share, as a plain number."""
    if isinstance(amount, Integral) and not isinstance(amount, bool) and int(amount) >= 1:
        return int(amount)
    if isinstance(amount, Real) and not isinstance(amount, bool) and 0 < float(amount) <= 1:
        return float(amount)
    raise UnlearningError(f"{what} is {amount!r}. Give a float in (0, 1] for a fraction, or an int count.")


def as_count(amount: int | float, total: int, rounding: Callable[[Fraction], int]) -> int:
    # Through the decimal form, 7% of 100 is 7 and not 7.000000000000001.
    return amount if isinstance(amount, int) else max(rounding(Fraction(str(amount)) * total), 1)


def resolve(sampler: Sampler, count: int, subjects: list[Id] | None = None) -> Sampler:
    """The sampler with its settings frozen for `count` examples, whose owners are `subjects`, if they have any."""
    if isinstance(sampler, type) or not (hasattr(sampler, "resolve") and hasattr(sampler, "select")):
        raise UnlearningError(f"{sampler!r} is not a sampler. Pass one such as GeneralBBQ().")
    if isinstance(sampler, BySubject) and subjects:
        sampler = sampler.resolve_subjects(count, len(set(keys(list(set(subjects))))))
    return sampler.resolve(count)


def query(sampler: Sampler, pool: Pool) -> Tensor:
    """The sorted positions that a resolved sampler picks."""
    with full_precision(pool.device):
        chosen = torch.as_tensor(sampler.select(pool), device=pool.device)
    if chosen.numel() == 0:
        return chosen.reshape(0).long()
    if chosen.dtype not in (torch.int32, torch.int64) or chosen.min() < 0 or chosen.max() >= len(pool):
        raise UnlearningError(f"{type(sampler).__name__}.select must return integer positions below {len(pool):,}.")
    check_core(len(chosen))
    return chosen.long().unique()


@dataclass(frozen=True)
class Uniform(BySubject):
    """A uniform sample: the examples whose ids have the smallest seeded hash.

    With `subjects`, it takes the subjects with the smallest hash, who then give one example each in turn.

    Args:
        budget: The most examples in the core: a float is a share of the dataset, rounded up, and an int is a count.
            By default 0.1, or with `subjects`, half of what that many average subjects own.
        seed: Seeds the hash.
        subjects: The most subjects in the core: a share, rounded down but at least one, or a count.

    Raises:
        UnlearningError: If a setting is out of range or, at selection, `subjects` is set and the data has none.

    Example:
        >>> CoreSetClassifier(Uniform(budget=0.05, subjects=0.15)).fit(features, labels, subjects=owners)
    """

    def __post_init__(self) -> None:
        if self.budget is None and self.subjects is None:
            object.__setattr__(self, "budget", Budgeted.budget)
        super().__post_init__()

    def choose(self, pool: Pool, budget: int) -> Tensor:
        return pool.shuffled(self.seed)[:budget]

    def grow(self, pool: Pool, kept: Index) -> Index:
        if self.subjects is None:
            return super().grow(pool, kept)
        owners, shuffled = pool.shuffled_owners(self.seed), pool.shuffled(self.seed).cpu().numpy()
        stored, room = np.unique(owners[kept]), int(self.budget or 0) - len(kept)
        joining = np.setdiff1d(owners, stored)[: min(int(self.subjects) - len(stored), room)]
        theirs = shuffled[~np.isin(shuffled, kept) & np.isin(owners[shuffled], np.union1d(stored, joining))]
        return theirs[np.lexsort((np.isin(owners[theirs], stored), turns(owners[theirs])))[:room]]
