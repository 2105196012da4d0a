"""Every measurement in docs/benchmarks.md, as Markdown tables. Run it on an idle machine.

python -m recipes.benchmarks [SECTION ...] [--fashion FOLDER] [--cifar FOLDER] [--writers PATH] [--texts FOLDER]
"""

import argparse
import os
import platform
import warnings
from pathlib import Path

import torch
from sklearn.exceptions import ConvergenceWarning

from recipes.benchmarks import (
    accuracy,
    arrival,
    attack,
    capacity,
    costs,
    history,
    networks,
    people,
    scale,
    sized_networks,
    sizing,
    targets,
)
from recipes.benchmarks.shared import Data
from torch_unlearn.cli.demo import quiet_lightning

SECTIONS = {
    "accuracy": lambda data, options: accuracy.run(data.all_features(), options.seeds),
    "sizing": lambda data, options: sizing.run(data, options.seeds),
    "sizing-costs": lambda data, options: sizing.run_costs(data, options.seeds),
    "sized-networks": lambda data, options: sized_networks.run(data, options.seeds),
    "fine-tuning": lambda data, options: sized_networks.run_fine_tuning(data, options.seeds),
    "arrival": lambda data, options: arrival.run(data, options.seeds),
    "costs": lambda data, options: costs.run(data.features("Fashion-MNIST", "ResNet-18")),
    "history": lambda data, options: history.run(),
    "capacity": lambda data, options: capacity.run(data.all_features("ResNet-18"), options.seeds),
    "attack": lambda data, options: attack.run(data.all_features("ResNet-18"), options.seeds),
    "networks": lambda data, options: networks.run(data, options.seeds),
    "retraining": lambda data, options: networks.run_retraining(data),
    "scale": lambda data, options: scale.run(data),
    "people": lambda data, options: people.run(options.writers, options.seeds, options.plot),
    "multilabel": lambda data, options: targets.run_multilabel(
        targets.emotion_features(options.texts / "goemotions", options.cache), options.seeds
    ),
    "text": lambda data, options: targets.run_speed(options.texts / "banking77", options.seeds),
    "tables": lambda data, options: targets.run_wine(),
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
warnings.simplefilter("ignore", ConvergenceWarning)
print(f"{platform.machine()}, {os.cpu_count()} cores, torch {torch.__version__}, {torch.get_num_threads()} threads")
for name in options.sections or SECTIONS:
    print(f"\n## {name}\n", flush=True)
    roots = {"Fashion-MNIST": options.fashion, "CIFAR-10": options.cifar}
    SECTIONS[name](Data(roots, options.cache, options.writers, options.texts), options)
