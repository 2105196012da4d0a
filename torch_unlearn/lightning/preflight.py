"""Everything in a set-up that would void a law, found before training and listed at once."""

import re
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from itertools import islice
from typing import Any

import numpy as np
import torch
from lightning.pytorch import LightningModule, Trainer
from lightning.pytorch.callbacks import BatchSizeFinder, LearningRateFinder, Timer
from lightning.pytorch.plugins import TorchCheckpointIO
from lightning.pytorch.strategies import DDPStrategy, SingleDeviceStrategy
from numpy.typing import NDArray
from torch import Tensor, nn

from torch_unlearn.data.digests import digests
from torch_unlearn.data.encoders import modules_of
from torch_unlearn.data.source import Source
from torch_unlearn.errors import UnlearningError, some
from torch_unlearn.files.checkpoints import unsafe_types
from torch_unlearn.lightning import _compat
from torch_unlearn.lightning.callback import SPAWN, sampling_of
from torch_unlearn.lightning.datasets import Datasets
from torch_unlearn.lightning.outputs import TrackedIO, model_checkpoints, saved_hyperparameters
from torch_unlearn.lightning.weights import tensors_of
from torch_unlearn.requests.protocols import DatasetIds

FOREIGN_TRAINING = (
    "The training batches do not come from the DataModule's own loader, so examples outside the core could train "
    "the model. Have train_dataloader return super().train_dataloader(), and use `train_transform` or `collate_fn`."
)
FOREIGN_VALIDATION = (
    "Validation counts as used, and its batches do not come from the DataModule's own loader, so erased examples "
    "could not be left out. Pass the examples as `val_dataset`, or val_steers=False if they have no effect on the fit."
)
VALIDATION = (
    "Validation examples are also in the training set, so examples outside the core would steer early stopping, "
    "checkpoints and metrics. Split them off first, as torch.utils.data.random_split does."
)
# How many entries of each list or tensor are looked at.
_ENTRIES = 32
# A list with an entry for each example is no coincidence from this size on.
_FEWEST_EXAMPLES = 20
_TOLERANCE = 1e-4
_POWERS = (-1, -0.5, 0.5, 1)
_WEIGHT_NAME = re.compile("weight(?!_?decay)|alpha|prior|count|freq", re.IGNORECASE)
# A list of this many words of the training texts is a vocabulary, and no setting.
_FEWEST_WORDS = 10


def of_setup(trainer: Trainer, model: LightningModule, of_data: Mapping[str, Any]) -> list[str]:
    """The problems of any model's set-up. `of_data` has the hyperparameters of the DataModule."""
    problems = [*_of_trainer(trainer), *_of_outputs(trainer)]
    if any(name.endswith(("dataset", "ids", "subjects")) for name in of_data) or unsafe_types(dict(of_data)):
        problems.append("The DataModule's save_hyperparameters() would write the dataset into its logs. Remove it.")
    if unsafe := [name for name, value in saved_hyperparameters(model.hparams).items() if unsafe_types(value)]:
        problems.append(
            f"The model's hyperparameters {unsafe} would keep its checkpoints from loading with weights_only=True. "
            f"Make them plain values, or call save_hyperparameters(ignore={unsafe})."
        )
    return problems


def refuse(problems: list[str]) -> None:
    if problems:
        raise UnlearningError("This run could not forget exactly:\n" + "\n".join(f"- {text}" for text in problems))


def of_strategy(trainer: Trainer) -> list[str]:
    problems, strategy = [], trainer.strategy
    if type(strategy) not in (SingleDeviceStrategy, DDPStrategy):
        problems.append(f"The strategy {type(strategy).__name__} is not tested. Use one device, or strategy='ddp'.")
    elif isinstance(strategy, DDPStrategy) and _compat.start_method(trainer) != "popen":
        problems.append(SPAWN)
    if strategy.root_device.type not in ("cpu", "cuda", "mps"):
        problems.append(f"The device {strategy.root_device} is not tested. Set accelerator='cpu'.")
    return problems


def _of_trainer(trainer: Trainer) -> list[str]:
    problems = of_strategy(trainer)
    if trainer.global_step:
        problems.append("This Trainer has already trained, and cannot start again. Make a new one.")
    for callback in _compat.callbacks(trainer):
        if isinstance(callback, LearningRateFinder | BatchSizeFinder):
            problems.append(
                f"{type(callback).__name__} (lr_find, scale_batch_size) trains on the core and leaves its result in "
                "the model. Run it with another model and Trainer on data that is never erased, and copy the value."
            )
    return problems


def _of_outputs(trainer: Trainer) -> list[str]:
    problems, plugin = [], trainer.strategy.checkpoint_io
    if type(plugin) is not TorchCheckpointIO and not isinstance(plugin, TrackedIO):
        problems.append(f"{type(plugin).__name__} writes files that the ledger cannot track. Remove it.")
    for logger in filter(_compat.may_copy_checkpoints, trainer.loggers if model_checkpoints(trainer) else ()):
        problems.append(
            f"{type(logger).__name__} copies checkpoints, which hold the core, to where no request can reach them. "
            "Set log_model=False."
        )
    return problems


def _storages(module: nn.Module) -> set[int]:
    return {tensor.untyped_storage().data_ptr() for tensor in tensors_of(module).values() if tensor.numel()}


def of_network(trainer: Trainer, model: LightningModule, sets: Datasets) -> list[str]:
    problems, encoder = [], sampling_of(trainer).encoder
    if any(_storages(module) & _storages(model) for module in modules_of(encoder)):
        problems.append(
            "The encoder shares parameters with the model being trained, so it would learn from the data. "
            "Pass a copy: encoder=copy.deepcopy(...)."
        )
    if any(map(sets.source.overlaps, sets.sets_of("val"))):
        problems.append(VALIDATION)
    if trainer.overfit_batches:  # type: ignore[attr-defined]
        problems.append("overfit_batches replaces the core's loader. Use limit_train_batches and shuffle=False.")
    callbacks = _compat.callbacks(trainer)
    if any(isinstance(callback, Timer) and callback.time_remaining() is not None for callback in callbacks):
        problems.append("max_time stops at a step that differs from run to run. Use max_epochs or max_steps.")
    return problems


def of_optimizers(trainer: Trainer, model: LightningModule, can_reset: Callable[[object], bool]) -> list[str]:
    """The problems of optimizers that a retraining could not start again. `can_reset` knows those that it can."""
    problems, own = [], {id(parameter) for parameter in model.parameters()}
    for optimizer in trainer.optimizers:
        name = type(optimizer).__name__
        if any(id(parameter) not in own for group in optimizer.param_groups for parameter in group["params"]):
            problems.append(
                f"{name} steps tensors that are not the model's parameters, which a retraining could not reset. "
                "Make them attributes of the model, and make the optimizer in configure_optimizers."
            )
        has_stepped = any(state and float(state.get("step", 1)) for state in optimizer.state.values())
        if has_stepped and not can_reset(optimizer):
            problems.append(f"{name} has already taken steps, and remembers their data. Make a new one.")
    return problems


def constants(model: LightningModule, of_data: Mapping[str, Any]) -> dict[str, Any]:
    """What a model or its DataModule holds that training does not make: hyperparameters, buffers and attributes."""
    found = {f"hyperparameter {name}": value for name, value in {**of_data, **model.hparams}.items()}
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


def of_rows(constants: Mapping[str, Any], source: Source, indices: list[int], contents: NDArray[np.uint8]) -> list[str]:
    """The problem of hyperparameters or buffers that hold examples or their names, and so would outlast an erasure."""
    known = np.ascontiguousarray(contents).view("<u8")[:, 0]
    holders = [name for name, value in constants.items() if _holds_examples(name, value, source.dataset_ids, known)]
    holders += _vocabularies(constants, source, indices)
    if not holders:
        return []
    return [
        f"The {some(holders)} holds training examples or their labels, words or names, which every checkpoint "
        "would keep after an erasure. Leave it out, as save_hyperparameters(ignore=...) does, and read "
        "trainer.datamodule in `setup`, where it describes the core."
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


def _vocabularies(constants: Mapping[str, Any], source: Source, indices: list[int]) -> list[str]:
    """The hyperparameters that list words of the training texts, one of which a single example has."""
    listed = {name: set(_strings(value)) for name, value in constants.items() if name.startswith("hyperparameter")}
    if not (listed := {name: words for name, words in listed.items() if len(words) >= _FEWEST_WORDS}):
        return []
    counts, labels = Counter[str](), set()
    for text, label in source.texts(indices):
        counts.update({*text.casefold().split(), *re.findall(r"\w+", text.casefold())})
        labels.add(str(label).casefold())
    found = {name: [counts[word] for word in words - labels if word in counts] for name, words in listed.items()}
    return [name for name, uses in found.items() if len(uses) >= _FEWEST_WORDS and 1 in uses]


def _strings(value: Any) -> Iterator[str]:
    if isinstance(value, str):
        yield value.casefold()
    elif isinstance(value, Mapping | Sequence | set):
        for part in value.items() if isinstance(value, Mapping) else value:
            yield from _strings(part)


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
