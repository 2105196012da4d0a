"""The Callback that says how the core is selected, and tells the run how its fit goes."""

from multiprocessing.context import get_spawning_popen
from typing import Any

from lightning.pytorch import Callback, LightningModule, Trainer
from torch import nn

from torch_unlearn.core.labels import MULTICLASS, check_task
from torch_unlearn.core.limits import check_count
from torch_unlearn.core.modes import NO_DETERMINISTIC_KERNEL
from torch_unlearn.core.samplers.general_bbq import GeneralBBQ
from torch_unlearn.core.samplers.sampler import Sampler, resolve
from torch_unlearn.data.text import as_encoder
from torch_unlearn.errors import UnlearningError
from torch_unlearn.lightning import _compat

SPAWN = (
    "The strategies ddp_spawn, ddp_fork and ddp_notebook return only weights to the parent process, which would "
    "never learn the core. Use strategy='ddp'."
)


class SelectiveSampling(Callback):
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

    def __init__(
        self,
        sampler: Sampler | None = None,
        encoder: nn.Module | None = None,
        seed: int | None = None,
        *,
        task: str = MULTICLASS,
        deterministic: bool = True,
    ) -> None:
        self.sampler = GeneralBBQ() if sampler is None else sampler
        resolve(self.sampler, 1)
        check_task(task)
        self.task, self.deterministic = task, deterministic
        self.encoder = as_encoder(encoder)
        self.seed: int = getattr(self.sampler, "seed", 0) if seed is None else seed
        check_count(self.seed, "The seed", least=0)

    def __getstate__(self) -> dict[str, Any]:
        # This is the one moment at which the parent process of ddp_spawn can still say no.
        if get_spawning_popen() is not None:
            raise UnlearningError(SPAWN)
        return vars(self)

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        _compat.refuse_other_lightning(trainer)
        if stage != "fit":
            return
        if not hasattr(data := _compat.training_data(trainer), "latest_run"):
            raise UnlearningError(
                "SelectiveSampling needs the training data as an UnlearningDataModule. "
                "Call trainer.fit(model, UnlearningDataModule(train_set))."
            )
        if not (data.latest_run and data.latest_run.is_busy):
            raise UnlearningError(f"{type(data).__name__}.setup must call super().setup(stage).")

    def on_fit_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        _tell(trainer, "on_fit_start")

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        _tell(trainer, "on_train_start")

    def on_train_epoch_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        _tell(trainer, "on_epoch_start")

    def on_train_batch_start(self, trainer: Trainer, pl_module: LightningModule, batch: Any, batch_idx: int) -> None:
        _tell(trainer, "on_step_start", batch)

    def on_train_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        _tell(trainer, "on_steps_over")

    def on_validation_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        _tell(trainer, "before_use")

    on_test_start = on_predict_start = on_validation_start

    def on_save_checkpoint(self, trainer: Trainer, pl_module: LightningModule, checkpoint: dict[str, Any]) -> None:
        _tell(trainer, "on_dump", checkpoint)

    def teardown(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        if stage == "fit":
            _tell(trainer, "on_fit_over", False)

    def on_exception(self, trainer: Trainer, pl_module: LightningModule, exception: BaseException) -> None:
        if trainer.state.fn == "fit":
            _tell(trainer, "on_fit_over", True)
            if self.deterministic and "does not have a deterministic implementation" in str(exception):
                exception.add_note(NO_DETERMINISTIC_KERNEL)


def _tell(trainer: Trainer, event: str, *arguments: Any) -> None:
    """Call a method of the `Run` of the Trainer's model, if it has one."""
    run = getattr(getattr(trainer, "datamodule", None), "latest_run", None)
    if run is not None and run.model is trainer.lightning_module:
        getattr(run, event)(*arguments)


def sampling_of(trainer: Trainer) -> SelectiveSampling:
    found = [callback for callback in _compat.callbacks(trainer) if isinstance(callback, SelectiveSampling)]
    if len(found) > 1:
        raise UnlearningError(f"The Trainer has {len(found)} SelectiveSampling callbacks. Keep one.")
    if not found:
        raise UnlearningError("UnlearningDataModule needs a core. Add SelectiveSampling() to the Trainer's callbacks.")
    return found[0]
