"""The steps of a request: check it, record it, bring every stored model up to date, mark it done.

What is left to do is never stored. It is whatever files the erased set still touches, so any later request
finishes one that was cut short. All steps run under the ledger's lock.
"""

import contextlib
import logging
import shlex
import weakref
from collections.abc import Iterator
from pathlib import Path
from typing import Any, Protocol

import torch

from torch_unlearn.core.ids import as_ids, keys
from torch_unlearn.core.receipt import Capacity, Receipt
from torch_unlearn.errors import PendingError, UnlearningError
from torch_unlearn.store import layouts, stale
from torch_unlearn.store.catalogue import Catalogue, Entry, mend_command
from torch_unlearn.store.ledger import Digests, Erased
from torch_unlearn.store.record import Record
from torch_unlearn.store.renaming import Alias, aliases, translate
from torch_unlearn.store.roster import DatasetIds, parse_request, refuse_mixed_up, refuse_unknown
from torch_unlearn.store.stale import Changes, Loaded, Successor


class Listener(Protocol):
    def on_erasure(self, ledger: Path) -> None: ...


# Whoever holds a model in this process hears of each accepted request, so that a stale one is not served.
LISTENERS: weakref.WeakSet[Listener] = weakref.WeakSet()


class Erasure:
    """A checked request against the model that `record` describes. Making one changes nothing.

    Attributes:
        keep: For each example of the record's core, whether it survives this request and all earlier ones.
    """

    def __init__(
        self,
        catalogue: Catalogue,
        record: Record,
        roster: DatasetIds | None,
        entries: list[Entry],
        indices: Any = None,
        ids: Any = None,
        subjects: Any = None,
    ) -> None:
        self.catalogue, self.ledger, self.record = catalogue, catalogue.ledger, record
        self.verified = roster is not None
        self.number: int | None = None
        self.layout = layouts.read(self.ledger, record.layout) if record.layout else None
        size = None if self.layout is None else len(self.layout)
        if roster is not None and roster.positional:
            if record.layout is None:
                raise UnlearningError("The run has ids of its own and this dataset has none. Pass it the same `ids`.")
            if size not in (None, len(roster.ids)):
                raise layouts.shifted(self.ledger, f"its length went from {size:,} to {len(roster.ids):,}")
        indices, ids = as_ids(indices, "indices"), as_ids(ids)
        if record.layout is not None:
            refuse_unknown(
                [k for k in keys(ids + indices) if isinstance(k, str)], "Id", lambda: record.manifest.ids, None
            )
        self.request = parse_request(indices, ids, subjects, roster, record.layout is not None, size)
        self._own = self.ledger.core(record.manifest)
        self._survey(entries)
        self._name(roster)
        self._named = keys(self.removed + self.unused), [*self.request.subjects]
        self._aliases = list(aliases(self.ledger, record.manifest, *self._named))
        erased = self.ledger.erased()
        self.stale = erased.touches(self._own) or self.entry.touches(self._own)
        self.keep = [True] * len(self._own.ids)
        if self.stale:
            pairs = zip(erased.survivors(self._own), self.entry.survivors(self._own), strict=True)
            self.keep = [before and now for before, now in pairs]

    def _survey(self, entries: list[Entry]) -> None:
        self._entries = entries
        # An export takes a full read to recognise, so that waits until a request touches it.
        self._intact = {entry: entry.is_intact() for entry in entries if entry.kind != "export"}

    def _present(self, entry: Entry) -> bool:
        if entry not in self._intact:
            self._intact[entry] = entry.is_intact()
        return self._intact[entry]

    def _name(self, roster: DatasetIds | None) -> None:
        """Turn the request into digests, and sort its ids into those that some model used and the rest."""
        ledger, manifest, request = self.ledger, self.record.manifest, self.request
        if request.subjects and manifest.subjects is None and (roster is None or roster.subjects is None):
            raise UnlearningError("This run was given no `subjects`. Nothing was changed: pass the person's ids.")
        subjects = dict(zip(ledger.digest(request.subjects, "subject"), request.subjects, strict=True))
        named = dict(zip(ledger.digest(request.ids), request.ids.values(), strict=True))
        self.entry = Erased(set(named), {}, dict.fromkeys(subjects, roster is not None and roster.subjects is not None))
        for digest, subject in subjects.items():
            owned = roster.owned.get(subject, []) if roster else []
            named |= (found := dict(zip(ledger.digest(owned), owned, strict=True)))
            self.entry.owned |= dict.fromkeys(found, digest)
        cores = [self._own]
        for entry in self._entries:
            core = self.catalogue.core(entry).digests
            if core not in cores and self.entry.touches(core) and self._present(entry) and self._comparable(entry):
                cores.append(core)
        for core in cores if subjects else ():
            pairs = zip(core.ids, core.subjects or (), strict=False)
            self.entry.owned |= {id_: owner for id_, owner in pairs if owner in subjects}
        if subjects:
            named |= {d: id_ for d, id_ in zip(self._own.ids, manifest.ids, strict=True) if d in self.entry.owned}
        used = set().union(*(core.id_set.intersection(named) for core in cores))
        self.removed = [id_ for digest, id_ in named.items() if digest in used]
        unused = {digest: id_ for digest, id_ in named.items() if digest not in used}
        self.unused = list(unused.values())

        erased = ledger.erased()
        unknown = keys([id_ for d, id_ in unused.items() if d not in erased.ids and d not in erased.owned])
        if roster is not None:
            unknown = [k for k in unknown if k not in roster.indices]
        refuse_mixed_up(unknown, "id", manifest.subjects or [], "subject")
        if self.record.layout is None or roster is not None:
            refuse_unknown(unknown, "Id", lambda: manifest.ids, roster.ids if roster else None)
        strangers = {d: k for d, k in subjects.items() if not any(d in core.subject_set for core in cores)}
        listed = roster.subjects if roster else None
        unknown = [k for d, k in strangers.items() if d not in erased.subjects and not (roster and k in roster.owned)]
        refuse_mixed_up(unknown, "subject", manifest.ids, "id")
        refuse_unknown(unknown, "Subject", lambda: manifest.subjects or [], listed)
        self.unverified_subjects = [request.subjects[k] for k in strangers.values()] if listed is None else []

    def _comparable(self, entry: Entry) -> bool:
        """Whether an id means the same example in that file's run as in this one."""
        other = self.catalogue.core(entry).layout
        if self.layout is None or other in (None, self.record.layout) or entry.run == self.record.run:
            return True
        checks = layouts.read(self.ledger, other)
        return checks is None or layouts.agree(self.layout, checks)

    def _affected(self, *erased: Erased) -> list[Entry]:
        """The recorded files that may have been trained on an erased example."""
        return [entry for entry in self._entries if any(self._obstacle(entry, part) is not None for part in erased)]

    def _obstacle(self, entry: Entry, erased: Erased) -> str | None:
        """None if the file is clean, else why it cannot be mended by id, or "" if it can."""
        core = self.catalogue.core(entry).digests
        if erased and not self._comparable(entry):
            return "its dataset has this one's name but another order, so an index means another example there"
        unlisted = [subject for subject, listed in erased.subjects.items() if not listed and core.subjects is None]
        if unlisted and not all(map(self.ledger.erased().subjects.get, unlisted)):
            return "its run was given no subjects, so the request must be repeated with the dataset"
        return "" if erased.touches(core) else None

    def _elsewhere(self, *erased: Erased) -> list[Alias]:
        return [alias for alias in self._aliases if any(part.touches(alias.core) for part in erased)]

    def accept(self) -> None:
        """Record the request. From here on it cannot be lost."""
        if not self.request:
            return
        # A request that touches nothing is done as soon as it is recorded, which saves a second commit.
        touched = self.stale or self._affected(self.entry) or self._elsewhere(self.entry)
        done = not touched and all(self._intact.values())
        counts = {"removed": len(self.removed), "unused": len(self.unused), "subjects": len(self.request.subjects)}
        counts["unverified"] = (0 if self.verified else len(self.unused)) + len(self.unverified_subjects)
        with self.ledger.transaction() as db:
            self.number = self.ledger.log(db, "forget", self.entry, counts, self.record.layout, done)
            layouts.blank(db, self.record.layout, self.layout, self._named[0])
            # Recorded under their names too, the request makes those files stale wherever they are used.
            for alias in {alias.ledger.dataset: alias for alias in self._elsewhere(self.entry)}.values():
                entry = translate(self.entry, *self._named, self.ledger, alias.ledger)
                alias.ledger.log(db, "forget", entry, counts, alias.record.layout, done=False)
                layouts.blank(db, alias.record.layout, alias.layout, self._named[0])
        for listener in list(LISTENERS):
            listener.on_erasure(self.ledger.path)

    def preview(self) -> Receipt:
        """The receipt that carrying the request out would give."""
        both = self.entry, self.ledger.erased()
        affected = [entry for entry in self._affected(*both) if self._present(entry)]
        mended = [entry for entry in affected if self._mendable(entry, *both)]
        stuck = [entry for entry in affected if entry not in mended or self._obstacle(entry, self.entry)]
        changes = Changes(replaced=[str(entry.path) for entry in mended])
        pending = [self._advice(entry, self.entry) for entry in stuck] + [*map(str, self._elsewhere(self.entry))]
        return self._receipt(self.stale, changes, [], pending)

    def _mendable(self, entry: Entry, *erased: Erased) -> bool:
        if not self._comparable(entry) or not any(part.touches(self.catalogue.core(entry).digests) for part in erased):
            return False
        siblings = (other for other in self._entries if other.run == entry.run and self._present(other))
        return entry.run == self.record.run or any(other.kind == "probe" for other in siblings)

    def finish(
        self,
        successor: Successor,
        changes: Changes,
        purge: bool,
        opened: dict[Path, Loaded],
        device: torch.device = stale.CPU,
    ) -> Receipt:
        """Deal with every file that is still stale. `opened` holds checkpoints that are already in memory.

        The probes of this run are solved on `device`, and those of other runs on the CPU.
        """
        erased = self.ledger.erased()
        if changes.replaced or changes.deleted:
            self._survey(self.catalogue.sweep())
        mendable = [e for e in self._affected(erased) if self._present(e) and self._mendable(e, erased)]
        for entry in sorted(mendable, key=lambda entry: entry.kind != "probe"):
            if entry.kind == "probe":
                loaded = opened.get(entry.path) or stale.open_checkpoint(entry.path)
                solver = device if entry.run == self.record.run else stale.CPU
                opened[entry.path] = stale.mend_probe(self.catalogue, entry, loaded, changes, solver)
            else:
                source = successor(entry) if entry.run == self.record.run else self._sibling(entry)
                stale.replace(self.catalogue, entry, source, changes)
        if mendable:
            self._survey(self.catalogue.sweep())
        stuck = [entry for entry in self._affected(erased) if self._present(entry)]
        # Where it is unknown whether a file holds the example at all, only its owner may remove it.
        for entry in [entry for entry in stuck if purge and not self._obstacle(entry, erased)]:
            stale.delete(self.catalogue, entry, changes)
            stuck.remove(entry)
        lost = [entry for entry in self._entries if not self._intact.get(entry, True)]
        edited = {entry.path: found for entry in lost if (found := self._stale_stranger(entry.path)) is not None}

        def blockers(request: Erased) -> list[str]:
            return [self._advice(entry, request) for entry in stuck if self._obstacle(entry, request) is not None] + [
                f"{path} was changed by another program and holds an erased example. Run: {mend_command(path, probe)}"
                for path, (core, probe) in edited.items()
                if request.touches(core)
            ]

        if pending := self.ledger.pending():
            done = [n for n, request in pending.items() if not blockers(request) and not self._elsewhere(request)]
            with self.ledger.transaction() as db:
                self.ledger.complete(db, done)
        touched = self._affected(self.entry, *pending.values())
        skipped = [str(entry.path) for entry in lost if entry in touched and entry.path not in edited]
        retrained = self.stale or bool(changes.replaced)
        own = blockers(self.entry if self.request else erased)
        others = self._elsewhere(self.entry) if self.request else self._elsewhere(*pending.values())
        return self._receipt(retrained, changes, skipped, [*own, *map(str, others)])

    def _sibling(self, export: Entry) -> Loaded:
        probe = next(e for e in self._entries if e.run == export.run and e.kind == "probe" and self._present(e))
        return stale.open_checkpoint(probe.path)

    def _stale_stranger(self, path: Path) -> tuple[Digests, bool] | None:
        """The core of a checkpoint that has taken a recorded file's place, such as a restored backup."""
        with contextlib.suppress(UnlearningError):
            _, record = stale.open_checkpoint(path)
            if record.dataset == self.ledger.dataset:
                return self.ledger.digests(record.manifest.ids, record.manifest.subjects), record.probe
        return None

    def _advice(self, entry: Entry, request: Erased) -> str:
        remove = f"rm {shlex.quote(str(entry.path))}"
        if obstacle := self._obstacle(entry, request):
            return f"{entry.path} may hold an erased example: {obstacle}. Check it, or remove it: {remove}"
        mend = "mend a checkpoint of that run" if entry.kind == "export" else f"run: {mend_command(entry.path, False)}"
        return f"{entry.path} is from another run and holds an erased example. Delete it (purge does), or {mend}"

    def _receipt(self, retrained: bool, changes: Changes, skipped: list[str], pending: list[str]) -> Receipt:
        return Receipt(
            retrained=retrained,
            removed=self.removed,
            unused=self.unused,
            unverified=[] if self.verified else list(self.unused),
            copies=list(dict.fromkeys(changes.copies)),
            capacity=Capacity(self.keep.count(True), self.record.selected),
            unverified_subjects=self.unverified_subjects,
            replaced=list(dict.fromkeys(changes.replaced)),
            deleted=changes.deleted,
            skipped=skipped,
            pending=pending,
            request=self.number,
        )


@contextlib.contextmanager
def unfinished() -> Iterator[None]:
    """Report a failure after a request was accepted as what it is: not a refusal."""
    try:
        yield
    except Exception as error:
        raise PendingError(
            f"The request is recorded but not finished, because of {type(error).__name__}: {error}\n"
            "Remove the cause, then send any request, even an empty one, to finish it."
        ) from error
    except BaseException:
        logging.getLogger(__name__).warning("Interrupted: the request is pending. Any later request finishes it.")
        raise
