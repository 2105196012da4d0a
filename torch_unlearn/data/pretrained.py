"""timm's and torchvision's networks as encoders, with the scaling and cropping that each expects."""

import dataclasses
import math
import threading
from collections.abc import Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import torch
import torchvision
from PIL.Image import Image
from torch import Tensor, nn
from torch.nn.functional import adaptive_avg_pool2d
from torchvision.models.vision_transformer import interpolate_embeddings
from torchvision.transforms import InterpolationMode
from torchvision.transforms.v2 import functional as vision

from torch_unlearn.core.modes import is_tracing
from torch_unlearn.data.layers import SEVERAL, LayeredEncoder, joined
from torch_unlearn.data.pixels import upright_rgb
from torch_unlearn.data.preparation import ImageEncoder, Preparation, as_rgb
from torch_unlearn.errors import UnlearningError, require, some

_VALUES = ("0-1", "0-255", "normalized")
# Resampling and noise leave some values of an image a little outside [0, 1]. Another range leaves many far outside.
_OVERSHOOT, _STRAY_SHARE = 0.25, 0.02


@dataclass(frozen=True)
class Preprocessing:
    """Brings images to a network's size, in [0, 1], as timm's and torchvision's evaluation transforms do.

    Attributes:
        crop: The height and width of the result.
        scale: The height and width that an image is scaled to before it is cropped.
        mode: Whether it is to cover `scale` ("center"), fit into it ("border") or be stretched to it ("squash").
        mean: With `std`, the network's normalisation, which is undone where images have had it already.
        values: The range of float images: "0-1", "0-255" or "normalized".
        is_format_1: Whether every float image is taken to be in [0, 1], as weights saved in format 1 expect.
    """

    crop: tuple[int, int]
    scale: tuple[int, int]
    mode: str
    interpolation: InterpolationMode
    mean: Sequence[float]
    std: Sequence[float]
    values: str = "0-1"
    is_format_1: bool = False

    def photo(self, image: Image) -> Image:
        fitted: Image = self._fit(upright_rgb(image), [round(255 * value) for value in self.mean])
        return fitted

    def one(self, image: Tensor) -> Tensor:
        """An image at the network's size, as floats in the declared range, which `batch` takes again."""
        fitted = self.batch(image[None])[0]
        return fitted if self.is_format_1 else self.from_unit_range(fitted)

    def from_unit_range(self, image: Tensor) -> Tensor:
        if self.values == "normalized":
            return (image - self._per_channel(image, self.mean)) / self._per_channel(image, self.std)
        return image * 255 if self.values == "0-255" else image

    @staticmethod
    def _per_channel(images: Tensor, numbers: Sequence[float]) -> Tensor:
        return images.new_tensor(numbers).view(-1, 1, 1)

    def batch(self, images: Tensor) -> Tensor:
        """Tensors that have the network's size are taken to be cropped already."""
        images = as_rgb(images)
        if not images.is_floating_point():
            images = images / 255
        elif not self.is_format_1:
            images = self._in_unit_range(images)
        if images.shape[2:] == self.crop:
            return images
        fitted: Tensor = self._fit(images, list(self.mean))
        return fitted.clamp(0, 1)

    def _in_unit_range(self, images: Tensor) -> Tensor:
        """Float images in [0, 1]. One that plainly has another range than the declared one is refused."""
        if self.values == "normalized":
            images = images * self._per_channel(images, self.std) + self._per_channel(images, self.mean)
        images = images / 255 if self.values == "0-255" else images
        if is_tracing() or not images.numel() or float(images.detach().sub(0.5).abs_().amax()) <= 0.5 + _OVERSHOOT:
            return images
        if (images.detach().sub(0.5).abs_() > 0.5 + _OVERSHOOT).flatten(1).float().mean(1).max() > _STRAY_SHARE:
            raise UnlearningError(
                f"An image's floats do not fit values={self.values!r}. Say what they are, as the PretrainedEncoder's "
                f"`values`: {some(_VALUES)}. Clamp images after adding strong noise."
            )
        return images

    def _fit(self, image: Any, fill: Sequence[float]) -> Any:
        image = vision.resize(image, self._scaled(*vision.get_size(image)), self.interpolation)
        if self.mode == "border":
            down, across = (max(goal - side, 0) for goal, side in zip(self.crop, vision.get_size(image), strict=True))
            image = vision.pad(image, [across // 2, down // 2, across - across // 2, down - down // 2], fill)
        return vision.center_crop(image, list(self.crop))

    def _scaled(self, height: int, width: int) -> list[int]:
        """The size to scale to. A single number is the shorter side."""
        if self.mode == "squash":
            return list(self.scale)
        if self.mode != "border" and self.scale[0] == self.scale[1]:
            return [self.scale[0]]
        ratio = (max if self.mode == "border" else min)(height / self.scale[0], width / self.scale[1])
        return [max(round(height / ratio), 1), max(round(width / ratio), 1)]


# A batch of this many pixels keeps a CPU busy, and its feature maps still fit the cache.
_CPU_PIXELS = 2**18
# The three stages before a convolutional net's last are averaged on grids with these sides, latest first. A grid is
# made coarser to give at most `_MOST_EACH` features, and no stage is added beyond `_MOST_EARLIER` of them.
_GRIDS, _MOST_EACH, _MOST_EARLIER = (1, 3, 2), 1200, 1800
# Beside those, its output counts half. A transformer's counts in full, beside the mean token at these depths.
_OUTPUT_WEIGHT, _DEPTHS = 0.5, (0.5, 0.75, 1.0)
# torchvision sets these only where it loads the weights.
_AS_TRAINED = {
    "googlenet": {"transform_input": True, "init_weights": False, "aux_logits": False},
    "inception_v3": {"transform_input": True, "init_weights": False},
}


class PretrainedEncoder(LayeredEncoder, ImageEncoder):
    """A timm or torchvision network without its classifier, with the preprocessing that it was trained with.

    Args:
        name: "timm/resnet18.a1_in1k" or "torchvision/resnet18", for example.
        size: The side of the square that images are scaled to, in place of the network's own.
        pretrained: Whether to download the weights.
        layers: What a probe or an oracle reads: "several" depths of the network, or its "last" layer alone.
        mirror: Whether they get the mean over an image and its mirror image, which takes twice as long.
        precision: "32", "bf16", or "auto" for bfloat16 on a device that has instructions for it.
        values: The range of images that come as floats: "0-1", "0-255", or "normalized" by the network's own mean
            and deviation. PIL images and integers need no word.

    Raises:
        UnlearningError: If the name is unknown, or the weights cannot be loaded.

    Example:
        >>> model = LinearProbe(PretrainedEncoder("timm/resnet18.a1_in1k"))  # doctest: +SKIP
    """

    mean: Tensor
    std: Tensor
    sides: Tensor

    def __init__(
        self,
        name: str,
        size: int | None = None,
        pretrained: bool = True,
        *,
        layers: str = SEVERAL,
        mirror: bool = False,
        precision: str = "auto",
        values: str = "0-1",
    ) -> None:
        super().__init__(layers, precision, mirror)
        if values not in _VALUES:
            raise UnlearningError(f"`values` is {values!r}. Give one of {some(_VALUES)}.")
        library, _, model = name.partition("/")
        if library not in ("timm", "torchvision") or not model:
            raise UnlearningError(f"The encoder name {name!r} must look like 'timm/NAME' or 'torchvision/NAME'.")
        try:
            network, own = (_from_timm if library == "timm" else _from_torchvision)(model, size, pretrained)
        except UnlearningError:
            raise
        except (OSError, RuntimeError, ValueError, AttributeError, AssertionError) as error:
            raise UnlearningError(f"Cannot load the encoder {name!r}: {error}") from error
        self._own = dataclasses.replace(own, values=values)
        # Convolutions are fastest in this layout, and would otherwise convert their weights for each batch.
        self.network = network.to(memory_format=torch.channels_last)
        self.name = f"{library}/{_with_tag(network, model)}"
        self.register_buffer("mean", torch.tensor(self._own.mean).view(-1, 1, 1))
        self.register_buffer("std", torch.tensor(self._own.std).view(-1, 1, 1))
        # The features that a head was fitted to depend on the image size, so it travels with the weights.
        self.register_buffer("sides", torch.tensor([size or 0, 0]))
        self.follow_sides()
        self._stages = _find_stages(self.network, self.preprocessing.crop)

    def follow_sides(self) -> None:
        """Take the preprocessing that the buffer `sides` stands for. Only weights of format 1 have a `scale` in it."""
        size, scale = self.sides.tolist()
        self.preprocessing = self._own
        if size:
            self.preprocessing = dataclasses.replace(
                self._own, crop=(size, size), scale=(scale or size,) * 2, mode="center", is_format_1=bool(scale)
            )

    def _load_from_state_dict(self, *arguments: Any, **named: Any) -> None:
        super()._load_from_state_dict(*arguments, **named)
        self.follow_sides()

    @property
    def crop(self) -> int:
        """The width of the images that the network gets."""
        return self.preprocessing.crop[1]

    @property
    def preparation(self) -> Preparation:
        own = self.preprocessing
        # A subclass may prepare in its own way, and then gets whole photos.
        if own.is_format_1 or type(self).prepare is not PretrainedEncoder.prepare:
            return Preparation(own.one if own.is_format_1 else self.prepare, of_photo=own.from_unit_range)
        return Preparation(own.one, own.photo, max(own.scale), of_photo=own.from_unit_range)

    @property
    def cpu_seats(self) -> int:
        height, width = self.preprocessing.crop
        return max(seats for seats in (2, 4, 8, 16, 32) if seats == 2 or seats * height * width <= _CPU_PIXELS)

    def prepare(self, image: Tensor) -> Tensor:
        """One image at the network's size."""
        return self.preprocessing.one(image)

    def forward(self, images: Tensor) -> Tensor:
        """Features of a batch of images: bytes, or floats in the range that `values` says."""
        return self._output(self._normalized(images))

    def features(self, images: Tensor) -> Tensor:
        # A subclass that has a `forward` of its own is read by that.
        read = self._read if type(self).forward is PretrainedEncoder.forward else self
        features: Tensor = read(images)
        return (features + read(as_rgb(images).flip(3))) / 2 if self.mirror else features

    def _read(self, images: Tensor) -> Tensor:
        images = self._normalized(images)
        with self.autocast(images.device):
            if self.layers != SEVERAL or not self._stages:
                return self._output(images).float()
            places = [stage.place for stage in self._stages]
            output, maps = _intermediates(self.network, self._output, images, places)
        grids = (stage.grid for stage in self._stages)
        pooled = [adaptive_avg_pool2d(part.float(), grid) for part, grid in zip(maps, grids, strict=True)]
        is_transformer = len({stage.side for stage in self._stages}) == 1 and len(maps) > 1
        return joined([*pooled, output], [1.0] * len(maps) + [1.0 if is_transformer else _OUTPUT_WEIGHT])

    def _normalized(self, images: Tensor) -> Tensor:
        if images.ndim != 4:
            raise UnlearningError(f"Expected a batch (n, channels, height, width), but got {tuple(images.shape)}.")
        images = (self.preprocessing.batch(images) - self.mean) / self.std
        return images.contiguous(memory_format=torch.channels_last)

    def _output(self, images: Tensor) -> Tensor:
        if isinstance(self.network, torchvision.models.SqueezeNet) and not self.preprocessing.is_format_1:
            # Its classifier is a convolution, not a linear layer.
            return torch.mean(self.network.features(images), (2, 3))
        features: Tensor = self.network(images)
        return features


class _Stage(NamedTuple):
    """A depth that is read: timm's number or torchvision's name for it, the side of its maps, and of their grid."""

    place: Any
    side: int
    grid: int


def _intermediates(network: Any, output_of: Any, images: Tensor, places: list[Any]) -> tuple[Tensor, list[Tensor]]:
    """A network's output and, from the same pass, its (n, channels, height, width) maps at some depths."""
    if hasattr(network, "forward_intermediates"):
        last, maps = network.forward_intermediates(images, indices=places)
        return network.forward_head(last), maps
    found, thread = {}, threading.get_ident()

    def keep(place: str, _: nn.Module, __: Any, maps: Any) -> None:
        # Another thread may be serving with the same network.
        if threading.get_ident() == thread and isinstance(maps, Tensor):
            maps = maps.transpose(1, 2)[..., None] if maps.ndim == 3 else maps
            is_swin = isinstance(network, torchvision.models.SwinTransformer) and place.startswith("features")
            found[place] = (maps.permute(0, 3, 1, 2) if is_swin else maps).clone()

    with ExitStack() as hooks:
        for place in places:
            hooks.enter_context(network.get_submodule(place).register_forward_hook(partial(keep, place)))
        output = output_of(images)
    return output, [found.get(place, images.new_zeros(0)) for place in places]


def _places(network: Any) -> list[Any]:
    """Every depth of a network at which it can be read, in order."""
    if hasattr(network, "forward_intermediates"):
        return list(range(len(network.feature_info)))
    bodies = ("features", "trunk_output", "blocks", "layers", "encoder.layers")
    body = next((name for name, _ in network.named_modules() if name in bodies), "")
    parts = network.get_submodule(body).named_children()
    return [f"{body}.{name}".lstrip(".") for name, _ in parts if name not in ("avgpool", "dropout", "AuxLogits")]


def _find_stages(network: nn.Module, crop: tuple[int, int]) -> list[_Stage]:
    """The depths to read, found from a blank image. A network that does not show its depths has none."""
    shapes, was_training = {}, network.training
    with suppress(AttributeError, AssertionError, TypeError, RuntimeError, ValueError), torch.no_grad():
        places = _places(network.eval())
        maps = _intermediates(network, network, torch.zeros(1, 3, *crop), places)[1]
        shapes = {place: part.shape[1:3] for place, part in zip(places, maps, strict=True) if part.ndim == 4}
    network.train(was_training)
    # Of the depths whose maps have one size, the last ends a stage.
    ends = list({side: place for place, (_, side) in shapes.items()}.values())
    if len(ends) == 1:
        depths = dict.fromkeys(list(shapes)[max(round(share * len(shapes)), 1) - 1] for share in _DEPTHS)
        return [_Stage(place, shapes[place][1], 1) for place in depths]
    stages, width = list[_Stage](), 0
    for place, most in zip(ends[-2::-1], _GRIDS, strict=False):
        channels, side = shapes[place]
        grid = max(min(most, side, math.isqrt(_MOST_EACH // channels)), 1)
        if (width := width + channels * grid**2) <= _MOST_EARLIER or not stages:
            stages.insert(0, _Stage(place, side, grid))
    return stages


def _with_tag(network: nn.Module, model: str) -> str:
    """The name with the tag of its weights, which timm lets a user leave out."""
    tag = getattr(network, "pretrained_cfg", {}).get("tag")
    return f"{model}.{tag}" if tag and "." not in model and ":" not in model else model


def _from_timm(name: str, size: int | None, pretrained: bool) -> tuple[nn.Module, Preprocessing]:
    timm = require("timm", "timm")
    is_fixed = size and getattr(timm.models.get_pretrained_cfg(name), "fixed_input_size", False)
    network = timm.create_model(name, pretrained=pretrained, num_classes=0, **({"img_size": size} if is_fixed else {}))
    own = timm.data.resolve_model_data_config(network)
    height, width = own["input_size"][1:]
    scale = int(height / own["crop_pct"]), int(width / own["crop_pct"])
    interpolation = InterpolationMode(own["interpolation"])
    return network, Preprocessing((height, width), scale, own["crop_mode"], interpolation, own["mean"], own["std"])


def _from_torchvision(name: str, size: int | None, pretrained: bool) -> tuple[nn.Module, Preprocessing]:
    weights = torchvision.models.get_model_weights(name).DEFAULT
    own, name = weights.transforms(), name.lower()
    if name.startswith("vit_"):
        # A ViT takes one size of image, and has a learned position for each patch of it.
        network = torchvision.models.get_model(name, image_size=size or own.crop_size[0])
        if pretrained:
            state = weights.get_state_dict(check_hash=True)
            network.load_state_dict(interpolate_embeddings(network.image_size, network.patch_size, state))
    else:
        options = {"weights": weights} if pretrained else _AS_TRAINED.get(name, {})
        network = torchvision.models.get_model(name, **options)
    _remove_classifiers(network)
    crop, scale = (own.crop_size[0],) * 2, (own.resize_size[0],) * 2
    return network, Preprocessing(crop, scale, "center", own.interpolation, own.mean, own.std)


def _remove_classifiers(network: nn.Module) -> None:
    """The unused weights of SqueezeNet and Inception stay in the state, as checkpoints of format 1 have them."""
    for path in [path for path, module in network.named_modules() if isinstance(module, nn.Linear)][-1:]:
        network.set_submodule(path, nn.Identity())
    if isinstance(network, torchvision.models.SqueezeNet):
        network.classifier.requires_grad_(False)
    if isinstance(network, torchvision.models.Inception3):
        network.aux_logits = False
        network.AuxLogits.requires_grad_(False).forward = nn.Identity().forward
