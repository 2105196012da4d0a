"""Train on 15% of MNIST's writers, erase two of them, and check the result.

python recipes/writers.py [--root FOLDER_OR_NPZ]

The digits are MNIST's (LeCun, Cortes and Burges), and their writers come from QMNIST (Yadav and Bottou, 2019).
"""

import argparse
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch.utils.data import Dataset
from torchvision.datasets import QMNIST

from torch_unlearn import GeneralBBQ, UnlearningError
from torch_unlearn.cli.demo import quiet_lightning, walk_through


def read_writers(source: Path, part: str) -> tuple[Any, Any, Any]:
    """The images, digits and writers of "train" or "test"."""
    if source.is_file():
        with np.load(source) as arrays:
            return arrays[f"x_{part}"], arrays[f"y_{part}"], arrays[f"writer_{part}"]
    digits = QMNIST(source, "train" if part == "train" else "test10k", compat=False, download=True)
    return digits.data.numpy(), digits.targets[:, 0].numpy(), digits.targets[:, 2].numpy()


class Writers(Dataset):
    """MNIST with a column `writer`.

    Args:
        root: A folder for torchvision's QMNIST, or an .npz file with x_, y_ and writer_, each for train and test.
    """

    column_names = ("writer",)

    def __init__(self, root: str = "datasets", train: bool = True) -> None:
        images, digits, writers = read_writers(Path(root), "train" if train else "test")
        self.images, self.digits, self.writers = torch.tensor(images)[:, None], digits.tolist(), writers.tolist()

    def __len__(self) -> int:
        return len(self.images)

    def __getitem__(self, index: int | str) -> Any:
        return self.writers if index == "writer" else (self.images[index] / 255, self.digits[index])


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--root", default="datasets", help="where torchvision downloads QMNIST to, or an .npz file")
    parser.add_argument("--subjects", type=float, default=0.15, help="the share of the writers that the core may hold")
    options = parser.parse_args()

    quiet_lightning()
    train, test = (Writers(options.root, train=split) for split in (True, False))
    try:
        report = walk_through(train, test, train.writers, GeneralBBQ(subjects=options.subjects))
    except UnlearningError as error:
        raise SystemExit(error) from None
    print(report)
    raise SystemExit(not report.identical)
