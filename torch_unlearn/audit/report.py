"""The audit of a checkpoint, from its files to the report."""

import json
import sys
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

import numpy as np

from torch_unlearn.audit import experiments
from torch_unlearn.audit.attack import FEWEST_REFERENCES, measure_membership
from torch_unlearn.audit.conclusion import conclude
from torch_unlearn.audit.lab import Survivors, read_survivors
from torch_unlearn.audit.page import render
from torch_unlearn.checkpoint.derived import verify_checkpoint
from torch_unlearn.checkpoint.opened import Build, Opened
from torch_unlearn.checkpoint.rebuild import Built, build_throwaway, restore_run
from torch_unlearn.checkpoint.status import status
from torch_unlearn.core.labels import count_classes
from torch_unlearn.core.limits import check_count
from torch_unlearn.core.receipt import Capacity
from torch_unlearn.data.seeding import isolated
from torch_unlearn.errors import UnlearningError
from torch_unlearn.files import disk
from torch_unlearn.files.checkpoints import load
from torch_unlearn.files.documents import refuse_foreign, write_document
from torch_unlearn.files.tensors import state_digest
from torch_unlearn.lightning.outputs import quiet
from torch_unlearn.places import PathLike
from torch_unlearn.requests.protocols import CannotCompare

_TRACE_TRIALS = 5


def audit_checkpoint(
    path: PathLike,
    build: Build,
    output: PathLike = "audit.html",
    *,
    references: int = 8,
    ledger: PathLike | None = None,
    rounds: int | None = None,
    seed: int = 0,
    progress: bool = True,
) -> dict[str, Any]:
    """Verify a checkpoint, simulate erasures on its surviving data, attack the results, and write a report.

    The report is one HTML page and, beside it, the returned data as JSON. No model changes, and no erased
    example is read. Where the run has subjects, the simulated requests name people. A model other than a `LinearProbe`
    is trained about `2 * references + 16` times.

    The report has these keys. `conclusion`: the `headline`, and the `findings`, each with a `level` that is "clear",
    "note", "alert" or "unknown". `evidence`: the ledger's `requests` and `files`. `verification`: a `result` that is
    true, false or "cannot compare". `membership`: the attack's AUC and true-positive rates by group and stage, or None
    for too few people. `trace`: whether selecting again gives the stored core. `accuracy`: the curves. `classes`, `run`
    and `settings`: what was audited, and how.

    Args:
        path: The checkpoint.
        build: Makes a new (trainer, model, data) as the run had them. The model's forward must give class scores.
        output: The page's path, which ends in .html.
        references: How many reference models calibrate the membership attack.
        ledger: The ledger's path or URL, if it has moved apart from the checkpoint.
        rounds: How often the attack is repeated, for narrower intervals. By default 3 for a `LinearProbe`, else 1.
        seed: Seeds the simulated requests and the attack's coins.
        progress: Whether to show progress bars on standard error, if that is a terminal.

    Returns:
        The report, as in the JSON file. docs/audit.md lists its keys.

    Raises:
        UnlearningError: If the checkpoint is stale, its ledger is missing, or `build` does not give its run.

    Example:
        >>> report = audit_checkpoint("run/model.ckpt", build, "audit.html")  # doctest: +SKIP
        >>> print(report["conclusion"]["headline"])  # doctest: +SKIP
    """
    check_count(references, "references", least=FEWEST_REFERENCES)
    check_count(1 if rounds is None else rounds, "rounds")
    check_count(seed, "The seed", least=0)
    page = _check_output(output)
    opened = Opened.at(path, ledger)
    own_ledger = opened.ledger
    opened.refuse_stale()
    evidence = _evidence(opened.path, own_ledger.path)
    progress = progress and sys.stderr.isatty()
    with isolated(), quiet(), restore_run(opened, _in_one_process(build), writes=False) as run:
        verification = _verify(opened, build)
        survivors = read_survivors(run, own_ledger, progress)
        rounds = rounds or survivors.lab.simulation.rounds
        report = {
            "evidence": evidence,
            "run": _describe(opened, survivors, type(run.model).__name__, evidence["requests"]),
            "settings": {"references": references, "rounds": rounds, "seed": seed},
            "verification": verification,
            "classes": _count_classes(survivors),
            **_experiments(survivors, references, rounds, seed),
        }
    report = {"generator": "torch_unlearn", "conclusion": conclude(report)} | report
    has_names = any(survivors.names)
    write_document(
        own_ledger, page.with_suffix(".json"), json.dumps(report, indent=1, allow_nan=False), opened.record, has_names
    )
    write_document(own_ledger, page, render(report), opened.record, has_names)
    return report


def _in_one_process(build: Build) -> Built:
    built = build_throwaway(build)
    if built.trainer.world_size > 1:
        raise UnlearningError("An audit runs in one process. Have `build` return a Trainer with devices=1.")
    return built


def _check_output(output: PathLike) -> Path:
    page = disk.locate(output)
    if page.suffix.lower() not in (".html", ".htm") or page.is_dir() or page.with_suffix(".json").is_dir():
        raise UnlearningError(f"The output {page} cannot be an HTML page with its JSON beside it. Name a .html file.")
    if not page.parent.is_dir():
        raise UnlearningError(f"There is no folder {page.parent} to write the audit to. Create it first.")
    refuse_foreign(page)
    refuse_foreign(page.with_suffix(".json"))
    return page


def _evidence(checkpoint: Path, ledger: Path) -> dict[str, Any]:
    """The date, the requests and the files. Of a receipt only the counts are taken, so no id or subject is."""
    (found,) = status(checkpoint, ledger)
    requests = [
        {field: request.get(field) for field in ("request", "time", "action", "reference", "references", "done")}
        | {field: count for field, count in request.items() if type(count) is int}
        for request in found["requests"]
    ]
    return {
        "date": datetime.now(UTC).isoformat(timespec="seconds"),
        "requests": requests,
        "files": [{"path": file["path"], "state": file["state"]} for file in found["files"]],
    }


def _verify(opened: Opened, build: Build) -> dict[str, Any]:
    try:
        return {"result": verify_checkpoint(opened.path, build, ledger=opened.ledger.path), "reason": None}
    except CannotCompare as error:
        return {"result": "cannot compare", "reason": error.reason}


def _describe(opened: Opened, survivors: Survivors, model: str, requests: list[dict[str, Any]]) -> dict[str, Any]:
    """What was audited. The counts of subjects are None where the run has none."""
    record, lab = opened.record, survivors.lab
    has_subjects = lab.pool.subjects is not None
    return {
        "checkpoint": opened.path.name,
        "weights_sha256": state_digest(load(opened.path)["state_dict"]),
        "dataset": record.dataset,
        "model": model,
        "probe": record.probe,
        "sampler": record.manifest.sampler,
        "surviving": len(lab.pool),
        "core": len(survivors.core),
        "subjects": len(lab.people_in(lab.examples)) if has_subjects else None,
        "core_subjects": len(lab.people_in(survivors.core)) if has_subjects else None,
        "selected": record.selected,
        "reselect_due": Capacity(len(survivors.core), record.selected).reselect_due,
        "ledger_entries": len(requests),
        "pending": sum(request["done"] is None for request in requests),
    }


def _count_classes(survivors: Survivors) -> list[dict[str, Any]]:
    """The size of each class. A class may be a person, so its name stands nowhere else in the report."""
    labels, count = survivors.lab.labels, len(survivors.names)
    everyone, core = (count_classes(part, count).tolist() for part in (labels, labels[survivors.core]))
    return [
        {"number": number, "name": name, "surviving": everyone[number], "core": core[number]}
        for number, name in enumerate(survivors.names)
    ]


def _experiments(survivors: Survivors, references: int, rounds: int, seed: int) -> dict[str, Any]:
    """The three simulations, each with a random generator of its own."""
    lab, (for_curves, for_attack, for_trace) = survivors.lab, np.random.default_rng(seed).spawn(3)
    found: dict[str, Any] = {"accuracy": None, "membership": None}
    # The curves and the attack read the score of an example's one class.
    if lab.labels.ndim == 1 and (lab.labels >= 0).all():
        held = None if survivors.tested_on else experiments.hold_out(lab, for_curves)
        steps = lab.simulation.steps
        accuracy = experiments.measure_accuracy(lab, survivors.core, held, len(survivors.names), steps, for_curves)
        found["accuracy"] = {"tested_on": survivors.tested_on or experiments.HELD_OUT} | accuracy
        found["membership"] = measure_membership(lab, references, rounds, for_attack)
    found["trace"] = {
        "checkpoint": experiments.compare(survivors.core, lab.fresh_core),
        "simulated": experiments.measure_trace(lab, _TRACE_TRIALS, for_trace),
    }
    return found
