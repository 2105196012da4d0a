import pytest
import torch
from torch import nn
from torch.utils.data import TensorDataset

from tests import helpers as h
from torch_unlearn import ImageClassifier, UnlearningDataModule, UnlearningError, verify_checkpoint
from torch_unlearn.core import modes
from torch_unlearn.data.encoders import encode
from torch_unlearn.lightning.image_classifier import small_cnn

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
GPU = {"accelerator": "cuda", "devices": 1}


@pytest.fixture(autouse=True)
def _reset_switches():
    yield
    torch.use_deterministic_algorithms(False)
    torch.set_float32_matmul_precision("highest")


@pytest.mark.parametrize("side", [28, 40])
def test_the_small_cnn_retrains_to_the_bit_by_default(side):
    images = TensorDataset(torch.rand(48, 1, side, side), torch.arange(48) % 3)

    def build():
        return h.trainer(**GPU), ImageClassifier(3, channels=1), UnlearningDataModule(images)

    trainer, model, data = build()
    trainer.fit(model, data)
    trainer.save_checkpoint("run/model.ckpt")
    data.unlearn(data.queried_indices[0])
    assert verify_checkpoint("run/model.ckpt", build)
    assert data.run.record.conditions["deterministic"] is True and not torch.are_deterministic_algorithms_enabled()


def test_a_probe_and_its_file_equal_a_fresh_fit_after_a_request():
    _, model, data = h.saved(options=GPU)
    data.unlearn(data.queried_indices[:2])
    _, fresh, _ = h.fit_survivors(data, options=GPU)
    assert h.same(model, fresh)
    assert h.same(torch.load("run/model.ckpt", "cpu", weights_only=True)["state_dict"], fresh)


def test_a_reselected_probe_equals_a_first_fit():
    _, model, data = h.fit(options=GPU)
    first = h.copy_state(model)
    data.reselect()
    assert h.same(first, model)


def test_a_probe_that_is_tested_between_a_request_and_a_save_verifies():
    trainer, model, data = h.fit(options=GPU | {"enable_checkpointing": False}, test_dataset=h.vectors(12, 1))
    data.unlearn(data.queried_indices[:2])
    trainer.test(model, data, verbose=False)
    trainer.save_checkpoint("run/model.ckpt")
    assert verify_checkpoint("run/model.ckpt")


def test_a_network_is_not_compared_with_a_fit_by_other_kernels():
    def build():
        return h.trainer(**GPU, deterministic=True), h.Net(), UnlearningDataModule(h.vectors(), batch_size=8)

    h.saved(h.Net(), options=GPU | {"deterministic": "warn"})
    with pytest.raises(UnlearningError, match=r"cannot compare.*deterministic was warn and is True"):
        verify_checkpoint("run/model.ckpt", build)


def test_a_backbone_may_already_be_on_the_gpu():
    assert ImageClassifier(3, small_cnn(3).cuda()).head.in_features == 128


def test_an_operation_without_a_deterministic_kernel_trains_only_once_that_is_turned_off():
    def fit(deterministic):
        backbone = nn.Sequential(nn.Conv2d(1, 2, 3), nn.AdaptiveAvgPool2d(4), nn.Flatten())
        trainer, data = h.trainer(**GPU), UnlearningDataModule(images)
        trainer.callbacks[0].deterministic = deterministic
        trainer.fit(ImageClassifier(3, backbone, channels=1), data)
        return data.run.record.conditions

    images = TensorDataset(torch.rand(48, 1, 12, 12), torch.arange(48) % 3)
    with pytest.raises(RuntimeError, match=r"SelectiveSampling\(deterministic=False\)"):
        fit(True)
    assert fit(False)["deterministic"] is False


@pytest.mark.parametrize("compiled", [False, True])
def test_features_do_not_depend_on_tf32(compiled):
    torch.manual_seed(0)
    encoder = nn.Sequential(nn.Conv2d(64, 64, 3), nn.Flatten(), nn.Linear(64 * 6 * 6, 256)).cuda()
    images = torch.randn(64, 64, 8, 8)
    torch.set_float32_matmul_precision("high")
    before = modes.switches()
    features = encode(torch.compile(encoder) if compiled else encoder, images, torch.device("cuda"))
    assert modes.switches() == before
    # TF32 would be off by about 5e-4.
    assert (features.cpu() - encoder.cpu().double()(images.double())).abs().max() < 2e-5


def test_tf32_is_recorded_for_training():
    def build():
        return h.trainer(**GPU), h.Net(), UnlearningDataModule(h.vectors(), batch_size=8, balance=True)

    torch.set_float32_matmul_precision("high")
    h.saved(h.Net(), options=GPU, balance=True)
    assert verify_checkpoint("run/model.ckpt", build) and torch.get_float32_matmul_precision() == "high"
    torch.set_float32_matmul_precision("highest")
    with pytest.raises(UnlearningError, match="tf32_matmul was True and is False"):
        verify_checkpoint("run/model.ckpt", build)
