"""From a file's bytes to the picture that a viewer shows, and from there to a tensor."""

import io
from dataclasses import dataclass
from functools import cache
from pathlib import Path

import numpy as np
import torch
from PIL import ExifTags, Image, ImageOps
from torch import Tensor

from torch_unlearn.errors import UnlearningError, require

HEIF_SUFFIXES = (".heic", ".heif", ".hif")
_HEIF_BRANDS = (b"ftyphei", b"ftyphev", b"ftypmif1", b"ftypmsf1")


@cache
def enable_heif() -> None:
    """Teach Pillow the format of phones' photos. Each process must do that for itself."""
    require("pillow_heif", "heic").register_heif_opener()


def upright(image: Image.Image) -> Image.Image:
    """The image, turned as its EXIF tag says."""
    if image.getexif().get(ExifTags.Base.Orientation, 1) == 1:
        return image
    return ImageOps.exif_transpose(image) or image


def upright_rgb(image: Image.Image, white: float | None = None) -> Image.Image:
    """A photo as a viewer shows it: turned as its EXIF tag says, 8 bits deep, and on white where transparent."""
    image.load()
    image = upright(image)
    if image.mode.startswith(("I", "F")):
        image = Image.fromarray(_eight_bits(np.asarray(image), white))
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image if image.mode == "RGB" else image.convert("RGB")


def _eight_bits(values: np.ndarray, white: float | None) -> np.ndarray:
    """Deep grey values as bytes. By default white is 1 for floats, and 65,535 for integers."""
    white = white or (1 if values.dtype.kind == "f" else 2**16 - 1)
    if not (values.min() >= 0 and values.max() <= white):
        raise UnlearningError(
            f"An image has values from {values.min():g} to {values.max():g}, and black to white is 0 to {white:g}. "
            "Give ImageFolder the value of `white`, or convert the images to 8 bits."
        )
    levels = values * (255 / white) + 0.5 if values.dtype.kind == "f" else values * (256 / (white + 1))
    return levels.astype(np.uint8)


def image_tensor(image: Image.Image | np.ndarray) -> Tensor:
    """Channels first, in [0, 1], as torchvision's ToTensor gives."""
    if isinstance(image, Image.Image):
        image = np.asarray(upright(image) if image.mode == "L" else upright_rgb(image))
    return torch.from_numpy(np.divide(np.atleast_3d(image).transpose(2, 0, 1), np.float32(255), order="C"))


@dataclass(frozen=True)
class PhotoLoader:
    """Opens a photo as an RGB image.

    Attributes:
        size: The side of the square that it is scaled and cropped to, if any.
        as_torchvision: Whether to do no more than convert it, as torchvision's loader does.
        white: The value of white in images of more than 8 bits.
    """

    size: int | None = None
    as_torchvision: bool = False
    white: float | None = None

    def __call__(self, path: str) -> Image.Image:
        return self.decode(Path(path).read_bytes(), path)

    def decode(self, content: bytes, path: str, side: int | None = None) -> Image.Image:
        """The photo in a file's bytes. A JPEG is decoded at down to an eighth of its size, if that leaves `side`."""
        if content.startswith(_HEIF_BRANDS, 4):
            enable_heif()
        try:
            with Image.open(io.BytesIO(content)) as file:
                if side is not None and file.format in ("JPEG", "MPO"):
                    file.draft(None, (self.size or side,) * 2)
                image = (file if self.as_torchvision else upright_rgb(file, self.white)).convert("RGB")
        except UnlearningError as error:
            raise UnlearningError(f"{path}: {error}") from error
        except (OSError, ValueError, SyntaxError, EOFError, RuntimeError, Image.DecompressionBombError) as error:
            cause = "" if isinstance(error, Image.UnidentifiedImageError) else f" ({error})"
            raise UnlearningError(f"{path} is not a readable image{cause}. Replace or remove it.") from error
        return image if self.size is None else ImageOps.fit(image, (self.size, self.size), Image.Resampling.BILINEAR)
