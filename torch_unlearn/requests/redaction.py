"""Taking erased names out of the configs and audits that the library has written."""

from collections.abc import Sequence
from functools import partial
from pathlib import Path

from torch_unlearn.core.ids import Id, key, loose_form
from torch_unlearn.store import documents, files
from torch_unlearn.store.index import FileIndex
from torch_unlearn.store.marks import NAMES, Entry, ErasedSet, Kind
from torch_unlearn.store.record import RunRecord
from torch_unlearn.store.scopes import Scope, reach


def has_documents(index: FileIndex) -> bool:
    return bool(index.ledger.query("SELECT 1 FROM documents LIMIT 1"))


def redacted_texts(index: FileIndex, entries: Sequence[Entry], before: RunRecord, after: RunRecord) -> dict[Path, str]:
    """The new text of each document that has a name which `entries` erase, or a class that the core has lost."""
    if not has_documents(index):
        return {}
    ledger = index.ledger
    related = {link.other.id for link in reach(ledger, Scope.of(after)) if link.overlaps}
    numbered = set(index.class_digests(after.run).tolist())

    def is_lost_class(name: Id) -> bool:
        was_a_class = name in (before.manifest.classes or ()) or int(ledger.digest([name], "", "class")[0]) in numbered
        return was_a_class and name not in (after.manifest.classes or ())

    def is_erased(scope: str, dataset: str, marked: set[int], near: set[int], kind: str, name: Id) -> bool:
        if kind == "class" and scope in related and is_lost_class(name):
            return True
        loose = loose_form(key(name))
        exact, of_loose = ledger.digest([name, loose], dataset, "id" if kind == "id" else "subject").tolist()
        return exact in marked or of_loose in near

    texts = {}
    for name, scope, dataset in ledger.query("SELECT path, scope, name FROM documents JOIN scopes ON scope = id"):
        erased = ErasedSet(part for entry in entries for part in entry.marks.get(scope, []))
        marked, near = (set(erased.of(*kinds)["digest"].tolist()) for kinds in (NAMES, (Kind.NEAR,)))
        path = files.joined(index.folder, name)
        if (text := documents.without_erased(path, partial(is_erased, scope, dataset, marked, near))) is not None:
            texts[path] = text
    return texts
