"""What comes of a plan: the receipt, documents without erased names, and the ledger's account of what is done."""

import contextlib
from collections.abc import Iterable, Iterator, Sequence
from functools import cache, partial
from pathlib import Path

from torch_unlearn.core.ids import Id
from torch_unlearn.core.receipt import Capacity, Receipt
from torch_unlearn.errors import UnlearningError
from torch_unlearn.files import documents, tracking
from torch_unlearn.files.headers import read_any
from torch_unlearn.files.record import RunRecord
from torch_unlearn.files.search import Search
from torch_unlearn.ledger import cores, index
from torch_unlearn.ledger.erased import Hit, Ids, compare
from torch_unlearn.ledger.ledger import Ledger, clock
from torch_unlearn.places import is_remote, joined
from torch_unlearn.requests.plan import Action, Plan, Step
from torch_unlearn.requests.recording import Recorded


def records_of(steps: Iterable[Step]) -> Iterator[RunRecord]:
    """The record of one checkpoint for each core, as it is on the disk now."""
    for path in {step.file.core: step.file.path for step in steps if step.file.is_checkpoint}.values():
        with contextlib.suppress(UnlearningError):
            yield from filter(None, [read_any(path).record])


def first_receipt(ledger: Ledger, recorded: Recorded, record: RunRecord | None, plans: Sequence[Plan]) -> Receipt:
    """What a request has found in the models. Ids are listed as its own run has them or, without one, as each has."""
    number = recorded.number
    steps = [step for plan in plans for step in (*plan.steps, *plan.missing) if number and step.concerns(number)]
    others = {step.file.core: step.verdict.hits for step in steps if step.verdict}
    hits: list[Hit] = []
    ids: list[Id] = []
    capacity = None
    for one in [record] if record else records_of(steps):
        verdict = tracking.verdict_of(ledger, one)
        own = [hit for hit in verdict.hits if hit.request == number]
        capacity = Capacity(int((~verdict.erased[: len(one.manifest.ids)]).sum()), one.selected) if record else None
        listed = one.manifest.ids + one.validation.ids
        ids += [listed[place] for place in sorted({hit.place for hit in own})]
        hits += own
        others.pop(one.core_key, None)
    elsewhere = [hit for found in others.values() for hit in found if hit.request == number]
    receipt = recorded.receipt(hits + elsewhere, ids, {hit.content for hit in elsewhere})
    receipt.capacity = capacity
    return receipt


def add_files(receipt: Receipt, plan: Plan, found: Search) -> None:
    """Say in a receipt what a plan does to the files."""
    replaced = [step.file.path for step in plan.having(Action.UPDATE)]
    deleted = [step.file.path for step in plan.having(Action.DELETE)]
    for step in plan.having(Action.DELETE):
        links = [link for link, target in found.walk.links.items() if target == step.file.path]
        (replaced if step.source else deleted).extend(links)
    receipt.replaced = sorted({*receipt.replaced, *map(str, replaced)})
    receipt.deleted = sorted(set(map(str, deleted)))
    receipt.retrained |= bool(receipt.replaced)
    receipt.skipped = [str(step.file) for step in plan.missing if step.concerns(receipt.request)]
    reasons = [step.reason for step in plan.steps if step.reason and step.blocks(receipt.request)]
    remedy = "It may hold an erased example. Make it readable, delete it, or name it under `skip` in pyproject.toml."
    for place, cause in found.unreadable.items() if found.ledger.has_erasures() else ():
        # What lies afar is most likely down for a while.
        reasons.append(cause if place in found.stores.denied or is_remote(place) else f"{cause} {remedy}")
    if receipt.failure and not any(receipt.failure in reason for reason in reasons):
        reasons.append(f"The model was not retrained. {receipt.failure}")
    receipt.pending = list(dict.fromkeys([*receipt.pending, *reasons]))
    receipt.later = sum(number > plan.until for number, *_ in found.ledger.pending())


def _held(ledger: Ledger, steps: Iterable[Step]) -> set[tuple[int, str]]:
    """Each erased name with each file that holds it."""
    paths = ((index.stored_name(ledger, step.file), step.verdict) for step in steps if step.file.signature)
    return {(hit.name, path) for path, verdict in paths if verdict for hit in verdict.hits}


def note_holders(ledger: Ledger, plan: Plan) -> None:
    """Enter the files that hold someone, before they change."""
    waiting = index.waiting_holders(ledger).keys()
    for steps, became in ((plan.missing, "missing"), (plan.steps, None)):
        if new := sorted(_held(ledger, steps) - waiting):
            index.save_holders(ledger, [(name, path, became, None) for name, path in new])


def settle(found: Search, plan: Plan, receipt: Receipt) -> None:
    """Enter what became of the files that held someone, each at its own time, and which requests are done."""
    ledger, held = found.ledger, _held(found.ledger, plan.having(Action.KEEP))
    deleted = {index.stored_name(ledger, step.file) for step in plan.having(Action.DELETE)}

    @cache
    def written(path: str) -> str | None:
        place = joined(ledger.path.parent, path)
        return clock(place.stat().st_mtime or None) if place.exists() else None

    rows = []
    for (name, path), request in index.waiting_holders(ledger).items():
        if request > plan.until or (name, path) in held:
            continue
        if time := written(path):
            rows.append((name, path, "replaced", time))
        else:
            is_declared = path.startswith(f"{index.DECLARED}:")
            rows.append(
                (name, path, "untracked" if is_declared else "deleted" if path in deleted else "missing", clock())
            )

    stuck = [step for step in plan.steps if step.reason]
    blocked = {number for step in stuck if step.verdict for number in step.verdict.requests if step.blocks(number)}
    is_sure = not found.unreadable and all(step.verdict for step in stuck)

    def is_done(number: int, action: str, dataset: str) -> bool:
        return (
            is_sure and number not in blocked
            if action == "forget"
            else dataset.partition(":")[0] not in plan.unfinished
        )

    with ledger.transaction():
        index.save_holders(ledger, rows)
        # A receipt has asked for these to be deleted, and they are gone.
        gone = {path for _, path, became, _ in rows if became == "missing"}
        index.untrack(ledger, [step.file for step in plan.missing if index.stored_name(ledger, step.file) in gone])
        done = [row[0] for row in ledger.pending() if row[0] <= plan.until and is_done(*row)]
        ledger.mark_done(done, blocked)
        receipt.finished = None if receipt.request else done
        ledger.save_counts(receipt.request or 0, receipt.counts())


def redact(ledger: Ledger, records: Iterable[RunRecord], is_dry: bool) -> list[str]:
    """Rewrite the documents that have an erased name, or a class that one of `records` has lost. Return their paths."""
    if not (tracked := index.tracked(ledger, [index.DOCUMENT])):
        return []
    latest = sorted(records, key=lambda record: record.generation)
    classes = {record.run: record.manifest.classes for record in latest if record.manifest.classes}

    @cache
    def has_ids_of(run: str, dataset: str) -> bool:
        tables = (cores.of_dataset(ledger, own.key) for own in cores.datasets(ledger, run=run))
        return not dataset or any(compare(ledger, dataset, table) is Ids.SAME for table in tables)

    def is_erased(run: str, kind: str, name: Id) -> bool:
        if kind == "id":
            found = ledger.erased_examples(id=ledger.digest([name], "id"))
            return any(has_ids_of(run, example.dataset) for _, example in found)
        if kind == "class" and name not in classes.get(run, [name]):
            return True
        return any(not found.readmitted for found in ledger.names("digest", ledger.digest_subjects([name])))

    changed: dict[Path, str] = {}
    with ledger.connected():
        for file in tracked:
            if (text := documents.without_erased(file.path, partial(is_erased, file.run))) is not None:
                changed[file.path] = text
    for path, text in {} if is_dry else changed.items():
        documents.write_text(path, text)
    return list(map(str, changed))
