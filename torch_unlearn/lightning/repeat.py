"""What makes a fit repeatable: its starting weights, and the conditions that its bits depend on."""

import warnings
from typing import TYPE_CHECKING, Any

import lightning
import torch
from lightning.pytorch import LightningModule, Trainer
from torch import Tensor, nn

from torch_unlearn.errors import UnlearningError, some
from torch_unlearn.store.record import Record, environment

if TYPE_CHECKING:
    from torch_unlearn.lightning.datamodule import UnlearningDataModule

_TRAINER_SETTINGS = (
    "world_size",
    "max_epochs",
    "max_steps",
    "precision",
    "accumulate_grad_batches",
    "gradient_clip_val",
    "limit_train_batches",
)


def conditions(trainer: Trainer, data: "UnlearningDataModule") -> dict[str, Any]:
    settings = {name: getattr(trainer, name) for name in _TRAINER_SETTINGS}
    if settings["max_epochs"] is None:
        # What Lightning puts there when the fit starts.
        settings["max_epochs"] = 1000 if trainer.max_steps == -1 else -1
    loading = {"batch_size": data.batch_size, "shuffle": data.shuffle, "drop_last": data.drop_last}
    versions = {"lightning": lightning.__version__, "validates": data.val_dataset is not None}
    device = trainer.strategy.root_device
    return environment(device) | versions | settings | loading | (_gpu_kernels() if device.type == "cuda" else {})


def _gpu_kernels() -> dict[str, Any]:
    """The process-wide switches that decide which kernels a GPU runs."""
    matmul = torch.backends.cuda.matmul
    # Where torch has `fp32_precision`, reading `allow_tf32` can raise.
    tf32 = matmul.fp32_precision == "tf32" if hasattr(matmul, "fp32_precision") else matmul.allow_tf32
    return {
        "deterministic": torch.are_deterministic_algorithms_enabled(),
        "benchmark": torch.backends.cudnn.benchmark,
        "tf32_matmul": tf32,
    }


def check_schedule(trainer: Trainer, data: "UnlearningDataModule", record: Record) -> None:
    """Refuse to replace a model by one that is trained on another schedule, which is most likely a mistake."""
    before, now = record.conditions, conditions(trainer, data)
    fixed = ["max_epochs", "max_steps", "limit_train_batches"]
    if before["world_size"] == now["world_size"]:
        fixed += ["batch_size", "accumulate_grad_batches"]
    else:
        warnings.warn(
            f"The run had {before['world_size']} ranks, and is retrained in one process. For the same effective "
            f"batch, multiply batch_size by {before['world_size']}.",
            stacklevel=2,
        )
    if differing := [f"{name} was {before[name]} and is {now[name]}" for name in fixed if before[name] != now[name]]:
        raise UnlearningError(
            f"The retraining would not be the run's: {'; '.join(differing)}. Nothing was changed: "
            "use the run's settings, or change them on purpose with a reselection."
        )


def changed_hyperparameters(model: LightningModule, checkpoint: dict[str, Any]) -> list[str]:
    before = checkpoint.get("hyper_parameters", {})
    shared = [name for name in before if name in model.hparams]
    return [
        f"{n} was {before[n]!r} and is {model.hparams[n]!r}"
        for n in shared
        if repr(before[n]) != repr(model.hparams[n])
    ]


def _tensors(model: nn.Module) -> dict[str, Tensor]:
    tensors = dict(model.named_parameters()) | dict(model.named_buffers())
    return {name: tensor for name, tensor in tensors.items() if not nn.parameter.is_lazy(tensor)}


def starting_point(model: LightningModule) -> dict[str, Any]:
    """The fields of a `Record` that describe the untrained model."""
    return {
        "initial": {name: tensor.detach().to("cpu", copy=True) for name, tensor in _tensors(model).items()},
        "eval_modules": [name for name, module in model.named_modules() if not module.training],
    }


def check_fits(model: LightningModule, record: Record, whole: bool) -> None:
    """Refuse a model with a tensor that the run's starting point cannot overwrite, or, if `whole`, without one."""
    tensors = _tensors(model)
    wrong = [name for name, tensor in tensors.items() if getattr(record.initial.get(name), "shape", 0) != tensor.shape]
    if wrong := wrong + [name for name in record.initial if whole and name not in tensors]:
        raise UnlearningError(
            f"The model differs from the one that the run started with, in {some(wrong)}. "
            "Build the same architecture, with any lazy modules not yet initialised."
        )


def rewind(model: LightningModule, record: Record) -> None:
    """Give the model the run's starting point, whatever weights it came with."""
    with torch.no_grad():
        for name, tensor in _tensors(model).items():
            tensor.copy_(record.initial[name])
    for name, module in model.named_modules():
        module.training = name not in record.eval_modules
