"""A container trains into a bucket, a desk records tickets, and a nightly job finishes them.

python recipes/team.py --ledger postgresql://desk@localhost/unlearning --models s3://models/digits

Each of the three works in a folder of its own, as it would on its own machine. They share only the database and the
bucket. This needs the extras postgres, s3 and demo.
"""

import argparse
import os
import tempfile
from collections.abc import Iterator
from contextlib import chdir, contextmanager
from pathlib import Path

import lightning as L
import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from sklearn.datasets import load_digits
from torch.utils.data import TensorDataset

from torch_unlearn import GeneralBBQ, ImageClassifier, SelectiveSampling, UnlearningDataModule, verify_checkpoint
from torch_unlearn.cli.main import main as torch_unlearn

JOB = Path(__file__).resolve()


def build() -> tuple[L.Trainer, ImageClassifier, UnlearningDataModule]:
    digits = load_digits()
    rows = TensorDataset(torch.tensor(digits.images).float()[:, None] / 16, torch.tensor(digits.target))
    data = UnlearningDataModule(rows, subjects=[f"user{number // 30}" for number in range(len(rows))])
    callbacks = [SelectiveSampling(GeneralBBQ(subjects=0.2)), ModelCheckpoint(os.environ["MODELS"], save_last=True)]
    trainer = L.Trainer(callbacks=callbacks, max_epochs=2, devices=1, logger=False, enable_progress_bar=False)
    return trainer, ImageClassifier(10, channels=1), data


@contextmanager
def machine(ledger: str) -> Iterator[None]:
    """A folder that has nothing but the settings, and is deleted afterwards."""
    with tempfile.TemporaryDirectory() as folder, chdir(folder):
        if torch_unlearn(["init", "--ledger", ledger]):
            raise SystemExit(1)
        with Path("pyproject.toml").open("a") as settings:
            settings.write(f"[tool.torch-unlearn.runs]\n'{os.environ['MODELS']}' = '{JOB}:build'\n")
        yield


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--ledger", required=True, help="the URL of a PostgreSQL database")
    parser.add_argument("--models", required=True, help="the URL of an empty folder in a bucket")
    parser.add_argument("--page", type=Path, default=Path("requests.html"), help="the desk's report")
    options = parser.parse_args()
    os.environ["MODELS"], page = options.models, options.page.resolve()

    with machine(options.ledger):
        trainer, model, data = build()
        trainer.fit(model, data)
    with machine(options.ledger):
        torch_unlearn(["forget", ".", "--subjects", str(data.queried_subjects[0]), "--reference", "TICKET-17"])
    with machine(options.ledger):
        torch_unlearn(["apply", "--purge"])
        print("The checkpoint equals a fresh fit:", verify_checkpoint(f"{options.models}/last.ckpt", build))
    with machine(options.ledger):
        torch_unlearn(["status", ".", "--reference", "TICKET-17"])
        torch_unlearn(["report", ".", str(page)])


if __name__ == "__main__":
    main()
