"""GeneralBBQ (Gentile, Wang and Zhang, 2022), in stages, for a first core and for one that grows.

Law 1 holds because all that steers a stage, its size included, is a function of the rows queried before it.
"""

import dataclasses
import math
from collections import Counter
from dataclasses import dataclass, field
from numbers import Real
from typing import Self

import numpy as np
import torch
from torch import Tensor

from torch_unlearn.core.confidence import FEWEST_CALLS, FOR_RIDGE, MOSTLY_RIGHT
from torch_unlearn.core.describe import OMIT_NONE
from torch_unlearn.core.heads import Oracle, Ridge
from torch_unlearn.core.heads.standardized import standardized_pool
from torch_unlearn.core.limits import MAX_CORE
from torch_unlearn.core.pool import NO_POSITIONS, Index, Pool, turns
from torch_unlearn.core.samplers.rankers import Ranker, RareLabelRanker, make_ranker
from torch_unlearn.core.samplers.sampler import BySubject
from torch_unlearn.core.samplers.stages import ExampleStages, query_subjects, within_limits
from torch_unlearn.errors import UnlearningError

STAGES = 16
# By subject, the stages that query subjects, and those that then spend the rest of the budget on their examples.
SUBJECT_STAGES, FILLING_STAGES = 8, 4
FIRST_STAGE_SHARE = 0.05
# A core that sizes itself starts with about this many examples, and grows by this share a stage.
START, GROWTH = 300, 0.2
# A stored core grows in this many equal stages. One that sizes itself takes at least this many examples a stage, and
# may end by these smaller numbers of close calls.
EXTENSION_STAGES, EXTENSION_START, WINDOWS = 4, 25, (50, 100, 200)


@dataclass(frozen=True)
class GeneralBBQ(BySubject):
    """Queries, in stages, the examples that the oracle is least sure of, until it is confident or a budget is spent.

    The first stage takes a few examples of every class. Each later one fits the oracle to all that were queried
    and takes those with the smallest margin / width, where the margin is the gap between the two top scores and,
    for ridge, the width is √(xᵀA⁻¹x). Confident examples sit out some stages, and are never thrown away.

    With `subjects`, stages first query whole subjects, by the examples of theirs with the smallest margins. The
    rest of the budget then goes to further examples of those subjects.

    Where examples have several labels, no oracle is asked: the stages draw examples with rare labels more often.

    This is a variant of the sampler of Gentile, Wang and Zhang (2022). A core that sizes itself starts with about 300
    examples. A close call is a queried example whose label was one of the oracle's top two just before. The core stops
    once the first guess has won the share `confidence` of the last 400 or more, and 55% of all the latest queries.
    With a budget, and half a million or more classes times features, each stage measures only a part of the examples,
    by a hash of their ids.

    Args:
        budget: The most examples in the core: a float is a share of the dataset, rounded up, and an int is a count.
            By default the core sizes itself or, with `subjects`, holds half of what that many average subjects own.
        seed: Seeds the hash that picks the first stage and decides ties.
        oracle: A regression method in place of ridge, such as `KernelRidge()`.
        subjects: The most subjects in the core: a share, rounded down but at least one, or a count.
        confidence: The share of its closest calls that the oracle must get right before a core stops growing,
            between 0.5 and 1. By default it follows from the model: 0.65 for ridge, and 0.9 for a network. A fit
            freezes the size that it reached as `budget`. With both, the same stages run until that budget is spent.

    Raises:
        UnlearningError: If a setting is out of range or, at selection, `subjects` is set and the data has none.

    Example:
        >>> CoreSetClassifier(GeneralBBQ()).fit(features, labels)
        >>> CoreSetClassifier(GeneralBBQ(budget=0.05, subjects=0.15)).fit(features, labels, subjects=owners)
    """

    oracle: Oracle | Ridge | None = None
    confidence: float | None = field(default=None, kw_only=True, metadata=OMIT_NONE)

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.confidence is None:
            return
        if not (isinstance(self.confidence, Real) and 0.5 < self.confidence < 1):
            raise UnlearningError(f"The confidence is {self.confidence!r}. Give a float between 0.5 and 1.")
        if self.subjects is not None:
            raise UnlearningError(
                "A core that is limited to `subjects` ends at its budget, so `confidence` would do nothing. Drop one."
            )
        object.__setattr__(self, "confidence", float(self.confidence))

    @property
    def sizes_itself(self) -> bool:
        """Whether the size of the core is still open."""
        return self.budget is None and self.subjects is None

    def aiming_at(self, confidence: float) -> Self:
        """This sampler with a model's confidence, if it sizes itself and has none of its own."""
        return dataclasses.replace(self, confidence=self.confidence or confidence) if self.sizes_itself else self

    def select(self, pool: Pool) -> Tensor:
        return self.by_example(pool, NO_POSITIONS, MAX_CORE).core if self.sizes_itself else super().select(pool)

    def choose(self, pool: Pool, budget: int) -> Tensor:
        return self.by_example(pool, NO_POSITIONS, budget).core

    def grow(self, pool: Pool, kept: Index) -> Index:
        stages = (self.by_example if self.subjects is None else self._by_subject)(pool, kept, int(self.budget or 0))
        return stages.core[len(kept) :].cpu().numpy()

    def by_example(self, pool: Pool, kept: Index, most: int) -> ExampleStages:
        """Grow a core to `most` examples. One that sizes itself stops earlier, once the oracle is confident."""
        shuffled = pool.shuffled(self.seed).cpu().numpy()
        is_open_ended = self.sizes_itself or self.confidence is not None
        if len(kept):
            start = _with_new_classes(pool, kept, shuffled, most, np.zeros(len(pool), np.int64), 1)
        else:
            start = _first_stage(pool, shuffled, START if is_open_ended else int(most * FIRST_STAGE_SHARE))[:most]
        first = torch.from_numpy(start).to(pool.device)
        stages = ExampleStages(self.ranker(pool, first), [first], shuffled)
        for size in () if is_open_ended else _stage_sizes(kept, len(start), most, STAGES):
            stages.query(size, may_take_turns=not len(kept))
        is_enough = _extension_is_enough if len(kept) else ExampleStages.is_enough
        # Neither a stage's size nor the end depends on the size of the pool, which unused examples would change.
        while (count := len(stages.core)) < min(most, len(pool)):
            if self.sizes_itself and is_enough(stages, self.confidence or FOR_RIDGE):
                break
            step = max(GROWTH * (count - len(start)), EXTENSION_START) if len(kept) else GROWTH * max(count, START)
            stages.query(min(round(step), most - count))
        return stages

    def _by_subject(self, pool: Pool, kept: Index, budget: int) -> ExampleStages:
        shuffled, owners = pool.shuffled(self.seed).cpu().numpy(), pool.shuffled_owners(self.seed)
        by_owner, subjects = shuffled[np.argsort(owners[shuffled], kind="stable")], int(self.subjects or 0)
        if len(kept):
            stored_first = by_owner[np.argsort(~np.isin(owners[by_owner], owners[kept]), kind="stable")]
            start = _with_new_classes(pool, kept, stored_first, budget, owners, subjects)
        else:
            start = _first_stage(pool, by_owner, int(budget * FIRST_STAGE_SHARE))
            start = within_limits(start, owners, budget, subjects)
        stages, stored = [torch.from_numpy(start).to(pool.device)], np.isin(owners, owners[start])
        people, room = len(np.unique(owners[start])), budget - len(start)
        seats = min(subjects - people, room)
        # Subjects arrive with about half of the room. The other half goes to whoever owns the hardest examples.
        each = max(room // (2 * max(seats, 1)), 1)
        ranker, counts = self.ranker(pool, stages[0]), _stage_sizes(kept, people, people + seats, SUBJECT_STAGES)
        query_subjects(ranker, stages, owners, by_owner, stored, counts, each)
        filling = ExampleStages(ranker, stages, shuffled[stored[shuffled]])
        for size in _stage_sizes(kept, len(filling.core), budget, FILLING_STAGES):
            filling.query(size)
        return filling

    def ranker(self, pool: Pool, first: Tensor) -> Ranker:
        """What ranks the examples. A table's columns are scaled by the `first` queried ones."""
        if pool.labels.ndim == 2:
            return RareLabelRanker(pool, self.seed)
        return make_ranker(standardized_pool(pool, first), self.oracle or Ridge())


def _first_stage(pool: Pool, order: Index, size: int) -> Index:
    """About `size` positions: the first two or more of each class in `order`, with the classes taking turns."""
    if pool.labels.ndim == 2:
        return order[: max(size, 2)]
    turn = turns(pool.labels.cpu().numpy()[order])
    each = max(2, size // int(np.count_nonzero(turn == 0)))
    early = np.flatnonzero(turn < each)
    return order[early[np.argsort(turn[early], kind="stable")]]


def _stage_sizes(kept: Index, start: int, end: int, stages: int) -> list[int]:
    """The stages from one count to another. They are equal where a core is `kept`.

    A first core grows by a constant factor, since the oracle changes fastest while it is small.
    """
    if len(kept):
        return [size for stage in range(EXTENSION_STAGES) if (size := (end - start + stage) // EXTENSION_STAGES) > 0]
    totals = {round(start * (end / start) ** (stage / stages)) for stage in range(stages + 1)}
    return [int(size) for size in np.diff(sorted(totals))]


def _with_new_classes(pool: Pool, kept: Index, order: Index, budget: int, owners: Index, subjects: int) -> Index:
    """A core and the first few positions in `order` of each class that it lacks, which the oracle could not ask for.

    An example that is passed over changes nothing, so leaving it out of the pool changes nothing either.
    """
    labels = pool.labels.cpu().numpy()
    if labels.ndim == 2:
        # With several labels an example, the ranker favours the rare ones itself.
        return kept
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
    return np.array([*kept, *taken], np.int64)


def _extension_is_enough(stages: ExampleStages, confidence: float) -> bool:
    """A first selection waits for more close calls than a small batch has. Fewer do, if they are better still."""
    close, every = stages.tally.of_close_calls, stages.tally.of_all
    spread = 2 * math.sqrt(confidence * (1 - confidence))
    return (stages.stage > 0 and stages.is_enough(confidence)) or any(
        int(close[-window:].sum()) / window >= confidence + spread * (window**-0.5 - FEWEST_CALLS**-0.5)
        and int(every[-window:].sum()) >= MOSTLY_RIGHT * window
        for window in WINDOWS
        if window <= len(close)
    )
