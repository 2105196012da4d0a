import tempfile
from pathlib import Path

import lightning.pytorch as L
import numpy as np
import pytest
import torch
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from tests import helpers as h
from torch_unlearn import (
    BBQ,
    CoreSetClassifier,
    GeneralBBQ,
    LinearProbe,
    Uniform,
    UnlearningDataModule,
    UnlearningError,
)
from torch_unlearn.core.fixed import quantize

law = settings(derandomize=True, database=None, max_examples=10, deadline=None, suppress_health_check=list(HealthCheck))


def awkward(seed):
    """Rows with copies and ties, in a shuffled order, with their ids."""
    features, labels = h.blobs(90, seed)
    features = features.round()
    features[60:75] = features[:15]
    order = np.random.default_rng(seed).permutation(90).tolist()
    return [(features[i], labels[i]) for i in order], [h.names()[i] for i in order]


@law
@given(st.integers(0, 99), st.floats(0, 1))
def test_law_1_unused_examples_change_nothing(seed, share):
    rows, ids = awkward(seed)
    _, model, data = h.fit(dataset=rows, ids=ids, root=tempfile.mkdtemp())
    core, draws = set(data.queried_ids), np.random.default_rng(seed).random(90)
    kept = [i for i in reversed(range(90)) if ids[i] in core or draws[i] > share]
    _, again, less = h.fit(dataset=[rows[i] for i in kept], ids=[ids[i] for i in kept], root=tempfile.mkdtemp())
    assert h.same(model, again) and h.same(data, less)


@law
@given(st.integers(0, 99), st.lists(st.lists(st.integers(0, 89), max_size=12), max_size=4))
def test_law_2_forgetting_equals_never_training(seed, requests):
    rows, ids = awkward(seed)
    trainer, model, data = h.fit(dataset=rows, ids=ids, root=tempfile.mkdtemp())
    core = set(data.queried_ids)
    for request in requests:
        receipt = data.unlearn(request)
        assert set(receipt.removed) == core & {ids[i] for i in request} and receipt.retrained == bool(receipt.removed)
        core -= set(receipt.removed)
    _, fresh, fresh_data = h.fit_survivors(data, root=tempfile.mkdtemp())
    assert set(data.queried_ids) == core and h.same(model, fresh) and h.same(data, fresh_data)
    assert h.same(h.weights(trainer.checkpoint_callback.best_model_path), fresh)


@law
@given(st.integers(0, 99), st.integers(0, 23))
def test_law_3_nothing_is_left(seed, place):
    features, labels = h.blobs(seed=seed)
    root = tempfile.mkdtemp()
    trainer, model, data = h.fit(dataset=TensorDataset(features, labels), ids=h.names(), root=root)
    index, unused = data.queried_indices[place], h.outside(data)[0]
    needles = {i: (quantize(features[[i]]).numpy().tobytes(), h.names()[i].encode()) for i in (index, unused)}
    assert all(
        h.holders(needle, root) and needle in h.reachable(model.head, model.state_dict()) for needle in needles[index]
    )
    data.unlearn(index)
    memory = h.reachable(model.head, model.record, model.state_dict(), data.state_dict())
    for needle in (*needles[index], *needles[unused]):
        assert not h.holders(needle, root) and needle not in memory
    assert needles[unused][0] not in h.reachable(trainer, data)


@law
@given(st.lists(st.integers(0, 119), min_size=1, max_size=30), st.integers(0, 9))
def test_law_4_nobody_comes_back(request, seed):
    root, options = tempfile.mkdtemp(), {"sampler": GeneralBBQ(100, seed)}
    _, _, data = h.fit(root=root)
    data.unlearn(request)
    data.reselect()
    _, _, rerun = h.fit(root=root, options=options)
    assert not {*data.queried_ids, *rerun.queried_ids} & set(request)


@law
@given(st.lists(st.integers(0, 119)), st.sampled_from([-1, 120, 2.5, True, "seven", None]))
def test_law_5_a_refusal_changes_nothing(request, fault):
    root = tempfile.mkdtemp()
    _, model, data = h.fit(root=root)
    before = h.copy_state(model), h.contents(root)
    with pytest.raises(UnlearningError, match="Nothing was changed"):
        data.unlearn([*request, fault])
    assert h.same(before[0], model) and before[1] == h.contents(root)


def test_a_default_trainer_fits_in_one_pass_and_reports():
    train, test = h.Watched(h.vectors(600)), h.vectors(90, 1)
    data, model = UnlearningDataModule(train, test, test), LinearProbe(None, 3)
    trainer = L.Trainer(accelerator="cpu", callbacks=[h.SelectiveSampling()])
    trainer.fit(model, data)
    assert len(train.reads) < 600 + 100 and len(data.queried_ids) == 600
    probabilities = torch.cat(trainer.predict(model, data))
    accuracy = (probabilities.argmax(1) == test.tensors[1]).float().mean()
    assert accuracy > 0.75 and torch.allclose(probabilities.sum(1), torch.ones(90))
    assert trainer.validate(model, data)[0]["val_acc"] == pytest.approx(accuracy)
    assert trainer.test(model, data, ckpt_path="best")[0]["test_acc"] == pytest.approx(accuracy)
    assert torch.equal(torch.cat(trainer.predict(model, DataLoader(test.tensors[0], batch_size=128))), probabilities)
    assert data.unlearn(data.queried_indices[:2]).retrained


@pytest.mark.parametrize("sampler", [GeneralBBQ(0.2, 3), Uniform(30), BBQ(0.4)])
def test_the_probe_is_the_bare_classifier(sampler):
    _, model, _ = h.fit(options={"sampler": sampler})
    assert h.same(model.head, CoreSetClassifier(sampler, 3).fit(*h.blobs()))


@pytest.mark.parametrize("form", [list, set, tuple, np.array, torch.tensor, lambda ids: range(ids[0], ids[0] + 1), min])
def test_indices_come_in_any_form(form):
    _, _, data = h.fit()
    index = data.queried_indices[0]
    assert data.unlearn(form([index, index])).removed == [index]
    again = data.unlearn(form([index]))
    assert (again.retrained, again.unused, again.unverified) == (False, [index], [])
    assert not data.unlearn([]).retrained


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ({"indices": torch.arange(120) > 7}, "booleans"),
        ({"indices": np.arange(120) % 2}, "mask"),
        ({"ids": ["nobody"]}, "no id 'nobody'"),
        ({"ids": ["IMG_0007.JPG"]}, "'img_0007.jpg' is in the"),
        ({"subjects": ["img_0007.jpg"]}, "but an id is"),
    ],
)
def test_bad_requests_name_their_cause(arguments, cause):
    _, _, data = h.fit(ids=h.names(), subjects=[i // 4 for i in range(120)])
    with pytest.raises(UnlearningError, match=cause):
        data.unlearn(**arguments)


def test_a_subject_takes_all_its_examples_with_it_and_can_be_readmitted():
    owners = {"subjects": [f"person{i // 10}" for i in range(120)], "budget": 120}
    _, _, data = h.fit(**owners)
    assert data.unlearn(subjects="person3").removed == list(range(30, 40))
    assert not h.holders(b"person3") and len(h.fit(budget=120)[2].queried_ids) == 110
    with pytest.raises(UnlearningError, match="readmit that subject"):
        data.readmit(31)
    data.readmit(subjects="person3")
    data.reselect()
    assert len(data.queried_ids) == 120


def test_a_class_name_goes_with_its_last_example_and_the_core_can_be_emptied():
    features, labels = h.blobs()
    rows = [{"x": x.numpy(), "label": ["ann", "bartholomew", "cy"][y]} for x, y in zip(features, labels, strict=True)]
    trainer, model, data = h.fit(dataset=rows, test_dataset=rows)
    data.unlearn(range(1, 120, 3))
    assert model.classes == ["ann", None, "cy"] and not h.holders(b"bartholomew")
    assert set(model(features).argmax(1).tolist()) == {0, 2} and trainer.test(model, data)[0]["test_acc"] > 2 / 3
    _, fresh, fresh_data = h.fit_survivors(data, classes=model.classes)
    assert h.same(model, fresh) and h.same(data, fresh_data)
    assert data.unlearn(range(120)).capacity.reselect_due
    assert data.queried_ids == [] and not model(features).any()


def test_the_receipt_names_surviving_copies():
    features, labels = h.blobs(20)
    features[9] = features[3]
    assert h.fit(dataset=TensorDataset(features, labels))[2].unlearn(3).copies == [9]


def test_reselect_equals_a_first_fit_and_takes_in_new_examples():
    trainer, model, data = h.fit(ids=h.names(), budget=0.2)
    erased = data.queried_indices[:10]
    data.unlearn(erased)
    grown = TensorDataset(*map(torch.cat, zip(h.blobs(), h.blobs(60, 1), strict=True)))
    data.reselect(grown, ids=h.names(180))
    kept = [i for i in range(180) if i not in erased]
    _, fresh, _ = h.fit(dataset=[grown[i] for i in kept], ids=[h.names(180)[i] for i in kept], budget=0.2, root="fresh")
    assert h.same(model, fresh) and max(data.queried_indices) >= 120
    assert h.same(h.weights(trainer.checkpoint_callback.best_model_path), fresh)


@pytest.mark.parametrize("precision", ["32-true", "bf16-mixed", "bf16-true", "64-true"])
def test_an_encoder_stays_frozen_and_a_loaded_probe_still_forgets(precision):
    def encoder():
        return nn.Sequential(nn.Linear(8, 12), nn.BatchNorm1d(12), nn.Dropout())

    _, model, _ = h.saved(LinearProbe(encoder(), 3), val_dataset=h.vectors(9), options={"precision": precision})
    assert model.encoder[1].num_batches_tracked == 0
    with pytest.raises(UnlearningError, match="encoder="):
        LinearProbe.load_from_checkpoint("run/model.ckpt")
    loaded = LinearProbe.load_from_checkpoint("run/model.ckpt", encoder=encoder())
    data = UnlearningDataModule(h.vectors(), test_dataset=h.vectors(9))
    L.Trainer(**h.QUIET).test(loaded, data)
    assert data.unlearn(data.queried_indices[0]).retrained and h.same(loaded.head, load_head("run/model.ckpt"))


def load_head(path):
    return {name[5:]: tensor for name, tensor in h.weights(path).items() if name.startswith("head.")}


def test_an_old_state_dict_cannot_be_saved_back():
    trainer, model, data = h.fit()
    old = h.copy_state(model)
    data.unlearn(data.queried_indices[0])
    model.load_state_dict(old)
    with pytest.raises(UnlearningError, match="without the ledger's knowledge"):
        trainer.save_checkpoint("model.ckpt")


def test_the_parts_need_each_other():
    data = UnlearningDataModule(h.vectors())
    with pytest.raises(UnlearningError, match="not been fitted"):
        data.unlearn([1])
    with pytest.raises(UnlearningError, match="Add SelectiveSampling"):
        L.Trainer(**h.QUIET).fit(h.Net(), data)
    with pytest.raises(UnlearningError, match="as an UnlearningDataModule"):
        h.trainer().fit(h.Net(), DataLoader(h.vectors()))
    with pytest.raises(UnlearningError, match="fitted with an UnlearningDataModule"):
        L.Trainer(**h.QUIET).fit(LinearProbe(None, 3), DataLoader(h.vectors()))
    assert not list(Path().rglob("*.sqlite"))


def test_an_earlier_model_of_the_same_datamodule_is_not_served_after_an_erasure():
    trainer, first, data = h.fit()
    second = LinearProbe(None, 3)
    h.trainer().fit(second, data)
    data.unlearn(data.queried_indices[0])
    assert second(h.blobs()[0]).shape == (120, 3)
    with pytest.raises(UnlearningError, match="since been erased"):
        first(h.blobs()[0])
    with pytest.raises(UnlearningError, match="another model"):
        trainer.save_checkpoint("first.ckpt")


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
def test_a_probe_trained_on_a_gpu_is_forgotten_from_on_the_cpu():
    from torch_unlearn import unlearn_checkpoint, verify_checkpoint

    _, _, data = h.saved(options={"accelerator": "cuda", "devices": 1})
    assert unlearn_checkpoint("run/model.ckpt", data.queried_indices[:2]).retrained
    assert verify_checkpoint("run/model.ckpt")
