"""Finding what a model knows of the whole training set before it has trained: rows, names and class counts."""

import re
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
from torch_unlearn.requests.protocols import DatasetIds

# How many entries of each list or tensor are looked at.
_ENTRIES = 32
# A list with an entry for each example is no coincidence from this size on.
_FEWEST_EXAMPLES = 20
_TOLERANCE = 1e-4
_POWERS = (-1, -0.5, 0.5, 1)
_WEIGHT_NAME = re.compile("weight(?!_?decay)|alpha|prior|count|freq", re.IGNORECASE)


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
    holders = [name for name, value in constants.items() if _holds_examples(name, value, dataset, known)]
    if not holders:
        return []
    return [
        f"The {some(holders)} holds training examples, their labels or their names, which every checkpoint would keep "
        "after an erasure. Leave it out, as save_hyperparameters(ignore=...) does, and read trainer.datamodule in "
        "`setup`, where it describes the core."
    ]


def _holds_examples(name: str, value: Any, dataset: DatasetIds, contents: NDArray[np.uint64]) -> bool:
    if name.startswith("attribute"):
        # A checkpoint does not keep it.
        return False
    is_per_example = not np.isscalar(value) and _length(value) == len(dataset.ids) >= _FEWEST_EXAMPLES
    if is_per_example and name.startswith("hyperparameter"):
        return True
    parts = list(_parts(value))
    texts = {part for part in parts if isinstance(part, str) and not part.isdigit()}
    names = [text for text in texts if text in dataset.indices or text in dataset.owned]
    inputs = np.isin(np.frombuffer(b"".join(map(_content, parts)), "<u8")[::2], contents).sum()
    # One word can be a setting and an example both.
    return len(names) > 1 or inputs > (1 if isinstance(value, str) else 0)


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


def of_class_weights(constants: Mapping[str, Any], counts: NDArray[np.int64], size: int) -> list[str]:
    """The problem of loss weights that were counted on the whole training set. Its `size` includes erased examples."""
    mirrors = [name for name, value in constants.items() if _mirrors(name, value, counts, size)]
    if not mirrors:
        return []
    return [
        f"The {some(mirrors)} mirrors the class counts of the whole training set, so examples outside the core would "
        "shape the model. Compute it in `setup` from trainer.datamodule.class_counts, which counts the core."
    ]


def _mirrors(name: str, value: Any, counts: NDArray[np.int64], size: int) -> bool:
    if (weights := _per_class(value, len(counts))) is None:
        return False
    weights, sizes = weights[counts > 0], counts[counts > 0].astype(float)
    # A single ratio, or whole numbers such as layer widths, can agree by chance. Then the name must agree too.
    is_weak = len(sizes) == 2 or np.array_equal(weights, weights.round())
    if is_weak and not np.array_equal(weights, sizes) and not _WEIGHT_NAME.search(name):
        return False
    candidates = [sizes]
    is_typed = np.allclose(weights, weights.round(2), rtol=1e-6, atol=0)
    if not is_typed and (weights > 0).all() and np.isfinite(weights).all():
        # The labels of erased examples are not known, so try the counts that computed weights imply.
        implied = [weights ** (1 / power) for power in _POWERS]
        candidates += [np.round(size * shares / shares.sum()) for shares in implied]
    return any((counted >= sizes).all() and _follows(weights, counted) for counted in candidates)


def _follows(weights: NDArray[np.float64], sizes: NDArray[np.float64]) -> bool:
    """Whether weights are in proportion to one of the usual functions of unequal class sizes."""
    shares = sizes / sizes.sum()
    shapes = [sizes**power for power in _POWERS] + [1 - shares, np.log(shares), 1 / np.log(1.02 + shares)]
    shapes += [1 / (1 - beta**sizes) for beta in (0.99, 0.999, 0.9999)]
    ratios = [weights / shape for shape in shapes if np.ptp(shape) > 100 * _TOLERANCE * np.abs(shape).max()]
    return any(ratio[0] and np.allclose(ratio, ratio[0], rtol=_TOLERANCE, atol=0) for ratio in ratios)


def _per_class(value: Any, classes: int) -> NDArray[np.float64] | None:
    """A value as one number for each class, if it can be that. A lone number weighs the second of two classes."""
    if not _is_numbers(value):
        return None
    try:
        numbers = torch.as_tensor(value).detach().cpu().double().reshape(-1).numpy()
    except (TypeError, ValueError, RuntimeError):
        return None
    if len(numbers) == 1 and classes == 2:
        return np.array([1.0, numbers[0]])
    return numbers if len(numbers) == classes else None
