"""Inline SVG charts. They take numbers and the audit's own words, and never a name from the user's data."""

import math
from collections.abc import Mapping, Sequence

from torch_unlearn.audit.statistics import Estimate

# The values of each line, by its CSS class.
Lines = Mapping[str, Sequence[float]]


def _svg(width: int, height: int, label: str, parts: list[str]) -> str:
    size = f'width="{width}" height="{height}" viewBox="0 0 {width} {height}"'
    return f'<svg {size} role="img" aria-label="{label}">{"".join(parts)}</svg>'


def _line(kind: str, points: Sequence[tuple[float, float]]) -> str:
    return f'<polyline class="{kind}" points="{" ".join(f"{x:.1f},{y:.1f}" for x, y in points)}"/>'


def _text(x: float, y: float, anchor: str, text: str) -> str:
    return f'<text x="{x:.1f}" y="{y:.1f}" text-anchor="{anchor}">{text}</text>'


def _step(span: float) -> int:
    """A round whole number that divides `span` into five parts at most."""
    power = 10 ** max(0, math.floor(math.log10(max(span, 1) / 5)))
    return next(factor * power for factor in (1, 2, 5, 10) if span <= 5 * factor * power)


def accuracy_chart(deletions: Sequence[int], lines: Lines, lowest: float, highest: float) -> str:
    """Accuracy against deletions, on an axis that covers `lowest` to `highest`."""
    left, right, top, bottom = 44, 410, 10, 200
    step, most = _step(100 * (highest - lowest)), max(deletions[-1], 1)
    low = min(math.floor(100 * lowest / step) * step, 100 - step)
    high = max(math.ceil(100 * highest / step) * step, low + step)

    def place(count: float, percent: float) -> tuple[float, float]:
        return left + (right - left) * count / most, bottom - (bottom - top) * (percent - low) / (high - low)

    parts = [_text((left + right) / 2, bottom + 38, "middle", "examples deleted from the dataset")]
    for percent in range(low, high + 1, step):
        parts.append(_line("grid", [place(0, percent), place(most, percent)]))
        parts.append(_text(left - 8, place(0, percent)[1] + 4, "end", f"{percent}%"))
    parts += [_text(place(n, low)[0], bottom + 18, "middle", f"{n:,}") for n in range(0, most + 1, _step(most))]
    for kind, values in lines.items():
        points = [place(count, 100 * value) for count, value in zip(deletions, values, strict=True)]
        parts.append(_line(kind, points))
        parts += [f'<circle class="{kind}" cx="{x:.1f}" cy="{y:.1f}" r="2.5"/>' for x, y in points]
    return _svg(440, 244, "Accuracy against the number of deletions", parts)


def sparkline(deletions: Sequence[int], lines: Lines) -> str:
    """The same in small, from 0 to 100%."""
    across = [1 + 70 * count / max(deletions[-1], 1) for count in deletions]
    parts = ['<rect class="ground" width="72" height="28"/>']
    for kind, values in lines.items():
        parts.append(_line(kind, [(x, 27 - 26 * value) for x, value in zip(across, values, strict=True)]))
    return _svg(72, 28, "Accuracy of one class against the number of deletions", parts)


def auc_bar(estimate: Estimate) -> str:
    """An AUC and its interval on a scale from 0.3 to 1, with a mark at chance."""
    low, value, high, chance = (
        4 + 102 * max(number - 0.3, 0) / 0.7 for number in (estimate["low"], estimate["value"], estimate["high"], 0.5)
    )
    parts = [_line("grid", [(4, 9), (106, 9)]), _line("chance", [(chance, 0), (chance, 18)])]
    parts += [_line("core", [(low, 9), (high, 9)]), f'<circle class="core" cx="{value:.1f}" cy="9" r="2.5"/>']
    return _svg(110, 18, "The AUC and its interval, beside chance", parts)
