"""Public image datasets, by the name that a config gives."""

import gzip
import inspect
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torchvision
from torch import Tensor
from torch.utils.data import Dataset

from torch_unlearn.data.images import ImageFolder
from torch_unlearn.errors import UnlearningError

# The training and the held-out split of the datasets that do not call them "train" and "test".
_SPLITS = {"ImageNet": ("train", "val"), "Imagenette": ("train", "val"), "Places365": ("train-standard", "val")}


class IdxImages(Dataset[tuple[Tensor, int]]):
    """MNIST-style images from a pair of IDX files, plain or gzipped."""

    def __init__(self, name: str, images: Path, labels: Path) -> None:
        self.name, self.data, self.targets = name, _read_idx(images)[:, None], _read_idx(labels).tolist()

    def __len__(self) -> int:
        return len(self.data)

    def __getitem__(self, index: int) -> tuple[Tensor, int]:
        return self.data[index] / 255, self.targets[index]


def _read_idx(path: Path) -> Tensor:
    try:
        content = gzip.decompress(path.read_bytes()) if path.suffix == ".gz" else path.read_bytes()
        shape = np.frombuffer(content, ">u4", count=content[3], offset=4)
        return torch.tensor(np.frombuffer(content, np.uint8, offset=4 + shape.nbytes).reshape(shape))
    except (OSError, EOFError, ValueError, IndexError) as error:
        raise UnlearningError(f"{path} is not a whole IDX file ({error}). Download it again.") from error


def vision_dataset(
    name: str, root: str = "datasets", train: bool = True, download: bool = True, **options: Any
) -> Dataset:
    """A torchvision dataset by its class name, such as "FashionMNIST" or "CIFAR10".

    Args:
        name: The class name. Letter case and hyphens make no difference.
        root: Where torchvision keeps the files. It may also hold the IDX files of an MNIST-style dataset, or image
            folders named train and test.
        train: Whether to load the training split or the test split.
        download: Whether torchvision may download missing files.
        options: Further arguments of the class, such as EMNIST's `split`, which is "balanced" by default.

    Returns:
        A dataset of (image, label) rows.

    Raises:
        UnlearningError: If the name or the split is unknown, or the files cannot be loaded.

    Example:
        >>> test_set = vision_dataset("FashionMNIST", train=False)  # doctest: +SKIP
    """
    folder = Path(root).expanduser()
    idx = [
        next(folder.glob(f"{'train' if train else 't10k'}-{part}-idx*-ubyte*"), None) for part in ("images", "labels")
    ]
    if idx[0] and idx[1]:
        return IdxImages(name, idx[0], idx[1])
    if (folder / "train").is_dir() and (folder / "test").is_dir():
        return ImageFolder(folder / ("train" if train else "test"))
    known = {known.casefold(): known for known in torchvision.datasets.__all__}
    if (plain := name.replace("-", "").casefold()) not in known:
        raise UnlearningError(f"torchvision has no dataset {name!r}. Use a class name such as 'FashionMNIST'.")
    kind = getattr(torchvision.datasets, known[plain])
    options = _options(kind, train, download) | options
    try:
        dataset: Dataset = kind(str(folder), **options)
    except (OSError, RuntimeError, TypeError, ValueError) as error:
        raise UnlearningError(
            f"Cannot load {name} from {folder}: {error}\nPut its files there, or set `root`."
        ) from error
    return dataset


def _options(kind: type, train: bool, download: bool) -> dict[str, Any]:
    """The arguments that ask a torchvision class for one split."""
    takes, name = inspect.signature(kind).parameters, kind.__name__
    if issubclass(kind, torchvision.datasets.MNIST):
        # Some of this family take their arguments as **kwargs, and EMNIST's `split` is a choice of classes.
        return {"train": train, "download": download} | ({"split": "balanced"} if name == "EMNIST" else {})
    options: dict[str, Any] = {"download": download} if "download" in takes else {}
    if "train" in takes:
        options["train"] = train
    elif "split" in takes:
        options["split"] = _SPLITS.get(name, (takes["split"].default, "test"))[0 if train else 1]
    elif not train:
        raise UnlearningError(f"{name} has no test split. Leave the test set out.")
    return options
