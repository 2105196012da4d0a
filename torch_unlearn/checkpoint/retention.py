"""The examples that a network needs in order to forget, which a retention policy must keep."""

from typing import Any

from torch_unlearn.checkpoint.opening import Build, Opened
from torch_unlearn.core.ids import Id, key
from torch_unlearn.files.disk import PathLike
from torch_unlearn.files.tracking import verdict_of


def core_examples(
    path: PathLike, build: Build | None = None, *, ledger: PathLike | None = None
) -> list[dict[str, Any]]:
    """List the examples that a checkpoint's model is trained on again after a request. Nothing changes.

    Erased examples are never listed, even while their request is pending. A `LinearProbe` keeps its own rows, so it
    can do without all of them.

    Args:
        path: The checkpoint.
        build: Returns (trainer, model, data). With it, each training example is read and compared.
        ledger: The ledger's path, if it has moved apart from the checkpoint.

    Returns:
        For each example its `id`, its `subject`, its `split` ("train", or "val" where validation steers the fit) and
        its `state`: "intact", "missing", "changed", or None if it was not read.

    Raises:
        UnlearningError: If the file is no checkpoint, or its ledger is missing.

    Example:
        >>> keep = {example["id"] for example in core_examples("model.ckpt")}
    """
    opened = Opened.at(path, ledger)
    record = opened.record.keeping(~verdict_of(opened.ledger, opened.record).erased)
    states: dict[tuple[str, Id], str] = {}
    if build is not None:
        from torch_unlearn.checkpoint.restoring import call_build

        missing, changed, _ = call_build(build).data.source.lost_examples(record.manifest)
        for state, ids in (("intact", record.manifest.ids), ("missing", missing), ("changed", changed)):
            states |= {("train", key(id_)): state for id_ in ids}
    listed = []
    for split, examples in (("train", record.manifest), ("val", record.validation)):
        for place, id_ in enumerate(examples.ids):
            subject = None if examples.subjects is None else examples.subjects[place]
            listed.append({"id": id_, "subject": subject, "split": split, "state": states.get((split, key(id_)))})
    return listed
