"""Exporting a checkpoint's model for serving."""

from pathlib import Path

from torch_unlearn.checkpoint.opening import Build, Opened
from torch_unlearn.errors import UnlearningError
from torch_unlearn.files import disk, tracking
from torch_unlearn.files.checkpoints import open_checkpoint
from torch_unlearn.files.containers import SAFETENSORS, SUFFIXES
from torch_unlearn.files.disk import PathLike
from torch_unlearn.files.exports import Graph, write_export
from torch_unlearn.files.headers import read_header
from torch_unlearn.files.search import locked_search
from torch_unlearn.files.walk import Walk


def export_checkpoint(
    path: PathLike, output: PathLike, build: Build | None = None, *, ledger: PathLike | None = None
) -> Path:
    """Write the model, and nothing of the core, for serving. Later requests keep the export up to date.

    Args:
        path: The checkpoint.
        output: A file that is new, or is an earlier export. A .safetensors file holds the weights. A .onnx or .pt2
            file holds the model's `forward` too, for any batch size, and runs without this library.
        build: Returns (trainer, model, data) as the run had them. A .safetensors file needs none.
        ledger: The ledger's path, if it has moved apart from the checkpoint.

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
    from torch_unlearn.checkpoint.restoring import call_build
    from torch_unlearn.lightning.serving import inputs_of

    built = call_build(build)
    return Graph(suffix, inputs_of(built.model, built.data, opened.record), built.restore)


def _refuse_foreign(output: Path) -> None:
    try:
        if output.exists() and output.stat().st_size:
            read_header(output)
    except UnlearningError as error:
        raise UnlearningError(
            f"{output} was not written by torch_unlearn, and would be lost. Move it, or choose another name."
        ) from error
