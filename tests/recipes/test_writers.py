"""The recipe and the config for the writers, and the benchmark of an ageing project, on small data."""

import json
import runpy
import sys

import numpy as np
import pytest

from recipes.benchmarks import history
from tests import helpers as h
from torch_unlearn.cli.main import main


@pytest.fixture
def writers():
    arrays = {}
    for part, count, first in (("train", 400, 0), ("test", 40, 100)):
        digits = np.arange(count) % 10
        images = np.random.default_rng(count).integers(0, 60, (count, 10, 10), dtype=np.uint8)
        images[np.arange(count), digits] = 255
        arrays |= {f"x_{part}": images, f"y_{part}": digits, f"writer_{part}": first + np.arange(count) // 20}
    np.savez("writers.npz", **arrays)
    return "writers.npz"


def test_the_recipe_erases_two_writers(writers, monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", ["writers.py", "--root", writers])
    with pytest.raises(SystemExit) as end:
        runpy.run_path(str(h.REPO / "recipes/writers.py"), run_name="__main__")
    assert not end.value.code and "from 3 of their 20 owners" in capsys.readouterr().out


def test_the_config_selects_writers_and_gives_evidence_for_them(writers, capsys):
    def run(*arguments):
        capsys.readouterr()
        assert main([*arguments, "--json"]) == 0
        return json.loads(capsys.readouterr().out)

    roots = [f"--data.{split}_dataset.root={writers}" for split in ("train", "test")]
    fitted = run("fit", "--config", str(h.REPO / "configs/writers.yaml"), "--trainer.accelerator=cpu", *roots)
    assert (fitted["subjects"], fitted["core_subjects"]) == (20, 3)
    found = run("status", fitted["checkpoint"], "--subjects", *map(str, range(20)))
    writer = next(one["name"] for one in found if one["state"] == "in use")
    assert run("forget", fitted["checkpoint"], "--config", fitted["config"], "--subjects", writer)["retrained"]
    assert run("status", "runs/writers", "--subjects", writer)[0]["state"] == "erased"
    assert run("verify", fitted["checkpoint"])["verified"]


def test_the_benchmark_of_an_ageing_project_runs(capsys, monkeypatch):
    monkeypatch.setattr(history, "EXAMPLES", 1000)
    history.run(usual=(1, 2, 100), megabytes=1, lines=50, rounds=1)
    assert "| a later search |" in capsys.readouterr().out
