from pathlib import Path

import pytest
import torch
from lightning.pytorch.strategies import SingleDeviceStrategy
from lightning.pytorch.tuner import Tuner
from torch.utils.data import Subset, TensorDataset

from tests import helpers as h
from torch_unlearn import UnlearningDataModule, UnlearningError


def test_everything_is_listed_at_once_before_any_reading():
    class Exotic(SingleDeviceStrategy):
        pass

    rows, model = h.Watched(h.vectors()), h.Net()
    model.hparams["folder"] = Path()
    model.layers[0] = torch.nn.utils.weight_norm(model.layers[0])
    data = UnlearningDataModule(Subset(rows, range(100)), Subset(rows, range(90, 120)))
    trainer = h.trainer(encoder=model.layers[:2], strategy=Exotic("cpu"), max_time="00:01:00:00")
    with pytest.raises(UnlearningError) as refusal:
        trainer.fit(model, data)
    for cause in ("Exotic", "shares parameters", "Validation examples", "max_time", "'folder'", "cannot be copied"):
        assert cause in str(refusal.value)
    assert rows.reads == []


def test_lr_find_is_refused():
    model = h.Net()
    model.lr = 0.1
    with pytest.raises(UnlearningError, match="lr_find"):
        Tuner(h.trainer()).lr_find(model, datamodule=UnlearningDataModule(h.vectors()))


def test_a_copied_validation_set_is_refused():
    with pytest.raises(UnlearningError, match="Validation examples"):
        h.fit(h.Net(), val_dataset=TensorDataset(*(tensor[:30].clone() for tensor in h.blobs())))


def test_ddp_spawn_is_refused_by_name_in_the_parent():
    with pytest.raises(UnlearningError, match="ddp_spawn"):
        h.fit(options={"strategy": "ddp_spawn", "devices": 2})


def test_a_subclass_must_call_setup_and_save_no_hyperparameters():
    class Forgetful(UnlearningDataModule):
        def setup(self, stage):
            pass

    class Saving(UnlearningDataModule):
        def __init__(self, rows):
            super().__init__(rows)
            self.save_hyperparameters()

    with pytest.raises(UnlearningError, match=r"super\(\).setup"):
        h.trainer().fit(h.Net(), Forgetful(h.vectors()))
    with pytest.raises(UnlearningError, match="save_hyperparameters"):
        h.trainer().fit(h.Net(), Saving(h.vectors()))
