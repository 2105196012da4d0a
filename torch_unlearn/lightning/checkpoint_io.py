"""Every checkpoint that a Trainer saves or loads passes through here."""

import os
from pathlib import Path
from typing import Any, Protocol

import torch
from lightning.pytorch import LightningModule, Trainer

from torch_unlearn.core.group import Group
from torch_unlearn.errors import UnlearningError
from torch_unlearn.files import checkpoints, disk, tracking
from torch_unlearn.files.project import find_ledger, lost
from torch_unlearn.files.record import KEY, RunRecord
from torch_unlearn.files.search import locked_search
from torch_unlearn.files.walk import Walk
from torch_unlearn.ledger.ledger import Ledger
from torch_unlearn.lightning.blocking import is_watched, watch
from torch_unlearn.lightning.probe import LinearProbe
from torch_unlearn.lightning.run import Run, State
from torch_unlearn.lightning.saving import TrackedIO, without_data


class Owner(Protocol):
    """The DataModule, as far as its checkpoints need it."""

    latest_run: Run | None
    found_ledger: Ledger | None
    ledger: str | Path | None

    def adopt(self, trainer: Trainer, model: LightningModule, record: RunRecord) -> Run: ...


class GuardedIO(TrackedIO):
    """Saves durably, tracks what it saves, and refuses to load what is stale. Lightning's own does none of that."""

    def __init__(self, trainer: Trainer, owner: Owner) -> None:
        self.trainer, self.owner = trainer, owner

    def __deepcopy__(self, memo: dict[int, Any]) -> "GuardedIO":
        return self

    def _run(self) -> Run | None:
        run = self.owner.latest_run
        return run if run is not None and run.model is self.trainer.lightning_module else None

    def save_checkpoint(self, checkpoint: dict[str, Any], path: Any, storage_options: Any = None) -> None:
        checkpoint, place = without_data(self.trainer, checkpoint), disk.locate(path)
        if (run := self._run()) is not None:
            run.save(checkpoint, place, self.trainer)
        elif is_watched(self.trainer.lightning_module):
            raise UnlearningError("This DataModule now answers for another model. Give each model its own DataModule.")
        else:
            disk.write(place, checkpoints.serialize(checkpoint))

    def remove_checkpoint(self, path: Any) -> None:
        run = self._run()
        if run is not None and not run.writes:
            return
        if (ledger := self.owner.found_ledger) is not None:
            with ledger.lock():
                tracking.delete(ledger, disk.locate(path))
        elif self.trainer.is_global_zero:
            disk.remove(disk.locate(path))

    def load_checkpoint(self, path: Any, map_location: Any = None, weights_only: bool | None = None) -> dict[str, Any]:
        path, run, model = disk.locate(path).resolve(), self._run(), self.trainer.lightning_module
        is_retraining = run is not None and run.state is State.RETRAINING
        if is_retraining and not disk.staging_folder(path):
            raise UnlearningError(
                f"The retraining tried to load {path}, and must start from the initial weights alone. "
                "Load no checkpoint in a hook."
            )
        checkpoint = (
            checkpoints.load(path) if weights_only is not False else torch.load(path, "cpu", weights_only=False)
        )
        if is_retraining or (KEY not in checkpoint and run is None):
            return dict(checkpoint)
        record = RunRecord.of(checkpoint, path)
        if record.probe != isinstance(model, LinearProbe):
            raise UnlearningError(
                f"{path} holds another kind of model than {type(model).__name__}. Load one that matches."
            )
        Group(self.trainer.world_size > 1).on_rank_zero(lambda: self._admit(record, path, run))
        if run is not None and run.state is State.STARTING:
            run.resume(record)
        elif run is not None and not run.is_busy:
            run.take(record)
        elif self.owner.latest_run is None:
            self.owner.adopt(self.trainer, model, record)
        elif run is None:
            watch(model, self.owner.found_ledger, record)
        return dict(checkpoint)

    def join_ledger(self, record: RunRecord, path: Path) -> Ledger | None:
        """A checkpoint's ledger, which the DataModule takes unless it has one. It may be missing."""
        owner = self.owner
        if self.trainer.is_global_zero:
            chosen = owner.found_ledger.path if owner.found_ledger else owner.ledger
            if chosen is not None and not Path(chosen).expanduser().exists():
                return None
            if (ledger := find_ledger(record.ledger, path, chosen)) is not None:
                owner.found_ledger = owner.found_ledger or ledger
        return owner.found_ledger

    def _admit(self, record: RunRecord, path: Path, run: Run | None) -> None:
        """Refuse a stale checkpoint, and track any other."""
        if (ledger := self.join_ledger(record, path)) is None:
            if run is not None:
                raise lost(record.ledger, path)
            return
        tracking.refuse_stale(ledger, record, path)
        if os.access(ledger.path, os.W_OK):
            with locked_search(ledger, path, Walk()):
                pass
