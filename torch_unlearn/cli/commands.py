"""One function for each command. Each imports only what it needs, as Lightning takes seconds to load."""

from argparse import Namespace
from functools import partial
from pathlib import Path
from typing import Any

from torch_unlearn.checkpoint import builders, upkeep
from torch_unlearn.checkpoint.builders import parse_config
from torch_unlearn.checkpoint.forget import apply_requests, extend_checkpoint, reselect_checkpoint, send
from torch_unlearn.checkpoint.opened import Build, Opened
from torch_unlearn.checkpoint.status import core_examples, erasure_status, export_status
from torch_unlearn.checkpoint.status import status as read_status
from torch_unlearn.checkpoint.tickets import ticket_status, write_report
from torch_unlearn.cli.main import DIFFERENT, DONE, PENDING, Outcome, plain
from torch_unlearn.core.ids import Id, Lookalikes
from torch_unlearn.errors import UnlearningError, some
from torch_unlearn.files import disk, documents
from torch_unlearn.files.headers import read_any
from torch_unlearn.files.lists import read_request
from torch_unlearn.ledger.index import EXPORT
from torch_unlearn.places import as_path, is_server
from torch_unlearn.requests import recording
from torch_unlearn.requests.plan import Means
from torch_unlearn.requests.request import Names
from torch_unlearn.requests.results import redact

_STATES = {
    "erased": "ERASED. No file that was searched holds them.",
    "pending": "PENDING. They were erased, and a file still holds them.",
    "readmitted": "READMITTED. Their erasure was undone.",
    "in use": "NOT ERASED. A file holds them, and no request has erased them from its dataset.",
    "unknown": "UNKNOWN. No request has named them, and no file that was searched holds them.",
}


def _build(arguments: Namespace) -> Build | None:
    if not arguments.config:
        return builders.from_function(arguments.build) if arguments.build else None
    is_alone = arguments.command in ("plan", "audit")
    record = None if is_alone else Opened.anything(arguments.checkpoint, arguments.ledger).header.record
    ranks = 1 if record is None else builders.ranks_of(record)
    return partial(builders.from_config, arguments.config, arguments.overrides, ranks)


def demo(arguments: Namespace) -> Outcome:
    from torch_unlearn.cli.demo import run_demo

    report = run_demo()
    return Outcome(str(report), report, DONE if report.identical else DIFFERENT)


def fit(arguments: Namespace) -> Outcome:
    result = fit_config(arguments.config, arguments.overrides)
    return Outcome("\n".join(f"{name}: {value}" for name, value in result.items()), result or None)


def plan(arguments: Namespace) -> Outcome:
    from torch_unlearn.planning.budgets import plan_budgets

    build = _build(arguments)
    assert build is not None
    budgets = plan_budgets(build, plot=arguments.plot)
    return Outcome(str(budgets), budgets)


def init(arguments: Namespace) -> Outcome:
    path, settings, is_pinned = upkeep.init_project(arguments.project, arguments.ledger, arguments.source)
    advice = "These settings in pyproject.toml pin it" if is_pinned else "To pin it, have this in pyproject.toml"
    said = {"ledger": str(path), "settings": settings, "pinned": is_pinned}
    return Outcome(f"The ledger is {path}. {advice}:\n\n{settings.rstrip()}", said)


def apply(arguments: Namespace) -> Outcome:
    receipt = apply_requests(arguments.project, ledger=arguments.ledger, purge=arguments.purge)
    return Outcome(str(receipt), receipt, DONE if receipt.done else PENDING)


def track(arguments: Namespace) -> Outcome:
    upkeep.track_copy(arguments.checkpoint, arguments.name, arguments.ledger)
    text = f"Tracking {arguments.name!r}. A request that touches this model stays pending until you untrack it."
    return Outcome(text, {"tracked": arguments.name})


def untrack(arguments: Namespace) -> Outcome:
    names = upkeep.untrack_copy(arguments.name, arguments.project, arguments.ledger)
    lines = [f"No longer tracking {name}" for name in names]
    return Outcome("\n".join([*lines, "`torch-unlearn apply` finishes what waited for that."]), {"untracked": names})


def forget(arguments: Namespace) -> Outcome:
    opened, names = Opened.anything(arguments.checkpoint, arguments.ledger), read_names(arguments)
    # A request is recorded even if its code cannot be imported.
    build = (lambda: builders.from_function(arguments.build)()) if arguments.build else _build(arguments)
    receipt = send(opened, names, build, Means(arguments.purge, arguments.dry_run))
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
    unseen = dict.fromkeys(path for one in found for path in one["unseen"])
    lines = [f"NOT SEEN, and may hold them: {path}" for path in unseen]
    for one in found:
        lines.append(f"{one['kind'].capitalize()} {one['name']!r}: {_STATES[one['state']]}")
        if one["unverified"]:
            lines.append("  UNVERIFIED: no example of theirs was ever found. A mistyped name looks the same.")
        lines += [f"  {_request_line(request)}" for request in one["requests"]]
        lines += map(_fate_line, one["files"])
        lines += [f"  Held now by {path}" for path in one["held_by"]]
    code = PENDING if unseen or any(one["state"] == "pending" for one in found) else DONE
    return Outcome("\n".join(lines + _search_lines(found[0]["search"])), found, code)


def _fate_line(file: dict[str, Any]) -> str:
    return f"  Held by {file['path']}: {file['became']} {file['time'] or ''}".rstrip()


def _request_line(request: dict[str, Any]) -> str:
    references = request.get("references") or list(filter(None, [request["reference"]]))
    state = ("done" if request["done"] else "PENDING") + ", reference " * bool(references) + some(references)
    return f"#{request['request']} {request['time']} {request['action']} {state}"


def _search_lines(search: dict[str, Any]) -> list[str]:
    lines = [f"Searched {search['files']:,} files at {search['time']}, in {', '.join(search['folders'])}"]
    lines += [f"Left out {', '.join(search['skipped'])}"] if search["skipped"] else []
    return [*lines, f"A search cannot see {search['not_seen']}."]


def _status_of_tickets(arguments: Namespace) -> Outcome:
    if arguments.ids or arguments.subjects:
        raise UnlearningError("Ask about tickets or about names, and not about both at once.")
    tickets, search = ticket_status(arguments.checkpoint, arguments.reference, arguments.ledger)
    lines = [f"NOT SEEN, and may hold them: {path}" for path in search["unreadable"]]
    for ticket in tickets:
        state = "OVERDUE" if ticket.is_overdue else ticket.state.upper()
        lines.append(
            f"Ticket {ticket.reference!r}: {state}. It names {ticket.subjects} subject(s) and {ticket.ids} id(s)."
        )
        lines.append(
            f"  Recorded {ticket.recorded}, due {ticket.due}" + f", finished {ticket.finished}" * bool(ticket.finished)
        )
        if ticket.unverified:
            lines.append(
                f"  UNVERIFIED: no example of {ticket.unverified} was ever found. A mistyped name looks the same."
            )
        lines += [*map(_fate_line, ticket.files), *(f"  {reason}" for reason in ticket.waits_for)]
    code = PENDING if search["unreadable"] or any(ticket.state == "pending" for ticket in tickets) else DONE
    return Outcome("\n".join(lines + _search_lines(search)), [plain(one) | {"search": search} for one in tickets], code)


def report(arguments: Namespace) -> Outcome:
    tickets = write_report(arguments.checkpoint, arguments.output, arguments.reference, arguments.ledger)
    waiting, overdue = sum(one.state == "pending" for one in tickets), sum(one.is_overdue for one in tickets)
    text = f"Wrote {arguments.output}: {len(tickets):,} ticket(s), {waiting:,} open, {overdue:,} overdue."
    return Outcome(text, {"path": arguments.output, "tickets": tickets})


def status(arguments: Namespace) -> Outcome:
    if arguments.reference:
        return _status_of_tickets(arguments)
    if arguments.ids or arguments.subjects:
        return _status_of_names(arguments)
    place = arguments.checkpoint
    if not is_server(place) and (path := disk.locate(place)).is_file() and read_any(path).kind == EXPORT:
        found = export_status(place, ledger=arguments.ledger)
        text = f"{found['state'].upper()}: {found['path']}\n{found['advice']}"
        return Outcome(text, found, DONE if found["may_be_served"] else PENDING)
    datasets = read_status(place, arguments.ledger)
    holding = [file for dataset in datasets for file in dataset["files"] if file["may_hold_erased"]]
    unseen = [file["path"] for file in holding if file["state"] in ("missing", "unseen")]
    unseen += datasets[0]["search"]["unreadable"]
    lines, is_pending = [f"NOT SEEN, and may hold an erased example: {path}" for path in unseen], False
    for dataset in datasets:
        requests = dataset["requests"]
        pending = [request for request in requests if not request["done"]]
        lines.append(f"Dataset {dataset['dataset']!r}, ledger {dataset['ledger']}")
        for file in dataset["files"]:
            lines.append(f"  {file['state']}: {file['path']}")
            lines += [f"    {text}" for text in (file["capacity"], file.get("mend")) if text]
        lines.append(f"  {len(requests):,} request(s), {len(pending):,} pending")
        for request in [request for request in requests[:-10] if not request["done"]] + requests[-10:]:
            counts = ", ".join(
                f"{count:,} {name}" for name, count in request.items() if name != "request" and isinstance(count, int)
            )
            lines.append(f"    {_request_line(request)}: {counts}".removesuffix(": "))
        is_pending |= bool(pending)
    code = PENDING if is_pending or holding or unseen else DONE
    return Outcome("\n".join(lines + _search_lines(datasets[0]["search"])), datasets, code)


def verify(arguments: Namespace) -> Outcome:
    from torch_unlearn.checkpoint.derived import verify_checkpoint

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
    opened, names = Opened.anything(arguments.checkpoint, arguments.ledger), read_names(arguments)
    number = recording.readmit(opened.ledger, opened.header.record, (), names)
    return Outcome(f"Readmitted, as entry #{number}. The next fit or reselection may use them.", {"request": number})


def recover(arguments: Namespace) -> Outcome:
    path = upkeep.recover_ledger(arguments.checkpoint, ledger=arguments.ledger)
    advice = "It does not know the requests that were lost: send them again before the next fit or reselection."
    return Outcome(f"The files now answer to {path}. {advice}", {"ledger": str(path)})


def export(arguments: Namespace) -> Outcome:
    from torch_unlearn.checkpoint.derived import export_checkpoint

    path = export_checkpoint(arguments.checkpoint, arguments.output, _build(arguments), ledger=arguments.ledger)
    return Outcome(f"Wrote {path}", {"path": str(path)})


def core(arguments: Namespace) -> Outcome:
    build, path = _build(arguments), arguments.checkpoint
    if arguments.lost and build is None:
        raise UnlearningError("--lost compares the core with the dataset. Pass the run's --config or --build.")
    examples = core_examples(path, build, ledger=arguments.ledger)
    if arguments.lost:
        examples = [example for example in examples if example["state"] in ("missing", "changed")]
    return Outcome("\n".join(str(example["id"]) for example in examples), examples, is_data=True)


def audit(arguments: Namespace) -> Outcome:
    from torch_unlearn.audit.report import audit_checkpoint

    build = _build(arguments)
    assert build is not None
    options = {name: getattr(arguments, name) for name in ("references", "ledger", "rounds", "seed")}
    report = audit_checkpoint(arguments.checkpoint, build, arguments.output, **options)
    code = DIFFERENT if report["verification"]["result"] is False else DONE
    return Outcome(f"{report['conclusion']['headline']}\nWrote {arguments.output} and its JSON.", report, code)


MODEL, CONFIG = "model.ckpt", "config.yaml"
_NAMES = ("ids", "subjects", "val_ids", "val_subjects", "test_ids", "test_subjects", "classes")


def _names(section: Any) -> list[str]:
    """The entries of a config's section that list ids, subjects or classes."""
    return [name for name in _NAMES if section and isinstance(section.get(name), list | dict)]


def fit_config(config: str, overrides: list[str]) -> dict[str, Any]:
    """Train, save the final model and the whole config side by side, and test. Only the first rank reports."""
    from torch_unlearn.lightning.outputs import without_passwords

    cli = parse_config(config, overrides)
    trainer, data = cli.trainer, cli.datamodule
    if names := _names(cli.config.data.get("init_args")) + _names(cli.config.data.get("dict_kwargs")):
        raise UnlearningError(
            f"The config lists {names} under a class_path, where erased names could not be taken out of its saved "
            "copy. Give the name of the dataset's column or attribute instead."
        )
    folder = as_path(trainer.log_dir or ".") if trainer.world_size == 1 else None
    if folder is not None and (folder / MODEL).exists():
        raise UnlearningError(f"{folder / MODEL} is from an earlier run. Remove it, or set --trainer.default_root_dir.")
    if folder is not None:
        documents.refuse_foreign(folder / CONFIG)
    trainer.fit(cli.model, data)
    folder = folder or as_path(trainer.log_dir or ".")
    trainer.save_checkpoint(str(folder / MODEL), weights_only=False)
    if (ledger := data.sets.found_ledger) is not None:
        has_names = bool(_names(cli.config.data))
        text = documents.CONFIG_TITLE + cli.parser.dump(without_passwords(cli.config), skip_none=False)
        documents.write_document(ledger, disk.locate(folder / CONFIG), text, data.run.record, has_names)
        with ledger.lock():
            redact(ledger, [data.run.record], is_dry=False)
    tested = trainer.test(cli.model, data, verbose=False) if data.sets.test_dataset is not None else []
    scores = {name: value for of_loader in tested for name, value in of_loader.items()}
    result = {"checkpoint": str(folder / MODEL), "config": str(folder / CONFIG)}
    sizes = {"examples": len(data.train_dataset), "core": len(data.queried_ids)}
    if data.sets.source.dataset_ids.subjects is not None:
        sizes |= {"subjects": len(data.sets.source.dataset_ids.owned), "core_subjects": len(data.queried_subjects)}
    return result | sizes | {name: round(value, 4) for name, value in scores.items()} if trainer.is_global_zero else {}


def _core_names(arguments: Namespace) -> set[Id]:
    record = Opened.anything(arguments.checkpoint, arguments.ledger).header.record
    parts = (record.manifest, record.validation) if record else ()
    return {name for part in parts for name in (*part.ids, *(part.subjects or ()))}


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


def read_names(arguments: Namespace) -> Names:
    """The `ids`, `indices`, `subjects` and `reference` of a request."""
    names: dict[str, Any] = {kind: list(getattr(arguments, kind)) for kind in ("ids", "indices", "subjects")}
    for values in names.values():
        _refuse_slips(values, arguments)
    if not arguments.file and (arguments.column or arguments.kind):
        raise UnlearningError("--column and --kind describe a file. Pass it with --file.")
    references: dict[str, str] = {}
    for file in arguments.file:
        listed = read_request(Path(file), arguments.column, arguments.kind)
        names[listed.kind] += listed.values
        references |= {value: text for value, text in zip(listed.values, listed.references, strict=True) if text}
        if listed.title:
            _skip_title(listed.title, file, arguments)
    common = getattr(arguments, "reference", None)
    if not references:
        return Names(**names, reference=common)
    each = {value: references.get(value, common) for values in names.values() for value in values}
    return Names(**names, reference=each)


def _skip_title(title: list[str], file: str, arguments: Namespace) -> None:
    known = Lookalikes(_core_names(arguments))
    if any(known.match(line) is not None for line in title):
        raise UnlearningError(f"{some(title)} in {file} looks like a title, but is in the core. Add a header line.")
    print(f"Skipped as the title of {file}: {some(title)}")
