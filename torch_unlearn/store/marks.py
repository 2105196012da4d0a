"""Marks: the form in which the ledger remembers what was erased, and how a core is compared with them."""

import hashlib
from collections.abc import Iterable
from dataclasses import dataclass, field
from enum import Enum, IntEnum
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from torch_unlearn.core.ids import mix

Digests = NDArray[np.uint64]
Mask = NDArray[np.bool_]

# The columns of a table of digests, which has a row for each example. 0 stands for "unknown".
ID, SUBJECT, CONTENT, LOOSE_ID, LOOSE_SUBJECT, LABEL = COLUMNS = range(6)
# Content means the same in every dataset, so its marks stand under no scope.
EVERYWHERE = ""
_FEW = 8
MARK = np.dtype([("digest", "<u8"), ("cause", "<u8"), ("kind", "u1")])


class Kind(IntEnum):
    """What a mark says of its digest. The numbers are part of the ledger's format."""

    ID = 1  # An erased id whose content is marked too.
    UNREAD_ID = 2  # An erased id whose content was not at hand.
    SUBJECT = 3  # An erased subject whose examples are marked too.
    UNREAD_SUBJECT = 4  # An erased subject whose examples could not be listed.
    CONTENT = 5  # The content of an erased example.
    NEAR = 6  # The loose spelling of a name that could not be checked.
    COPY = 7  # An id under which erased content was met. It is not read again.
    DOUBT = 8  # A name that was erased from a dataset which may be this one.
    FOREIGN = 9  # Examples that may be in this dataset were erased under other names, and their content is marked.
    UNREAD_FOREIGN = 10  # The same, with their content not at hand.
    LIFTED = 11  # A mark that a readmission has undone.


NAMES = (Kind.ID, Kind.UNREAD_ID, Kind.SUBJECT, Kind.UNREAD_SUBJECT)
_KINDS_BY_COLUMN = {
    ID: (Kind.ID, Kind.UNREAD_ID),
    SUBJECT: (Kind.SUBJECT, Kind.UNREAD_SUBJECT),
    CONTENT: (Kind.CONTENT,),
    LOOSE_ID: (Kind.NEAR,),
    LOOSE_SUBJECT: (Kind.NEAR,),
}


class Doubt(Enum):
    """Why it is unknown whether a model holds an erased example."""

    UNCONFIRMED = (
        "its dataset has that name too, and no content confirms that it means the same, as after a change of "
        "preprocessing. If it does, send the request to that file too. If not, readmit the name there"
    )
    NO_SUBJECTS = "its run was given no subjects, so the request must be repeated with the dataset"
    OTHER_NAMES = "its run knows the examples by other ids, so the request must be repeated with the dataset"
    NO_CONTENT = "it has format 1, and its dataset has another order or other ids. Reselect it"


def make_marks(kind: Kind | ArrayLike, digests: Digests, causes: Digests) -> NDArray[Any]:
    """Marks of `digests`. A mark's cause stands for the name in the request that led to it."""
    marks = np.empty(len(digests), MARK)
    marks["digest"], marks["cause"], marks["kind"] = digests, causes, kind
    return marks[digests != 0]


def causes_of(digests: Digests, scope: str) -> Digests:
    """The causes that stand for some names of a scope."""
    return mix(digests, int.from_bytes(hashlib.blake2s(scope.encode(errors="surrogatepass"), digest_size=8).digest()))


def is_in(values: Digests, known: Digests) -> Mask:
    """numpy.isin, without sorting the longer of the two. Most requests compare a few digests with a whole core."""
    if len(known) > 4 * values.size:
        known = known[is_in(known, values.ravel())]
    if len(known) <= _FEW:
        found = np.zeros(values.shape, dtype=bool)
        for digest in known:
            found |= values == digest
        return found
    # The low bits rule most values out, which is far quicker than a search.
    has_low_bits = np.zeros(2**16, dtype=bool)
    has_low_bits[known.astype(np.uint16)] = True
    found = has_low_bits.take(values.astype(np.uint16))
    known, candidates = np.sort(known), values[found]
    found[found.copy()] = known.take(known.searchsorted(candidates), mode="clip") == candidates
    return found


class ErasedSet:
    """Marks that apply to one scope."""

    def __init__(self, parts: Iterable[NDArray[Any]] = ()) -> None:
        # NumPy joins bytes far faster than it joins records.
        self.marks = np.frombuffer(b"".join(part.tobytes() for part in parts), MARK)

    def __or__(self, other: "ErasedSet") -> "ErasedSet":
        return ErasedSet([self.marks, other.marks])

    def of(self, *kinds: Kind) -> NDArray[Any]:
        wanted = np.zeros(256, dtype=bool)
        wanted[list(kinds)] = True
        return self.marks.compress(wanted[self.marks["kind"]])

    def causes(self, digests: Digests, *kinds: Kind) -> Digests:
        """For each digest, the cause of a mark of it that has one of these kinds, or 0."""
        marks = self.of(*kinds)
        if not len(marks):
            return np.zeros_like(digests)
        marks = marks[marks["digest"].argsort()]
        nearest = marks.take(marks["digest"].searchsorted(digests), mode="clip")
        return np.where(nearest["digest"] == digests, nearest["cause"], np.uint64(0))

    def matching(self, table: Digests) -> NDArray[Any]:
        """The marks that name an example of a table."""
        return ErasedSet(marks[is_in(marks["digest"], table[:, column])] for column, marks in self._by_column()).marks

    def holds(self, table: Digests) -> Mask:
        """For each example of a table, whether it is erased."""
        found = np.zeros(len(table), dtype=bool)
        for column, marks in self._by_column():
            found |= is_in(table[:, column], marks["digest"])
        return found

    def _by_column(self) -> list[tuple[int, NDArray[Any]]]:
        """The marks that each column of a table is to be compared with, where there are any."""
        present = set(np.flatnonzero(np.bincount(self.marks["kind"])).tolist())
        return [
            (column, self.of(*kinds)) for column, kinds in _KINDS_BY_COLUMN.items() if not present.isdisjoint(kinds)
        ]

    def unread(self, kind: Kind, settled_by: Kind) -> NDArray[Any]:
        """The marks of a kind that no later reading of the dataset has settled."""
        marks = self.of(kind)
        return marks[~is_in(marks["digest"], self.of(settled_by)["digest"])]

    def doubt(self, table: Digests) -> Doubt | None:
        """Why the examples of a table may include an erased one that `holds` cannot see."""
        if not len(table) or not len(self.of(Kind.DOUBT, Kind.UNREAD_SUBJECT, Kind.FOREIGN, Kind.UNREAD_FOREIGN)):
            return None
        if is_in(table[:, [ID, SUBJECT]], self.of(Kind.DOUBT)["digest"]).any():
            return Doubt.UNCONFIRMED
        if not table[:, CONTENT].any() and len(self.of(Kind.FOREIGN, Kind.UNREAD_FOREIGN)):
            return Doubt.NO_CONTENT
        if len(self.unread(Kind.UNREAD_FOREIGN, Kind.FOREIGN)):
            return Doubt.OTHER_NAMES
        if not table[:, SUBJECT].any() and len(self.unread(Kind.UNREAD_SUBJECT, Kind.SUBJECT)):
            return Doubt.NO_SUBJECTS
        return None


@dataclass
class Entry:
    """The marks of one request, by scope.

    Attributes:
        selection: The selection that the request came through. There its ids are exact, so an example that only has
            the content of an erased one is a copy, which the receipt names and does not erase.
    """

    selection: str = ""
    marks: dict[str, list[NDArray[Any]]] = field(default_factory=dict)

    def __bool__(self) -> bool:
        return bool(self.marks)

    def add(self, scope: str, marks: NDArray[Any]) -> None:
        if len(marks):
            self.marks.setdefault(scope, []).append(marks)

    def seen_from(self, scope: str, selection: str) -> ErasedSet:
        """What the request means for a core."""
        contents = [] if selection == self.selection else self.marks.get(EVERYWHERE, [])
        return ErasedSet([*self.marks.get(scope, []), *contents])
