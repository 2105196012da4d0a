"""One fit of one model, and all that happens to that model afterwards."""

import contextlib
import dataclasses
from collections.abc import Callable, Iterator, Sequence
from enum import Enum
from functools import partial
from pathlib import Path
from typing import Any

from lightning.pytorch import LightningModule, Trainer

from torch_unlearn.core.group import Group
from torch_unlearn.data.seeding import remember_random_state, seed_all
from torch_unlearn.data.source import Source
from torch_unlearn.errors import UnlearningError
from torch_unlearn.files import checkpoints, disk, tracking
from torch_unlearn.files.checkpoints import Model
from torch_unlearn.files.record import RunRecord
from torch_unlearn.files.tensors import note_weights
from torch_unlearn.ledger import index
from torch_unlearn.lightning import _compat, observing, preflight, repeatable
from torch_unlearn.lightning.blocking import block, block_if_stale, unblock, watch
from torch_unlearn.lightning.datasets import Datasets
from torch_unlearn.lightning.fit import NetworkFit
from torch_unlearn.lightning.learner import NetworkLearner
from torch_unlearn.lightning.probe import LinearProbe
from torch_unlearn.lightning.sampling import sampling_of
from torch_unlearn.lightning.saving import TrackedIO, dump, is_top_k
from torch_unlearn.lightning.selection import log, select_core
from torch_unlearn.lightning.serving import restore_copy
from torch_unlearn.lightning.snapshot import Snapshot
from torch_unlearn.lightning.starting import Start, take_snapshot
from torch_unlearn.requests.driver import Driver
from torch_unlearn.requests.plan import Means
from torch_unlearn.requests.probe import ProbeLearner
from torch_unlearn.requests.protocols import NewCore

_PENDING = "A request is pending, so this model may not be used. Call data.unlearn([]) to finish it."


class State(Enum):
    STARTING = "the first fit has not taken a step"
    FITTING = "the first fit is training"
    READY = "the model is what its record says"
    RETRAINING = "a request, a verification or an audit is at work"
    PENDING = "a retraining was begun and not finished"


class Run:
    """A Trainer, a learner and a ledger. Under `ddp` every rank has one, and only the first reaches the ledger.

    Attributes:
        learner: None until a core has been selected or loaded.
        writes: Whether the run may write files. That of a verification or an audit may not.
    """

    def __init__(self, data: Datasets, trainer: Trainer, model: LightningModule, writes: bool = True) -> None:
        self.data, self.trainer, self.model, self.writes = data, trainer, model, writes
        self.group, self.folder = Group(trainer.world_size > 1), Path.cwd()
        self.state = State.READY
        self.learner: ProbeLearner | NetworkLearner | None = None
        self.snapshot: Snapshot | None = None
        self._start: Start | None = None
        self._fit: NetworkFit | None = None
        self._loader: Any = None
        self._usable: dict[Source, Sequence[int]] = {}
        self._restore_random: Callable[[], None] = lambda: None

    @property
    def own_learner(self) -> ProbeLearner | NetworkLearner:
        if self.learner is None:
            raise UnlearningError("No core has been selected yet. Call trainer.fit first, or use unlearn_checkpoint.")
        return self.learner

    @property
    def current(self) -> RunRecord:
        """The record of the model."""
        return self.own_learner.record

    @property
    def is_busy(self) -> bool:
        return self.state in (State.STARTING, State.FITTING, State.RETRAINING)

    def prepare(self, guard: TrackedIO) -> None:
        """Refuse a set-up that could not forget, and note how things stand before training."""
        self.snapshot = take_snapshot(self.trainer, self.model, self.data, guard, self.writes)

    def start(self) -> None:
        """Begin a first fit."""
        self._start, self.state = Start(self.model, self.data), State.STARTING

    def take(self, record: RunRecord) -> None:
        """Make the model that of a record."""
        model = self.model
        if isinstance(model, LinearProbe):
            self.learner = ProbeLearner(model.head, record, self._dump_probe, self.trainer.strategy.root_device)
        else:
            self.learner = NetworkLearner(self.trainer, model, self.data, record, self.snapshot)
        self._settle(self.state if self.is_busy else State.READY)

    def _dump_probe(self) -> dict[str, Any]:
        _compat.clear_metrics(self.trainer)
        return dump(self.trainer, self.model)

    def _settle(self, state: State) -> None:
        self.state = state
        if isinstance(self.model, LinearProbe):
            self.model.record = self.current
        elif self.snapshot is not None and not self.is_busy:
            self.snapshot.stay_with(self.model)
        watch(self.model, self.data.found_ledger, None if self.is_busy or not self.writes else self.current)

    def resume(self, record: RunRecord) -> None:
        """Go on with the run of a checkpoint, as its next generation."""
        if self.learner is not None or self._start is None:
            if self.current.core_key != record.core_key:
                raise UnlearningError("The checkpoint has another core than the fit has begun with. Start it again.")
            return
        self._start.is_resumed = True
        if self.snapshot is not None:
            self.snapshot.go_back(self.model)
        self.take(record)
        self.own_learner.check(record)
        root = disk.locate(self.trainer.default_root_dir)
        generation = self.group.on_rank_zero(
            lambda: index.next_generation(self.data.own_ledger, record.run, root, record.generation)
        )
        self.own_learner.record = dataclasses.replace(record, generation=generation)

    def read_core(self) -> RunRecord:
        """The record, for a user's code. A model that asks while it is set up may build on the answer."""
        if self._start is not None:
            self._start.reads_core = True
        return self.select_once()

    def select_once(self) -> RunRecord:
        """The record. A starting fit gets it when it is first needed: from its checkpoint, or else by selecting."""
        if self.learner is None and self._start is not None:
            if path := _compat.resume_path(self.trainer):
                self.trainer.strategy.checkpoint_io.load_checkpoint(path)
            else:
                self._select(self._start)
        return self.current

    def _select(self, start: Start) -> None:
        data = self.data
        self.group.on_all_ranks(lambda: data.open_ledger(self.trainer))
        new = select_core(data, self.trainer, self.model, data.source, None, start.constants())
        record, keep = self.group.on_rank_zero(new.enter)
        self.take(record)
        if isinstance(self.learner, ProbeLearner):
            self.learner.refit(record, new.rows.keeping(keep))
            if data.found_ledger is not None:
                note_weights(data.found_ledger, record, self.learner.head.state_dict().values())
            self._settle(self.state)
        if data.found_ledger is not None and (pending := data.found_ledger.pending()):
            log.warning(f"{len(pending)} request(s) are pending. See: torch-unlearn status {data.found_ledger.path}")

    def select_again(self, training_set: tuple[Any, Any, Any], record: RunRecord, drop_missing: bool) -> NewCore:
        """A new core from a dataset with its ids and subjects, which becomes the DataModule's when it takes effect."""
        data = self.data
        source, held_out = data.read_sources(*training_set)
        if source.dataset_ids.positional and not record.positional:
            raise UnlearningError("The run has ids of its own and this dataset has none. Pass it the same `ids`.")
        if source.dataset_ids.subjects is None and record.manifest.subjects is not None:
            raise UnlearningError("The run has subjects and this dataset has none. Pass it `subjects` too.")

        def take_effect() -> None:
            data.training_set, data.source, data.held_out = training_set, source, held_out

        return select_core(data, self.trainer, self.model, source, record, {}, drop_missing)._replace(
            take_effect=take_effect
        )

    def train_loader(self) -> Any:
        record = self.select_once()
        # A probe is solved at selection. One empty step lets the Trainer validate and save as usual.
        loader = range(1) if record.probe else self.data.core_loader(record, self.group, self.trainer.current_epoch)
        self._loader = loader if self.is_busy else None
        return loader

    def usable(self, source: Source) -> Sequence[int]:
        """The indices of a held-out set that are not erased."""
        record = self.select_once()
        if source not in self._usable or not self.is_busy:
            self._usable[source] = self.group.on_rank_zero(lambda: self.data.survivors(source, record, self.writes))
        return self._usable[source]

    def _seed(self) -> None:
        seed_all((self.current.seed if self.learner else sampling_of(self.trainer).seed) + self.group.rank)

    def on_setup(self) -> None:
        self._restore_random, self._usable = remember_random_state(), {}
        self._seed()

    def on_fit_start(self) -> None:
        record, learner = self.select_once(), self.learner
        start, self._start = self._start, None
        if isinstance(learner, NetworkLearner):
            if start is not None:
                learner.record = start.complete(record)
            elif not record.reads_core:
                repeatable.check_fits(repeatable.shapes_of(self.model), record, whole=True)
                repeatable.rewind(self.model, record)
            self._fit = NetworkFit(learner, is_resumed=start is not None and start.is_resumed)
            self._fit.on_start(self.usable)
        unblock(self.model)
        self._seed()

    def on_train_start(self) -> None:
        # Lightning does not announce an epoch that is resumed in its middle.
        self.check_epoch()
        if self._fit is not None:
            self._fit.on_train_start()

    def check_epoch(self) -> None:
        preflight.refuse(observing.of_training_loader(self.trainer.train_dataloader, self._loader))
        if self._fit is not None:
            self._fit.note_weights()
        # Another process may have erased a core example since the last epoch.
        self.group.on_all_ranks(self.check_usable)

    def on_step_start(self) -> None:
        if self._fit is not None:
            self._fit.on_step_start()
        if self.state is State.STARTING:
            self.state = State.FITTING

    def on_validation_start(self) -> None:
        self.group.on_all_ranks(self.check_usable)
        if self._fit is not None:
            self._fit.on_validation_start()

    def on_validation_end(self) -> None:
        if self._fit is not None:
            self._fit.on_validation_end()

    def on_fit_over(self, has_failed: bool) -> bool:
        """End a fit, and say whether the run stands. One that was refused before its first step does not."""
        self._restore_random()
        fit, self._fit, self._loader = self._fit, None, None
        if fit is not None:
            fit.note_weights()
        if self.state is State.STARTING and (has_failed or self.learner is None):
            return False
        if self.state in (State.STARTING, State.FITTING):
            self._settle(State.READY)
            block_if_stale(self.model)
        return True

    def check_usable(self) -> None:
        """Refuse to use or save a model that holds an erased example."""
        if self.state is State.PENDING:
            raise UnlearningError(_PENDING)
        if isinstance(self.learner, ProbeLearner) and self.learner.head.queried_ids != self.current.manifest.ids:
            raise UnlearningError(
                "The probe's head was changed without the ledger's knowledge, by load_state_dict or head.unlearn. "
                "Call data.reselect(), or load a checkpoint with ckpt_path."
            )
        # A retraining answers for the requests that came before it. Later ones do not stop it, and stay pending.
        if self.learner is not None and self.data.found_ledger is not None and self.state is not State.RETRAINING:
            tracking.refuse_stale(self.data.found_ledger, self.current)

    def save(self, checkpoint: dict[str, Any], path: Path, trainer: Trainer) -> None:
        """Write a Trainer's checkpoint of this run's model."""
        network = self.learner if isinstance(self.learner, NetworkLearner) else None
        if network is not None and network.observer is not None:
            network.observer(checkpoint)
            return
        if (ledger := self.data.found_ledger) is None or not self.writes:
            raise UnlearningError("This model has no ledger, so its file could not be tracked. Pass `ledger`.")
        # A request that comes after this test waits for the lock, and so finds the file.
        with ledger.lock():
            self.check_usable()
            model = Model(checkpoints.made_plain(checkpoint), self.current)
            if self._fit is not None:
                self._fit.note_weights(checkpoint)
            if network is not None and network.staging is not None:
                network.staging.save(model, path, is_top_k(trainer, path))
            else:
                checkpoints.save(ledger, path, model, is_top_k=is_top_k(trainer, path))

    @contextlib.contextmanager
    def retraining(self) -> Iterator[None]:
        """The time in which the learner may be fitted again. It works in the folder that the run started in."""
        if self.is_busy:
            raise UnlearningError("The Trainer is in the middle of a fit. Send the request when it has returned.")
        has_moved = self.folder.is_dir() and self.folder != Path.cwd()
        self._settle(State.RETRAINING)
        try:
            with contextlib.chdir(self.folder) if has_moved else contextlib.nullcontext():
                yield
        finally:
            is_behind = isinstance(self.learner, NetworkLearner) and self.learner.is_behind
            self._settle(State.PENDING if is_behind else State.READY)
            if is_behind:
                block(self.model, _PENDING)
            else:
                block_if_stale(self.model)

    @contextlib.contextmanager
    def driver(self, purge: bool = False) -> Iterator[Driver]:
        """The driver of one request to the live model."""
        record, learner, must_refit = self.current, self.own_learner, self.state is State.PENDING
        if not self.writes:
            raise UnlearningError(
                "This DataModule was used for a verification, and answers for no run. Make a new one."
            )
        root = disk.locate(self.trainer.default_root_dir).resolve()
        means = Means(purge, restore={record.run: partial(restore_copy, self.model, self.data)})
        ledger, splits = self.data.found_ledger, self.data.splits
        with self.retraining():
            yield Driver(ledger, record, root, means, lambda: learner, splits, must_refit, self.group.on_rank_zero)
