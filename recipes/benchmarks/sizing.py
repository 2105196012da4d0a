"""The core that sizes itself against all rows, under ridge and under random features, and what each costs."""

import tempfile
from collections.abc import Iterator
from itertools import count, islice
from statistics import mean, median
from typing import Any

import torch
from sklearn.datasets import load_digits
from sklearn.linear_model import LogisticRegression, RidgeClassifier
from torch.utils.data import TensorDataset

from recipes.benchmarks.accuracy import best_logistic
from recipes.benchmarks.costs import _stream
from recipes.benchmarks.shared import Data, Split, duration, header, percent, quiet_trainer, row, seconds, unit_length
from torch_unlearn import (
    CoreSetClassifier,
    GeneralBBQ,
    LinearProbe,
    RandomFeatures,
    Ridge,
    SelectiveSampling,
    Uniform,
    UnlearningDataModule,
)

# A dataset for each seed: a subset, or the noise in the labels, is drawn anew for each.
Draws = list[Split]
REQUESTS, ROUNDS = 100, 3


def _subsets(split: Split, size: int, seeds: int) -> Draws:
    orders = (torch.randperm(len(split[1]), generator=torch.Generator().manual_seed(seed)) for seed in range(seeds))
    return [(split[0][order[:size]], split[1][order[:size]], *split[2:]) for order in orders]


def _redrawn(split: Split, seed: int) -> Split:
    random, labels = torch.Generator().manual_seed(seed), split[1]
    drawn = torch.randint(int(labels.max()) + 1, labels.shape, generator=random)
    return split[0], torch.where(torch.rand(len(labels), generator=random) < 0.1, drawn, labels), *split[2:]


def _two_classes(split: Split, first: int, second: int) -> Split:
    features, labels, test, truth = split
    train, held = (torch.isin(part, torch.tensor([first, second])) for part in (labels, truth))
    return features[train], (labels[train] == second).long(), test[held], (truth[held] == second).long()


def _digits() -> Split:
    features, labels = map(torch.from_numpy, load_digits(return_X_y=True))
    return features[:1300].float(), labels[:1300], features[1300:].float(), labels[1300:]


def datasets(data: Data, seeds: int) -> Iterator[tuple[str, Draws]]:
    """The data of the first table. That with a star played no part in choosing any constant."""
    fashion, cifar = (data.features(name, "ResNet-18") for name in ("Fashion-MNIST", "CIFAR-10"))
    yield "Fashion-MNIST, 300 rows", _subsets(fashion, 300, seeds)
    yield "Fashion-MNIST, 3,000 rows", _subsets(fashion, 3000, seeds)
    yield "Fashion-MNIST", [fashion] * seeds
    yield "the same, 10% of labels redrawn", [_redrawn(fashion, seed) for seed in range(seeds)]
    yield "the same, pullover against coat", [_two_classes(fashion, 2, 4)] * seeds
    yield "CIFAR-10, 3,300 rows", _subsets(cifar, 3300, seeds)
    yield "CIFAR-10", [cifar] * seeds
    yield "CIFAR-10, built-in", [data.features("CIFAR-10", "built-in")] * seeds
    yield "Banking77", [data.text_features("Banking77")] * seeds
    yield "writers, built-in", [data.features("writers", "built-in")] * seeds
    yield "Fashion-MNIST, built-in", [data.features("Fashion-MNIST", "built-in")] * seeds
    yield "GoEmotions, 10,000 rows", [data.text_features("GoEmotions")] * seeds
    yield "scikit-learn's digits, pixels *", [_digits()] * seeds
    dinov2 = data.features("CIFAR-10", "DINOv2-small")
    yield "CIFAR-10, DINOv2-small *", [dinov2] * seeds
    yield "the same, 2,000 rows *", _subsets(dinov2, 2000, seeds)


def _measure(split: Split, sampler: Any, head: Any = None) -> tuple[float, float]:
    """The accuracy, and the core's share of the rows."""
    classifier = CoreSetClassifier(sampler, head=head).fit(*split[:2])
    return percent(classifier(split[2]).argmax(1), split[3]), len(classifier.queried_ids) / len(split[1])


def _self_sized(draws: Draws, head: Any = None) -> tuple[float, str, str]:
    """The mean accuracy, that of each seed, and the range of the shares."""
    found = [_measure(split, GeneralBBQ(seed=seed), head) for seed, split in enumerate(draws)]
    accuracies, shares = zip(*found, strict=True)
    ends = dict.fromkeys(f"{share:.1%}" for share in (min(shares), max(shares)))
    return mean(accuracies), ", ".join(f"{value:.2f}" for value in accuracies), " to ".join(ends)


def report_ridge(named: Iterator[tuple[str, Draws]]) -> None:
    header("ridge head", "all rows", "10% core", "self-sized", "by seed", "its share", "against all rows")
    for name, draws in named:
        whole = mean(_measure(split, Uniform(1.0))[0] for split in draws)
        tenth = mean(_measure(split, GeneralBBQ(0.1, seed))[0] for seed, split in enumerate(draws))
        accuracy, *rest = _self_sized(draws)
        row(name, whole, tenth, accuracy, *rest, f"{accuracy - whole:+.2f}")


def report_random_features(named: dict[str, Split], seeds: int) -> None:
    header("random features", "all rows, logistic", "self-sized", "by seed", "its share", "against logistic")
    for name, split in named.items():
        logistic = best_logistic(split)[0]
        accuracy, *rest = _self_sized([split] * seeds, RandomFeatures())
        row(name, logistic, accuracy, *rest, f"{accuracy - logistic:+.2f}")


def run(data: Data, seeds: int) -> None:
    report_ridge(datasets(data, seeds))
    named = {name: data.features(name, "ResNet-18") for name in ("Fashion-MNIST", "CIFAR-10")}
    named |= {"Banking77": data.text_features("Banking77"), "GoEmotions": data.text_features("GoEmotions")}
    report_random_features(named | {"CIFAR-10, DINOv2-small *": data.features("CIFAR-10", "DINOv2-small")}, seeds)


def report_fits(named: dict[str, Split], seeds: int) -> None:
    """Selecting and fitting against scikit-learn's RidgeClassifier, taking turns."""
    header("features", "select and fit", "RidgeClassifier", "ratio", "least", "most")
    for name, (features, labels, test, _) in named.items():

        def ours(seed: int, features: Any = features, labels: Any = labels, test: Any = test) -> None:
            CoreSetClassifier(GeneralBBQ(seed=seed)).fit(features, labels)(test[:1])

        rounds = [
            (seconds(ours, seed), seconds(RidgeClassifier().fit, features.numpy(), labels.numpy()))
            for seed in [*range(seeds)] * ROUNDS
        ]
        ratios = [own / rival for own, rival in rounds]
        times = (duration(median(column)) for column in zip(*rounds, strict=True))
        row(name, *times, median(ratios), min(ratios), max(ratios))


def _requests(split: Split, head: Any, seed: int) -> tuple[float, list[float]]:
    """The seconds of a default fit, and of single requests through the DataModule, each with a prediction."""
    model, data = LinearProbe(head=head), UnlearningDataModule(TensorDataset(*split[:2]))
    with tempfile.TemporaryDirectory() as folder:
        fit = seconds(quiet_trainer(folder, callbacks=[SelectiveSampling(GeneralBBQ(seed=seed))]).fit, model, data)
        ids = _stream(len(split[1]), data.queried_ids)
        return fit, [seconds(lambda: (data.unlearn(next(ids)), model(split[2][:1]))) for _ in range(REQUESTS)]


def _logistic_refits(split: Split) -> dict[str, tuple[float, float]]:
    """The mean seconds and steps of refitting logistic regression without one more row, in three ways."""
    features, labels = (part.numpy() for part in unit_length(split)[:2])
    logistic, gone = LogisticRegression(C=20, max_iter=5000, warm_start=True), count()

    def refit(times: int) -> tuple[float, float]:
        runs = [(seconds(logistic.fit, features[n:], labels[n:]), logistic.n_iter_[0]) for n in islice(gone, times)]
        return mean(time for time, _ in runs), mean(float(steps) for _, steps in runs)

    refits = {"from zero": refit(1), "warm start": refit(20)}
    # At the default tolerance, one row seldom moves the gradient enough for a single step, so its trace stays.
    logistic.set_params(tol=1e-6)
    refit(1)
    return refits | {"warm start, tolerance 1e-6": refit(5)}


def report_requests(split: Split, seeds: int) -> None:
    header("head", "fit", "request, mean", "request, worst")
    for head in (Ridge(), RandomFeatures()):
        fits, times = zip(*(_requests(split, head, seed) for seed in range(seeds)), strict=True)
        request = mean(map(mean, times))
        row(type(head).__name__, *map(duration, (mean(fits), request, max(map(max, times)))))
    header("logistic regression", "refit", "steps", "over a request with random features")
    for name, (time, steps) in _logistic_refits(split).items():
        row(name, duration(time), f"{steps:.1f}", time / request)


def run_costs(data: Data, seeds: int) -> None:
    report_fits(data.all_features("ResNet-18"), seeds)
    report_requests(data.features("Fashion-MNIST", "ResNet-18"), seeds)
