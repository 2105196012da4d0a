"""One fit of one model, and its retrainings."""

import dataclasses
import uuid
import weakref
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from lightning.pytorch import LightningModule, Trainer
from lightning.pytorch.trainer.states import TrainerStatus

from torch_unlearn.core.group import Group
from torch_unlearn.data.encoders import BuiltinEncoder
from torch_unlearn.data.seeding import isolated, remember_random_state, seed_all
from torch_unlearn.data.source import Source
from torch_unlearn.errors import UnlearningError
from torch_unlearn.lightning import preflight, repeat
from torch_unlearn.lightning.networks import ImageClassifier
from torch_unlearn.lightning.probe import LinearProbe
from torch_unlearn.lightning.saving import Staging
from torch_unlearn.lightning.selection import Selection, Selector, log
from torch_unlearn.lightning.snapshot import Snapshot
from torch_unlearn.store.catalogue import Catalogue
from torch_unlearn.store.probe_file import frozen_digest
from torch_unlearn.store.record import Manifest, Record, environment

if TYPE_CHECKING:
    from torch_unlearn.lightning.callback import SelectiveSampling
    from torch_unlearn.lightning.datamodule import UnlearningDataModule

_TRAINED: weakref.WeakSet[LightningModule] = weakref.WeakSet()
PENDING = "A request is pending, so this model may not be used. Call data.unlearn([]) to finish it."


class Run:
    """Under `ddp` every rank has one and takes every step, and only the first has a `catalogue`.

    Attributes:
        record: None until a core has been selected or loaded.
        replaying: Whether the fit in progress is a retraining.
        broken: Whether a retraining was begun and not finished.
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
        self.replaying = self.broken = self.started = False
        self._restore_random: Callable[[], None] | None = None

    @property
    def current(self) -> Record:
        if self.record is None:
            raise UnlearningError("No core has been selected yet. Call trainer.fit first, or use unlearn_checkpoint.")
        return self.record

    def update(self, **changes: Any) -> None:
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
            datasets = data.train_dataset, data.val_dataset, data.test_dataset
            pinned = (data, self.callback, *datasets)
            known = earlier.snapshot if earlier is not None and earlier.model is self.model else None
            try:
                self.snapshot = Snapshot(self.trainer, self.model, pinned, known)
            except UnlearningError as error:
                problems.append(str(error))
        preflight.check(self.trainer, self.model, self.data, self.callback.encoder, problems)

    @property
    def fitting(self) -> bool:
        return self._restore_random is not None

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
                self.update(**repeat.starting_point(self.model))
        else:
            self.select_once()
        if self.probe is None:
            self.update(conditions=repeat.conditions(self.trainer, self.data))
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
        selection = self.select(self.data.source, self.data.classes)
        run, dataset = self.group.on_rank_zero(lambda: (uuid.uuid4().hex, self.own_catalogue.ledger.dataset))
        manifest = selection.manifest
        self.record = Record(
            manifest, run, dataset, self.probe is not None, self.callback.seed, len(manifest.ids), selection.layout
        )
        if self.probe is not None:
            self.fit_probe(selection)
        if self.catalogue is not None and (pending := self.catalogue.ledger.pending()):
            log.warning(
                f"{len(pending)} request(s) are pending. See: torch-unlearn status {self.catalogue.ledger.path}"
            )

    def select(self, source: Source, classes: Any) -> Selection:
        if self.callback is None:
            raise UnlearningError("This Trainer has no SelectiveSampling callback to select with. Add it.")
        bar = self.trainer.progress_bar_callback
        encoder = self.callback.encoder if self.probe is None else self.probe.encoder
        selector = Selector(
            self.callback.sampler,
            BuiltinEncoder() if encoder is None else encoder,
            self.model.num_classes if isinstance(self.model, LinearProbe | ImageClassifier) else None,
            self.trainer.strategy.root_device,
            self.group,
            self.catalogue.ledger if self.catalogue else None,
            self.data.named,
            self.data.worker_options(),
            progress=bar is not None and getattr(bar, "is_enabled", True),
        )
        return selector.select(source, classes, self.data.val_dataset if self.probe is None else None)

    def fit_probe(self, selection: Selection) -> None:
        assert self.probe is not None
        manifest, device = selection.manifest, self.probe.head.device
        rows, labels = selection.rows.to(device), manifest.labels.to(device, copy=True)
        classes = self.probe.num_classes or selection.num_classes
        self.probe.head.fit_core(rows, labels, manifest.ids, manifest.sampler, classes)
        self.solve_probe()
        self.update(frozen=frozen_digest(self.probe.state_dict()))

    def solve_probe(self) -> None:
        """Solve on the Trainer's device. Between calls Lightning keeps a model on the CPU, which rounds otherwise."""
        assert self.probe is not None
        head, home, device = self.probe.head, self.probe.head.device, self.trainer.strategy.root_device
        if {home.type, device.type} != {"cpu"}:
            # The state holds the weights, and once solved they move with the head.
            head.to(device).state_dict()
            head.to(home)
        self.update(conditions=environment(device))

    @property
    def own_catalogue(self) -> Catalogue:
        """The catalogue, for code that runs on the first rank."""
        if self.catalogue is None:
            raise UnlearningError(
                "This DataModule was used for a verification, and answers for no run. Make a new one."
            )
        return self.catalogue

    def check_usable(self) -> None:
        if self.broken and not self.replaying:
            raise UnlearningError(PENDING)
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

    def check_can_retrain(self, source: Source, manifest: Manifest | None) -> None:
        if self.snapshot is None:
            raise UnlearningError(
                "This model was loaded, not trained here, so it cannot be retrained in place. Nothing was changed: "
                "call unlearn_checkpoint(path, build=...) and load the result."
            )
        if manifest is not None:
            self.group.on_rank_zero(lambda: source.check_core(manifest))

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
