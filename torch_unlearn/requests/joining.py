"""New data that joins a run: which of it may be used, and what the ledger then knows the run's dataset by."""

import uuid
from collections.abc import Sequence

import numpy as np

from torch_unlearn.core.ids import Id, keys
from torch_unlearn.errors import UnlearningError, some
from torch_unlearn.requests.datasets import Split
from torch_unlearn.requests.screening import Screening
from torch_unlearn.store import layouts
from torch_unlearn.store.index import FileIndex
from torch_unlearn.store.marks import CONTENT, Kind, Mask, is_in
from torch_unlearn.store.record import RunRecord
from torch_unlearn.store.scopes import Link, Match, Scope, all_scopes, reach, read_layout, save_scope
from torch_unlearn.store.survey import Survey

# This many examples show whether a dataset has a run's first ones at their positions.
_WITNESSES = 64


def surviving(index: FileIndex, record: RunRecord) -> RunRecord:
    """The record without its erased examples. A grown core counts as clean, so one that may not be is refused."""
    if len(record.manifest.ids) and not record.manifest.contents.any():
        raise UnlearningError(
            "This core has format 1, which does not know its examples by content, so new ones cannot be checked "
            "against it. Nothing was changed: reselect once, with the data that the run was trained on."
        )
    core = index.cores.of(record)
    erased = index.cores.erased_since_clean(core, record)
    holds = erased.holds(core.table)
    if (doubt := erased.doubt(core.table[~holds])) is not None:
        raise UnlearningError(f"The core may hold an erased example: {doubt.value}. Nothing was changed.")
    return index.cores.shrink(record, ~holds)


def refuse_superseded(survey: Survey, record: RunRecord) -> None:
    """Refuse to grow an old core, as it would replace a later one whose data may be gone."""
    for file in survey.present.values():
        core = survey.index.cores.get(file.core)
        is_later = file.run == record.run and file.generation > record.generation
        if is_later and file.kind == record.kind and core is not None and core.selection != record.selection:
            raise UnlearningError(
                f"{file.path} holds a later core of this run, which would be lost. Nothing was changed: extend that "
                "checkpoint."
            )


def run_layout(index: FileIndex, record: RunRecord) -> layouts.Layout | None:
    """The order of a run's examples, if its ids are their positions."""
    return read_layout(index.ledger, Scope.of(record)) if record.positional else None


def has_positions(split: Split, indices: Sequence[int], layout: layouts.Layout) -> bool | None:
    """Whether those of some examples whose ids are a run's positions are the run's. None if none has such an id."""
    ids = keys(split.dataset_ids.ids)
    numbered = {
        index: k for index in indices if isinstance(k := ids[index], int) and 0 <= k < len(layout) and layout[k]
    }
    if not numbered:
        return None
    sample = list(numbered)[:: -(-len(numbered) // _WITNESSES)]
    checks = layouts.layout_of(split.identify(sample).fingerprints)
    return layouts.agree(checks, layout[[numbered[index] for index in sample]])


class JoiningScreening(Screening):
    """New data against a ledger. It shares no content with the old, and is the same dataset on the user's word.

    So its ids and subjects mean what they mean in the run's scope. Other scopes are recognised as at a first fit.
    """

    def __init__(self, index: FileIndex, split: Split, record: RunRecord, is_named: bool) -> None:
        super().__init__(index, split, record.dataset, is_named, Scope.of(record))
        self.record, self.layout = record, run_layout(index, record)
        self._inherited = reach(self.ledger, Scope.of(record))

    def survivors(self, may_read_erased: bool = True) -> Mask:
        keep = super().survivors(may_read_erased)
        if self.layout is not None:
            self._check_positions(self.layout, keep)
        return keep

    def _check_positions(self, layout: layouts.Layout, keep: Mask) -> None:
        ids, size = keys(self.dataset.ids), len(layout)
        if has_positions(self.split, np.flatnonzero(keep).tolist(), layout) is False:
            taken = [k for k in ids if isinstance(k, int) and 0 <= k < size]
            raise UnlearningError(
                f"The run's ids are the positions of its {size:,} examples, so {some(taken, 3)} mean other examples "
                f"than these. Nothing was changed: pass ids=range({size}, {size + len(ids)})."
            )
        is_new = np.array([not (isinstance(k, int) and 0 <= k < size) for k in ids])
        contents = self.ledger.content_digests(self.sighting.seen.contents[is_new])
        is_renumbered = is_in(self.index.cores.of(self.record).table[:, CONTENT], contents[contents != 0])
        if is_renumbered.any() and len(self.ledger.erased(self.record.scope).unread(Kind.UNREAD_ID, Kind.ID)):
            raise layouts.shifted(
                self.record.dataset, "some were erased without the dataset, and old ones have new ids"
            )

    def _links(self) -> list[Link]:
        sure = {link.other for link in self._inherited if link.ids == link.subjects == Match.YES}
        return self._inherited + [self.sighting.link(scope) for scope in all_scopes(self.ledger) if scope not in sure]

    def _is_recognised(self, link: Link) -> bool:
        return link not in self._inherited

    def save(self) -> Scope:
        """Enter the scope of the grown dataset. The caller holds the lock."""
        with self.ledger.transaction():
            self.scope, layout = self._grown_scope()
            save_scope(self.ledger, self.scope, self._links(), layout)
            return super().save()

    def _grown_scope(self) -> tuple[Scope, layouts.Layout | None]:
        """Other runs may count on the length of a scope of positions, so more of them make a new one."""
        own = Scope.of(self.record)
        if self.layout is None:
            return own, None
        size, indices = len(self.layout), self.dataset.indices
        added: set[Id] = indices.keys() - range(size)
        if not added:
            return own, None
        following = range(size, size + len(added))
        if added != set(following):
            return Scope(uuid.uuid4().hex, own.name, False), None
        layout = np.concatenate([self.layout, self.sighting.layout[[indices[k] for k in following]]])
        return Scope(uuid.uuid4().hex, own.name, True), layout
