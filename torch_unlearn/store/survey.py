"""Finding out which of a ledger's files are where."""

import contextlib
import dataclasses
import os
import shutil
from collections.abc import Sequence
from pathlib import Path

from torch_unlearn.errors import UnlearningError
from torch_unlearn.store import files
from torch_unlearn.store.finding import belongs_to_a_copy
from torch_unlearn.store.headers import EXPORT, Header, read_header
from torch_unlearn.store.index import FileIndex, TrackedFile
from torch_unlearn.store.record import RunRecord
from torch_unlearn.store.walking import Walk


class Survey:
    """The index compared with the disk. Making one changes nothing, and refuses a ledger that is behind a file.

    Args:
        index: The ledger's index.
        target: A file that the user named, with its header. It counts as the ledger's wherever it lies.
        folders: More folders to look through.

    Attributes:
        present: The files that are there, by path, with those that were moved, copied or restored.
        missing: Recorded files that were found nowhere.
        unreadable: Recorded files that this user may not read.
        links: Links to present files, with the path that each leads to.
        records: The records of the checkpoints that had to be read.
    """

    def __init__(
        self, index: FileIndex, target: tuple[Path, Header] | None = None, folders: Sequence[Path] = ()
    ) -> None:
        self.index = index
        self.present: dict[Path, TrackedFile] = {}
        self.unreadable: list[TrackedFile] = []
        self.records: dict[Path, RunRecord] = {}
        self._tracked = index.tracked()
        self._found: list[TrackedFile] = []
        self._check_tracked()

        nearby = {file.path.parent for file in self._tracked} | (self._folders_around(*target) if target else set())
        data_folders = {state for (state,) in index.ledger.query("SELECT digest FROM data_folders")}
        walk = Walk([index.folder, *index.roots().values(), *folders], nearby, data_folders)
        self.links = {link: Path(os.path.realpath(link)) for link in walk.links}
        if target and target[0] not in self.present:
            self._adopt(*target)
        unknown = {*walk.files, *self.links.values()} - self.present.keys()
        others = [self._look_at(path) for path in sorted(unknown) if not files.staging_folder(path)]
        self.links = {link: path for link, path in self.links.items() if path in self.present}
        self._data_folders = walk.new_data_folders([*self.present, *self.links, *filter(None, others)])

        accounted = {*self.present, *(file.path for file in self.unreadable)}
        moved = {file.signature for file in self._found}
        lost = {file.path: file for file in self._tracked if file.path not in accounted and file.signature not in moved}
        self.missing = [file for file in lost.values() if not files.staging_folder(file.path)]

    def _check_tracked(self) -> None:
        signatures: dict[Path, str | None] = {}
        for file in self._tracked:
            if files.staging_folder(file.path):
                continue
            try:
                if file.path not in signatures:
                    signatures[file.path] = files.signature_at(file.path)
            except OSError:
                self.unreadable.append(file)
            if signatures.get(file.path) == file.signature:
                self.present[file.path] = file

    def _folders_around(self, path: Path, header: Header) -> set[Path]:
        """A file's folder and, if it has moved away from the ledger, the folders of those that moved with it."""
        folders, gone = {path.parent}, [file for file in self._tracked if file.path not in self.present]
        for twin in (file for file in gone if file.signature == header.signature and file.path.name == path.name):
            old, new = files.differing_folders(twin.path, path)
            folders |= {(new / file.path.relative_to(old)).parent for file in gone if file.path.is_relative_to(old)}
        return folders

    def _look_at(self, path: Path) -> Path | None:
        """Adopt a file if it is this ledger's. Return its path if it is a model of any ledger."""
        try:
            header = read_header(path)
        except (UnlearningError, OSError):
            return None
        ledger = self.index.ledger
        if header.ledger is None:
            is_ours = any(path == file.path or header.signature == file.signature for file in self._tracked)
        else:
            is_ours = header.ledger.id == ledger.id and not belongs_to_a_copy(header.ledger, path, ledger)
        if is_ours:
            self._adopt(path, header)
        return path

    def _adopt(self, path: Path, header: Header) -> None:
        if header.ledger is not None:
            self.index.ledger.refuse_if_behind(header.ledger, path)
        twins = [file for file in self._tracked if file.signature == header.signature]
        before = [file for file in self._tracked if file.path == path]
        if twins:
            # A file that has moved is still the library's own.
            is_copy = all(twin.is_copy or twin.path in self.present or twin.path.name != path.name for twin in twins)
            file = dataclasses.replace(twins[0], path=path, is_copy=is_copy)
        else:
            run = header.run or (before[0].run if before else "")
            is_top_k = header.kind == EXPORT and any(file.is_top_k for file in before)
            described = (run, header.generation, header.core, header.kind, is_top_k, header.weights_only)
            file = TrackedFile(path, header.signature, *described, is_copy=not before)
        if header.record is not None:
            self.records[path] = header.record
            self.index.cores.of(header.record)
        self.present[path] = file
        self._found.append(file)

    def save(self) -> None:
        """Bring the index up to date, and clear away what unfinished writes left. The caller holds the lock."""
        kept = {*self.present.values(), *self.unreadable, *self.missing}
        void = [file for file in self._tracked if file not in kept]
        for file in void:
            if staging := files.staging_folder(file.path):
                with contextlib.suppress(FileNotFoundError):
                    shutil.rmtree(staging)
        for file in (*void, *self.missing):
            if os.path.lexists(files.partial(file.path)):
                files.remove(files.partial(file.path))
        if not (void or self._found or self._data_folders):
            return
        with self.index.ledger.transaction() as db:
            new_places = {file.signature: file.path for file in self._found}
            for file in void:
                self.index.untrack(file)
                if file.signature in new_places and file.path not in self.present:
                    names = self.index.name(new_places[file.signature]), self.index.name(file.path)
                    db.execute("UPDATE holders SET path = ? WHERE path = ? AND became IS NULL", names)
            for file in self._found:
                if file.path in self.records:
                    self.index.cores.save(self.records[file.path])
                self.index.track(file)
            db.executemany("INSERT OR IGNORE INTO data_folders VALUES (?)", [(state,) for state in self._data_folders])
        self._tracked, self._found, self._data_folders = list(kept), [], []
