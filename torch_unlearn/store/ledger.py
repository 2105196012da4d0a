"""The ledger: every request, and the marks of what it erased."""

import hashlib
import json
import os
from collections.abc import Iterable, Mapping, Sequence
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from torch_unlearn.core.ids import Id, encode, mix
from torch_unlearn.errors import UnlearningError
from torch_unlearn.store import files
from torch_unlearn.store.database import Database
from torch_unlearn.store.marks import EVERYWHERE, MARK, Digests, Entry, ErasedSet, Kind, Mask, is_in
from torch_unlearn.store.record import Address

# The action of an entry that only adds what a selection has learned about earlier requests.
NOTE = "note"


def now() -> str:
    return datetime.now(UTC).isoformat(timespec="seconds")


class Ledger(Database):
    """The suppression list of a project. It holds keyed digests, and never a name or an example."""

    def digest(self, values: Iterable[Id], dataset: str, kind: str) -> Digests:
        """The digests of some ids, subjects or class names of the dataset of that name."""
        start = hashlib.blake2s(encode(json.dumps([self.id, dataset, kind])), digest_size=16)
        digests = []
        for value in values:
            state = start.copy()
            state.update(b"%d" % value if type(value) is int else encode(value))
            digests.append(state.digest())
        return np.frombuffer(b"".join(digests), "<u8")[::2].copy()

    def content_digests(self, contents: NDArray[np.uint8]) -> Digests:
        """The ledger's digests of contents, which are hashes already. An unknown one stays 0."""
        hashes = np.ascontiguousarray(contents).view("<u8")[:, 0]
        return np.where(hashes == 0, hashes, mix(hashes, int(self.digest([0], "", "content")[0])))

    def address(self, path: Path) -> Address:
        """What a file that is written now, at `path`, says of this ledger."""
        number, stamp = (self.query("SELECT number, stamp FROM requests ORDER BY number DESC LIMIT 1") or [(0, "")])[0]
        return Address(self.id, files.relative(self.path, path.parent), str(self.path), number, stamp)

    def knows(self, address: Address) -> bool:
        """Whether the last request that a file reflects is one of this ledger's."""
        statement = "SELECT 1 FROM requests WHERE number = ? AND stamp = ?"
        return address.id == self.id and bool(self.query(statement, address.request, address.stamp))

    def refuse_if_behind(self, address: Address, path: Path) -> None:
        """Refuse to go on with a ledger that lacks a request which a file reflects."""
        if not address.request or self.knows(address):
            return
        if not self.query("SELECT 1 FROM requests WHERE action = 'recover' AND number > ?", address.request):
            raise UnlearningError(
                f"{path} reflects request #{address.request}, which the ledger {self.path} does not have. The ledger "
                "is older than its files, so erased people could come back. Nothing was changed. If the file is from "
                "a copy of the project, use that copy's ledger. Otherwise restore the newest ledger or, if that is "
                "lost, run `torch-unlearn recover` on a checkpoint of the run and send the lost requests again."
            )

    def has_erasures(self) -> bool:
        return bool(self.query("SELECT 1 FROM marks LIMIT 1"))

    def erased(self, scope: str, selection: str | None = None, since: int = 0) -> ErasedSet:
        """The marks of a scope from the requests after `since` and, for a `selection`, the contents that count."""
        rows = self.query(
            "SELECT marks FROM marks JOIN requests ON number = request "
            "WHERE request > ? AND (marks.scope = ? OR (marks.scope = ? AND selection != ?))",
            *(since, scope, EVERYWHERE, selection),
        )
        return ErasedSet(np.frombuffer(blob, MARK) for (blob,) in rows)

    def log(
        self,
        action: str,
        scope: str,
        entry: Entry,
        counts: Mapping[str, int],
        done: bool = True,
        references: Mapping[str, Digests] | None = None,
        number: int | None = None,
    ) -> tuple[int, str]:
        """Add an entry, and return its number and time. `references` gives the causes that each one is for."""
        time = now()
        row = (number, os.urandom(8).hex(), scope, entry.selection, time, action, json.dumps(counts))
        with self.transaction() as db:
            added = db.execute("INSERT INTO requests VALUES (?, ?, ?, ?, ?, ?, ?, ?)", (*row, time if done else None))
            number = int(added.lastrowid or 0)
            marks = [(number, where, ErasedSet(parts).marks.tobytes()) for where, parts in entry.marks.items()]
            db.executemany("INSERT INTO marks VALUES (?, ?, ?)", marks)
            tickets = [(number, text, causes.tobytes()) for text, causes in (references or {}).items()]
            db.executemany("INSERT INTO tickets VALUES (?, ?, ?)", tickets)
        return number, time

    def pending(self) -> dict[int, Entry]:
        """The requests that are not done, by number."""
        rows = self.query("SELECT number, selection FROM requests INDEXED BY unfinished WHERE done IS NULL")
        entries = {number: Entry(selection) for number, selection in rows}
        for number, entry in entries.items():
            for scope, blob in self.query("SELECT scope, marks FROM marks WHERE request = ?", number):
                entry.add(scope, np.frombuffer(blob, MARK))
        return entries

    def pending_reselections(self) -> list[tuple[str, str, int]]:
        """The selection, the run and the generation of each reselection or extension that is not done."""
        rows = self.query(
            "SELECT selection FROM requests INDEXED BY unfinished "
            "WHERE done IS NULL AND action IN ('reselect', 'extend')"
        )
        return [(text, text.partition(":")[0], int(text.partition(":")[2] or 0)) for (text,) in rows]

    def complete(self, numbers: Sequence[int]) -> None:
        with self.transaction() as db:
            db.executemany("UPDATE requests SET done = ? WHERE number = ?", [(now(), number) for number in numbers])

    def lift(self, causes: Digests, scope: str | None = None) -> None:
        """Undo the marks that have one of these causes, in one scope or in all."""
        with self.transaction() as db:
            for row, blob in db.execute(
                "SELECT rowid, marks FROM marks WHERE scope = IFNULL(?, scope)", (scope,)
            ).fetchall():
                marks = np.frombuffer(blob, MARK).copy()
                lifted: Mask = is_in(marks["cause"], causes)
                if lifted.any():
                    marks["kind"][lifted] = Kind.LIFTED
                    db.execute("UPDATE marks SET marks = ? WHERE rowid = ?", (marks.tobytes(), row))

    def requests(self) -> list[dict[str, Any]]:
        """Every request as plain data, oldest first. Its `reference` is given where it has just one."""
        references = dict(self.query("SELECT request, reference FROM tickets GROUP BY request HAVING COUNT(*) = 1"))
        rows = self.query(
            "SELECT number, IFNULL(name, ''), time, action, done, counts FROM requests "
            "LEFT JOIN scopes ON scope = scopes.id WHERE action != ? ORDER BY number",
            NOTE,
        )
        return [
            {"request": number, "dataset": name, "time": time, "action": action, "done": done}
            | {"reference": references.get(number), **json.loads(counts)}
            for number, name, time, action, done, counts in rows
        ]
