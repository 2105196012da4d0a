"""A ledger in a PostgreSQL database, which many machines share. It takes the statements that SQLite does."""

import hashlib
import json
import os
import re
import threading
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from functools import cache
from itertools import count
from pathlib import Path
from typing import Any

from torch_unlearn.errors import UnlearningError, require
from torch_unlearn.ledger.schema import ORDERED, TABLES, VERSION, copy_rows
from torch_unlearn.ledger.sqlite import Sqlite
from torch_unlearn.places import as_path, without_secrets

# The servers that the user has named to this process, with their passwords. No other is ever connected to.
NAMED: dict[Path, dict[str, str]] = {}
# How long a process that has reached its server waits for it to come back, as from a restart.
PATIENCE_SECONDS = 30
_SETTINGS = (
    "SET search_path = torch_unlearn; SET synchronous_commit = on;"
    "SET default_transaction_isolation = 'read committed';"
    # A lock lasts as long as its connection: through an idle hour, and not long after its machine has gone.
    "SET idle_session_timeout = 0; SET tcp_keepalives_idle = 60; SET tcp_keepalives_interval = 10;"
    # Every statement was written for an index, whatever the server's statistics have yet to learn.
    "SET enable_seqscan = off; SET jit = off"
)
_DIALECT = (
    (r"IN \?", "= ANY(?)"),
    (r"CROSS JOIN", "JOIN"),
    (r"group_concat\((\w+)\)", r"string_agg(\1::text, ',')"),
    (r"\bINTEGER\b", "BIGINT"),
    (r"\bBLOB\b", "BYTEA"),
    (rf"(?s)^(CREATE TABLE ({'|'.join(ORDERED)}) .*)\)$", r"\1, rowid BIGINT GENERATED ALWAYS AS IDENTITY UNIQUE)"),
)


def name_server(url: str) -> Path:
    """The place of a server that the user has named. It has no password, which only this process keeps."""
    plain, secrets = without_secrets("postgresql://" + url.partition("://")[2])
    NAMED.setdefault(path := as_path(plain), {}).update(secrets)
    return path


@cache
def _translated(statement: str) -> str:
    for pattern, replacement in _DIALECT:
        statement = re.sub(pattern, replacement, statement)
    numbers = count(1)
    return re.sub(r"\?(\d*)", lambda mark: f"${mark[1] or next(numbers)}", statement)


def _bound(values: Sequence[object]) -> list[object]:
    """Numbers, flags and lists as text, whose type the server takes from their place in the statement."""
    texts = (f"{{{json.dumps(value)[1:-1]}}}" if isinstance(value, list) else value for value in values)
    return [str(int(value)) if isinstance(value, int) else value for value in texts]


def _key(name: str) -> int:
    """The number of one of the server's advisory locks."""
    return int.from_bytes(hashlib.sha256(f"torch_unlearn {name}".encode()).digest()[:7])


@dataclass
class _Session:
    """One thread's connection, how many blocks are using it, and the locks that it holds."""

    db: Any = None
    depth: int = 0
    locks: set[str] = field(default_factory=set)


class _Sessions(threading.local):
    def __init__(self) -> None:
        # A forked process must leave its parent's connections alone.
        self.of: dict[tuple[int, Path], _Session] = {}


_sessions = _Sessions()


class Postgres:
    """The `Engine` of a server. Its tables have a schema of their own, torch_unlearn."""

    def __init__(self, path: Path) -> None:
        self.path = path

    @property
    def _session(self) -> _Session:
        return _sessions.of.setdefault((os.getpid(), self.path), _Session())

    @contextmanager
    def connected(self) -> Iterator[Any]:
        psycopg, session = require("psycopg", "postgres"), self._session
        try:
            if not session.depth:
                self._reach(psycopg, session)
            session.depth += 1
            try:
                yield session.db
            finally:
                session.depth -= 1
        except psycopg.Error as error:
            raise UnlearningError(
                f"The ledger {self.path} cannot be used: {str(error).splitlines()[0].rstrip('.')}. Check that its "
                "server is up, and that this user may use it. Then try again: a repeated request does no harm."
            ) from None

    def _reach(self, psycopg: Any, session: _Session) -> None:
        """See that the connection stands. A new one would not have the locks of the old."""
        try:
            if session.db is not None:
                session.db.execute("")
                return
        except psycopg.OperationalError:
            if session.locks:
                raise
        deadline = time.monotonic() + PATIENCE_SECONDS * (session.db is not None)
        options = {"connect_timeout": 10} | psycopg.conninfo.conninfo_to_dict(str(self.path)) | NAMED[self.path]
        while True:
            try:
                db = psycopg.connect(
                    autocommit=True, cursor_factory=psycopg.RawCursor, prepare_threshold=None, **options
                )
                db.execute(_SETTINGS)
                session.db = db
                return
            except psycopg.OperationalError:
                if time.monotonic() > deadline:
                    raise
                time.sleep(0.2)

    def query(self, statement: str, values: Sequence[object] = ()) -> list[Any]:
        with self.connected() as db:
            cursor = db.execute(_translated(statement), _bound(values))
            if not cursor.description:
                return []
            # As in SQLite, `*` does not show the column that keeps the order of the rows.
            return [row[:-1] for row in cursor] if cursor.description[-1].name == "rowid" else list(cursor.fetchall())

    def change_each(self, statement: str, rows: Iterable[Sequence[object]]) -> None:
        with self.connected() as db:
            db.cursor().executemany(_translated(statement), map(_bound, rows))

    @contextmanager
    def transaction(self) -> Iterator[None]:
        with self.connected() as db:
            if db.info.transaction_status.name != "IDLE":
                yield
                return
            with db.transaction():
                # Writers take turns, as they do in SQLite.
                self.query("SELECT pg_advisory_xact_lock(?::bigint)", [_key("writing")])
                yield

    def copy_to(self, scratch: Sqlite) -> None:
        with self.connected() as db, db.transaction(), scratch.transaction():
            db.execute("SET TRANSACTION ISOLATION LEVEL REPEATABLE READ")
            copy_rows(self, scratch)

    def version(self) -> int | None:
        is_ledger = self.query("SELECT to_regclass('torch_unlearn.format')") != [(None,)]
        return self.query("SELECT version FROM format")[0][0] if is_ledger else None

    def make_tables(self) -> None:
        """Make the tables, in the caller's transaction."""
        if self.query("SELECT to_regnamespace('torch_unlearn')") == [(None,)]:
            self.query("CREATE SCHEMA torch_unlearn")
        for statement in (f"CREATE TABLE format AS SELECT {VERSION} AS version", *TABLES):
            self.query(statement)

    def is_writable(self) -> bool:
        return bool(self.query("SELECT has_table_privilege('files', 'INSERT') AND NOT pg_is_in_recovery()")[0][0])

    def try_lock(self, run: str) -> Callable[[], None] | None:
        session, key = self._session, [_key(f"run {run}")]
        # The server would give a connection the same lock twice.
        if run in session.locks or self.query("SELECT pg_try_advisory_lock(?::bigint)", key) != [(True,)]:
            return None
        session.locks.add(run)

        def release() -> None:
            # A connection that has ended holds nothing.
            with suppress(UnlearningError):
                self.query("SELECT pg_advisory_unlock(?::bigint)", key)
            session.locks.discard(run)

        return release

    def locked_runs(self) -> list[str]:
        held = self.query("SELECT classid::bigint << 32 | objid::bigint FROM pg_locks WHERE locktype = 'advisory'")
        return [run for (run,) in self.query("SELECT id FROM runs") if (_key(f"run {run}"),) in held]
