"""Finishing all that is pending in a project, with the code that its settings name for each run."""

import contextlib
import json
import subprocess
import sys
from collections.abc import Callable, Collection

from torch_unlearn.checkpoint import building
from torch_unlearn.checkpoint.forget import send
from torch_unlearn.checkpoint.opening import Opened
from torch_unlearn.core.receipt import Receipt
from torch_unlearn.errors import explain
from torch_unlearn.files.disk import PathLike
from torch_unlearn.files.project import DELETE, FILE, TABLE
from torch_unlearn.files.search import Search, search
from torch_unlearn.ledger.index import File, relative
from torch_unlearn.requests.plan import Means, Planner
from torch_unlearn.requests.recording import catch_up, is_behind
from torch_unlearn.requests.request import Names

# What the receipts of the single runs add to that of the whole.
_LISTS = ("replaced", "deleted", "redacted", "finished")


def apply_requests(project: PathLike = ".", *, ledger: PathLike | None = None, purge: bool = False) -> Receipt:
    """Finish every request so far in every model, with one retraining a run however many requests wait.

    `[tool.torch-unlearn.runs]` in the project's pyproject.toml gives each run's folder a "FILE.py:FUNCTION", a config
    file or "delete". That code runs in the project's folder. A run that fails, or has no entry, holds up no other.

    Args:
        project: The project's folder.
        ledger: The ledger's path, if it is neither pinned in pyproject.toml nor in the project.
        purge: Also delete the stale files that cannot be updated, other programs' too.

    Returns:
        A receipt. If it is not `done`, `pending` says what is left, and what to do.

    Raises:
        UnlearningError: If there is no ledger, or the settings cannot be read.

    Example:
        >>> apply_requests(".").done
        True
    """
    opened = Opened.anything(project, ledger)
    means = Means(purge, until=opened.ledger.address().request, is_apply=True)
    found, receipts = search(opened.ledger, opened.path, is_dry=True), []
    home = found.settings.folder or opened.path

    def attempt(work: Callable[[Opened, str], Receipt | None], checkpoint: File) -> None:
        entry = found.entry(checkpoint.run)[1]
        try:
            if entry not in (None, DELETE) and checkpoint.run not in means.stuck:
                with contextlib.chdir(home):
                    receipts.append(receipt := work(Opened.at(checkpoint.path, opened.ledger.path), str(entry)))
                means.stuck.update({checkpoint.run: receipt.failure} if receipt and receipt.failure else {})
        except Exception as error:
            means.stuck[checkpoint.run] = explain(error)

    # What one dataset shows of an erased name may make any run stale, so all are read before any is retrained.
    for checkpoint in _latest_checkpoints(found).values():
        if is_behind(opened.ledger, checkpoint.run):
            attempt(_read, checkpoint)
    found = search(opened.ledger, opened.path, found.walk, is_dry=True)
    steps = Planner(found, Means(until=means.until)).plan().steps
    latest = _latest_checkpoints(found, {step.file for step in steps if step.is_stale})
    for run in dict.fromkeys(step.file.run for step in steps if step.needs_code and step.file.run in latest):
        attempt(_retrain, latest[run])
        folder, entry = found.entry(run)
        if entry is None:
            line = f'{json.dumps(relative(folder, home), ensure_ascii=False)} = "FILE.py:FUNCTION"'
            means.stuck[run] = f'Add it under [tool.{TABLE}.runs] in {FILE}, with its build, config or "delete": {line}'

    last = send(opened, Names(), None, means)
    for name in _LISTS:
        setattr(last, name, sorted({item for one in (*receipts, last) if one for item in getattr(one, name)}))
    last.retrained, said = bool(last.replaced), " ".join(last.pending)
    unread = [f"A run's dataset could not be read. {why}" for why in set(means.stuck.values()) if why not in said]
    last.pending = [*last.pending, *unread] if last.pending else []
    return last


def _latest_checkpoints(found: Search, stale: Collection[File] = ()) -> dict[str, File]:
    """For each run, the checkpoint of its latest generation that a retraining starts from."""
    own = [file for file in found.present if file.is_checkpoint]
    own.sort(key=lambda file: (file.generation, not file.is_copy, file in stale, not file.is_top_k))
    return {file.run: file for file in own}


def _read(opened: Opened, entry: str) -> None:
    from torch_unlearn.checkpoint.restoring import call_build

    catch_up(opened.ledger, opened.record, call_build(building.from_entry(entry)).data.splits)


def _retrain(opened: Opened, entry: str) -> Receipt | None:
    if building.ranks_of(opened.record) == 1:
        return send(opened, Names(), building.from_entry(entry), Means(is_apply=True))
    # Lightning starts the other ranks by running the command again, so this run needs a command of its own.
    option = "--build" if building.is_function(entry) else "--config"
    command = ["forget", str(opened.path), option, entry, "--ledger", str(opened.ledger.path), "--json"]
    printed = subprocess.run(
        [sys.executable, "-m", "torch_unlearn", *command], stdout=subprocess.PIPE, check=False
    ).stdout
    said = json.loads(printed)
    files = {name: said.get(name, ()) for name in _LISTS}
    return Receipt(True, [], [], [], [], None, **files, failure=said.get("failure") or said.get("error"))
