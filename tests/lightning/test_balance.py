"""`balance=True`, and the weighted sampler that it stands in for."""

from types import SimpleNamespace

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.utils.data import RandomSampler, TensorDataset, WeightedRandomSampler

from tests import helpers as h
from tests.lightning import kit
from torch_unlearn import Uniform, UnlearningDataModule, UnlearningError, unlearn_checkpoint, verify_checkpoint
from torch_unlearn.core.ids import id_hashes, mix
from torch_unlearn.data.batches import PerClassBatchSampler, balanced_draws

INPUTS = h.blobs()[0]
LABELS = torch.tensor([0] * 7 + [1] * 2 + [2]).repeat(12)
SKEWED = TensorDataset(INPUTS, LABELS)


def jitter(inputs):
    return inputs + 0.01 * torch.randn(8)


@settings(max_examples=60, deadline=None, derandomize=True, database=None)
@given(st.lists(st.integers(0, 4), min_size=1, max_size=40), st.integers(0, 99))
def test_classes_and_their_examples_take_turns_however_they_are_listed(labels, epoch):
    labels, hashes = np.array(labels), mix(id_hashes(list(range(len(labels)))), epoch)
    drawn, repeats = balanced_draws(hashes, labels)
    times = np.bincount(drawn, minlength=len(labels))
    assert len(set(zip(drawn.tolist(), repeats.tolist(), strict=True))) == len(drawn) == len(labels)
    assert np.ptp([times[labels == label].sum() for label in set(labels)]) <= 1
    assert all(np.ptp(times[labels == label]) <= 1 for label in set(labels))
    backwards, _ = balanced_draws(hashes[::-1], 9 - labels[::-1])
    assert np.array_equal(hashes[::-1][backwards], hashes[drawn])


def test_a_weighted_sampler_balances_the_surviving_core():
    sampler = WeightedRandomSampler(1 / LABELS.bincount()[LABELS], 120)
    data = h.fit(h.Net(), SKEWED, options={"sampler": Uniform(60)}, sampler=sampler, train_transform=jitter)[2]
    data.unlearn([index for index in data.queried_indices if LABELS[index] == 0][:12])
    inputs, labels = map(torch.cat, zip(*data.train_dataloader(), strict=True))
    assert data.class_counts.min() < 10 and labels.bincount().tolist() == [16, 16, 16]
    assert len(inputs.unique(dim=0)) == 48, "each draw of a rare example is augmented anew"


def test_laws_1_and_2_hold_to_the_bit():
    options = {"balance": True, "train_transform": jitter}
    _, model, data = h.fit(h.Net(), SKEWED, **options)
    kept = sorted({*data.queried_indices, *range(0, 120, 10)})
    assert h.same(model, h.fit(h.Net(), [SKEWED[index] for index in kept], "fewer", ids=kept, **options)[1])
    assert not h.same(model, h.fit(h.Net(), SKEWED, "plain", train_transform=jitter)[1])
    data.unlearn(data.queried_indices[:3])
    data.unlearn([index for index in data.queried_indices if LABELS[index] == 1])
    assert h.same(model, h.fit_survivors(data, h.Net(), **options)[1])


def test_a_retraining_without_the_runs_balance_is_ruled_out():
    data = h.saved(h.Net(), balance=True)[2]
    built = h.trainer(), h.Net(), UnlearningDataModule(h.vectors(), batch_size=8)
    with pytest.warns(UserWarning, match="balance was True and is False"):
        assert not unlearn_checkpoint("run/model.ckpt", data.queried_indices[:1], lambda: built).retrained


@pytest.mark.parametrize(
    ("sampler", "message"),
    [
        (WeightedRandomSampler(torch.arange(1, 121), 120), "one class different weights"),
        (WeightedRandomSampler(torch.ones(120), 60, replacement=False), "replacement=False"),
        (WeightedRandomSampler(torch.ones(3), 120), "3 weights for 120 examples"),
        (RandomSampler(SKEWED), "is a RandomSampler"),
    ],
)
def test_a_sampler_that_does_not_weigh_classes_is_refused(sampler, message):
    with pytest.raises(UnlearningError, match=message):
        h.fit(h.Net(), SKEWED, sampler=sampler)


def test_targets_that_are_no_classes_cannot_be_balanced():
    with pytest.raises(UnlearningError, match="need one class an example"):
        h.fit(h.Net(), TensorDataset(INPUTS, INPUTS[:, 0]), options={"sampler": Uniform(60)}, balance=True)


class Labels(h.Net):
    def training_step(self, batch, batch_idx):
        self.seen.append(batch)
        return self(batch[0]).square().mean()


PEOPLE = [(row, f"person{min(index // 5, 21):02}") for index, row in enumerate(h.blobs()[0])]


def test_per_class_draws_that_many_of_each_class_in_a_batch_and_forgets_exactly():
    options = {"rows": PEOPLE, "per_class": 2, "options": {"sampler": Uniform(60, subjects=14)}}
    _, model, data = kit.train(build := kit.builder(Labels, subjects=[name for _, name in PEOPLE], **options))
    assert data.unlearn(subjects=data.queried_subjects[0]).retrained and verify_checkpoint(kit.PATH, build)
    core = h.blobs()[0][data.queried_indices]
    assert len(model.seen) == 2 * -(-len(core) // 8)
    for inputs, labels in model.seen:
        assert labels.unique(return_counts=True)[1].tolist() == [2] * 4 and len(inputs.unique(dim=0)) == 8
        assert (inputs[:, None] == core).all(2).any(1).all()
    assert len(torch.cat([labels for _, labels in model.seen]).unique()) == 13
    # A fresh fit numbers the classes otherwise, which changes no batch.
    assert h.same(model, kit.fresh(data.queried_ids, Labels, rows=PEOPLE, per_class=2, options={"budget": 60}))


def test_ranks_get_equal_numbers_of_whole_batches_and_small_classes_repeat():
    batches = type("Nine", (), {"hashes": np.arange(9, dtype=np.uint64), "seed": 0, "__len__": lambda _: 9})()
    labels = np.array([0, 1, 1, 1, 1, 2, 2, 2, 2])
    groups = [SimpleNamespace(size=2, rank=rank) for rank in (0, 1)]
    first, second = (list(PerClassBatchSampler(batches, 64, group, 0, labels, 2)) for group in groups)
    assert len(first) == len(second) == 1 and sorted(labels[first[0].slots]) == [0, 0, 1, 1, 2, 2]
    assert {*first[0].slots, *second[0].slots} == set(range(9))
    assert sorted(first[0].repeats[np.array(first[0].slots) == 0]) == [0, 1]
    with pytest.raises(UnlearningError, match="no multiple of per_class"):
        UnlearningDataModule(PEOPLE, batch_size=8, per_class=3)
