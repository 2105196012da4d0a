"""The ledger's SQLite file: making it, opening it, and its transactions."""

import io
import sqlite3
import threading
from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import Path
from typing import Any
from urllib.parse import quote

from torch_unlearn.errors import UnlearningError
from torch_unlearn.store import files
from torch_unlearn.store.lock import locked
from torch_unlearn.store.schema import APPLICATION, TABLES, VERSION
from torch_unlearn.store.upgrade import upgrade_ledger

NAME = "unlearning.sqlite"


def _connect(path: Path) -> sqlite3.Connection:
    # With no host part, the address also suits a path on a Windows share.
    place = quote(("" if path.as_posix().startswith("/") else "/") + path.as_posix(), errors="surrogateescape")
    return sqlite3.connect(f"file://{place}?mode=rw", uri=True, timeout=60, isolation_level=None)


def ledger_id(path: Path) -> str | None:
    """The id of the ledger at `path`, or None if no ledger can be read there. Nothing is changed."""
    try:
        with closing(_connect(path)) as db:
            if db.execute("PRAGMA application_id").fetchone()[0] == APPLICATION:
                return str(db.execute("SELECT id FROM ledger").fetchone()[0])
    except sqlite3.Error:
        pass
    return None


class Database:
    """An SQLite file that is connected only during a transaction or under its lock, so it survives forks and copies.

    Args:
        path: The file.
        new_id: If given, a file that does not exist is made, with this id.
    """

    def __init__(self, path: Path, new_id: str | None = None) -> None:
        self.path = path
        self._open: dict[int, sqlite3.Connection] = {}
        if new_id is not None and not path.exists():
            self._create(new_id)
        with self._connection():
            if self._version() < VERSION:
                with self.lock(), self.transaction() as db:
                    if self._version() < VERSION:
                        upgrade_ledger(db, path.parent)
            self.id: str = self.query("SELECT id FROM ledger")[0][0]

    def _version(self) -> int:
        if self.query("PRAGMA application_id")[0][0] != APPLICATION:
            raise UnlearningError(
                f"{self.path} is empty or is not a torch_unlearn ledger, so earlier erasures are unknown. Restore the "
                "ledger from a backup, or choose another path with `ledger`. If it is lost, remove this file and "
                "run `torch-unlearn recover` on a checkpoint."
            )
        version: int = self.query("PRAGMA user_version")[0][0]
        if version > VERSION:
            raise UnlearningError(
                f"The ledger {self.path} has format version {version}, and this torch_unlearn reads versions up to "
                f"{VERSION}. Upgrade torch_unlearn."
            )
        return version

    def _create(self, new_id: str) -> None:
        """The file appears whole, so an empty one is always a mishap."""
        with closing(sqlite3.connect(":memory:", isolation_level=None)) as db:
            db.execute(f"PRAGMA application_id = {APPLICATION}")
            db.execute(f"PRAGMA user_version = {VERSION}")
            for table in ("CREATE TABLE ledger (id TEXT NOT NULL)", *TABLES):
                db.execute(table)
            db.execute("INSERT INTO ledger VALUES (?)", (new_id,))
            content = io.BytesIO(db.serialize())
        try:
            self.path.parent.mkdir(parents=True, exist_ok=True)
            with locked(self.path):
                if not self.path.exists():
                    files.write(self.path, content)
        except OSError as error:
            raise UnlearningError(f"Cannot create {self.path}: {error}. Choose another path with `ledger`.") from error

    @contextmanager
    def lock(self) -> Iterator[None]:
        """Held for the whole of a request or a save."""
        with locked(self.path), self._connection():
            yield

    def query(self, statement: str, *values: object) -> list[Any]:
        with self._connection() as db:
            return db.execute(statement, values).fetchall()

    @contextmanager
    def transaction(self) -> Iterator[sqlite3.Connection]:
        """All or nothing. A transaction inside another is a part of it."""
        with self._connection() as db:
            if db.in_transaction:
                yield db
                return
            with db:
                # A commit ends by deleting the journal. Below EXTRA, a power cut can bring that back.
                db.execute("PRAGMA synchronous = EXTRA")
                db.execute("PRAGMA fullfsync = ON")
                db.execute("PRAGMA secure_delete = ON")
                db.execute("BEGIN IMMEDIATE")
                yield db

    @contextmanager
    def _connection(self) -> Iterator[sqlite3.Connection]:
        """This thread's open connection, or a new one for the time being."""
        thread = threading.get_ident()
        is_new = thread not in self._open
        try:
            if is_new:
                self._open[thread] = _connect(self.path)
            yield self._open[thread]
        except sqlite3.Error as error:
            raise UnlearningError(
                f"The ledger {self.path} cannot be used: {error}. Check that it is there and is a ledger, that you "
                "own it and that the disk has room. If it is lost, restore it or see `torch-unlearn recover`."
            ) from error
        finally:
            if is_new and thread in self._open:
                self._open.pop(thread).close()
