"""Opening a ledger of any format, and moving one. An older one becomes one of today's in one transaction.

Formats 1 and 2 keyed each digest with its dataset's name, and a digest cannot be turned back. So they are carried
over as they are, and `Ledger.digest` translates each when its name next comes by.
"""

import json
import os
from collections.abc import Iterable
from pathlib import Path

import numpy as np

from torch_unlearn.errors import UnlearningError
from torch_unlearn.ledger import cores, index
from torch_unlearn.ledger.cores import CONTENT, ID, NEAR, SUBJECT, Dataset, Table
from torch_unlearn.ledger.ledger import Digests, Erased, Ledger
from torch_unlearn.ledger.postgres import Postgres
from torch_unlearn.ledger.schema import NAMES, TABLES, VERSION, copy_rows, pack
from torch_unlearn.ledger.sqlite import MOVED

# Format 2 kept what was erased as marks, each with a digest that stood for the name behind it, and one of these kinds.
_MARK = np.dtype([("digest", "<u8"), ("cause", "<u8"), ("kind", "u1")])
_ID, _UNREAD_ID, _SUBJECT, _UNREAD_SUBJECT, _CONTENT, _NEAR, _COPY, _LIFTED = 1, 2, 3, 4, 5, 6, 7, 11


def open_ledger(path: Path) -> Ledger:
    """The ledger in a file that exists, or on a server that the user has named."""
    ledger = Ledger(path)
    with ledger.connected():
        is_old = _version(ledger) < VERSION
        if (is_old or ledger.column("SELECT old_names FROM ledger") != ["[]"]) and not ledger.engine.is_writable():
            # Even to read the digests of an older format is to write their translations.
            ledger = ledger.scratch()
        if is_old:
            with ledger.transaction():
                _migrate(ledger)
        ledger.load()
    return ledger


def move_ledger(ledger: Ledger, url: Path) -> None:
    """Copy a file's ledger to a server. The file then takes no entry, and leads whoever opens it to the server."""
    server = Ledger(url)
    with ledger.lock(), ledger.transaction():
        if ledger.busy_runs():
            raise UnlearningError("A run is being retrained. Nothing was changed: move the ledger when that has ended.")
        with server.transaction():
            if server.engine.version() is None:
                Postgres(url).make_tables()
            elif server.column("SELECT id FROM ledger") == [ledger.id]:
                # An earlier move was cut short before the file was closed.
                ledger.refuse_if_behind(server.address(), url)
            elif server.query("SELECT 1 FROM requests UNION ALL SELECT 1 FROM runs LIMIT 1"):
                raise UnlearningError(f"{url} has another ledger, which is in use. Choose another database.")
            for table in NAMES:
                server.query(f"DELETE FROM {table}")
            copy_rows(ledger.engine, server.engine)
            index.make_paths_whole(server, ledger.path.parent)
        ledger.query("CREATE TABLE moved AS SELECT ? AS url", str(url))
        ledger.query(f"PRAGMA user_version = {MOVED}")
        # A process that has the file open must not go on with it either.
        refusal = "SELECT RAISE(ABORT, 'it has moved to a server, so this process must start again')"
        for table in NAMES:
            ledger.query(f"CREATE TRIGGER {table}_moved BEFORE INSERT ON {table} BEGIN {refusal}; END")


def _version(ledger: Ledger) -> int:
    if (version := ledger.engine.version()) is None and ledger.is_shared:
        raise UnlearningError(
            f"There is no ledger in {ledger.path}. Check the database's name. A first one is made by `torch-unlearn "
            "init --ledger`, and a lost one by `torch-unlearn recover` on a checkpoint."
        )
    if version is None:
        raise UnlearningError(
            f"{ledger.path} is empty or is not a torch_unlearn ledger, so earlier erasures are unknown. Restore the "
            "ledger from a backup, or choose another path with `ledger`. If it is lost, remove this file and "
            "run `torch-unlearn recover` on a checkpoint."
        )
    if version > VERSION:
        raise UnlearningError(
            f"The ledger {ledger.path} has format version {version}, and this torch_unlearn reads versions up to "
            f"{VERSION}. Upgrade torch_unlearn."
        )
    return version


def _migrate(ledger: Ledger) -> None:
    if (version := _version(ledger)) == VERSION:
        # Another process was quicker.
        return
    tables = ledger.column("SELECT name FROM sqlite_master WHERE type = 'table'")
    for statement in (*(f"ALTER TABLE {table} RENAME TO old_{table}" for table in tables), *TABLES):
        ledger.change(statement)
    (_from_format_1 if version == 1 else _from_format_2)(ledger)
    names = json.dumps(ledger.column("SELECT DISTINCT name FROM datasets"))
    ledger.change("INSERT INTO ledger SELECT id, ?, ? FROM old_ledger", names, ledger.address().request)
    ledger.change("UPDATE datasets SET read_until = MIN(read_until, ?)", ledger.address().request)
    for statement in (*(f"DROP TABLE old_{table}" for table in tables), f"PRAGMA user_version = {VERSION}"):
        ledger.change(statement)


def _digests(blob: bytes | None, every: int = 1) -> Digests:
    """Old digests in today's 63 bits. Format 1 has 16 bytes for each."""
    return (np.frombuffer(blob or b"", "<u8")[::every] >> 1).astype(np.int64)


def _enter_cores(ledger: Ledger, scope: Dataset, found: Iterable[tuple[str, str, int, int, Digests]]) -> str:
    """Enter the cores of what an old format took for one dataset, and return the key of the latest selection."""
    dataset = scope
    for key, selection, size, selected, rows in found:
        rows[rows[:, CONTENT] == 0, CONTENT] = -1
        has_subjects = bool(rows[:, SUBJECT].any())
        dataset = scope._replace(key=selection, run=selection.partition(":")[0], has_subjects=has_subjects)
        cores.enter(ledger, key, Table(dataset, rows), size, selected)
    if dataset is scope:
        cores.enter(ledger, scope.key, Table(scope, np.zeros((0, 4), np.int64)), 0, 0)
    return dataset.key


def _scope(id_: str, name: str, is_only: bool, positional: bool, size: int | None) -> Dataset:
    """Whether the user chose a name was not kept. If it stands for one dataset only, it is as good as chosen."""
    return Dataset(id_, id_, name, is_only, positional, False, size, 0, 2**62)


def _leave_unread(ledger: Ledger, dataset: str, request: int) -> None:
    """Enter that a request's subjects have not been looked up in the datasets of that name."""
    statement = "UPDATE datasets SET read_until = MIN(read_until, ?) WHERE name = "
    ledger.change(f"{statement} (SELECT name FROM datasets WHERE key = ?)", request - 1, dataset)


def _from_format_1(ledger: Ledger) -> None:
    keys = {}
    for name, layout, size in ledger.query(
        "SELECT dataset, layout, LENGTH(checks) FROM (SELECT dataset, layout FROM old_requests UNION "
        "SELECT dataset, layout FROM old_files JOIN old_cores ON core = id) LEFT JOIN "
        "(SELECT id, checks FROM old_layouts) ON layout = id"
    ):
        found = []
        for run, core, selected, id_blob, subject_blob in ledger.query(
            "SELECT run, core, selected, ids, subjects FROM old_files JOIN old_cores ON core = id "
            "WHERE dataset = ? AND layout IS ? ORDER BY old_files.rowid",
            *(name, layout),
        ):
            rows = np.zeros((len(ids := _digests(id_blob, 2)), 4), np.int64)
            rows[:, ID], rows[:, NEAR], rows[:, SUBJECT] = ids, ids, _digests(subject_blob, 2) if subject_blob else 0
            found.append((f"{run}:{core}", f"{run}:0", len(rows), selected, rows))
        keys[name, layout] = _enter_cores(ledger, _scope(layout or name, name, True, bool(layout), size), found)
    ledger.change(
        "INSERT INTO files SELECT path, ? || path, 1, signature, run, 0, run || ':' || core, kind, ranked, "
        "weights_only, 0, 1 FROM old_files",
        f"{ledger.path.parent}{os.sep}",
    )
    ledger.change("INSERT INTO runs SELECT DISTINCT run, 0, NULL, NULL FROM old_files")

    for number, name, time, action, done, counts, layout, expanded, *blobs in ledger.query(
        "SELECT * FROM old_requests JOIN old_digests USING (number) ORDER BY number"
    ):
        ids, subjects, owned, owners = (_digests(blob, 2) for blob in blobs)
        key = keys[name, layout]
        ledger.change("INSERT INTO requests VALUES (?, '', ?, ?, ?, ?, ?)", number, time, action, key, counts, done)
        if action == "readmit":
            ledger.readmit((name.number for name in ledger.names("digest", np.concatenate([ids, subjects]))), number)
        elif action == "forget":
            of_ids = ledger.add_names(number, "id", ids, [None] * len(ids))
            of_subjects = ledger.add_names(number, "subject", subjects, [None] * len(subjects))
            name_of = dict(zip(subjects.tolist(), of_subjects, strict=True))
            names = [*of_ids, *map(name_of.__getitem__, owners.tolist())]
            pairs = zip(names, [*ids.tolist(), *owned.tolist()], strict=True)
            ledger.add_erased(Erased(name, key, id_, id_, 0, 0, bool(layout), False) for name, id_ in pairs)
            if len(subjects) and not expanded:
                _leave_unread(ledger, key, number)


def _from_format_2(ledger: Ledger) -> None:
    keys, positional = {}, {}
    for id_, name, is_positional, size, namesakes in ledger.query(
        "SELECT id, name, positional, LENGTH(layout), COUNT(*) OVER (PARTITION BY name) FROM old_scopes"
    ):
        found, positional[id_] = [], is_positional
        for key, _, selection, count, selected, blob in ledger.query("SELECT * FROM old_cores WHERE scope = ?", id_):
            ids, subjects, contents, near_ids, near_subjects, _ = _digests(blob).reshape(-1, 6).T
            near_ids, subjects = np.where(near_ids, near_ids, ids), np.where(near_subjects, near_subjects, subjects)
            found.append((key, selection, count, selected, np.stack([ids, near_ids, subjects, contents], 1)))
        keys[id_] = _enter_cores(ledger, _scope(id_, name, namesakes == 1, is_positional, size), found)
    for run, generation, root, classes in ledger.query("SELECT * FROM old_runs"):
        ledger.change("INSERT INTO runs VALUES (?, ?, ?, ?)", run, generation, root, pack(_digests(classes)))
    for statement in (
        "INSERT INTO files SELECT path, absolute, 1, signature, run, generation, core, kind, is_top_k, weights_only, "
        "is_copy, 1 FROM old_files",
        "INSERT INTO files SELECT path, path, 1, '', run, 0, '', 'document', 0, 0, 0, 0 FROM old_documents",
        "INSERT INTO trained SELECT * FROM old_trained",
    ):
        ledger.change(statement)

    # For each cause: the number of its latest name, and its digest as an id or as a subject.
    named: dict[int, tuple[int, int, int]] = {}
    for number, stamp, own, selection, *rest in ledger.query("SELECT * FROM old_requests ORDER BY number"):
        time, action, counts, done = rest
        key = selection if cores.datasets(ledger, key=selection) else keys.get(own, "")
        row = (number, stamp, time, action, key, counts, done)
        ledger.change("INSERT INTO requests VALUES (?, ?, ?, ?, ?, ?, ?)", *row)
        marks = {
            scope: [(digest >> 1, cause >> 1, kind) for digest, cause, kind in np.frombuffer(blob, _MARK).tolist()]
            for scope, blob in ledger.query("SELECT scope, marks FROM old_marks WHERE request = ?", number)
        }
        if action == "forget":
            named |= _enter_names(ledger, number, marks.get(own, []))
            if any(kind == _UNREAD_SUBJECT for *_, kind in marks.get(own, [])):
                _leave_unread(ledger, key, number)
        for scope, part in marks.items():
            near = {cause: digest for digest, cause, kind in part if kind == _NEAR}
            rows, read = [], []
            for digest, cause, kind in (mark for mark in part if mark[1] in named):
                name, id_, owner = named[cause]
                if kind == _CONTENT:
                    rows.append(Erased(name, "", id_, id_, owner, digest, False, True))
                elif kind in (_ID, _UNREAD_ID, _COPY):
                    loose = near.get(cause, digest) if id_ else digest
                    rows.append(
                        Erased(name, keys[scope], digest, loose, owner, 0, positional[scope], kind != _UNREAD_ID)
                    )
                    read += rows[-1:] if kind == _ID and action == "note" else []
            ledger.add_erased(rows)
            ledger.mark_read(read)
    for _, path, causes, became, time in ledger.query("SELECT * FROM old_holders ORDER BY rowid"):
        names = [named[cause][0] for cause in _digests(causes).tolist() if cause in named]
        index.save_holders(ledger, [(name, path, became, time) for name in names])


def _enter_names(ledger: Ledger, request: int, marks: list[tuple[int, int, int]]) -> dict[int, tuple[int, int, int]]:
    """Enter the names behind the marks that a request of format 2 made in its own dataset."""
    references, whole = dict[int, str](), None
    for text, causes in ledger.query("SELECT reference, causes FROM old_tickets WHERE request = ?", request):
        references |= dict.fromkeys(_digests(causes).tolist(), text)
        whole = whole if causes else text

    def enter(kind: str, chosen: list[tuple[int, int]]) -> range:
        digests = np.array([digest for _, digest in chosen], np.int64)
        return ledger.add_names(request, kind, digests, (references.get(cause, whole) for cause, _ in chosen))

    subjects = {cause: digest for digest, cause, kind in marks if kind in (_SUBJECT, _UNREAD_SUBJECT)}
    ids = {cause: digest for digest, cause, kind in marks[::-1] if kind in (_ID, _UNREAD_ID) and cause not in subjects}
    named = {}
    for kind, chosen in (("id", ids), ("subject", subjects)):
        for number, (cause, digest) in zip(enter(kind, list(chosen.items())), chosen.items(), strict=True):
            named[cause] = (number, digest, 0) if kind == "id" else (number, 0, digest)
    enter("subject", [(c, digest) for digest, c, kind in marks if kind == _NEAR and subjects.get(c, digest) != digest])
    # A readmission overwrote the kind of a mark, and only its being undone is left to tell.
    lifted = enter("", [(cause, digest) for digest, cause, kind in marks if kind == _LIFTED])
    statement = "SELECT MIN(number) FROM old_requests WHERE action = 'readmit' AND number > ?"
    ledger.readmit(lifted, ledger.column(statement, request)[0])
    return named
