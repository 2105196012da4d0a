"""Whether an export may still be served, wherever it lies. It needs no torch."""

import shlex
from pathlib import Path
from typing import Any

from torch_unlearn.errors import UnlearningError
from torch_unlearn.requests.plan import verdict
from torch_unlearn.store import files
from torch_unlearn.store.files import PathLike
from torch_unlearn.store.finding import find_ledger, ledger_above, ledger_path
from torch_unlearn.store.headers import EXPORT, Header, read_header
from torch_unlearn.store.index import WITH_CODE, FileIndex, update_command
from torch_unlearn.store.ledger import Ledger
from torch_unlearn.store.marks import Entry
from torch_unlearn.store.survey import Survey


def is_export(path: PathLike) -> bool:
    place = files.locate(path)
    return place.is_file() and place.suffix not in (".sqlite", ".db") and read_header(place).kind == EXPORT


def export_status(path: PathLike, *, ledger: PathLike | None = None) -> dict[str, Any]:
    """Say whether an export, or a copy of one, holds an erased example. Nothing changes.

    Args:
        path: A .onnx, .pt2 or .safetensors file that `export_checkpoint` wrote, under any name.
        ledger: The ledger's path, for a copy that lies outside the project.

    Returns:
        Its `state`, whether it `may_be_served`, and a sentence of `advice`. The state is "current", "outdated" (it
        holds nothing erased, and its run has a newer core), "stale", or "in doubt" (the ledger cannot say).

    Raises:
        UnlearningError: If the file is no export.

    Example:
        >>> export_status("/srv/model.onnx", ledger="project/unlearning.sqlite")["state"]
        'current'
    """
    place = files.locate(path).resolve()
    header = read_header(place)
    if header.kind != EXPORT:
        raise UnlearningError(f"{place} is a checkpoint. Pass an export, or run `torch-unlearn status` on it.")
    try:
        found = _ledger_of(place, header, ledger)
        with found.lock():
            state, advice = _judge(Survey(FileIndex(found), (place, header)), place, header)
    except UnlearningError as error:
        state, advice = "in doubt", str(error)
    return {"path": str(place), "state": state, "may_be_served": state in ("current", "outdated"), "advice": advice}


def _ledger_of(place: Path, header: Header, chosen: PathLike | None) -> Ledger:
    if header.ledger is not None:
        found = find_ledger(header.ledger, place, chosen)
        if found is not None and found.id != header.ledger.id:
            raise UnlearningError(f"{found.path} is the ledger of other runs. Name this file's own with --ledger.")
    else:
        # An export of format 1 names no ledger. One that tracks it knows it by its signature.
        path = ledger_above(place.parent) if chosen is None else ledger_path(chosen)
        found = Ledger(path) if path is not None and path.is_file() else None
    if found is None:
        raise UnlearningError("Its ledger was not found, and only that knows who was erased. Name it with --ledger.")
    return found


def _judge(survey: Survey, place: Path, header: Header) -> tuple[str, str]:
    own, cores = survey.present[place], survey.index.cores
    if not own.run:
        return "in doubt", "It has format 1, and is none of the exports that the ledger knows now. Export again."
    is_stale, doubt = verdict(survey, own, Entry())
    if doubt is not None and not is_stale:
        return "in doubt", f"It may hold an erased example: {doubt.value}."
    # The run's other files, the newest first.
    others = [file for file in survey.present.values() if file.run == own.run and file != own]
    others.sort(key=lambda file: (-file.generation, file.is_top_k != own.is_top_k, file.is_copy))
    clean = [file for file in others if verdict(survey, file, Entry()) == (False, None)]
    if not is_stale:
        selections = [core.selection for file in (own, *clean[:1]) if (core := cores.get(file.core))]
        if len(set(selections)) == 1 or clean[0].generation < own.generation:
            return "current", "It holds no erased example."
    finding = "It holds an erased example." if is_stale else "It holds no erased example, and its run has a newer core."
    exports = [file.path for file in clean if file.kind == EXPORT and file.generation == clean[0].generation]
    twins = [path for path in exports if read_header(path).suffix == header.suffix]
    checkpoints = [file for file in others if file.kind != EXPORT]
    if twins:
        remedy = f"Replace it with {twins[0]}"
    elif not checkpoints:
        remedy = "No checkpoint of its run is left: delete it."
    elif checkpoints[0] in clean:
        command = shlex.join(["torch-unlearn", "export", str(checkpoints[0].path), str(place)])
        remedy = f"Write it again: {command}{f' {WITH_CODE}' * (header.inputs is not None)}"
    else:
        needs_no_code = checkpoints[0].kind == "probe" and header.inputs is None
        remedy = f"Finish the request, and deploy again: {update_command(checkpoints[0].path, needs_no_code)}"
    return "stale" if is_stale else "outdated", f"{finding} {remedy}"
