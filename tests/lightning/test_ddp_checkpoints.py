"""A network that two ranks trained is retrained and verified from its checkpoint by two ranks."""

import json
from pathlib import Path

import pytest

from tests import helpers as h
from tests.lightning import checkpoint_ranks as ranks
from torch_unlearn import UnlearningDataModule, UnlearningError, verify_checkpoint
from torch_unlearn.checkpoint.opened import Opened
from torch_unlearn.lightning.network_run import check_schedule


def test_python_and_the_command_retrain_and_verify_with_the_runs_ranks():
    Path("ddp.yaml").write_text(ranks.CONFIG)
    h.saved(h.Net(), dataset=ranks.rows())
    printed = h.python(ranks.__file__).stdout
    first, second = (json.loads(Path(f"rank{rank}.json").read_text()) for rank in range(2))
    assert first == second and "negative" in first["refusal"]
    assert str(Path("run/model.ckpt").resolve()) in first["reselected"]
    assert first["retrained"] == [False, True] and first["verified"] and not first["verified_otherwise"]
    assert first["codes"] == [0, 0] and printed.count('"retrained": true') == printed.count("Verified") == 1
    assert h.same(h.weights("run/model.ckpt"), h.weights("fresh/model.ckpt"))
    with pytest.raises(UnlearningError, match="world_size was 2 and is 1"):
        verify_checkpoint("run/model.ckpt", lambda: (h.trainer(), *ranks.build()[1:]))


def test_more_ranks_than_the_runs_are_refused():
    h.saved(h.Net())
    data, record = UnlearningDataModule(h.vectors(), batch_size=8), Opened.at("run/model.ckpt", None).record
    with pytest.raises(UnlearningError, match="world_size was 1 and is 2"):
        check_schedule(h.trainer(**ranks.DDP), data, record)
