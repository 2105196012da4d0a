"""Image formats, and folders that are joined, renumbered or hold other things."""

import dataclasses
import subprocess
import sys
import zipfile
from pathlib import Path

import numpy as np
import pytest
import torch
import torchvision
from PIL import Image
from torch.utils.data import ConcatDataset, Dataset, Subset

from tests import helpers as h
from torch_unlearn import ImageFolder, LinearProbe, UnlearningDataModule, UnlearningError, vision_dataset
from torch_unlearn.data.pixels import enable_heif, image_tensor

RAMP = np.tile(np.linspace(0, 1, 32), (16, 1))
GREY = Image.fromarray((255 * RAMP).round().astype(np.uint8))


def error_of_only_photo(**options):
    ((image, _),) = ImageFolder("photos", **options)
    assert image.mode == "RGB"
    return np.abs(np.asarray(image) - 255 * RAMP[..., None]).max()


@pytest.mark.parametrize(
    ("name", "values", "white"),
    [
        ("8.png", (255 * RAMP).astype(np.uint16), 255),
        ("12.png", (4095 * RAMP).astype(np.uint16), 4095),
        ("16.png", (65535 * RAMP).astype(np.uint16), None),
        ("16.pgm", (65535 * RAMP).astype(np.uint16), None),
        ("16.tif", (65535 * RAMP).astype(">u2"), None),
        ("32.tif", (2**30 * RAMP).astype(np.int32), 2**30),
        ("float.tif", RAMP.astype(np.float32), None),
        ("bright.tif", (7.5 * RAMP).astype(np.float32), 7.5),
    ],
)
def test_a_deep_image_keeps_its_picture(name, values, white):
    Path("photos/a").mkdir(parents=True)
    Image.fromarray(values).save(f"photos/a/{name}")
    assert error_of_only_photo(white=white) < 1.5


def test_no_pixel_changes_how_the_others_are_read():
    Path("scans/a").mkdir(parents=True)
    for peak in (255, 4095, 65535):
        Image.fromarray(np.array([[200, peak]], np.uint16)).save(f"scans/a/{peak}.png")
    assert [image.getpixel((0, 0)) for image, _ in ImageFolder("scans")] == [(0, 0, 0)] * 3
    twelve_bits = ImageFolder("scans", white=4095)
    assert [twelve_bits[index][0].getpixel((0, 0)) for index in (0, 1)] == [(12, 12, 12)] * 2
    with pytest.raises(UnlearningError, match=r"65535\.png.*`white`"):
        twelve_bits[2]


@pytest.mark.parametrize("values", [(3000 * RAMP - 1000).astype(np.int32), np.full_like(RAMP, np.nan, np.float32)])
def test_values_that_are_no_grey_are_refused(values):
    Path("photos/a").mkdir(parents=True)
    Image.fromarray(values).save("photos/a/0.tif")
    with pytest.raises(UnlearningError, match="`white`"):
        error_of_only_photo()


@pytest.mark.parametrize("name", ["a.jp2", "a.JPE", "a.tga", "a.pcx", "a.sgi", "a.webp", "a.HEIC", "no_suffix"])
def test_every_format_is_read(name):
    enable_heif()
    Path("photos/a").mkdir(parents=True)
    GREY.convert("RGB").save(f"photos/a/{name}", None if "." in name else "PNG", quality=95)
    assert error_of_only_photo() < 6


def test_a_heic_photo_is_read_under_another_suffix_by_a_new_process():
    enable_heif()
    Path("photos/a").mkdir(parents=True)
    GREY.convert("RGB").save("photos/a/phone.jpg", "HEIF")
    code = "from torch_unlearn.data.pixels import PhotoLoader; print(PhotoLoader()('photos/a/phone.jpg').size)"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == str(GREY.size)


def test_a_grey_photo_is_turned_too():
    exif = Image.Exif()
    exif[0x0112] = 6
    GREY.rotate(90, expand=True).save("turned.png", exif=exif)
    assert torch.equal(image_tensor(Image.open("turned.png")), image_tensor(GREY))


def test_no_file_is_left_out_in_silence(monkeypatch):
    h.photos("pets", each=1)
    Path("pets/cat/clip.mov").write_bytes(b"film")
    GREY.save("pets/stray.png")
    with pytest.warns(UserWarning, match=r"clip\.mov', 'pets.*stray\.png"):
        assert len(ImageFolder("pets")) == 3
    Path("pets/cat/clip.mov").rename("pets/cat/phone.HEIC")
    Path("pets/stray.png").unlink()
    monkeypatch.setitem(sys.modules, "pillow_heif", None)
    enable_heif.cache_clear()
    with pytest.raises(UnlearningError, match=r"phone\.HEIC.*\[heic\]"):
        ImageFolder("pets")


def test_a_folder_without_photos_is_no_class():
    h.photos("pets", each=1)
    Path("pets/__pycache__").mkdir()
    assert ImageFolder("pets").class_to_idx == {"cat": 0, "dog": 1, "eel": 2}


def test_joined_folders_keep_their_labels_paths_and_subjects():
    first, second = ImageFolder(h.photos("may", each=3)), ImageFolder(h.photos("june", each=3, seed=1))
    for path in Path("june/cat").iterdir():
        path.unlink()
    second = ImageFolder("june")
    first.subjects, second.subjects = ["ann"] * 9, ["bo"] * 3 + ["cy"] * 3
    joined = ConcatDataset([first, Subset(second, [0, 1, 5])])
    trainer, model, data = h.fit(dataset=joined, budget=1.0, test_dataset=second)
    manifest = model.record.manifest
    assert [model.classes[label] for label in manifest.labels] == [id_.split("/")[1] for id_ in manifest.ids]
    assert model.classes == ["cat", "dog", "eel"] and trainer.test(model, data)[0]["test_acc"] == 1
    assert data.unlearn(subjects=["cy"]).removed == ["june/eel/2.png"]

    data = h.fit(Counting(), ConcatDataset([first, second]), "network", budget=1.0, options={"max_epochs": 1})[2]
    assert torch.cat(data.trainer.lightning_module.labels).bincount().tolist() == [3, 6, 6]
    with pytest.raises(UnlearningError, match="number their classes differently"):
        UnlearningDataModule(ConcatDataset([first, second, h.vectors()]))
    second.subjects = None
    with pytest.raises(UnlearningError, match="june has no subjects"):
        UnlearningDataModule(joined)


def test_joined_folders_of_format_1_are_known_by_index_and_by_their_own_numbers():
    joined = ConcatDataset([ImageFolder(h.photos(root, each=2, seed=len(root))) for root in ("may", "june")])
    # A list of the rows gets the ids and fingerprints that format 1 gave the folders.
    _, model, _ = h.fit(dataset=list(joined), budget=5)
    manifest = dataclasses.replace(model.record.manifest, contents=0 * model.record.manifest.contents)
    with pytest.raises(UnlearningError, match="missing"):
        UnlearningDataModule(joined).source.check_core(manifest)
    by_index = UnlearningDataModule(joined, ids=range(12)).source
    by_index.check_core(manifest)


class Counting(h.Net):
    def __init__(self):
        super().__init__()
        self.labels = []

    def training_step(self, batch, batch_idx):
        self.labels.append(batch[1])
        return self(batch[0][:, 0, 0, :8]).sum()


@pytest.mark.parametrize(
    ("numbers", "classes"),
    [
        ({"cat": 3, "dog": 1, "eel": 2}, [None, "dog", "eel", "cat"]),
        ({"cat": 1, "dog": 1, "eel": 0}, None),
    ],
)
def test_a_folder_keeps_its_own_class_numbers(numbers, classes):
    class Renumbered(torchvision.datasets.ImageFolder):
        def find_classes(self, directory):
            return sorted(numbers), numbers

    folder = Renumbered(h.photos("pets", each=3))
    model = h.fit(LinearProbe(), folder, budget=1.0)[1]
    assert model.classes == classes and model([image for image, _ in folder]).argmax(1).tolist() == folder.targets


def test_imagenet_is_labelled_by_its_folders():
    h.photos("net/val", ("n01", "n02"), each=2)
    torch.save(({"n01": ("crane",), "n02": ("crane", "hoist")}, []), "net/meta.bin")
    folder = vision_dataset("ImageNet", "net", train=False)
    model = h.fit(LinearProbe(), folder, budget=1.0)[1]
    assert model.classes == ["n01", "n02"] and model([image for image, _ in folder]).argmax(1).tolist() == [0, 0, 1, 1]


@pytest.mark.parametrize(
    ("name", "options", "stem", "labels"),
    [
        ("EMNIST", {}, "emnist-balanced-test-{}-idx{}-ubyte", b"\0\0\x08\x01\0\0\0\x01\x07"),
        ("EMNIST", {"split": "digits"}, "emnist-digits-test-{}-idx{}-ubyte", b"\0\0\x08\x01\0\0\0\x01\x07"),
        ("QMNIST", {}, None, b"\0\0\x0c\x02\0\0\0\x01\0\0\0\x08" + b"\0\0\0\x07" * 8),
    ],
)
def test_the_mnist_family_is_asked_for_the_right_split(name, options, stem, labels):
    raw = Path("datasets", name, "raw")
    raw.mkdir(parents=True)
    files = [stem.format("images", 3), stem.format("labels", 1)] if stem else []
    files = files or ["qmnist-test-images-idx3-ubyte", "qmnist-test-labels-idx2-int"]
    (raw / files[0]).write_bytes(b"\0\0\x08\x03\0\0\0\x01" + b"\0\0\0\x02" * 2 + b"\x05" * 4)
    (raw / files[1]).write_bytes(labels)
    image, label = vision_dataset(name, train=False, download=False, **options)[0]
    assert label == 7 and image.tobytes() == b"\x05" * 4


class Archive(Dataset):
    """Opens its file on the first read. An open file can be neither shared nor pickled."""

    handle = None

    def __len__(self):
        return 40

    def __getitem__(self, index):
        self.handle = self.handle or zipfile.ZipFile("rows.zip")
        return np.frombuffer(self.handle.read(str(index)), np.float32).copy(), index % 3


def test_a_file_that_is_opened_lazily_is_opened_by_the_workers_alone():
    with zipfile.ZipFile("rows.zip", "w") as archive:
        for index, (row, _) in enumerate(h.vectors(40)):
            archive.writestr(str(index), row.numpy().tobytes())
    models = []
    for workers in (0, 2):
        rows = Archive()
        _, model, data = h.fit(h.Net(), rows, f"run{workers}", num_workers=workers, options={"max_epochs": 1})
        data.unlearn(data.queried_indices[:1])
        models.append(model)
    assert rows.handle is None and h.same(*models)


@pytest.mark.parametrize(
    ("row", "cause"),
    [
        ((torch.ones(9), 0), r"'img_0077.jpg' with shape \(9,\) beside others with shape \(8,\)"),
        ((object(), 0), "'img_0077.jpg' cannot be read: An input is a object"),
        (("text", 0), r"'img_0077.jpg' with shape \(1024,"),
        (None, "'img_0077.jpg' cannot be read: A row must be"),
    ],
)
def test_a_bad_row_is_named(row, cause):
    with pytest.raises(UnlearningError, match=cause):
        h.fit(dataset=[row if index == 77 else good for index, good in enumerate(h.vectors())], ids=h.names())
