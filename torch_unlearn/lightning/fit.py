"""One pass of `trainer.fit` over a network, be it the first or a retraining, as the library observes it."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from torch_unlearn.data.seeding import remember_random_state
from torch_unlearn.data.source import Source
from torch_unlearn.errors import UnlearningError
from torch_unlearn.lightning import _compat, observing, preflight, repeatable
from torch_unlearn.lightning.learner import NetworkLearner
from torch_unlearn.store.record import NO_EXAMPLES, Examples


class NetworkFit:
    """Checks what trains the model when training starts, and completes the learner's record.

    Args:
        is_resumed: Whether the fit goes on from a checkpoint, whose weights are the run's own.
        usable: Gives the indices of a held-out set that are not erased.
    """

    def __init__(self, learner: NetworkLearner, is_resumed: bool, usable: Callable[[Source], Sequence[int]]) -> None:
        self.learner, self.is_resumed, self.usable = learner, is_resumed, usable
        self.trainer, self.model, self.data = learner.trainer, learner.model, learner.data
        self.weights: observing.WeightLog | None = None
        self._has_stepped = False
        self._restore_random: Callable[[], None] = lambda: None

    def on_start(self) -> None:
        learner, trainer = self.learner, self.trainer
        problems = observing.of_optimizers(trainer, self.model) + preflight.of_steering(trainer, self.model, self.data)
        steers = preflight.validation_steers(trainer, self.model, self.data)
        problems += observing.of_validation_loader(self.data.val_dataloader()) if steers else []
        preflight.refuse(problems + self._of_weights())
        assert learner.snapshot is not None
        learner.snapshot.note_optimizers(trainer)
        validation = self._validation() if steers else NO_EXAMPLES
        if self.is_resumed:
            validation = _joined(learner.record.validation, validation)
        conditions = repeatable.conditions(trainer, self.data)
        learner.record = dataclasses.replace(
            learner.record, validation=validation, conditions=conditions, resumed=self.is_resumed
        )
        if learner.staging is not None:
            learner.staging.start(trainer)

    def _of_weights(self) -> list[str]:
        index = self.data.index
        if self.is_resumed:
            return []
        return self.learner.group.on_rank_zero(
            lambda: observing.of_weights(index, self.model, "model") if index else []
        )

    def _validation(self) -> Examples:
        source = self.data.held_out["val"]
        indices, dataset = self.usable(source), source.dataset_ids
        if not indices:
            raise UnlearningError("Validation steers this fit, and all its examples are erased. Give it new ones.")
        subjects = None if dataset.subjects is None else [dataset.subjects[index] for index in indices]
        contents = self.learner.group.on_rank_zero(lambda: source.identify(indices).contents)
        return Examples([dataset.ids[index] for index in indices], subjects, contents)

    def on_epoch_start(self) -> None:
        if self.is_resumed and not self._has_stepped:
            _compat.restart_batches(self.trainer)

    def on_step_start(self) -> None:
        learner = self.learner
        if not self._has_stepped:
            # The model's own hooks have run by now, and may have loaded weights.
            preflight.refuse(self._of_weights())
            # A checkpoint that could not be read again is refused now, and not after an epoch.
            learner.checkpoint()
            if self.data.index is not None and learner.observer is None:
                self.weights = observing.WeightLog(self.data.index, self.model)
            self._has_stepped = True
        if learner.observer is not None and self.trainer.global_step == learner.watched_step:
            # The checkpoint that is being verified may have been saved by the clock, or by hand.
            learner.observer(learner.checkpoint())

    def on_validation_start(self) -> None:
        # Otherwise the number of validation examples could change the random numbers of training.
        self._restore_random = remember_random_state()

    def on_validation_end(self) -> None:
        self._restore_random()

    def note_weights(self, checkpoint: dict[str, Any] | None = None) -> None:
        if self.weights is not None:
            self.weights.note([checkpoint["state_dict"]] if checkpoint else [])


def _joined(first: Examples, second: Examples) -> Examples:
    """The examples that steered either part of a resumed fit."""
    if not first.ids or not second.ids:
        return first if first.ids else second
    known = set(zip(second.ids, map(bytes, second.contents), strict=True))
    first = first.keeping(
        np.array([pair not in known for pair in zip(first.ids, map(bytes, first.contents), strict=True)])
    )
    subjects = None if first.subjects is None or second.subjects is None else first.subjects + second.subjects
    return Examples(first.ids + second.ids, subjects, np.concatenate([first.contents, second.contents]))
