"""A pretrained network that is read at several depths, mirrored or in half precision."""

import onnxruntime
import pytest
import torch
from torch.utils.data import TensorDataset

from tests import helpers as h
from torch_unlearn import (
    LinearProbe,
    PretrainedEncoder,
    UnlearningDataModule,
    UnlearningError,
    export_checkpoint,
    verify_checkpoint,
)
from torch_unlearn.data.encoders import encode

CPU = torch.device("cpu")
IMAGES = torch.rand(30, 3, 32, 32, generator=torch.Generator().manual_seed(0))
ROWS = TensorDataset(IMAGES, torch.arange(30) % 3)


def encoder(name="timm/test_resnet", **options):
    torch.manual_seed(0)
    return PretrainedEncoder(name, 32, pretrained=False, **{"precision": "32"} | options).eval()


@pytest.mark.parametrize("name", ["timm/test_resnet", "timm/test_vit", "torchvision/mobilenet_v3_small"])
@torch.no_grad()
def test_a_probe_reads_more_than_the_output_which_stays_as_it_is(name):
    several, last, images = encoder(name), encoder(name, layers="last"), IMAGES[:2]
    assert torch.equal(several(images), last(images)) and torch.equal(encode(last, images, CPU), last(images))
    assert last(images).shape[1] < encode(several, images, CPU).shape[1] < 3000


def test_resnet_18_gives_the_documented_number_of_features():
    assert encode(PretrainedEncoder("torchvision/resnet18", 64, False), IMAGES[:1], CPU).shape == (1, 2176)


def test_with_mirror_an_image_and_its_mirror_image_are_alike():
    for mirror in (False, True):
        own, other = (encode(encoder(mirror=mirror), images, CPU) for images in (IMAGES, IMAGES.flip(3)))
        assert torch.equal(own, other) == mirror


@pytest.mark.parametrize("device", ["cpu", "cuda"])
@pytest.mark.parametrize("options", [{"mirror": True}, {"precision": "bf16"}], ids=str)
def test_unused_means_unused(options, device):
    if device == "cuda" and not torch.cuda.is_available():
        pytest.skip("needs a GPU")
    settings = {"budget": 12, "options": {"accelerator": device, "devices": 1}}
    _, model, data = h.fit(LinearProbe(encoder(**options)), ROWS, **settings)
    assert h.same(model, h.fit_survivors(data, LinearProbe(encoder(**options)), **settings)[1])


def test_half_precision_is_near_full_precision_and_not_the_same():
    full, half = (encode(encoder(precision=precision), IMAGES[:4], CPU) for precision in ("32", "bf16"))
    assert not torch.equal(full, half) and torch.cosine_similarity(full, half).min() > 0.99


@pytest.mark.parametrize(("saved", "given"), [({"layers": "last"}, {}), ({"mirror": True}, {"layers": "last"})])
def test_a_checkpoint_keeps_the_features_that_it_was_fitted_with(saved, given):
    _, model, _ = h.saved(LinearProbe(encoder(**saved)), dataset=ROWS, budget=12)
    # With the last layer alone, a file is as those of earlier releases.
    assert ("encoder_settings" in h.weights("run/model.ckpt")) == ("mirror" in saved)
    loaded = LinearProbe.load_from_checkpoint("run/model.ckpt", encoder=(shared := encoder(**given)))
    assert torch.equal(loaded(IMAGES), model(IMAGES)) and verify_checkpoint("run/model.ckpt")
    assert (shared.layers, shared.mirror) == (given.get("layers", "several"), False)


def test_an_export_reads_the_same_layers():
    def build():
        return h.trainer(), LinearProbe(encoder(mirror=True)), UnlearningDataModule(ROWS)

    _, model, _ = h.saved(build()[1], dataset=ROWS, budget=12)
    session = onnxruntime.InferenceSession(export_checkpoint("run/model.ckpt", "model.onnx", build))
    (scores,) = session.run(None, {"inputs": IMAGES[:5].numpy()})
    torch.testing.assert_close(torch.from_numpy(scores), model(IMAGES[:5]), atol=1e-2, rtol=1e-2)


@pytest.mark.parametrize("option", [{"layers": "all"}, {"precision": "16"}, {"mirror": "yes"}])
def test_an_unknown_setting_is_refused_by_its_name(option):
    with pytest.raises(UnlearningError, match=f"`{next(iter(option))}` is"):
        encoder(**option)
