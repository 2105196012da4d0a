"""Leaving out of a dataset whatever matches an erased id, subject or content."""

import uuid
from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import compress
from typing import Any

import numpy as np

from torch_unlearn.core.ids import keys
from torch_unlearn.errors import UnlearningError
from torch_unlearn.requests.datasets import DatasetIds, Identities, Split
from torch_unlearn.requests.recognition import Sighting
from torch_unlearn.requests.targets import Names, make_entry
from torch_unlearn.store import layouts
from torch_unlearn.store.documents import ERASED
from torch_unlearn.store.index import FileIndex
from torch_unlearn.store.ledger import NOTE, Ledger
from torch_unlearn.store.marks import (
    CONTENT,
    EVERYWHERE,
    ID,
    LOOSE_ID,
    LOOSE_SUBJECT,
    SUBJECT,
    Digests,
    ErasedSet,
    Kind,
    Mask,
    is_in,
    make_marks,
)
from torch_unlearn.store.record import RunRecord
from torch_unlearn.store.scopes import Link, Match, Scope, all_scopes, reach, read_layout, save_scope

_IDS = (Kind.ID, Kind.UNREAD_ID)
_SUBJECTS = (Kind.SUBJECT, Kind.UNREAD_SUBJECT)


def refuse_other_length(ledger: Ledger, record: RunRecord, dataset: DatasetIds | None) -> int | None:
    """Refuse a dataset whose positions cannot be the run's. Return the run's number of positions, if it is known."""
    layout = read_layout(ledger, Scope.of(record)) if record.positional else None
    size = None if layout is None else len(layout)
    # Format 1 has no contents by which to find an example under another id.
    by_index_alone = record.positional and bool(record.manifest.ids) and not record.manifest.contents.any()
    if dataset is not None and by_index_alone and all(isinstance(id_, str) for id_ in keys(dataset.ids)):
        raise UnlearningError(
            f"The run knows its examples by index, and this dataset by names such as {dataset.ids[0]!r}, so a request "
            f"would miss them. Pass the DataModule ids=range({len(dataset.ids)})."
        )
    if dataset is not None and dataset.positional:
        if not record.positional:
            raise UnlearningError("The run has ids of its own and this dataset has none. Pass it the same `ids`.")
        if size not in (None, len(dataset.ids)):
            raise layouts.shifted(record.dataset, f"their number went from {size:,} to {len(dataset.ids):,}")
    return size


@dataclass
class Matches:
    """For each example of a dataset, what it matches among a ledger's marks.

    Attributes:
        by_content: The cause of a sure match by content, or 0. Likewise `by_id` and `by_subject`.
        is_suspect: Whether it has an erased name that may mean someone else. It is left out to be safe.
        is_noted: Whether its id is marked along with its content, so that there is nothing to learn from it.
        by_position: For each scope in which ids are this dataset's positions: their digests and causes there.
    """

    by_content: Digests
    by_id: Digests
    by_subject: Digests
    is_suspect: Mask
    is_noted: Mask
    by_position: dict[Scope, tuple[Digests, Digests]] = field(default_factory=dict)

    @property
    def by_name(self) -> Digests:
        return _either(self.by_subject, self.by_id)

    @property
    def erased(self) -> Mask:
        erased: Mask = (self.by_name != 0) | (self.by_content != 0) | self.is_suspect
        return erased


def _either(first: Digests, second: Digests) -> Digests:
    return np.where(first != 0, first, second)


def _unrecognisable(what: str, scope: Scope) -> UnlearningError:
    return UnlearningError(
        f"This dataset has examples of {scope.name!r} under other {what}. Some {what} were erased from that without "
        f"the dataset, so they could come back unrecognised. Nothing was changed: pass the same `{what}`, or repeat "
        "those requests with the dataset as it was. If their records are deleted, readmit them."
    )


class Screening:
    """One dataset against a ledger. Nothing is written until `save`.

    An erased example is read at most once more, and only if its content is not known yet.

    Args:
        name: The dataset's name.
        is_named: Whether the user chose that name.
        scope: The scope of a dataset that belongs to a run already. Without it, the dataset is recognised.
    """

    def __init__(self, index: FileIndex, split: Split, name: str, is_named: bool, scope: Scope | None = None) -> None:
        self.index, self.ledger, self.split, self.scope = index, index.ledger, split, scope
        self.dataset = split.dataset_ids
        self.sighting = Sighting(index, self.dataset, name, is_named)
        self.address = self.ledger.address(self.ledger.path)
        self._matches: Matches | None = None

    def survivors(self, may_read_erased: bool = True) -> Mask:
        """For each example, whether it may be used."""
        is_redacted = np.array([str(id_).startswith(ERASED) for id_ in self.dataset.ids])
        if self.dataset.subjects is not None:
            is_redacted |= np.array([subject == ERASED for subject in self.dataset.subjects])
        if not self.ledger.has_erasures():
            return ~is_redacted
        skipped = self.known_as_erased() if may_read_erased else self._match().erased
        self._read(~skipped & ~is_redacted)
        self._matches = self._match()
        # Some ids may turn out to have been erased from another dataset of this name.
        if (spared := skipped & ~self._matches.erased & ~is_redacted).any():
            self._read(spared)
            self._matches = self._match()
        return ~self._matches.erased & ~is_redacted

    def known_as_erased(self) -> Mask:
        """The examples whose ids, under this dataset's name, are erased along with their content."""
        name = self.sighting.name
        scopes = [scope for scope in all_scopes(self.ledger) if scope.name == name]
        ids = self.sighting.table(name)[:, ID]
        known = [self.ledger.erased(scope.id).causes(ids, Kind.ID, Kind.COPY) != 0 for scope in scopes]
        return np.any([np.zeros(len(ids), bool), *known], axis=0)

    def note(self, indices: Sequence[int], seen: Identities) -> None:
        """Take in what a selection has read. A core of format 1 is recognised by fingerprints of its own kind."""
        if self.split.has_new_fingerprints and self._has_format_1():
            seen = self.split.identify(indices, decode=True)
        self.sighting.seen.put(indices, seen)

    def _read(self, which: Mask) -> None:
        indices = np.flatnonzero(which).tolist()
        self.sighting.seen.put(indices, self.split.identify(indices, decode=self._has_format_1()))

    def _has_format_1(self) -> bool:
        cores = (self.index.cores.recent(scope) for scope in all_scopes(self.ledger) if self.scope is None)
        return any(len(table) and not table[:, CONTENT].any() for table in cores)

    def _links(self) -> list[Link]:
        """How the dataset stands to each scope of the ledger."""
        if self.scope is None:
            return [self.sighting.link(scope) for scope in all_scopes(self.ledger)]
        known = {link.other: link for link in reach(self.ledger, self.scope)}
        return [known.get(scope, Link(scope, Match.NO, Match.NO, overlaps=False)) for scope in all_scopes(self.ledger)]

    def _match(self) -> Matches:
        contents = self.ledger.content_digests(self.sighting.seen.contents)
        by_content = self.ledger.erased(EVERYWHERE).causes(contents, Kind.CONTENT)
        matches = Matches(by_content, *np.zeros((2, len(contents)), np.uint64), *np.zeros((2, len(contents)), bool))
        for link in (link for link in self._links() if link or self.sighting.may_be(link.other)):
            marks = self.ledger.erased(link.other.id)
            if not len(marks.marks):
                continue
            self._match_names(matches, link, marks)
            if self._is_recognised(link) and link.overlaps:
                self._check_subjects(link, marks)
                if link.ids is Match.NO:
                    self._match_other_ids(matches, link, marks)
        return matches

    def _is_recognised(self, link: Link) -> bool:
        """Whether a link was made now, from the dataset's content."""
        return self.scope is None

    def _match_names(self, matches: Matches, link: Link, marks: ErasedSet) -> None:
        table = self.sighting.table(link.other.name)
        if link.ids is Match.YES:
            matches.by_id = _either(marks.causes(table[:, ID], *_IDS), matches.by_id)
            matches.is_noted |= marks.causes(table[:, ID], Kind.ID, Kind.COPY) != 0
        if link.subjects is Match.YES:
            matches.by_subject = _either(marks.causes(table[:, SUBJECT], *_SUBJECTS), matches.by_subject)

        is_exact = marks.causes(table[:, [ID, SUBJECT]], *_IDS, *_SUBJECTS, Kind.COPY, Kind.DOUBT) != 0
        is_near = marks.causes(table[:, [LOOSE_ID, LOOSE_SUBJECT]], Kind.NEAR) != 0
        # A name of letters is rarely shared by chance, so it stays out even where content cannot confirm the dataset.
        is_telling = self.sighting.is_text & self.sighting.may_be(link.other)
        is_linked = np.array([link.ids, link.subjects], bool)
        matches.is_suspect |= ((is_exact | is_near) & (is_linked | is_telling)).any(1)
        if self.dataset.subject_numbers is not None and (is_linked.any() or link.overlaps):
            # An earlier run may have known these people by their numbers.
            numbers = self.ledger.digest(self.dataset.subject_numbers, link.other.name, "subject")
            matches.is_suspect |= marks.causes(numbers, *_SUBJECTS) != 0

    def _check_subjects(self, link: Link, marks: ErasedSet) -> None:
        """A subject that was erased without the dataset can be found only by its name."""
        if not len(marks.unread(Kind.UNREAD_SUBJECT, Kind.SUBJECT)):
            return
        if link.subjects is Match.NO:
            raise _unrecognisable("subjects", link.other)
        if link.subjects is Match.YES and self.dataset.subjects is None:
            raise UnlearningError(
                f"{self.ledger.path} has erased subjects, and without `subjects` their examples cannot be left out. "
                "Pass `subjects` to the DataModule or, in a config, to the ImageFolder."
            )

    def _match_other_ids(self, matches: Matches, link: Link, marks: ErasedSet) -> None:
        """An id of another sort that was erased without its content can be found only as a position in one order."""
        scope = link.other
        if self.sighting.has_order_of(scope):
            positions = self.ledger.digest(range(len(self.dataset.ids)), scope.name, "id")
            causes = marks.causes(positions, *_IDS)
            matches.by_id = _either(causes, matches.by_id)
            matches.by_position[scope] = positions, causes
            return
        unread = marks.unread(Kind.UNREAD_ID, Kind.ID)["cause"]
        if link.subjects is Match.YES and self.dataset.subjects is not None:
            unread = unread[~is_in(unread, marks.of(*_SUBJECTS)["cause"])]
        if len(unread) and scope.positional:
            raise layouts.shifted(scope.name, "some were erased without the dataset, whose order is now unconfirmed")
        if len(unread):
            raise _unrecognisable("ids", scope)

    def save(self) -> Scope:
        """Enter the dataset's scope, and what was learned of erased examples. The caller holds the lock."""
        with self.ledger.transaction():
            scope = self.scope or self._save_scope()
            if self._matches is not None:
                self._save_notes(scope, self._matches)
        return scope

    def _save_scope(self) -> Scope:
        links, positional = self._links(), self.dataset.positional
        new = Scope(uuid.uuid4().hex, self.sighting.name, positional)
        scope = next((link.other for link in links if self._is_same_scope(link)), new)
        save_scope(self.ledger, scope, links, self.sighting.layout if positional else None)
        return scope

    def _is_same_scope(self, link: Link) -> bool:
        other = link.other
        is_alike = (other.name, other.positional) == (self.sighting.name, self.dataset.positional)
        if not (is_alike and link.ids == link.subjects == Match.YES):
            return False
        if not other.positional:
            return True
        layout = read_layout(self.ledger, other)
        return layout is not None and len(layout) == len(self.dataset.ids) and self.sighting.has_order_of(other)

    def _save_notes(self, scope: Scope, matches: Matches) -> None:
        contents, causes = self.ledger.content_digests(self.sighting.seen.contents), matches.by_name
        is_new = (contents != 0) & ~matches.is_noted
        named, owned = is_new & (causes != 0), is_new & (matches.by_subject != 0)
        copies = is_new & ~named & (matches.by_content != 0)
        if not (named.any() or copies.any()):
            return
        table = self.sighting.table(scope.name)

        def names(values: Sequence[Any], column: int, which: Mask) -> Names:
            yes = np.ones(np.count_nonzero(which), bool)
            return Names(list(compress(values, which)), table[which, column], causes[which], yes, ~yes)

        ids, subjects = names(self.dataset.ids, ID, named), names(self.dataset.subjects or [], SUBJECT, owned)
        # A content that is marked already must not be marked again, or its surviving copies would count as erased.
        unmarked = np.where(matches.by_content == 0, contents, np.uint64(0))
        entry = make_entry(self.ledger, scope, "", ids, subjects, unmarked[named, None])
        entry.add(scope.id, make_marks(Kind.COPY, table[copies, ID], matches.by_content[copies]))
        for other, (positions, of_positions) in matches.by_position.items():
            met = named & (of_positions != 0)
            entry.add(other.id, make_marks(Kind.ID, positions[met], of_positions[met]))
        self.ledger.log(NOTE, scope.id, entry, {})
