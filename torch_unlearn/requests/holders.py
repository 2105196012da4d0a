"""The ledger's account of which files held whom, and of what became of each."""

import numpy as np

from torch_unlearn.requests.plan import Action, Plan
from torch_unlearn.store.index import FileIndex
from torch_unlearn.store.ledger import now
from torch_unlearn.store.marks import Entry


def note_holders(index: FileIndex, plan: Plan, entry: Entry, request: int) -> None:
    """Enter the files that hold someone, before they change."""
    causes_of_core: dict[tuple[str, bool], bytes] = {}
    rows = []
    for step in plan.steps:
        if (core := step.core) is None or step.action is Action.CLEAN:
            continue
        # A file that was restored holds people of earlier requests too.
        will_change = step.action in (Action.UPDATE, Action.DELETE)
        if (core.key, will_change) not in causes_of_core:
            erased = entry.seen_from(core.scope, core.selection)
            erased = erased | index.cores.erased_since_clean(core) if will_change else erased
            causes_of_core[core.key, will_change] = np.unique(erased.matching(core.table)["cause"]).tobytes()
        if causes := causes_of_core[core.key, will_change]:
            rows.append((request, index.name(step.file.path), causes))
    with index.ledger.transaction() as db:
        db.executemany("INSERT INTO holders VALUES (?, ?, ?, NULL, NULL)", rows)


def settle_holders(index: FileIndex, plan: Plan) -> None:
    """Enter what became of those files, once a plan has been carried out."""
    waiting = [name for (name,) in index.ledger.query("SELECT DISTINCT path FROM holders WHERE became IS NULL")]
    actions = {index.name(step.file.path): step.action for step in plan.steps} if waiting else {}
    words = {Action.CLEAN: "replaced", Action.UPDATE: "replaced", Action.DELETE: "deleted", Action.MISSING: "missing"}
    rows = [(words[a], now(), name) for name in waiting if (a := actions.get(name, Action.DELETE)) in words]
    if rows:
        with index.ledger.transaction() as db:
            db.executemany("UPDATE holders SET became = ?, time = ? WHERE path = ? AND became IS NULL", rows)
