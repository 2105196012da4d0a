"""Going through folders, and telling by its first bytes which file could hold a model."""

import contextlib
import os
from collections.abc import Collection, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

from torch_unlearn.errors import StorageError, UnlearningError
from torch_unlearn.files.disk import STAGING, staging_folder
from torch_unlearn.files.headers import FIRST_BYTES, container, read_any
from torch_unlearn.ledger.ledger import Address
from torch_unlearn.places import Remote, as_path

_READS_AT_ONCE = 16
_TO_PEEK = os.O_RDONLY | getattr(os, "O_NONBLOCK", 0) | getattr(os, "O_BINARY", 0)


class Walk:
    """Every file in some folders and below them, hidden ones and links included.

    Args:
        trees: Folders to look through with all that is below them.
        folders: Folders to look into.
        skip: Folders and files to leave out. Any of these may be remote.

    Attributes:
        count: How many files were looked at.
        candidates: Those that are zips, safetensors or ONNX files by their first bytes.
        links: The links to such files, with the path that each leads to.
        unfinished: What looks like a write or a retraining of this library's that has not ended.
        denied: The files and folders that could not be opened, with the cause.
        skipped: Those of `skip` that were met.
    """

    def __init__(self, trees: Sequence[Path] = (), folders: Iterable[Path] = (), skip: Collection[Path] = ()) -> None:
        self.trees, self.folders, self.count = trees, list(folders), 0
        self.candidates: set[Path] = set()
        self.links: dict[Path, Path] = {}
        self.unfinished: list[Path] = []
        self.denied: dict[Path, str] = {}
        self.skipped: set[Path] = set()
        self._skip, self._seen, self._in_use = set(map(str, skip)), set[str](), _open_files() if trees else {}
        waiting = [str(tree.resolve()) for tree in trees]
        while waiting:
            waiting += self._look(waiting.pop())
        for folder in self.folders:
            self._look(str(folder.resolve()))

    def _look(self, folder: str) -> list[str]:
        """Note what a folder holds, and return its subfolders."""
        below: list[str] = []
        if folder in self._seen or folder == os.path.dirname(folder):  # noqa: PTH120
            return below
        self._seen.add(folder)
        if isinstance(remote := as_path(folder), Remote):
            return self._look_remote(remote)
        with self._noting(folder), os.scandir(folder) as entries:
            for entry in entries:
                with self._noting(entry.path):
                    below += self._look_at(entry)
        return below

    def _look_remote(self, folder: Any) -> list[str]:
        if skipped := {place for place in (folder, *folder.parents) if str(place) in self._skip}:
            self.skipped |= skipped
            return []
        try:
            sizes, below = folder.listing()
        except StorageError as error:
            self.denied[folder] = str(error)
            return []
        self.skipped |= {path for path in sizes if str(path) in self._skip}
        # A retraining's files count once they have left its folder, but the bucket may keep versions of them there.
        files = [path for path in sizes if path not in self.skipped and not staging_folder(path)]
        self.count += len(files)
        self.unfinished += [path for path in files if _is_partial(path.name)]
        with ThreadPoolExecutor(_READS_AT_ONCE) as pool:
            list(pool.map(self._look_at_remote, [path for path in files if sizes[path] >= FIRST_BYTES]))
        for staging in (path for path in below if path.name.startswith(STAGING)):
            self.unfinished.append(staging)
            self._look(str(staging))
        return list(map(str, below))

    def _look_at_remote(self, path: Any) -> None:
        try:
            if container(path.call("cat_file", start=0, end=FIRST_BYTES)):
                self.candidates.add(path)
        except FileNotFoundError:
            pass
        except StorageError as error:
            self.denied[path] = str(error)

    def _look_at(self, entry: os.DirEntry[str]) -> list[str]:
        path = os.path.realpath(entry.path) if entry.is_symlink() else entry.path
        if path in self._skip:
            self.skipped.add(Path(path))
        elif entry.name.startswith(STAGING):
            self.unfinished.append(Path(path))
        elif entry.is_dir():
            return [path]
        elif entry.is_file():
            self.count += 1
            if _is_partial(entry.name):
                self.unfinished.append(Path(entry.path))
            if container(self._first_bytes(entry)):
                self.candidates.add(Path(path))
                self.links |= {Path(entry.path): Path(path)} if entry.is_symlink() else {}
        return []

    def _first_bytes(self, entry: os.DirEntry[str]) -> bytes:
        # Closing a file drops this process's locks on it, on which an open database relies. So its handle is borrowed.
        if (descriptor := self._in_use.get(entry.inode())) is not None:
            with contextlib.suppress(OSError):
                if os.path.samestat(os.fstat(descriptor), entry.stat()):
                    return os.pread(descriptor, FIRST_BYTES, 0)
        descriptor = os.open(entry.path, _TO_PEEK)
        try:
            return os.read(descriptor, FIRST_BYTES)
        finally:
            os.close(descriptor)

    @contextlib.contextmanager
    def _noting(self, path: str) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            # A link that leads nowhere holds nothing, and neither does a file that has just gone.
            if isinstance(error, PermissionError) or os.path.exists(path):  # noqa: PTH110
                self.denied[Path(path)] = f"{path} cannot be read by this user: {error.strerror}."

    def addresses(self) -> Iterator[tuple[Path, Address]]:
        """The files that name a ledger."""
        for path in sorted(self.candidates, key=str):
            with contextlib.suppress(UnlearningError):
                if address := read_any(path).ledger:
                    yield path, address


def _is_partial(name: str) -> bool:
    return name.startswith(".") and name.endswith(".partial")


def _open_files() -> dict[int, int]:
    """This process's handles by their files' inodes, where the system lists them."""
    handles = {}
    for name in (path.name for path in Path("/dev/fd").glob("*")):
        with contextlib.suppress(OSError):
            handles[os.fstat(int(name)).st_ino] = int(name)
    return handles
