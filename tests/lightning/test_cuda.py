import pytest
import torch
from torch.utils.data import TensorDataset

from tests import helpers as h
from torch_unlearn import ImageClassifier, UnlearningDataModule, UnlearningError, verify_checkpoint
from torch_unlearn.lightning.networks import small_cnn

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
GPU = {"accelerator": "cuda", "devices": 1}


@pytest.fixture(autouse=True)
def _leave_deterministic_mode():
    yield
    torch.use_deterministic_algorithms(False)


@pytest.mark.parametrize("side", [28, 40])
def test_the_small_cnn_retrains_to_the_bit_in_deterministic_mode(side):
    images = TensorDataset(torch.rand(48, 1, side, side), torch.arange(48) % 3)

    def build():
        return h.trainer(**GPU, deterministic=True), ImageClassifier(3, channels=1), UnlearningDataModule(images)

    trainer, model, data = build()
    trainer.fit(model, data)
    trainer.save_checkpoint("run/model.ckpt")
    data.unlearn(data.queried_indices[0])
    assert verify_checkpoint("run/model.ckpt", build)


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

    h.saved(h.Net(), options=GPU)
    with pytest.raises(UnlearningError, match=r"cannot compare.*deterministic was False and is True"):
        verify_checkpoint("run/model.ckpt", build)


def test_a_backbone_may_already_be_on_the_gpu():
    assert ImageClassifier(3, small_cnn(3).cuda()).head.in_features == 128
