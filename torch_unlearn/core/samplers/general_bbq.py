"""A budgeted variant of GeneralBBQ (Gentile, Wang and Zhang, 2022)."""

import math
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from torch_unlearn.core.heads import Oracle, Ridge
from torch_unlearn.core.pool import Pool, rank_in_run
from torch_unlearn.core.samplers.base import Budgeted
from torch_unlearn.core.samplers.rankers import Ranker, make_ranker

STAGES = 16
FIRST_STAGE_SHARE = 0.05
# A confident row sits out one stage for each this many widths by which its margin clears the queried rows'.
REST_STEP = 0.1
LONGEST_REST = 10


@dataclass(frozen=True)
class GeneralBBQ(Budgeted):
    """Queries, in stages, the examples that the oracle is least sure of.

    The first stage takes a few examples of every class. Each later one fits the oracle to all that were queried
    and takes those with the smallest margin / width, where the margin is the gap between the two top scores and,
    for ridge, the width is √(xᵀA⁻¹x). Confident examples sit out some stages, and are never thrown away.

    Args:
        budget: The size of the core: a float is a fraction of the dataset, rounded up, and an int is a count.
        seed: Seeds the hash of the ids that picks the first stage and decides ties.
        oracle: A regression method in place of ridge, such as `KernelRidge()`.
    """

    oracle: Oracle | Ridge | None = None

    def choose(self, pool: Pool, budget: int) -> Tensor:
        # Law 1: all that steers a stage, its size included, is a function of the rows queried before it.
        shuffled = pool.shuffled(self.seed)
        ties = torch.empty_like(shuffled).scatter_(0, shuffled, torch.arange(len(pool), device=pool.device))
        ranker = make_ranker(pool, self.oracle or Ridge())
        stages = [_first_stage(pool, shuffled, budget)]
        due = torch.zeros(len(pool), dtype=torch.int64, device=pool.device)
        for stage, size in enumerate(_stage_sizes(len(stages[0]), budget)):
            due[stages[-1]] = _QUERIED
            ranker.learn(stages[-1])
            awake = (due[pool.shard] <= stage).nonzero()[:, 0]
            if sum(pool.group.gather(len(awake))) < size:
                awake = (due[pool.shard] < _QUERIED).nonzero()[:, 0]
            margins = ranker.margins(awake)
            contenders, priorities = _contenders(ranker, awake, margins, size)
            mine = awake[contenders] + pool.shard.start
            table = pool.group.cat(torch.stack((mine.double(), priorities, margins[contenders]), 1))
            table = table[ties[table[:, 0].long()].argsort()]
            table = table[table[:, 1].argsort(stable=True)[:size]]
            stages.append(table[:, 0].long())
            rest = (margins - 2 * table[:, 2].max()).div_(REST_STEP * ranker.cap).clamp_(0, LONGEST_REST)
            due[awake + pool.shard.start] = rest.long() + stage + 1
        return torch.cat(stages)


_QUERIED = 2**30


def _first_stage(pool: Pool, shuffled: Tensor, budget: int) -> Tensor:
    labels = pool.labels[shuffled].cpu().numpy()
    by_class = np.argsort(labels, kind="stable")
    turn = np.empty_like(by_class)
    turn[by_class] = rank_in_run(labels[by_class])
    each = max(2, int(budget * FIRST_STAGE_SHARE) // int(np.count_nonzero(turn == 0)))
    early = np.flatnonzero(turn < each)
    return shuffled[torch.from_numpy(early[np.argsort(turn[early], kind="stable")][:budget])]


def _stage_sizes(start: int, budget: int) -> list[int]:
    """Stages that grow the core by a constant factor, since the oracle changes fastest while it is small."""
    totals = {round(start * (budget / start) ** (stage / STAGES)) for stage in range(STAGES + 1)}
    return [int(size) for size in np.diff(sorted(totals))]


def _contenders(ranker: Ranker, awake: Tensor, margins: Tensor, size: int) -> tuple[Tensor, Tensor]:
    """The places in `awake` of the `size` smallest margin / width, with any ties, and those values.

    A bound on the width bounds the ratio from below, so only the rows that could still win are measured.
    """
    ratios = margins / ranker.width_bounds(awake)
    known = margins == 0
    count = min(size, len(awake))
    while count:
        # On a GPU, older versions of torch refuse kthvalue in deterministic mode.
        cutoff = ratios.topk(count, largest=False, sorted=False).values.max()
        if known[ratios <= cutoff].all():
            break
        # Looking a little past the cutoff saves rounds, as measuring a row can only push it back.
        unknown = (~known & (ratios <= 1.25 * cutoff)).nonzero()[:, 0]
        ratios[unknown] = margins[unknown] / ranker.widths(awake[unknown])
        known[unknown] = True
    best = (ratios <= (cutoff if count else math.inf)).nonzero()[:, 0]
    return best, ratios[best]
