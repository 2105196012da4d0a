import pytest
import torch
from torch import nn
from torch.utils.data import TensorDataset

from tests import helpers as h
from torch_unlearn import ImageClassifier
from torch_unlearn.plugin.networks import small_cnn


@pytest.mark.parametrize("sides", [(4, 4), (1, 2), (7, 12)])
def test_the_small_cnn_pools_as_torch_does(sides):
    maps, pool = torch.randn(2, 3, *sides), small_cnn(1)[12]
    torch.testing.assert_close(pool(maps), nn.AdaptiveAvgPool2d(4)(maps))


def test_gradients_can_be_clipped_in_mixed_precision():
    images = TensorDataset(torch.rand(12, 1, 8, 8), torch.arange(12) % 3)
    options = {"precision": "bf16-mixed", "gradient_clip_val": 1.0}
    trainer, _, _ = h.fit(ImageClassifier(3, channels=1), images, budget=8, options=options)
    assert trainer.global_step == 2


def test_law_2_holds_with_flips_and_shifts():
    def model(**options):
        torch.manual_seed(0)
        return ImageClassifier(3, channels=1, **options)

    images = TensorDataset(torch.rand(30, 1, 8, 8), torch.arange(30) % 3)
    _, retrained, data = h.fit(model(flip=True, shift=2), images, budget=16)
    data.unlearn(data.queried_indices[0])
    assert h.same(retrained, h.fit_survivors(data, model(flip=True, shift=2), budget=16)[1])
    for options in ({"flip": True}, {"shift": 2}, {"flip": True, "shift": 2, "weight_decay": 0.5}):
        assert not h.same(retrained, h.fit_survivors(data, model(**options), budget=16)[1])
