"""Inputs whose length differs between examples: texts, token numbers and other sequences."""

import re
import zlib
from collections.abc import Mapping, Sequence
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from torch_unlearn.core.ids import encode, mix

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
