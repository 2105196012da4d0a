"""Everything that would void a law, found before training and listed at once."""

from typing import TYPE_CHECKING, Any

import torch
from lightning.pytorch import LightningModule, Trainer
from lightning.pytorch.callbacks import BatchSizeFinder, LearningRateFinder, Timer
from lightning.pytorch.plugins import TorchCheckpointIO
from lightning.pytorch.strategies import DDPStrategy, SingleDeviceStrategy
from torch import nn

from torch_unlearn.data.rows import is_folder, unwrap
from torch_unlearn.errors import UnlearningError
from torch_unlearn.lightning.probe import LinearProbe
from torch_unlearn.lightning.saving import GuardedIO
from torch_unlearn.store import files

if TYPE_CHECKING:
    from torch_unlearn.lightning.datamodule import UnlearningDataModule

SPAWN = (
    "The strategies ddp_spawn, ddp_fork and ddp_notebook return only weights to the parent process, which would "
    "never learn the core. Use strategy='ddp'."
)
VALIDATION = (
    "Validation examples are also in the training set, so an erased one would still steer early stopping, "
    "checkpoints and metrics. Split them off first, as torch.utils.data.random_split does."
)


def check(
    trainer: Trainer, model: LightningModule, data: "UnlearningDataModule", encoder: Any, more: list[str]
) -> None:
    problems = [*_of_trainer(trainer), *_of_checkpoints(model, data), *more]
    if isinstance(model, LinearProbe):
        if encoder is not None and encoder is not model.encoder:
            problems.append("SelectiveSampling has another encoder than the LinearProbe. Give it to the probe alone.")
    else:
        problems += _of_network(trainer, model, data, encoder)
    refuse(problems)


def refuse(problems: list[str]) -> None:
    if problems:
        raise UnlearningError("This run could not forget exactly:\n" + "\n".join(f"- {text}" for text in problems))


def _of_trainer(trainer: Trainer) -> list[str]:
    problems, strategy = [], trainer.strategy
    if type(strategy) not in (SingleDeviceStrategy, DDPStrategy):
        problems.append(f"The strategy {type(strategy).__name__} is not tested. Use one device, or strategy='ddp'.")
    elif getattr(strategy, "_start_method", "popen") != "popen":
        problems.append(SPAWN)
    if strategy.root_device.type not in ("cpu", "cuda"):
        problems.append(f"The device {strategy.root_device} has no exact float64 arithmetic. Set accelerator='cpu'.")
    if type(strategy.checkpoint_io) not in (TorchCheckpointIO, GuardedIO):
        problems.append(
            f"{type(strategy.checkpoint_io).__name__} writes files that the ledger cannot track. Remove it."
        )
    for callback in trainer.callbacks:  # type: ignore[attr-defined]
        if isinstance(callback, LearningRateFinder | BatchSizeFinder):
            problems.append(
                f"{type(callback).__name__} (lr_find, scale_batch_size) trains on the core and leaves its result in "
                "the model. Run it with another model and Trainer on data that is never erased, and copy the value."
            )
    return problems


def _of_checkpoints(model: LightningModule, data: "UnlearningDataModule") -> list[str]:
    problems = []
    if data.hparams.keys() & {"train_dataset", "ids", "subjects"} or not _loads_safely(dict(data.hparams)):
        problems.append("The DataModule's save_hyperparameters() would write the dataset into checkpoints. Remove it.")
    if unsafe := [name for name, value in model.hparams.items() if not _loads_safely(value)]:
        problems.append(
            f"The model's hyperparameters {unsafe} would keep its checkpoints from loading with weights_only=True. "
            f"Make them plain values, or call save_hyperparameters(ignore={unsafe})."
        )
    return problems


def _loads_safely(value: Any) -> bool:
    try:
        content = files.serialize({"value": value})
        content.seek(0)
        torch.load(content, weights_only=True)
    except Exception:
        return False
    return True


def _storages(module: nn.Module) -> set[int]:
    tensors = (*module.parameters(), *module.buffers())
    return {t.untyped_storage().data_ptr() for t in tensors if not nn.parameter.is_lazy(t) and t.numel()}


def _of_network(trainer: Trainer, model: LightningModule, data: "UnlearningDataModule", encoder: Any) -> list[str]:
    problems = []
    owner = getattr(encoder, "__self__", encoder)
    if isinstance(owner, nn.Module) and _storages(owner) & _storages(model):
        problems.append(
            "The encoder shares parameters with the model being trained, so it would learn from the data. "
            "Pass a copy: encoder=copy.deepcopy(...)."
        )
    if data.val_dataset is not None and overlap(data.train_dataset, data.val_dataset):
        problems.append(VALIDATION)
    if trainer.global_step:
        problems.append("This Trainer has already trained, and cannot start again. Make a new one.")
    callbacks = trainer.callbacks  # type: ignore[attr-defined]
    if any(isinstance(callback, Timer) and callback.time_remaining() is not None for callback in callbacks):
        problems.append("max_time stops at a step that differs from run to run. Use max_epochs or max_steps.")
    return problems


def overlap(train: Any, val: Any) -> bool:
    (train, train_indices), (val, val_indices) = unwrap(train), unwrap(val)
    if is_folder(train) and is_folder(val):
        return not {train.samples[i][0] for i in train_indices}.isdisjoint(val.samples[i][0] for i in val_indices)
    return train is val and not set(train_indices).isdisjoint(val_indices)
