"""Image datasets that a config can name."""

import gzip
import inspect
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torchvision
from PIL import Image, ImageOps
from torch import Tensor
from torch.utils.data import Dataset
from torchvision.datasets.folder import IMG_EXTENSIONS

from torch_unlearn.core.ids import Id, Lookalikes
from torch_unlearn.core.subjects import check_subjects
from torch_unlearn.data.source import file_ids
from torch_unlearn.errors import UnlearningError, some
from torch_unlearn.store.tables import TextFile, find_table

_FILE_COLUMNS = ("file", "filename", "file name", "path", "image")
_SUBJECT_COLUMNS = ("subject", "subject id", "person", "owner")


def upright_rgb(image: Image.Image) -> Image.Image:
    """A photo as a viewer shows it: turned as its EXIF tag says, 8 bits deep, and on white where transparent."""
    image = ImageOps.exif_transpose(image) or image
    if image.mode.startswith("I;16"):
        image = Image.fromarray((np.asarray(image) >> 8).astype(np.uint8))
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image.convert("RGB")


class ImageFolder(torchvision.datasets.ImageFolder):
    """A folder with a subfolder of photos for each class. An example's id is its path below `root`.

    Args:
        root: The folder.
        subjects: A CSV file with the columns `file` and `subject`, which says whose photo each one is.
        size: Scale and crop every photo to this square, as a network needs. Encoders do that themselves.
        transform: Applied to each photo, a PIL image.

    Raises:
        UnlearningError: If `root` has no class folders, or the CSV file misses a photo or spells a person two ways.

    Example:
        >>> photos = ImageFolder("photos", subjects="owners.csv", size=224)  # doctest: +SKIP
    """

    def __init__(
        self,
        root: str | Path,
        subjects: str | Path | None = None,
        size: int | None = None,
        transform: Callable[..., Any] | None = None,
    ) -> None:
        self.size = size
        try:
            super().__init__(root, transform, loader=self._open, is_valid_file=self._is_photo, allow_empty=True)
        except OSError as error:
            raise UnlearningError(
                f"{root} is not a folder with a subfolder of images for each class: {error}"
            ) from error
        self.subjects = (
            None if subjects is None else _read_subjects(Path(subjects), list(map(str, file_ids(self) or ())))
        )

    def find_classes(self, directory: str | Path) -> tuple[list[str], dict[str, int]]:
        """The class folders and their numbers, without hidden folders."""
        classes = [name for name in super().find_classes(directory)[0] if not name.startswith((".", "__MACOSX"))]
        return classes, {name: number for number, name in enumerate(classes)}

    def _is_photo(self, path: str) -> bool:
        hidden = any(part.startswith(".") for part in Path(path).relative_to(self.root).parts)
        return not hidden and path.lower().endswith((*IMG_EXTENSIONS, ".gif", ".avif", ".jfif"))

    def _open(self, path: str) -> Image.Image:
        try:
            with Image.open(path) as file:
                image = upright_rgb(file)
        except (OSError, ValueError, Image.DecompressionBombError) as error:
            cause = "" if isinstance(error, Image.UnidentifiedImageError) else f" ({error})"
            raise UnlearningError(f"{path} is not a readable image{cause}. Replace or remove it.") from error
        return image if self.size is None else ImageOps.fit(image, (self.size, self.size), Image.Resampling.BILINEAR)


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


def vision_dataset(name: str, root: str = "datasets", train: bool = True, download: bool = True) -> Dataset:
    """A torchvision dataset by its class name, such as "FashionMNIST" or "CIFAR10".

    Args:
        name: The class name. Letter case and hyphens make no difference.
        root: Where torchvision keeps the files. It may also hold the IDX files of an MNIST-style dataset, or image
            folders named train and test.
        train: Whether to load the training split or the test split.
        download: Whether torchvision may download missing files.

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
    takes = inspect.signature(kind).parameters
    options: dict[str, Any] = {"download": download} if "download" in takes else {}
    if "train" in takes:
        options["train"] = train
    elif "split" in takes:
        options["split"] = takes["split"].default if train else "test"
    elif not train:
        raise UnlearningError(f"{name} has no test split. Leave the test set out.")
    try:
        dataset: Dataset = kind(str(folder), **options)
    except (OSError, RuntimeError, TypeError, ValueError) as error:
        raise UnlearningError(
            f"Cannot load {name} from {folder}: {error}\nPut its files there, or set `root`."
        ) from error
    return dataset
