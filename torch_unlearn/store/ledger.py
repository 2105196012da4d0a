"""The ledger of one dataset: who was erased, by which request, and in which order the dataset stood."""

import hashlib
import json
import os
import sqlite3
from collections.abc import Iterable
from dataclasses import dataclass, field
from datetime import UTC, datetime
from itertools import compress
from pathlib import Path
from typing import Any

import numpy as np

from torch_unlearn.core.ids import Id, encode
from torch_unlearn.errors import UnlearningError
from torch_unlearn.store.database import NAME, Database
from torch_unlearn.store.record import Manifest, Record

DIGEST = 16


def split(blob: bytes) -> list[bytes]:
    digests: list[bytes] = np.frombuffer(blob, dtype=f"V{DIGEST}").tolist() if blob else []
    return digests


@dataclass
class Erased:
    """Digests of erased ids and subjects.

    `owned` maps the ids that went with a subject to that subject. `subjects` says of each subject whether a
    dataset was there to list all of its ids.
    """

    ids: set[bytes] = field(default_factory=set)
    owned: dict[bytes, bytes] = field(default_factory=dict)
    subjects: dict[bytes, bool] = field(default_factory=dict)

    def __bool__(self) -> bool:
        return bool(self.ids or self.subjects)

    def add(self, other: "Erased") -> None:
        self.ids |= other.ids
        self.owned |= other.owned
        self.subjects |= {
            subject: listed or self.subjects.get(subject, False) for subject, listed in other.subjects.items()
        }

    def readmit(self, other: "Erased") -> None:
        self.ids -= other.ids
        self.owned = {id_: owner for id_, owner in self.owned.items() if owner not in other.subjects}
        self.subjects = {subject: listed for subject, listed in self.subjects.items() if subject not in other.subjects}

    def survivors(self, core: "Digests") -> list[bool]:
        keep = [id_ not in self.ids and id_ not in self.owned for id_ in core.ids]
        if core.subjects is None or not self.subjects:
            return keep
        return [kept and subject not in self.subjects for kept, subject in zip(keep, core.subjects, strict=True)]

    def touches(self, core: "Digests") -> bool:
        return not (
            self.ids.isdisjoint(core.id_set)
            and self.owned.keys().isdisjoint(core.id_set)
            and self.subjects.keys().isdisjoint(core.subject_set)
        )


class Digests:
    """The digests of some examples' ids and subjects."""

    def __init__(self, ids: list[bytes], subjects: list[bytes] | None) -> None:
        self.ids, self.subjects = ids, subjects
        self.id_set, self.subject_set = set(ids), set(subjects or ())


class Ledger:
    def __init__(self, path: Path, dataset: str) -> None:
        self.database = Database(path)
        self.path, self.dataset = path, dataset
        self.lock, self.transaction = self.database.lock, self.database.transaction
        self._erased, self._read_to = Erased(), 0
        self._known: tuple[Manifest, Digests] | None = None

    @classmethod
    def find(cls, record: Record, checkpoint: Path) -> "Ledger | None":
        """The ledger of a checkpoint. The nearest comes first, so a copied folder uses its own."""
        recorded = record.ledger
        name = Path(recorded["absolute"]).name
        places = [checkpoint.parent / recorded["relative"], *(folder / name for folder in checkpoint.parents)]
        places += [Path(recorded["absolute"]), checkpoint.parent / NAME]
        found = [cls(place, record.dataset) for place in dict.fromkeys(p.resolve() for p in places) if place.is_file()]
        return next((ledger for ledger in found if ledger.database.id == recorded["id"]), next(iter(found), None))

    def address(self, checkpoint: Path) -> dict[str, str]:
        """What `find` needs."""
        relative = os.path.relpath(self.path, checkpoint.parent)
        return {"id": self.database.id, "relative": relative, "absolute": str(self.path)}

    def digest(self, values: Iterable[Id], kind: str = "id") -> list[bytes]:
        start = hashlib.blake2s(encode(json.dumps([self.database.id, self.dataset, kind])), digest_size=DIGEST)
        digests = []
        for value in values:
            state = start.copy()
            state.update(b"%d" % value if type(value) is int else encode(value))
            digests.append(state.digest())
        return digests

    def digests(self, ids: list[Id], subjects: list[Id] | None) -> Digests:
        return Digests(self.digest(ids), None if subjects is None else self.digest(subjects, "subject"))

    def core(self, manifest: Manifest) -> Digests:
        if self._known is None or self._known[0].ids != manifest.ids or self._known[0].subjects != manifest.subjects:
            self._known = manifest, self.digests(manifest.ids, manifest.subjects)
        return self._known[1]

    def remember(self, manifest: Manifest, digests: Digests) -> None:
        """Spare `core` the hashing, where the catalogue already has the digests."""
        self._known = manifest, digests

    def shrink(self, manifest: Manifest, keep: list[bool]) -> Manifest:
        """The manifest of the examples to keep, whose digests then need no second computing."""
        core, smaller = self.core(manifest), manifest.keeping(keep)
        subjects = None if core.subjects is None else list(compress(core.subjects, keep))
        self.remember(smaller, Digests(list(compress(core.ids, keep)), subjects))
        return smaller

    def erased(self) -> Erased:
        """All that is erased now, by any process."""
        for number, action, entry in self._entries("number > ?", self._read_to):
            (self._erased.readmit if action == "readmit" else self._erased.add)(entry)
            self._read_to = number
        return self._erased

    def pending(self) -> dict[int, Erased]:
        return {number: entry for number, _, entry in self._entries("done IS NULL")}

    def _entries(self, condition: str, *values: object) -> list[tuple[int, str, Erased]]:
        with self.transaction() as db:
            rows = db.execute(
                "SELECT number, action, expanded, ids, owned, owners, subjects "
                "FROM requests JOIN digests USING (number) "
                f"WHERE dataset = ? AND {condition} ORDER BY number",
                (self.dataset, *values),
            ).fetchall()
        entries = []
        for number, action, expanded, *blobs in rows:
            ids, owned, owners, subjects = map(split, blobs)
            owner_of = dict(zip(owned, owners, strict=True))
            entries.append((number, action, Erased(set(ids), owner_of, dict.fromkeys(subjects, bool(expanded)))))
        return entries

    def log(
        self,
        db: sqlite3.Connection,
        action: str,
        entry: Erased,
        receipt: dict[str, Any],
        layout: str | None,
        done: bool,
    ) -> int:
        """Add a request. The caller holds the lock."""
        now = _now()
        number = db.execute(
            "INSERT INTO requests VALUES (NULL, ?, ?, ?, ?, ?, ?)",
            (self.dataset, now, action, now if done else None, json.dumps(receipt), layout),
        ).lastrowid
        blobs = [b"".join(part) for part in (entry.ids, entry.subjects, entry.owned, entry.owned.values())]
        db.execute("INSERT INTO digests VALUES (?, ?, ?, ?, ?, ?)", (number, all(entry.subjects.values()), *blobs))
        assert number is not None
        return number

    def complete(self, db: sqlite3.Connection, numbers: Iterable[int]) -> None:
        db.executemany("UPDATE requests SET done = ? WHERE number = ?", [(_now(), number) for number in numbers])

    def requests(self) -> list[dict[str, Any]]:
        with self.transaction() as db:
            rows = db.execute(
                "SELECT number, time, action, done, receipt FROM requests WHERE dataset = ? ORDER BY number",
                (self.dataset,),
            ).fetchall()
        return [{"request": n, "time": t, "action": a, "done": done, **json.loads(r)} for n, t, a, done, r in rows]

    def refuse_stale(self, manifest: Manifest, what: str, remedy: str) -> None:
        erased, core = self.erased(), self.core(manifest)
        if erased.touches(core):
            raise UnlearningError(
                f"{what} still holds {erased.survivors(core).count(False):,} erased example(s), according to "
                f"{self.path}, so it may not be used. {remedy}"
            )


def _now() -> str:
    return datetime.now(UTC).isoformat(timespec="seconds")
