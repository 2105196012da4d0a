import pytest
import torch
from torch.utils.data import TensorDataset

from tests import helpers as h
from torch_unlearn import ImageClassifier, UnlearningDataModule, verify_checkpoint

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
