"""A small CNN on a core, against all rows, a uniform sample and SISA (Bourtoule et al., 2021)."""

import tempfile
from dataclasses import dataclass
from statistics import mean
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils.data import DataLoader, Subset, TensorDataset

from recipes.benchmarks.shared import Data, Split, duration, header, percent, quiet_trainer, row, seconds
from torch_unlearn import (
    CoreSetClassifier,
    GeneralBBQ,
    ImageClassifier,
    SelectiveSampling,
    Uniform,
    UnlearningDataModule,
)
from torch_unlearn.store import files

EPOCHS, BATCH = 6, 64
# (share of the data, epochs) of cores, and (shards, slices) of SISA.
CORES = ((0.15, EPOCHS), (0.25, EPOCHS), (0.25, 11))
SISA = ((2, 5), (3, 5), (5, 5), (5, 1))


@dataclass
class Outcome:
    accuracy: float
    training: float
    mean_request: float
    worst_request: float
    stored: int


def _model(split: Split, seed: int) -> ImageClassifier:
    torch.manual_seed(seed)
    return ImageClassifier(int(split[1].max()) + 1, channels=split[0].shape[1])


def _probabilities(model: nn.Module, split: Split) -> Tensor:
    with torch.no_grad():
        return torch.cat([model.eval()(batch).softmax(1) for batch in split[2].split(250)])


def _plain(model: ImageClassifier, split: Split, indices: Any, epochs: int) -> float:
    """Seconds that plain Lightning takes to train on these rows."""
    with tempfile.TemporaryDirectory() as folder:
        rows = Subset(TensorDataset(*split[:2]), list(indices))
        loader = DataLoader(rows, batch_size=BATCH, shuffle=True, drop_last=len(rows) % BATCH == 1)
        return seconds(quiet_trainer(folder, max_epochs=epochs).fit, model, loader)


def _size(model: nn.Module) -> int:
    return files.serialize(model.state_dict()).tell()


def _all_rows(split: Split, seed: int) -> Outcome:
    model = _model(split, seed)
    time = _plain(model, split, range(len(split[1])), EPOCHS)
    return Outcome(
        percent(_probabilities(model, split).argmax(1), split[3]), time, time, time, split[0].nbytes + _size(model)
    )


def _fit_core(split: Split, features: Tensor, sampler: Any, epochs: int, folder: str) -> tuple[Any, Any, float]:
    # By law 1, selecting from cached features and fitting on that core is the same as fitting on the whole dataset.
    core = CoreSetClassifier(sampler).fit(features, split[1]).queried_ids
    model = _model(split, sampler.seed)
    data = UnlearningDataModule(Subset(TensorDataset(*split[:2]), core), ids=core, batch_size=BATCH)
    keep_all = SelectiveSampling(Uniform(1.0, sampler.seed), nn.AdaptiveAvgPool2d(2))
    return model, data, seconds(quiet_trainer(folder, max_epochs=epochs, callbacks=[keep_all]).fit, model, data)


def _core(split: Split, features: Tensor, sampler: Any, epochs: int) -> Outcome:
    """A request costs one training if it falls in the core, and next to nothing otherwise."""
    with tempfile.TemporaryDirectory() as folder:
        model, data, time = _fit_core(split, features, sampler, epochs, folder)
    accuracy, share = percent(_probabilities(model, split).argmax(1), split[3]), len(data.queried_ids) / len(features)
    return Outcome(accuracy, time, share * time, time, int(share * split[0].nbytes) + _size(model))


def run_retraining(data: Data) -> None:
    """`unlearn` on a 25% core of Fashion-MNIST and plain Lightning on the same rows, taking turns."""
    split, features = data.images("Fashion-MNIST"), data.features("Fashion-MNIST", "built-in")[0]
    header("round", "unlearn", "plain Lightning", "ratio")
    with tempfile.TemporaryDirectory() as folder:
        _, module, _ = _fit_core(split, features, GeneralBBQ(0.25), EPOCHS, folder)
        for number in range(1, 4):
            ours = seconds(module.unlearn, module.queried_indices[0])
            plain = _plain(_model(split, 0), split, module.queried_ids, EPOCHS)
            row(number, duration(ours), duration(plain), ours / plain)


def _sisa(split: Split, shards: int, slices: int) -> Outcome:
    """Stage i trains on the first i slices. A request repeats the stages from its slice on, in one shard."""
    epochs = round(2 * EPOCHS / (slices + 1))
    votes, times = [], []
    for number, shard in enumerate(np.array_split(np.random.default_rng(0).permutation(len(split[1])), shards)):
        model = _model(split, number)
        times.append(
            [_plain(model, split, shard[: len(shard) * (i + 1) // slices].tolist(), epochs) for i in range(slices)]
        )
        votes.append(_probabilities(model, split))
    requests = [sum(stages[first:]) for stages in times for first in range(slices)]
    stored = split[0].nbytes + shards * slices * _size(model)
    return Outcome(percent(sum(votes).argmax(1), split[3]), float(np.sum(times)), mean(requests), max(requests), stored)


def _cost_at(accuracy: float, rivals: list[Outcome]) -> float:
    """The rivals' cheapest request at this accuracy, interpolated between their best settings. NaN below all."""
    frontier = [
        r for r in rivals if not any(o.accuracy > r.accuracy and o.mean_request < r.mean_request for o in rivals)
    ]
    accuracies, costs = zip(*sorted((r.accuracy, np.log(r.mean_request)) for r in frontier), strict=True)
    return float(np.exp(np.interp(accuracy, accuracies, costs, left=np.nan)))


def run(data: Data, seeds: int) -> None:
    def show(name: str, outcomes: list[Outcome]) -> Outcome:
        first = outcomes[0]
        first.accuracy = mean(outcome.accuracy for outcome in outcomes)
        times = map(duration, (first.training, first.mean_request, first.worst_request))
        row(name, first.accuracy, f"{first.stored / 1e6:.0f} MB", *times)
        return first

    for name in data.roots:
        # The targets are set on Fashion-MNIST, so the other dataset gets one seed.
        repeats = seeds if name == "Fashion-MNIST" else 1
        split, features, notes = data.images(name), data.features(name, "built-in")[0], []
        header(name, "accuracy", "stored", "training", "request, mean", "request, worst")
        rivals = [show(f"all rows, {EPOCHS} epochs", [_all_rows(split, seed) for seed in range(repeats)])]
        rivals += [
            show(f"SISA, {shards} shards of {slices} slices", [_sisa(split, shards, slices)]) for shards, slices in SISA
        ]
        for kind, (share, epochs) in [(Uniform, (0.25, EPOCHS)), *((GeneralBBQ, core) for core in CORES)]:
            label = f"{kind.__name__} {share:.0%}, {epochs} epochs"
            ours = show(label, [_core(split, features, kind(share, seed), epochs) for seed in range(repeats)])
            notes.append((label, ours.mean_request / _cost_at(ours.accuracy, rivals)))
        header(name, "request over SISA's at equal accuracy")
        for note in notes:
            row(*note)
