"""Reading folders of photos at the size that an encoder needs, and knowing them by their bytes."""

import dataclasses
import shutil
import threading
from pathlib import Path

import numpy as np
import pytest
import torch
import torchvision
from PIL import Image
from torch import nn
from torch.utils.data import Subset

from tests import helpers as h
from torch_unlearn import ImageClassifier, ImageFolder, LinearProbe, PretrainedEncoder, UnlearningError
from torch_unlearn.data.digests import digests
from torch_unlearn.data.embedding import embed
from torch_unlearn.data.encoders import BuiltinEncoder, encode, prepare
from torch_unlearn.data.pixels import PhotoLoader
from torch_unlearn.data.source import Source

CPU = torch.device("cpu")


@pytest.fixture(scope="module")
def originals(tmp_path_factory):
    root, random = tmp_path_factory.mktemp("jpegs"), np.random.default_rng(0)
    for name in ("cat", "dog"):
        (root / name).mkdir()
        for index in range(9):
            smooth = Image.fromarray(random.integers(0, 235, (6, 8, 3), dtype=np.uint8)).resize((400, 288))
            grain = random.integers(0, 20, (288, 400, 1), dtype=np.uint8)
            Image.fromarray(np.asarray(smooth) + grain).save(root / name / f"{index}.jpg", quality=90)
    return root


@pytest.fixture
def pets(originals):
    return shutil.copytree(originals, "pets")


@pytest.fixture(scope="module")
def network():
    with torch.random.fork_rng():
        torch.manual_seed(0)
        return PretrainedEncoder("timm/test_resnet", size=64, pretrained=False)


@pytest.fixture
def decoded(monkeypatch):
    """The size and the thread of each photo that is decoded."""
    calls, decode = [], PhotoLoader.decode

    def note(*arguments):
        image = decode(*arguments)
        calls.append((image.size, threading.current_thread()))
        return image

    monkeypatch.setattr(PhotoLoader, "decode", note)
    return calls


def rows_of(dataset, encoder, indices=None, **loading):
    source = Source(dataset, None, None, (None, None))
    return embed(source, indices or list(range(len(dataset))), encoder, CPU, loading, False).rows


@pytest.mark.parametrize("kind", [ImageFolder, torchvision.datasets.ImageFolder])
def test_a_jpeg_is_decoded_small_and_on_threads(kind, pets, network, decoded, monkeypatch):
    monkeypatch.setattr(torch, "get_num_threads", lambda: 3)
    rows_of(kind(pets), network)
    sizes, threads = map(set, zip(*decoded, strict=True))
    assert sizes == {(100, 72)} and threading.current_thread() not in threads


class BySeat(nn.Module):
    def forward(self, images):
        return images.mean(2).flatten(1) + torch.arange(len(images))[:, None] + len(images)


def test_features_depend_on_neither_company_nor_threads_nor_workers(pets, network, monkeypatch):
    folder, some = ImageFolder(pets), [1, 4, 5, 16]
    for encoder in (network, BuiltinEncoder(), BySeat()):
        monkeypatch.setattr(torch, "get_num_threads", lambda: 1)
        everyone = rows_of(folder, encoder)
        monkeypatch.setattr(torch, "get_num_threads", lambda: 3)
        assert torch.equal(rows_of(folder, encoder, some), everyone[some])
        assert torch.equal(rows_of(Subset(folder, [7]), encoder), everyone[[7]])
    assert torch.equal(rows_of(folder, encoder, num_workers=1), everyone)


def test_a_probe_on_photos_forgets_exactly_and_validates_on_what_it_was_fitted_on(pets, network, decoded):
    folder = ImageFolder(pets)
    trainer, model, data = h.fit(LinearProbe(network), folder, budget=12, test_dataset=folder)
    data.unlearn(ids=data.queried_ids[:2])
    fresh = h.fit(LinearProbe(network), Subset(folder, data.queried_indices), "fresh", budget=12)[1]
    assert h.same(model, fresh)
    predicted = torch.cat(trainer.predict(model, data))
    assert {size for size, _ in decoded} == {(100, 72)}
    assert torch.allclose(predicted, model.predict_proba([image for image, _ in folder]), atol=0.05)


def test_reduced_decoding_changes_the_features_little(pets, network):
    folder = ImageFolder(pets)
    source = Source(folder, None, None, (None, None))
    for encoder in (network, BuiltinEncoder()):
        reduced = torch.stack(source.read_prepared(range(4), encoder.preparation)[0])
        whole = torch.stack([prepare(encoder, folder[index][0]) for index in range(4)])
        assert 0 < (reduced - whole).abs().mean() < 0.005
        assert torch.cosine_similarity(encode(encoder, reduced, CPU), encode(encoder, whole, CPU)).min() > 0.995


class Mirrored(Subset):
    def __getitem__(self, index):
        image, label = super().__getitem__(index)
        return image.transpose(Image.Transpose.FLIP_LEFT_RIGHT), label

    def __getitems__(self, indices):
        return [self[index] for index in indices]


def test_a_users_own_reading_is_never_passed_by(pets):
    def mirror(image):
        return image.transpose(Image.Transpose.FLIP_LEFT_RIGHT)

    folder, encoder = ImageFolder(pets), BuiltinEncoder()
    expected = rows_of(ImageFolder(pets, transform=mirror), encoder, [0, 1])
    loaded = torchvision.datasets.ImageFolder(pets, loader=lambda path: mirror(Image.open(path)))
    assert torch.equal(rows_of(loaded, encoder, [0, 1]), expected)
    assert torch.equal(rows_of(Mirrored(folder, [0, 1]), encoder), expected)
    assert not torch.equal(rows_of(folder, encoder, [0, 1]), expected)


def test_few_seats_stay_empty_under_a_large_network(monkeypatch):
    encoder, counts = PretrainedEncoder("timm/test_resnet", size=224, pretrained=False), []
    monkeypatch.setattr(encoder, "features", lambda images: counts.append(len(images)) or images[:, 0, 0])
    rows_of([(torch.ones(3, 2, 2), 0)] * 300, encoder)
    assert set(counts) == {4} and sum(counts) < 1.25 * 300


@pytest.mark.parametrize("change", ["file", "size", "transform"])
def test_a_retraining_notices_another_photo_or_other_preprocessing(change, pets):
    folder = ImageFolder(pets, size=8)
    _, _, data = h.fit(ImageClassifier(2), folder, budget=6, options={"max_epochs": 1})
    first, second = data.queried_ids[:2]
    if change == "file":
        Image.new("RGB", (9, 9)).save(Path(pets, second))
    else:
        setattr(folder, change, {"size": 9, "transform": lambda image: image.rotate(90)}[change])
    with pytest.raises(UnlearningError, match=f"changed: '{second}'"):
        data.unlearn(ids=[first])


def test_a_core_of_format_1_is_checked_by_its_pixels_and_its_probe_gets_whole_photos(pets, decoded):
    folder = ImageFolder(pets)
    _, model, data = h.fit(LinearProbe(), folder, budget=4, test_dataset=folder)
    pixels = [digests(folder[i][0], folder.classes[folder.targets[i]])[1] for i in data.queried_indices]
    fingerprints = np.frombuffer(b"".join(pixels), np.uint8).reshape(4, -1)
    old = dataclasses.replace(model.record.manifest, fingerprints=fingerprints, contents=0 * fingerprints)
    data.source.check_core(old)
    model.record = dataclasses.replace(model.record, manifest=old)
    decoded.clear()
    next(iter(data.test_dataloader()))
    assert {size for size, _ in decoded} == {(400, 288)}
    folder.size = 100
    with pytest.raises(UnlearningError, match="changed"):
        data.source.check_core(old)
