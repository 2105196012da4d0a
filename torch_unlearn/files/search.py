"""Finding every file of a project that holds one of a ledger's models, whoever wrote it and whatever it is called."""

import contextlib
import dataclasses
import re
from collections.abc import Collection, Iterator
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path
from typing import Any

from torch_unlearn.errors import StorageError, UnlearningError
from torch_unlearn.files import disk, tracking
from torch_unlearn.files.disk import STAGING
from torch_unlearn.files.headers import Header, read_any
from torch_unlearn.files.project import Settings, place_of, project_folder, settings_above
from torch_unlearn.files.record import BEST, FORMAT
from torch_unlearn.files.stores import Stores, Version, open_stores
from torch_unlearn.files.walk import Walk
from torch_unlearn.ledger import index
from torch_unlearn.ledger.index import DATA, DECLARED, EXPORT, FOREIGN, File
from torch_unlearn.ledger.ledger import Ledger, clock
from torch_unlearn.places import is_old_version, is_remote, joined

NOT_SEEN = (
    "weights in other formats than torch's zip files, safetensors and ONNX, or inside tar and gzip files; weights "
    "that were merged, folded or quantised, or that other code saved in the middle of an epoch; uploads that were "
    "cut off, and old versions outside S3; copies elsewhere that were not declared with `track`"
)
# Content-addressed stores, such as DVC's, name an object by its hash, of which a folder may take two digits.
_HASH = re.compile("[0-9a-f]{30}", re.IGNORECASE)


@dataclass
class Search:
    """The ledger's files compared with the disk.

    Attributes:
        present: The files that hold a model. One of another program's may stand here for each of several.
        missing: The library's own files that were found nowhere.
        unseen: The files that the ledger knows and that cannot be looked at: unreadable ones, those on another
            machine, and declared copies.
        unreadable: Any other file or folder that could not be read, with the cause.
    """

    ledger: Ledger
    walk: Walk
    settings: Settings
    tracked: dict[File, str | None]
    stores: Stores
    present: list[File] = field(default_factory=list)
    missing: list[File] = field(default_factory=list)
    unseen: list[File] = field(default_factory=list)
    unreadable: dict[Path, str] = field(default_factory=dict)

    def originals(self, place: Path | None) -> list[Path]:
        """The run's folder that a named file's own folder is a copy of, if it is one."""
        copied = _copied_folders(place, self.tracked) if place is not None and place.is_file() else ()
        roots = index.roots(self.ledger).values()
        apart = [original for original, copy in copied if not copy.is_relative_to(original)]
        return [original for original in apart if any(root.is_relative_to(original) for root in roots)]

    def at(self, path: Path | None) -> File | None:
        return next((file for file in self.present if file.path == path), None)

    def version_with(self, file: File) -> Version | None:
        """The registered version in MLflow that another program's file is a part of."""
        versions = self.stores.versions if file.kind == FOREIGN else ()
        return next((version for version in versions if file.path.is_relative_to(version.folder)), None)

    def _folders(self, run: str) -> list[Path]:
        """The folders around a run's latest checkpoint, up to its root."""
        root = index.roots(self.ledger).get(run)
        own = [file for file in (*self.missing, *self.present) if file.run == run and not (root and file.is_copy)]
        latest = max(own, key=lambda file: (file.is_checkpoint, file.generation), default=None)
        above = latest.path.parents if latest else []
        if latest and is_remote(latest.path) and not (root and root in above):
            # The root was a folder of the machine that trained it.
            return [*above][:-2] + ([root] if root else [])
        return [folder for folder in above if root is None or root in folder.parents] + [root or self.ledger.path]

    def folder(self, run: str) -> Path:
        """The folder that a run is named by: its root or, if other runs share that, its checkpoint's."""
        roots = index.roots(self.ledger)
        folders, is_own = self._folders(run), list(roots.values()).count(roots.get(run, Path())) == 1
        return folders[-1] if is_own and folders[0].is_relative_to(folders[-1]) else folders[0]

    def entry(self, run: str) -> tuple[Path, str | None]:
        """The folder of a run's entry in the settings, and that entry. The innermost one counts."""
        entries = ((folder, entry) for folder in self._folders(run) if (entry := self.settings.entry(folder)))
        return next(entries, None) or (self.folder(run), None)

    def account(self) -> dict[str, Any]:
        """What was searched, and what could not be seen."""
        trees = set(self.walk.trees)
        folders = trees | {
            path for path in self.walk.folders if STAGING not in str(path) and path not in self.unreadable
        }
        outermost = [folder for folder in folders if trees.isdisjoint(folder.parents)]
        skipped = sorted(str(path) for path in self.walk.skipped if not str(path).startswith(str(self.ledger.path)))
        searched = {"time": clock(), "folders": sorted(map(str, outermost)), "files": self.walk.count}
        return searched | {"skipped": skipped, "unreadable": sorted(map(str, self.unreadable)), "not_seen": NOT_SEEN}

    def save(self) -> None:
        """Bring the ledger's list of files up to date. The caller holds the lock."""
        ledger, found = self.ledger, [file for file in self.present if file not in self.tracked]
        kept, moved = {*self.present, *self.unseen, *self.missing}, {file.signature: file for file in found}
        void, places = [file for file in self.tracked if file not in kept], {file.path for file in self.present}
        with ledger.transaction():
            index.untrack(ledger, void)
            for file in found:
                index.track(ledger, file)
            for file in (file for file in void if file.signature in moved and file.path not in places):
                index.move_holder(ledger, file, moved[file.signature])

    def clear_leftovers(self, busy: Collection[str]) -> None:
        """Delete what a killed write or retraining has left. The caller holds the lock."""
        partials = {disk.partial(file.path).name for file in self.tracked}
        runs = {*index.roots(self.ledger), *(file.run for file in self.tracked)}.difference(busy)
        stagings = set(map(disk.staging_name, runs))
        for path in self.walk.unfinished:
            if path.name in stagings or path.name in partials:
                disk.discard(path)


def search(
    ledger: Ledger, place: Path | None, walk: Walk | None = None, is_dry: bool = False, adopts: bool = False
) -> Search:
    """Look at the first bytes of every file of the project. A ledger that is older than a file is refused.

    Args:
        place: A file or folder that the user named. Such a file counts as the ledger's wherever it lies.
        walk: One that has been made already. With an empty one, only that file and the tracked ones are looked at.
        is_dry: Whether to go on with a scratch copy of the ledger, so that nothing is written.
        adopts: Whether the user has said that the ledger has forgotten files that the library wrote.
    """
    settings = settings_above(*filter(None, [place]), ledger.path.parent)
    stores = open_stores(ledger, settings) if walk is None or walk.trees else Stores()
    tracked = _signatures(ledger)
    walk = walk or _walk(ledger, settings, place, tracked, stores)
    found = Search(ledger, walk, settings, tracked, stores, unreadable=walk.denied | stores.denied)
    for file, signature in tracked.items():
        must_read = file.is_old or (file.kind == FOREIGN and file.path in walk.candidates)
        if signature is None or (is_remote(file.path) and not signature and file.path.parent in walk.denied):
            found.unseen.append(file)
            found.unreadable.pop(file.path, None)
        elif signature == file.signature and not must_read and not _is_elsewhere(ledger, file, place):
            found.present.append(file)
    headers = _read_headers(found, place)
    # A file that was read by now is in the copy too.
    found.ledger = ledger.scratch() if is_dry else ledger
    with found.ledger.connected():
        _identify(found, headers, place, adopts)
    return found


@contextlib.contextmanager
def locked_search(
    ledger: Ledger, place: Path | None, walk: Walk | None = None, adopts: bool = False
) -> Iterator[Search]:
    """A search that stays true for the time of the block. It is made before the lock is taken, as it may be long."""
    found = search(ledger, place, walk, adopts=adopts)
    with ledger.lock():
        if _signatures(ledger) != found.tracked:
            found = search(ledger, place, found.walk, adopts=adopts)
        found.save()
        yield found


def _read_headers(found: Search, place: Path | None) -> dict[Path, Header]:
    """The headers of the files that the ledger does not know as they are."""
    ledger, headers = found.ledger, {}
    paths = {*found.walk.candidates, *(file.path for file, signature in found.tracked.items() if signature)}
    paths |= {place} if place is not None and place.is_file() else set()
    partials = {disk.partial(file.path).name for file in found.tracked}
    for path in sorted(paths - {file.path for file in (*found.present, *found.unseen)}, key=str):
        try:
            header = Header() if path.name in partials else read_any(path)
        except UnlearningError as error:
            found.unreadable |= {path: str(error)} if isinstance(error, StorageError) or path.exists() else {}
            continue
        if (address := header.ledger) is None:
            headers[path] = header
        elif address.id != ledger.id and path != place:
            # Its own ledger answers for what its own fit produced, and not for weights that it took over.
            headers[path] = Header(checksums=list(set(header.checksums) - header.trained) if header.record else [])
        elif path == place or ledger.is_shared or (home := place_of(address, path)) in (None, ledger.path):
            ledger.refuse_if_behind(address, path)
            headers[path] = header
        elif home and home.is_relative_to(found.settings.folder or ledger.path.parent):
            # A backup inside the project, with its own copy of the ledger, counts as another program's.
            headers[path] = Header(checksums=header.checksums, spans=header.spans)
    return headers


def _signatures(ledger: Ledger) -> dict[File, str | None]:
    """The signature of what lies in each tracked file's place: "" for nothing, and None where it cannot be seen."""
    unreachable = set()

    @cache
    def look(path: Path, kind: str) -> str | None:
        if path.parts[:3] in unreachable:
            return None
        try:
            # The files of a retraining count once they have left its folder.
            if kind == DECLARED or disk.staging_folder(path):
                return None if kind == DECLARED else ""
            return foreign_signature(path) if kind == FOREIGN else disk.signature_at(path) or ""
        except StorageError:
            # Each further file of that host would take as long to fail.
            unreachable.add(path.parts[:3])
        except OSError:
            pass
        return None

    return {file: look(file.path, file.kind) for file in index.tracked(ledger)}


def foreign_signature(path: Path) -> str:
    return f"{(status := path.stat()).st_size}:{status.st_mtime_ns}" if path.is_file() else ""


def _walk(ledger: Ledger, settings: Settings, place: Path | None, tracked: Collection[File], stores: Stores) -> Walk:
    home = ledger.path.parent
    # A pinned ledger may lie among other projects' files.
    trees = {
        None if settings.ledger == ledger.path or ledger.is_shared else home,
        *index.roots(ledger).values(),
        *stores.folders,
        settings.folder,
        project_folder(place or home),
    }
    folders = {file.path.parent for file in tracked if file.kind != DECLARED and not disk.staging_folder(file.path)}
    folders |= index.remote_folders(ledger)
    if place is not None and place.is_dir():
        trees.add(place)
    elif place is not None:
        folders.add(place.parent)
        trees.update(copy for _, copy in _copied_folders(place, tracked))
    own = [ledger.path.with_name(ledger.path.name + end) for end in ("", "-journal", ".lock", ".runs")]
    skip = [*own, *settings.skip, *(file.path for file in index.tracked(ledger, [DATA]))]
    return Walk([tree for tree in trees if tree and (is_remote(tree) or tree.is_dir())], folders, skip)


def _copied_folders(place: Path, tracked: Collection[File]) -> Iterator[tuple[Path, Path]]:
    """If a file was moved or copied with a folder around it, that folder and where it went."""
    signature = disk.signature_at(place)
    for twin in (file.path for file in tracked if file.signature == signature and not file.is_copy):
        original, copy = twin, place
        while original.name and original.name == copy.name:
            original, copy = original.parent, copy.parent
        others = [file.path for file in tracked if file.path.is_relative_to(original) and file.path != twin]
        is_mirrored = all((copy / path.relative_to(original)).parent.is_dir() for path in others)
        if copy not in (place, original) and others and is_mirrored:
            yield original, copy


def _is_elsewhere(ledger: Ledger, file: File, place: Path | None) -> bool:
    """Whether the ledger is a copy, and a file outside its folder still answers to the original."""
    if ledger.is_shared or file.path == place or file.path.is_relative_to(ledger.path.parent) or file.kind == FOREIGN:
        return False
    with contextlib.suppress(UnlearningError):
        address = read_any(file.path).ledger
        return address is not None and place_of(address, file.path) not in (None, ledger.path)
    return False


def _identify(found: Search, headers: dict[Path, Header], place: Path | None, adopts: bool) -> None:
    """Say of each file that was read whose model it holds, and which tracked files are missing."""
    others, standing = {}, {file.path for file in found.present}
    for path, header in headers.items():
        if (file := _own_file(found, path, header, standing, adopts or path == place)) is None:
            others[path] = header
        else:
            found.present.append(file)
            # Another program may have saved an export's weights beside it.
            for side in _side_files(path, header):
                found.present.append(dataclasses.replace(file, path=side, signature=foreign_signature(side)))
    # Only now are the weights of all the library's own files known.
    for path, header in others.items():
        found.present += _holders(found.ledger, path, header)

    # What another machine has entered may lie there still, unless its run's later file stands in that very place.
    here = {(file.path, file.run) for file in (*found.present, *found.unseen)}
    afar = (file for file in index.of_other_machines(found.ledger) if not disk.staging_folder(file.path))
    found.unseen += [file for file in afar if file in found.tracked and (file.path, file.run) not in here]

    accounted = {file.path for file in (*found.present, *found.unseen)}
    moved = {file.signature for file in found.present if file not in found.tracked}
    lost = [file for file in found.tracked if file.path not in accounted and file.signature not in moved]
    latest = {file.path: file for file in lost if file.kind != FOREIGN and not disk.staging_folder(file.path)}
    found.missing = list(latest.values())


def _side_files(path: Path, header: Header) -> list[Path]:
    named = {joined(path.parent, span.beside) for span in header.spans if span.beside}
    return [side for side in named if side.is_file()]


def _own_file(found: Search, path: Path, header: Header, standing: set[Path], adopts: bool) -> File | None:
    """The entry for a file that names this ledger, or that it knows."""
    ledger = found.ledger
    twins = index.with_signature(ledger, header.signature) if header.signature else []
    before = [file for file in index.ever_at(ledger, path) if file.kind != FOREIGN]
    is_ours = header.ledger.id == ledger.id if header.ledger else header.kind == EXPORT and bool(before)
    if not (twins or is_ours or (adopts and header.run)):
        return None
    if header.record is not None:
        tracking.enter_core(ledger, header.record)
        if not twins or twins[-1].is_old:
            index.note_checksums(ledger, header.core, header.trained, is_latest=False)
    if adopts and not twins:
        index.note_checksums(ledger, header.core, [disk.checksum_at(path)])
    if twins:
        # A file that has moved is still the library's own.
        is_copy = all(twin.is_copy or twin.path in standing or twin.path.name != path.name for twin in twins)
        file = dataclasses.replace(twins[-1], path=path, is_copy=is_copy, is_old=False)
        if header.core and header.core != file.core:
            index.rename_core(ledger, file.core, header.core)
            file = dataclasses.replace(file, core=header.core)
    else:
        is_top_k = header.weights == BEST or (header.kind == EXPORT and any(file.is_top_k for file in before))
        described = header.run or before[-1].run, header.generation, header.core, header.kind
        file = File(path, header.signature, *described, is_top_k, header.weights_only, is_copy=not before)
    # Older formats kept no signature of a file that had been replaced, so one that they wrote is taken at its word.
    is_unchanged = bool(twins) or ((adopts or header.format < FORMAT) and not header.is_rewritten)
    is_in_store = not before and any(map(path.is_relative_to, found.stores.folders))
    if is_unchanged and not (is_in_store or is_old_version(path) or (file.is_copy and _HASH.search(path.name))):
        return file
    return dataclasses.replace(file, kind=FOREIGN, signature=foreign_signature(path), is_copy=True)


def _holders(ledger: Ledger, path: Path, header: Header) -> list[File]:
    """An entry for each model whose weights are in another program's file, or in one that it names."""

    @cache
    def is_known_size(size: int) -> bool:
        return index.has_checksums(ledger, disk.checksum(size, 0), disk.checksum(size, 2**32 - 1))

    checksums = {path: list(header.checksums)}
    for span in (span for span in header.spans if is_known_size(span.size)):
        place = joined(path.parent, span.beside or path.name)
        with contextlib.suppress(OSError), place.open("rb") as file:
            file.seek(span.start)
            checksums.setdefault(place, []).append(disk.read_checksum(file, span.size))
    return [
        File(place, foreign_signature(place), run, 0, core, FOREIGN, is_copy=True)
        for place, listed in checksums.items()
        for run, core in index.producers(ledger, listed)
    ]
