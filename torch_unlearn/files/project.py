"""A project: its settings in pyproject.toml, and finding or making its ledger."""

import tempfile
import tomllib
import uuid
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path, PurePath

from torch_unlearn.errors import UnlearningError, some
from torch_unlearn.files import disk
from torch_unlearn.files.walk import Walk
from torch_unlearn.ledger.ledger import Address, Ledger
from torch_unlearn.ledger.migrations import open_ledger
from torch_unlearn.ledger.postgres import NAMED, Postgres, name_server
from torch_unlearn.ledger.sqlite import NAME, empty_ledger, ledger_id, moved_to
from torch_unlearn.places import PathLike, as_path, is_remote, is_server, joined

FILE, TABLE, DELETE = "pyproject.toml", "torch-unlearn", "delete"
_TYPES = {"ledger": str, "skip": list, "runs": dict, "mlflow": str, "move_aliases": bool, "due_days": int}


@dataclass(frozen=True)
class Settings:
    """The table [tool.torch-unlearn]. Only it names code to run, and never a ledger or a checkpoint.

    Attributes:
        folder: That of the file, where its paths start, or None without such a table.
        skip: Folders and files that a search leaves out.
        runs: For a pattern of folders, "FILE.py:FUNCTION", a config file or "delete".
        mlflow: The tracking URI of the MLflow store in which `apply` registers new versions.
        move_aliases: Whether it moves a stale version's aliases to the new one.
        due_days: The days in which a ticket is to be finished, if that is not a month.
    """

    folder: Path | None = None
    ledger: Path | None = None
    skip: list[Path] = field(default_factory=list)
    runs: dict[str, str] = field(default_factory=dict)
    mlflow: str | None = None
    move_aliases: bool = False
    due_days: int | None = None

    def entry(self, folder: Path) -> str | None:
        """What is to be done for the run in a folder. Its own name goes before a pattern."""
        patterns = {joined(self.folder, pattern): entry for pattern, entry in self.runs.items()} if self.folder else {}
        return patterns.get(folder) or next(
            (entry for path, entry in patterns.items() if PurePath(str(folder)).match(str(path))), None
        )


def on_this_machine(place: Path) -> Path:
    """A place or, for a remote one, the working folder. No settings and no SQLite ledger are ever read from afar."""
    return Path.cwd() if is_remote(place) else place


def settings_above(*places: Path) -> Settings:
    """The nearest settings in or above the first place that has any."""
    for file in (folder / FILE for place in map(on_this_machine, places) for folder in (place, *place.parents)):
        if not file.is_file() or f"tool.{TABLE}".encode() not in file.read_bytes().replace(b'"', b""):
            continue
        try:
            table = tomllib.loads(file.read_text(encoding="utf-8-sig"))["tool"][TABLE]
        except KeyError:
            continue
        except ValueError as error:
            raise UnlearningError(f"{file} is not valid TOML: {error}. Mend it.") from error
        wrong = [name for name, value in table.items() if type(value) is not _TYPES.get(name)]
        if wrong or not all(
            isinstance(text, str) for text in (*table.get("skip", ()), *table.get("runs", {}).values())
        ):
            raise UnlearningError(
                f"[tool.{TABLE}] in {file} cannot be used, for its {some(wrong or ['skip', 'runs'])}. It takes a path "
                "or a URL as `ledger` and `mlflow`, a list of paths as `skip`, true or false as `move_aliases`, a "
                "number as `due_days`, and a table `runs` that gives each folder, in quotes, a text."
            )
        ledger = ledger_path(table["ledger"], file.parent) if "ledger" in table else None
        skip = [found.resolve() for pattern in table.get("skip", ()) for found in _matching(file.parent, pattern)]
        return Settings(file.parent, **table | {"ledger": ledger, "skip": skip})
    return Settings()


def _matching(folder: Path, pattern: str) -> list[Path]:
    if is_remote(pattern):
        return [as_path(pattern)]
    whole = folder / pattern
    return [whole] if whole.exists() else list(Path(whole.anchor).glob(str(whole.relative_to(whole.anchor))))


def project_folder(place: Path) -> Path | None:
    """The nearest folder around a place that has .git or pyproject.toml."""
    place = on_this_machine(place)
    folders = (folder for folder in (place, *place.parents) if not _is_too_wide(folder))
    return next((folder for folder in folders if (folder / ".git").exists() or (folder / FILE).exists()), None)


def _is_too_wide(folder: Path) -> bool:
    return folder in (Path(folder.anchor), Path.home(), Path(tempfile.gettempdir()))


def new_place(root: Path) -> Path:
    """The folder for a new ledger: the project's, else the working folder, that a run lies in."""
    root = on_this_machine(root)
    is_below = root.is_relative_to(Path.cwd()) and not _is_too_wide(Path.cwd())
    return project_folder(root) or (Path.cwd() if is_below else root)


def ledger_path(chosen: PathLike, start: Path | None = None) -> Path:
    """The ledger that a user's URL or path means. That may be its folder, or the file that it has moved from."""
    if is_server(chosen):
        return name_server(str(chosen))
    if is_remote(path := as_path(chosen)):
        raise UnlearningError(f"A ledger cannot lie at {path}. Give a local path or, to share it, a postgresql:// URL.")
    path = disk.locate((start or Path()) / path.expanduser()).resolve()
    path = path / NAME if path.is_dir() else path
    return name_server(url) if (url := moved_to(path)) else path


def id_at(path: Path) -> str | None:
    """The id of the ledger in a file or on a server, if there is one. A server that is down is refused."""
    if not is_server(path):
        return ledger_id(path)
    server = Postgres(path)
    return server.query("SELECT id FROM ledger")[0][0] if server.version() else None


def make_ledger(path: Path, id_: str | None = None) -> Ledger:
    """The ledger at `path`, which is made if there is none. It appears whole, so an empty file is always a mishap."""
    if is_server(path):
        with (server := Postgres(path)).transaction():
            if server.version() is None:
                server.make_tables()
                server.query("INSERT INTO ledger VALUES (?, '[]', 0)", [id_ or uuid.uuid4().hex])
        return open_ledger(path)
    if not path.parent.is_dir():
        raise UnlearningError(
            f"The folder of the ledger {path} is missing, as when a volume is not mounted, and a new ledger would not "
            "know who was erased. Mount it or, for a first ledger, make the folder."
        )
    try:
        with Ledger(path).lock():
            if not path.exists():
                disk.write(path, empty_ledger(id_ or uuid.uuid4().hex))
    except OSError as error:
        raise UnlearningError(f"Cannot create {path}: {error}. Choose another path with `ledger`.") from error
    return open_ledger(path)


def open_named(path: Path) -> Ledger:
    if not (is_server(path) or path.is_file()):
        raise UnlearningError(
            f"There is no ledger at {path}. Check the path, or that its volume is mounted. A first one is made by "
            "`torch-unlearn init`, and a lost one by `torch-unlearn recover` on a checkpoint."
        )
    return open_ledger(path)


def place_of(address: Address, path: Path) -> Path | None:
    """Where the ledger of the file at `path` is. The nearest comes first, so a copied project uses its own."""
    absolute = Path(address.absolute)
    places = [joined(path.parent, address.relative), *(folder / absolute.name for folder in path.parents)]
    places += [absolute] if absolute.is_absolute() else []
    return next((ledger_path(place) for place in places if ledger_id(place) == address.id), None)


def _home(address: Address, path: Path) -> Path | None:
    """Where a file's ledger is. Only the user names a server, as a file's word could send a password astray."""
    pinned, own = settings_above(path.parent, Path.cwd()).ledger, as_path(address.absolute)
    if pinned and is_server(pinned) and id_at(pinned) == address.id:
        return pinned
    others = [pinned, own if own in NAMED else None, ledger_above(path) if is_remote(path) else None]
    return place_of(address, path) or next((one for one in others if one and id_at(one) == address.id), None)


def find_ledger(address: Address, path: Path, chosen: PathLike | None = None) -> Ledger | None:
    """The ledger of a file, or None if it is nowhere. One that lacks a request of the file's is refused."""
    place = None if chosen is None else ledger_path(chosen)
    home = place if place and id_at(place) == address.id else _home(address, path)
    place = place or home
    if place is None and is_server(address.absolute):
        raise lost(address, path)
    if place is None and not address.request and ledger_id(path.parent / NAME):
        # Format 1 made a new ledger beside a checkpoint that had lost its own, and left the checkpoint as it was.
        place = path.parent / NAME
    if place is None:
        return None
    ledger = open_named(place)
    if ledger.id != address.id and home is not None and open_ledger(home).has_erasures():
        raise UnlearningError(
            f"{path} belongs to the ledger {home}, whose erasures {place} does not know. Pass ledger={str(home)!r}."
        )
    ledger.refuse_if_behind(address, path)
    return ledger


def lost(address: Address, path: Path) -> UnlearningError:
    if is_server(address.absolute):
        return UnlearningError(
            f"{path} belongs to the ledger that was at {address.absolute}, and only that knows who was erased. Nothing "
            "was changed: pin it in pyproject.toml, or name it with `ledger`."
        )
    return UnlearningError(
        f"The ledger of {path} is missing, empty or unreadable: it was {joined(path.parent, address.relative)}. "
        "Without it, erased people could come back and other files would be missed. Nothing was changed. Restore it, "
        "or name its new place with `ledger`. If it is lost, run `torch-unlearn recover` on a checkpoint of the "
        "run, and send the earlier requests again."
    )


def ledger_above(folder: Path) -> Path | None:
    folder = on_this_machine(folder)
    return next((ledger_path(place) for place in (folder, *folder.parents) if ledger_id(place / NAME)), None)


def ledger_of_folder(folder: Path, chosen: PathLike | None) -> Ledger:
    """The ledger of a project's or a run's folder: the named, the pinned, its own, its files' or the nearest above."""
    own, settings = (
        folder / NAME if not is_remote(folder) and (folder / NAME).exists() else None,
        settings_above(folder),
    )
    if named := chosen or (settings.folder == folder and settings.ledger) or own or settings.ledger:
        return open_named(ledger_path(named))
    for path, address in Walk([folder]).addresses():
        if (ledger := find_ledger(address, path)) is None:
            raise lost(address, path)
        return ledger
    if (above := ledger_above(folder)) is None:
        raise UnlearningError(f"There is no ledger in {folder} or above it. Pass a checkpoint, or a project's folder.")
    return open_ledger(above)


def ledger_for_run(
    root: Path,
    outputs: Sequence[Path],
    data: Sequence[Path],
    chosen: PathLike | None,
    make: bool,
    is_first: bool = False,
) -> Ledger | None:
    """The ledger of a run with this root folder, which reads `data` and saves to `outputs`. A lost one is refused."""
    settings = settings_above(root, Path.cwd())
    place = ledger_path(chosen) if chosen else settings.ledger or ledger_above(root) or new_place(root) / NAME
    if is_server(place) or place.exists() or (place == settings.ledger and not is_first):
        return open_named(place)
    for path, address in Walk([place.parent, root, *outputs], skip=[*data, *settings.skip]).addresses():
        home = place_of(address, path)
        is_output = any(path.is_relative_to(folder) for folder in (root, *outputs))
        if home is not None and is_output and chosen is None:
            return open_ledger(home)
        expected = joined(path.parent, address.relative)
        is_expected = expected == root / NAME or is_server(expected) or is_remote(path)
        if home is None and (expected == place or (chosen is None and is_output and is_expected)):
            raise lost(address, path)
    if make and chosen is None:
        place.parent.mkdir(parents=True, exist_ok=True)
    return make_ledger(place) if make else None
