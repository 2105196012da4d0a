"""The ridge head on a core of people: its accuracy, and what a person's request costs in memory."""

import copy
import time
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from statistics import mean, median
from typing import Any

import numpy as np
from matplotlib.figure import Figure
from threadpoolctl import threadpool_limits

from recipes.benchmarks.people_data import BATCHES, People, Run, Writers
from recipes.benchmarks.people_rivals import SISAByPerson, Woodbury
from recipes.benchmarks.rivals import best_penalty
from recipes.benchmarks.shared import duration, header, percent, row, seconds, unit_length
from torch_unlearn import CoreSetClassifier, GeneralBBQ, Uniform
from torch_unlearn.files import checkpoints

HEADLINE, WOODBURY = "15% of people, queried", "Woodbury downdate"
SAMPLERS = {
    "all rows": Uniform(1.0),
    "10% of rows, by example": GeneralBBQ(0.1),
    HEADLINE: GeneralBBQ(0.05, subjects=0.15),
    "15% of people, queried, default budget": GeneralBBQ(subjects=0.15),
    "10% of people, queried": GeneralBBQ(0.05, subjects=0.1),
    "15% of people, by hash": Uniform(0.05, subjects=0.15),
    "15% of people, by hash, all their rows": Uniform(1.0, subjects=0.15),
}
TIMED = (HEADLINE, "10% of people, queried", "15% of people, by hash", "10% of rows, by example", "all rows")
ROUNDS, ROUND_SIZE = 5, 10
# Before each method's turn. SciPy's threads spin for over 0.1 s after their work, and would slow torch's.
PAUSE = 0.3


def _fit(writers: Writers, name: str, seed: int) -> CoreSetClassifier:
    return CoreSetClassifier(replace(SAMPLERS[name], seed=seed)).fit(*writers.features[:2], subjects=writers.owners)


def _accuracies(path: Path, name: str, seed: int) -> tuple[float, ...]:
    """The shares of people and of rows, and the accuracy: as fitted, after a fifth have left, with random owners."""
    writers = Writers.load(path)
    test, truth = writers.features[2:]
    model = _fit(writers, name, seed)
    shares = len(model.queried_subjects) / writers.count, len(model.queried_ids) / len(writers.owners)
    fitted = percent(model(test).argmax(1), truth)
    model.unlearn(subjects=writers.leavers(seed))
    mixed = _fit(Writers.load(path, random_owners=True), name, seed)
    return *shares, fitted, percent(model(test).argmax(1), truth), percent(mixed(test).argmax(1), truth)


def report_accuracy(path: Path, seeds: int, run: Run) -> None:
    results = run([partial(_accuracies, path, name, seed) for name in SAMPLERS for seed in range(seeds)])
    header("ridge head on", "people", "rows", "accuracy", "by seed", "after 20% have gone", "owners at random")
    for name, trials in zip(SAMPLERS, np.reshape(results, (len(SAMPLERS), seeds, -1)), strict=True):
        people, rows, fitted, later, mixed = trials.mean(0)
        row(name, f"{people:.1%}", f"{rows:.1%}", fitted, ", ".join(f"{a:.2f}" for a in trials[:, 2]), later, mixed)


@dataclass
class Method:
    """A fitted model. `erase` takes one such model and some writers, and ends with a prediction."""

    model: Any
    erase: Callable[[Any, People], Any]
    people: People
    accuracy: float
    stored: int
    thread_counts: tuple[int | None, ...] = (None,)

    def time(self, requests: list[People]) -> float:
        """The mean seconds of these requests, in turn on a copy of the model, at the best number of threads."""
        means = []
        for threads in self.thread_counts:
            # A rival never changes its rows, so its copies may share them.
            shared = getattr(self.model, "rows", None)
            model = copy.deepcopy(self.model, {id(shared): shared})
            with threadpool_limits(threads, "blas"):
                means.append(mean(seconds(self.erase, model, request) for request in requests))
        return min(means)

    def time_one_person(self, writers: Writers, random: np.random.Generator, count: int) -> float:
        """Writers who are stored and writers who are not are timed apart, and weighted by their numbers."""
        time.sleep(PAUSE)
        groups = self.people, np.setdiff1d(np.arange(writers.count), self.people)
        samples = [list(random.permutation(group)[:count, None]) for group in groups]
        return sum(len(g) * self.time(s) for g, s in zip(groups, samples, strict=True) if s) / writers.count


def _ours(writers: Writers, name: str, seed: int) -> Method:
    model, (test, truth) = _fit(writers, name, seed), writers.features[2:]
    probe, stored = test[:1], checkpoints.serialize(model.state_dict()).tell()

    def erase(classifier: CoreSetClassifier, people: People) -> None:
        classifier.unlearn(subjects=people)
        classifier(probe)

    return Method(model, erase, np.array(model.queried_subjects), percent(model(test).argmax(1), truth), stored)


def _rival(writers: Writers, model: Any, unit: Any, thread_counts: tuple[int | None, ...]) -> Method:
    features, labels, test, truth = unit
    probe, rows = test[:1].numpy(), [writers.rows_of(person) for person in range(writers.count)]

    def erase(rival: Any, people: People) -> None:
        rival.unlearn(np.concatenate([rows[person] for person in people]))
        rival.scores(probe)

    accuracy = percent(model.fit(features, labels).predict(test), truth)
    return Method(model, erase, np.arange(writers.count), accuracy, model.bytes_stored, thread_counts)


def _costs(path: Path, seed: int, penalties: list[float]) -> dict[str, tuple[float, ...]]:
    """For each method: accuracy, the share of people stored, bytes stored, and seconds for each size of batch."""
    writers, random = Writers.load(path), np.random.default_rng(seed)
    unit, (whole, sharded) = unit_length(writers.features), penalties
    methods = {name: _ours(writers, name, seed) for name in TIMED}
    methods[WOODBURY] = _rival(writers, Woodbury(whole), unit, (1, None))
    methods[f"{WOODBURY}, float32"] = _rival(writers, Woodbury(whole, np.float32), unit, (1, None))
    # The methods take turns, as the machine's speed drifts.
    rounds = [[m.time_one_person(writers, random, ROUND_SIZE) for m in methods.values()] for _ in range(ROUNDS)]
    singles = list(map(median, zip(*rounds, strict=True)))
    for name, shards, penalty in (("SISA, 16 ridge shards", 16, sharded), ("ridge refit", 1, whole)):
        methods[name] = _rival(writers, SISAByPerson(writers.owners, penalty, shards), unit, (None,))
        singles.append(methods[name].time_one_person(writers, random, ROUND_SIZE if shards > 1 else 1))
    costs = {}
    for (name, method), single in zip(methods.items(), singles, strict=True):
        time.sleep(PAUSE)
        # A batch of ten misses a core now and then, so a core gets enough of them for a mean.
        counts = (20 if len(method.people) < writers.count / 2 else 2), 1
        batches = [
            mean(method.time([request]) for request in writers.requests(size, count, seed))
            for size, count in zip(BATCHES[1:], counts, strict=True)
        ]
        costs[name] = method.accuracy, len(method.people) / writers.count, method.stored, single, *batches
    return costs


def _penalty(path: Path, shards: int) -> float:
    return best_penalty(*unit_length(Writers.load(path).features), shards)


def report_costs(path: Path, seeds: int, run: Run, picture: Path) -> None:
    penalties = run([partial(_penalty, path, shards) for shards in (1, 16)])
    trials = run([partial(_costs, path, seed, penalties) for seed in range(seeds)])
    means = {name: np.mean([trial[name] for trial in trials], 0) for name in trials[0]}
    header("method", "accuracy", "people stored", "size", "1 person", *(f"{size} people" for size in BATCHES[1:]))
    for name, (accuracy, people, stored, *times) in means.items():
        row(name, accuracy, f"{people:.0%}", f"{stored / 1e6:.0f} MB", *map(duration, times))
    header("one person's request", "ratio", "by seed")
    for rival in (WOODBURY, f"{WOODBURY}, float32"):
        for ours in TIMED[:2]:
            ratios = ", ".join(f"{trial[rival][3] / trial[ours][3]:.2f}" for trial in trials)
            row(f"{rival} / {ours}", means[rival][3] / means[ours][3], ratios)
    draw({name: values for name, values in means.items() if "float32" not in name}, picture)


def draw(costs: dict[str, Any], path: Path) -> None:
    """The picture of accuracy against the cost of one person's request, from the rows of the cost table."""
    figure = Figure(figsize=(7.5, 3.9), layout="constrained")
    axes = figure.subplots()
    places = {"10% of people, queried": (-12, -26), WOODBURY: (7, -18), HEADLINE: (-12, 9), "ridge refit": (-75, 8)}
    for name, (accuracy, people, stored, cost, *_) in costs.items():
        colour = "#0b62b5" if name in TIMED else "#666666"
        point, label = (cost * 1000, accuracy), f"{name}\n{people:.0%} of people, {stored / 1e6:.0f} MB"
        axes.scatter(*point, color=colour, s=45, zorder=3)
        axes.annotate(label, point, places.get(name, (7, 1)), textcoords="offset points", color=colour, fontsize=8)
    axes.set(xscale="log", xlabel="mean time to erase one person and predict (ms)", ylabel="test accuracy (%)")
    axes.set_title("MNIST by writer, built-in features: up and to the left is better", fontsize=10, loc="left")
    axes.margins(0.1, 0.15)
    axes.grid(alpha=0.25)
    axes.spines[["top", "right"]].set_visible(False)
    path.parent.mkdir(parents=True, exist_ok=True)
    figure.savefig(path, dpi=120)
