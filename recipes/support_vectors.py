"""The paper's hard-margin SVM example, as a custom sampler and oracle, with a picture.

python recipes/support_vectors.py
"""

import argparse
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
from matplotlib.figure import Figure
from sklearn.svm import SVC
from torch import Tensor

from torch_unlearn import Budgeted, CoreSetClassifier, Pool, check_sampler

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--rows", type=int, default=120)
parser.add_argument("--budget", type=int, default=6)
parser.add_argument("--seed", type=int, default=0)
parser.add_argument("--output", type=Path, default=Path("docs/images/support_vectors.png"))
args = parser.parse_args()


# 1. The oracle, which becomes the classifier's head.
@dataclass(frozen=True)
class Line:
    normal: Tensor
    offset: float

    def side(self, features: Tensor) -> Tensor:
        """Positive for class 1, and ±1 on the edges of the margin."""
        return features @ self.normal + self.offset

    def scores(self, features: Tensor) -> Tensor:
        return torch.stack((1 - self.side(features), 1 + self.side(features)), 1) / 2

    def widths(self, features: Tensor) -> Tensor:
        return features.new_ones(len(features))


@dataclass(frozen=True)
class OneClass(Line):
    def scores(self, features: Tensor) -> Tensor:
        return features.new_ones(len(features), 1)


@dataclass(frozen=True)
class HardMargin:
    def fit(self, features: Tensor, labels: Tensor, num_classes: int) -> Line:
        if num_classes == 1:
            return OneClass(torch.zeros_like(features[0]), 0.0)
        svm = SVC(kernel="linear", C=1e6, tol=1e-8).fit(features.numpy(), labels.numpy())
        return Line(torch.tensor(svm.coef_[0]), float(svm.intercept_[0]))


# 2. The sampler: the support vectors, which alone decide the line, and then the examples nearest to it.
# Support vectors alone would break law 2, for once one is erased another may stop being one. `Budgeted` keeps a
# pool within the budget whole, and filling the budget keeps law 1.
@dataclass(frozen=True)
class SupportVectors(Budgeted):
    oracle: HardMargin = HardMargin()

    def choose(self, pool: Pool, budget: int) -> Tensor:
        features = pool.features()
        line = self.oracle.fit(features, pool.labels, len(pool.labels.unique()))
        nearest = line.side(features).abs().argsort(stable=True)
        # The classes take turns, so that both have examples to spare.
        ones = pool.labels[nearest]
        turn = torch.where(ones == 1, ones.cumsum(0), (1 - ones).cumsum(0))
        return nearest[turn.argsort(stable=True)[:budget]]


# 3. Two clouds that a line separates.
random = np.random.default_rng(args.seed)
labels = torch.arange(args.rows) % 2
along = random.uniform(-2.5, 2.5, args.rows)
across = (2 * labels.numpy() - 1) * (0.2 + random.gamma(3, 0.4, args.rows))
features = torch.tensor(np.stack((along, across + 0.3 * along), 1))

sampler = SupportVectors(budget=args.budget)
check_sampler(sampler, features, labels)
print("The sampler keeps laws 1 and 2 on this data.")

# 4. Erase one support vector of each class, in both ways.
classifier = CoreSetClassifier(sampler, num_classes=2).fit(features, labels)
core = [int(id_) for id_ in classifier.queried_ids]
grid = torch.cartesian_prod(torch.linspace(-3, 3, 60), torch.linspace(-4, 4, 60))
original = classifier(grid).diff()
distance = classifier(features).diff().abs()[:, 0]
erased = [min((id_ for id_ in core if labels[id_] == label), key=lambda id_: distance[id_]) for label in (0, 1)]
survivors = [id_ for id_ in range(args.rows) if id_ not in erased]

classical = HardMargin().fit(features[survivors], labels[survivors], 2).side(grid.double())
print(classifier.unlearn(erased))
left = [int(id_) for id_ in classifier.queried_ids]
fresh = CoreSetClassifier(sampler, num_classes=2).fit(features[left], labels[left], left)
print(f"Identical to a fresh fit on the surviving core: {torch.equal(classifier(grid), fresh(grid))}")

# 5. The picture.
panels: list[tuple[str, Tensor, list[int], list[int]]] = [
    (f"Original model\nstores a core of {len(core)} of {args.rows}", original, core, []),
    (f"Classical unlearning\nrefits on all {len(survivors)} survivors", classical, survivors, erased),
    (f"System-aware unlearning\nrefits on the {len(left)} left in the core", classifier(grid).diff(), left, erased),
]
figure = Figure(figsize=(11, 4.4), layout="constrained")
colours = np.array(["#0072b2", "#d55e00"])[labels]
for axes, (title, side, stored, gone) in zip(figure.subplots(1, 3), panels, strict=True):
    unused = [id_ for id_ in range(args.rows) if id_ not in stored and id_ not in gone]
    axes.scatter(*features[unused].T, c=colours[unused], s=14, alpha=0.2, linewidths=0, label="not stored")
    axes.scatter(*features[stored].T, c=colours[stored], s=36, edgecolors="black", linewidths=0.7, label="stored")
    axes.scatter(*features[gone].T, c="black", marker="x", s=50, label="erased")
    axes.tricontour(*grid.T, side.flatten(), [-1, 0, 1], colors="black", linestyles=[":", "-", ":"], linewidths=1)
    axes.set(title=title, xticks=[], yticks=[], xlim=(-3, 3), ylim=(-4, 4))
figure.legend(*axes.get_legend_handles_labels(), loc="outside lower center", ncols=3, frameon=False)
args.output.parent.mkdir(parents=True, exist_ok=True)
figure.savefig(args.output, dpi=110)
print(f"Wrote {args.output}")
