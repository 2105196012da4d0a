import gzip
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image
from torch import nn
from torch.utils.data import IterableDataset, TensorDataset

from tests import helpers as h
from tests.lightning.variants import Noisy
from torch_unlearn import (
    ImageFolder,
    LinearProbe,
    PretrainedEncoder,
    UnlearningDataModule,
    UnlearningError,
    vision_dataset,
)
from torch_unlearn.data.encoders import BuiltinEncoder
from torch_unlearn.data.pixels import image_tensor


@pytest.mark.parametrize(
    "form",
    [
        lambda x, y: (x.numpy(), int(y)),
        lambda x, y: [x.tolist(), np.int32(y), "more"],
        lambda x, y: {"features": x.double(), "label": "abc"[y]},
        lambda x, y: (x, y[None].float()),
    ],
)
def test_rows_of_any_form_give_the_same_model(form):
    assert h.same(h.fit(dataset=[form(*row) for row in h.vectors()])[1], h.fit(root="plain")[1])


def test_images_of_any_form_give_the_same_model():
    pixels = np.random.default_rng(0).integers(0, 256, (6, 10, 10, 3), dtype=np.uint8)
    forms = [Image.fromarray, np.asarray, image_tensor]
    models = [
        h.fit(dataset=[(form(x), i % 3) for i, x in enumerate(pixels)], root=f"run{n}")[1]
        for n, form in enumerate(forms)
    ]
    assert h.same(models[0], models[1]) and h.same(models[0], models[2])


def test_a_dataset_with_its_own_augmentation_is_ordinary():
    first, second = (h.fit(dataset=Noisy(h.vectors()), root=f"run{n}", num_workers=n)[1] for n in (0, 2))
    assert h.same(first, second) and not h.same(first, h.fit()[1])


def test_a_hugging_face_dataset_with_id_and_subject_columns():
    import datasets

    h.photos("pets")
    paths = sorted(Path("pets").rglob("*.png"))
    columns = {
        "image": list(map(str, paths)),
        "label": [path.parent.name for path in paths],
        "who": [path.stem for path in paths],
    }
    table = datasets.Dataset.from_dict(columns | {"key": list(range(100, 124))}).cast_column("image", datasets.Image())
    trainer, model, data = h.fit(dataset=table, test_dataset=table, ids="key", subjects="who")
    assert data.unlearn(subjects=[7]).removed == [107, 115, 123] and trainer.test(model, data)[0]["test_acc"] == 1


class Stream(IterableDataset):
    def __iter__(self):
        return iter(h.vectors())


class Unruly(h.Watched):
    def __getitem__(self, index):
        return self.rows[index][0] + np.random.default_rng().random(), 0


class Encoder(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function
        self.register_buffer("calls", torch.zeros(()))

    def forward(self, inputs):
        return self.function(self, inputs)


def with_row(index, row):
    return [row if i == index else h.vectors()[i] for i in range(120)]


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"dataset": []}, "empty"),
        ({"dataset": {"train": h.vectors(), "test": h.vectors()}}, "one split"),
        ({"dataset": Stream()}, "iterable"),
        ({"ids": [*range(119), "7"]}, "same id: 7"),
        ({"ids": range(5)}, "5 ids for 120"),
        ({"subjects": {0: "ann"}}, "no entry for the ids 1"),
        ({"dataset": with_row(77, (torch.full((8,), torch.nan), 0))}, "NaN or infinity: 77"),
        ({"dataset": with_row(77, (torch.ones(8), 3))}, "Label 3 of id 77"),
        ({"dataset": with_row(77, (torch.ones(8), "cat"))}, "names .* and some numbers"),
        ({"dataset": with_row(77, (torch.ones(8), 0.5))}, "label of 77"),
        ({"dataset": with_row(77, (torch.ones(9), 0))}, "one shape"),
        ({"dataset": [{"a": torch.ones(2), "label": 0}]}, "input_key"),
        ({"dataset": Unruly(h.vectors(900))}, "another example on a second read"),
        ({"batch_sampler": "mine"}, "unknown"),
    ],
)
def test_bad_data_is_refused(options, cause):
    with pytest.raises(UnlearningError, match=cause):
        h.fit(**options)
    assert not list(Path().rglob("*.ckpt"))


@pytest.mark.parametrize(
    ("function", "cause"),
    [
        (lambda _, x: x + torch.rand_like(x), "other features on a second read"),
        (lambda _, x: x - x.mean(0), "other features on a second read"),
        (lambda self, x: x + 0 * self.calls.add_(1), "state changed"),
        (lambda _, x: {"features": x}, "must return a tensor"),
    ],
)
def test_a_bad_encoder_is_refused_and_left_as_it_was(function, cause):
    model = LinearProbe(Encoder(function), 3)
    with pytest.raises(UnlearningError, match=cause):
        h.fit(model)
    assert model.encoder.calls == 0


def test_an_encoder_that_depends_on_the_place_in_the_batch_obeys_law_1():
    def probe():
        return LinearProbe(Encoder(lambda _, x: x + torch.arange(len(x))[:, None] / 100), 3)

    _, model, data = h.fit(probe())
    assert h.same(model, h.fit_survivors(data, probe())[1])


def test_the_builtin_encoder_ignores_the_scale_of_pixels():
    images = torch.randint(0, 256, (3, 3, 20, 24), dtype=torch.uint8, generator=torch.Generator().manual_seed(0))
    assert torch.allclose(BuiltinEncoder()(images), BuiltinEncoder()(images / 255), atol=1e-2)


def test_a_folder_of_mixed_photos_just_works_and_an_unreadable_one_is_named():
    h.photos("pets")
    upright = Image.open("pets/cat/0.png").resize((30, 50))
    exif = Image.Exif()
    exif[0x0112] = 6
    upright.rotate(90, expand=True).save("pets/cat/turned.png", exif=exif)
    for mode in ("L", "RGBA", "P", "LA", "I;16"):
        upright.convert("L" if mode == "I;16" else "RGB").convert(mode).save(f"pets/cat/{mode}.PNG")
    Path("pets/cat/._0.png").write_bytes(b"junk")
    Path("pets/.ipynb_checkpoints").mkdir()
    folder = ImageFolder("pets")
    trainer, model, data = h.fit(dataset=folder, test_dataset=folder, budget=1.0)
    assert folder[data.queried_indices[data.queried_ids.index("cat/turned.png")]][0].tobytes() == upright.tobytes()
    assert model.classes == ["cat", "dog", "eel"] and trainer.test(model, data)[0]["test_acc"] > 0.9
    assert model.predict_proba([Image.open("pets/eel/1.png"), upright]).argmax(1).tolist() == [2, 0]
    Path("pets/dog/3.png").write_bytes(b"junk")
    with pytest.raises(UnlearningError, match=r"dog/3\.png is not a readable image"):
        h.fit(dataset=folder, num_workers=1)


def test_a_folder_takes_subjects_from_a_csv():
    h.photos("pets", ("cat", "dog"), each=1)
    table = Path("who.csv")
    table.write_bytes(
        b"\xef\xbb\xbfOwners;\r\n\r\nSubject;File\r\nann ;cat\\0.png\r\nbo;pets/dog/0.PNG\r\ncy;dog/gone.png\r\n"
    )
    assert UnlearningDataModule(ImageFolder("pets", table)).source.dataset_ids.subjects == ["ann", "bo"]
    table.write_text("subject,file\nJose\u0301,cat/0.png\nJos\u00e9,dog/0.png", encoding="utf-8")
    assert ImageFolder("pets", table).subjects == ["Jos\u00e9"] * 2
    for text, cause in (
        ("ann,0.png", "could be any of"),
        ("ann,cat/0.png", "no subject for 'dog/0.png'"),
        ("a,cat/0.png\nb,cat/0.png", "two subjects"),
        ("Ann,cat/0.png\nann,dog/0.png", "'Ann', 'ann', which a request takes for one name"),
        ("007,cat/0.png\n7,dog/0.png", "spell the name one way"),
    ):
        table.write_text(f"subject,file\n{text}")
        with pytest.raises(UnlearningError, match=cause):
            ImageFolder("pets", table)


@pytest.mark.parametrize("name", ["timm/resnet10t", "torchvision/resnet18"])
def test_named_encoders_bring_their_preprocessing(name):
    encoder = PretrainedEncoder(name, pretrained=False)
    assert encoder.prepare(torch.rand(1, 30, 50)).shape == (3, encoder.crop, encoder.crop) and encoder.crop > 150
    small = PretrainedEncoder(name, size=32, pretrained=False).eval()
    assert small(torch.rand(2, 1, 28, 28)).shape == (2, 512) and small.mean.flatten()[0] == pytest.approx(0.485)
    encoder.load_state_dict(small.state_dict())
    assert encoder.crop == 32
    with pytest.raises(UnlearningError, match="Expected a batch"):
        small(torch.rand(3, 32, 32))
    with pytest.raises(UnlearningError, match="Cannot load the encoder"):
        PretrainedEncoder(name + "-none")


def test_datasets_by_name():
    pixels = np.arange(8, dtype=np.uint8).reshape(2, 2, 2)
    Path("train-images-idx3-ubyte.gz").write_bytes(
        gzip.compress(b"\0\0\x08\x03" + b"\0\0\0\x02" * 3 + pixels.tobytes())
    )
    Path("train-labels-idx1-ubyte").write_bytes(b"\0\0\x08\x01\0\0\0\x02\x07\x09")
    image, label = vision_dataset("FashionMNIST", ".")[1]
    assert label == 9 and torch.equal(image, torch.tensor(pixels[1:]) / 255)
    for name, cause in (("cifar-10", "Cannot load"), ("Nothing", "no dataset")):
        with pytest.raises(UnlearningError, match=cause):
            vision_dataset(name, "elsewhere", download=False)


def test_too_many_features_are_refused_before_the_pass():
    rows = h.Watched(TensorDataset(torch.ones(1, 20_000).expand(900, -1), torch.zeros(900)))
    with pytest.raises(UnlearningError, match="limit is 16,384"):
        h.fit(dataset=rows)
    assert len(rows.reads) <= 96
