"""A frozen encoder under a head that forgets exactly."""

from pathlib import Path
from typing import Any

import torch
from PIL.Image import Image
from torch import Tensor, nn
from torch.utils.data import default_collate
from torchmetrics import MeanMetric

from torch_unlearn.core.classifier import CoreSetClassifier
from torch_unlearn.core.fixed import full_precision
from torch_unlearn.core.heads import BUILT_IN, Head, Oracle
from torch_unlearn.core.tracing import readable
from torch_unlearn.data.encoders import BuiltinEncoder, encode, prepare
from torch_unlearn.data.rows import input_of, places
from torch_unlearn.errors import UnlearningError
from torch_unlearn.lightning import _compat
from torch_unlearn.lightning.datasets import Datasets
from torch_unlearn.lightning.loading import CheckedModule
from torch_unlearn.store.record import KEY, RunRecord


class LinearProbe(CheckedModule):
    """A classifier that is fitted in one pass and forgets in milliseconds, without its dataset or its encoder.

    It logs `val_acc`, `val_loss`, `test_acc` and `test_loss`, and `predict` gives probabilities.

    Args:
        encoder: Turns a batch of inputs into features, and must never have seen this data. With None, vectors are
            used as they are, and images get a built-in encoder.
        num_classes: By default as many as the training set has.
        head: `Ridge()`, `RandomFeatures()` or `KernelRidge()`. By default ridge, and a checkpoint brings its own.

    Raises:
        UnlearningError: If the head is of another kind.

    Example:
        >>> model = LinearProbe(PretrainedEncoder("timm/resnet18.a1_in1k"), head=RandomFeatures())
    """

    def __init__(
        self, encoder: nn.Module | None = None, num_classes: int | None = None, head: Head | Oracle | None = None
    ) -> None:
        super().__init__()
        if head is not None and type(head) not in BUILT_IN.values():
            raise UnlearningError(
                f"The head is {head!r:.60}. A request must rebuild it from a checkpoint, without your code, so pass "
                "Ridge(), RandomFeatures() or KernelRidge(). A CoreSetClassifier takes any oracle."
            )
        self.head = CoreSetClassifier(num_classes=num_classes, head=head)
        self.num_classes = self.head.num_classes
        self.save_hyperparameters({"num_classes": self.num_classes}, logger=False)
        self.encoder = BuiltinEncoder() if encoder is None else encoder
        if isinstance(self.encoder, nn.Module):
            self.encoder.requires_grad_(False)
        # ddp refuses a model without a trainable parameter, and ModelCheckpoint waits for an optimizer step.
        self.anchor = nn.Parameter(torch.zeros(()))
        self.metrics = nn.ModuleDict(
            {f"{stage}_{name}": MeanMetric() for stage in ("val", "test") for name in ("acc", "loss")}
        )
        self.record: RunRecord | None = None

    @property
    def classes(self) -> list[str | None] | None:
        """Class names by number, where labels are names. A class with no example in the core has None."""
        return self.record.manifest.classes if self.record else None

    def forward(self, inputs: Any) -> Tensor:
        """(n, classes) scores of a batch, or of a list of PIL images."""
        with full_precision(self.head.device):
            scores: Tensor = self.head(self._features(inputs))
            return scores

    def predict_proba(self, inputs: Any) -> Tensor:
        """(n, classes) probabilities of a batch."""
        with full_precision(self.head.device):
            return self.head.predict_proba(self._features(inputs))

    def _features(self, inputs: Any) -> Tensor:
        images = [inputs] if isinstance(inputs, Image) else inputs
        if isinstance(images, list | tuple) and images and isinstance(images[0], Image):
            inputs = default_collate([prepare(self.encoder, image) for image in images])
        return encode(self.encoder, inputs, self.head.device)

    def __dir__(self) -> list[str]:
        return readable(self, super().__dir__())

    def setup(self, stage: str) -> None:
        if stage != "fit":
            return
        if not isinstance(getattr(self.trainer, "datamodule", None), Datasets):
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

    def _evaluate(self, batch: Any, stage: str) -> None:
        inputs, labels = (batch[place] for place in places(batch))
        probabilities, labels = self.predict_proba(inputs), labels.long().reshape(-1, 1)
        if labels.max() > (last := probabilities.shape[1] - 1) or labels.min() < 0:
            raise UnlearningError(f"A {stage} label is out of range: classes are numbered 0 to {last}.")
        values = {
            "acc": probabilities.argmax(1, True) == labels,
            "loss": -probabilities.gather(1, labels).clamp_min(1e-30).log(),
        }
        for name, value in values.items():
            metric: Any = self.metrics[f"{stage}_{name}"]
            metric.update(value.float())
            self.log(f"{stage}_{name}", metric, prog_bar=name == "acc", batch_size=len(labels))

    def validation_step(self, batch: Any, batch_idx: int) -> None:
        self._evaluate(batch, "val")

    def test_step(self, batch: Any, batch_idx: int) -> None:
        self._evaluate(batch, "test")

    def predict_step(self, batch: Any, batch_idx: int) -> Tensor:
        return self.predict_proba(input_of(batch))

    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        self.record = RunRecord.of(checkpoint, "The checkpoint") if KEY in checkpoint else None

    @classmethod
    def check_arguments(cls, path: Path, checkpoint: dict[str, Any], arguments: dict[str, Any]) -> None:
        RunRecord.of(checkpoint, path)
        if arguments.get("encoder") is None and any(name.startswith("encoder.") for name in checkpoint["state_dict"]):
            raise UnlearningError(f"{path} has an encoder's weights but not its code. Pass it as encoder=...")
