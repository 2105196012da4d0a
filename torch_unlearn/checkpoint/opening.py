"""Opening a checkpoint with its ledger and, where the user gives `build`, with its run."""

import os
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from torch_unlearn.errors import UnlearningError
from torch_unlearn.store import files
from torch_unlearn.store.catalogue import Catalogue, refuse_stale
from torch_unlearn.store.database import NAME
from torch_unlearn.store.ledger import Ledger
from torch_unlearn.store.record import Record
from torch_unlearn.store.stale import open_checkpoint

if TYPE_CHECKING:
    from torch_unlearn.lightning.run import Run

PathLike = str | os.PathLike[str]
Build = Callable[[], tuple[Any, Any, Any]]


@dataclass
class Opened:
    path: Path
    signature: str | None
    checkpoint: dict[str, Any]
    record: Record
    ledger: Ledger | None

    @classmethod
    def at(cls, path: PathLike, ledger: PathLike | None) -> "Opened":
        """Read a checkpoint and find its ledger. Nothing is written."""
        path = files.locate(path).resolve()
        signature = files.signature_at(path) if os.access(path, os.R_OK) else None
        checkpoint, record = open_checkpoint(path)
        if ledger is None:
            return cls(path, signature, checkpoint, record, Ledger.find(record, path))
        place = files.locate(ledger).resolve()
        place = place / NAME if place.is_dir() else place
        if not place.is_file():
            raise UnlearningError(f"There is no ledger at {place}. Check the path.")
        return cls(path, signature, checkpoint, record, Ledger(place, record.dataset))

    def catalogue(self) -> Catalogue:
        """A checkpoint that has lost its ledger gets a new one beside it."""
        self.ledger = self.ledger or Ledger(self.path.parent / NAME, self.record.dataset)
        return Catalogue(self.ledger)

    def refresh(self) -> None:
        """Catch up with a process that held the lock first."""
        if (signature := files.signature_at(self.path)) != self.signature:
            self.signature, (self.checkpoint, self.record) = signature, open_checkpoint(self.path)

    def refuse_stale(self) -> None:
        if self.ledger is not None:
            refuse_stale(self.ledger, self.record, self.path)

    def need_build(self, purpose: str) -> UnlearningError:
        return UnlearningError(
            f"{purpose} needs the model's code and the dataset, which {self.path.name} does not hold. Nothing was "
            "changed: pass `build`, a function that returns (trainer, model, data), or the run's --config."
        )


def call_build(build: Build) -> tuple[Any, Any, Any]:
    from lightning.pytorch import LightningModule, Trainer

    from torch_unlearn.data.seeding import isolated
    from torch_unlearn.lightning.datamodule import UnlearningDataModule

    if not callable(build):
        raise UnlearningError("`build` must be the function itself, not what it returns. Leave out the parentheses.")
    with isolated():
        built = build()
    kinds = (Trainer, LightningModule, UnlearningDataModule)
    if not (isinstance(built, tuple | list) and len(built) == 3 and all(map(isinstance, built, kinds))):
        raise UnlearningError(
            f"`build` must return a Trainer, a LightningModule and an UnlearningDataModule, not {built!r:.200}."
        )
    return built[0], built[1], built[2]


def build_throwaway(build: Build) -> tuple[Any, Any, Any]:
    """New objects for fits that are thrown away, with their logging turned off."""
    from torch_unlearn.lightning.saving import silence

    trainer, model, data = call_build(build)
    if data.custody.run is not None:
        raise UnlearningError(
            "`build` returned a DataModule that is already in use, and its model would be trained over. "
            "Have `build` make a new Trainer, model and DataModule."
        )
    silence(trainer)
    return trainer, model, data


def restore_run(opened: Opened, built: tuple[Any, Any, Any], catalogue: Catalogue | None) -> "Run":
    """The checkpoint's run, ready to be trained again with the objects that `build` gave."""
    from torch_unlearn.lightning import repeat
    from torch_unlearn.lightning.probe import LinearProbe

    (trainer, model, data), record = built, opened.record
    if trainer.world_size > 1:
        raise UnlearningError("A checkpoint is retrained in one process. Have `build` return a Trainer with devices=1.")
    if record.probe != isinstance(model, LinearProbe):
        raise UnlearningError(
            f"{opened.path} holds another kind of model than the {type(model).__name__} from `build`."
        )
    if data.custody.run is not None and data.custody.run.snapshot is not None and data.custody.run.trainer is trainer:
        data.custody.run.snapshot.restore()
    run: Run = data.custody.adopt(trainer, model, record, catalogue)
    if run.callback is None:
        raise UnlearningError("The Trainer from `build` has no SelectiveSampling callback. Add the run's.")
    if record.probe:
        try:
            model.load_state_dict(opened.checkpoint["state_dict"])
        except RuntimeError as error:
            raise UnlearningError(f"The probe from `build` does not match {opened.path}: {error}") from error
        model.record, model.trainer = record, trainer
        trainer.strategy.connect(model)
    else:
        repeat.check_fits(model, record, whole=False)
    run.prepare()
    return run
