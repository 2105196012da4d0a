"""Noticing that a dataset whose ids are only positions has changed its length or its order.

A layout has one check byte for each position, and 0 where the example was erased.
"""

import sqlite3
import uuid

import numpy as np
from numpy.typing import NDArray

from torch_unlearn.core.ids import Id
from torch_unlearn.errors import UnlearningError
from torch_unlearn.store.ledger import Ledger

Layout = NDArray[np.uint8]


def store(ledger: Ledger, checks: Layout) -> str:
    """Record a layout, unless an equal one is there, and return its id."""
    with ledger.transaction() as db:
        row = (ledger.dataset, checks.tobytes())
        if same := db.execute("SELECT id FROM layouts WHERE dataset = ? AND checks = ?", row).fetchone():
            return str(same[0])
        name = uuid.uuid4().hex
        db.execute("INSERT INTO layouts VALUES (?, ?, ?)", (name, *row))
        return name


def read(ledger: Ledger, name: str | None) -> Layout | None:
    with ledger.transaction() as db:
        row = db.execute("SELECT checks FROM layouts WHERE id = ?", (name,)).fetchone()
    return None if row is None else np.frombuffer(row[0], dtype=np.uint8)


def agree(first: Layout, second: Layout) -> bool:
    """Whether the positions that both have hold the same examples."""
    first, second = first[: len(second)], second[: len(first)]
    return not ((first != second) & (first != 0) & (second != 0)).any()


def blank(db: sqlite3.Connection, name: str | None, checks: Layout | None, erased: list[Id]) -> None:
    if checks is not None:
        checks, size = checks.copy(), len(checks)
        checks[[k for k in erased if isinstance(k, int) and 0 <= k < size]] = 0
        db.execute("UPDATE layouts SET checks = ? WHERE id = ?", (checks.tobytes(), name))


def _of_requests(ledger: Ledger) -> list[Layout]:
    with ledger.transaction() as db:
        rows = db.execute(
            "SELECT checks FROM layouts WHERE id IN (SELECT layout FROM requests WHERE dataset = ?)", (ledger.dataset,)
        ).fetchall()
    return [np.frombuffer(blob, dtype=np.uint8) for (blob,) in rows]


def resembles(ledger: Ledger, checks: Layout) -> bool:
    """Whether a dataset starts with the same examples as one that this ledger erased from."""
    return any(before[: len(checks)].any() and agree(before, checks) for before in _of_requests(ledger))


def refuse_shifted(ledger: Ledger, checks: Layout) -> None:
    """Refuse a dataset in which the erased positions may now mean other examples."""
    for before in _of_requests(ledger) if ledger.erased() else ():
        if len(before) != len(checks):
            raise shifted(ledger, f"its length went from {len(before):,} to {len(checks):,}")
        if not agree(before, checks):
            raise shifted(ledger, "its order or its preprocessing has changed")


def shifted(ledger: Ledger, change: str) -> UnlearningError:
    return UnlearningError(
        f"{ledger.path} knows the examples of {ledger.dataset!r} by position only, and {change}, so an erased "
        "example could come back under another index. Pass `ids` that give each example its original index and new "
        "examples new ones. If this is another dataset, give it its own `name`."
    )
