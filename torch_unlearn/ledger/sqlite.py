"""A ledger in an SQLite file, with its locks beside it, or a scratch copy in memory."""

import json
import os
import sqlite3
import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import closing, contextmanager, suppress
from pathlib import Path
from typing import Any
from urllib.parse import quote

from torch_unlearn.errors import UnlearningError
from torch_unlearn.ledger.schema import TABLES, VERSION
from torch_unlearn.places import is_remote

NAME = "unlearning.sqlite"
APPLICATION = 0x554E4C52
# The format version of a file whose ledger has moved to a server. Older releases refuse it as too new.
MOVED = 1000


def _connect(path: Path) -> sqlite3.Connection:
    # With no host part, the address also suits a path on a Windows share.
    place = quote(("" if path.as_posix().startswith("/") else "/") + path.as_posix(), errors="surrogateescape")
    return sqlite3.connect(f"file://{place}?mode=rw", uri=True, timeout=600, isolation_level=None)


def _peek(path: Path, statement: str) -> str | None:
    if not is_remote(path):
        with suppress(sqlite3.Error), closing(_connect(path)) as db:
            if db.execute("PRAGMA application_id").fetchone()[0] == APPLICATION:
                return str(db.execute(statement).fetchone()[0])
    return None


def ledger_id(path: Path) -> str | None:
    """The id of the ledger in the file at `path`, or None if none can be read there. Nothing is changed."""
    return _peek(path, "SELECT id FROM ledger")


def moved_to(path: Path) -> str | None:
    """The server that the ledger in a file has moved to, if it has."""
    return _peek(path, "SELECT url FROM moved")


def _in_memory() -> sqlite3.Connection:
    db = sqlite3.connect(":memory:", isolation_level=None, check_same_thread=False)
    for statement in (f"PRAGMA application_id = {APPLICATION}", f"PRAGMA user_version = {VERSION}", *TABLES):
        db.execute(statement)
    return db


def empty_ledger(new_id: str) -> bytes:
    """The file of a ledger that has no entry yet."""
    with closing(_in_memory()) as db:
        db.execute("INSERT INTO ledger VALUES (?, '[]', 0)", (new_id,))
        return db.serialize()


class Sqlite:
    """The `Engine` of a file. It is connected only for a moment at a time, so it survives forks and copies."""

    def __init__(self, path: Path, is_scratch: bool = False) -> None:
        self.path, self.memory = path, _in_memory() if is_scratch else None
        self._open: dict[int, sqlite3.Connection] = {}

    @contextmanager
    def connected(self) -> Iterator[sqlite3.Connection]:
        thread = threading.get_ident()
        is_new = self.memory is None and thread not in self._open
        try:
            if is_new:
                self._open[thread] = _connect(self.path)
            yield self.memory or self._open[thread]
        except sqlite3.Error as error:
            raise UnlearningError(
                f"The ledger {self.path} cannot be used: {error}. Check that it is there and is a ledger, that you "
                "own it and that the disk has room. If it is lost, restore it or see `torch-unlearn recover`."
            ) from error
        finally:
            if is_new and thread in self._open:
                self._open.pop(thread).close()

    def query(self, statement: str, values: Sequence[object] = ()) -> list[Any]:
        bound = [json.dumps(value) if isinstance(value, list) else value for value in values]
        with self.connected() as db:
            return db.execute(statement.replace("IN ?", "IN (SELECT value FROM json_each(?))"), bound).fetchall()

    def change_each(self, statement: str, rows: Iterable[Sequence[object]]) -> None:
        with self.connected() as db:
            db.executemany(statement, rows)

    @contextmanager
    def transaction(self) -> Iterator[None]:
        with self.connected() as db:
            if db.in_transaction:
                yield
                return
            with db:
                # A commit ends by deleting the journal. Below EXTRA, a power cut can bring that back.
                for setting in ("synchronous = EXTRA", "fullfsync = ON", "secure_delete = ON", "cache_size = -131072"):
                    db.execute(f"PRAGMA {setting}")
                db.execute("BEGIN IMMEDIATE")
                yield
                db.commit()

    def copy_to(self, scratch: "Sqlite") -> None:
        with self.connected() as db, scratch.connected() as memory:
            db.backup(memory)

    def version(self) -> int | None:
        is_ledger = self.query("PRAGMA application_id") == [(APPLICATION,)]
        return self.query("PRAGMA user_version")[0][0] if is_ledger else None

    def is_writable(self) -> bool:
        return os.access(self.path, os.W_OK)

    def try_lock(self, run: str) -> Callable[[], None] | None:
        # The import takes as long as recording a request.
        import filelock

        lock = filelock.FileLock(path := Path(f"{self.path}.runs", run) if run else Path(f"{self.path}.lock"))
        try:
            lock.acquire(timeout=0)
        except filelock.Timeout:
            return None
        except OSError as error:
            raise UnlearningError(f"Cannot lock {path}: {error}. Give this user write access to it.") from error
        return lock.release

    def locked_runs(self) -> list[str]:
        return [path.name for path in Path(f"{self.path}.runs").glob("*")]
