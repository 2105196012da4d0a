"""Observing what trains the model: its batches, its optimizers and the weights that it starts from."""

import weakref
from collections.abc import Callable, Iterable
from typing import Any

from lightning.pytorch import LightningModule, Trainer
from torch import Tensor, nn

from torch_unlearn.errors import some
from torch_unlearn.files.record import RunRecord
from torch_unlearn.files.tensors import all_weight_digests, find_trained, note_weights, weight_digests
from torch_unlearn.ledger.index import note_trained
from torch_unlearn.ledger.ledger import Ledger
from torch_unlearn.lightning.repeatable import tensors_of

# What the fits of this process made of each model, whichever ledger they had.
_produced: weakref.WeakKeyDictionary[nn.Module, set[int]] = weakref.WeakKeyDictionary()


def of_training_loader(loader: Any, own: Any) -> list[str]:
    """The problem of training batches that are not the core's."""
    if (loader[0] if isinstance(loader, list | tuple) and len(loader) == 1 else loader) is own:
        return []
    return [
        "The training batches do not come from the DataModule's own loader, so examples outside the core could train "
        "the model. Have train_dataloader return super().train_dataloader(), and use `train_transform` or `collate_fn`."
    ]


def of_optimizers(trainer: Trainer, model: LightningModule, can_reset: Callable[[object], bool]) -> list[str]:
    """The problems of optimizers that a retraining could not start again. `can_reset` knows those that it can."""
    problems, own = [], {id(parameter) for parameter in model.parameters()}
    for optimizer in trainer.optimizers:
        name = type(optimizer).__name__
        if any(id(parameter) not in own for group in optimizer.param_groups for parameter in group["params"]):
            problems.append(
                f"{name} steps tensors that are not the model's parameters, which a retraining could not reset. "
                "Make them attributes of the model, and make the optimizer in configure_optimizers."
            )
        has_stepped = any(state and float(state.get("step", 1)) for state in optimizer.state.values())
        if has_stepped and not can_reset(optimizer):
            problems.append(f"{name} has already taken steps, and remembers their data. Make a new one.")
    return problems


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
    """Notes in the ledger the weights that one fit produces. It is made at the fit's first step."""

    def __init__(self, ledger: Ledger, model: nn.Module, record: RunRecord) -> None:
        self.ledger, self.model, self.record = ledger, model, record
        # The initial weights stay untrained, even if a resumed fit goes back to them.
        self._known = all_weight_digests([*tensors_of(model).values(), *record.initial.values()])

    def note(self, more: Iterable[Any]) -> None:
        """Note the model's weights, and any `more`."""
        tensors = [part for part in (*tensors_of(self.model).values(), *more) if isinstance(part, Tensor)]
        distinct = {(part.device, part.data_ptr(), part.shape): part for part in tensors if not part.is_sparse}
        digests = [(part, weight_digests(part, rounded=True) - self._known) for part in distinct.values()]
        if new := set().union(*(found for _, found in digests)):
            with self.ledger.transaction():
                note_trained(self.ledger, new)
                note_weights(self.ledger, self.record, [part for part, found in digests if found])
            self._known |= new
            _produced.setdefault(self.model, set()).update(new)
