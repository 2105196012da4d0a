"""How things stand before a first fit, which is where every retraining starts again."""

import dataclasses
from typing import Any

from lightning.pytorch import LightningModule, Trainer

from torch_unlearn.errors import UnlearningError
from torch_unlearn.files.record import RunRecord
from torch_unlearn.lightning import leaks, preflight, repeatable, steering
from torch_unlearn.lightning.datasets import Datasets
from torch_unlearn.lightning.probe import LinearProbe
from torch_unlearn.lightning.sampling import sampling_of
from torch_unlearn.lightning.saving import TrackedIO
from torch_unlearn.lightning.snapshot import Snapshot


def take_snapshot(
    trainer: Trainer, model: LightningModule, data: Datasets, guard: TrackedIO, writes: bool
) -> Snapshot | None:
    """Refuse a set-up that could not forget, and give the Trainer its guard. A probe needs no snapshot."""
    problems, snapshot = preflight.problems(trainer, model, data), None
    problems += steering.of_subjects(trainer, model, data) if writes else []
    if not problems:
        trainer.strategy.checkpoint_io = guard
    if not isinstance(model, LinearProbe):
        try:
            snapshot = Snapshot(trainer, model, (data, sampling_of(trainer), *(s.rows.dataset for s in data.splits)))
        except UnlearningError as error:
            problems.append(str(error))
    preflight.refuse(problems)
    return snapshot


class Start:
    """What is known of a model from the call of its first fit until it has been set up.

    Attributes:
        reads_core: Whether the model has asked about the core, and so may have built on the answer.
        is_resumed: Whether the fit goes on from a checkpoint.
    """

    def __init__(self, model: LightningModule, data: Datasets) -> None:
        self.model, self.data = model, data
        self.reads_core = self.is_resumed = False
        self._before_setup = {} if isinstance(model, LinearProbe) else repeatable.starting_point(model)
        self._constants = leaks.constants(model, data)

    def constants(self) -> dict[str, Any]:
        """What the model has held so far. Before the selection, none of it can have come from the core."""
        return self._constants | leaks.constants(self.model, self.data)

    def complete(self, record: RunRecord) -> RunRecord:
        """A network's record with its initial weights, which must owe nothing to the core."""
        if self.is_resumed:
            return record
        initial = self._before_setup if self.reads_core else repeatable.starting_point(self.model)
        return dataclasses.replace(record, **initial, reads_core=self.reads_core)
