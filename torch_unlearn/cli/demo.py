"""Train on a core, erase two people, and compare with a fresh fit."""

import dataclasses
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
from torch_unlearn.core.ids import Id
from torch_unlearn.core.samplers.general_bbq import GeneralBBQ
from torch_unlearn.core.samplers.sampler import Uniform
from torch_unlearn.data.encoders import encode
from torch_unlearn.errors import UnlearningError, require
from torch_unlearn.files.tensors import state_digest
from torch_unlearn.ledger.sqlite import NAME
from torch_unlearn.lightning.callback import SelectiveSampling
from torch_unlearn.lightning.datamodule import UnlearningDataModule
from torch_unlearn.lightning.linear_probe import LinearProbe

_IMAGES_EACH = 10


@dataclass(frozen=True)
class Erased:
    """One person's request: how many of their images a model had used, and how long it took."""

    subject: Id
    removed: int
    milliseconds: float


@dataclass(frozen=True)
class Report:
    examples: int
    core: int
    subjects: int
    core_subjects: int
    accuracy: float
    accuracy_all_rows: float
    accuracy_uniform: float
    outside: Erased
    inside: Erased
    tensors: int
    identical: bool

    def __str__(self) -> str:
        verdict = f"all {self.tensors} tensors are bit-identical" if self.identical else "THE STATES DIFFER"
        return (
            f"Stored {self.core:,} of {self.examples:,} training images ({self.core / self.examples:.1%}), from "
            f"{self.core_subjects:,} of their {self.subjects:,} owners ({self.core_subjects / self.subjects:.1%}).\n\n"
            f"Test accuracy   GeneralBBQ core  {self.accuracy:.1%}\n"
            f"                uniform sample   {self.accuracy_uniform:.1%}\n"
            f"                all rows         {self.accuracy_all_rows:.1%}\n\n"
            f"Erased owner {self.outside.subject}, who is not in the core, in {self.outside.milliseconds:.1f} ms: "
            "nothing to retrain.\n"
            f"Erased owner {self.inside.subject}, with {self.inside.removed:,} image(s) in the core, in "
            f"{self.inside.milliseconds:.1f} ms: model and checkpoint updated.\n\n"
            f"Against a fresh fit that saw only the surviving core, {verdict}."
        )


def _fit(data: UnlearningDataModule, encoder: nn.Module | None, sampler: GeneralBBQ, progress: bool) -> LinearProbe:
    """Fit a probe in the folder of the DataModule's ledger."""
    model, folder = LinearProbe(encoder, num_classes=10), Path(str(data.sets.ledger)).parent
    quiet: dict[str, Any] = {"logger": False, "enable_model_summary": False, "enable_progress_bar": progress}
    accelerator = "cuda" if torch.cuda.is_available() else "cpu"
    callbacks: list[Any] = [SelectiveSampling(sampler)]
    Trainer(accelerator=accelerator, devices=1, callbacks=callbacks, default_root_dir=folder, **quiet).fit(model, data)
    return model


def _accuracies(model: LinearProbe, train: Any, test: Any, owners: list[Id], uniform: Uniform) -> list[float]:
    """Those of the model, of a head on all rows, and of one on a uniform sample."""

    def embed(dataset: Any) -> list[Tensor]:
        batches = [(encode(model.encoder, inputs, model.device), labels) for inputs, labels in DataLoader(dataset, 64)]
        return [torch.cat(column) for column in zip(*batches, strict=True)]

    # The two rivals need the features of every image, which the library itself has already dropped.
    (rows, row_labels), (features, labels) = embed(train), embed(test)
    rivals = (CoreSetClassifier(sampler, 10).fit(rows, row_labels, None, owners) for sampler in (Uniform(1.0), uniform))
    return [float((head(features).argmax(1) == labels).float().mean()) for head in (model.head, *rivals)]


def _erase(data: UnlearningDataModule, subject: Id) -> Erased:
    start = time.perf_counter()
    receipt = data.unlearn(subjects=[subject])
    return Erased(subject, len(receipt.removed), (time.perf_counter() - start) * 1000)


def walk_through(
    train: Any,
    test: Any,
    owners: list[Id],
    sampler: GeneralBBQ,
    encoder: nn.Module | None = None,
    progress: bool = True,
) -> Report:
    """The whole story, for any ten-class datasets of (tensor, label) rows."""
    with tempfile.TemporaryDirectory() as folder:
        data = UnlearningDataModule(train, subjects=owners, ledger=_ledger_in(Path(folder, "run")))
        model = _fit(data, encoder, sampler, progress)
        size, stored, settings = len(data.queried_ids), data.queried_subjects, model.head.settings
        accuracies = _accuracies(model, train, test, owners, Uniform(size, subjects=settings.get("subjects")))

        if not (unused := sorted(set(owners).difference(stored), key=str)):
            raise UnlearningError("Everyone is in the core, so there is no free request to show. Lower the budget.")
        outside, inside = _erase(data, unused[0]), _erase(data, stored[0])

        counts = {name: settings[name] for name in ("budget", "subjects", "confidence") if name in settings}
        left = data.queried_indices
        survivors = UnlearningDataModule(
            Subset(train, left),
            ids=left,
            subjects=[owners[index] for index in left],
            ledger=_ledger_in(Path(folder, "fresh")),
        )
        fresh = _fit(survivors, encoder, dataclasses.replace(sampler, **counts), False).state_dict()
    accuracy, all_rows, uniform = accuracies
    identical = state_digest(fresh) == state_digest(model.state_dict())
    sizes = len(train), size, len(set(owners)), len(stored)
    return Report(*sizes, accuracy, all_rows, uniform, outside, inside, len(fresh), identical)


def quiet_lightning() -> None:
    """Keep Lightning's tips out of a short report."""
    logging.getLogger("lightning.pytorch").setLevel(logging.ERROR)
    warnings.filterwarnings("ignore", module="lightning")


def _ledger_in(folder: Path) -> Path:
    folder.mkdir()
    return folder / NAME


def run_demo() -> Report:
    """The story on scikit-learn's digits. They come without their writers, so every ten get an owner's number."""
    pixels, digits = require("sklearn.datasets", "demo").load_digits(return_X_y=True)
    quiet_lightning()
    images = TensorDataset(torch.tensor(pixels, dtype=torch.float32).view(-1, 1, 8, 8) / 16, torch.tensor(digits))
    train, test = torch.utils.data.random_split(images, [0.75, 0.25], torch.Generator().manual_seed(0))
    owners: list[Id] = [index // _IMAGES_EACH for index in range(len(train))]
    return walk_through(train, test, owners, GeneralBBQ(budget=0.1, subjects=0.3), progress=False)
