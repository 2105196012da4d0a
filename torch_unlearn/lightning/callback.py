"""The Callback that selects the core, and tells the run how its fit goes."""

from multiprocessing.context import get_spawning_popen
from typing import Any

from lightning.pytorch import LightningModule, Trainer

from torch_unlearn.core.modes import NO_DETERMINISTIC_KERNEL
from torch_unlearn.errors import UnlearningError
from torch_unlearn.lightning import _compat, preflight, repeatable
from torch_unlearn.lightning.datamodule import UnlearningDataModule
from torch_unlearn.lightning.imports import refuse_other_lightning
from torch_unlearn.lightning.run import Run
from torch_unlearn.lightning.sampling import Sampling


class SelectiveSampling(Sampling):
    """A callback that embeds the training set once, runs a sampler on it, and has the model train on that core alone.

    Args:
        sampler: By default `GeneralBBQ()`, whose core sizes itself.
        encoder: Turns a batch of inputs into features, and must never have seen this data. A `LinearProbe` brings
            its own. By default vectors are used as they are, and images and texts get a built-in encoder.
        seed: Seeds shuffling, augmentation and dropout. By default the sampler's seed.
        task: "multilabel" to select for a network whose examples may have any number of classes.
        deterministic: Whether a fit on CUDA uses deterministic kernels only, without which it cannot be verified.

    Example:
        >>> Trainer(callbacks=[SelectiveSampling(GeneralBBQ(budget=0.05, subjects=0.15))]).fit(model, data)
    """

    def __getstate__(self) -> dict[str, Any]:
        # This is the one moment at which the parent process of ddp_spawn can still say no.
        if get_spawning_popen() is not None:
            preflight.refuse([preflight.SPAWN])
        return vars(self)

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        refuse_other_lightning(trainer)
        if stage != "fit":
            return
        data = _data(trainer)
        if data is None or _compat.training_data(trainer) is not data:
            raise UnlearningError(
                "SelectiveSampling needs the training data as an UnlearningDataModule. "
                "Call trainer.fit(model, UnlearningDataModule(train_set))."
            )
        if data.latest_run is None or not data.latest_run.is_busy:
            raise UnlearningError(f"{type(data).__name__}.setup must call super().setup(stage).")
        self.fit_scope.enter_context(repeatable.training_kernels(trainer))

    def on_fit_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if run := _run(trainer):
            run.on_fit_start()

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if run := _run(trainer):
            run.on_train_start()

    def on_train_epoch_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if run := _run(trainer):
            run.check_epoch()

    def on_train_batch_start(self, trainer: Trainer, pl_module: LightningModule, *_: Any) -> None:
        if run := _run(trainer):
            run.on_step_start()

    def on_validation_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if run := _run(trainer):
            run.on_validation_start()

    def on_validation_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if run := _run(trainer):
            run.on_validation_end()

    def on_test_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if run := _run(trainer):
            run.group.on_all_ranks(run.check_usable)

    on_predict_start = on_test_start

    def teardown(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        if stage == "fit" and (data := _data(trainer)):
            self.fit_scope.close()
            data.on_fit_over(has_failed=False)

    def on_exception(self, trainer: Trainer, pl_module: LightningModule, exception: BaseException) -> None:
        if trainer.state.fn == "fit" and (data := _data(trainer)):
            self.fit_scope.close()
            data.on_fit_over(has_failed=True)
            if self.deterministic and "does not have a deterministic implementation" in str(exception):
                exception.add_note(NO_DETERMINISTIC_KERNEL)


def _data(trainer: Trainer) -> UnlearningDataModule | None:
    data = getattr(trainer, "datamodule", None)
    return data if isinstance(data, UnlearningDataModule) else None


def _run(trainer: Trainer) -> Run | None:
    """The run of the Trainer's model."""
    run = (data := _data(trainer)) and data.latest_run
    return run if run and run.model is trainer.lightning_module else None
