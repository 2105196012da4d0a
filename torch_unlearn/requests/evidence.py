"""What the ledger and the files say of some people or examples. Its cost grows with their number, and no faster."""

from collections import defaultdict
from collections.abc import Sequence
from typing import Any

from torch_unlearn.core.ids import Id
from torch_unlearn.files import tracking
from torch_unlearn.files.record import RunRecord
from torch_unlearn.files.search import Search
from torch_unlearn.ledger import cores, index
from torch_unlearn.ledger.erased import Ids, compare
from torch_unlearn.ledger.index import File
from torch_unlearn.ledger.ledger import Digests, Ledger, Name
from torch_unlearn.places import joined
from torch_unlearn.requests.plan import Plan, Step
from torch_unlearn.requests.recording import of_run


def evidence(
    found: Search, plan: Plan, record: RunRecord | None, kind: str, given: Sequence[Id]
) -> list[dict[str, Any]]:
    """The evidence for some ids or subjects. With a `record`, ids are that run's."""
    ledger, account = found.ledger, found.account()
    digests = ledger.digest(given, "id") if kind == "id" else ledger.digest_subjects(given)
    names = _names(ledger, record, kind, digests)
    numbers = [name.number for listed in names.values() for name in listed]
    entries = {
        number for listed in names.values() for name in listed for number in (name.request, name.readmitted or 0)
    }
    requests = {request["request"]: request for request in ledger.requests(entries)}
    has_examples = {one.name for _, one in ledger.erased_examples(name=numbers) if one.content or kind == "subject"}
    steps = (*plan.steps, *plan.missing)
    fates, pending = fates_of(ledger, numbers), stale_files(steps, numbers)
    in_use = _in_use(ledger, [step.file for step in steps], record, kind, digests)
    missing, unseen = set(found.missing), {*found.missing, *found.unseen}

    def of(name: Id, digest: int) -> dict[str, Any]:
        listed = names.get(digest, [])
        in_force = [one.number for one in listed if not one.readmitted]
        stale = [file for number in in_force for file in pending[number]]
        holding = list(dict.fromkeys(stale + in_use[digest]))
        if set(stale) - missing:
            state = "pending"
        elif listed and not in_force:
            state = "readmitted"
        else:
            state = "in use" if set(holding) - missing else "erased" if listed else "in use" if holding else "unknown"
        references: dict[int, str | None] = {number: None for one in listed if (number := one.readmitted)}
        references |= {one.request: one.reference for one in listed}
        held_before = {fate["path"]: fate for one in listed for fate in fates[one.number]}
        return {
            "kind": kind,
            "name": name,
            "state": state,
            "requests": [
                {field: requests[number][field] for field in ("request", "action", "time", "done")}
                | {"reference": text}
                for number, text in sorted(references.items())
            ],
            "unverified": bool(in_force) and has_examples.isdisjoint(in_force) and not held_before,
            "files": list(held_before.values()),
            "held_by": list(dict.fromkeys(str(file) for file in holding if file not in missing)),
            "unseen": [*(str(file) for file in holding if file in unseen), *account["unreadable"]],
            "search": account,
        }

    return [of(name, digest) for name, digest in zip(given, digests.tolist(), strict=True)]


def fates_of(ledger: Ledger, numbers: list[int]) -> dict[int, list[dict[str, Any]]]:
    """For each name's number, the files that have held it, and what became of each."""
    fates = defaultdict(list)
    for number, path, became, time in index.holders(ledger, numbers):
        shown = path.removeprefix(f"{index.DECLARED}:")
        shown = str(joined(ledger.path.parent, path)) if shown == path else shown
        fates[number].append({"path": shown, "became": became or "pending", "time": time})
    return fates


def stale_files(steps: Sequence[Step], numbers: list[int]) -> dict[int, list[File]]:
    """For each name's number, the files that hold it now, or may."""
    files = defaultdict(list)
    for step in steps:
        for number in step.verdict.names if step.verdict else numbers:
            files[number].append(step.file)
    return files


def _names(ledger: Ledger, record: RunRecord | None, kind: str, digests: Digests) -> dict[int, list[Name]]:
    """For each digest, the names in requests that led to it: its own and, for an id, its owner's."""
    pairs = {(name.digest, name.number) for name in ledger.names("digest", digests)}
    pairs |= (
        {(example.id, example.name) for _, example in ledger.erased_examples(id=digests)} if kind == "id" else set()
    )
    found = of_run(ledger, record, ledger.names("number", [number for _, number in pairs]))
    by_number, names = {name.number: name for name in found}, defaultdict[int, list[Name]](list)
    for digest, number in sorted(pairs):
        names[digest] += [by_number[number]] if number in by_number else []
    return names


def _in_use(
    ledger: Ledger, files: list[File], record: RunRecord | None, kind: str, digests: Digests
) -> dict[int, list[File]]:
    """For each digest, the files whose core has it."""
    own = tracking.table_of(ledger, record) if record and kind == "id" else None
    wanted = set(digests.tolist())
    by_core, holding = defaultdict(list), defaultdict[int, list[File]](list)
    for file in files:
        by_core[file.core].append(file)
    for core, alike in by_core.items():
        if (table := cores.of_core(ledger, core)) is None:
            continue
        shared = wanted.intersection(table.rows[:, cores.ID if kind == "id" else cores.SUBJECT].tolist())
        if shared and (own is None or compare(ledger, table.dataset.key, own) is Ids.SAME):
            for digest in shared:
                holding[digest] += alike
    return holding
