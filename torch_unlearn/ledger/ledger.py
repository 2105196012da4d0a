"""The ledger: every request, the names in it, and the examples that those stand for."""

import hashlib
import json
import os
from collections.abc import Collection, Iterable, Mapping, Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from datetime import UTC, datetime
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from torch_unlearn.core.ids import Id, encode, loose_form, mix
from torch_unlearn.errors import UnlearningError
from torch_unlearn.ledger.database import Database
from torch_unlearn.ledger.schema import CONTENT_COLUMNS, NAME_COLUMNS

# Positive numbers of 63 bits. 0 stands for "none", and a negative content for "only its fingerprint is known".
Digests = NDArray[np.int64]


def clock(seconds: float | None = None) -> str:
    """A time as the ledger writes it, by default the present."""
    moment = datetime.now(UTC) if seconds is None else datetime.fromtimestamp(seconds, UTC)
    return moment.isoformat(timespec="seconds")


@dataclass(frozen=True)
class Address:
    """Which ledger a file belongs to, where that was when the file was written, and how far it had come.

    Attributes:
        stamp: That of the last `request`, which tells it from a request of the same number in a copy of the ledger.
    """

    id: str = ""
    relative: str = ""
    absolute: str = ""
    request: int = 0
    stamp: str = ""


class Name(NamedTuple):
    """An "id" or a "subject" in a request. `readmitted` is the number of the request that undid its erasure."""

    number: int
    request: int
    kind: str
    digest: int
    reference: str | None
    readmitted: int | None


class Erased(NamedTuple):
    """An erased example, with the number of the name that led to it.

    Attributes:
        dataset: The key of the dataset whose id this is, if that is known.
        near: The digest of the id's folded spelling.
        is_position: Whether the id may mean another example once rows have moved.
        is_read: Whether the example has been looked up in its dataset, or in a core that has it.
    """

    name: int
    dataset: str
    id: int
    near: int
    owner: int
    content: int
    is_position: bool
    is_read: bool

    @classmethod
    def of(cls, name: int, dataset: str, row: Sequence[int], is_position: bool, is_read: bool) -> "Erased":
        """The erased example of a table's row."""
        id_, near, owner, content = row
        return cls(name, dataset, id_, near, owner, content, is_position, is_read)


class Ledger(Database):
    """The suppression list of one population, as `open_ledger` gives it. It holds digests, and never a name.

    Attributes:
        old_names: The datasets' names with which formats 1 and 2 keyed their digests.
        old_requests: The number of the last request that one of those formats recorded.
    """

    def __init__(self, path: Path) -> None:
        super().__init__(path)
        self.id, self.old_requests = "", 0
        self.old_names: list[str] = []
        self._seen = Address()

    def load(self) -> None:
        """Read what the ledger says of itself. One that was rolled back since the last reading is refused."""
        self.refuse_if_behind(self._seen, "This process")
        ((self.id, old_names, self.old_requests),) = self.query("SELECT * FROM ledger")
        self.old_names, self._seen = json.loads(old_names), self.address()

    def _hash(self, values: Iterable[Id], kind: str, old_name: str = "") -> NDArray[np.uint64]:
        start = hashlib.blake2s(encode(json.dumps([self.id, old_name, kind])), digest_size=16)
        digests = []
        for value in values:
            state = start.copy()
            state.update(encode(value))
            digests.append(state.digest())
        return np.frombuffer(b"".join(digests), "<u8")[::2]

    def digest(self, values: Collection[Id], kind: str, spelt: Collection[Id] = ()) -> Digests:
        """The digests of some names as they stand. An older format may have known them as they are `spelt`."""
        digests = (self._hash(values, kind) >> 1).astype(np.int64)
        if kind != "class" and self.old_names:
            parts = [(part, old_name) for old_name in self.old_names for part in (values, spelt) if part]
            old = [(self._hash(part, kind, old_name) >> 1).astype(np.int64) for part, old_name in parts]
            self.translate(np.array(old).ravel(), np.tile(digests, len(old)), NAME_COLUMNS)
        return digests

    def digest_ids(self, ids: Sequence[Id]) -> tuple[Digests, Digests]:
        """The digests of some ids, and those of their folded spellings."""
        exact = self.digest(ids, "id")
        folded = {place: loose for place, id_ in enumerate(ids) if (loose := loose_form(id_)) != id_}
        near = exact.copy()
        near[list(folded)] = self.digest(folded.values(), "id")
        return exact, near

    def digest_subjects(self, subjects: Iterable[Id]) -> Digests:
        """The digests of some subjects. All spellings of a name are one person."""
        numbers: dict[Id, int] = {}
        places = [numbers.setdefault(subject, len(numbers)) for subject in subjects]
        return self.digest([loose_form(subject) for subject in numbers], "subject", numbers)[places]

    def digest_contents(self, contents: NDArray[np.uint8]) -> Digests:
        """The ledger's digests of contents, which are hashes already. An unknown one stays 0."""
        hashes = np.ascontiguousarray(contents).view("<u8")[:, 0]
        return np.where(hashes == 0, 0, (mix(hashes, int(self._hash([0], "content")[0])) >> 1).astype(np.int64))

    def translate(self, old: Digests, new: Digests, columns: Sequence[tuple[str, str]] = CONTENT_COLUMNS) -> None:
        """Put today's digests in the place of those that an older format took of the same things."""
        meaning = dict(zip(old.tolist(), new.tolist(), strict=False))
        with self.connected():
            found = [
                (table, column, digest)
                for table, column in (columns if meaning else ())
                for digest in self.column(f"SELECT DISTINCT {column} FROM {table} WHERE {column} IN ?", list(meaning))
            ]
            with self.transaction() if found else nullcontext():
                for table, column, digest in found:
                    self.query(f"UPDATE {table} SET {column} = ? WHERE {column} = ?", meaning[digest], digest)
                    self.tables.clear()

    def address(self) -> Address:
        """The ledger as it stands now."""
        last = self.query("SELECT number, stamp FROM requests ORDER BY number DESC LIMIT 1") or [(0, "")]
        return Address(self.id, "", str(self.path), *last[0])

    def refuse_if_behind(self, address: Address, what: object) -> None:
        """Refuse to go on with a ledger that lacks a request which a file, or this process, has seen in it."""
        statement = "SELECT 1 FROM requests WHERE number = ?1 AND stamp = ?2 OR number > ?1 AND action = 'recover'"
        if address.request and not self.query(f"{statement} LIMIT 1", address.request, address.stamp):
            raise UnlearningError(
                f"{what} reflects request #{address.request}, which the ledger {self.path} does not have. The ledger "
                "is older than its files, so erased people could come back. If the file is from a copy of the "
                "project, use that copy's ledger. Otherwise restore the newest ledger or, if that is lost, run "
                "`torch-unlearn recover`. Either way, send again the requests that the ledger then lacks."
            )

    def add_request(self, action: str, dataset: str, number: int | None = None) -> tuple[int, str]:
        """Enter a request that is not done yet, and return its number and its time."""
        with self.transaction():
            number = number or self.address().request + 1
            row = (number, os.urandom(8).hex(), time := clock(), action, dataset)
            self.change("INSERT INTO requests VALUES (?, ?, ?, ?, ?, '{}', NULL)", *row)
            return number, time

    def mark_done(self, numbers: Iterable[int], undone: Iterable[int] = ()) -> None:
        """Enter that some requests are done now, and that others are not, as a stale file has come back."""
        with self.transaction():
            self.change("UPDATE requests SET done = ? WHERE number IN ?", clock(), list(numbers))
            self.change("UPDATE requests SET done = NULL WHERE number IN ? AND done IS NOT NULL", list(undone))

    def save_counts(self, number: int, counts: Mapping[str, int]) -> None:
        self.change("UPDATE requests SET counts = ? WHERE number = ?", json.dumps(counts), number)

    def pending(self) -> list[tuple[int, str, str]]:
        """The number, the action and the dataset of each request that is not done."""
        return self.query("SELECT number, action, dataset FROM requests WHERE done IS NULL ORDER BY number")

    def requests(self, numbers: Iterable[int] | None = None) -> list[dict[str, Any]]:
        """Some requests, or all, as plain data, oldest first. `dataset` is the key of the one that it was sent to."""
        fields = ("request", "time", "action", "dataset", "done")
        statement = "SELECT number, time, action, dataset, done, counts FROM requests WHERE action != 'note'"
        rows = self.query(statement) if numbers is None else self.query(f"{statement} AND number IN ?", [*numbers])
        return [dict(zip(fields, row, strict=False)) | json.loads(row[-1]) for row in sorted(rows)]

    def tickets(self) -> list[tuple[int, str | None]]:
        """Each request's number with each of its references, and with None if a name has none."""
        return self.query("SELECT request, reference FROM names GROUP BY request, reference ORDER BY MIN(number)")

    def add_names(self, request: int, kind: str, digests: Digests, references: Iterable[str | None]) -> range:
        """Enter the names of a request, and return their numbers."""
        first = self._count("names") + 1
        numbers = range(first, first + len(digests))
        rows = zip(numbers, digests.tolist(), references, strict=True)
        statement = "INSERT INTO names VALUES (?, ?, ?, ?, ?, NULL)"
        self.change_each(statement, ((number, request, kind, digest, text) for number, digest, text in rows))
        return numbers

    def names(self, column: str, values: Digests | list[Any]) -> list[Name]:
        """The names that have one of some values in a column."""
        return [Name(*row) for row in self.query(f"SELECT * FROM names WHERE {column} IN ?", values)]

    def readmit(self, names: Iterable[int], request: int) -> None:
        self.change("UPDATE names SET readmitted = ? WHERE number IN ?", request, list(names))

    def has_erasures(self) -> bool:
        return bool(self._count("names"))

    def _count(self, table: str) -> int:
        """The number of rows in a table that loses none."""
        return self.column(f"SELECT MAX({'number' if table == 'names' else 'rowid'}) FROM {table}")[0] or 0

    def erased_subjects(self, digests: Digests | None = None, after: int = 0) -> list[Name]:
        """The erased subjects, of those in the requests `after` one. All that have one of `digests` are among them."""
        if digests is None or self._count("names") <= len(digests):
            found = [
                Name(*row) for row in self.query("SELECT * FROM names WHERE request > ? AND kind = 'subject'", after)
            ]
        else:
            found = self.names("digest", digests)
        return [name for name in found if name.kind == "subject" and not name.readmitted]

    def erased_examples(self, **digests: Digests | list[int]) -> list[tuple[int, Erased]]:
        """The erased examples that have one of some digests in a column, with their requests' numbers."""
        if self._count("erased") > max(map(len, digests.values())):
            condition = " OR ".join(f"{column} IN ? AND {column} != 0" for column in digests)
            return self._erased(condition, *digests.values())
        # Going through them all is quicker than looking each digest up.
        rows, *columns = self.numbers("erased", ["rowid", *digests]).T
        matches = [np.isin(own, wanted) & (own != 0) for own, wanted in zip(columns, digests.values(), strict=True)]
        return self._erased("erased.rowid IN ?", rows[np.any(matches, axis=0)])

    def _erased(self, condition: str, *values: object) -> list[tuple[int, Erased]]:
        statement = "SELECT request, erased.* FROM erased CROSS JOIN names ON name = number WHERE readmitted IS NULL"
        return [(request, Erased(*row)) for request, *row in self.query(f"{statement} AND ({condition})", *values)]

    def erased_from(self, dataset: str, only_unread: bool) -> list[tuple[int, Erased]]:
        """The erased ids of a dataset, with their requests' numbers."""
        condition = "NOT is_read" if only_unread else "kind = 'id'"
        return self._erased(f"dataset = ? AND {condition}", dataset)

    def datasets_with_unread_ids(self) -> list[str]:
        statement = "SELECT key FROM datasets WHERE EXISTS (SELECT 1 FROM erased WHERE dataset = key AND NOT is_read)"
        return self.column(statement)

    def add_erased(self, examples: Iterable[Erased]) -> None:
        self.change_each("INSERT INTO erased VALUES (?, ?, ?, ?, ?, ?, ?, ?)", examples)

    def mark_read(self, examples: Iterable[Erased]) -> None:
        """Enter that the ids of some erased examples have been looked up."""
        rows = ((example.name, example.id, example.near) for example in examples)
        self.change_each("UPDATE erased SET is_read = TRUE WHERE +name = ? AND (id = ? OR near = ?)", rows)
