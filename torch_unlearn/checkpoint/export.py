"""Exporting a checkpoint's weights for serving."""

from pathlib import Path

from torch_unlearn.checkpoint.opening import Opened
from torch_unlearn.errors import UnlearningError
from torch_unlearn.store import files
from torch_unlearn.store.checkpoints import open_checkpoint
from torch_unlearn.store.exports import write_export
from torch_unlearn.store.files import PathLike
from torch_unlearn.store.headers import read_header
from torch_unlearn.store.survey import Survey


def export_checkpoint(path: PathLike, output: PathLike, *, ledger: PathLike | None = None) -> Path:
    """Write the weights, and nothing of the core, as safetensors. Later requests keep the export up to date.

    Args:
        path: The checkpoint.
        output: A .safetensors file that is new, or is an earlier export.
        ledger: The ledger's path, if it has moved apart from the checkpoint.

    Returns:
        The export's path.

    Raises:
        UnlearningError: If the checkpoint holds an erased example, or `output` is another program's file.

    Example:
        >>> export_checkpoint("model.ckpt", "model.safetensors")
        >>> model.load_state_dict(safetensors.torch.load_file("model.safetensors"))
    """
    opened, output = Opened.at(path, ledger), files.locate(output).resolve()
    if output.suffix != ".safetensors" or output.is_dir():
        raise UnlearningError(
            f"An export's name ends in .safetensors, and {output} is not such a file. Choose another."
        )
    _refuse_foreign(output)
    with opened.locked() as index:
        opened.refuse_stale()
        survey = Survey(index, (opened.path, opened.header))
        survey.save()
        write_export(index, output, open_checkpoint(opened.path), is_top_k=survey.present[opened.path].is_top_k)
    return output


def _refuse_foreign(output: Path) -> None:
    try:
        if output.exists() and output.stat().st_size:
            read_header(output)
    except UnlearningError as error:
        raise UnlearningError(
            f"{output} was not written by torch_unlearn, and would be lost. Move it, or choose another name."
        ) from error
