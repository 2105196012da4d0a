"""Everything in a set-up that would void a law, found before any data is read and listed at once."""

from typing import Any

from lightning.pytorch import LightningModule, Trainer
from lightning.pytorch.callbacks import (
    BatchSizeFinder,
    LearningRateFinder,
    StochasticWeightAveraging,
    Timer,
    WeightAveraging,
)
from lightning.pytorch.plugins import TorchCheckpointIO
from lightning.pytorch.strategies import DDPStrategy, SingleDeviceStrategy
from torch import nn

from torch_unlearn.data.encoders import modules_of
from torch_unlearn.data.folders import is_folder
from torch_unlearn.data.rows import unwrap
from torch_unlearn.errors import UnlearningError
from torch_unlearn.files import disk
from torch_unlearn.files.checkpoints import unsafe_types
from torch_unlearn.lightning import _compat, steering
from torch_unlearn.lightning.datasets import Datasets
from torch_unlearn.lightning.probe import LinearProbe
from torch_unlearn.lightning.repeatable import tensors_of
from torch_unlearn.lightning.sampling import sampling_of
from torch_unlearn.lightning.saving import TrackedIO, model_checkpoints, output_places

SPAWN = (
    "The strategies ddp_spawn, ddp_fork and ddp_notebook return only weights to the parent process, which would "
    "never learn the core. Use strategy='ddp'."
)
VALIDATION = (
    "Validation examples are also in the training set, so examples outside the core would steer early stopping, "
    "checkpoints and metrics. Split them off first, as torch.utils.data.random_split does."
)


def problems(trainer: Trainer, model: LightningModule, data: Datasets) -> list[str]:
    found = [*_of_trainer(trainer), *_of_outputs(trainer), *_of_hyperparameters(model, data)]
    encoder = sampling_of(trainer).encoder
    if isinstance(model, LinearProbe):
        return found + _of_probe(trainer, model, encoder)
    return found + _of_network(trainer, model, data, encoder) + steering.of_clock(trainer, model, data)


def refuse(problems: list[str]) -> None:
    if problems:
        raise UnlearningError("This run could not forget exactly:\n" + "\n".join(f"- {text}" for text in problems))


def of_strategy(trainer: Trainer) -> list[str]:
    problems, strategy = [], trainer.strategy
    if type(strategy) not in (SingleDeviceStrategy, DDPStrategy):
        problems.append(f"The strategy {type(strategy).__name__} is not tested. Use one device, or strategy='ddp'.")
    elif isinstance(strategy, DDPStrategy) and _compat.start_method(trainer) != "popen":
        problems.append(SPAWN)
    if strategy.root_device.type not in ("cpu", "cuda", "mps"):
        problems.append(f"The device {strategy.root_device} is not tested. Set accelerator='cpu'.")
    return problems


def _of_trainer(trainer: Trainer) -> list[str]:
    problems = of_strategy(trainer)
    if trainer.global_step:
        problems.append("This Trainer has already trained, and cannot start again. Make a new one.")
    for callback in _compat.callbacks(trainer):
        if isinstance(callback, LearningRateFinder | BatchSizeFinder):
            problems.append(
                f"{type(callback).__name__} (lr_find, scale_batch_size) trains on the core and leaves its result in "
                "the model. Run it with another model and Trainer on data that is never erased, and copy the value."
            )
    return problems


def _of_outputs(trainer: Trainer) -> list[str]:
    problems, plugin = [], trainer.strategy.checkpoint_io
    if type(plugin) is not TorchCheckpointIO and not isinstance(plugin, TrackedIO):
        problems.append(f"{type(plugin).__name__} writes files that the ledger cannot track. Remove it.")
    others = [getattr(callback, "ckpt_path", "") for callback in trainer.checkpoint_callbacks]
    for place in filter(disk.is_remote, dict.fromkeys([trainer.default_root_dir, *output_places(trainer), *others])):
        problems.append(f"{place} is remote, where files cannot be replaced atomically. Use a local folder.")
    for logger in filter(_compat.may_copy_checkpoints, trainer.loggers if model_checkpoints(trainer) else ()):
        problems.append(
            f"{type(logger).__name__} copies checkpoints, which hold the core, to where no request can reach them. "
            "Set log_model=False."
        )
    return problems


def _of_hyperparameters(model: LightningModule, data: Datasets) -> list[str]:
    problems = []
    if any(name.endswith(("dataset", "ids", "subjects")) for name in data.hparams) or unsafe_types(dict(data.hparams)):
        problems.append("The DataModule's save_hyperparameters() would write the dataset into checkpoints. Remove it.")
    if unsafe := [name for name, value in model.hparams.items() if unsafe_types(value)]:
        problems.append(
            f"The model's hyperparameters {unsafe} would keep its checkpoints from loading with weights_only=True. "
            f"Make them plain values, or call save_hyperparameters(ignore={unsafe})."
        )
    return problems


def _of_probe(trainer: Trainer, probe: LinearProbe, encoder: Any) -> list[str]:
    problems = []
    if encoder is not None and encoder is not probe.encoder:
        problems.append("SelectiveSampling has another encoder than the LinearProbe. Give it to the probe alone.")
    for callback in _compat.callbacks(trainer):
        if isinstance(callback, WeightAveraging | StochasticWeightAveraging):
            problems.append(
                f"A LinearProbe is solved in one step, so {type(callback).__name__} only copies it. Remove it."
            )
    return problems


def _storages(module: nn.Module) -> set[int]:
    return {tensor.untyped_storage().data_ptr() for tensor in tensors_of(module).values() if tensor.numel()}


def _of_network(trainer: Trainer, model: LightningModule, data: Datasets, encoder: Any) -> list[str]:
    problems = []
    if any(_storages(module) & _storages(model) for module in modules_of(encoder)):
        problems.append(
            "The encoder shares parameters with the model being trained, so it would learn from the data. "
            "Pass a copy: encoder=copy.deepcopy(...)."
        )
    if any(overlap(data.source.rows.dataset, source.rows.dataset) for source in data.sets_of("val")):
        problems.append(VALIDATION)
    if trainer.overfit_batches:  # type: ignore[attr-defined]
        problems.append("overfit_batches replaces the core's loader. Use limit_train_batches and shuffle=False.")
    callbacks = _compat.callbacks(trainer)
    if any(isinstance(callback, Timer) and callback.time_remaining() is not None for callback in callbacks):
        problems.append("max_time stops at a step that differs from run to run. Use max_epochs or max_steps.")
    return problems


def overlap(train: Any, val: Any) -> bool:
    (train, train_indices), (val, val_indices) = unwrap(train), unwrap(val)
    if is_folder(train) and is_folder(val):
        return not {train.samples[i][0] for i in train_indices}.isdisjoint(val.samples[i][0] for i in val_indices)
    return train is val and not set(train_indices).isdisjoint(val_indices)
