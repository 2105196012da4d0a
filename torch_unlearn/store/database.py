"""The ledger's SQLite file: its schema, its transactions and its lock."""

import os
import sqlite3
import threading
import uuid
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

from filelock import FileLock

from torch_unlearn.errors import UnlearningError

NAME = "unlearning.sqlite"
VERSION = 1
_APPLICATION = 0x554E4C52
_SCHEMA = """
CREATE TABLE ledger (id TEXT NOT NULL);
CREATE TABLE requests (
    number INTEGER PRIMARY KEY, dataset TEXT NOT NULL, time TEXT NOT NULL, action TEXT NOT NULL, done TEXT,
    receipt TEXT NOT NULL, layout TEXT);
CREATE INDEX pending ON requests (dataset) WHERE done IS NULL;
CREATE TABLE digests (
    number INTEGER PRIMARY KEY, expanded INTEGER NOT NULL, ids BLOB NOT NULL, subjects BLOB NOT NULL,
    owned BLOB NOT NULL, owners BLOB NOT NULL);
CREATE TABLE layouts (id TEXT PRIMARY KEY, dataset TEXT NOT NULL, checks BLOB NOT NULL);
CREATE TABLE cores (id TEXT PRIMARY KEY, selected INTEGER NOT NULL, layout TEXT, ids BLOB NOT NULL, subjects BLOB);
CREATE TABLE files (
    path TEXT NOT NULL, signature TEXT NOT NULL, dataset TEXT NOT NULL, run TEXT NOT NULL, core TEXT NOT NULL,
    kind TEXT NOT NULL, ranked INTEGER NOT NULL, weights_only INTEGER NOT NULL, PRIMARY KEY (path, signature));
"""


class Database:
    """Holds a connection only during a transaction or under the lock, so it survives forks and copies."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self._open: dict[int, sqlite3.Connection] = {}
        try:
            if not path.exists() or not path.stat().st_size:
                self._create()
        except OSError as error:
            raise UnlearningError(f"Cannot create the ledger {path}: {error}. Choose another with `ledger`.") from error
        with self.transaction() as db:
            (application,), (version,) = (
                db.execute(f"PRAGMA {p}").fetchone() for p in ("application_id", "user_version")
            )
            if application != _APPLICATION:
                raise UnlearningError(f"{path} is not a torch_unlearn ledger. Choose another path with `ledger`.")
            if version != VERSION:
                raise UnlearningError(
                    f"The ledger {path} has format version {version}, and this torch_unlearn reads version {VERSION}. "
                    "Upgrade torch_unlearn."
                )
            self.id: str = db.execute("SELECT id FROM ledger").fetchone()[0]

    def _create(self) -> None:
        self.path.parent.mkdir(parents=True, exist_ok=True)
        with self.lock():
            # Digests of short ids can be guessed, so the file is its owner's alone.
            os.close(os.open(self.path, os.O_CREAT | os.O_WRONLY, 0o600))
            if self.path.stat().st_size:
                return
            self.path.chmod(0o600)
            with self.transaction() as db:
                db.executescript(
                    f"BEGIN; PRAGMA application_id = {_APPLICATION}; PRAGMA user_version = {VERSION}; {_SCHEMA}"
                    f"INSERT INTO ledger VALUES ('{uuid.uuid4().hex}'); COMMIT;"
                )

    def datasets(self) -> list[str]:
        with self.transaction() as db:
            return [name for (name,) in db.execute("SELECT dataset FROM files UNION SELECT dataset FROM requests")]

    def datasets_with_files(self) -> list[str]:
        with self.transaction() as db:
            return [name for (name,) in db.execute("SELECT DISTINCT dataset FROM files")]

    @contextmanager
    def lock(self) -> Iterator[None]:
        """Held for the whole of a request or a save. A thread may take it again, and death releases it."""
        with FileLock(f"{self.path}.lock", mode=0o600, is_singleton=True), ExitStack() as stack:
            if self.path.exists():
                stack.enter_context(self._connection())
            yield

    @contextmanager
    def transaction(self) -> Iterator[sqlite3.Connection]:
        with self._connection() as db, self._explained(), db:
            yield db

    @contextmanager
    def _connection(self) -> Iterator[sqlite3.Connection]:
        """This thread's open connection, or a new one for the time being."""
        if (thread := threading.get_ident()) in self._open:
            yield self._open[thread]
            return
        with self._explained():
            db = sqlite3.connect(f"{self.path.as_uri()}?mode=rw", uri=True, timeout=60)
            db.execute("PRAGMA secure_delete = ON")
        self._open[thread] = db
        try:
            yield db
        finally:
            self._open.pop(thread).close()

    @contextmanager
    def _explained(self) -> Iterator[None]:
        try:
            yield
        except sqlite3.Error as error:
            raise UnlearningError(
                f"The ledger {self.path} cannot be used: {error}. Check that it is a ledger, that you own it and "
                "that the disk has room."
            ) from error
