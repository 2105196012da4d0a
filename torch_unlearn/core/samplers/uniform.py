"""A uniform sample, by a hash of the ids or of the subjects."""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from torch_unlearn.core.pool import Pool, turns
from torch_unlearn.core.samplers.base import Budgeted, BySubject


@dataclass(frozen=True)
class Uniform(BySubject):
    """A uniform sample: the examples whose ids have the smallest seeded hash.

    With `subjects`, it takes the subjects with the smallest hash, who then give one example each in turn.

    Args:
        budget: The most examples in the core: a float is a share of the dataset, rounded up, and an int is a count.
            By default 0.1, or with `subjects`, half of what that many average subjects own.
        seed: Seeds the hash.
        subjects: The most subjects in the core: a share, rounded down but at least one, or a count.

    Raises:
        UnlearningError: If a setting is out of range or, at selection, `subjects` is set and the data has none.

    Example:
        >>> CoreSetClassifier(Uniform(budget=0.05, subjects=0.15)).fit(features, labels, subjects=owners)
    """

    def __post_init__(self) -> None:
        if self.budget is None and self.subjects is None:
            object.__setattr__(self, "budget", Budgeted.budget)
        super().__post_init__()

    def choose(self, pool: Pool, budget: int) -> Tensor:
        return pool.shuffled(self.seed)[:budget]

    def choose_subjects(self, pool: Pool, budget: int, subjects: int) -> Tensor:
        owners = pool.shuffled_owners(self.seed)
        shuffled = pool.shuffled(self.seed).cpu().numpy()
        theirs = shuffled[owners[shuffled] < subjects]
        return torch.from_numpy(theirs[np.argsort(turns(owners[theirs]), kind="stable")[:budget]])
