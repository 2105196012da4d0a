import errno
import itertools
import multiprocessing
import os
import shutil
import sqlite3
from pathlib import Path

import pytest
import torch
from lightning.pytorch.callbacks import ModelCheckpoint

from tests import helpers as h
from torch_unlearn import LinearProbe, PendingError, UnlearningDataModule, export_checkpoint, unlearn_checkpoint
from torch_unlearn.checkpoint.status import status
from torch_unlearn.store import checkpoints

CKPT = "run/model.ckpt"
FORK = multiprocessing.get_context("fork")


def build(kind):
    model = h.Net() if kind == "network" else LinearProbe(None, 3)
    return (
        h.trainer(callbacks=[ModelCheckpoint(save_last=True)], max_epochs=1),
        model,
        UnlearningDataModule(h.vectors(), batch_size=8, ledger="run/unlearning.sqlite"),
    )


def forget_and_die(kind, request, step):
    """Die at the given call of those that make something durable."""
    calls = itertools.count()

    def tick():
        if next(calls) == step:
            os._exit(9)

    def connect(*args, real=sqlite3.connect, **options):
        db = real(*args, **options)
        db.set_trace_callback(lambda statement: statement == "COMMIT" and tick())
        return db

    sqlite3.connect, os.fsync = connect, lambda _: tick()
    unlearn_checkpoint(CKPT, request, lambda: build(kind))
    os._exit(0)


@pytest.mark.parametrize("kind", ["probe", "network"])
def test_killed_at_each_step_the_next_call_completes_the_request(kind):
    trainer, model, data = build(kind)
    trainer.fit(model, data)
    trainer.save_checkpoint(CKPT)
    export_checkpoint(CKPT, "run/model.safetensors")
    shutil.copytree("run", "before")
    old, request, mark = (
        h.copy_state(model),
        data.queried_indices[:9],
        data.state_dict()["fingerprints"][0].numpy().tobytes(),
    )
    old_export = Path("run/model.safetensors").read_bytes()
    data.unlearn(request)
    for step in itertools.count():
        shutil.rmtree("run")
        shutil.copytree("before", "run")
        child = FORK.Process(target=forget_and_die, args=(kind, request, step))
        child.start()
        child.join()
        assert child.exitcode in (0, 9)
        for path in (CKPT, "run/checkpoints/last.ckpt"):
            assert h.same(h.weights(path), old) or h.same(h.weights(path), model)
        recorded = status("run")[0]["requests"]
        assert not (recorded and recorded[0]["done"] and h.holders(mark, "run"))
        assert unlearn_checkpoint(CKPT, [] if recorded else request, lambda: build(kind)).done
        assert all(h.same(h.weights(path), model) for path in Path("run").rglob("*.ckpt"))
        assert not h.holders(mark, "run") and not list(Path("run").rglob(".*"))
        assert status("run")[0]["requests"][0]["done"] and Path("run/model.safetensors").read_bytes() != old_export
        if child.exitcode == 0:
            break
    assert step > 10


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
