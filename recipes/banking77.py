"""Classify Banking77's questions on a sentence encoder or a fine-tuned transformer, erase some, and verify.

python recipes/banking77.py --root FOLDER                 a probe on a frozen sentence encoder
python recipes/banking77.py --root FOLDER --fine-tune     the same network, fine-tuned on the core

The folder holds train.csv and test.csv from banking_data in github.com/PolyAI-LDN/task-specific-datasets
(Casanueva et al., 2020, CC BY 4.0).
"""

import argparse
import csv
from pathlib import Path
from typing import Any

import lightning as L
import torch
from torch import Tensor
from torch.utils.data import Dataset
from transformers import AutoModelForSequenceClassification, AutoTokenizer

from torch_unlearn import LinearProbe, SelectiveSampling, TextEncoder, UnlearningDataModule, verify_checkpoint

MINILM = "sentence-transformers/all-MiniLM-L6-v2"


class Banking77(Dataset):
    """Questions to a bank, each with the name of its intent."""

    def __init__(self, root: str = "datasets/banking77", train: bool = True) -> None:
        with Path(root, "train.csv" if train else "test.csv").open(newline="", encoding="utf-8") as file:
            self.rows = [(row["text"], row["category"]) for row in csv.DictReader(file)]

    def __len__(self) -> int:
        return len(self.rows)

    def __getitem__(self, index: int) -> tuple[str, str]:
        return self.rows[index]


class PadTexts:
    """Tokenises a batch, and pads it to its longest text."""

    def __init__(self, name: str = MINILM) -> None:
        self.tokenizer = AutoTokenizer.from_pretrained(name)

    def __call__(self, rows: list[tuple[str, int]]) -> tuple[dict[str, Tensor], Tensor]:
        texts, labels = zip(*rows, strict=True)
        tokens = self.tokenizer(list(texts), padding=True, truncation=True, max_length=64, return_tensors="pt")
        return dict(tokens), torch.tensor(labels)


class TextClassifier(L.LightningModule):
    """A transformer with a new last layer. It knows nothing of unlearning."""

    def __init__(self, name: str = MINILM, num_classes: int = 77, lr: float = 3e-4) -> None:
        super().__init__()
        self.save_hyperparameters()
        self.network = AutoModelForSequenceClassification.from_pretrained(name, num_labels=num_classes).train()

    def forward(self, tokens: dict[str, Tensor]) -> Tensor:
        return self.network(**tokens).logits

    def training_step(self, batch: Any, batch_idx: int) -> Tensor:
        return torch.nn.functional.cross_entropy(self(batch[0]), batch[1])

    def test_step(self, batch: Any, batch_idx: int) -> None:
        self.log("test_acc", (self(batch[0]).argmax(1) == batch[1]).float().mean(), batch_size=len(batch[1]))

    def configure_optimizers(self) -> Any:
        optimizer = torch.optim.AdamW(self.parameters(), fused=True)
        steps = max(self.trainer.estimated_stepping_batches, 4)
        schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, self.hparams.lr, steps, anneal_strategy="linear")
        return {"optimizer": optimizer, "lr_scheduler": {"scheduler": schedule, "interval": "step"}}


def build(options: argparse.Namespace) -> tuple[L.Trainer, L.LightningModule, UnlearningDataModule]:
    train, test = Banking77(options.root), Banking77(options.root, train=False)
    if options.fine_tune:
        # The encoder that selects must stay frozen, so it is a second copy of the network.
        model, select = TextClassifier(options.model), SelectiveSampling(encoder=TextEncoder(options.model))
        data = UnlearningDataModule(train, test_dataset=test, batch_size=32, collate_fn=PadTexts(options.model))
    else:
        model, select = LinearProbe(TextEncoder(options.model)), SelectiveSampling()
        data = UnlearningDataModule(train, test_dataset=test, batch_size=1024)
    return (
        L.Trainer(callbacks=[select], max_epochs=options.epochs, default_root_dir=options.output, devices=1),
        model,
        data,
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--root", default="datasets/banking77", help="the folder with train.csv and test.csv")
    parser.add_argument("--model", default=MINILM, help="a model on the Hugging Face Hub, or a folder")
    parser.add_argument("--fine-tune", action="store_true", help="train the whole network on the core")
    parser.add_argument("--epochs", type=int, default=4, help="of fine-tuning")
    parser.add_argument("--output", default="runs/banking77", help="the folder for checkpoints")
    options = parser.parse_args()

    trainer, model, data = build(options)
    trainer.fit(model, data)
    # A rerun of this script is another run on the same dataset. `purge` lets the request delete earlier runs' models.
    receipt = data.unlearn(data.queried_indices[:2], purge=True)
    accuracy = trainer.test(model, data, verbose=False)[0]["test_acc"]
    checkpoint = Path(trainer.log_dir, "model.ckpt")
    trainer.save_checkpoint(checkpoint)
    verified = verify_checkpoint(checkpoint, lambda: build(options))

    print(f"\n{receipt}\nTest accuracy: {accuracy:.1%}, on a core of {len(data.queried_ids):,} questions.")
    print(f"{checkpoint} equals a fresh fit on the surviving core: {verified}")
    raise SystemExit(not verified)
