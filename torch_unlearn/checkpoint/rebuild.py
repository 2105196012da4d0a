"""Bringing a checkpoint's run back with the objects that the user's `build` gives."""

import contextlib
import copy
from collections.abc import Iterator
from functools import partial
from typing import NamedTuple

from lightning.pytorch import LightningModule, Trainer

from torch_unlearn.checkpoint.opened import Build, Opened
from torch_unlearn.core.group import Group
from torch_unlearn.data.seeding import isolated
from torch_unlearn.errors import PendingError, UnlearningError
from torch_unlearn.files.checkpoints import Model, load, open_checkpoint
from torch_unlearn.files.record import RunRecord
from torch_unlearn.lightning import _compat, preflight, repeatable
from torch_unlearn.lightning.checkpoint_io import GuardedIO
from torch_unlearn.lightning.datamodule import UnlearningDataModule
from torch_unlearn.lightning.imports import refuse_other_lightning
from torch_unlearn.lightning.probe import LinearProbe
from torch_unlearn.lightning.run import Run, State
from torch_unlearn.lightning.saving import silence
from torch_unlearn.lightning.serving import restore_copy


class Built(NamedTuple):
    trainer: Trainer
    model: LightningModule
    data: UnlearningDataModule

    def restore(self, saved: Model) -> LightningModule:
        """A copy of the model with a checkpoint's weights, to be exported."""
        is_new = self.trainer.state.fn is None and not saved.record.probe
        return restore_copy(self.model, self.data, saved, partial(self._set_up, saved.record) if is_new else None)

    def _set_up(self, record: RunRecord, model: LightningModule) -> None:
        """Take a network to its run's starting point, as a retraining does. What `setup` reads is the core."""
        data, trainer = copy.copy(self.data), self.trainer
        if trainer.world_size > 1:
            # One process writes an export, and no other would answer it.
            trainer = Trainer(accelerator="cpu", devices=1, logger=False, max_epochs=trainer.max_epochs)
        data.adopt(trainer, model, record).state = State.RETRAINING
        _compat.attach_data(trainer, model, data)
        repeatable.check_fits(repeatable.shapes_of(model), record, whole=False)
        repeatable.rewind(model, record)
        data.setup("fit")
        model.setup("fit")
        model.configure_model()
        if not record.reads_core:
            repeatable.check_fits(repeatable.shapes_of(model), record, whole=True)
            repeatable.rewind(model, record)


def call_build(build: Build) -> Built:
    if not callable(build):
        raise UnlearningError("`build` must be the function itself, not what it returns. Leave out the parentheses.")
    with isolated():
        built = build()
    if isinstance(built, tuple | list):
        refuse_other_lightning(*built)
        built = tuple(map(_compat.without_compile_wrapper, built))
    kinds = (Trainer, LightningModule, UnlearningDataModule)
    if not (isinstance(built, tuple) and len(built) == 3 and all(map(isinstance, built, kinds))):
        given = ", ".join(type(part).__name__ for part in (built if isinstance(built, tuple) else [built]))
        raise UnlearningError(
            f"`build` must return a Trainer, a LightningModule and an UnlearningDataModule, in that order, not {given}."
        )
    return Built(*built)


def build_throwaway(build: Build) -> Built:
    """New objects for fits that are thrown away, with their logging turned off."""
    built = call_build(build)
    if built.data.latest_run is not None:
        raise UnlearningError(
            "`build` returned a DataModule that is already in use, and its model would be trained over. "
            "Have `build` make a new Trainer, model and DataModule."
        )
    silence(built.trainer)
    return built


def join_ranks(opened: Opened, trainer: Trainer) -> None:
    """Start and connect the ranks of a Trainer that has several, as its fit would. Only the first keeps the ledger."""
    if trainer.world_size == 1:
        return
    preflight.refuse(preflight.of_strategy(trainer))
    strategy = trainer.strategy
    if strategy.launcher is None:
        strategy.setup_environment()
    else:
        strategy.launcher.launch(strategy.setup_environment, trainer=trainer)
    opened.on_rank_zero = Group(distributed=True).on_rank_zero
    if not trainer.is_global_zero:
        opened.found = None


def check_retraining(opened: Opened, built: Built) -> None:
    """Refuse another schedule, or other hyperparameters, than the run's."""
    repeatable.check_schedule(built.trainer, built.data, opened.record)
    if changed := repeatable.changed_hyperparameters(built.model, load(opened.path)):
        raise UnlearningError(
            f"`build` gives other hyperparameters than the run's: {changed}. Use the run's, or change them on purpose "
            "with a reselection."
        )


@contextlib.contextmanager
def restore_run(opened: Opened, built: Built, writes: bool = True) -> Iterator[Run]:
    """The checkpoint's run, ready to be fitted again. `build` may have given the very objects that trained it."""
    trainer, model, data = built
    if opened.record.probe != isinstance(model, LinearProbe):
        raise UnlearningError(
            f"{opened.path} holds another kind of model than the {type(model).__name__} from `build`."
        )
    before = run, ledger = data.latest_run, data.found_ledger
    try:
        if ledger is None or opened.found is None or ledger.path != opened.found.path:
            data.found_ledger = opened.found
        if run is None or run.trainer is not trainer or run.model is not model:
            run = data.latest_run = _new_run(open_checkpoint(opened.path), built, writes)
        with run.retraining():
            yield run
    except UnlearningError as error:
        if not isinstance(error, PendingError):
            data.latest_run, data.found_ledger = before
        raise


def _new_run(saved: Model, built: Built, writes: bool) -> Run:
    trainer, model, data = built
    run = Run(data, trainer, model, writes)
    run.prepare(GuardedIO(trainer, data))
    if saved.record.probe:
        try:
            model.load_state_dict(saved.checkpoint["state_dict"])
        except RuntimeError as error:
            raise UnlearningError(f"The probe from `build` does not match the checkpoint: {error}") from error
        model.trainer = trainer
    run.take(saved.record)
    return run
