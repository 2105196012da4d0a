"""Two sets of short texts, as MiniLM embeds them. This needs `pip install sentence-transformers`."""

import csv
from collections.abc import Callable
from pathlib import Path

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


def embed_texts(dataset: str, folder: Path) -> tuple[torch.Tensor, ...]:
    """Training features and labels, then test features and labels."""
    from sentence_transformers import SentenceTransformer

    encoder = SentenceTransformer("sentence-transformers/all-MiniLM-L6-v2")
    train, test = (READERS[dataset](folder, part) for part in ("train", "test"))
    classes = sorted({name for _, name in train})
    tensors = []
    for examples in (train, test):
        tensors.append(torch.from_numpy(encoder.encode([text for text, _ in examples])))
        tensors.append(torch.tensor([classes.index(name) for _, name in examples]))
    return tuple(tensors)
