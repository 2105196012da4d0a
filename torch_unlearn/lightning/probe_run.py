"""The run of a `LinearProbe`, which is solved at selection and forgets by subtracting rows."""

import copy
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from lightning.pytorch import LightningModule
from lightning.pytorch.callbacks import StochasticWeightAveraging, WeightAveraging
from torch import Tensor

from torch_unlearn.core.ids import keys
from torch_unlearn.core.labels import MULTICLASS
from torch_unlearn.data.batches import Batches
from torch_unlearn.data.layers import LayeredEncoder
from torch_unlearn.data.preparation import ImageEncoder
from torch_unlearn.data.source import Source
from torch_unlearn.errors import UnlearningError, some
from torch_unlearn.files.checkpoints import Model, frozen_digest
from torch_unlearn.files.record import Manifest, RunRecord
from torch_unlearn.files.tensors import note_weights
from torch_unlearn.ledger.index import PROBE, File
from torch_unlearn.lightning import _compat
from torch_unlearn.lightning.callback import sampling_of
from torch_unlearn.lightning.datasets import Datasets
from torch_unlearn.lightning.linear_probe import LinearProbe
from torch_unlearn.lightning.outputs import TrackedIO
from torch_unlearn.lightning.run import Run
from torch_unlearn.lightning.selection import Selector
from torch_unlearn.requests.probe import ProbeLearner
from torch_unlearn.requests.protocols import CoreRows


class ProbeRun(Run):
    """A probe keeps its core's rows, so it needs neither its examples nor a Trainer to forget."""

    kind = PROBE
    model: LinearProbe

    @classmethod
    def loaded(cls, model: Any) -> tuple[RunRecord, Path] | None:
        return (model.record, model.loaded_from) if model.record and model.loaded_from else None

    @classmethod
    def batches(
        cls, sets: Datasets, model: Any, source: Source, indices: Sequence[int], record: RunRecord | None
    ) -> Batches:
        record = model.record or record
        batches = super().batches(sets, model, source, indices, record)
        batches.numbering.width = (
            record.num_classes if record and record.manifest.labels.ndim == 2 else model.label_width
        )
        batches.preparation = model.preparation
        return batches

    def selector(self) -> Selector:
        probe, sampling = self.model, sampling_of(self.trainer)
        if sampling.task not in (MULTICLASS, probe.task):
            raise UnlearningError(
                f'SelectiveSampling is {sampling.task} and the probe {probe.task}. Give it task="{sampling.task}".'
            )
        of_model = probe.encoder, probe.head.active_head, probe.task, probe.num_classes, probe.num_classes is not None
        return Selector(self.sets, self.trainer, sampling.sampler, *of_model, takes_any_target=False)

    def problems(self, guard: TrackedIO) -> list[str]:
        problems, encoder = super().problems(guard), sampling_of(self.trainer).encoder
        if encoder is not None and encoder is not self.model.encoder:
            problems.append("SelectiveSampling has another encoder than the LinearProbe. Give it to the probe alone.")
        for callback in _compat.callbacks(self.trainer):
            if isinstance(callback, WeightAveraging | StochasticWeightAveraging):
                problems.append(
                    f"A LinearProbe is solved in one step, so {type(callback).__name__} only copies it. Remove it."
                )
        return problems

    def take(self, record: RunRecord) -> None:
        super().take(record)
        self.model.record = self.record

    def reopen(self, saved: Model) -> None:
        try:
            self.model.load_state_dict(saved.checkpoint["state_dict"])
        except RuntimeError as error:
            raise UnlearningError(f"The probe from `build` does not match the checkpoint: {error}") from error
        self.model.trainer = self.trainer
        self.take(saved.record)

    def _own_fields(self) -> dict[str, Any]:
        return {"frozen": frozen_digest(self.model.state_dict())}

    def _take_new(self, record: RunRecord, rows: CoreRows) -> None:
        self.refit(record, rows)
        if self.sets.found_ledger is not None:
            note_weights(self.sets.found_ledger, record, self.model.head.state_dict().values())

    def check(self, record: RunRecord | None) -> None:
        """A head can always be refitted."""

    def refit(self, record: RunRecord, rows: CoreRows | None = None, old: Sequence[File] = ()) -> list[Path]:
        learner = ProbeLearner(self.model.head, record, device=self.trainer.strategy.root_device)
        learner.refit(record, rows)
        self.take(learner.record)
        return []

    def _core_loader(self) -> Any:
        # One empty step lets the Trainer validate and save as usual.
        return range(1)

    def _core_rows(self, source: Source, core: Manifest) -> Tensor:
        stored = self.model.head.core
        if absent := [k for k in keys(core.ids) if k not in stored.slots]:
            raise UnlearningError(
                f"The probe's head lacks {some(absent)} of the core, as it was changed without the ledger's "
                "knowledge. Nothing was changed: use extend_checkpoint, or load a checkpoint with ckpt_path."
            )
        return stored.rows[[stored.slots[k] for k in keys(core.ids)]]

    def check_usable(self) -> None:
        if self.record_so_far is not None and self.model.head.queried_ids != self.record_so_far.manifest.ids:
            raise UnlearningError(
                "The probe's head was changed without the ledger's knowledge, by load_state_dict or head.unlearn. "
                "Call data.reselect(), or load a checkpoint with ckpt_path."
            )
        super().check_usable()

    def checkpoint(self) -> dict[str, Any]:
        _compat.clear_metrics(self.trainer)
        return super().checkpoint()

    def _arguments_of_one(self, source: Source, index: int, record: RunRecord) -> Any:
        example = source.rows.split(source.rows.read(index, index), index, index)[0]
        # These encoders scale a tensor themselves, so the export takes the dataset's own shape.
        if isinstance(example, Tensor) and isinstance(self.model.encoder, ImageEncoder):
            return (example[None],)
        batches = self.batches(self.sets, self.model, source, [index], record)
        return (batches.__getitems__([0])[0],)

    def restore(self, saved: Model) -> LightningModule:
        with torch.inference_mode(False):
            twin = copy.deepcopy(self.model)
            _compat.drop_compiled_steps(twin)
            self.with_weights(twin, saved.checkpoint)
        if isinstance(twin.encoder, LayeredEncoder):
            # The graph is compared with the model, and is in full precision.
            twin.encoder.precision = "32"
        return twin
