"""Learn face embeddings with a triplet loss, erase a person, and check the result.

python recipes/faces.py FOLDER

The folder has a subfolder of photos for each person. A dataset of triplets is refused, as each of its rows holds other
people's photos. Here a row is one photo, `per_class` puts several of each person in a batch, and the loss pairs them.
"""

import argparse
from typing import Any

import lightning as L
import torch
from torch import Tensor, nn

import torch_unlearn as tu


class Embedder(L.LightningModule):
    """A small CNN under the batch-hard triplet loss (Hermans, Beyer and Leibe, 2017)."""

    def __init__(self) -> None:
        super().__init__()
        layers: list[nn.Module] = []
        for before, after in ((3, 16), (16, 32), (32, 64)):
            layers += [nn.Conv2d(before, after, 3, stride=2, padding=1), nn.BatchNorm2d(after), nn.ReLU()]
        self.network = nn.Sequential(*layers, nn.Flatten(), nn.LazyLinear(64))

    def forward(self, photos: Tensor) -> Tensor:
        return nn.functional.normalize(self.network(photos))

    def training_step(self, batch: Any, batch_idx: int) -> Tensor:
        photos, people = batch
        embeddings = self(photos)
        distances, is_same = 1 - embeddings @ embeddings.T, people[:, None] == people
        farthest_own, nearest_other = (distances * is_same).amax(1), (distances + 4 * is_same).amin(1)
        return (farthest_own - nearest_other + 0.2).relu().mean()

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.AdamW(self.parameters(), 1e-3)


def build(folder: str, epochs: int) -> tuple[L.Trainer, Embedder, tu.UnlearningDataModule]:
    photos = tu.ImageFolder(folder, size=64)
    people = [photos.classes[number] for number in photos.targets]
    data = tu.UnlearningDataModule(photos, subjects=people, batch_size=32, per_class=4)
    # Half of the people, with all their photos.
    sampling = tu.SelectiveSampling(tu.Uniform(1.0, subjects=0.5))
    trainer = L.Trainer(callbacks=[sampling], max_epochs=epochs, default_root_dir="runs/faces", logger=False, devices=1)
    return trainer, Embedder(), data


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", help="a folder with a subfolder of photos for each person")
    parser.add_argument("--epochs", type=int, default=20)
    options = parser.parse_args()

    trainer, model, data = build(options.folder, options.epochs)
    trainer.fit(model, data)
    trainer.save_checkpoint("runs/faces/model.ckpt")
    print(data.unlearn(subjects=data.queried_subjects[:1]))
    is_equal = tu.verify_checkpoint("runs/faces/model.ckpt", lambda: build(options.folder, options.epochs))
    print(f"The checkpoint equals a fresh fit on the surviving core: {is_equal}")
    raise SystemExit(not is_equal)
