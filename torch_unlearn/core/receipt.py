"""What a request returns."""

from collections.abc import Sequence
from dataclasses import dataclass

from torch_unlearn.core.ids import Id
from torch_unlearn.errors import some

# The share at which reselecting first wins back over a point of accuracy in recipes/benchmarks/capacity.py.
RESELECT_BELOW = 0.9


@dataclass(slots=True)
class Capacity:
    """How much of the core is left. `selected` is its size when it was chosen, or None where that is not kept."""

    size: int
    selected: int | None

    @property
    def left(self) -> float | None:
        return self.size / self.selected if self.selected else None

    @property
    def reselect_due(self) -> bool:
        return self.selected is not None and self.size < RESELECT_BELOW * self.selected

    def __str__(self) -> str:
        if self.left is None:
            return f"The core holds {self.size:,} examples."
        advice = "due now" if self.reselect_due else f"due below {RESELECT_BELOW:.0%}"
        return f"The core holds {self.size:,} of {self.selected:,} examples ({self.left:.1%}); reselect is {advice}."


@dataclass(slots=True)
class Receipt:
    """The outcome of a request. Erasure covers the stored state: the source records must still be deleted.

    Attributes:
        retrained: Whether a model was changed.
        removed: The ids that some stored model was trained on.
        unused: The ids that none was trained on.
        unverified: The unused ids that could not be checked against a dataset. A mistyped id ends up here.
        copies: Surviving core examples that are exact copies of a core example that was erased.
        capacity: How much of the core is left, and whether `reselect()` is due.
        unverified_subjects: Subjects that own no core example and could not be checked against a dataset.
        replaced: Files that now hold the new model.
        deleted: Stale files that were removed.
        skipped: Recorded files that were moved, removed or changed by another program, and so were left alone.
        pending: For each file that still holds an erased example, why, and the command that mends it.
        request: The request's number in the ledger.
    """

    retrained: bool
    removed: list[Id]
    unused: list[Id]
    unverified: list[Id]
    copies: list[Id]
    capacity: Capacity
    unverified_subjects: Sequence[Id] = ()
    replaced: Sequence[str] = ()
    deleted: Sequence[str] = ()
    skipped: Sequence[str] = ()
    pending: Sequence[str] = ()
    request: int | None = None

    @property
    def done(self) -> bool:
        return not self.pending

    def __str__(self) -> str:
        state = "Done" if self.done else "PENDING"
        lines = [
            f"{state}: {len(self.removed):,} removed from a model, {len(self.unused):,} in no model; "
            + ("retrained." if self.retrained else "no retraining.")
        ]
        for what, values in (("ids", self.unverified), ("subjects", self.unverified_subjects)):
            if values:
                lines.append(
                    f"UNVERIFIED {what} ({len(values):,}): {some(values)}. They are in no core and there was no "
                    "dataset to check them against. A mistyped one looks the same: check the spelling."
                )
        if self.copies:
            lines.append(f"Exact copies of an erased example are still in the core: {some(self.copies)}.")
        lines += [f"Still to do: {text}" for text in self.pending]
        lines += [f"Replaced {path}" for path in self.replaced]
        lines += [f"Deleted {path}" for path in self.deleted]
        lines += [f"Left alone, as it is gone or is no longer the recorded file: {path}" for path in self.skipped]
        return "\n".join([*lines, str(self.capacity), "The source records are not covered: delete them as well."])
