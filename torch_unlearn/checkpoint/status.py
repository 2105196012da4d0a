"""The state of a project, of a person, of an export and of a core's examples. It needs no write access."""

import shlex
from collections import defaultdict
from pathlib import Path
from typing import Any

from torch_unlearn.checkpoint.opened import Build, Opened
from torch_unlearn.core.ids import Id, as_ids, key
from torch_unlearn.core.receipt import Capacity
from torch_unlearn.errors import UnlearningError
from torch_unlearn.files import disk
from torch_unlearn.files.headers import read_header
from torch_unlearn.files.search import Search, search
from torch_unlearn.files.tracking import WITH_CODE, update_command, verdict_of
from torch_unlearn.ledger import cores
from torch_unlearn.ledger.index import EXPORT, FOREIGN, NETWORK
from torch_unlearn.places import PathLike
from torch_unlearn.requests.evidence import evidence
from torch_unlearn.requests.plan import Action, Means, Plan, Planner


def look(opened: Opened) -> tuple[Search, Plan]:
    """A search and a plan, with a scratch copy of the ledger."""
    found = search(opened.ledger, opened.path, is_dry=True)
    return found, Planner(found, Means()).plan()


def status(path: PathLike, ledger: PathLike | None = None) -> list[dict[str, Any]]:
    """For each dataset's name in a project, or for that of one file: its files, its requests and what was searched."""
    found, plan = look(opened := Opened.anything(path, ledger))
    sizes, datasets = cores.sizes(found.ledger), cores.datasets(found.ledger)
    names = {name: dataset.name for dataset in datasets for name in (dataset.key, dataset.run)}
    files, requests, references = defaultdict(list), defaultdict(list), defaultdict[int, list[str]](list)
    states = dict.fromkeys(found.unseen, "unseen") | dict.fromkeys(found.missing, "missing")
    for step in {step.file: step for step in (*plan.missing, *plan.steps)}.values():
        file, (dataset, *size) = step.file, sizes.get(step.file.core, [step.file.run])
        mend = step.reason or ("Update it with: torch-unlearn apply" if step.action is not Action.KEEP else None)
        described: dict[str, Any] = {
            "path": str(file),
            "kind": file.kind,
            "capacity": Capacity(*size) if size else None,
        }
        described |= {"state": states.get(file, step.state), "may_hold_erased": step.state != "clean"}
        files[names.get(dataset, "")].append(described | ({"mend": mend} if mend else {}))
    for number, reference in found.ledger.tickets():
        references[number] += filter(None, [reference])
    for request in found.ledger.requests():
        texts = references[request["request"]]
        request |= {"reference": texts[0] if len(texts) == 1 else None, "references": texts}
        # A request to the project is one to every dataset.
        for name in [names[sent_to]] if (sent_to := request.pop("dataset")) in names else {*names.values()} or [""]:
            requests[name].append(request)
    own = found.at(opened.path)
    shown = [names.get(own.run, "")] if own else dict.fromkeys([*files, *requests]) or [""]
    about = {"ledger": str(found.ledger.path), "search": found.account()}
    return [{"dataset": name, "files": files[name], "requests": requests[name]} | about for name in shown]


def erasure_status(
    path: PathLike, *, ids: Any = None, subjects: Any = None, ledger: PathLike | None = None
) -> list[dict[str, Any]]:
    """Say of some people or examples whether they were erased, when, on whose request and from which files.

    Args:
        path: A checkpoint, an export, a project's or a run's folder, or a ledger.
        ids: Ids of examples.
        subjects: People.
        ledger: The ledger's path or URL, if it has moved apart from the files.

    Returns:
        For each name its `state` ("erased", "pending", "readmitted", "in use" or "unknown"), the `requests` that
        named it, the `files` that held it with what became of each, the files that hold it now, `held_by`,
        those that may and could not be looked at, `unseen`, what the `search` covered, and whether it is
        `unverified`: recorded, with no example of it ever found.

    Raises:
        UnlearningError: If the ledger is missing, or older than its files.

    Example:
        >>> erasure_status("runs/photos", subjects=["ann"])[0]["state"]
        'erased'
    """
    found, plan = look(opened := Opened.anything(path, ledger))
    named = (("id", as_ids(ids)), ("subject", as_ids(subjects, "subjects")))
    return [one for kind, given in named if given for one in evidence(found, plan, opened.header.record, kind, given)]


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
    header = read_header(place := disk.locate(path).resolve())
    if header.kind != EXPORT:
        raise UnlearningError(f"{place} is a checkpoint. Pass an export, or run `torch-unlearn status` on it.")
    try:
        opened = Opened.anything(place, ledger)
        if opened.found is None:
            raise UnlearningError(
                "Its ledger was not found, and only that knows who was erased. Name it with --ledger."
            )
        if header.ledger is not None and header.ledger.id != opened.found.id:
            raise UnlearningError(
                f"{opened.found.path} is the ledger of other runs. Name this file's own with --ledger."
            )
        state, advice = _judge_export(place, *look(opened))
    except UnlearningError as error:
        state, advice = "in doubt", str(error)
    return {"path": str(place), "state": state, "may_be_served": state in ("current", "outdated"), "advice": advice}


def _judge_export(place: Path, found: Search, plan: Plan) -> tuple[str, str]:
    own = next((step for step in plan.steps if step.file.path == place and step.file.core), None)
    if own is None:
        return "in doubt", "It has format 1, and is none of the exports that the ledger knows now. Export again."
    if own.state == "in doubt":
        return own.state, str(own.reason)
    # The run's other files, the newest first.
    others = [step for step in plan.steps if step.file.run == own.file.run and step.file.path != place]
    others = [step for step in others if step.file in found.present and step.file.kind != FOREIGN]
    others.sort(key=lambda step: (-step.file.generation, step.file.is_top_k != own.file.is_top_k, step.file.is_copy))
    clean, sizes = [step.file for step in others if step.state == "clean"], cores.sizes(found.ledger)
    newer = [file for file in clean[:1] if file.generation > own.file.generation]
    if not own.is_stale and all(sizes[file.core][0] == sizes[own.file.core][0] for file in newer):
        return "current", "It holds no erased example."

    header, checkpoints = read_header(place), [step.file for step in others if step.file.is_checkpoint]
    exports = [file.path for file in clean if file.kind == EXPORT and file.generation == clean[0].generation]
    if twins := [path for path in exports if read_header(path).suffix == header.suffix]:
        remedy = f"Replace it with {twins[0]}"
    elif not checkpoints:
        remedy = "No checkpoint of its run is left: delete it."
    elif checkpoints[0] in clean:
        command = shlex.join(["torch-unlearn", "export", str(checkpoints[0].path), str(place)])
        remedy = f"Write it again: {command}{f' {WITH_CODE}' * (header.inputs is not None)}"
    else:
        needs_code = checkpoints[0].kind == NETWORK or header.inputs is not None
        remedy = f"Finish the request, and deploy again: {update_command(checkpoints[0].path, needs_code)}"
    if own.is_stale:
        return "stale", f"It holds an erased example. {remedy}"
    return "outdated", f"It holds no erased example, and its run has a newer core. {remedy}"


def core_examples(
    path: PathLike, build: Build | None = None, *, ledger: PathLike | None = None
) -> list[dict[str, Any]]:
    """List the examples that a checkpoint's model is trained on again after a request. Nothing changes.

    Erased examples are never listed, even while their request is pending. A `LinearProbe` keeps its own rows, so it
    can do without all of them.

    Args:
        path: The checkpoint.
        build: Returns (trainer, model, data). With it, each training example is read and compared.
        ledger: The ledger's path or URL, if it has moved apart from the checkpoint.

    Returns:
        For each example its `id`, its `subject`, its `split` ("train", or "val" where it counts as used) and
        its `state`: "intact", "missing", "changed", or None if it was not read.

    Raises:
        UnlearningError: If the file is no checkpoint, or its ledger is missing.

    Example:
        >>> keep = {example["id"] for example in core_examples("model.ckpt")}
    """
    opened = Opened.at(path, ledger)
    record = opened.record.keeping(~verdict_of(opened.ledger, opened.record).erased)
    states: dict[tuple[str, Id], str] = {}
    if build is not None:
        from torch_unlearn.checkpoint.rebuild import call_build

        missing, changed, _ = call_build(build).data.sets.source.lost_examples(record.manifest)
        for state, ids in (("intact", record.manifest.ids), ("missing", missing), ("changed", changed)):
            states |= {("train", key(id_)): state for id_ in ids}
    listed = []
    for split, examples in (("train", record.manifest), ("val", record.validation)):
        for place, id_ in enumerate(examples.ids):
            subject = None if examples.subjects is None else examples.subjects[place]
            listed.append({"id": id_, "subject": subject, "split": split, "state": states.get((split, key(id_)))})
    return listed
