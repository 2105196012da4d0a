"""A default fit of a probe on a folder of JPEGs, beside a plain timm loop.

python -m recipes.benchmarks.photos --cifar IMAGE_FOLDER --count 200

The photos are CIFAR-10 images, scaled up to 3 megapixels and given fine grain, so that the files are as large as a
camera's. Both sides get a network that is built already, and are timed from the folder's name to a fitted head.
"""

import argparse
import statistics
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import timm
import torch
import torchvision
from PIL import Image, ImageChops
from sklearn.linear_model import RidgeClassifier
from torch import Tensor, nn
from torch.utils.data import DataLoader
from torchvision import transforms

from recipes.benchmarks.shared import duration, header, percent, quiet_trainer, row
from torch_unlearn import ImageFolder, LinearProbe, PretrainedEncoder, SelectiveSampling, UnlearningDataModule
from torch_unlearn.cli.demo import quiet_lightning
from torch_unlearn.data.encoders import BuiltinEncoder

NETWORK = "resnet18.a1_in1k"
PHOTO, QUALITY, GRAIN = (2016, 1512), 90, 6
PLAIN_BATCH = 32
PENALTIES = (0.1, 0.3, 1, 3, 10)

# It takes a folder of test photos, and gives the accuracy on them.
Tester = Callable[[Path], float]


def make_photos(cifar: Path, folder: Path, count: int, is_large: bool) -> Path:
    """A folder with the first images of each class, as they are or as photos."""
    classes = sorted(path for path in cifar.iterdir() if path.is_dir())
    paths = [path for parent in classes for path in sorted(parent.iterdir())[: count // len(classes)]]
    noise = np.random.default_rng(0).normal(128, GRAIN, PHOTO[::-1])
    grain = Image.fromarray(noise.astype(np.uint8)).convert("RGB")

    def write(path: Path) -> None:
        target = folder / path.parent.name / path.name
        if target.exists():
            return
        target.parent.mkdir(parents=True, exist_ok=True)
        if is_large:
            smooth = Image.open(path).resize(PHOTO, Image.Resampling.BICUBIC)
            ImageChops.add(smooth, grain, offset=-128).save(target, quality=QUALITY)
        else:
            target.write_bytes(path.read_bytes())

    with ThreadPoolExecutor(torch.get_num_threads()) as pool:
        list(pool.map(write, paths))
    return folder


def plain_features(network: nn.Module, transform: Any, folder: Path, workers: int) -> tuple[Tensor, Tensor]:
    loader = DataLoader(torchvision.datasets.ImageFolder(folder, transform), PLAIN_BATCH, num_workers=workers)
    with torch.inference_mode():
        features, labels = zip(*((network(images), labels) for images, labels in loader), strict=True)
    return nn.functional.normalize(torch.cat(features)), torch.cat(labels)


def fit_plainly(network: nn.Module, transform: Any, workers: int, folder: Path) -> Tester:
    features, labels = plain_features(network, transform, folder, workers)
    RidgeClassifier().fit(features, labels)

    def test(test_folder: Path) -> float:
        tests, answers = plain_features(network, transform, test_folder, workers)
        heads = (RidgeClassifier(penalty).fit(features, labels) for penalty in PENALTIES)
        return max(percent(head.predict(tests), answers) for head in heads)

    return test


def fit_probe(encoder: nn.Module, folder: Path) -> Tester:
    run = tempfile.TemporaryDirectory()
    model, trainer = LinearProbe(encoder), quiet_trainer(run.name, callbacks=[SelectiveSampling()])
    trainer.fit(model, UnlearningDataModule(ImageFolder(folder), ledger=Path(run.name, "unlearning.sqlite")))

    def test(test_folder: Path) -> float:
        data = UnlearningDataModule(ImageFolder(folder), None, ImageFolder(test_folder))
        return 100 * quiet_trainer(run.name).test(model, data, verbose=False)[0]["test_acc"]

    return test


def methods(encoder: str, workers: list[int]) -> dict[str, Callable[[Path], Tester]]:
    """The plain loop with each number of workers, and the library."""
    if encoder == "built-in":
        ours = network = BuiltinEncoder()
        transform = transforms.Compose([transforms.Resize((32, 32)), transforms.ToTensor()])
    else:
        ours, network = PretrainedEncoder(f"timm/{NETWORK}"), timm.create_model(NETWORK, True, num_classes=0).eval()
        transform = timm.data.create_transform(**timm.data.resolve_model_data_config(network))
    plain = {f"plain, {count} workers": partial(fit_plainly, network, transform, count) for count in workers}
    return plain | {"library": partial(fit_probe, ours)}


def run(options: argparse.Namespace) -> None:
    kind = "small" if options.small else "photos"
    train, test = (
        make_photos(options.cifar / split, options.cache / f"{kind}-{split}-{count}", count, not options.small)
        for split, count in (("train", options.count), ("test", options.test))
    )
    fits = methods(options.encoder, options.workers)
    # The first fit of a process also pays for imports and for choosing kernels.
    warm_up = make_photos(options.cifar / "train", options.cache / "small-train-20", 20, is_large=False)
    for fit in fits.values():
        fit(warm_up)
    times: dict[str, list[float]] = {name: [] for name in fits}
    testers = {}
    for _ in range(options.rounds):
        for name, fit in fits.items():
            start = time.perf_counter()
            tester = fit(train)
            times[name].append(time.perf_counter() - start)
            testers[name] = tester
            print(f"{name}: {duration(times[name][-1])}", flush=True)

    size = statistics.mean(path.stat().st_size for path in train.glob("*/*"))
    print(f"{options.count:,} files of {size / 1000:,.0f} kB, {options.encoder}, {torch.get_num_threads()} threads")
    header("method", "median", "times the library's")
    medians = {name: statistics.median(values) for name, values in times.items()}
    for name, median in medians.items():
        row(name, duration(median), median / medians["library"])
    if options.test:
        header("method", f"accuracy on {options.test:,}")
        # The number of workers changes no feature, so one plain loop stands for all.
        for name in list(fits)[-2:]:
            row(name, testers[name](test))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--cifar", type=Path, required=True, help="CIFAR-10 as image folders named train and test")
    parser.add_argument("--count", type=int, default=200, help="how many photos to fit on")
    parser.add_argument("--test", type=int, default=500, help="how many to test on")
    parser.add_argument("--small", action="store_true", help="keep the images at 32 pixels")
    parser.add_argument("--encoder", choices=["ResNet-18", "built-in"], default="ResNet-18")
    parser.add_argument("--workers", type=int, nargs="*", default=[0, 1, 2], help="the plain loop's, each in turn")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--cache", type=Path, default=Path("datasets/photos"), help="where the photos are kept")
    quiet_lightning()
    run(parser.parse_args())
