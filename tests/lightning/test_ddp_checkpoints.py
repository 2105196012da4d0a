"""A network that two ranks trained is retrained and verified from its checkpoint by two ranks."""

import json
from pathlib import Path

import pytest

from tests import helpers as h
from tests.lightning import checkpoint_ranks as ranks
from torch_unlearn import UnlearningDataModule, UnlearningError, verify_checkpoint
from torch_unlearn.checkpoint.opening import Opened
from torch_unlearn.lightning.repeatable import check_schedule


def test_python_and_the_command_retrain_and_verify_with_the_runs_ranks():
    Path("ddp.yaml").write_text(ranks.CONFIG)
    h.python(ranks.__file__)
    first, second = (json.loads(Path(f"rank{rank}.json").read_text()) for rank in range(2))
    assert (
        first == second
        and "negative" in first["refusal"]
        and str(Path("run/model.ckpt").resolve()) in first["reselected"]
    )
    assert first["retrained"] == [False, True] and first["verified"] and not first["verified_otherwise"]

    # Here the request itself starts the second rank, which must print nothing.
    target = ["run/model.ckpt", "--config", "run/config.yaml", "--json"]
    receipt = json.loads(h.python("-m", "torch_unlearn", "forget", *target, "--indices", first["next"]).stdout)
    assert receipt["retrained"] and receipt["done"]
    assert h.same(h.weights("run/model.ckpt"), h.weights("fresh/model.ckpt"))
    with pytest.raises(UnlearningError, match="world_size was 2 and is 1"):
        verify_checkpoint("run/model.ckpt", lambda: (h.trainer(), *ranks.build()[1:]))


def test_more_ranks_than_the_runs_are_refused():
    h.saved(h.Net())
    data, record = UnlearningDataModule(h.vectors(), batch_size=8), Opened.at("run/model.ckpt", None).record
    with pytest.raises(UnlearningError, match="world_size was 1 and is 2"):
        check_schedule(h.trainer(**ranks.DDP), data, record)
