"""What a request returns."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from enum import StrEnum
from typing import Any

from torch_unlearn.core.ids import Id, key
from torch_unlearn.errors import some

# The share at which reselecting first wins back over a point of accuracy in recipes/benchmarks/capacity.py.
RESELECT_BELOW = 0.9


class Outcome(StrEnum):
    """What a request found of one name. Unless it is refused, the name is recorded, and stays out from then on."""

    REMOVED = "removed"
    UNUSED = "in no model"
    NOT_IN_DATASET = "not in the dataset"
    UNVERIFIED = "unverified"
    REFUSED = "refused"


_OF_SUBJECTS = {
    Outcome.REMOVED: "Subjects {held}",
    Outcome.UNUSED: "Subjects in no model",
    Outcome.NOT_IN_DATASET: "Subjects NOT IN THE DATASET, recorded all the same",
}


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
        copies: Surviving core examples that are exact copies of an erased example.
        capacity: How much of the core is left, and whether `reselect()` is due. A request to a project has none.
        unverified_subjects: Subjects that own no core example and could not be checked against a dataset.
        replaced: Files that now hold the new model.
        deleted: Stale files that were removed.
        skipped: Recorded files that may hold an erased example, and were found nowhere.
        pending: What is left to do: for each file that still holds an erased example, why, and how to update it.
        request: The request's number in the ledger.
        time: When it was recorded, in UTC.
        reference: The user's reference for the request, or for each of its names.
        ids: The ids that the request named.
        subjects: What the request found of each subject that it named.
        redacted: Saved configs and audits from which a name was removed.
        refused: The doubtful names of a batch, which were not recorded. `pending` says what is wrong with each.
        finished: For `apply` or an empty request, the numbers of the requests that it has finished.
        later: How many requests were recorded during a retraining, and wait for the next.
        failure: Why the run that the request was sent to could not be brought up to date, if that was tried.
    """

    retrained: bool
    removed: list[Id]
    unused: list[Id]
    unverified: list[Id]
    copies: list[Id]
    capacity: Capacity | None
    unverified_subjects: Sequence[Id] = ()
    replaced: Sequence[str] = ()
    deleted: Sequence[str] = ()
    skipped: Sequence[str] = ()
    pending: Sequence[str] = ()
    request: int | None = None
    time: str | None = None
    reference: str | Mapping[Id, str] | None = None
    ids: Sequence[Id] = ()
    subjects: Mapping[Id, Outcome] = field(default_factory=dict)
    redacted: Sequence[str] = ()
    refused: Sequence[tuple[str, Id]] = ()
    finished: Sequence[int] | None = None
    later: int = 0
    failure: str | None = None

    @property
    def done(self) -> bool:
        return not self.pending

    @property
    def outcomes(self) -> list[dict[str, Any]]:
        """For each name in the request: its `kind`, `name`, `outcome` and `reference`."""
        found = dict.fromkeys(self.unverified, Outcome.UNVERIFIED) | dict.fromkeys(self.removed, Outcome.REMOVED)
        names = [("id", id_, found.get(id_, Outcome.UNUSED)) for id_ in self.ids]
        names += [("subject", name, outcome) for name, outcome in self.subjects.items()]
        names += [(kind, name, Outcome.REFUSED) for kind, name in self.refused]
        return [
            {"kind": kind, "name": name, "outcome": outcome, "reference": self._reference_of(name)}
            for kind, name, outcome in names
        ]

    def _reference_of(self, name: Id) -> str | None:
        return self.reference.get(key(name)) if isinstance(self.reference, Mapping) else self.reference

    def counts(self) -> dict[str, int]:
        """What the ledger keeps of a receipt."""
        strangers = [name for name, outcome in self.subjects.items() if outcome is Outcome.NOT_IN_DATASET]
        return {
            "removed": len(self.removed),
            "unused": len(self.unused),
            "subjects": len(self.subjects),
            "unverified": len(self.unverified) + len(self.unverified_subjects) + len(strangers),
        }

    def __str__(self) -> str:
        state, held = ("Done", "removed from a model") if self.done else ("PENDING", "found in a model")
        counts = f"{len(self.removed):,} {held}, {len(self.unused):,} in no model"
        counts = counts if self.finished is None else f"{len(self.finished):,} request(s) finished"
        lines = [f"{state}: {counts}; {'retrained' if self.retrained else 'no retraining'}."]
        if self.request is not None:
            given = self.reference.values() if isinstance(self.reference, Mapping) else [self.reference]
            references = list(dict.fromkeys(filter(None, given)))
            lines.append(
                f"Request #{self.request} at {self.time}{', reference ' * bool(references)}{some(references)}."
            )
        for outcome, text in _OF_SUBJECTS.items():
            if names := [name for name, found in self.subjects.items() if found is outcome]:
                lines.append(f"{text.format(held=held)} ({len(names):,}): {some(names)}.")
        for what, values in (("ids", self.unverified), ("subjects", self.unverified_subjects)):
            if values:
                lines.append(
                    f"UNVERIFIED {what} ({len(values):,}): {some(values)}. They are in no core of their data, and no "
                    "dataset was at hand. A mistyped one looks the same: check the spelling."
                )
        if self.copies:
            lines.append(f"Exact copies of an erased example are still in the core: {some(self.copies)}.")
        lines += [f"Still to do: {text}" for text in self.pending]
        lines += [f"Replaced {path}" for path in self.replaced]
        lines += [f"Deleted {path}" for path in self.deleted]
        lines += [f"Removed a name from {path}" for path in self.redacted]
        lines += [f"MISSING from this project, so delete it wherever it went: {path}" for path in self.skipped]
        lines += [f"{self.later:,} later request(s) wait for the next `apply`."] if self.later else []
        lines += [str(self.capacity)] if self.capacity else []
        return "\n".join([*lines, "The source records are not covered: delete them as well."])
