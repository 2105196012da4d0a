"""Which model a DataModule answers for, and what happens to that model's checkpoints."""

import dataclasses
import weakref
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch
from lightning.pytorch import LightningModule, Trainer

from torch_unlearn.core.group import Group
from torch_unlearn.errors import UnlearningError
from torch_unlearn.lightning.blocking import block, unblock
from torch_unlearn.lightning.callback import find_callback
from torch_unlearn.lightning.probe import LinearProbe
from torch_unlearn.lightning.run import Run
from torch_unlearn.lightning.saving import is_ranked
from torch_unlearn.store import files
from torch_unlearn.store.catalogue import Catalogue, refuse_stale
from torch_unlearn.store.database import NAME
from torch_unlearn.store.erasure import LISTENERS
from torch_unlearn.store.ledger import Digests, Ledger
from torch_unlearn.store.record import KEY, Record

if TYPE_CHECKING:
    from torch_unlearn.lightning.datamodule import UnlearningDataModule


class Custody:
    """The run is that of the latest fit. Other models that were trained on the data are only watched.

    Attributes:
        observer: While set, it is shown every checkpoint in place of the disk.
    """

    def __init__(self, data: "UnlearningDataModule") -> None:
        self.data = data
        self.run: Run | None = None
        self.observer: Callable[[dict[str, Any]], None] | None = None
        self._earlier: Run | None = None
        self._catalogue: Catalogue | None = None
        self._watched: weakref.WeakKeyDictionary[LightningModule, Digests] = weakref.WeakKeyDictionary()
        LISTENERS.add(self)

    def catalogue(self, trainer: Trainer) -> Catalogue | None:
        """The DataModule stays with the ledger that it first used, whichever Trainer comes later."""
        if self._catalogue is None and trainer.is_global_zero:
            path = files.locate(self.data.ledger or Path(files.locate(trainer.default_root_dir), NAME)).resolve()
            self._catalogue = Catalogue(Ledger(path / NAME if path.is_dir() else path, self.data.name))
        return self._catalogue

    def adopt(self, trainer: Trainer, model: LightningModule, record: Record, catalogue: Catalogue | None) -> Run:
        """Answer for a model whose record comes from a checkpoint."""
        self._catalogue = catalogue
        self.run = Run(self.data, trainer, model, find_callback(trainer), catalogue, record)
        self.run.started = True
        return self.run

    def on_setup(self, trainer: Trainer, fitting: bool) -> None:
        model, run = trainer.lightning_module, self.run
        if not fitting:
            if run is None and isinstance(model, LinearProbe) and model.record is not None:
                self.adopt(trainer, model, model.record, self._home(trainer, model.record, model.loaded_from))
            return
        if run is None or not run.replaying:
            if (callback := find_callback(trainer)) is None:
                raise UnlearningError(
                    "UnlearningDataModule needs a core. Add SelectiveSampling() to the Trainer's callbacks."
                )
            new = Run(self.data, trainer, model, callback, None)
            new.prepare(run)
            new.group.on_all_ranks(lambda: setattr(new, "catalogue", self.catalogue(trainer)))
            self._earlier, self.run = run, new
        assert self.run is not None
        self.run.on_setup()

    def on_fit_start(self) -> None:
        assert self.run is not None
        self.run.on_fit_start()
        earlier, self._earlier = self._earlier, None
        if earlier is not None and earlier.record is not None:
            self._watch(earlier.model, earlier.record)
        self._watched.pop(self.run.model, None)
        unblock(self.run.model)

    def on_end(self) -> None:
        if self.run is not None:
            self.run.on_end()
            if not self.run.started:
                # The fit was refused before it trained, so the one before it still stands.
                self.run, self._earlier = self._earlier, None

    def _watch(self, model: LightningModule, record: Record) -> None:
        if self._catalogue is not None:
            self._watched[model] = self._catalogue.ledger.digests(record.manifest.ids, record.manifest.subjects)

    def on_erasure(self, ledger: Path) -> None:
        """Stop the models that hold an erased example. The run's own starts again when it has been mended."""
        run = self.run
        if self._catalogue is None or self._catalogue.ledger.path != ledger or run is None:
            return
        erased = self._catalogue.ledger.erased()
        for model, core in list(self._watched.items()):
            if erased.touches(core):
                reason = "This model was trained on an example that has since been erased. Use the latest model."
                block(model, reason, spare=run.model)
        if (
            run.record is not None
            and not run.fitting
            and erased.touches(self._catalogue.ledger.core(run.record.manifest))
        ):
            block(run.model, "This model holds an erased example. Call data.unlearn([]), or load a mended checkpoint.")

    def _home(self, trainer: Trainer, record: Record, path: Path | None) -> Catalogue | None:
        """The catalogue for a record: the one in use, else the one that its checkpoint belongs to."""
        if self._catalogue is None and self.data.ledger is None and trainer.is_global_zero and path is not None:
            found = Ledger.find(record, path)
            self._catalogue = None if found is None else Catalogue(found)
        return self.catalogue(trainer)

    def _run_of(self, trainer: Trainer) -> Run | None:
        return self.run if self.run is not None and self.run.model is trainer.lightning_module else None

    def save(self, trainer: Trainer, checkpoint: dict[str, Any], path: Path) -> None:
        checkpoint, run = self.data.without_own_state(checkpoint), self._run_of(trainer)
        if self.observer is not None:
            self.observer(checkpoint)
        elif run is None and trainer.lightning_module in self._watched:
            raise UnlearningError("This DataModule now answers for another model. Give each model its own DataModule.")
        elif run is None or run.catalogue is None:
            files.write(path, files.serialize(checkpoint))
        elif run.staging is not None:
            run.staging.save(checkpoint, path, run.current, is_ranked(trainer, path))
        else:
            run.check_usable()
            run.catalogue.save(path, checkpoint, run.current, is_ranked(trainer, path))

    def remove(self, trainer: Trainer, path: Path) -> None:
        if self.observer is None and (catalogue := self.catalogue(trainer)) is not None:
            catalogue.delete(path)

    def load(self, trainer: Trainer, path: Path, weights_only: bool) -> dict[str, Any]:
        checkpoint = files.load(path) if weights_only else torch.load(path, "cpu", weights_only=False)
        model, run, fitting = trainer.lightning_module, self._run_of(trainer), trainer.state.fn == "fit"
        if KEY not in checkpoint and run is None:
            return dict(checkpoint)
        record = Record.of(checkpoint, path)
        if record.probe != isinstance(model, LinearProbe):
            raise UnlearningError(
                f"{path} holds another kind of model than {type(model).__name__}. Load one that matches."
            )
        if run is not None and run.replaying:
            if run.catalogue is not None:
                refuse_stale(run.catalogue.ledger, record, path)
            return dict(checkpoint)
        catalogue = self._home(trainer, record, path)
        Group(trainer.world_size > 1).on_rank_zero(lambda: self._admit(checkpoint, record, path, run is not None))
        if run is not None:
            run.record = dataclasses.replace(record, resumed=record.resumed or fitting)
            if fitting and run.probe is None:
                run.check_can_retrain(self.data.source, record.manifest)
        elif self.run is None:
            self.adopt(trainer, model, record, catalogue)
        else:
            self._watch(model, record)
        return dict(checkpoint)

    def _admit(self, checkpoint: dict[str, Any], record: Record, path: Path, owned: bool) -> None:
        """Refuse a stale checkpoint, and one whose erasures this DataModule's ledger would not know."""
        assert self._catalogue is not None
        ledger, home = self._catalogue.ledger, Ledger.find(record, path)
        if owned and record.dataset != ledger.dataset:
            raise UnlearningError(
                f"{path} was trained on the dataset {record.dataset!r}, and this one is named {ledger.dataset!r}. "
                f"If they are the same, pass name={record.dataset!r} to the DataModule."
            )
        if home is not None:
            refuse_stale(home, record, path)
            if owned and home.path != ledger.path and home.erased():
                raise UnlearningError(
                    f"{path} belongs to the ledger {home.path}, whose erasures {ledger.path} does not know. "
                    f"Pass ledger={str(home.path)!r} to the DataModule."
                )
        if record.dataset == ledger.dataset:
            refuse_stale(ledger, record, path)
            with ledger.lock():
                self._catalogue.notice(path, checkpoint, record)
