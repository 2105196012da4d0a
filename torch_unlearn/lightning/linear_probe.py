"""A frozen encoder under a head that forgets exactly."""

import copy
import dataclasses
from pathlib import Path
from typing import Any

import torch
from PIL.Image import Image
from torch import Tensor, nn
from torchmetrics import MeanMetric, Metric
from torchmetrics.functional.classification import binary_average_precision
from torchmetrics.utilities import dim_zero_cat

from torch_unlearn.core.classifier import CoreSetClassifier
from torch_unlearn.core.fixed import full_precision
from torch_unlearn.core.heads import BUILT_IN, Head, Oracle
from torch_unlearn.core.labels import MULTICLASS, MULTILABEL, UNLABELLED_MARKS
from torch_unlearn.core.modes import readable
from torch_unlearn.core.stored import pack, unpack
from torch_unlearn.core.tables import Columns, is_frame
from torch_unlearn.data.encoders import BuiltinEncoder, describe_encoder, encode
from torch_unlearn.data.keys import input_of, places
from torch_unlearn.data.layers import FORMER_SETTINGS, LayeredEncoder
from torch_unlearn.data.preparation import Preparation, stack
from torch_unlearn.data.text import as_encoder
from torch_unlearn.errors import UnlearningError
from torch_unlearn.files.record import KEY, RunRecord
from torch_unlearn.lightning import _compat
from torch_unlearn.lightning.guard import CheckedModule

_SETTINGS = "encoder_settings"


class MeanAveragePrecision(Metric):
    """Average precision, averaged over the labels that occur. It need not be told how many there are."""

    higher_is_better = True
    scores: list[Tensor]
    flags: list[Tensor]

    def __init__(self) -> None:
        super().__init__()
        self.add_state("scores", [], dist_reduce_fx="cat")
        self.add_state("flags", [], dist_reduce_fx="cat")

    def update(self, scores: Tensor, flags: Tensor) -> None:
        self.scores.append(scores)
        self.flags.append(flags.long())

    def compute(self) -> Tensor:
        # On a GPU, deterministic mode refuses the cumulative sums.
        scores, flags = dim_zero_cat(self.scores).cpu(), dim_zero_cat(self.flags).cpu()
        each = [binary_average_precision(scores[:, label], flags[:, label]) for label in flags.any(0).nonzero()[:, 0]]
        return (torch.stack(each).mean() if each else torch.zeros(())).to(self.device)


class LinearProbe(CheckedModule):
    """A classifier that is fitted in one pass and forgets in milliseconds, without its dataset or its encoder.

    It logs `val_acc`, `val_loss`, `test_acc` and `test_loss`, and `predict` gives probabilities. With several
    labels, `val_map` and `test_map`, the mean average precision, take the place of accuracy.

    Args:
        encoder: Turns a batch of inputs into features, and must never have seen this data. With None, vectors are
            used as they are, a table's columns are standardised, and images and texts get a built-in encoder.
        num_classes: By default as many as the training set has.
        head: `Ridge()`, `RandomFeatures()` or `KernelRidge()`. By default ridge, and a checkpoint brings its own.
        task: "multiclass", or "multilabel" where an example may have any number of classes.

    Raises:
        UnlearningError: If the head is of another kind.

    Example:
        >>> model = LinearProbe(PretrainedEncoder("timm/resnet18.a1_in1k"), head=RandomFeatures())
    """

    def __init__(
        self,
        encoder: nn.Module | None = None,
        num_classes: int | None = None,
        head: Head | Oracle | None = None,
        task: str = MULTICLASS,
    ) -> None:
        super().__init__()
        if head is not None and type(head) not in BUILT_IN.values():
            raise UnlearningError(
                f"The head is {head!r:.60}. A request must rebuild it from a checkpoint, without your code, so pass "
                "Ridge(), RandomFeatures() or KernelRidge(). A CoreSetClassifier takes any oracle."
            )
        self.head = CoreSetClassifier(num_classes=num_classes, head=head, task=task)
        self.num_classes = self.head.num_classes
        self.save_hyperparameters({"num_classes": self.num_classes}, logger=False)
        self.encoder = BuiltinEncoder() if encoder is None else as_encoder(encoder)
        if isinstance(self.encoder, nn.Module):
            self.encoder.requires_grad_(False)
        # ddp refuses a model without a trainable parameter, and ModelCheckpoint waits for an optimizer step.
        self.anchor = nn.Parameter(torch.zeros(()))
        self.metrics = nn.ModuleDict(
            {f"{stage}_{name}": MeanMetric() for stage in ("val", "test") for name in ("acc", "loss")}
            | {f"{stage}_map": MeanAveragePrecision() for stage in ("val", "test")}
        )
        self.record: RunRecord | None = None

    @property
    def task(self) -> str:
        return self.head.task

    @property
    def label_width(self) -> int | None:
        """The number of flags in a label, or None where that is one class."""
        state = self.head.state_dict() if self.task == MULTILABEL else {}
        return len(state["sums" if "sums" in state else "bias"]) if state else None

    @property
    def classes(self) -> list[str | None] | None:
        """Class names by number, where labels are names. A class with no example in the core has None."""
        return self.record.manifest.classes if self.record else None

    @property
    def preparation(self) -> Preparation:
        """What is done to each input before batching. A head of format 1 was fitted on photos decoded in full."""
        preparation = Preparation.of(self.encoder)
        is_format_1 = self.record is not None and not self.record.manifest.contents.any()
        return dataclasses.replace(preparation, side=None) if is_format_1 else preparation

    def forward(self, inputs: Any) -> Tensor:
        """(n, classes) scores of a batch, of a list of PIL images or strings, or of a DataFrame."""
        with full_precision(self.head.device):
            scores: Tensor = self.head(self._features(inputs))
            return scores.to(self.anchor.device)

    def predict_proba(self, inputs: Any) -> Tensor:
        """(n, classes) probabilities of a batch."""
        with full_precision(self.head.device):
            return self.head.predict_proba(self._features(inputs)).to(self.anchor.device)

    def _features(self, inputs: Any) -> Tensor:
        if is_frame(inputs):
            inputs = torch.from_numpy(Columns.later(inputs, self.head.settings)[:])
        rows = [inputs] if isinstance(inputs, Image | str) else inputs
        if isinstance(rows, list | tuple) and rows and isinstance(rows[0], Image | str):
            inputs = stack([self.preparation(row) for row in rows], range(len(rows)), "Pass inputs of one shape.")
        return encode(self.encoder, inputs, self.anchor.device)

    def _save_to_state_dict(self, destination: dict[str, Any], prefix: str, keep_vars: bool) -> None:
        super()._save_to_state_dict(destination, prefix, keep_vars)
        # The head fits the features that it was given, so how the encoder was read travels with the weights.
        if isinstance(self.encoder, LayeredEncoder):
            settings = {name: getattr(self.encoder, name) for name in FORMER_SETTINGS}
            destination.update({} if settings == FORMER_SETTINGS else {prefix + _SETTINGS: pack(settings)})

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *arguments: Any) -> None:
        if isinstance(self.encoder, LayeredEncoder) and f"{prefix}anchor" in state_dict:
            saved = unpack(state_dict.pop(prefix + _SETTINGS)) if prefix + _SETTINGS in state_dict else FORMER_SETTINGS
            if any(getattr(self.encoder, name) != value for name, value in saved.items()):
                # Another probe may share the encoder. The copy shares its weights.
                self.encoder = copy.copy(self.encoder)
                vars(self.encoder).update(saved)
        super()._load_from_state_dict(state_dict, prefix, *arguments)

    def __dir__(self) -> list[str]:
        return readable(self, super().__dir__())

    def setup(self, stage: str) -> None:
        if stage != "fit":
            return
        if not hasattr(getattr(self.trainer, "datamodule", None), "latest_run"):
            raise UnlearningError(
                "A LinearProbe is fitted with an UnlearningDataModule and the SelectiveSampling callback."
            )
        trainer: Any = self.trainer
        trainer.fit_loop.max_epochs = 1
        trainer.log_every_n_steps = trainer.check_val_every_n_epoch = 1
        trainer.limit_train_batches = trainer.val_check_interval = 1.0
        trainer.num_sanity_val_steps = 0
        _compat.validate_by_steps(trainer)

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.SGD([self.anchor], lr=0.0)

    def training_step(self, batch: Any, batch_idx: int) -> Tensor:
        return self.anchor * 0

    def _evaluate(self, batch: Any, stage: str, dataloader_idx: int) -> None:
        inputs, labels = (batch[place] for place in places(batch))
        probabilities = self.predict_proba(inputs)
        if self.task == MULTILABEL:
            losses = -torch.where(labels.bool(), probabilities, 1 - probabilities).clamp_min(1e-30).log()
            updates = {"map": (probabilities, labels), "loss": (losses,)}
        else:
            labels = labels.long().reshape(-1, 1)
            is_labelled = ~torch.isin(labels[:, 0], labels.new_tensor(UNLABELLED_MARKS))
            probabilities, known = probabilities[is_labelled], labels[is_labelled]
            if ((known < 0) | (known > (last := probabilities.shape[1] - 1))).any():
                raise UnlearningError(f"A {stage} label is out of range: classes are numbered 0 to {last}.")
            losses = -probabilities.gather(1, known).clamp_min(1e-30).log()
            updates = {"acc": ((probabilities.argmax(1, True) == known).float(),), "loss": (losses,)}
        for name, values in updates.items():
            path = f"metrics.{stage}_{name}"
            self.log_metric(path, dataloader_idx, *values, prog_bar=name != "loss", batch_size=len(labels))

    def validation_step(self, batch: Any, batch_idx: int, dataloader_idx: int = 0) -> None:
        self._evaluate(batch, "val", dataloader_idx)

    def test_step(self, batch: Any, batch_idx: int, dataloader_idx: int = 0) -> None:
        self._evaluate(batch, "test", dataloader_idx)

    def predict_step(self, batch: Any, batch_idx: int, dataloader_idx: int = 0) -> Tensor:
        return self.predict_proba(input_of(batch))

    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        checkpoint["encoder"] = describe_encoder(self.encoder)

    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        own = describe_encoder(self.encoder)
        if (needed := checkpoint.get("encoder", own)) != own:
            raise UnlearningError(
                f"The checkpoint's head was fitted on {needed}, and this probe has {own}, whose features it would "
                "misread. Pass that encoder as encoder=..."
            )
        self.record = RunRecord.of(checkpoint, "The checkpoint") if KEY in checkpoint else None

    @classmethod
    def check_arguments(cls, path: Path, checkpoint: dict[str, Any], arguments: dict[str, Any]) -> None:
        RunRecord.of(checkpoint, path)
        if arguments.get("encoder") is None and any(name.startswith("encoder.") for name in checkpoint["state_dict"]):
            needed = checkpoint.get("encoder", "it")
            raise UnlearningError(f"{path} has an encoder's weights but not its code. Pass {needed} as encoder=...")
