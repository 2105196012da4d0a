"""What the experiments work on: the surviving examples, the run's sampler, and a way to train its model."""

from dataclasses import dataclass
from functools import cached_property
from typing import Protocol

import numpy as np
from numpy.typing import NDArray
from torch import Tensor
from tqdm import tqdm

from torch_unlearn.core.ids import keys
from torch_unlearn.core.pool import Pool
from torch_unlearn.core.samplers.sampler import Sampler, query

# Places in the pool. Those of a core or a request are in ascending order.
Positions = NDArray[np.int64]
# People by their numbers in `Lab.owners`.
People = NDArray[np.int64]


class Simulation(Protocol):
    """A way to train the audited model on any core. It holds one model at a time.

    Scores are (examples, classes) tensors on the CPU.

    Attributes:
        steps: The shares of deletions at which accuracy is measured. They are fewer where a fit is dear.
        rounds: How often the attack is repeated by default.
    """

    @property
    def steps(self) -> tuple[float, ...]: ...

    @property
    def rounds(self) -> int: ...

    def train(self, core: Positions) -> None:
        """Start again, on these examples alone."""

    def erase(self, request: Positions) -> None:
        """Erase examples as the library does. Most may be outside the core."""

    def scores(self, positions: Positions) -> Tensor:
        """The scores of examples in the pool."""

    def test(self) -> tuple[Tensor, Tensor]:
        """The scores and labels of the test or validation set."""


@dataclass(frozen=True)
class Lab:
    """The data and the training procedure that erasures are simulated on.

    Every simulated request names a *person*: a subject or, where the pool has no subjects, a single example.

    Attributes:
        pool: The surviving examples.
        sampler: The run's sampler. It is resolved, so every simulated core has the budget of the real one.
        simulation: Trains the model.
        progress: Whether the experiments show progress bars.
    """

    pool: Pool
    sampler: Sampler
    simulation: Simulation
    progress: bool = False

    @cached_property
    def examples(self) -> Positions:
        """The positions of all examples."""
        return np.arange(len(self.pool))

    @cached_property
    def labels(self) -> NDArray[np.int64]:
        """The class number of each example."""
        return self.pool.labels.cpu().numpy()

    @cached_property
    def owners(self) -> People:
        """The person of each example. People are numbered from 0 in the order of their first examples."""
        names = keys(self.pool.ids if self.pool.subjects is None else self.pool.subjects)
        numbers = {name: number for number, name in enumerate(dict.fromkeys(names))}
        return np.array([numbers[name] for name in names], dtype=np.int64)

    @cached_property
    def fresh_core(self) -> Positions:
        """The core of a first fit on the whole pool."""
        return self.select(self.examples)

    def people_in(self, positions: Positions) -> People:
        """The people who own any of these examples, in ascending order."""
        return np.unique(self.owners[positions])

    def people_outside(self, positions: Positions) -> People:
        """The people who own none of these examples, in ascending order."""
        return np.setdiff1d(self.owners, self.owners[positions])

    def examples_of(self, people: People) -> Positions:
        """All examples of these people."""
        return np.flatnonzero(np.isin(self.owners, people))

    def without(self, people: People) -> Positions:
        """The examples of everyone else."""
        return np.flatnonzero(~np.isin(self.owners, people))

    def select(self, present: Positions, sampler: Sampler | None = None) -> Positions:
        """The core that the run's sampler, or another, selects from a dataset of these examples alone."""
        if not len(present):
            return present
        smaller = self.pool.part(present)
        return present[query(self.sampler if sampler is None else sampler, smaller).cpu().numpy()]

    def progress_bar(self, description: str, steps: int) -> tqdm:
        """A bar on standard error for one experiment."""
        return tqdm(desc=description, total=steps, unit="step", disable=not self.progress, leave=False)
