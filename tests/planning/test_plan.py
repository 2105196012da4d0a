"""`plan_budgets` and its command."""

import json
from pathlib import Path

import pytest
import torch

from tests import helpers as h
from torch_unlearn import (
    CoreSetClassifier,
    GeneralBBQ,
    KernelRidge,
    LinearProbe,
    RandomFeatures,
    Uniform,
    UnlearningDataModule,
    UnlearningError,
    plan_budgets,
    unlearn_checkpoint,
)
from torch_unlearn.cli.main import main

OWNERS = [f"person{number // 10}" for number in range(400)]


def builder(model=LinearProbe, train=None, **options):
    rows = h.vectors(400) if train is None else train
    return lambda: (h.trainer(), model(), UnlearningDataModule(rows, **options))


def by_name(plan):
    return {option.name: option for option in plan.options}


def test_the_figures_are_those_of_real_fits_and_nothing_is_stored():
    (features, labels), test, head = h.blobs(400), h.vectors(500, 1), RandomFeatures(16)
    rows = h.Watched(h.vectors(400))
    plan = plan_budgets(builder(lambda: LinearProbe(head=head), rows, subjects=OWNERS, test_dataset=test))
    assert [path.name for path in Path().rglob("*")] == ["tmp"] and len(rows.reads) < 1.5 * 400

    def fitted(sampler):
        classifier = CoreSetClassifier(sampler, head=head).fit(features, labels, subjects=OWNERS)
        return classifier, float((classifier(test.tensors[0]).argmax(1) == test.tensors[1]).double().mean())

    samplers = {"all rows": Uniform(1.0), "as configured": GeneralBBQ(24), "subjects=0.2": GeneralBBQ(subjects=0.2)}
    for name, sampler in samplers.items():
        option, (classifier, accuracy) = by_name(plan)[name], fitted(sampler)
        assert (option.examples, option.people) == (len(classifier.queried_ids), len(classifier.queried_subjects) / 40)
        assert option.interval[0] < option.accuracy == accuracy < option.interval[1] and option.seconds > 0
    assert by_name(plan)["budget=0.05"].uniform == fitted(Uniform(0.05))[1]
    assert by_name(plan)["budget=0.05"].size < by_name(plan)["all rows"].size
    assert "500 examples of the test set" in str(plan) and "subjects=0.4" in str(plan)


def test_a_network_is_told_that_the_accuracies_are_a_probes_and_a_part_is_held_out():
    plan = plan_budgets(builder(h.Net))
    assert "linear probe's" in str(plan) and "80 examples of a fifth of the training set" in str(plan)
    assert plan.examples == 320 and by_name(plan)["budget=0.1"].trainings == pytest.approx(0.01)
    assert not any(option.by_person for option in plan.options)


@pytest.mark.parametrize("has_dataset", [True, False], ids=["live", "on the file"])
@pytest.mark.parametrize("ids", [None, h.names(400)], ids=["positions", "names"])
def test_no_erased_example_is_read_and_the_ledger_stays_as_it_is(has_dataset, ids):
    train, val = h.Watched(h.vectors(400)), h.Watched(h.vectors(50, 1))
    build = builder(train=train, ids=ids, subjects=OWNERS, val_dataset=val, val_subjects=OWNERS[:50])
    trainer, model, data = build()
    trainer.fit(model, data)
    trainer.save_checkpoint("run/model.ckpt")
    request = {"ids": [399 if ids is None else ids[399]], "subjects": ["person1"]}
    data.unlearn(**request) if has_dataset else unlearn_checkpoint("run/model.ckpt", **request)
    before, train.reads, val.reads = h.contents(), [], []
    plan = plan_budgets(build)
    assert set(train.reads) == set(range(399)) - set(range(10, 20)) and plan.examples == 389
    assert set(val.reads) == set(range(50)) - set(range(10, 20))
    assert h.contents() == before


def test_a_lost_ledger_is_refused():
    _, _, data = h.saved()
    data.unlearn([0])
    Path("run/unlearning.sqlite").unlink()
    with pytest.raises(UnlearningError, match="missing"):
        plan_budgets(builder())


def test_cores_that_the_head_cannot_take_are_left_out(monkeypatch):
    monkeypatch.setattr(KernelRidge, "max_core", 100)
    plan = plan_budgets(builder(lambda: LinearProbe(head=KernelRidge())))
    assert "all rows" not in by_name(plan) and by_name(plan)["self-sized"].examples == 100 and "left out" in str(plan)


def test_the_command_prints_json_and_writes_a_plot(capsys):
    h.photos("photos", each=10)
    config = h.REPO.joinpath("configs/image_folder.yaml").read_text()
    Path("run.yaml").write_text("model: torch_unlearn.LinearProbe\n" + config[config.index("\ndata:") :])
    command = ["plan", "--config", "run.yaml", "--trainer.accelerator=cpu"]
    assert main([*command, "--plot", "plan.txt"]) == 2 and "Cannot write a plot" in capsys.readouterr().err
    with torch.random.fork_rng():
        assert main([*command, "--plot", "plan.png", "--json"]) == 0
    assert json.loads(capsys.readouterr().out)["options"][0]["examples"] == 24
    assert Path("plan.png").read_bytes().startswith(b"\x89PNG")
    assert {path.name for path in Path().iterdir()} == {"photos", "run.yaml", "plan.png", "tmp"}
