"""From the names in a request to the examples that it erases, and to the marks that the ledger keeps of them."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import compress
from typing import Any

import numpy as np
from numpy.typing import NDArray

from torch_unlearn.core.ids import Id, key, keys
from torch_unlearn.errors import UnlearningError, some
from torch_unlearn.requests.datasets import Split
from torch_unlearn.requests.parse import Request, refuse_mixed_up, refuse_near_misses
from torch_unlearn.store import layouts
from torch_unlearn.store.cores import Core
from torch_unlearn.store.index import FileIndex
from torch_unlearn.store.ledger import Ledger
from torch_unlearn.store.marks import (
    CONTENT,
    EVERYWHERE,
    ID,
    NAMES,
    SUBJECT,
    Digests,
    Entry,
    ErasedSet,
    Kind,
    Mask,
    causes_of,
    is_in,
    make_marks,
)
from torch_unlearn.store.record import RunRecord
from torch_unlearn.store.scopes import Match, Scope, all_scopes, loose_digests, reach, read_layout


@dataclass
class Names:
    """Some ids, or some subjects, that are to be erased.

    Attributes:
        digests: Their digests in their own scope.
        causes: For each, what stands for the name in the request that leads to it.
        is_read: Whether the content of the example, or of the subject's examples, is known.
        is_unchecked: Whether it was found nowhere, and so may be misspelt.
    """

    names: list[Id]
    digests: Digests
    causes: Digests
    is_read: Mask
    is_unchecked: Mask


def make_entry(ledger: Ledger, scope: Scope, selection: str, ids: Names, subjects: Names, contents: Digests) -> Entry:
    """The marks of an erasure in every scope that it concerns. `contents` has a row of digests for each id."""
    entry = Entry(selection)
    for column in contents.T:
        entry.add(EVERYWHERE, make_marks(Kind.CONTENT, column, ids.causes))
    for link in reach(ledger, scope):
        for what, part, read, unread in (
            ("id", ids, Kind.ID, Kind.UNREAD_ID),
            ("subject", subjects, Kind.SUBJECT, Kind.UNREAD_SUBJECT),
        ):
            if not part.names:
                continue
            other, match, causes = link.other, link.match(what), part.causes
            if match is not Match.NO:
                digests = part.digests if other.name == scope.name else ledger.digest(part.names, other.name, what)
                kinds = np.where(part.is_read, read, unread) if match is Match.YES else Kind.DOUBT
                entry.add(other.id, make_marks(kinds, digests, causes))
            elif link.overlaps:
                marks = make_marks(np.where(part.is_read, Kind.FOREIGN, Kind.UNREAD_FOREIGN), causes, causes)
                entry.add(other.id, marks if part is subjects else marks[~is_in(marks["cause"], subjects.causes)])
            if match is Match.YES and part.is_unchecked.any() and (part is subjects or not scope.positional):
                unchecked = list(compress(part.names, part.is_unchecked))
                loose = loose_digests(ledger, unchecked, digests[part.is_unchecked], other.name, what)
                entry.add(other.id, make_marks(Kind.NEAR, loose, causes[part.is_unchecked]))
    return entry


class Targets:
    """The examples that a request erases. Making one reads those examples and no others, and changes nothing.

    Args:
        splits: The training set and then any others, where they are at hand.

    Attributes:
        ids: The ids that were named, and then those that go with a subject or were renamed.
        contents: For each id, the digest of its content in the dataset and that in the record, or 0.
    """

    def __init__(self, index: FileIndex, record: RunRecord, splits: Sequence[Split], request: Request) -> None:
        self.ledger, self.record, self.splits, self.request = index.ledger, record, splits, request
        self.cores = index.cores
        self.scope, self.table = Scope.of(record), index.cores.of(record).table
        self._model_ids = record.manifest.ids + record.validation.ids
        self._model_subjects = (record.manifest.subjects or []) + (record.validation.subjects or [])
        self.ids = self._names(list(request.ids.values()), "id")
        self.subjects = self._names(list(request.subjects.values()), "subject")
        self._check_ids()
        self._check_subjects()
        self._add_owned()
        self.contents = self._read()
        self._add_renamed()
        self.entry = make_entry(self.ledger, self.scope, record.selection, self.ids, self.subjects, self.contents)

    def _names(self, names: list[Id], what: str) -> Names:
        digests = self.ledger.digest(names, self.scope.name, what)
        is_unchecked = ~is_in(digests, self.table[:, ID if what == "id" else SUBJECT])
        for dataset in (split.dataset_ids for split in self.splits if names):
            known = dataset.indices if what == "id" else dataset.owned
            is_unchecked &= np.array([k not in known for k in keys(names)], dtype=bool)
        return Names(names, digests, causes_of(digests, self.scope.id), np.zeros(len(names), bool), is_unchecked)

    def _check_ids(self) -> None:
        def check(unknown: list[Id]) -> None:
            refuse_mixed_up(unknown, "id", self._model_subjects, "subject")
            refuse_near_misses(unknown, "Id", self._model_ids, "the core")
            for dataset in (split.dataset_ids for split in self.splits):
                refuse_mixed_up(unknown, "id", dataset.subjects or [], "subject")
                refuse_near_misses(unknown, "Id", dataset.ids, "the dataset")
            if unknown and self.splits:
                raise UnlearningError(
                    f"The dataset has no id {some(unknown)}. Nothing was changed: check the spelling. If the records "
                    "were already deleted from the dataset, send the request to a checkpoint without the dataset."
                )

        if self.splits or not self.scope.positional:
            self._check_unknown(self.ids, check)

    def _check_subjects(self) -> None:
        is_listed = bool(self.splits) and self.splits[0].dataset_ids.subjects is not None
        has_subjects = self.record.manifest.subjects is not None or any(s.dataset_ids.subjects for s in self.splits)
        if self.subjects.names and not has_subjects:
            raise UnlearningError("This run was given no `subjects`. Nothing was changed: pass the person's ids.")
        self.subjects.is_read[:] = is_listed

        def check(unknown: list[Id]) -> None:
            refuse_mixed_up(unknown, "subject", self._model_ids, "id")
            refuse_near_misses(unknown, "Subject", self._model_subjects, "the core")
            for dataset in (split.dataset_ids for split in self.splits):
                refuse_mixed_up(unknown, "subject", dataset.ids, "id")
                refuse_near_misses(unknown, "Subject", list(dataset.owned), "the dataset")

        self._check_unknown(self.subjects, check)

    def _check_unknown(self, part: Names, check: Callable[[list[Id]], None]) -> None:
        """A name that was erased before may be repeated. The ledger's history is read only to avert a refusal."""
        if not part.is_unchecked.any():
            return
        try:
            check(keys(list(compress(part.names, part.is_unchecked))))
        except UnlearningError:
            is_new = self.ledger.erased(self.scope.id).causes(part.digests, *NAMES) == 0
            check(keys(list(compress(part.names, part.is_unchecked & is_new))))

    def _add_ids(self, causes: dict[Id, int]) -> None:
        new = {id_: cause for id_, cause in causes.items() if key(id_) not in self.request.ids}
        old, none = self.ids, np.zeros(len(new), bool)
        self.ids = Names(
            old.names + list(new),
            np.concatenate([old.digests, self.ledger.digest(new, self.scope.name, "id")]),
            np.concatenate([old.causes, np.array(list(new.values()), np.uint64)]),
            np.concatenate([old.is_read, none]),
            np.concatenate([old.is_unchecked, none]),
        )

    def _add_owned(self) -> None:
        if not self.subjects.names:
            return
        owned: dict[Id, int] = {}
        causes = self.subjects.causes.tolist()
        for dataset in (split.dataset_ids for split in self.splits):
            for subject, cause in zip(self.request.subjects, causes, strict=True):
                owned |= dict.fromkeys(dataset.owned.get(subject, ()), cause)
        rows = np.flatnonzero(is_in(self.table[:, SUBJECT], self.subjects.digests))
        in_model = causes_of(self.table[rows, SUBJECT], self.scope.id).tolist()
        self._add_ids(owned | {self._model_ids[row]: cause for row, cause in zip(rows, in_model, strict=True)})

    def _read(self) -> Digests:
        contents = np.zeros((len(self.ids.names), 2), np.uint64)
        for split in self.splits:
            known = split.dataset_ids.indices
            found = {place: known[k] for place, k in enumerate(keys(self.ids.names)) if k in known}
            if found:
                read = split.identify(list(found.values()))
                contents[list(found), 0] = self.ledger.content_digests(read.contents)
                if split.dataset_ids.positional:
                    self._check_order(list(found.values()), layouts.layout_of(read.fingerprints))
        rows = self.table[is_in(self.table[:, ID], self.ids.digests)]
        order = self.ids.digests.argsort()
        contents[order[self.ids.digests.searchsorted(rows[:, ID], sorter=order)], 1] = rows[:, CONTENT]
        contents[contents[:, 0] == contents[:, 1], 1] = 0
        self.ids.is_read[:] = contents.any(1)
        return contents

    def _check_order(self, indices: list[int], checks: layouts.Layout) -> None:
        layout = read_layout(self.ledger, self.scope)
        if layout is not None and ((layout[indices] != checks) & (layout[indices] != 0) & (checks != 0)).any():
            raise layouts.shifted(self.scope.name, "their order or their preprocessing has changed")

    def _add_renamed(self) -> None:
        """An example of the model with an erased content is a copy only if it is still in the training set."""
        rows = np.flatnonzero(is_in(self.table[:, CONTENT], self.contents[self.contents != 0]))
        rows = rows[~is_in(self.table[rows, ID], self.ids.digests)]
        is_gone = [
            bool(self.splits) and key(self._model_ids[r]) not in self.splits[0].dataset_ids.indices for r in rows
        ]
        rows = rows[(rows >= len(self.record.manifest.ids)) | np.array(is_gone, dtype=bool)]
        if len(rows):
            cause_of = dict(zip(self.contents.ravel().tolist(), self.ids.causes.repeat(2).tolist(), strict=True))
            self._add_ids({self._model_ids[row]: cause_of[int(self.table[row, CONTENT])] for row in rows})
            self.ids.is_read[len(self.contents) :] = True
            self.contents = np.pad(self.contents, ((0, len(self.ids.names) - len(self.contents)), (0, 0)))

    def add_what_is_known_of(self, cores: Sequence[Core]) -> None:
        """Mark the contents that other runs' cores know the ids and subjects to have."""
        for core in (core for core in cores if core.selection != self.entry.selection):
            marks, contents = ErasedSet(self.entry.marks.get(core.scope, [])), core.table[:, CONTENT]
            causes = marks.causes(core.table[:, [ID, SUBJECT]], *NAMES).max(1, initial=0)
            self.entry.add(EVERYWHERE, make_marks(Kind.CONTENT, contents[causes != 0], causes[causes != 0]))
            if self.request.ids and self.splits and not contents.any():
                self._doubt_renamed(core, marks.of(Kind.ID, Kind.UNREAD_ID))

    def _doubt_renamed(self, core: Core, marks: NDArray[Any]) -> None:
        """A core of format 1 has no contents. Any id of its that the dataset lacks may be an erased one's old id."""
        is_named = is_in(marks["cause"], self.ids.causes[: len(self.request.ids)])
        causes = marks["cause"][is_named & ~is_in(marks["digest"], core.table[:, ID])]
        if len(causes):
            (name,) = (scope.name for scope in all_scopes(self.ledger) if scope.id == core.scope)
            known = self.ledger.digest((id_ for split in self.splits for id_ in split.dataset_ids.ids), name, "id")
            is_erased = self.cores.erased_since_clean(core).holds(core.table)
            if not is_in(core.table[~is_erased, ID], known).all():
                self.entry.add(core.scope, make_marks(Kind.FOREIGN, causes, causes))

    def references(self) -> dict[str, Digests]:
        """The causes that each reference is for. None at all stands for the whole request."""
        reference = self.request.reference
        if not isinstance(reference, dict):
            return {} if reference is None else {reference: np.zeros(0, np.uint64)}
        causes: dict[str, list[int]] = {}
        for names, part in ((self.request.ids, self.ids), (self.request.subjects, self.subjects)):
            for name, cause in zip(names, part.causes.tolist(), strict=False):
                if name in reference:
                    causes.setdefault(reference[name], []).append(cause)
        return {text: np.array(values, np.uint64) for text, values in causes.items()}
