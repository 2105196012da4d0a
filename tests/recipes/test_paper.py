"""The recipes for the paper's examples, and the rivals and tables that they share with the benchmarks."""

import re
import runpy
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from sklearn.datasets import load_digits
from sklearn.linear_model import Ridge

from recipes.benchmarks import capacity, rivals

RECIPES = Path(__file__).parents[2] / "recipes"


@pytest.fixture
def run(monkeypatch, capsys):
    def run(name, *options):
        monkeypatch.syspath_prepend(RECIPES)
        monkeypatch.setattr(sys, "argv", [name, *map(str, options)])
        return runpy.run_path(str(RECIPES / name), run_name="__main__"), capsys.readouterr().out

    return run


def test_the_margin_recipe_stores_little_and_stays_accurate(run):
    options = "--rows 3000 --features 10 --deletions 600 --kappa 0.3 --shards 4 --sample 2 --repeats 1"
    names, output = run("margin.py", *options.split())
    assert names["fitted"].queried_ids == names["looped"]
    rows = re.findall(r"\| BBQ \| ([\d.]+)% \| ([\d.]+)%", output)
    assert len(rows) == 2 and all(float(stored) < 5 and float(accuracy) > 95 for stored, accuracy in rows)
    assert output.count("BBQ against") == 6


def test_the_support_vector_recipe_forgets_exactly_and_draws(run, tmp_path):
    names, output = run("support_vectors.py", "--rows", 60, "--output", tmp_path / "svm.png")
    assert "Identical to a fresh fit on the surviving core: True" in output
    everything = names["HardMargin"]().fit(names["features"], names["labels"], 2).side(names["grid"].double())
    torch.testing.assert_close(names["original"][:, 0].double(), everything, atol=0.05, rtol=0)
    assert (tmp_path / "svm.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.parametrize(
    ("rival", "shards"), [(rivals.RankOneDowndate(3.0), 1), (rivals.Retrain(3.0), 1), (rivals.LinearSISA(3.0, 4), 4)]
)
def test_each_rival_equals_ridge_on_the_surviving_rows(rival, shards):
    features, labels = load_digits(return_X_y=True)
    rival.fit(features, labels)
    for request in (5, np.arange(300), [], [5, 400, 400]):
        rival.unlearn(request)
    kept = np.setdiff1d(np.arange(300, len(labels)), [400])
    parts = [kept[kept % shards == shard] for shard in range(shards)]
    expected = np.mean([Ridge(3.0).fit(features[p], np.eye(10)[labels[p]]).predict(features) for p in parts], 0)
    np.testing.assert_allclose(rival.scores(features), expected, atol=1e-6)
    assert np.array_equal(rival.predict(features), expected.argmax(1))
    assert rival.bytes_stored > 4 * features.size


def test_the_best_penalty_is_the_most_accurate_one():
    features, labels = load_digits(return_X_y=True)
    train, test = (features[:80], labels[:80]), (features[80:], labels[80:])
    correct = {p: (rivals.Retrain(p).fit(*train).predict(test[0]) == test[1]).sum() for p in rivals.PENALTIES}
    assert correct[rivals.best_penalty(*train, *test)] == max(correct.values()) > min(correct.values())


def test_the_capacity_benchmark_prints_both_tables(capsys):
    features, labels = map(torch.tensor, load_digits(return_X_y=True))
    capacity.run({"digits": (features[:1200], labels[:1200], features[1200:], labels[1200:])}, seeds=1)
    output = capsys.readouterr().out
    assert len(re.findall(r"\d\.\d{3} \(\d+ rows\)", output)) == len(capacity.BUDGETS)
    assert "| digits | random |" in output and "| digits | skewed |" in output
    assert re.search(r"first gains more than 1 point, in some row, at \d+%", output)
