import copy
import shutil
import unicodedata
from pathlib import Path

import pytest
import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from safetensors.torch import load_file

from tests import helpers as h
from torch_unlearn import (
    LinearProbe,
    UnlearningDataModule,
    UnlearningError,
    export_checkpoint,
    recover_ledger,
    reselect_checkpoint,
    unlearn_checkpoint,
    verify_checkpoint,
)
from torch_unlearn.checkpoint.status import status
from torch_unlearn.core.fixed import quantize

CKPT = "run/model.ckpt"


def build(**options):
    """Its model has other weights than the run started with, and is in eval mode."""
    return h.trainer(**options), h.Net(seed=9).eval(), UnlearningDataModule(h.vectors(), batch_size=8)


def alter(path, name):
    checkpoint = torch.load(path, weights_only=True)
    checkpoint["state_dict"][name].view(-1)[0] += 1
    torch.save(checkpoint, "altered.ckpt")
    return "altered.ckpt"


@pytest.mark.parametrize("weights_only", [False, True])
def test_a_probe_needs_no_code_and_no_data(weights_only):
    class Renamed(UnlearningDataModule):
        pass

    trainer, data = h.trainer(), Renamed(h.vectors())
    trainer.fit(model := LinearProbe(None, 3), data)
    trainer.save_checkpoint(CKPT, weights_only=weights_only)
    Path("away").mkdir()
    shutil.move(CKPT, "away/model.ckpt")
    shutil.rmtree("run")
    Path("unlearning.sqlite").unlink()
    request = [*data.queried_indices[:3], *h.outside(data)]
    with pytest.raises(UnlearningError, match="torch-unlearn recover"):
        unlearn_checkpoint("away/model.ckpt", request)
    recover_ledger("away/model.ckpt")
    receipt = unlearn_checkpoint("away/model.ckpt", request)
    assert (receipt.removed, receipt.unused, receipt.unverified) == (request[:3], request[3:], request[3:])
    model.head.unlearn(request)
    assert h.same(h.weights("away/model.ckpt"), model) and verify_checkpoint("away/model.ckpt")


@pytest.mark.parametrize(
    "name", ["head.weight", "head.bias", "head.rows", "head.gram", "head.labels", "encoder.weight"]
)
def test_verify_fails_on_one_altered_value(name):
    h.saved(LinearProbe(torch.nn.Linear(8, 8), 3))
    assert verify_checkpoint(CKPT) and not verify_checkpoint(alter(CKPT, name))


def test_a_network_restarts_from_the_weights_in_the_checkpoint():
    _, _, data = h.saved(h.Net())
    core, free, before = data.queried_indices, h.outside(data), Path(CKPT).read_bytes()
    assert not unlearn_checkpoint(CKPT, free).retrained and Path(CKPT).read_bytes() == before
    files = h.contents()
    assert not unlearn_checkpoint(CKPT, core[:9], dry_run=True).done
    assert unlearn_checkpoint(CKPT, core[:9], build, dry_run=True).retrained and verify_checkpoint(CKPT, build)
    assert h.contents() == files
    receipt = unlearn_checkpoint(CKPT, core[:9], build)
    fresh = h.fit(h.Net(), [h.vectors()[i] for i in core[9:]], "fresh", ids=core[9:])[1]
    assert receipt.done and all(h.same(h.weights(path), fresh) for path in Path("run").rglob("*.ckpt"))
    assert verify_checkpoint(CKPT, build) and not verify_checkpoint(alter(CKPT, "layers.0.weight"), build)
    with pytest.raises(UnlearningError, match=r"cannot compare.*max_epochs was 2 and is 3"):
        verify_checkpoint(CKPT, lambda: build(max_epochs=3))


def test_a_network_of_another_release_is_verified_if_its_bits_agree(monkeypatch):
    h.saved(h.Net())
    monkeypatch.setattr("torch_unlearn.files.tensors.__version__", "99")
    assert verify_checkpoint(CKPT, build)
    with pytest.raises(UnlearningError, match=r"cannot compare.*and is 99"):
        verify_checkpoint(alter(CKPT, "layers.0.weight"), build)


def test_build_may_return_the_trained_objects_but_not_another_architecture():
    built = h.saved(h.Net())
    core, other = built[2].queried_indices, build()
    other[1].layers[4] = torch.nn.Linear(16, 4)
    with pytest.warns(UserWarning, match=r"layers\.4\.weight"):
        unlearn_checkpoint(CKPT, core[0], lambda: other)
    with pytest.warns(UserWarning, match="max_epochs was 2 and is 1"):
        unlearn_checkpoint(CKPT, core[0], lambda: build(max_epochs=1))
    assert [request["done"] for request in status(CKPT)[0]["requests"]] == [None, None]
    assert unlearn_checkpoint(CKPT, [], lambda: built).done and verify_checkpoint(CKPT, build)
    with pytest.raises(UnlearningError, match="already in use"):
        verify_checkpoint(CKPT, lambda: built)


def test_a_best_checkpoint_is_replaced_by_the_new_best_in_the_old_folder():
    def monitored():
        saver = ModelCheckpoint(monitor="val_loss", mode="max", save_last=True)
        data = UnlearningDataModule(h.vectors(), h.vectors(30, 1), batch_size=8)
        return h.trainer(callbacks=[saver], logger=True, max_epochs=3), h.Net(), data

    trainer, model, data = monitored()
    trainer.fit(model, data)
    best = Path(trainer.checkpoint_callback.best_model_path).resolve()
    assert "epoch=0" in best.name and verify_checkpoint(best, monitored)
    unlearn_checkpoint(best, data.queried_indices[:9], monitored)
    assert {path.parent.resolve() for path in Path().rglob("*.ckpt")} == {best.parent}
    assert torch.load(best)["epoch"] == 0 and verify_checkpoint(best, monitored)
    assert verify_checkpoint(best.with_name("last.ckpt"), monitored)


def test_nothing_is_left_in_any_file():
    _, _, data = h.saved(ids=h.names(), options={"logger": True})
    export_checkpoint(CKPT, "run/model.safetensors")
    index = data.queried_indices[3]
    needles = quantize(h.blobs()[0][[index]]).numpy().tobytes(), h.names()[index].encode()
    assert all(len(h.holders(needle)) == 2 for needle in needles)
    assert len(unlearn_checkpoint(CKPT, ids=h.names()[index]).replaced) == 3
    assert not any(map(h.holders, needles))
    served = LinearProbe(None, 3)
    served.load_state_dict(load_file("run/model.safetensors"))
    inputs = h.blobs()[0]
    assert torch.equal(served.predict_proba(inputs), LinearProbe.load_from_checkpoint(CKPT).predict_proba(inputs))


def test_earlier_runs_count_and_are_mended():
    earlier = h.saved(path="run/earlier.ckpt", budget=60)[2]
    export_checkpoint("run/earlier.ckpt", "earlier.safetensors")
    data, before = h.saved()[2], Path("earlier.safetensors").read_bytes()
    index = min(set(earlier.queried_indices) - set(data.queried_indices))
    receipt = data.unlearn(index)
    assert receipt.removed == [index] and receipt.done and len(receipt.replaced) == 3
    assert verify_checkpoint("run/earlier.ckpt") and Path("earlier.safetensors").read_bytes() != before


@pytest.mark.parametrize("way", ["mend", "purge", "delete"])
def test_another_runs_network_is_never_destroyed_unasked(way):
    bare = {"enable_checkpointing": False}
    index = h.saved(h.Net(), "run/other.ckpt", options=bare)[2].queried_indices[0]
    h.saved(options=bare)
    before = Path("run/other.ckpt").read_bytes()
    receipt = unlearn_checkpoint(CKPT, index)
    assert not receipt.done and "torch-unlearn forget" in receipt.pending[0] and "other.ckpt" in receipt.pending[0]
    assert Path("run/other.ckpt").read_bytes() == before and status("run")[0]["requests"][0]["done"] is None
    if way == "delete":
        Path("run/other.ckpt").unlink()
    receipt = (
        unlearn_checkpoint("run/other.ckpt", build=build) if way == "mend" else unlearn_checkpoint(CKPT, purge=True)
    )
    assert (
        receipt.done and status("run")[0]["requests"][0]["done"] and Path("run/other.ckpt").exists() == (way == "mend")
    )


def test_a_file_is_touched_only_if_it_is_the_recorded_one():
    trainer, _, data = h.saved()
    first, second = data.queried_indices[:2]
    recorded = Path(trainer.checkpoint_callback.best_model_path).resolve()
    recorded.write_text("my notes")
    assert unlearn_checkpoint(CKPT, first).skipped == [str(recorded)] and recorded.read_text() == "my notes"
    shutil.copy(CKPT, recorded)
    assert str(recorded) in unlearn_checkpoint(CKPT, second).replaced and h.same(h.weights(recorded), h.weights(CKPT))
    assert all(request["done"] for request in status("run")[0]["requests"])


@pytest.mark.parametrize(
    "typed",
    [
        "CAT/Zoë.jpg",
        unicodedata.normalize("NFD", "cat/Zoë.jpg"),
        "cat\\Zoë.jpg",
        "/data/cat/Zoë.jpg",
        "017",
        "17.0",
        42,
    ],
)
def test_a_near_miss_is_refused_with_the_match_named(typed):
    h.saved(dataset=h.vectors(3), ids=["cat/Zoë.jpg", 17, "0042"])
    with pytest.raises(UnlearningError, match=r"but ('cat/Zoë\.jpg'|17|'0042') is in the core"):
        unlearn_checkpoint(CKPT, ids=[typed])
    assert unlearn_checkpoint(CKPT, ids=["17"]).removed == ["17"]


def test_a_near_miss_of_a_position_is_named_too_and_a_generator_is_read_once():
    h.saved(budget=120)
    with pytest.raises(UnlearningError, match="but 17 is in the core"):
        unlearn_checkpoint(CKPT, ids=["17.0"])
    assert unlearn_checkpoint(CKPT, (index for index in (1, 2))).removed == [1, 2]


def test_a_subject_that_is_sent_as_an_id_is_refused():
    h.saved(ids=h.names(), subjects=["bob"] * 120)
    with pytest.raises(UnlearningError, match="but a subject is"):
        unlearn_checkpoint(CKPT, ids=["bob"])


def test_a_run_that_is_limited_by_steps_verifies():
    limits = {"max_epochs": None, "max_steps": 5}
    h.saved(h.Net(), options=limits)
    assert verify_checkpoint(CKPT, lambda: build(**limits))


def test_without_the_dataset_ids_are_unverified_and_with_it_checked():
    options = {"ids": h.names(), "subjects": list(range(120))}
    h.saved(**options)
    with pytest.raises(UnlearningError, match="ids of its own"):
        unlearn_checkpoint(CKPT, [3])

    def with_data():
        return h.trainer(), LinearProbe(None, 3), UnlearningDataModule(h.vectors(), **options)

    with pytest.raises(UnlearningError, match="no id 'typo'"):
        unlearn_checkpoint(CKPT, ids=["typo"], build=with_data)
    receipt = unlearn_checkpoint(CKPT, ids=["typo"], subjects=["nobody"])
    assert (receipt.unverified, receipt.unverified_subjects) == (["typo"], ["nobody"]) and "UNVERIFIED" in str(receipt)
    assert unlearn_checkpoint(CKPT, range(60), with_data).unverified == []
    reselect_checkpoint(CKPT, with_data)
    assert min(LinearProbe.load_from_checkpoint(CKPT).head.queried_ids) >= "img_0060" and verify_checkpoint(CKPT)


@pytest.mark.parametrize(
    ("fault", "cause"),
    [("cut", "cut short"), ("foreign", "not written by"), ("newer", "format version 4"), ("pickle", "unsafe")],
)
def test_a_bad_file_is_refused_and_left_as_it_is(fault, cause):
    core = h.saved()[2].queried_indices
    checkpoint = torch.load(CKPT, weights_only=True)
    unsafe = copy.deepcopy(checkpoint) | {"more": Path()}
    checkpoint["torch_unlearn"]["format"] = 4
    torch.save({"cut": checkpoint, "foreign": {"state_dict": {}}, "newer": checkpoint, "pickle": unsafe}[fault], CKPT)
    if fault == "cut":
        Path(CKPT).write_bytes(Path(CKPT).read_bytes()[:3000])
    before = h.contents()
    with pytest.raises(UnlearningError, match=cause):
        unlearn_checkpoint(CKPT, core[0])
    # That file says whose it is, so the request is recorded.
    changed = sorted(path.name for path, content in h.contents().items() if content != before[path])
    assert changed == ["epoch=0-step=1.ckpt", "unlearning.sqlite"] * (fault == "pickle")


def test_an_id_sent_as_an_index_is_pointed_to_ids():
    with pytest.raises(UnlearningError, match="one of the `ids`"):
        h.fit(ids=h.names())[2].unlearn("img_0003.jpg")
