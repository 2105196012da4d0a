import errno
import os
from pathlib import Path

import pytest
import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from safetensors.torch import load_file
from torch.utils.data import Subset

from tests import helpers as h
from tests.crashes import FORK, killed_at_each_sync
from torch_unlearn import (
    LinearProbe,
    PendingError,
    UnlearningDataModule,
    export_checkpoint,
    reselect_checkpoint,
    unlearn_checkpoint,
)
from torch_unlearn.checkpoint.status import status
from torch_unlearn.files import checkpoints

CKPT = "run/model.ckpt"
EXPORT = "run/model.safetensors"


def build(kind, root="run"):
    model = h.Net() if kind == "network" else LinearProbe(None, 3)
    return (
        h.trainer(root, callbacks=[ModelCheckpoint(save_last=True)], max_epochs=1),
        model,
        UnlearningDataModule(h.vectors(), batch_size=8, ledger="run/unlearning.sqlite"),
    )


def fit_and_export(kind):
    Path("run").mkdir()
    trainer, model, data = build(kind)
    trainer.fit(model, data)
    trainer.save_checkpoint(CKPT)
    export_checkpoint(CKPT, EXPORT)
    return model, data


@pytest.mark.parametrize("kind", ["probe", "network"])
def test_killed_at_each_step_the_next_call_completes_the_request(kind):
    old, data = fit_and_export(kind)
    request, old_export = data.queried_indices[:9], Path(EXPORT).read_bytes()
    mark = data.state_dict()["fingerprints"][0].numpy().tobytes()
    survivors = data.queried_indices[9:]
    trainer, new, _ = build(kind, "fresh")
    trainer.fit(new, UnlearningDataModule(Subset(h.vectors(), survivors), ids=survivors, batch_size=8, ledger="new.db"))
    for _ in killed_at_each_sync(lambda: unlearn_checkpoint(CKPT, request, lambda: build(kind))):
        for path in (CKPT, "run/checkpoints/last.ckpt"):
            assert h.same(h.weights(path), old) or h.same(h.weights(path), new)
        recorded = status("run")[0]["requests"]
        assert not (recorded and recorded[0]["done"] and h.holders(mark, "run"))
        assert unlearn_checkpoint(CKPT, [] if recorded else request, lambda: build(kind)).done
        assert all(h.same(h.weights(path), new) for path in Path("run").rglob("*.ckpt"))
        assert not h.holders(mark, "run") and not list(Path("run").rglob(".*"))
        assert status("run")[0]["requests"][0]["done"] and Path(EXPORT).read_bytes() != old_export


@pytest.mark.parametrize("kind", ["probe", "network"])
def test_killed_at_each_step_a_reselection_is_pending_or_whole_and_can_be_repeated(kind):
    old, data = fit_and_export(kind)
    erased = data.queried_indices[:9]
    data.unlearn(erased)
    survivors = sorted(set(range(120)) - set(erased))
    trainer, new, _ = build(kind, "fresh")
    trainer.fit(new, UnlearningDataModule(Subset(h.vectors(), survivors), ids=survivors, batch_size=8, ledger="new.db"))

    def reselect():
        reselect_checkpoint(CKPT, lambda: build(kind))

    def files_that_are(model):
        weight = model.state_dict()[name := "head.weight" if kind == "probe" else "layers.0.weight"]
        states = [*map(h.weights, Path("run").rglob("*.ckpt")), load_file(EXPORT)]
        return {torch.equal(state[name], weight) for state in states}

    for _ in killed_at_each_sync(reselect):
        # Any request may finish it, but none may call it done while a file has the old model.
        unlearn_checkpoint(CKPT, [], lambda: build(kind))
        *_, last = status("run")[0]["requests"]
        assert not last["done"] or files_that_are(new if last["action"] == "reselect" else old) == {True}
        if last["action"] != "reselect" or not last["done"]:
            reselect()
        assert files_that_are(new) == {True} and not list(Path("run").rglob(".*"))
        assert all(request["done"] for request in status("run")[0]["requests"])


def test_with_the_disk_full_the_old_checkpoint_stays_whole(monkeypatch):
    def full(_):
        raise OSError(errno.ENOSPC, "No space left on device")

    _, model, data = h.saved()
    with monkeypatch.context() as patch, pytest.raises(PendingError, match="No space"):
        patch.setattr(os, "fsync", full)
        unlearn_checkpoint(CKPT, data.queried_indices[0])
    assert h.same(h.weights(CKPT), model) and not list(Path("run").rglob(".*"))
    assert unlearn_checkpoint(CKPT).retrained and not h.same(h.weights(CKPT), model)


def test_processes_that_forget_at_once_all_take_effect():
    _, model, data = h.saved()
    request = data.queried_indices[:6]
    children = [FORK.Process(target=unlearn_checkpoint, args=(CKPT, index)) for index in request]
    for child in children:
        child.start()
    for child in children:
        child.join()
    model.head.unlearn(request)
    assert [child.exitcode for child in children] == [0] * 6 and h.same(h.weights(CKPT), model)


def test_a_checkpoint_that_is_replaced_while_it_is_read_is_read_whole(monkeypatch):
    model = h.saved()[1]
    h.saved(path="new/model.ckpt", root="new", budget=60)
    load, waiting = torch.load, [Path("new/model.ckpt")]

    def replace_first(*arguments, **options):
        waiting.pop().replace(CKPT)
        return load(*arguments, **options)

    monkeypatch.setattr(torch, "load", replace_first)
    assert h.same(dict(checkpoints.load(Path(CKPT))["state_dict"]), model) and not waiting
