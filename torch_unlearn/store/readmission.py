"""Undoing a mistaken entry in the ledger."""

from torch_unlearn.errors import UnlearningError, some
from torch_unlearn.store.ledger import Erased, Ledger
from torch_unlearn.store.roster import Request


def readmit(ledger: Ledger, request: Request) -> int:
    """Let erased ids and subjects be selected again, and return the number of the ledger's entry.

    No model changes: they can come back at the next fit or reselection.
    """
    if not request:
        raise UnlearningError("Name the ids or subjects to readmit.")
    with ledger.lock():
        erased = ledger.erased()
        ids = dict(zip(ledger.digest(request.ids), request.ids, strict=True))
        subjects = dict(zip(ledger.digest(request.subjects, "subject"), request.subjects, strict=True))
        if owned := [id_ for digest, id_ in ids.items() if erased.owned.get(digest) not in (None, *subjects)]:
            raise UnlearningError(f"{some(owned)} went with a subject. Nothing was changed: readmit that subject.")
        unknown = [id_ for digest, id_ in ids.items() if digest not in erased.ids and digest not in erased.owned]
        unknown += [subject for digest, subject in subjects.items() if digest not in erased.subjects]
        if unknown:
            raise UnlearningError(
                f"{ledger.path} has no erasure of {some(unknown)} from {ledger.dataset!r}. "
                "Nothing was changed: spell it as in the request that erased it."
            )
        entry = Erased(set(ids), {}, dict.fromkeys(subjects, True))
        with ledger.transaction() as db:
            return ledger.log(db, "readmit", entry, {"ids": len(ids), "subjects": len(subjects)}, None, done=True)
