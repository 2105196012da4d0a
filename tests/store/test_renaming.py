import shutil
from pathlib import Path

import pytest
from torch.utils.data import TensorDataset

from tests import helpers as h
from torch_unlearn import ImageFolder, UnlearningError, export_checkpoint, unlearn_checkpoint, verify_checkpoint
from torch_unlearn.checkpoint.status import status


class Renamed(TensorDataset):
    pass


@pytest.fixture
def copied():
    h.fit(dataset=ImageFolder(h.photos("photos")))[2].unlearn(ids="cat/0.png")
    return ImageFolder(shutil.copytree("photos", "photos_new"))


def test_law_4_a_copied_folder_is_refused_until_it_is_named(copied):
    with pytest.raises(UnlearningError, match=r"name='photos' .* name='photos_new'"):
        h.fit(dataset=copied)
    core = h.fit(dataset=copied, name="photos")[2].queried_ids
    assert len(core) == 23 and "cat/0.png" not in core


def test_a_chosen_name_declares_another_dataset(copied):
    with pytest.warns(UserWarning, match="NOT left out"):
        assert "cat/0.png" in h.fit(dataset=copied, name="photos_new")[2].queried_ids


def test_law_4_erasures_under_both_names_do_not_hide_each_other():
    shutil.copytree(h.photos("photos"), "photos_new")
    old, new = (h.fit(dataset=ImageFolder(name))[2] for name in ("photos", "photos_new"))
    for path in Path("run/checkpoints").iterdir():
        path.unlink()
    old.unlearn(ids="cat/0.png")
    new.unlearn(ids="dog/0.png")
    with pytest.raises(UnlearningError, match="erased from 'photos'"):
        new.reselect()


@pytest.mark.parametrize("count", [120, 90])
def test_law_4_the_same_rows_in_another_class_are_refused(count):
    h.fit()[2].unlearn(7)
    with pytest.raises(UnlearningError, match="name='TensorDataset'"):
        h.fit(dataset=Renamed(*(part[:count] for part in h.blobs())))


def test_other_rows_in_another_class_are_another_dataset():
    h.fit()[2].unlearn(7)
    assert 7 in h.fit(dataset=Renamed(*h.blobs(seed=1)), budget=120)[2].queried_ids


def two_models(old, new, **options):
    for path, dataset in (("run/old.ckpt", old), ("run/new.ckpt", new)):
        data = h.saved(path=path, dataset=dataset, options={"enable_checkpointing": False}, **options)[2]
    return data


def all_done():
    return all(request["done"] for dataset in status("run") for request in dataset["requests"])


@pytest.mark.parametrize("request_", [{"ids": "cat/0.png"}, {"subjects": "ann"}])
@pytest.mark.parametrize("size", [None, 8])
def test_law_5_a_model_of_the_same_data_under_another_name_keeps_a_request_pending(request_, size):
    shutil.copytree(h.photos("photos"), "photos_new")
    two_models(ImageFolder("photos"), ImageFolder("photos_new", size=size), subjects=["ann", "bo"] * 12)
    assert not unlearn_checkpoint("run/new.ckpt", dry_run=True, **request_).done
    (advice,) = unlearn_checkpoint("run/new.ckpt", purge=True, **request_).pending
    assert "old.ckpt" in advice and "'photos'" in advice
    assert not unlearn_checkpoint("run/new.ckpt").done and not all_done()
    with pytest.raises(UnlearningError, match="still holds"):
        export_checkpoint("run/old.ckpt", "old.safetensors")
    assert unlearn_checkpoint("run/old.ckpt").done and verify_checkpoint("run/old.ckpt")
    assert unlearn_checkpoint("run/new.ckpt").done and all_done()
    assert not h.holders(b"cat/0.png", "run")


def test_an_erasure_from_before_a_chosen_name_holds_no_later_request_up(copied):
    with pytest.warns(UserWarning, match="NOT left out"):
        h.saved(path="run/new.ckpt", dataset=copied, name="photos_new")
    old = "run/checkpoints/epoch=0-step=1.ckpt"
    assert not unlearn_checkpoint(old, ids="dog/0.png").done
    assert unlearn_checkpoint("run/new.ckpt").done and unlearn_checkpoint(old).done and all_done()


def test_law_5_an_example_that_only_the_other_name_used_is_pending_until_that_file_goes():
    old = h.saved(path="run/old.ckpt", budget=60, options={"enable_checkpointing": False})[2]
    new = h.fit(dataset=Renamed(*h.blobs()))[2]
    with pytest.warns(UserWarning, match="pending"):
        assert not new.unlearn(min(set(old.queried_ids) - set(new.queried_ids))).done
    assert not all_done()
    Path("run/old.ckpt").unlink()
    assert new.unlearn([]).done


def test_other_data_with_the_same_ids_holds_no_request_up():
    data = two_models(h.vectors(), Renamed(*h.blobs(seed=1)), budget=120)
    assert data.unlearn(7).done and all_done()
