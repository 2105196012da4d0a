"""Requests against a checkpoint file."""

import tempfile
import warnings
from pathlib import Path
from typing import Any

from torch_unlearn.checkpoint.opening import Build, Opened, PathLike, call_build, restore_run
from torch_unlearn.core.ids import as_ids
from torch_unlearn.core.receipt import Receipt
from torch_unlearn.store.catalogue import Catalogue
from torch_unlearn.store.database import NAME
from torch_unlearn.store.erasure import Erasure, unfinished
from torch_unlearn.store.ledger import Ledger
from torch_unlearn.store.stale import Changes


def unlearn_checkpoint(
    path: PathLike,
    indices: Any = None,
    build: Build | None = None,
    *,
    ids: Any = None,
    subjects: Any = None,
    ledger: PathLike | None = None,
    purge: bool = False,
    dry_run: bool = False,
) -> Receipt:
    """Erase examples from a checkpoint, in place, and from every other file in its dataset's ledger.

    An empty request finishes whatever is pending.

    Args:
        build: Returns (trainer, model, data) as the run had them. It is needed to retrain a model other than a
            `LinearProbe`. Whenever it is given, every id is checked against its dataset.
        ledger: The ledger's path, if it has moved apart from the checkpoint.
        purge: Delete other runs' stale files where they cannot be mended.
        dry_run: Say what would happen, and change nothing.
    """
    indices, ids, subjects = as_ids(indices, "indices"), as_ids(ids), as_ids(subjects, "subjects")
    opened = Opened.at(path, ledger)
    built = None if build is None else call_build(build)
    roster = None if built is None else built[2].source.dataset_ids

    def check(catalogue: Catalogue) -> Erasure:
        entries = catalogue.entries() if dry_run else catalogue.sweep()
        entries = catalogue.including(entries, opened.path, opened.checkpoint, opened.record)
        erasure = Erasure(catalogue, opened.record, roster, entries, indices, ids, subjects)
        if erasure.stale and not opened.record.probe and built is None and not dry_run:
            raise opened.need_build("The request touches the core, and retraining")
        return erasure

    if opened.ledger is None:
        # A refusal or a dry run must not leave a new ledger behind, so the request is first tried on an empty one.
        with tempfile.TemporaryDirectory() as folder:
            preview = check(Catalogue(Ledger(Path(folder, NAME), opened.record.dataset))).preview()
        if dry_run:
            return preview
    catalogue = opened.catalogue()
    with catalogue.ledger.lock():
        opened.refresh()
        erasure = check(catalogue)
        if dry_run:
            return erasure.preview()
        catalogue.notice(opened.path, opened.checkpoint, opened.record)
        if erasure.stale and not opened.record.probe and built is not None:
            return _retrain(opened, built, erasure, purge)
        erasure.accept()
        with unfinished():
            loaded = {opened.path: (opened.checkpoint, opened.record)}
            return erasure.finish(lambda _: loaded[opened.path], Changes(), purge, loaded)


def _retrain(opened: Opened, built: tuple[Any, Any, Any], erasure: Erasure, purge: bool) -> Receipt:
    from torch_unlearn.lightning import repeat
    from torch_unlearn.lightning.forgetting import Forgetting

    trainer, model, data = built
    repeat.check_schedule(trainer, data, opened.record)
    if changed := repeat.changed_hyperparameters(model, opened.checkpoint):
        warnings.warn(f"The model is retrained with other hyperparameters: {'; '.join(changed)}.", stacklevel=3)
    return Forgetting(restore_run(opened, built, erasure.catalogue), opened.path).carry_out(
        [erasure], erasure.keep, purge
    )


def reselect_checkpoint(path: PathLike, build: Build, *, ledger: PathLike | None = None) -> list[str]:
    """Select a new core from all that was not erased and train anew. Return the files replaced or deleted."""
    from torch_unlearn.lightning.forgetting import Forgetting

    opened, built = Opened.at(path, ledger), call_build(build)
    catalogue = opened.catalogue()
    with catalogue.ledger.lock():
        opened.refresh()
        catalogue.notice(opened.path, opened.checkpoint, opened.record)
        run = restore_run(opened, built, catalogue)
        return Forgetting(run, opened.path).reselect(run.data.source)
