"""One function for each command. Each imports only what it needs, as Lightning takes seconds to load."""

from argparse import Namespace
from functools import partial
from typing import Any

from torch_unlearn.checkpoint.deployed import export_status, is_export
from torch_unlearn.checkpoint.extend import extend_checkpoint
from torch_unlearn.checkpoint.forget import reselect_checkpoint, unlearn_checkpoint
from torch_unlearn.checkpoint.opening import Build, Opened
from torch_unlearn.checkpoint.recover import recover_ledger
from torch_unlearn.checkpoint.retention import core_examples
from torch_unlearn.checkpoint.status import erasure_status
from torch_unlearn.checkpoint.status import status as read_status
from torch_unlearn.cli import building
from torch_unlearn.cli.names import read_names
from torch_unlearn.cli.output import DIFFERENT, DONE, PENDING, Outcome, plain
from torch_unlearn.errors import UnlearningError
from torch_unlearn.requests.driver import Driver

_STATES = {
    "erased": "ERASED. No file of the project holds them.",
    "pending": "PENDING. They were erased, and a file still holds them.",
    "readmitted": "READMITTED. Their erasure was undone.",
    "in use": "NOT ERASED. A file holds them, and no request has erased them from its dataset.",
    "unknown": "UNKNOWN. No request has named them, in this spelling, and no file holds them.",
}


def _ranks(arguments: Namespace) -> int:
    """How many ranks a command works with: those of a network's run, or one."""
    if arguments.command in ("plan", "audit"):
        return 1
    record = Opened.at(arguments.checkpoint, arguments.ledger).record
    return 1 if record.probe else int(record.conditions["world_size"])


def _build(arguments: Namespace) -> Build | None:
    if arguments.config:
        return partial(building.from_config, arguments.config, arguments.overrides, _ranks(arguments))
    return building.from_function(arguments.build) if arguments.build else None


def demo(arguments: Namespace) -> Outcome:
    from torch_unlearn.cli.demo import run_demo

    report = run_demo()
    return Outcome(str(report), report, DONE if report.identical else DIFFERENT)


def fit(arguments: Namespace) -> Outcome:
    result = building.fit(arguments.config, arguments.overrides)
    return Outcome("\n".join(f"{name}: {value}" for name, value in result.items()), result or None)


def plan(arguments: Namespace) -> Outcome:
    from torch_unlearn.planning.budgets import plan_budgets

    build = _build(arguments)
    assert build is not None
    budgets = plan_budgets(build, plot=arguments.plot)
    return Outcome(str(budgets), budgets)


def forget(arguments: Namespace) -> Outcome:
    names = read_names(arguments)
    receipt = unlearn_checkpoint(
        arguments.checkpoint,
        build=_build(arguments),
        ledger=arguments.ledger,
        purge=arguments.purge,
        dry_run=arguments.dry_run,
        **names,
    )
    if arguments.dry_run:
        return Outcome(
            f"Dry run: nothing was changed. The receipt would read:\n{receipt}",
            plain(receipt) | {"done": False, "dry_run": True},
        )
    return Outcome(str(receipt), receipt, PENDING if receipt.pending else DONE)


def _status_of_names(arguments: Namespace) -> Outcome:
    found = erasure_status(
        arguments.checkpoint, ids=arguments.ids, subjects=arguments.subjects, ledger=arguments.ledger
    )
    lines = []
    for one in found:
        lines.append(f"{one['kind'].capitalize()} {one['name']!r}: {_STATES[one['state']]}")
        if one["unverified"]:
            lines.append("  UNVERIFIED: no example of theirs was ever found. A mistyped name looks the same.")
        lines += [f"  {_request_line(request)}" for request in one["requests"]]
        lines += [f"  Held by {file['path']}: {file['became']} {file['time'] or ''}".rstrip() for file in one["files"]]
        lines += [f"  Held now by {path}" for path in one["held_by"]]
    return Outcome("\n".join(lines), found, PENDING if any(one["state"] == "pending" for one in found) else DONE)


def _request_line(request: dict[str, Any]) -> str:
    reference = f", reference {request['reference']!r}" if request["reference"] else ""
    state = "done" if request["done"] else "PENDING"
    return f"#{request['request']} {request['time']} {request['action']} {state}{reference}"


def status(arguments: Namespace) -> Outcome:
    if arguments.ids or arguments.subjects:
        return _status_of_names(arguments)
    if is_export(arguments.checkpoint):
        found = export_status(arguments.checkpoint, ledger=arguments.ledger)
        text = f"{found['state'].upper()}: {found['path']}\n{found['advice']}"
        return Outcome(text, found, DONE if found["may_be_served"] else PENDING)
    datasets, lines, code = read_status(arguments.checkpoint, arguments.ledger), [], DONE
    for dataset in datasets:
        requests = dataset["requests"]
        pending = [request["request"] for request in requests if not request["done"]]
        lines.append(f"Dataset {dataset['dataset']!r}, ledger {dataset['ledger']}")
        for file in dataset["files"]:
            lines.append(f"  {file['state']}: {file['path']}")
            lines += [f"    {file['capacity']}"] if file["capacity"] else []
            lines += [f"    Update it with: {file['mend']}"] if "mend" in file else []
        lines.append(f"  {len(requests):,} request(s), {len(pending):,} pending")
        for request in (request for request in requests if request in requests[-10:] or not request["done"]):
            counts = ", ".join(
                f"{count:,} {name}" for name, count in request.items() if name != "request" and isinstance(count, int)
            )
            lines.append(f"    {_request_line(request)}: {counts}".removesuffix(": "))
        code = PENDING if pending or any(file["state"] in ("stale", "in doubt") for file in dataset["files"]) else code
    return Outcome("\n".join(lines) or "The ledger is empty.", datasets, code)


def verify(arguments: Namespace) -> Outcome:
    from torch_unlearn.checkpoint.verify import verify_checkpoint

    same = verify_checkpoint(arguments.checkpoint, _build(arguments), ledger=arguments.ledger)
    text = "Verified: every tensor equals" if same else "FAILED: the checkpoint differs from"
    return Outcome(f"{text} a fresh fit on the surviving core.", {"verified": same}, DONE if same else DIFFERENT)


def reselect(arguments: Namespace) -> Outcome:
    build = _build(arguments)
    assert build is not None
    changed = reselect_checkpoint(
        arguments.checkpoint, build, ledger=arguments.ledger, drop_missing=arguments.drop_missing
    )
    return Outcome(
        "\n".join(["Selected a new core and trained on it. These files were written or deleted:", *changed]),
        {"changed": changed},
    )


def extend(arguments: Namespace) -> Outcome:
    build = _build(arguments)
    assert build is not None
    changed = extend_checkpoint(arguments.checkpoint, build, ledger=arguments.ledger)
    return Outcome(
        "\n".join(["Extended the core and trained on it. These files were written or deleted:", *changed]),
        {"changed": changed},
    )


def readmit(arguments: Namespace) -> Outcome:
    opened, names = Opened.at(arguments.checkpoint, arguments.ledger), read_names(arguments)
    number = Driver(opened.index, opened.record).readmit(names["indices"], names["ids"], names["subjects"])
    return Outcome(f"Readmitted, as entry #{number}. The next fit or reselection may use them.", {"request": number})


def recover(arguments: Namespace) -> Outcome:
    path = recover_ledger(arguments.checkpoint, ledger=arguments.ledger)
    advice = "It does not know the requests that were lost: send them again before the next fit or reselection."
    return Outcome(f"The files now answer to {path}. {advice}", {"ledger": str(path)})


def export(arguments: Namespace) -> Outcome:
    from torch_unlearn.checkpoint.export import export_checkpoint

    path = export_checkpoint(arguments.checkpoint, arguments.output, _build(arguments), ledger=arguments.ledger)
    return Outcome(f"Wrote {path}", {"path": str(path)})


def core(arguments: Namespace) -> Outcome:
    build, path = _build(arguments), arguments.checkpoint
    if arguments.lost and build is None:
        raise UnlearningError("--lost compares the core with the dataset. Pass the run's --config or --build.")
    examples = core_examples(path, build, ledger=arguments.ledger)
    if arguments.lost:
        examples = [example for example in examples if example["state"] in ("missing", "changed")]
    return Outcome("\n".join(str(example["id"]) for example in examples), examples)


def audit(arguments: Namespace) -> Outcome:
    from torch_unlearn.audit.run import audit_checkpoint

    build = _build(arguments)
    assert build is not None
    options = {name: getattr(arguments, name) for name in ("references", "ledger", "rounds", "seed")}
    report = audit_checkpoint(arguments.checkpoint, build, arguments.output, **options)
    code = DIFFERENT if report["verification"]["result"] is False else DONE
    return Outcome(f"{report['conclusion']['headline']}\nWrote {arguments.output} and its JSON.", report, code)
