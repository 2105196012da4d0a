"""What makes a fit repeatable: its starting weights, and the conditions that its bits depend on."""

import warnings
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import lightning
import torch
from lightning.pytorch import LightningModule, Trainer
from torch import Tensor, nn

from torch_unlearn.core import modes
from torch_unlearn.data.pretrained import PretrainedEncoder
from torch_unlearn.errors import UnlearningError, some
from torch_unlearn.files.record import RunRecord
from torch_unlearn.files.tensors import environment
from torch_unlearn.lightning.datasets import Datasets
from torch_unlearn.lightning.sampling import sampling_of
from torch_unlearn.requests.protocols import differences

_TRAINER_SETTINGS = (
    "world_size",
    "max_epochs",
    "max_steps",
    "precision",
    "accumulate_grad_batches",
    "gradient_clip_val",
    "limit_train_batches",
)


def conditions(trainer: Trainer, data: Datasets) -> dict[str, Any]:
    settings = {name: getattr(trainer, name) for name in _TRAINER_SETTINGS}
    if settings["max_epochs"] is None:
        # What Lightning puts there when the fit starts.
        settings["max_epochs"] = 1000 if trainer.max_steps == -1 else -1
    loading = {"batch_size": data.batch_size, "shuffle": data.shuffle, "drop_last": data.drop_last}
    loading["balance"] = data.balance
    versions = {"lightning": lightning.__version__, "validates": data.val_dataset is not None}
    device = trainer.strategy.root_device
    switches = _gpu_kernels(trainer) if device.type == "cuda" else {}
    return environment(device) | versions | settings | loading | switches


def training_kernels(trainer: Trainer) -> AbstractContextManager[None]:
    """The kernels of a fit: on CUDA deterministic ones, unless the user has turned that off."""
    is_wanted = trainer.strategy.root_device.type == "cuda" and sampling_of(trainer).deterministic
    return modes.deterministic_kernels() if is_wanted else nullcontext()


def _gpu_kernels(trainer: Trainer) -> dict[str, Any]:
    with training_kernels(trainer):
        return modes.switches()


def check_schedule(trainer: Trainer, data: Datasets, record: RunRecord) -> None:
    """Refuse to replace a model by one that is trained on another schedule, which is most likely a mistake."""
    before, now = record.conditions, conditions(trainer, data)
    fixed = ["max_epochs", "max_steps", "limit_train_batches", "balance"]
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


def changed_hyperparameters(model: LightningModule, checkpoint: dict[str, Any]) -> str:
    return differences(checkpoint.get("hyper_parameters", {}), dict(model.hparams))


def tensors_of(model: nn.Module) -> dict[str, Tensor]:
    """The parameters and buffers that have values."""
    tensors = dict(model.named_parameters()) | dict(model.named_buffers())
    return {name: tensor for name, tensor in tensors.items() if not nn.parameter.is_lazy(tensor)}


def starting_point(model: LightningModule) -> dict[str, Any]:
    """The fields of a `RunRecord` that describe the untrained model."""
    return {
        "initial": {name: tensor.detach().to("cpu", copy=True) for name, tensor in tensors_of(model).items()},
        "eval_modules": [name for name, module in model.named_modules() if not module.training],
    }


def check_fits(shapes: dict[str, torch.Size], record: RunRecord, whole: bool) -> None:
    """Refuse a model with a tensor that the run's starting point cannot overwrite, or, if `whole`, without one."""
    wrong = [name for name, shape in shapes.items() if getattr(record.initial.get(name), "shape", None) != shape]
    if wrong := wrong + [name for name in record.initial if whole and name not in shapes]:
        raise UnlearningError(
            f"The model differs from the one that the run started with, in {some(wrong)}. "
            "Build the same architecture, with any lazy modules not yet initialised."
        )


def shapes_of(model: nn.Module) -> dict[str, torch.Size]:
    return {name: tensor.shape for name, tensor in tensors_of(model).items()}


def rewind(model: LightningModule, record: RunRecord) -> None:
    """Give the model the run's starting point, whatever weights it came with."""
    with torch.no_grad():
        for name, tensor in tensors_of(model).items():
            if (start := record.initial.get(name)) is not None:
                # A Trainer's precision may have cast the tensor since.
                tensor.data = tensor.data.to(start.dtype)
                tensor.copy_(start)
                tensor.grad = None
    for name, module in model.named_modules():
        module.training = name not in record.eval_modules
        if isinstance(module, PretrainedEncoder):
            module.follow_sides()
