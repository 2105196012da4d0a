"""A small CNN on a core, against all rows, a uniform sample and SISA (Bourtoule et al., 2021)."""

import tempfile
from dataclasses import astuple, dataclass
from itertools import zip_longest
from math import isnan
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
from torch_unlearn.files import checkpoints

EPOCHS, LONG, BATCH = 6, 11, 64
SHARDS, SLICES = (2, 3, 5), 5
Recipe = dict[str, Any]
# Arguments of ImageClassifier, chosen on a held-out part of the training set. SISA takes its best on the test set.
DECAY = {"lr": 5e-3, "weight_decay": 0.5}
FLIPS = {"lr": 5e-3, "weight_decay": 0.15, "flip": True}
PHOTOS = {"lr": 5e-3, "weight_decay": 0.3, "flip": True, "shift": 2}
RECIPES: dict[str, dict[Any, Any]] = {
    "Fashion-MNIST": {"all rows": {}, "shards": [{}, DECAY], EPOCHS: DECAY, LONG: DECAY | {"flip": True}},
    "CIFAR-10": {
        "all rows": FLIPS,
        "shards": [{}, DECAY, FLIPS],
        EPOCHS: DECAY | {"flip": True},
        LONG: PHOTOS,
    },
}
CORES = ((Uniform, 0.25, LONG), (GeneralBBQ, 0.15, EPOCHS), (GeneralBBQ, 0.25, EPOCHS), (GeneralBBQ, 0.25, LONG))


@dataclass
class Outcome:
    accuracy: float
    training: float
    mean_request: float
    worst_request: float
    stored: int


def _model(split: Split, seed: int, recipe: Recipe) -> ImageClassifier:
    torch.manual_seed(seed)
    return ImageClassifier(int(split[1].max()) + 1, channels=split[0].shape[1], **recipe)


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
    return checkpoints.serialize(model.state_dict()).tell()


def _all_rows(split: Split, seed: int, recipe: Recipe) -> Outcome:
    model = _model(split, seed, recipe)
    time = _plain(model, split, range(len(split[1])), EPOCHS)
    return Outcome(
        percent(_probabilities(model, split).argmax(1), split[3]), time, time, time, split[0].nbytes + _size(model)
    )


def _fit_core(
    split: Split, features: Tensor, sampler: Any, epochs: int, recipe: Recipe, folder: str
) -> tuple[Any, Any, float]:
    # By law 1, selecting from cached features and fitting on that core is the same as fitting on the whole dataset.
    core = CoreSetClassifier(sampler).fit(features, split[1]).queried_ids
    model = _model(split, sampler.seed, recipe)
    data = UnlearningDataModule(Subset(TensorDataset(*split[:2]), core), ids=core, batch_size=BATCH)
    keep_all = SelectiveSampling(Uniform(1.0, sampler.seed), nn.AdaptiveAvgPool2d(2))
    return model, data, seconds(quiet_trainer(folder, max_epochs=epochs, callbacks=[keep_all]).fit, model, data)


def _core(split: Split, features: Tensor, sampler: Any, epochs: int, recipe: Recipe) -> Outcome:
    """A request costs one training if it falls in the core, and next to nothing otherwise."""
    with tempfile.TemporaryDirectory() as folder:
        model, data, time = _fit_core(split, features, sampler, epochs, recipe, folder)
    accuracy, share = percent(_probabilities(model, split).argmax(1), split[3]), len(data.queried_ids) / len(features)
    return Outcome(accuracy, time, share * time, time, int(share * split[0].nbytes) + _size(model))


def run_retraining(data: Data) -> None:
    """`unlearn` on a 25% core of Fashion-MNIST and plain Lightning on the same rows, taking turns."""
    split, features = data.images("Fashion-MNIST"), data.features("Fashion-MNIST", "built-in")[0]
    header("round", "unlearn", "plain Lightning", "ratio")
    with tempfile.TemporaryDirectory() as folder:
        _, module, _ = _fit_core(split, features, GeneralBBQ(0.25), EPOCHS, {}, folder)
        for number in range(1, 4):
            ours = seconds(module.unlearn, module.queried_indices[0])
            plain = _plain(_model(split, 0, {}), split, module.queried_ids, EPOCHS)
            row(number, duration(ours), duration(plain), ours / plain)


def _sisa(split: Split, shards: int, seed: int, recipe: Recipe) -> Outcome:
    """Stage i trains on the first i slices. A request repeats the stages from its slice on, in one shard."""
    epochs = round(2 * EPOCHS / (SLICES + 1))
    votes, times = [], []
    for number, shard in enumerate(np.array_split(np.random.default_rng(seed).permutation(len(split[1])), shards)):
        model = _model(split, seed * shards + number, recipe)
        times.append(
            [_plain(model, split, shard[: len(shard) * (i + 1) // SLICES].tolist(), epochs) for i in range(SLICES)]
        )
        votes.append(_probabilities(model, split))
    requests = [sum(stages[first:]) for stages in times for first in range(SLICES)]
    stored = split[0].nbytes + shards * SLICES * _size(model)
    return Outcome(percent(sum(votes).argmax(1), split[3]), float(np.sum(times)), mean(requests), max(requests), stored)


def _cost_at(accuracy: float, rivals: list[Outcome]) -> float:
    """The rivals' cheapest request at this accuracy, interpolated between their best settings. NaN below all."""
    frontier = [
        r for r in rivals if not any(o.accuracy > r.accuracy and o.mean_request < r.mean_request for o in rivals)
    ]
    accuracies, costs = zip(*sorted((r.accuracy, np.log(r.mean_request)) for r in frontier), strict=True)
    return float(np.exp(np.interp(accuracy, accuracies, costs, left=np.nan)))


def _show(name: str, outcomes: list[Outcome]) -> Outcome:
    average = Outcome(*map(mean, zip(*map(astuple, outcomes), strict=True)))
    times = map(duration, (average.training, average.mean_request, average.worst_request))
    each = ", ".join(f"{outcome.accuracy:.2f}" for outcome in outcomes)
    row(name, average.accuracy, each, f"{average.stored / 1e6:.0f} MB", *times)
    return average


def _compare(name: str, split: Split, features: Tensor, seeds: int) -> None:
    recipes = RECIPES[name]
    whole: list[Outcome] = []
    cores: list[list[Outcome]] = [[] for _ in CORES]
    sisa: dict[int, list[list[Outcome]]] = {shards: [[] for _ in recipes["shards"]] for shards in SHARDS}
    # The methods take turns, as the machine's speed drifts.
    for seed in range(seeds):
        whole.append(_all_rows(split, seed, recipes["all rows"]))
        for (kind, share, epochs), outcomes, shards in zip_longest(CORES, cores, SHARDS):
            outcomes.append(_core(split, features, kind(share, seed), epochs, recipes[epochs]))
            for recipe, trials in zip(recipes["shards"], sisa.get(shards, []), strict=False):
                trials.append(_sisa(split, shards, seed, recipe))
    header(name, "accuracy", "by seed", "stored", "training", "request, mean", "request, worst")
    rivals = [_show(f"all rows, {EPOCHS} epochs", whole)]
    for shards, by_recipe in sisa.items():
        best = max(by_recipe, key=lambda trials: mean(outcome.accuracy for outcome in trials))
        rivals.append(_show(f"SISA, {shards} shards of {SLICES} slices", best))
    labels = [f"{kind.__name__} {share:.0%}, {epochs} epochs" for kind, share, epochs in CORES]
    ours = list(map(_show, labels, cores))
    header(name, "accuracy against all rows", "training over all rows'", "request over SISA's at equal accuracy")
    for label, core in zip(labels, ours, strict=True):
        ratio = core.mean_request / _cost_at(core.accuracy, rivals)
        row(
            label,
            core.accuracy - rivals[0].accuracy,
            core.training / rivals[0].training,
            "–" if isnan(ratio) else ratio,
        )


def run(data: Data, seeds: int) -> None:
    for name in data.roots:
        # The targets are set on Fashion-MNIST, so the other dataset gets one seed.
        _compare(name, data.images(name), data.features(name, "built-in")[0], seeds if name == "Fashion-MNIST" else 1)
