"""The ledger's account of runs and files: what was written where, with which weights, and whom it held."""

import dataclasses
import os
import socket
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from torch_unlearn.ledger.ledger import Digests, Ledger
from torch_unlearn.ledger.schema import pack, unpack
from torch_unlearn.places import is_remote, joined, relative

PROBE, NETWORK, EXPORT = "probe", "network", "export"
# Another program's file with a model's weights, and a copy that lies where the library cannot look.
FOREIGN, DECLARED = "foreign", "declared"
MODELS = (PROBE, NETWORK, EXPORT, FOREIGN, DECLARED)
# A saved config or an audit that has names in it, and the folder of a dataset.
DOCUMENT, DATA = "document", "data"
# An MLflow store that a run has logged to. Its signature is its URI.
STORE = "store"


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
        return self.signature if self.kind in (DECLARED, STORE) else str(self.path)

    @property
    def is_checkpoint(self) -> bool:
        return self.kind in (PROBE, NETWORK)


def stored_name(ledger: Ledger, file: File) -> str:
    """A file's name in the ledger. Being relative, it follows a project that is moved or copied."""
    return f"{file.kind}:{file}" if file.kind in (DECLARED, STORE) else relative(file.path, ledger.path.parent)


def _files(ledger: Ledger, condition: str, value: object) -> list[File]:
    found = []
    for name, absolute, _, *rest in ledger.query(f"SELECT * FROM files WHERE {condition} ORDER BY rowid", value):
        path = joined(ledger.path.parent, name)
        # The ledger may have moved without the file.
        may_have_stayed = not ledger.is_shared and str(path) != absolute
        has_stayed = may_have_stayed and not os.path.lexists(path) and os.path.lexists(absolute)
        found.append(File(Path(absolute) if has_stayed else path, *rest))
    return found


def tracked(ledger: Ledger, kinds: Sequence[str] = MODELS) -> list[File]:
    """The files that should be there."""
    return _files(ledger, "is_current AND kind IN ?", list(kinds))


def ever_tracked(ledger: Ledger) -> list[File]:
    return _files(ledger, "kind IN ?", list(MODELS))


def of_other_machines(ledger: Ledger) -> list[File]:
    """The files that should be on the disk of another machine, which shares the ledger."""
    files = _files(ledger, "is_current AND absolute != ?", socket.gethostname()) if ledger.is_shared else []
    return [file for file in files if not is_remote(file.path) and file.kind in MODELS]


def remote_folders(ledger: Ledger) -> set[Path]:
    """Wherever the library has ever written a remote model, as a bucket may keep what was deleted."""
    files = _files(ledger, "path LIKE '%://%' AND kind IN ?", [PROBE, NETWORK, EXPORT])
    return {file.path.parent for file in files}


def with_signature(ledger: Ledger, signature: str) -> list[File]:
    """Wherever this version of a file has ever been."""
    return _files(ledger, "signature = ?", signature)


def ever_at(ledger: Ledger, path: Path) -> list[File]:
    return _files(ledger, "path = ?", relative(path, ledger.path.parent))


def is_tracked(ledger: Ledger, path: Path) -> bool:
    return bool(_files(ledger, "is_current AND path = ?", relative(path, ledger.path.parent)))


def track(ledger: Ledger, file: File) -> None:
    # A shared ledger has whole paths, and needs to know on which machine they hold.
    name, where = stored_name(ledger, file), socket.gethostname() if ledger.is_shared else str(file.path)
    with ledger.transaction():
        ledger.change(
            "DELETE FROM files WHERE path = ? AND signature = ? AND core = ?", name, file.signature, file.core
        )
        row = name, where, *dataclasses.astuple(file)[1:]
        ledger.change("INSERT INTO files VALUES (?, ?, TRUE, ?, ?, ?, ?, ?, ?, ?, ?, ?)", *row)
        ledger.change("INSERT INTO runs VALUES (?, ?, NULL, NULL) ON CONFLICT DO NOTHING", file.run, file.generation)


def untrack(ledger: Ledger, files: Iterable[File]) -> None:
    """Stop expecting some files. Their signatures stay, by which a copy is known as the library's own work."""
    statement = "UPDATE files SET is_current = FALSE WHERE signature = ? AND core = ? AND (path = ? OR absolute = ?)"
    ledger.change_each(statement, [(f.signature, f.core, stored_name(ledger, f), str(f.path)) for f in files])


def rename_core(ledger: Ledger, old: str, new: str) -> None:
    ledger.change("UPDATE files SET core = ? WHERE core = ?", new, old)


def next_generation(ledger: Ledger, run: str, root: Path, after: int) -> int:
    """Enter a generation of a run that is later than `after` and than any so far."""
    with ledger.transaction():
        generation: int = max([after, *ledger.column("SELECT generation FROM runs WHERE id = ?", run)]) + 1
        ledger.change(
            "INSERT INTO runs VALUES (?1, ?2, ?3, NULL) "
            "ON CONFLICT (id) DO UPDATE SET generation = ?2, root = COALESCE(runs.root, ?3)",
            *(run, generation, relative(root, ledger.path.parent)),
        )
    return generation


def roots(ledger: Ledger) -> dict[str, Path]:
    """The Trainer's root folder for each run, oldest first, where that is known."""
    rows = ledger.query("SELECT id, root FROM runs WHERE root IS NOT NULL ORDER BY rowid")
    return {run: joined(ledger.path.parent, root) for run, root in rows}


def class_digests(ledger: Ledger, run: str) -> Digests:
    """The digests of a run's class names by number, which outlast the names. A vacant number has 0."""
    found = ledger.column("SELECT classes FROM runs WHERE id = ? AND classes IS NOT NULL", run)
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
    ledger.change_each("INSERT INTO trained VALUES (?) ON CONFLICT DO NOTHING", [(digest,) for digest in digests])


def trained_among(ledger: Ledger, digests: Iterable[int]) -> set[int]:
    return set(ledger.column("SELECT digest FROM trained WHERE digest IN ?", list(digests)))


def note_checksums(ledger: Ledger, core: str, checksums: Iterable[int], is_latest: bool = True) -> None:
    """Enter the checksums of what a core has produced. What a later core produces again owes nothing to the first."""
    otherwise = "UPDATE SET core = excluded.core" if is_latest else "NOTHING"
    statement = f"INSERT INTO checksums VALUES (?, ?) ON CONFLICT (checksum) DO {otherwise}"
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


def make_paths_whole(ledger: Ledger, folder: Path) -> None:
    """Give a ledger that has come to a server from a file in `folder` the names that a shared one has."""
    for table, column in (("files", "path"), ("holders", "path"), ("runs", "root")):
        names = ledger.column(f"SELECT DISTINCT {column} FROM {table} WHERE {column} IS NOT NULL")
        names = [name for name in names if not name.startswith((f"{DECLARED}:", f"{STORE}:"))]
        statement = f"UPDATE {table} SET {column} = ? WHERE {column} = ?"
        ledger.change_each(statement, [(str(joined(folder, name)), name) for name in names])
    ledger.change("UPDATE files SET absolute = ?", socket.gethostname())


def save_holders(ledger: Ledger, rows: Iterable[tuple[int, str, str | None, str | None]]) -> None:
    """Enter for some names a file that held them, what became of it and when. One that still does has neither."""
    otherwise = "UPDATE SET became = excluded.became, time = excluded.time"
    ledger.change_each(f"INSERT INTO holders VALUES (?, ?, ?, ?) ON CONFLICT (name, path) DO {otherwise}", rows)


def waiting_holders(ledger: Ledger) -> dict[tuple[int, str], int]:
    """Each name with each file that held it when last looked at, and the name's request."""
    rows = ledger.query(
        "SELECT name, path, request FROM holders CROSS JOIN names ON name = number WHERE became IS NULL"
    )
    return {(name, path): request for name, path, request in rows}


def move_holder(ledger: Ledger, old: File, new: File) -> None:
    statement = "DELETE FROM holders WHERE path = ? AND became IS NULL RETURNING name"
    with ledger.transaction():
        names = ledger.column(statement, stored_name(ledger, old))
        save_holders(ledger, [(name, stored_name(ledger, new), None, None) for name in names])


def holders(ledger: Ledger, names: list[int]) -> list[tuple[int, str, str | None, str | None]]:
    return ledger.query("SELECT * FROM holders WHERE name IN ? ORDER BY rowid", names)
