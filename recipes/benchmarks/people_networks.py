"""A small CNN on a core of people, against SISA (Bourtoule et al., 2021) sharded and sliced by person."""

import sys
import tempfile
from dataclasses import dataclass, replace
from functools import partial
from math import isnan, nan
from pathlib import Path
from statistics import mean
from types import SimpleNamespace
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils.data import TensorDataset

from recipes.benchmarks.networks import BATCH, _cost_at, _model, _plain, _probabilities
from recipes.benchmarks.people_data import BATCHES, People, Run, Writers
from recipes.benchmarks.shared import duration, header, percent, quiet_trainer, row, seconds
from torch_unlearn import CoreSetClassifier, GeneralBBQ, Pool, SelectiveSampling, Uniform, UnlearningDataModule

# Arguments of ImageClassifier. Each side got the best of four settings on a held-out sixth of the training writers.
BRISK = {"lr": 1e-2, "weight_decay": 0.3, "shift": 1}
SHIFTED = {"lr": 5e-3, "weight_decay": 0.3, "shift": 2}
SIMULATED = 2000


@dataclass(frozen=True)
class Outcome:
    """`later` is the accuracy after a fifth of the writers have left, and `costs` the seconds for each batch size."""

    accuracy: float
    later: float
    costs: tuple[float, ...]


@dataclass(frozen=True)
class Given:
    """Picks the ids of a core that was selected beforehand, from features that all runs share."""

    ids: tuple[int, ...]

    def resolve(self, count: int) -> Self:
        return self

    def select(self, pool: Pool) -> Tensor:
        return torch.from_numpy(np.flatnonzero(np.isin(pool.ids, self.ids)))


@dataclass(frozen=True)
class Core:
    """The library's own run. Its requests go through the DataModule, with the ledger and the checkpoint."""

    name: str
    sampler: Any
    epochs: int
    random_owners: bool = False

    def __str__(self) -> str:
        return f"{self.name}, {self.epochs} epochs" + ", owners at random" * self.random_owners

    def measure(self, path: Path, seed: int) -> Outcome:
        writers = Writers.load(path, self.random_owners)
        selector = CoreSetClassifier(replace(self.sampler, seed=seed))
        core = selector.fit(*writers.features[:2], subjects=writers.owners).queried_ids
        rows_held = np.bincount(writers.owners[core], minlength=writers.count)
        model, leavers = _model(writers.images, seed, BRISK), writers.leavers(seed)
        data = UnlearningDataModule(TensorDataset(*writers.images[:2]), subjects=writers.owners, batch_size=BATCH)
        with tempfile.TemporaryDirectory() as folder:
            callback = SelectiveSampling(Given(tuple(core)), nn.AdaptiveAvgPool2d(2))
            quiet_trainer(folder, max_epochs=self.epochs, callbacks=[callback]).fit(model, data)
            accuracy = _accuracy(writers, [model])
            strangers = leavers[rows_held[leavers] == 0][:5]
            free = mean([seconds(partial(data.unlearn, subjects=person)) for person in strangers] or [0])
            # The last request retrains, on what is left. Scaled by the rows, that is the time of any retraining.
            retraining = seconds(partial(data.unlearn, subjects=leavers))
        a_row = retraining / (len(core) - rows_held[leavers].sum())

        def cost(people: People) -> float:
            return a_row * (len(core) - rows_held[people].sum()) if rows_held[people].any() else free

        return Outcome(accuracy, _accuracy(writers, [model]), _mean_costs(writers, cost, seed))


@dataclass(frozen=True)
class SISA:
    """Stage i of a shard trains on its first i slices. A request repeats the stages from its earliest slice on."""

    shards: int
    slices: int
    epochs: int
    with_leavers: bool = False

    def __str__(self) -> str:
        if self.shards == self.slices == 1:
            return f"all rows, {self.epochs} epochs"
        return f"SISA, {self.shards} × {self.slices} × {self.epochs}"

    def measure(self, path: Path, seed: int) -> Outcome:
        writers = Writers.load(path)
        place = np.random.default_rng(seed).permutation(writers.count)
        # trained[shard, stage, person] says whether that stage reads that person's rows.
        in_shard = place % self.shards == np.arange(self.shards)[:, None, None]
        trained = in_shard & (place // self.shards % self.slices <= np.arange(self.slices)[:, None])
        accuracy, times = self._train(writers, trained, seed)
        stayed = ~np.isin(np.arange(writers.count), writers.leavers(seed))
        later = self._train(writers, trained & stayed, seed)[0] if self.with_leavers else nan
        rows = trained * np.bincount(writers.owners)
        totals = rows.sum(-1)

        def cost(people: People) -> float:
            erased = rows[..., people].sum(-1)
            return float((times * (erased > 0) * (1 - erased / totals)).sum())

        return Outcome(accuracy, later, _mean_costs(writers, cost, seed))

    def _train(self, writers: Writers, trained: Any, seed: int) -> tuple[float, Any]:
        """The accuracy of the shards together, and the seconds of each stage in plain Lightning."""
        models, times = [], []
        for number, stages in enumerate(trained):
            models.append(_model(writers.images, seed * self.shards + number, BRISK if self.shards > 3 else SHIFTED))
            parts = [writers.rows_of(np.flatnonzero(people)).tolist() for people in stages]
            times.append([_plain(models[-1], writers.images, part, self.epochs) for part in parts])
        return _accuracy(writers, models), np.array(times)


QUERIED, HASHED = GeneralBBQ(subjects=0.15), Uniform(subjects=0.15)
# Settings along the best accuracy for the cost on the held-out writers, carried on up to all rows.
RIVALS = (
    SISA(1, 1, 4),
    SISA(2, 3, 2),
    SISA(3, 3, 2, with_leavers=True),
    SISA(6, 3, 2),
    SISA(6, 5, 1),
    SISA(2, 1, 2),
    SISA(3, 1, 2),
    SISA(6, 3, 1),
)
CORES = (
    Core("20% of people, queried", GeneralBBQ(subjects=0.2), 10),
    Core("15% of people, queried", QUERIED, 10),
    Core("15% of people, queried", QUERIED, 5),
    Core("15% of people, by hash", HASHED, 10),
    Core("10% of rows, by example", GeneralBBQ(0.1), 5),
    Core("15% of people, queried", QUERIED, 10, random_owners=True),
    Core("15% of people, by hash", HASHED, 10, random_owners=True),
)


def _accuracy(writers: Writers, models: list[Any]) -> float:
    return percent(sum(_probabilities(model, writers.images) for model in models).argmax(1), writers.images[3])


def _mean_costs(writers: Writers, cost: Any, seed: int) -> tuple[float, ...]:
    """The mean cost of each writer alone, and of random batches of writers."""
    batches = [writers.requests(size, SIMULATED, seed) for size in BATCHES[1:]]
    return tuple(mean(map(cost, requests)) for requests in (np.arange(writers.count)[:, None], *batches))


def _measure(method: Core | SISA, path: Path, seed: int) -> Outcome:
    outcome = method.measure(path, seed)
    print(f"{method}, seed {seed}: {outcome}", file=sys.stderr, flush=True)
    return outcome


def report(path: Path, seeds: int, run: Run) -> None:
    methods = (*RIVALS, *CORES)
    outcomes = run([partial(_measure, method, path, seed) for seed in range(seeds) for method in methods])
    show({method: outcomes[place :: len(methods)] for place, method in enumerate(methods)})


def show(trials: dict[Core | SISA, list[Outcome]]) -> None:
    """Each method's means over the seeds, and each core's costs over SISA's at the core's accuracy."""
    accuracy = {method: mean(o.accuracy for o in outcomes) for method, outcomes in trials.items()}
    costs = {method: np.mean([o.costs for o in outcomes], 0) for method, outcomes in trials.items()}
    sizes = ["1 person", *(f"{size} people" for size in BATCHES[1:])]
    header("small CNN", "accuracy", "by seed", "after 20% have gone", *sizes)
    for method, outcomes in trials.items():
        each, later = ", ".join(f"{o.accuracy:.2f}" for o in outcomes), mean(o.later for o in outcomes)
        row(method, accuracy[method], each, _cell(later), *map(duration, costs[method]))
    header("cost over SISA's at equal accuracy", *sizes)
    for core in (core for core in CORES if not core.random_owners):
        rivals = [
            [SimpleNamespace(accuracy=accuracy[r], mean_request=costs[r][size]) for r in RIVALS]
            for size in range(len(BATCHES))
        ]
        row(core, *map(_cell, costs[core] / [_cost_at(accuracy[core], points) for points in rivals]))


def _cell(value: float) -> float | str:
    return "–" if isnan(value) else value
