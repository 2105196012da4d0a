"""The benchmarks' data, clocks and tables."""

import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from lightning.pytorch import Trainer
from PIL.Image import Image
from torch import Tensor, nn
from torch.nn.functional import interpolate, normalize
from torchvision.transforms.functional import normalize as standardize

from recipes.benchmarks.texts import embed_texts
from recipes.writers import read_writers
from torch_unlearn import PretrainedEncoder, vision_dataset
from torch_unlearn.data.encoders import BuiltinEncoder, encode
from torch_unlearn.data.pixels import image_tensor

# Training inputs and labels, then test inputs and labels.
Split = tuple[Tensor, Tensor, Tensor, Tensor]


class Dinov2(nn.Module):
    """The class token of DINOv2-small (Oquab et al., 2023) at 224 pixels. This needs `pip install transformers`."""

    def __init__(self) -> None:
        super().__init__()
        from transformers import AutoModel

        self.network = AutoModel.from_pretrained("facebook/dinov2-small", dtype=torch.float32)

    def forward(self, images: Tensor) -> Tensor:
        large = interpolate(images, 224, mode="bicubic").clamp(0, 1)
        return self.network(standardize(large, [0.485, 0.456, 0.406], [0.229, 0.224, 0.225])).pooler_output


ENCODERS = {
    "ResNet-18": lambda: PretrainedEncoder("timm/resnet18.a1_in1k", size=64),
    "built-in": BuiltinEncoder,
    "DINOv2-small": Dinov2,
}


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
            if dataset == "writers":
                pixels, digits, _ = read_writers(self.writers, "train" if train else "test")
                return torch.tensor(pixels)[:, None] / 255, torch.tensor(digits).long()
            rows = vision_dataset(dataset, self.roots[dataset], train)
            images, labels = zip(*(rows[index] for index in range(len(rows))), strict=True)
            return torch.stack([image_tensor(x) if isinstance(x, Image) else x for x in images]), torch.tensor(labels)

        return self._cached(dataset, lambda: (*read(True), *read(False)))

    def features(self, dataset: str, encoder_name: str) -> Split:
        def compute() -> Split:
            encoder, (images, labels, test_images, test_labels) = ENCODERS[encoder_name](), self.images(dataset)
            device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
            encoder.to(device)
            train, test = (
                torch.cat([encode(encoder, batch, device).cpu() for batch in part.split(64)])
                for part in (images, test_images)
            )
            return train, labels, test, test_labels

        return self._cached(f"{dataset} {encoder_name}", compute)

    def text_features(self, dataset: str) -> Split:
        return self._cached(f"{dataset} MiniLM", lambda: embed_texts(dataset, self.texts))

    def all_features(self, *encoders: str) -> dict[str, Split]:
        return {
            f"{name}, {e}": self.features(name, e) for e in encoders or ("ResNet-18", "built-in") for name in self.roots
        }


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
