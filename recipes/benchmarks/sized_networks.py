"""Networks on the core that sizes itself: a small CNN from scratch, and a pretrained ResNet-18 that is fine-tuned."""

import tempfile
import time
from dataclasses import dataclass
from functools import partial
from statistics import mean
from typing import Any

import torch
from lightning.pytorch import Callback
from torch import nn
from torch.utils.data import TensorDataset

from recipes.benchmarks import networks, people_networks
from recipes.benchmarks.people_data import Run, in_turn, workers
from recipes.benchmarks.shared import ENCODERS, Data, duration, header, quiet_trainer, row
from torch_unlearn import GeneralBBQ, ImageClassifier, SelectiveSampling, Uniform, UnlearningDataModule

FINE_TUNING = {"lr": 1e-3, "flip": True}


class _Clock(Callback):
    """Times the training, without the selection."""

    def on_train_start(self, *_: Any) -> None:
        self.start = time.perf_counter()

    def on_train_end(self, *_: Any) -> None:
        self.seconds = time.perf_counter() - self.start


@dataclass(frozen=True)
class Setting:
    """One row of a table. A `budget` of 1.0 is all rows, and None is the default."""

    dataset: str
    budget: float | None
    epochs: int
    recipe: networks.Recipe
    kind: type = GeneralBBQ
    confidence: float | None = None

    def __str__(self) -> str:
        names = {None: "self-sized", 1.0: "all rows"}
        core = names.get(self.budget) or f"{self.kind.__name__} {self.budget:.0%}"
        core += f" at {self.confidence}" if self.confidence else ""
        return f"{self.dataset}, {core}, {self.epochs} epochs"

    def sampler(self, seed: int) -> Any:
        return self.kind(self.budget, seed) if self.budget else GeneralBBQ(seed=seed, confidence=self.confidence)

    def measure(self, data: Data, seed: int) -> tuple[float, float, float]:
        """The accuracy, the core's share and the seconds of training. CIFAR-10 is fine-tuned, on a GPU if any."""
        images, labels, *test = data.images(self.dataset)
        is_pretrained = self.dataset == "CIFAR-10"
        torch.manual_seed(seed)
        backbone, encoder = (ENCODERS["ResNet-18"]() if is_pretrained else None for _ in range(2))
        model = ImageClassifier(10, backbone, images.shape[1], **self.recipe)
        if self.budget == 1.0 or self.kind is Uniform:
            # The features play no part, so cheap ones will do.
            encoder = nn.AdaptiveAvgPool2d(2)
        sets = {"train_dataset": TensorDataset(images, labels), "test_dataset": TensorDataset(*test)}
        module, clock = UnlearningDataModule(**sets, batch_size=networks.BATCH), _Clock()
        options = {"accelerator": "auto" if is_pretrained else "cpu", "devices": 1, "enable_checkpointing": False}
        with tempfile.TemporaryDirectory() as folder:
            callbacks = [SelectiveSampling(self.sampler(seed), encoder), clock]
            trainer = quiet_trainer(folder, max_epochs=self.epochs, callbacks=callbacks, **options)
            trainer.fit(model, module)
            accuracy = trainer.test(model, module, verbose=False)[0]["test_acc"]
        return 100 * accuracy, len(module.queried_ids) / len(labels), clock.seconds


FROM_SCRATCH = [
    Setting("Fashion-MNIST", 1.0, networks.EPOCHS, {}),
    Setting("Fashion-MNIST", None, networks.EPOCHS, networks.DECAY),
    Setting("Fashion-MNIST", None, networks.EPOCHS, networks.DECAY, confidence=0.85),
    Setting("writers", 1.0, 4, people_networks.SHIFTED),
    Setting("writers", None, 10, people_networks.BRISK),
    Setting("writers", None, 10, people_networks.BRISK, confidence=0.85),
]
FINE_TUNED = [Setting("CIFAR-10", budget, 3, FINE_TUNING) for budget in (1.0, None)]
FINE_TUNED += [Setting("CIFAR-10", None, epochs, FINE_TUNING, confidence=0.85) for epochs in (3, 4)]
ON_30_PERCENT = [Setting("CIFAR-10", 0.3, 3, FINE_TUNING, kind) for kind in (Uniform, GeneralBBQ)]


def report(settings: list[Setting], data: Data, seeds: int, run_jobs: Run) -> None:
    for setting in settings:
        # The cache is filled here, before several processes ask for it.
        data.images(setting.dataset)
    results = run_jobs([partial(setting.measure, data, seed) for setting in settings for seed in range(seeds)])
    header("network", "accuracy", "by seed", "share", "training")
    for number, setting in enumerate(settings):
        accuracies, shares, times = zip(*results[number * seeds : (number + 1) * seeds], strict=True)
        each = ", ".join(f"{accuracy:.2f}" for accuracy in accuracies)
        row(setting, mean(accuracies), each, f"{mean(shares):.1%}", duration(mean(times)))


def run(data: Data, seeds: int) -> None:
    with workers() as run_jobs:
        report(FROM_SCRATCH, data, seeds, run_jobs)


def run_fine_tuning(data: Data, seeds: int) -> None:
    report(FINE_TUNED, data, 1, in_turn)
    report(ON_30_PERCENT, data, seeds, in_turn)
