"""MNIST with its writers, and the processes that work on it side by side."""

import multiprocessing
import operator
import os
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from threadpoolctl import threadpool_limits
from torch import Tensor

from recipes.benchmarks.shared import Split
from recipes.writers import read_writers
from torch_unlearn.cli.demo import quiet_lightning
from torch_unlearn.data.encoders import BuiltinEncoder, encode

CORES_EACH = 2
GONE = 0.2
BATCHES = (1, 10, 100)
People = NDArray[np.int64]
# Runs each job in one of the workers, and gives the results in order.
Run = Callable[[list[Callable[[], Any]]], list[Any]]


@dataclass(frozen=True)
class Writers:
    """The features of images. `owners` numbers the writer of each training image from 0."""

    features: Split
    owners: People

    @classmethod
    def load(cls, path: Path, random_owners: bool = False) -> "Writers":
        """The data that `prepare` saved. With `random_owners`, each writer gets as many images, drawn at random."""
        features, owners = torch.load(path, weights_only=True, mmap=True)
        writers = cls(features, owners.numpy())
        return (
            replace(writers, owners=np.random.default_rng(0).permutation(writers.owners)) if random_owners else writers
        )

    @property
    def count(self) -> int:
        return int(self.owners.max()) + 1

    def rows_of(self, people: Any) -> People:
        return np.flatnonzero(np.isin(self.owners, people))

    def leavers(self, seed: int) -> People:
        """A random fifth of the writers."""
        return np.random.default_rng([seed, 1]).permutation(self.count)[: round(GONE * self.count)]

    def requests(self, size: int, count: int, seed: int) -> list[People]:
        """`count` requests, each for `size` random writers, or for half of them where there are few."""
        random = np.random.default_rng([seed, 2])
        return [random.permutation(self.count)[: min(size, self.count // 2)] for _ in range(count)]


def _floats(images: Any) -> Tensor:
    return torch.tensor(images)[:, None] / 255


def embed(images: Any) -> Any:
    """The built-in encoder's features of an array of grey images."""
    encoder = BuiltinEncoder()
    return torch.cat([encode(encoder, batch, batch.device) for batch in _floats(images).split(64)]).numpy()


def prepare(source: Path, path: Path, run: Run) -> None:
    """Read the writers from an .npz file or from QMNIST's folder, embed them, and save them for `Writers.load`."""
    (train, labels, owners), (test, truth, _) = read_writers(source, "train"), read_writers(source, "test")
    parts = run([partial(embed, part) for part in np.array_split(np.concatenate((train, test)), 16)])
    features = torch.from_numpy(np.concatenate(parts)).split([len(train), len(test)])
    labels, truth = torch.tensor(labels).long(), torch.tensor(truth).long()
    owners = torch.from_numpy(np.unique(owners, return_inverse=True)[1])
    torch.save(((features[0], labels, features[1], truth), owners), path)


def _pin(free_cores: Any) -> None:
    cores = free_cores.get()
    # NumPy has started its threads by now, and each has an affinity of its own.
    for thread in Path("/proc/self/task").iterdir():
        os.sched_setaffinity(int(thread.name), cores)
    torch.set_num_threads(CORES_EACH)
    threadpool_limits(CORES_EACH)
    quiet_lightning()


@contextmanager
def workers() -> Iterator[Run]:
    """One process for every two cores, each pinned to its own. A smaller machine runs the jobs here, in turn."""
    cores = sorted(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else []
    count = len(cores) // CORES_EACH
    if count < 2:
        yield in_turn
        return
    context = multiprocessing.get_context("spawn")
    free_cores = context.Queue()
    for number in range(count):
        free_cores.put(cores[number * CORES_EACH : (number + 1) * CORES_EACH])
    with ProcessPoolExecutor(count, context, _pin, (free_cores,)) as executor:
        yield lambda jobs: list(executor.map(operator.call, jobs))


def in_turn(jobs: list[Callable[[], Any]]) -> list[Any]:
    return [job() for job in jobs]
