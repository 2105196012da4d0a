"""What a new core keeps of the run, and what it takes from the data as it is now."""

import shutil

import pytest
from torch.utils.data import Subset

from tests import helpers as h
from tests.lightning import kit
from torch_unlearn import LinearProbe, reselect_checkpoint, unlearn_checkpoint


@pytest.mark.parametrize("classes", [None, ["dog", "cat", "bee"]])
@pytest.mark.parametrize("way", ["live", "file"])
def test_class_numbers_never_change(classes, way):
    features, labels = h.blobs()
    rows = [(x, ["bee", "cat", "dog"][y]) for x, y in zip(features, labels, strict=True)]
    _, model, data = kit.train(kit.builder(LinearProbe, rows=rows, ids=h.names(), classes=classes))
    first = model.classes
    # The cats go for good, and the bees from this core alone.
    data.unlearn([i for i in range(120) if i % 3 == 1 or (i % 3 == 0 and i in data.queried_indices)])
    grown = rows + [(x, "ant") for x in h.blobs(30, 1)[0] - 4]
    for _ in range(2):
        if way == "live":
            data.reselect(grown, ids=h.names(150))
        else:
            reselect_checkpoint(kit.PATH, kit.builder(LinearProbe, rows=grown, ids=h.names(150), classes=classes))
        assert LinearProbe.load_from_checkpoint(kit.PATH).classes == [first[0], None, first[2], "ant"]


def test_a_dataset_that_grew_in_place_is_seen_whole():
    labelled = Subset(h.vectors(), list(range(40)))
    _, model, data = h.fit(dataset=labelled)
    labelled.indices.extend(range(40, 120))
    data.reselect()
    assert h.same(model, h.fit(root="fresh")[1])


def test_updating_a_backup_does_not_undo_a_reselection():
    _, model, data = kit.train(build := kit.builder())
    shutil.copy(kit.PATH, "run/backup.ckpt")
    backup = h.contents("run")
    data.unlearn(data.queried_ids[:5])
    data.reselect()
    for path, content in backup.items():
        if path.name == "backup.ckpt":
            path.write_bytes(content)
    assert unlearn_checkpoint("run/backup.ckpt", [], build).done
    assert h.same(h.weights(kit.PATH), model)
