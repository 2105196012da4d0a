"""The ledger's tables, in SQLite's words.

Ids, subjects and contents are keyed 63-bit digests.

- requests, names: each request with its times and counts, and each name in it with its reference.
- erased: each erased example, with its dataset, id, owner and content.
- examples, cores, datasets: each example of any core, once; each core as a list of those; what each was selected from.
- runs, files, holders: each run; each file that was written, found or declared; which held whom, and what became of it.
- trained, checksums: digests of the weights that fits produced, to refuse a start from them and to find them in files.
- ledger: its id, and the datasets' names with which older formats keyed their digests.
"""

import zlib
from typing import Any

import numpy as np
from numpy.typing import NDArray

VERSION = 3

# The columns that hold digests of names and of contents. Each has an index.
NAME_COLUMNS = (
    *(("examples", column) for column in ("id", "near", "subject")),
    *(("erased", column) for column in ("id", "near", "owner")),
    ("names", "digest"),
)
CONTENT_COLUMNS = (("examples", "content"), ("erased", "content"))

TABLES = (
    "CREATE TABLE ledger (id TEXT, old_names TEXT, old_requests INTEGER)",
    """CREATE TABLE requests (
        number INTEGER PRIMARY KEY, stamp TEXT, time TEXT, action TEXT, dataset TEXT, counts TEXT, done TEXT)""",
    """CREATE TABLE names (
        number INTEGER PRIMARY KEY, request INTEGER, kind TEXT, digest INTEGER, reference TEXT, readmitted INTEGER)""",
    """CREATE TABLE erased (
        name INTEGER, dataset TEXT, id INTEGER, near INTEGER, owner INTEGER, content INTEGER, is_position BOOLEAN,
        is_read BOOLEAN)""",
    """CREATE TABLE datasets (
        key TEXT PRIMARY KEY, run TEXT, name TEXT, is_named BOOLEAN, positional BOOLEAN, has_subjects BOOLEAN,
        size INTEGER, began INTEGER, read_until INTEGER, examples BLOB, repeats BLOB)""",
    "CREATE TABLE examples (number INTEGER PRIMARY KEY, id INTEGER, near INTEGER, subject INTEGER, content INTEGER)",
    "CREATE TABLE cores (key TEXT PRIMARY KEY, dataset TEXT, size INTEGER, selected INTEGER, examples BLOB)",
    "CREATE TABLE runs (id TEXT PRIMARY KEY, generation INTEGER, root TEXT, classes BLOB)",
    """CREATE TABLE files (
        path TEXT, absolute TEXT, is_current BOOLEAN, signature TEXT, run TEXT, generation INTEGER, core TEXT,
        kind TEXT, is_top_k BOOLEAN, weights_only BOOLEAN, is_copy BOOLEAN, is_old BOOLEAN,
        PRIMARY KEY (path, signature, core))""",
    "CREATE TABLE holders (name INTEGER, path TEXT, became TEXT, time TEXT, PRIMARY KEY (name, path))",
    "CREATE TABLE trained (digest INTEGER PRIMARY KEY)",
    "CREATE TABLE checksums (checksum INTEGER PRIMARY KEY, core TEXT)",
    "CREATE INDEX pending_requests ON requests (number) WHERE done IS NULL",
    "CREATE INDEX unread_ids ON erased (dataset) WHERE NOT is_read",
    "CREATE INDEX current_files ON files (kind) WHERE is_current",
    "CREATE INDEX waiting_holders ON holders (path) WHERE became IS NULL",
    *(
        f"CREATE INDEX {table}_by_{column} ON {table} ({column})"
        for table, column in (
            *NAME_COLUMNS,
            *CONTENT_COLUMNS,
            *(("names", "request"), ("erased", "name"), ("datasets", "run"), ("files", "signature")),
        )
    ),
)


# The tables whose rows keep the order in which they came, as their `rowid`.
ORDERED = ("erased", "datasets", "cores", "runs", "files", "holders")
NAMES = tuple(statement.split()[2] for statement in TABLES if statement.startswith("CREATE TABLE"))


def copy_rows(source: Any, target: Any) -> None:
    """Copy every row of one `Engine` to the empty tables of another."""
    for table in NAMES:
        if rows := source.query(f"SELECT * FROM {table}" + " ORDER BY rowid" * (table in ORDERED)):
            target.change_each(f"INSERT INTO {table} VALUES ({', '.join('?' * len(rows[0]))})", rows)


def pack(numbers: NDArray[Any]) -> bytes:
    """A list of numbers as a column holds it. Steps between neighbours are mostly 1, and take next to no room."""
    return zlib.compress(np.diff(numbers.astype("<i8"), prepend=0).tobytes())


def unpack(packed: bytes) -> NDArray[np.int64]:
    return np.frombuffer(zlib.decompress(packed), "<i8").cumsum()
