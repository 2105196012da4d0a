"""A folder of photos as a dataset."""

import os
import warnings
from collections.abc import Callable
from functools import cache
from pathlib import Path
from typing import Any

import torchvision
from PIL import Image

from torch_unlearn.core.ids import Id, Lookalikes
from torch_unlearn.core.subjects import check_subjects
from torch_unlearn.data.folders import Folders
from torch_unlearn.data.pixels import HEIF_SUFFIXES, PhotoLoader, enable_heif
from torch_unlearn.errors import UnlearningError, some
from torch_unlearn.store.tables import TextFile, find_table

_FILE_COLUMNS = ("file", "filename", "file name", "path", "image")
_SUBJECT_COLUMNS = ("subject", "subject id", "person", "owner")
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


def _list_photos(root: str) -> dict[str, list[str]]:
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


class ImageFolder(torchvision.datasets.ImageFolder):
    """A folder with a subfolder of photos for each class. An example's id is its path below `root`.

    Args:
        root: The folder.
        subjects: A CSV file with the columns `file` and `subject`, which says whose photo each one is.
        size: Scale and crop every photo to this square, as a network needs. Encoders do that themselves.
        transform: Applied to each photo, a PIL image.

    Raises:
        UnlearningError: If `root` has no class folders, holds HEIC photos and the `heic` extra is missing, or the
            CSV file misses a photo or spells a person two ways.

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
        try:
            self._photos = _list_photos(str(Path(root).expanduser()))
            super().__init__(root, transform, loader=PhotoLoader(size))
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
        self.loader = PhotoLoader(size)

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
