"""One fit of one model, and all that happens to that model afterwards: the part that every kind of model shares."""

import dataclasses
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, chdir, contextmanager, nullcontext
from enum import Enum
from functools import cached_property
from inspect import signature
from pathlib import Path
from typing import Any, ClassVar

from lightning.pytorch import LightningModule, Trainer
from torch import Tensor

from torch_unlearn.core.group import Group
from torch_unlearn.core.ids import key
from torch_unlearn.data.batches import Batches
from torch_unlearn.data.keys import find, input_of
from torch_unlearn.data.seeding import isolated, remember_random_state, seed_all
from torch_unlearn.data.source import Source
from torch_unlearn.errors import UnlearningError
from torch_unlearn.files import checkpoints, disk, tracking
from torch_unlearn.files.checkpoints import Model
from torch_unlearn.files.exports import Inputs
from torch_unlearn.files.record import LAST, NO_EXAMPLES, Manifest, RunRecord
from torch_unlearn.files.stores import note_stores
from torch_unlearn.ledger import index
from torch_unlearn.ledger.cores import Mask
from torch_unlearn.ledger.index import File
from torch_unlearn.lightning import _compat, preflight, selection
from torch_unlearn.lightning.callback import sampling_of
from torch_unlearn.lightning.converted import core_only
from torch_unlearn.lightning.datasets import Datasets, Given
from torch_unlearn.lightning.guard import block, block_if_stale, unblock, watch
from torch_unlearn.lightning.outputs import TrackedIO, dump, hide_passwords, is_top_k, log
from torch_unlearn.lightning.selection import Candidates, Selector
from torch_unlearn.requests.driver import Driver
from torch_unlearn.requests.plan import Means
from torch_unlearn.requests.protocols import CoreRows, NewCore
from torch_unlearn.requests.screening import Screening

_PENDING = "A request is pending, so this model may not be used. Call data.unlearn([]) to finish it."


class State(Enum):
    STARTING = "the first fit has not taken a step"
    FITTING = "the first fit is training"
    READY = "the model is what its record says"
    RETRAINING = "a request, a verification or an audit is at work"
    PENDING = "a retraining was begun and not finished"


class Run(ABC):
    """A Trainer, a model, its data and a ledger. It is the `Learner` of requests to that model.

    Under `ddp` every rank has one, and only the first reaches the ledger.

    Args:
        data: The `UnlearningDataModule`.
        writes: Whether the run may write files. That of a verification, an audit or an export may not.

    Attributes:
        is_behind: Whether a refit was begun and not finished, so that the model is not what `record` says.
        loaded_from: The checkpoint that the model has been given since its fit, if any.
        reads_core: Whether the model has asked about the core in its first fit, and so may have built on the answer.
        scope: Puts back what the fit in progress has changed in the process and in the DataModule.
    """

    kind: ClassVar[str]
    best: Path | None = None
    loaded_from: Path | None = None

    def __init__(self, data: Any, trainer: Trainer, model: LightningModule, writes: bool = True) -> None:
        self.data, self.trainer, self.model, self.writes = data, trainer, model, writes
        self.sets: Datasets = data.sets
        self.state, self.folder, self.scope = State.READY, Path.cwd(), ExitStack()
        self.is_behind = self.reads_core = self.is_resumed = False
        self.record_so_far: RunRecord | None = None
        self._earlier: Run | None = None
        self._constants: dict[str, Any] = {}
        self._loaders: list[Any] = []
        self._usable: dict[Source, Sequence[int]] = {}

    @cached_property
    def group(self) -> Group:
        return Group(self.trainer.world_size > 1)

    @property
    def root(self) -> Path:
        return disk.locate(self.trainer.default_root_dir).resolve()

    @property
    def record(self) -> RunRecord:
        """What the model is trained on."""
        if self.record_so_far is None:
            raise UnlearningError("No core has been selected yet. Call trainer.fit first, or use unlearn_checkpoint.")
        return self.record_so_far

    current = record

    @property
    def is_busy(self) -> bool:
        return self.state in (State.STARTING, State.FITTING, State.RETRAINING)

    # What each kind of model does in its own way.

    @abstractmethod
    def selector(self) -> Selector:
        """How this model's examples are embedded and numbered."""

    @abstractmethod
    def check(self, record: RunRecord | None) -> None: ...

    @abstractmethod
    def refit(self, record: RunRecord, rows: CoreRows | None = None, old: Sequence[File] = ()) -> list[Path]: ...

    @abstractmethod
    def restore(self, saved: Model) -> LightningModule:
        """A new model with a checkpoint's weights, in eval mode on the CPU. The run's own may be in use."""

    @abstractmethod
    def _core_loader(self) -> Any:
        """What the Trainer trains on."""

    @abstractmethod
    def _core_rows(self, source: Source, core: Manifest) -> Tensor:
        """The fixed-point rows of a core that is to be extended."""

    @classmethod
    def loaded(cls, model: Any) -> tuple[RunRecord, Path] | None:
        """The record and the file of a model that has been loaded without a Trainer, and can forget as it is."""
        return None

    @classmethod
    def batches(
        cls, sets: Datasets, model: Any, source: Source, indices: Sequence[int], record: RunRecord | None
    ) -> Batches:
        """Some examples as a model of this kind is evaluated on them."""
        classes = record.manifest.classes if record else sets.classes or sets.source.rows.class_names
        return sets.batches(source, indices, classes)

    def _check_examples(self, source: Source, core: Manifest) -> None:  # noqa: B027
        """Refuse a core whose examples the model needs, and a dataset does not have."""

    def _own_fields(self) -> dict[str, Any]:
        """What a new record says of the model."""
        return {}

    def _take_new(self, record: RunRecord, rows: CoreRows) -> None:
        """Take the first core."""
        self.take(record)

    # From a set-up to a core.

    def _hyperparameters_of_data(self) -> Any:
        """Those that Lightning logs. A converted DataModule's own are neither logged nor saved."""
        return self.data.hparams if self.sets.own is None else {}

    def problems(self, guard: TrackedIO) -> list[str]:
        """What would keep this run from forgetting. It gives the Trainer its guard, and notes how things stand."""
        sampling_of(self.trainer)
        if not (problems := preflight.of_setup(self.trainer, self.model, self._hyperparameters_of_data())):
            self.trainer.strategy.checkpoint_io = guard
        return problems

    def begin(self, guard: TrackedIO) -> None:
        """Begin a first fit, for which the DataModule answers from now on."""
        sets = self.sets
        hide_passwords(self.trainer)
        preflight.refuse(self.problems(guard))
        self._constants = preflight.constants(self.model, self._hyperparameters_of_data())
        sets.source, sets.held_out = sets.read_sources(sets.given["train"])
        self._earlier, sets.latest_run, self.state = sets.latest_run, self, State.STARTING

    def take(self, record: RunRecord) -> None:
        """Make the model that of a record."""
        self.record_so_far = dataclasses.replace(record, weights=LAST)
        self._settle(self.state if self.is_busy else State.READY)

    def reopen(self, saved: Model) -> None:
        """Answer for a checkpoint, with a model that is new."""
        self.take(saved.record)

    def _settle(self, state: State) -> None:
        self.state = state
        watch(self.model, self.sets.found_ledger, None if self.is_busy or not self.writes else self.record)

    def resume(self, record: RunRecord) -> None:
        """Go on with the run of a checkpoint, as its next generation."""
        if self.record_so_far is not None:
            if self.record_so_far.manifest.digest != record.manifest.digest or self.record_so_far.run != record.run:
                raise UnlearningError("The checkpoint has another core than the fit has begun with. Start it again.")
            return
        self.is_resumed = True
        self.take(record)
        self.check(record)
        generation = self.group.on_rank_zero(
            lambda: index.next_generation(self.sets.own_ledger, record.run, self.root, record.generation)
        )
        self.take(dataclasses.replace(record, generation=generation))

    def read_core(self) -> RunRecord:
        """The record, for a user's code."""
        self.reads_core = True
        return self.select_once()

    def select_once(self) -> RunRecord:
        """The record. A starting fit gets it when it is first needed: from its checkpoint, or else by selecting."""
        if self.record_so_far is None and self.state is State.STARTING:
            if path := _compat.resume_path(self.trainer):
                self.trainer.strategy.checkpoint_io.load_checkpoint(path)
            else:
                self._select_first()
        return self.record

    def _select_first(self) -> None:
        sets, is_first_rank = self.sets, self.trainer.is_global_zero
        sets.found_ledger = self.group.on_all_ranks(
            lambda: sets.ledger_for(self.trainer, True) if is_first_rank else None
        )
        # Before the selection, nothing that the model has held so far can have come from the core.
        constants = self._constants | preflight.constants(self.model, self._hyperparameters_of_data())
        screening = self._screening(lambda: self._screening_of(sets.source, None))
        new = self._new_core(
            self.selector_on_all_ranks().select(sets.source, screening, None, constants), screening, None
        )
        record, keep = self.group.on_rank_zero(new.enter)
        self._constants = {}
        self._take_new(record, new.rows.keeping(keep))
        if sets.found_ledger is not None and (pending := sets.found_ledger.pending()):
            log.warning(f"{len(pending)} request(s) are pending. See: torch-unlearn status {sets.found_ledger.path}")

    def selector_on_all_ranks(self) -> Selector:
        return dataclasses.replace(self.selector(), group=self.group)

    def _screening(self, make: Callable[[], Screening]) -> Any:
        """A screening on the first rank, and None on the others."""
        return self.group.on_all_ranks(lambda: make() if self.group.rank == 0 else None)

    def _screening_of(self, source: Source, before: RunRecord | None) -> Screening:
        return Screening(self.sets.own_ledger, self.sets.described(source, before), [source, *self.sets.splits[1:]])

    def reselected(self, given: Given | None, drop_missing: bool) -> NewCore:
        """A new core from the training set, or from another that takes its place when the core takes effect."""
        sets, record, train = self.sets, self.record, given or self.sets.given["train"]
        source, held_out = sets.read_sources(train)
        if source.dataset_ids.positional and not record.positional:
            raise UnlearningError("The run has ids of its own and this dataset has none. Pass it the same `ids`.")
        if source.dataset_ids.subjects is None and record.manifest.subjects is not None:
            raise UnlearningError("The run has subjects and this dataset has none. Pass it `subjects` too.")
        screening = self._screening(lambda: self._screening_of(source, record))
        core = self.selector_on_all_ranks().select(source, screening, record, {})
        if not drop_missing:
            self.group.on_rank_zero(lambda: screening.refuse_lacking(record))

        def take_effect() -> None:
            sets.given["train"], sets.source, sets.held_out = train, source, held_out

        return self._new_core(core, screening, record)._replace(take_effect=take_effect)

    def extended(self, new: Given | None) -> NewCore:
        """The core grown by `new`, which joins the training set when it takes effect, or by the training set itself."""
        sets, on_rank_zero = self.sets, self.group.on_rank_zero
        record = on_rank_zero(lambda: selection.surviving(sets.own_ledger, self.record))
        if new is None:
            train = sets.given["train"]
            whole = source = selection.source_of_new(sets, train, record, None)
        else:
            first_free = on_rank_zero(lambda: selection.first_free_id(sets, new, record))
            source = selection.source_of_new(sets, new, record, first_free)
            whole = sets.read_training_set(train := selection.joined_sets(sets.source, source, record.positional))
        screening = self._screening(lambda: selection.screening_of_new(sets, source, record))
        core = self.selector_on_all_ranks().extend(
            source, screening, record, lambda: self._core_rows(whole, record.manifest)
        )
        self._check_examples(whole, core.manifest)

        def take_effect() -> None:
            sets.held_out_beside = sets.held_out_beside or (None if new is None else sets.source)
            sets.given["train"], sets.source = train, whole

        return self._new_core(core, screening, record, is_grown=True)._replace(take_effect=take_effect)

    def _new_core(
        self, core: Candidates, screening: Screening, before: RunRecord | None, is_grown: bool = False
    ) -> NewCore:
        """A selection or an extension, ready to be entered in the ledger."""
        num_classes = self.selector().limit or max(core.num_classes, before.num_classes if before else 0)

        def enter() -> tuple[RunRecord, Mask]:
            ledger, dataset = screening.ledger, screening.dataset
            with ledger.transaction():
                generation = index.next_generation(ledger, dataset.run, self.root, before.generation if before else -1)
                fields: dict[str, Any] = self._own_fields() | {
                    "manifest": core.manifest,
                    "generation": generation,
                    "selected_in": generation,
                    "selected": len(core.manifest.ids),
                    "dataset": dataset.name,
                    "is_named": bool(dataset.is_named),
                    "positional": bool(dataset.positional),
                    "num_classes": num_classes,
                    "validation": NO_EXAMPLES,
                }
                if before is None:
                    seed = sampling_of(self.trainer).seed
                    record = RunRecord(run=dataset.run, probe=self.kind == index.PROBE, seed=seed, **fields)
                else:
                    record = dataclasses.replace(before, **fields)
                index.save_classes(ledger, dataset.run, core.classes or [])
                for folder in self.sets.folders:
                    index.track(ledger, File(folder, "", dataset.run, generation, "", index.DATA))
                return screening.enter(record, before if is_grown else None)

        return NewCore(CoreRows(core.pool.rows, num_classes), enter, lambda: None)

    # What the DataModule and the callback ask during a fit.

    def core_indices(self) -> list[int]:
        return self.sets.source.indices_of(self.read_core().manifest.ids)

    def train_loader(self) -> Any:
        self.select_once()
        loader = self._core_loader()
        self._loaders += [loader] if self.is_busy else []
        return loader

    def usable(self, source: Source) -> Sequence[int]:
        """The indices of a set that are not erased."""
        record = self.select_once()
        if source not in self._usable or not self.is_busy:
            self._usable[source] = self.group.on_rank_zero(lambda: self.sets.survivors(source, record, self.writes))
        return self._usable[source]

    def held_out_indices(self, source: Source) -> Sequence[int]:
        """The examples that a loader of a validation or test set gives."""
        return self.usable(source)

    def _seed(self) -> None:
        seed_all((self.record_so_far or sampling_of(self.trainer)).seed + self.group.rank)

    def on_setup(self) -> None:
        self._usable = {}
        self.scope.callback(remember_random_state())
        for holder in filter(None, [self.data, self.sets.own]):
            self.scope.enter_context(core_only(holder, self.sets.source.rows.dataset, self.core_indices))
        self._seed()

    def on_fit_start(self) -> None:
        self.select_once()
        self._note_stores()
        unblock(self.model)
        self._seed()

    def _note_stores(self) -> None:
        if self.writes and self.sets.found_ledger is not None:
            note_stores(self.sets.found_ledger, self.record.run, _compat.tracking_uris(self.trainer))

    def on_train_start(self) -> None:
        # Lightning does not announce an epoch that is resumed in its middle.
        self.on_epoch_start()

    def on_epoch_start(self) -> None:
        loader: Any = self.trainer.train_dataloader
        loader = loader[0] if isinstance(loader, list | tuple) and len(loader) == 1 else loader
        if not any(loader is own for own in self._loaders):
            preflight.refuse([preflight.FOREIGN_TRAINING])
        # Another process may have erased a core example since the last epoch.
        self.before_use()

    def on_step_start(self, batch: Any) -> None:
        if self.state is State.STARTING:
            self.state = State.FITTING

    def on_steps_over(self) -> None:  # noqa: B027
        """An epoch's last step has been taken."""

    def on_dump(self, checkpoint: dict[str, Any]) -> None:  # noqa: B027
        """A checkpoint is being made, on every rank."""

    def on_fit_over(self, has_failed: bool) -> None:
        """End a fit. If it was refused before its first step, the DataModule's run before it still stands."""
        self.scope.close()
        earlier, self._earlier, self._loaders = self._earlier, None, []
        if self.state is State.STARTING and (has_failed or self.record_so_far is None):
            self.sets.latest_run = earlier
        elif self.state in (State.STARTING, State.FITTING):
            self._settle(State.READY)
            block_if_stale(self.model)

    def before_use(self) -> None:
        self.group.on_all_ranks(self.check_usable)

    def check_usable(self) -> None:
        """Refuse to use or save a model that holds an erased example."""
        if self.state is State.PENDING:
            raise UnlearningError(_PENDING)
        # A retraining answers for the requests that came before it. Later ones do not stop it, and stay pending.
        if self.record_so_far is not None and self.sets.found_ledger is not None and self.state is not State.RETRAINING:
            tracking.refuse_stale(self.sets.found_ledger, self.record_so_far)

    # Its files.

    def checkpoint(self) -> dict[str, Any]:
        return dump(self.trainer, self.model)

    def save(self, checkpoint: dict[str, Any], path: Path, trainer: Trainer) -> None:
        """Write a Trainer's checkpoint of this run's model."""
        if (ledger := self.sets.found_ledger) is None or not self.writes:
            raise UnlearningError("This model has no ledger, so its file could not be tracked. Pass `ledger`.")
        # A request that comes after this test waits for the lock, and so finds the file.
        with ledger.lock():
            self.check_usable()
            self._write(Model(checkpoints.made_plain(checkpoint), self.record), path, is_top_k(trainer, path))

    def _write(self, model: Model, path: Path, is_top_k: bool) -> None:
        checkpoints.save(self.sets.own_ledger, path, model, is_top_k=is_top_k)

    def remove(self, path: Path) -> None:
        if self.writes and (ledger := self.sets.found_ledger) is not None:
            with ledger.lock():
                tracking.delete(ledger, path)

    def replayed_file(self, path: Path) -> Path | None:
        """During a replay, the file that it has written under a name. It may load no other."""
        return None

    def inputs(self, record: RunRecord) -> Inputs:
        """What the model's `forward` takes: Lightning's `example_input_array`, or else what the dataset gives."""
        # A held-out example comes first, as training may crop its own.
        source = next(iter(self.sets.held_out.values()), self.sets.source)
        known = source.dataset_ids.indices
        first = next((known[key(id_)] for id_ in record.manifest.ids if key(id_) in known), 0)
        with isolated():
            return Inputs.of(self.model, lambda: self._arguments_of_one(source, first, record), source.rows.is_padded)

    def _arguments_of_one(self, source: Source, index: int, record: RunRecord) -> Any:
        batches = self.batches(self.sets, self.model, source, [index], record)
        batches.transform = self.sets.train_transform if source is self.sets.source else None
        return self.arguments_in(batches.__getitems__([0]))

    def arguments_in(self, batch: Any) -> Any:
        """A batch's input or, where `forward` names further entries of it such as a mask, a dict of those."""
        if isinstance(batch, Mapping):
            parameters = signature(self.model.forward).parameters
            takes_all = all(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values())
            tensors = {name: part for name, part in batch.items() if isinstance(part, Tensor)}
            named = {name: part for name, part in tensors.items() if takes_all or name in parameters}
            input_at, label_at = find(batch, *self.sets.row_keys)
            named.pop(label_at, None)
            if input_at in named and (takes_all or len(named) > 1):
                return named
        return (input_of(batch, self.sets.row_keys[0]),)

    def with_weights(self, twin: LightningModule, checkpoint: dict[str, Any]) -> LightningModule:
        twin.on_load_checkpoint(checkpoint)
        try:
            twin.load_state_dict(checkpoint["state_dict"], strict=twin.strict_loading)
        except RuntimeError as error:
            raise UnlearningError(
                f"The model does not match the checkpoint: {error}\nHave `build` make the run's model. If training "
                "adds or renames tensors, as pruning may, export to .safetensors."
            ) from error
        return twin.cpu().eval().requires_grad_(False)

    # Requests.

    @contextmanager
    def retraining(self) -> Iterator[None]:
        """The time in which the model may be fitted again. It works in the folder that the run started in."""
        if self.is_busy:
            raise UnlearningError("The Trainer is in the middle of a fit. Send the request when it has returned.")
        has_moved = self.folder.is_dir() and self.folder != Path.cwd()
        self._settle(State.RETRAINING)
        try:
            with chdir(self.folder) if has_moved else nullcontext():
                yield
        finally:
            self._settle(State.PENDING if self.is_behind else State.READY)
            if self.is_behind:
                block(self.model, _PENDING)
            else:
                block_if_stale(self.model)

    @contextmanager
    def driver(self, purge: bool = False) -> Iterator[Driver]:
        """The driver of one request to the live model."""
        record, sets, must_refit = self.record, self.sets, self.state is State.PENDING
        if not self.writes:
            raise UnlearningError(
                "This DataModule was used for a verification, and answers for no run. Make a new one."
            )
        self._note_stores()
        means, on_rank_zero = Means(purge, restore={record.run: self.restore}), self.group.on_rank_zero
        driver = Driver(
            sets.found_ledger, record, self.root, means, lambda: self, sets.splits, must_refit, on_rank_zero
        )
        with self.retraining():
            yield driver
