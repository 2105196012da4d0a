"""The recipes and configs for text and other targets, on small data."""

import json
import runpy
import sys
from pathlib import Path

import pytest

from recipes.banking77 import MINILM
from tests import helpers as h
from tests.targets import kit
from torch_unlearn.cli.main import main


@pytest.fixture(autouse=True)
def small_data():
    for name in ("banking77", "goemotions"):
        Path("datasets", name).mkdir(parents=True)
    for seed, part in enumerate(("train", "test")):
        rows = kit.texts(40, seed)
        lines = ["text,category", *(f"{text},intent {label}" for text, label in rows)]
        Path(f"datasets/banking77/{part}.csv").write_text("\n".join(lines))
        lines = [f"{text}\t{label},{3 + n % 25}\t{part}{n}" for n, (text, label) in enumerate(rows)]
        Path(f"datasets/goemotions/{part}.tsv").write_text("\n".join(lines))


@pytest.mark.parametrize(
    "recipe",
    [
        "banking77.py --model {}",
        "banking77.py --model {} --fine-tune --epochs 1",
        "goemotions.py --model {}",
        "segmentation.py --budget 0.02 --epochs 1",
        "segmentation.py --budget 0.02 --epochs 1 --by-digit",
    ],
)
def test_a_recipe_ends_in_a_request_and_a_verification(recipe, tiny_bert, monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", [word.format(tiny_bert) for word in recipe.split()])
    with pytest.raises(SystemExit) as end:
        runpy.run_path(str(h.REPO / "recipes" / sys.argv[0]), run_name="__main__")
    assert not end.value.code and "surviving core: True" in capsys.readouterr().out


@pytest.mark.parametrize("config", ["banking77", "banking77_fine_tuned", "goemotions", "segmentation"])
def test_a_config_fits_forgets_and_verifies(config, tiny_bert, capsys):
    def run(*arguments):
        capsys.readouterr()
        assert main([*arguments, "--json"]) == 0
        return json.loads(capsys.readouterr().out)

    text = (h.REPO / f"configs/{config}.yaml").read_text()
    assert text.startswith(f"# torch-unlearn fit --config configs/{config}.yaml")
    Path("small.yaml").write_text(text.replace(MINILM, tiny_bert))
    fitted = run("fit", "--config", "small.yaml", "--trainer.accelerator=cpu", "--trainer.max_epochs=1")
    target = [fitted["checkpoint"], "--config", fitted["config"]]
    receipt = run("forget", *target, "--indices", *map(str, range(20)))
    assert receipt["retrained"] and receipt["done"] and run("verify", *target)["verified"]
