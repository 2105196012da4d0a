"""A run's model as a module to export, and the inputs that it takes."""

import copy
from collections.abc import Callable
from typing import Any

import torch
from lightning.pytorch import LightningModule
from torch import Tensor
from torch.overrides import TorchFunctionMode

from torch_unlearn.core.ids import key
from torch_unlearn.data.keys import input_of
from torch_unlearn.data.preparation import ImageEncoder
from torch_unlearn.data.seeding import isolated
from torch_unlearn.errors import UnlearningError
from torch_unlearn.files.checkpoints import Model
from torch_unlearn.files.exports import Inputs
from torch_unlearn.files.record import KEY, RunRecord
from torch_unlearn.lightning import _compat
from torch_unlearn.lightning.datasets import Datasets
from torch_unlearn.lightning.probe import LinearProbe


class _CopyResults(TorchFunctionMode):
    """Lets `deepcopy` pass a tensor with a gradient's history, such as a loss that a trained model has kept."""

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function is Tensor.__deepcopy__ and not args[0].is_leaf:
            return args[0].detach().clone()
        return function(*args, **kwargs or {})


def restore_copy(
    model: LightningModule, data: Datasets, saved: Model, set_up: Callable[[LightningModule], None] | None = None
) -> LightningModule:
    """A copy of a model with a checkpoint's weights, in eval mode on the CPU. The model itself may be in use.

    Args:
        set_up: For a network that no Trainer has run, what does the work of a fit before its first step.
    """
    checkpoint = saved.checkpoint
    with isolated(), torch.inference_mode(False):
        with _CopyResults():
            twin = copy.deepcopy(model, {id(part): part for part in (data, data.trainer)})
        _compat.drop_compiled_steps(twin)
        if set_up is None:
            twin.configure_model()
        else:
            set_up(twin)
        if KEY in checkpoint:
            twin.on_load_checkpoint(checkpoint)
        try:
            twin.load_state_dict(checkpoint["state_dict"], strict=twin.strict_loading)
        except RuntimeError as error:
            raise UnlearningError(
                f"The model does not match the checkpoint: {error}\nHave `build` make the run's model."
            ) from error
        return twin.cpu().eval().requires_grad_(False)


def inputs_of(model: LightningModule, data: Datasets, record: RunRecord) -> Inputs:
    """What the model's `forward` takes: Lightning's `example_input_array`, or else what the dataset gives."""
    example = model.example_input_array
    if example is None:
        with isolated():
            example = (_first_batch(model, data, record),)
    if isinstance(example, dict):
        return Inputs.like((), example)
    return Inputs.like(example if isinstance(example, tuple) else (example,), {})


def _first_batch(model: LightningModule, data: Datasets, record: RunRecord) -> Any:
    """A batch of one example. A held-out one comes first, as training may crop its own."""
    source = next(iter(data.held_out.values()), data.source)
    known = source.dataset_ids.indices
    index = next((known[key(id_)] for id_ in record.manifest.ids if key(id_) in known), 0)
    classes, width = record.manifest.classes, record.num_classes if record.manifest.labels.ndim == 2 else None
    if isinstance(model, LinearProbe):
        example = source.rows.split(source.rows.read(index, index), index, index)[0]
        # These encoders scale a tensor themselves, so the export takes the dataset's own shape.
        if isinstance(example, Tensor) and isinstance(model.encoder, ImageEncoder):
            return example[None]
        return data.batches(source, [index], classes, model.preparation, width).__getitems__([0])[0]
    batches = data.batches(source, [index], classes, None, width)
    batches.transform = data.train_transform if source is data.source else None
    return input_of(batches.__getitems__([0]), data.row_keys[0])
