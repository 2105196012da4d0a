"""Leaving out of a dataset whatever matches an erased id, subject or content."""

import uuid
from collections.abc import Sequence
from itertools import compress
from typing import Any

import numpy as np
from numpy.typing import NDArray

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
    Kind,
    Mask,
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
        count = len(self.dataset.ids)
        # For each example, the cause of a sure match by id, by subject and by content.
        self._by_id, self._by_subject, self._by_content = np.zeros((3, count), np.uint64)
        self._is_marked = np.zeros(count, bool)
        self._by_position: list[tuple[Scope, Digests, Digests]] = []

    def survivors(self, may_read_erased: bool = True) -> Mask:
        """For each example, whether it may be used."""
        is_redacted = np.array([str(id_).startswith(ERASED) for id_ in self.dataset.ids])
        if self.dataset.subjects is not None:
            is_redacted |= np.array([subject == ERASED for subject in self.dataset.subjects])
        if not self.ledger.has_erasures():
            return ~is_redacted
        skipped = is_redacted | (self.known_as_erased() if may_read_erased else self._erased(self._links()))
        self._read(~skipped)
        erased = self._erased(self._links())
        if (skipped & ~erased & ~is_redacted).any():
            # The ids were erased from another dataset of this name.
            self._read(skipped & ~erased & ~is_redacted)
            erased = self._erased(self._links())
        return ~(erased | is_redacted)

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
        if self.scope is not None:
            return reach(self.ledger, self.scope)
        return [link for scope in all_scopes(self.ledger) if (link := self.sighting.link(scope))]

    def _erased(self, links: Sequence[Link]) -> Mask:
        contents = self.ledger.content_digests(self.sighting.seen.contents)
        self._by_content = self.ledger.erased(EVERYWHERE).causes(contents, Kind.CONTENT)
        self._by_id[:], self._by_subject[:], self._is_marked[:], self._by_position = 0, 0, False, []
        erased: Mask = self._by_content != 0
        known = {link.other: link for link in links}
        for scope in all_scopes(self.ledger):
            is_guess = not self.sighting.is_named or scope.name == self.sighting.name
            if scope in known or is_guess:
                erased |= self._match(known.get(scope, Link(scope, Match.NO, Match.NO)), scope in known, is_guess)
        return erased | (self._by_id != 0) | (self._by_subject != 0)

    def _match(self, link: Link, is_linked: bool, is_guess: bool) -> Mask:
        """Note the sure matches with a scope's marks, and return those that are left out only to be safe."""
        scope = link.other
        marks = self.ledger.erased(scope.id)
        if not len(marks.marks):
            return np.zeros(len(self._by_id), bool)
        table = self.sighting.table(scope.name)
        by_id, by_subject = marks.causes(table[:, ID], *_IDS), marks.causes(table[:, SUBJECT], *_SUBJECTS)
        if link.ids is Match.YES:
            self._by_id = np.where(by_id != 0, by_id, self._by_id)
            self._is_marked |= marks.causes(table[:, ID], Kind.ID, Kind.COPY) != 0
        if link.subjects is Match.YES:
            self._by_subject = np.where(by_subject != 0, by_subject, self._by_subject)
            if self.scope is None and self.dataset.subjects is None:
                self._refuse_without_subjects(marks.unread(Kind.UNREAD_SUBJECT, Kind.SUBJECT))
        if is_linked and self.scope is None and scope.positional and link.ids is Match.NO:
            self._match_positions(scope)

        exact = marks.causes(table[:, [ID, SUBJECT]], *_IDS, *_SUBJECTS, Kind.COPY, Kind.DOUBT) != 0
        near = marks.causes(table[:, [LOOSE_ID, LOOSE_SUBJECT]], Kind.NEAR) != 0
        applies = np.array([link.ids, link.subjects], bool)
        # A name of letters is rarely shared by chance, so it stays out even where content cannot confirm the dataset.
        unsure: Mask = ((exact | near) & (applies | (self.sighting.is_text & is_guess))).any(1)
        return unsure

    def _refuse_without_subjects(self, unread: NDArray[Any]) -> None:
        if len(unread):
            raise UnlearningError(
                f"{self.ledger.path} has erased subjects, and without `subjects` their examples cannot be left out. "
                "Pass `subjects` to the DataModule or, in a config, to the ImageFolder."
            )

    def _match_positions(self, scope: Scope) -> None:
        """Positions that were erased without their content can be found only while the order is the same."""
        marks = self.ledger.erased(scope.id)
        if self.sighting.has_order_of(scope):
            positions = self.ledger.digest(range(len(self._by_id)), scope.name, "id")
            causes = marks.causes(positions, *_IDS)
            self._by_id = np.where(causes != 0, causes, self._by_id)
            self._by_position.append((scope, positions, causes))
        elif len(marks.unread(Kind.UNREAD_ID, Kind.ID)):
            raise layouts.shifted(scope.name, "some were erased without the dataset, whose order has since changed")

    def save(self) -> Scope:
        """Enter the dataset's scope, and what was learned of erased examples. The caller holds the lock."""
        with self.ledger.transaction():
            scope = self.scope or self._save_scope()
            self._save_notes(scope)
        return scope

    def _save_scope(self) -> Scope:
        links, positional = self._links(), self.dataset.positional
        for link in links:
            other, layout = link.other, read_layout(self.ledger, link.other)
            is_alike = (other.name, other.positional) == (self.sighting.name, positional)
            has_order = layout is not None and len(layout) == len(self._by_id) and self.sighting.has_order_of(other)
            if is_alike and link.ids == link.subjects == Match.YES and (has_order or not positional):
                save_scope(self.ledger, other, [link for link in links if link.ids or link.subjects])
                return other
        scope = Scope(uuid.uuid4().hex, self.sighting.name, positional)
        save_scope(self.ledger, scope, links, self.sighting.layout if positional else None)
        return scope

    def _save_notes(self, scope: Scope) -> None:
        contents = self.ledger.content_digests(self.sighting.seen.contents)
        is_new = (contents != 0) & ~self._is_marked
        causes = np.where(self._by_subject != 0, self._by_subject, self._by_id)
        named, owned = is_new & (causes != 0), is_new & (self._by_subject != 0)
        copies = is_new & ~named & (self._by_content != 0)
        if not (named.any() or copies.any()):
            return
        table = self.sighting.table(scope.name)

        def names(values: Sequence[Any], column: int, which: Mask) -> Names:
            yes = np.ones(np.count_nonzero(which), bool)
            return Names(list(compress(values, which)), table[which, column], causes[which], yes, ~yes)

        ids, subjects = names(self.dataset.ids, ID, named), names(self.dataset.subjects or [], SUBJECT, owned)
        # A content that is marked already must not be marked again, or its surviving copies would count as erased.
        unmarked = np.where(self._by_content == 0, contents, np.uint64(0))
        entry = make_entry(self.ledger, scope, "", ids, subjects, unmarked[named, None])
        entry.add(scope.id, make_marks(Kind.COPY, table[copies, ID], self._by_content[copies]))
        for other, positions, of_positions in self._by_position:
            met = named & (of_positions != 0)
            entry.add(other.id, make_marks(Kind.ID, positions[met], of_positions[met]))
        self.ledger.log(NOTE, scope.id, entry, {})
