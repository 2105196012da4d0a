"""Requests through a ledger of the user's choice, by subject, and from another process."""

from pathlib import Path

import pytest
from lightning.pytorch import Callback

from tests import helpers as h
from torch_unlearn import UnlearningDataModule, UnlearningError, unlearn_checkpoint, verify_checkpoint
from torch_unlearn.cli.main import main

CKPT = "run/model.ckpt"
OWNERS = [f"person{index // 6}" for index in range(120)]


def test_a_chosen_ledger_is_the_only_one_and_can_be_named_after_it_has_moved():
    Path("vault").mkdir()
    _, _, data = h.saved(ledger="vault/erased.sqlite")
    first, second, third = data.queried_indices[:3]
    assert data.unlearn(first).done
    assert list(Path().rglob("*.sqlite")) == [Path("vault/erased.sqlite")]
    Path("vault").rename("safe")
    assert unlearn_checkpoint(CKPT, second, ledger="safe/erased.sqlite").removed == [second]
    assert main(["forget", CKPT, "--indices", str(third), "--ledger", "safe/erased.sqlite"]) == 0
    rerun = h.fit(root="other", ledger="safe/erased.sqlite", budget=120)[2]
    assert set(range(120)) - set(rerun.queried_indices) == {first, second, third}


def test_a_network_forgets_a_subject_live_and_from_its_file():
    def build():
        return h.trainer(), h.Net(), UnlearningDataModule(h.vectors(), subjects=OWNERS, batch_size=8)

    _, model, data = h.saved(h.Net(), subjects=OWNERS)
    core = data.queried_indices
    first, second = OWNERS[core[0]], OWNERS[core[-1]]
    assert data.unlearn(subjects=[first]).removed == [index for index in core if OWNERS[index] == first]
    assert h.same(model, h.fit_survivors(data, h.Net())[1])
    assert unlearn_checkpoint(CKPT, subjects=[second], build=build).retrained
    assert verify_checkpoint(CKPT, build) and not h.holders(f'"{second}"'.encode(), "run")


def test_a_reselection_that_cannot_read_the_data_changes_nothing():
    _, model, data = h.saved(h.Net())
    before = h.copy_state(model), h.contents("run"), data.queried_ids
    with pytest.raises(UnlearningError, match="cannot be read"):
        data.reselect(h.Watched({index: h.vectors()[index] for index in range(1, 121) if index < 120}))
    assert h.same(before[0], model) and before[1:] == (h.contents("run"), data.queried_ids)
    assert data.unlearn(data.queried_indices[0]).done


def test_a_fit_stops_when_another_process_erases_a_core_example():
    class Erase(Callback):
        def on_train_epoch_end(self, trainer, model):
            index = trainer.datamodule.queried_indices[0]
            h.python("-m", "torch_unlearn", "forget", CKPT, "--indices", index)

    h.saved(options={"enable_checkpointing": False})
    trainer = h.trainer(callbacks=[Erase()], max_epochs=3)
    with pytest.raises(UnlearningError, match="erased example"):
        trainer.fit(h.Net(), UnlearningDataModule(h.vectors(), batch_size=8))
    assert trainer.global_step == 3 and list(Path().rglob("*.ckpt")) == [Path(CKPT)]
