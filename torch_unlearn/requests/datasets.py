"""What a request needs to know of a dataset."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Protocol

import numpy as np
from numpy.typing import NDArray

from torch_unlearn.core.ids import Id, keys, loose_form
from torch_unlearn.files.record import DIGEST_SIZE, FORMAT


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
    """

    contents: NDArray[np.uint8]
    fingerprints: NDArray[np.uint8]
    labels: NDArray[np.object_]

    @classmethod
    def blank(cls, count: int) -> "Identities":
        contents, fingerprints = np.zeros((2, count, DIGEST_SIZE), np.uint8)
        return cls(contents, fingerprints, np.full(count, None, dtype=object))

    @classmethod
    def joined(cls, parts: Sequence["Identities"]) -> "Identities":
        return cls(*(np.concatenate(arrays) for arrays in zip(*(vars(part).values() for part in parts), strict=True)))

    def put(self, places: Sequence[int] | NDArray[np.int64], read: "Identities") -> None:
        self.contents[places] = read.contents
        self.fingerprints[places] = read.fingerprints
        self.labels[places] = read.labels


class Split(Protocol):
    """A training, validation or test set."""

    @property
    def dataset_ids(self) -> DatasetIds: ...

    @property
    def has_new_contents(self) -> bool:
        """Whether format 2 took its contents after a transform, and so knows them otherwise."""

    def identify(self, indices: Sequence[int], as_format: int = FORMAT) -> Identities:
        """Read some examples, passing over any that cannot be read."""
