"""Whom a request names, what those names stand for, and which of them are too doubtful to record."""

import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import accumulate, combinations, compress, groupby
from typing import Any, NamedTuple

import numpy as np

from torch_unlearn.core.ids import Id, Lookalikes, as_ids, distinct, key, keys, loose_form
from torch_unlearn.errors import UnlearningError
from torch_unlearn.files import tracking
from torch_unlearn.files.record import RunRecord
from torch_unlearn.ledger import cores
from torch_unlearn.ledger.cores import CONTENT, ID, NEAR, SUBJECT, Mask
from torch_unlearn.ledger.ledger import Digests, Erased, Ledger
from torch_unlearn.requests.protocols import DatasetIds, Split

# One reference for the whole request, or one for each id, index or subject.
Reference = str | Mapping[Id, str | None] | None

_LONGEST_REFERENCE = 200


@dataclass(frozen=True)
class Request:
    """Ids and subjects by their keys, each once, and the user's references. Indices have become ids.

    Attributes:
        doubts: What is wrong with the names that were taken out of it, by their kinds and keys.
    """

    ids: dict[Id, Id] = field(default_factory=dict)
    subjects: dict[Id, Id] = field(default_factory=dict)
    reference: str | dict[Id, str] | None = None
    doubts: dict[tuple[str, Id], str] = field(default_factory=dict)

    def __bool__(self) -> bool:
        return bool(self.ids or self.subjects)

    def references(self, names: Iterable[Id]) -> Iterator[str | None]:
        """The reference of each of some keys."""
        return (self.reference.get(k) if isinstance(self.reference, dict) else self.reference for k in names)

    def without(self, doubts: dict[tuple[str, Id], str]) -> "Request":
        """The request less some doubtful names, which hold up no other. If there is no other, it is refused."""
        ids = {k: name for k, name in self.ids.items() if ("id", k) not in doubts}
        subjects = {k: name for k, name in self.subjects.items() if ("subject", k) not in doubts}
        if not (ids or subjects):
            raise UnlearningError(f"{' '.join(list(doubts.values())[:5])} Nothing was changed.")
        return Request(ids, subjects, self.reference, doubts)


class Names(NamedTuple):
    """A request as the user gives it."""

    indices: Any = None
    ids: Any = None
    subjects: Any = None
    reference: Reference = None

    @property
    def has_any(self) -> bool:
        """Whether it names anyone. An iterator is not used up to find out."""
        return any(isinstance(values, Iterator) or as_ids(values) for values in self[:3])


def parse_request(names: Names, dataset: DatasetIds | None, positional: bool, size: int | None) -> Request:
    """Check the form of a request to a run whose ids may be `size` positions, and whose dataset may be at hand."""
    indices, ids, subjects, reference = names
    given = as_ids(indices, "indices")
    if given and dataset is None and not positional:
        raise UnlearningError(
            "Indices mean nothing without the dataset, in a project or in a run with ids of its own. Nothing was "
            "changed: pass ids, or give the dataset through `build` or the config."
        )
    size = size if dataset is None else len(dataset.ids)
    if len(given) == size and size > 2 and set(keys(given)) <= {0, 1}:
        raise UnlearningError(
            f"The indices are {size:,} zeros and ones, which looks like a mask. Nothing was changed: "
            "pass the positions where it is true, as in numpy.flatnonzero(mask)."
        )
    for k in keys(given):
        # An index that is out of range puts the others in doubt too.
        if problem := not_a_position(k, size, "Index"):
            raise UnlearningError(f"{problem} Nothing was changed.")
    of_indices = {k: k if dataset is None else dataset.ids[int(k)] for k in keys(given)}
    request = Request(distinct([*as_ids(ids), *of_indices.values()]), distinct(as_ids(subjects, "subjects")))
    if isinstance(reference, Mapping):
        texts = {key(of_indices.get(key(name), name)): text for name, text in reference.items() if text}
        _check_references(texts.values(), request)
        return Request(request.ids, request.subjects, texts)
    _check_references([] if reference is None else [reference], request)
    return Request(request.ids, request.subjects, reference)


def _check_references(texts: Iterable[object], request: Request) -> None:
    names = {name.casefold() for name in (*request.ids, *request.subjects) if isinstance(name, str) and len(name) > 2}
    for text, _ in groupby(texts):
        if not isinstance(text, str) or len(text) > _LONGEST_REFERENCE or not text.isprintable():
            raise UnlearningError(
                f"The reference is {text!r:.60}. Nothing was changed: give a line of text of at most "
                f"{_LONGEST_REFERENCE} characters, such as 'TICKET-17'."
            )
        if not names.isdisjoint(runs_of_words(text.casefold())):
            raise UnlearningError(
                f"The reference {text!r} holds a name that is to be erased, and the ledger keeps references in "
                "clear. Nothing was changed: use a ticket number."
            )


def runs_of_words(text: str) -> Iterator[str]:
    """Each part of a text that cuts no word in two."""
    cuts = [0, *accumulate(map(len, re.findall(r"[^\W_]+|.", text)))]
    return (text[start:end] for start, end in combinations(cuts, 2))


def not_a_position(k: Id, size: int | None, what: str) -> str | None:
    """What keeps a key from being a position."""
    if isinstance(k, str):
        return (
            f"{what} {k!r} is not a plain whole number. Write a position as digits alone, without leading zeros or a "
            "decimal point, and pass a name as one of the `ids`, where the run has ids of its own."
        )
    if k < 0:
        return f"{what} {k} is negative. Count from the start."
    return f"{what} {k} is past the dataset's {size:,} examples." if size is not None and k >= size else None


_MIXED_UP = "No {0} is {3!r}, but {2} {1} is. Pass it as one of the {1}s: --{1}s, or --kind {1}s for a file."
_NEEDS_RUN = (
    "Id {!r} needs a run, as the project's differ in their ids, or it has none. Send it to a checkpoint of each run "
    "that has this example."
)
_MOVED = (
    "Position {} holds another example than at training, as the order or the preprocessing has changed. "
    "Pass `ids` that give each example its old position, or send the request without the dataset."
)


class Lookup:
    """A request's names in the run that it is sent to, if any, and in that run's data, if that is at hand.

    Attributes:
        ids: The digests of the request's ids. `near` has those of their folded spellings.
        subjects: The digests of its subjects.
        core: The rows of the run's core, and then of its validation examples.
        examples: What is known of each named id, by its key. The numbers of the names are yet to be filled in.
        owned: For each subject, the ids that the data gives them.
        is_met: For each subject, whether a core or the data has them.
    """

    def __init__(self, ledger: Ledger, record: RunRecord | None, splits: Sequence[Split], request: Request) -> None:
        self.ledger, self.record, self.splits, self.request = ledger, record, splits, request
        self._parts = [record.manifest, record.validation] if record else []
        self._sets = [split.dataset_ids for split in splits]
        self.ids, self.near = ledger.digest_ids(list(request.ids))
        self.subjects = ledger.digest_subjects(request.subjects)
        self.core = tracking.table_of(ledger, record).rows if record else np.zeros((0, 4), np.int64)

        self.examples = self.read(list(request.ids))
        self._moved: list[Id] = []
        core_ids = [id_ for part in self._parts for id_ in part.ids]
        for place in np.flatnonzero(np.isin(self.core[:, ID], self.ids)).tolist():
            self._add_from_core(key(core_ids[place]), self.core[place].tolist())

        self.owned = [self._ids_of(subject) for subject in request.subjects]
        self.is_met = self._in_cores(SUBJECT, self.subjects) | np.array(list(map(bool, self.owned)), bool)

    def read(self, ids: list[Id]) -> dict[Id, list[Erased]]:
        """Some examples as the dataset has them, by their keys."""
        found: dict[Id, list[Erased]] = {}
        for split, dataset in zip(self.splits, self._sets, strict=True):
            if not (here := [k for k in ids if k in dataset.indices]) or self.record is None:
                continue
            indices = [dataset.indices[k] for k in here]
            rows = cores.digest_rows(self.ledger, here, dataset.subjects and [dataset.subjects[n] for n in indices], 0)
            reads = [split.identify(indices)]
            if self.ledger.old_names and split.has_new_contents:
                reads.append(split.identify(indices, as_format=2))
            for read in reads:
                rows[:, CONTENT] = self.ledger.digest_contents(read.contents)
                for k, row in zip(here, rows.tolist(), strict=True):
                    example = Erased.of(0, self.record.selection, row, dataset.by_place, row[CONTENT] != 0)
                    found.setdefault(k, []).append(example)
        return found

    def _add_from_core(self, k: Id, row: list[int]) -> None:
        assert self.record is not None
        read = [example for example in self.examples.get(k, ()) if example.is_read]
        if row[CONTENT] in [example.content for example in read]:
            return
        is_position = self.record.positional or any(example.is_position for example in read)
        if is_position and read and row[CONTENT] > 0:
            self._moved.append(k)
        as_trained = Erased.of(0, self.record.selection, row, is_position, bool(read) or row[CONTENT] > 0)
        self.examples[k] = [*read, as_trained]

    def _ids_of(self, subject: Id) -> list[Id]:
        return [id_ for dataset in self._sets for id_ in dataset.people.get(loose_form(subject), ())]

    def _in_cores(self, column: int, digests: Digests) -> Mask:
        found = cores.examples(self.ledger, **{("id", "near", "subject")[column]: digests})
        return np.isin(digests, found[:, 1 + column])

    def _unknown(self, names: Iterable[Id], digests: Digests, is_known: Mask) -> list[Id]:
        """Those of some names that are not known. One that was erased before may be repeated."""
        earlier = [name.digest for name in self.ledger.names("digest", digests[~is_known])]
        return list(compress(names, ~is_known & ~np.isin(digests, earlier)))

    def doubts(self) -> dict[tuple[str, Id], str]:
        """What is wrong with the names that were probably meant otherwise, by their kinds and keys."""
        of_ids = self._doubts_of_ids(list(self.request.ids)) if self.request.ids else {}
        of_subjects = self._doubts_of_subjects(list(self.request.subjects)) if self.request.subjects else {}
        return {("id", k): why for k, why in of_ids.items()} | {("subject", k): why for k, why in of_subjects.items()}

    def _doubts_of_ids(self, ids: list[Id]) -> dict[Id, str]:
        ledger, record = self.ledger, self.record
        if record is None and not cores.have_plain_ids(ledger):
            return {k: _NEEDS_RUN.format(k) for k in ids}
        is_known = np.array([k in self.examples for k in ids]) if record else self._in_cores(ID, self.ids)
        unknown, doubts = self._unknown(ids, self.ids, is_known), {}
        if self._sets:
            remedy = "Check the spelling. If its record was deleted, send it to a checkpoint without the dataset."
            doubts = {k: f"The dataset has no id {k!r}. {remedy}" for k in unknown}
        elif record is None:
            is_near = dict(zip(ids, self._in_cores(NEAR, self.near), strict=True))
            doubts = {k: f"Id {k!r} is unknown, but a core has it in another spelling." for k in unknown if is_near[k]}
        elif record.positional:
            size = tracking.dataset_of(ledger, record).size
            numbers = (k for k in unknown if not str(k).startswith(("val/", "test/")))
            doubts = {k: doubt for k in numbers if (doubt := not_a_position(k, size, "Id"))}
        doubts |= _near_misses(unknown, "Id", [part.ids for part in self._parts], [one.ids for one in self._sets])

        texts = [k for k in unknown if isinstance(k, str)]
        for k, is_subject in zip(texts, self._in_cores(SUBJECT, ledger.digest_subjects(texts)), strict=True):
            if is_subject or any(k in dataset.owned for dataset in self._sets):
                doubts[k] = _MIXED_UP.format("id", "subject", "a", k)
        return doubts | {k: _MOVED.format(k) for k in self._moved}

    def _doubts_of_subjects(self, subjects: list[Id]) -> dict[Id, str]:
        given = [part.subjects for part in self._parts] + [one.subjects for one in self._sets]
        if given.count(None) == len(given) and (self.record or cores.lack_subjects(self.ledger)):
            what = "This run was" if self.record else "The project's runs were"
            return dict.fromkeys(subjects, f"{what} given no `subjects`. Pass the person's ids.")
        # Numbers are both ids and subjects too often for that to mean anything, and have no other spelling.
        texts = [k for k in self._unknown(subjects, self.subjects, self.is_met) if isinstance(k, str)]
        if not texts:
            return {}
        in_core = [part.subjects or [] for part in self._parts]
        doubts = _near_misses(texts, "Subject", in_core, [list(one.owned) for one in self._sets])
        for k, is_id in zip(texts, self._in_cores(ID, self.ledger.digest(texts, "id")), strict=True):
            if is_id or any(k in dataset.indices for dataset in self._sets):
                doubts[k] = _MIXED_UP.format("subject", "id", "an", k)
        return doubts


def _near_misses(unknown: Sequence[Id], what: str, core: list[list[Id]], dataset: list[list[Id]]) -> dict[Id, str]:
    doubts: dict[Id, str] = {}
    for where, parts in (("the dataset", dataset), ("the core", core)):
        if unknown and any(parts):
            known = Lookalikes(set(keys(list({name for part in parts for name in part}))))
            names = [k for k in unknown if isinstance(k, str) or not known.numeric]
            doubts |= {k: doubt for k in names if (doubt := known.doubt(k, what, where))}
    return doubts
