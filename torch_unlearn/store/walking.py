"""Looking through folders for files that could be checkpoints or exports."""

import hashlib
import os
import time
from collections.abc import Iterable
from pathlib import Path

_OTHER_TYPES = frozenset((
    ".jpg", ".jpeg", ".png", ".gif", ".bmp", ".tif", ".tiff", ".webp", ".avif", ".heic", ".wav", ".mp3", ".flac",
    ".mp4", ".txt", ".csv", ".tsv", ".json", ".jsonl", ".yaml", ".yml", ".toml", ".md", ".html", ".xml", ".log",
    ".py", ".pyc", ".ipynb", ".npy", ".npz", ".parquet", ".arrow", ".gz", ".xz", ".tar", ".pdf", ".partial",
    # Closing any handle to one of SQLite's files would drop this process's locks on it.
    ".sqlite", ".sqlite-journal", ".db", ".lock", ".holder",
))  # fmt: skip
_ENVIRONMENT_SIGNS = frozenset(("pyvenv.cfg", "conda-meta"))
_SKIPPED_FOLDERS = ("node_modules", "site-packages", "__pycache__")
# A folder of at least this many entries, with no model among them, is taken to hold data.
_DATA_FOLDER_SIZE = 16
# A folder's time must be this old before it can be trusted to change with the folder.
_SETTLED_SECONDS = 3


class Walk:
    """The files that could be models, and the links, in some folders.

    Hidden folders and Python environments are passed over, and so is a folder of data that has not changed.

    Args:
        trees: Folders to look through with all that is below them.
        folders: Folders to look into.
        data_folders: The states of folders in which an earlier walk found only data.
    """

    def __init__(self, trees: Iterable[Path], folders: Iterable[Path], data_folders: set[int]) -> None:
        self.files: list[Path] = []
        self.links: list[Path] = []
        self._data_folders = data_folders
        self._large: dict[str, int] = {}
        self._seen: set[str] = set()
        waiting = [str(tree) for tree in trees if tree != tree.parent]
        while waiting:
            waiting += self._look(waiting.pop())
        for folder in folders:
            self._look(str(folder))

    def _look(self, folder: str) -> list[str]:
        """Note what a folder holds, and return its subfolders."""
        if folder in self._seen:
            return []
        self._seen.add(folder)
        try:
            changed = os.stat(folder).st_ctime_ns  # noqa: PTH116
            digest = hashlib.blake2s(os.fsencode(f"{changed} {folder}"), digest_size=8).digest()
            state = int.from_bytes(digest, signed=True)
            entries = [] if state in self._data_folders else list(os.scandir(folder))
        except OSError:
            return []
        if any(entry.name in _ENVIRONMENT_SIGNS for entry in entries):
            return []
        below = []
        for entry in entries:
            if entry.is_dir(follow_symlinks=False):
                if not entry.name.startswith(".") and entry.name not in _SKIPPED_FOLDERS:
                    below.append(entry.path)
            elif entry.name[entry.name.rfind(".") :].lower() in _OTHER_TYPES:
                continue
            elif entry.is_symlink():
                self.links.append(Path(entry.path))
            elif entry.is_file():
                self.files.append(Path(entry.path))
        # Windows gives the time of creation there, which says nothing of later changes.
        is_settled = os.name == "posix" and time.time() - changed / 1e9 > _SETTLED_SECONDS
        if len(entries) >= _DATA_FOLDER_SIZE and not below and is_settled:
            self._large[folder] = state
        return below

    def new_data_folders(self, models: Iterable[Path]) -> list[int]:
        """The states of the folders that held only data, given which of the files were models."""
        busy = {str(path.parent) for path in models}
        return [state for folder, state in self._large.items() if folder not in busy]
