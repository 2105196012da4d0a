"""What a request costs through each interface, beside the rivals. Every request is followed by a prediction."""

import pickle
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from statistics import mean, median
from typing import Any

import numpy as np
import torch
from sklearn.base import clone
from sklearn.linear_model import RidgeClassifier
from threadpoolctl import threadpool_limits
from torch.utils.data import TensorDataset

from recipes.benchmarks.rivals import LinearSISA, RankOneDowndate, best_penalty
from recipes.benchmarks.shared import Split, duration, header, percent, quiet_trainer, row, seconds, unit_length
from torch_unlearn import (
    CoreSetClassifier,
    GeneralBBQ,
    KernelRidge,
    LinearProbe,
    SelectiveSampling,
    Uniform,
    UnlearningDataModule,
    unlearn_checkpoint,
)
from torch_unlearn.files import checkpoints, disk

KERNEL = KernelRidge(penalty=0.4, bandwidth=2)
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


def _fit_probe(split: Split, folder: Path) -> tuple[Any, Any, Path, float]:
    model, data = LinearProbe(), UnlearningDataModule(TensorDataset(*split[:2]))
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


def run(split: Split) -> None:
    unit = unit_length(split)
    penalty = best_penalty(*unit)
    header("method", "accuracy", "stored", "fit", "1 id, mean", "1 id, worst", "100 ids, mean", "100 ids, worst")
    _ours("GeneralBBQ 10%", GeneralBBQ(0.1), split).show()
    _ours("Uniform 10%", Uniform(0.1), split).show()
    _ours("GeneralBBQ 5%, kernel head", GeneralBBQ(0.05), unit, KERNEL).show()
    _rival("rank-one downdate", RankOneDowndate(penalty), unit, 2000).show()
    _rival("SISA, 16 ridge shards", LinearSISA(best_penalty(*unit, shards=16)), unit, 20).show()
    _refitted("RidgeClassifier refit", RidgeClassifier(penalty), unit, 9).show()
    with tempfile.TemporaryDirectory() as name:
        folder, downdate = Path(name), RankOneDowndate(penalty)
        _durable(split, folder / "durable")

        def save() -> None:
            state = {"a": torch.from_numpy(downdate.inverse), "w": torch.from_numpy(downdate.weight)}
            disk.write(folder / "downdate.pt", partial(torch.save, state))

        _rival("rank-one downdate, A⁻¹ saved durably", downdate, unit, 100, save).show()
