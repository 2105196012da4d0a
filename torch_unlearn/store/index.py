"""The index of the checkpoints and exports that belong to a ledger."""

import dataclasses
import io
import shlex
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from torch_unlearn.store import files
from torch_unlearn.store.cores import Cores
from torch_unlearn.store.ledger import Ledger
from torch_unlearn.store.marks import Digests
from torch_unlearn.store.record import RunRecord

# How a command is given the model's code.
WITH_CODE = "--config CONFIG (or --build FILE.py:FUNCTION)"


@dataclass(frozen=True)
class TrackedFile:
    """One version of a checkpoint or an export.

    Attributes:
        kind: "probe", "network" or "export".
        is_top_k: Whether it is, or was made from, one of a ModelCheckpoint's best.
        is_copy: Whether another program put it here.
    """

    path: Path
    signature: str
    run: str
    generation: int
    core: str
    kind: str
    is_top_k: bool = False
    weights_only: bool = False
    is_copy: bool = False


def update_command(path: Path, probe: bool) -> str:
    """The command that brings a checkpoint up to date."""
    return f"torch-unlearn forget {shlex.quote(str(path))}" + ("" if probe else f" {WITH_CODE}")


class FileIndex:
    """The files and runs of a ledger.

    A file is entered before it is written, so a crash can leave an entry without a file but never the reverse.
    """

    def __init__(self, ledger: Ledger) -> None:
        self.ledger, self.cores, self.folder = ledger, Cores(ledger), ledger.path.parent

    def name(self, path: Path) -> str:
        """A path as the ledger stores it. Being relative, it follows a project that is moved or copied."""
        return files.relative(path, self.folder)

    def tracked(self) -> list[TrackedFile]:
        rows = self.ledger.query(
            "SELECT path, absolute, signature, run, generation, core, kind, is_top_k, weights_only, is_copy "
            "FROM files ORDER BY rowid"
        )
        return [TrackedFile(self._place(name, absolute), *rest) for name, absolute, *rest in rows]

    def _place(self, name: str, absolute: str) -> Path:
        """Where a file is, also after the ledger has moved without it."""
        path = files.joined(self.folder, name)
        return path if str(path) == absolute or path.exists() or not Path(absolute).exists() else Path(absolute)

    def track(self, file: TrackedFile) -> None:
        name = self.name(file.path)
        rest = dataclasses.astuple(file)[1:]
        with self.ledger.transaction() as db:
            # Until the new version is written, the one on the disk must stay known.
            statement = "DELETE FROM files WHERE path = ? AND signature IS NOT ?"
            db.execute(statement, (name, files.signature_at(file.path)))
            db.execute("REPLACE INTO files VALUES (?, ?, ?, ?, ?, ?, ?, ?, ?, ?)", (name, str(file.path), *rest))
            db.execute("INSERT OR IGNORE INTO runs VALUES (?, ?, '.', x'')", (file.run, file.generation))

    def untrack(self, file: TrackedFile) -> None:
        with self.ledger.transaction() as db:
            statement = "DELETE FROM files WHERE (path = ? OR absolute = ?) AND signature = ?"
            db.execute(statement, (self.name(file.path), str(file.path), file.signature))

    def stamp(self, record: RunRecord, path: Path) -> RunRecord:
        """The record as a file at `path` holds it. One with an erased example is refused. The caller holds the lock."""
        self.cores.refuse_stale(record, "The model", "Call data.unlearn([]) to bring it up to date.")
        reflected = self.cores.up_to_date(record).ledger
        address = dataclasses.replace(self.ledger.address(path), request=reflected.request, stamp=reflected.stamp)
        return dataclasses.replace(record, ledger=address)

    def write(self, file: TrackedFile, content: io.BytesIO, record: RunRecord, private: bool = True) -> TrackedFile:
        """Enter a file of a stamped record, and then write it."""
        file = dataclasses.replace(file, signature=files.signature(content))
        with self.ledger.transaction():
            self.cores.save(record)
            self.cores.mark_clean([record.core_key], record.ledger.request)
            self.track(file)
        files.write(file.path, content, private)
        return file

    def move(self, file: TrackedFile, path: Path) -> None:
        self.track(dataclasses.replace(file, path=path))
        files.move(file.path, path)

    def delete(self, path: Path) -> None:
        with self.ledger.lock():
            files.remove(path)
            with self.ledger.transaction() as db:
                db.execute("DELETE FROM files WHERE path = ?", (self.name(path),))

    def refuse_stale(self, record: RunRecord, path: Path) -> None:
        self.cores.refuse_stale(record, str(path), f"Update it with: {update_command(path, record.probe)}")

    def next_generation(self, run: str, root: Path, after: int) -> int:
        """Enter a generation of a run that is later than `after` and than any so far."""
        with self.ledger.transaction() as db:
            db.execute("INSERT OR IGNORE INTO runs VALUES (?, ?, '.', x'')", (run, after))
            db.execute("UPDATE runs SET generation = MAX(generation, ?) + 1 WHERE id = ?", (after, run))
            if after < 0:
                db.execute("UPDATE runs SET root = ? WHERE id = ?", (self.name(root), run))
            return int(db.execute("SELECT generation FROM runs WHERE id = ?", (run,)).fetchone()[0])

    def unnoted(self) -> list[TrackedFile]:
        """The networks of format 1 whose weights the ledger does not know yet."""
        signatures = {signature for (signature,) in self.ledger.query("SELECT signature FROM unnoted")}
        return [file for file in self.tracked() if file.signature in signatures] if signatures else []

    def mark_noted(self, file: TrackedFile) -> None:
        with self.ledger.transaction() as db:
            db.execute("DELETE FROM unnoted WHERE signature = ?", (file.signature,))

    def roots(self) -> dict[str, Path]:
        """The Trainer's root folder for each run."""
        return {run: files.joined(self.folder, root) for run, root in self.ledger.query("SELECT id, root FROM runs")}

    def class_digests(self, run: str) -> Digests:
        """The digests of a run's class names by number, which outlast the names. A vacant number has 0."""
        rows = self.ledger.query("SELECT classes FROM runs WHERE id = ?", run)
        return np.frombuffer(rows[0][0] if rows else b"", "<u8")

    def save_classes(self, run: str, names: Sequence[str | None]) -> None:
        """Enter a run's class names by number. A vacant number keeps the digest that it had."""
        before = self.class_digests(run)
        digests = np.pad(before, (0, max(len(names) - len(before), 0)))
        named = {number: name for number, name in enumerate(names) if name is not None}
        digests[list(named)] = self.ledger.digest(named.values(), "", "class")
        with self.ledger.transaction() as db:
            db.execute("UPDATE runs SET classes = ? WHERE id = ?", (digests.tobytes(), run))
