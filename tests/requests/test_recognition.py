"""Law 4 when a dataset is renamed, split, reordered or preprocessed otherwise, and what must not be taken for that."""

import shutil
from pathlib import Path

import datasets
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
    record_request,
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
    assert left_out(keep_all("second", ids=ids)) == list(range(50)) and main(["status", "run"]) == 0


def test_ids_that_were_erased_unread_may_change_only_once_the_dataset_has_been_seen():
    data = h.saved(ids=h.names())[2]
    (outside,), renamed = h.outside(data), [f"new{index}" for index in range(120)]
    assert unlearn_checkpoint("run/model.ckpt", ids=h.names()[outside]).done
    with pytest.raises(UnlearningError, match="by other ids"):
        h.fit(ids=renamed)
    assert data.unlearn([]).done
    assert left_out(keep_all("second", ids=renamed)) == [outside]


def test_an_unread_id_that_its_dataset_no_longer_has_is_gone():
    data = h.saved(ids=h.names())[2]
    (outside,) = h.outside(data)
    unlearn_checkpoint("run/model.ckpt", ids=h.names()[outside])
    rest = [index for index in range(120) if index != outside]
    data.reselect(Subset(h.vectors(), rest), ids=[h.names()[index] for index in rest])
    assert left_out(keep_all("second", Subset(h.vectors(), rest), ids=[f"new{index}" for index in rest])) == []


def test_an_unread_id_keeps_a_run_with_other_ids_pending_until_the_dataset_is_given():
    keep_all("other", ids=[f"other{index}" for index in range(120)])
    data = h.saved(ids=h.names())[2]
    (outside,) = h.outside(data)
    (reason,) = unlearn_checkpoint("run/model.ckpt", ids=h.names()[outside]).pending
    assert "other.ckpt may hold" in reason and len(core_of("other")) == 120
    assert data.unlearn([]).done and f"other{outside}" not in core_of("other") and len(core_of("other")) == 119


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


@pytest.mark.parametrize("subjects", [OWNERS, [1000 + index // 6 for index in range(120)]])
def test_a_subject_is_one_person_in_every_dataset(subjects):
    for seed, name in enumerate(("churn", "fraud")):
        keep_all(name, h.vectors(seed=seed), subjects=subjects, name=name)
    assert unlearn_checkpoint("run/churn.ckpt", subjects=subjects[0]).done
    assert core_of("churn") == core_of("fraud") == list(range(6, 120))
    assert left_out(keep_all("next", h.vectors(seed=2), subjects=subjects[::-1])) == list(range(114, 120))
    assert erasure_status("run", subjects=subjects[0])[0]["state"] == "erased"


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


def test_data_with_nothing_in_common_is_left_alone():
    inputs, labels = h.blobs()
    first = keep_all("first", ids=h.names())
    keep_all("second", TensorDataset(2 * inputs, labels), ids=h.names())
    assert first.unlearn([7, 8]).done and core_of("second") == h.names()
    assert left_out(keep_all("third", TensorDataset(2 * inputs, labels), ids=h.names())) == []


class Jointly(Scaled):
    """Preprocessing in `transforms`, as torchvision's datasets for segmentation and detection have it."""

    def __init__(self, factor):
        super().__init__(1)
        self.transform, self.transforms = None, lambda inputs, label: (inputs * factor, label)

    def __getitem__(self, index):
        return self.transforms(*TensorDataset.__getitem__(self, index))


def hugging_face(factor):
    inputs, labels = h.blobs()
    rows = datasets.Dataset.from_dict({"values": inputs.tolist(), "label": labels.tolist()})
    return rows.with_transform(lambda batch: {"x": factor * torch.tensor(batch["values"]), "label": batch["label"]})


@pytest.mark.parametrize("make", [Jointly, hugging_face])
def test_content_is_the_input_before_any_transform(make):
    keep_all("first", make(1)).unlearn([7])
    assert left_out(keep_all("second", Subset(make(2), range(119, -1, -1)))) == [112]


@pytest.mark.parametrize("ids", [None, h.names()])
def test_equal_rows_take_nobody_else(ids):
    inputs, labels = h.blobs(6)
    coarse = TensorDataset(inputs.repeat(20, 1), labels.repeat(20))
    keep_all("other", coarse, ids=ids, subjects=OWNERS)
    assert keep_all("first", coarse, ids=ids, subjects=OWNERS).unlearn(subjects=["person0", "person1"]).done
    assert len(core_of("other")) == len(core_of("first")) == 108
    # Their rows are deleted, and others with the same contents move up to their positions.
    rest = keep_all("second", Subset(coarse, range(12, 120)), ids=ids and ids[12:], subjects=OWNERS[12:])
    assert left_out(rest) == []


@pytest.mark.parametrize("has_repeats", [False, True])
def test_another_persons_exact_copy_goes_only_from_a_table_without_equal_rows(has_repeats):
    keep_all("first", subjects=OWNERS).unlearn(subjects="person0")
    rows = [0, *range(60, 70), *[60] * has_repeats]
    later = keep_all("second", Subset(h.vectors(), rows), ids=h.names(len(rows)), subjects=["bo"] * len(rows))
    assert left_out(later) == ([] if has_repeats else [0])


def test_a_position_counts_only_until_its_content_has_been_read():
    keep_all("first").unlearn([7])
    inputs, labels = h.blobs()
    inputs[7] += 1
    assert left_out(keep_all("second", TensorDataset(inputs, labels))) == []


def test_an_id_stays_out_when_its_example_is_edited():
    keep_all("first", ids=h.names()).unlearn([7])
    inputs, labels = h.blobs()
    inputs[7] += 1
    assert left_out(keep_all("second", TensorDataset(inputs, labels), ids=h.names())) == [7]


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
        return keep_all(name, TensorDataset(inputs.flip(0), labels.flip(0)), ids=ids, subjects=list(range(200, 320)))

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
    assert left_out(h.fit(dataset=data.train_dataset, budget=240)[2]) == [(copy + 120) % 240]


@pytest.mark.parametrize("spell", [str.upper, "\u200b{}".format, '"{}"'.format, "• {}".format])
def test_a_misspelt_id_is_refused_if_it_can_be_checked_and_else_stays_out(spell):
    data = h.saved(ids=h.names())[2]
    inside, outside, before = h.names()[data.queried_indices[0]], h.names()[h.outside(data)[0]], h.contents()
    with pytest.raises(UnlearningError, match=f"'{inside}' is in the core"):
        unlearn_checkpoint("run/model.ckpt", ids=[spell(inside)])
    with pytest.raises(UnlearningError, match=f"'{outside}' is in the dataset"):
        data.unlearn(ids=[spell(outside)])
    with pytest.raises(UnlearningError, match="a core has it in another spelling"):
        record_request("run", ids=[spell(inside)])
    assert h.contents() == before
    assert unlearn_checkpoint("run/model.ckpt", ids=[spell(outside)]).done
    assert left_out(keep_all("second", ids=h.names())) == [h.names().index(outside)]


@pytest.mark.parametrize("spell", [str.upper, "\u200b{}".format, '"{}"'.format, "• {}".format])
def test_every_spelling_of_a_subject_is_the_same_person(spell):
    keep_all("first", subjects=OWNERS)
    assert unlearn_checkpoint("run/first.ckpt", subjects=[spell("person0")]).removed == list(range(6))
    respelt = [name.title() for name in OWNERS]
    assert left_out(keep_all("second", h.vectors(seed=1), subjects=respelt)) == list(range(6))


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
