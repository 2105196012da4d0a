"""The checkpoints and exports that were written for a dataset, and the core that each was trained on."""

import dataclasses
import hashlib
import io
import os
import shlex
import shutil
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from torch_unlearn.store import files
from torch_unlearn.store.ledger import Digests, Ledger, split
from torch_unlearn.store.record import KEY, Record


@dataclass(frozen=True)
class Entry:
    """A file as it was written. `ranked` marks one of a ModelCheckpoint's top k, whose name a retraining changes."""

    path: Path
    signature: str
    run: str
    core: str
    kind: str
    ranked: bool
    weights_only: bool

    def is_intact(self) -> bool:
        return files.signature_at(self.path) == self.signature


@dataclass(frozen=True)
class Core:
    digests: Digests
    selected: int
    layout: str | None


def mend_command(path: Path, probe: bool) -> str:
    return f"torch-unlearn forget {shlex.quote(str(path))}" + ("" if probe else " --config CONFIG")


def refuse_stale(ledger: Ledger, record: Record, path: Path) -> None:
    ledger.refuse_stale(record.manifest, str(path), f"Mend it with: {mend_command(path, record.probe)}")


class Catalogue:
    """A file is entered before it is written, so a crash can leave an entry without a file but never the reverse."""

    def __init__(self, ledger: Ledger) -> None:
        self.ledger = ledger
        self._cores: dict[str, Core] = {}

    def _name(self, path: Path) -> str:
        # Relative names follow the folder when it is moved or copied.
        folder = self.ledger.path.parent
        return str(path.relative_to(folder) if path.is_relative_to(folder) else path)

    def entries(self) -> list[Entry]:
        with self.ledger.transaction() as db:
            rows = db.execute(
                "SELECT path, signature, run, core, kind, ranked, weights_only FROM files "
                "WHERE dataset = ? ORDER BY rowid",
                (self.ledger.dataset,),
            ).fetchall()
            for name in {row[3] for row in rows}:
                if name not in self._cores:
                    query = "SELECT ids, subjects, selected, layout FROM cores WHERE id = ?"
                    ids, subjects, *rest = db.execute(query, (name,)).fetchone()
                    self._cores[name] = Core(Digests(split(ids), None if subjects is None else split(subjects)), *rest)
        return [Entry(self.ledger.path.parent / path, *rest) for path, *rest in rows]

    def core(self, entry: Entry) -> Core:
        return self._cores[entry.core]

    def _describe(
        self, path: Path, signature: str, record: Record, kind: str, ranked: bool, weights_only: bool
    ) -> Entry:
        digests = self.ledger.core(record.manifest)
        content = b"".join([f"{record.selected} {record.layout} ".encode(), *digests.ids, *(digests.subjects or ())])
        name = hashlib.sha256(content).hexdigest()
        self._cores[name] = Core(digests, record.selected, record.layout)
        return Entry(path, signature, record.run, name, kind, ranked, weights_only)

    def including(self, entries: list[Entry], path: Path, checkpoint: dict[str, Any], record: Record) -> list[Entry]:
        """The entries, with one for this checkpoint if it was copied or renamed and so has none."""
        signature = files.signature_at(path) or ""
        for entry in entries:
            if (entry.path, entry.signature) == (path, signature):
                self.ledger.remember(record.manifest, self.core(entry).digests)
                return entries
        entry = self._describe(path, signature, record, kind_of(record), False, "optimizer_states" not in checkpoint)
        return [*(other for other in entries if other.path != path), entry]

    def notice(self, path: Path, checkpoint: dict[str, Any], record: Record) -> None:
        """Track a checkpoint from now on, if it is not tracked yet."""
        entries = self.entries()
        if (wider := self.including(entries, path, checkpoint, record)) is not entries:
            self._insert(wider[-1])

    def _insert(self, entry: Entry) -> None:
        name, on_disk = self._name(entry.path), files.signature_at(entry.path)
        core = self.core(entry)
        subjects = None if core.digests.subjects is None else b"".join(core.digests.subjects)
        with self.ledger.transaction() as db:
            values = (entry.core, core.selected, core.layout, b"".join(core.digests.ids), subjects)
            db.execute("INSERT OR IGNORE INTO cores VALUES (?, ?, ?, ?, ?)", values)
            db.execute("DELETE FROM files WHERE path = ? AND signature IS NOT ?", (name, on_disk))
            row = (name, entry.signature, self.ledger.dataset, entry.run, entry.core, entry.kind)
            db.execute("REPLACE INTO files VALUES (?, ?, ?, ?, ?, ?, ?, ?)", (*row, entry.ranked, entry.weights_only))

    def write(
        self, path: Path, content: io.BytesIO, record: Record, kind: str, ranked: bool, weights_only: bool
    ) -> None:
        with self.ledger.lock():
            self.ledger.refuse_stale(record.manifest, "The model", "Call data.unlearn([]) to bring it up to date.")
            self._insert(self._describe(path, files.signature(content), record, kind, ranked, weights_only))
            files.write(path, content)

    def save(
        self, path: Path, checkpoint: dict[str, Any], record: Record, ranked: bool, home: Path | None = None
    ) -> None:
        """Write a checkpoint with its record. `home` is where the file will end up, if not at `path`."""
        record = dataclasses.replace(record, ledger=self.ledger.address(home or path))
        content = files.serialize(checkpoint | {KEY: record.state()})
        self.write(path, content, record, kind_of(record), ranked, "optimizer_states" not in checkpoint)

    def move(self, entry: Entry, path: Path) -> None:
        self._insert(dataclasses.replace(entry, path=path))
        files.move(entry.path, path)

    def delete(self, path: Path) -> None:
        with self.ledger.lock():
            files.remove(path)
            with self.ledger.transaction() as db:
                db.execute("DELETE FROM files WHERE path = ?", (self._name(path),))

    def sweep(self) -> list[Entry]:
        """Clear away what unfinished writes left, and return the remaining entries. The caller holds the lock."""
        entries = self.entries()
        by_path: dict[Path, list[Entry]] = {}
        for entry in entries:
            by_path.setdefault(entry.path, []).append(entry)
        void: list[Entry] = []
        for path, versions in by_path.items():
            if staging := files.staging_folder(path):
                if staging.exists():
                    shutil.rmtree(staging)
                void += versions
                continue
            if os.path.lexists(files.partial(path)):
                files.remove(files.partial(path))
            if len(versions) > 1:
                current = next((version for version in versions if version.is_intact()), versions[0])
                void += [version for version in versions if version is not current]
        if void:
            with self.ledger.transaction() as db:
                pairs = [(self._name(entry.path), entry.signature) for entry in void]
                db.executemany("DELETE FROM files WHERE path = ? AND signature = ?", pairs)
                db.execute("DELETE FROM cores WHERE id NOT IN (SELECT core FROM files)")
        entries = [entry for entry in entries if entry not in void]
        self._cores = {entry.core: self.core(entry) for entry in entries}
        return entries


def kind_of(record: Record) -> str:
    return "probe" if record.probe else "network"
