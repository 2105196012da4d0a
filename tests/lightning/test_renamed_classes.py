from pathlib import Path

import pytest
import torch

from tests import helpers as h
from torch_unlearn import ImageFolder, LinearProbe, UnlearningError


def test_a_renamed_class_folder_keeps_its_number_through_a_reselection():
    _, model, data = h.fit(dataset=ImageFolder(h.photos("pets")), budget=12)
    Path("pets/cat").rename("pets/tabby")
    data.reselect(ImageFolder("pets"))
    assert model.classes == ["tabby", "dog", "eel"]


def test_trained_weights_behind_a_function_are_refused_as_an_encoder():
    layer = h.fit(h.Net())[1].layers[0]
    with pytest.raises(UnlearningError, match="encoder has already trained"):
        h.fit(LinearProbe(lambda inputs: torch.relu(layer(inputs)), 3))
