"""What the experiments work on: the surviving examples, the run's sampler, and a way to train its model."""

from dataclasses import dataclass
from functools import cached_property
from typing import Protocol

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from torch_unlearn.core import fixed
from torch_unlearn.core.classifier import CoreSetClassifier
from torch_unlearn.core.pool import Pool, allocate
from torch_unlearn.core.samplers import Sampler, query

# Places in the pool, in ascending order.
Positions = NDArray[np.int64]

_BLOCK = 4096


class Learner(Protocol):
    """Holds one model at a time. Scores are (examples, classes) tensors on the CPU."""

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
    """`sampler` is resolved, so every simulated core has the budget of the real one."""

    pool: Pool
    sampler: Sampler
    learner: Learner

    @cached_property
    def everyone(self) -> Positions:
        return np.arange(len(self.pool))

    @cached_property
    def labels(self) -> NDArray[np.int64]:
        return self.pool.labels.cpu().numpy()

    @cached_property
    def fresh_core(self) -> Positions:
        """The core of a first fit on the whole pool."""
        return self.select(self.everyone)

    def without(self, positions: Positions) -> Positions:
        return np.delete(self.everyone, positions)

    def select(self, present: Positions, sampler: Sampler | None = None) -> Positions:
        """The core that is selected from a dataset of these examples alone."""
        if not len(present):
            return present
        pool, index = self.pool, torch.from_numpy(present)
        rows = allocate(len(present), pool.rows.shape[1] - fixed.EXTRA, pool.device)
        for part, block in zip(index.split(_BLOCK), rows.split(_BLOCK), strict=True):
            block.copy_(pool.take(part))
        smaller = Pool([pool.ids[place] for place in present.tolist()], pool.labels[index], rows, pool.device)
        return present[query(self.sampler if sampler is None else sampler, smaller).cpu().numpy()]


class ProbeLearner:
    """A LinearProbe's head, on rows that were embedded once. `held_out` is the test set's rows and labels."""

    def __init__(self, pool: Pool, classes: int, held_out: tuple[Tensor, Tensor] | None = None) -> None:
        self.pool, self.classes, self.held_out = pool, classes, held_out
        self.head = CoreSetClassifier()

    def train(self, core: Positions) -> None:
        index = torch.from_numpy(core)
        self.head.fit_core(self.pool.take(index), self.pool.labels[index], core.tolist(), {}, self.classes)

    def erase(self, request: Positions) -> None:
        self.head.unlearn(request)

    def scores(self, positions: Positions) -> Tensor:
        return torch.cat([self._score(self.pool.take(part)) for part in torch.from_numpy(positions).split(_BLOCK)])

    def test(self) -> tuple[Tensor, Tensor]:
        assert self.held_out is not None
        rows, labels = self.held_out
        return torch.cat([self._score(block) for block in rows.split(_BLOCK)]), labels

    def _score(self, rows: Tensor) -> Tensor:
        scores: Tensor = self.head(fixed.dequantize(rows))
        return scores.cpu()
