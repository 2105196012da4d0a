"""What the driver needs of a dataset, and of a model that can forget."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

from torch_unlearn.core.ids import Id, keys, loose_form
from torch_unlearn.errors import UnlearningError
from torch_unlearn.files.record import DIGEST_SIZE, FORMAT, RunRecord
from torch_unlearn.ledger.cores import Mask
from torch_unlearn.ledger.index import File


@dataclass(frozen=True)
class DatasetIds:
    """The ids and subjects of a dataset's examples, by index. `positional` ids are no more than the indices.

    Attributes:
        by_place: Whether the ids come from the order of the examples, as a held-out set's default ones do too.
        subject_numbers: Where the dataset stores its subjects as numbers with names, each example's number.
    """

    ids: list[Id]
    subjects: list[Id] | None
    positional: bool
    by_place: bool = False
    subject_numbers: list[int] | None = None

    @cached_property
    def indices(self) -> dict[Id, int]:
        """The index of each id, by its key."""
        return dict(zip(keys(self.ids), range(len(self.ids)), strict=True))

    @cached_property
    def owned(self) -> dict[Id, list[Id]]:
        """The ids of each subject, by its key."""
        owned: dict[Id, list[Id]] = {}
        for subject, id_ in zip(keys(self.subjects or []), self.ids, strict=False):
            owned.setdefault(subject, []).append(id_)
        return owned

    @cached_property
    def people(self) -> dict[Id, list[Id]]:
        """The ids of each subject, by its folded spelling."""
        return {loose_form(subject): ids for subject, ids in self.owned.items()}


@dataclass(frozen=True)
class Identities:
    """What some examples are recognised by. One that was not read has zeros, and None for a label.

    Attributes:
        contents: Digests of the inputs alone, before any transform. They survive a change of name, id or label.
        fingerprints: Digests of the inputs and labels as a model gets them.
        parts: For a row that holds several inputs, what `several_inputs` has found of them.
    """

    contents: NDArray[np.uint8]
    fingerprints: NDArray[np.uint8]
    labels: NDArray[np.object_]
    parts: NDArray[np.object_]

    @classmethod
    def blank(cls, count: int) -> "Identities":
        contents, fingerprints = np.zeros((2, count, DIGEST_SIZE), np.uint8)
        return cls(contents, fingerprints, *np.full((2, count), None, dtype=object))

    @classmethod
    def joined(cls, parts: Sequence["Identities"]) -> "Identities":
        return cls(*(np.concatenate(arrays) for arrays in zip(*(vars(part).values() for part in parts), strict=True)))

    def put(self, places: Sequence[int] | NDArray[np.int64], read: "Identities") -> None:
        for name, values in vars(read).items():
            getattr(self, name)[places] = values


class Split(Protocol):
    """A training, validation or test set."""

    @property
    def dataset_ids(self) -> DatasetIds: ...

    @property
    def has_new_contents(self) -> bool:
        """Whether format 2 took its contents after a transform, and so knows them otherwise."""

    def identify(self, indices: Sequence[int], as_format: int = FORMAT) -> Identities:
        """Read some examples, passing over any that cannot be read."""


if TYPE_CHECKING:
    from torch import Tensor


class CoreRows(NamedTuple):
    """The fixed-point rows of a new core, and the number of classes."""

    rows: "Tensor"
    num_classes: int

    def keeping(self, keep: Mask) -> "CoreRows":
        return self if keep.all() else self._replace(rows=self.rows[keep.nonzero()[0].tolist()])


class NewCore(NamedTuple):
    """A core that has been selected, and has changed nothing yet.

    Attributes:
        enter: Tests it and writes it to the ledger, on the first rank. It returns the record, and which of the
            rows that has: a request may have come in while they were selected.
        take_effect: Lets the run use it, on every rank.
    """

    rows: CoreRows
    enter: Callable[[], tuple[RunRecord, Mask]]
    take_effect: Callable[[], None]


class Learner(Protocol):
    """A model that can forget. It is a `Run`, or the head in a probe's checkpoint.

    Attributes:
        record: What the model is, or is to be, trained on.
        best: The checkpoint that the last refit ranked first, if it ranked any.
    """

    @property
    def record(self) -> RunRecord: ...

    @property
    def best(self) -> Path | None: ...

    def check(self, record: RunRecord | None) -> None:
        """Refuse a refit that could not be done, on `record` or on a core yet to be selected. Nothing changes."""

    def refit(self, record: RunRecord, rows: CoreRows | None = None, old: Sequence[File] = ()) -> list[Path]:
        """Become the model of `record`, and return the files written, which may take the places of `old` ones."""

    def checkpoint(self) -> dict[str, Any]:
        """The model's checkpoint as it is now. Under `ddp` every rank must ask."""


class CannotCompare(UnlearningError):
    """Equal bits are not to be expected of a fresh fit."""

    def __init__(self, reason: str) -> None:
        super().__init__(f"Verification cannot compare the checkpoint with a fresh fit: {reason}")
        self.reason = reason


def differences(before: dict[str, Any], now: dict[str, Any]) -> str:
    """The settings of `now` that were otherwise `before`, in words. One that was not recorded is passed over."""
    changed = [name for name in now if name in before and repr(before[name]) != repr(now[name])]
    return "; ".join(f"{name} was {before[name]} and is {now[name]}" for name in changed)


def expect_conditions(record: RunRecord, now: dict[str, Any]) -> None:
    if changed := differences(record.conditions, now):
        raise CannotCompare(f"{changed}. Verify under the conditions of training.")
