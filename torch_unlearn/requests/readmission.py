"""Undoing a mistaken erasure."""

from itertools import compress

import numpy as np

from torch_unlearn.core.ids import Id
from torch_unlearn.errors import UnlearningError, some
from torch_unlearn.requests.parse import Request
from torch_unlearn.store.ledger import Ledger
from torch_unlearn.store.marks import NAMES, Entry, ErasedSet, Kind, is_in, make_marks
from torch_unlearn.store.scopes import Match, Scope, reach


def readmit(ledger: Ledger, scope: Scope, request: Request) -> int:
    """Let erased ids and subjects be selected again, and return the number of the ledger's entry.

    No model changes: they can come back at the next fit or reselection.
    """
    if not request:
        raise UnlearningError("Name the ids or subjects to readmit.")
    with ledger.lock():
        named = {"id": list(request.ids), "subject": list(request.subjects)}
        found = {kind: _marks_of(ledger, scope, kind, names) for kind, names in named.items()}
        marks = found["id"] | found["subject"]
        _refuse_owned(ledger, scope, request, found["subject"])

        entry = Entry()
        for kind, names in named.items():
            digests = ledger.digest(names, scope.name, kind)
            entry.add(scope.id, make_marks(Kind.LIFTED, digests, digests))
        with ledger.transaction():
            ledger.lift(marks.of(*NAMES, Kind.COPY)["cause"])
            # The user has said that this is another dataset. The erasure still holds in the one that it was sent to.
            ledger.lift(marks.of(Kind.DOUBT)["cause"], scope.id)
            number, _ = ledger.log(
                "readmit", scope.id, entry, {f"{kind}s": len(names) for kind, names in named.items()}
            )
        return number


def _same_names(ledger: Ledger, scope: Scope, kind: str) -> list[Scope]:
    """The scopes in which an "id" or a "subject" means what it means in this one."""
    return [link.other for link in reach(ledger, scope) if link.match(kind) is Match.YES]


def _marks_of(ledger: Ledger, scope: Scope, kind: str, names: list[Id]) -> ErasedSet:
    """The marks of some ids or subjects. A name that has none is refused."""
    found, is_found = ErasedSet(), np.zeros(len(names), bool)
    for other in _same_names(ledger, scope, kind):
        digests, marks = (
            ledger.digest(names, other.name, kind),
            ledger.erased(other.id).of(*NAMES, Kind.COPY, Kind.DOUBT),
        )
        found |= ErasedSet([marks[is_in(marks["digest"], digests)]])
        is_found |= is_in(digests, marks["digest"])
    if unknown := list(compress(names, ~is_found)):
        raise UnlearningError(
            f"{ledger.path} has no erasure of {some(unknown)} from {scope.name!r}. "
            "Nothing was changed: spell it as in the request that erased it."
        )
    return found


def _refuse_owned(ledger: Ledger, scope: Scope, request: Request, readmitted: ErasedSet) -> None:
    """Refuse an id that went with a subject who stays erased."""
    erased = ErasedSet(ledger.erased(link.other.id).marks for link in reach(ledger, scope))
    causes = erased.of(Kind.SUBJECT, Kind.UNREAD_SUBJECT)["cause"]
    ids = erased.of(Kind.ID, Kind.UNREAD_ID, Kind.COPY)
    staying = ids["digest"][is_in(ids["cause"], causes[~is_in(causes, readmitted.marks["cause"])])]
    for other in _same_names(ledger, scope, "id"):
        if owned := list(compress(request.ids, is_in(ledger.digest(request.ids, other.name, "id"), staying))):
            raise UnlearningError(f"{some(owned)} went with a subject. Nothing was changed: readmit that subject.")
