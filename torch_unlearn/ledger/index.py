"""The ledger's account of runs and files: what was written where, with which weights, and whom it held."""

import dataclasses
import os
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from torch_unlearn.ledger.database import pack, unpack
from torch_unlearn.ledger.ledger import Digests, Ledger

PROBE, NETWORK, EXPORT = "probe", "network", "export"
# Another program's file with a model's weights, and a copy that lies where the library cannot look.
FOREIGN, DECLARED = "foreign", "declared"
MODELS = (PROBE, NETWORK, EXPORT, FOREIGN, DECLARED)
# A saved config or an audit that has names in it, and the folder of a dataset.
DOCUMENT, DATA = "document", "data"


@dataclass(frozen=True)
class File:
    """One version of a file. A declared copy has the user's name for it as its signature, and the ledger's path.

    Attributes:
        core: The key of the examples that its model was trained on.
        is_top_k: Whether it is, or was made from, one of a ModelCheckpoint's best.
        is_copy: Whether another program put it here.
        is_old: Whether the entry is of an older format, and the file has not been read since.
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
    is_old: bool = False

    def __str__(self) -> str:
        return self.signature if self.kind == DECLARED else str(self.path)

    @property
    def is_checkpoint(self) -> bool:
        return self.kind in (PROBE, NETWORK)


def relative(path: Path, folder: Path) -> str:
    """The way from a folder to a path, or the path itself if it is on another drive."""
    return os.path.relpath(path, folder).replace(os.sep, "/") if path.anchor == folder.anchor else str(path)


def joined(folder: Path, way: str) -> Path:
    """The inverse of `relative`."""
    return Path(os.path.normpath(folder / way))


def stored_name(ledger: Ledger, file: File) -> str:
    """A file's name in the ledger. Being relative, it follows a project that is moved or copied."""
    return f"{DECLARED}:{file}" if file.kind == DECLARED else relative(file.path, ledger.path.parent)


def _files(ledger: Ledger, condition: str, value: object) -> list[File]:
    found = []
    for name, absolute, _, *rest in ledger.query(f"SELECT * FROM files WHERE {condition} ORDER BY rowid", value):
        path = joined(ledger.path.parent, name)
        # The ledger may have moved without the file.
        has_stayed = str(path) != absolute and not os.path.lexists(path) and os.path.lexists(absolute)
        found.append(File(Path(absolute) if has_stayed else path, *rest))
    return found


def tracked(ledger: Ledger, kinds: Sequence[str] = MODELS) -> list[File]:
    """The files that should be there."""
    return _files(ledger, "is_current AND kind IN ?", list(kinds))


def with_signature(ledger: Ledger, signature: str) -> list[File]:
    """Wherever this version of a file has ever been."""
    return _files(ledger, "signature = ?", signature)


def ever_at(ledger: Ledger, path: Path) -> list[File]:
    return _files(ledger, "path = ?", relative(path, ledger.path.parent))


def is_tracked(ledger: Ledger, path: Path) -> bool:
    return bool(_files(ledger, "is_current AND path = ?", relative(path, ledger.path.parent)))


def track(ledger: Ledger, file: File) -> None:
    row = (stored_name(ledger, file), str(file.path), True, *dataclasses.astuple(file)[1:])
    with ledger.transaction():
        ledger.change("REPLACE INTO files VALUES (?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?)", *row)
        ledger.change("INSERT OR IGNORE INTO runs VALUES (?, ?, NULL, NULL)", file.run, file.generation)


def untrack(ledger: Ledger, files: Iterable[File]) -> None:
    """Stop expecting some files. Their signatures stay, by which a copy is known as the library's own work."""
    statement = "UPDATE files SET is_current = 0 WHERE signature = ? AND core = ? AND (path = ? OR absolute = ?)"
    ledger.change_each(statement, [(f.signature, f.core, stored_name(ledger, f), str(f.path)) for f in files])


def rename_core(ledger: Ledger, old: str, new: str) -> None:
    ledger.change("UPDATE files SET core = ? WHERE core = ?", new, old)


def next_generation(ledger: Ledger, run: str, root: Path, after: int) -> int:
    """Enter a generation of a run that is later than `after` and than any so far."""
    ledger.change(
        "INSERT INTO runs VALUES (?1, ?2 + 1, ?3, NULL) "
        "ON CONFLICT (id) DO UPDATE SET generation = MAX(generation, ?2) + 1, root = IFNULL(root, ?3)",
        *(run, after, relative(root, ledger.path.parent)),
    )
    return int(ledger.column("SELECT generation FROM runs WHERE id = ?", run)[0])


def roots(ledger: Ledger) -> dict[str, Path]:
    """The Trainer's root folder for each run, oldest first, where that is known."""
    rows = ledger.query("SELECT id, root FROM runs WHERE root NOT NULL ORDER BY rowid")
    return {run: joined(ledger.path.parent, root) for run, root in rows}


def class_digests(ledger: Ledger, run: str) -> Digests:
    """The digests of a run's class names by number, which outlast the names. A vacant number has 0."""
    found = ledger.column("SELECT classes FROM runs WHERE id = ? AND classes NOT NULL", run)
    return unpack(found[0]) if found else np.zeros(0, np.int64)


def save_classes(ledger: Ledger, run: str, names: Sequence[str | None]) -> None:
    """Enter a run's class names by number. A vacant number keeps the digest that it had."""
    before = class_digests(ledger, run)
    digests = np.pad(before, (0, max(len(names) - len(before), 0)))
    named = {number: name for number, name in enumerate(names) if name is not None}
    digests[list(named)] = ledger.digest(named.values(), "class")
    ledger.change("UPDATE runs SET classes = ? WHERE id = ?", pack(digests), run)


def note_trained(ledger: Ledger, digests: Iterable[int]) -> None:
    """Enter the digests of weights that a fit produced, from which no other may start."""
    ledger.change_each("INSERT OR IGNORE INTO trained VALUES (?)", [(digest,) for digest in digests])


def trained_among(ledger: Ledger, digests: Iterable[int]) -> set[int]:
    return set(ledger.column("SELECT digest FROM trained WHERE digest IN ?", list(digests)))


def note_checksums(ledger: Ledger, core: str, checksums: Iterable[int], is_latest: bool = True) -> None:
    """Enter the checksums of what a core has produced. What a later core produces again owes nothing to the first."""
    statement = f"INSERT OR {'REPLACE' if is_latest else 'IGNORE'} INTO checksums VALUES (?, ?)"
    ledger.change_each(statement, [(checksum, core) for checksum in checksums])


def has_checksums(ledger: Ledger, least: int, most: int) -> bool:
    return bool(ledger.query("SELECT 1 FROM checksums WHERE checksum BETWEEN ? AND ? LIMIT 1", least, most))


def producers(ledger: Ledger, checksums: Iterable[int]) -> list[tuple[str, str]]:
    """The run and the key of each core that has produced one of some checksums."""
    return ledger.query(
        "SELECT DISTINCT run, core FROM checksums CROSS JOIN cores ON core = cores.key "
        "CROSS JOIN datasets ON dataset = datasets.key WHERE checksum IN ?",
        list(checksums),
    )


def save_holders(ledger: Ledger, rows: Iterable[tuple[int, str, str | None, str | None]]) -> None:
    """Enter for some names a file that held them, what became of it and when. One that still does has neither."""
    ledger.change_each("REPLACE INTO holders VALUES (?, ?, ?, ?)", rows)


def waiting_holders(ledger: Ledger) -> dict[tuple[int, str], int]:
    """Each name with each file that held it when last looked at, and the name's request."""
    rows = ledger.query(
        "SELECT name, path, request FROM holders CROSS JOIN names ON name = number WHERE became IS NULL"
    )
    return {(name, path): request for name, path, request in rows}


def move_holder(ledger: Ledger, old: File, new: File) -> None:
    statement = "UPDATE OR REPLACE holders SET path = ? WHERE path = ? AND became IS NULL"
    ledger.change(statement, stored_name(ledger, new), stored_name(ledger, old))


def holders(ledger: Ledger, names: list[int]) -> list[tuple[int, str, str | None, str | None]]:
    return ledger.query("SELECT * FROM holders WHERE name IN ? ORDER BY rowid", names)
