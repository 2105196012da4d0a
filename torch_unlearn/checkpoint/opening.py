"""Opening a checkpoint with its ledger. It needs no torch."""

import contextlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from torch_unlearn.errors import UnlearningError
from torch_unlearn.requests.driver import here
from torch_unlearn.store import files
from torch_unlearn.store.files import PathLike
from torch_unlearn.store.finding import find_ledger, lost
from torch_unlearn.store.headers import Header, read_header
from torch_unlearn.store.index import FileIndex
from torch_unlearn.store.record import RunRecord

# Returns a Trainer, a LightningModule and an UnlearningDataModule.
Build = Callable[[], tuple[Any, Any, Any]]


@dataclass
class Opened:
    """A checkpoint's header, and the index of its ledger if that was found.

    Attributes:
        on_rank_zero: Under `ddp`, runs work on the first rank, which alone has the index, and shares the result.
    """

    path: Path
    header: Header
    found: FileIndex | None
    on_rank_zero: Callable[[Callable[[], Any]], Any] = here

    @classmethod
    def at(cls, path: PathLike, ledger: PathLike | None) -> "Opened":
        opened = cls(place := files.locate(path).resolve(), read_header(place), None)
        if (found := find_ledger(opened.record.ledger, place, ledger)) is not None:
            opened.found = FileIndex(found)
        return opened

    @property
    def record(self) -> RunRecord:
        if self.header.record is None:
            raise UnlearningError(
                f"{self.path} is an export. Pass the path of a checkpoint, which `torch-unlearn status` lists."
            )
        return self.header.record

    @property
    def index(self) -> FileIndex:
        """The ledger's index, for work that cannot do without it."""
        if self.found is None:
            raise lost(self.record.ledger, self.path)
        return self.found

    @contextlib.contextmanager
    def locked(self) -> Iterator[FileIndex]:
        """Take the ledger's lock, and catch up with a process that held it first."""
        with self.index.ledger.lock():
            self._catch_up()
            yield self.index

    def _catch_up(self) -> None:
        if files.signature_at(self.path) != self.header.signature:
            self.header = read_header(self.path)

    @contextlib.contextmanager
    def locked_by_rank_zero(self) -> Iterator[FileIndex | None]:
        """`locked` for all ranks at once."""
        with contextlib.ExitStack() as stack:

            def lock() -> None:
                stack.enter_context(self.locked())

            self.on_rank_zero(lock)
            self._catch_up()
            yield self.found

    def refuse_stale(self) -> None:
        if self.found is not None:
            self.found.refuse_stale(self.record, self.path)

    def need_build(self, purpose: str) -> UnlearningError:
        return UnlearningError(
            f"{purpose} needs the model's code and the dataset, which {self.path.name} does not hold. Nothing was "
            "changed: pass `build`, a function that returns (trainer, model, data), or the run's --config."
        )
