"""GeneralBBQ (Gentile, Wang and Zhang, 2022), in stages."""

import dataclasses
from dataclasses import dataclass, field
from numbers import Real
from typing import Self

import numpy as np
import torch
from torch import Tensor

from torch_unlearn.core.confidence import FOR_RIDGE
from torch_unlearn.core.describe import OMIT_NONE
from torch_unlearn.core.heads import Oracle, Ridge
from torch_unlearn.core.heads.standardized import standardized_pool
from torch_unlearn.core.limits import MAX_CORE
from torch_unlearn.core.pool import Pool, turns
from torch_unlearn.core.samplers.base import BySubject
from torch_unlearn.core.samplers.example_stages import ExampleStages
from torch_unlearn.core.samplers.rankers import Ranker, make_ranker
from torch_unlearn.core.samplers.rare_labels import RareLabelRanker
from torch_unlearn.core.samplers.subject_stages import Index, query_subjects, within_limits
from torch_unlearn.errors import UnlearningError

STAGES = 16
# By subject, the stages that query subjects, and those that then spend the rest of the budget on their examples.
SUBJECT_STAGES, FILLING_STAGES = 8, 4
FIRST_STAGE_SHARE = 0.05
# A core that sizes itself starts with about this many examples, and grows by this share a stage.
START, GROWTH = 300, 0.2


@dataclass(frozen=True)
class GeneralBBQ(BySubject):
    """Queries, in stages, the examples that the oracle is least sure of, until it is confident or a budget is spent.

    The first stage takes a few examples of every class. Each later one fits the oracle to all that were queried
    and takes those with the smallest margin / width, where the margin is the gap between the two top scores and,
    for ridge, the width is √(xᵀA⁻¹x). Confident examples sit out some stages, and are never thrown away.

    With `subjects`, stages first query whole subjects, by the examples of theirs with the smallest margins. The
    rest of the budget then goes to further examples of those subjects.

    Where examples have several labels, no oracle is asked: the stages draw examples with rare labels more often.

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
        return self.run_stages(pool, MAX_CORE).core if self.sizes_itself else super().select(pool)

    def choose(self, pool: Pool, budget: int) -> Tensor:
        return self.run_stages(pool, budget).core

    def run_stages(self, pool: Pool, most: int) -> ExampleStages:
        """Query `most` examples. A core that sizes itself stops earlier, once the oracle is confident."""
        shuffled = pool.shuffled(self.seed).cpu().numpy()
        is_open_ended = self.sizes_itself or self.confidence is not None
        start = START if is_open_ended else int(most * FIRST_STAGE_SHARE)
        first = torch.from_numpy(_first_stage(pool, shuffled, start)[:most]).to(pool.device)
        stages = ExampleStages(self.ranker(pool, first), [first], shuffled)
        if not is_open_ended:
            for size in _stage_sizes(len(first), most, STAGES):
                stages.query(size)
            return stages
        # Neither a stage's size nor the end depends on the size of the pool, which unused examples would change.
        while (count := len(stages.core)) < min(most, len(pool)):
            if self.sizes_itself and stages.is_enough(self.confidence or FOR_RIDGE):
                break
            stages.query(min(round(GROWTH * max(count, START)), most - count))
        return stages

    def choose_subjects(self, pool: Pool, budget: int, subjects: int) -> Tensor:
        shuffled, owners = pool.shuffled(self.seed).cpu().numpy(), pool.shuffled_owners(self.seed)
        by_owner = shuffled[np.argsort(owners[shuffled], kind="stable")]
        first = within_limits(_first_stage(pool, by_owner, int(budget * FIRST_STAGE_SHARE)), owners, budget, subjects)
        stages, stored = [torch.from_numpy(first).to(pool.device)], np.isin(owners, owners[first])
        start = len(np.unique(owners[first]))
        # Subjects arrive with about half of the budget. The other half goes to whoever owns the hardest examples.
        each = max((budget - len(first)) // (2 * max(subjects - start, 1)), 1)
        ranker = self.ranker(pool, stages[0])
        query_subjects(ranker, stages, owners, by_owner, stored, _stage_sizes(start, subjects, SUBJECT_STAGES), each)
        filling = ExampleStages(ranker, stages, shuffled[stored[shuffled]])
        for size in _stage_sizes(len(filling.core), budget, FILLING_STAGES):
            filling.query(size)
        return filling.core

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


def _stage_sizes(start: int, end: int, stages: int) -> list[int]:
    """Stages that grow a count by a constant factor, since the oracle changes fastest while the core is small."""
    totals = {round(start * (end / start) ** (stage / stages)) for stage in range(stages + 1)}
    return [int(size) for size in np.diff(sorted(totals))]
