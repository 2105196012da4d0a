import pytest
import torch
from PIL import Image
from torch import nn
from torch.utils.data import TensorDataset

from tests import helpers as h
from torch_unlearn import ImageClassifier, UnlearningError
from torch_unlearn.lightning.image_classifier import small_cnn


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


def _trained(rows, **options):
    torch.manual_seed(0)
    trainer, model, data = h.fit(ImageClassifier(3, channels=1, flip=True), rows, test_dataset=rows, **options)
    return model, trainer.test(model, data, verbose=False), torch.cat(trainer.predict(model, data))


@pytest.mark.parametrize(
    ("form", "options"),
    [
        (lambda x, y: {"who": "ann", "image": Image.fromarray(x[0].numpy()), "label": int(y)}, {}),
        (lambda x, y: {"photo": x / 255, "kind": y}, {"input_key": "photo", "label_key": "kind"}),
        (lambda x, y: (x[0], y.int()), {}),
        (lambda x, y: ((x / 255).double(), y[None]), {}),
    ],
)
def test_rows_of_any_form_train_the_same_network(form, options):
    rows = list(zip(torch.randint(256, (12, 1, 8, 8), dtype=torch.uint8), torch.arange(12) % 3, strict=True))
    plain = _trained([(x / 255, y) for x, y in rows])
    other = _trained([form(*row) for row in rows], root="other", **options)
    assert h.same(plain[0], other[0]) and plain[1] == other[1] and torch.equal(plain[2], other[2])


@pytest.mark.parametrize(
    ("options", "shapes", "cause"),
    [
        ({"channels": 1}, [(3, 8, 8)], "Set `channels`"),
        ({}, [(3, 8, 8), (3, 9, 9)], "one size"),
        ({"shift": 8}, [(3, 8, 8)], "too far"),
        ({"flip": "false"}, [(3, 8, 8)], "True or False"),
        ({"weight_decay": "0.1"}, [(3, 8, 8)], "positive number or 0"),
        ({"backbone": "timm/resnet18"}, [(3, 8, 8)], "Pass a module"),
    ],
)
def test_mistakes_are_named(options, shapes, cause):
    rows = [(torch.rand(shapes[number % len(shapes)]), number % 3) for number in range(12)]
    with pytest.raises(UnlearningError, match=cause):
        h.fit(ImageClassifier(3, **options), rows)


def test_a_column_that_cannot_be_batched_is_named():
    rows = [{"image": torch.rand(3, 8, 8), "label": number % 3, "note": None} for number in range(12)]
    with pytest.raises(UnlearningError, match="values of 'note'"):
        h.fit(ImageClassifier(3), rows)
