"""Weights that a fit produced are recognised however they come back, and others are left in peace."""

import copy
import pickle
import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file
from torch import nn

from tests import helpers as h
from tests.lightning import kit
from torch_unlearn import (
    ImageClassifier,
    LinearProbe,
    UnlearningDataModule,
    UnlearningError,
    export_checkpoint,
    verify_checkpoint,
)


def loaded(state, model=None):
    model = model or h.Net(seed=1)
    model.load_state_dict(state)
    return model


def with_first_layer(trained):
    model = h.Net(seed=1)
    model.layers[0] = trained.layers[0]
    return model


def loading_in(hook):
    kind = type("Loading", (h.Net,), {hook: lambda self, *_, **__: loaded(h.weights(kit.PATH), self) and None})
    return lambda trained: kind()


RETURNS = {
    "checkpoint": lambda trained: h.Net.load_from_checkpoint(kit.PATH),
    "export": lambda trained: loaded(load_file(export_checkpoint(kit.PATH, "model.safetensors"))),
    "half": lambda trained: copy.deepcopy(trained).half().float(),
    "bfloat16": lambda trained: copy.deepcopy(trained).bfloat16().float(),
    "pickle": lambda trained: pickle.loads(pickle.dumps(trained)),
    "backbone": with_first_layer,
    "setup": loading_in("setup"),
    "on_train_start": loading_in("on_train_start"),
}


def test_trained_weights_cannot_start_a_fit_or_encode():
    _, trained, first = kit.train(kit.builder())
    before = h.contents("run/checkpoints")
    for way, bring_back in RETURNS.items():
        trainer, model, data = kit.builder(lambda bring_back=bring_back: bring_back(trained))()
        with pytest.raises(UnlearningError, match=r"model has already trained.*ckpt_path"):
            trainer.fit(model, data)
        assert trainer.global_step == 0, way
    encoder = copy.deepcopy(trained.layers[:3])
    for model, options in ((LinearProbe(encoder), {}), (h.Net(), {"encoder": encoder})):
        with pytest.raises(UnlearningError, match="encoder has already trained"):
            h.fit(model, options=options)
    assert before == h.contents("run/checkpoints")
    first.unlearn(first.queried_ids[0])
    assert h.same(trained, kit.fresh(first.queried_ids))


def test_the_weights_of_a_retraining_are_known_too_and_only_to_their_ledger():
    _, model, data = kit.train(kit.builder())
    data.unlearn(data.queried_ids[0])
    with pytest.raises(UnlearningError, match="already trained"):
        h.fit(loaded(model.state_dict()))
    assert h.fit(loaded(model.state_dict()), h.vectors(seed=1), "other")[0].global_step == 6


def test_weights_that_an_earlier_release_trained_in_another_process_are_known():
    shutil.copytree(h.REPO / "tests/files/format1", "run")
    people = {"ids": h.names(), "subjects": [index // 2 for index in range(120)], "name": "people"}
    with pytest.raises(UnlearningError, match="already trained"):
        h.fit(loaded(h.weights("run/network.ckpt")), **people)
    assert h.fit(h.Net(), **people)[0].global_step == 6


def test_a_model_put_back_to_its_start_trains_as_a_new_one():
    model = h.Net()
    start = h.copy_state(model)
    h.fit(model)
    first = h.copy_state(model)
    _, _, data = h.fit(loaded(start, model))
    assert h.same(model, first)
    data.unlearn(data.queried_ids[0], purge=True)
    assert h.same(model, kit.fresh(data.queried_ids))


def test_initial_weights_stay_untrained_when_a_resumed_fit_goes_back_to_them():
    class Rewinding(h.Net):
        def on_train_end(self):
            self.layers[0].load_state_dict(h.Net().layers[0].state_dict())

    h.saved(h.Net())
    trainer, model, data = kit.builder(Rewinding, options={"max_epochs": 3})()
    trainer.fit(model, data, ckpt_path=kit.PATH)
    data.unlearn(data.queried_ids[0])
    assert h.same(model, kit.fresh(data.queried_ids, Rewinding, options={"max_epochs": 3}))


@pytest.mark.parametrize("is_frozen", [False, True])
def test_a_public_backbone_serves_many_fits(is_frozen):
    public = nn.Linear(8, 16).requires_grad_(not is_frozen)

    def model():
        model = h.Net()
        model.layers[0] = public if is_frozen else copy.deepcopy(public)
        return model

    h.fit(model())
    h.fit(LinearProbe(copy.deepcopy(public)))
    kit.train(kit.builder(model))
    assert verify_checkpoint(kit.PATH, kit.builder(model))


def test_the_librarys_own_network_does_not_load_a_stale_file():
    images = [(image, number % 3) for number, image in enumerate(torch.rand(30, 3, 8, 8))]
    _, _, data = h.saved(ImageClassifier(3), dataset=images)
    stale = Path(kit.PATH).read_bytes()
    data.unlearn(data.queried_ids[0])
    Path("backup.ckpt").write_bytes(stale)
    with pytest.raises(UnlearningError, match="erased"):
        ImageClassifier.load_from_checkpoint("backup.ckpt")
    assert h.same(ImageClassifier.load_from_checkpoint(kit.PATH), h.weights(kit.PATH))


def pickled(thing):
    return pickle.loads(pickle.dumps(thing))


@pytest.mark.parametrize("duplicate", [copy.deepcopy, pickled])
@pytest.mark.parametrize("kind", [h.Net, LinearProbe])
def test_copies_of_a_model_and_its_datamodule_work_apart_from_the_run(kind, duplicate):
    _, model, data = h.fit(kind())
    twin, twin_data, inputs = duplicate(model), duplicate(data), h.blobs()[0]
    assert torch.equal(twin.eval()(inputs), model.eval()(inputs))
    with pytest.raises(UnlearningError, match="not been fitted"):
        twin_data.unlearn(0)
    erased = data.queried_ids[0]
    data.unlearn(erased)
    assert h.same(model, kit.fresh(data.queried_ids, kind))
    h.trainer("second", budget=120).fit(kind(), twin_data)
    assert set(range(120)) - set(twin_data.queried_ids) == {erased}


def test_a_copy_of_a_stale_model_is_not_served_until_it_has_new_weights():
    _, stale, _ = h.fit(h.Net())
    _, model, data = h.fit(h.Net())
    data.unlearn(data.queried_ids[0], purge=True)
    for twin in (copy.deepcopy(stale), pickled(stale), stale):
        with pytest.raises(UnlearningError, match="erased example"):
            twin(h.blobs()[0])
        assert torch.equal(loaded(model.state_dict(), twin).eval()(h.blobs()[0]), model.eval()(h.blobs()[0]))


def test_a_datamodule_is_not_loaded_without_its_model():
    h.saved()
    with pytest.raises(UnlearningError, match="ckpt_path"):
        UnlearningDataModule.load_from_checkpoint(kit.PATH, train_dataset=h.vectors())
