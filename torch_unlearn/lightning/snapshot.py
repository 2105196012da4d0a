"""Putting a Trainer, its callbacks, a model and a DataModule back as they were before training.

`load_state_dict` would leave erased data in metrics and plain attributes, and a used Trainer trains no further.
So the `__dict__` of each object is copied and later put back, which keeps the user's references valid. That
holds for parameters too, whose values come from the run's record, and for optimizers that are made outside the model.
"""

import copy
import gc
import weakref
from collections.abc import Iterable, Sized
from typing import Any

from lightning.pytorch import Callback, LightningModule, Trainer
from lightning.pytorch.callbacks import ProgressBar
from lightning.pytorch.cli import SaveConfigCallback
from torch import nn
from torch.jit import ScriptModule
from torch.nn.parameter import is_lazy
from torch.utils.data import DataLoader, Dataset

from torch_unlearn.data.frames import is_hugging_face
from torch_unlearn.errors import UnlearningError
from torch_unlearn.lightning import _compat
from torch_unlearn.lightning.weights import shapes_of

_State = tuple[object, type, dict[str, Any]]
_KEPT = "_unlearning_snapshot"


class Snapshot:
    """The state of a Trainer, its callbacks and a model before training.

    Attributes:
        shapes: The shapes of the model's tensors at that time.
    """

    def __init__(
        self, trainer: Trainer, model: LightningModule, holders: Iterable[object], pinned: Iterable[object], size: int
    ) -> None:
        """`pinned` objects are neither copied nor restored, and nor is what DataModules hold of `size` examples."""
        callbacks, holders = _compat.callbacks(trainer), list(holders)
        # These hold terminals and "already saved" flags, and nothing that training depends on.
        inert = [callback for callback in callbacks if isinstance(callback, ProgressBar | SaveConfigCallback)]
        running = (*trainer.loggers, trainer.profiler, trainer.strategy.launcher)  # type: ignore[attr-defined]
        parameters = [tensor for tensor in model.parameters() if not is_lazy(tensor)]
        outside = {id(thing): thing for thing in (*pinned, *inert, *running, *parameters)}
        owners = [thing for thing in (trainer, *holders, *model.modules(), *callbacks) if id(thing) not in outside]
        self.shapes = shapes_of(model)
        self._trainable = [(tensor, tensor.requires_grad) for tensor in parameters]
        self._optimizers: list[tuple[weakref.ref[Any], dict[str, Any]]] = []
        self._memo: dict[int, Any] = outside | {id(owner): owner for owner in owners}
        for value in (value for holder in holders for value in vars(holder).values()):
            self._pin_data(value, size)
        self._states = self._copy([(owner, type(owner), vars(owner)) for owner in owners], self._memo)

    def _pin_data(self, value: Any, size: int) -> None:
        """Pin what a DataModule holds if it is data, or something that cannot be copied, such as an open file."""
        is_long = isinstance(value, Sized) and getattr(value, "ndim", 1) > 0 and len(value) >= size
        if isinstance(value, Dataset | DataLoader) or is_long or hasattr(value, "iloc") or is_hugging_face(value):
            self._memo[id(value)] = value
        elif isinstance(value, dict | list | tuple):
            for part in value.values() if isinstance(value, dict) else value:
                self._pin_data(part, size)
        else:
            try:
                copy.deepcopy(value, dict(self._memo))
            except Exception:
                self._memo[id(value)] = value

    def __reduce__(self) -> tuple[type[None], tuple[()]]:
        """A copy or a pickle of a model has None in the place of its snapshot."""
        return type(None), ()

    def stay_with(self, model: LightningModule) -> None:
        """Be found again by whichever Trainer and DataModule resume this model, and live no longer than it does."""
        vars(model)[_KEPT] = self

    @staticmethod
    def kept_with(model: LightningModule) -> "Snapshot | None":
        kept: Snapshot | None = vars(model).get(_KEPT)
        return kept

    def go_back(self, model: LightningModule) -> None:
        """If the model has trained before, take its state from the snapshot of that time."""
        if (earlier := self.kept_with(model)) is None:
            return
        known = {id(state[0]): state for state in earlier._states}
        self._states = [known.get(id(state[0]), state) for state in self._states]
        self._memo = earlier._memo | self._memo
        self.shapes, self._trainable, self._optimizers = earlier.shapes, earlier._trainable, earlier._optimizers

    @staticmethod
    def _copy(states: list[_State], memo: dict[int, Any]) -> list[_State]:
        # torch can copy a lazy parameter, and no lazy buffer.
        buffers = (part for *_, attributes in states for part in attributes.get("_buffers", {}).values())
        lazy: list[Any] = list(filter(is_lazy, buffers))
        new = {id(part): type(part)(device=part.device, dtype=part.dtype) for part in lazy}
        try:
            return copy.deepcopy(states, memo | new)
        except Exception as error:
            raise UnlearningError(
                f"The model, the Trainer or a callback cannot be copied ({error}), so training could not be repeated "
                "from the start. Open files and connections in `setup` instead of `__init__`, and use "
                "torch.nn.utils.parametrizations in place of the old weight_norm and spectral_norm."
            ) from error

    def knows(self, optimizer: object) -> bool:
        """Whether the first state of an optimizer or a schedule has been kept."""
        return any(known() is optimizer for known, _ in self._optimizers)

    def note_optimizers(self, trainer: Trainer) -> None:
        """Keep the first state of each optimizer and schedule, for those that the next fit will get again."""
        self._optimizers = [(known, state) for known, state in self._optimizers if known() is not None]
        parts: list[Any] = [*trainer.optimizers, *(config.scheduler for config in trainer.lr_scheduler_configs)]
        for part in parts:
            if not self.knows(part):
                self._optimizers.append((weakref.ref(part), copy.deepcopy(part.state_dict(), dict(self._memo))))

    def twins(self, model: LightningModule) -> tuple[LightningModule, list[Callback]]:
        """A new model and new callbacks, as the first ones were then. The parameters have today's values."""
        # A scripted module has no attributes to put back, and is copied whole.
        states = [state for state in self._states if isinstance(state[0], nn.Module | Callback)]
        states = [state for state in states if not isinstance(state[0], ScriptModule)]
        own: dict[int, Any] = {id(owner): object.__new__(kind) for owner, kind, _ in states}
        memo = {key: thing for key, thing in self._memo.items() if not isinstance(thing, nn.Parameter | ScriptModule)}
        for twin, _, attributes in self._copy(states, memo | own):
            vars(twin).update(attributes)
        return own[id(model)], [twin for twin in own.values() if isinstance(twin, Callback)]

    def restore(self) -> None:
        for owner, kind, attributes in self._copy(self._states, self._memo):
            vars(owner).clear()
            vars(owner).update(attributes)
            object.__setattr__(owner, "__class__", kind)
        # The old optimizer and data loaders sit in reference cycles, and hold what was learned.
        gc.collect()
        for tensor, is_trainable in self._trainable:
            tensor.requires_grad_(is_trainable)
        for known, state in self._optimizers:
            if (part := known()) is not None:
                part.load_state_dict(copy.deepcopy(state, dict(self._memo)))
