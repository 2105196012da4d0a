import logging
import shutil
import sqlite3
from contextlib import closing
from pathlib import Path

import pytest
from torch.utils.data import Subset

from tests import helpers as h
from torch_unlearn import (
    LinearProbe,
    UnlearningDataModule,
    UnlearningError,
    export_checkpoint,
    unlearn_checkpoint,
    verify_checkpoint,
)
from torch_unlearn.checkpoint.status import status

pytestmark = pytest.mark.usefixtures("any_database")
LEDGER = Path("run/unlearning.sqlite")


def test_a_rerun_leaves_erased_examples_out_and_says_so(caplog, monkeypatch):
    monkeypatch.setattr(logging.getLogger("lightning.pytorch"), "propagate", True)
    _, _, data = h.saved(ids=h.names(), subjects=[f"person{i // 2}" for i in range(120)])
    unlearn_checkpoint("run/model.ckpt", ids=h.names()[:3], subjects="person9")
    with pytest.raises(UnlearningError, match="Pass `subjects`"):
        h.fit(ids=h.names())
    with caplog.at_level("INFO", logger="lightning.pytorch"):
        rerun = h.fit(ids=h.names(), subjects=data.source.dataset_ids.subjects, budget=120)[2]
    assert set(range(120)) - set(rerun.queried_indices) == {0, 1, 2, 18, 19} and "Leaving out 5" in caplog.text
    content = data.sets.own_ledger.scratch().engine.memory.serialize()
    assert b"img_" not in content and b"person" not in content
    assert h.LEDGERS or LEDGER.stat().st_mode & 0o777 == 0o600


def test_an_old_checkpoint_is_refused_everywhere_until_it_is_mended():
    _, _, data = h.saved()
    shutil.copy("run/model.ckpt", "backup.ckpt")
    data.unlearn(data.queried_indices[0])
    for use in (
        lambda: h.trainer().fit(LinearProbe(None, 3), UnlearningDataModule(h.vectors()), ckpt_path="backup.ckpt"),
        lambda: h.trainer("other").test(
            LinearProbe(None, 3), UnlearningDataModule(h.vectors()), ckpt_path="backup.ckpt"
        ),
        lambda: LinearProbe.load_from_checkpoint("backup.ckpt"),
        lambda: export_checkpoint("backup.ckpt", "x.safetensors"),
        lambda: verify_checkpoint("backup.ckpt"),
    ):
        with pytest.raises(UnlearningError, match=r"1 erased example.*torch-unlearn forget .*backup\.ckpt"):
            use()
    assert unlearn_checkpoint("backup.ckpt").retrained and h.same(h.weights("backup.ckpt"), h.weights("run/model.ckpt"))


def test_a_live_model_notices_another_process():
    trainer, model, data = h.saved(test_dataset=h.vectors(9))
    unlearn_checkpoint("run/model.ckpt", data.queried_indices[0])
    for use in (lambda: trainer.save_checkpoint("run/model.ckpt"), lambda: trainer.test(model, data)):
        with pytest.raises(UnlearningError, match=r"data\.unlearn\(\[\]\)"):
            use()
    with pytest.raises(UnlearningError, match="holds an erased example"):
        model(h.blobs()[0])
    assert data.unlearn([]).retrained and h.same(model, h.weights("run/model.ckpt")) and len(model(h.blobs()[0])) == 120


def test_a_run_without_subjects_is_mended_as_far_as_is_known_and_waits_for_the_dataset():
    h.saved(path="run/old.ckpt", budget=120)
    _, _, data = h.saved(subjects=[i // 30 for i in range(120)])
    receipt = unlearn_checkpoint("run/model.ckpt", subjects=0)
    assert "it has no subjects" in receipt.pending[0] and verify_checkpoint("run/old.ckpt")
    assert data.unlearn(subjects=0).done and all(request["done"] for request in status("run")[0]["requests"])
    assert LinearProbe.load_from_checkpoint("run/old.ckpt").head.queried_ids == list(range(30, 120))


@pytest.mark.sqlite_only
def test_a_moved_or_copied_folder_keeps_its_own_ledger():
    _, _, data = h.saved()
    first, second = data.queried_indices[:2]
    shutil.copytree("run", "copy")
    before = h.contents("run")
    assert len(unlearn_checkpoint("copy/model.ckpt", first).replaced) == 2 and h.contents("run") == before
    shutil.move("copy", "moved")
    assert len(unlearn_checkpoint("moved/model.ckpt", second).replaced) == 2
    assert not {first, second} & set(h.fit(root="moved", budget=120)[2].queried_ids)


def test_datasets_in_one_folder_do_not_block_each_other():
    _, _, data = h.fit(name="first")
    other = h.fit(dataset=h.vectors(50, 1), name="second")[0].checkpoint_callback.best_model_path
    assert other not in data.unlearn(range(50)).replaced
    assert len(h.fit(dataset=h.vectors(50, 1), name="second", budget=50)[2].queried_ids) == 50


@pytest.mark.parametrize("order", [range(1, 120), [*range(7), 8, 7, *range(9, 120)]])
def test_positions_that_were_erased_without_the_dataset_must_keep_their_order(order):
    assert 7 not in h.saved()[2].queried_ids
    unlearn_checkpoint("run/model.ckpt", 7)
    with pytest.raises(UnlearningError, match="Pass `ids`"):
        h.fit(dataset=Subset(h.vectors(), order))
    assert 7 not in h.fit(dataset=Subset(h.vectors(), order), ids=order, budget=120)[2].queried_ids


def test_a_run_on_another_order_is_reached_by_content():
    other = h.fit(dataset=Subset(h.vectors(), range(119, -1, -1)))[0].checkpoint_callback.best_model_path
    before = LinearProbe.load_from_checkpoint(other).head.queried_ids
    assert h.fit()[2].unlearn(range(60)).done
    assert LinearProbe.load_from_checkpoint(other).head.queried_ids == [index for index in before if index < 60]


@pytest.mark.sqlite_only
def test_a_foreign_or_newer_ledger_is_refused():
    h.fit()
    with closing(sqlite3.connect(LEDGER)) as db:
        db.execute("PRAGMA user_version = 9")
    with pytest.raises(UnlearningError, match="format version 9"):
        h.fit()
    LEDGER.write_text("some notes of mine, long enough to be read as a header" * 9)
    with pytest.raises(UnlearningError, match="cannot be used"):
        h.fit()
    assert LEDGER.read_text().startswith("some notes")
