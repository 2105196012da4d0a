"""Finding the photos in a folder, and naming the files that are left out."""

import os
import warnings
from functools import cache
from pathlib import Path

from PIL import Image

from torch_unlearn.data.pixels import HEIF_SUFFIXES, enable_heif
from torch_unlearn.errors import UnlearningError, some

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
