"""Simulated fits and erasures, by the same learners that carry out real requests. They write no file."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from torch_unlearn.audit.lab import Positions
from torch_unlearn.core import fixed
from torch_unlearn.core.classifier import CoreSetClassifier
from torch_unlearn.core.heads import Head
from torch_unlearn.core.pool import Pool
from torch_unlearn.data.encoders import eval_mode
from torch_unlearn.data.keys import places
from torch_unlearn.data.source import Source
from torch_unlearn.errors import UnlearningError
from torch_unlearn.files.record import DIGEST_SIZE, Manifest, RunRecord
from torch_unlearn.lightning import _compat
from torch_unlearn.lightning.learner import NetworkLearner
from torch_unlearn.requests.learner import CoreRows
from torch_unlearn.requests.probe import ProbeLearner

_BLOCK = 4096


def _keeping(everyone: RunRecord, core: Positions) -> RunRecord:
    return everyone.keeping(np.isin(np.arange(len(everyone.manifest.ids)), core))


class ProbeSimulation:
    """A LinearProbe's head, on rows that were embedded once. `held_out` is the test set's rows and labels."""

    def __init__(
        self, pool: Pool, classes: int, held_out: tuple[Tensor, Tensor] | None = None, head: Head | None = None
    ) -> None:
        self.pool, self.classes, self.held_out = pool, classes, held_out
        unread = np.zeros((len(pool), DIGEST_SIZE), np.uint8)
        manifest = Manifest(pool.ids, None, unread, pool.labels.cpu().numpy(), unread, None, {})
        self.everyone = RunRecord(manifest, "", 0, 0, len(pool), "", False, False, True, 0, classes)
        self.learner = ProbeLearner(CoreSetClassifier(head=head).to(pool.device), self.everyone, device=pool.device)
        self._core: Positions = np.arange(0)

    def train(self, core: Positions) -> None:
        self._core = core
        self.learner.refit(
            _keeping(self.everyone, core), CoreRows(self.pool.take(torch.from_numpy(core)), self.classes)
        )

    def erase(self, request: Positions) -> None:
        self._core = np.setdiff1d(self._core, request)
        self.learner.refit(_keeping(self.everyone, self._core))

    def scores(self, positions: Positions) -> Tensor:
        return torch.cat([self._score(self.pool.take(part)) for part in torch.from_numpy(positions).split(_BLOCK)])

    def test(self) -> tuple[Tensor, Tensor]:
        assert self.held_out is not None
        rows, labels = self.held_out
        return torch.cat([self._score(block) for block in rows.split(_BLOCK)]), labels

    def _score(self, rows: Tensor) -> Tensor:
        scores: Tensor = self.learner.head(fixed.dequantize(rows))
        return scores.cpu()


class NetworkSimulation:
    """The run's fit, repeated on other cores.

    Args:
        everyone: A record that lists the whole pool as its core.
        held_out: The test set, and the indices in it that are not erased.
    """

    def __init__(
        self, learner: NetworkLearner, everyone: RunRecord, held_out: tuple[Source, Sequence[int]] | None
    ) -> None:
        self.learner, self.everyone, self.held_out = learner, everyone, held_out
        self._core: Positions | None = None
        learner.observer = lambda checkpoint: None

    def train(self, core: Positions) -> None:
        if self._core is None or not np.array_equal(core, self._core):
            self.learner.refit(_keeping(self.everyone, core))
            self._core = core

    def erase(self, request: Positions) -> None:
        assert self._core is not None
        self.train(np.setdiff1d(self._core, request))

    def scores(self, positions: Positions) -> Tensor:
        source, ids = self.learner.data.source, self.everyone.manifest.ids
        return self._predict(source, source.indices_of([ids[position] for position in positions.tolist()]))[0]

    def test(self) -> tuple[Tensor, Tensor]:
        assert self.held_out is not None
        return self._predict(*self.held_out)

    def _predict(self, source: Source, indices: Sequence[int]) -> tuple[Tensor, Tensor]:
        model, data, trainer = self.learner.model, self.learner.data, self.learner.trainer
        batches = data.batches(source, indices, self.everyone.manifest.classes)
        scores, labels = [], []
        trainer.strategy.model_to_device()
        with eval_mode(model), torch.no_grad(), trainer.precision_plugin.forward_context():
            for start in range(0, len(indices), data.batch_size):
                batch = batches.__getitems__(list(range(start, min(start + data.batch_size, len(indices)))))
                batch = _compat.before_transfer(model, trainer.precision_plugin.convert_input(batch))
                batch = trainer.strategy.batch_to_device(batch)
                inputs, label = (batch[place] for place in places(batch, *source.rows.keys))
                is_one_hot = label.numel() > len(label)
                labels.append((label.argmax(1) if is_one_hot else label.reshape(-1)).long().cpu())
                scores.append(self._forward(inputs, len(label)))
        is_labelled = torch.cat(labels) >= 0
        return torch.cat(scores)[is_labelled], torch.cat(labels)[is_labelled]

    def _forward(self, inputs: Any, count: int) -> Tensor:
        model, classes = self.learner.model, int(self.everyone.manifest.labels.max()) + 1
        need = f"The audit needs {type(model).__name__}.forward to turn a batch of inputs into a score for each class"
        try:
            scores = model(inputs)
        except (NotImplementedError, TypeError) as error:
            raise UnlearningError(f"{need}, but it raised {error!r}. Give the model such a forward.") from error
        scores = getattr(scores, "logits", scores)
        if not isinstance(scores, Tensor):
            raise UnlearningError(f"{need}, but it returned a {type(scores).__name__}. Return the scores alone.")
        if classes <= 2 and scores.shape in ((count,), (count, 1)):
            # One logit stands for two classes.
            scores = torch.nn.functional.pad(scores.reshape(count, 1), (1, 0))
        if scores.ndim != 2 or len(scores) != count or scores.shape[1] < classes:
            raise UnlearningError(f"{need}, of shape ({count}, {classes}), but got {tuple(scores.shape)}. Mend it.")
        if not scores.amax(1).isfinite().all():
            raise UnlearningError(f"{need}, but a retrained model gave NaN or infinity. Make its training stable.")
        return scores.float().cpu()
