"""Time and memory on large pools, and on two ranks. Each job runs in a process of its own."""

import os
import resource
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import torch
from torch.utils.data import TensorDataset

from recipes.benchmarks.shared import Data, duration, header, quiet_trainer, row, seconds
from torch_unlearn import CoreSetClassifier, GeneralBBQ, LinearProbe, SelectiveSampling, UnlearningDataModule
from torch_unlearn.files.tensors import state_digest

SHAPES = ((100_000, 512, 10), (1_000_000, 512, 10), (100_000, 2048, 1000))


def _job(*arguments: object, **variables: str) -> list[str]:
    command = [sys.executable, "-m", "recipes.benchmarks.scale", *map(str, arguments)]
    environment = os.environ | {"PYTHONPATH": str(Path(__file__).resolve().parents[2])} | variables
    return subprocess.run(command, env=environment, check=True, capture_output=True, text=True).stdout.split()


def _pool(count: int, width: int, classes: int) -> None:
    torch.manual_seed(0)
    labels, centres = torch.randint(classes, (count,)), 3 * torch.randn(classes, width) / width**0.5
    features = torch.randn(count, width)
    for block, part in zip(features.split(4096), labels.split(4096), strict=True):
        block += centres[part]
    CoreSetClassifier(GeneralBBQ(0.1)).fit(features[:2000], labels[:2000])
    before = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    model = CoreSetClassifier(GeneralBBQ(0.1))
    fit = min(seconds(lambda: model.fit(features, labels)(features[:1])) for _ in range(2 if classes < 100 else 1))
    request = seconds(lambda: (model.unlearn(model.queried_ids[0]), model(features[:1])))
    print(fit, request, (resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - before) * 1024)


class _Timed(SelectiveSampling):
    def on_fit_start(self, trainer, pl_module):
        start = time.perf_counter()
        super().on_fit_start(trainer, pl_module)
        self.seconds = time.perf_counter() - start


def _ranks(ranks: int, images: str, folder: str) -> None:
    select, model = _Timed(GeneralBBQ(0.1)), LinearProbe()
    trainer = quiet_trainer(folder, callbacks=[select], devices=ranks, strategy="ddp" if ranks > 1 else "auto")
    trainer.fit(model, UnlearningDataModule(TensorDataset(*torch.load(images, weights_only=True))))
    if trainer.is_global_zero:
        print(select.seconds, state_digest({"ids": model.head.state_dict()["ids"]})[:8])


def run(data: Data) -> None:
    header("pool", "classes", "select and fit", "memory beyond the input", "a core request")
    for count, width, classes in SHAPES:
        fit, request, memory = map(float, _job("pool", count, width, classes))
        row(f"{count:,} × {width:,}", f"{classes:,}", duration(fit), f"{memory / 1e9:.2f} GB", duration(request))
    header("ranks of one thread", "embed and select Fashion-MNIST", "digest of the core")
    with tempfile.TemporaryDirectory() as folder:
        torch.save(data.images("Fashion-MNIST")[:2], images := Path(folder, "images.pt"))
        for ranks in (1, 2):
            taken, digest = _job("ranks", ranks, images, Path(folder, str(ranks)), OMP_NUM_THREADS="1")
            row(ranks, duration(float(taken)), digest)


if __name__ == "__main__":
    if sys.argv[1] == "pool":
        _pool(*map(int, sys.argv[2:]))
    else:
        _ranks(int(sys.argv[2]), *sys.argv[3:])
