"""The recipe and the config of a converted project, on small data."""

import json
import runpy
import sys
from pathlib import Path

import numpy as np
import pytest

from tests import helpers as h
from torch_unlearn.cli.main import main

FIT = ["fit", "--config", str(h.REPO / "configs/existing_project.yaml"), "--data.own.root=writers.npz"]


@pytest.fixture(autouse=True)
def _writers():
    arrays = {}
    for part, count, first in (("train", 200, 0), ("test", 20, 100)):
        images = np.random.default_rng(count).integers(0, 255, (count, 28, 28), dtype=np.uint8)
        numbers = np.arange(count)
        arrays |= {f"x_{part}": images, f"y_{part}": numbers % 10, f"writer_{part}": first + numbers // 10}
    np.savez("writers.npz", **arrays)


def test_the_recipe_erases_a_writer_and_verifies(monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", ["existing_project.py", "--root", "writers.npz", "--epochs", "1"])
    with pytest.raises(SystemExit) as end:
        runpy.run_path(str(h.REPO / "recipes/existing_project.py"), run_name="__main__")
    assert not end.value.code and "surviving core: True" in capsys.readouterr().out


def test_the_config_fits_forgets_and_verifies(capsys):
    def run(*arguments):
        capsys.readouterr()
        assert main([*arguments, "--json"]) == 0
        return json.loads(capsys.readouterr().out)

    fitted = run(*FIT, "--trainer.max_epochs=1")
    assert (fitted["examples"], fitted["subjects"], fitted["core_subjects"]) == (190, 20, 4)
    target = [fitted["checkpoint"], "--config", fitted["config"]]
    receipt = run("forget", *target, "--subjects", *map(str, range(17)))
    assert receipt["retrained"] and receipt["done"] and run("verify", *target)["verified"]


def test_names_that_could_not_be_redacted_from_the_config_are_refused(capsys):
    assert main([*FIT, f"--data.subjects={list(range(200))}"]) == 2
    assert "lists ['subjects'] under a class_path" in capsys.readouterr().err and not Path("runs").exists()
