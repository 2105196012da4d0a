"""Exports: a model's weights as safetensors, without its core."""

import dataclasses
import io
import json
import uuid
from pathlib import Path

from safetensors.torch import save
from torch import Tensor

from torch_unlearn.errors import UnlearningError, some
from torch_unlearn.store.checkpoints import Model, describe_file
from torch_unlearn.store.headers import EXPORT
from torch_unlearn.store.heads import load_head, with_head
from torch_unlearn.store.index import FileIndex, TrackedFile
from torch_unlearn.store.record import FORMAT, KEY


def write_export(index: FileIndex, path: Path, model: Model, **flags: bool) -> TrackedFile:
    """Write a model's weights, and say in the metadata what they are. The caller holds the lock."""
    state, record = model.checkpoint["state_dict"], index.stamp(model.record, path)
    if record.probe:
        state = with_head(state, load_head(model.checkpoint).serving_state())
    if others := [name for name, value in state.items() if not isinstance(value, Tensor)]:
        raise UnlearningError(f"safetensors holds tensors only, and these entries are not: {some(others)}.")
    # The copies part tied weights, which safetensors refuses.
    tensors = {name: tensor.detach().cpu().contiguous().clone() for name, tensor in state.items()}
    said = {
        "stamp": uuid.uuid4().hex,
        "format": FORMAT,
        # An export travels, so it names no folder outside the project.
        "ledger": dataclasses.asdict(record.ledger) | {"absolute": index.ledger.path.name},
        "run": record.run,
        "generation": record.generation,
        "core": record.core_key,
        "classes": record.manifest.classes,
    }
    content = io.BytesIO(save(tensors, {"format": "pt", KEY: json.dumps(said)}))
    file = describe_file(path, record, EXPORT, weights_only=True, **flags)
    return index.write(file, content, record, private=bool(record.manifest.classes))
