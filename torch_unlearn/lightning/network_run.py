"""The run of any model but a `LinearProbe`: it forgets by training again from the start."""

import copy
import dataclasses
import signal
import threading
import warnings
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from functools import cached_property, reduce
from pathlib import Path
from typing import Any

import lightning
import torch
from lightning.pytorch import LightningModule, Trainer
from lightning.pytorch.callbacks import Checkpoint
from lightning.pytorch.trainer.states import TrainerStatus
from lightning.pytorch.utilities.model_helpers import is_overridden
from torch import Tensor, nn
from torchmetrics import Metric

from torch_unlearn.core import modes
from torch_unlearn.core.samplers.sampler import Uniform
from torch_unlearn.data.batches import Batches
from torch_unlearn.data.encoders import BuiltinEncoder
from torch_unlearn.data.seeding import isolated
from torch_unlearn.data.source import Source
from torch_unlearn.errors import UnlearningError, some
from torch_unlearn.files import checkpoints, disk, tracking
from torch_unlearn.files.checkpoints import Model
from torch_unlearn.files.exports import OUTPUTS, Inputs, outputs_on_noise
from torch_unlearn.files.record import BEST, LAST, NO_EXAMPLES, OTHER, Examples, Manifest, RunRecord
from torch_unlearn.files.search import search
from torch_unlearn.files.tensors import environment, state_digest, state_sums
from torch_unlearn.ledger import cores, index
from torch_unlearn.ledger.erased import judge
from torch_unlearn.ledger.index import File
from torch_unlearn.lightning import _compat, preflight, weights
from torch_unlearn.lightning.callback import SelectiveSampling, sampling_of
from torch_unlearn.lightning.datasets import Datasets, loaders_in
from torch_unlearn.lightning.guard import unblock
from torch_unlearn.lightning.image_classifier import ImageClassifier
from torch_unlearn.lightning.outputs import (
    Staging,
    TrackedIO,
    best_path,
    is_last,
    is_top_k,
    model_checkpoints,
    output_folders,
    quiet,
    saved_hyperparameters,
)
from torch_unlearn.lightning.overlay import Overlay
from torch_unlearn.lightning.run import Run, State
from torch_unlearn.lightning.selection import Selector
from torch_unlearn.lightning.snapshot import Snapshot
from torch_unlearn.requests.driver import Driver
from torch_unlearn.requests.protocols import CannotCompare, CoreRows, differences, expect_conditions

_TRAINER_SETTINGS = (
    "world_size",
    "max_epochs",
    "max_steps",
    "precision",
    "accumulate_grad_batches",
    "gradient_clip_val",
    "limit_train_batches",
)
_NOT_STEERING = "val_steers=False says that validation has no effect on the fit, but {}. Leave `val_steers` out."


@dataclasses.dataclass
class _Fit:
    """What is known of one pass of `trainer.fit`, be it the first or a replay.

    Attributes:
        used: The held-out sets that it has asked for.
        resumed_with: The validation examples that steered it before it was resumed.
        is_stepping: Whether only training steps have run since the weights were last noted.
        only_reports: Whether a validation is running that is said not to steer.
        validated: Where validation is said not to steer, the digests of the weights that it has seen.
    """

    has_started: bool = False
    used: dict[Source, Examples] = dataclasses.field(default_factory=dict)
    resumed_with: Examples = NO_EXAMPLES
    log: weights.WeightLog | None = None
    has_stepped: bool = False
    is_stepping: bool = False
    only_reports: bool = False
    validated: list[str] = dataclasses.field(default_factory=list)


class NetworkRun(Run):
    """A Trainer, a model and its data, which can be put back as they were and fitted again.

    Attributes:
        snapshot: Their state before training. A model that was only loaded has none.
    """

    kind = index.NETWORK
    snapshot: Snapshot | None = None

    def __init__(self, data: Any, trainer: Trainer, model: LightningModule, writes: bool = True) -> None:
        super().__init__(data, trainer, model, writes)
        self._fit, self._before_setup = _Fit(), dict[str, Any]()
        # During a replay, how it sees the files and, if it is a retraining, where its checkpoints wait.
        self._overlay: Overlay | None = None
        self._staging: Staging | None = None
        # During a verification, the step of its checkpoint, and the digests of what the replay would have saved.
        self._watched: tuple[int, set[str]] | None = None
        self._inputs: Inputs | None = None
        self._last_weights, self._goes_back_to_best = dict[str, int](), False

    def selector(self) -> Selector:
        model, sampling = self.model, sampling_of(self.trainer)
        # A model that looks integers up in a table takes them as names, and so must its sampler.
        has_tokens = any(isinstance(module, nn.Embedding | nn.EmbeddingBag) for module in model.modules())
        encoder = BuiltinEncoder(has_tokens) if sampling.encoder is None else sampling.encoder
        declared = getattr(model, "num_classes", None)
        classes = declared if isinstance(model, ImageClassifier) else None, isinstance(declared, int)
        is_uniform = type(sampling.sampler) is Uniform
        return Selector(self.sets, self.trainer, sampling.sampler, encoder, None, sampling.task, *classes, is_uniform)

    def problems(self, guard: TrackedIO) -> list[str]:
        trainer, sets = self.trainer, self.sets
        problems = super().problems(guard) + preflight.of_network(trainer, self.model, sets)
        if sets.val_steers and is_overridden("validation_step", self.model) and trainer.limit_val_batches:
            problems += self._of_steering(sets.sets_of("val"))
        try:
            self.snapshot = self._take_snapshot()
        except UnlearningError as error:
            problems.append(str(error))
        return problems

    def _take_snapshot(self) -> Snapshot:
        sets, callbacks = self.sets, _compat.callbacks(self.trainer)
        pinned = [sets, *(source.rows.dataset for source in sets.splits)]
        pinned += [callback for callback in callbacks if isinstance(callback, SelectiveSampling)]
        holders = filter(None, [self.data, sets.own])
        return Snapshot(self.trainer, self.model, holders, pinned, len(sets.source.dataset_ids.ids))

    def begin(self, guard: TrackedIO) -> None:
        super().begin(guard)
        self._before_setup = weights.starting_point(self.model)

    def _settle(self, state: State) -> None:
        super()._settle(state)
        if self.snapshot is not None and not self.is_busy:
            self.snapshot.stay_with(self.model)

    def take(self, record: RunRecord) -> None:
        # This process may still have the tensors that a file leaves out, and the model may lose them, as by a merge.
        if (known := self.record_so_far) is not None and known.run == record.run:
            record = dataclasses.replace(record, initial=known.initial | record.initial)
        super().take(record)

    def resume(self, record: RunRecord) -> None:
        if self.snapshot is not None and self.record_so_far is None:
            self.snapshot.go_back(self.model)
            self._fit.resumed_with = record.validation
        super().resume(record)

    def _core_loader(self) -> Any:
        return self.sets.core_loader(self.record, self.group, self.trainer.current_epoch)

    def _check_examples(self, source: Source, core: Manifest) -> None:
        self.group.on_rank_zero(lambda: source.check_core(core))

    def _core_rows(self, source: Source, core: Manifest) -> Tensor:
        self._check_examples(source, core)
        return self.group.cat(self.selector_on_all_ranks().embed(source, source.indices_of(core.ids)).rows)

    # One fit.

    def on_setup(self) -> None:
        self._fit = _Fit()
        self.scope.enter_context(training_kernels(self.trainer))
        self.scope.enter_context(_compat.around_validation(self.trainer, self._validation))
        super().on_setup()

    def on_fit_start(self) -> None:
        record, trainer, is_first = self.select_once(), self.trainer, self.state is State.STARTING
        assert self.snapshot is not None
        if is_first and not self.is_resumed:
            # The initial weights must owe nothing to the core.
            initial = self._before_setup if self.reads_core else weights.starting_point(self.model)
            record = dataclasses.replace(record, **initial, reads_core=self.reads_core)
        elif not is_first:
            self._rewind_after_setup(record)
        self.is_resumed, self._before_setup = self.is_resumed and is_first, {}
        self.record_so_far = dataclasses.replace(
            record, conditions=conditions(trainer, self.sets), resumed=self.is_resumed
        )
        problems = preflight.of_optimizers(trainer, self.model, self.snapshot.knows) + self._of_weights()
        if self.sets.val_steers and trainer.enable_validation:
            loaders = loaders_in(_compat.validation_loaders(trainer))
            if not loaders or not all(isinstance(loader.dataset, Batches) for loader in loaders):
                problems.append(preflight.FOREIGN_VALIDATION)
        preflight.refuse(problems)
        self.snapshot.note_optimizers(trainer)
        self._fit.has_started = True
        self._enter_used()
        if self._staging is not None:
            self._staging.start(trainer)
        super().on_fit_start()

    def _rewind_after_setup(self, record: RunRecord) -> None:
        if not record.reads_core:
            weights.check_fits(weights.shapes_of(self.model), record, whole=True)
            weights.rewind(self.model, record)

    def _of_weights(self) -> list[str]:
        if self.is_resumed:
            return []
        return self.group.on_rank_zero(lambda: weights.of_weights(self.sets.found_ledger, self.model, "model"))

    def on_train_start(self) -> None:
        super().on_train_start()
        if self.is_resumed:
            _compat.continue_batches(self.trainer)

    def on_step_start(self, batch: Any) -> None:
        fit, ledger = self._fit, self.sets.found_ledger
        if not fit.has_stepped:
            # The model's own hooks have run by now, and may have loaded weights.
            preflight.refuse(self._of_weights())
            # A checkpoint that could not be read again is refused now, and not after an epoch.
            self._inputs = None
            self.checkpoint()
            with suppress(UnlearningError):
                self._inputs = Inputs.of(self.model, lambda: self.arguments_in(batch), False)
            fit.log = weights.WeightLog(ledger, self.model, self.record) if ledger and self.writes else None
        elif not fit.is_stepping:
            self._note_weights()
        fit.has_stepped = fit.is_stepping = True
        if self._watched is not None and self.trainer.global_step == self._watched[0]:
            # The checkpoint that is being verified may have been saved by the clock, or by hand.
            self._watched[1].add(state_digest(self.checkpoint()["state_dict"]))
        super().on_step_start(batch)

    def on_steps_over(self) -> None:
        self._note_weights()
        self._fit.is_stepping = False

    def _note_weights(self, saved: dict[str, Any] | None = None) -> None:
        """Enter the weights in the ledger as trained, wherever the user's own code may be about to save them."""
        if self._fit.log is not None:
            self._fit.log.note(self.record, self._fit.is_stepping, saved)

    def on_fit_over(self, has_failed: bool) -> None:
        fit = self._fit
        try:
            if self.is_busy:
                self._note_weights()
                self._last_weights = state_sums(self.model.state_dict()) if fit.has_stepped else {}
                self._fit = _Fit()
        finally:
            super().on_fit_over(has_failed)
        if not has_failed and fit.has_stepped:
            self.group.on_all_ranks(fit.log.check if fit.log else lambda: None)
            if (
                fit.validated
                and (digest := self._digest_of_parameters()) != fit.validated[-1]
                and digest in fit.validated
            ):
                preflight.refuse([_NOT_STEERING.format("the model has gone back to weights that were validated")])

    # Validation.

    def _of_steering(self, sources: Sequence[Source]) -> list[str]:
        """The problems of held-out sets that count as used."""
        problems, sets = [], self.sets
        if sources and _compat.validates_by_clock(self.trainer):
            problems.append(
                "A time for val_check_interval lets the clock steer the fit. Give a number of batches, or say "
                "val_steers=False if validation only reports."
            )
        has_subjects = any(source.dataset_ids.subjects is not None for source in (sets.source, *sources))
        unowned = [
            name for name, source in sets.held_out.items() if source in sources and not source.dataset_ids.subjects
        ]
        for split in dict.fromkeys(name.partition("/")[0] for name in unowned if has_subjects and self.writes):
            problems.append(
                f"The {split} set is read during the fit, so it counts as used, and an erased person's examples could "
                f"not be found in it. Pass `{split}_subjects`, or val_steers=False if it has no effect on the fit."
            )
        return problems

    def held_out_indices(self, source: Source) -> Sequence[int]:
        """A set whose loader is asked for during a fit counts as used."""
        fit, indices = self._fit, self.usable(source)
        if self.is_busy and self.sets.val_steers and self.trainer.state.fn == "fit" and source not in fit.used:
            preflight.refuse(self._of_steering([*fit.used, source]))
            fit.used[source] = self.group.on_rank_zero(lambda: source.examples(indices))
            if fit.has_started:
                self._enter_used()
        return indices

    def _enter_used(self) -> None:
        """Enter the core with the examples that steer it, in the transaction that tests those."""
        fit = self._fit
        now = reduce(Examples.joined, fit.used.values(), NO_EXAMPLES)
        if fit.used and not now.ids and _monitors(self.trainer):
            raise UnlearningError("Validation steers this fit, and all its examples are erased. Give it new ones.")
        record = self.record_so_far = dataclasses.replace(self.record, validation=fit.resumed_with.joined(now))

        def enter() -> None:
            ledger, size = self.sets.own_ledger, len(record.manifest.ids)
            with ledger.transaction():
                if record.validation.ids and tracking.verdict_of(ledger, record).erased[size:].any():
                    raise UnlearningError("A validation example was erased just as the fit began. Start it again.")
                tracking.enter_core(ledger, record)

        if self.writes:
            self.group.on_rank_zero(enter)

    @contextmanager
    def _validation(self) -> Iterator[None]:
        """The time of one validation in a fit."""
        self.on_steps_over()
        before = None if self.sets.val_steers else self._training_state()
        # Otherwise the number of validation examples could change the random numbers of training.
        self._fit.only_reports = before is not None
        try:
            with isolated():
                yield
        finally:
            self._fit.only_reports = False
        if before is not None:
            self._fit.validated.append(self._digest_of_parameters())
            now, watched = self._training_state(), _monitors(self.trainer) & _compat.validation_metrics(self.trainer)
            causes = [f"it logs {some(sorted(watched))}, which is monitored"] if watched else []
            # A lazy module makes its tensors when it is first called.
            lazy = weights.tensors_of(self.model).keys() - before.keys()
            changed = [name for name in before | now if now.get(name) != before.get(name) and name not in lazy]
            causes += [f"it has changed {some(changed, 3)}"] if changed else []
            self.group.on_all_ranks(lambda: preflight.refuse(list(map(_NOT_STEERING.format, causes))))

    def _training_state(self) -> dict[str, Any]:
        """All that training goes on from, as far as the library can see it."""
        tensors = {name: state_digest({name: tensor}) for name, tensor in weights.tensors_of(self.model).items()}
        for path, module in self.model.named_modules():
            # Metrics are there to change, and Lightning and torch keep their own state under private names.
            for name, value in () if isinstance(module, Metric) else vars(module).items():
                if isinstance(value, float | Tensor) and not name.startswith("_"):
                    tensors[f"{path}.{name}".lstrip(".")] = state_digest({name: torch.as_tensor(value)})
        rates = [float(group.get("lr", 0)) for optimizer in self.trainer.optimizers for group in optimizer.param_groups]
        return tensors | {"the learning rate": rates, "should_stop": self.trainer.should_stop}

    def _digest_of_parameters(self) -> str:
        return state_digest(
            {name: part for name, part in self.model.named_parameters() if not nn.parameter.is_lazy(part)}
        )

    # Its files.

    def on_dump(self, checkpoint: dict[str, Any]) -> None:
        if self._inputs is not None and self.writes and (outputs := outputs_on_noise(self.model, self._inputs)):
            checkpoint[OUTPUTS] = {"inputs": dataclasses.asdict(self._inputs), "outputs": outputs}

    def checkpoint(self) -> dict[str, Any]:
        self._note_left_out(checkpoint := super().checkpoint())
        return checkpoint

    def _note_left_out(self, checkpoint: dict[str, Any]) -> None:
        # Before the first step, every tensor looks frozen.
        if self.writes and checkpoint["global_step"]:
            left_out = weights.left_out(self.model, self.record, checkpoint["state_dict"])
            self.record_so_far = dataclasses.replace(self.record, left_out=left_out)

    def save(self, checkpoint: dict[str, Any], path: Path, trainer: Trainer) -> None:
        self._note_left_out(checkpoint)
        if self._fit.only_reports and not (is_top_k(trainer, path) or is_last(trainer, path)):
            preflight.refuse([_NOT_STEERING.format("a hook saves a checkpoint during it")])
        if self._overlay is None or self.writes:
            super().save(checkpoint, path, trainer)
            return
        self._overlay.save(path, checkpoints.serialize(checkpoints.made_plain(checkpoint)))
        if self._watched is not None:
            self._watched[1].add(state_digest(checkpoint["state_dict"]))

    def _write(self, model: Model, path: Path, is_ranked: bool) -> None:
        if self._fit.log is not None:
            self._note_weights(model.checkpoint["state_dict"])
            self._fit.log.check()
        if self._staging is not None:
            self._staging.save(model, path, is_ranked)
            return
        which = LAST if self.is_busy else self._which_weights(model.checkpoint["state_dict"])
        labelled = model._replace(record=dataclasses.replace(model.record, weights=which))
        super()._write(labelled, path, is_ranked or which == BEST)

    def _which_weights(self, state: dict[str, Any]) -> str:
        """Whether the model, of which this is the state as saved, has the fit's last weights, its best, or others."""
        has_last = state_sums(self.model.state_dict()) == self._last_weights
        files = [file for file in index.tracked(self.sets.own_ledger, [index.NETWORK]) if file.run == self.record.run]
        loaded, best = [file for file in files if file.path == self.loaded_from], best_path(self.trainer)
        # The best epoch may be the last one too. The file that the user has loaded then says which is meant.
        for file in loaded if has_last else loaded + files:
            with suppress(UnlearningError):
                saved = checkpoints.open_checkpoint(file.path)
                if state_digest(saved.checkpoint["state_dict"]) != state_digest(state):
                    continue
                if saved.record.weights != LAST or not file.is_top_k:
                    return saved.record.weights
                if best is None or best.resolve() == file.path:
                    return BEST
        return LAST if has_last else OTHER

    def remove(self, path: Path) -> None:
        if self._overlay is not None and not self.writes:
            self._overlay.remove(path)
        super().remove(path)

    def replayed_file(self, path: Path) -> Path | None:
        if self._overlay is None:
            return None
        if not (found := path if disk.staging_folder(path) else self._overlay.has_written(path)):
            raise UnlearningError(
                f"The retraining tried to load {path}, and must start from the initial weights alone. "
                "Load no checkpoint of an earlier fit in a hook."
            )
        return found

    # Replays.

    def check(self, record: RunRecord | None) -> None:
        if self.snapshot is None:
            raise UnlearningError(
                "This model was loaded, not trained here, so it cannot be retrained in place. Nothing was changed: "
                "call unlearn_checkpoint(path, build=...) and load the result."
            )
        weights.check_fits(self.snapshot.shapes, record or self.record, whole=False)
        if record is not None:
            self._check_examples(self.sets.source, record.manifest)

    def refit(self, record: RunRecord, rows: CoreRows | None = None, old: Sequence[File] = ()) -> list[Path]:
        assert self.snapshot is not None
        before = [saver.state_dict() for saver in model_checkpoints(self.trainer)]
        if self._last_weights and self.writes and not self.is_behind:
            self._goes_back_to_best = (
                self.group.on_rank_zero(lambda: self._which_weights(self.model.state_dict())) == BEST
            )
        self.record_so_far, self.is_behind, self.best, self.loaded_from = record, True, None, None
        unblock(self.model)
        self.snapshot.restore()
        self.snapshot.stay_with(self.model)
        weights.rewind(self.model, record)
        if self._watched is not None and not self.sets.val_steers:
            self.trainer.limit_val_batches = 0
        written = []
        with isolated():
            if record.manifest.ids:
                written = self._replay(old)
            else:
                self._leave_untrained(before)
        self.is_behind = False
        return written

    @cached_property
    def _files_at_first(self) -> list[File]:
        """The project's models, for replays that change no file. They include those that the ledger has yet to meet."""
        return search(self.sets.own_ledger, None, is_dry=True).present

    def _hidden_files(self) -> set[Path]:
        """The files of this run, and any that hold an erased example."""
        if (ledger := self.sets.found_ledger) is None:
            return set()
        files = index.tracked(ledger) if self.writes else self._files_at_first
        tables = {core: cores.of_core(ledger, core) for core in {file.core for file in files}}
        stale = {core for core, table in tables.items() if table is not None and judge(ledger, table).hits}
        own = [file for file in files if file.run == self.record.run or file.core in stale]
        return {file.path for file in own if file.kind != index.DECLARED}

    def _project(self) -> list[Path]:
        ledger = self.sets.found_ledger
        return [Path.cwd(), self.root, *output_folders(self.trainer), *([ledger.path.parent] if ledger else [])]

    def _replay(self, old: Sequence[File]) -> list[Path]:
        trainer = self.trainer
        staging = self._staging = Staging(self.record.run, self.sets.found_ledger, old) if self.writes else None
        hidden = self.group.on_rank_zero(self._hidden_files)
        self._overlay = Overlay(hidden, staging.name if staging else None, self._project())
        on_interrupt = signal.getsignal(signal.SIGINT)
        _compat.allow_resuming(trainer, False)
        try:
            with self._overlay.active():
                trainer.fit(self.model, datamodule=self.data)
            written = staging.commit(trainer, self.group) if staging else []
        except BaseException as error:
            if staging is not None:
                staging.discard()
            if isinstance(error, SystemExit):
                # Lightning ends with code 0 on SIGTERM and 1 on Ctrl-C, which would read as "done" and "differs".
                if not isinstance(error.__context__, KeyboardInterrupt):
                    raise SystemExit(128 + signal.SIGTERM) from error
                if on_interrupt is not None and threading.current_thread() is threading.main_thread():
                    signal.signal(signal.SIGINT, on_interrupt)
                raise KeyboardInterrupt from error
            raise
        finally:
            self._staging = self._overlay = None
            _compat.allow_resuming(trainer, True)
        self.best = best_path(trainer)
        return written

    def _leave_untrained(self, saver_states: list[dict[str, Any]]) -> None:
        """An empty core leaves the initial weights. Nothing is saved, so the old files are replaced where they are."""
        _compat.attach_data(self.trainer, self.model, self.data)
        self.trainer.state.status = TrainerStatus.FINISHED
        self.model.configure_model()
        weights.rewind(self.model, self.record)
        self._last_weights = state_sums(self.model.state_dict())
        for saver, state in zip(model_checkpoints(self.trainer), saver_states, strict=False):
            saver.best_model_path, saver.last_model_path = state["best_model_path"], state["last_model_path"]

    @contextmanager
    def driver(self, purge: bool = False) -> Iterator[Driver]:
        """A live model that had the best epoch's weights has the new best epoch's after a retraining."""
        self._goes_back_to_best = False
        with super().driver(purge) as driver:
            yield driver
        if self._goes_back_to_best and self.best is not None:
            self.model.load_state_dict(checkpoints.load(self.best)["state_dict"], strict=self.model.strict_loading)
            self.loaded_from = self.best.resolve()

    def verify(self, saved: Model) -> bool:
        """Whether a checkpoint has the bits of a fresh fit on its core, at any point at which that could be saved."""
        (checkpoint, record), trainer, digests = saved, self.trainer, set[str]()
        now = conditions(trainer, self.sets)
        # Most releases leave the bits alone, so another one is worth the refit.
        expect_conditions(record, {name: value for name, value in now.items() if name != "torch_unlearn"})
        self.check(record)
        self._watched = checkpoint["global_step"], digests
        try:
            self.refit(record)
        finally:
            self._watched = None
        digests.add(state_digest(self.checkpoint()["state_dict"]))
        # Only the first rank saves, and the others' buffers may differ from its own.
        if self.group.on_rank_zero(lambda: state_digest(checkpoint["state_dict"]) in digests):
            return True
        expect_conditions(record, now)
        if changed := changed_hyperparameters(self.model, checkpoint):
            raise CannotCompare(f"{changed}. Build the model as the run did.")
        if record.weights == OTHER:
            raise CannotCompare("its weights were changed after the fit. Verify a checkpoint that the fit has saved.")
        if self.record.core_key != record.core_key:
            raise CannotCompare("other validation examples steer the fit. Give the DataModule the run's.")
        if trainer.strategy.root_device.type != "cpu" and now.get("deterministic") is not True:
            raise CannotCompare("GPU kernels vary from run to run. Train on a CPU, or on CUDA with deterministic=True.")
        return False

    def restore(self, saved: Model) -> LightningModule:
        """The model is made as for a retraining, up to its first step, by a Trainer of its own in this process."""
        record, snapshot = saved.record, Snapshot.kept_with(self.model) or self.snapshot or self._take_snapshot()
        names = ("max_epochs", "max_steps", "accumulate_grad_batches", "limit_train_batches")
        schedule = {name: record.conditions[name] for name in names if name in record.conditions}
        with quiet(), isolated(), torch.inference_mode(False), Overlay((), None, self._project()).active():
            trainer = Trainer(accelerator="cpu", devices=1, logger=False, enable_checkpointing=False, **schedule)
            (model, callbacks), data = snapshot.twins(self.model), copy.copy(self.data)
            _compat.drop_compiled_steps(model)
            run = data.sets.latest_run = NetworkRun(data, trainer, model, writes=False)
            run.record_so_far, run.state = record, State.RETRAINING
            _compat.attach_data(trainer, model, data)
            weights.check_fits(weights.shapes_of(model), record, whole=False)
            weights.rewind(model, record)
            with run.scope:
                data.setup("fit")
                for callback in (one for one in callbacks if not isinstance(one, Checkpoint)):
                    callback.setup(trainer, model, stage="fit")
                model.setup("fit")
                model.configure_model()
            run._rewind_after_setup(record)
            return self.with_weights(model, saved.checkpoint)


def changed_hyperparameters(model: LightningModule, checkpoint: dict[str, Any]) -> str:
    return differences(checkpoint.get("hyper_parameters", {}), saved_hyperparameters(model.hparams))


def _monitors(trainer: Trainer) -> set[str]:
    """The names of the metrics that callbacks and schedules act on."""
    parts = (*_compat.callbacks(trainer), *trainer.lr_scheduler_configs)
    return {str(name).partition("/dataloader_idx_")[0] for part in parts if (name := getattr(part, "monitor", None))}


def conditions(trainer: Trainer, sets: Datasets) -> dict[str, Any]:
    settings = {name: getattr(trainer, name) for name in _TRAINER_SETTINGS}
    if settings["max_epochs"] is None:
        # What Lightning puts there when the fit starts.
        settings["max_epochs"] = 1000 if trainer.max_steps == -1 else -1
    loading = {name: getattr(sets, name) for name in ("batch_size", "shuffle", "drop_last", "balance", "per_class")}
    versions = {
        "lightning": lightning.__version__,
        "validates": sets.val_dataset is not None,
        "val_steers": sets.val_steers,
    }
    device = trainer.strategy.root_device
    switches = _gpu_kernels(trainer) if device.type == "cuda" else {"matmul": modes.cpu_matmul_precision()}
    return environment(device) | versions | settings | loading | switches


def training_kernels(trainer: Trainer) -> AbstractContextManager[None]:
    """The kernels of a fit: on CUDA deterministic ones, unless the user has turned that off."""
    is_wanted = trainer.strategy.root_device.type == "cuda" and sampling_of(trainer).deterministic
    return modes.deterministic_kernels() if is_wanted else nullcontext()


def _gpu_kernels(trainer: Trainer) -> dict[str, Any]:
    with training_kernels(trainer):
        return modes.switches()


def check_schedule(trainer: Trainer, sets: Datasets, record: RunRecord) -> None:
    """Refuse to replace a model by one that is trained on another schedule, which is most likely a mistake."""
    before, now = record.conditions, conditions(trainer, sets)
    fixed = ["max_epochs", "max_steps", "limit_train_batches", "balance", "per_class"]
    fixed += ["validates"] if record.validation.ids else []
    if before["world_size"] == now["world_size"]:
        fixed += ["batch_size", "accumulate_grad_batches"]
    elif now["world_size"] > 1:
        fixed += ["world_size"]
    else:
        warnings.warn(
            f"The run had {before['world_size']} ranks, and is retrained in one process. For the same effective "
            f"batch, multiply batch_size by {before['world_size']}.",
            stacklevel=2,
        )
    if changed := differences(before, {name: now[name] for name in fixed}):
        raise UnlearningError(
            f"The retraining would not be the run's: {changed}. Nothing was changed: "
            "use the run's settings, or change them on purpose with a reselection."
        )
