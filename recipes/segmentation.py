"""Train a small network to mark a digit's pixels in noise, erase some examples, and verify. It needs no download.

python recipes/segmentation.py                 a uniform core, for which any target will do
python recipes/segmentation.py --by-digit      GeneralBBQ, on the digit that stands beside each mask

The digits are scikit-learn's (Alpaydin and Kaynak, UCI).
"""

import argparse
from pathlib import Path
from typing import Any

import lightning as L
import torch
from sklearn.datasets import load_digits
from torch import Tensor, nn
from torch.utils.data import Dataset, TensorDataset

from torch_unlearn import GeneralBBQ, SelectiveSampling, Uniform, UnlearningDataModule, verify_checkpoint


def noisy_digits(train: bool = True) -> Dataset:
    """Rows of a 16 × 16 image, the mask of its ink, and its digit."""
    digits = load_digits()
    ink = nn.functional.interpolate(torch.tensor(digits.images / 16).float()[:, None], 16, mode="bilinear")
    noise = 0.4 * torch.randn(ink.shape, generator=torch.Generator().manual_seed(0))
    part = slice(1500) if train else slice(1500, None)
    return TensorDataset((ink + noise)[part], (ink > 0.4).float()[part], torch.tensor(digits.target)[part])


class Segmenter(L.LightningModule):
    """Three convolutions that score each pixel. It knows nothing of unlearning."""

    def __init__(self) -> None:
        super().__init__()
        hidden = nn.Conv2d(1, 8, 5, padding=2), nn.ReLU(), nn.Conv2d(8, 8, 5, padding=2), nn.ReLU()
        self.layers = nn.Sequential(*hidden, nn.Conv2d(8, 1, 1))

    def forward(self, images: Tensor) -> Tensor:
        return self.layers(images)

    def training_step(self, batch: Any, batch_idx: int) -> Tensor:
        images, masks, _ = batch
        return nn.functional.binary_cross_entropy_with_logits(self(images), masks)

    def test_step(self, batch: Any, batch_idx: int) -> None:
        marked, masks = self(batch[0]) > 0, batch[1].bool()
        self.log("test_iou", ((marked & masks).sum((1, 2, 3)) / (marked | masks).sum((1, 2, 3))).mean())

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.Adam(self.parameters(), 0.01)


def build(options: argparse.Namespace) -> tuple[L.Trainer, L.LightningModule, UnlearningDataModule]:
    sampler, label_key = (GeneralBBQ(options.budget), 2) if options.by_digit else (Uniform(options.budget), None)
    train, test = noisy_digits(), noisy_digits(train=False)
    data = UnlearningDataModule(train, test_dataset=test, batch_size=16, name="noisy digits", label_key=label_key)
    select = SelectiveSampling(sampler)
    trainer = L.Trainer(callbacks=[select], max_epochs=options.epochs, default_root_dir=options.output, devices=1)
    return trainer, Segmenter(), data


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--by-digit", action="store_true", help="select with GeneralBBQ, on each row's digit")
    parser.add_argument("--budget", type=float, default=0.2, help="the core's share of the data")
    parser.add_argument("--epochs", type=int, default=6)
    parser.add_argument("--output", default="runs/segmentation", help="the folder for checkpoints")
    options = parser.parse_args()

    trainer, model, data = build(options)
    trainer.fit(model, data)
    # A rerun of this script is another run on the same dataset. `purge` lets the request delete earlier runs' models.
    receipt = data.unlearn(data.queried_indices[:2], purge=True)
    overlap = trainer.test(model, data, verbose=False)[0]["test_iou"]
    checkpoint = Path(trainer.log_dir, "model.ckpt")
    trainer.save_checkpoint(checkpoint)
    verified = verify_checkpoint(checkpoint, lambda: build(options))

    print(f"\n{receipt}\nIntersection over union: {overlap:.1%}, on a core of {len(data.queried_ids):,} images.")
    print(f"{checkpoint} equals a fresh fit on the surviving core: {verified}")
    raise SystemExit(not verified)
