"""The scaling and cropping that a pretrained network expects."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from PIL.Image import Image
from torch import Tensor
from torchvision.transforms import InterpolationMode
from torchvision.transforms.v2 import functional as vision

from torch_unlearn.data.pixels import upright_rgb
from torch_unlearn.data.preparation import as_rgb

# No normalisation in use gives a value as large as this.
_BYTE_VALUES = 16
# Resampling and noise leave some values of an image a little outside [0, 1]. Normalising leaves many far outside.
_OVERSHOOT, _STRAY_SHARE = 0.25, 0.02


@dataclass(frozen=True)
class Preprocessing:
    """Brings images to a network's size, in [0, 1], as timm's and torchvision's evaluation transforms do.

    Attributes:
        crop: The height and width of the result.
        scale: The height and width that an image is scaled to before it is cropped.
        mode: Whether it is to cover `scale` ("center"), fit into it ("border") or be stretched to it ("squash").
        mean: With `std`, the network's normalisation, which is undone where an image has had it already.
        is_format_1: Whether every float image is taken to be in [0, 1], as weights saved in format 1 expect.
    """

    crop: tuple[int, int]
    scale: tuple[int, int]
    mode: str
    interpolation: InterpolationMode
    mean: Sequence[float]
    std: Sequence[float]
    is_format_1: bool = False

    def photo(self, image: Image) -> Image:
        fitted: Image = self._fit(upright_rgb(image), [round(255 * value) for value in self.mean])
        return fitted

    def one(self, image: Tensor) -> Tensor:
        return self.batch(image[None])[0]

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
        """Each image is judged by its own values, so that the others in its batch cannot change it."""
        values = images.detach()
        is_bytes = values.amax((1, 2, 3), keepdim=True) > _BYTE_VALUES
        strays = (values - 0.5).abs_().gt_(0.5 + _OVERSHOOT).sum((1, 2, 3), keepdim=True, dtype=torch.float32)
        is_normalised = ~is_bytes & (strays > _STRAY_SHARE * values.shape[1:].numel())
        mean, std = (values.new_tensor(numbers).view(-1, 1, 1) for numbers in (self.mean, self.std))
        factor = torch.where(is_normalised, std, 1.0) / torch.where(is_bytes, 255, 1)
        return (images * factor).add_(mean * is_normalised)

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
