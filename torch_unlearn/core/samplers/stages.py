"""The stages in which GeneralBBQ queries subjects, each with a few of their examples, and single examples.

Law 1 holds because a queried subject's score rests on their stored examples alone, and dropping anyone else's
examples can only lower a score that lost.
"""

import math
from collections.abc import Iterable

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from torch_unlearn.core.confidence import Tally
from torch_unlearn.core.ids import mix
from torch_unlearn.core.pool import Index, turns
from torch_unlearn.core.samplers.rankers import Ranker, RareLabelRanker, has_enough

# An example's value is exp(−margin / scale), where the scale is this share of the core's median margin.
SCALE_SHARE = 0.25
_STEPS = 32
# A table of integers gives the same bits wherever an example stands, and sums that are exact in any order.
_VALUES = np.round(2**24 * np.exp(-np.arange(16 * _STEPS) / _STEPS))


def within_limits(positions: Index, owners: Index, budget: int, subjects: int) -> Index:
    """The start of `positions` that has at most `subjects` owners, and leaves one example for each further one."""
    positions = positions[: budget - subjects + 1]
    arrivals = np.sort(np.unique(owners[positions], return_index=True)[1])
    # The cut follows the last owner's first example. A cut before the next owner's would depend on an unused one.
    return positions if len(arrivals) < subjects else positions[: arrivals[subjects - 1] + 1]


def query_subjects(
    ranker: Ranker,
    stages: list[Tensor],
    owners: Index,
    by_owner: Index,
    stored: NDArray[np.bool_],
    counts: Iterable[int],
    each: int,
) -> None:
    """Add to `stages` a stage of new subjects for each of `counts`, and mark their examples in `stored`."""
    for count in counts:
        if stored.all():
            break
        ranker.learn(stages[-1])
        stages.append(next_subjects(ranker, torch.cat(stages), owners, by_owner[~stored[by_owner]], count, each))
        stored |= np.isin(owners, owners[stages[-1].cpu().numpy()])


def next_subjects(ranker: Ranker, core: Tensor, owners: Index, waiting: Index, count: int, each: int) -> Tensor:
    """The `each` most valuable examples of the `count` subjects for whom their values have the largest sum.

    Args:
        ranker: Has learned the `core`.
        core: The positions that were queried so far.
        owners: Each position's owner, numbered in the order that decides ties between subjects.
        waiting: The positions of the subjects who are not in the core, in the order that decides ties between them.
        count: How many subjects to query.
        each: The most examples of one subject.
    """
    levels = _levels(ranker, core)
    ranked = waiting[np.argsort(owners[waiting] * len(_VALUES) + levels[waiting], kind="stable")]
    best = ranked[turns(owners[ranked]) < each]
    scores = np.bincount(owners[best], _VALUES[levels[best]])
    winners = np.argsort(-scores, kind="stable")[:count]
    return torch.from_numpy(best[np.isin(owners[best], winners)]).to(core.device)


def _levels(ranker: Ranker, core: Tensor) -> Index:
    """Each example's place in the table of values. Every rank measures its own rows, and gets all."""
    pool = ranker.pool
    margins = pool.group.cat(ranker.margins(torch.arange(len(pool.rows), device=pool.device))).cpu().numpy()
    scale = max(SCALE_SHARE * float(np.median(margins[core.cpu().numpy()])), 1e-100)
    return np.minimum(margins / scale * _STEPS, len(_VALUES) - 1).astype(np.int64)


# A confident row sits out one stage for each this many widths by which its margin clears the queried rows'.
REST_STEP = 0.1
LONGEST_REST = 10
_NEVER = 2**30
# Scoring an example takes a product for each class and feature. Where those are many, the examples take turns.
_WEIGHTS_A_PART, _MOST_PARTS = 250_000, 8


class ExampleStages:
    """A core that grows by the examples with the smallest margin / width.

    Args:
        ranker: Has learned all of `earlier` but the last.
        earlier: The positions that were queried so far, by stage.
        candidates: The positions that the core may hold, in the order that decides ties.
    """

    def __init__(self, ranker: Ranker, earlier: list[Tensor], candidates: Index) -> None:
        pool = ranker.pool
        self.ranker, self.core, self.latest = ranker, torch.cat(earlier), earlier[-1]
        self.candidates, self.stage, self.tally = len(candidates), 0, Tally()
        order = torch.from_numpy(candidates).to(pool.device)
        self.ties = order.new_zeros(len(pool)).scatter_(0, order, torch.arange(len(order), device=pool.device))
        # The stage at which each example is next measured.
        self.due = torch.full_like(self.ties, _NEVER).index_fill_(0, order, 0).index_fill_(0, self.core, _NEVER)

    def is_enough(self, confidence: float) -> bool:
        """Whether a core that sizes itself may stop."""
        labels = self.ranker.pool.labels
        return self.tally.reaches(confidence) if labels.ndim == 1 else has_enough(labels[self.core])

    def _parts(self) -> int:
        """Into how many parts the examples are cut, if they take turns. It follows from the queried ones alone."""
        pool = self.ranker.pool
        weights = len(pool.labels[self.core].unique()) * pool.rows.shape[1]
        return min(weights // _WEIGHTS_A_PART, _MOST_PARTS)

    def query(self, size: int, may_take_turns: bool = False) -> None:
        """Add a stage of `size` examples, or of as many as are left.

        With `may_take_turns` and very many classes, it measures only a part of the examples, by a hash of their ids.
        """
        if len(self.core) == self.candidates:
            return
        ranker, pool, due = self.ranker, self.ranker.pool, self.due
        ranker.learn(self.latest)
        is_awake = due[pool.shard] <= self.stage
        if may_take_turns and (parts := self._parts()) > 1:
            is_awake &= torch.from_numpy(mix(pool.hashes[pool.shard], 2) % parts == self.stage % parts).to(pool.device)
        awake = is_awake.nonzero()[:, 0]
        if sum(pool.group.gather(len(awake))) < size:
            awake = (due[pool.shard] < _NEVER).nonzero()[:, 0]
        margins = ranker.margins(awake)
        contenders, priorities = _contenders(ranker, awake, margins, size)
        mine = awake[contenders] + pool.shard.start
        table = pool.group.cat(torch.stack((mine.double(), priorities, margins[contenders]), 1))
        table = table[self.ties[table[:, 0].long()].argsort()]
        table = table[table[:, 1].argsort(stable=True)[:size]]

        self.latest, self.stage = table[:, 0].long(), self.stage + 1
        self.core = torch.cat((self.core, self.latest))
        if not isinstance(ranker, RareLabelRanker):
            self.tally.add(ranker.guesses(self.latest), pool.labels[self.latest])
        rest = (margins - 2 * table[:, 2].max()).div_(REST_STEP * ranker.cap).clamp_(0, LONGEST_REST)
        due[awake + pool.shard.start] = rest.long() + self.stage
        due[self.latest] = _NEVER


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
