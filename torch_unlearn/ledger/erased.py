"""The one test for "erased", of a dataset or of a core. docs/checkpoints.md has the four rules in words."""

from collections import defaultdict
from collections.abc import Collection, Iterable
from dataclasses import dataclass, field
from enum import Enum
from functools import cache
from typing import NamedTuple

import numpy as np

from torch_unlearn.ledger import cores
from torch_unlearn.ledger.cores import CONTENT, ID, NEAR, SUBJECT, Dataset, Mask, Table
from torch_unlearn.ledger.ledger import Digests, Erased, Ledger

OTHER_IDS = (
    "an id was erased without the dataset, from a run that knows the same examples by other ids or in another order"
)
NO_SUBJECTS = "it has no subjects, and a subject was erased without the dataset from a run with the same examples"
FORMAT_1 = "it has format 1, which knows no contents, and an id was erased from a run like it. Reselect it"


class Ids(Enum):
    """How the ids of two tables stand to each other."""

    SAME = "same ids"
    OTHER = "other ids"
    UNRELATED = "nothing in common"


class Hit(NamedTuple):
    """That the example at a `place` is erased by a `name`, and the content under which the ledger knows it, or 0."""

    place: int
    name: int
    request: int
    content: int


class Doubt(NamedTuple):
    """That a table may hold an example of a `name`, and why that is not known."""

    name: int
    request: int
    why: str


@dataclass(frozen=True)
class Verdict:
    """What the ledger says of a table of `size` examples."""

    size: int
    hits: list[Hit] = field(default_factory=list)
    doubts: list[Doubt] = field(default_factory=list)

    @property
    def erased(self) -> Mask:
        erased = np.zeros(self.size, bool)
        erased[[hit.place for hit in self.hits]] = True
        return erased

    @property
    def requests(self) -> set[int]:
        """The requests that the table stands, or may stand, in the way of."""
        return {hit.request for hit in self.hits} | {doubt.request for doubt in self.doubts}

    @property
    def names(self) -> set[int]:
        """Likewise their names."""
        return {hit.name for hit in self.hits} | {doubt.name for doubt in self.doubts}

    def until(self, request: int) -> "Verdict":
        """The verdict as if there were no later request."""
        hits = [hit for hit in self.hits if hit.request <= request]
        return Verdict(self.size, hits, [doubt for doubt in self.doubts if doubt.request <= request])


def judge(ledger: Ledger, table: Table) -> Verdict:
    """Which examples of a table are erased, and which requests it leaves in doubt."""
    rows = table.rows
    with ledger.connected():
        if not len(rows) or not ledger.has_erasures():
            return Verdict(len(rows))
        examples = ledger.erased_examples(id=rows[:, ID], near=rows[:, NEAR], content=rows[:, CONTENT])
        erased_ids = [example.id for _, example in examples]

        @cache
        def ids_of(dataset: str) -> Ids:
            return compare(ledger, dataset, table, erased_ids)

        hits = _by_subject(ledger, table, examples)
        for place, request, example in _candidates(table, examples):
            id_, near, subject, content = rows[place].tolist()
            has_id = id_ == example.id or (near == example.near and not example.is_read and table.is_whole)
            has_content = content == example.content != 0
            is_anothers = 0 not in (subject, example.owner) and subject != example.owner
            # Rows move up when others are deleted, so in a coarse table a position and a content can agree by chance.
            by_id_and_content = has_id and has_content and not (is_anothers and example.is_position)
            by_content = has_content and table.is_alone[place] and not (is_anothers and len(table.repeats))
            id_counts = not (example.is_position and example.is_read and content > 0) and not is_anothers
            if by_id_and_content or by_content:
                hits.append(Hit(place, example.name, request, example.content))
            elif has_id and id_counts and example.dataset:
                # Formats 1 and 2 kept an id out of every dataset of the same name, and their erasures keep that force.
                is_kept_out = request <= ledger.old_requests and _has_name_of(ledger, example, table)
                if is_kept_out or ids_of(example.dataset) is Ids.SAME:
                    hits.append(Hit(place, example.name, request, 0 if example.is_position else example.content))

        doubts = _of_subjects(ledger, table)
        for dataset in ledger.datasets_with_unread_ids():
            if ids_of(dataset) is Ids.OTHER:
                doubts += _doubts(ledger.erased_from(dataset, only_unread=True), OTHER_IDS)
        if (rows[~Verdict(len(rows), hits).erased, CONTENT] < 0).any():
            for key in (other.key for other in cores.datasets(ledger) if other.run != table.dataset.run):
                if ids_of(key) is not Ids.UNRELATED and (cores.of_dataset(ledger, key).rows[:, CONTENT] > 0).all():
                    since = [pair for pair in ledger.erased_from(key, False) if pair[0] > ledger.old_requests]
                    doubts += _doubts(since, FORMAT_1, hits)
        return Verdict(len(rows), hits, doubts)


def _places(digests: Digests, wanted: Iterable[int], among: Mask | bool = True) -> dict[int, list[int]]:
    """Where each of some digests stands in a column."""
    places = defaultdict(list)
    for place in np.flatnonzero(np.isin(digests, np.fromiter(wanted, np.int64)) & among).tolist():
        places[int(digests[place])].append(place)
    return places


def _by_subject(ledger: Ledger, table: Table, examples: list[tuple[int, Erased]]) -> list[Hit]:
    """The examples of erased subjects."""
    rows, hits = table.rows, list[Hit]()
    if not rows[:, SUBJECT].any():
        return hits
    names = ledger.erased_subjects(np.unique(rows[:, SUBJECT]))
    places, contents = _places(rows[:, SUBJECT], (name.digest for name in names)), defaultdict(list)
    for _, example in examples:
        contents[example.name, example.id].append(example.content)
    for name in names:
        for place in places.get(name.digest, ()):
            own, known = int(rows[place, CONTENT]), contents.get((name.number, int(rows[place, ID])), [0])
            hits.append(Hit(place, name.number, name.request, own if own in known else known[-1]))
    return hits


def _candidates(table: Table, examples: list[tuple[int, Erased]]) -> list[tuple[int, int, Erased]]:
    """Each erased example with its request, and each place that has its id or, alone, its content."""
    if not examples:
        return []
    by_id = _places(table.rows[:, ID], (example.id for _, example in examples))
    by_near = _places(table.rows[:, NEAR], (example.near for _, example in examples))
    by_content = _places(table.rows[:, CONTENT], (example.content for _, example in examples), table.is_alone)
    found = []
    for request, example in examples:
        # An id that could not be checked may have been misspelt, unless the table has it just as it was sent.
        near = by_near.get(example.near, [])
        places = by_id.get(example.id, near if len(near) == 1 else []) + by_content.get(example.content, [])
        found += [(place, request, example) for place in dict.fromkeys(places)]
    return found


def _has_name_of(ledger: Ledger, example: Erased, table: Table) -> bool:
    (dataset,) = cores.datasets(ledger, key=example.dataset)
    return table.is_whole and not example.is_position and dataset.name == table.dataset.name


def is_declared(first: Dataset, second: Dataset) -> bool:
    """Whether two datasets are one on the user's word."""
    return first.run == second.run or (first.is_named and second.is_named and first.name == second.name)


def compare(ledger: Ledger, dataset: str, table: Table, erased_ids: Collection[int] = ()) -> Ids:
    """Whether a table has the ids of a dataset, by the dataset's cores. An erased id may since have any content."""
    if dataset == table.dataset.key:
        return Ids.SAME
    core = cores.of_dataset(ledger, dataset)
    theirs, ours = (side.rows[side.rows[:, CONTENT] > 0] for side in (core, table))
    _, first, second = np.intersect1d(theirs[:, ID], ours[:, ID], return_indices=True)
    agrees = theirs[first, CONTENT] == ours[second, CONTENT]
    contradicts = ~agrees & ~np.isin(theirs[first, ID], np.fromiter(erased_ids, np.int64))
    theirs, ours = (side.rows[side.is_alone] for side in (core, table))
    _, first, second = np.intersect1d(theirs[:, CONTENT], ours[:, CONTENT], return_indices=True)

    if (theirs[first, ID] != ours[second, ID]).any():
        return Ids.OTHER
    if is_declared(core.dataset, table.dataset) and not (core.dataset.positional or table.dataset.positional):
        return Ids.SAME
    if agrees.any():
        return Ids.OTHER if contradicts.any() else Ids.SAME
    if any((side.rows[:, CONTENT] < 0).all() for side in (core, table)):
        return _compare_format_1(core, table)
    return Ids.UNRELATED


def _compare_format_1(core: Table, table: Table) -> Ids:
    """Format 1 has no contents to compare. It went by the dataset's name, and so does this."""
    theirs, ours = core.dataset, table.dataset
    if not (theirs.positional or ours.positional):
        shares_ids = np.isin(core.rows[:, ID], table.rows[:, ID]).any()
        return Ids.SAME if shares_ids or theirs.name == ours.name else Ids.UNRELATED
    if theirs.name != ours.name:
        return Ids.UNRELATED
    return Ids.SAME if theirs.size == ours.size else Ids.OTHER


def _doubts(examples: list[tuple[int, Erased]], why: str, hits: Iterable[Hit] = ()) -> list[Doubt]:
    found = {hit.name for hit in hits}
    return [Doubt(example.name, request, why) for request, example in examples if example.name not in found]


def _of_subjects(ledger: Ledger, table: Table) -> list[Doubt]:
    """For a table without subjects, those whose examples are known only to a dataset that has not been read."""
    if table.dataset.has_subjects:
        return []
    last = ledger.address().request
    related = [dataset for dataset in cores.datasets(ledger) if dataset.has_subjects]
    if all(dataset.read_until == last for dataset in related):
        return []
    shared = cores.examples(ledger, content=np.setdiff1d(table.rows[:, CONTENT], [0]))
    having = set(cores.datasets_having(ledger, shared[:, 0]))
    related = [dataset for dataset in related if dataset.key in having or is_declared(dataset, table.dataset)]

    @cache
    def is_unread(request: int) -> bool:
        # A dataset that was selected after the request may have lost the person's rows already.
        older = [dataset for dataset in related if dataset.began < request]
        return bool(older) and all(dataset.read_until < request for dataset in older)

    names = ledger.erased_subjects(after=min((dataset.read_until for dataset in related), default=last))
    return [Doubt(name.number, name.request, NO_SUBJECTS) for name in names if is_unread(name.request)]


def learn(ledger: Ledger, table: Table, verdict: Verdict, dataset: str, are_positions: Mask | bool) -> None:
    """Enter the contents that a table shows erased ids and subjects to have, so that they stay out under any name."""
    is_position = np.broadcast_to(are_positions, len(table.rows))
    read = [(hit, table.rows[hit.place].tolist()) for hit in verdict.hits if table.rows[hit.place, CONTENT] > 0]
    known = {(hit.name, hit.place) for hit, row in read if hit.content == row[CONTENT]}
    new = {
        Erased.of(hit.name, dataset, row, bool(is_position[hit.place]), True)
        for hit, row in read
        if (hit.name, hit.place) not in known
    }
    if new:
        with ledger.transaction():
            ledger.add_erased(sorted(new))
            ledger.mark_read(new)
