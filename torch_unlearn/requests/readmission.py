"""Undoing a mistaken erasure."""

from itertools import compress

import numpy as np

from torch_unlearn.errors import UnlearningError, some
from torch_unlearn.requests.parse import Request
from torch_unlearn.store.ledger import Ledger
from torch_unlearn.store.marks import NAMES, Digests, Entry, ErasedSet, Kind, is_in, make_marks
from torch_unlearn.store.scopes import Match, Scope, reach


def readmit(ledger: Ledger, scope: Scope, request: Request) -> int:
    """Let erased ids and subjects be selected again, and return the number of the ledger's entry.

    No model changes: they can come back at the next fit or reselection.
    """
    if not request:
        raise UnlearningError("Name the ids or subjects to readmit.")
    with ledger.lock():
        names = [*request.ids, *request.subjects]
        is_found = np.zeros(len(names), bool)
        own, erasures, doubts = _digests(ledger, request, scope), ErasedSet(), ErasedSet()
        for other in (link.other for link in reach(ledger, scope) if link.ids is Match.YES):
            digests, erased = _digests(ledger, request, other), ledger.erased(other.id)
            _refuse_owned(request, digests, erased)
            marks = erased.of(*NAMES, Kind.COPY, Kind.DOUBT)
            marks = marks[is_in(marks["digest"], digests)]
            is_found |= is_in(digests, marks["digest"])
            doubts |= ErasedSet([marks[marks["kind"] == Kind.DOUBT]])
            erasures |= ErasedSet([marks[marks["kind"] != Kind.DOUBT]])
        if unknown := list(compress(names, ~is_found)):
            raise UnlearningError(
                f"{ledger.path} has no erasure of {some(unknown)} from {scope.name!r}. "
                "Nothing was changed: spell it as in the request that erased it."
            )
        entry = Entry()
        entry.add(scope.id, make_marks(Kind.LIFTED, own, own))
        with ledger.transaction():
            ledger.lift(erasures.marks["cause"])
            # The user has said that this is another dataset. The erasure still holds in the one that it was sent to.
            ledger.lift(doubts.marks["cause"], scope.id)
            return ledger.log("readmit", scope.id, entry, {"ids": len(request.ids), "subjects": len(request.subjects)})[
                0
            ]


def _digests(ledger: Ledger, request: Request, scope: Scope) -> Digests:
    ids = ledger.digest(request.ids, scope.name, "id")
    return np.concatenate([ids, ledger.digest(request.subjects, scope.name, "subject")])


def _refuse_owned(request: Request, digests: Digests, erased: ErasedSet) -> None:
    """Refuse an id that went with a subject who stays erased."""
    subjects, ids = erased.of(Kind.SUBJECT, Kind.UNREAD_SUBJECT), erased.of(Kind.ID, Kind.UNREAD_ID, Kind.COPY)
    staying = subjects["cause"][~is_in(subjects["digest"], digests)]
    if owned := list(compress(request.ids, is_in(digests, ids["digest"][is_in(ids["cause"], staying)]))):
        raise UnlearningError(f"{some(owned)} went with a subject. Nothing was changed: readmit that subject.")
