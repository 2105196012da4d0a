"""Validation and test examples have owners too, and those that a fit reads count as used."""

from datetime import timedelta
from pathlib import Path

import pytest
import torch
from lightning.pytorch import Callback, LightningModule
from lightning.pytorch.callbacks import EarlyStopping, ModelCheckpoint
from torch.optim.swa_utils import update_bn
from torch.utils.data import DataLoader

from tests import helpers as h
from tests.lightning import kit
from torch_unlearn import LinearProbe, UnlearningDataModule, UnlearningError, unlearn_checkpoint, verify_checkpoint

# Vera is in validation alone. Her labels are wrong, so that she changes which epoch looks best.
VALIDATION = [(3 * x, (y + 1) % 3) if i < 8 else (x, y) for i, (x, y) in enumerate(zip(*h.blobs(16, 1), strict=True))]
VALIDATORS = ["vera"] * 8 + ["walt"] * 8


class Plateau(h.Net):
    monitor = "val_loss"

    def configure_optimizers(self):
        optimizer = torch.optim.Adam(self.parameters(), 0.05)
        schedule = torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer, patience=0)
        return {"optimizer": optimizer, "lr_scheduler": {"scheduler": schedule, "monitor": self.monitor}}


class LearnsInValidation(h.Net):
    def validation_step(self, batch, batch_idx):
        self.layers.train()
        super().validation_step(batch, batch_idx)


class KeepsItsBest(h.Net):
    lowest = float("inf")

    def validation_step(self, batch, batch_idx):
        loss = torch.nn.functional.cross_entropy(self(batch[0]), batch[1])
        if batch_idx == 0 and loss < self.lowest and not self.trainer.sanity_checking:
            self.lowest, self.best = loss, h.copy_state(self)

    def on_train_end(self):
        self.load_state_dict(self.best)


class StopsItself(h.Net):
    def on_validation_end(self):
        self.trainer.should_stop = self.current_epoch == 1


class Calibrates(h.Net):
    """It has no validation loop, and reads the loader itself."""

    validation_step = LightningModule.validation_step

    def on_train_end(self):
        update_bn(self.trainer.datamodule.val_dataloader(), self)


STEERING = {
    "batch norm": {"model": LearnsInValidation},
    "by hand": {"model": KeepsItsBest},
    "calibration": {"model": Calibrates},
    "stopping": {"callbacks": lambda: [EarlyStopping("val_loss", patience=1)]},
    "best": {"callbacks": lambda: [ModelCheckpoint(monitor="val_loss")]},
    "plateau": {"model": Plateau},
}


def steered(how, rows=VALIDATION, owners=VALIDATORS, **more):
    settings = {"subjects": kit.OWNERS, "val_dataset": rows, "val_subjects": owners, "options": {"max_epochs": 4}}
    return kit.builder(**STEERING[how], **settings | more)


def best(trainer):
    return h.weights(trainer.checkpoint_callback.best_model_path)


@pytest.mark.parametrize("how", STEERING)
def test_erasing_someone_who_only_steered_equals_a_fit_without_them(how):
    trainer, model, data = kit.train(steered(how, rows := h.Watched(VALIDATION)))
    before, last = best(trainer), h.copy_state(model)
    rows.reads.clear()
    receipt = data.unlearn(subjects="vera")
    assert receipt.retrained and receipt.done and all(rows.reads.count(index) == 1 for index in range(8))
    fresh, fresh_model, _ = kit.train(steered(how, VALIDATION[8:], VALIDATORS[8:], root="fresh"), "fresh/model.ckpt")
    assert h.same(model, fresh_model) and h.same(best(trainer), best(fresh))
    assert not (h.same(best(trainer), before) and h.same(model, last))
    assert not h.holders(b"vera")


def test_a_file_is_retrained_for_someone_who_only_steered():
    kit.train(build := steered("stopping"))
    before = Path(kit.PATH).read_bytes()
    with pytest.warns(UserWarning, match="must be trained again"):
        assert not unlearn_checkpoint(kit.PATH, subjects="vera").done and Path(kit.PATH).read_bytes() == before
    assert unlearn_checkpoint(kit.PATH, subjects="vera", build=build).retrained and verify_checkpoint(kit.PATH, build)
    fresh = kit.train(steered("stopping", VALIDATION[8:], VALIDATORS[8:], root="fresh"), "fresh/model.ckpt")[1]
    assert h.same(h.weights(kit.PATH), fresh)


@pytest.mark.parametrize("kind", [h.Net, LinearProbe])
@pytest.mark.parametrize("way", ["live", "file", "file with build"])
def test_someone_who_is_only_evaluated_is_known_and_read_no_more(kind, way):
    held_out = {"val_dataset": (rows := h.Watched(VALIDATION)), "val_subjects": VALIDATORS, "subjects": kit.OWNERS}
    held_out["val_steers"] = kind is LinearProbe
    tested = h.Watched(h.vectors(8, 2))
    build = kit.builder(kind, test_dataset=tested, test_subjects=["tess"] * 4 + ["uma"] * 4, **held_out)
    trainer, model, data = kit.train(build)
    if way == "live":
        receipt = data.unlearn(subjects=["vera", "tess"])
    else:
        receipt = unlearn_checkpoint(kit.PATH, subjects=["vera", "tess"], build=None if way == "file" else build)
    assert receipt.done and not receipt.retrained and bool(receipt.unverified_subjects) == (way == "file")
    assert sum(len(batch[0]) for batch in data.test_dataloader()) == 4
    expected = trainer.validate(model, DataLoader(VALIDATION[8:], 8), verbose=False)
    assert trainer.validate(model, data, verbose=False) == expected
    rows.reads.clear(), tested.reads.clear()
    trainer.validate(model, data, verbose=False), list(data.test_dataloader())
    assert set(rows.reads) == set(range(8, 16)) and set(tested.reads) == set(range(4, 8))


def test_records_that_were_deleted_before_the_request_take_nobody_else_with_them():
    kit.train(steered("stopping"))
    build = steered("stopping", VALIDATION[8:], VALIDATORS[8:])
    assert unlearn_checkpoint(kit.PATH, subjects="vera", build=build).retrained
    fresh = kit.train(steered("stopping", VALIDATION[8:], VALIDATORS[8:], root="fresh"), "fresh/model.ckpt")[1]
    assert h.same(h.weights(kit.PATH), fresh)


def test_erased_people_stay_out_when_they_change_splits():
    _, _, data = kit.train(steered("best"))
    data.unlearn(subjects=["vera", "person00"])
    training = [h.vectors()[index] for index in range(120)]
    # Without their names, and under other positions, content alone tells who they are.
    rows, validation = VALIDATION[:8] + training[4:], training[:4] + VALIDATION[8:]
    owners = {"subjects": ["new"] * 8 + kit.OWNERS[4:], "val_subjects": ["newer"] * 4 + VALIDATORS[8:]}
    saver = ModelCheckpoint("second", monitor="val_loss")
    _, _, data = h.fit(h.Net(), rows, budget=200, callbacks=[saver], val_dataset=validation, **owners)
    assert data.queried_indices == list(range(8, 124))
    assert torch.equal(torch.cat([batch[0] for batch in data.val_dataloader()]), h.blobs(16, 1)[0][8:])


@pytest.mark.parametrize("how", sorted(STEERING.keys() - {"calibration"}))
def test_steering_without_subjects_is_refused_before_the_first_step(how):
    trainer, model, data = steered(how, owners=None)()
    with pytest.raises(UnlearningError, match="val_subjects"):
        trainer.fit(model, data)
    assert h.same(model, h.Net())


def test_a_verification_needs_no_subjects_of_the_validation_set():
    kit.train(steered("plateau"))
    assert verify_checkpoint(kit.PATH, steered("plateau", owners=None))


def test_steering_by_the_clock_or_by_a_foreign_loader_is_refused():
    class Own(UnlearningDataModule):
        def val_dataloader(self):
            return DataLoader(VALIDATION, 8)

    timed = {"val_check_interval": timedelta(minutes=5)}
    with pytest.raises(UnlearningError, match="clock"):
        kit.train(steered("stopping", options=timed))
    with pytest.raises(UnlearningError, match="own loader"):
        h.trainer(callbacks=[EarlyStopping("val_loss")]).fit(h.Net(), Own(h.vectors()))
    trainer, probe, _ = h.fit(val_dataset=VALIDATION, options=timed)
    assert h.same(best(trainer), probe) and "val_acc" in trainer.callback_metrics


def test_a_partly_copied_validation_set_is_refused():
    with pytest.raises(UnlearningError, match="also in the training set"):
        h.fit(h.Net(), val_dataset=[h.vectors()[index] for index in range(5)] + VALIDATION)


class WatchesTraining(Plateau):
    monitor = "train_loss"

    def training_step(self, batch, batch_idx):
        self.log("train_loss", loss := super().training_step(batch, batch_idx), on_step=False, on_epoch=True)
        return loss


def test_validation_that_only_reports_may_be_declared_so_and_is_verified_without():
    def watching():
        return [ModelCheckpoint(monitor="train_loss", save_last=True), EarlyStopping("train_loss")]

    options = {"subjects": kit.OWNERS, "val_dataset": (rows := h.Watched(VALIDATION)), "val_steers": False}
    _, _, data = kit.train(build := kit.builder(WatchesTraining, watching, **options))
    assert not data.unlearn(ids="val/0").retrained
    rows.reads.clear()
    assert verify_checkpoint(kit.PATH, build) and not rows.reads


class SavesItsBest(h.Net):
    def on_validation_end(self):
        if self.current_epoch == 1:
            self.trainer.save_checkpoint("run/best.ckpt")


class KeepsATemperature(h.Net):
    def on_validation_epoch_end(self):
        self.temperature = float(self.trainer.callback_metrics["val_loss"])


class GoesBack(Callback):
    def on_validation_end(self, trainer, model):
        if trainer.current_epoch == 1:
            self.best = h.copy_state(model)

    def on_train_end(self, trainer, model):
        model.load_state_dict(self.best)


class Misnamed(h.Net):
    def validation_step(self, batch, batch_idx):
        self.log("train_loss", self(batch[0]).mean())


@pytest.mark.parametrize(
    ("how", "cause"),
    [
        (STEERING["stopping"], "'val_loss', which is monitored"),
        (STEERING["plateau"], "'val_loss', which is monitored"),
        ({"model": Misnamed, "callbacks": lambda: [EarlyStopping("train_loss")]}, "'train_loss', which is monitored"),
        (STEERING["batch norm"], "changed 'layers.1.running_mean'"),
        (STEERING["by hand"], "changed 'lowest'"),
        ({"callbacks": lambda: [GoesBack()]}, "gone back to weights"),
        ({"model": SavesItsBest}, "a hook saves a checkpoint"),
        ({"model": KeepsATemperature}, "changed 'temperature'"),
        ({"model": StopsItself}, "changed 'should_stop'"),
    ],
)
def test_validation_that_is_said_not_to_steer_and_does_is_refused(how, cause):
    with pytest.raises(UnlearningError, match=f"val_steers=False.*{cause}"):
        kit.train(kit.builder(**how, val_dataset=VALIDATION, val_steers=False, options={"max_epochs": 4}))


def test_a_test_set_that_a_hook_reads_counts_as_used():
    class Peeks(h.Net):
        def on_train_epoch_end(self):
            update_bn(self.trainer.datamodule.test_dataloader(), self)

    def build(first=0, **more):
        held_out = {"test_dataset": VALIDATION[first:], "test_subjects": VALIDATORS[first:]}
        return kit.builder(Peeks, subjects=kit.OWNERS, **held_out | more)

    _, model, data = kit.train(build())
    assert data.unlearn(subjects="vera").retrained and h.same(model, kit.train(build(8, root="fresh"), "fresh/m")[1])
    with pytest.raises(UnlearningError, match="test_subjects"):
        kit.train(build(root="third", test_subjects=None))


def test_a_foreign_validation_loader_is_refused_unless_it_does_not_steer():
    class Own(UnlearningDataModule):
        def val_dataloader(self):
            return DataLoader(VALIDATION, 8)

    with pytest.raises(UnlearningError, match="own loader"):
        h.trainer().fit(h.Net(), Own(h.vectors()))
    (trainer := h.trainer()).fit(h.Net(), Own(h.vectors(), val_steers=False))
    assert "val_loss" in trainer.callback_metrics
