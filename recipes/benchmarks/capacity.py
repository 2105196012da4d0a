"""How stable the head is, and how much of a core can be erased before a new one should be selected."""

from collections import defaultdict
from statistics import mean

import torch
from torch import Tensor

from torch_unlearn import CoreSetClassifier, GeneralBBQ
from torch_unlearn.core.bounds import measure_stability
from torch_unlearn.core.receipt import RESELECT_BELOW

Dataset = tuple[Tensor, Tensor, Tensor, Tensor]
BUDGETS = (0.01, 0.025, 0.05, 0.1, 0.2)
SHARES_LEFT = (0.9, 0.8, 0.7, 0.6, 0.5)
LEFT_OUT, SCORED = 50, 1000
# Reselecting is due once it would win back more than this many points of accuracy.
TOLERANCE = 1.0


def run(datasets: dict[str, Dataset], seeds: int) -> None:
    """Print both tables in Markdown. A dataset is (features, labels, test features, test labels)."""
    _print_stability(datasets, seeds)
    _print_capacity(datasets, seeds)


def _print_row(*cells: object) -> None:
    print("| " + " | ".join(map(str, cells)) + " |", flush=True)


def _print_stability(datasets: dict[str, Dataset], seeds: int) -> None:
    print(f"Largest change in a score of {SCORED:,} test rows, over {LEFT_OUT} core examples left out in turn:\n")
    _print_row("features", *(f"{100 * budget:g}% core" for budget in BUDGETS))
    _print_row(*["---"] * (len(BUDGETS) + 1))
    for name, (features, labels, test_features, _) in datasets.items():
        cells = []
        for budget in BUDGETS:
            fits = [CoreSetClassifier(GeneralBBQ(budget, seed)).fit(features, labels) for seed in range(seeds)]
            stability = mean(measure_stability(fit, test_features[:SCORED], LEFT_OUT) for fit in fits)
            cells.append(f"{stability:.3f} ({len(fits[0].queried_ids):,} rows)")
        _print_row(name, *cells)


def _curve(dataset: Dataset, skewed: bool, seed: int) -> dict[float, tuple[float, float]]:
    """For each share of the core that the deletions can reach, the accuracy without and with reselecting."""
    features, labels, test_features, test_labels = dataset
    classes = int(labels.max()) + 1

    def accuracy(classifier: CoreSetClassifier) -> float:
        return 100 * float((classifier(test_features).argmax(1) == test_labels).double().mean())

    classifier = CoreSetClassifier(GeneralBBQ(0.1, seed), classes).fit(features, labels)
    core = torch.tensor(classifier.queried_ids)
    generator = torch.Generator().manual_seed(seed)
    order = torch.randperm(len(labels), generator=generator)
    if skewed:
        order = order[torch.isin(labels[order], torch.randperm(classes, generator=generator)[: classes // 2])]
    hits = torch.isin(order, core).nonzero()[:, 0]
    curve = {1.0: (accuracy(classifier),) * 2}
    for share in SHARES_LEFT:
        count = round((1 - share) * len(core))
        if count >= len(hits):
            break
        erased = order[: hits[count]]
        classifier.unlearn(erased)
        kept = torch.ones(len(labels), dtype=torch.bool).index_fill_(0, erased, False).nonzero()[:, 0]
        fresh = CoreSetClassifier(GeneralBBQ(len(core), seed), classes).fit(features[kept], labels[kept], kept)
        curve[share] = accuracy(classifier), accuracy(fresh)
    return curve


def _print_capacity(datasets: dict[str, Dataset], seeds: int) -> None:
    print("\nAccuracy in % by the share of a 10% core that is left, as it stands / reselected to its first size.")
    print("Skewed deletions all come from half of the classes. A dash: in some run they ran out before that share.\n")
    shares = (1.0, *SHARES_LEFT)
    _print_row("features", "deletions", *(f"{share:.0%}" for share in shares))
    _print_row(*["---"] * (len(shares) + 2))
    worst: dict[float, float] = defaultdict(float)
    for name, dataset in datasets.items():
        for kind in ("random", "skewed"):
            curves = [_curve(dataset, kind == "skewed", seed) for seed in range(seeds)]
            cells = dict.fromkeys(shares, "–")
            for share in set.intersection(*map(set, curves)):
                kept, fresh = (mean(curve[share][side] for curve in curves) for side in (0, 1))
                worst[share] = max(worst[share], fresh - kept)
                cells[share] = f"{kept:.1f} / {fresh:.1f}"
            _print_row(name, kind, *cells.values())
    _print_row("largest gain", "", *(f"{worst[share]:.2f}" for share in shares))
    due = next((f"at {share:.0%}" for share in shares if worst[share] > TOLERANCE), "at none of these shares")
    print(f"\nReselecting first gains more than {TOLERANCE:g} point, in some row, {due}.")
    print(f"Receipts call for it below {RESELECT_BELOW:.0%}.")
