"""The Callback that selects the core."""

from multiprocessing.context import get_spawning_popen
from typing import TYPE_CHECKING, Any

from lightning.pytorch import Callback, LightningModule, Trainer
from torch import nn

from torch_unlearn.core.limits import check_count
from torch_unlearn.core.samplers import GeneralBBQ, Sampler, resolve
from torch_unlearn.errors import UnlearningError
from torch_unlearn.lightning import preflight

if TYPE_CHECKING:
    from torch_unlearn.lightning.custody import Custody


class SelectiveSampling(Callback):
    """Embeds the training set once, runs a sampler on it, and has the model train on the queried core alone.

    Args:
        sampler: By default `GeneralBBQ(budget=0.1)`.
        encoder: Turns a batch of inputs into features, and must never have seen this data. A `LinearProbe` brings
            its own. By default vectors are used as they are, and images get a built-in encoder.
        seed: Seeds shuffling, augmentation and dropout. By default the sampler's seed.
    """

    def __init__(
        self, sampler: Sampler | None = None, encoder: nn.Module | None = None, seed: int | None = None
    ) -> None:
        self.sampler = GeneralBBQ() if sampler is None else sampler
        resolve(self.sampler, 1)
        self.encoder = encoder
        self.seed: int = getattr(self.sampler, "seed", 0) if seed is None else seed
        check_count(self.seed, "The seed", least=0)

    def __getstate__(self) -> dict[str, Any]:
        # This is the one moment at which the parent process of ddp_spawn can still say no.
        if get_spawning_popen() is not None:
            preflight.refuse([preflight.SPAWN])
        return vars(self)

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        if stage != "fit":
            return
        custody = _custody(trainer)
        if custody is None or trainer.fit_loop._data_source.instance is not custody.data:
            raise UnlearningError(
                "SelectiveSampling needs the training data as an UnlearningDataModule. "
                "Call trainer.fit(model, UnlearningDataModule(train_set))."
            )
        if custody.run is None or custody.run.trainer is not trainer:
            raise UnlearningError(f"{type(custody.data).__name__}.setup must call super().setup(stage).")

    def on_fit_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if custody := _custody(trainer):
            custody.on_fit_start()

    def _check(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if (custody := _custody(trainer)) and custody.run and custody.run.model is pl_module:
            custody.run.group.on_all_ranks(custody.run.check_usable)

    # Another process may have erased a core example since the last epoch.
    on_train_epoch_start = on_validation_start = on_test_start = on_predict_start = _check

    def teardown(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        if custody := _custody(trainer):
            custody.on_end()

    def on_exception(self, trainer: Trainer, pl_module: LightningModule, exception: BaseException) -> None:
        self.teardown(trainer, pl_module, "")


def _custody(trainer: Trainer) -> "Custody | None":
    return getattr(getattr(trainer, "datamodule", None), "custody", None)


def find_callback(trainer: Trainer) -> SelectiveSampling | None:
    found = [callback for callback in getattr(trainer, "callbacks", ()) if isinstance(callback, SelectiveSampling)]
    if len(found) > 1:
        raise UnlearningError(f"The Trainer has {len(found)} SelectiveSampling callbacks. Keep one.")
    return found[0] if found else None
