"""Runs that can be built again, as a user's `build` does."""

from pathlib import Path

import torch
from lightning.pytorch import Callback

from tests import helpers as h
from torch_unlearn import UnlearningDataModule

PATH = "run/model.ckpt"
OWNERS = [f"person{index // 4:02}" for index in range(120)]


def builder(model=h.Net, callbacks=list, rows=None, root="run", options=None, **data_options):
    """A `build`. `model` and `callbacks` are called for new objects."""

    def build():
        Path(root).mkdir(parents=True, exist_ok=True)
        settings = {"batch_size": 8, "ledger": Path(root, "unlearning.sqlite")} | data_options
        data = UnlearningDataModule(h.vectors() if rows is None else rows, **settings)
        return h.trainer(root, callbacks=callbacks(), **options or {}), model(), data

    return build


def train(build, path=PATH):
    trainer, model, data = build()
    trainer.fit(model, data)
    trainer.save_checkpoint(path)
    return trainer, model, data


def fresh(ids, model=h.Net, callbacks=list, rows=None, root="fresh", **options):
    """The model of a first fit, under a new ledger, on these positions alone."""
    rows = h.vectors() if rows is None else rows
    return train(builder(model, callbacks, [rows[i] for i in ids], root, ids=ids, **options), f"{root}/model.ckpt")[1]


def skewed(counts=(64, 37, 19)):
    labels = torch.arange(len(counts)).repeat_interleave(torch.tensor(counts))
    return torch.utils.data.TensorDataset(h.blobs(len(labels))[0], labels)


class AtStep(Callback):
    """Calls `action` with the Trainer after each step, while there is one."""

    action = None

    def on_train_batch_end(self, trainer, *_):
        if AtStep.action is not None:
            AtStep.action(trainer)
