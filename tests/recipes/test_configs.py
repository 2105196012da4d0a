"""Every config and recipe on small data. Pretrained networks get random weights, as tests download nothing."""

import functools
import json
import runpy
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from torch.utils.data import TensorDataset

from recipes.benchmarks import accuracy, costs, networks, retraining, scale, shared
from tests import helpers as h
from torch_unlearn.cli.main import main
from torch_unlearn.data import pretrained


@pytest.fixture(autouse=True)
def small_data(monkeypatch):
    for loader in ("_from_timm", "_from_torchvision"):
        real = getattr(pretrained, loader)
        monkeypatch.setattr(pretrained, loader, functools.partial(untrained, real))
    h.photos("photos", each=5)
    Path("datasets").mkdir()
    for split, count in (("train", 60), ("t10k", 20)):
        labels = np.arange(count, dtype=np.uint8) % 10
        pixels = np.random.default_rng(count).integers(0, 60, (count, 10, 10), dtype=np.uint8)
        pixels[np.arange(count), labels] = 255
        for part, values in (("images-idx3", pixels), ("labels-idx1", labels)):
            head = bytes([0, 0, 8, values.ndim]) + np.array(values.shape, ">u4").tobytes()
            Path(f"datasets/{split}-{part}-ubyte").write_bytes(head + values.tobytes())
    yield
    torch.use_deterministic_algorithms(False)


def untrained(load, *arguments):
    with torch.random.fork_rng():
        torch.manual_seed(0)
        return load(*arguments[:-1], False)


# A config that reads a recipe is tested with that recipe.
@pytest.mark.parametrize(
    "config",
    sorted(path.name for path in (h.REPO / "configs").iterdir() if "class_path: recipes." not in path.read_text()),
)
def test_a_config_fits_forgets_reselects_and_verifies(config, capsys):
    def run(*arguments):
        capsys.readouterr()
        assert main([*arguments, "--json"]) == 0
        return json.loads(capsys.readouterr().out)

    options = ["--trainer.accelerator=cpu", "--trainer.max_epochs=1", "--trainer.callbacks.sampler.budget=0.5"]
    request = ["--indices", *map(str, range(10))]
    if config == "image_folder.yaml":
        rows = [f"{path.relative_to('photos')},{path.stem}" for path in Path("photos").rglob("*.png")]
        Path("owners.csv").write_text("\n".join(["file,subject", *rows]))
        options += ["--data.train_dataset.subjects=owners.csv", "--model.encoder.size=32"]
        request = ["--subjects", "0", "1", "2"]
    assert f"fit --config configs/{config}" in (h.REPO / "configs" / config).read_text().splitlines()[0]
    fitted = run("fit", "--config", str(h.REPO / "configs" / config), *options)
    assert fitted["core"] == (fitted["examples"] + 1) // 2
    target = [fitted["checkpoint"], "--config", fitted["config"]]
    receipt = run("forget", *target, *request)
    assert receipt["retrained"] and receipt["done"] and not receipt["unverified"] and run("verify", *target)["verified"]
    assert fitted["checkpoint"] in [
        str(Path(path).relative_to(Path.cwd())) for path in run("reselect", *target)["changed"]
    ]
    assert run("verify", *target)["verified"]


def test_a_bad_config_is_refused(capsys):
    Path("bad.yaml").write_text("model: [")
    assert main(["fit", "--config", "bad.yaml"]) == 2
    assert main(["fit", "--config", str(h.REPO / "configs/image_folder.yaml"), "--data.train_dataset.root=none"]) == 2
    assert "none is not a folder" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("recipe", "verdict"),
    [
        ("fashion_mnist.py --budget 0.5", "bit-identical"),
        ("train_cnn.py --epochs 1", "surviving core: True"),
        ("train_cnn.py --epochs 1 --folder photos --budget 0.6 --backbone timm/resnet10t", "surviving core: True"),
    ],
)
def test_a_recipe_ends_in_a_real_comparison(recipe, verdict, monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", recipe.split())
    try:
        runpy.run_path(str(h.REPO / "recipes" / sys.argv[0]))
    except SystemExit as stop:
        assert not stop.code
    assert verdict in capsys.readouterr().out


def test_the_benchmarks_run(monkeypatch, capsys):
    split = (*h.blobs(600), *h.blobs(90, 1))
    monkeypatch.setattr(accuracy, "RandomFeatures", functools.partial(accuracy.RandomFeatures, 16))
    accuracy.report("blobs", split, split, 300, seeds=1)
    monkeypatch.setattr(costs.subprocess, "run", lambda *_, **__: None)
    costs.run(split)
    for name, value in {"SHARDS": (2,), "EPOCHS": 3, "SLICES": 2, "PEOPLE": 20, "REQUESTS": 1}.items():
        monkeypatch.setattr(networks, name, value)
    monkeypatch.setattr(networks, "Carrying", torch.nn.Identity)
    monkeypatch.setitem(shared.ENCODERS, "ResNet-18", shared.BuiltinEncoder)
    networks.run_sisa(data := shared.Data({"Fashion-MNIST": "datasets"}, Path("cache")), seeds=1)
    images = data.images("Fashion-MNIST")
    retraining.compare("tiny", lambda: networks.small_cnn(images, 0, {}), TensorDataset(*images[:2]), 1)
    scale._pool(3000, 8, 3)
    output = capsys.readouterr().out
    assert all(name in output for name in ("| blobs | ", "DataModule", "SISA, 2 shards", "subjects=0.15", "| tiny | "))
