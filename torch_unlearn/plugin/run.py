"""One fit of one model, and its retrainings."""

import dataclasses
import uuid
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from pathlib import Path
from typing import TYPE_CHECKING, Any

from lightning.pytorch import LightningModule, Trainer
from lightning.pytorch.trainer.states import TrainerStatus

from torch_unlearn.core.group import Group
from torch_unlearn.core.receipt import Receipt
from torch_unlearn.data.encoders import BuiltinEncoder
from torch_unlearn.data.seeding import isolated, remember_random_state, seed_all
from torch_unlearn.data.source import Source
from torch_unlearn.errors import UnlearningError
from torch_unlearn.plugin import preflight, repeat
from torch_unlearn.plugin.blocking import block, unblock
from torch_unlearn.plugin.probe import LinearProbe
from torch_unlearn.plugin.saving import Staging, dump, model_checkpoints
from torch_unlearn.plugin.selection import Selection, Selector, log
from torch_unlearn.plugin.snapshot import Snapshot
from torch_unlearn.store import stale
from torch_unlearn.store.catalogue import Catalogue, Entry
from torch_unlearn.store.erasure import Erasure, unfinished
from torch_unlearn.store.ledger import Erased
from torch_unlearn.store.probe_file import frozen_digest, shrink_head
from torch_unlearn.store.record import Manifest, Record, environment
from torch_unlearn.store.stale import Changes, Loaded

if TYPE_CHECKING:
    from torch_unlearn.plugin.callback import SelectiveSampling
    from torch_unlearn.plugin.datamodule import UnlearningDataModule

_TRAINED: weakref.WeakSet[LightningModule] = weakref.WeakSet()
_PENDING = "A request is pending, so this model may not be used. Call data.unlearn([]) to finish it."


class Run:
    """Under `ddp` every rank has one and takes every step, and only the first has a `catalogue`.

    Attributes:
        record: None until a core has been selected or loaded.
        replaying: Whether the fit in progress is a retraining.
        broken: Whether a retraining was begun and not finished.
        target: The checkpoint that the user named, which is replaced and never deleted.
    """

    def __init__(
        self,
        data: "UnlearningDataModule",
        trainer: Trainer,
        model: LightningModule,
        callback: "SelectiveSampling | None",
        catalogue: Catalogue | None,
        record: Record | None = None,
    ) -> None:
        self.data, self.trainer, self.model, self.callback = data, trainer, model, callback
        self.catalogue, self.record = catalogue, record
        self.group = Group(trainer.world_size > 1)
        self.probe = model if isinstance(model, LinearProbe) else None
        self.snapshot: Snapshot | None = None
        self.staging: Staging | None = None
        self.target: Path | None = None
        self.replaying = self.broken = self.started = False
        self._restore_random: Callable[[], None] | None = None

    @property
    def current(self) -> Record:
        if self.record is None:
            raise UnlearningError("No core has been selected yet. Call trainer.fit first, or use unlearn_checkpoint.")
        return self.record

    def _update(self, **changes: Any) -> None:
        self.record = dataclasses.replace(self.current, **changes)
        if self.probe is not None:
            self.probe.record = self.record

    def _seed(self) -> None:
        assert self.callback is not None
        seed_all((self.record.seed if self.record else self.callback.seed) + self.group.rank)

    def prepare(self, earlier: "Run | None" = None) -> None:
        """Check the run and, for a network, note how things stand before training."""
        assert self.callback is not None
        problems = []
        if self.probe is None:
            data = self.data
            pinned = (data, self.callback, data.train_dataset, data.val_dataset, data.test_dataset)
            known = earlier.snapshot if earlier is not None and earlier.model is self.model else None
            try:
                self.snapshot = Snapshot(self.trainer, self.model, pinned, known)
            except UnlearningError as error:
                problems.append(str(error))
        preflight.check(self.trainer, self.model, self.data, self.callback.encoder, problems)

    def on_setup(self) -> None:
        self._restore_random = self._restore_random or remember_random_state()
        self._seed()

    def on_fit_start(self) -> None:
        if self.replaying:
            repeat.check_fits(self.model, self.current, whole=True)
            repeat.rewind(self.model, self.current)
            if self.staging is not None:
                self.staging.start(self.trainer)
        elif self.probe is None:
            resumed = self.record is not None and self.record.resumed
            if self.model in _TRAINED and not resumed:
                preflight.refuse(
                    ["This model has already trained on the data. Make a new one, or resume with ckpt_path."]
                )
            self.select_once()
            if not resumed:
                self._update(**repeat.starting_point(self.model))
        else:
            self.select_once()
        if self.probe is None:
            self._update(conditions=repeat.conditions(self.trainer, self.data))
            _TRAINED.add(self.model)
        self.started = True
        self._seed()

    def on_end(self) -> None:
        if self._restore_random is not None:
            self._restore_random()
            self._restore_random = None

    def select_once(self) -> None:
        """Select at the last moment, when a checkpoint that brings its own core has had its chance."""
        if self.record is not None:
            return
        assert self.callback is not None
        selection = self._select(self.data.source, self.data.classes)
        run, dataset = self.group.lead(lambda: (uuid.uuid4().hex, self._catalogue.ledger.dataset))
        manifest = selection.manifest
        self.record = Record(
            manifest, run, dataset, self.probe is not None, self.callback.seed, len(manifest.ids), selection.layout
        )
        if self.probe is not None:
            self._fit_probe(selection)
        if self.catalogue is not None and (pending := self.catalogue.ledger.pending()):
            log.warning(
                f"{len(pending)} request(s) are pending. See: torch-unlearn status {self.catalogue.ledger.path}"
            )

    def _select(self, source: Source, classes: Any) -> Selection:
        if self.callback is None:
            raise UnlearningError("This Trainer has no SelectiveSampling callback to select with. Add it.")
        bar = self.trainer.progress_bar_callback
        encoder = self.callback.encoder if self.probe is None else self.probe.encoder
        selector = Selector(
            self.callback.sampler,
            BuiltinEncoder() if encoder is None else encoder,
            None if self.probe is None else self.probe.num_classes,
            self.trainer.strategy.root_device,
            self.group,
            self.catalogue.ledger if self.catalogue else None,
            self.data.worker_options(),
            progress=bar is not None and getattr(bar, "is_enabled", True),
        )
        return selector.select(source, classes, self.data.val_dataset if self.probe is None else None)

    def _fit_probe(self, selection: Selection) -> None:
        assert self.probe is not None
        manifest, device = selection.manifest, self.probe.head.device
        rows, labels = selection.rows.to(device), manifest.labels.to(device, copy=True)
        classes = self.probe.num_classes or selection.num_classes
        self.probe.head.fit_core(rows, labels, manifest.ids, manifest.sampler, classes)
        self._update(conditions=environment(device), frozen=frozen_digest(self.probe.state_dict()))

    @property
    def _catalogue(self) -> Catalogue:
        assert self.catalogue is not None
        return self.catalogue

    def check_usable(self) -> None:
        if self.broken and not self.replaying:
            raise UnlearningError(_PENDING)
        if (
            self.record is not None
            and self.probe is not None
            and self.probe.head.queried_ids != self.record.manifest.ids
        ):
            raise UnlearningError(
                "The probe's head was changed behind the ledger's back, by load_state_dict or head.unlearn. "
                "Call data.reselect(), or load a checkpoint with ckpt_path."
            )
        if self.record is not None and self.catalogue is not None:
            self.catalogue.ledger.refuse_stale(self.record.manifest, "The model", "Call data.unlearn([]) to mend it.")

    @contextmanager
    def _exclusive(self) -> Iterator[None]:
        if (
            self.trainer.state.status == TrainerStatus.RUNNING
            and self.trainer.state.fn == "fit"
            and self._restore_random
        ):
            raise UnlearningError("The Trainer is in the middle of a fit. Send the request when it has returned.")
        with self.catalogue.ledger.lock() if self.catalogue else nullcontext():
            yield

    def unlearn(self, indices: Any, ids: Any, subjects: Any, purge: bool) -> Receipt:
        record, checked = self.current, list[Erasure]()

        def check() -> list[bool] | None:
            entries = self._catalogue.sweep()
            checked.append(Erasure(self._catalogue, record, self.data.source.roster, entries, indices, ids, subjects))
            return checked[0].keep if checked[0].stale or self.broken else None

        with self._exclusive():
            keep = self.group.lead(check)
            return self.carry_out(checked, keep, purge)

    def carry_out(self, checked: list[Erasure], keep: list[bool] | None, purge: bool) -> Receipt:
        """Accept a checked request and see it through. `keep` is None if the model is untouched.

        `checked` holds the request on the first rank, and nothing on the others.
        """
        changes, before = Changes(), self.current.manifest
        if keep is not None:
            manifest = self.catalogue.ledger.shrink(before, keep) if self.catalogue else before.keeping(keep)
            if self.probe is None:
                self.check_can_retrain(self.data.source, manifest)
        self.group.lead(lambda: checked[0].accept())
        with unfinished():
            if keep is not None and self.probe is not None:
                changes.copies = shrink_head(self.probe.head, manifest.ids)
                self._update(manifest=manifest, conditions=environment(self.probe.head.device))
                self.trainer._logger_connector.reset_metrics()
            elif keep is not None:
                changes.copies = before.copies(keep)
                self._retrain(changes, manifest=manifest)
            receipt = self.group.lead(lambda: checked[0].finish(self._successor, changes, purge, {}))
        receipt.retrained |= keep is not None
        return receipt

    def check_can_retrain(self, source: Source, manifest: Manifest | None) -> None:
        if self.snapshot is None:
            raise UnlearningError(
                "This model was loaded, not trained here, so it cannot be retrained in place. Nothing was changed: "
                "call unlearn_checkpoint(path, build=...) and load the result."
            )
        if manifest is not None:
            self.group.lead(lambda: source.check_core(manifest))

    def reselect(self, source: Source) -> list[str]:
        """Take a new core from `source`, which becomes the DataModule's, and return the files that changed."""
        record, changes = self.current, Changes()
        with self._exclusive():
            if self.probe is None:
                self.check_can_retrain(source, None)
            if source.roster.positional and record.layout is None:
                raise UnlearningError("The run has ids of its own and this dataset has none. Pass it the same `ids`.")
            if source.roster.subjects is None and record.manifest.subjects is not None:
                raise UnlearningError("The run has subjects and this dataset has none. Pass it `subjects` too.")
            self.group.lead(lambda: self._catalogue.sweep() and None)
            selection = self._select(source, record.manifest.classes)
            self.data.source = source
            fields = {
                "manifest": selection.manifest,
                "selected": len(selection.manifest.ids),
                "layout": selection.layout,
            }
            if self.probe is None:
                self._retrain(changes, **fields)
            else:
                self._update(**fields)
                self._fit_probe(selection)
                self.group.lead(lambda: self._supersede(self._own_files(), set(), changes))
            self.group.lead(lambda: self._close_reselection(source, changes))
        return changes.replaced + changes.deleted

    def _close_reselection(self, source: Source, changes: Changes) -> None:
        ledger = self._catalogue.ledger
        with ledger.transaction() as db:
            ledger.log(db, "reselect", Erased(), {"core": self.current.selected}, None, done=True)
        Erasure(self._catalogue, self.current, source.roster, self._catalogue.sweep()).finish(
            self._successor, changes, False, {}
        )

    def replay(self, before_fit: Callable[[], None] = lambda: None) -> None:
        """Train from the starting point on the record's core."""
        assert self.snapshot is not None
        self.snapshot.restore()
        self.data.guard(self.trainer)
        self.trainer.ckpt_path = None
        repeat.rewind(self.model, self.current)
        before_fit()
        self.replaying = True
        try:
            with isolated():
                if self.current.manifest.ids:
                    self.trainer.fit(self.model, datamodule=self.data)
                else:
                    self.trainer.strategy.connect(self.model)
                    self.model.trainer, self.trainer.state.status = self.trainer, TrainerStatus.FINISHED
                    self.model.configure_model()
                    repeat.rewind(self.model, self.current)
        finally:
            self.replaying = False

    def _retrain(self, changes: Changes, **fields: Any) -> None:
        before, self.broken = self.current, True
        staging = self.staging = Staging(before.run, self.catalogue)
        had = [(saver.best_model_path, saver.last_model_path) for saver in model_checkpoints(self.trainer)]

        def keep_places() -> None:
            savers = model_checkpoints(self.trainer)
            # A Trainer from `build` would start a new version folder, away from the run's checkpoints.
            taken = {Path(saver.dirpath) for saver in savers if saver.dirpath}
            folders = [e.path.parent for e in staging.old if self.target and e.ranked and e.path.parent not in taken]
            for saver, paths in zip(savers, had, strict=False):
                saver.dirpath = saver.dirpath or next(map(str, folders), None)
                if not self.current.manifest.ids:
                    # Nothing will be trained or saved, so the old files are replaced where they are.
                    saver.best_model_path, saver.last_model_path = paths

        unblock(self.model)
        try:
            self._update(**fields, resumed=False)
            self.replay(keep_places)
            new = staging.commit(self.trainer, self.group.lead)
            self.staging = None
            changes.replaced += sorted(map(str, new))
            self.group.lead(lambda: self._supersede([e for e in staging.old if e.path not in new], new, changes))
        except BaseException:
            staging.discard()
            self.record, self.staging = before, None
            block(self.model, _PENDING)
            raise
        self.broken = False

    def _own_files(self) -> list[Entry]:
        return [entry for entry in self._catalogue.entries() if entry.run == self.current.run]

    def _supersede(self, old: list[Entry], new: set[Path], changes: Changes) -> None:
        ranked_anew = any(entry.ranked and entry.path in new for entry in self._own_files())

        def spare(entry: Entry) -> bool:
            return entry.ranked and ranked_anew and entry.path != self.target

        stale.supersede(self._catalogue, old, self._successor, spare, changes)

    def _successor(self, entry: Entry) -> Loaded:
        best = next((s.best_model_path for s in model_checkpoints(self.trainer) if s.monitor and s.best_model_path), "")
        if entry.ranked and best and self.probe is None and Path(best) != entry.path:
            return stale.open_checkpoint(Path(best))
        return self.data.without_own_state(dump(self.trainer, entry.weights_only)), self.current
