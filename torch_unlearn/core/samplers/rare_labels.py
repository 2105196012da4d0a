"""How GeneralBBQ ranks examples that may have several labels: by a weighted draw that favours rare ones.

Law 1 holds because a label's rarity is counted on the queried examples, and an example's lot comes from its id.
"""

import math

import numpy as np
import torch
from torch import Tensor

from torch_unlearn.core.ids import mix
from torch_unlearn.core.pool import Pool

# A core that sizes itself stops when half of its labels have this many examples.
ENOUGH_EXAMPLES = 500


def has_enough(labels: Tensor) -> bool:
    """Whether a core with these flags is large enough."""
    counts = labels.sum(0).cpu().numpy()
    return bool(counts.any() and np.median(counts[counts > 0]) >= ENOUGH_EXAMPLES)


class RareLabelRanker:
    """Priority sampling (Duffield, Lund and Thorup, 2007). A label weighs one over the root of its count in the core.

    It stands in for an oracle: the margin is an example's lot over the weight of its labels, and every width is 1.
    """

    cap = math.inf

    def __init__(self, pool: Pool, seed: int) -> None:
        self.pool = pool
        # Having no label counts as a label of its own.
        self.flags = torch.cat((pool.labels, ~pool.labels.bool().any(1, keepdim=True)), 1)
        lots = (mix(pool.hashes[pool.shard], seed) >> np.uint64(11)).astype(np.float64)
        self.lots = torch.from_numpy(lots).to(pool.device)
        self.counts = torch.ones(self.flags.shape[1], dtype=torch.float64, device=pool.device)

    def learn(self, positions: Tensor) -> None:
        self.counts += self.flags[positions].sum(0)

    def margins(self, index: Tensor) -> Tensor:
        # Integer weights have exact sums, whatever rows they are computed with.
        weights = (2**30 / self.counts.sqrt()).round()
        flags = self.flags[self.pool.shard]
        return self.lots[index] / torch.cat([flags[part].double() @ weights for part in index.split(4096)])

    def widths(self, index: Tensor) -> Tensor:
        return torch.ones_like(index, dtype=torch.float64)

    width_bounds = widths
