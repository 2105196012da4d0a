"""Selecting a core for a model: the positions, the settings that are then frozen, and why it has that size."""

import dataclasses
import logging
from dataclasses import dataclass

import torch
from torch import Tensor

from torch_unlearn.core.confidence import FOR_NETWORKS, FOR_RIDGE, Tally
from torch_unlearn.core.fixed import full_precision
from torch_unlearn.core.heads import Head, as_head
from torch_unlearn.core.ids import keys
from torch_unlearn.core.limits import MAX_CORE
from torch_unlearn.core.pool import Pool
from torch_unlearn.core.samplers.base import Sampler, query
from torch_unlearn.core.samplers.general_bbq import GeneralBBQ
from torch_unlearn.core.samplers.rare_labels import ENOUGH_EXAMPLES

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


def choose_core(sampler: Sampler, pool: Pool, head: Head | None) -> Choice:
    """Run a resolved sampler for a model with this head, or with None, for a network."""
    confidence = FOR_NETWORKS if head is None else head.confidence
    if isinstance(sampler, GeneralBBQ) and sampler.sizes_itself:
        return _self_sized(sampler.aiming_at(confidence), pool, MAX_CORE if head is None else head.max_core)
    # A subclass may select in a way of its own.
    if type(sampler) is GeneralBBQ and sampler.subjects is None and (sampler.budget or 0) < len(pool):
        return _budgeted(sampler, pool, sampler.confidence or confidence)
    return Choice(query(sampler, pool), sampler)


def _run(sampler: GeneralBBQ, pool: Pool, most: int) -> tuple[Tensor, Tally]:
    with full_precision(pool.device):
        stages = sampler.run_stages(pool, most)
        return torch.sort(stages.core).values, stages.tally


def _self_sized(sampler: GeneralBBQ, pool: Pool, most: int) -> Choice:
    most = most if sampler.oracle is None else min(most, as_head(sampler.oracle).max_core)
    positions, tally = _run(sampler, pool, most)
    if pool.labels.ndim == 2:
        reason = f"It grows until half of the labels have {ENOUGH_EXAMPLES} examples, or it can grow no more."
    elif tally.reaches(sampler.confidence or FOR_RIDGE):
        reason = f"It stopped because the oracle is confident: it got {tally.share:.0%} of its closest calls right."
    elif len(positions) == len(pool):
        reason = "The examples ran out before the oracle was confident, so all are kept."
    else:
        reason = "It stopped at the most examples that this head or oracle takes, before the oracle was confident."
    return Choice(positions, dataclasses.replace(sampler, budget=len(positions)), reason)


def _budgeted(sampler: GeneralBBQ, pool: Pool, confidence: float) -> Choice:
    positions, tally = _run(sampler, pool, int(sampler.budget or 0))
    if pool.labels.ndim == 2 or tally.share - 0.5 >= FAR_SHORT * (confidence - 0.5):
        return Choice(positions, sampler, "It stopped at its budget.")
    reason = (
        "It stopped at its budget, far short of where the oracle is confident, which may cost accuracy. "
        "GeneralBBQ() without a budget finds the size itself, and `torch-unlearn plan` compares budgets."
    )
    return Choice(positions, sampler, reason, is_far_short=True)
