"""Noticing a dataset that the ledger knows under another name, where its erasures would not apply."""

import contextlib
import warnings
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path

from torch_unlearn.core.ids import Id, keys
from torch_unlearn.errors import UnlearningError
from torch_unlearn.store import layouts
from torch_unlearn.store.catalogue import Catalogue, mend_command
from torch_unlearn.store.ledger import Digests, Erased, Ledger
from torch_unlearn.store.record import Manifest, Record
from torch_unlearn.store.stale import open_checkpoint


def check_name(ledger: Ledger, chosen: bool, loses_examples: Callable[[Ledger], bool]) -> None:
    """Refuse a default name if another name's erasures fit this data. A `chosen` one is the user's word, and warns.

    A default name changes with a folder or a class, which nobody means as a readmission.
    """
    if chosen and ledger.erased():
        return
    for name in ledger.database.datasets():
        other = Ledger(ledger.path, name)
        if name == ledger.dataset or not other.erased() or not loses_examples(other):
            continue
        found = f"Examples of {ledger.dataset!r} match some that were erased from {name!r}"
        if not chosen:
            raise UnlearningError(
                f"{found}, according to {ledger.path}. Nothing was trained. If it is the same dataset, pass "
                f"name={name!r} to the DataModule; if it is another, pass name={ledger.dataset!r}. "
                "On the command line, that is --data.name."
            )
        warnings.warn(
            f"{found}, and are NOT left out here. If it is the same dataset, stop and pass name={name!r}.", stacklevel=2
        )


@dataclass(frozen=True)
class Alias:
    """A checkpoint of the same data under another name. `ledger` has that name, and `core` is digested under ours."""

    path: Path
    record: Record
    ledger: Ledger
    core: Digests
    layout: layouts.Layout | None

    def __str__(self) -> str:
        return (
            f"{self.path} holds an erased example, as it was trained on the same data under the name "
            f"{self.ledger.dataset!r}. Mend it with `{mend_command(self.path, self.record.probe)}` or delete it and "
            "its exports, and then repeat this request."
        )


def aliases(ledger: Ledger, manifest: Manifest, ids: list[Id], subjects: list[Id]) -> Iterator[Alias]:
    """Only checkpoints that hold one of `ids` or `subjects` are opened, unless an earlier request is still pending."""
    for name in ledger.database.datasets_with_files():
        if name == ledger.dataset:
            continue
        other, waiting = Ledger(ledger.path, name), bool(ledger.pending())
        named = Erased(set(other.digest(ids)), {}, dict.fromkeys(other.digest(subjects, "subject"), True))
        catalogue = Catalogue(other)
        for entry in catalogue.entries():
            if entry.kind == "export" or not (waiting or named.touches(catalogue.core(entry).digests)):
                continue
            with contextlib.suppress(UnlearningError):
                _, record = open_checkpoint(entry.path)
                if _same_data(manifest, record.manifest):
                    core = ledger.digests(record.manifest.ids, record.manifest.subjects)
                    yield Alias(entry.path, record, other, core, layouts.read(other, record.layout))


def translate(entry: Erased, ids: list[Id], subjects: list[Id], source: Ledger, target: Ledger) -> Erased:
    """A request for these ids and subjects, as another name digests it."""
    new = dict(zip(source.digest(ids), target.digest(ids), strict=True))
    new |= zip(source.digest(subjects, "subject"), target.digest(subjects, "subject"), strict=True)
    owned = {new[id_]: new[owner] for id_, owner in entry.owned.items() if id_ in new}
    return Erased({new[id_] for id_ in entry.ids}, owned, {new[d]: listed for d, listed in entry.subjects.items()})


def _same_data(first: Manifest, second: Manifest) -> bool:
    """Whether most ids that are in both cores have the same content, or the same named owner, in both."""
    places = {k: place for place, k in enumerate(keys(second.ids))}
    pairs = [(place, places[k]) for place, k in enumerate(keys(first.ids)) if k in places]
    here, there = [place for place, _ in pairs], [place for _, place in pairs]
    equal = int((first.fingerprints[here] == second.fingerprints[there]).all(1).sum())
    if first.subjects and second.subjects:
        owners, others = keys(first.subjects), keys(second.subjects)
        equal = max(equal, sum(isinstance(owners[a], str) and owners[a] == others[b] for a, b in pairs))
    return 2 * equal > len(pairs)
