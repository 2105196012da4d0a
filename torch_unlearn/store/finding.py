"""Finding the ledger of a file, and of a run that is about to start."""

import tempfile
import uuid
from collections.abc import Iterator, Sequence
from pathlib import Path

from torch_unlearn.errors import UnlearningError
from torch_unlearn.store import files
from torch_unlearn.store.database import NAME, ledger_id
from torch_unlearn.store.headers import read_header
from torch_unlearn.store.ledger import Ledger
from torch_unlearn.store.record import Address
from torch_unlearn.store.walking import Walk

_PROJECT_SIGNS = (".git", "pyproject.toml")


def ledger_path(chosen: files.PathLike) -> Path:
    """The ledger that a user's path means, which may be its folder."""
    path = files.locate(chosen).resolve()
    return path / NAME if path.is_dir() else path


def place_of(address: Address, path: Path) -> Path | None:
    """Where the ledger of the file at `path` is. The nearest comes first, so a copied project uses its own."""
    absolute = Path(address.absolute)
    places = [files.joined(path.parent, address.relative), *(folder / absolute.name for folder in path.parents)]
    places += [absolute] if absolute.is_absolute() else []
    return next((place.resolve() for place in places if ledger_id(place) == address.id), None)


def belongs_to_a_copy(address: Address, path: Path, ledger: Ledger) -> bool:
    """Whether a file's own ledger is another copy of this one."""
    return address.id == ledger.id and place_of(address, path) not in (None, ledger.path)


def find_ledger(address: Address, path: Path, chosen: files.PathLike | None = None) -> Ledger | None:
    """The ledger of a file, or None if it is nowhere. One that lacks a request of the file's is refused."""
    home = place_of(address, path)
    place = home if chosen is None else ledger_path(chosen)
    if place is None and not address.request and ledger_id(path.parent / NAME):
        # Format 1 made a new ledger beside a checkpoint that had lost its own, and left the checkpoint as it was.
        place = path.parent / NAME
    if place is None:
        return None
    if not place.is_file():
        raise UnlearningError(f"There is no ledger at {place}. Check the path.")
    ledger = Ledger(place)
    if ledger.id != address.id and home is not None and Ledger(home).has_erasures():
        raise UnlearningError(
            f"{path} belongs to the ledger {home}, whose erasures {place} does not know. Pass ledger={str(home)!r}."
        )
    ledger.refuse_if_behind(address, path)
    return ledger


def lost(address: Address, path: Path) -> UnlearningError:
    return UnlearningError(
        f"The ledger of {path} is missing, empty or unreadable: it was {files.joined(path.parent, address.relative)}. "
        "Without it, erased people could come back and other files would be missed. Nothing was changed. Restore it, "
        "or name its new place with `ledger`. If it is lost, run `torch-unlearn recover` on a checkpoint of the "
        "run, and send the earlier requests again."
    )


def ledger_above(folder: Path) -> Path | None:
    """The nearest ledger in a folder or above it."""
    return next((place / NAME for place in (folder, *folder.parents) if ledger_id(place / NAME)), None)


def models_in(trees: Sequence[Path]) -> Iterator[tuple[Path, Address]]:
    """The files in some folders that name a ledger."""
    for path in sorted(Walk(trees, (), set()).files):
        try:
            header = read_header(path)
        except (UnlearningError, OSError):
            continue
        if header.ledger is not None:
            yield path, header.ledger


def ledger_for_run(root: Path, outputs: Sequence[Path], chosen: files.PathLike | None) -> Ledger:
    """The ledger of a run with this root folder, which saves to `outputs`. It is made only if none has been lost."""
    return existing_ledger(root, outputs, chosen) or Ledger(_place_for_run(root, chosen), uuid.uuid4().hex)


def _place_for_run(root: Path, chosen: files.PathLike | None) -> Path:
    return (ledger_above(root) or _project_folder(root) / NAME) if chosen is None else ledger_path(chosen)


def existing_ledger(root: Path, outputs: Sequence[Path], chosen: files.PathLike | None) -> Ledger | None:
    """The ledger that such a run would use, or None if it would make one. One that has been lost is refused."""
    place = _place_for_run(root, chosen)
    if place.exists():
        return Ledger(place)
    for path, address in models_in([place.parent, root, *outputs]):
        home = place_of(address, path)
        is_output = any(path.is_relative_to(folder) for folder in (root, *outputs))
        if home is not None and is_output and chosen is None:
            return Ledger(home)
        expected = files.joined(path.parent, address.relative)
        if home is None and (expected == place or (chosen is None and is_output and expected == root / NAME)):
            raise lost(address, path)
    return None


def _project_folder(root: Path) -> Path:
    """Where a new ledger goes: in the repository, else the working folder, that the run lies in."""
    too_wide = (Path(root.anchor), Path.home(), Path(tempfile.gettempdir()))
    marked = [folder for folder in (root, *root.parents) if any((folder / sign).exists() for sign in _PROJECT_SIGNS)]
    around = [*marked, *([Path.cwd()] if root.is_relative_to(Path.cwd()) else [])]
    return next((folder for folder in around if folder not in too_wide), root)
