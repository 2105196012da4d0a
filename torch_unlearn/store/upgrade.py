"""Upgrading a ledger of format 1, in one transaction."""

import sqlite3
from pathlib import Path
from typing import Any

import numpy as np

from torch_unlearn.store import layouts
from torch_unlearn.store.marks import COLUMNS, ID, MARK, SUBJECT, Digests, Kind, causes_of, is_in, make_marks
from torch_unlearn.store.schema import TABLES, VERSION

_RENAMED = ("requests", "cores", "files")


def format_1_scope(dataset: str, layout: str | None) -> str:
    """The scope of a format 1 run: its layout if ids were positions, else its dataset's name."""
    return layout or f"name:{dataset}"


def _digests(blob: bytes | None) -> Digests:
    """Format 1 has 16 bytes a digest, of which format 2 keeps the first 8."""
    return np.frombuffer(blob or b"", "<u8")[::2]


def upgrade_ledger(db: sqlite3.Connection, folder: Path) -> None:
    for table in _RENAMED:
        db.execute(f"ALTER TABLE {table} RENAME TO old_{table}")
    for statement in TABLES:
        db.execute(statement)
    _upgrade_scopes(db)
    _upgrade_requests(db)
    _upgrade_files(db, folder)
    for table in ("digests", "layouts", *(f"old_{table}" for table in _RENAMED)):
        db.execute(f"DROP TABLE {table}")
    db.execute(f"PRAGMA user_version = {VERSION}")


def _upgrade_scopes(db: sqlite3.Connection) -> None:
    """In format 1, ids mean the same under one name, unless they are positions in different orders."""
    used = db.execute(
        "SELECT dataset, layout FROM old_requests WHERE action = 'forget' UNION "
        "SELECT dataset, layout FROM old_files JOIN old_cores ON core = id UNION SELECT dataset, id FROM layouts"
    ).fetchall()
    checks = dict(db.execute("SELECT id, checks FROM layouts").fetchall())
    for name, layout in used:
        scope = format_1_scope(name, layout)
        db.execute("INSERT OR IGNORE INTO scopes VALUES (?, ?, ?, ?)", (scope, name, bool(layout), checks.get(layout)))
        for other in (other for other_name, other in used if other_name == name and other != layout):
            orders = [np.frombuffer(checks[part], np.uint8) for part in (layout, other) if part in checks]
            same = len(orders) < 2 or layouts.agree(*orders)
            db.execute("REPLACE INTO links VALUES (?, ?, ?, 2, 1)", (scope, format_1_scope(name, other), 2 * same))


def _upgrade_requests(db: sqlite3.Connection) -> None:
    marks: dict[str, list[tuple[int, str, Any]]] = {}
    for number, name, time, action, done, counts, layout, expanded, *blobs in db.execute(
        "SELECT number, dataset, time, action, done, receipt, layout, expanded, ids, subjects, owned, owners "
        "FROM old_requests JOIN digests USING (number) ORDER BY number"
    ).fetchall():
        ids, subjects, owned, owners = map(_digests, blobs)
        scope = format_1_scope(name, layout)
        if action != "forget":
            (scope,) = db.execute("SELECT id FROM scopes WHERE name = ?", (name,)).fetchone() or (scope,)
        db.execute(
            "INSERT INTO requests VALUES (?, '', ?, '', ?, ?, ?, ?)", (number, scope, time, action, counts, done)
        )
        if action == "readmit":
            for _, _, earlier in marks.get(name, []):
                earlier["kind"][is_in(earlier["cause"], causes_of(np.concatenate([ids, subjects]), name))] = Kind.LIFTED
        if action != "forget":
            continue
        of_ids = make_marks(
            Kind.UNREAD_ID, np.concatenate([ids, owned]), causes_of(np.concatenate([ids, owners]), name)
        )
        of_subjects = make_marks(Kind.SUBJECT if expanded else Kind.UNREAD_SUBJECT, subjects, causes_of(subjects, name))
        foreign = make_marks(Kind.UNREAD_FOREIGN, of_ids["cause"], of_ids["cause"])
        for other, same in [(scope, True), *db.execute("SELECT other, ids FROM links WHERE scope = ?", (scope,))]:
            both = np.concatenate([of_ids if same else foreign, of_subjects], dtype=MARK)
            marks.setdefault(name, []).append((number, other, both))
    rows = [(number, scope, both.tobytes()) for parts in marks.values() for number, scope, both in parts]
    db.executemany("INSERT INTO marks VALUES (?, ?, ?)", rows)


def _upgrade_files(db: sqlite3.Connection, folder: Path) -> None:
    for path, signature, name, run, core, kind, is_top_k, weights_only, selected, layout, ids, subjects in db.execute(
        "SELECT path, signature, dataset, run, core, kind, ranked, weights_only, selected, layout, ids, subjects "
        "FROM old_files JOIN old_cores ON core = id ORDER BY old_files.rowid"
    ).fetchall():
        table = np.zeros((len(_digests(ids)), len(COLUMNS)), "<u8")
        table[:, ID] = _digests(ids)
        table[:, SUBJECT] = _digests(subjects) if subjects else 0
        key, scope = f"{run}:{core}", format_1_scope(name, layout)
        row = (key, scope, f"{run}:0", len(table), selected, table.tobytes())
        db.execute("INSERT OR IGNORE INTO cores VALUES (?, ?, ?, ?, ?, ?)", row)
        db.execute("INSERT OR IGNORE INTO runs VALUES (?, 0, '.', x'')", (run,))
        values = (path, str(folder / path), signature, run, key, kind, is_top_k, weights_only)
        db.execute("INSERT INTO files VALUES (?, ?, ?, ?, 0, ?, ?, ?, ?, 0)", values)
    db.execute("INSERT OR IGNORE INTO unnoted SELECT signature FROM files WHERE kind = 'network'")
