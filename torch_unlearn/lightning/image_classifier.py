"""An ordinary image classifier, for configs and recipes."""

from typing import Any

import torch
from torch import Tensor, nn
from torchmetrics.classification import MulticlassAccuracy

from torch_unlearn.core.limits import check_count, check_positive
from torch_unlearn.data.encoders import count_features
from torch_unlearn.data.keys import Key, input_of, places
from torch_unlearn.errors import UnlearningError
from torch_unlearn.lightning import _compat
from torch_unlearn.lightning.datasets import Datasets
from torch_unlearn.lightning.guard import CheckedModule


class _AveragePool(nn.Module):
    """AdaptiveAvgPool2d(4) as matrix products. On a GPU, deterministic mode refuses the gradient of torch's own."""

    def forward(self, maps: Tensor) -> Tensor:
        if maps.shape[2:] == (4, 4):
            return maps
        identities = (torch.eye(side, dtype=maps.dtype, device=maps.device) for side in maps.shape[2:])
        down, across = (nn.functional.adaptive_avg_pool1d(identity, 4) for identity in identities)
        return down.T @ maps @ across


def small_cnn(channels: int) -> nn.Sequential:
    """Three convolutions and a hidden layer, for images of about 32 pixels."""
    layers: list[nn.Module] = []
    for before, after in ((channels, 16), (16, 32), (32, 64)):
        layers += [nn.Conv2d(before, after, 3, padding=1, bias=False), nn.MaxPool2d(2, ceil_mode=True)]
        layers += [nn.BatchNorm2d(after), nn.ReLU()]
    hidden = nn.Linear(64 * 4 * 4, 128), nn.ReLU(), nn.Dropout(0.2)
    network = nn.Sequential(*layers, _AveragePool(), nn.Flatten(), *hidden)
    # Pooling on a CPU is ten times as fast in this layout.
    return network.to(memory_format=torch.channels_last)


class ImageClassifier(CheckedModule):
    """A backbone and a linear layer, trained with AdamW on a one-cycle schedule. It logs `val_acc` and `test_acc`.

    For the small CNN on a 25% core, over 11 epochs, `lr=5e-3, weight_decay=0.5, flip=True` suits centred images, and
    `lr=5e-3, weight_decay=0.3, flip=True, shift=2` photographs.

    Args:
        num_classes: The number of outputs.
        backbone: Turns images into features, such as a `PretrainedEncoder` to fine-tune. By default a small CNN.
        channels: The images' channels.
        lr: The peak learning rate.
        weight_decay: AdamW's. A core is small and hard, and wants more of it than a whole dataset does.
        flip: Mirror half of the training images, at random.
        shift: Move each training batch by up to this many pixels, at random.

    Raises:
        UnlearningError: If an argument is out of range, or the backbone is not a module.

    Example:
        >>> model = ImageClassifier(num_classes=10, lr=5e-3, weight_decay=0.3, flip=True, shift=2)
    """

    def __init__(
        self,
        num_classes: int = 10,
        backbone: nn.Module | None = None,
        channels: int = 3,
        lr: float = 3e-3,
        weight_decay: float = 0.05,
        flip: bool = False,
        shift: int = 0,
    ) -> None:
        super().__init__()
        check_count(num_classes, "num_classes", least=2)
        check_count(channels, "channels")
        check_count(shift, "shift", least=0)
        check_positive(lr, "lr", or_zero=True)
        check_positive(weight_decay, "weight_decay", or_zero=True)
        if not isinstance(flip, bool):
            raise UnlearningError(f"flip must be True or False, but it is {flip!r}.")
        if not isinstance(backbone, nn.Module | None):
            raise UnlearningError(f"The backbone is {backbone!r:.60}. Pass a module, such as PretrainedEncoder(name).")
        self.save_hyperparameters(ignore=["backbone"], logger=False)
        self.backbone, self.lr = small_cnn(channels) if backbone is None else backbone, lr
        self.num_classes, self.weight_decay, self.flip, self.shift = num_classes, weight_decay, flip, shift
        self._own_channels = channels if backbone is None else None
        self.head = nn.Linear(count_features(self.backbone, channels), num_classes)
        self.val_acc, self.test_acc = (MulticlassAccuracy(num_classes, average="micro") for _ in range(2))

    def forward(self, images: Tensor) -> Tensor:
        scores: Tensor = self.head(self.backbone(self._fit(images).contiguous(memory_format=torch.channels_last)))
        return scores

    def _fit(self, images: Tensor) -> Tensor:
        """(n, channels, height, width). The small CNN gets floats, and a user's backbone the images' own type."""
        images = images[:, None] if images.ndim == 3 else images
        if images.ndim != 4 or self._own_channels not in (None, images.shape[1]):
            raise UnlearningError(
                f"An image has shape {tuple(images.shape[1:])}, but must be ({self._own_channels or 'channels'}, "
                "height, width). Set `channels`, or transform the images."
            )
        if self._own_channels is None or images.dtype not in (torch.uint8, torch.float64):
            return images
        return (images / 255 if images.dtype == torch.uint8 else images).to(self.head.weight.dtype)

    def _keys(self) -> tuple[Key, Key]:
        sets = getattr(getattr(_compat.attached_trainer(self), "datamodule", None), "sets", None)
        return sets.source.rows.keys if isinstance(sets, Datasets) else (None, None)

    def _split(self, batch: Any) -> tuple[Tensor, Tensor]:
        images, labels = (batch[place] for place in places(batch, *self._keys()))
        # Soft labels, as from mixup, stay as they are.
        return images, labels if labels.numel() > len(images) else labels.reshape(-1).long()

    def _augment(self, images: Tensor) -> Tensor:
        """On whole batches, which costs far less than a transform of each example."""
        if self.flip:
            mirrored = torch.rand(len(images), 1, 1, 1).to(images.device) < 0.5
            images = torch.where(mirrored, images.flip(3), images)
        if self.shift:
            height, width = images.shape[2:]
            if self.shift >= min(height, width):
                raise UnlearningError(f"A shift of {self.shift} is too far for {height} × {width} images. Lower it.")
            top, left = torch.randint(2 * self.shift + 1, (2,)).tolist()
            padded = nn.functional.pad(images, (self.shift,) * 4, mode="replicate")
            images = padded[:, :, top : top + height, left : left + width]
        return images

    def training_step(self, batch: Any, batch_idx: int) -> Tensor:
        images, labels = self._split(batch)
        return nn.functional.cross_entropy(self(self._augment(self._fit(images))), labels)

    def validation_step(self, batch: Any, batch_idx: int, dataloader_idx: int = 0) -> None:
        images, labels = self._split(batch)
        self.log_metric("val_acc", dataloader_idx, self(images), labels, prog_bar=True)

    def test_step(self, batch: Any, batch_idx: int, dataloader_idx: int = 0) -> None:
        images, labels = self._split(batch)
        self.log_metric("test_acc", dataloader_idx, self(images), labels)

    def predict_step(self, batch: Any, batch_idx: int, dataloader_idx: int = 0) -> Tensor:
        return self.forward(input_of(batch, self._keys()[0])).softmax(1)

    def configure_optimizers(self) -> Any:
        # In mixed precision, Lightning refuses to clip the gradients of a fused optimizer.
        fused = not (self.trainer.gradient_clip_val and self.trainer.precision.endswith("mixed"))
        optimizer = torch.optim.AdamW(self.parameters(), self.lr, weight_decay=self.weight_decay, fused=fused)
        steps = max(int(self.trainer.estimated_stepping_batches), 4)
        schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, self.lr, total_steps=steps)
        return {"optimizer": optimizer, "lr_scheduler": {"scheduler": schedule, "interval": "step"}}
