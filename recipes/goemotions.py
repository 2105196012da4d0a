"""Tag GoEmotions' comments with any of 28 emotions from a quarter of the data, erase some by id, and verify.

python recipes/goemotions.py --root FOLDER

The folder holds train.tsv and test.tsv from goemotions/data in github.com/google-research/google-research
(Demszky et al., 2020).
"""

import argparse
from pathlib import Path
from typing import Any

import lightning as L
from torch.utils.data import Dataset

from torch_unlearn import (
    GeneralBBQ,
    LinearProbe,
    SelectiveSampling,
    TextEncoder,
    UnlearningDataModule,
    verify_checkpoint,
)

EMOTIONS = 28


class GoEmotions(Dataset):
    """Comments, each with a list of the numbers of its emotions, and a column `id`."""

    column_names = ("id",)

    def __init__(self, root: str = "datasets/goemotions", train: bool = True) -> None:
        with Path(root, "train.tsv" if train else "test.tsv").open(encoding="utf-8") as file:
            self.texts, emotions, self.ids = zip(*(line.rstrip("\n").split("\t") for line in file), strict=True)
        self.labels = [[int(number) for number in listed.split(",")] for listed in emotions]

    def __len__(self) -> int:
        return len(self.texts)

    def __getitem__(self, index: int | str) -> Any:
        return self.ids if index == "id" else (self.texts[index], self.labels[index])


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--root", default="datasets/goemotions", help="the folder with train.tsv and test.tsv")
    parser.add_argument("--model", default="sentence-transformers/all-MiniLM-L6-v2", help="the sentence encoder")
    parser.add_argument("--budget", type=float, default=0.25, help="the core's share of the data")
    parser.add_argument("--output", default="runs/goemotions", help="the folder for checkpoints")
    options = parser.parse_args()

    train, test = GoEmotions(options.root), GoEmotions(options.root, train=False)
    model = LinearProbe(TextEncoder(options.model), EMOTIONS, task="multilabel")
    data = UnlearningDataModule(train, test_dataset=test, ids="id", test_ids="id", batch_size=1024)
    select = SelectiveSampling(GeneralBBQ(options.budget))
    trainer = L.Trainer(callbacks=[select], max_epochs=1, default_root_dir=options.output, devices=1)
    trainer.fit(model, data)

    receipt = data.unlearn(ids=data.queried_ids[:2])
    precision = trainer.test(model, data, verbose=False)[0]["test_map"]
    checkpoint = Path(trainer.log_dir, "model.ckpt")
    trainer.save_checkpoint(checkpoint)
    verified = verify_checkpoint(checkpoint)

    print(f"\n{receipt}\nMean average precision: {precision:.1%}, on a core of {len(data.queried_ids):,} comments.")
    print(f"{checkpoint} equals a fresh fit on the surviving core: {verified}")
    raise SystemExit(not verified)
