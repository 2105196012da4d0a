"""Small texts, and a network that learns whatever it is given."""

import random
from pathlib import Path

import lightning.pytorch as L
import torch
from torch import nn

from tests import helpers as h
from torch_unlearn import SelectiveSampling, UnlearningDataModule

WORDS = ["card", "lost", "stolen", "pin", "rate", "euro", "cash", "fee", "send", "money", "late", "bill"]


def texts(count=60, seed=0):
    """Texts of many lengths. Each of three classes has four words of its own."""
    draw = random.Random(seed)
    return [(" ".join(draw.choices(WORDS[n % 3 * 4 :][:4], k=draw.randint(4, 11))), n % 3) for n in range(count)]


class Learner(L.LightningModule):
    """Trains `layer` on `loss(layer, batch)`, and keeps its batches."""

    def __init__(self, layer, loss):
        super().__init__()
        self.layer, self.loss, self.batches = layer, loss, []
        seeded = torch.Generator().manual_seed(0)
        for weight in layer.parameters():
            nn.init.normal_(weight, std=0.1, generator=seeded)

    def forward(self, inputs):
        return self.layer(inputs)

    def training_step(self, batch, batch_idx):
        self.batches.append(batch)
        return self.loss(self.layer, batch)

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.01)


def build(model, rows, sampler, root="run", select=None, **data_options):
    callback = SelectiveSampling(sampler, **select or {})
    trainer = L.Trainer(
        callbacks=[callback], max_epochs=1, default_root_dir=root, enable_checkpointing=False, **h.QUIET
    )
    Path(root).mkdir(exist_ok=True)
    return trainer, model, UnlearningDataModule(rows, ledger=f"{root}/unlearning.sqlite", **data_options)


def fit(*arguments, **options):
    trainer, model, data = build(*arguments, **options)
    trainer.fit(model, data)
    return trainer, model, data
