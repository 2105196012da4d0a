"""Several labels, one-hot labels, unlabelled examples, and targets that are no classes."""

from collections import namedtuple
from pathlib import Path

import pytest
import safetensors.torch
import torch
from sklearn.metrics import average_precision_score
from torch import nn
from torch.nn.functional import binary_cross_entropy, binary_cross_entropy_with_logits, cross_entropy, mse_loss
from torch.utils.data import TensorDataset

from tests import helpers as h
from tests.core.cases import bits
from tests.targets import kit
from torch_unlearn import (
    CoreSetClassifier,
    GeneralBBQ,
    KernelRidge,
    LinearProbe,
    RandomFeatures,
    Ridge,
    Uniform,
    UnlearningError,
    audit_checkpoint,
    export_checkpoint,
    unlearn_checkpoint,
    verify_checkpoint,
)

X, Y = h.blobs()


def tagged(count=120, seed=0):
    x = torch.randn(count, 8, generator=torch.Generator().manual_seed(seed))
    return x, (x[:, :3] > torch.tensor([0, 0.5, 1])).float()


def regressor(width=1):
    return kit.Learner(nn.Linear(8, width), lambda layer, b: mse_loss(layer(b[0]).flatten(), b[1].float().flatten()))


def classifier(**options):
    return kit.Learner(nn.Linear(8, 3), lambda layer, batch: cross_entropy(layer(batch[0]), batch[1], **options))


@pytest.mark.parametrize("head", [Ridge(), RandomFeatures(64), KernelRidge()], ids=lambda head: type(head).__name__)
def test_each_label_gets_its_own_probability(head):
    (x, flags), (new, truth) = tagged(600), tagged(600, 1)
    fitted = CoreSetClassifier(Uniform(1.0), head=head, task="multilabel").fit(x, flags)
    probabilities = fitted.predict_proba(new)
    assert ((fitted(new) > 0) == truth).float().mean(0).min() > 0.85
    assert binary_cross_entropy(probabilities, truth) < 0.3
    assert torch.allclose(probabilities.mean(0), truth.mean(0), atol=0.04)


@pytest.mark.parametrize(
    ("labels", "task", "cause"),
    [
        (tagged()[1], "multiclass", 'not one-hot.*task="multilabel"'),
        (Y, "multilabel", r"shape \(120, classes\)"),
        (tagged()[1] * 2, "multilabel", "Give 0 or 1"),
        (Y % 2 * 2 - 1, "multiclass", "fewer than two classes"),
        (Y, "regression", "The task is 'regression'"),
    ],
)
def test_labels_that_do_not_suit_the_task_are_refused(labels, task, cause):
    with pytest.raises(UnlearningError, match=cause):
        CoreSetClassifier(task=task).fit(X, labels)


def test_flags_and_lists_of_numbers_or_names_give_one_probe():
    x, flags = tagged()
    numbers = [row.nonzero()[:, 0].tolist() for row in flags]
    forms = {"flags": flags, "numbers": numbers, "names": [["abc"[number] for number in row] for row in numbers]}
    wanted = CoreSetClassifier(GeneralBBQ(40), task="multilabel").fit(x, flags)
    for name, labels in forms.items():
        rows = list(zip(x, labels, strict=True))
        trainer, model, data = kit.fit(LinearProbe(task="multilabel"), rows, GeneralBBQ(40), name, test_dataset=rows)
        assert bits(model.head) == bits(wanted)
        assert data.class_counts.tolist() == flags[data.queried_ids].sum(0).tolist()
        logged = trainer.test(model, data, verbose=False)[0]["test_map"]
        assert logged == pytest.approx(average_precision_score(flags, model.predict_proba(x)))
    assert model.classes == ["a", "b", "c"]


@pytest.mark.parametrize(
    ("labels", "cause"),
    [
        ([[0], [1], [0, 1]], "two flags or list both"),
        ([[0, 2, 0]], "distinct classes"),
        ([[1, 0, 1], [1, 0, 1, 0]], "flags for"),
    ],
)
def test_lists_that_could_be_misread_are_refused(labels, cause):
    with pytest.raises(UnlearningError, match=cause):
        kit.fit(LinearProbe(task="multilabel"), list(zip(X, labels * 4, strict=False)), Uniform(1.0))


def test_a_multilabel_checkpoint_forgets_exports_and_is_audited():
    x, flags = tagged()

    def build(root="run", kept=slice(None), **options):
        rows = TensorDataset(x[kept], flags[kept])
        return kit.build(LinearProbe(task="multilabel"), rows, GeneralBBQ(40), root, **options)

    trainer, model, data = build(subjects=[f"p{n // 4}" for n in range(120)])
    trainer.fit(model, data)
    trainer.save_checkpoint("run/model.ckpt")
    export_checkpoint("run/model.ckpt", "run/model.safetensors")
    person, core = data.queried_subjects[0], data.queried_ids
    assert unlearn_checkpoint("run/model.ckpt", subjects=[person]).done and verify_checkpoint("run/model.ckpt")

    survivors, served = [id_ for id_ in core if f"p{id_ // 4}" != person], LinearProbe()
    fresh = CoreSetClassifier(GeneralBBQ(40), task="multilabel").fit(x[survivors], flags[survivors], survivors)
    served.load_state_dict(safetensors.torch.load_file("run/model.safetensors"))
    for probe in (served, LinearProbe.load_from_checkpoint("run/model.ckpt")):
        assert torch.equal(probe.predict_proba(x), fresh.predict_proba(x))

    report = audit_checkpoint("run/model.ckpt", lambda: build(subjects=[f"p{n // 4}" for n in range(120)]))
    assert report["verification"]["result"] is True and report["membership"] is None
    assert [entry["core"] for entry in report["classes"]] == flags[survivors].sum(0).tolist()
    assert "No attack was simulated" in Path("audit.html").read_text()

    # The next selection meets the person's examples, and from then on knows them under any names.
    for letter in "pq":
        trainer, model, data = build(subjects=[f"{letter}{n // 4}" for n in range(120)])
        trainer.fit(model, data)
        assert not (set(core) - set(survivors)) & set(data.queried_ids)


def test_a_network_selects_on_several_labels_when_told():
    x, flags = tagged()
    model = kit.Learner(nn.Linear(8, 3), lambda layer, b: binary_cross_entropy_with_logits(layer(b[0]), b[1]))
    with pytest.raises(UnlearningError, match='task="multilabel"'):
        kit.fit(model, TensorDataset(x, flags), GeneralBBQ(40))
    data = kit.fit(model, TensorDataset(x, flags), GeneralBBQ(40), select={"task": "multilabel"})[2]
    assert data.queried_ids == CoreSetClassifier(GeneralBBQ(40), task="multilabel").fit(x, flags).queried_ids


def test_one_hot_labels_select_as_numbers_and_reach_a_network_as_they_are():
    wanted, rows = CoreSetClassifier(GeneralBBQ(24)).fit(X, Y), TensorDataset(X, torch.eye(3)[Y])
    assert bits(CoreSetClassifier(GeneralBBQ(24)).fit(X, torch.eye(3)[Y])) == bits(wanted)
    _, model, data = kit.fit(classifier(), rows, GeneralBBQ(24))
    assert data.queried_ids == wanted.queried_ids and model.batches[0][1].shape == (24, 3)
    trainer, model, data = kit.fit(LinearProbe(), rows, GeneralBBQ(24), "probe", test_dataset=rows)
    accuracy = (wanted(X).argmax(1) == Y).float().mean()
    assert trainer.test(model, data, verbose=False)[0]["test_acc"] == pytest.approx(accuracy)


def test_unlabelled_examples_are_neither_queried_nor_scored():
    labels, known = Y.where(torch.arange(120) % 4 > 0, -1), [n for n in range(120) if n % 4]
    wanted, rows = CoreSetClassifier(GeneralBBQ(24)).fit(X[known], Y[known], known), TensorDataset(X, labels)
    assert bits(CoreSetClassifier(GeneralBBQ(24)).fit(X, labels)) == bits(wanted)
    assert kit.fit(classifier(ignore_index=-1), rows, GeneralBBQ(24))[2].queried_ids == wanted.queried_ids
    trainer, model, data = kit.fit(LinearProbe(), rows, GeneralBBQ(24), "probe", test_dataset=rows)
    accuracy = (wanted(X[known]).argmax(1) == Y[known]).float().mean()
    assert trainer.test(model, data, verbose=False)[0]["test_acc"] == pytest.approx(accuracy)
    # A network on a uniform core may learn from them.
    data = kit.fit(classifier(ignore_index=-1), rows, Uniform(1.0), "uniform")[2]
    assert len(data.queried_ids) == 120 and data.class_counts.tolist() == [30, 30, 30]


def test_keys_name_places_in_a_tuple():
    wanted = bits(CoreSetClassifier(GeneralBBQ(24)).fit(X, Y))
    Row = namedtuple("Row", "other kind values")
    rows = [Row(n % 2, Y[n], X[n]) for n in range(120)]
    for root, keys in {"places": (-1, 1), "fields": ("values", "kind")}.items():
        model = kit.fit(LinearProbe(), rows, GeneralBBQ(24), root, input_key=keys[0], label_key=keys[1])[1]
        assert bits(model.head) == wanted
    assert bits(kit.fit(LinearProbe(), TensorDataset(Y, X), GeneralBBQ(24), "swapped", label_key=0)[1].head) == wanted
    with pytest.raises(UnlearningError, match="`label_key` is 2, but a row is a tuple of 2"):
        kit.fit(LinearProbe(), TensorDataset(X, Y), GeneralBBQ(24), label_key=2)


QUANTITIES = {
    "fractions": X[:, 0],
    "whole floats": (torch.arange(120) // 2 + 60).float(),
    "counts": (X[:, 0] * 50 + 300).long(),
    "below zero": (X[:, 0] * 3).long(),
}


@pytest.mark.parametrize("kind", QUANTITIES)
def test_a_quantity_never_becomes_classes(kind):
    rows = TensorDataset(X, QUANTITIES[kind])
    with pytest.raises(UnlearningError):
        CoreSetClassifier().fit(*rows.tensors)
    with pytest.raises(UnlearningError, match=r"select with Uniform\(\)"):
        kit.fit(regressor(), rows, GeneralBBQ(24))
    _, model, data = kit.fit(regressor(), rows, Uniform(24))
    assert not len(data.class_counts)
    assert sorted(model.batches[0][1].tolist()) == sorted(rows.tensors[1][data.queried_ids].tolist())


def test_many_classes_are_taken_when_they_are_declared_or_look_like_classes():
    assert CoreSetClassifier(num_classes=700).fit(X, QUANTITIES["counts"])(X).shape == (120, 700)
    assert CoreSetClassifier(Uniform()).fit(X.repeat(4, 1), torch.arange(480) % 160)(X).shape == (120, 160)


def test_a_network_with_masks_embeds_nothing_and_forgets_exactly():
    masks = (X > 0).float().reshape(120, 2, 4)

    def build():
        unused = {"encoder": lambda batch: pytest.fail("Uniform looks at no features.")}
        return kit.build(regressor(8), TensorDataset(X, masks), Uniform(24), select=unused)

    trainer, model, data = build()
    trainer.fit(model, data)
    assert data.unlearn(data.queried_ids[:2]).retrained
    core = data.queried_ids
    assert h.same(model, kit.fit(regressor(8), TensorDataset(X[core], masks[core]), Uniform(24), "fresh", ids=core)[1])
    trainer.save_checkpoint("run/model.ckpt")
    assert audit_checkpoint("run/model.ckpt", build)["verification"]["result"] is True
    masks[core[1], 0, 0] += 1
    with pytest.raises(UnlearningError, match=f"changed: {core[1]}"):
        data.unlearn(core[:1])


def test_a_class_column_selects_for_boxes_which_are_fingerprinted():
    rows = [{"image": X[n], "objects": {"boxes": X[n, :4].repeat(1 + n % 3, 1)}, "kind": Y[n]} for n in range(120)]
    model = kit.Learner(nn.Linear(8, 4), lambda f, b: sum((f(r["image"]) - r["objects"]["boxes"]).norm() for r in b))
    with pytest.raises(UnlearningError, match="set `label_key`"):
        kit.fit(model, rows, GeneralBBQ(24), collate_fn=list)
    data = kit.fit(model, rows, GeneralBBQ(24), collate_fn=list, label_key="kind")[2]
    core = data.queried_ids
    assert core == CoreSetClassifier(GeneralBBQ(24)).fit(X, Y).queried_ids
    rows[core[1]]["objects"]["boxes"] += 1
    with pytest.raises(UnlearningError, match=f"changed: {core[1]}"):
        data.unlearn(core[:1])


def test_a_path_beside_a_usual_label_may_change():
    rows = [[X[n], Y[n], f"/old/{n}.png"] for n in range(120)]
    data = kit.fit(classifier(), rows, GeneralBBQ(24))[2]
    for row in rows:
        row[2] = row[2].replace("old", "new")
    assert data.unlearn(data.queried_ids[:1]).retrained


def test_captions_stay_text():
    rows = [(X[n], f"A photo of number {n}.") for n in range(120)]
    _, model, data = kit.fit(kit.Learner(nn.Linear(8, 1), lambda layer, b: layer(b[0]).sum()), rows, Uniform(24))
    assert set(model.batches[0][1]) == {rows[id_][1] for id_ in data.queried_ids}
