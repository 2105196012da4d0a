"""A budgeted variant of GeneralBBQ (Gentile, Wang and Zhang, 2022)."""

import math
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from torch_unlearn.core.heads import Oracle, Ridge
from torch_unlearn.core.pool import Pool, turns
from torch_unlearn.core.samplers.base import BySubject
from torch_unlearn.core.samplers.rankers import Ranker, make_ranker
from torch_unlearn.core.samplers.subject_stages import Index, next_subjects, within_limits

STAGES = 16
# By subject, the stages that query subjects, and those that then spend the rest of the budget on their examples.
SUBJECT_STAGES, FILLING_STAGES = 8, 4
FIRST_STAGE_SHARE = 0.05
# A confident row sits out one stage for each this many widths by which its margin clears the queried rows'.
REST_STEP = 0.1
LONGEST_REST = 10
_NEVER = 2**30


@dataclass(frozen=True)
class GeneralBBQ(BySubject):
    """Queries, in stages, the examples that the oracle is least sure of.

    The first stage takes a few examples of every class. Each later one fits the oracle to all that were queried
    and takes those with the smallest margin / width, where the margin is the gap between the two top scores and,
    for ridge, the width is √(xᵀA⁻¹x). Confident examples sit out some stages, and are never thrown away.

    With `subjects`, stages first query whole subjects, by the examples of theirs with the smallest margins. The
    rest of the budget then goes to further examples of those subjects.

    Args:
        budget: The most examples in the core: a float is a share of the dataset, rounded up, and an int is a count.
            By default 0.1, or with `subjects`, half of what that many average subjects own.
        seed: Seeds the hash that picks the first stage and decides ties.
        oracle: A regression method in place of ridge, such as `KernelRidge()`.
        subjects: The most subjects in the core: a share, rounded down but at least one, or a count.

    Raises:
        UnlearningError: If a setting is out of range or, at selection, `subjects` is set and the data has none.

    Example:
        >>> CoreSetClassifier(GeneralBBQ(budget=0.05, subjects=0.15)).fit(features, labels, subjects=owners)
    """

    oracle: Oracle | Ridge | None = None

    # Law 1: all that steers a stage, its size included, is a function of the rows queried before it.

    def choose(self, pool: Pool, budget: int) -> Tensor:
        shuffled = pool.shuffled(self.seed).cpu().numpy()
        first = torch.from_numpy(_first_stage(pool, shuffled, budget)).to(pool.device)
        ranker = make_ranker(pool, self.oracle or Ridge())
        return _query_examples(ranker, [first], shuffled, _stage_sizes(len(first), budget, STAGES))

    def choose_subjects(self, pool: Pool, budget: int, subjects: int) -> Tensor:
        shuffled, owners = pool.shuffled(self.seed).cpu().numpy(), pool.shuffled_owners(self.seed)
        by_owner = shuffled[np.argsort(owners[shuffled], kind="stable")]
        first = within_limits(_first_stage(pool, by_owner, budget), owners, budget, subjects)
        stages, stored = [torch.from_numpy(first).to(pool.device)], np.isin(owners, owners[first])
        start = len(np.unique(owners[first]))
        # Subjects arrive with about half of the budget. The other half goes to whoever owns the hardest examples.
        each = max((budget - len(first)) // (2 * max(subjects - start, 1)), 1)
        ranker = make_ranker(pool, self.oracle or Ridge())
        for count in _stage_sizes(start, subjects, SUBJECT_STAGES):
            if stored.all():
                break
            ranker.learn(stages[-1])
            stages.append(next_subjects(ranker, torch.cat(stages), owners, by_owner[~stored[by_owner]], count, each))
            stored |= np.isin(owners, owners[stages[-1].cpu().numpy()])
        sizes = _stage_sizes(sum(map(len, stages)), budget, FILLING_STAGES)
        return _query_examples(ranker, stages, shuffled[stored[shuffled]], sizes)


def _first_stage(pool: Pool, order: Index, budget: int) -> Index:
    """The first few positions of each class in `order`, with the classes taking turns."""
    turn = turns(pool.labels.cpu().numpy()[order])
    each = max(2, int(budget * FIRST_STAGE_SHARE) // int(np.count_nonzero(turn == 0)))
    early = np.flatnonzero(turn < each)
    return order[early[np.argsort(turn[early], kind="stable")][:budget]]


def _stage_sizes(start: int, end: int, stages: int) -> list[int]:
    """Stages that grow a count by a constant factor, since the oracle changes fastest while the core is small."""
    totals = {round(start * (end / start) ** (stage / stages)) for stage in range(stages + 1)}
    return [int(size) for size in np.diff(sorted(totals))]


def _query_examples(ranker: Ranker, stages: list[Tensor], candidates: Index, sizes: list[int]) -> Tensor:
    """The core after further stages of these sizes.

    Args:
        ranker: Has learned all of `stages` but the last.
        stages: The positions that were queried so far. The new stages are appended.
        candidates: The positions that the core may hold, in the order that decides ties.
        sizes: How many examples each new stage queries, as long as there are any.
    """
    pool = ranker.pool
    order = torch.from_numpy(candidates).to(pool.device)
    ties = order.new_zeros(len(pool)).scatter_(0, order, torch.arange(len(order), device=pool.device))
    # The stage at which each example is next measured.
    due = torch.full_like(ties, _NEVER).index_fill_(0, order, 0).index_fill_(0, torch.cat(stages), _NEVER)
    for stage, size in enumerate(sizes):
        if sum(map(len, stages)) == len(candidates):
            break
        ranker.learn(stages[-1])
        awake = (due[pool.shard] <= stage).nonzero()[:, 0]
        if sum(pool.group.gather(len(awake))) < size:
            awake = (due[pool.shard] < _NEVER).nonzero()[:, 0]
        margins = ranker.margins(awake)
        contenders, priorities = _contenders(ranker, awake, margins, size)
        mine = awake[contenders] + pool.shard.start
        table = pool.group.cat(torch.stack((mine.double(), priorities, margins[contenders]), 1))
        table = table[ties[table[:, 0].long()].argsort()]
        table = table[table[:, 1].argsort(stable=True)[:size]]
        stages.append(table[:, 0].long())
        rest = (margins - 2 * table[:, 2].max()).div_(REST_STEP * ranker.cap).clamp_(0, LONGEST_REST)
        due[awake + pool.shard.start] = rest.long() + stage + 1
        due[stages[-1]] = _NEVER
    return torch.cat(stages)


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
