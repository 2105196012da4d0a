"""Pretrained networks' preprocessing, functions as encoders, and the encoder that a checkpoint needs."""

import dataclasses
import multiprocessing.context
import pickle
from functools import partial

import numpy as np
import pytest
import timm
import torch
import torchvision
from PIL import Image
from torch import nn
from torch.utils.data import DataLoader
from torchvision.transforms.v2 import functional as vision

from tests import helpers as h
from torch_unlearn import ImageClassifier, LinearProbe, PretrainedEncoder, UnlearningDataModule, UnlearningError
from torch_unlearn.data.encoders import prepare
from torch_unlearn.data.pixels import image_tensor
from torch_unlearn.lightning.weights import rewind, starting_point

CPU = torch.device("cpu")


def photo(width, height):
    pixels = np.random.default_rng(0).integers(0, 256, (6, 6, 3), dtype=np.uint8)
    return Image.fromarray(pixels).resize((width, height), Image.Resampling.BICUBIC)


def tiny(**options):
    return PretrainedEncoder("timm/test_resnet", pretrained=False, **options).eval()


@pytest.mark.parametrize("mode", ["center", "squash", "border"])
@pytest.mark.parametrize("size", [(40, 40), (56, 40)])
def test_preprocessing_is_timms_own(mode, size, monkeypatch):
    config = {"input_size": (3, *size), "crop_pct": 0.9, "crop_mode": mode, "interpolation": "bicubic"}
    config |= {"mean": (0.4, 0.5, 0.6), "std": (0.2, 0.3, 0.4)}
    monkeypatch.setattr(timm.data, "resolve_model_data_config", lambda _: config)
    encoder, own = tiny(), timm.data.create_transform(**config)
    for image in (photo(131, 70), photo(50, 97), photo(*size[::-1])):
        expected = own(image) * encoder.std + encoder.mean
        assert torch.allclose(prepare(encoder, image), expected, atol=1e-6)
        if image.size != size[::-1]:
            assert (prepare(encoder, image_tensor(image)) - expected).abs().mean() < 0.005


def test_preprocessing_is_torchvisions_own():
    encoder = PretrainedEncoder("torchvision/squeezenet1_1", pretrained=False)
    own = torchvision.models.SqueezeNet1_1_Weights.DEFAULT.transforms()
    for image in (photo(641, 360), photo(224, 224)):
        assert torch.allclose(prepare(encoder, image), own(image) * encoder.std + encoder.mean, atol=1e-6)
    assert encoder(torch.rand(1, 3, 9, 9)).shape == (1, 512)


@pytest.mark.parametrize("side", [32, 48])
@pytest.mark.parametrize("values", ["0-1", "0-255", "normalized"])
def test_floats_have_the_declared_range_however_dark_and_are_normalised_once(side, values):
    usual, encoder = tiny(size=32), tiny(size=32, values=values)
    encoder.load_state_dict(usual.state_dict())
    plain = image_tensor(image := photo(side, side))
    plain = torch.stack([plain, plain / 20])
    forms = {"0-1": plain, "0-255": plain * 255, "normalized": (plain - usual.mean) / usual.std}
    expected = usual(plain)
    assert torch.allclose(encoder(forms[values]), expected, atol=1e-5)
    assert torch.allclose(encoder(torch.stack([prepare(encoder, one) for one in forms[values]])), expected, atol=1e-5)
    for typed in (image, (255 * plain[0]).round().byte()):
        assert torch.allclose(encoder(prepare(encoder, typed)[None]), usual(prepare(usual, typed)[None]), atol=1e-5)
    if values != "0-1":
        with pytest.raises(UnlearningError, match="`values`"):
            usual(forms[values])


def test_weights_of_format_1_bring_their_preprocessing_back():
    encoder, image = tiny(), photo(90, 70)
    old = encoder.state_dict() | {"sides": torch.tensor([32, 36])}
    encoder.load_state_dict(old)
    scaled = vision.resize(image_tensor(image), [36], encoder.preprocessing.interpolation)
    assert torch.equal(prepare(encoder, image), vision.center_crop(scaled, [32]).clamp(0, 1))
    assert torch.equal(prepare(encoder, photo(32, 32)), image_tensor(photo(32, 32)))
    assert h.same(encoder, old)

    model, record = ImageClassifier(2, tiny()), h.fit()[1].record
    rewind(model, dataclasses.replace(record, **starting_point(ImageClassifier(2, encoder))))
    assert model.backbone.preprocessing == encoder.preprocessing


def test_a_torchvision_network_is_the_same_with_and_without_weights(monkeypatch):
    weights = torchvision.models.googlenet(init_weights=False).state_dict()
    monkeypatch.setattr(torchvision.models.WeightsEnum, "get_state_dict", lambda *_, **__: weights)
    first, second = (PretrainedEncoder("torchvision/googlenet", 32, pretrained) for pretrained in (True, False))
    second.load_state_dict(first.state_dict())
    assert first.network.transform_input and second.network.transform_input
    assert second(torch.rand(2, 3, 32, 32)).shape == (2, 1024)


def test_vits_are_backbones(monkeypatch):
    def small_vit(name, image_size):
        return torchvision.models.VisionTransformer(image_size, 32, 1, 1, 8, 8)

    monkeypatch.setattr(torchvision.models, "get_model", small_vit)
    weights = small_vit("", 224).state_dict()
    monkeypatch.setattr(torchvision.models.WeightsEnum, "get_state_dict", lambda *_, **__: weights)
    backbones = (
        (timm.create_model("test_vit", num_classes=0, img_size=48), 48),
        (small_vit("", 96), 96),
        (PretrainedEncoder("torchvision/vit_b_32", size=64), 20),
    )
    for backbone, side in backbones:
        assert ImageClassifier(3, backbone)(torch.rand(2, 3, side, side)).shape == (2, 3)
    assert torch.equal(backbone.network.conv_proj.weight, weights["conv_proj.weight"])


def through(module):
    return lambda batch: module(batch)


@pytest.mark.parametrize(
    "wrap", [through, lambda module: module.forward, lambda module: partial(nn.Module.__call__, module)]
)
def test_the_module_behind_a_function_runs_in_eval_mode(wrap):
    norm = nn.BatchNorm1d(8)
    model = h.fit(LinearProbe(wrap(norm)))[1]
    model(h.blobs()[0])
    assert norm.num_batches_tracked == 0 and norm.training


def test_a_checkpoint_loads_with_its_own_encoder_only():
    network, inputs = nn.Linear(8, 8), h.blobs()[0]
    model = h.saved(LinearProbe(through(network)))[1]
    assert torch.equal(
        LinearProbe.load_from_checkpoint("run/model.ckpt", encoder=through(network))(inputs), model(inputs)
    )
    for other in (None, through(nn.Linear(8, 8)), network.forward, torch.tanh, nn.Identity()):
        with pytest.raises(UnlearningError, match="was fitted on the function <lambda>"):
            LinearProbe.load_from_checkpoint("run/model.ckpt", encoder=other)


def test_a_checkpoint_tells_two_sets_of_weights_for_one_architecture_apart():
    def encoder(name):
        return PretrainedEncoder(f"timm/{name}", size=32, pretrained=False)

    data = h.saved(LinearProbe(encoder("resnet10t")), dataset=[(photo(9 + n, 9), n % 2) for n in range(4)])[2]
    data.unlearn([0])
    assert LinearProbe.load_from_checkpoint("run/model.ckpt", encoder=encoder("resnet10t.c3_in1k")).encoder.crop == 32
    other = encoder("resnet10t")
    other.name = "timm/resnet10t.other"
    for wrong in (None, other):
        with pytest.raises(UnlearningError, match=r"PretrainedEncoder\('timm/resnet10t.c3_in1k'\)"):
            LinearProbe.load_from_checkpoint("run/model.ckpt", encoder=wrong)


class Augmenting(UnlearningDataModule):
    def __init__(self):
        super().__init__(h.vectors(), train_transform=self.augment)

    def augment(self, inputs):
        return inputs + torch.randn(8)


def test_a_spawned_worker_needs_neither_the_encoder_nor_the_run(monkeypatch):
    sizes, start = [], DataLoader.__iter__

    def as_if_spawning(loader):
        multiprocessing.context.set_spawning_popen(object())
        try:
            sizes.append(len(pickle.dumps(loader.dataset)))
        finally:
            multiprocessing.context.set_spawning_popen(None)
        return start(loader)

    monkeypatch.setattr(DataLoader, "__iter__", as_if_spawning)
    h.fit(LinearProbe(through(nn.Linear(8, 8))), val_dataset=h.vectors(9, seed=1))
    images = [(photo(9 + n, 9), n % 2) for n in range(4)]
    h.fit(LinearProbe(tiny(size=32)), images, "images", val_dataset=images)
    h.trainer("network").fit(h.Net(), Augmenting())
    assert len(sizes) >= 6 and max(sizes) < 100_000
