"""The examples that a plan is made from. No erased one is read, and nothing is written."""

from dataclasses import dataclass

import numpy as np
import torch
from lightning.pytorch import LightningModule, Trainer
from numpy.typing import NDArray
from torch import Tensor

from torch_unlearn.core.fixed import exact_device
from torch_unlearn.core.ids import id_order
from torch_unlearn.core.labels import MULTICLASS
from torch_unlearn.core.pool import Pool
from torch_unlearn.data.classes import Numbering, number_labels
from torch_unlearn.data.embedding import Embedded, embed
from torch_unlearn.data.source import Source
from torch_unlearn.errors import UnlearningError
from torch_unlearn.lightning import preflight
from torch_unlearn.lightning.datasets import Datasets
from torch_unlearn.lightning.targets import encoder_of, task_of
from torch_unlearn.requests.screening import Screening

# Without a validation or a test set, one in this many people is held out.
_HOLD_OUT_EVERY = 5
_FEWEST = 10


@dataclass(frozen=True)
class Embeddings:
    """A pool to select from, and the fixed-point rows and labels that accuracy is measured on."""

    pool: Pool
    classes: int
    rows: Tensor
    labels: Tensor
    tested_on: str


class Reader:
    """Embeds what is left of a run's datasets."""

    def __init__(self, trainer: Trainer, model: LightningModule, data: Datasets) -> None:
        self.data, self.encoder, self.device = data, encoder_of(trainer, model), trainer.strategy.root_device
        if task_of(trainer, model) != MULTICLASS:
            raise UnlearningError(
                "A plan compares accuracy, which needs one class an example. Fit a few budgets instead."
            )
        self.are_classes = isinstance(getattr(model, "num_classes", None), int)
        self.progress = trainer.progress_bar_callback is not None
        found = data.ledger_for(trainer, make=False)
        self.ledger = found and found.scratch()
        self.dataset = data.described(data.source, None)

    def read(self) -> Embeddings:
        """The training set, with the validation set, else the test set, else a part of itself to test on."""
        data, source, dataset = self.data, self.data.source, self.data.source.dataset_ids
        indices = self._survivors(source)
        if len(indices) < _FEWEST:
            raise UnlearningError(f"Only {len(indices)} examples are left, and a plan needs {_FEWEST}. Add data.")
        ids = [dataset.ids[index] for index in indices]
        subjects = None if dataset.subjects is None else [dataset.subjects[index] for index in indices]
        rows, seen = self._embed(source, indices)
        known = data.classes or source.rows.class_names
        labels, names = number_labels(seen.labels.tolist(), ids, known, None, are_classes=self.are_classes)
        classes = max(len(names or ()), int(labels.max()) + 1)
        exact = exact_device(self.device)
        pool = Pool(ids, labels.to(exact), rows, exact, subjects=subjects).labelled()[0]

        for split, name in (("val", "the validation set"), ("test", "the test set")):
            other = data.held_out.get(split)
            if other is None or preflight.overlap(source.rows.dataset, other.rows.dataset):
                continue
            if usable := self._survivors(other):
                held = self._embed(other, usable)
                return Embeddings(pool, classes, *held.labelled(Numbering(names)), name)
        return _holding_out(pool, classes)

    def _survivors(self, source: Source) -> list[int]:
        order = id_order(source.dataset_ids.ids)
        if self.ledger is None:
            return list(order)
        # A held-out set has no core to be recognised by, so it answers to the training set's ids.
        screening = Screening(self.ledger, self.dataset, list(dict.fromkeys([source, self.data.source])))
        keep = screening.survivors(reads_erased=False, reads_all=True).tolist()
        return [index for index in order if keep[index]]

    def _embed(self, source: Source, indices: list[int]) -> Embedded:
        return embed(source, indices, self.encoder, self.device, self.data.worker_options(), self.progress)


def people_of(pool: Pool) -> NDArray[np.int64]:
    """Each example's person, numbered from 0 in hash order. Without subjects, each example is a person."""
    return pool.shuffled(1).argsort().cpu().numpy() if pool.subjects is None else pool.shuffled_owners(1)


def _holding_out(pool: Pool, classes: int) -> Embeddings:
    is_held = people_of(pool) % _HOLD_OUT_EVERY == 0
    if is_held.all():
        raise UnlearningError("One subject owns all examples, so nobody can be held out. Pass a `val_dataset`.")
    held, kept = torch.from_numpy(np.flatnonzero(is_held)), np.flatnonzero(~is_held)
    name = "a fifth of the training set, which was held out"
    return Embeddings(pool.part(kept), classes, pool.take(held), pool.labels[held].cpu(), name)
