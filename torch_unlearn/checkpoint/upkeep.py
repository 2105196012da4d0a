"""Looking after a project's ledger: making it, recovering it, and telling it of copies that it cannot see."""

import json
from dataclasses import replace
from pathlib import Path

from torch_unlearn.checkpoint.opened import Opened
from torch_unlearn.errors import UnlearningError
from torch_unlearn.files import disk, project
from torch_unlearn.files.headers import read_header
from torch_unlearn.files.search import locked_search
from torch_unlearn.files.walk import Walk
from torch_unlearn.ledger import index
from torch_unlearn.ledger.ledger import Ledger
from torch_unlearn.ledger.migrations import move_ledger
from torch_unlearn.places import PathLike, as_path, is_server, joined, relative


def init_project(folder: PathLike, ledger: PathLike | None, source: PathLike | None = None) -> tuple[Path, str, bool]:
    """Make a project's ledger, unless it has one. Return it, the settings that pin it, and whether they do.

    Args:
        source: An SQLite ledger that is to move to the server.
    """
    file = disk.locate(folder).resolve() / project.FILE
    settings = project.settings_above(file.parent)
    pinned = settings.ledger if settings.folder == file.parent else None
    chosen = ledger or pinned or project.ledger_above(file.parent) or file.parent
    if source is not None:
        _move(project.ledger_path(source), project.ledger_path(chosen))
    elif is_server(place := project.ledger_path(chosen)):
        # A ledger that is in use here is never left behind by accident.
        old = pinned or project.ledger_above(file.parent)
        if old and not is_server(old) and project.id_at(old) not in (None, project.id_at(place)):
            raise UnlearningError(f"This project's ledger is {old}. To move it to the server, add: --from {old}")
        for path, address in () if project.id_at(place) else Walk([file.parent], skip=settings.skip).addresses():
            if is_server(address.absolute) and as_path(address.absolute) == place:
                raise UnlearningError(f"{path} had a ledger there. Restore it, or run `torch-unlearn recover`.")
        project.make_ledger(place)
    found = project.ledger_for_run(file.parent, [], [], chosen, make=True, is_first=True)
    assert found is not None
    is_inside = found.path.is_relative_to(file.parent)
    way = relative(found.path, file.parent) if is_inside else found.path.as_posix()
    text = f"[tool.{project.TABLE}]\nledger = {json.dumps(way, ensure_ascii=False)}\n"
    if settings.folder != file.parent:
        with file.open("a", encoding="utf-8") as lines:
            lines.write("\n" * bool(lines.tell()) + text)
    # A pin of the file that a ledger has moved from is of no use to other machines.
    is_pinned = project.settings_above(file.parent).ledger == found.path
    return found.path, text, is_pinned and not (found.is_shared and "postgres" not in file.read_text(encoding="utf-8"))


def _move(source: Path, server: Path) -> None:
    if not is_server(server):
        raise UnlearningError("--from moves an SQLite ledger to a server. Name that with --ledger postgresql://...")
    if not is_server(source):
        move_ledger(project.open_named(source), server)
    elif project.id_at(source) != project.id_at(server):
        raise UnlearningError(f"That ledger is on the server {source}. pg_dump and pg_restore move it to another.")


def recover_ledger(path: PathLike, *, ledger: PathLike | None = None) -> Path:
    """Accept that a checkpoint's ledger has lost requests, and track the files that can be found.

    The lost requests do not come back: send them again before the next fit or reselection.

    Args:
        path: The project's folder, or any checkpoint of it.
        ledger: Where the ledger is, or is to be. By default where it was or, after a move, in the project's folder.

    Returns:
        The ledger's path.

    Raises:
        UnlearningError: If another file or another ledger is in that place.

    Example:
        >>> recover_ledger("model.ckpt")
        >>> unlearn_checkpoint("model.ckpt", subjects=everyone_who_has_asked)
    """
    place = disk.locate(path).resolve()
    if place.is_dir():
        place = next((file for file, _ in Walk([place]).addresses() if read_header(file).record), place)
    address = Opened(place, read_header(place), None).record.ledger
    was = joined(place.parent, address.relative)
    moved = was if str(was) == address.absolute else project.new_place(place.parent) / was.name
    # A copied project's files still name the original's ledger, so the pin comes first.
    pinned = project.settings_above(place.parent).ledger
    is_ours = pinned is not None and project.id_at(pinned) in (None, address.id)
    default = pinned if pinned and is_ours else project.place_of(address, place) or moved
    if ledger is None and is_server(address.absolute) and not is_ours:
        raise project.lost(address, place)
    home = default if ledger is None else project.ledger_path(ledger)
    if home.is_file() and not home.stat().st_size:
        home.unlink()
    found = project.make_ledger(home, address.id)
    if found.id != address.id:
        raise UnlearningError(f"{home} is the ledger of other runs. Choose another place with `ledger`.")
    folders = [project.on_this_machine(home.parent), project.new_place(place.parent), *index.roots(found).values()]
    addresses = [address, found.address(), *(other for _, other in Walk(folders).addresses())]
    with found.transaction():
        number, _ = found.add_request("recover", "", max(one.request for one in addresses if one.id == found.id) + 1)
        found.mark_done([number])
    with locked_search(found, place, adopts=True) as searched:
        for file in searched.present:
            if file.kind == index.NETWORK and file.is_copy and file not in searched.tracked:
                _note_if_ranked(found, file)
    return home


def _note_if_ranked(ledger: Ledger, file: index.File) -> None:
    """Enter a checkpoint as a ModelCheckpoint's, if its state says so. A retraining then uses that folder."""
    from torch_unlearn.files.checkpoints import load

    states = [state for state in load(file.path).get("callbacks", {}).values() if "best_k_models" in state]
    ranked = [name for state in states for name in (state["best_model_path"], *state["best_k_models"])]
    if any(Path(name).parts[-2:] == file.path.parts[-2:] for name in ranked):
        index.track(ledger, replace(file, is_top_k=True, is_copy=False))


def track_copy(path: PathLike, name: str, ledger: PathLike | None) -> None:
    """Declare a copy of a checkpoint's or an export's model that lies out of reach. It keeps a request pending."""
    opened = Opened.anything(path, ledger)
    with locked_search(opened.ledger, opened.path, Walk()) as found:
        if (file := found.at(opened.path)) is None or not name.strip() or not name.isprintable():
            raise UnlearningError("Pass the checkpoint or export that was copied, and a line of text for the copy.")
        index.track(
            opened.ledger, index.File(opened.ledger.path, name, file.run, file.generation, file.core, index.DECLARED)
        )


def untrack_copy(name: str, folder: PathLike, ledger: PathLike | None) -> list[str]:
    """Say that a declared copy, an MLflow store or the missing files below a path are gone, and return their names."""
    opened = Opened.anything(folder, ledger)
    with locked_search(opened.ledger, opened.path, Walk()) as found:
        gone = [file for file in index.tracked(found.ledger, [index.DECLARED, index.STORE]) if str(file) == name]
        absent = found.missing + [file for file in found.unseen if found.tracked[file] is not None]
        gone = gone or [file for file in absent if file.path.is_relative_to(as_path(name).resolve())]
        if not gone:
            raise UnlearningError(
                f"{name!r} is no declared copy and no missing file. `torch-unlearn status` lists those."
            )
        index.untrack(opened.ledger, gone)
    return list(map(str, gone))
