"""A checkpoint stores a frozen tensor once, or only its digest."""

import random
from pathlib import Path

import pytest
import torch
from torch import nn

from tests import helpers as h
from tests.lightning import kit
from torch_unlearn import PendingError, unlearn_checkpoint, verify_checkpoint

FROZEN_BYTES = 4 * 8 * 100_000


class Frozen(h.Net):
    def __init__(self, backbone_seed=0):
        super().__init__()
        self.backbone = nn.Parameter(
            torch.randn(100_000, 8, generator=torch.Generator().manual_seed(backbone_seed)), False
        )

    def forward(self, inputs):
        return self.layers(inputs @ self.backbone[:8])


class Adapter(Frozen):
    strict_loading = False

    def on_save_checkpoint(self, checkpoint):
        del checkpoint["state_dict"]["backbone"]


class WithTeacher(h.Net):
    """Leaves out a tensor that takes no gradient, starts at random and still changes."""

    strict_loading = False

    def __init__(self):
        super().__init__()
        self.teacher = nn.Parameter(torch.tensor([random.SystemRandom().random() for _ in range(3)]), False)

    def forward(self, inputs):
        self.teacher.mul_(0.9 if self.training else 1)
        return self.layers(inputs) + self.teacher

    def on_save_checkpoint(self, checkpoint):
        del checkpoint["state_dict"]["teacher"]


@pytest.mark.parametrize(("model", "copies"), [(Frozen, 1), (Adapter, 0), (WithTeacher, 0)])
def test_the_file_is_small_and_retrains_to_the_bit(model, copies):
    _, _, data = kit.train(build := kit.builder(model))
    for id_ in data.queried_ids[:2]:
        assert Path(kit.PATH).stat().st_size < (copies + 0.02) * FROZEN_BYTES
        assert unlearn_checkpoint(kit.PATH, [id_], build).done
    assert verify_checkpoint(kit.PATH, build)


def test_a_build_with_other_frozen_weights_is_named_and_changes_no_file():
    _, _, data = kit.train(kit.builder(Adapter))
    before = Path(kit.PATH).read_bytes()
    with pytest.raises(PendingError, match="backbone is not what the run started with"):
        unlearn_checkpoint(kit.PATH, data.queried_ids[:1], kit.builder(lambda: Adapter(1)))
    assert Path(kit.PATH).read_bytes() == before


def test_a_live_model_that_has_merged_its_adapter_starts_from_the_first_weights():
    trainer, model, data = kit.train(kit.builder(Adapter, val_dataset=h.vectors(9, 1)))
    trainer.validate(model, data, ckpt_path=kit.PATH, verbose=False)
    model.backbone.data += 1
    assert data.unlearn(data.queried_ids[:1]).done and torch.equal(model.backbone, Adapter().backbone)
