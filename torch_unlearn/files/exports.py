"""Exports: a model without its core, as safetensors, ONNX or a `torch.export` program."""

import dataclasses
import io
import json
import uuid
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

from safetensors.torch import save
from torch import Tensor, nn

from torch_unlearn.errors import UnlearningError, some
from torch_unlearn.files import tracking
from torch_unlearn.files.checkpoints import Model
from torch_unlearn.files.graphs import Inputs, serialize_graph
from torch_unlearn.files.heads import head_state, load_head, with_head
from torch_unlearn.files.record import FORMAT, KEY
from torch_unlearn.ledger.index import EXPORT
from torch_unlearn.ledger.ledger import Ledger

# A Trainer with one of these precisions casts the model and each batch. A server gives the dataset's type.
_CASTING = ("16-true", "bf16-true", "64-true")


class Graph(NamedTuple):
    """What it takes to write an export that holds the computation too.

    Attributes:
        restore: Gives the model of a checkpoint as a new module, in eval mode on the CPU.
    """

    suffix: str
    inputs: Inputs
    restore: Callable[[Model], nn.Module]


def write_export(ledger: Ledger, path: Path, model: Model, graph: Graph | None = None, **flags: bool) -> None:
    """Write a model's weights or its `graph`, and say in the metadata what they are. The caller holds the lock."""
    state, record = model.checkpoint["state_dict"], tracking.addressed(ledger, model.record, path)
    said = {
        "stamp": uuid.uuid4().hex,
        "format": FORMAT,
        # An export travels, so it names no folder outside the project.
        "ledger": dataclasses.asdict(record.ledger) | {"absolute": ledger.path.name},
        "run": record.run,
        "generation": record.generation,
        "core": record.core_key,
        "classes": record.manifest.classes,
    }
    if record.probe:
        state = with_head(state, load_head(model.checkpoint).serving_state())
        said["temperature"] = float(head_state(state)["temperature"])
    if graph is None:
        content = _as_safetensors(state, json.dumps(said))
    else:
        said["inputs"] = dataclasses.asdict(graph.inputs)
        module = graph.restore(Model(model.checkpoint | {"state_dict": state}, model.record))
        if record.conditions.get("precision") in _CASTING:
            module.to(graph.inputs.float_type)
        content = serialize_graph(module, graph.suffix, graph.inputs, json.dumps(said))
    private = bool(record.manifest.classes)
    tracking.write(ledger, path, io.BytesIO(content), record, EXPORT, private, weights_only=True, **flags)


def _as_safetensors(state: dict[str, Any], metadata: str) -> bytes:
    if others := [name for name, value in state.items() if not isinstance(value, Tensor)]:
        raise UnlearningError(f"safetensors holds tensors only, and these entries are not: {some(others)}.")
    # The copies part tied weights, which safetensors refuses.
    tensors = {name: tensor.detach().cpu().contiguous().clone() for name, tensor in state.items()}
    return save(tensors, {"format": "pt", KEY: metadata})
