"""Adding new examples to a core: how many a sampler may take, and the settings that are then frozen."""

import dataclasses
import math
from typing import Any

import numpy as np
import torch

from torch_unlearn.core.confidence import FOR_NETWORKS
from torch_unlearn.core.fixed import full_precision
from torch_unlearn.core.heads import Head, as_head
from torch_unlearn.core.limits import MAX_CORE, check_core
from torch_unlearn.core.pool import Pool, turns
from torch_unlearn.core.samplers.base import Budgeted, BySubject, Sampler, as_count, query, resolve
from torch_unlearn.core.samplers.choice import Choice, choose_core
from torch_unlearn.core.samplers.extension_stages import extend_by_example, extend_by_subject
from torch_unlearn.core.samplers.general_bbq import GeneralBBQ
from torch_unlearn.core.samplers.subject_stages import Index
from torch_unlearn.errors import UnlearningError, some


def extend_core(sampler: Sampler, pool: Pool, kept: Index, settings: dict[str, Any], head: Head | None) -> Choice:
    """Query new examples against a core.

    Args:
        sampler: The user's sampler. A share is one of the new examples, and a count limits the whole core.
        pool: The core's examples and the new ones, with every row on every rank.
        kept: The positions of the core.
        settings: The settings that were frozen with the core.
        head: The model's head, or None for a network.

    Returns:
        The grown core. Its frozen sampler keeps any part of it whole, which gives law 2.
    """
    resolved = resolve(sampler, len(pool), pool.subjects)
    if not len(kept):
        return choose_core(resolved, pool, head)
    new = np.setdiff1d(np.arange(len(pool)), kept)
    if not isinstance(sampler, Budgeted):
        return _continued(sampler, pool, kept, settings)
    with full_precision(pool.device):
        if isinstance(sampler, GeneralBBQ) and sampler.sizes_itself:
            return _self_sized(sampler, pool, kept, head)
        frozen = _frozen(sampler, pool, kept, new, settings)
        if head is not None:
            head.check_size(min(int(frozen.budget), len(pool)))
        check_core(min(int(frozen.budget), len(pool)))
        added = _within_budget(frozen, pool, kept, new)
    return _choice(pool, kept, added, frozen)


def _choice(pool: Pool, kept: Index, added: Index, frozen: Sampler, reason: str = "") -> Choice:
    positions = torch.from_numpy(np.union1d(kept, added)).to(pool.device)
    return Choice(positions, frozen, f"It had {len(kept):,}, and took {len(added):,} of the new ones. {reason}")


def _self_sized(sampler: GeneralBBQ, pool: Pool, kept: Index, head: Head | None) -> Choice:
    sampler = sampler.aiming_at(FOR_NETWORKS if head is None else head.confidence)
    heads = [as_head(part) for part in (head, sampler.oracle) if part is not None]
    most = min((part.max_core for part in heads), default=MAX_CORE)
    if len(kept) >= most:
        raise UnlearningError(
            f"The core has {len(kept):,} examples, the most that this head or oracle takes, so no new one could be "
            "stored. Nothing was changed: use another head or oracle."
        )
    added = extend_by_example(sampler, pool, kept, most)
    return _choice(pool, kept, added, dataclasses.replace(sampler, budget=len(kept) + len(added)))


def _frozen(sampler: Budgeted, pool: Pool, kept: Index, new: Index, settings: dict[str, Any]) -> Budgeted:
    """The sampler whose counts are the limits of the grown core."""
    of_new = sampler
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


def _within_budget(sampler: Budgeted, pool: Pool, kept: Index, new: Index) -> Index:
    budget, subjects = int(sampler.budget), getattr(sampler, "subjects", None)
    if isinstance(sampler, GeneralBBQ):
        return (extend_by_example if subjects is None else extend_by_subject)(sampler, pool, kept, budget)
    room = budget - len(kept)
    if subjects is None:
        return new[query(dataclasses.replace(sampler, budget=room), pool.part(new)).cpu().numpy()]
    # As `Uniform` does: people join by their hash, and then all give one example each in turn.
    owners, shuffled = pool.shuffled_owners(sampler.seed), pool.shuffled(sampler.seed).cpu().numpy()
    stored = np.unique(owners[kept])
    joining = np.setdiff1d(owners, stored)[: min(subjects - len(stored), room)]
    theirs = shuffled[np.isin(shuffled, new) & np.isin(owners[shuffled], np.union1d(stored, joining))]
    added: Index = theirs[np.lexsort((np.isin(owners[theirs], stored), turns(owners[theirs])))[:room]]
    return added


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
    return _choice(pool, kept, np.setdiff1d(chosen, kept), frozen)
