"""Checking that a checkpoint is what a fresh fit on its core gives."""

from torch_unlearn.checkpoint.opening import Build, Opened
from torch_unlearn.core.classifier import CoreSetClassifier
from torch_unlearn.files.checkpoints import open_checkpoint
from torch_unlearn.files.disk import PathLike
from torch_unlearn.requests.learner import CannotCompare
from torch_unlearn.requests.probe import ProbeLearner


def verify_checkpoint(path: PathLike, build: Build | None = None, *, ledger: PathLike | None = None) -> bool:
    """Fit again on the checkpoint's core, and compare. No file changes.

    Args:
        path: The checkpoint.
        build: Makes a new (trainer, model, data) as the run had them, with as many ranks. A `LinearProbe` needs none.
        ledger: The ledger's path, if it has moved apart from the checkpoint.

    Returns:
        Whether every tensor has the same bits.

    Raises:
        UnlearningError: If the file holds an erased example, or, saying "cannot compare", if equal bits are not
            to be expected: other versions, device, threads or Trainer settings, or a fit that was resumed.

    Example:
        >>> verify_checkpoint("model.ckpt", build)
        True
    """
    opened = Opened.at(path, ledger)
    opened.refuse_stale()
    checkpoint, record = open_checkpoint(opened.path)
    if record.probe:
        return ProbeLearner(CoreSetClassifier(), record).verify(checkpoint)
    if record.resumed:
        raise CannotCompare("its fit was resumed, which changes the bits. The next retraining ends that.")
    if build is None:
        raise opened.need_build("Verifying this model")
    # A probe is verified without Lightning, which takes seconds to import.
    from torch_unlearn.checkpoint.restoring import build_throwaway, join_ranks, restore_run

    built = build_throwaway(build)
    join_ranks(opened, built.trainer)
    with restore_run(opened, built, writes=False) as run:
        return run.own_learner.verify(checkpoint)
