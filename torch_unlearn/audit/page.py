"""The report as one HTML page that needs no script, no network and no other file."""

from jinja2 import Environment, PackageLoader, StrictUndefined

from torch_unlearn.audit import charts
from torch_unlearn.audit.conclusion import Report, unit
from torch_unlearn.audit.curves import HELD_OUT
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
        percent_ticks=charts.percent_ticks,
        count_ticks=charts.count_ticks,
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
