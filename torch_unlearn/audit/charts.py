"""The axes of the accuracy charts, which templates/charts.html draws."""

import math
from collections.abc import Sequence


def percent_ticks(accuracies: Sequence[float]) -> range:
    """Two or more round percentages, from at most the lowest accuracy to at least the highest."""
    lowest, highest = 100 * min(accuracies), 100 * max(accuracies)
    step = _round_step(highest - lowest)
    low = min(math.floor(lowest / step) * step, 100 - step)
    high = max(math.ceil(highest / step) * step, low + step)
    return range(low, high + 1, step)


def count_ticks(most: int) -> range:
    """Round counts from 0 to at most `most`."""
    return range(0, most + 1, _round_step(most))


def _round_step(span: float) -> int:
    """A round whole number that divides `span` into five parts at most."""
    power = 10 ** max(0, math.floor(math.log10(max(span, 1) / 5)))
    return next(factor * power for factor in (1, 2, 5, 10) if span <= 5 * factor * power)
