"""What each rank runs in the test of a checkpoint under ddp."""

import json
from pathlib import Path

import torch

from tests import helpers as h
from torch_unlearn import (
    UnlearningDataModule,
    UnlearningError,
    reselect_checkpoint,
    unlearn_checkpoint,
    verify_checkpoint,
)
from torch_unlearn.cli.main import main
from torch_unlearn.files.checkpoints import open_checkpoint

DDP = {"strategy": "ddp", "devices": 2}
CONFIG = """
model: {class_path: tests.helpers.Net}
data: {train_dataset: {class_path: tests.lightning.checkpoint_ranks.rows}, batch_size: 4, balance: true}
trainer:
  {accelerator: cpu, strategy: ddp, devices: 2, max_epochs: 2, default_root_dir: run, logger: false,
   enable_progress_bar: false, callbacks: [{class_path: torch_unlearn.SelectiveSampling}]}
"""


def rows() -> torch.utils.data.TensorDataset:
    return h.vectors(240)


class OtherLoss(h.Net):
    def training_step(self, batch, batch_idx):
        return super().training_step(batch, batch_idx) ** 2


def build():
    return h.trainer(**DDP), h.Net(), UnlearningDataModule(rows(), batch_size=4, balance=True)


if __name__ == "__main__":
    found, path = {}, "run/model.ckpt"
    # This call starts the second rank, and makes the run one of two ranks.
    found["reselected"] = reselect_checkpoint(path, build)
    core = open_checkpoint(Path(path)).record.manifest.ids
    try:
        unlearn_checkpoint(path, [-1], build)
    except UnlearningError as error:
        found["refusal"] = str(error)
    outside = min(set(range(240)) - set(core))
    found["retrained"] = [unlearn_checkpoint(path, request, build).retrained for request in ([outside], core[:2])]
    found["verified"] = verify_checkpoint(path, build)
    found["verified_otherwise"] = verify_checkpoint(path, lambda: (h.trainer(**DDP), OtherLoss(), build()[2]))

    target = [path, "--config", "ddp.yaml", "--json"]
    found["codes"] = [main(["forget", *target, "--indices", str(core[2])]), main(["verify", *target[:-1]])]

    survivors = [rows()[index] for index in core[3:]]
    trainer, model, _ = h.fit(h.Net(), survivors, "fresh", options=DDP, ids=core[3:], batch_size=4, balance=True)
    trainer.save_checkpoint("fresh/model.ckpt")
    Path(f"rank{trainer.global_rank}.json").write_text(json.dumps(found))
