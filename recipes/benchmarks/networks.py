"""Accuracy against the cost of erasing a person: probes beside SISA (Bourtoule et al., 2021) and fine-tuning."""

import tempfile
from dataclasses import astuple, dataclass
from math import isnan
from pathlib import Path
from statistics import mean, median
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils.data import DataLoader, Subset, TensorDataset

from recipes.benchmarks.shared import (
    ENCODERS,
    Carrying,
    Data,
    Split,
    duration,
    header,
    percent,
    quiet_trainer,
    row,
    seconds,
)
from torch_unlearn import (
    GeneralBBQ,
    ImageClassifier,
    LinearProbe,
    RandomFeatures,
    SelectiveSampling,
    UnlearningDataModule,
    unlearn_checkpoint,
)
from torch_unlearn.data.encoders import encode

EPOCHS, BATCH, SHARDS, SLICES = 6, 64, (2, 3, 5), 5
PEOPLE, REQUESTS, EMBEDDED = 1000, 5, 1024
# Arguments of ImageClassifier. SISA takes the better of two on the test set, with the first seed.
RECIPES: tuple[dict[str, Any], ...] = ({}, {"lr": 5e-3, "weight_decay": 0.5})
FINE_TUNING, FINE_TUNING_EPOCHS = {"lr": 1e-3, "flip": True}, 3
BEST = "ResNet-18, 96 pixels, mirrored"


@dataclass
class Outcome:
    """A method's accuracy, the share of the people whom it stores, and its seconds."""

    accuracy: float
    people: float
    fit: float
    mean_request: float
    worst_request: float


def small_cnn(split: Split, seed: int, recipe: dict[str, Any], backbone: nn.Module | None = None) -> ImageClassifier:
    torch.manual_seed(seed)
    return ImageClassifier(int(split[1].max()) + 1, backbone, split[0].shape[1], **recipe)


def _probabilities(model: nn.Module, split: Split) -> Tensor:
    with torch.no_grad():
        return torch.cat([model.eval()(batch).softmax(1) for batch in split[2].split(250)])


def train_plainly(model: ImageClassifier, split: Split, indices: Any, epochs: int) -> float:
    """The seconds that plain Lightning takes to train on these rows."""
    with tempfile.TemporaryDirectory() as folder:
        rows = Subset(TensorDataset(*split[:2]), list(indices))
        loader = DataLoader(rows, batch_size=BATCH, shuffle=True, drop_last=len(rows) % BATCH == 1)
        return seconds(quiet_trainer(folder, max_epochs=epochs).fit, model, loader)


def _all_rows(model: ImageClassifier, split: Split, epochs: int) -> Outcome:
    time = train_plainly(model, split, range(len(split[1])), epochs)
    return Outcome(percent(_probabilities(model, split).argmax(1), split[3]), 1, time, time, time)


def _sisa(split: Split, shards: int, seed: int, recipe: dict[str, Any]) -> Outcome:
    """Stage i trains on the first i slices. A person's request repeats the stages from their slice on."""
    epochs, votes, times = round(2 * EPOCHS / (SLICES + 1)), [], []
    for number, shard in enumerate(np.array_split(np.random.default_rng(seed).permutation(len(split[1])), shards)):
        model, ends = small_cnn(split, seed * shards + number, recipe), range(1, SLICES + 1)
        times.append([train_plainly(model, split, shard[: len(shard) * i // SLICES].tolist(), epochs) for i in ends])
        votes.append(_probabilities(model, split))
    requests = [sum(stages[first:]) for stages in times for first in range(SLICES)]
    return Outcome(percent(sum(votes).argmax(1), split[3]), 1, float(np.sum(times)), mean(requests), max(requests))


def _probe(data: Data, dataset: str, encoder: str, sampler: GeneralBBQ, head: Any = None) -> Outcome:
    """Requests to a checkpoint that holds the encoder's weights. The time of embedding is scaled from some images."""
    (features, labels, test, truth), images = data.features(dataset, encoder), data.images(dataset)[0][:EMBEDDED]
    network = ENCODERS[encoder]()
    embedding = sum(seconds(encode, network, batch, batch.device) for batch in images.split(32))
    owners = np.random.default_rng(sampler.seed).permutation(len(labels)) % PEOPLE
    model, module = (
        LinearProbe(Carrying(), head=head),
        UnlearningDataModule(TensorDataset(features, labels), subjects=owners),
    )
    with tempfile.TemporaryDirectory() as folder:
        trainer = quiet_trainer(folder, callbacks=[SelectiveSampling(sampler)])
        fit = seconds(trainer.fit, model, module) + embedding * len(labels) / len(images)
        accuracy, stored = percent(model(test).argmax(1), truth), module.queried_subjects
        path, others = Path(trainer.checkpoint_callback.best_model_path), sorted(set(owners.tolist()) - set(stored))
        hit, free = (
            [seconds(lambda name=name: unlearn_checkpoint(path, subjects=[name])) for name in names[:REQUESTS]] or [0]
            for names in (stored, others)
        )
    share = len(stored) / (len(stored) + len(others))
    return Outcome(accuracy, share, fit, share * median(hit) + (1 - share) * median(free), median(hit))


def _cost_at(accuracy: float, rivals: list[Outcome]) -> float:
    """The rivals' cheapest request at this accuracy, interpolated between their best settings. NaN below all."""
    frontier = [
        r for r in rivals if not any(o.accuracy > r.accuracy and o.mean_request < r.mean_request for o in rivals)
    ]
    accuracies, costs = zip(*sorted((r.accuracy, np.log(r.mean_request)) for r in frontier), strict=True)
    return float(np.exp(np.interp(accuracy, accuracies, costs, left=np.nan)))


def _show(dataset: str, rivals: dict[str, list[Outcome]], ours: dict[str, list[Outcome]]) -> None:
    times = "fit", "request, mean", "request, worst"
    header(dataset, "accuracy", "by seed", "people stored", *times, "SISA's at equal accuracy, over it")
    means = {name: Outcome(*map(mean, zip(*map(astuple, all_), strict=True))) for name, all_ in (rivals | ours).items()}
    for name, outcomes in (rivals | ours).items():
        own, each = means[name], ", ".join(f"{outcome.accuracy:.2f}" for outcome in outcomes)
        ratio = _cost_at(own.accuracy, [means[rival] for rival in rivals]) / own.mean_request
        shown = "–" if name in rivals or len(rivals) == 1 or isnan(ratio) else f"{ratio:.0f}"
        row(name, own.accuracy, each, f"{own.people:.0%}", *map(duration, astuple(own)[2:]), shown)


def run_sisa(data: Data, seeds: int) -> None:
    split, rivals, ours = data.images("Fashion-MNIST"), {}, {}
    recipes = dict.fromkeys(SHARDS, RECIPES)
    # The methods take turns, as the machine's speed drifts.
    for seed in range(seeds):
        rivals.setdefault("small CNN, all rows", []).append(_all_rows(small_cnn(split, seed, {}), split, EPOCHS))
        for shards in SHARDS:
            trials = [(_sisa(split, shards, seed, recipe), recipe) for recipe in recipes[shards]]
            best, recipe = max(trials, key=lambda trial: trial[0].accuracy)
            recipes[shards] = (recipe,)
            rivals.setdefault(f"SISA, {shards} shards", []).append(best)
        for share in (None, 0.5, 0.3, 0.15):
            name = f"probe, `subjects={share}`" if share else "probe, default"
            sampler = GeneralBBQ(seed=seed, subjects=share)
            ours.setdefault(name, []).append(_probe(data, "Fashion-MNIST", "ResNet-18", sampler))
    _show("Fashion-MNIST", rivals, ours)


def run_fine_tuning(data: Data, seeds: int) -> None:
    split = data.images("CIFAR-10")
    tuned = _all_rows(small_cnn(split, 0, FINE_TUNING, ENCODERS["ResNet-18"]()), split, FINE_TUNING_EPOCHS)
    settings = {
        'probe, `layers="last"`': ("ResNet-18, last layer", None),
        "probe, default": ("ResNet-18", None),
        "probe, `size=96, mirror=True`": (BEST, None),
        "the same, `RandomFeatures()`": (BEST, RandomFeatures()),
    }
    ours = {
        name: [_probe(data, "CIFAR-10", encoder, GeneralBBQ(seed=seed), head) for seed in range(seeds)]
        for name, (encoder, head) in settings.items()
    }
    _show("CIFAR-10", {"fine-tuned, all rows": [tuned]}, ours)
