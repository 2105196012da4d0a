"""Encoders, and how inputs are handed to them."""

import inspect
import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import numpy as np
import torch
from lightning_utilities.core.apply_func import apply_to_collection
from torch import Tensor, nn
from torch.nn import functional
from torch.utils.data import default_collate

from torch_unlearn.core.fixed import exact_device, full_precision
from torch_unlearn.core.ids import mix
from torch_unlearn.core.modes import feature_kernels, is_tracing
from torch_unlearn.data.layers import LayeredEncoder
from torch_unlearn.data.preparation import (
    Alone,
    ImageEncoder,
    Preparation,
    as_rgb,
    may_be_tokens,
    text_features,
    token_features,
)
from torch_unlearn.data.pretrained import PretrainedEncoder
from torch_unlearn.data.text import TextEncoder
from torch_unlearn.errors import UnlearningError
from torch_unlearn.files.tensors import state_digest

Encoder = Callable[[Any], Any]


def prepare(encoder: Encoder, inputs: Any) -> Any:
    """One example's input, ready to be batched. An encoder's own `prepare` method has the last word."""
    return Preparation.of(encoder)(inputs)


def modules_of(encoder: Any, depth: int = 3) -> list[nn.Module]:
    """The module that an encoder is or, for a function or another callable, the modules that it refers to."""
    if isinstance(encoder, nn.Module):
        return [encoder]
    if inspect.ismethod(encoder):
        parts = [encoder.__self__]
    elif isinstance(encoder, partial):
        parts = [encoder.func, *encoder.args, *encoder.keywords.values()]
    elif inspect.isfunction(encoder):
        names = inspect.getclosurevars(encoder)
        parts = [*names.nonlocals.values(), *names.globals.values(), *(encoder.__defaults__ or ())]
    elif inspect.ismodule(encoder) or inspect.isclass(encoder):
        parts = []
    else:
        parts = [part for part in getattr(encoder, "__dict__", {}).values() if isinstance(part, nn.Module)]
    return list(dict.fromkeys(module for part in parts if depth for module in modules_of(part, depth - 1)))


def describe_encoder(encoder: Encoder) -> str:
    """What a checkpoint notes of its encoder. It holds a module's weights, and only a digest of a function's."""
    if isinstance(encoder, PretrainedEncoder):
        return f"PretrainedEncoder({encoder.name!r})"
    if isinstance(encoder, TextEncoder):
        return f"TextEncoder({type(encoder.model).__name__})"
    if isinstance(encoder, nn.Sequential):
        return f"Sequential({', '.join(map(describe_encoder, encoder))})"
    if isinstance(encoder, nn.Module):
        return type(encoder).__name__
    function = encoder.func if isinstance(encoder, partial) else encoder
    name = f"the function {getattr(function, '__name__', type(function).__name__)}"
    weights = nn.ModuleList(modules_of(encoder)).state_dict()
    return f"{name} on weights with the digest {state_digest(weights)[:12]}" if weights else name


@contextmanager
def eval_mode(encoder: Encoder) -> Iterator[None]:
    training = [module for root in modules_of(encoder) for module in root.modules() if module.training]
    for module in training:
        module.training = False
    try:
        yield
    finally:
        for module in training:
            module.training = True


def encode(encoder: Encoder, batch: Any, device: torch.device) -> Tensor:
    """(n, d) features of a batch. In train mode BatchNorm would absorb the batch even without gradients."""
    if isinstance(batch, list) and batch and isinstance(batch[0], Alone) and not isinstance(encoder, TextEncoder):
        return _one_by_one(encoder, batch, device)
    weight = next((weight for module in modules_of(encoder) for weight in module.parameters()), None)

    def place(tensor: Tensor) -> Tensor:
        if tensor.dtype == torch.float64 and exact_device(device) != device:
            tensor = tensor.float()
        if weight is None or isinstance(encoder, nn.Module):
            return tensor.to(device, weight.dtype if weight is not None and tensor.is_floating_point() else None)
        # The Trainer does not move the module behind a function, so the input goes to it.
        return tensor.to(weight.device)

    with eval_mode(encoder), full_precision(device), feature_kernels(device):
        read = encoder.features if isinstance(encoder, LayeredEncoder) else encoder
        features = read(apply_to_collection(batch, Tensor, place))
    if not isinstance(features, Tensor | np.ndarray) or features.ndim == 0:
        raise UnlearningError(
            f"The encoder returned a {type(features).__name__}. It must return a tensor, a row an example."
        )
    features = torch.as_tensor(features, device=exact_device(device))
    return features.flatten(1) if features.ndim > 1 else features[:, None]


def _one_by_one(encoder: Encoder, batch: list[Alone], device: torch.device) -> Tensor:
    # An empty seat holds the very object of another seat, which is encoded once.
    distinct = {id(inputs): inputs for inputs in batch}
    rows = {key: encode(encoder, default_collate([inputs.values]), device) for key, inputs in distinct.items()}
    if len(shapes := {tuple(row.shape) for row in rows.values()}) > 1:
        raise UnlearningError(
            f"The encoder turned single sequences into the shapes {sorted(shapes)[:3]}. It must give each one row of "
            "the same width, for instance the mean over the sequence."
        )
    return torch.cat([rows[id(inputs)] for inputs in batch])


def count_features(backbone: nn.Module, channels: int) -> int:
    """The width of a backbone's output. Some take one size of image only, as a ViT does, or none that is small."""
    declared = [getattr(module, name, None) for module in backbone.modules() for name in ("img_size", "image_size")]
    sizes = [size for size in declared if isinstance(size, int | tuple)][:1]
    device, failure = next(backbone.parameters(), torch.zeros(())).device, None
    for size in (32, *sizes, 224):
        blank = torch.zeros(1, channels, *((size, size) if isinstance(size, int) else size))
        try:
            return encode(nn.Sequential(backbone), blank, device).shape[1]
        except (AssertionError, RuntimeError, ValueError) as error:
            failure = error
    raise UnlearningError(
        f"The backbone fails on a blank image of {channels} channels: {failure}\nSet `channels`, or give the backbone "
        "an attribute `image_size`."
    ) from failure


class _Blank(Preparation):
    def __call__(self, inputs: Any) -> float:
        return 0.0

    finished = __call__


class NoEncoder(ImageEncoder):
    """Gives every example the same single feature, for a sampler that looks at none."""

    @property
    def preparation(self) -> Preparation:
        return _Blank(side=1)

    @property
    def cpu_seats(self) -> int:
        return 64

    def forward(self, inputs: Any) -> Tensor:
        return torch.ones(len(inputs), 1)


class BuiltinEncoder(ImageEncoder):
    """Leaves vectors as they are, and gives 1,024 features to images, by random convolutions, and to text, by hashing.

    The filters come from a hash, so they need no download, have seen no data, and are the same everywhere.

    Args:
        has_tokens: Whether vectors of integers are token numbers, which are hashed as words are.
    """

    SIZE, FILTERS, KERNEL = 32, 256, 5

    def __init__(self, has_tokens: bool = False) -> None:
        super().__init__()
        self.has_tokens = has_tokens
        shape = (self.FILTERS, 3, self.KERNEL, self.KERNEL)
        uniform = (mix(np.arange(math.prod(shape), dtype=np.uint64), 0) >> np.uint64(48)).astype(np.float64)
        filters = torch.from_numpy(uniform.reshape(shape))
        # Photos vary mostly in brightness and slowly. Damping both stands in for whitening, which would need data.
        filters = filters - filters.mean((1, 2, 3), keepdim=True)
        filters = filters - 0.7 * filters.mean(1, keepdim=True)
        frequency = torch.fft.fftfreq(self.KERNEL, dtype=torch.float64)
        filters = torch.fft.ifft2(torch.fft.fft2(filters) * (frequency[:, None].hypot(frequency) + 0.03)).real
        # A plain attribute: it is a constant, and must not follow casts of the model to half precision.
        self._filters = (functional.normalize(filters.flatten(1)).view(shape) * 2**12).round().float() / 2**12

    @property
    def preparation(self) -> Preparation:
        # At twice the size, it makes next to no difference how a JPEG was reduced.
        return Preparation(
            partial(self.prepare, has_tokens=self.has_tokens), side=2 * self.SIZE, of_tokens=token_features
        )

    @property
    def cpu_seats(self) -> int:
        return 32

    @classmethod
    def prepare(cls, inputs: Any, has_tokens: bool = False) -> Any:
        if isinstance(inputs, str):
            return text_features(inputs)
        if has_tokens and may_be_tokens(inputs):
            return token_features(inputs)
        if not isinstance(inputs, Tensor):
            raise UnlearningError(
                f"An input is a {type(inputs).__name__}, not a vector, a text or an image. Pass an encoder."
            )
        return inputs if inputs.ndim < 2 else cls._resize(inputs[None])[0]

    @classmethod
    def _resize(cls, images: Tensor) -> Tensor:
        images = as_rgb(images).float()
        if images.shape[2:] == (cls.SIZE, cls.SIZE):
            return images
        return functional.interpolate(images, cls.SIZE, mode="bilinear", antialias=max(images.shape[2:]) > cls.SIZE)

    def forward(self, inputs: Tensor) -> Tensor:
        if inputs.ndim <= 2:
            return inputs
        if is_tracing():
            return self._features(self._resize(inputs))
        # The feature maps of a few images fit a CPU's cache.
        parts = self._resize(inputs).split(8 if inputs.is_cpu else 256)
        return torch.cat([self._features(images) for images in parts])

    def _features(self, images: Tensor) -> Tensor:
        # Each image is scaled by its own range, so bytes and floats give the same features.
        images = images / (images.amax((1, 2, 3), True) - images.amin((1, 2, 3), True)).clamp_min(1e-12)
        maps = functional.conv2d(images.contiguous(memory_format=torch.channels_last), self._filters.to(images.device))
        contrast = torch.linalg.vector_norm(maps, dim=1, keepdim=True).square_().div_(self.FILTERS).add_(4e-4).sqrt_()
        return functional.adaptive_avg_pool2d(maps.div_(contrast).sub_(1).relu_(), 2).sqrt_().flatten(1)
