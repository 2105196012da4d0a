"""Accuracy against the number of deletions, for the core and for a uniform sample of its size."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from torch_unlearn.audit.lab import Lab, Positions
from torch_unlearn.core.samplers import Uniform

KINDS = ("random", "skewed")
HELD_OUT = "held-out part of the surviving data"
_HELD_OUT_SHARE, _MOST_HELD_OUT = 0.2, 10_000


def hold_out(lab: Lab, random: np.random.Generator) -> Positions:
    """A random part of the pool. The examples outside the core would not do, as they are the easy ones."""
    return np.sort(random.permutation(lab.everyone)[: min(int(_HELD_OUT_SHARE * len(lab.pool)), _MOST_HELD_OUT)])


def measure_accuracy(
    lab: Lab, core: Positions, held: Positions | None, classes: int, steps: Sequence[float], random: np.random.Generator
) -> dict[str, Any]:
    """Both curves for both kinds of request. Skewed requests all come from half of the classes.

    Args:
        held: The examples to measure on, which are then not trained on. Without them, the learner's test set.
        steps: The numbers of deletions, as shares of the examples in the classes that skewed requests come from.
    """
    learner = lab.learner
    present = lab.everyone if held is None else lab.without(held)
    core = core if held is None else lab.select(present)
    uniform = lab.select(present, Uniform(len(core))) if len(core) else core
    occurring = np.unique(lab.labels[present])
    targets = np.sort(random.permutation(occurring)[: max(len(occurring) // 2, 1)])
    orders = {
        "random": random.permutation(present),
        "skewed": random.permutation(present[np.isin(lab.labels[present], targets)]),
    }
    counts = sorted({0, *(int(step * len(orders["skewed"])) for step in steps)})

    def measure(left: int) -> dict[str, Any]:
        scores, labels = learner.test() if held is None else (learner.scores(held), lab.pool.labels.cpu()[held])
        right = scores.argmax(1) == labels
        totals, hits = (part.bincount(minlength=classes)[:classes].tolist() for part in (labels, labels[right]))
        per_class = [hit / total if total else None for hit, total in zip(hits, totals, strict=True)]
        return {"left": left, "overall": int(right.sum()) / len(right), "per_class": per_class, "tested": len(right)}

    curves: dict[str, dict[str, list[dict[str, Any]]]] = {kind: {} for kind in KINDS}
    for name, start in (("core", core), ("uniform", uniform)):
        learner.train(start)
        first = measure(len(start))
        for kind, order in orders.items():
            points = curves[kind][name] = [first]
            for count in counts[1:]:
                # Erasing equals training on what is left, to the bit.
                left = np.setdiff1d(start, order[:count])
                learner.train(left)
                points.append(measure(len(left)))
    return {"deletions": counts, "skewed_classes": targets.tolist(), **curves}
