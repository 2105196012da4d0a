"""The lock that makes the users of a ledger take turns."""

import logging
import os
import socket
import sqlite3
import threading
import time
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from pathlib import Path

from torch_unlearn.errors import UnlearningError

_PATIENCE_SECONDS = 0.5
_held: set[tuple[int, int, Path]] = set()


@contextmanager
def locked(ledger: Path) -> Iterator[None]:
    """Hold a ledger's lock. A thread may take it again, and death releases it.

    It is SQLite's lock on an empty file, so it works wherever the ledger itself does.
    """
    holder = (os.getpid(), threading.get_ident(), ledger)
    if holder in _held:
        yield
        return
    note = Path(f"{ledger}.holder")
    with closing(_acquire(Path(f"{ledger}.lock"), note)):
        _held.add(holder)
        try:
            with suppress(OSError):
                note.write_text(f"process {os.getpid()} on {socket.gethostname()}, since {time.strftime('%F %T')}")
            yield
        finally:
            _held.discard(holder)
            note.unlink(missing_ok=True)


def _acquire(path: Path, note: Path) -> sqlite3.Connection:
    try:
        if not path.exists():
            path.touch(0o600)
        connection = sqlite3.connect(path, timeout=_PATIENCE_SECONDS, isolation_level=None)
        announced = ""
        while not _try(connection):
            if (holder := _holder(note)) != announced:
                logging.getLogger(__name__).warning(f"Waiting for the lock {path}, which is held by {holder}.")
                announced = holder
    except (OSError, sqlite3.Error) as error:
        raise UnlearningError(f"Cannot lock {path}: {error}. Keep the ledger in a local folder of yours.") from error
    return connection


def _try(connection: sqlite3.Connection) -> bool:
    try:
        connection.execute("PRAGMA journal_mode = OFF")
        connection.execute("BEGIN EXCLUSIVE")
    except sqlite3.OperationalError as error:
        if error.sqlite_errorcode != sqlite3.SQLITE_BUSY:
            raise
        return False
    return True


def _holder(note: Path) -> str:
    with suppress(OSError):
        return note.read_text() or "another process"
    return "another process"
