"""A network's checkpoint, save and retraining, beside plain Lightning on the same rows."""

import tempfile
from collections.abc import Callable
from pathlib import Path
from statistics import median

from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from recipes.benchmarks.networks import BATCH, EPOCHS, small_cnn
from recipes.benchmarks.shared import ENCODERS, Data, Split, header, quiet_trainer, row, seconds
from torch_unlearn import ImageClassifier, SelectiveSampling, Uniform, UnlearningDataModule

ROUNDS, SAVES = 3, 15


def compare(name: str, make: Callable[[], ImageClassifier], rows: TensorDataset, epochs: int) -> None:
    with tempfile.TemporaryDirectory() as first, tempfile.TemporaryDirectory() as second:
        ours = quiet_trainer(first, max_epochs=epochs, callbacks=[SelectiveSampling(Uniform(1.0), nn.Flatten())])
        ours.fit(make(), data := UnlearningDataModule(rows, batch_size=BATCH))
        fits = []
        for number in range(ROUNDS):
            plain = quiet_trainer(Path(second, str(number)), max_epochs=epochs)
            loader = DataLoader(rows, batch_size=BATCH, shuffle=True)
            fits.append((seconds(data.unlearn, [number]), seconds(plain.fit, make(), loader)))
        paths = Path(first, "model.ckpt"), Path(second, "model.ckpt")
        saves = [
            [seconds(trainer.save_checkpoint, path) for trainer, path in zip((ours, plain), paths, strict=True)]
            for _ in range(SAVES)
        ]
        sizes = [[path.stat().st_size for path in paths]]
    cells = [
        f"{median(own / other for own, other in pairs):.2f} × {median(other for _, other in pairs) * scale:.3g} {unit}"
        for pairs, scale, unit in ((sizes, 1e-6, "MB"), (saves, 1000, "ms"), (fits, 1, "s"))
    ]
    row(name, *cells)


def _frozen(split: Split) -> ImageClassifier:
    return small_cnn(split, 0, {}, ENCODERS["ResNet-18"]().requires_grad_(False))


def run(data: Data) -> None:
    split = data.images("Fashion-MNIST")
    header("network", "checkpoint", "save", "retraining")
    compare("frozen ResNet-18", lambda: _frozen(split), TensorDataset(split[0][:2000], split[1][:2000]), 2)
    compare("small CNN", lambda: small_cnn(split, 0, {}), TensorDataset(split[0][:15_000], split[1][:15_000]), EPOCHS)
