"""What is made from a checkpoint and leaves it as it is: a verification, and an export."""

import secrets
from pathlib import Path

from torch_unlearn.checkpoint.opened import Build, Opened
from torch_unlearn.core.classifier import CoreSetClassifier
from torch_unlearn.errors import UnlearningError
from torch_unlearn.files import disk, tracking
from torch_unlearn.files.checkpoints import open_checkpoint
from torch_unlearn.files.exports import Graph, write_export
from torch_unlearn.files.headers import SAFETENSORS, SUFFIXES, read_header
from torch_unlearn.files.search import locked_search
from torch_unlearn.files.tensors import state_digest
from torch_unlearn.files.walk import Walk
from torch_unlearn.places import PathLike
from torch_unlearn.requests.probe import ProbeLearner
from torch_unlearn.requests.protocols import CannotCompare


def verify_checkpoint(path: PathLike, build: Build | None = None, *, ledger: PathLike | None = None) -> bool:
    """Fit again on the checkpoint's core, and compare. No file changes.

    Args:
        path: The checkpoint.
        build: Makes a new (trainer, model, data) as the run had them, with as many ranks. A `LinearProbe` needs none.
        ledger: The ledger's path or URL, if it has moved apart from the checkpoint.

    Returns:
        Whether every tensor has the same bits.

    Raises:
        UnlearningError: If the file holds an erased example, or, saying "cannot compare", if equal bits are not
            to be expected: other versions, device, threads or Trainer settings, a fit that was resumed or does
            not repeat itself, or weights that were changed after it.

    Example:
        >>> verify_checkpoint("model.ckpt", build)
        True
    """
    opened = Opened.at(path, ledger)
    opened.refuse_stale()
    checkpoint, record = saved = open_checkpoint(opened.path)
    if record.probe:
        return ProbeLearner(CoreSetClassifier(), record).verify(checkpoint)
    if record.resumed:
        raise CannotCompare("its fit was resumed, which changes the bits. The next retraining ends that.")
    if build is None:
        raise opened.need_build("Verifying this model")
    # A probe is verified without Lightning, which takes seconds to import.
    from torch_unlearn.checkpoint.rebuild import build_throwaway, join_ranks, restore_run
    from torch_unlearn.data.seeding import isolated, seed_all
    from torch_unlearn.lightning.network_run import NetworkRun

    def replay() -> tuple[bool, str]:
        built = build_throwaway(build)
        join_ranks(opened, built.trainer)
        with restore_run(opened, built, writes=False) as run:
            assert isinstance(run, NetworkRun)
            return run.verify(saved), state_digest(built.model.state_dict())

    is_equal, weights = replay()
    if is_equal:
        return True
    # A difference proves something only if the fit repeats itself, whatever random state `build` starts from.
    with isolated():
        seed_all(secrets.randbits(32))
        again = replay()[1]
    if opened.on_rank_zero(lambda: again != weights):
        raise CannotCompare(
            "two fresh fits differ from each other too. Seed what the model draws or is given when it is made, or "
            "keep that in a buffer."
        )
    return False


def export_checkpoint(
    path: PathLike, output: PathLike, build: Build | None = None, *, ledger: PathLike | None = None
) -> Path:
    """Write the model, and nothing of the core, for serving. Later requests keep the export up to date.

    Args:
        path: The checkpoint.
        output: A file that is new, or is an earlier export. A .safetensors file holds the weights. A .onnx or .pt2
            file holds the model's `forward` too, for any batch size, and runs without this library.
        build: Returns (trainer, model, data) as the run had them. A .safetensors file needs none.
        ledger: The ledger's path or URL, if it has moved apart from the checkpoint.

    Returns:
        The export's path.

    Raises:
        UnlearningError: If the checkpoint holds an erased example, `output` is another program's file, or the model
            cannot be traced.

    Example:
        >>> export_checkpoint("model.ckpt", "model.onnx", build)
        >>> onnxruntime.InferenceSession("model.onnx").run(None, {"inputs": images})
    """
    opened, output = Opened.at(path, ledger), disk.locate(output).resolve()
    if output.suffix not in SUFFIXES or output.is_dir():
        raise UnlearningError(
            f"An export's name ends in .onnx, .pt2 or .safetensors, and {output} is not such a file. Choose another."
        )
    _refuse_foreign(output)
    opened.refuse_stale()
    graph = None if output.suffix == SAFETENSORS else _graph(opened, output.suffix, build)
    with locked_search(opened.ledger, opened.path, Walk()) as found:
        model, source = open_checkpoint(opened.path), found.at(opened.path)
        tracking.refuse_stale(opened.ledger, model.record, opened.path)
        write_export(opened.ledger, output, model, graph, is_top_k=bool(source and source.is_top_k))
    return output


def _graph(opened: Opened, suffix: str, build: Build | None) -> Graph:
    if build is None:
        raise opened.need_build(f"An export to {suffix}")
    # Weights alone are exported without Lightning, which takes seconds to import.
    from torch_unlearn.checkpoint.rebuild import call_build

    run = call_build(build).new_run()
    return Graph(suffix, run.inputs(opened.record), run.restore)


def _refuse_foreign(output: Path) -> None:
    try:
        if output.exists() and output.stat().st_size:
            read_header(output)
    except UnlearningError as error:
        raise UnlearningError(
            f"{output} was not written by torch_unlearn, and would be lost. Move it, or choose another name."
        ) from error
