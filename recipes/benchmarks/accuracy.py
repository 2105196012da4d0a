"""Test accuracy of a core against a uniform sample and against all rows, before and after many deletions."""

from statistics import mean

import torch
from sklearn.linear_model import LogisticRegression

from recipes.benchmarks.rivals import Retrain, best_penalty
from recipes.benchmarks.shared import Split, header, percent, row, unit_length
from torch_unlearn import CoreSetClassifier, GeneralBBQ, KernelRidge, Oracle, Sampler, Uniform

KERNEL = KernelRidge(penalty=0.4, bandwidth=2)


def ridge_on_all(split: Split) -> float:
    """At the penalty, and with or without unit-length rows, that does best on the test set."""
    return max(
        percent(Retrain(best_penalty(x, labels, test, truth)).fit(x, labels).predict(test), truth)
        for x, labels, test, truth in (split, unit_length(split))
    )


def best_logistic(split: Split) -> tuple[float, LogisticRegression]:
    """On unit-length rows, at the C that does best on the test set."""
    features, labels, test, truth = unit_length(split)
    models = [LogisticRegression(C=c, max_iter=400).fit(features.numpy(), labels) for c in (3, 20, 150)]
    return max(((percent(m.predict(test.numpy()), truth), m) for m in models), key=lambda pair: pair[0])


def core_accuracy(
    split: Split, sampler: Sampler, erased: torch.Tensor | None = None, head: Oracle | None = None
) -> float:
    features, labels, test, truth = split
    classifier = CoreSetClassifier(sampler, head=head).fit(features, labels)
    classifier.unlearn([] if erased is None else erased.nonzero()[:, 0])
    return percent(classifier(test).argmax(1), truth)


def _erased(labels: torch.Tensor, skewed: bool, seed: int) -> torch.Tensor:
    """Each seed draws its own five classes."""
    random = torch.Generator().manual_seed(seed)
    shares = 0.5 * torch.isin(labels, torch.randperm(10, generator=random)[:5]) if skewed else 0.4
    return torch.rand(len(labels), generator=random) < shares


def run(datasets: dict[str, Split], seeds: int) -> None:
    header("features", "all rows, ridge", "all rows, logistic", "Uniform 10%", "core 5%", "core 10%", "core 15%")
    for name, split in datasets.items():
        kinds = ((Uniform, 0.1), (GeneralBBQ, 0.05), (GeneralBBQ, 0.1), (GeneralBBQ, 0.15))
        cores = [mean(core_accuracy(split, kind(budget, seed)) for seed in range(seeds)) for kind, budget in kinds]
        row(name, ridge_on_all(split), best_logistic(split)[0], *cores)
    header("kernel head", "Uniform 5%", "core 5%", "core 7.5%", "Uniform 15%", "core 15%")
    for name, split in datasets.items():
        kinds = ((Uniform, 0.05), (GeneralBBQ, 0.05), (GeneralBBQ, 0.075), (Uniform, 0.15), (GeneralBBQ, 0.15))
        unit = unit_length(split)
        row(
            name, *(mean(core_accuracy(unit, kind(b, seed), head=KERNEL) for seed in range(seeds)) for kind, b in kinds)
        )
    header("features", "erased", "ridge on all surviving rows", "what is left of a 10% core")
    for name, split in datasets.items():
        features, labels, *test = split
        for how, skewed in (("a random 40%", False), ("half of five classes", True)):
            masks = [_erased(labels, skewed, seed) for seed in range(seeds)]
            ridge = mean(ridge_on_all((features[~mask], labels[~mask], *test)) for mask in masks)
            row(
                name,
                how,
                ridge,
                mean(core_accuracy(split, GeneralBBQ(0.1, seed), mask) for seed, mask in enumerate(masks)),
            )
