"""A resumed fit goes on where it stopped, and a retraining starts at the start, from wherever it is asked for."""

import shutil
from pathlib import Path

import pytest
import torch
from lightning.pytorch.callbacks import ModelCheckpoint, OnExceptionCheckpoint

from tests import helpers as h
from tests.lightning import kit, variants
from torch_unlearn import UnlearningDataModule, UnlearningError, unlearn_checkpoint, verify_checkpoint


@pytest.mark.parametrize(("step", "workers"), [(3, 0), (4, 0), (5, 1), (6, 1)])
def test_a_resumed_fit_sees_the_batches_of_a_straight_one(step, workers):
    settings = {"train_transform": variants.jitter, "options": {"max_epochs": 3}}
    every_step = [ModelCheckpoint("steps", "{step}", every_n_train_steps=1, save_top_k=-1)]
    straight = kit.train(kit.builder(callbacks=lambda: every_step, **settings))[1]
    trainer, resumed, data = kit.builder(num_workers=workers, persistent_workers=workers > 0, **settings)()
    trainer.fit(resumed, data, ckpt_path=f"steps/step={step}.ckpt")
    assert torch.equal(torch.cat(resumed.seen), torch.cat(straight.seen[step:]))


def test_a_foreign_loader_is_refused_in_the_middle_of_an_epoch_too():
    class Own(UnlearningDataModule):
        def train_dataloader(self):
            return torch.utils.data.DataLoader(h.vectors(), 8)

    h.fit(h.Net(), callbacks=[ModelCheckpoint("steps", "{step}", every_n_train_steps=1, save_top_k=-1)])
    with pytest.raises(UnlearningError, match="own loader"):
        h.trainer().fit(model := h.Net(), Own(h.vectors()), ckpt_path="steps/step=4.ckpt")
    assert not model.seen


def test_the_initial_weights_do_not_follow_the_file_that_was_resumed():
    kit.train(kit.builder(lambda: h.Net(seed=1), root="other"), "other/model.ckpt")
    kit.train(kit.builder(options={"max_epochs": 1}))
    trainer, model, data = kit.builder()()
    trainer.fit(model, data, ckpt_path=kit.PATH)
    shutil.copy("other/model.ckpt", kit.PATH)
    data.unlearn(data.queried_ids[0])
    assert h.same(model, kit.fresh(data.queried_ids))


@pytest.mark.parametrize("finder", ["on exception", "slurm"])
def test_no_refit_resumes_from_a_file_that_lightning_finds(finder, monkeypatch):
    def callbacks():
        return [ModelCheckpoint("run", save_last=True), OnExceptionCheckpoint("run")] if finder != "slurm" else []

    if finder == "slurm":
        monkeypatch.setenv("SLURM_NTASKS", "1")
        monkeypatch.setenv("SLURM_JOB_NAME", "train")
    path = "run/hpc_ckpt_1.ckpt" if finder == "slurm" else "run/last.ckpt"
    build = kit.builder(callbacks=callbacks)
    _, model, data = kit.train(build, path)
    core = data.queried_ids
    assert verify_checkpoint(path, build)
    data.unlearn(core[0])
    assert len(model.seen) == 6 and unlearn_checkpoint(path, core[1], build).done
    assert h.same(h.weights(path), kit.fresh(core[2:]))
    trainer, requeued, data = build()
    trainer.fit(requeued, data)
    assert h.same(h.weights(path), requeued) and not requeued.seen and data.queried_ids == core[2:]


def test_a_stale_checkpoint_is_not_resumed():
    _, _, data = kit.train(kit.builder())
    stale = Path(kit.PATH).read_bytes()
    data.unlearn(data.queried_ids[0])
    Path("backup.ckpt").write_bytes(stale)
    trainer, model, data = kit.builder()()
    with pytest.raises(UnlearningError, match="erased"):
        trainer.fit(model, data, ckpt_path="backup.ckpt")
    assert h.same(model, h.Net())


@pytest.mark.parametrize("way", ["live", "file"])
def test_a_request_from_another_folder_leaves_the_files_in_their_run(way, tmp_path, monkeypatch):
    build = kit.builder(callbacks=lambda: [ModelCheckpoint(save_last=True)])
    _, _, data = kit.train(build)
    core, files = data.queried_ids, sorted(h.contents("run"))
    Path("elsewhere").mkdir()
    monkeypatch.chdir("elsewhere")
    receipt = data.unlearn(core[0]) if way == "live" else unlearn_checkpoint(f"../{kit.PATH}", core[0], build)
    assert receipt.done and Path.cwd().name == "elsewhere" and not h.contents()
    monkeypatch.chdir(tmp_path)
    fresh = kit.fresh(core[1:])
    assert sorted(h.contents("run")) == files
    assert all(h.same(h.weights(path), fresh) for path in files if path.suffix == ".ckpt")
