"""The command line: its arguments, and what it prints. Nothing heavy is imported before the arguments are parsed."""

import argparse
import dataclasses
import importlib
import io
import json
import signal
import sys
import traceback
from collections.abc import Sequence
from contextlib import AbstractContextManager, redirect_stdout
from dataclasses import dataclass
from typing import Any

from torch_unlearn.errors import PendingError, UnlearningError

DONE, DIFFERENT, REFUSED, PENDING, FAILED = 0, 1, 2, 3, 4


@dataclass(frozen=True)
class Outcome:
    text: str
    value: Any
    code: int = 0
    is_data: bool = False

    def show(self, as_json: bool) -> int:
        if as_json:
            print(json.dumps(self.value, indent=2, default=plain))
        elif self.is_data:
            # A list of ids is read back as UTF-8, whatever the terminal's encoding is.
            if isinstance(sys.stdout, io.TextIOWrapper):
                sys.stdout.reconfigure(encoding="utf-8", errors="surrogateescape")
            print(self.text, end="\n" * bool(self.text))
        elif self.text:
            print(self.text.encode(encoding := sys.stdout.encoding or "utf-8", "backslashreplace").decode(encoding))
        return self.code


def plain(value: Any) -> Any:
    """A dataclass as its fields and properties."""
    properties = [name for name, member in vars(type(value)).items() if isinstance(member, property)]
    return {name: getattr(value, name) for name in (*(field.name for field in dataclasses.fields(value)), *properties)}


def aside() -> AbstractContextManager[Any]:
    """Send progress bars and the user's own prints to standard error."""
    return redirect_stdout(sys.stderr)


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="torch-unlearn",
        description="Train on a small core of the data, and erase examples from it exactly.",
        epilog="Exit codes: 0 done, 1 verification found a difference, 2 refused and nothing changed, "
        "3 accepted but pending, 4 an unexpected failure, 130 interrupted, 143 terminated.",
    )
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")

    def command(name: str, summary: str, target: str | None = "the checkpoint") -> argparse.ArgumentParser:
        sub = commands.add_parser(
            name, help=summary, description=summary[0].upper() + summary[1:] + ".", allow_abbrev=False
        )
        if target:
            sub.add_argument("checkpoint", help=target)
            sub.add_argument("--ledger", help="the ledger, if it has moved apart from the checkpoint")
        sub.add_argument("--json", action="store_true", help="print one JSON value, for scripts")
        return sub

    def with_run(sub: argparse.ArgumentParser, required: bool = False) -> argparse.ArgumentParser:
        group = sub.add_mutually_exclusive_group(required=required)
        group.add_argument("--config", help="the config.yaml that `fit` saved for the run")
        group.add_argument("--build", metavar="FILE.py:FUNCTION", help="a function that returns (trainer, model, data)")
        return sub

    def in_project(sub: argparse.ArgumentParser) -> argparse.ArgumentParser:
        sub.add_argument("project", nargs="?", default=".", help="the project's folder (default: this one)")
        sub.add_argument("--ledger", help="the ledger, if it is neither pinned nor in the project")
        return sub

    def with_request(sub: argparse.ArgumentParser) -> argparse.ArgumentParser:
        for kind in ("ids", "indices", "subjects"):
            sub.add_argument(f"--{kind}", nargs="+", action="extend", default=[], help=f"{kind}, separated by spaces")
        sub.add_argument("--file", action="append", default=[], help="one value a line, or a CSV file with a header")
        sub.add_argument("--column", help="the file's column to read (default: id, index or subject)")
        sub.add_argument(
            "--kind", choices=("ids", "indices", "subjects"), help="what the file lists, if no header says"
        )
        return sub

    command("demo", "train on digits, erase two people and check the result", None)
    fit = command("fit", "train from a config; further options, such as --trainer.max_epochs=3, override it", None)
    fit.add_argument("--config", required=True, help="a LightningCLI file, such as those in configs/")
    plan = with_run(command("plan", "compare budgets by accuracy and cost, and store nothing", None), required=True)
    plan.add_argument("--plot", help="also write a plot, as a .png, .svg or .pdf file")
    init = in_project(command("init", "make the project's ledger, and pin it in pyproject.toml", None))
    init.add_argument("--from", dest="source", metavar="FILE", help="an SQLite ledger to move to a postgresql:// one")
    anything = "the project's folder, or a checkpoint"
    forget = with_run(with_request(command("forget", "record a request, and do what can be done at once", anything)))
    forget.add_argument("--dry-run", action="store_true", help="say what would happen, and change nothing")
    forget.add_argument("--reference", help="your ticket's number; a file's column named reference takes precedence")
    apply = in_project(command("apply", "finish all that is pending, with one retraining a run", None))
    for sub in (forget, apply):
        sub.add_argument("--purge", action="store_true", help="delete the stale files that cannot be updated")
    track = command("track", "declare a copy that lies out of reach", "the checkpoint or export that was copied")
    track.add_argument("name", help="what you call the copy, such as registry:churn/3")
    untrack = command("untrack", "say that a declared copy, or a missing file, is gone", None)
    untrack.add_argument("name", help="the copy's name, or the path of a missing file or of its folder")
    in_project(untrack)
    status = command(
        "status", "show files and requests, or the evidence for a person or a ticket", "a file or folder of the project"
    )
    for kind in ("ids", "subjects"):
        status.add_argument(f"--{kind}", nargs="+", action="extend", default=[], help=f"{kind} to give evidence for")
    report = command("report", "write a page with every ticket's state, due date and evidence", anything)
    report.add_argument("output", nargs="?", default="requests.html", help="the page (default: requests.html)")
    for sub in (status, report):
        sub.add_argument("--reference", nargs="+", action="extend", default=[], help="tickets to give evidence for")
    command("recover", "go on after the ledger was lost, or replaced by an older backup")
    with_run(command("verify", "fit again on the core, and compare every tensor"))
    with_run(command("extend", "add the training set of the config to the core, and train once"), required=True)
    reselect = with_run(command("reselect", "select a new core from the surviving data, and train anew"), required=True)
    reselect.add_argument("--drop-missing", action="store_true", help="go on even if the data lacks core examples")
    with_request(command("readmit", "undo a mistaken erasure, on the record", anything))
    export = with_run(command("export", "write the model without its core, for serving"))
    export.add_argument("output", help="a .safetensors file or, with --config or --build, a .onnx or .pt2 file")
    core = with_run(command("core", "list the examples that a network needs in order to forget, one id a line"))
    core.add_argument("--lost", action="store_true", help="only those that are gone or changed; needs the run")
    audit = with_run(command("audit", "write a report on what was forgotten and what it cost"), required=True)
    audit.add_argument("--output", default="audit.html", help="the page; its JSON goes beside it (default: audit.html)")
    audit.add_argument("--references", type=int, default=8, help="reference models for the attack (default: 8)")
    audit.add_argument("--rounds", type=int, help="repeats of the attack (default: 3 for a LinearProbe, else 1)")
    audit.add_argument("--seed", type=int, default=0, help="seeds the simulated requests (default: 0)")
    return parser


def main(argv: Sequence[str] | None = None) -> int:
    parser = _parser()
    arguments, overrides = parser.parse_known_args(argv)
    if overrides and not getattr(arguments, "config", None):
        parser.error(f"unrecognized arguments: {' '.join(overrides)}")
    arguments.overrides, is_pending = overrides, False
    try:
        with aside():
            outcome = getattr(importlib.import_module("torch_unlearn.cli.commands"), arguments.command)(arguments)
    except (UnlearningError, OSError) as error:
        is_pending = isinstance(error, PendingError)
        print(f"{'Pending' if is_pending else 'Refused'}: {error}", file=sys.stderr)
        said = {"status": "pending" if is_pending else "refused", "error": str(error)}
        outcome = Outcome("", said, PENDING if is_pending else REFUSED)
    except (KeyboardInterrupt, SystemExit) as stop:
        # Lightning ends with code 0 on SIGTERM and 1 on Ctrl-C, and the user's own code may end with anything.
        print("Stopped before the end. `torch-unlearn status` says whether a request is pending.", file=sys.stderr)
        is_interrupt = isinstance(stop, KeyboardInterrupt) or isinstance(stop.__context__, KeyboardInterrupt)
        return 128 + (signal.SIGINT if is_interrupt else signal.SIGTERM)
    except Exception:
        # Python's own exit code for this is 1, which here means that verification found a difference.
        traceback.print_exc()
        return FAILED
    if _is_later_rank():
        # The first rank reports. Lightning would kill it at once if another one ended with an error code.
        return PENDING if is_pending else DONE
    return int(outcome.show(arguments.json))


def _is_later_rank() -> bool:
    distributed = sys.modules.get("torch.distributed")
    return bool(distributed and distributed.is_available() and distributed.is_initialized() and distributed.get_rank())
