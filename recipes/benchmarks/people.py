"""What it costs to erase a person, on MNIST's writers (LeCun, Cortes and Burges; Yadav and Bottou, 2019)."""

import tempfile
from pathlib import Path

from recipes.benchmarks import people_data, people_ridge


def run(source: Path, seeds: int, picture: Path) -> None:
    """Print the tables and draw the picture. `source` is an .npz file, or a folder for torchvision's QMNIST."""
    with tempfile.TemporaryDirectory() as folder, people_data.workers() as run_jobs:
        path = Path(folder, "writers.pt")
        people_data.prepare(source, path, run_jobs)
        people_ridge.report_accuracy(path, seeds, run_jobs)
        people_ridge.report_costs(path, seeds, run_jobs, picture)
