"""What a request costs through each interface, beside the rivals. Every request is followed by a prediction."""

import pickle
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from statistics import mean, median
from typing import Any

import numpy as np
import torch
from sklearn.base import clone
from sklearn.linear_model import RidgeClassifier
from threadpoolctl import threadpool_limits
from torch import nn
from torch.utils.data import TensorDataset

from recipes.benchmarks.accuracy import KERNEL, best_logistic, core_accuracy
from recipes.benchmarks.rivals import LinearSISA, RankOneDowndate, best_penalty
from recipes.benchmarks.shared import Split, duration, header, percent, quiet_trainer, row, seconds, unit_length
from torch_unlearn import (
    CoreSetClassifier,
    GeneralBBQ,
    LinearProbe,
    PretrainedEncoder,
    SelectiveSampling,
    Uniform,
    UnlearningDataModule,
    unlearn_checkpoint,
)
from torch_unlearn.files import checkpoints, disk

COMMAND = [sys.executable, "-m", "torch_unlearn"]


@dataclass
class Result:
    name: str
    accuracy: float
    stored: int
    fit: float
    singles: list[float]
    batches: list[float]

    def show(self) -> "Result":
        times = [duration(pick(values)) for values in (self.singles, self.batches) for pick in (mean, max)]
        row(self.name, self.accuracy, f"{self.stored / 1e6:.2f} MB", duration(self.fit), *times)
        return self


def _stream(count: int, core: list[Any]) -> Iterator[int]:
    """Random ids in which every stretch holds the core's exact share, so that a short one has the right mean."""
    random = np.random.default_rng(0)
    inside, outside = (iter(random.permutation(ids).tolist()) for ids in (core, np.setdiff1d(range(count), core)))
    for n in range(count):
        yield next(inside if (n + 1) * len(core) // count > n * len(core) // count else outside)


def _requests(erase: Callable[[list[int]], Any], ids: Iterator[int], singles: int, batches: int, count: int) -> Any:
    # A pause lets the previous method's threads stop spinning.
    time.sleep(0.3)
    requests = [[next(ids)] for _ in range(min(singles, count // 10))]
    requests += [[next(ids) for _ in range(min(100, count // 50))] for _ in range(batches)]
    times = [seconds(erase, request) for request in requests]
    return times[:-batches], times[-batches:]


def _ours(name: str, sampler: Any, split: Split, head: Any = None) -> Result:
    features, labels, test, truth = split
    model, probe = CoreSetClassifier(sampler, head=head), test[:1]
    time.sleep(0.3)
    fit = median(seconds(lambda: model.fit(features, labels)(probe)) for _ in range(5))
    facts = name, percent(model(test).argmax(1), truth), checkpoints.serialize(model.state_dict()).tell(), fit
    ids = _stream(len(labels), model.queried_ids)
    counts = (4000, 20) if head is None else (100, 3)
    return Result(*facts, *_requests(lambda r: (model.unlearn(r), model(probe)), ids, *counts, len(labels)))


def _refitted(name: str, model: Any, split: Split, repeats: int) -> Result:
    """Each request is a refit. Dropping the erased rows beforehand is not charged."""
    features, labels, test, _ = (part.numpy() for part in split)
    fitted = clone(model)
    time.sleep(0.3)
    times = [seconds(lambda n=n: fitted.fit(features[n:], labels[n:]).predict(test[:1])) for n in range(repeats)]
    stored = features.nbytes + len(pickle.dumps(fitted))
    return Result(name, percent(fitted.predict(test), split[3]), stored, median(times), times, times)


def _rival(name: str, model: Any, split: Split, singles: int, after: Callable[[], Any] = lambda: None) -> Result:
    features, labels, test, _ = (part.numpy() for part in split)
    fit = median(seconds(model.fit, features, labels) for _ in range(3))
    facts = name, percent(model.predict(test), split[3]), model.bytes_stored, fit
    ids, trials = _stream(len(labels), []), []
    for threads in (1, None):
        with threadpool_limits(threads, "blas"):
            trials.append(
                _requests(lambda r: (model.unlearn(r), after(), model.scores(test[:1])), ids, singles, 5, len(labels))
            )
    return Result(*facts, *(min(times, key=mean) for times in zip(*trials, strict=True)))


def _fit_probe(split: Split, folder: Path, encoder: nn.Module | None = None) -> tuple[Any, Any, Path, float]:
    model, data = LinearProbe(encoder), UnlearningDataModule(TensorDataset(*split[:2]))
    trainer = quiet_trainer(folder, callbacks=[SelectiveSampling(GeneralBBQ(0.1))])
    fit = seconds(trainer.fit, model, data)
    return model, data, Path(trainer.checkpoint_callback.best_model_path), fit


def _durable(split: Split, folder: Path) -> None:
    model, data, path, fit = _fit_probe(split, folder)
    test, count = split[2], len(split[1])
    facts, ids = (percent(model(test).argmax(1), split[3]), path.stat().st_size, fit), _stream(count, data.queried_ids)

    def command(request: list[int]) -> None:
        subprocess.run([*COMMAND, "forget", path, "--indices", *map(str, request)], check=True, capture_output=True)

    for name, erase, singles, batches in (
        ("DataModule", lambda request: (data.unlearn(request), model(test[:1])), 300, 10),
        ("checkpoint", lambda request: unlearn_checkpoint(path, request), 300, 10),
        ("command line", command, 10 if count > 10_000 else 1, 3 if count > 10_000 else 1),
    ):
        Result(f"GeneralBBQ 10%, {name}", *facts, *_requests(erase, ids, singles, batches, count)).show()


class _Carrying(nn.Module):
    """Passes features through, and gives the checkpoint the weights of the ResNet-18 that made them."""

    def __init__(self) -> None:
        super().__init__()
        self.network = PretrainedEncoder("torchvision/resnet18", pretrained=False)

    def forward(self, features: torch.Tensor) -> torch.Tensor:
        return features


def _bulk(split: Split, folder: Path) -> None:
    request = np.random.default_rng(0).permutation(len(split[1]))[: len(split[1]) // 6].tolist()
    (folder / "ids.txt").write_text("\n".join(map(str, request)))
    header(f"{len(request):,} ids against", "size", "load and save", "unlearn_checkpoint", "import torch", "command")
    for name, encoder in (("the head alone", None), ("with ResNet-18's weights", _Carrying())):
        path = _fit_probe(split, folder / "run", encoder)[2]
        shutil.move(folder / "run", folder / "kept")
        steps = [
            lambda path=path: torch.save(torch.load(path, weights_only=True), folder / "run/plain.ckpt"),
            lambda path=path: unlearn_checkpoint(path, request),
            lambda: subprocess.run([sys.executable, "-c", "import torch"], check=True),
            lambda path=path: subprocess.run(
                [*COMMAND, "forget", path, "--file", folder / "ids.txt"], check=True, capture_output=True
            ),
        ]
        times: list[list[float]] = [[] for _ in steps]
        for _ in range(5 if len(request) > 1000 else 1):
            for step, taken in zip(steps, times, strict=True):
                shutil.copytree(folder / "kept", folder / "run")
                size = path.stat().st_size
                # The copy is flushed first, as an old checkpoint would long have been.
                subprocess.run(["sync"], check=True)
                taken.append(seconds(step))
                shutil.rmtree(folder / "run")
        shutil.rmtree(folder / "kept")
        row(name, f"{size / 1e6:.1f} MB", *(duration(median(taken)) for taken in times))
    print(f"\n--help takes {duration(seconds(lambda: subprocess.run([*COMMAND, '--help'], capture_output=True)))}.")


def _ratios(split: Split, unit: Split, penalty: float, to_match: float) -> None:
    """The machine's speed drifts, so each ratio comes from rounds in which the two sides take turns."""
    budgets, rounds = (n / 100 for n in range(5, 11)), []
    level = next(
        (b for b in budgets if mean(core_accuracy(split, GeneralBBQ(b, s)) for s in range(3)) >= to_match), 0.1
    )
    for _ in range(5):
        ten, five, equal = (_ours("", GeneralBBQ(budget), split) for budget in (0.1, 0.05, level))
        downdate = mean(_rival("", RankOneDowndate(penalty), unit, 2000).singles)
        refit = _refitted("", RidgeClassifier(penalty), unit, 5).fit
        speedups = (downdate / mean(ours.singles) for ours in (five, equal))
        rounds.append((refit / mean(ten.singles), ten.fit / refit, *speedups))
    header("ratio", "median of 5 rounds", "least", "most")
    names = ("refit / request, 10% core", "select and fit / refit", "downdate / request, 5% core")
    names += (f"downdate / request, {level:.0%} core, the smallest that is as accurate",)
    for name, values in zip(names, zip(*rounds, strict=True), strict=True):
        row(name, median(values), min(values), max(values))
    print(f"\nThe state is {ten.stored / split[0].nbytes:.1%} of the float32 features.")


def run(split: Split) -> None:
    unit = unit_length(split)
    penalty, logistic = best_penalty(*unit), best_logistic(split)[1]
    header("method", "accuracy", "stored", "fit", "1 id, mean", "1 id, worst", "100 ids, mean", "100 ids, worst")
    samplers = {"GeneralBBQ 10%": GeneralBBQ(0.1), "GeneralBBQ 5%": GeneralBBQ(0.05), "Uniform 10%": Uniform(0.1)}
    ours = [_ours(name, sampler, split).show() for name, sampler in samplers.items()]
    ours += [_ours(f"GeneralBBQ {b:.0%}, kernel head", GeneralBBQ(b), unit, KERNEL).show() for b in (0.05, 0.15)]
    rivals = [
        _rival("rank-one downdate", RankOneDowndate(penalty), unit, 2000).show(),
        _rival("SISA, 16 ridge shards", LinearSISA(best_penalty(*unit, shards=16)), unit, 20).show(),
        _refitted("RidgeClassifier refit", RidgeClassifier(penalty), unit, 9).show(),
        _refitted("LogisticRegression refit", logistic, unit, 1).show(),
    ]
    with tempfile.TemporaryDirectory() as name:
        folder, downdate = Path(name), RankOneDowndate(penalty)
        _durable(split, folder / "durable")

        def save() -> None:
            disk.write(
                folder / "downdate.pt",
                checkpoints.serialize(
                    {"a": torch.from_numpy(downdate.inverse), "w": torch.from_numpy(downdate.weight)}
                ),
            )

        _rival("rank-one downdate, A⁻¹ saved durably", downdate, unit, 100, save).show()
        _bulk(split, folder)
    _ratios(split, unit, penalty, rivals[0].accuracy)
