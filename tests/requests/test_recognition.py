"""Law 4 when a dataset is renamed, split, reordered or preprocessed otherwise, and what must not be taken for that."""

import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from torch.utils.data import Subset, TensorDataset

from tests import helpers as h
from torch_unlearn import (
    ImageFolder,
    LinearProbe,
    UnlearningDataModule,
    UnlearningError,
    erasure_status,
    export_checkpoint,
    unlearn_checkpoint,
)
from torch_unlearn.cli.main import main

OWNERS = [f"person{index // 6}" for index in range(120)]
pytestmark = pytest.mark.filterwarnings("ignore:The request is pending")


def keep_all(run, dataset=None, **options):
    """A run whose core is all that was not erased. Its one file is run/RUN.ckpt."""
    bare = {"enable_checkpointing": False}
    return h.saved(path=f"run/{run}.ckpt", dataset=dataset, budget=120, options=bare, **options)[2]


def core_of(name):
    return LinearProbe.load_from_checkpoint(f"run/{name}.ckpt").head.queried_ids


def left_out(data):
    return sorted(set(range(len(data.train_dataset))) - set(data.queried_indices))


def folder(root, scale=64):
    return ImageFolder(root, transform=lambda image: torch.tensor(np.asarray(image)[0, :8, 0]) / scale)


class Scaled(TensorDataset):
    """Preprocessing in a `transform`, as torchvision's datasets have it."""

    def __init__(self, factor):
        super().__init__(*h.blobs())
        self.transform = lambda inputs: inputs * factor

    def __getitem__(self, index):
        inputs, label = super().__getitem__(index)
        return self.transform(inputs), label


@pytest.mark.parametrize(
    ("old", "new", "root", "new_id"),
    [
        ("photos/cat/0.png", "photos/cat/kitten.png", "photos", "cat/kitten.png"),
        ("photos/cat/0.png", "photos/dog/9.png", "photos", "dog/9.png"),
        ("photos/cat", "photos/felines", "photos", "felines/0.png"),
        ("photos", "photos_2027", "photos_2027", "cat/0.png"),
    ],
)
@pytest.mark.parametrize("is_live", [True, False])
def test_a_renamed_photo_stays_out(old, new, root, new_id, is_live):
    data = keep_all("first", folder(h.photos("photos")))
    assert (data.unlearn(ids="cat/0.png") if is_live else unlearn_checkpoint("run/first.ckpt", ids="cat/0.png")).done
    Path(old).rename(new)
    rerun = keep_all("second", folder(root, scale=255))
    assert len(rerun.queried_ids) == 23 and new_id not in rerun.queried_ids


def test_an_example_that_was_erased_unread_is_known_by_content_once_a_selection_has_met_it():
    data = h.saved(dataset=folder(h.photos("photos")), budget=6)[2]
    erased = data.source.dataset_ids.ids[h.outside(data)[0]]
    assert unlearn_checkpoint("run/model.ckpt", ids=erased).unverified == [erased]
    data.reselect()
    Path("photos", erased).rename("photos/eel/new.png")
    rerun = keep_all("second", folder("photos"))
    assert len(rerun.queried_ids) == 23 and "eel/new.png" not in rerun.queried_ids


def test_erasures_under_two_names_of_one_folder_add_up():
    shutil.copytree(h.photos("photos"), "copy")
    keep_all("first", folder("photos"))
    keep_all("second", folder("copy"), name="mine")
    assert unlearn_checkpoint("run/first.ckpt", ids="cat/0.png").done
    assert unlearn_checkpoint("run/second.ckpt", ids="dog/0.png").done
    assert core_of("first") == core_of("second") == keep_all("third", folder("photos")).queried_ids
    assert len(core_of("first")) == 22


def test_a_run_of_which_only_an_export_is_left_keeps_a_request_pending():
    shutil.copytree(h.photos("photos"), "copy")
    keep_all("first", folder("photos"))
    export = export_checkpoint("run/first.ckpt", "run/first.safetensors")
    Path("run/first.ckpt").unlink()
    data = keep_all("second", folder("copy"))
    (reason,) = data.unlearn(ids="cat/0.png").pending
    assert str(export) in reason
    receipt = data.unlearn([], purge=True)
    assert receipt.done and receipt.deleted == [str(export)] and not export.exists()


@pytest.mark.parametrize("ids", [h.names(), list(range(119, -1, -1)), list(range(1000, 1120))])
@pytest.mark.parametrize("is_live", [True, False])
def test_ids_may_be_added_after_an_erasure_by_index(ids, is_live):
    data = h.saved()[2]
    assert (data.unlearn(range(50)) if is_live else unlearn_checkpoint("run/model.ckpt", range(50))).done
    assert left_out(keep_all("second", ids=ids)) == list(range(50))


@pytest.mark.parametrize("kind", ["ids", "subjects"])
def test_names_that_were_erased_unread_may_change_only_once_the_dataset_has_been_seen(kind):
    names = {"ids": h.names(), "subjects": [f"person{index}" for index in range(120)]}
    data = h.saved(**names)[2]
    (outside,), renamed = h.outside(data), names | {kind: [f"new{index}" for index in range(120)]}
    assert unlearn_checkpoint("run/model.ckpt", **{kind: names[kind][outside]}).done
    with pytest.raises(UnlearningError, match=f"under other {kind}"):
        h.fit(**renamed)
    assert data.unlearn(**{kind: names[kind][outside]}).done
    assert left_out(keep_all("second", **renamed)) == [outside]


def test_changed_ids_leave_out_the_example_and_not_its_old_number():
    keep_all("first", ids=list(range(120))).unlearn(ids=[0, 1])
    second = keep_all("second", ids=list(range(119, -1, -1)))
    assert left_out(second) == [0, 1]
    assert second.unlearn(ids=[0]).done and core_of("first") == list(range(2, 119))


def test_a_request_reaches_every_fold_and_no_fold_is_refused():
    folds = [[index for index in range(120) if index // 40 != fold] for fold in range(3)]
    first, _ = (keep_all(f"fold{n}", Subset(h.vectors(), folds[n])) for n in (0, 1))
    assert first.unlearn([folds[0].index(50), folds[0].index(100)]).done
    assert set(folds[1]) - {folds[1][index] for index in core_of("fold1")} == {100}
    assert [folds[2][index] for index in left_out(keep_all("fold2", Subset(h.vectors(), folds[2])))] == [50]


def test_a_person_is_not_reported_as_gone_while_a_disjoint_half_has_that_name():
    for half in (0, 1):
        keep_all(f"half{half}", Subset(h.vectors(), range(half, 120, 2)), subjects=OWNERS[half::2])
    before = Path("run/half1.ckpt").read_bytes()
    (reason,) = unlearn_checkpoint("run/half0.ckpt", subjects="person0").pending
    assert "half1.ckpt may hold" in reason and Path("run/half1.ckpt").read_bytes() == before
    assert unlearn_checkpoint("run/half0.ckpt", [59]).done
    assert unlearn_checkpoint("run/half1.ckpt", subjects="person0").done and core_of("half1") == list(range(3, 60))
    assert erasure_status("run", subjects="person0")[0]["state"] == "erased"


def test_an_erased_example_is_left_out_of_the_test_set_that_it_moves_to():
    keep_all("first").unlearn([100])
    data = keep_all("second", Subset(h.vectors(), range(90)), test_dataset=Subset(h.vectors(), range(90, 120)))
    tested = torch.cat([inputs for inputs, _ in data.test_dataloader()])
    assert torch.equal(tested, h.blobs()[0][[*range(90, 100), *range(101, 120)]])


def test_another_transform_changes_nothing():
    keep_all("first", Scaled(1)).unlearn([7])
    second = keep_all("second", Scaled(2))
    assert left_out(second) == [7]
    assert second.unlearn([8]).done and core_of("first") == core_of("second")


def test_preprocessing_that_hides_the_content_leaves_a_doubt_until_the_user_decides():
    inputs, labels = h.blobs()
    first = keep_all("first")
    keep_all("second", TensorDataset(2 * inputs, labels))
    before = Path("run/second.ckpt").read_bytes()
    assert "second.ckpt may hold" in first.unlearn([7, 8]).pending[0]
    assert Path("run/second.ckpt").read_bytes() == before
    assert left_out(keep_all("third", TensorDataset(2 * inputs, labels))) == [7, 8]
    # Example 7 is the same there, and example 8 is not.
    assert unlearn_checkpoint("run/second.ckpt", [7]).done and main(["readmit", "run/second.ckpt", "--ids", "8"]) == 0
    assert first.unlearn([]).done and 8 in core_of("second") and 8 not in core_of("first")
    assert left_out(keep_all("fourth")) == [7, 8]


def test_a_name_that_the_user_gave_needs_no_confirmation():
    inputs, labels = h.blobs()
    options = {"name": "survey", "ids": h.names(), "subjects": OWNERS}
    keep_all("first", **options)
    assert keep_all("second", TensorDataset(2 * inputs, labels), **options).unlearn(subjects="person0").done
    assert core_of("first") == h.names()[6:]


@pytest.mark.parametrize("ids", [None, list(range(120))])
@pytest.mark.parametrize("is_live", [True, False])
def test_unrelated_data_with_the_same_numbers_is_left_alone(ids, is_live):
    def unrelated(name):
        inputs, labels = h.blobs(seed=1)
        return keep_all(name, TensorDataset(inputs.flip(0), labels.flip(0)), ids=ids, subjects=list(range(120)))

    unrelated("unrelated")
    data, before = keep_all("own", ids=ids, subjects=list(range(120))), Path("run/unrelated.ckpt").read_bytes()
    request = {"ids": range(30), "subjects": range(30, 60)}
    assert (data.unlearn(**request) if is_live else unlearn_checkpoint("run/own.ckpt", **request)).done
    assert Path("run/unrelated.ckpt").read_bytes() == before and left_out(unrelated("again")) == []


@pytest.mark.parametrize("is_in_core", [True, False])
def test_a_copy_in_the_core_survives_and_is_named(is_in_core):
    inputs, labels = h.blobs()
    data = h.saved(dataset=TensorDataset(inputs.repeat(2, 1), labels.repeat(2)), budget=100)[2]
    core = set(data.queried_indices)
    copy = min(index for index in core if ((index + 120) % 240 in core) == is_in_core)
    receipt = data.unlearn([(copy + 120) % 240])
    assert receipt.done and receipt.copies == [copy] and copy in core_of("model")
    assert not data.unlearn([]).retrained
    assert left_out(h.fit(dataset=data.train_dataset, budget=240)[2]) == [copy % 120, copy % 120 + 120]


@pytest.mark.parametrize("spell", [str.upper, "\u200b{}".format, '"{}"'.format, "• {}".format])
@pytest.mark.parametrize("kind", ["ids", "subjects"])
def test_a_misspelt_name_is_refused_if_it_can_be_checked_and_else_stays_out(spell, kind):
    names = {"ids": h.names(), "subjects": [f"person{index}" for index in range(120)]}
    data = h.saved(**names)[2]
    inside, (outside,), before = data.queried_indices[0], h.outside(data), h.contents()
    with pytest.raises(UnlearningError, match=f"'{names[kind][inside]}' is in the core"):
        unlearn_checkpoint("run/model.ckpt", **{kind: [spell(names[kind][inside])]})
    with pytest.raises(UnlearningError, match=f"'{names[kind][outside]}' is in the dataset"):
        data.unlearn(**{kind: [spell(names[kind][outside])]})
    assert h.contents() == before
    assert unlearn_checkpoint("run/model.ckpt", **{kind: [spell(names[kind][outside])]}).done
    assert left_out(keep_all("second", **names)) == [outside]


@pytest.mark.parametrize("is_live", [True, False])
@pytest.mark.parametrize("readmitting_run", [0, 1])
def test_a_readmission_undoes_an_erasure_under_every_name(is_live, readmitting_run):
    runs = [h.saved(ids=h.names(), subjects=OWNERS)[2]]
    request = {"subjects": ["person0", "person1"]}
    assert (runs[0].unlearn(**request) if is_live else unlearn_checkpoint("run/model.ckpt", **request)).done
    runs.append(keep_all("without", Subset(h.vectors(), range(12, 120)), subjects=OWNERS[12:], name="cleaned"))
    assert left_out(keep_all("renamed", subjects=OWNERS, name="renamed")) == list(range(12))
    with pytest.raises(UnlearningError, match="readmit that subject" if is_live else "no erasure"):
        runs[0].readmit(ids=h.names()[0])
    runs[readmitting_run].readmit(subjects="person0")
    assert left_out(keep_all("again", ids=h.names(), subjects=OWNERS)) == list(range(6, 12))
    assert left_out(again := keep_all("renamed_again", subjects=OWNERS, name="renamed")) == list(range(6, 12))
    assert again.unlearn(subjects="person0").done and core_of("again") == h.names()[12:]


def test_a_person_who_was_erased_twice_is_readmitted_once():
    first = keep_all("first", ids=h.names(), subjects=OWNERS)
    second = keep_all("second", subjects=OWNERS)
    assert first.unlearn(subjects="person0").done and second.unlearn(subjects="person0").done
    first.readmit(subjects="person0")
    assert left_out(keep_all("third", subjects=OWNERS)) == []


def test_readmitting_a_person_leaves_the_erasure_of_their_one_example():
    data = keep_all("first", ids=h.names(), subjects=OWNERS)
    data.unlearn(ids=h.names()[0], subjects="person0")
    data.readmit(subjects="person0")
    assert left_out(keep_all("second", subjects=OWNERS)) == [0]


def test_a_request_reads_only_the_examples_that_it_erases():
    rows = h.Watched(h.vectors())
    data = keep_all("first", rows, subjects=OWNERS)
    rows.reads.clear()
    data.unlearn(subjects="person1")
    assert set(rows.reads) == set(range(6, 12))
    rows.reads.clear()
    h.trainer().fit(LinearProbe(None, 3), UnlearningDataModule(rows, subjects=OWNERS))
    assert set(rows.reads) == set(range(120)) - set(range(6, 12))
