"""Recognising a dataset among those that a ledger knows, by its content."""

import contextlib
import dataclasses
from functools import cached_property

import numpy as np

from torch_unlearn.errors import UnlearningError
from torch_unlearn.requests.datasets import DatasetIds, Identities
from torch_unlearn.store import layouts
from torch_unlearn.store.headers import read_header
from torch_unlearn.store.index import FileIndex
from torch_unlearn.store.marks import CONTENT, ID, LABEL, SUBJECT, Digests, is_in
from torch_unlearn.store.record import Examples
from torch_unlearn.store.scopes import Link, Match, Scope, digest_table, label_checks, read_layout

# Files get edited and labels corrected, so this share of agreement is enough.
_AGREEMENT = 0.9
# Unrelated datasets share a few examples too, such as a blank image.
_OVERLAP = 0.05
_FEWEST_POSITIONS = 4


class Sighting:
    """A dataset as far as it has been read, to be compared with the cores of the ledger's scopes.

    Args:
        name: The dataset's name.
        is_named: Whether the user chose that name. A default name proves nothing.
    """

    def __init__(self, index: FileIndex, dataset: DatasetIds, name: str, is_named: bool) -> None:
        self.index, self.ledger, self.dataset, self.name, self.is_named = index, index.ledger, dataset, name, is_named
        self.seen = Identities.blank(len(dataset.ids))
        self._tables: dict[str, Digests] = {}

    def table(self, name: str) -> Digests:
        """The digests of the ids and subjects, as a dataset of that name has them."""
        if name not in self._tables:
            examples = Examples(self.dataset.ids, self.dataset.subjects, self.seen.contents)
            self._tables[name] = digest_table(self.ledger, examples, name)
        return self._tables[name]

    @cached_property
    def is_text(self) -> np.ndarray:
        """For each example, whether its id and whether its subject is more than a number."""
        columns = (self.dataset.ids, self.dataset.subjects or [0] * len(self.dataset.ids))
        return np.array([[isinstance(name, str) and not name.isdigit() for name in column] for column in columns]).T

    @property
    def layout(self) -> layouts.Layout:
        return layouts.layout_of(self.seen.fingerprints)

    def has_order_of(self, scope: Scope) -> bool:
        """Whether each position holds what it holds in a scope whose ids are positions."""
        theirs = read_layout(self.ledger, scope)
        if theirs is None:
            return False
        ours = self.layout[: len(theirs)]
        is_telling = scope.name == self.name or np.count_nonzero(ours & theirs[: len(ours)]) >= _FEWEST_POSITIONS
        return bool(is_telling and layouts.agree(ours, theirs))

    def link(self, scope: Scope) -> Link | None:
        """How the dataset stands to a scope, or None if nothing connects them."""
        theirs, contents = self._witnesses(scope)
        is_found = is_in(theirs[:, CONTENT], contents[contents != 0])
        overlaps = bool(len(theirs)) and is_found.mean() >= _OVERLAP
        has_name, has_order = scope.name == self.name, self.dataset.positional and self.has_order_of(scope)
        if not (overlaps or has_name or has_order):
            return None

        ours = self.table(scope.name)
        shared = theirs[is_in(theirs[:, ID], ours[contents != 0, ID])]
        order = ours[:, ID].argsort()
        rows = order[ours[:, ID].searchsorted(shared[:, ID], sorter=order)]
        same_content = _agrees(shared[:, CONTENT], contents[rows])
        same_labels = _agrees(shared[:, LABEL], label_checks(self.seen.labels[rows].tolist()))
        owners = theirs[is_found & (theirs[:, SUBJECT] != 0)] if self.dataset.subjects else theirs[:0]
        is_same_owner = is_in(owners[:, CONTENT] ^ owners[:, SUBJECT], contents ^ ours[:, SUBJECT])

        is_declared = has_name and self.is_named
        by_position = scope.positional or self.dataset.positional
        both_positional = scope.positional and self.dataset.positional
        if has_order or (same_content and not both_positional) or (is_declared and not by_position):
            ids = Match.YES
        elif overlaps or same_labels is False or (by_position and not both_positional and not len(shared)):
            ids = Match.NO
        elif both_positional and same_labels is None and read_layout(self.ledger, scope) is not None:
            # Only the order is known of that scope, and it differs.
            return Link(scope, Match.NO, Match.YES if is_declared else Match.PERHAPS)
        else:
            ids = Match.YES if is_declared else Match.PERHAPS

        if overlaps and len(owners):
            subjects = Match.YES if is_same_owner.mean() >= _AGREEMENT else Match.NO
        else:
            subjects = Match.YES if overlaps or is_declared else ids
        is_older = scope.positional and not len(shared) and not theirs[:, CONTENT].any()
        return Link(scope, ids, subjects) if overlaps or ids or subjects or is_older else None

    def _witnesses(self, scope: Scope) -> tuple[Digests, Digests]:
        """The digests of some of a scope's examples, and this dataset's contents in the same form."""
        theirs = self.index.cores.recent(scope)
        if theirs[:, CONTENT].any():
            return theirs[theirs[:, CONTENT] != 0], self.ledger.content_digests(self.seen.contents)
        # Format 1 knows no contents, but its checkpoints have fingerprints.
        for file in self.index.tracked() if len(theirs) else ():
            core = self.index.cores.get(file.core)
            with contextlib.suppress(UnlearningError):
                record = read_header(file.path).record if core and core.scope == scope.id else None
                if record is not None and record.scope == scope.id:
                    manifest = dataclasses.replace(record.manifest, contents=record.manifest.fingerprints)
                    theirs = digest_table(self.ledger, manifest, scope.name)
                    theirs[:, LABEL] = self.index.cores.of(record).table[: len(theirs), LABEL]
                    return theirs, self.ledger.content_digests(self.seen.fingerprints)
        return theirs, self.ledger.content_digests(self.seen.contents)


def _agrees(theirs: Digests, ours: Digests) -> bool | None:
    """Whether nearly all values that both know are equal, or None if there are none."""
    known = (theirs != 0) & (ours != 0)
    return bool((theirs == ours)[known].mean() >= _AGREEMENT) if known.any() else None
