"""One function for each command. Each imports only what it needs, as Lightning takes seconds to load."""

from argparse import Namespace
from functools import partial
from pathlib import Path
from typing import Any

from torch_unlearn.checkpoint.export import export_checkpoint
from torch_unlearn.checkpoint.forget import reselect_checkpoint, unlearn_checkpoint
from torch_unlearn.checkpoint.opening import Build, Opened
from torch_unlearn.checkpoint.status import status as read_status
from torch_unlearn.checkpoint.verify import verify_checkpoint
from torch_unlearn.cli import building
from torch_unlearn.cli.main import DIFFERENT, DONE, PENDING
from torch_unlearn.cli.output import Outcome, plain
from torch_unlearn.core.ids import Id, Lookalikes
from torch_unlearn.errors import UnlearningError, some
from torch_unlearn.store import readmission
from torch_unlearn.store.roster import parse_request
from torch_unlearn.store.tables import read_request


def _build(arguments: Namespace) -> Build | None:
    if arguments.config:
        return partial(building.from_config, arguments.config, arguments.overrides)
    return building.from_function(arguments.build) if arguments.build else None


def _core_names(arguments: Namespace) -> set[Id]:
    manifest = Opened.at(arguments.checkpoint, arguments.ledger).record.manifest
    return {*manifest.ids, *(manifest.subjects or ())}


def _refuse_slips(values: list[str], arguments: Namespace) -> None:
    """Slips of the keyboard that would pass for names outside the core. A dataset, where given, catches them itself."""
    unchecked = not (getattr(arguments, "config", None) or getattr(arguments, "build", None))
    core = _core_names(arguments) if unchecked and not all(map(str.isdigit, values)) else set()
    for place, value in enumerate(values):
        if value in core:
            continue
        if not value.strip() or (unchecked and "," in value):
            raise UnlearningError(
                f"{value!r} is not a single value. Separate values with spaces. If one really has a comma, "
                "put it in quotes in a CSV file and pass --file."
            )
        if unchecked and value.lower().endswith(".csv") and Path(value).is_file():
            raise UnlearningError(f"{value} is a file. To erase what it lists, pass it with --file.")
        if names := core.intersection(" ".join(values[place : place + words]) for words in range(2, 6)):
            raise UnlearningError(f"{some(names)} is one name in the core. Put it in quotes.")


def _request(arguments: Namespace) -> dict[str, list[str]]:
    request = {kind: list(getattr(arguments, kind)) for kind in ("ids", "indices", "subjects")}
    for values in request.values():
        _refuse_slips(values, arguments)
    if not arguments.file and (arguments.column or arguments.kind):
        raise UnlearningError("--column and --kind describe a file. Pass it with --file.")
    for file in arguments.file:
        kind, values, title = read_request(Path(file), arguments.column, arguments.kind)
        request[kind] += values
        if title:
            names = Lookalikes(_core_names(arguments))
            if any(names.match(line) is not None for line in title):
                raise UnlearningError(
                    f"{some(title)} in {file} looks like a title, but is in the core. Add a header line."
                )
            print(f"Skipped as the title of {file}: {some(title)}")
    return request


def demo(arguments: Namespace) -> Outcome:
    from torch_unlearn.cli.demo import run_demo

    report = run_demo()
    return Outcome(str(report), report, DONE if report.identical else DIFFERENT)


def fit(arguments: Namespace) -> Outcome:
    result = building.fit(arguments.config, arguments.overrides)
    return Outcome("\n".join(f"{name}: {value}" for name, value in result.items()), result or None)


def forget(arguments: Namespace) -> Outcome:
    request: dict[str, Any] = _request(arguments)
    receipt = unlearn_checkpoint(
        arguments.checkpoint,
        build=_build(arguments),
        ledger=arguments.ledger,
        purge=arguments.purge,
        dry_run=arguments.dry_run,
        **request,
    )
    if arguments.dry_run:
        return Outcome(
            f"Dry run: nothing was changed. The receipt would read:\n{receipt}",
            plain(receipt) | {"done": False, "dry_run": True},
        )
    return Outcome(str(receipt), receipt, PENDING if receipt.pending else DONE)


def status(arguments: Namespace) -> Outcome:
    datasets, lines, code = read_status(arguments.checkpoint, arguments.ledger), [], DONE
    for dataset in datasets:
        requests = dataset["requests"]
        pending = [request["request"] for request in requests if not request["done"]]
        lines.append(f"Dataset {dataset['dataset']!r}, ledger {dataset['ledger'] or 'not found'}")
        for file in dataset["files"]:
            lines += [f"  {file['state']}: {file['path']}", f"    {file['capacity']}"]
            lines += [f"    Mend it with: {file['mend']}"] if "mend" in file else []
        lines.append(f"  {len(requests):,} request(s), {len(pending):,} pending")
        for request in (request for request in requests if request in requests[-10:] or not request["done"]):
            counts = ", ".join(
                f"{count:,} {name}" for name, count in request.items() if name != "request" and isinstance(count, int)
            )
            state = "done" if request["done"] else "PENDING"
            lines.append(f"    #{request['request']} {request['time']} {request['action']} {state}: {counts}")
        code = PENDING if pending or any(file["state"] == "stale" for file in dataset["files"]) else code
    return Outcome("\n".join(lines) or "The ledger is empty.", datasets, code)


def verify(arguments: Namespace) -> Outcome:
    same = verify_checkpoint(arguments.checkpoint, _build(arguments), ledger=arguments.ledger)
    text = "Verified: every tensor equals" if same else "FAILED: the checkpoint differs from"
    return Outcome(f"{text} a fresh fit on the surviving core.", {"verified": same}, DONE if same else DIFFERENT)


def reselect(arguments: Namespace) -> Outcome:
    build = _build(arguments)
    assert build is not None
    changed = reselect_checkpoint(arguments.checkpoint, build, ledger=arguments.ledger)
    return Outcome(
        "\n".join(["Selected a new core and trained on it. These files changed:", *changed]), {"changed": changed}
    )


def readmit(arguments: Namespace) -> Outcome:
    opened, named = Opened.at(arguments.checkpoint, arguments.ledger), _request(arguments)
    if opened.ledger is None:
        raise UnlearningError(f"The ledger of {opened.path} was not found. Pass it with --ledger.")
    positional = opened.record.layout is not None
    request = parse_request(named["indices"], named["ids"], named["subjects"], None, positional, None)
    number = readmission.readmit(opened.ledger, request)
    return Outcome(f"Readmitted, as entry #{number}. The next fit or reselection may use them.", {"request": number})


def export(arguments: Namespace) -> Outcome:
    path = export_checkpoint(arguments.checkpoint, arguments.output, ledger=arguments.ledger)
    return Outcome(f"Wrote {path}", {"path": str(path)})


def audit(arguments: Namespace) -> Outcome:
    from torch_unlearn.audit.run import audit_checkpoint

    build = _build(arguments)
    assert build is not None
    report = audit_checkpoint(
        arguments.checkpoint, build, arguments.output, references=arguments.references, ledger=arguments.ledger
    )
    code = DIFFERENT if report["verification"]["result"] is False else DONE
    return Outcome(f"{report['conclusion']['headline']}\nWrote {arguments.output} and its JSON.", report, code)
