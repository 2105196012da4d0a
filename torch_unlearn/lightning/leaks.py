"""Finding what a model knows of the whole training set before it has trained: rows, names and class counts."""

from collections.abc import Iterator, Mapping
from contextlib import suppress
from itertools import islice
from typing import Any

import numpy as np
import torch
from lightning.pytorch import LightningModule
from numpy.typing import NDArray
from torch import Tensor

from torch_unlearn.data.digests import digests
from torch_unlearn.errors import UnlearningError, some
from torch_unlearn.lightning.datasets import Datasets
from torch_unlearn.requests.datasets import DatasetIds

# How many entries of each list or tensor are looked at.
_ENTRIES = 32
# A list with an entry for each example is no coincidence from this size on.
_FEWEST_EXAMPLES = 20
_TOLERANCE = 1e-4
_WEIGHT_WORDS = ("weight", "alpha", "prior", "count", "freq")


def constants(model: LightningModule, data: Datasets) -> dict[str, Any]:
    """What a model or its DataModule holds that training does not make: hyperparameters, buffers and attributes."""
    found = {f"hyperparameter {name}": value for part in (model, data) for name, value in part.hparams.items()}
    found |= {f"buffer {name}": value.detach().cpu() for name, value in model.named_buffers() if _has_values(value)}
    for path, module in model.named_modules():
        own = {name: value for name, value in vars(module).items() if _is_numbers(value)}
        found |= {f"attribute {path}.{name}".replace(" .", " "): value for name, value in own.items()}
    return found


def _has_values(tensor: Tensor) -> bool:
    return not torch.nn.parameter.is_lazy(tensor) and tensor.layout == torch.strided


def _is_numbers(value: Any) -> bool:
    if isinstance(value, list | tuple):
        return bool(value) and all(isinstance(part, int | float) for part in value[:_ENTRIES])
    return isinstance(value, np.ndarray | float) or (isinstance(value, Tensor) and _has_values(value))


def of_rows(constants: Mapping[str, Any], dataset: DatasetIds, contents: NDArray[np.uint8]) -> list[str]:
    """The problem of hyperparameters or buffers that hold examples or their names, and so would outlast an erasure."""
    known = np.ascontiguousarray(contents).view("<u8")[:, 0]
    count, holders = len(dataset.ids), []
    for name, value in constants.items():
        if name.startswith("attribute"):
            continue
        parts = list(_parts(value))
        texts = {part for part in parts if isinstance(part, str)}
        names = [text for text in texts if not text.isdigit() and (text in dataset.indices or text in dataset.owned)]
        found = np.frombuffer(b"".join(map(_content, parts)), "<u8")[::2]
        # One word can be a setting and an example both.
        is_row = np.isin(found, known).sum() > isinstance(value, str) or len(names) > 1
        is_per_example = name.startswith("hyper") and count >= _FEWEST_EXAMPLES and _length(value) == count
        if is_row or (is_per_example and not np.isscalar(value)):
            holders.append(name)
    if not holders:
        return []
    return [
        f"The {some(holders)} holds training examples, their labels or their names, which every checkpoint would keep "
        "after an erasure. Leave it out, as save_hyperparameters(ignore=...) does, and read trainer.datamodule in "
        "`setup`, where it describes the core."
    ]


def _length(value: Any) -> int:
    with suppress(TypeError):
        return len(value)
    return 0


def _parts(value: Any, depth: int = 4) -> Iterator[Any]:
    """A value and its first entries, at any depth, as far as they could be an example's input."""
    if isinstance(value, Tensor | np.ndarray):
        if value.ndim and _length(value) and (value != value.reshape(-1)[0]).any():
            yield value
            yield from (row for row in value[:_ENTRIES] if value.ndim > 1 and (row != row.reshape(-1)[0]).any())
    elif isinstance(value, str) or (_is_numbers(value) and _length(value) > 2):
        yield value
    elif isinstance(value, Mapping | list | tuple | set) and depth:
        for part in islice(value.items() if isinstance(value, Mapping) else value, _ENTRIES):
            yield from _parts(part, depth - 1)


def _content(part: Any) -> bytes:
    with suppress(UnlearningError):
        return digests(torch.tensor(part) if isinstance(part, list | tuple) else part)[0] + digests(part)[0]
    return b""


def of_class_weights(constants: Mapping[str, Any], counts: NDArray[np.int64]) -> list[str]:
    """The problem of loss weights that were counted on the whole training set."""
    mirrors = [name for name, value in constants.items() if _mirrors(name, value, counts)]
    if not mirrors:
        return []
    return [
        f"The {some(mirrors)} mirrors the class counts of the whole training set, so examples outside the core would "
        "shape the model. Compute it in `setup` from trainer.datamodule.class_counts, which counts the core."
    ]


def _mirrors(name: str, value: Any, counts: NDArray[np.int64]) -> bool:
    if not _is_numbers(value) or len(set(counts[counts > 0].tolist())) < 2:
        return False
    # With two classes, a single ratio is all there is to compare, so the name must agree too.
    if len(counts) == 2 and not any(word in name.lower() for word in _WEIGHT_WORDS):
        return False
    try:
        weights = torch.as_tensor(value).detach().cpu().double().reshape(-1).numpy()
    except (TypeError, ValueError, RuntimeError):
        return False
    if len(weights) == 1 and len(counts) == 2:
        weights = np.array([1.0, weights[0]])
    if len(weights) != len(counts):
        return False
    weights, sizes = weights[counts > 0], counts[counts > 0].astype(float)
    shares = sizes / sizes.sum()
    shapes = [sizes**power for power in (-1, -0.5, 0.5, 1)] + [1 - shares, np.log(shares), 1 / np.log(1.02 + shares)]
    shapes += [1 / (1 - beta**sizes) for beta in (0.99, 0.999, 0.9999)]
    ratios = [weights / shape for shape in shapes if np.ptp(shape) > 100 * _TOLERANCE * np.abs(shape).max()]
    return any(ratio[0] and np.allclose(ratio, ratio[0], rtol=_TOLERANCE, atol=0) for ratio in ratios)
