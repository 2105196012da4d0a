"""The default core's accuracy on an encoder's several layers, against its last layer and against all rows."""

from collections.abc import Iterator
from statistics import mean
from typing import Any

import torch

from recipes.benchmarks.shared import Data, Split, header, percent, row
from torch_unlearn import CoreSetClassifier, GeneralBBQ, RandomFeatures, Uniform

# Each dataset with its encoder, and the sizes of subsets to try too. One with a star had no part in any constant.
DATASETS = (
    ("Fashion-MNIST", "ResNet-18", "", (3000, 300)),
    ("CIFAR-10", "ResNet-18", "", (3000, 300)),
    ("Banking77", "MiniLM", "", (1000,)),
    ("a sixth of MNIST", "ResNet-18", " *", ()),
    ("digits", "ResNet-18", " *", ()),
    ("GoEmotions", "MiniLM", " *", (1000,)),
)


def measure(split: Split, sampler: Any, head: Any = None) -> tuple[float, float]:
    """The accuracy, and the core's share of the rows."""
    classifier = CoreSetClassifier(sampler, head=head).fit(*split[:2])
    return percent(classifier(split[2]).argmax(1), split[3]), len(classifier.queried_ids) / len(split[1])


def _draws(split: Split, size: int | None, seeds: int) -> Iterator[tuple[Split, GeneralBBQ]]:
    """The data and the sampler for each seed, which draws its own subset."""
    for seed in range(seeds):
        order = torch.randperm(len(split[1]), generator=torch.Generator().manual_seed(seed))[:size]
        yield (split[0][order], split[1][order], *split[2:]) if size else split, GeneralBBQ(seed=seed)


def report(name: str, several: Split, last: Split, size: int | None, seeds: int) -> None:
    former = mean(measure(*draw)[0] for draw in _draws(last, size, seeds))
    accuracies, shares = zip(*(measure(*draw) for draw in _draws(several, size, seeds)), strict=True)
    whole = mean(measure(split, Uniform(1.0))[0] for split, _ in _draws(several, size, seeds if size else 1))
    richer = mean(measure(*draw, RandomFeatures())[0] for draw in _draws(several, size, seeds))
    each = ", ".join(f"{accuracy:.2f}" for accuracy in accuracies)
    row(name, former, mean(accuracies), each, f"{mean(shares):.0%}", whole, richer)


def run(data: Data, seeds: int) -> None:
    header("data", '`layers="last"`', "default", "by seed", "its core", "all rows", "`RandomFeatures()`")
    for name, encoder, star, sizes in DATASETS:
        several, last = data.features(name, encoder), data.features(name, f"{encoder}, last layer")
        for size in (None, *sizes):
            report((f"{name}, {size:,} rows" if size else name) + star, several, last, size, seeds)
