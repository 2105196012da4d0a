"""One pass of `trainer.fit` over a network, be it the first or a retraining, as the library observes it."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

from torch_unlearn.data.seeding import remember_random_state
from torch_unlearn.data.source import Source
from torch_unlearn.errors import UnlearningError
from torch_unlearn.files import tracking
from torch_unlearn.files.record import NO_EXAMPLES
from torch_unlearn.lightning import _compat, observing, preflight, repeatable, steering
from torch_unlearn.lightning.learner import NetworkLearner


class NetworkFit:
    """Checks what trains the model when training starts, and completes the learner's record.

    Args:
        is_resumed: Whether the fit goes on from a checkpoint, whose weights are the run's own.
    """

    def __init__(self, learner: NetworkLearner, is_resumed: bool) -> None:
        self.learner, self.is_resumed = learner, is_resumed
        self.trainer, self.model, self.data = learner.trainer, learner.model, learner.data
        self._is_steered = steering.steers(self.trainer, self.model, self.data)
        self._has_stepped = False
        self._weights: observing.WeightLog | None = None
        self._restore_random: Callable[[], None] = lambda: None

    def on_start(self, usable: Callable[[Source], Sequence[int]]) -> None:
        """`usable` gives the indices of a held-out set that are not erased."""
        learner, trainer, data, snapshot = self.learner, self.trainer, self.data, self.learner.snapshot
        assert snapshot is not None
        problems = observing.of_optimizers(trainer, self.model, snapshot.knows)
        # The schedules, which may steer too, were not known before.
        problems += steering.of_clock(trainer, self.model, data)
        problems += steering.of_subjects(trainer, self.model, data) if learner.observer is None else []
        problems += steering.of_loader(data.val_dataloader()) if self._is_steered else []
        preflight.refuse(problems + self._of_weights())
        snapshot.note_optimizers(trainer)

        validation = NO_EXAMPLES
        if self._is_steered:
            indices = {source: usable(source) for source in data.sets_of("val")}
            validation = learner.group.on_rank_zero(lambda: steering.examples(indices))
        if self.is_resumed:
            validation = steering.joined(learner.record.validation, validation)
        learner.record = dataclasses.replace(
            learner.record,
            validation=validation,
            conditions=repeatable.conditions(trainer, data),
            resumed=self.is_resumed,
        )
        if learner.observer is None:
            learner.group.on_rank_zero(self._enter_validation)
        if learner.staging is not None:
            learner.staging.start(trainer)

    def _enter_validation(self) -> None:
        """Enter the core with the examples that steer it, in the transaction that tests those."""
        ledger, record = self.data.own_ledger, self.learner.record
        with ledger.transaction():
            if record.validation.ids and tracking.verdict_of(ledger, record).erased[len(record.manifest.ids) :].any():
                raise UnlearningError("A validation example was erased just as the fit began. Start it again.")
            tracking.enter_core(ledger, record)

    def _of_weights(self) -> list[str]:
        if self.is_resumed:
            return []
        return self.learner.group.on_rank_zero(
            lambda: observing.of_weights(self.data.found_ledger, self.model, "model")
        )

    def on_train_start(self) -> None:
        if self.is_resumed:
            _compat.continue_batches(self.trainer)

    def on_step_start(self) -> None:
        learner = self.learner
        if not self._has_stepped:
            # The model's own hooks have run by now, and may have loaded weights.
            preflight.refuse(self._of_weights())
            # A checkpoint that could not be read again is refused now, and not after an epoch.
            learner.checkpoint()
            if self.data.found_ledger is not None and learner.observer is None:
                self._weights = observing.WeightLog(self.data.found_ledger, self.model, learner.record)
            self._has_stepped = True
        if learner.observer is not None and self.trainer.global_step == learner.watched_step:
            # The checkpoint that is being verified may have been saved by the clock, or by hand.
            learner.observer(learner.checkpoint())

    def on_validation_start(self) -> None:
        self.note_weights()
        # Otherwise the number of validation examples could change the random numbers of training.
        self._restore_random = remember_random_state()

    def on_validation_end(self) -> None:
        self._restore_random()
        if not self._is_steered:
            preflight.refuse(steering.of_metrics(self.trainer))

    def note_weights(self, checkpoint: dict[str, Any] | None = None) -> None:
        """Enter the model's weights in the ledger as trained, and those of a checkpoint, which may be averages.

        That is done after every epoch and at every validation too, where the user's own code may save them.
        """
        if self._weights is not None:
            self._weights.note(checkpoint["state_dict"].values() if checkpoint else ())
