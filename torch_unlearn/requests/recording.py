"""Entering a request, or its undoing, in the ledger. It looks at no file, and waits for no lock."""

import logging
from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from itertools import compress

import numpy as np

from torch_unlearn.core.ids import Id, key
from torch_unlearn.core.receipt import Outcome, Receipt
from torch_unlearn.errors import PendingError, UnlearningError, explain, some
from torch_unlearn.files import tracking
from torch_unlearn.files.record import RunRecord
from torch_unlearn.ledger import cores, index
from torch_unlearn.ledger.cores import CONTENT, ID, SUBJECT, Dataset, Table
from torch_unlearn.ledger.erased import Hit, Ids, compare, judge, learn
from torch_unlearn.ledger.ledger import Erased, Ledger, Name
from torch_unlearn.requests.protocols import Split
from torch_unlearn.requests.request import Lookup, Names, Request, parse_request
from torch_unlearn.requests.screening import Screening


@dataclass(frozen=True)
class Recorded:
    """A request that is in the ledger. An empty one is not, and has no `number`.

    Attributes:
        first_name: The number of its first name. Those of its other ids follow, and then its subjects'.
        subjects: What was found of each subject, short of its being in a model.
        owned: The content of each example that goes with a subject, by its id.
        copies: The core examples that have an erased content under another id.
        is_checked: Whether the dataset was at hand.
        is_done: Whether there is no file to look at: no core, of any generation, holds a name or may.
    """

    request: Request = field(default_factory=Request)
    number: int | None = None
    time: str | None = None
    first_name: int = 0
    subjects: Sequence[Outcome] = ()
    owned: dict[Id, int] = field(default_factory=dict)
    copies: Sequence[Id] = ()
    is_checked: bool = False
    is_done: bool = False

    def receipt(self, hits: Collection[Hit] = (), ids: Collection[Id] = (), contents: Collection[int] = ()) -> Receipt:
        """The receipt, given the `hits` in all models, their `ids` in one, and their `contents` in the others."""
        request, held, lost = self.request, {hit.name for hit in hits}, {key(id_): id_ for id_ in ids}
        is_used = {id_: number in held for number, id_ in enumerate(request.ids.values(), self.first_name)}
        is_used |= {id_: key(id_) in lost or content in contents for id_, content in self.owned.items()}
        named = {*map(key, self.owned), *request.ids}
        is_used |= {id_: True for k, id_ in lost.items() if k not in named}
        numbered = enumerate(
            zip(request.subjects.values(), self.subjects, strict=True), self.first_name + len(request.ids)
        )
        subjects = {name: Outcome.REMOVED if number in held else found for number, (name, found) in numbered}
        unused = [id_ for id_, flag in is_used.items() if not flag]
        return Receipt(
            retrained=False,
            removed=[id_ for id_, flag in is_used.items() if flag],
            unused=unused,
            unverified=[] if self.is_checked else list(unused),
            copies=[id_ for id_ in self.copies if key(id_) not in lost],
            capacity=None,
            unverified_subjects=[name for name, found in subjects.items() if found is Outcome.UNVERIFIED],
            pending=[f"{why} It was not recorded: send it again." for why in request.doubts.values()],
            request=self.number,
            time=self.time,
            reference=request.reference,
            ids=list(request.ids.values()),
            subjects=subjects,
            refused=list(request.doubts),
        )


def record_names(ledger: Ledger, record: RunRecord | None, splits: Sequence[Split], names: Names) -> Recorded:
    """Enter a request to a run or, without a `record`, to the project. From then on it cannot be lost."""
    with ledger.connected():
        ledger.load()
        if record is not None:
            tracking.enter_core(ledger, record)
        if not (request := _parse(ledger, record, splits, names)):
            catch_up(ledger, record, splits)
            return Recorded()
        lookup = Lookup(ledger, record, splits, request)
        if doubts := lookup.doubts():
            lookup = Lookup(ledger, record, splits, request.without(doubts))
        owned = lookup.read([key(id_) for ids in lookup.owned for id_ in ids])
        with ledger.transaction():
            recorded, erased = _enter(lookup, owned)
            # One commit is enough, unless earlier names must be looked up first.
            must_read = record is not None and bool(splits) and is_behind(ledger, record.run)
            recorded = recorded if must_read else _conclude(lookup, recorded, erased)
        ledger.load()
    if must_read:
        with unfinished("The request"):
            catch_up(ledger, record, splits)
            with ledger.transaction():
                recorded = _conclude(lookup, recorded, erased)
    return recorded


@contextmanager
def unfinished(what: str, and_then: str = "") -> Iterator[None]:
    """Report a failure after the first change as what it is: not a refusal."""
    remedy = f"run `torch-unlearn apply` or send an empty request{and_then}"
    try:
        yield
    except Exception as error:
        raise PendingError(
            f"{what} is recorded but not finished. {explain(error)}\nRemove the cause, then {remedy}, to finish it."
        ) from error
    except BaseException:
        logging.getLogger(__name__).warning(f"Interrupted. {what} is pending: {remedy}, to finish it.")
        raise


def _parse(ledger: Ledger, record: RunRecord | None, splits: Sequence[Split], names: Names) -> Request:
    dataset = None if record is None else tracking.dataset_of(ledger, record)
    ids = splits[0].dataset_ids if splits else None
    request = parse_request(names, ids, bool(dataset and dataset.positional), dataset and dataset.size)
    if request.ids and dataset is not None and ids is not None and ids.positional and not dataset.positional:
        raise UnlearningError("The run has ids of its own and this dataset has none. Pass it the same `ids`.")
    return request


def _enter(lookup: Lookup, owned: dict[Id, list[Erased]]) -> tuple[Recorded, list[Erased]]:
    """Enter the names, and the examples that they are known to stand for. `owned` has those of the subjects."""
    ledger, record, request = lookup.ledger, lookup.record, lookup.request
    number, time = ledger.add_request("forget", record.selection if record else "")
    of_ids = ledger.add_names(number, "id", lookup.ids, request.references(request.ids))
    of_subjects = ledger.add_names(number, "subject", lookup.subjects, request.references(request.subjects))
    erased = _examples_of_ids(lookup, of_ids) + _examples_of_subjects(lookup, of_subjects, owned)
    ledger.add_erased(erased)
    if record is not None and lookup.splits:
        cores.mark_read(ledger, _at_hand(ledger, record, lookup.splits), number - 1, number)

    has_list = bool(lookup.splits) and lookup.splits[0].dataset_ids.subjects is not None
    stranger = Outcome.NOT_IN_DATASET if has_list else Outcome.UNVERIFIED
    subjects = [Outcome.UNUSED if is_met else stranger for is_met in lookup.is_met.tolist()]
    contents = {id_: owned[key(id_)][0].content for ids in lookup.owned for id_ in ids if key(id_) not in request.ids}
    copies = [] if record is None else _note_copies(lookup, record, erased)
    return Recorded(request, number, time, of_ids.start, subjects, contents, copies, bool(lookup.splits)), erased


def _examples_of_ids(lookup: Lookup, names: range) -> list[Erased]:
    """The examples of the request's ids, given their names' numbers. An id sent to the project is one of every run."""
    ledger, record, ids = lookup.ledger, lookup.record, lookup.request.ids
    if not ids:
        return []
    sent_to = cores.datasets(ledger) if record is None else cores.datasets(ledger, key=record.selection)
    latest, erased = {dataset.run: dataset for dataset in sent_to}.values(), []
    for name, k, id_, near in zip(names, ids, lookup.ids.tolist(), lookup.near.tolist(), strict=True):
        known = [example._replace(name=name) for example in lookup.examples.get(k, ())]
        erased += known or [Erased(name, one.key, id_, near, 0, 0, one.positional, False) for one in latest]
    return erased


def _examples_of_subjects(lookup: Lookup, names: range, owned: dict[Id, list[Erased]]) -> list[Erased]:
    """The examples of the request's subjects, in the data and in every core."""
    erased = []
    for name, ids in zip(names, lookup.owned, strict=True):
        erased += [example._replace(name=name) for id_ in ids for example in owned[key(id_)]]
    met = {(example.id, example.content) for example in erased}
    name_of = dict(zip(lookup.subjects.tolist(), names, strict=True))
    for row in cores.examples(lookup.ledger, subject=lookup.subjects)[:, 1:].tolist():
        if (row[ID], row[CONTENT]) not in met:
            erased.append(Erased.of(name_of[row[SUBJECT]], "", row, True, True))
    return erased


def _note_copies(lookup: Lookup, record: RunRecord, erased: list[Erased]) -> list[Id]:
    """The core's ids that have an erased content and were not erased themselves."""
    core = lookup.core[: len(record.manifest.ids)]
    is_copy = np.isin(core[:, CONTENT], [example.content for example in erased if example.content])
    is_copy &= ~np.isin(core[:, ID], [example.id for example in erased])
    copies = {record.manifest.ids[place]: core[place, CONTENT] for place in np.flatnonzero(is_copy)}
    # One that the dataset still has is an example of its own, and any other may be the erased one under an old id.
    at_hand = lookup.splits[0].dataset_ids.indices if lookup.splits and copies else {}
    if repeated := [content for id_, content in copies.items() if key(id_) in at_hand]:
        cores.add_repeats(lookup.ledger, record.selection, np.array(repeated))
    return list(copies)


def _at_hand(ledger: Ledger, record: RunRecord, splits: Sequence[Split]) -> Dataset:
    """A run's dataset as it is now, which may have changed since the selection."""
    ids, dataset = splits[0].dataset_ids, tracking.dataset_of(ledger, record)
    return dataset._replace(key="", positional=ids.positional, has_subjects=bool(ids.subjects), size=len(ids.ids))


def is_behind(ledger: Ledger, run: str) -> bool:
    """Whether a run's dataset may have examples of names that were erased without it."""
    unread, last = ledger.datasets_with_unread_ids(), ledger.address().request
    return any(dataset.read_until < last or dataset.key in unread for dataset in cores.datasets(ledger, run=run))


def catch_up(ledger: Ledger, record: RunRecord | None, splits: Sequence[Split]) -> None:
    """Look those names up in the run's data, where that is at hand."""
    if record is not None and splits and is_behind(ledger, record.run):
        Screening(ledger, _at_hand(ledger, record, splits), splits).catch_up(record.selection)


def _conclude(lookup: Lookup, recorded: Recorded, erased: list[Erased]) -> Recorded:
    """Mark a request that leaves nothing to do as done."""
    ledger, number = lookup.ledger, recorded.number or 0
    earlier = {pending for pending, *_ in ledger.pending()} - {number}
    # A name may be repeated in order to finish an earlier request.
    repeated = ledger.names("digest", np.concatenate([lookup.ids, lookup.subjects])) if earlier else []
    touches = _touches(lookup, number, erased) or any(name.request in earlier for name in repeated)
    ledger.save_counts(number, recorded.receipt().counts())
    if not touches and not index.tracked(ledger, [index.DOCUMENT]):
        ledger.mark_done([number])
    return replace(recorded, is_done=not touches)


def _touches(lookup: Lookup, number: int, erased: list[Erased]) -> bool:
    """Whether any core holds a name of a request, or may. The index rules most cores out unread."""
    ledger, unread = lookup.ledger, [example for example in erased if not example.is_read]
    touches = bool(
        len(cores.examples(ledger, subject=lookup.subjects)) or np.isin(lookup.ids, lookup.core[:, ID]).any()
    )
    if touches and not unread:
        return True
    # An unread id is still looked for, as a core that has it knows its content.
    for table in _alike(lookup, unread if touches else erased):
        verdict = judge(ledger, table)
        learn(ledger, table, verdict, table.dataset.key, table.dataset.positional)
        touches |= number in verdict.requests
        if touches and not unread:
            break
    return touches


def _alike(lookup: Lookup, erased: list[Erased]) -> Iterator[Table]:
    """The cores of each dataset that the index does not rule out for some erased examples."""
    ledger = lookup.ledger
    keys = [dataset.key for dataset in cores.datasets(ledger)] if lookup.request.ids else []
    ids = [example.id for example in erased if not (example.is_position and example.content > 0)]
    contents = [example.content for example in erased if example.content]
    # A core without subjects may hold anyone.
    no_subject = [0] if lookup.request.subjects else []
    numbers = [cores.examples(ledger, id=ids, content=contents, subject=no_subject)[:, 0]]
    for dataset in {example.dataset for example in erased if not example.is_read} if len(keys) > 1 else ():
        # Those with its examples under other ids, or its ids for other examples, may be in doubt.
        table = cores.of_dataset(ledger, dataset)
        found = cores.examples(ledger, id=table.rows[:, ID], content=table.rows[:, CONTENT])
        numbers.append(np.setdiff1d(found[:, 0], np.asarray(table.numbers)))
    chosen = keys if keys and cores.has_format_1(ledger) else cores.datasets_having(ledger, np.concatenate(numbers))
    return (cores.of_dataset(ledger, dataset) for dataset in chosen)


def of_run(ledger: Ledger, record: RunRecord | None, names: list[Name]) -> list[Name]:
    """Those of some names that concern a run: any subject, and an id unless it was sent to unrelated data."""
    if record is None or not names:
        return names
    table, sent_to = tracking.table_of(ledger, record), ledger.requests({name.request for name in names})
    unrelated = {k for k in {one["dataset"] for one in sent_to} if k and compare(ledger, k, table) is Ids.UNRELATED}
    elsewhere = {request["request"] for request in sent_to if request["dataset"] in unrelated}
    return [name for name in names if name.kind == "subject" or name.request not in elsewhere]


def readmit(ledger: Ledger, record: RunRecord | None, splits: Sequence[Split], names: Names) -> int:
    """Let erased ids and subjects be selected again, and return the number of the entry. No model changes."""
    request = _parse(ledger, record, splits, names)
    if not request:
        raise UnlearningError("Name the ids or subjects to readmit.")
    ids, subjects = ledger.digest_ids(list(request.ids))[0], ledger.digest_subjects(request.subjects)
    digests = np.concatenate([ids, subjects])
    with ledger.transaction():
        found = [name for name in of_run(ledger, record, ledger.names("digest", digests)) if not name.readmitted]
        owned = [example for _, example in ledger.erased_examples(id=ids)]
        owners = ledger.names("number", [example.name for example in owned])
        leaving = set(subjects.tolist())
        staying = {name.number for name in owners if name.kind == "subject" and name.digest not in leaving}
        if held := list(compress(request.ids, np.isin(ids, [one.id for one in owned if one.name in staying]))):
            raise UnlearningError(f"{some(held)} went with a subject. Nothing was changed: readmit that subject.")
        if unknown := list(compress([*request.ids, *request.subjects], ~np.isin(digests, [n.digest for n in found]))):
            raise UnlearningError(
                f"{ledger.path} has no erasure of {some(unknown)}. Nothing was changed: spell it as in the request."
            )
        number, _ = ledger.add_request("readmit", record.selection if record else "")
        ledger.readmit((name.number for name in found), number)
        ledger.save_counts(number, {"ids": len(ids), "subjects": len(subjects)})
        ledger.mark_done([number])
    return number
