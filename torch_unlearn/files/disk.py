"""Recognising files, and writing them so that a crash leaves the old one or the new."""

import contextlib
import errno
import hashlib
import os
import shutil
import zlib
from collections.abc import Callable
from pathlib import Path
from typing import IO, Any, BinaryIO

from torch_unlearn.errors import UnlearningError
from torch_unlearn.places import PathLike, Remote, as_path, is_old_version, is_remote, is_server, relative

# The bytes of a file, or a function that writes them to the file that it is given.
Content = bytes | Callable[[Any], object]

STAGING = ".unlearn-staging"
ZIP_START = b"PK\x03\x04"
_ZIP_TAIL, _BLOCK = 4096, 2**21
_NO_FOLDER_SYNC = (errno.EINVAL, errno.ENOTSUP, errno.ENOSYS, errno.EBADF, errno.EACCES, errno.EPERM)


def locate(path: PathLike) -> Path:
    """A URL, or an absolute path to the directory entry itself, even if that is a link."""
    if is_server(path):
        raise UnlearningError("A database's URL names a ledger, and no file. Pass it as `ledger`.")
    if is_remote(place := as_path(path)):
        return place
    whole = place.expanduser().absolute()
    return whole.parent.resolve() / whole.name


def signature(content: BinaryIO) -> str:
    """A short text that tells one version of a file from another."""
    content.seek(0)
    start = content.read(_ZIP_TAIL)
    size = content.seek(0, os.SEEK_END)
    digest = hashlib.sha256()
    if start.startswith(ZIP_START):
        # torch.save ends with the checksums of its last records, one of which digests those of all the others.
        content.seek(max(0, size - _ZIP_TAIL))
        digest.update(content.read())
    elif b'{\\"stamp\\": ' in start or b'{"stamp": ' in start:
        # An export opens with a stamp that no other file has.
        digest.update(start)
    else:
        content.seek(0)
        while block := content.read(2**20):
            digest.update(block)
    return f"{size}:{digest.hexdigest()[:32]}"


def checksum(size: int, crc: int) -> int:
    """One number for some bytes, from their size and their CRC-32, as a zip's directory lists them."""
    return size % 2**31 << 32 | crc


def checksum_of(content: Any) -> int:
    """The checksum of a buffer of bytes."""
    return checksum(len(content), zlib.crc32(content))


def read_checksum(file: IO[bytes], size: int) -> int:
    """The checksum of a file's next bytes, which are never in memory at once."""
    crc, left = 0, size
    while block := file.read(min(left, 2**20)):
        crc, left = zlib.crc32(block, crc), left - len(block)
    return checksum(size, crc)


def checksum_at(path: Path) -> int:
    with path.open("rb") as file:
        return read_checksum(file, path.stat().st_size)


def signature_at(path: Path) -> str | None:
    """The signature of the file at `path`, or None if there is none."""
    try:
        with path.open("rb") as content:
            return signature(content)
    except (FileNotFoundError, NotADirectoryError, IsADirectoryError):
        return None


def partial(path: Path) -> Path:
    """Where a file is written before it takes its name."""
    return path.with_name(f".{path.name}.partial")


class _Sink:
    """A file that keeps the checksum of all that is written to it, and hands that to the disk as it comes."""

    def __init__(self, file: IO[bytes], is_local: bool) -> None:
        self.file, self.flush, self.size, self.crc = file, file.flush, 0, 0
        self._handed_over = 0 if is_local and hasattr(os, "posix_fadvise") else None

    def write(self, content: Any) -> int:
        view = memoryview(content).cast("B")
        for start in range(0, len(view), _BLOCK):
            self.file.write(block := view[start : start + _BLOCK])
            self.size, self.crc = self.size + len(block), zlib.crc32(block, self.crc)
            if self._handed_over is not None and (new := self.size - self._handed_over) >= _BLOCK:
                # The system begins to write it now, and the sync at the end has less to wait for.
                os.posix_fadvise(self.file.fileno(), self._handed_over, new, os.POSIX_FADV_DONTNEED)
                self._handed_over = self.size
        return len(view)


def write(
    path: Path, content: Content, private: bool = True, enter: Callable[[str, int], None] = lambda *_: None
) -> None:
    """Write a file durably. It keeps its predecessor's permissions, and a new `private` one is its owner's alone.

    Args:
        enter: Is given the file's signature and checksum before the file takes its name.
    """
    path.parent.mkdir(parents=True, exist_ok=True)
    beside, is_local = partial(path), not is_remote(path)
    try:
        discard(beside)
        if is_local:
            beside.touch(0o600 if private or path.exists() else 0o666)
        with beside.open("wb") as file:
            sink = _Sink(file, is_local)
            content(sink) if callable(content) else sink.write(content)
            if is_local:
                file.flush()
                os.fsync(file.fileno())
        enter(signature_at(beside) or "", checksum(sink.size, sink.crc))
        move(beside, path)
    except BaseException:
        with contextlib.suppress(UnlearningError):
            discard(beside)
        raise


def move(source: Path, path: Path) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    if not source.is_symlink():
        inherit_permissions(path, source)
    source.replace(path)
    _sync(path.parent)


def link(path: Path, target: Path) -> None:
    """Make `path` a link to `target`, in place of what is there."""
    beside = partial(path)
    beside.unlink(missing_ok=True)
    beside.symlink_to(relative(target, path.parent))
    move(beside, path)


def remove(path: Path) -> None:
    with contextlib.suppress(FileNotFoundError):
        path.unlink()
        _sync(path.parent)


def discard(path: Path) -> None:
    """Delete a file or a folder that the library has made for a write or a retraining."""
    if isinstance(path, Remote):
        (path.destroy_folder if path.name.startswith(STAGING) else path.destroy)()
    elif path.is_dir() and not path.is_symlink():
        shutil.rmtree(path)
    else:
        path.unlink(missing_ok=True)


def staging_name(run: str) -> str:
    """The name of the folders that hold a run's checkpoints during a retraining."""
    return f"{STAGING}-{run[:8]}"


def staging_folder(path: Path) -> Path | None:
    """The folder of an unfinished retraining that `path` lies in."""
    if STAGING not in str(path) or is_old_version(path):
        return None
    return next((parent for parent in path.parents if parent.name.startswith(STAGING)), None)


def inherit_permissions(old: Path, new: Path) -> None:
    """Give `new` the mode and the group of `old`, as far as there is one and the file system allows."""
    if is_remote(new):
        return
    with contextlib.suppress(OSError):
        shutil.copymode(old, new)
        if os.name == "posix":
            os.chown(new, -1, old.stat().st_gid)


def _sync(folder: Path) -> None:
    if is_remote(folder):
        return
    try:
        descriptor = os.open(folder, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)
    except OSError as error:
        # Windows and some network file systems cannot sync a folder.
        if error.errno not in _NO_FOLDER_SYNC:
            raise
