"""Train on a core, erase two examples, and compare with a fresh fit."""

import logging
import tempfile
import time
import warnings
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from lightning.pytorch import Trainer
from torch import Tensor, nn
from torch.utils.data import DataLoader, Subset, TensorDataset

from torch_unlearn.core.classifier import CoreSetClassifier
from torch_unlearn.core.samplers import GeneralBBQ, Uniform
from torch_unlearn.data.encoders import encode
from torch_unlearn.errors import require
from torch_unlearn.lightning.callback import SelectiveSampling
from torch_unlearn.lightning.datamodule import UnlearningDataModule
from torch_unlearn.lightning.probe import LinearProbe
from torch_unlearn.store.tensors import state_digest


@dataclass(frozen=True)
class Report:
    examples: int
    core: int
    accuracy: float
    accuracy_all_rows: float
    accuracy_uniform: float
    free_id: int
    free_ms: float
    core_id: int
    core_ms: float
    tensors: int
    identical: bool

    def __str__(self) -> str:
        verdict = f"all {self.tensors} tensors are bit-identical" if self.identical else "THE STATES DIFFER"
        return (
            f"Stored {self.core:,} of {self.examples:,} training images ({self.core / self.examples:.1%}).\n\n"
            f"Test accuracy   GeneralBBQ core  {self.accuracy:.1%}\n"
            f"                uniform sample   {self.accuracy_uniform:.1%}\n"
            f"                all rows         {self.accuracy_all_rows:.1%}\n\n"
            f"Erased image {self.free_id}, outside the core, in {self.free_ms:.1f} ms: nothing to retrain.\n"
            f"Erased image {self.core_id}, inside the core, in {self.core_ms:.1f} ms: model and checkpoint mended.\n\n"
            f"Against a fresh fit that saw only the surviving core, {verdict}."
        )


def _fit(
    data: UnlearningDataModule, encoder: nn.Module | None, budget: float, folder: Path, progress: bool
) -> LinearProbe:
    data.ledger = folder / "unlearning.sqlite"
    model = LinearProbe(encoder, num_classes=10)
    callback = SelectiveSampling(GeneralBBQ(budget))
    quiet: dict[str, Any] = {"logger": False, "enable_model_summary": False, "enable_progress_bar": progress}
    accelerator = "cuda" if torch.cuda.is_available() else "cpu"
    Trainer(accelerator=accelerator, devices=1, callbacks=[callback], default_root_dir=folder, **quiet).fit(model, data)
    return model


def walk_through(train: Any, test: Any, encoder: nn.Module | None, budget: float, progress: bool) -> Report:
    """The whole story, for any ten-class datasets of (tensor, label) rows."""
    with tempfile.TemporaryDirectory() as folder:
        data = UnlearningDataModule(train)
        model = _fit(data, encoder, budget, Path(folder, "run"), progress)
        size = len(data.queried_ids)

        def embed(dataset: Any) -> list[Tensor]:
            batches = [
                (encode(model.encoder, inputs, model.device), labels) for inputs, labels in DataLoader(dataset, 64)
            ]
            return [torch.cat(column) for column in zip(*batches, strict=True)]

        # The two rivals need the features of every image, which the library itself has already dropped.
        pool, (features, labels) = embed(train), embed(test)
        heads = [model.head, *(CoreSetClassifier(Uniform(count), 10).fit(*pool) for count in (len(train), size))]
        accuracy, all_rows, uniform = (float((head(features).argmax(1) == labels).float().mean()) for head in heads)

        def erase(index: int) -> float:
            start = time.perf_counter()
            data.unlearn([index])
            return (time.perf_counter() - start) * 1000

        outside, inside = min(set(range(len(train))) - set(data.queried_indices)), data.queried_indices[0]
        free_ms, core_ms = erase(outside), erase(inside)

        survivors = UnlearningDataModule(Subset(train, data.queried_indices), ids=data.queried_ids)
        fresh = _fit(survivors, encoder, size, Path(folder, "fresh"), False).state_dict()
    identical = state_digest(fresh) == state_digest(model.state_dict())
    return Report(
        len(train), size, accuracy, all_rows, uniform, outside, free_ms, inside, core_ms, len(fresh), identical
    )


def quiet_lightning() -> None:
    """Keep Lightning's tips out of a short report."""
    logging.getLogger("lightning.pytorch").setLevel(logging.ERROR)
    warnings.filterwarnings("ignore", module="lightning")


def run_demo() -> Report:
    pixels, digits = require("sklearn.datasets", "demo").load_digits(return_X_y=True)
    quiet_lightning()
    images = TensorDataset(torch.tensor(pixels, dtype=torch.float32).view(-1, 1, 8, 8) / 16, torch.tensor(digits))
    train, test = torch.utils.data.random_split(images, [0.75, 0.25], torch.Generator().manual_seed(0))
    return walk_through(train, test, None, 0.1, progress=False)
