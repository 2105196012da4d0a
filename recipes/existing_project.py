"""An ordinary Lightning project, converted in three lines. It then erases a writer, and verifies its checkpoint.

python -m recipes.existing_project [--root FOLDER_OR_NPZ]

The digits are MNIST's (LeCun, Cortes and Burges), and their writers come from QMNIST (Yadav and Bottou, 2019).
"""

import argparse
from pathlib import Path

import lightning as L
import torch
from torch import Tensor, nn
from torch.utils.data import DataLoader, WeightedRandomSampler, random_split

import torch_unlearn as tu  # 1
from recipes.writers import Writers


class Digits(L.LightningDataModule):
    """The project's DataModule, as it was."""

    def __init__(self, root: str = "datasets", batch_size: int = 64) -> None:
        super().__init__()
        self.root, self.batch_size = root, batch_size

    def setup(self, stage: str) -> None:
        if stage == "fit":
            self.train_set, self.val_set = random_split(Writers(self.root), [0.95, 0.05])
        if stage == "test":
            self.test_set = Writers(self.root, train=False)

    def train_dataloader(self) -> DataLoader:
        digits = torch.tensor(self.train_set.dataset.digits)[self.train_set.indices]
        sampler = WeightedRandomSampler(1 / digits.bincount()[digits], len(digits))
        return DataLoader(self.train_set, self.batch_size, sampler=sampler)

    def val_dataloader(self) -> DataLoader:
        return DataLoader(self.val_set, 512)

    def test_dataloader(self) -> DataLoader:
        return DataLoader(self.test_set, 512)


class Reader(L.LightningModule):
    """The project's model, as it was. It reads digits of 28 pixels."""

    def __init__(self, lr: float = 2e-3) -> None:
        super().__init__()
        self.save_hyperparameters()
        first = nn.Conv2d(1, 16, 5, stride=2), nn.BatchNorm2d(16), nn.ReLU()
        second = nn.Conv2d(16, 32, 3, stride=2), nn.BatchNorm2d(32), nn.ReLU()
        self.layers = nn.Sequential(*first, *second, nn.Flatten(), nn.Dropout(0.3), nn.Linear(32 * 5 * 5, 10))

    def forward(self, images: Tensor) -> Tensor:
        return self.layers(images)

    def training_step(self, batch: list[Tensor], batch_idx: int) -> Tensor:
        images, digits = batch
        return nn.functional.cross_entropy(self(images), digits)

    def validation_step(self, batch: list[Tensor], batch_idx: int) -> None:
        self.log("val_acc", self._accuracy(*batch), prog_bar=True)

    def test_step(self, batch: list[Tensor], batch_idx: int) -> None:
        self.log("test_acc", self._accuracy(*batch))

    def _accuracy(self, images: Tensor, digits: Tensor) -> Tensor:
        return (self(images).argmax(1) == digits).float().mean()

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.AdamW(self.parameters(), self.hparams.lr)


def build(root: str = "datasets", epochs: int = 8) -> tuple[L.Trainer, Reader, tu.UnlearningDataModule]:
    data = tu.UnlearningDataModule.from_datamodule(Digits(root), subjects="writers")  # 2
    callbacks = [tu.SelectiveSampling(tu.GeneralBBQ(budget=0.1, subjects=0.2))]  # 3
    trainer = L.Trainer(callbacks=callbacks, max_epochs=epochs, devices=1, default_root_dir="runs/existing_project")
    return trainer, Reader(), data


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--root", default="datasets", help="where torchvision downloads QMNIST to, or an .npz file")
    parser.add_argument("--epochs", type=int, default=8)
    options = parser.parse_args()

    L.seed_everything(0)
    trainer, model, data = build(options.root, options.epochs)
    trainer.fit(model, data)
    before = trainer.test(model, data, verbose=False)[0]["test_acc"]

    # A rerun of this script is another run on the same people. `purge` lets the request delete earlier runs' models.
    receipt = data.unlearn(subjects=[data.queried_subjects[0]], reference="TICKET-17", purge=True)
    after = trainer.test(model, data, verbose=False)[0]["test_acc"]
    checkpoint = Path(trainer.checkpoint_callback.best_model_path)
    verified = tu.verify_checkpoint(checkpoint, lambda: build(options.root, options.epochs))

    print(f"\n{receipt}\nTest accuracy: {before:.1%} before, {after:.1%} after.")
    print(f"{checkpoint.name} equals a fresh fit on the surviving core: {verified}")
    raise SystemExit(not verified)
