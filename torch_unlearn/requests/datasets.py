"""What a request needs to know of a dataset."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Protocol

import numpy as np
from numpy.typing import NDArray

from torch_unlearn.core.ids import Id, keys
from torch_unlearn.store.record import DIGEST_SIZE


@dataclass(frozen=True)
class DatasetIds:
    """The ids and subjects of a dataset's examples, by index. `positional` ids are no more than the indices.

    Attributes:
        subject_numbers: Where the dataset stores its subjects as numbers with names, each example's number.
    """

    ids: list[Id]
    subjects: list[Id] | None
    positional: bool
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
    def has_new_fingerprints(self) -> bool:
        """Whether its fingerprints differ from those that format 1 took of the same examples."""

    def identify(self, indices: Sequence[int], decode: bool = False) -> Identities:
        """Read some examples, passing over any that cannot be read. `decode` asks for the fingerprints of format 1."""
