"""A config names any built-in head, and the sampler's confidence."""

from pathlib import Path

import pytest

import torch_unlearn
from tests import helpers as h
from torch_unlearn.checkpoint.builders import from_config
from torch_unlearn.lightning.callback import sampling_of


@pytest.mark.parametrize("name", ["Ridge", "RandomFeatures", "KernelRidge"])
def test_a_config_names_a_head(name):
    h.photos("photos", each=2)
    config = h.REPO.joinpath("configs/image_folder.yaml").read_text()
    Path("run.yaml").write_text("model: torch_unlearn.LinearProbe\n" + config[config.index("\ndata:") :])
    options = [f"--model.head=torch_unlearn.{name}", "--trainer.callbacks.sampler.confidence=0.8"]
    trainer, model, _ = from_config("run.yaml", [*options, "--trainer.accelerator=cpu"])
    assert model.head.head == getattr(torch_unlearn, name)()
    assert sampling_of(trainer).sampler == torch_unlearn.GeneralBBQ(confidence=0.8)
