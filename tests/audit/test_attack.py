import numpy as np
import pytest
import torch

from recipes.benchmarks import attack
from torch_unlearn import BBQ, GeneralBBQ, Uniform
from torch_unlearn.audit.attack import likelihood_ratio, margins, measure_membership
from torch_unlearn.audit.conclusion import STRONG
from torch_unlearn.audit.experiments import hold_out, measure_accuracy, measure_trace
from torch_unlearn.audit.lab import Lab, ProbeSimulation
from torch_unlearn.audit.statistics import auc
from torch_unlearn.core.classifier import CoreSetClassifier
from torch_unlearn.core.inputs import make_pool


def blobs(count=1500, width=64, distance=0.2, classes=4):
    generator = torch.Generator().manual_seed(0)
    labels = torch.arange(count) % classes
    centres = distance * torch.randn(classes, width, generator=generator)
    return centres[labels] + torch.randn(count, width, generator=generator), labels


def make_lab(sampler, learner=ProbeSimulation, **shape):
    pool, classes = make_pool(*blobs(**shape), None, None, torch.device("cpu"))
    return Lab(pool, sampler.resolve(len(pool)), learner(pool, classes))


def play(lab):
    return measure_membership(lab, 6, 2, np.random.default_rng(0))


def is_chance(result):
    """Whether 0.5 is in about the 99.9% interval. Several checks of the 95% one would often fail by luck."""
    return abs(result["auc"]["value"] - 0.5) < 0.85 * (result["auc"]["high"] - result["auc"]["low"])


@pytest.fixture(scope="module")
def overfitted():
    return play(make_lab(GeneralBBQ(0.2), attack.Overfitted, classes=20))


def test_the_attack_finds_the_core_of_an_overfitted_model(overfitted):
    for group, stage in (("core", "certain"), ("core", "before"), ("core", "after"), ("erased", "before")):
        assert overfitted[group][stage]["auc"]["low"] > STRONG


def test_the_attack_guesses_on_never_used_examples_and_after_reselecting(overfitted):
    assert overfitted["never_used"]["selected"] == 0
    for group, stage in (("never_used", "before"), ("never_used", "after"), ("erased", "reselected")):
        assert is_chance(overfitted[group][stage])


def test_the_attack_tells_skipped_retraining_from_real_retraining(overfitted):
    skipped = play(make_lab(GeneralBBQ(0.2), attack.Skipping, classes=20))["erased"]["after"]["auc"]
    assert skipped["low"] > max(STRONG, overfitted["erased"]["after"]["auc"]["high"])


def test_hard_examples_alone_do_not_look_like_a_leak():
    class Unlearned(attack.Overfitted):
        """Gives every example the same scores whatever it is trained on, and core examples worse ones."""

        def train(self, core):
            self.core = core

        def scores(self, positions):
            return head(self.features[positions])

    head = CoreSetClassifier(Uniform(1.0)).fit(*blobs(distance=0.5))
    lab = make_lab(GeneralBBQ(0.2), Unlearned, distance=0.5)
    loss = -margins(lab.simulation.scores(lab.examples), lab.labels)
    assert auc(loss[lab.fresh_core], loss[lab.without(lab.fresh_core)])["low"] > 0.7
    found = play(lab)["core"]
    assert is_chance(found["before"]) and is_chance(found["certain"])


def test_calibration_sees_through_differences_in_difficulty():
    random = np.random.default_rng(0)
    difficulty, coins = random.normal(0, 10, 2000), np.arange(2000) % 2 == 0
    inside = random.permuted(np.tile(np.arange(8)[:, None] < 4, 2000), axis=0)
    references = difficulty + 2 * inside + random.normal(size=inside.shape)
    observed = difficulty + 2 * coins + random.normal(size=2000)
    guess = likelihood_ratio(observed, references, inside)
    assert auc(observed[coins], observed[~coins])["high"] < 0.6
    assert auc(guess[coins], guess[~coins])["low"] > 0.88


def test_the_attack_finds_a_trace_of_selection_in_the_weights_and_reselecting_removes_it():
    # With a uniform core no example steers the choice of another, so erasing leaves nothing to find.
    steered, uniform = (
        measure_membership(make_lab(sampler, count=2000, distance=0.4), 8, 12, np.random.default_rng(0))
        for sampler in (GeneralBBQ(0.2), Uniform(0.2))
    )
    assert steered["erased"]["after"]["above_chance"] and not is_chance(steered["erased"]["after"])
    assert is_chance(steered["erased"]["reselected"])
    assert is_chance(uniform["erased"]["after"])


@pytest.mark.parametrize("sampler", [GeneralBBQ(0.1), BBQ(0.3), Uniform(0.1)], ids=lambda s: type(s).__name__)
def test_selecting_again_reveals_an_erased_core_example_and_no_other(sampler):
    found = measure_trace(make_lab(sampler, count=600, width=8), 4, np.random.default_rng(0))
    assert {case: result["detected"] for case, result in found.items()} == {"never_used": 0, "core": 4}


def test_a_core_of_everything_leaves_no_never_used_examples_to_attack():
    found = play(make_lab(Uniform(1.0), count=100))["never_used"]
    assert (found["selected"], found["before"]["members"], found["before"]["auc"]) == (None, 0, None)


def test_curves_start_at_a_real_fit_that_never_saw_the_held_out_part():
    lab, random = make_lab(GeneralBBQ(150), distance=0.4), np.random.default_rng(0)
    held = hold_out(lab, random)
    curves = measure_accuracy(lab, lab.fresh_core, held, 4, (0.5, 1.0), random)
    (features, labels), rest = blobs(distance=0.4), lab.without(held)
    for name, sampler in (("core", GeneralBBQ(150)), ("uniform", Uniform(150))):
        right = CoreSetClassifier(sampler).fit(features[rest], labels[rest], rest)(features[held]).argmax(1)
        first, last = curves["random"][name][0], curves["skewed"][name][-1]
        assert first["overall"] == pytest.approx(float((right == labels[held]).double().mean()))
        assert [number for number, value in enumerate(last["per_class"]) if value == 0] == curves["skewed_classes"]
        assert min(curves["random"][name][-1]["per_class"]) > 0.3


def test_the_benchmark_prints_both_tables(capsys, monkeypatch):
    monkeypatch.setattr(attack, "REFERENCES", 4)
    attack.run({"blobs": (*blobs(count=200, width=8), *blobs(count=4, width=8))}, seeds=1)
    lines = capsys.readouterr().out.splitlines()
    assert sum(line.startswith("| --- ") for line in lines) == 2
    assert any("retraining skipped" in line and "too few" in line for line in lines)
    assert f"| blobs | never used | 0 of {attack.TRIALS} | 0 |" in lines
