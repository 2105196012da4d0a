"""A plan of budgets, as data, as a table and as a plot."""

from dataclasses import dataclass
from pathlib import Path

from torch_unlearn.errors import UnlearningError, require

_FORMATS = (".png", ".svg", ".pdf")


@dataclass(frozen=True)
class Option:
    """One way to select a core. Accuracies and shares are between 0 and 1.

    Attributes:
        name: The sampler, in words.
        by_person: Whether it limits the number of subjects.
        examples: The size of the core.
        people: The share of subjects who own any of it. Without subjects, the share of examples.
        accuracy: The head's accuracy on this core.
        interval: Its 95% Wilson interval.
        uniform: The accuracy on a uniform sample of that size, and by person, of as many people.
        size: For a probe, the bytes of the head's state.
        seconds: For a probe, the mean time of a person's request in memory.
        trainings: For a network, the mean cost of a person's request, in trainings on all rows.
    """

    name: str
    by_person: bool
    examples: int
    people: float
    accuracy: float
    interval: tuple[float, float]
    uniform: float
    size: int | None
    seconds: float | None
    trainings: float | None


@dataclass(frozen=True)
class BudgetPlan:
    """What `plan_budgets` found. Printing it gives a table.

    Attributes:
        options: The cores that were tried.
        examples: How many examples they were selected from.
        subjects: How many subjects own those, or None.
        notes: How to read the figures.
    """

    options: list[Option]
    examples: int
    subjects: int | None
    notes: list[str]

    def _cells(self, option: Option) -> dict[str, str]:
        low, high = option.interval
        cells = {"core": option.name, "examples": f"{option.examples:,} ({option.examples / self.examples:.1%})"}
        if self.subjects is not None:
            cells["people"] = f"{option.people:.1%}"
        cells |= {"accuracy": f"{option.accuracy:.1%} ({low:.1%} to {high:.1%})", "uniform": f"{option.uniform:.1%}"}
        if option.size is None or option.seconds is None:
            return cells | {"request": f"{option.trainings:.4f} trainings"}
        return cells | {"size": f"{option.size / 1e6:.2f} MB", "request": f"{option.seconds * 1000:.2f} ms"}

    def __str__(self) -> str:
        cells = [self._cells(option) for option in self.options]
        table = [list(cells[0]), *(list(row.values()) for row in cells)]
        first, *widths = (max(map(len, column)) for column in zip(*table, strict=True))
        lines = ["  ".join([name.ljust(first), *map(str.rjust, rest, widths)]) for name, *rest in table]
        return "\n".join([*lines, "", *self.notes])


def check_plot(path: Path) -> None:
    """Refuse a plot that could not be written, before any work is done."""
    require("matplotlib", "recipes")
    if path.suffix.lower() not in _FORMATS or not path.parent.is_dir():
        raise UnlearningError(
            f"Cannot write a plot to {path}. Name a {', '.join(_FORMATS)} file in an existing folder."
        )


def draw(plan: BudgetPlan, path: Path) -> None:
    """Plot accuracy against the share of people who are stored."""
    figure = require("matplotlib.figure", "recipes").Figure(figsize=(7, 4.5), layout="constrained")
    axes = figure.subplots()
    for by_person, label, color in ((False, "by example", "C0"), (True, "by person", "C1")):
        options = [option for option in plan.options if option.by_person == by_person]
        options.sort(key=lambda option: (option.people, option.examples))
        if not options:
            continue
        people = [100 * option.people for option in options]
        axes.plot(people, [100 * option.accuracy for option in options], "o-", color=color, label=f"queried, {label}")
        axes.plot(people, [100 * option.uniform for option in options], "x:", color=color, label="uniform, same size")
        low, high = ([100 * option.interval[end] for option in options] for end in (0, 1))
        axes.fill_between(people, low, high, color=color, alpha=0.15, linewidth=0)
    for option in (option for option in plan.options if option.examples == plan.examples):
        axes.axhline(100 * option.accuracy, color="grey", linestyle="--", label="all rows")
        break
    stored = "examples" if plan.subjects is None else "people"
    axes.set(xlabel=f"{stored} stored, %", ylabel="accuracy, %", title="Accuracy by budget, with 95% intervals")
    axes.legend()
    figure.savefig(path)
