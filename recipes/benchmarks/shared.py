"""The benchmarks' data, clocks and tables."""

import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from lightning.pytorch import Trainer
from PIL.Image import Image
from sklearn.datasets import load_digits
from torch import Tensor, nn
from torch.nn.functional import normalize

from recipes.benchmarks.texts import READERS, read_texts
from recipes.writers import read_writers
from torch_unlearn import PretrainedEncoder, TextEncoder, vision_dataset
from torch_unlearn.data.encoders import BuiltinEncoder, encode
from torch_unlearn.data.pixels import image_tensor

# Training inputs and labels, then test inputs and labels.
Split = tuple[Tensor, Tensor, Tensor, Tensor]


RESNET, MINILM = "timm/resnet18.a1_in1k", "sentence-transformers/all-MiniLM-L6-v2"
ENCODERS = {
    "ResNet-18": lambda: PretrainedEncoder(RESNET, size=64),
    "ResNet-18, last layer": lambda: PretrainedEncoder(RESNET, size=64, layers="last"),
    "ResNet-18, 96 pixels, mirrored": lambda: PretrainedEncoder(RESNET, size=96, mirror=True),
    "built-in": BuiltinEncoder,
    "MiniLM": lambda: TextEncoder(MINILM),
    "MiniLM, last layer": lambda: TextEncoder(MINILM, layers="last"),
}


class Carrying(nn.Module):
    """Passes cached features through, and gives the checkpoint the bulk of the ResNet-18 behind them."""

    def __init__(self) -> None:
        super().__init__()
        self.network = PretrainedEncoder("torchvision/resnet18", pretrained=False)

    def forward(self, features: Tensor) -> Tensor:
        return features


@dataclass
class Data:
    roots: dict[str, str]
    cache: Path
    writers: Path = Path("datasets")
    texts: Path = Path("datasets")

    def _cached(self, name: str, compute: Callable[[], Split]) -> Split:
        path = self.cache / f"{name}.pt"
        if not path.exists():
            self.cache.mkdir(parents=True, exist_ok=True)
            torch.save(compute(), path)
        return torch.load(path, weights_only=True)

    def images(self, dataset: str) -> Split:
        def read(train: bool) -> tuple[Tensor, Tensor]:
            if dataset == "digits":
                pixels, digits = (part[:1300] if train else part[1300:] for part in load_digits(return_X_y=True))
                return torch.tensor(pixels).float().view(-1, 1, 8, 8) / 16, torch.tensor(digits)
            if dataset == "a sixth of MNIST":
                images, digits = self.images("writers")[0 if train else 2 :][:2]
                return images[:: 6 if train else 2].clone(), digits[:: 6 if train else 2].clone()
            if dataset == "writers":
                pixels, digits, _ = read_writers(self.writers, "train" if train else "test")
                return torch.tensor(pixels)[:, None] / 255, torch.tensor(digits).long()
            rows = vision_dataset(dataset, self.roots[dataset], train)
            images, labels = zip(*(rows[index] for index in range(len(rows))), strict=True)
            return torch.stack([image_tensor(x) if isinstance(x, Image) else x for x in images]), torch.tensor(labels)

        return self._cached(dataset, lambda: (*read(True), *read(False)))

    def features(self, dataset: str, encoder_name: str) -> Split:
        def compute() -> Split:
            is_text, encoder = dataset in READERS, ENCODERS[encoder_name]()
            inputs, labels, tests, truth = read_texts(dataset, self.texts) if is_text else self.images(dataset)
            encoder.to(device := torch.device("cuda" if torch.cuda.is_available() else "cpu"))
            train, test = (
                torch.cat([encode(encoder, batch, device).cpu() for batch in ([part] if is_text else part.split(32))])
                for part in (inputs, tests)
            )
            return train, labels, test, truth

        return self._cached(f"{dataset} {encoder_name}", compute)

    def last_layers(self) -> dict[str, Split]:
        return {name: self.features(name, "ResNet-18, last layer") for name in self.roots}


def unit_length(split: Split) -> Split:
    return normalize(split[0]), split[1], normalize(split[2]), split[3]


def seconds(work: Callable[..., Any], *arguments: Any) -> float:
    start = time.perf_counter()
    work(*arguments)
    return time.perf_counter() - start


def percent(predicted: Any, labels: Tensor) -> float:
    return 100 * float((torch.as_tensor(predicted) == labels).double().mean())


def duration(value: float) -> str:
    return f"{value:.3g} s" if value >= 0.9995 else f"{value * 1000:.3g} ms"


def row(*cells: object) -> None:
    print(
        "| " + " | ".join(f"{cell:.2f}" if isinstance(cell, float) else str(cell) for cell in cells) + " |", flush=True
    )


def header(*names: str) -> None:
    print()
    row(*names)
    row(*["---"] * len(names))


def quiet_trainer(folder: str | Path, **options: Any) -> Trainer:
    quiet = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False, "max_epochs": 1}
    return Trainer(default_root_dir=folder, **{"accelerator": "cpu"} | quiet | options)
