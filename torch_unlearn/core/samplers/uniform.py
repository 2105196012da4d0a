"""A uniform sample, by a hash of the ids."""

from dataclasses import dataclass

from torch import Tensor

from torch_unlearn.core.pool import Pool
from torch_unlearn.core.samplers.base import Budgeted


@dataclass(frozen=True)
class Uniform(Budgeted):
    """A uniform sample: the examples whose ids have the smallest seeded hash."""

    def choose(self, pool: Pool, budget: int) -> Tensor:
        return pool.shuffled(self.seed)[:budget]
