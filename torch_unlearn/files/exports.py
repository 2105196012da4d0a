"""Exports: a model without its core, as safetensors, or with its computation as ONNX or a `torch.export` program.

An export's metadata has `format`, `stamp`, `ledger`, `run`, `generation`, `core`, `weights` and `classes`. A probe's
adds `temperature`, and a graph's `inputs`.
"""

import copy
import dataclasses
import io
import json
import uuid
import warnings
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import partial
from inspect import Parameter, Signature
from pathlib import Path
from typing import Any, NamedTuple

import torch
from lightning_utilities.core.apply_func import apply_to_collection
from safetensors.torch import save
from torch import Tensor, nn

from torch_unlearn.core.modes import eager, feature_kernels
from torch_unlearn.errors import UnlearningError, require, some
from torch_unlearn.files import tracking
from torch_unlearn.files.checkpoints import Model, head_state, load_head, with_head
from torch_unlearn.files.headers import ONNX
from torch_unlearn.files.record import FORMAT, KEY
from torch_unlearn.ledger.index import EXPORT
from torch_unlearn.ledger.ledger import Ledger
from torch_unlearn.places import is_remote

# The batch sizes at which an export is compared with its model. It is traced at neither.
_TRIAL_SIZES, _TRACED_SIZE = (1, 3), 2
# Likewise the lengths, for sequences.
_TRIAL_LENGTHS, _TRACED_LENGTH = (None, 7), 5
# A wrong translation is off by far more than this share of a typical output, and rounding by far less.
_TOLERANCE = {torch.float16: 1e-2, torch.bfloat16: 5e-2}
_USUAL_TOLERANCE = 1e-3
# The key under which a network's checkpoint keeps what the trained model made of some noise, and how many values.
OUTPUTS, _OUTPUTS_KEPT = "torch_unlearn_outputs", 256


@dataclass(frozen=True)
class Inputs:
    """The arguments of `forward`, with a text such as "float32 [3, 32, 32]" in the place of each batch.

    Attributes:
        any_length: Whether the arguments are sequences, whose second axis may have any length.
    """

    args: list[Any]
    kwargs: dict[str, Any]
    any_length: bool = False

    @classmethod
    def of(cls, model: Any, batch: Callable[[], Any], is_padded: bool) -> "Inputs":
        """What a model takes: its `example_input_array`, or else the tuple or dict of arguments in a `batch`."""
        example = batch() if model.example_input_array is None else model.example_input_array
        arguments = (
            ((), example) if isinstance(example, dict) else (example if type(example) is tuple else (example,), {})
        )
        sequences = (part for part in _tensors(arguments) if part.ndim in (2, 3))
        any_length = any(is_padded or part.dtype in (torch.int32, torch.int64) for part in sequences)
        return dataclasses.replace(cls.like(*arguments), any_length=any_length)

    @classmethod
    def like(cls, args: Any, kwargs: Any) -> "Inputs":
        """The types and shapes of real arguments, and none of their values."""

        def describe(batch: Any) -> Any:
            if isinstance(batch, Tensor) and batch.ndim:
                return f"{str(batch.dtype).removeprefix('torch.')} {list(batch.shape[1:])}"
            if isinstance(batch, list | tuple):
                return [describe(part) for part in batch]
            if hasattr(batch, "items"):
                return {name: describe(part) for name, part in batch.items()}
            raise UnlearningError(
                f"The model's input holds a {type(batch).__name__}, and a graph takes batches of tensors only. Set "
                "`example_input_array` on a model whose `forward` takes tensors, or export to .safetensors."
            )

        return cls(describe(args), describe(kwargs))

    @property
    def float_type(self) -> torch.dtype:
        """The type of the first argument that has fractions, or else float32."""
        return next((part.dtype for part in _tensors(self.make(1)) if part.is_floating_point()), torch.float32)

    def make(self, size: int, length: int | None = None) -> tuple[tuple[Any, ...], dict[str, Any]]:
        """Arguments of noise, with sequences of their own `length`. A file keeps some, so they must not be real."""
        random = torch.Generator().manual_seed(size)

        def noise(text: str) -> Tensor:
            name, _, shape = text.partition(" ")
            dtype = getattr(torch, name)
            # Other integers may be indices, and 0 and 1 are in any table.
            highest = 1 if dtype.is_floating_point else 256 if dtype == torch.uint8 else 2
            sizes = json.loads(shape)
            sizes[:1] = [length] if length and len(sizes) in (1, 2) else sizes[:1]
            return (torch.rand([size, *sizes], generator=random) * highest).to(dtype)

        args, kwargs = apply_to_collection([self.args, self.kwargs], str, noise)
        return tuple(args), kwargs


def _tensors(tree: Any) -> list[Tensor]:
    found: list[Tensor] = []
    apply_to_collection(tree, Tensor, lambda tensor: found.append(tensor))
    return found


@contextmanager
def _evaluating(module: nn.Module) -> Iterator[None]:
    """A module in eval mode, on copies of its buffers and containers, so that calling it leaves no trace in it."""

    def stand_in(value: Any) -> Any:
        if isinstance(value, Tensor) and not isinstance(value, nn.Parameter):
            return value.clone()
        if type(value) is dict:
            return {name: stand_in(part) if isinstance(part, Tensor) else part for name, part in value.items()}
        return copy.copy(value) if type(value) in (list, set, deque) else value

    originals = [(vars(part), dict(vars(part))) for part in module.modules()]
    try:
        for attributes, original in originals:
            attributes.update({name: stand_in(value) for name, value in original.items()})
        for part in module.modules():
            part.training = False
        yield
    finally:
        for attributes, original in originals:
            attributes.clear()
            attributes.update(original)
        for part, (_, original) in zip(module.modules(), originals, strict=True):
            part.training = original.get("training", part.training)


def outputs_on_noise(module: nn.Module, inputs: Inputs) -> list[Tensor]:
    """Some values of each output of a model for one example of noise, or nothing if `forward` does not take that."""
    weight = next((part for part in module.parameters() if part.is_floating_point()), torch.zeros(()))
    device = weight.device

    def placed(tensor: Tensor) -> Tensor:
        return tensor.to(device, weight.dtype if tensor.is_floating_point() else None)

    args, kwargs = apply_to_collection(inputs.make(1), Tensor, placed)
    forked = torch.random.fork_rng([device] if device.type == "cuda" else [])
    with suppress(Exception), torch.no_grad(), _evaluating(module), forked, feature_kernels(device):
        with torch.autocast(device.type, enabled=False), eager():
            outputs = [part.flatten() for part in _tensors(module(*args, **kwargs)) if part.is_floating_point()]
        return [part[:: len(part) // _OUTPUTS_KEPT + 1].to("cpu", copy=True) for part in outputs if len(part)]
    return []


def _check_is_trained_model(module: nn.Module, checkpoint: dict[str, Any]) -> None:
    """Compare a rebuilt model with what the trained one gave when its checkpoint was made."""
    if (kept := checkpoint.get(OUTPUTS)) is None:
        return
    found = outputs_on_noise(module, Inputs(**kept["inputs"]))
    try:
        _compare([ours.to(theirs.dtype) for ours, theirs in zip(found, kept["outputs"], strict=True)], kept["outputs"])
    except (AssertionError, ValueError) as error:
        raise UnlearningError(
            "With the checkpoint's weights, the model from `build` does not compute what the trained model did. Use "
            "the run's code, and keep all that `forward` reads and that is random or learned in a parameter or in a "
            "persistent buffer."
        ) from error


def _takes_lengths(module: nn.Module, inputs: Inputs, lengths: list[int | None]) -> bool:
    with suppress(Exception), torch.no_grad():
        for args, kwargs in (inputs.make(1, length) for length in lengths):
            module(*args, **kwargs)
        return True
    return False


def _as_graph(module: nn.Module, suffix: str, inputs: Inputs, said: dict[str, Any]) -> bytes:
    """The file of a module in eval mode, for any batch size and, if it takes sequences, for any length."""
    for name in ("onnx", "onnxscript", "onnxruntime") if suffix == ONNX else ():
        require(name, "onnx")
    is_open = inputs.any_length and _takes_lengths(module, inputs, [*_TRIAL_LENGTHS, _TRACED_LENGTH])
    with suppress(UnlearningError):
        if is_open:
            return _checked_graph(module, suffix, inputs, said)
    content = _checked_graph(module, suffix, dataclasses.replace(inputs, any_length=False), said)
    if is_open:
        warnings.warn(
            f"torch.export traces this model for one length only, so the export takes {inputs.args or inputs.kwargs}. "
            "Pad to that length, or choose another with `example_input_array`.",
            stacklevel=2,
        )
    return content


def _checked_graph(module: nn.Module, suffix: str, inputs: Inputs, said: dict[str, Any]) -> bytes:
    """A graph's file. One that computes something else than the module is refused."""
    metadata = json.dumps(said | {"inputs": dataclasses.asdict(inputs)})
    try:
        with torch.inference_mode(False), torch.no_grad(), torch.autocast("cpu", enabled=False):
            arguments = map(inputs.make, _TRIAL_SIZES, _TRIAL_LENGTHS if inputs.any_length else (None, None))
            trials = [(args, kwargs, module(*args, **kwargs)) for args, kwargs in arguments]
            content, run = (_as_onnx if suffix == ONNX else _as_pt2)(program := _trace(module, inputs), metadata)
            for args, kwargs, expected in trials:
                _compare(_tensors(run(*args, **kwargs)), _tensors(expected))
    except Exception as error:
        raise UnlearningError(
            f"The model cannot be exported to {suffix} for inputs of {[*inputs.args, *inputs.kwargs.values()]}: "
            f"{type(error).__name__}: {str(error)[:1000]}\nSet `example_input_array` on the model to what its "
            "`forward` takes, make that traceable by torch.export, or export to .safetensors."
        ) from error
    bounds = [int(sizes.upper) for sizes in program.range_constraints.values() if sizes.upper < 2**31]
    if suffix != ONNX and inputs.any_length and bounds and _takes_lengths(module, inputs, [min(bounds) + 2]):
        message = f"torch.export traces this model for lengths up to {min(bounds)} only. ONNX takes longer ones."
        warnings.warn(message, stacklevel=2)
    return content


def _trace(module: nn.Module, inputs: Inputs) -> torch.export.ExportedProgram:
    args, kwargs = inputs.make(_TRACED_SIZE, _TRACED_LENGTH if inputs.any_length else None)
    shapes, free = torch.export.ShapesCollection(), torch.export.Dim.DYNAMIC
    for tensor in _tensors([args, kwargs]):
        shapes[tensor] = {0: free, 1: free} if inputs.any_length and tensor.ndim in (2, 3) else {0: free}
    if kwargs and not args:
        # torch writes guards that cannot run for a `forward` that takes its arguments as `**inputs`.
        named: Any = partial(module.forward)
        named.__signature__ = Signature([Parameter(name, Parameter.POSITIONAL_OR_KEYWORD) for name in kwargs])
        module.forward = named
    program = torch.export.export(module, args, kwargs, dynamic_shapes=shapes, strict=False)
    # An export travels, so it names no file of this machine.
    for graph in (part.graph for part in program.graph_module.modules() if isinstance(part, torch.fx.GraphModule)):
        for node in graph.nodes:
            node.meta.pop("stack_trace", None)
    # The file would keep a buffer that no checkpoint has and `forward` never reads, such as a batch for logging.
    for node, spec in zip(program.graph.find_nodes(op="placeholder"), program.graph_signature.input_specs, strict=True):
        if not node.users and isinstance(unused := program.constants.get(spec.target or ""), Tensor):
            program.constants[spec.target or ""] = torch.zeros_like(unused)
    return program


def _as_pt2(program: torch.export.ExportedProgram, metadata: str) -> tuple[bytes, Callable[..., Any]]:
    """The file, and a function that runs it."""
    content = io.BytesIO()
    torch.export.save(program, content, extra_files={KEY: metadata})
    return content.getvalue(), torch.export.load(io.BytesIO(content.getvalue())).module()


def _as_onnx(program: torch.export.ExportedProgram, metadata: str) -> tuple[bytes, Callable[..., Any]]:
    """The file, and a function that runs it."""
    import onnx
    import onnxruntime

    translated = torch.onnx.export(program, dynamo=True, verbose=False)
    assert translated is not None
    model = translated.model_proto
    for node in model.graph.node:
        del node.metadata_props[:]
    # Protobuf joins two messages into one. The metadata goes first, where a file's signature is read.
    opening = onnx.ModelProto(ir_version=model.ir_version)
    opening.metadata_props.add(key=KEY, value=metadata)
    content: bytes = opening.SerializeToString() + model.SerializeToString()

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = torch.get_num_threads()
    session = onnxruntime.InferenceSession(content, options, ["CPUExecutionProvider"])

    def run(*args: Any, **kwargs: Any) -> list[Tensor]:
        pairs = zip(session.get_inputs(), _tensors([args, kwargs]), strict=True)
        outputs = session.run(None, {place.name: tensor.numpy() for place, tensor in pairs})
        return [torch.from_numpy(output) for output in outputs]

    return content, run


def _compare(found: list[Tensor], expected: list[Tensor]) -> None:
    for ours, theirs in zip(found, expected, strict=True):
        tolerance = _TOLERANCE.get(theirs.dtype, _USUAL_TOLERANCE)
        scale = max(float(theirs.double().abs().nanmedian()), 1.0)
        torch.testing.assert_close(ours, theirs, rtol=tolerance, atol=tolerance * scale, equal_nan=True)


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
    name = "" if ledger.is_shared else ledger.path.name
    way = name if ledger.is_shared or is_remote(path) else record.ledger.relative
    said = {
        "stamp": uuid.uuid4().hex,
        "format": FORMAT,
        # An export travels, so it names no server, and no folder outside the project.
        "ledger": dataclasses.asdict(record.ledger) | {"absolute": name, "relative": way},
        "run": record.run,
        "generation": record.generation,
        "core": record.core_key,
        "classes": record.manifest.classes,
        "weights": record.weights,
    }
    if record.probe:
        state = with_head(state, load_head(model.checkpoint).serving_state())
        said["temperature"] = float(head_state(state)["temperature"])
    if graph is None:
        content = _as_safetensors(state, json.dumps(said))
    else:
        module = graph.restore(Model(model.checkpoint | {"state_dict": state}, model.record))
        if record.conditions.get("precision") in _CASTING:
            module.to(graph.inputs.float_type)
        _check_is_trained_model(module, model.checkpoint)
        content = _as_graph(module, graph.suffix, graph.inputs, said)
    private = bool(record.manifest.classes)
    tracking.write(ledger, path, content, record, EXPORT, private, weights_only=True, **flags)


def _as_safetensors(state: dict[str, Any], metadata: str) -> bytes:
    if others := [name for name, value in state.items() if not isinstance(value, Tensor)]:
        raise UnlearningError(f"safetensors holds tensors only, and these entries are not: {some(others)}.")
    # The copies part tied weights, which safetensors refuses.
    tensors = {name: tensor.detach().cpu().contiguous().clone() for name, tensor in state.items()}
    return save(tensors, {"format": "pt", KEY: metadata})
