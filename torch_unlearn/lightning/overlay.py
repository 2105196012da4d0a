"""The files as a replayed fit sees them: it finds none that is hidden, and one that is thrown away changes none.

For the time of the replay, the functions by which Python, torch and safetensors reach a file are given other paths.
That covers the thread of the replay alone, and not the library's own work on the ledger and the files.
"""

import builtins
import errno
import io
import os
import shutil
import tempfile
import threading
import traceback
import uuid
from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from functools import wraps
from pathlib import Path
from typing import Any

import safetensors.torch
import torch

from torch_unlearn.places import is_remote

_LOOKS, _READS, _CHANGES, _REMOVES, _OPENS = "looks", "reads", "changes", "removes", "opens"
# Each function, with the position and the name of each of its paths, and what it does there.
_FUNCTIONS: tuple[tuple[Any, str, dict[tuple[int, str], str]], ...] = (
    (builtins, "open", {(0, "file"): _OPENS}),
    (io, "open", {(0, "file"): _OPENS}),
    (os, "open", {(0, "path"): _OPENS}),
    *((os, name, {(0, "path"): _LOOKS}) for name in ("stat", "listdir", "scandir")),
    *((os, name, {(0, "path"): _CHANGES}) for name in ("mkdir", "chmod", "utime")),
    *((os, name, {(0, "path"): _REMOVES}) for name in ("remove", "unlink", "rmdir")),
    *((os, name, {(0, "src"): _REMOVES, (1, "dst"): _CHANGES}) for name in ("rename", "replace")),
    *((os, name, {(0, "src"): _READS, (1, "dst"): _CHANGES}) for name in ("link", "symlink")),
    (shutil, "rmtree", {(0, "path"): _REMOVES}),
    (torch, "load", {(0, "f"): _READS}),
    *((owner, "save", {(1, "f"): _CHANGES}) for owner in (torch, torch.jit, torch.export)),
    (safetensors.torch, "safe_open", {(0, "filename"): _READS}),
    (safetensors.torch, "serialize_file", {(1, "filename"): _CHANGES}),
)
_OWN_CODE = tuple(f"torch_unlearn.{part}" for part in ("ledger", "files", "requests", "places", "lightning.outputs"))
_HIDDEN = "A replayed fit may not read a file with the weights of an earlier one"


class Overlay:
    """One replay's view of the files. Those that it has written lie elsewhere, and are found under their own names.

    Args:
        hidden: The files that it must not find.
        staging: For a retraining, the name of the folders that its checkpoints wait in. Its other writes are real.
        project: For any other replay, the project's folders. Caches and temporary files outside them are real.
    """

    def __init__(self, hidden: Collection[Path], staging: str | None = None, project: Iterable[Path] = ()) -> None:
        self._hidden, self._staging = set(hidden), staging
        self._scratch = Path(tempfile.gettempdir()).resolve() / f"torch-unlearn-{uuid.uuid4().hex}"
        shared = [*map(Path, ("/dev", "/proc", tempfile.gettempdir())), *Path.home().glob(".*")]
        self._is_kept = {folder.resolve(): False for folder in shared} | dict.fromkeys(project, True)
        self._unwritten: dict[Path, io.BytesIO] = {}
        self._thread: int | None = None

    @contextmanager
    def active(self) -> Iterator[None]:
        with ExitStack() as stack:
            stack.callback(shutil.rmtree, self._scratch, ignore_errors=True)
            for owner, name, paths in _FUNCTIONS:
                stack.enter_context(_replaced(owner, name, self._redirected(getattr(owner, name), paths)))
            self._thread = threading.get_ident()
            stack.callback(setattr, self, "_thread", None)
            yield

    def save(self, path: Path, content: io.BytesIO) -> None:
        """Take a checkpoint that is thrown away. It stays in memory, where no crash can leave it, unless it is read."""
        self._unwritten[_local(path)] = content

    def remove(self, path: Path) -> None:
        self._unwritten.pop(_local(path), None)
        self._hidden.add(path)

    def has_written(self, path: Path) -> Path | None:
        """Where the file lies that this replay has written under a name, if it has."""
        if is_remote(path) and self._staging is not None:
            return other if (other := self._elsewhere(path)).exists() else None
        path = _local(path)
        is_written = path in self._unwritten or os.path.lexists(self._elsewhere(path))
        return Path(self._place(path, _READS)) if is_written else None

    def _redirected(self, function: Callable[..., Any], paths: dict[tuple[int, str], str]) -> Callable[..., Any]:
        @wraps(function)
        def call(*args: Any, **kwargs: Any) -> Any:
            if self._thread != threading.get_ident() or kwargs.get("dir_fd") is not None or _is_own_call():
                return function(*args, **kwargs)
            arguments: dict[Any, Any] = dict(enumerate(args)) | kwargs
            mode = arguments.get(1, kwargs.get("mode", kwargs.get("flags", "r")))
            for keys, does in paths.items():
                for key in (key for key in keys if isinstance(arguments.get(key), str | os.PathLike)):
                    arguments[key] = self._place(arguments[key], _by_mode(mode) if does == _OPENS else does)
            positional = [arguments.pop(place) for place in range(len(args))]
            return function(*positional, **arguments)

        return call

    def _elsewhere(self, path: Path) -> Path:
        if self._staging is not None:
            return path.parent / self._staging / path.name
        return self._scratch / path.as_posix().replace(":", "").lstrip("/")

    def _place(self, given: Any, does: str) -> Any:
        """The path to use in place of one that the replay names. What this asks of the system is not redirected."""
        folder, name = os.path.split(os.path.abspath(given))  # noqa: PTH100
        other = self._elsewhere(path := Path(os.path.realpath(folder), name))
        if path in self._unwritten:
            if does == _LOOKS:
                # Any file can answer that there is one.
                return __file__
            self._make_room(other)
            other.write_bytes(self._unwritten.pop(path).getbuffer())
        is_hidden = not self._hidden.isdisjoint([path, path.resolve(), *path.parents])
        is_kept = next((self._is_kept[folder] for folder in path.parents if folder in self._is_kept), True)
        if does in (_CHANGES, _REMOVES) and self._staging is not None:
            self._hidden.discard(path)
        elif does in (_CHANGES, _REMOVES) and is_kept:
            self._make_room(other)
            if path.is_dir() and not is_hidden:
                other.mkdir(exist_ok=True)
            elif path.is_file() and not is_hidden:
                shutil.copyfile(path, other)
            # From now on the copy stands for it. A folder that stays goes on showing the user's files.
            self._hidden.update([path] if does == _REMOVES or not path.is_dir() else [])
            return str(other)
        elif os.path.lexists(other) and (is_hidden or not path.is_dir()):
            return str(other)
        elif is_hidden:
            raise FileNotFoundError(errno.ENOENT, _HIDDEN, os.fspath(given))
        return given

    def _make_room(self, other: Path) -> None:
        self._scratch.mkdir(0o700, exist_ok=True)
        other.parent.mkdir(parents=True, exist_ok=True)


def _local(path: Path) -> Path:
    """A path or, for a URL, a local one that can stand for it."""
    return Path(*path.parts)


def _by_mode(mode: Any) -> str:
    writes = mode & (os.O_WRONLY | os.O_RDWR | os.O_CREAT) if isinstance(mode, int) else set(mode) & set("wax+")
    return _CHANGES if writes else _READS


def _is_own_call() -> bool:
    """Whether the innermost code of the library's that has led to a call is at work on the files itself."""
    for frame, _ in traceback.walk_stack(None):
        if frame.f_code is Overlay._place.__code__:
            return True
        if (module := frame.f_globals.get("__name__", "")).startswith("torch_unlearn.") and module != __name__:
            return bool(module.startswith(_OWN_CODE))
    return False


@contextmanager
def _replaced(owner: Any, name: str, replacement: Any) -> Iterator[None]:
    original = getattr(owner, name)
    setattr(owner, name, replacement)
    try:
        yield
    finally:
        # Another thread's replay may have come since. This one's function then stays, and passes every call on.
        if getattr(owner, name) is replacement:
            setattr(owner, name, original)
