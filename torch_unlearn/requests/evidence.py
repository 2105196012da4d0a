"""What the ledger and the files say of one person or example."""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from torch_unlearn.core.ids import Id, key, loose_form
from torch_unlearn.requests.plan import verdict
from torch_unlearn.store import files
from torch_unlearn.store.index import TrackedFile
from torch_unlearn.store.marks import (
    ID,
    LOOSE_ID,
    LOOSE_SUBJECT,
    MARK,
    NAMES,
    SUBJECT,
    Digests,
    Entry,
    ErasedSet,
    Kind,
    is_in,
)
from torch_unlearn.store.scopes import all_scopes, reach
from torch_unlearn.store.survey import Survey


class Row(NamedTuple):
    """The marks that one entry of the ledger made in one scope."""

    request: int
    scope: str
    selection: str
    marks: NDArray[Any]

    def caused_by(self, causes: Digests) -> "Row":
        return self._replace(marks=self.marks[is_in(self.marks["cause"], causes)])

    def naming(self, exact: int, loose: int) -> "Row":
        """Only the marks of one name, given the digests of its spelling and of its loose form."""
        digests, kinds = self.marks["digest"], self.marks["kind"]
        is_exact = (digests == exact) & np.isin(kinds, [*NAMES, Kind.LIFTED])
        return self._replace(marks=self.marks[is_exact | ((digests == loose) & (kinds == Kind.NEAR))])


class Evidence:
    """A project's history, read once, to be asked about any name.

    Args:
        own: A file whose dataset the names belong to. Without one, they may be of any dataset.
    """

    def __init__(self, survey: Survey, own: TrackedFile | None) -> None:
        self.survey, self.index, self.ledger = survey, survey.index, survey.index.ledger
        scopes = all_scopes(self.ledger)
        core = own and self.index.cores.get(own.core)
        home = [scope for scope in scopes if core and scope.id == core.scope]
        self.links = reach(self.ledger, home[0]) if home else [reach(self.ledger, scope)[0] for scope in scopes]
        self.files = [*survey.present.values(), *survey.unreadable]
        self.requests = {request["request"]: request for request in self.ledger.requests()}
        statement = "SELECT request, marks.scope, selection, marks FROM marks JOIN requests ON number = request"
        self.rows = [
            Row(request, scope, selection, np.frombuffer(blob, MARK))
            for request, scope, selection, blob in self.ledger.query(statement)
        ]

    def of(self, kind: str, name: Id) -> dict[str, Any]:
        """The evidence for an "id" or a "subject"."""
        spellings = [name, loose_form(key(name))]
        scopes = [link.other for link in self.links if link.match(kind)]
        digests = {scope.id: self.ledger.digest(spellings, scope.name, kind) for scope in scopes}
        own = ErasedSet(row.naming(*digests[row.scope]).marks for row in self.rows if row.scope in digests).marks
        in_force = own["cause"][own["kind"] != Kind.LIFTED]

        # A cause leads to the request behind a mark, also where a later selection made that mark.
        rows = [caused for row in self.rows if len((caused := row.caused_by(own["cause"])).marks)]
        numbers = sorted({row.request for row in rows} & self.requests.keys())
        pending, in_use = self._holding_erased([row.caused_by(in_force) for row in rows]), self._holding(kind, digests)
        if pending:
            state = "pending"
        elif len(in_force):
            state = "in use" if in_use else "erased"
        else:
            state = "readmitted" if numbers else "in use" if in_use else "unknown"
        held_before = self._files(own["cause"])
        kinds = set(ErasedSet(row.marks for row in rows).marks["kind"].tolist())
        return {
            "kind": kind,
            "name": name,
            "state": state,
            "requests": [self._request(number, own["cause"]) for number in numbers],
            "unverified": Kind.NEAR in kinds and Kind.CONTENT not in kinds and not held_before,
            "files": held_before,
            "held_by": [str(file.path) for file in dict.fromkeys(pending + in_use)],
        }

    def _request(self, number: int, causes: Digests) -> dict[str, Any]:
        tickets = self.ledger.query("SELECT reference, causes FROM tickets WHERE request = ?", number)
        own = [text for text, blob in tickets if not blob or is_in(np.frombuffer(blob, "<u8"), causes).any()]
        described = {field: self.requests[number][field] for field in ("request", "action", "time", "done")}
        return described | {"reference": next(iter(own), None)}

    def _files(self, causes: Digests) -> list[dict[str, Any]]:
        """The files that held the name, each with what became of it last."""
        rows = self.ledger.query("SELECT path, causes, became, time FROM holders ORDER BY rowid")
        found = {
            name: (became, time) for name, blob, became, time in rows if is_in(np.frombuffer(blob, "<u8"), causes).any()
        }
        return [
            {"path": str(files.joined(self.index.folder, name)), "became": became or "pending", "time": time}
            for name, (became, time) in found.items()
        ]

    def _holding(self, kind: str, digests: dict[str, Digests]) -> list[TrackedFile]:
        """The files that hold a name, given its digests in each scope."""
        columns, found = [ID, LOOSE_ID] if kind == "id" else [SUBJECT, LOOSE_SUBJECT], []
        for file in self.files:
            core = self.index.cores.get(file.core)
            if core and core.scope in digests and (core.table[:, columns] == digests[core.scope]).any():
                found.append(file)
        return found

    def _holding_erased(self, rows: list[Row]) -> list[TrackedFile]:
        """The files that hold, or may hold, an example which some marks erase."""
        entries = [Entry(row.selection, {row.scope: [row.marks]}) for row in rows if len(row.marks)]

        def holds(file: TrackedFile) -> bool:
            if (core := self.index.cores.get(file.core)) is None:
                return True
            is_stale, doubt = verdict(self.survey, file, Entry())
            erased = ErasedSet(entry.seen_from(core.scope, core.selection).marks for entry in entries)
            return bool((is_stale and erased.holds(core.table).any()) or (doubt and erased.doubt(core.table)))

        return list(filter(holds, self.files)) if entries else []
