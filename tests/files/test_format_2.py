"""format2/ is a project that version 0.3.0 wrote, with this history:

1. churn/, a probe, and fraud/, a network, are fitted on two tables of the customers 1000 to 1009, and exported.
2. 1000 and 1001 are erased through churn with a ticket each, which that version did not carry over to fraud.
3. 1001 is readmitted. IMG_0008.JPG, misspelt, and Ann LEE, a stranger, are erased without the dataset.
4. scaled/ is fitted on a Hugging Face dataset with a transform, and erases position 7.
5. backup.ckpt, a copy of churn's first checkpoint, is put back.
"""

import os
import shutil
from pathlib import Path

import datasets
import pytest
import torch
from safetensors.torch import load_file
from torch.utils.data import Subset

from tests import helpers as h
from tests.crashes import killed_at_each_sync
from torch_unlearn import (
    LinearProbe,
    UnlearningDataModule,
    UnlearningError,
    erasure_status,
    record_request,
    unlearn_checkpoint,
    verify_checkpoint,
)
from torch_unlearn.checkpoint.status import status

CUSTOMERS = [1000 + index // 3 for index in range(30)]
pytestmark = pytest.mark.filterwarnings("ignore:The request is pending")


@pytest.fixture(autouse=True)
def old_project():
    shutil.copytree(Path(__file__).with_name("format2"), "run")


def fraud():
    data = UnlearningDataModule(h.vectors(30, 1), subjects=CUSTOMERS, name="fraud", batch_size=8)
    return h.trainer("run/fraud", 30, enable_checkpointing=False), h.Net(), data


def scaled(factor):
    inputs, labels = h.blobs(30, 2)
    rows = datasets.Dataset.from_dict({"x": inputs.tolist(), "label": labels.tolist()})
    return rows.with_transform(lambda batch: {"x": factor * torch.tensor(batch["x"]), "label": batch["label"]})


def left_out(dataset, **options):
    data = h.fit(dataset=dataset, budget=30, options={"enable_checkpointing": False}, **options)[2]
    return sorted(set(range(len(dataset))) - set(data.queried_indices))


def states():
    files = (file for dataset in status("run") for file in dataset["files"])
    return {Path(file["path"]).relative_to(Path("run").resolve()).as_posix(): file["state"] for file in files}


def test_the_history_is_all_there_and_an_old_erasure_now_reaches_every_model():
    stale = ["backup.ckpt", "fraud/model.ckpt", "fraud/model.safetensors"]
    clean = ["churn/model.ckpt", "churn/model.safetensors", "scaled/model.ckpt"]
    assert states() == dict.fromkeys(stale, "stale") | dict.fromkeys(clean, "clean")
    found = erasure_status("run", subjects=[1000, 1001, "ann lee", 1002])
    assert [one["state"] for one in found] == ["pending", "readmitted", "erased", "in use"]
    assert [[request["reference"] for request in one["requests"]] for one in found] == [
        ["T-1"],
        ["T-2", None],
        ["T-3"],
        [],
    ]
    assert {Path(file["path"]).name: file["became"] for file in found[0]["files"]} == {
        "model.ckpt": "replaced",
        "model.safetensors": "replaced",
    }


def test_the_old_files_are_brought_up_to_date_and_a_copy_of_their_weights_is_found():
    torch.save(h.weights("run/fraud/model.ckpt"), "run/weights.pth")
    (reason,) = unlearn_checkpoint("run/fraud/model.ckpt", build=fraud).pending
    assert "weights.pth holds" in reason and unlearn_checkpoint("run/fraud/model.ckpt", purge=True).done
    assert set(states().values()) == {"clean"} and verify_checkpoint("run/fraud/model.ckpt", fraud)
    assert h.same(load_file("run/fraud/model.safetensors"), h.weights("run/fraud/model.ckpt"))
    assert LinearProbe.load_from_checkpoint("run/backup.ckpt").head.queried_ids[0] == "img_0003.jpg"
    assert erasure_status("run", subjects=1000)[0]["state"] == "erased"


def test_every_erasure_keeps_its_force():
    assert left_out(h.vectors(30), ids=h.names(30), subjects=CUSTOMERS) == [0, 1, 2, 8]
    assert left_out(Subset(h.vectors(30), range(29, -1, -1)), subjects=list(range(30))) == [21, 27, 28, 29]
    assert left_out(h.vectors(30, 5), subjects=["ann lee", 1000, 1001] * 10) == [n for n in range(30) if n % 3 < 2]


def test_an_id_stays_out_of_a_dataset_of_its_name_whatever_the_contents():
    assert left_out(h.vectors(30, 9), ids=h.names(30), subjects=list(range(30)), name="churn") == [8]


def test_a_content_that_was_taken_after_a_transform_keeps_its_force():
    assert left_out(Subset(scaled(2), range(29, -1, -1))) == [22]
    assert left_out(scaled(3)) == [7]

    def build():
        return h.trainer(), LinearProbe(None, 3), UnlearningDataModule(scaled(2))

    assert unlearn_checkpoint("run/scaled/model.ckpt", [9], build).removed == [9]


def test_a_new_request_reaches_the_old_cores_and_their_weights_start_no_fit():
    model = h.Net()
    model.load_state_dict(h.weights("run/fraud/model.ckpt"))
    with pytest.raises(UnlearningError, match="already trained"):
        h.fit(model, h.vectors(30, 7))
    assert "img_0006.jpg" in record_request("run", subjects=1002).removed and not h.holders(b"img_0006.jpg")


def test_a_ledger_that_may_not_be_written_is_read_as_it_is(monkeypatch):
    before = h.contents()
    monkeypatch.setattr(os, "access", lambda path, mode: False)
    assert erasure_status("run", subjects=1000)[0]["state"] == "pending"
    with pytest.raises(UnlearningError, match="still holds"):
        LinearProbe.load_from_checkpoint("run/backup.ckpt")
    with pytest.raises(UnlearningError, match="may not write"):
        record_request("run", subjects=1002)
    assert h.contents() == before


def test_killed_at_each_step_of_the_upgrade_nothing_is_lost():
    for _ in killed_at_each_sync(lambda: record_request("run", subjects=1002)):
        found = erasure_status("run", subjects=[1000, 1001, "Ann LEE"])
        assert [one["state"] for one in found] == ["pending", "readmitted", "erased"]
