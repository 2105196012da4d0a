"""Requests to a project or a checkpoint, and `apply`. Only a model that must change imports torch and Lightning."""

import contextlib
import json
import os
import subprocess
import sys
import warnings
from collections.abc import Callable, Collection, Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

from torch_unlearn.checkpoint import builders
from torch_unlearn.checkpoint.opened import Build, Opened
from torch_unlearn.core.receipt import Receipt
from torch_unlearn.errors import explain
from torch_unlearn.files.project import DELETE, FILE, TABLE
from torch_unlearn.files.search import Search, search
from torch_unlearn.ledger.index import File
from torch_unlearn.ledger.postgres import NAMED
from torch_unlearn.places import PathLike, relative
from torch_unlearn.requests.driver import Driver
from torch_unlearn.requests.plan import Means, Planner
from torch_unlearn.requests.protocols import Learner
from torch_unlearn.requests.recording import catch_up, is_behind
from torch_unlearn.requests.request import Names, Reference


def record_request(
    project: PathLike = ".",
    *,
    subjects: Any = None,
    ids: Any = None,
    reference: Reference = None,
    ledger: PathLike | None = None,
) -> Receipt:
    """Record that some people or examples are erased, and do what needs no model's code.

    From then on no new fit uses them, and the library loads no model that has them. `apply_requests` does the rest.

    Args:
        project: The project's folder, or a checkpoint of it.
        subjects: People, all of whose examples are to go from every model.
        ids: Ids of examples. Where the project's runs have different ids, pass a checkpoint of the one that is meant.
        reference: Your ticket's number, or a mapping from names to their own. The ledger keeps it in clear.
        ledger: The ledger's path or URL, if it is neither pinned in pyproject.toml nor in the project.

    Returns:
        A receipt. It is not `done` while a file still holds an erased example.

    Raises:
        PendingError: If the request was recorded and a file could not be written.
        UnlearningError: If there is no ledger, or every name is doubtful. That changes nothing.

    Example:
        >>> record_request(".", subjects=["ann"], reference="TICKET-17").request
        1
    """
    return send(Opened.anything(project, ledger), Names(None, ids, subjects, reference), None, Means())


def unlearn_checkpoint(
    path: PathLike,
    indices: Any = None,
    build: Build | None = None,
    *,
    ids: Any = None,
    subjects: Any = None,
    reference: Reference = None,
    ledger: PathLike | None = None,
    purge: bool = False,
    dry_run: bool = False,
) -> Receipt:
    """Erase examples or people from a checkpoint, in place, and from every other file of its ledger.

    An empty request finishes whatever is pending. If `build` gives a `ddp` Trainer, every rank must make the call.

    Args:
        path: Any checkpoint of the run, or the project's folder. There, `build` is that of the newest run in its root.
        indices: Indices in the training set.
        build: Returns (trainer, model, data) as the run had them. Without it, a model other than a
            `LinearProbe`, and an ONNX or `torch.export` file, stay pending until `apply_requests`. Whenever it is
            given, every name is checked against its dataset.
        ids: Ids of examples.
        subjects: People, all of whose examples are to go.
        reference: Your ticket's number, or a mapping from names to their own. The ledger keeps it in clear.
        ledger: The ledger's path or URL, if it has moved apart from the checkpoint.
        purge: Delete the stale files that cannot be updated, other programs' too.
        dry_run: Say what would happen, and change nothing.

    Returns:
        A receipt. It is not `done` while a file still holds an erased example.

    Raises:
        PendingError: If the request was recorded and could not be finished.
        UnlearningError: If the request was refused, which changes nothing.

    Example:
        >>> unlearn_checkpoint("model.ckpt", subjects=["ann"], reference="TICKET-17").done
        True
    """
    opened, names = Opened.anything(path, ledger), Names(indices, ids, subjects, reference)
    receipt = send(opened, names, build, Means(purge, dry_run))
    if not (receipt.done or dry_run):
        warnings.warn(f"The request is pending. {' '.join(receipt.pending)}", stacklevel=2)
    return receipt


def send(opened: Opened, names: Names, build: Build | None, means: Means) -> Receipt:
    """Send a request to a project or a checkpoint. It is recorded whatever is wrong with `build`."""
    built, problem = None, None
    if build is not None:
        from torch_unlearn.checkpoint import rebuild

        try:
            built = rebuild.call_build(build)
            opened = opened.of_run_in(built.trainer.default_root_dir) if opened.path.is_dir() else opened
        except Exception as error:
            if not names.has_any:
                raise
            built, problem = None, explain(error)
            warnings.warn(f"The request goes on without `build`. {problem}", stacklevel=3)
    ledger = opened.ledger.scratch() if means.is_dry else opened.ledger
    if opened.path.is_dir():
        return Driver(ledger, None, opened.path, means).erase(names)
    record, means = opened.record, replace(means, named=None if means.is_apply else opened.path)
    if built is None:
        means = replace(means, stuck={record.run: problem} if problem else {})
        return Driver(ledger, record, opened.path, means).erase(names)
    if not (record.probe or means.is_dry):
        rebuild.join_ranks(opened, built.trainer)
    with contextlib.ExitStack() as stack:

        def get_learner() -> Learner:
            rebuild.check_retraining(opened, built)
            return stack.enter_context(rebuild.restore_run(opened, built))

        return Driver(
            opened.found and ledger,
            record,
            opened.path,
            replace(means, restore={record.run: built.restore}),
            # A probe's checkpoint is updated from what it holds.
            get_learner=None if record.probe else get_learner,
            splits=built.data.sets.splits,
            on_rank_zero=opened.on_rank_zero,
        ).erase(names)


def reselect_checkpoint(
    path: PathLike, build: Build, *, ledger: PathLike | None = None, drop_missing: bool = False
) -> list[str]:
    """Select a new core from all that was not erased, and train anew.

    Args:
        path: Any checkpoint of the run.
        build: Returns (trainer, model, data). Its sampler and its settings take the place of the run's.
        ledger: The ledger's path or URL, if it has moved apart from the checkpoint.
        drop_missing: Go on even if the dataset lacks examples of the core. `extend_checkpoint` adds new data alone.

    Returns:
        The files that were replaced or deleted.

    Raises:
        PendingError: If the new core was recorded and the training or a file could not be finished.
        UnlearningError: If the reselection was refused, which changes nothing.

    Example:
        >>> reselect_checkpoint("model.ckpt", build)
    """
    with _next_generation(path, build, ledger) as (driver, run):
        return driver.renew("reselect", lambda: run.reselected(None, drop_missing))


def extend_checkpoint(path: PathLike, build: Build, *, ledger: PathLike | None = None) -> list[str]:
    """Query new examples against a checkpoint's core, keep all of that core, and train once.

    Args:
        path: A checkpoint of the run, with its latest core.
        build: Returns (trainer, model, data), whose training set is the new data, with ids that no earlier example
            had. For a network it must have the core's examples too, which `core_examples` lists. A share in its
            sampler is one of the new examples, and a count limits the whole core.
        ledger: The ledger's path or URL, if it has moved apart from the checkpoint.

    Returns:
        The files that were replaced or deleted.

    Raises:
        PendingError: If the grown core was recorded and the training or a file could not be finished.
        UnlearningError: If the extension was refused, which changes nothing.

    Example:
        >>> extend_checkpoint("model.ckpt", build_with_new_data)
    """
    with _next_generation(path, build, ledger) as (driver, run):
        return driver.renew("extend", lambda: run.extended(None))


@contextlib.contextmanager
def _next_generation(path: PathLike, build: Build, ledger: PathLike | None) -> Iterator[tuple[Driver, Any]]:
    """The driver and the restored `Run` of a checkpoint that is to get another core."""
    from torch_unlearn.checkpoint import rebuild

    opened, built = Opened.at(path, ledger), rebuild.call_build(build)
    means = Means(named=opened.path, restore={opened.record.run: built.restore})
    driver = Driver(opened.ledger, opened.record, opened.path, means)
    rebuild.join_ranks(opened, built.trainer)
    with rebuild.restore_run(opened, built) as run:
        yield replace(driver, get_learner=lambda: run, on_rank_zero=opened.on_rank_zero), run


# What the receipts of the single runs add to that of the whole.
_LISTS = ("replaced", "deleted", "redacted", "finished")


def apply_requests(project: PathLike = ".", *, ledger: PathLike | None = None, purge: bool = False) -> Receipt:
    """Finish every request so far in every model, with one retraining a run however many requests wait.

    `[tool.torch-unlearn.runs]` in the project's pyproject.toml gives each run's folder a "FILE.py:FUNCTION", a config
    file or "delete". That code runs in the project's folder. Stale versions in MLflow get a successor.
    A run that fails, or has no entry, holds up no other.

    Args:
        project: The project's folder.
        ledger: The ledger's path or URL, if it is neither pinned in pyproject.toml nor in the project.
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
    if found.stores.versions and not last.done:
        with contextlib.chdir(found.settings.folder or Path.cwd()):
            receipts += [last, _renew_registry(opened, means)]
        last = send(opened, Names(), None, means)
    for name in _LISTS:
        setattr(last, name, sorted({item for one in (*receipts, last) if one for item in getattr(one, name)}))
    last.retrained, said = bool(last.replaced), " ".join(last.pending)
    unread = [f"A run's dataset could not be read. {why}" for why in set(means.stuck.values()) if why not in said]
    last.pending = [*last.pending, *unread] if last.pending else []
    return last


def _renew_registry(opened: Opened, means: Means) -> Receipt:
    from torch_unlearn.checkpoint.registry import Renewal

    found = search(opened.ledger, opened.path, is_dry=True)
    renewal = Renewal(opened.ledger, found, Planner(found, Means(until=means.until)).plan(), builders.from_entry)
    renewal.carry_out(means.purge)
    means.stuck.update(renewal.stuck)
    return Receipt(True, [], [], [], [], None, replaced=renewal.registered, deleted=renewal.deleted, finished=[])


def _latest_checkpoints(found: Search, stale: Collection[File] = ()) -> dict[str, File]:
    """For each run, the checkpoint of its latest generation that a retraining starts from."""
    own = [file for file in found.present if file.is_checkpoint]
    own.sort(key=lambda file: (file.generation, not file.is_copy, file in stale, not file.is_top_k))
    return {file.run: file for file in own}


def _read(opened: Opened, entry: str) -> None:
    from torch_unlearn.checkpoint.rebuild import call_build

    catch_up(opened.ledger, opened.record, call_build(builders.from_entry(entry)).data.sets.splits)


def _retrain(opened: Opened, entry: str) -> Receipt | None:
    if builders.ranks_of(opened.record) == 1:
        return send(opened, Names(), builders.from_entry(entry), Means(is_apply=True))
    # Lightning starts the other ranks by running the command again, so this run needs a command of its own.
    option = "--build" if builders.is_function(entry) else "--config"
    command = ["forget", str(opened.path), option, entry, "--ledger", str(opened.ledger.path), "--json"]
    # A command line is no place for a password.
    password = NAMED.get(opened.ledger.path, {}).get("password")
    environment = {**os.environ, **({"PGPASSWORD": password} if password else {})}
    whole = [sys.executable, "-m", "torch_unlearn", *command]
    printed = subprocess.run(whole, stdout=subprocess.PIPE, env=environment, check=False).stdout
    said = json.loads(printed)
    files = {name: said.get(name, ()) for name in _LISTS}
    return Receipt(True, [], [], [], [], None, **files, failure=said.get("failure") or said.get("error"))
