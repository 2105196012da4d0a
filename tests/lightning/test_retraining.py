import copy
import random
import shutil
import tempfile
from pathlib import Path

import numpy as np
import pytest
import torch
import torchvision
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from lightning.pytorch.callbacks import ModelCheckpoint

from tests import helpers as h
from tests.lightning import variants
from torch_unlearn import (
    ImageClassifier,
    PendingError,
    UnlearningDataModule,
    UnlearningError,
    unlearn_checkpoint,
    verify_checkpoint,
)
from torch_unlearn.checkpoint.status import status


def test_every_variant_equals_a_fresh_process_after_each_deletion():
    jobs, states, rows = [], [], h.vectors()
    for name in variants.NAMES:
        _, model, data = variants.fit(name, rows, name, workers=2)
        # The last request leaves 17 examples, one more than two batches.
        for count in (1, 2, 4):
            before = h.copy_state(model)
            assert data.unlearn(data.queried_indices[:count]).retrained and not h.same(before, model)
            jobs.append(
                (name, [tuple(part.clone() for part in rows[i]) for i in data.queried_indices], data.queried_ids)
            )
            states.append(h.copy_state(model))
    torch.save(jobs, "jobs.pt")
    h.python(variants.__file__, "jobs.pt", "fresh.pt")
    pairs = zip(jobs, states, torch.load("fresh.pt"), strict=True)
    assert [job[0] for job, state, fresh in pairs if not h.same(state, dict(fresh))] == []


@settings(derandomize=True, database=None, max_examples=6, deadline=None, suppress_health_check=list(HealthCheck))
@given(st.lists(st.lists(st.integers(0, 119), max_size=20), max_size=3))
def test_law_2_for_any_requests(requests):
    _, model, data = h.fit(h.Net(), root=tempfile.mkdtemp())
    for request in requests:
        data.unlearn(request)
    assert h.same(model, h.fit_survivors(data, h.Net(), tempfile.mkdtemp())[1])


def test_law_3_a_marked_example_is_found_nowhere():
    trainer, model, data = variants.fit("stopping", h.vectors(), "run")
    index = data.queried_indices[5]
    mark = h.blobs()[0][index].numpy().tobytes()
    assert mark in h.reachable(model.seen) and mark in h.reachable(model.inputs)
    fingerprint = data.state_dict()["fingerprints"][5].numpy().tobytes()
    assert h.holders(fingerprint)
    data.unlearn(index)
    memory = h.reachable(trainer, model, data, data.state_dict())
    assert mark not in memory and fingerprint not in memory and not h.holders(fingerprint)


def test_a_request_reads_what_it_erases_and_a_retraining_the_core_once_over():
    rows = h.Watched(h.vectors())
    trainer, model, data = h.fit(h.Net(), rows)
    before, files = h.copy_state(model), h.contents("run/checkpoints")
    rows.reads.clear()
    assert not data.unlearn(h.outside(data, 5)).retrained
    assert rows.reads == h.outside(data, 5) and h.same(before, model) and files == h.contents("run/checkpoints")
    rows.reads.clear()
    data.unlearn(erased := data.queried_indices[:4])
    assert sorted(rows.reads) == sorted(erased + data.queried_indices * 3)
    assert len(trainer.predict(model, torch.utils.data.DataLoader(rows, batch_size=60))) == 2


def test_global_random_state_is_left_alone():
    def state():
        return torch.get_rng_state().tolist(), np.random.get_state()[1].tolist(), random.getstate()

    before = state()
    _, _, data = variants.fit("augmented", h.vectors(), "run")
    data.unlearn(data.queried_indices[0])
    data.reselect()
    assert state() == before


def test_augmentation_varies_by_epoch_and_not_by_company():
    def seen(indices):
        _, model, _ = h.fit(
            h.Net(),
            [h.vectors()[i] for i in indices],
            f"run{len(indices)}",
            ids=indices,
            train_transform=variants.jitter,
        )
        return {row.numpy().tobytes() for row in torch.cat(model.seen)}

    few = seen([3, 4, 5])
    assert len(few) == 6 and few < seen(list(range(20)))


@pytest.mark.parametrize("last", [True, "link"])
def test_checkpoints_lead_to_the_new_model(last):
    saver = ModelCheckpoint(save_last=last)
    trainer, model, data = h.saved(h.Net(), callbacks=[saver])
    trainer.save_checkpoint("run/small.ckpt", weights_only=True)
    old = str(Path(saver.best_model_path).resolve())
    receipt = data.unlearn(data.queried_indices[:10])
    assert sorted(path.name for path in Path("run/checkpoints").iterdir()) == ["epoch=1-step=4.ckpt", "last.ckpt"]
    assert (
        receipt.deleted == [old]
        and len(receipt.replaced) == 4
        and Path(saver.last_model_path).is_symlink() == (last == "link")
    )
    for path in (saver.best_model_path, saver.last_model_path, "run/model.ckpt", "run/small.ckpt"):
        assert h.same(h.weights(path), model)
    assert not h.holders(b".unlearn-staging", "run/checkpoints") and "optimizer_states" not in torch.load(
        "run/small.ckpt"
    )


def test_a_failed_retraining_stays_pending_and_the_model_is_not_served(monkeypatch):
    trainer, model, data = h.saved(h.Net(), val_dataset=h.vectors(9, 1), callbacks=[ModelCheckpoint(save_last=True)])
    index, files = data.queried_indices[0], h.contents("run/checkpoints")
    monkeypatch.setattr(h.Net, "fail_at", 4)
    with pytest.raises(PendingError, match="boom"):
        data.unlearn(index)
    assert files == h.contents("run/checkpoints") and status("run")[0]["requests"][0]["done"] is None
    for use in (
        lambda: model(h.blobs()[0]),
        lambda: trainer.validate(model, data),
        lambda: trainer.save_checkpoint("x.ckpt"),
    ):
        with pytest.raises(UnlearningError, match="pending"):
            use()
    monkeypatch.setattr(h.Net, "fail_at", None)
    assert data.unlearn([]).retrained and status("run")[0]["requests"][0]["done"] and index not in data.queried_ids
    assert h.same(model, h.fit_survivors(data, h.Net())[1]) and h.same(h.weights("run/checkpoints/last.ckpt"), model)


def test_the_core_can_shrink_to_one_example_and_to_none():
    trainer, model, data = h.fit(h.Net())
    data.unlearn(data.queried_indices[1:])
    assert not h.same(model, h.Net())
    data.unlearn(data.queried_indices)
    assert h.same(model, h.Net()) and h.same(h.weights(trainer.checkpoint_callback.best_model_path), h.Net())


def test_reselect_equals_a_first_fit():
    _, model, data = h.saved(h.Net())
    erased = data.queried_indices[:6]
    data.unlearn(erased)
    data.reselect()
    kept = [i for i in range(120) if i not in erased]
    _, fresh, _ = h.fit(h.Net(), [h.vectors()[i] for i in kept], "fresh", ids=kept)
    assert h.same(model, fresh) and h.same(h.weights("run/model.ckpt"), fresh)


@pytest.mark.parametrize("kept", ["", "model", "model and data"])
def test_a_resumed_fit_keeps_its_core_and_retrains_from_the_start(kept):
    _, model, data = h.saved(h.Net())
    core = data.queried_ids
    model = model if "model" in kept else h.Net(seed=5)
    data = data if "data" in kept else UnlearningDataModule(h.vectors(), batch_size=8)
    resumed = h.trainer(budget=50, max_epochs=3)
    resumed.fit(model, data, ckpt_path="run/model.ckpt")
    assert data.queried_ids == core
    with pytest.raises(UnlearningError, match=r"cannot compare.*resumed"):
        verify_checkpoint(resumed.checkpoint_callback.best_model_path)
    assert data.unlearn(core[0]).done
    fresh = h.fit_survivors(data, h.Net(), options={"max_epochs": 3})[1]
    assert h.same(model, fresh) and len(model.seen) == len(fresh.seen)


def test_a_trained_model_cannot_start_a_run_and_its_run_still_stands():
    _, model, data = h.fit(h.Net())
    with pytest.raises(UnlearningError, match="already trained"):
        h.trainer().fit(model, data)
    data.unlearn(data.queried_indices[0])
    assert h.same(model, h.fit_survivors(data, h.Net())[1])


def test_files_can_be_removed_from_an_image_folder():
    h.photos("pets")
    template = ImageClassifier(3)

    def build(root="run", **options):
        flips = torchvision.transforms.v2.RandomHorizontalFlip()
        data = UnlearningDataModule(torchvision.datasets.ImageFolder("pets"), train_transform=flips, **options)
        return h.trainer(root, budget=18), copy.deepcopy(template), data

    trainer, model, data = build()
    trainer.fit(model, data)
    trainer.save_checkpoint("run/model.ckpt")
    core = data.queried_ids
    cats, (missing, changed, *_) = [id_ for id_ in core if "cat" in id_], [id_ for id_ in core if "cat" not in id_]
    for path in [path for path in Path("pets").rglob("*.png") if path.relative_to("pets").as_posix() not in core]:
        path.unlink()
    shutil.rmtree("pets/cat")
    Path("pets", missing).unlink()
    shutil.copy(Path("pets", core[-1]), Path("pets", changed))
    for forget in (data.unlearn, lambda ids: unlearn_checkpoint("run/model.ckpt", ids=ids, build=build)):
        with pytest.raises(PendingError, match=rf"(?s)missing: '{missing}'; changed: '{changed}'.*unlearn\(ids="):
            forget(ids=cats)
    unlearn_checkpoint("run/model.ckpt", ids=[*cats, missing, changed], build=build)
    Path("pets", changed).unlink()
    Path("fresh").mkdir()
    trainer, fresh, data = build("fresh", classes=[None, "dog", "eel"], ledger="fresh/unlearning.sqlite")
    trainer.fit(fresh, data)
    assert h.same(h.weights("run/model.ckpt"), fresh)
