"""Requests against a checkpoint file. torch and Lightning are imported only once a model must change."""

import contextlib
from collections.abc import Iterator
from typing import Any

from torch_unlearn.checkpoint.opening import Build, Opened
from torch_unlearn.core.receipt import Receipt
from torch_unlearn.requests.driver import Driver
from torch_unlearn.requests.learner import Learner
from torch_unlearn.requests.parse import Reference
from torch_unlearn.store.files import PathLike
from torch_unlearn.store.record import RunRecord


def unlearn_checkpoint(
    path: PathLike,
    indices: Any = None,
    build: Build | None = None,
    *,
    ids: Any = None,
    subjects: Any = None,
    reference: Reference = None,
    ledger: PathLike | None = None,
    purge: bool = False,
    dry_run: bool = False,
) -> Receipt:
    """Erase examples or people from a checkpoint, in place, and from every other file of its ledger.

    An empty request finishes whatever is pending. If `build` gives a `ddp` Trainer, every rank must make the call.

    Args:
        path: Any checkpoint of the run.
        indices: Indices in the training set.
        build: Returns (trainer, model, data) as the run had them. It is needed to retrain a model other than a
            `LinearProbe`, and to update an ONNX or `torch.export` file. Whenever it is given,
            every name is checked against its dataset.
        ids: Ids of examples.
        subjects: People, all of whose examples are to go.
        reference: Your ticket's number, or a mapping from names to their own. The ledger keeps it in clear.
        ledger: The ledger's path, if it has moved apart from the checkpoint.
        purge: Delete other runs' stale files where they cannot be updated.
        dry_run: Say what would happen, and change nothing.

    Returns:
        A receipt. It is not `done` while a file of another run still holds an erased example.

    Raises:
        PendingError: If the request was recorded and could not be finished.
        UnlearningError: If the request was refused, which changes nothing.

    Example:
        >>> unlearn_checkpoint("model.ckpt", subjects=["ann"], reference="TICKET-17").done
        True
    """
    opened, built = Opened.at(path, ledger), None
    if build is not None:
        from torch_unlearn.checkpoint import restoring

        built = restoring.call_build(build)
        if not (opened.record.probe or dry_run):
            restoring.join_ranks(opened, built.trainer)

    with opened.locked_by_rank_zero() as index, contextlib.ExitStack() as stack:

        def get_learner() -> Learner:
            if opened.record.probe:
                from torch_unlearn.requests.probe import ProbeLearner
                from torch_unlearn.store.checkpoints import open_checkpoint

                return ProbeLearner.of(open_checkpoint(opened.path))
            if built is None:
                raise opened.need_build("The request touches the core, and retraining")
            restoring.check_retraining(opened, built)
            return stack.enter_context(restoring.restore_run(opened, built)).own_learner

        record = opened.record if built is None or opened.record.probe else _whole_record(opened)
        splits = () if built is None else built.data.splits
        target = opened.path, opened.header
        driver = Driver(index, record, get_learner, splits, target, purge, on_rank_zero=opened.on_rank_zero)
        driver.restore = None if built is None else built.restore
        return driver.erase(indices, ids, subjects, reference, dry_run)


def _whole_record(opened: Opened) -> RunRecord:
    """The record with the initial weights, which the header leaves unread."""
    from torch_unlearn.store.checkpoints import open_checkpoint

    return open_checkpoint(opened.path).record


def reselect_checkpoint(
    path: PathLike, build: Build, *, ledger: PathLike | None = None, drop_missing: bool = False
) -> list[str]:
    """Select a new core from all that was not erased, and train anew.

    Args:
        path: Any checkpoint of the run.
        build: Returns (trainer, model, data). Its sampler and its settings take the place of the run's.
        ledger: The ledger's path, if it has moved apart from the checkpoint.
        drop_missing: Go on even if the dataset lacks examples of the core. `extend_checkpoint` adds new data alone.

    Returns:
        The files that were replaced or deleted.

    Raises:
        PendingError: If the new core was recorded and the training or a file could not be finished.
        UnlearningError: If the reselection was refused, which changes nothing.

    Example:
        >>> reselect_checkpoint("model.ckpt", build)
    """
    with new_generation(path, build, ledger) as (driver, run):
        return driver.reselect(lambda: run.select_again(run.data.training_set, driver.record, drop_missing))


@contextlib.contextmanager
def new_generation(path: PathLike, build: Build, ledger: PathLike | None) -> Iterator[tuple[Driver, Any]]:
    """The driver and the restored `Run` of a checkpoint that is to get another core."""
    from torch_unlearn.checkpoint import restoring

    opened, built = Opened.at(path, ledger), restoring.call_build(build)
    restoring.join_ranks(opened, built.trainer)
    with opened.locked_by_rank_zero() as index, restoring.restore_run(opened, built) as run:
        record, target, index = _whole_record(opened), (opened.path, opened.header), built.data.index or index
        driver = Driver(index, record, lambda: run.own_learner, target=target, on_rank_zero=opened.on_rank_zero)
        driver.restore = built.restore
        yield driver, run
