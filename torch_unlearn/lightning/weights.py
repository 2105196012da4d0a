"""A network's weights: those that it starts from, and those that a fit produces."""

import weakref
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from torch_unlearn.data.pretrained import PretrainedEncoder
from torch_unlearn.errors import UnlearningError, some
from torch_unlearn.files.record import RunRecord
from torch_unlearn.files.tensors import (
    all_weight_digests,
    find_trained,
    have_same_bits,
    note_weights,
    stale_among,
    state_digest,
    uncompiled,
    weight_digests,
)
from torch_unlearn.ledger.index import note_trained
from torch_unlearn.ledger.ledger import Ledger

# What the fits of this process made of each model, whichever ledger they had.
_produced: weakref.WeakKeyDictionary[nn.Module, set[int]] = weakref.WeakKeyDictionary()


def tensors_of(model: nn.Module) -> dict[str, Tensor]:
    """The parameters and buffers that have values."""
    tensors = dict(model.named_parameters()) | dict(model.named_buffers())
    return {uncompiled(name): tensor for name, tensor in tensors.items() if not nn.parameter.is_lazy(tensor)}


def shapes_of(model: nn.Module) -> dict[str, torch.Size]:
    return {name: tensor.shape for name, tensor in tensors_of(model).items()}


def starting_point(model: nn.Module) -> dict[str, Any]:
    """The fields of a `RunRecord` that describe the untrained model."""
    return {
        "initial": {name: tensor.detach().to("cpu", copy=True) for name, tensor in tensors_of(model).items()},
        "eval_modules": [name for name, module in model.named_modules() if not module.training],
    }


def _initial(record: RunRecord) -> dict[str, Tensor]:
    return {uncompiled(name): tensor for name, tensor in record.initial.items()}


def _described(tensor: Tensor) -> tuple[str, list[int], str]:
    return str(tensor.dtype).removeprefix("torch."), list(tensor.shape), state_digest({"": tensor})[:16]


def left_out(model: nn.Module, record: RunRecord, saved: Mapping[str, Any]) -> dict[str, Any]:
    """The record's field of that name, for a checkpoint whose state is `saved`."""
    usual = {*dict(model.named_parameters()), *nn.Module.state_dict(model)}
    missing, initial = set(map(uncompiled, usual)).difference(map(uncompiled, saved)), record.initial
    found = {name: described for name, described in record.left_out.items() if name not in initial}
    for name, tensor in tensors_of(model).items():
        if name in missing and not tensor.requires_grad and have_same_bits(tensor, initial.get(name)):
            found[name] = record.left_out.get(name) or _described(tensor)
    return found


def check_fits(shapes: dict[str, torch.Size], record: RunRecord, whole: bool) -> None:
    """Refuse a model with a tensor that the run's starting point cannot overwrite, or, if `whole`, without one."""
    initial = {name: shape for name, (_, shape, _) in record.left_out.items()}
    initial |= {name: list(tensor.shape) for name, tensor in _initial(record).items()}
    wrong = [name for name, shape in shapes.items() if initial.get(name) != list(shape)]
    if wrong := wrong + [name for name in initial if whole and name not in shapes]:
        raise UnlearningError(
            f"The model differs from the one that the run started with, in {some(wrong)}. "
            "Build the same architecture, with any lazy modules not yet initialised."
        )


def rewind(model: nn.Module, record: RunRecord) -> None:
    """Give the model the run's starting point, whatever weights it came with."""
    initial, in_eval = _initial(record), set(map(uncompiled, record.eval_modules))
    with torch.no_grad():
        for name, tensor in tensors_of(model).items():
            if (start := initial.get(name)) is not None:
                # A Trainer's precision may have cast the tensor since.
                tensor.data = tensor.data.to(start.dtype)
                tensor.copy_(start)
                tensor.grad = None
            elif name in record.left_out:
                _take_as_start(name, tensor, record.left_out[name])
    for name, module in model.named_modules():
        module.training = uncompiled(name) not in in_eval
        if isinstance(module, PretrainedEncoder):
            module.follow_sides()


def _take_as_start(name: str, tensor: Tensor, described: tuple[str, list[int], str]) -> None:
    start = tensor.data.to(getattr(torch, described[0]))
    if _described(start) != tuple(described):
        raise UnlearningError(
            f"The model's {name} is not what the run started with. The checkpoint has only its digest, as a hook left "
            "that frozen tensor out. Have `build` give it the same values: load the same weights, or seed it."
        )
    tensor.data = start


def of_weights(ledger: Ledger | None, module: nn.Module | None, role: str) -> list[str]:
    """The problem of a model or an encoder that has weights which a fit produced."""
    if ledger is None or module is None:
        return []
    tensors, produced = tensors_of(module), _produced.get(module, set())
    trained = find_trained(ledger, tensors)
    trained = trained or [name for name, tensor in tensors.items() if produced and weight_digests(tensor) & produced]
    if not trained:
        return []
    return [
        f"The {role} has already trained on the data: a fit produced its {some(trained, 3)}, and no retraining could "
        "take a person out of those. Start from fresh or public weights, or go on with fit(..., ckpt_path=...). "
        "If they come from data that is never erased, train them under a `ledger` of their own."
    ]


class WeightLog:
    """Notes in the ledger the weights that one fit produces. It is made at the fit's first step.

    Attributes:
        left_over: The parameters that have taken values from a stale model, other than by training.
    """

    def __init__(self, ledger: Ledger, model: nn.Module, record: RunRecord) -> None:
        self.ledger, self.model, self.left_over = ledger, model, set[str]()
        # The initial weights stay untrained, even if a resumed fit goes back to them.
        self._known = all_weight_digests([*tensors_of(model).values(), *record.initial.values()])

    def note(self, record: RunRecord, by_steps: bool, saved: Mapping[str, Any] | None = None) -> None:
        """Note the model's weights and any that are being `saved`, which may be averages.

        Those that come straight from training steps are this fit's own, even if an earlier fit had the same.
        """
        named = [*tensors_of(self.model).items(), *((uncompiled(name), part) for name, part in (saved or {}).items())]
        strided = [(name, part) for name, part in named if isinstance(part, Tensor) and part.layout == torch.strided]
        distinct = {(part.device, part.data_ptr(), part.shape): (name, part) for name, part in strided}.values()
        found = [(name, part, weight_digests(part, rounded=True) - self._known) for name, part in distinct]
        found = [(name, part, digests) for name, part, digests in found if digests]
        if not by_steps:
            parameters = {uncompiled(name) for name, _ in self.model.named_parameters()}
            arrived = [(name, part) for name, part, _ in found if name in parameters]
            self.left_over.update(stale_among(self.ledger, record, arrived))
            found = [entry for entry in found if entry[0] not in self.left_over]
        if new := set().union(*(digests for *_, digests in found)):
            with self.ledger.transaction():
                note_trained(self.ledger, new)
                note_weights(self.ledger, record, [part for _, part, _ in found])
            self._known |= new
            _produced.setdefault(self.model, set()).update(new)

    def check(self) -> None:
        """Refuse a model that has weights of a stale one."""
        if self.left_over:
            raise UnlearningError(
                f"The fit has ended up with the weights {some(sorted(self.left_over), 3)} of a model that was trained "
                "on an erased example. Have no hook load weights that an earlier fit has kept. If training itself "
                "gives the same again, as that example was never drawn, reselect."
            )
