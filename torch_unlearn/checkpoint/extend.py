"""Adding new data to a checkpoint's core."""

from torch_unlearn.checkpoint.forget import new_generation
from torch_unlearn.checkpoint.opening import Build
from torch_unlearn.store.files import PathLike


def extend_checkpoint(path: PathLike, build: Build, *, ledger: PathLike | None = None) -> list[str]:
    """Query new examples against a checkpoint's core, keep all of that core, and train once.

    Args:
        path: A checkpoint of the run, with its latest core.
        build: Returns (trainer, model, data), whose training set is the new data, with ids that no earlier example
            had. For a network it must have the core's examples too, which `core_examples` lists. A share in its
            sampler is one of the new examples, and a count limits the whole core.
        ledger: The ledger's path, if it has moved apart from the checkpoint.

    Returns:
        The files that were replaced or deleted.

    Raises:
        PendingError: If the grown core was recorded and the training or a file could not be finished.
        UnlearningError: If the extension was refused, which changes nothing.

    Example:
        >>> extend_checkpoint("model.ckpt", build_with_new_data)
    """
    from torch_unlearn.lightning.extension import extend_run

    with new_generation(path, build, ledger) as (driver, run):
        return driver.extend(lambda: extend_run(run.data, run.trainer, run.model, None, driver.record))
