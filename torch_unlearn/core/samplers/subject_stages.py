"""The stages in which GeneralBBQ queries subjects, each with a few of their examples.

Law 1 holds because a queried subject's score rests on their stored examples alone, and dropping anyone else's
examples can only lower a score that lost.
"""

from collections.abc import Iterable

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from torch_unlearn.core.pool import turns
from torch_unlearn.core.samplers.rankers import Ranker

Index = NDArray[np.int64]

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
