"""Trainer set-ups for the retraining tests. As a script, it fits each on the rows in a file, in a fresh process."""

import random
import sys

import numpy as np
import torch
from lightning.pytorch import callbacks
from lightning.pytorch.loggers import CSVLogger
from lightning.pytorch.profilers import SimpleProfiler
from torch import nn
from torch.optim.swa_utils import get_ema_multi_avg_fn
from torch.utils.data import default_collate

from tests import helpers as h


class Noisy(h.Watched):
    def __getitem__(self, index):
        inputs, label = super().__getitem__(index)
        return inputs + 0.1 * torch.randn(8) + 0.1 * np.random.rand() + 0.1 * random.random(), label


class Late(h.Net):
    def configure_model(self):
        if not hasattr(self, "extra"):
            self.extra = nn.Sequential(nn.Linear(8, 8), nn.LazyLinear(8))

    def forward(self, inputs):
        return super().forward(self.extra(inputs))


def jitter(inputs):
    return inputs * (1 + 0.1 * torch.randn(8))


def mixed(rows):
    inputs, labels = default_collate(rows)
    return inputs + 0.01 * inputs[torch.randperm(len(inputs))], labels


def options(name, root, workers=0):
    validated = {"val_dataset": h.vectors(30, 1)}
    best = callbacks.ModelCheckpoint(monitor="val_loss", save_top_k=2, save_last=True)
    return {
        "plain": {},
        "augmented": {
            "train_transform": jitter,
            "collate_fn": mixed,
            "num_workers": workers,
            "persistent_workers": workers > 0,
        },
        "stopping": {
            "callbacks": [callbacks.EarlyStopping("val_loss", min_delta=0.2, patience=1), best],
            "options": {"max_epochs": 6},
            **validated,
        },
        "ema": {"callbacks": [callbacks.WeightAveraging(multi_avg_fn=get_ema_multi_avg_fn(0.5))], **validated},
        "swa": {
            "callbacks": [callbacks.StochasticWeightAveraging(0.01, swa_epoch_start=2)],
            "options": {"max_epochs": 3},
        },
        "accumulating": {
            "options": {
                "accumulate_grad_batches": 2,
                "logger": CSVLogger(root),
                "log_every_n_steps": 1,
                "profiler": SimpleProfiler(root, "profile"),
            }
        },
        "bf16": {"options": {"precision": "bf16-mixed"}},
        "late": {},
    }[name]


NAMES = ["plain", "augmented", "stopping", "ema", "swa", "accumulating", "bf16", "late"]


def fit(name, rows, root, workers=0, **more):
    model = Late() if name == "late" else h.Net()
    return h.fit(model, Noisy(rows) if name == "augmented" else rows, root, **options(name, root, workers), **more)


if __name__ == "__main__":
    states = []
    for number, (name, rows, ids) in enumerate(torch.load(sys.argv[1])):
        states.append(fit(name, rows, f"fresh{number}", ids=ids)[1].state_dict())
    torch.save(states, sys.argv[2])
