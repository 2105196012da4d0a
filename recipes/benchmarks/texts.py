"""Two sets of short texts."""

import csv
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

# The texts of one file, each with the name of its class.
Examples = list[tuple[str, str]]


def _banking77(folder: Path, part: str) -> Examples:
    with (folder / "banking77" / f"{part}.csv").open(encoding="utf-8", newline="") as file:
        return [(line["text"], line["category"]) for line in csv.DictReader(file)]


def _goemotions(folder: Path, part: str) -> Examples:
    """The first 10,000 comments that have a single label."""
    with (folder / "goemotions" / f"{part}.tsv").open(encoding="utf-8", newline="") as file:
        lines = csv.reader(file, delimiter="\t", quoting=csv.QUOTE_NONE)
        return [(text, label) for text, label, _ in lines if "," not in label][:10_000]


READERS: dict[str, Callable[[Path, str], Examples]] = {"Banking77": _banking77, "GoEmotions": _goemotions}


def read_texts(dataset: str, folder: Path) -> tuple[Any, ...]:
    """Training texts and labels, then test texts and labels."""
    train, test = (READERS[dataset](folder, part) for part in ("train", "test"))
    classes, parts = sorted({name for _, name in train}), []
    for examples in (train, test):
        parts += [[text for text, _ in examples], torch.tensor([classes.index(name) for _, name in examples])]
    return tuple(parts)
