"""Any LightningModule as a learner: real retrainings that write no file."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from torch_unlearn.audit.lab import Positions
from torch_unlearn.core.ids import id_hashes
from torch_unlearn.data.batches import Batches
from torch_unlearn.data.classes import Numbering
from torch_unlearn.data.encoders import eval_mode
from torch_unlearn.data.rows import places
from torch_unlearn.data.source import Source
from torch_unlearn.errors import UnlearningError
from torch_unlearn.lightning.run import Run
from torch_unlearn.store.record import Manifest


class NetworkLearner:
    """Replays the run's fit on other cores. `survivors` lists the whole pool, as if it were a core."""

    def __init__(self, run: Run, survivors: Manifest, held_out: Source | None) -> None:
        self.run, self.survivors, self.held_out = run, survivors, held_out
        self._core: Positions | None = None

    def train(self, core: Positions) -> None:
        if self._core is not None and np.array_equal(core, self._core):
            return
        run, keep = self.run, np.isin(np.arange(len(self.survivors.ids)), core)
        run.record = dataclasses.replace(run.current, manifest=self.survivors.keeping(keep.tolist()))
        run.data.custody.observer = lambda checkpoint: None
        run.replay()
        if not len(core):
            # No fit has attached the data to the Trainer, so it cannot route the batch hooks.
            run.model.trainer = None
        self._core = core

    def erase(self, request: Positions) -> None:
        assert self._core is not None
        self.train(np.setdiff1d(self._core, request))

    def scores(self, positions: Positions) -> Tensor:
        source = self.run.data.source
        scores, _ = self._predict(source, source.indices_of([self.survivors.ids[p] for p in positions.tolist()]))
        return scores

    def test(self) -> tuple[Tensor, Tensor]:
        assert self.held_out is not None
        return self._predict(self.held_out, range(len(self.held_out.dataset_ids.ids)))

    def _predict(self, source: Source, indices: Sequence[int]) -> tuple[Tensor, Tensor]:
        model, data, trainer = self.run.model, self.run.data, self.run.trainer
        ids = [source.dataset_ids.ids[index] for index in indices]
        numbering = Numbering(self.survivors.classes)
        batches = Batches(source.rows, indices, ids, id_hashes(ids), numbering, collate=data.collate_fn)
        scores, labels = [], []
        trainer.strategy.model_to_device()
        with eval_mode(model), torch.no_grad(), trainer.precision_plugin.forward_context():
            for start in range(0, len(ids), data.batch_size):
                batch = batches.__getitems__(list(range(start, min(start + data.batch_size, len(ids)))))
                batch = model._on_before_batch_transfer(trainer.precision_plugin.convert_input(batch))
                batch = trainer.strategy.batch_to_device(batch)
                inputs, label = (batch[place] for place in places(batch, *source.rows.keys))
                labels.append(label.reshape(-1).long().cpu())
                scores.append(self._forward(inputs, len(label)))
        return torch.cat(scores), torch.cat(labels)

    def _forward(self, inputs: Any, count: int) -> Tensor:
        model, classes = self.run.model, int(self.survivors.labels.max()) + 1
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
