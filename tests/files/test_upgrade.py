"""format1_photos/ is a project that version 0.2.0 wrote, with this history:

1. network.ckpt is fitted on the photos, and erases the ids cat/0, dog/0 and cat/1, and then owner11.
2. cat/1 is readmitted, and probe.ckpt is fitted. Both are exported.
3. owner6 is erased through the probe, without the dataset. The network still holds dog/5, so that is pending.
4. rows.ckpt is fitted on 30 vectors, and erases the positions 3, 4 and 5 without the dataset.
"""

import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors.torch import load_file
from torch.utils.data import Subset

from tests import helpers as h
from tests.crashes import killed_at_each_sync
from torch_unlearn import (
    ImageFolder,
    LinearProbe,
    UnlearningDataModule,
    UnlearningError,
    erasure_status,
    unlearn_checkpoint,
    verify_checkpoint,
)
from torch_unlearn.checkpoint.status import status

OWNERS = [f"owner{index // 2}" for index in range(24)]
# By their places in the folder: cat/0, dog/0, owner6's and owner11's.
ERASED = [0, 8, 12, 13, 22, 23]
pytestmark = pytest.mark.filterwarnings("ignore:The request is pending")


@pytest.fixture(autouse=True)
def old_project():
    shutil.copytree(Path(__file__).with_name("format1_photos"), "run")


def build(folder="run/photos", model=None, budget=14, scale=64):
    photos = ImageFolder(folder, transform=lambda image: torch.tensor(np.asarray(image)[0, 2:10, 0]) / scale)
    data = UnlearningDataModule(photos, subjects=OWNERS, batch_size=8)
    return h.trainer("run", budget, enable_checkpointing=False), model or h.Net(seed=1), data


def new_run(folder="run/photos", **options):
    trainer, model, data = build(folder, LinearProbe(None, 3), 24, **options)
    trainer.fit(model, data)
    return data


def left_out(data):
    return sorted(set(range(len(data.train_dataset))) - set(data.queried_indices))


def states():
    return {Path(file["path"]).name: file["state"] for dataset in status("run") for file in dataset["files"]}


def test_the_files_and_the_requests_are_all_there():
    stale, clean = ["network.ckpt", "network.safetensors"], ["probe.ckpt", "probe.safetensors", "rows.ckpt"]
    assert states() == dict.fromkeys(stale, "stale") | dict.fromkeys(clean, "clean")
    requests = [(entry["action"], bool(entry["done"])) for entry in status("run/probe.ckpt")[0]["requests"]]
    assert requests == [("forget", True), ("forget", True), ("readmit", True), ("forget", False)]
    found = erasure_status("run", ids=["cat/0.png", "cat/1.png"], subjects=["owner11", "owner6", "owner9", "owner99"])
    assert [one["state"] for one in found] == ["erased", "readmitted", "erased", "pending", "in use", "unknown"]
    assert len(LinearProbe.load_from_checkpoint("run/probe.ckpt").head.queried_ids) == 13


def test_the_network_finishes_its_pending_request_and_verifies():
    receipt = unlearn_checkpoint("run/network.ckpt", build=build)
    assert receipt.done and set(states().values()) == {"clean"} and not h.holders(b"dog/5.png")
    assert all(entry["done"] for dataset in status("run") for entry in dataset["requests"])
    assert verify_checkpoint("run/network.ckpt", build)
    assert h.same(load_file("run/network.safetensors"), h.weights("run/network.ckpt"))


@pytest.mark.parametrize("scale", [64, 255])
@pytest.mark.parametrize("folder", ["run/photos", "run/renamed"])
def test_erasures_keep_their_force_and_are_then_known_by_content(folder, scale):
    Path("run/photos").rename(folder)
    assert left_out(new_run(folder, scale=scale)) == ERASED
    if scale == 64:
        Path(folder, "cat").rename(Path(folder, "cats"))
        assert left_out(new_run(folder)) == ERASED


def test_erased_positions_keep_their_force():
    assert left_out(h.fit(dataset=h.vectors(30), budget=30)[2]) == [3, 4, 5]
    assert left_out(h.fit(dataset=Subset(h.vectors(30), range(29, -1, -1)), budget=30)[2]) == [24, 25, 26]


def test_erased_positions_in_another_order_are_refused_until_ids_are_given():
    with pytest.raises(UnlearningError, match="Pass `ids`"):
        h.fit(dataset=Subset(h.vectors(30), range(1, 30)))
    assert left_out(h.fit(dataset=Subset(h.vectors(30), range(1, 30)), ids=range(1, 30), budget=30)[2]) == [2, 3, 4]


@pytest.mark.parametrize("folder", ["run/photos", "run/renamed"])
def test_a_request_to_a_new_run_reaches_the_old_files(folder):
    Path("run/photos").rename(folder)
    rows = Path("run/rows.ckpt").read_bytes()
    receipt = new_run(folder).unlearn(ids="cat/3.png", subjects="owner9")
    assert [Path(path).name for path in receipt.replaced] == ["probe.ckpt", "probe.safetensors"]
    assert len(receipt.pending) == 2 and unlearn_checkpoint("run/network.ckpt", build=lambda: build(folder)).done
    assert not any(map(h.holders, (b"cat/3.png", b"owner9"))) and Path("run/rows.ckpt").read_bytes() == rows


def test_a_request_under_other_ids_is_not_done_while_an_old_file_may_hold_the_example():
    Path("run/photos/cat").rename("run/photos/cats")
    receipt = new_run().unlearn(ids="cats/3.png")
    assert not receipt.done and any("probe.ckpt" in reason for reason in receipt.pending)


def test_a_request_to_a_new_run_on_positions_reaches_the_old_file():
    assert h.fit(dataset=h.vectors(30))[2].unlearn([1]).done
    assert LinearProbe.load_from_checkpoint("run/rows.ckpt").head.queried_ids[:2] == [6, 9]


def test_an_old_erasure_can_be_readmitted():
    new_run().readmit(ids="cat/0.png", subjects="owner11")
    assert left_out(new_run()) == [8, 12, 13]


def test_killed_at_each_step_of_the_upgrade_nothing_is_lost():
    for _ in killed_at_each_sync(lambda: unlearn_checkpoint("run/probe.ckpt", ids="cat/1.png")):
        assert unlearn_checkpoint("run/probe.ckpt", ids="cat/1.png").done and not h.holders(b"cat/1.png", "run")
        assert left_out(new_run()) == sorted([1, *ERASED]) and states()["network.ckpt"] == "stale"
