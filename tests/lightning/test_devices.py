"""The Mac, by emulation, and the process-wide switches for CUDA, which can be set without one."""

import re
import threading

import pytest
import torch
from torch import backends, nn
from torch.utils.data import TensorDataset

from tests import helpers as h
from tests.lightning import mac
from torch_unlearn import CoreSetClassifier, ImageClassifier, LinearProbe, UnlearningDataModule, verify_checkpoint
from torch_unlearn.core import modes
from torch_unlearn.data.seeding import isolated
from torch_unlearn.lightning import network_run

AUTO, CUDA = {"accelerator": "auto"}, torch.device("cuda")


def test_the_emulation_has_the_rules_of_the_device():
    with mac.emulated():
        there = torch.ones(2).to("mps")
        assert (there + 1).device == mac.MPS and there.cpu().double().device.type == "cpu"
        for forbidden in (there.double, there.numpy, lambda: there + torch.ones(2)):
            with pytest.raises((TypeError, RuntimeError), match=r"(?i)mps"):
                forbidden()


def test_the_readme_runs_under_a_default_trainer_on_a_mac():
    example, names = re.search(r"```python\n(.*?)```", (h.REPO / "README.md").read_text(), re.S)[1], {}
    with mac.emulated():
        exec(example, names)
    assert names["trainer"].strategy.root_device == mac.MPS and names["receipt"].retrained


def test_a_probe_embeds_on_a_macs_gpu_and_has_the_head_of_a_cpu():
    def run(root, options):
        torch.manual_seed(0)
        model, held_out = LinearProbe(nn.Linear(8, 6), 3), h.vectors(12, 1)
        rows = TensorDataset(h.blobs()[0].double(), h.blobs()[1])
        trainer, _, data = h.fit(model, rows, root, options=options, val_dataset=held_out, test_dataset=held_out)
        data.unlearn(data.queried_indices[:2])
        return model, trainer.test(model, data, verbose=False)

    with mac.emulated() as device:
        model, scores = run("mac", AUTO)
    on_cpu, expected = run("cpu", {})
    assert "linear" in device.calls and h.same(model, on_cpu) and scores == expected


def test_a_network_trains_forgets_and_verifies_on_a_mac():
    images = TensorDataset(torch.rand(30, 1, 8, 8, generator=torch.Generator().manual_seed(0)), torch.arange(30) % 3)

    def build():
        return h.trainer(budget=12, max_epochs=1, **AUTO), ImageClassifier(3, channels=1), UnlearningDataModule(images)

    with mac.emulated() as device:
        trainer, model, data = build()
        trainer.fit(model, data)
        trainer.save_checkpoint("run/model.ckpt")
        assert data.unlearn(data.queried_indices[0]).retrained and verify_checkpoint("run/model.ckpt", build)
    assert "cross_entropy" in device.calls and data.run.record.conditions["device"].startswith("mps")


def test_the_classifier_takes_features_from_a_macs_gpu():
    features, labels = h.blobs()
    with mac.emulated():
        classifier = CoreSetClassifier().to("mps").fit(features.to("mps"), labels.float().to("mps"))
        scores = classifier(features.to("mps"))
    assert torch.equal(scores, CoreSetClassifier().fit(features, labels)(features))


def test_a_macs_generator_is_put_back_with_the_others(monkeypatch):
    states = ["before"]
    monkeypatch.setattr(backends.mps, "is_available", lambda: True)
    monkeypatch.setattr(torch.mps, "get_rng_state", lambda: states[-1])
    monkeypatch.setattr(torch.mps, "set_rng_state", states.append)
    with isolated():
        states.append("after a draw")
    assert states[-1] == "before"


@pytest.fixture
def fast_kernels(monkeypatch):
    """A process that is set up for speed, and the switches that it has."""
    monkeypatch.setattr(backends.cudnn, "benchmark", True)
    torch.set_float32_matmul_precision("high")
    yield modes.switches()
    torch.set_float32_matmul_precision("highest")
    backends.cuda.matmul.fp32_precision = backends.mkldnn.matmul.fp32_precision = "none"


def test_features_get_no_tf32_and_the_switches_are_put_back(fast_kernels):
    assert fast_kernels["tf32_matmul"] and fast_kernels["tf32_conv"]
    with pytest.raises(KeyError), modes.feature_kernels(CUDA):
        inside = modes.switches()
        raise KeyError
    assert not any(inside.values()) and modes.switches() == fast_kernels and not backends.cudnn.deterministic
    # These raise if the older and the newer settings were left at odds.
    assert torch.get_float32_matmul_precision() == "high" and backends.cudnn.allow_tf32


def test_threads_that_overlap_share_the_switches(fast_kernels):
    has_entered, may_leave = threading.Event(), threading.Event()

    def serve():
        with modes.feature_kernels(CUDA):
            has_entered.set()
            may_leave.wait()

    with modes.feature_kernels(CUDA):
        (thread := threading.Thread(target=serve, daemon=True)).start()
        has_entered.wait()
    meanwhile = modes.switches()
    may_leave.set()
    thread.join()
    assert not meanwhile["tf32_matmul"] and modes.switches() == fast_kernels


@pytest.mark.parametrize(
    ("wanted", "given", "expected"), [(True, None, True), (False, None, False), (True, "warn", "warn")]
)
def test_a_fit_on_cuda_is_deterministic_unless_that_is_turned_off(wanted, given, expected, fast_kernels, monkeypatch):
    monkeypatch.setenv("CUBLAS_WORKSPACE_CONFIG", "")
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda _: "a GPU")
    trainer = h.trainer(deterministic=given)
    trainer.callbacks[0].deterministic = wanted
    monkeypatch.setattr(type(trainer.strategy), "root_device", CUDA)
    before, recorded = modes.switches(), network_run.conditions(trainer, UnlearningDataModule(h.vectors()))
    after = modes.switches()
    torch.use_deterministic_algorithms(False)
    assert (recorded["deterministic"], recorded["benchmark"], recorded["tf32_matmul"]) == (expected, not wanted, True)
    assert after == before


def test_the_kernels_last_as_long_as_a_fit_and_torchs_refusal_gets_a_remedy(fast_kernels, monkeypatch):
    class Unnetwork_run(h.Net):
        def training_step(self, batch, batch_idx):
            torch.zeros(2).put_(torch.tensor([0]), torch.ones(1))

    h.fit(Unnetwork_run(), root="cpu")
    monkeypatch.setattr(network_run, "training_kernels", lambda _: modes.deterministic_kernels())
    with pytest.raises(RuntimeError, match=r"SelectiveSampling\(deterministic=False\)"):
        h.fit(Unnetwork_run(), root="refused")
    assert modes.switches() == fast_kernels
    h.fit(h.Net())
    assert modes.switches() == fast_kernels
