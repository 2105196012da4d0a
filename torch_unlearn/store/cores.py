"""The ledger's digests of the examples that each model was trained on."""

import dataclasses
from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np

from torch_unlearn.errors import UnlearningError
from torch_unlearn.store.ledger import Ledger
from torch_unlearn.store.marks import COLUMNS, LABEL, Digests, ErasedSet, Mask
from torch_unlearn.store.record import RunRecord
from torch_unlearn.store.scopes import Scope, digest_table, label_checks, save_scope


@dataclass(frozen=True, eq=False)
class Core:
    """The digests of a model's examples: `size` core examples, and then any validation examples that steered it."""

    key: str
    scope: str
    selection: str
    size: int
    selected: int
    table: Digests


class Cores:
    """The cores in a ledger, and how far each is known to be clean.

    That mark lets a request skip all earlier ones, so its cost does not grow with the ledger's history.
    """

    def __init__(self, ledger: Ledger) -> None:
        self.ledger = ledger
        self._known: dict[str, Core] = {}

    def get(self, key: str) -> Core | None:
        if key not in self._known:
            statement = "SELECT scope, selection, size, selected, digests FROM cores WHERE key = ?"
            for scope, selection, size, selected, blob in self.ledger.query(statement, key):
                table = np.frombuffer(blob, "<u8").reshape(-1, len(COLUMNS))
                self._known[key] = Core(key, scope, selection, size, selected, table)
        return self._known.get(key)

    def of(self, record: RunRecord) -> Core:
        """The core of a record, which need not be in the ledger."""
        if (core := self.get(record.core_key)) is not None:
            return core
        manifest, labels = record.manifest, record.manifest.given_labels()
        table = np.concatenate(
            [digest_table(self.ledger, part, record.dataset) for part in (manifest, record.validation)]
        )
        table[: len(labels), LABEL] = label_checks(labels)
        return self._remember(record, table)

    def shrink(self, record: RunRecord, keep: Mask) -> RunRecord:
        """The record of the examples to keep, whose digests then need no second computing."""
        smaller = record.keeping(keep)
        self._remember(smaller, self.of(record).table[keep])
        return smaller

    def _remember(self, record: RunRecord, table: Digests) -> Core:
        core = Core(record.core_key, record.scope, record.selection, len(record.manifest.ids), record.selected, table)
        self._known[core.key] = core
        return core

    def recent(self, scope: Scope, count: int = 3) -> Digests:
        """The digests of a scope's latest cores, by which its dataset is recognised."""
        rows = self.ledger.query("SELECT key FROM cores WHERE scope = ? ORDER BY rowid DESC LIMIT ?", scope.id, count)
        tables = [core.table[: core.size] for (key,) in rows if (core := self.get(key))]
        return np.concatenate([np.zeros((0, len(COLUMNS)), "<u8"), *tables])

    def save(self, record: RunRecord) -> None:
        """Enter a record's core, unless it is there."""
        if self.ledger.query("SELECT 1 FROM cores WHERE key = ?", record.core_key):
            return
        core = self.of(record)
        with self.ledger.transaction() as db:
            save_scope(self.ledger, Scope.of(record))
            row = (core.key, core.scope, core.selection, core.size, core.selected, core.table.tobytes())
            db.execute("INSERT INTO cores VALUES (?, ?, ?, ?, ?, ?)", row)

    def erased_since_clean(self, core: Core, record: RunRecord | None = None) -> ErasedSet:
        """The marks that a core has not yet been found clean of."""
        known = [number for (number,) in self.ledger.query("SELECT request FROM checked WHERE core = ?", core.key)]
        if record is not None and self.ledger.knows(record.ledger):
            known.append(record.ledger.request)
        return self.ledger.erased(core.scope, core.selection, max(known, default=0))

    def mark_clean(self, keys: Iterable[str], request: int) -> None:
        with self.ledger.transaction() as db:
            db.executemany("REPLACE INTO checked VALUES (?, ?)", [(key, request) for key in keys])

    def erased_in(self, record: RunRecord) -> Mask:
        """For each example of a record, whether it has been erased."""
        core = self.of(record)
        return self.erased_since_clean(core, record).holds(core.table)

    def refuse_stale(self, record: RunRecord, what: str, remedy: str) -> None:
        if count := int(self.erased_in(record).sum()):
            raise UnlearningError(
                f"{what} still holds {count:,} erased example(s), according to {self.ledger.path}, so it may not be "
                f"used. {remedy}"
            )

    def up_to_date(self, record: RunRecord) -> RunRecord:
        """The record, saying that it reflects all requests so far. The caller holds the lock and has checked that."""
        core = self.of(record)
        if self.erased_since_clean(core, record).doubt(core.table):
            return record
        return dataclasses.replace(record, ledger=self.ledger.address(self.ledger.path))

    def drop_superseded(self, current: RunRecord) -> None:
        """Forget the cores that no file has, except the latest of each selection."""
        with self.ledger.transaction() as db:
            db.execute(
                "DELETE FROM cores WHERE key NOT IN (SELECT core FROM files) "
                "AND rowid NOT IN (SELECT MAX(rowid) FROM cores GROUP BY selection)"
            )
            db.execute("DELETE FROM checked WHERE core NOT IN (SELECT key FROM cores)")
        self._known = {key: core for key, core in self._known.items() if key == current.core_key}
