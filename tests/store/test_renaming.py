import shutil

import pytest
from torch.utils.data import TensorDataset

from tests import helpers as h
from torch_unlearn import ImageFolder, UnlearningError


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
