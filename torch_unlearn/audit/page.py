"""The report as one HTML page that needs no script, no network and no other file."""

import math
from collections.abc import Sequence

from jinja2 import Environment, PackageLoader, StrictUndefined

from torch_unlearn.audit.conclusion import Report, unit
from torch_unlearn.audit.experiments import HELD_OUT
from torch_unlearn.audit.statistics import RATES, non_members_needed

# Any more classes are folded away.
_CLASSES_SHOWN = 12


def render(report: Report) -> str:
    """Fill templates/page.html with a report. Every text of the report is escaped."""
    environment = Environment(
        loader=PackageLoader("torch_unlearn.audit"),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters.update(
        show=format,
        percent_ticks=percent_ticks,
        count_ticks=count_ticks,
        non_members_needed=non_members_needed,
    )
    evidence = report["evidence"]
    return environment.get_template("page.html").render(
        report,
        who=unit(report),
        requests=sorted(evidence["requests"], key=lambda entry: (entry["done"] is not None, -entry["request"])),
        files=sorted(evidence["files"], key=lambda file: (file["state"] != "stale", file["state"] == "clean")),
        classes=_order_classes(report),
        classes_shown=_CLASSES_SHOWN,
        rates=RATES,
        held_out=report["accuracy"] and report["accuracy"]["tested_on"] == HELD_OUT,
    )


def _order_classes(report: Report) -> list[Report]:
    """The classes by number or, if some must be folded away, by how much they lose to skewed deletions."""
    classes: list[Report] = report["classes"]
    if len(classes) <= _CLASSES_SHOWN or not report["accuracy"]:
        return classes
    first, last = (report["accuracy"]["skewed"]["core"][place]["per_class"] for place in (0, -1))
    return sorted(classes, key=lambda entry: (last[entry["number"]] or 0) - (first[entry["number"]] or 0))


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
