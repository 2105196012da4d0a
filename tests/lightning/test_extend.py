"""Extending a run: the laws through the ledger, for probes and networks, live and from a file."""

import shutil
import tempfile
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.utils.data import ConcatDataset, Subset

from tests import helpers as h
from tests.core.cases import seeded, some_of
from torch_unlearn import (
    GeneralBBQ,
    ImageClassifier,
    ImageFolder,
    LinearProbe,
    PendingError,
    UnlearningDataModule,
    UnlearningError,
    core_examples,
    erasure_status,
    export_checkpoint,
    export_status,
    extend_checkpoint,
    reselect_checkpoint,
    unlearn_checkpoint,
    verify_checkpoint,
)
from torch_unlearn.checkpoint.status import status
from torch_unlearn.cli.main import main
from torch_unlearn.core.fixed import quantize

CKPT, WEEK = "run/model.ckpt", 40
ROWS = h.vectors(6 * WEEK)
IDS = h.names(len(ROWS))
OWNERS = [f"person {number}" for number in np.random.default_rng(0).integers(24, size=len(ROWS))]


class Retained(h.Watched):
    """Rows of which only some can still be read."""

    kept = None

    def __getitem__(self, index):
        if self.kept is not None and index not in self.kept:
            raise FileNotFoundError(index)
        return super().__getitem__(index)


def week(number):
    return list(range(number * WEEK, (number + 1) * WEEK))


def named(places, ids=IDS):
    return {"ids": [ids[place] for place in places], "subjects": [OWNERS[place] for place in places]}


def builder(places, make_model=LinearProbe, root="run", budget=0.3, **names):
    def build():
        Path(root).mkdir(exist_ok=True)
        ledger = Path(root, "unlearning.sqlite")
        data = UnlearningDataModule(Subset(ROWS, places), ledger=ledger, batch_size=8, **named(places) | names)
        return h.trainer(root, budget, max_epochs=1), make_model(), data

    return build


def start(build, path=CKPT):
    trainer, model, data = build()
    trainer.fit(model, data)
    trainer.save_checkpoint(path)
    return model, data


def core_of(path=CKPT):
    return [IDS.index(example["id"]) for example in core_examples(path)]


@pytest.mark.parametrize("make_model", [lambda: LinearProbe(None, 3), h.Net], ids=["probe", "network"])
@pytest.mark.parametrize("is_live", [True, False], ids=["live", "file"])
@settings(seeded, max_examples=2)
@given(steps=st.lists(st.sampled_from(["ids", "people", "extend"]), min_size=1, max_size=3), seed=st.integers(0, 99))
def test_the_laws_hold_over_any_mix_of_extensions_and_requests(make_model, is_live, steps, seed):
    root, random = Path(tempfile.mkdtemp()), np.random.default_rng(seed)
    path = root / "model.ckpt"
    _, data = start(builder(week(0), make_model, root), path)
    export_checkpoint(path, root / "model.safetensors")
    seen, erased, people = week(0), set(), set()

    def build(places):
        # The old data is gone, but for a network's core.
        return builder(sorted({*places, *(core_of(path) if make_model is h.Net else ())}), make_model, root)

    for step in [*steps, "extend", "ids"]:
        before = core_of(path)
        if step == "extend":
            new = week(len(seen) // WEEK)
            seen += new
            # Those who were erased try to come back.
            new = sorted({*new, *erased})
            if is_live:
                data.extend(Subset(ROWS, new), **named(new))
            else:
                extend_checkpoint(path, build(new))
            assert set(core_of(path)) > set(before)
        else:
            places = some_of(before, 0.15, random) + some_of(seen, 0.02, random)
            request = {"ids": named(places)["ids"]} if step == "ids" else {"subjects": named(places[:2])["subjects"]}
            erased |= set(places) if step == "ids" else set()
            people |= set(request.get("subjects", ()))
            assert (
                data.unlearn(**request) if is_live else unlearn_checkpoint(path, None, build(places), **request)
            ).done
        assert not [place for place in core_of(path) if place in erased or OWNERS[place] in people]

    left = core_of(path)
    budget = status(path)[0]["files"][0]["capacity"].selected
    fresh, _ = start(builder(left, make_model, root.with_suffix(".fresh"), budget), root.with_suffix(".ckpt"))
    assert h.same(h.weights(path), fresh) and export_status(root / "model.safetensors")["state"] == "current"
    everything = b"|".join(h.contents(root).values())
    for place in set(seen) - set(left):
        assert IDS[place].encode() not in everything
        assert quantize(ROWS[place][0][None]).numpy().tobytes() not in everything


@pytest.mark.parametrize("make_model", [LinearProbe, h.Net])
def test_only_a_networks_core_is_read_of_the_old_data(make_model):
    old = Retained(Subset(ROWS, week(0)))
    _, model, data = h.saved(make_model(), dataset=old, budget=0.3, **named(week(0)))
    core, before = data.queried_indices, h.contents("run")
    if make_model is h.Net:
        old.kept = core[1:]
        with pytest.raises(UnlearningError, match=f"missing: '{IDS[core[0]]}'"):
            data.extend(Subset(ROWS, week(1)), **named(week(1)))
        assert h.contents("run") == before and len(data.train_dataset) == WEEK
    old.kept, old.reads = core if make_model is h.Net else [], []
    data.extend(Subset(ROWS, week(1)), **named(week(1)))
    assert set(old.reads) <= set(old.kept) and len(data.queried_ids) == 24 and h.same(h.weights(CKPT), model)
    assert verify_checkpoint(CKPT, lambda: (h.trainer(), *builder(core_of(), make_model)()[1:]))
    assert [request["action"] for request in status("run")[0]["requests"] if request["done"]] == ["extend"]


def test_nobody_comes_back_under_another_name_or_through_another_run():
    _, data = start(builder(week(0), budget=1.0))
    data.unlearn(ids=IDS[0])
    # A separate run on the second week erases an id without reading it.
    start(builder(week(1), budget=1.0), "run/other.ckpt")
    unlearn_checkpoint("run/other.ckpt", ids=IDS[WEEK + 1])
    places = [0, *week(1)]
    data.extend(Subset(ROWS, places), **named(places, ["renamed.jpg", *IDS[1:]]))
    assert set(IDS[: 2 * WEEK]) - set(data.queried_ids) == {IDS[0], IDS[WEEK + 1]}
    assert "renamed.jpg" not in data.queried_ids

    person = OWNERS[WEEK + 2]
    assert unlearn_checkpoint("run/other.ckpt", subjects=person).done
    assert person not in [example["subject"] for example in core_examples(CKPT)]
    assert erasure_status("run", subjects=person)[0]["state"] == "erased"


def test_positions_go_on_where_the_old_data_ended():
    def build(dataset, **names):
        return lambda: (h.trainer(budget=1.0), LinearProbe(), UnlearningDataModule(dataset, **names))

    weeks = [Subset(ROWS, week(number)) for number in range(5)]
    _, _, data = h.saved(LinearProbe(), dataset=weeks[0], budget=1.0)
    unlearn_checkpoint(CKPT, [3])
    data.extend(weeks[1])
    assert data.unlearn([WEEK + 1]).removed == [WEEK + 1]
    # A dataset that has grown keeps its positions.
    data.extend(ConcatDataset(weeks[:3]))
    assert data.queried_ids == [place for place in range(3 * WEEK) if place not in (3, WEEK + 1)]
    assert unlearn_checkpoint(CKPT, [2 * WEEK], build(ConcatDataset(weeks[:3]))).removed == [2 * WEEK]

    with pytest.raises(UnlearningError, match=r"ids=range\(120, 160\)"):
        extend_checkpoint(CKPT, build(weeks[3]))
    extend_checkpoint(CKPT, build(weeks[3], ids=range(120, 160)))
    extend_checkpoint(CKPT, build(weeks[4], ids=IDS[160:200]))
    assert unlearn_checkpoint(CKPT, ids=[5, 130, IDS[170]]).removed == [5, 130, IDS[170]]
    assert len(core_examples(CKPT)) == 5 * WEEK - 6 and verify_checkpoint(CKPT)


def test_a_position_that_was_erased_unread_cannot_come_back_as_new_data():
    _, _, data = h.saved(dataset=Subset(ROWS, week(0)), budget=0.5)
    unlearn_checkpoint(CKPT, h.outside(data))
    with pytest.raises(UnlearningError, match="in another order"):
        data.extend(Subset(ROWS, week(0)[::-1]))


def test_a_refused_extension_changes_nothing():
    model, data = start(builder(week(0)))
    Path("run/backup.ckpt").write_bytes(backup := Path(CKPT).read_bytes())
    data.extend(Subset(ROWS, week(1)), **named(week(1)))
    Path("run/backup.ckpt").write_bytes(backup)
    new, before, state = Subset(ROWS, week(2)), h.contents("run"), h.copy_state(model)
    for attempt, why in (
        (lambda: data.extend(new, **named(week(0))), "in the core already, with another"),
        (lambda: data.extend(new, subjects=named(week(2))["subjects"]), "Pass `ids`"),
        (lambda: data.extend(new, ids=named(week(2))["ids"]), "Pass `subjects`"),
        (lambda: extend_checkpoint(CKPT, builder(core_of())), "Pass new ones"),
        (lambda: extend_checkpoint(CKPT, builder(week(2), budget=24)), "no room"),
        (lambda: extend_checkpoint("run/backup.ckpt", builder(week(2))), "later core"),
        (lambda: data.reselect(new, **named(week(2))), "lacks 24 of the core's 24.*`extend`"),
    ):
        with pytest.raises(UnlearningError, match=why):
            attempt()
        assert h.contents("run") == before and h.same(model, state)


def test_an_extension_that_fails_is_pending_until_a_request_finishes_it(monkeypatch):
    model, data = start(builder(week(0), h.Net))
    monkeypatch.setattr(h.Net, "fail_at", 1)
    with pytest.raises(PendingError, match="send an empty request"):
        data.extend(Subset(ROWS, week(1)), **named(week(1)))
    assert len(core_of()) == 12 and main(["status", "run"]) == 3
    monkeypatch.setattr(h.Net, "fail_at", None)
    assert data.unlearn([]).done and len(core_of()) == 24 and h.same(h.weights(CKPT), model)


def test_a_reselection_may_rename_or_mean_to_drop_the_core():
    start(builder(week(0)))
    reselect_checkpoint(CKPT, builder(week(0), ids=[f"new/{id_}" for id_ in IDS[:WEEK]]))
    assert all(example["id"].startswith("new/") for example in core_examples(CKPT))
    reselect_checkpoint(CKPT, builder(week(1)), drop_missing=True)
    assert set(core_of()) < set(week(1))

    _, _, data = h.fit(root="by position")
    with pytest.raises(UnlearningError, match="`extend`"):
        data.reselect(h.vectors(seed=1))


@pytest.mark.parametrize("make_model", [LinearProbe, lambda: ImageClassifier(3)], ids=["probe", "network"])
def test_a_new_class_arrives_in_another_folder(make_model):
    h.photos("first", ("dog", "eel"))
    shutil.move(Path(h.photos("other", ("a", "b", "cat"), seed=1), "cat"), "second/cat")
    _, model, data = h.saved(make_model(), dataset=ImageFolder("first"), budget=0.5)
    data.extend(ImageFolder("second"))
    assert data.class_counts[2] == 4 and data.run.record.manifest.classes == ["dog", "eel", "cat"]
    assert data.unlearn(ids=data.queried_ids[0]).done and model(torch.rand(1, 3, 12, 12)).shape == (1, 3)


@pytest.mark.parametrize("task", ["multiclass", "multilabel"])
def test_a_table_is_extended_and_served(task):
    features, labels = h.blobs(2 * WEEK)
    table = pd.DataFrame(features.numpy() * 100, columns=list("abcdefgh"), index=IDS[: 2 * WEEK])
    table = table.assign(label=labels.numpy(), owner=OWNERS[: 2 * WEEK])
    keys = {"label_key": "label"}
    if task == "multilabel":
        table, keys = (
            table.assign(label=labels.numpy() % 2, other=labels.numpy() // 2),
            {"label_key": ["label", "other"]},
        )
    trainer, model, data = h.saved(LinearProbe(task=task), dataset=table[:WEEK], budget=0.5, subjects="owner", **keys)
    with pytest.raises(UnlearningError, match="same columns"):
        data.extend(table[WEEK:].drop(columns="a"), subjects="owner")
    data.extend(table[WEEK:], subjects="owner")
    assert len(data.queried_ids) == WEEK and data.unlearn(subjects=OWNERS[WEEK]).done and verify_checkpoint(CKPT)
    served = torch.export.load(export_checkpoint(CKPT, "model.pt2", lambda: (trainer, model, data))).module()
    torch.testing.assert_close(served(features * 100), model(table), atol=1e-4, rtol=0)
    data.reselect()


def test_an_erased_example_of_a_joined_dataset_is_known_before_its_transform():
    class Transformed(h.Watched):
        def __getitem__(self, index):
            return self.transform(self.rows[index][0]), self.rows[index][1]

    def dataset(places):
        (rows := Transformed(Subset(ROWS, places))).transform = torch.tanh
        return rows

    _, _, data = h.fit(dataset=dataset(week(0)), budget=0.2, ids=week(0))
    data.extend(dataset(week(1)), ids=week(1))
    data.unlearn(ids=(unused := h.outside(data)))
    assert h.fit(dataset=dataset([*unused, 100]), budget=1.0, ids=["again", "new"])[2].queried_ids == ["new"]


def test_the_command_keeps_a_budget_of_people(capsys):
    Path("job.py").write_text(
        "from tests.lightning.test_extend import *\n\n"
        "def build():\n"
        "    return h.trainer(sampler=GeneralBBQ(0.5, subjects=5)), *builder(week(1) + week(2))()[1:]\n"
    )
    _, data = start(lambda: (h.trainer(sampler=GeneralBBQ(0.5, subjects=5)), *builder(week(0))()[1:]))
    size = data.unlearn(subjects=data.queried_subjects[:2]).capacity.size
    assert main(["reselect", CKPT, "--build", "job.py:build"]) == 2
    assert main(["extend", CKPT, "--build", "job.py:build"]) == 0 and "Extended" in capsys.readouterr().out
    examples = core_examples(CKPT)
    assert len(examples) > size and len({example["subject"] for example in examples}) == 5
    assert main(["reselect", CKPT, "--build", "job.py:build", "--drop-missing"]) == 0
