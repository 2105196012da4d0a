"""Tickets, which are the names that share a reference: their state, their due dates, and a page that shows them."""

import calendar
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass, field
from datetime import date, timedelta
from functools import cache
from pathlib import Path
from typing import Any

from torch_unlearn.checkpoint.opened import Opened
from torch_unlearn.checkpoint.status import look
from torch_unlearn.core.subjects import ERASED
from torch_unlearn.errors import UnlearningError, some
from torch_unlearn.files import disk, documents
from torch_unlearn.files.search import Search
from torch_unlearn.ledger import index
from torch_unlearn.ledger.ledger import Ledger, Name
from torch_unlearn.places import PathLike, relative
from torch_unlearn.requests.evidence import fates_of, stale_files
from torch_unlearn.requests.plan import Plan
from torch_unlearn.requests.request import runs_of_words

# A page has every open ticket, and this many of the latest others.
MOST_CLOSED = 2000


@dataclass
class Ticket:
    """One reference or, where a request had none, that request.

    Attributes:
        state: "pending", "done" or "readmitted".
        unverified: How many of its names no example was ever found of.
        models: The folders of the runs that held any of them.
        files: The files that held them, with what became of each.
        waits_for: What keeps it pending.
    """

    reference: str
    requests: list[int]
    subjects: int
    ids: int
    recorded: str
    due: str
    state: str
    finished: str | None
    unverified: int
    models: list[str] = field(default_factory=list)
    files: list[dict[str, Any]] = field(default_factory=list)
    waits_for: list[str] = field(default_factory=list)

    @property
    def is_overdue(self) -> bool:
        return self.state == "pending" and self.due < date.today().isoformat()


def due_date(recorded: date, days: int | None) -> date:
    """So many days later or, by default, the same day of the next month, as far as that has it."""
    if days is not None:
        return recorded + timedelta(days)
    year, month = recorded.year + recorded.month // 12, recorded.month % 12 + 1
    return date(year, month, min(recorded.day, calendar.monthrange(year, month)[1]))


def _reference(name: Name) -> str:
    return name.reference or f"#{name.request}"


def _names(ledger: Ledger, plan: Plan, wanted: list[str]) -> tuple[list[Name], int]:
    """The names of the wanted tickets, or of those that a page shows, and the number of all tickets."""
    pairs = ledger.tickets()
    every = list(dict.fromkeys(text or f"#{number}" for number, text in reversed(pairs)))
    if wanted:
        folded = {text.strip().casefold() for text in wanted}
        chosen = {text for text in every if text.strip().casefold() in folded}
        if unknown := folded - {text.strip().casefold() for text in chosen}:
            listed = [text for text in wanted if text.strip().casefold() in unknown]
            raise UnlearningError(f"No request in {ledger.path} has the reference {some(listed)}. Check the spelling.")
    else:
        open_ = {number for number, *_ in ledger.pending()}
        open_.update(number for step in plan.steps if step.verdict for number in step.verdict.requests)
        chosen = {*every[:MOST_CLOSED], *(text or f"#{number}" for number, text in pairs if number in open_)}
    requests = {number for number, text in pairs if (text or f"#{number}") in chosen}
    return [name for name in ledger.names("request", sorted(requests)) if _reference(name) in chosen], len(every)


def _tickets(found: Search, plan: Plan, names: list[Name]) -> list[Ticket]:
    ledger, numbers, grouped = found.ledger, [name.number for name in names], defaultdict(list)
    for name in names:
        grouped[_reference(name)].append(name)
    requests = {request["request"]: request for request in ledger.requests({name.request for name in names})}
    fates, stale = fates_of(ledger, numbers), stale_files(plan.steps, numbers)
    contents = {(one.name, bool(one.content)) for _, one in ledger.erased_examples(name=numbers)}
    reasons = {
        step.file: step.reason or f"{step.file} is to be updated by `torch-unlearn apply`." for step in plan.steps
    }
    runs, folder = {str(file): file.run for file in index.ever_tracked(ledger)}, cache(found.folder)

    def of(reference: str, own: list[Name]) -> Ticket:
        in_force, sent = [name for name in own if not name.readmitted], sorted({name.request for name in own})
        holding = list(dict.fromkeys(file for name in in_force for file in stale[name.number]))
        files = {fate["path"]: fate for name in own for fate in fates[name.number]}
        files |= {str(file): {"path": str(file), "became": "pending", "time": None} for file in holding}
        # A request that has touched no core was done when it was recorded, whatever cannot be read now.
        is_open = not all(requests[name.request]["done"] for name in in_force)
        waits_for = [reasons[file] for file in holding] + (list(found.unreadable.values()) if is_open else [])
        if not waits_for and any(fate["became"] == "pending" for fate in files.values()) and in_force:
            waits_for = ["Its files have changed since they were last looked at. Run: torch-unlearn apply"]
        state, recorded = "pending" if waits_for else "done" if in_force else "readmitted", requests[sent[0]]["time"]
        times = [requests[sent[-1]]["time"], *(fate["time"] or "" for fate in files.values())]
        is_met = (
            (name.number, True) in contents
            or fates[name.number]
            or stale[name.number]
            or (name.kind == "subject" and (name.number, False) in contents)
            for name in in_force
        )
        return Ticket(
            reference=reference,
            requests=sent,
            subjects=len({name.digest for name in own if name.kind == "subject"}),
            ids=len({name.digest for name in own if name.kind == "id"}),
            recorded=recorded,
            due=due_date(date.fromisoformat(recorded[:10]), found.settings.due_days).isoformat(),
            state=state,
            finished=max(times) if state == "done" else None,
            unverified=sum(not met for met in is_met),
            models=sorted({str(folder(runs[path])) for path in files if path in runs}),
            files=list(files.values()),
            waits_for=list(dict.fromkeys(waits_for)),
        )

    tickets = [of(reference, own) for reference, own in grouped.items()]
    # The open ones by their due dates, which puts the overdue first, and then the others from the latest.
    waiting = sorted((one for one in tickets if one.state == "pending"), key=lambda one: (one.due, one.requests))
    return waiting + sorted((one for one in tickets if one.state != "pending"), key=lambda one: -one.requests[-1])


def ticket_status(
    path: PathLike, references: list[str], ledger: PathLike | None
) -> tuple[list[Ticket], dict[str, Any]]:
    """Some tickets, and what was searched."""
    found, plan = look(Opened.anything(path, ledger))
    return _tickets(found, plan, _names(found.ledger, plan, references)[0]), found.account()


def write_report(path: PathLike, output: PathLike, references: list[str], ledger: PathLike | None) -> list[Ticket]:
    """Write one page with the project's tickets, or with some of them, and return those."""
    from jinja2 import Environment, PackageLoader, StrictUndefined

    documents.refuse_foreign(page := disk.locate(output))
    found, plan = look(opened := Opened.anything(path, ledger))
    names, count = _names(found.ledger, plan, references)
    tickets, home = _tickets(found, plan, names), found.settings.folder or opened.path
    environment = Environment(
        loader=PackageLoader("torch_unlearn.checkpoint"), autoescape=True, undefined=StrictUndefined
    )
    environment.filters.update(shown=_without_erased(found.ledger, home))
    values = {"tickets": tickets, "left_out": 0 if references else count - len(tickets), "search": found.account()}
    documents.write_text(page, environment.get_template("tickets.html").render(values))
    return tickets


def _without_erased(ledger: Ledger, home: Path) -> Callable[[str], str]:
    """What shortens the paths in a text, and takes out any erased name that a reference or a file's name has."""

    @cache
    def clean(text: str) -> str:
        words = [run for run in set(runs_of_words(text)) if len(run) > 2 and run[0].isalnum() and run[-1].isalnum()]
        words = sorted((word for word in words if not word.isdigit()), key=len, reverse=True)
        digests = ledger.digest_subjects(words)
        erased = {name.digest for name in ledger.names("digest", digests) if not name.readmitted}
        for word in (word for word, digest in zip(words, digests.tolist(), strict=True) if digest in erased):
            text = text.replace(word, ERASED)
        return text

    def shown(text: str) -> str:
        short = text.replace(f"{home}/", "") if text != str(home) else relative(home, home.parent)
        return "/".join(map(clean, short.split("/")))

    return shown
