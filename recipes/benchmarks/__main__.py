"""Every measurement in docs/benchmarks.md, as Markdown tables. Run it on an idle machine.

python -m recipes.benchmarks [SECTION ...] [--fashion FOLDER] [--cifar FOLDER] [--writers PATH] [--texts FOLDER]
"""

import argparse
import os
import platform
from pathlib import Path

import torch

from recipes.benchmarks import accuracy, attack, capacity, costs, history, networks, people, retraining, scale, team
from recipes.benchmarks.shared import Data
from torch_unlearn.cli.demo import quiet_lightning

SECTIONS = {
    "sisa": lambda data, options: networks.run_sisa(data, options.seeds),
    "fine-tuning": lambda data, options: networks.run_fine_tuning(data, options.seeds),
    "accuracy": lambda data, options: accuracy.run(data, options.seeds),
    "people": lambda data, options: people.run(options.writers, options.seeds, options.plot),
    "costs": lambda data, options: costs.run(data.features("Fashion-MNIST", "ResNet-18, last layer")),
    "retraining": lambda data, options: retraining.run(data),
    "scale": lambda data, options: scale.run(),
    "history": lambda data, options: history.run(),
    "team": lambda data, options: team.run(),
    "capacity": lambda data, options: capacity.run(data.last_layers(), options.seeds),
    "attack": lambda data, options: attack.run(data.last_layers(), options.seeds),
}

parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
parser.add_argument("sections", nargs="*", help=f"any of {', '.join(SECTIONS)} (default: all)")
parser.add_argument("--fashion", default="datasets", help="Fashion-MNIST's IDX files, or where to download to")
parser.add_argument("--cifar", default="datasets", help="CIFAR-10 as image folders, or where to download to")
parser.add_argument("--writers", type=Path, default=Path("datasets"), help="an .npz file, or where QMNIST downloads to")
parser.add_argument("--texts", type=Path, default=Path("datasets"), help="a folder with banking77/ and goemotions/")
parser.add_argument("--cache", type=Path, default=Path("datasets/features"), help="where features are kept")
parser.add_argument("--plot", type=Path, default=Path("docs/images/cost.png"))
parser.add_argument("--seeds", type=int, default=3)
options = parser.parse_args()
if unknown := set(options.sections) - set(SECTIONS):
    parser.error(f"unknown sections: {', '.join(unknown)}")

quiet_lightning()
print(f"{platform.machine()}, {os.cpu_count()} cores, torch {torch.__version__}, {torch.get_num_threads()} threads")
for name in options.sections or SECTIONS:
    print(f"\n## {name}\n", flush=True)
    roots = {"Fashion-MNIST": options.fashion, "CIFAR-10": options.cifar}
    SECTIONS[name](Data(roots, options.cache, options.writers, options.texts), options)
