"""The ledger's SQLite file: its connections, its transactions and the locks beside it."""

import copy
import json
import logging
import sqlite3
import threading
import zlib
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager
from pathlib import Path
from typing import Any, Self
from urllib.parse import quote

import numpy as np
from numpy.typing import NDArray

from torch_unlearn.errors import BusyError, UnlearningError

APPLICATION = 0x554E4C52
VERSION = 3

# The columns that hold digests of names and of contents. Each has an index.
NAME_COLUMNS = (
    *(("examples", column) for column in ("id", "near", "subject")),
    *(("erased", column) for column in ("id", "near", "owner")),
    ("names", "digest"),
)
CONTENT_COLUMNS = (("examples", "content"), ("erased", "content"))

TABLES = (
    "CREATE TABLE ledger (id TEXT, old_names TEXT, old_requests INTEGER)",
    """CREATE TABLE requests (
        number INTEGER PRIMARY KEY, stamp TEXT, time TEXT, action TEXT, dataset TEXT, counts TEXT, done TEXT)""",
    """CREATE TABLE names (
        number INTEGER PRIMARY KEY, request INTEGER, kind TEXT, digest INTEGER, reference TEXT, readmitted INTEGER)""",
    """CREATE TABLE erased (
        name INTEGER, dataset TEXT, id INTEGER, near INTEGER, owner INTEGER, content INTEGER, is_position INTEGER,
        is_read INTEGER)""",
    """CREATE TABLE datasets (
        key TEXT PRIMARY KEY, run TEXT, name TEXT, is_named INTEGER, positional INTEGER, has_subjects INTEGER,
        size INTEGER, began INTEGER, read_until INTEGER, examples BLOB, repeats BLOB)""",
    "CREATE TABLE examples (number INTEGER PRIMARY KEY, id INTEGER, near INTEGER, subject INTEGER, content INTEGER)",
    "CREATE TABLE cores (key TEXT PRIMARY KEY, dataset TEXT, size INTEGER, selected INTEGER, examples BLOB)",
    "CREATE TABLE runs (id TEXT PRIMARY KEY, generation INTEGER, root TEXT, classes BLOB)",
    """CREATE TABLE files (
        path TEXT, absolute TEXT, is_current INTEGER, signature TEXT, run TEXT, generation INTEGER, core TEXT,
        kind TEXT, is_top_k INTEGER, weights_only INTEGER, is_copy INTEGER, is_old INTEGER,
        PRIMARY KEY (path, signature, core))""",
    "CREATE TABLE holders (name INTEGER, path TEXT, became TEXT, time TEXT, PRIMARY KEY (name, path))",
    "CREATE TABLE trained (digest INTEGER PRIMARY KEY)",
    "CREATE TABLE checksums (checksum INTEGER PRIMARY KEY, core TEXT)",
    "CREATE INDEX pending_requests ON requests (number) WHERE done IS NULL",
    "CREATE INDEX unread_ids ON erased (dataset) WHERE NOT is_read",
    "CREATE INDEX current_files ON files (kind) WHERE is_current",
    "CREATE INDEX waiting_holders ON holders (path) WHERE became IS NULL",
    *(
        f"CREATE INDEX {table}_by_{column} ON {table} ({column})"
        for table, column in (
            *NAME_COLUMNS,
            *CONTENT_COLUMNS,
            *(("names", "request"), ("erased", "name"), ("datasets", "run"), ("files", "signature")),
        )
    ),
)


def pack(numbers: NDArray[Any]) -> bytes:
    """A list of numbers as a column holds it. Steps between neighbours are mostly 1, and take next to no room."""
    return zlib.compress(np.diff(numbers.astype("<i8"), prepend=0).tobytes())


def unpack(packed: bytes) -> NDArray[np.int64]:
    return np.frombuffer(zlib.decompress(packed), "<i8").cumsum()


NAME = "unlearning.sqlite"
_PATIENCE_SECONDS = 2
_BUSY = "Another process is retraining this run. When it has ended, try again or run `torch-unlearn apply`."


def _connect(path: Path) -> sqlite3.Connection:
    # With no host part, the address also suits a path on a Windows share.
    place = quote(("" if path.as_posix().startswith("/") else "/") + path.as_posix(), errors="surrogateescape")
    return sqlite3.connect(f"file://{place}?mode=rw", uri=True, timeout=600, isolation_level=None)


def ledger_id(path: Path) -> str | None:
    """The id of the ledger at `path`, or None if no ledger can be read there. Nothing is changed."""
    try:
        with closing(_connect(path)) as db:
            if db.execute("PRAGMA application_id").fetchone()[0] == APPLICATION:
                return str(db.execute("SELECT id FROM ledger").fetchone()[0])
    except sqlite3.Error:
        pass
    return None


def empty_ledger(new_id: str) -> bytes:
    """The file of a ledger that has no entry yet."""
    with closing(sqlite3.connect(":memory:", isolation_level=None)) as db:
        for statement in (f"PRAGMA application_id = {APPLICATION}", f"PRAGMA user_version = {VERSION}", *TABLES):
            db.execute(statement)
        db.execute("INSERT INTO ledger VALUES (?, '[]', 0)", (new_id,))
        return db.serialize()


class Database:
    """An SQLite file that is connected only for a moment at a time, so it survives forks and copies.

    Attributes:
        memory: For a scratch copy, the database that takes the file's place.
        tables: The digests of some cores that this process has worked with, by their keys.
    """

    def __init__(self, path: Path) -> None:
        self.path = path
        self.memory: sqlite3.Connection | None = None
        self.tables: dict[str, Any] = {}
        self._open: dict[int, sqlite3.Connection] = {}

    def scratch(self) -> Self:
        """A copy in memory, with which a dry run or a status works as a request does, without write access."""
        twin = copy.copy(self)
        twin.tables = {}
        twin.memory, twin._open = sqlite3.connect(":memory:", isolation_level=None, check_same_thread=False), {}
        with self.connected() as db:
            db.backup(twin.memory)
        return twin

    def query(self, statement: str, *values: object) -> list[Any]:
        """The rows of a statement. `IN ?` takes a list or an array of any length."""
        # SQLite indexes a sorted list several times as fast.
        listed = [np.sort(value).tolist() if isinstance(value, np.ndarray) else value for value in values]
        bound = [json.dumps(value) if isinstance(value, list) else value for value in listed]
        with self.connected() as db:
            return db.execute(statement.replace("IN ?", "IN (SELECT value FROM json_each(?))"), bound).fetchall()

    def column(self, statement: str, *values: object) -> list[Any]:
        """The first value of each row."""
        return [row[0] for row in self.query(statement, *values)]

    def numbers(self, source: str, columns: Sequence[str], *values: object) -> NDArray[np.int64]:
        """Some columns of whole numbers, from a table with any conditions. As text they need no object each."""
        joined = ", ".join(f"IFNULL(group_concat({column}), '')" for column in columns)
        (texts,) = self.query(f"SELECT {joined} FROM {source}", *values)
        return np.stack([np.fromstring(text, np.int64, sep=",") for text in texts], axis=1)

    def change(self, statement: str, *values: object) -> None:
        with self.transaction():
            self.query(statement, *values)

    def change_each(self, statement: str, rows: Iterable[Sequence[object]]) -> None:
        with self.transaction() as db:
            db.executemany(statement, rows)

    @contextmanager
    def transaction(self) -> Iterator[sqlite3.Connection]:
        """All or nothing. A transaction inside another is a part of it."""
        with self.connected() as db:
            if db.in_transaction:
                yield db
                return
            with db:
                # A commit ends by deleting the journal. Below EXTRA, a power cut can bring that back.
                for setting in ("synchronous = EXTRA", "fullfsync = ON", "secure_delete = ON", "cache_size = -131072"):
                    db.execute(f"PRAGMA {setting}")
                db.execute("BEGIN IMMEDIATE")
                try:
                    yield db
                    db.commit()
                except BaseException:
                    # They may have the numbers of examples that were never entered.
                    self.tables.clear()
                    raise

    @contextmanager
    def connected(self) -> Iterator[sqlite3.Connection]:
        """This thread's open connection, or a new one for the time being."""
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

    @contextmanager
    def lock(self, run: str = "") -> Iterator[None]:
        """Wait for the lock under which files are written or, without waiting, take that of a run's retraining.

        Recording and reading need neither. A run's lock is taken and tried only under the first.

        Raises:
            BusyError: If the run is being retrained.
        """
        # The import takes as long as recording a request.
        import filelock

        path = Path(f"{self.path}.runs", run) if run else Path(f"{self.path}.lock")
        with ExitStack() as stack:
            try:
                lock = filelock.FileLock(path)
                try:
                    stack.enter_context(lock.acquire(timeout=0 if run else _PATIENCE_SECONDS))
                except filelock.Timeout:
                    if run:
                        raise BusyError(_BUSY) from None
                    logging.getLogger(__name__).warning(f"Waiting for {path}, under which files are being written.")
                    stack.enter_context(lock.acquire())
            except OSError as error:
                raise UnlearningError(f"Cannot lock {path}: {error}. Give this user write access to it.") from error
            yield

    def busy_runs(self) -> set[str]:
        """The runs that are being retrained. The caller holds the first lock."""
        busy = set()
        for path in Path(f"{self.path}.runs").glob("*"):
            try:
                with self.lock(path.name):
                    pass
            except BusyError:
                busy.add(path.name)
        return busy
