"""Memory and deletion capacity from Lu, Sekhari and Sridharan (2025), theorems 3 and 4.

The theorems hide constants, and these functions set them to 1. Every result is an order of magnitude: it shows how
a quantity scales, and promises no count. A receipt's `capacity` is the measured rule.
"""

import copy
import math
from typing import Any

import numpy as np

from torch_unlearn.core.classifier import CoreSetClassifier
from torch_unlearn.core.limits import check_count
from torch_unlearn.core.regression import ABSENT
from torch_unlearn.errors import UnlearningError


def bbq_memory(features: int, horizon: int, kappa: float) -> float:
    """Order of magnitude of the rows that BBQ stores: d · T^κ · log T (theorem 3)."""
    _check_bbq(features, horizon, kappa)
    return features * math.pow(horizon, kappa) * math.log(horizon)


def bbq_capacity(features: int, horizon: int, kappa: float, margin: float, delta: float = 0.05) -> float:
    """Order of magnitude of the core deletions that BBQ bears: γ² · T^κ / (d · log T · log(1/δ)) (theorem 3)."""
    _check_bbq(features, horizon, kappa)
    _check(math.inf, margin=margin)
    _check(1, delta=delta)
    return margin**2 * math.pow(horizon, kappa) / (features * math.log(horizon) * math.log(1 / delta))


def general_memory(rate: float, dimension: float, margin: float) -> float:
    """Order of magnitude of the rows that the paper's GeneralBBQ stores: R · D / γ² (theorem 4).

    R is the oracle's convergence rate and D an eluder-like dimension. The budgeted variant stores its budget.
    """
    _check(math.inf, rate=rate, dimension=dimension, margin=margin)
    return rate * dimension / margin**2


def general_capacity(rate: float, size: int, stability: float) -> float:
    """Order of magnitude of the deletions that a core of `size` rows bears: √R / (√N · β) (theorem 4).

    For the budgeted `GeneralBBQ`, take β from `measure_stability`. The result is then a guide, not a theorem: the
    proof assumes the paper's stopping rule and a β that holds for every dataset.
    """
    _check(math.inf, rate=rate, size=size, stability=stability)
    return math.sqrt(rate / size) / stability


def measure_stability(classifier: CoreSetClassifier, features: Any, trials: int | None = 100, seed: int = 0) -> float:
    """The largest change in a score of `features` when one core example is left out. The classifier is unchanged.

    It tries `trials` random core examples, or all for None, so a sample can only understate the largest change.
    A class that loses its last example has no score to compare, and is passed over.
    """
    ids = classifier.queried_ids
    if trials is not None:
        check_count(trials, "trials")
    before = classifier(features)
    if len(ids) < 2 or not before.numel():
        raise UnlearningError(
            f"Stability needs two core examples and one row to score, but got {len(ids)} and {len(before)}. "
            "Raise the budget, or pass some features."
        )
    largest = 0.0
    for place in np.random.default_rng(seed).permutation(len(ids))[:trials]:
        without = copy.deepcopy(classifier)
        without.unlearn(ids[place])
        after = without(features)
        largest = max(largest, float((after - before)[after != ABSENT].abs().max()))
    return largest


def _check_bbq(features: int, horizon: int, kappa: float) -> None:
    check_count(features, "features")
    check_count(horizon, "The horizon", least=2)
    _check(1, kappa=kappa)


def _check(below: float, **values: float) -> None:
    for name, value in values.items():
        if not 0 < value < below:
            raise UnlearningError(f"{name} must be above 0 and below {below}, but it is {value!r}.")
