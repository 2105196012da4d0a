"""Bringing a checkpoint's run back with the objects that the user's `build` gives."""

import contextlib
from collections.abc import Iterator
from typing import NamedTuple

from lightning.pytorch import LightningModule, Trainer

from torch_unlearn.checkpoint.opened import Build, Opened
from torch_unlearn.core.group import Group
from torch_unlearn.data.seeding import isolated
from torch_unlearn.errors import PendingError, UnlearningError
from torch_unlearn.files.checkpoints import Model, load, open_checkpoint
from torch_unlearn.lightning import _compat, preflight
from torch_unlearn.lightning._compat import refuse_other_lightning
from torch_unlearn.lightning.datamodule import GuardedIO, UnlearningDataModule, check_kind, kind_of_run
from torch_unlearn.lightning.network_run import changed_hyperparameters, check_schedule
from torch_unlearn.lightning.outputs import silence
from torch_unlearn.lightning.run import Run


class Built(NamedTuple):
    """What a `build` has returned."""

    trainer: Trainer
    model: LightningModule
    data: UnlearningDataModule

    def new_run(self, writes: bool = False) -> Run:
        return kind_of_run(self.model)(self.data, self.trainer, self.model, writes)

    def restore(self, saved: Model) -> LightningModule:
        """A copy of the model with a checkpoint's weights, to be exported."""
        return self.new_run().restore(saved)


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
    if built.data.sets.latest_run is not None:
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
    check_schedule(built.trainer, built.data.sets, opened.record)
    if changed := changed_hyperparameters(built.model, load(opened.path)):
        raise UnlearningError(
            f"`build` gives other hyperparameters than the run's: {changed}. Use the run's, or change them on purpose "
            "with a reselection."
        )


@contextlib.contextmanager
def restore_run(opened: Opened, built: Built, writes: bool = True) -> Iterator[Run]:
    """The checkpoint's run, ready to be fitted again. `build` may have given the very objects that trained it."""
    trainer, model, data = built
    check_kind(model, opened.record, opened.path)
    before = run, ledger = data.sets.latest_run, data.sets.found_ledger
    try:
        if ledger is None or opened.found is None or ledger.path != opened.found.path:
            data.sets.found_ledger = opened.found
        if run is None or run.trainer is not trainer or run.model is not model:
            run = data.sets.latest_run = built.new_run(writes)
            preflight.refuse(run.problems(GuardedIO(trainer, data)))
            run.reopen(open_checkpoint(opened.path))
        with run.retraining():
            yield run
    except UnlearningError as error:
        if not isinstance(error, PendingError):
            data.sets.latest_run, data.sets.found_ledger = before
        raise
