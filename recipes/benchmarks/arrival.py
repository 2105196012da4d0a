"""Data that arrives in batches while the old is deleted, against one selection from all of it."""

import tempfile
import time
from pathlib import Path
from statistics import mean, median

import numpy as np
import torch
from numpy.typing import NDArray
from torch.utils.data import TensorDataset

from recipes.benchmarks.shared import Data, Split, header, percent, quiet_trainer, row
from recipes.writers import read_writers
from torch_unlearn import (
    CoreSetClassifier,
    GeneralBBQ,
    LinearProbe,
    SelectiveSampling,
    UnlearningDataModule,
    extend_checkpoint,
    unlearn_checkpoint,
)

BATCHES, WEEKS, TURNOVER = 10, 50, 0.02
# Datasets without owners get this many, at random.
PEOPLE = 1000
Numbers = NDArray[np.int64]


def _accuracy(model: torch.nn.Module, split: Split) -> float:
    return percent(model(split[2]).argmax(1), split[3])


def in_batches(split: Split, budget: float | None, seed: int) -> tuple[float, float, float]:
    """The core's share and its accuracy after ten batches, and the accuracy of one selection of that size."""
    features, labels = split[:2]
    first, *later = torch.randperm(len(labels), generator=torch.Generator().manual_seed(seed)).tensor_split(BATCHES)
    grown = CoreSetClassifier(GeneralBBQ(budget, seed)).fit(features[first], labels[first], first)
    for batch in later:
        grown.extend(features[batch], labels[batch], batch)
    size = len(grown.queried_ids)
    at_once = CoreSetClassifier(GeneralBBQ(size, seed)).fit(features, labels)
    return 100 * size / len(labels), _accuracy(grown, split), _accuracy(at_once, split)


def over_weeks(split: Split, owners: Numbers, sampler: GeneralBBQ, seed: int, folder: Path) -> list[float]:
    """Half of the people are there at first. Each week some are erased from a checkpoint, and as many join it."""
    features, labels = split[:2]
    random, path = np.random.default_rng(seed), folder / "model.ckpt"
    present, waiting = np.array_split(random.permutation(np.unique(owners)), 2)
    count = round(TURNOVER * len(present))

    def build(people: Numbers) -> tuple:
        rows = np.flatnonzero(np.isin(owners, people))
        dataset = TensorDataset(features[rows], labels[rows])
        data = UnlearningDataModule(dataset, ids=rows, subjects=owners[rows], ledger=folder / "unlearning.sqlite")
        trainer = quiet_trainer(folder, callbacks=[SelectiveSampling(sampler)], enable_checkpointing=False)
        return trainer, LinearProbe(), data

    trainer, model, data = build(present)
    trainer.fit(model, data)
    trainer.save_checkpoint(path)
    seconds = []
    for joining in waiting[: WEEKS * count].reshape(WEEKS, count):
        leaving, staying = np.split(random.permutation(present), [count])
        unlearn_checkpoint(path, subjects=leaving)
        present, built = np.concatenate([staying, joining]), build(joining)
        start = time.process_time()
        extend_checkpoint(path, lambda built=built: built)
        seconds.append(time.process_time() - start)

    grown, rows = LinearProbe.load_from_checkpoint(path), np.flatnonzero(np.isin(owners, present))
    fresh = CoreSetClassifier(sampler).fit(features[rows], labels[rows], rows, owners[rows])
    results = []
    for model, ids in ((grown, grown.head.queried_ids), (fresh, fresh.queried_ids)):
        results += [100 * len(ids) / len(rows), 100 * len(set(owners[ids])) / len(present), _accuracy(model, split)]
    return [*results, seconds[0], seconds[-1]]


def run(data: Data, seeds: int) -> None:
    splits = {name: data.features(name, "ResNet-18") for name in ("Fashion-MNIST", "CIFAR-10")}
    splits["Banking77"] = data.text_features("Banking77")
    header("data", "sampler", "core, % of rows", "in ten batches", "one selection", "difference")
    for name, split in splits.items():
        for budget in (None, 0.2):
            share, grown, at_once = map(mean, zip(*(in_batches(split, budget, s) for s in range(seeds)), strict=True))
            row(name, f"`GeneralBBQ({budget or ''})`", f"{share:.1f}", grown, at_once, f"{grown - at_once:+.2f}")

    def at_random(name: str) -> tuple[Split, Numbers]:
        return splits[name], np.random.default_rng(0).integers(PEOPLE, size=len(splits[name][1]))

    writers = data.features("writers", "built-in"), np.asarray(read_writers(data.writers, "train")[2], np.int64)
    cases = [(name, *at_random(name), None) for name in splits] + [
        ("writers", *writers, share) for share in (None, 0.2)
    ]
    header("data", "sampler", "% of rows", "% of people", "accuracy", "first week", "last week", "ratio")
    for name, split, owners, share in cases:
        runs = []
        for seed in range(seeds):
            with tempfile.TemporaryDirectory() as folder:
                runs.append(over_weeks(split, owners, GeneralBBQ(seed=seed, subjects=share), seed, Path(folder)))
        columns = list(zip(*runs, strict=True))
        grown, fresh = [mean(column) for column in columns[:3]], [mean(column) for column in columns[3:6]]
        pairs = [f"{a:.{digits}f} / {b:.{digits}f}" for a, b, digits in zip(grown, fresh, (1, 1, 2), strict=True)]
        first, last = map(median, columns[6:])
        sampler = f"`GeneralBBQ({f'subjects={share}' if share else ''})`"
        row(name, sampler, *pairs, f"{first:.2f} s", f"{last:.2f} s", last / first)
