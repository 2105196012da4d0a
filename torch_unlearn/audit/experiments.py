"""What deletions do to a core: its accuracy beside a uniform sample's, and the trace that selection leaves.

Curves are measured on the test set, else the validation set, else a held-out fifth of the surviving examples. Skewed
requests go on until 80% of the people in half of the classes are gone.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from torch_unlearn.audit.lab import Lab, Positions
from torch_unlearn.core.samplers.sampler import Uniform

HELD_OUT = "held-out part of the surviving data"
_HELD_OUT_SHARE, _MOST_HELD_OUT = 0.2, 10_000


def hold_out(lab: Lab, random: np.random.Generator) -> Positions:
    """A random part of the pool, to measure accuracy on.

    The examples outside the core would not do, as they are the easy ones. Nor would whole people, who may be classes.
    """
    return np.sort(random.permutation(lab.examples)[: min(int(_HELD_OUT_SHARE * len(lab.pool)), _MOST_HELD_OUT)])


def measure_accuracy(
    lab: Lab, core: Positions, held: Positions | None, classes: int, steps: Sequence[float], random: np.random.Generator
) -> dict[str, Any]:
    """Delete more and more people, at random or from half of the classes (skewed), and measure accuracy.

    Args:
        core: The core that the curves start at. With `held`, a new one is selected from the other examples.
        held: The examples to measure on, which are then not trained on. Without them, the simulation's test set.
        classes: The number of classes.
        steps: The numbers of deletions, as shares of the people whom skewed requests come from.
    """
    present = lab.examples if held is None else np.delete(lab.examples, held)
    core = core if held is None else lab.select(present)
    uniform = lab.select(present, Uniform(len(core))) if len(core) else core
    people, class_of = lab.people_in(present), _draw_classes(lab, present, random.spawn(1)[0])
    occurring = np.unique(class_of)
    targets = np.sort(random.permutation(occurring)[: max(len(occurring) // 2, 1)])
    orders = {"random": random.permutation(people), "skewed": random.permutation(people[np.isin(class_of, targets)])}
    counts = sorted({0, *(int(step * len(orders["skewed"])) for step in steps)})
    curves: dict[str, dict[str, list[dict[str, Any]]]] = {kind: {} for kind in orders}
    with lab.progress_bar("Accuracy curves", 2 * (2 * len(counts) - 1)) as bar:
        for name, start in (("core", core), ("uniform", uniform)):
            first = _train_and_test(lab, start, held, classes)
            bar.update()
            for kind, order in orders.items():
                points = curves[kind][name] = [first]
                for count in counts[1:]:
                    # Erasing equals training on what is left, to the bit.
                    left = np.setdiff1d(start, lab.examples_of(order[:count]))
                    points.append(_train_and_test(lab, left, held, classes))
                    bar.update()
    return {"deletions": counts, "skewed_classes": targets.tolist(), **curves}


def _draw_classes(lab: Lab, present: Positions, random: np.random.Generator) -> NDArray[np.int64]:
    """For each person who owns any of these examples, the class of a random one of theirs.

    The most frequent class would not do, as it can be the same one for nearly everyone.
    """
    shuffled = random.permutation(present)
    _, first = np.unique(lab.owners[shuffled], return_index=True)
    return lab.labels[shuffled[first]]


def _train_and_test(lab: Lab, core: Positions, held: Positions | None, classes: int) -> dict[str, Any]:
    """One point of a curve: the accuracy of a model trained on `core`, overall and for each class."""
    lab.simulation.train(core)
    scores, labels = (
        lab.simulation.test() if held is None else (lab.simulation.scores(held), lab.pool.labels.cpu()[held])
    )
    right = scores.argmax(1) == labels
    totals, hits = (part.bincount(minlength=classes)[:classes].tolist() for part in (labels, labels[right]))
    per_class = [hit / total if total else None for hit, total in zip(hits, totals, strict=True)]
    return {"left": len(core), "overall": int(right.sum()) / len(right), "per_class": per_class, "tested": len(right)}


def compare(stored: Positions, rerun: Positions) -> dict[str, Any]:
    """Whether a stored core differs from the attacker's own selection, and in how many examples on each side."""
    extra, missing = len(np.setdiff1d(stored, rerun)), len(np.setdiff1d(rerun, stored))
    return {"differs": bool(extra or missing), "only_stored": extra, "only_rerun": missing}


def measure_trace(lab: Lab, trials: int, random: np.random.Generator) -> dict[str, Any]:
    """Erase one person at a time, and count how often selecting again on the survivors gives another core.

    There are up to `trials` people from outside the core, under `never_used`, and as many from it, under `core`.
    """
    core = lab.fresh_core
    groups = {
        "never_used": random.permutation(lab.people_outside(core))[:trials],
        "core": random.permutation(lab.people_in(core))[:trials],
    }
    found: dict[str, list[dict[str, Any]]] = {group: [] for group in groups}
    with lab.progress_bar("Trace of selection", sum(map(len, groups.values()))) as bar:
        for group, people in groups.items():
            for request in people[:, None]:
                survivors = lab.without(request)
                found[group].append(compare(np.intersect1d(core, survivors), lab.select(survivors)))
                bar.update()
    return {
        group: {
            "trials": len(results),
            "detected": sum(result["differs"] for result in results),
            "only_stored": sum(result["only_stored"] for result in results) / max(len(results), 1),
        }
        for group, results in found.items()
    }
