"""Bringing single inputs into the form in which an encoder takes them, and joining them into batches."""

import re
import zlib
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np
import torch
from PIL.Image import Image
from torch import Tensor, nn
from torch.utils.data import default_collate

from torch_unlearn.core.ids import encode, mix
from torch_unlearn.data.pixels import image_tensor
from torch_unlearn.errors import UnlearningError, some

HASHED_FEATURES = 1024


class Alone(NamedTuple):
    """An input that an encoder gets in a batch of its own. Padding it to another's length would change its bits."""

    values: Any


class Tokens(Alone):
    """An input that is known to be token numbers."""


def has_text(inputs: Any) -> bool:
    if isinstance(inputs, Mapping):
        return any(map(has_text, inputs.values()))
    return isinstance(inputs, str) or (isinstance(inputs, list | tuple) and any(map(has_text, inputs)))


def may_be_tokens(inputs: Any) -> bool:
    return isinstance(inputs, Tensor) and inputs.ndim == 1 and inputs.dtype in (torch.int32, torch.int64)


def text_features(text: str) -> Tensor:
    """Which words, pairs of words and runs of four letters a text has, hashed to a vector."""
    words = re.findall(r"\w+|[^\w\s]", text.casefold())
    runs = [f"<{word}>"[start : start + 4] for word in words for start in range(len(word) - 1)]
    return _hashed([*words, *map(" ".join, pairwise(words)), *runs])


def token_features(tokens: Tensor) -> Tensor:
    """Which tokens and pairs of tokens a sequence has, hashed to a vector. A token's number is only its name."""
    numbers = tokens.flatten().tolist()
    return _hashed([*map(str, numbers), *map(str, pairwise(numbers))])


def _hashed(terms: Sequence[str]) -> Tensor:
    """Each distinct term adds 1 or -1 at one place (Weinberger et al., 2009), so there is no vocabulary to learn."""
    hashes = mix(np.array([zlib.crc32(encode(term)) for term in set(terms)], np.uint64), 0)
    places, signs = (hashes % np.uint64(HASHED_FEATURES)).astype(np.int64), 1.0 - 2.0 * (hashes >> np.uint64(63))
    return torch.from_numpy(np.bincount(places, signs, HASHED_FEATURES)).float()


@dataclass(frozen=True)
class Preparation:
    """What is done to an input before batching. Workers get this, and not the encoder.

    Attributes:
        finish: Applied last, when images, arrays and numbers have become tensors.
        resize: For PIL images, it takes the place of `finish`.
        side: The least width and height at which a photo must be decoded. None is its full size.
        of_tokens: For what is known to be token numbers, it takes the place of `finish`.
        of_photo: Applied to the tensor of a PIL image or of an array of bytes, which is in [0, 1].
    """

    finish: Callable[[Any], Any] | None = None
    resize: Callable[[Image], Image] | None = None
    side: int | None = None
    of_tokens: Callable[[Tensor], Any] | None = None
    of_photo: Callable[[Tensor], Tensor] | None = None

    @classmethod
    def of(cls, encoder: Any) -> "Preparation":
        return encoder.preparation if isinstance(encoder, ImageEncoder) else cls(getattr(encoder, "prepare", None))

    def __call__(self, inputs: Any) -> Any:
        given = inputs.values if isinstance(inputs, Alone) else inputs
        if isinstance(inputs, Tokens) and self.of_tokens is not None:
            return self.of_tokens(torch.as_tensor(given))
        ready = self.finished(self.resized(given) if isinstance(given, Image) else given)
        if isinstance(ready, Alone):
            return ready
        # An encoder's own `prepare` brings tensors to one shape. Text is padded inside the encoder, out of sight.
        is_padded = isinstance(inputs, Alone) and isinstance(ready, Tensor) and ready.ndim in (1, 2)
        is_sequence = self.finish is None and (is_padded or may_be_tokens(ready))
        return Alone(ready) if is_sequence or has_text(ready) else ready

    def resized(self, image: Image) -> Image:
        return image if self.resize is None else self.resize(image)

    def finished(self, inputs: Any) -> Any:
        """An input as a tensor, unless it is of the encoder's own kind. A PIL image must be `resized` already."""
        is_bytes = isinstance(inputs, np.ndarray) and inputs.dtype == np.uint8 and inputs.ndim in (2, 3)
        if isinstance(inputs, Image) or is_bytes:
            is_resized, inputs = isinstance(inputs, Image) and self.resize is not None, image_tensor(inputs)
            inputs = inputs if self.of_photo is None else self.of_photo(inputs)
            if is_resized:
                return inputs
        elif isinstance(inputs, list) and inputs and isinstance(inputs[0], int | float | list):
            inputs = torch.tensor(inputs)
        elif isinstance(inputs, np.ndarray | np.number | int | float):
            inputs = torch.tensor(np.array(inputs))
        return inputs if self.finish is None else self.finish(inputs)


class ImageEncoder(nn.Module):
    """The base of the library's own encoders, which know how large an image they need."""

    @property
    def preparation(self) -> Preparation:
        raise NotImplementedError

    @property
    def cpu_seats(self) -> int:
        """The size of a batch on a CPU: a power of two up to 64."""
        raise NotImplementedError


def as_rgb(images: Tensor) -> Tensor:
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


def stack(rows: list[Any], ids: Sequence[object], remedy: str, what: str = "Some examples") -> Any:
    """Collate rows as torch does, and name the column and the examples that cannot be stacked."""
    if isinstance(rows[0], Alone):
        return rows
    if isinstance(rows[0], tuple) and isinstance(rows[0][0], Alone):
        return [[inputs for inputs, _ in rows], stack([label for _, label in rows], ids, remedy)]
    try:
        return default_collate(rows)
    except (RuntimeError, TypeError, KeyError, AttributeError) as error:
        if isinstance(rows[0], Mapping) and all(isinstance(row, Mapping) for row in rows):
            for column in rows[0]:
                stack([row.get(column) for row in rows], ids, remedy, f"Some values of {column!r}")
        forms = dict(zip(ids, map(_form, rows), strict=True))
        usual = Counter(forms.values()).most_common(1)[0][0]
        odd = [id_ for id_, form in forms.items() if form != usual]
        cause = f"{some(odd)} with {forms[odd[0]]} beside others with {usual}." if odd else str(error)
        raise UnlearningError(f"{what} cannot share a batch: {cause}\n{remedy}") from error


def _form(value: Any) -> str:
    if isinstance(value, Tensor | np.ndarray):
        return f"shape {tuple(value.shape)}"
    if isinstance(value, tuple):
        return f"[{', '.join(map(_form, value))}]"
    return f"{len(value)} values" if isinstance(value, list) else type(value).__name__
