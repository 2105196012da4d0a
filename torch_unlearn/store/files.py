"""Reading checkpoints, recognising files, and writing them so that a crash leaves the old one or the new."""

import contextlib
import hashlib
import io
import os
import shutil
from pathlib import Path
from typing import Any, BinaryIO

import torch

from torch_unlearn.errors import UnlearningError

STAGING = ".unlearn-staging"
_ZIP_TAIL = 4096


def locate(path: str | os.PathLike[str]) -> Path:
    """An absolute path to the directory entry itself, even if that is a link."""
    if "://" in os.fspath(path):
        raise UnlearningError(f"{path} is remote, where files cannot be replaced atomically. Use a local path.")
    whole = Path(path).expanduser().absolute()
    return whole.parent.resolve() / whole.name


def load(path: Path) -> Any:
    if not path.is_file() or path.suffix == ".safetensors":
        found = "is a folder" if path.is_dir() else "is an export" if path.exists() else "is no file"
        raise UnlearningError(f"{path} {found}. Pass the path of a checkpoint, which `torch-unlearn status` lists.")
    try:
        return _map(path)
    except Exception as error:
        unsafe = "Unsupported global" in str(error)
        cause = "holds objects that are unsafe to load" if unsafe else "is cut short, damaged or another kind of file"
        cause = "may not be read by this user" if isinstance(error, PermissionError) else cause
        raise UnlearningError(f"{path} cannot be read as a checkpoint: it {cause}. It was left as it is.") from error


def _map(path: Path) -> Any:
    """torch opens the path once for the index and once for the tensors, so a file replaced meanwhile is read again."""
    while True:
        # While the file is held open, no new one can take its inode.
        with path.open("rb") as held:
            before = os.fstat(held.fileno())
            try:
                checkpoint = torch.load(path, map_location="cpu", weights_only=True, mmap=True)
            except Exception:
                if os.path.samestat(before, path.stat()):
                    raise
            else:
                if os.path.samestat(before, path.stat()):
                    return checkpoint


def serialize(checkpoint: dict[str, Any]) -> io.BytesIO:
    content = io.BytesIO()
    torch.save(checkpoint, content)
    return content


def signature(content: BinaryIO) -> str:
    """Tells one version of a file from another."""
    content.seek(0)
    is_zip = content.read(4) == b"PK\x03\x04"
    size = content.seek(0, os.SEEK_END)
    # torch.save ends with the checksums of its last records, one of which digests the checksums of all the others.
    content.seek(max(0, size - _ZIP_TAIL) if is_zip else 0)
    digest = hashlib.sha256()
    while block := content.read(2**20):
        digest.update(block)
    return f"{size}:{digest.hexdigest()[:32]}"


def signature_at(path: Path) -> str | None:
    try:
        with path.open("rb") as content:
            return signature(content)
    except (FileNotFoundError, NotADirectoryError, IsADirectoryError):
        return None


def partial(path: Path) -> Path:
    return path.with_name(f".{path.name}.partial")


def write(path: Path, content: io.BytesIO) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    beside = partial(path)
    try:
        with beside.open("wb") as file:
            _inherit_mode(path, beside)
            file.write(content.getbuffer())
            file.flush()
            os.fsync(file.fileno())
        move(beside, path)
    finally:
        beside.unlink(missing_ok=True)


def move(source: Path, path: Path) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    if not source.is_symlink():
        _inherit_mode(path, source)
    source.replace(path)
    _sync(path.parent)


def relink(link: Path, path: Path, target: Path) -> None:
    """Move a link to `path`, pointing at `target`."""
    link.unlink()
    link.symlink_to(os.path.relpath(target, path.parent))
    move(link, path)


def remove(path: Path) -> None:
    with contextlib.suppress(FileNotFoundError):
        path.unlink()
        _sync(path.parent)


def staging_folder(path: Path) -> Path | None:
    """The folder of an unfinished retraining that `path` lies in."""
    return next((parent for parent in path.parents if parent.name.startswith(STAGING)), None)


def _inherit_mode(old: Path, new: Path) -> None:
    with contextlib.suppress(FileNotFoundError):
        shutil.copymode(old, new)


def _sync(folder: Path) -> None:
    if os.name == "posix":
        descriptor = os.open(folder, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)
