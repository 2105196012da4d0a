"""Growing a core, from nothing or from a stored one: its size, why it has that, and the settings that are frozen."""

import dataclasses
import logging
import math
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from torch_unlearn.core.confidence import FOR_NETWORKS, FOR_RIDGE
from torch_unlearn.core.fixed import full_precision
from torch_unlearn.core.heads import Head, as_head
from torch_unlearn.core.ids import keys
from torch_unlearn.core.limits import MAX_CORE, check_core
from torch_unlearn.core.pool import NO_POSITIONS, Index, Pool
from torch_unlearn.core.samplers.general_bbq import GeneralBBQ
from torch_unlearn.core.samplers.rankers import ENOUGH_EXAMPLES
from torch_unlearn.core.samplers.sampler import Budgeted, BySubject, Sampler, as_count, query, resolve
from torch_unlearn.errors import UnlearningError, some

# A budget ends far short if the oracle has come less than this part of the way from chance to confidence.
FAR_SHORT = 0.25


@dataclass(frozen=True)
class Choice:
    """A core.

    Attributes:
        positions: Its places in the pool, in ascending order.
        sampler: The sampler with all settings frozen. It picks the same core, and keeps any part of it whole.
        reason: Why it has this size, or nothing if the sampler does not say.
        is_far_short: Whether a budget ended it long before the oracle was confident.
    """

    positions: Tensor
    sampler: Sampler
    reason: str = ""
    is_far_short: bool = False

    def report(self, pool: Pool, log: logging.Logger) -> None:
        """Log how large the core is, and why."""
        size = len(self.positions)
        text = f"The core holds {size:,} of {len(pool):,} examples ({size / len(pool):.1%})"
        if pool.subjects is not None:
            owners = keys(pool.subjects)
            stored, known = len({owners[place] for place in self.positions.tolist()}), len(set(owners))
            text += f", from {stored:,} of {known:,} subjects ({stored / known:.1%})"
        log.log(logging.WARNING if self.is_far_short else logging.INFO, f"{text}. {self.reason}".rstrip())


def grow(
    sampler: Sampler,
    pool: Pool,
    head: Head | None,
    kept: Index = NO_POSITIONS,
    settings: dict[str, Any] | None = None,
) -> Choice:
    """Select a first core, or query new examples against a stored one.

    Args:
        sampler: The user's sampler. A share is one of the new examples, and a count limits the whole core.
        pool: The stored core's examples and the new ones. With a stored core, every rank has every row.
        head: The model's head, or None for a network.
        kept: The positions of the stored core.
        settings: The settings that were frozen with it.

    Returns:
        The core. Its frozen sampler keeps any part of it whole, which gives law 2.
    """
    confidence, frozen = FOR_NETWORKS if head is None else head.confidence, resolve(sampler, len(pool), pool.subjects)
    with full_precision(pool.device):
        if isinstance(sampler, GeneralBBQ) and sampler.sizes_itself:
            return _self_sized(sampler.aiming_at(confidence), pool, head, kept)
        if len(kept) and not isinstance(sampler, Budgeted):
            return _continued(sampler, pool, kept, settings or {})
        if len(kept) and isinstance(sampler, Budgeted):
            limited = _frozen(sampler, pool, kept, settings or {})
            check_size(limited, len(pool), head)
            return _extended(pool, kept, limited.grow(pool, kept), limited)
        check_size(frozen, len(pool), head)
        # A subclass may select in a way of its own.
        if type(frozen) is GeneralBBQ and frozen.subjects is None and (frozen.budget or 0) < len(pool):
            return _budgeted(frozen, pool, frozen.confidence or confidence)
        return Choice(query(frozen, pool), frozen)


def check_size(frozen: Sampler, count: int, head: Head | None) -> None:
    """Refuse a budget that would give a head, or any model, too large a core from `count` examples."""
    check_core(size := min(getattr(frozen, "budget", None) or 0, count))
    if head is not None:
        head.check_size(size)


def _self_sized(sampler: GeneralBBQ, pool: Pool, head: Head | None, kept: Index) -> Choice:
    most = min((as_head(part).max_core for part in (head, sampler.oracle) if part is not None), default=MAX_CORE)
    if len(kept) >= most:
        raise UnlearningError(
            f"The core has {len(kept):,} examples, the most that this head or oracle takes, so no new one could be "
            "stored. Nothing was changed: use another head or oracle."
        )
    stages = sampler.by_example(pool, kept, most)
    frozen, tally = dataclasses.replace(sampler, budget=len(stages.core)), stages.tally
    if len(kept):
        return _extended(pool, kept, stages.core[len(kept) :].cpu().numpy(), frozen)
    if pool.labels.ndim == 2:
        reason = f"It grows until half of the labels have {ENOUGH_EXAMPLES} examples, or it can grow no more."
    elif tally.reaches(sampler.confidence or FOR_RIDGE):
        reason = f"It stopped because the oracle is confident: it got {tally.share:.0%} of its closest calls right."
    elif len(stages.core) == len(pool):
        reason = "The examples ran out before the oracle was confident, so all are kept."
    else:
        reason = "It stopped at the most examples that this head or oracle takes, before the oracle was confident."
    return Choice(stages.core.sort().values, frozen, reason)


def _budgeted(sampler: GeneralBBQ, pool: Pool, confidence: float) -> Choice:
    stages = sampler.by_example(pool, NO_POSITIONS, int(sampler.budget or 0))
    if pool.labels.ndim == 2 or stages.tally.share - 0.5 >= FAR_SHORT * (confidence - 0.5):
        return Choice(stages.core.sort().values, sampler, "It stopped at its budget.")
    reason = (
        "It stopped at its budget, far short of where the oracle is confident, which may cost accuracy. "
        "GeneralBBQ() without a budget finds the size itself, and `torch-unlearn plan` compares budgets."
    )
    return Choice(stages.core.sort().values, sampler, reason, is_far_short=True)


def _extended(pool: Pool, kept: Index, added: Index, frozen: Sampler) -> Choice:
    positions = torch.from_numpy(np.union1d(kept, added)).to(pool.device)
    return Choice(positions, frozen, f"It had {len(kept):,}, and took {len(added):,} of the new ones.")


def _frozen(sampler: Budgeted, pool: Pool, kept: Index, settings: dict[str, Any]) -> Budgeted:
    """The sampler whose counts are the limits of the grown core."""
    of_new, new = sampler, np.setdiff1d(np.arange(len(pool)), kept)
    if isinstance(sampler, BySubject) and sampler.subjects is not None:
        if pool.subjects is None:
            raise UnlearningError("The sampler limits `subjects`, and the data has none. Take it off the sampler.")
        owners = pool.owners[1]
        stored, present = np.unique(owners[kept]), np.unique(owners[new])
        returning = len(np.intersect1d(stored, present))
        seats = _seats(sampler.subjects, len(stored), len(present), returning, settings.get("subjects") or 0)
        # Without a budget of its own, the sampler takes a part of what those people bring.
        of_new = dataclasses.replace(sampler, subjects=max(returning + seats, 1))
        of_new = of_new.resolve_subjects(len(new), len(present))
        if isinstance(sampler.subjects, int) and not returning + seats:
            raise _full(f"{len(stored):,} subjects", "subjects")
        sampler = dataclasses.replace(sampler, subjects=len(stored) + seats)
    if not isinstance(sampler.budget, int):
        return dataclasses.replace(sampler, budget=len(kept) + as_count(of_new.budget, len(new), math.ceil))
    if sampler.budget <= len(kept):
        raise _full(f"{len(kept):,} examples", "budget")
    return sampler


def _seats(limit: int | float, stored: int, present: int, returning: int, before: int) -> int:
    """How many people may join a core of `stored`, if `returning` of the `present` owners of new data are in it."""
    if isinstance(limit, int):
        return max(limit - stored, 0)
    fewest, most = (rounding(round(limit * present, 9)) - returning for rounding in (math.floor, math.ceil))
    # A share is rounded down, or up where people have left: small batches would otherwise never replace them.
    return max(fewest, min(most, before - stored), 0)


def _full(size: str, setting: str) -> UnlearningError:
    return UnlearningError(
        f"The core has {size}, and the sampler's `{setting}` leaves no room for any of the new examples. Nothing was "
        f"changed: raise `{setting}`. A count limits the whole core, and a float is a share of the new data."
    )


def _continued(sampler: Any, pool: Pool, kept: Index, settings: dict[str, Any]) -> Choice:
    """A sampler without a budget selects from the core and the new examples together, and must keep the core."""
    if dataclasses.is_dataclass(type(sampler)) and settings.get("name") == type(sampler).__name__:
        unset = [field.name for field in dataclasses.fields(sampler) if getattr(sampler, field.name) is None]
        sampler = dataclasses.replace(sampler, **{name: settings.get(name) for name in unset})
    frozen = resolve(sampler, len(pool), pool.subjects)
    chosen = query(frozen, pool).cpu().numpy()
    if len(dropped := np.setdiff1d(kept, chosen)):
        raise UnlearningError(
            f"Beside the new examples, {type(sampler).__name__} would not query the core's "
            f"{some([pool.ids[place] for place in dropped])}, so no fit could repeat the grown core. Nothing was "
            "changed: use a sampler with a budget or, for BBQ, give the new examples ids that sort after the old."
        )
    return _extended(pool, kept, np.setdiff1d(chosen, kept), frozen)
