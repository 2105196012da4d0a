"""A checkpoint's record in the ledger: its core, whether that is stale, and entering a file before it is written."""

import contextlib
import dataclasses
import shlex
from pathlib import Path

import numpy as np

from torch_unlearn.errors import UnlearningError
from torch_unlearn.files import disk
from torch_unlearn.files.record import RunRecord
from torch_unlearn.ledger import cores, index
from torch_unlearn.ledger.cores import Dataset, Mask, Table
from torch_unlearn.ledger.erased import Verdict, judge
from torch_unlearn.ledger.index import File
from torch_unlearn.ledger.ledger import Digests, Ledger
from torch_unlearn.places import relative

# How a command is given the model's code.
WITH_CODE = "--config CONFIG (or --build FILE.py:FUNCTION)"
_TABLES_KEPT = 16
# The signature of a file that is still being written.
_UNWRITTEN = "unwritten"


def update_command(path: Path, needs_code: bool) -> str:
    """The command that brings a checkpoint up to date."""
    return f"torch-unlearn forget {shlex.quote(str(path))}" + (f" {WITH_CODE}" if needs_code else "")


def dataset_of(ledger: Ledger, record: RunRecord) -> Dataset:
    """The dataset of a record, which need not be in the ledger."""
    described = record.selection, record.run, record.dataset, record.is_named, record.positional
    found = cores.datasets(ledger, key=record.selection)
    return found[0] if found else Dataset(*described, record.manifest.subjects is not None)


def table_of(ledger: Ledger, record: RunRecord) -> Table:
    """The digests of a record's core and then of its validation examples. It need not be in the ledger."""
    key = record.core_key
    with ledger.connected():
        if ledger.old_names and key not in ledger.tables:
            # This translates what an older format knew of the names.
            digest(ledger, record)
        if (table := cores.of_core(ledger, key)) is None:
            table = Table(dataset_of(ledger, record), digest(ledger, record), cores.repeats(ledger, record.selection))
        return _keep(ledger, key, table)


def digest(ledger: Ledger, record: RunRecord) -> Digests:
    """The rows of a record's table."""
    core, validation, of = record.manifest, record.validation, ledger.digest_contents
    contents = of(core.contents) if core.contents.any() else -of(core.fingerprints)
    rows = cores.digest_rows(ledger, core.ids, core.subjects, contents)
    return np.concatenate(
        [rows, cores.digest_rows(ledger, validation.ids, validation.subjects, of(validation.contents))]
    )


def _keep(ledger: Ledger, key: str, table: Table) -> Table:
    """Keep a table at hand, unless another process may yet find the contents of its format 1 examples."""
    if len(ledger.tables) > _TABLES_KEPT:
        ledger.tables.clear()
    if not (table.rows[:, cores.CONTENT] < 0).any():
        ledger.tables[key] = table
    return table


def enter_core(ledger: Ledger, record: RunRecord, table: Table | None = None) -> None:
    table = table or table_of(ledger, record)
    cores.enter(ledger, record.core_key, table, len(record.manifest.ids), record.selected)


def verdict_of(ledger: Ledger, record: RunRecord) -> Verdict:
    return judge(ledger, table_of(ledger, record))


def without(ledger: Ledger, record: RunRecord, erased: Mask) -> RunRecord:
    """The record without some examples. Its digests then need no second computing."""
    if not erased.any():
        return record
    smaller = record.keeping(~erased)
    _keep(ledger, smaller.core_key, table_of(ledger, record).keeping(~erased))
    return smaller


def refuse_stale(ledger: Ledger, record: RunRecord, path: Path | None = None) -> None:
    """Refuse the checkpoint at `path`, or a model in memory, if it holds an erased example."""
    if count := int(verdict_of(ledger, record).erased.sum()):
        remedy = f"Update it with: {update_command(path, not record.probe)}" if path else "Call data.unlearn([])."
        raise UnlearningError(
            f"{path or 'The model'} still holds {count:,} erased example(s), according to {ledger.path}, so it may "
            f"not be used. {remedy}"
        )


def addressed(ledger: Ledger, record: RunRecord, path: Path) -> RunRecord:
    """The record as a file at `path` holds it."""
    address = dataclasses.replace(ledger.address(), relative=relative(ledger.path, path.parent))
    return dataclasses.replace(record, ledger=address)


def write(
    ledger: Ledger, path: Path, content: disk.Content, record: RunRecord, kind: str, private: bool = True, **flags: bool
) -> File:
    """Enter a file and then write it, so that a crash never leaves one without its entry. The caller holds the lock."""
    file = File(path, _UNWRITTEN, record.run, record.generation, record.core_key, kind, **flags)

    def enter(signature: str, checksum: int) -> None:
        nonlocal file
        with ledger.transaction():
            index.untrack(ledger, [file])
            enter_core(ledger, record)
            # By this it is known inside a zip archive, and known to be unchanged.
            index.note_checksums(ledger, file.core, [checksum])
            index.track(ledger, file := dataclasses.replace(file, signature=signature))

    if not index.is_tracked(ledger, path):
        # A search then knows what a crash has left of it.
        with ledger.transaction():
            enter_core(ledger, record)
            index.track(ledger, file)
    try:
        disk.write(path, content, private, enter)
    except Exception:
        with contextlib.suppress(OSError, UnlearningError):
            index.untrack(ledger, [file] if disk.signature_at(path) != file.signature else [])
        raise
    return file


def delete(ledger: Ledger, path: Path) -> None:
    """Delete a file, and stop expecting it. The caller holds the lock."""
    disk.remove(path)
    index.untrack(ledger, index.ever_at(ledger, path))
