"""Image datasets that a config can name, and finding the photos in a folder."""

import gzip
import inspect
import os
import warnings
from collections.abc import Callable
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torchvision
from PIL import Image
from torch import Tensor
from torch.utils.data import Dataset

from torch_unlearn.core.ids import Id, Lookalikes
from torch_unlearn.core.limits import check_positive
from torch_unlearn.core.subjects import check_subjects
from torch_unlearn.data.folders import Folders
from torch_unlearn.data.pixels import HEIF_SUFFIXES, PhotoLoader, enable_heif
from torch_unlearn.errors import UnlearningError, some
from torch_unlearn.files.lists import TextFile, find_table

_FILE_COLUMNS = ("file", "filename", "file name", "path", "image")
_SUBJECT_COLUMNS = ("subject", "subject id", "person", "owner")
# The training and the held-out split of the datasets that do not call them "train" and "test".
_SPLITS = {"ImageNet": ("train", "val"), "Imagenette": ("train", "val"), "Places365": ("train-standard", "val")}


class ImageFolder(torchvision.datasets.ImageFolder):
    """A folder with a subfolder of photos for each class. An example's id is its path below `root`.

    Args:
        root: The folder.
        subjects: A CSV file with the columns `file` and `subject`, which says whose photo each one is.
        size: Scale and crop every photo to this square, as a network needs. Encoders do that themselves.
        transform: Applied to each photo, a PIL image.
        white: The value of white in grey images of more than 8 bits, such as 4095 for 12-bit scans. By default it is
            65,535 for integers and 1 for floats.

    Raises:
        UnlearningError: If `root` has no class folders, holds HEIC photos and the `heic` extra is missing, or the
            CSV file misses a photo or spells a person two ways.

    Example:
        >>> photos = ImageFolder("photos", subjects="owners.csv", size=224)  # doctest: +SKIP
    """

    loader: Any

    def __init__(
        self,
        root: str | Path,
        subjects: str | Path | None = None,
        size: int | None = None,
        transform: Callable[..., Any] | None = None,
        white: float | None = None,
    ) -> None:
        check_positive(1 if white is None else white, "`white`")
        try:
            self._photos = list_photos(str(Path(root).expanduser()))
            super().__init__(root, transform, loader=PhotoLoader(size, white=white))
        except OSError as error:
            raise UnlearningError(
                f"{root} is not a folder with a subfolder of images for each class: {error}"
            ) from error
        self.subjects = None
        if subjects is not None:
            self.subjects = _read_subjects(Path(subjects), list(map(str, Folders(self).ids() or ())))

    @property
    def size(self) -> int | None:
        """The side of the square that every photo is scaled and cropped to."""
        return getattr(self.loader, "size", None)

    @size.setter
    def size(self, size: int | None) -> None:
        self.loader = PhotoLoader(size, white=getattr(self.loader, "white", None))

    def find_classes(self, directory: str | Path) -> tuple[list[str], dict[str, int]]:
        """The folders that hold photos, and their numbers."""
        return list(self._photos), {name: number for number, name in enumerate(self._photos)}

    def make_dataset(self, directory: str | Path, class_to_idx: dict[str, int], *_: Any, **__: Any) -> list[Any]:
        """The path and the class number of each photo."""
        photos, self._photos = self._photos, {}
        return [(path, class_to_idx[name]) for name in sorted(class_to_idx) for path in photos.get(name, ())]


def _read_subjects(path: Path, ids: list[str]) -> list[Id]:
    """The subject of each photo, from a CSV file that names photos by their path or their file name."""
    table = find_table(TextFile(path), _FILE_COLUMNS)
    if table is None:
        raise UnlearningError(f"{path} has no header with the columns file and subject. Add one.")
    known = set(ids)
    lookalikes = Lookalikes(known)
    by_name: dict[str, list[str]] = {}
    for id_ in ids:
        by_name.setdefault(id_.rpartition("/")[2].casefold(), []).append(id_)
    owners: dict[str, str] = {}
    files, subjects = table.column(table.place(_FILE_COLUMNS)), table.column(table.place(_SUBJECT_COLUMNS))
    for file, subject in zip(files, subjects, strict=True):
        match = file if file in known else lookalikes.match(file)
        matches = by_name.get(file.casefold(), []) if match is None else [str(match)]
        if len(matches) > 1:
            raise UnlearningError(f"{file!r} in {path} could be any of {some(matches)}. Give its class folder too.")
        # A row without a file is normal: the file of an erased person is deleted.
        if matches and owners.setdefault(matches[0], subject) != subject:
            raise UnlearningError(
                f"{path} gives {file!r} two subjects, {owners[matches[0]]!r} and {subject!r}. Keep one."
            )
    if missing := [id_ for id_ in ids if id_ not in owners]:
        raise UnlearningError(
            f"{path} has no subject for {some(missing)}, so a request would miss them. Add their rows."
        )
    try:
        return check_subjects(owners, list(ids))
    except UnlearningError as error:
        raise UnlearningError(f"{path}: {error}") from error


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


# Pillow recognises these, and needs another program to decode them.
_UNDECODED = ("BUFR", "EPS", "GRIB", "HDF5", "MPEG", "WMF")


@cache
def _suffixes() -> frozenset[str]:
    known = Image.registered_extensions()
    opened = {suffix for suffix, kind in known.items() if kind in Image.OPEN and kind not in _UNDECODED}
    return frozenset({*opened, *HEIF_SUFFIXES, ".avif", ".webp"})


def _is_photo(path: str) -> bool:
    """Whether a file is named as an image or, failing that, starts as one."""
    if Path(path).suffix.lower() in _suffixes():
        return True
    try:
        with Image.open(path) as image:
            return image.format not in _UNDECODED
    except (OSError, ValueError, Image.DecompressionBombError):
        return False


def _is_hidden(name: str) -> bool:
    return name.startswith((".", "__MACOSX"))


def _raise(error: OSError) -> None:
    raise error


def _files_below(folder: str) -> list[str]:
    """All files that are not hidden, in torchvision's order."""
    found = []
    for parent, folders, names in os.walk(folder, onerror=_raise, followlinks=True):
        folders[:] = [name for name in folders if not _is_hidden(name)]
        found += [(parent, name) for name in names if not _is_hidden(name)]
    return [f"{parent}{os.sep}{name}" for parent, name in sorted(found)]


def list_photos(root: str) -> dict[str, list[str]]:
    """The photos of each subfolder that has any. What is left out is named."""
    photos: dict[str, list[str]] = {}
    left_out = []
    for entry in sorted(os.scandir(root), key=lambda entry: entry.name):
        if _is_hidden(entry.name):
            continue
        if not entry.is_dir():
            left_out += [entry.path] if _is_photo(entry.path) else []
            continue
        for path in _files_below(entry.path):
            (photos.setdefault(entry.name, []) if _is_photo(path) else left_out).append(path)
    if not photos:
        raise FileNotFoundError("no subfolder holds an image")
    if left_out:
        message = f"Left out, as they are not images that Pillow reads, or not in a class folder: {some(left_out)}."
        warnings.warn(message, stacklevel=3)
    if heif := [path for paths in photos.values() for path in paths if path.lower().endswith(HEIF_SUFFIXES)]:
        try:
            enable_heif()
        except UnlearningError as error:
            raise UnlearningError(f"Cannot read {some(heif)}. {error}") from error
    return photos
