"""A probe's heads, and the core that sizes itself, through Lightning, files and the audit."""

import logging

import pytest
import torch
from safetensors.torch import load_file

from tests import helpers as h
from torch_unlearn import (
    GeneralBBQ,
    KernelRidge,
    LinearProbe,
    RandomFeatures,
    Ridge,
    UnlearningDataModule,
    UnlearningError,
    audit_checkpoint,
    export_checkpoint,
    reselect_checkpoint,
    unlearn_checkpoint,
    verify_checkpoint,
)
from torch_unlearn.lightning import selection

PATH = "run/model.ckpt"
HEADS = [Ridge(), RandomFeatures(32, seed=1), KernelRidge(penalty=0.3)]
every_head = pytest.mark.parametrize("head", HEADS, ids=lambda head: type(head).__name__)
TEST = h.vectors(300, 1)


def builder(head=None, count=120, sampler=None):
    def build():
        data = UnlearningDataModule(h.vectors(count), test_dataset=TEST)
        return h.trainer(sampler=sampler), LinearProbe(None, 3, head), data

    return build


def saved(build):
    trainer, model, data = build()
    trainer.fit(model, data)
    trainer.save_checkpoint(PATH)
    return model, data


@every_head
def test_a_head_forgets_live_and_in_a_file_as_a_fresh_fit_would(head):
    model, data = saved(builder(head))
    assert model.head.active_head == LinearProbe(None, 3, head).head.active_head
    data.unlearn(data.queried_ids[:2])
    assert h.same(model, h.fit_survivors(data, LinearProbe(None, 3, head))[1]) and verify_checkpoint(PATH)

    left = data.queried_ids[3:]
    assert unlearn_checkpoint(PATH, data.queried_ids[:3]).done and verify_checkpoint(PATH)
    _, fresh, _ = h.fit(LinearProbe(None, 3, head), [h.vectors()[index] for index in left], "second", ids=left)
    loaded = LinearProbe.load_from_checkpoint(PATH)
    assert h.same(loaded, fresh) and torch.equal(loaded(TEST.tensors[0]), fresh(TEST.tensors[0]))


@pytest.mark.parametrize("name", ["head.weight", "head.projection"])
def test_verification_finds_a_changed_head(name):
    saved(builder(HEADS[1]))
    checkpoint = torch.load(PATH, weights_only=True)
    checkpoint["state_dict"][name][0, 0] += 1
    torch.save(checkpoint, PATH)
    assert not verify_checkpoint(PATH)


def test_an_export_of_random_features_follows_requests_and_a_kernel_has_none():
    model, data = saved(builder(HEADS[1]))
    export_checkpoint(PATH, "run/model.safetensors")
    data.unlearn(data.queried_ids[:3])
    served, state = LinearProbe(), load_file("run/model.safetensors")
    served.load_state_dict(state)
    assert torch.equal(served.predict_proba(TEST.tensors[0]), model.predict_proba(TEST.tensors[0]))
    assert "head.rows" not in state

    h.saved(LinearProbe(None, 3, HEADS[2]), "kernel/model.ckpt", root="kernel")
    before = h.contents("kernel").keys()
    with pytest.raises(UnlearningError, match="no weights to export"):
        export_checkpoint("kernel/model.ckpt", "kernel/model.safetensors")
    assert h.contents("kernel").keys() == before


@pytest.mark.parametrize("head", HEADS[1:], ids=["random", "kernel"])
def test_a_reselection_keeps_the_head_that_the_file_names(head):
    model, _ = saved(builder(head))
    reselect_checkpoint(PATH, builder())
    assert h.same(LinearProbe.load_from_checkpoint(PATH), model)


def test_a_head_that_no_file_can_rebuild_is_refused():
    class Own(KernelRidge):
        pass

    with pytest.raises(UnlearningError, match="rebuild it from a checkpoint"):
        LinearProbe(head=Own())


def test_a_network_gets_a_larger_core_than_a_probe(caplog, monkeypatch):
    options = {"dataset": h.vectors(4000), "batch_size": 512, "options": {"sampler": GeneralBBQ(), "max_epochs": 1}}
    # Other tests quieten Lightning's logger, so this one listens to the library's own.
    monkeypatch.setattr(selection.log, "handlers", [caplog.handler])
    monkeypatch.setattr(selection.log, "propagate", False)
    with caplog.at_level(logging.INFO, selection.log.name):
        probe, network = (h.fit(model, root=root, **options)[2] for model, root in ((None, "a"), (h.Net(), "b")))
    assert set(probe.queried_ids) < set(network.queried_ids) < set(range(4000))
    assert network.run.record.manifest.sampler["budget"] == len(network.queried_ids)
    assert caplog.text.count("the oracle is confident") == 2


@pytest.mark.parametrize(
    ("head", "count", "sampler"),
    [(HEADS[1], 2000, GeneralBBQ()), (HEADS[0], 120, GeneralBBQ()), (HEADS[2], 300, GeneralBBQ(0.1))],
    ids=["self-sized", "all kept", "selected when a tenth was the default"],
)
def test_the_audit_simulates_the_head_and_the_frozen_size(head, count, sampler, monkeypatch):
    model, data = saved(builder(head, count, sampler))
    fitted, fit_core = set(), type(model.head).fit_core

    def noting(classifier, *arguments):
        fitted.add(classifier.active_head)
        return fit_core(classifier, *arguments)

    monkeypatch.setattr(type(model.head), "fit_core", noting)
    report = audit_checkpoint(PATH, builder(None, count, GeneralBBQ()), "audit.html", references=4, rounds=1)
    assert report["verification"]["result"] and fitted == {model.head.active_head}
    assert report["run"]["sampler"]["budget"] == len(data.queried_ids)
