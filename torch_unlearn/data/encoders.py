"""Encoders, and how inputs are handed to them."""

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
import torchvision
from lightning_utilities.core.apply_func import apply_to_collection
from PIL.Image import Image
from torch import Tensor, nn
from torch.nn import functional
from torchvision.transforms import InterpolationMode
from torchvision.transforms.v2 import functional as vision

from torch_unlearn.core.fixed import full_precision
from torch_unlearn.core.ids import mix
from torch_unlearn.core.tracing import is_tracing
from torch_unlearn.data.images import upright_rgb
from torch_unlearn.errors import UnlearningError, require

Encoder = Callable[[Any], Any]


def image_tensor(image: Image | np.ndarray) -> Tensor:
    """Channels first, in [0, 1], as torchvision's ToTensor gives."""
    if isinstance(image, Image):
        image = np.asarray(image if image.mode == "L" else upright_rgb(image))
    return torch.tensor(np.atleast_3d(image).transpose(2, 0, 1).copy()) / 255


def prepare(encoder: Encoder, inputs: Any) -> Any:
    """One example's input, ready to be batched. An encoder's own `prepare` method has the last word."""
    if isinstance(inputs, Image) or (
        isinstance(inputs, np.ndarray) and inputs.dtype == np.uint8 and inputs.ndim in (2, 3)
    ):
        inputs = image_tensor(inputs)
    elif isinstance(inputs, list) and inputs and isinstance(inputs[0], int | float | list):
        inputs = torch.tensor(inputs)
    elif isinstance(inputs, np.ndarray | np.number | int | float):
        inputs = torch.tensor(np.array(inputs))
    return encoder.prepare(inputs) if hasattr(encoder, "prepare") else inputs


@contextmanager
def eval_mode(encoder: Encoder) -> Iterator[None]:
    training = [module for module in encoder.modules() if module.training] if isinstance(encoder, nn.Module) else []
    for module in training:
        module.training = False
    try:
        yield
    finally:
        for module in training:
            module.training = True


def encode(encoder: Encoder, batch: Any, device: torch.device) -> Tensor:
    """(n, d) features of a batch. In train mode BatchNorm would absorb the batch even without gradients."""
    weight = next(encoder.parameters(), None) if isinstance(encoder, nn.Module) else None

    def place(tensor: Tensor) -> Tensor:
        return tensor.to(device, weight.dtype if weight is not None and tensor.is_floating_point() else None)

    with eval_mode(encoder), full_precision(device):
        features = encoder(apply_to_collection(batch, Tensor, place))
    if not isinstance(features, Tensor | np.ndarray) or features.ndim == 0:
        raise UnlearningError(
            f"The encoder returned a {type(features).__name__}. It must return a tensor, a row an example."
        )
    features = torch.as_tensor(features, device=device)
    return features.flatten(1) if features.ndim > 1 else features[:, None]


def _rgb(images: Tensor) -> Tensor:
    """(n, 3, h, w) from grey, colour or transparent images with their channels first or last."""
    images = images[:, None] if images.ndim == 3 else images
    if images.ndim == 4 and images.shape[1] > 4 >= images.shape[3]:
        images = images.permute(0, 3, 1, 2)
    if images.ndim != 4 or images.shape[1] > 4:
        raise UnlearningError(
            f"An input has shape {tuple(images.shape[1:])}, which is no image of up to four channels. "
            "Flatten it to a vector, or pass an encoder for it."
        )
    return images[:, :3] if images.shape[1] >= 3 else images[:, :1].expand(-1, 3, -1, -1)


class BuiltinEncoder(nn.Module):
    """Leaves vectors as they are, and gives images 1,024 features from random convolutions.

    The filters come from a hash, so they need no download, have seen no data, and are the same everywhere.
    """

    SIZE, FILTERS, KERNEL = 32, 256, 5

    def __init__(self) -> None:
        super().__init__()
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

    def prepare(self, inputs: Any) -> Any:
        if not isinstance(inputs, Tensor):
            raise UnlearningError(f"An input is a {type(inputs).__name__}, not a vector or an image. Pass an encoder.")
        return inputs if inputs.ndim < 2 else self._resize(inputs[None])[0]

    def _resize(self, images: Tensor) -> Tensor:
        images = _rgb(images).float()
        if images.shape[2:] == (self.SIZE, self.SIZE):
            return images
        return functional.interpolate(images, self.SIZE, mode="bilinear", antialias=max(images.shape[2:]) > self.SIZE)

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


class PretrainedEncoder(nn.Module):
    """A timm or torchvision network without its classifier, with the preprocessing that it was trained with.

    Args:
        name: "timm/resnet18.a1_in1k" or "torchvision/resnet18", for example.
        size: The side of the square that images are scaled to, in place of the network's own.
        pretrained: Whether to download the weights.
    """

    mean: Tensor
    std: Tensor
    crop: int
    scale: int

    def __init__(self, name: str, size: int | None = None, pretrained: bool = True) -> None:
        super().__init__()
        library, _, model = name.partition("/")
        if library not in ("timm", "torchvision") or not model:
            raise UnlearningError(f"The encoder name {name!r} must look like 'timm/NAME' or 'torchvision/NAME'.")
        try:
            self.network, own = (
                _from_timm(model, size, pretrained) if library == "timm" else _from_torchvision(model, pretrained)
            )
        except UnlearningError:
            raise
        except (OSError, RuntimeError, ValueError, AttributeError) as error:
            raise UnlearningError(f"Cannot load the encoder {name!r}: {error}") from error
        self.crop, self.scale = (size, size) if size else (own["crop"], own["scale"])
        self.interpolation = InterpolationMode(own["interpolation"])
        for statistic in ("mean", "std"):
            self.register_buffer(statistic, torch.tensor(own[statistic]).view(-1, 1, 1))
        self.register_buffer("sides", torch.tensor([self.crop, self.scale]))

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *rest: Any) -> None:
        # The features that a head was fitted to depend on the image size, so it travels with the weights.
        if prefix + "sides" in state_dict:
            self.crop, self.scale = state_dict[prefix + "sides"].tolist()
        super()._load_from_state_dict(state_dict, prefix, *rest)

    def prepare(self, image: Tensor) -> Tensor:
        return self._fit(image[None])[0]

    def _fit(self, images: Tensor) -> Tensor:
        images = _rgb(images)
        images = images if images.is_floating_point() else images / 255
        if images.shape[2:] == (self.crop, self.crop):
            return images
        scaled: Tensor = vision.center_crop(vision.resize(images, [self.scale], self.interpolation), [self.crop])
        return scaled.clamp(0, 1)

    def forward(self, images: Tensor) -> Tensor:
        """Features of a batch of images in [0, 1], or of bytes."""
        if images.ndim != 4:
            raise UnlearningError(f"Expected a batch (n, channels, height, width), but got {tuple(images.shape)}.")
        images = ((self._fit(images) - self.mean) / self.std).contiguous(memory_format=torch.channels_last)
        features: Tensor = self.network(images)
        return features


def _from_timm(name: str, size: int | None, pretrained: bool) -> tuple[nn.Module, dict[str, Any]]:
    timm = require("timm", "timm")
    fixed_size = size and getattr(timm.models.get_pretrained_cfg(name), "fixed_input_size", False)
    network = timm.create_model(
        name, pretrained=pretrained, num_classes=0, **({"img_size": size} if fixed_size else {})
    )
    own = timm.data.resolve_model_data_config(network)
    return network, own | {"crop": own["input_size"][-1], "scale": int(own["input_size"][-1] / own["crop_pct"])}


def _from_torchvision(name: str, pretrained: bool) -> tuple[nn.Module, dict[str, Any]]:
    weights = torchvision.models.get_model_weights(name).DEFAULT
    network = torchvision.models.get_model(name, weights=weights if pretrained else None)
    for path in [path for path, module in network.named_modules() if isinstance(module, nn.Linear)][-1:]:
        network.set_submodule(path, nn.Identity())
    own = weights.transforms()
    return network, vars(own) | {"crop": own.crop_size[0], "scale": own.resize_size[0]}
