"""The ledger's statements, transactions and locks, on SQLite or on PostgreSQL."""

import copy
import logging
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from itertools import count
from pathlib import Path
from typing import Any, Protocol, Self

import numpy as np
from numpy.typing import NDArray

from torch_unlearn.errors import BusyError
from torch_unlearn.ledger.postgres import Postgres
from torch_unlearn.ledger.sqlite import Sqlite
from torch_unlearn.places import is_server

_PAUSE_SECONDS, _QUIET_TRIES = 0.05, 40
_BUSY = "Another process is retraining this run. When it has ended, try again or run `torch-unlearn apply`."


class Engine(Protocol):
    """A kind of database. It takes SQLite's statements, in which `IN ?` stands for a list."""

    def connected(self) -> AbstractContextManager[Any]:
        """This thread's connection, for the time of a block. A failure of the database becomes a refusal."""

    def query(self, statement: str, values: Sequence[object] = ()) -> list[Any]: ...

    def change_each(self, statement: str, rows: Iterable[Sequence[object]]) -> None: ...

    def transaction(self) -> AbstractContextManager[None]:
        """All or nothing, with no other writer meanwhile. A transaction inside another is a part of it."""

    def copy_to(self, scratch: Sqlite) -> None:
        """Copy the ledger as it is at one moment."""

    def version(self) -> int | None:
        """The version of the format, or None if this is no ledger."""

    def is_writable(self) -> bool: ...

    def try_lock(self, run: str) -> Callable[[], None] | None:
        """Take a run's lock, or for "" that on the files, and return what releases it. One that is held gives None."""

    def locked_runs(self) -> list[str]:
        """The runs whose lock may be held."""


class Database:
    """A ledger's tables, in a file or on a server.

    Attributes:
        path: The file, or the server's URL without its password.
        is_shared: Whether it is on a server, where other machines enter their files too.
        is_scratch: Whether it is a copy in memory.
        tables: The digests of some cores that this process has worked with, by their keys.
    """

    def __init__(self, path: Path) -> None:
        self.path, self.is_shared, self.is_scratch = path, is_server(path), False
        self.engine: Engine = Postgres(path) if self.is_shared else Sqlite(path)
        self.tables: dict[str, Any] = {}

    def scratch(self) -> Self:
        """A copy in memory, with which a dry run or a status works as a request does, without write access."""
        twin, memory = copy.copy(self), Sqlite(self.path, is_scratch=True)
        self.engine.copy_to(memory)
        twin.engine, twin.is_scratch, twin.tables = memory, True, {}
        return twin

    def connected(self) -> AbstractContextManager[Any]:
        """A block whose statements share one connection."""
        return self.engine.connected()

    def query(self, statement: str, *values: object) -> list[Any]:
        """The rows of a statement. `IN ?` takes a list or an array of any length."""
        # SQLite indexes a sorted list several times as fast.
        listed = [np.sort(value).tolist() if isinstance(value, np.ndarray) else value for value in values]
        return self.engine.query(statement, listed)

    def column(self, statement: str, *values: object) -> list[Any]:
        """The first value of each row."""
        return [row[0] for row in self.query(statement, *values)]

    def numbers(self, source: str, columns: Sequence[str], *values: object) -> NDArray[np.int64]:
        """Some columns of whole numbers, from a table with any conditions. As text they need no object each."""
        joined = ", ".join(f"COALESCE(group_concat({column}), '')" for column in columns)
        (texts,) = self.query(f"SELECT {joined} FROM {source}", *values)
        return np.stack([np.fromstring(text, np.int64, sep=",") for text in texts], axis=1)

    def change(self, statement: str, *values: object) -> None:
        with self.transaction():
            self.query(statement, *values)

    def change_each(self, statement: str, rows: Iterable[Sequence[object]]) -> None:
        with self.transaction():
            self.engine.change_each(statement, rows)

    @contextmanager
    def transaction(self) -> Iterator[None]:
        try:
            with self.engine.transaction():
                yield
        except BaseException:
            # They may have the numbers of examples that were never entered.
            self.tables.clear()
            raise

    @contextmanager
    def lock(self, run: str = "") -> Iterator[None]:
        """Wait for the lock under which files are written or, without waiting, take that of a run's retraining.

        Recording and reading need neither. A run's lock is taken and tried only under the first.

        Raises:
            BusyError: If the run is being retrained.
        """
        tries = count()
        while (release := self.engine.try_lock(run)) is None:
            if run:
                raise BusyError(_BUSY)
            if next(tries) == _QUIET_TRIES:
                logging.getLogger(__name__).warning(f"Waiting for {self.path}, under which files are being written.")
            time.sleep(_PAUSE_SECONDS)
        try:
            yield
        finally:
            release()

    def busy_runs(self) -> set[str]:
        """The runs that are being retrained. The caller holds the first lock."""
        busy = set()
        for run in self.engine.locked_runs():
            if release := self.engine.try_lock(run):
                release()
            else:
                busy.add(run)
        return busy
