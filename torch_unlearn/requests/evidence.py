"""What the ledger and the files say of one person or example."""

from typing import Any

import numpy as np

from torch_unlearn.core.ids import Id, key, loose_form
from torch_unlearn.requests.plan import verdict
from torch_unlearn.store import files
from torch_unlearn.store.index import TrackedFile
from torch_unlearn.store.ledger import NOTE
from torch_unlearn.store.marks import (
    ID,
    LOOSE_ID,
    LOOSE_SUBJECT,
    MARK,
    NAMES,
    SUBJECT,
    Digests,
    Entry,
    Kind,
    is_in,
)
from torch_unlearn.store.scopes import all_scopes, reach
from torch_unlearn.store.survey import Survey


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
        self.requests = {request["request"]: request for request in self.ledger.requests()}
        rows = self.ledger.query(
            "SELECT request, marks.scope, action, selection, marks FROM marks JOIN requests ON number = request"
        )
        self.marks: list[tuple[Any, ...]] = [(*rest, np.frombuffer(blob, MARK)) for *rest, blob in rows]

    def of(self, kind: str, name: Id) -> dict[str, Any]:
        """The evidence for an "id" or a "subject"."""
        digests = {
            link.other.id: self.ledger.digest([name, loose_form(key(name))], link.other.name, kind)
            for link in self.links
            if link.match(kind)
        }
        causes_by_request: dict[int, Digests] = {}
        in_force = []
        for number, scope, _, _, marks in self.marks:
            if scope in digests:
                exact, loose = digests[scope]
                is_near = (marks["digest"] == loose) & (marks["kind"] == Kind.NEAR)
                own = marks[((marks["digest"] == exact) & np.isin(marks["kind"], [*NAMES, Kind.LIFTED])) | is_near]
                if len(own):
                    causes_by_request[number] = own["cause"]
                    in_force.append(own["cause"][own["kind"] != Kind.LIFTED])
        causes = np.concatenate([np.zeros(0, np.uint64), *in_force])
        all_causes = np.concatenate([causes, *causes_by_request.values()])
        # A selection may have found that an id went with an earlier request, which then stands for it.
        for number, _, action, _, marks in self.marks if causes_by_request.keys() - self.requests.keys() else ():
            if action != NOTE and len(found := marks["cause"][is_in(marks["cause"], causes)]):
                causes_by_request.setdefault(number, found)

        requests = [self._request(n, own) for n, own in sorted(causes_by_request.items()) if n in self.requests]
        held_by = self._held_by(kind, digests, causes)
        if len(causes):
            state = "pending" if held_by else "erased"
        else:
            state = "readmitted" if requests else "in use" if held_by else "unknown"
        return {
            "kind": kind,
            "name": name,
            "state": state,
            "requests": requests,
            "files": self._files(all_causes),
            "held_by": held_by,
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

    def _held_by(self, kind: str, digests: dict[str, Digests], causes: Digests) -> list[str]:
        """The files that hold the name now, or may."""
        entries = []
        for _, scope, _, selection, marks in self.marks if len(causes) else ():
            entries.append(entry := Entry(selection))
            entry.add(scope, marks[is_in(marks["cause"], causes)])
        entries = [entry for entry in entries if entry]

        def holds(file: TrackedFile) -> bool:
            if (core := self.index.cores.get(file.core)) is None:
                return bool(entries)
            columns = core.table[:, [ID, LOOSE_ID] if kind == "id" else [SUBJECT, LOOSE_SUBJECT]]
            if core.scope in digests and (columns == digests[core.scope]).any():
                return True
            is_stale, doubt = verdict(self.survey, file, Entry())
            views = [entry.seen_from(core.scope, core.selection) for entry in entries]
            return any(
                (is_stale and view.holds(core.table).any()) or (doubt and view.doubt(core.table)) for view in views
            )

        return [str(file.path) for file in (*self.survey.present.values(), *self.survey.unreadable) if holds(file)]
