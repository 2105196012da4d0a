"""format1/ holds files of format version 1, made from the tests' own data. Every later release must open them."""

import shutil
from pathlib import Path

import pytest
import torch

from tests import helpers as h
from torch_unlearn import LinearProbe, UnlearningDataModule, unlearn_checkpoint, verify_checkpoint
from torch_unlearn.checkpoint.status import status
from torch_unlearn.files.checkpoints import open_checkpoint


@pytest.fixture(autouse=True)
def old_run():
    shutil.copytree(Path(__file__).with_name("format1"), "run")


def test_a_probe_and_its_ledger():
    # Both runs have the same examples under other ids, and each lost some ids that the other may have.
    assert [file["state"] for dataset in status("run") for file in dataset["files"]] == ["in doubt", "in doubt"]
    features, labels = h.blobs()
    probe = LinearProbe.load_from_checkpoint("run/probe.ckpt")
    assert (probe(features).argmax(1) == labels).float().mean() > 0.7
    first = probe.head.queried_ids[0]
    assert unlearn_checkpoint("run/probe.ckpt", ids=first).removed == [first] and verify_checkpoint("run/probe.ckpt")
    rerun = h.fit(ids=h.names(), subjects=[i // 2 for i in range(120)], name="people", budget=120)[2]
    assert set(range(120)) - set(rerun.queried_indices) == {*range(10), 60, 61, h.names().index(first)}


def test_a_network_has_all_that_retraining_needs():
    checkpoint, record = open_checkpoint(Path("run/network.ckpt"))
    h.Net().load_state_dict(checkpoint["state_dict"])

    def build():
        return h.trainer(), h.Net(seed=1), UnlearningDataModule(h.vectors(), batch_size=8)

    assert min(record.manifest.ids) >= 10 and unlearn_checkpoint("run/network.ckpt", record.manifest.ids, build).done
    assert torch.equal(h.weights("run/network.ckpt")["layers.0.weight"], record.initial["layers.0.weight"])
