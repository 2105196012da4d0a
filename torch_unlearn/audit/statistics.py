"""How well scores tell members from non-members, with 95% intervals."""

import math
from typing import Any

import numpy as np
from numpy.typing import NDArray

Scores = NDArray[np.float64]
Estimate = dict[str, float]

RATES = {"tpr_at_1%": 0.01, "tpr_at_0.1%": 0.001}
FEWEST = 20
_TAIL, _Z = 0.025, 1.959964


def wilson(share: float, count: float) -> tuple[float, float]:
    """Wilson's score interval, which stays inside [0, 1] and keeps a width at either end."""
    weight = _Z**2 / count
    middle = (share + weight / 2) / (1 + weight)
    reach = math.sqrt(weight * share * (1 - share) + weight**2 / 4) / (1 + weight)
    return max(0.0, min(share, middle - reach)), min(1.0, max(share, middle + reach))


def _share_below(scores: Scores, others: Scores) -> Scores:
    """For each score, the share of `others` below it. A tie counts half."""
    others = np.sort(others)
    return (others.searchsorted(scores, "left") + others.searchsorted(scores, "right")) / (2 * len(others))


def auc(members: Scores, others: Scores) -> Estimate | None:
    """The chance that a member outscores a non-member, or None with fewer than `FEWEST` of either.

    The variance is DeLong's. It sets the size of the sample for a Wilson interval.
    """
    if min(len(members), len(others)) < FEWEST:
        return None
    wins, losses = _share_below(members, others), _share_below(others, members)
    value = float(wins.mean())
    variance = float(wins.var(ddof=1) / len(wins) + losses.var(ddof=1) / len(losses))
    low, high = wilson(value, value * (1 - value) / variance if variance else min(len(wins), len(losses)))
    return {"value": value, "low": low, "high": high}


def non_members_needed(rate: float) -> int:
    """The fewest non-members whose top score lies above the threshold for `rate`, with 97.5% confidence."""
    return math.ceil(math.log(_TAIL) / math.log1p(-rate))


def _binomial_range(count: int, rate: float) -> tuple[int, int]:
    """The 2.5% and 97.5% quantiles of a binomial distribution."""
    hits = np.arange(count)
    steps = np.log((count - hits) / (hits + 1) * rate / (1 - rate))
    below = np.exp(count * math.log1p(-rate) + np.append(0, steps.cumsum())).cumsum()
    return int(below.searchsorted(_TAIL)), int(below.searchsorted(1 - _TAIL))


def true_positive_rate(members: Scores, others: Scores, rate: float) -> Estimate | None:
    """The share of members found while at most `rate` of non-members are accused, or None with too few to tell.

    The threshold is itself estimated, from a handful of non-members, so the interval spans its order statistics too.
    """
    if len(members) < FEWEST or len(others) < non_members_needed(rate):
        return None
    descending = np.sort(others)[::-1]
    fewest, most = _binomial_range(len(others), rate)
    value = float((members > descending[int(rate * len(others))]).mean())
    low, _ = wilson(float((members > descending[fewest - 1]).mean()), len(members))
    _, high = wilson(float((members >= descending[most]).mean()), len(members))
    return {"value": value, "low": low, "high": high}


def summarize(members: Scores, others: Scores) -> dict[str, Any]:
    """All estimates. `above_chance` says whether any interval lies wholly above guessing, and is None without one."""
    rates = {name: true_positive_rate(members, others, rate) for name, rate in RATES.items()}
    estimates = {"auc": auc(members, others)} | rates
    chance = {"auc": 0.5} | RATES
    above = [estimate["low"] > chance[name] for name, estimate in estimates.items() if estimate]
    return {
        "members": len(members),
        "non_members": len(others),
        **estimates,
        "above_chance": any(above) if above else None,
    }
