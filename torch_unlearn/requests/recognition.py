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
from torch_unlearn.store.marks import CONTENT, ID, LABEL, SUBJECT, Digests, Mask, is_in
from torch_unlearn.store.record import Examples
from torch_unlearn.store.scopes import Link, Match, Scope, digest_table, label_checks, read_layout

# Files get edited and labels corrected, so this share of agreement is enough.
_AGREEMENT = 0.9
# Unrelated datasets share a few examples too, such as a blank image.
_OVERLAP = 0.05
_FEWEST_POSITIONS = 4


@dataclasses.dataclass(frozen=True)
class Comparison:
    """What a scope's latest cores say of a dataset. None stands for "there was nothing to compare".

    Attributes:
        overlaps: Whether the dataset has their contents, under whichever ids.
        shares_ids: Whether it has any of their ids.
        same_contents: Whether those ids have the same contents. Likewise `same_labels`.
        same_subjects: Whether the contents that both have belong to the same subjects.
        is_blind: Whether the cores have neither a content nor an id to go by.
    """

    overlaps: bool
    shares_ids: bool
    same_contents: bool | None
    same_labels: bool | None
    same_subjects: bool | None
    is_blind: bool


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

    def may_be(self, scope: Scope) -> bool:
        """Whether the dataset's name allows it to be a scope's. Only another name from the user rules that out."""
        return not self.is_named or scope.name == self.name

    def link(self, scope: Scope) -> Link:
        """How the dataset stands to a scope."""
        link = self._link_by_examples(scope)
        if link.overlaps or not self.may_be(scope) or not self.is_text[:, SUBJECT].any():
            return link
        # Other examples may well be of the same people, and a name of letters is rarely shared by chance.
        return dataclasses.replace(link, subjects=Match.PERHAPS)

    def _link_by_examples(self, scope: Scope) -> Link:
        theirs, contents = self._witnesses(scope)
        has_name, has_order = scope.name == self.name, self.dataset.positional and self.has_order_of(scope)
        if not (has_name or has_order or _overlaps(theirs, contents)):
            return Link(scope, Match.NO, Match.NO, overlaps=False)

        found, is_declared = self._compare(scope, theirs, contents), has_name and self.is_named
        both_positional = scope.positional and self.dataset.positional
        one_positional = scope.positional != self.dataset.positional
        is_confirmed = found.same_contents or (is_declared and not one_positional)
        if has_order or (is_confirmed and not both_positional):
            ids = Match.YES
        elif found.overlaps or found.same_labels is False or (one_positional and not found.shares_ids):
            ids = Match.NO
        elif both_positional and found.same_labels is None and read_layout(self.ledger, scope) is not None:
            # Only the order is known of that scope, and it differs.
            return Link(scope, Match.NO, Match.YES if is_declared else Match.PERHAPS)
        else:
            ids = Match.YES if is_declared else Match.PERHAPS

        if found.overlaps and found.same_subjects is not None:
            subjects = Match.YES if found.same_subjects else Match.NO
        else:
            subjects = Match.YES if found.overlaps or is_declared else ids
        return Link(
            scope, ids, subjects, bool(ids or subjects or found.overlaps or (scope.positional and found.is_blind))
        )

    def _compare(self, scope: Scope, theirs: Digests, contents: Digests) -> Comparison:
        ours = self.table(scope.name)
        shared = theirs[is_in(theirs[:, ID], ours[contents != 0, ID])]
        order = ours[:, ID].argsort()
        rows = order[ours[:, ID].searchsorted(shared[:, ID], sorter=order)]

        owned = theirs[is_in(theirs[:, CONTENT], contents[contents != 0]) & (theirs[:, SUBJECT] != 0)]
        has_same_owner = is_in(owned[:, CONTENT] ^ owned[:, SUBJECT], contents ^ ours[:, SUBJECT])
        return Comparison(
            overlaps=_overlaps(theirs, contents),
            shares_ids=bool(len(shared)),
            same_contents=_agrees(shared[:, CONTENT], contents[rows]),
            same_labels=_agrees(shared[:, LABEL], label_checks(self.seen.labels[rows].tolist())),
            same_subjects=_nearly_all(has_same_owner) if self.dataset.subjects else None,
            is_blind=not len(shared) and not theirs[:, CONTENT].any(),
        )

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


def _overlaps(theirs: Digests, contents: Digests) -> bool:
    return bool(len(theirs) and is_in(theirs[:, CONTENT], contents[contents != 0]).mean() >= _OVERLAP)


def _agrees(theirs: Digests, ours: Digests) -> bool | None:
    """Whether nearly all values that both know are equal."""
    return _nearly_all((theirs == ours)[(theirs != 0) & (ours != 0)])


def _nearly_all(flags: Mask) -> bool | None:
    return bool(flags.mean() >= _AGREEMENT) if len(flags) else None
