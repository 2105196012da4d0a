"""The benchmark by person, on tiny data, and its rivals."""

import os

import numpy as np
import pytest
from sklearn.datasets import load_digits
from sklearn.linear_model import Ridge

from recipes.benchmarks import people, people_data, people_ridge
from recipes.benchmarks.people_rivals import SISAByPerson, Woodbury

FEATURES, LABELS = load_digits(return_X_y=True)
OWNERS = np.arange(len(LABELS)) // 30


@pytest.fixture
def source(tmp_path, monkeypatch):
    images = (FEATURES.reshape(-1, 8, 8) * 15).astype(np.uint8)
    arrays = {"x": images, "y": LABELS, "writer": OWNERS}
    parts = {"train": slice(600), "test": slice(600, 800)}
    np.savez(
        tmp_path / "w.npz", **{f"{a}_{p}": array[rows] for a, array in arrays.items() for p, rows in parts.items()}
    )
    monkeypatch.setattr(people_data, "embed", lambda images: images.reshape(len(images), -1).astype(np.float32))
    monkeypatch.setattr(people_data, "CORES_EACH", os.cpu_count())
    return tmp_path / "w.npz"


@pytest.mark.parametrize(
    ("rival", "shards", "error"),
    [(Woodbury(30.0), 1, 1e-6), (Woodbury(30.0, np.float32), 1, 1e-2), (SISAByPerson(OWNERS, 30.0, 3), 3, 1e-6)],
)
def test_each_rival_equals_ridge_on_the_surviving_people(rival, shards, error):
    rival.fit(FEATURES, LABELS)
    for request in ([4], range(3, 20)):
        rival.unlearn(np.flatnonzero(np.isin(OWNERS, request)))
    parts = [~np.isin(OWNERS, range(3, 20)) & (OWNERS % shards == shard) for shard in range(shards)]
    expected = np.mean([Ridge(30.0).fit(FEATURES[p], np.eye(10)[LABELS[p]]).predict(FEATURES) for p in parts], 0)
    np.testing.assert_allclose(rival.scores(FEATURES), expected, atol=error)


def test_the_section_prints_every_table_and_draws(source, tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(people_ridge, "ROUNDS", 1)
    monkeypatch.setattr(people_ridge, "PAUSE", 0)
    people.run(source, 1, tmp_path / "cost.png")
    lines = capsys.readouterr().out.splitlines()
    rows = [[cell.strip() for cell in line.strip("|").split("|")] for line in lines if line]
    assert sum(row[0] == "---" for row in rows) == 3
    accuracy, cost = (row for row in rows if row[0] == people_ridge.HEADLINE)
    assert accuracy[1:3] == ["15.0%", "5.0%"] and accuracy[3] == cost[1] and float(cost[1]) > 50
    assert (tmp_path / "cost.png").read_bytes().startswith(b"\x89PNG")
