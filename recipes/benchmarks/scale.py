"""Time and memory on large pools. Each job runs in a process of its own."""

import os
import resource
import subprocess
import sys
from pathlib import Path

import torch
from sklearn.linear_model import RidgeClassifier

from recipes.benchmarks.shared import duration, header, row, seconds
from torch_unlearn import CoreSetClassifier, GeneralBBQ

SHAPES = ((1_000_000, 512, 10), (50_000, 2048, 10), (100_000, 2048, 1000))


def _job(*arguments: object) -> list[str]:
    command = [sys.executable, "-m", "recipes.benchmarks.scale", *map(str, arguments)]
    environment = os.environ | {"PYTHONPATH": str(Path(__file__).resolve().parents[2])}
    return subprocess.run(command, env=environment, check=True, capture_output=True, text=True).stdout.split()


def _pool(count: int, width: int, classes: int) -> None:
    torch.manual_seed(0)
    labels, centres = torch.randint(classes, (count,)), 3 * torch.randn(classes, width) / width**0.5
    features = torch.randn(count, width)
    for block, part in zip(features.split(4096), labels.split(4096), strict=True):
        block += centres[part]
    CoreSetClassifier(GeneralBBQ(0.1), classes).fit(features[:2000], labels[:2000])
    before = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    model = CoreSetClassifier(GeneralBBQ(0.1), classes)
    fits, ridges = [seconds(lambda: model.fit(features, labels)(features[:1]))], []
    memory = (resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - before) * 1024
    for _ in range(2):
        ridges.append(seconds(RidgeClassifier().fit, features.numpy(), labels.numpy()))
        fits.append(seconds(lambda: model.fit(features, labels)(features[:1])))
    request = seconds(lambda: (model.unlearn(model.queried_ids[0]), model(features[:1])))
    print(min(fits[1:]), min(ridges), request, memory)


def run() -> None:
    header(
        "pool", "classes", "select and fit", "RidgeClassifier", "ratio", "memory, over the features'", "a core request"
    )
    for count, width, classes in SHAPES:
        fit, ridge, request, memory = map(float, _job(count, width, classes))
        share = memory / (4 * count * width)
        row(
            f"{count:,} × {width:,}",
            f"{classes:,}",
            duration(fit),
            duration(ridge),
            fit / ridge,
            share,
            duration(request),
        )


if __name__ == "__main__":
    _pool(*map(int, sys.argv[1:]))
