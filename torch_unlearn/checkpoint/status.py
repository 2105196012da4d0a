"""The state of a project's files and requests, and the evidence for one person. It needs no torch."""

from pathlib import Path
from typing import Any

from torch_unlearn.core.ids import as_ids
from torch_unlearn.core.receipt import Capacity
from torch_unlearn.errors import UnlearningError
from torch_unlearn.requests.evidence import Evidence
from torch_unlearn.requests.plan import verdict
from torch_unlearn.store import files
from torch_unlearn.store.database import NAME
from torch_unlearn.store.files import PathLike
from torch_unlearn.store.finding import find_ledger, ledger_above, ledger_path, lost, models_in
from torch_unlearn.store.headers import EXPORT, read_header
from torch_unlearn.store.index import FileIndex, TrackedFile, update_command
from torch_unlearn.store.ledger import Ledger
from torch_unlearn.store.marks import Entry
from torch_unlearn.store.scopes import all_scopes
from torch_unlearn.store.survey import Survey


def status(path: PathLike, ledger: PathLike | None = None) -> list[dict[str, Any]]:
    """For each dataset of a project, or for that of one file: its files and its requests."""
    survey, own = _survey(path, ledger)
    index = survey.index
    names = {scope.id: scope.name for scope in all_scopes(index.ledger)}
    names |= {record.scope: record.dataset for record in survey.records.values()}
    cores = {file.run: index.cores.get(file.core) for file in survey.present.values() if file.kind != EXPORT}
    datasets: dict[str, dict[str, Any]] = {}

    def dataset(name: str) -> dict[str, Any]:
        return datasets.setdefault(
            name, {"dataset": name, "ledger": str(index.ledger.path), "files": [], "requests": []}
        )

    def name_of(file: TrackedFile) -> str:
        core = index.cores.get(file.core) or cores.get(file.run)
        return "" if core is None else names[core.scope]

    for file in (*survey.present.values(), *survey.unreadable, *survey.missing):
        dataset(name_of(file))["files"].append(_describe(survey, file))
    for request in index.ledger.requests():
        dataset(request.pop("dataset"))["requests"].append(request)
    return list(datasets.values()) if own is None else [dataset(name_of(own))]


def _describe(survey: Survey, file: TrackedFile) -> dict[str, Any]:
    core = survey.index.cores.get(file.core)
    described = {"path": str(file.path), "capacity": core and Capacity(core.size, core.selected)}
    if survey.present.get(file.path) != file:
        return described | {"state": "missing" if file in survey.missing else "unreadable"}
    is_stale, doubt = verdict(survey, file, Entry())
    if is_stale and file.kind != EXPORT:
        described["mend"] = update_command(file.path, file.kind == "probe")
    return described | {"state": "stale" if is_stale else "in doubt" if doubt else "clean"}


def erasure_status(
    path: PathLike, *, ids: Any = None, subjects: Any = None, ledger: PathLike | None = None
) -> list[dict[str, Any]]:
    """Say of some people or examples whether they were erased, when, on whose request and from which files.

    Args:
        path: A checkpoint, an export, a run's folder or a ledger.
        ids: Ids of examples.
        subjects: People.
        ledger: The ledger's path, if it has moved apart from the files.

    Returns:
        For each name its `state` ("erased", "pending", "readmitted", "in use" or "unknown"), the `requests` that
        named it, the `files` that held it with what became of each, the files that hold it now, `held_by`, and
        whether it is `unverified`: recorded, with no example of it ever found.

    Raises:
        UnlearningError: If the ledger is missing, or older than its files.

    Example:
        >>> erasure_status("runs/photos", subjects=["ann"])[0]["state"]
        'erased'
    """
    survey, own = _survey(path, ledger)
    evidence = Evidence(survey, own)
    names = [("id", id_) for id_ in as_ids(ids)] + [("subject", name) for name in as_ids(subjects, "subjects")]
    return [evidence.of(kind, name) for kind, name in names]


def _survey(path: PathLike, chosen: PathLike | None) -> tuple[Survey, TrackedFile | None]:
    """The project's files and, if `path` is one of them, that file."""
    place = files.locate(path).resolve()
    is_project = place.is_dir() or place.suffix in (".sqlite", ".db")
    header = None if is_project else read_header(place)
    if header is None or header.ledger is None:
        ledger = _ledger_of_folder(ledger_path(chosen) if chosen else place if is_project else place.parent)
    elif (found := find_ledger(header.ledger, place, chosen)) is not None:
        ledger = found
    else:
        raise lost(header.ledger, place)
    with ledger.lock():
        survey = Survey(FileIndex(ledger), (place, header) if header else None, [place] if place.is_dir() else [])
    return survey, survey.present.get(place)


def _ledger_of_folder(place: Path) -> Ledger:
    own = place / NAME if place.is_dir() else place
    if own.is_file():
        return Ledger(own)
    if place.is_dir():
        for path, address in models_in([place]):
            if (ledger := find_ledger(address, path)) is None:
                raise lost(address, path)
            return ledger
        if (above := ledger_above(place)) is not None:
            return Ledger(above)
    raise UnlearningError(f"There is no ledger at {own}. Pass a checkpoint, or the folder of a run.")
