"""The stages in which GeneralBBQ queries single examples.

Law 1 holds because all that steers a stage, its size included, is a function of the rows queried before it.
"""

import math

import torch
from torch import Tensor

from torch_unlearn.core.confidence import Tally
from torch_unlearn.core.samplers.rankers import Ranker
from torch_unlearn.core.samplers.rare_labels import RareLabelRanker, has_enough
from torch_unlearn.core.samplers.subject_stages import Index

# A confident row sits out one stage for each this many widths by which its margin clears the queried rows'.
REST_STEP = 0.1
LONGEST_REST = 10
_NEVER = 2**30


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

    def query(self, size: int) -> None:
        """Add a stage of `size` examples, or of as many as are left."""
        if len(self.core) == self.candidates:
            return
        ranker, pool, due = self.ranker, self.ranker.pool, self.due
        ranker.learn(self.latest)
        awake = (due[pool.shard] <= self.stage).nonzero()[:, 0]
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
