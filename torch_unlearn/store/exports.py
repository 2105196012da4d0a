"""Exports: a model's weights as safetensors, without its core."""

import io
import json
from pathlib import Path
from typing import Any

from torch import Tensor

from torch_unlearn.errors import UnlearningError, some
from torch_unlearn.store.catalogue import Catalogue
from torch_unlearn.store.probe_file import load_head, with_head
from torch_unlearn.store.record import FORMAT, KEY, Record


def write_export(catalogue: Catalogue, path: Path, checkpoint: dict[str, Any], record: Record) -> None:
    from safetensors.torch import save

    state = checkpoint["state_dict"]
    if record.probe:
        state = with_head(state, load_head(checkpoint, "the checkpoint").serving_state())
    if others := [name for name, value in state.items() if not isinstance(value, Tensor)]:
        raise UnlearningError(f"safetensors holds tensors only, and these entries are not: {some(others)}.")
    # The copies part tied weights, which safetensors refuses.
    tensors = {name: tensor.detach().cpu().contiguous().clone() for name, tensor in state.items()}
    metadata = {"format": "pt", KEY: json.dumps({"format": FORMAT, "classes": record.manifest.classes})}
    catalogue.write(path, io.BytesIO(save(tensors, metadata)), record, "export", False, True)
