"""Train a network on a core, erase examples from it in place, and verify its checkpoint against a fresh fit.

python recipes/train_cnn.py [--root FOLDER]                         a small CNN on Fashion-MNIST
python recipes/train_cnn.py --folder PHOTOS --backbone timm/resnet18.a1_in1k --size 64 --lr 3e-4
"""

import argparse
import time
from pathlib import Path

import lightning as L
import torch
from torch.utils.data import random_split
from torchvision.transforms import v2

from torch_unlearn import (
    GeneralBBQ,
    ImageClassifier,
    ImageFolder,
    PretrainedEncoder,
    SelectiveSampling,
    UnlearningDataModule,
    verify_checkpoint,
    vision_dataset,
)

parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
parser.add_argument("--root", default="datasets", help="Fashion-MNIST's IDX files, or where torchvision downloads to")
parser.add_argument("--folder", help="use this folder of images, with a subfolder for each class")
parser.add_argument("--size", type=int, default=32, help="the side that a folder's images, or a backbone's, get")
parser.add_argument("--backbone", help="fine-tune this timm/ or torchvision/ network (default: a small CNN)")
parser.add_argument("--budget", type=float, help="the core's share of the data (default: it sizes itself)")
parser.add_argument("--epochs", type=int, default=6)
parser.add_argument("--lr", type=float, default=3e-3)
parser.add_argument("--output", default="runs/train_cnn", help="the folder for checkpoints and the ledger")
options = parser.parse_args()

if options.folder:
    photos = ImageFolder(options.folder, size=options.size)
    train, test = random_split(photos, [0.85, 0.15], torch.Generator().manual_seed(0))
    classes, channels = len(photos.classes), 3
else:
    train, test = (vision_dataset("FashionMNIST", options.root, train=split) for split in (True, False))
    classes, channels = 10, 1


def build() -> tuple[L.Trainer, L.LightningModule, UnlearningDataModule]:
    backbone = PretrainedEncoder(options.backbone, options.size) if options.backbone else None
    model = ImageClassifier(classes, backbone, channels, options.lr)
    data = UnlearningDataModule(train, test_dataset=test, batch_size=64, train_transform=v2.RandomHorizontalFlip())
    # The encoder that selects must stay frozen, so it is a second copy of the backbone.
    encoder = PretrainedEncoder(options.backbone, options.size) if options.backbone else None
    trainer = L.Trainer(
        callbacks=[SelectiveSampling(GeneralBBQ(options.budget), encoder)],
        max_epochs=options.epochs,
        default_root_dir=options.output,
        devices=1,
        deterministic=True,
    )
    return trainer, model, data


trainer, model, data = build()
trainer.fit(model, data)
before = trainer.test(model, data, verbose=False)[0]["test_acc"]

start = time.perf_counter()
# A rerun of this script is another run on the same dataset. `purge` lets the request delete earlier runs' models.
receipt = data.unlearn(data.queried_indices[:2], purge=True)
seconds = time.perf_counter() - start
after = trainer.test(model, data, verbose=False)[0]["test_acc"]
checkpoint = Path(trainer.log_dir, "model.ckpt")
trainer.save_checkpoint(checkpoint)
verified = verify_checkpoint(checkpoint, build)

print(f"\n{receipt}\nRetraining took {seconds:.1f} s. Test accuracy: {before:.1%} before, {after:.1%} after.")
print(f"{checkpoint} equals a fresh fit on the surviving core: {verified}")
