"""Exporting a checkpoint's weights for serving."""

from pathlib import Path

from torch_unlearn.checkpoint.opening import Opened, PathLike
from torch_unlearn.errors import UnlearningError
from torch_unlearn.store import files
from torch_unlearn.store.exports import write_export


def export_checkpoint(path: PathLike, output: PathLike, *, ledger: PathLike | None = None) -> Path:
    """Write the weights, and nothing of the core, as safetensors. Later requests keep the export up to date.

    `model.load_state_dict(safetensors.torch.load_file(output))` loads it.
    """
    opened, output = Opened.at(path, ledger), files.locate(output).resolve()
    if output.suffix != ".safetensors" or output.is_dir():
        raise UnlearningError(
            f"An export's name ends in .safetensors, and {output} is not such a file. Choose another."
        )
    catalogue = opened.catalogue()
    with catalogue.ledger.lock():
        opened.refresh()
        opened.refuse_stale()
        catalogue.notice(opened.path, opened.checkpoint, opened.record)
        write_export(catalogue, output, opened.checkpoint, opened.record)
    return output
