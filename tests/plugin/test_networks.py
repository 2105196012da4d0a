import pytest
import torch
from torch import nn

from torch_unlearn.plugin.networks import small_cnn


@pytest.mark.parametrize("sides", [(4, 4), (1, 2), (7, 12)])
def test_the_small_cnn_pools_as_torch_does(sides):
    maps, pool = torch.randn(2, 3, *sides), small_cnn(1)[12]
    torch.testing.assert_close(pool(maps), nn.AdaptiveAvgPool2d(4)(maps))
