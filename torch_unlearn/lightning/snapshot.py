"""Putting a Trainer, its callbacks and a model back as they were before training.

`load_state_dict` would leave erased data in metrics and plain attributes, and a used Trainer trains no further.
So the `__dict__` of each object is copied and later put back, which keeps the user's references valid. This leans
on object internals, and nothing outside this file does.
"""

import copy
import gc
from collections.abc import Iterable
from typing import Any

from lightning.pytorch import Callback, LightningModule, Trainer
from lightning.pytorch.callbacks import ProgressBar
from lightning.pytorch.cli import SaveConfigCallback

from torch_unlearn.errors import UnlearningError

_State = tuple[object, type, dict[str, Any]]


class Snapshot:
    _states: list[_State]
    _memo: dict[int, Any]

    def __init__(
        self, trainer: Trainer, model: LightningModule, pinned: Iterable[object], earlier: "Snapshot | None" = None
    ) -> None:
        """`pinned` objects are neither copied nor restored. Objects that `earlier` knows keep the state it has."""
        callbacks: list[Callback] = trainer.callbacks  # type: ignore[attr-defined]
        # These hold terminals and "already saved" flags, and nothing that training depends on.
        inert = [callback for callback in callbacks if isinstance(callback, ProgressBar | SaveConfigCallback)]
        running = (*trainer.loggers, trainer.profiler, trainer.strategy.launcher)  # type: ignore[attr-defined]
        outside = {id(thing): thing for thing in (*pinned, *inert, *running)}
        owners = [thing for thing in (trainer, *model.modules(), *callbacks) if id(thing) not in outside]
        known = {id(state[0]): state for state in earlier._states} if earlier else {}
        self._memo = (earlier._memo if earlier else {}) | outside | {id(owner): owner for owner in owners}
        self._states = self._copy([known.get(id(owner), (owner, type(owner), vars(owner))) for owner in owners])

    def _copy(self, states: list[_State]) -> list[_State]:
        try:
            return copy.deepcopy(states, dict(self._memo))
        except Exception as error:
            raise UnlearningError(
                f"The model, the Trainer or a callback cannot be copied ({error}), so training could not be repeated "
                "from the start. Open files and connections in `setup` instead of `__init__`, and use "
                "torch.nn.utils.parametrizations in place of the old weight_norm and spectral_norm."
            ) from error

    def restore(self) -> None:
        for owner, kind, attributes in self._copy(self._states):
            vars(owner).clear()
            vars(owner).update(attributes)
            object.__setattr__(owner, "__class__", kind)
        # The old optimizer and data loaders sit in reference cycles, and hold what was learned.
        gc.collect()
