"""Opening a checkpoint or a project with its ledger. It needs no torch."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from torch_unlearn.errors import UnlearningError
from torch_unlearn.files import disk, tracking
from torch_unlearn.files.headers import Header, read_header
from torch_unlearn.files.project import find_ledger, ledger_of_folder, lost
from torch_unlearn.files.record import RunRecord
from torch_unlearn.ledger import index
from torch_unlearn.ledger.ledger import Ledger
from torch_unlearn.ledger.sqlite import ledger_id
from torch_unlearn.places import PathLike, is_server
from torch_unlearn.requests.driver import here

# Returns a Trainer, a LightningModule and an UnlearningDataModule.
Build = Callable[[], tuple[Any, Any, Any]]


@dataclass
class Opened:
    """The header of a checkpoint or an export, or none for a project's folder, and the ledger if that was found.

    Attributes:
        on_rank_zero: Under `ddp`, runs work on the first rank, which alone has the ledger, and shares the result.
    """

    path: Path
    header: Header
    found: Ledger | None
    on_rank_zero: Callable[[Callable[[], Any]], Any] = here

    @classmethod
    def at(cls, path: PathLike, ledger: PathLike | None) -> "Opened":
        """A checkpoint."""
        opened = cls(place := disk.locate(path).resolve(), read_header(place), None)
        opened.found = find_ledger(opened.record.ledger, place, ledger)
        return opened

    @classmethod
    def anything(cls, path: PathLike, ledger: PathLike | None) -> "Opened":
        """A checkpoint, an export, a folder or a ledger. A checkpoint that is gone stands for its project."""
        if is_server(path):
            return cls.anything(".", ledger or path)
        place = disk.locate(path).resolve()
        if place.is_dir() or ledger_id(place):
            folder = place if place.is_dir() else place.parent
            return cls(folder, Header(), ledger_of_folder(folder, ledger or (None if place.is_dir() else place)))
        if not place.exists() and place.parent.is_dir():
            gone = cls.anything(place.parent, ledger)
            if index.ever_at(gone.ledger, place):
                return gone
        header = read_header(place)
        if header.ledger is None:
            # An export of format 1 names no ledger. One that tracks it knows it by its signature.
            return cls(place, header, ledger_of_folder(place.parent, ledger))
        return cls(place, header, find_ledger(header.ledger, place, ledger))

    def of_run_in(self, root: PathLike) -> "Opened":
        """The latest checkpoint of this project's newest run with that root folder."""
        roots = [run for run, folder in index.roots(self.ledger).items() if folder == disk.locate(root).resolve()]
        files = [file for file in index.tracked(self.ledger, [index.PROBE, index.NETWORK]) if file.run in roots]
        if not (files := [file for file in files if file.path.is_file()]):
            raise UnlearningError(f"No run of {self.path} has a checkpoint, and {root} as its root folder.")
        latest = max(files, key=lambda file: (roots.index(file.run), file.generation, not file.is_top_k))
        return Opened.at(latest.path, self.ledger.path)

    @property
    def record(self) -> RunRecord:
        if self.header.record is None:
            raise UnlearningError(
                f"{self.path} is no checkpoint. Pass the path of one, which `torch-unlearn status` lists."
            )
        return self.header.record

    @property
    def ledger(self) -> Ledger:
        """The ledger, for work that cannot do without it."""
        if self.found is None:
            assert self.header.ledger is not None
            raise lost(self.header.ledger, self.path)
        return self.found

    def refuse_stale(self) -> None:
        if self.found is not None:
            tracking.refuse_stale(self.found, self.record, self.path)

    def need_build(self, purpose: str) -> UnlearningError:
        return UnlearningError(
            f"{purpose} needs the model's code and the dataset, which {self.path.name} does not hold. Nothing was "
            "changed: pass `build`, a function that returns (trainer, model, data), or the run's --config."
        )
