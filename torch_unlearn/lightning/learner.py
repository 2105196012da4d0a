"""The learner of any model but a `LinearProbe`: it forgets by training again from the start."""

import signal
import threading
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from lightning.pytorch import LightningModule, Trainer
from lightning.pytorch.trainer.states import TrainerStatus

from torch_unlearn.core.group import Group
from torch_unlearn.data.seeding import isolated
from torch_unlearn.errors import UnlearningError
from torch_unlearn.files.record import RunRecord
from torch_unlearn.files.tensors import state_digest
from torch_unlearn.ledger.index import File
from torch_unlearn.lightning import _compat, repeatable
from torch_unlearn.lightning.blocking import unblock
from torch_unlearn.lightning.datasets import Datasets
from torch_unlearn.lightning.saving import dump, model_checkpoints
from torch_unlearn.lightning.snapshot import Snapshot
from torch_unlearn.lightning.staging import Staging
from torch_unlearn.requests.protocols import CannotCompare, CoreRows, expect_conditions


class NetworkLearner:
    """A Trainer, a model and its data, which can be put back as they were and fitted again.

    Args:
        snapshot: Their state before training. A model that was only loaded has none.

    Attributes:
        is_behind: Whether a refit was begun and not finished, so that the model is not what `record` says.
        staging: Where the checkpoints of a refit in progress go.
        observer: While set, it is shown those checkpoints, and nothing is written.
    """

    def __init__(
        self, trainer: Trainer, model: LightningModule, data: Datasets, record: RunRecord, snapshot: Snapshot | None
    ) -> None:
        self.trainer, self.model, self.data, self.record, self.snapshot = trainer, model, data, record, snapshot
        self.group = Group(trainer.world_size > 1)
        self.best: Path | None = None
        self.is_behind = False
        self.staging: Staging | None = None
        self.observer: Callable[[dict[str, Any]], None] | None = None
        self.watched_step: int | None = None

    def check(self, record: RunRecord | None) -> None:
        if self.snapshot is None:
            raise UnlearningError(
                "This model was loaded, not trained here, so it cannot be retrained in place. Nothing was changed: "
                "call unlearn_checkpoint(path, build=...) and load the result."
            )
        repeatable.check_fits(self.snapshot.shapes, record or self.record, whole=False)
        if record is not None:
            self.group.on_rank_zero(lambda: self.data.source.check_core(record.manifest))

    def refit(self, record: RunRecord, rows: CoreRows | None = None, old: Sequence[File] = ()) -> list[Path]:
        assert self.snapshot is not None
        before = [saver.state_dict() for saver in model_checkpoints(self.trainer)]
        self.record, self.is_behind, self.best = record, True, None
        unblock(self.model)
        self.snapshot.restore()
        repeatable.rewind(self.model, record)
        written = []
        with isolated():
            if record.manifest.ids:
                written = self._fit(old)
            else:
                self._leave_untrained(before)
        self.is_behind = False
        return written

    def _fit(self, old: Sequence[File]) -> list[Path]:
        trainer = self.trainer
        staging = self.staging = None if self.observer else Staging(self.record.run, self.data.found_ledger, old)
        on_interrupt = signal.getsignal(signal.SIGINT)
        _compat.allow_resuming(trainer, False)
        try:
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
            self.staging = None
            _compat.allow_resuming(trainer, True)
        ranked = [saver.best_model_path for saver in model_checkpoints(trainer) if saver.monitor]
        self.best = next((Path(path) for path in ranked if path), None)
        return written

    def _leave_untrained(self, saver_states: list[dict[str, Any]]) -> None:
        """An empty core leaves the initial weights. Nothing is saved, so the old files are replaced where they are."""
        _compat.attach_data(self.trainer, self.model, self.data)
        self.trainer.state.status = TrainerStatus.FINISHED
        self.model.configure_model()
        repeatable.rewind(self.model, self.record)
        for saver, state in zip(model_checkpoints(self.trainer), saver_states, strict=False):
            saver.best_model_path, saver.last_model_path = state["best_model_path"], state["last_model_path"]

    def checkpoint(self) -> dict[str, Any]:
        return dump(self.trainer, self.model)

    def verify(self, checkpoint: dict[str, Any]) -> bool:
        record, trainer, step = self.record, self.trainer, checkpoint["global_step"]
        conditions = repeatable.conditions(trainer, self.data)
        # Most releases leave the bits alone, so another one is worth the refit.
        expect_conditions(record, {name: now for name, now in conditions.items() if name != "torch_unlearn"})
        self.check(record)
        refits: set[str] = set()

        def observe(refit: dict[str, Any]) -> None:
            if refit["global_step"] == step:
                refits.add(state_digest(refit["state_dict"]))

        self.observer, self.watched_step = observe, step
        try:
            self.refit(record)
            observe(self.checkpoint())
        finally:
            self.observer = self.watched_step = None
        # Only the first rank saves, and the others' buffers may differ from its own.
        if self.group.on_rank_zero(lambda: state_digest(checkpoint["state_dict"]) in refits):
            return True
        expect_conditions(record, conditions)
        if changed := repeatable.changed_hyperparameters(self.model, checkpoint):
            raise CannotCompare(f"{changed}. Build the model as the run did.")
        if self.record.core_key != record.core_key:
            raise CannotCompare("other validation examples steer the fit. Give the DataModule the run's.")
        if trainer.strategy.root_device.type != "cpu" and conditions.get("deterministic") is not True:
            raise CannotCompare("GPU kernels vary from run to run. Train on a CPU, or on CUDA with deterministic=True.")
        return False
