"""The stages in which GeneralBBQ queries new examples against a stored core.

Law 1 holds as in a first selection: all that steers a stage is a function of the core and the rows queried before.
"""

import math
from collections import Counter

import numpy as np
import torch

from torch_unlearn.core.confidence import FEWEST_CALLS, FOR_RIDGE, MOSTLY_RIGHT
from torch_unlearn.core.pool import Pool
from torch_unlearn.core.samplers.example_stages import ExampleStages
from torch_unlearn.core.samplers.general_bbq import GROWTH, GeneralBBQ
from torch_unlearn.core.samplers.subject_stages import Index, query_subjects

STAGES = 4
# The first stage of an extension that sizes itself, and the smaller numbers of close calls by which it may end.
START, WINDOWS = 25, (50, 100, 200)


def extend_by_example(sampler: GeneralBBQ, pool: Pool, kept: Index, budget: int) -> Index:
    """The new positions of a core of at most `budget`. One that sizes itself stops once the oracle is confident."""
    shuffled = pool.shuffled(sampler.seed).cpu().numpy()
    first = _of_new_classes(pool, kept, shuffled, budget, np.zeros(len(pool), np.int64), 1)
    start = torch.from_numpy(np.concatenate([kept, first])).to(pool.device)
    stages = ExampleStages(sampler.ranker(pool, start), [start], shuffled)
    if sampler.confidence is None:
        for size in _equal_parts(budget - len(start)):
            stages.query(size)
    while (count := len(stages.core)) < min(budget, len(pool)):
        if sampler.sizes_itself and count > len(start) and _is_enough(stages, sampler.confidence or FOR_RIDGE):
            break
        stages.query(min(max(round(GROWTH * (count - len(start))), START), budget - count))
    return stages.core[len(kept) :].cpu().numpy()


def extend_by_subject(sampler: GeneralBBQ, pool: Pool, kept: Index, budget: int) -> Index:
    """The new positions of a core of at most `budget` examples and `sampler.subjects` subjects."""
    shuffled, owners = pool.shuffled(sampler.seed).cpu().numpy(), pool.shuffled_owners(sampler.seed)
    by_owner, subjects = shuffled[np.argsort(owners[shuffled], kind="stable")], int(sampler.subjects or 0)
    stored = np.isin(owners, owners[kept])
    stored_first = by_owner[np.argsort(~stored[by_owner], kind="stable")]
    start = np.concatenate([kept, _of_new_classes(pool, kept, stored_first, budget, owners, subjects)])
    stages, stored = [torch.from_numpy(start).to(pool.device)], np.isin(owners, owners[start])
    room = budget - len(start)
    seats = min(subjects - len(np.unique(owners[start])), room)
    # New subjects arrive with half of the room. The other half goes to whoever owns the hardest examples.
    each = max(room // (2 * max(seats, 1)), 1)
    ranker = sampler.ranker(pool, stages[0])
    query_subjects(ranker, stages, owners, by_owner, stored, _equal_parts(seats), each)
    filling = ExampleStages(ranker, stages, shuffled[stored[shuffled]])
    for size in _equal_parts(budget - len(filling.core)):
        filling.query(size)
    return filling.core[len(kept) :].cpu().numpy()


def _of_new_classes(pool: Pool, kept: Index, order: Index, budget: int, owners: Index, subjects: int) -> Index:
    """The first few positions in `order` of each class that the core lacks, which the oracle could not ask for.

    An example that is passed over changes nothing, so leaving it out of the pool changes nothing either.
    """
    labels = pool.labels.cpu().numpy()
    if labels.ndim == 2:
        # With several labels an example, the ranker favours the rare ones itself.
        return order[:0]
    known, stored = np.unique(labels[kept]), set(owners[kept].tolist())
    waiting = order[~np.isin(labels[order], known)].tolist()
    taken: dict[int, int] = {}
    sizes: Counter[int] = Counter()
    # Each class gets one before any gets more: up to a quarter of what a class has in the core.
    for most in (1, 2, len(kept) // (4 * len(known))):
        for place in waiting:
            label, owner = int(labels[place]), int(owners[place])
            has_room = len(kept) + len(taken) < budget and (owner in stored or len(stored) < subjects)
            if has_room and sizes[label] < most and place not in taken:
                taken[place] = label
                sizes[label] += 1
                stored.add(owner)
    return np.array(list(taken), np.int64)


def _equal_parts(count: int) -> list[int]:
    return [size for stage in range(STAGES) if (size := (count + stage) // STAGES) > 0]


def _is_enough(stages: ExampleStages, confidence: float) -> bool:
    """A first selection waits for more close calls than a small batch has. Fewer do, if they are better still."""
    close, every = stages.tally.of_close_calls, stages.tally.of_all
    spread = 2 * math.sqrt(confidence * (1 - confidence))
    return stages.is_enough(confidence) or any(
        int(close[-window:].sum()) / window >= confidence + spread * (window**-0.5 - FEWEST_CALLS**-0.5)
        and int(every[-window:].sum()) >= MOSTLY_RIGHT * window
        for window in WINDOWS
        if window <= len(close)
    )
