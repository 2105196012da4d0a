import dataclasses

import numpy as np
import torch

from recipes.benchmarks import attack
from torch_unlearn import GeneralBBQ, Uniform
from torch_unlearn.audit.attack import measure_membership
from torch_unlearn.audit.conclusion import STRONG
from torch_unlearn.audit.experiments import measure_accuracy, measure_trace
from torch_unlearn.audit.lab import Lab, ProbeSimulation
from torch_unlearn.core.inputs import make_pool

PEOPLE, EXAMPLES, CLASSES = 160, 1600, 8
OWNERS = np.arange(EXAMPLES) % PEOPLE


def make_lab(sampler, learner=ProbeSimulation, subjects=OWNERS, labels=None):
    """Examples that are independent of each other, so a person is exposed by nothing but their number."""
    random = np.random.default_rng(0)
    labels = random.integers(CLASSES, size=EXAMPLES) if labels is None else labels
    features = 0.2 * random.normal(size=(CLASSES, 32))[labels] + random.normal(size=(EXAMPLES, 32))
    pool, _ = make_pool(features, labels, None, None, torch.device("cpu"))
    pool = dataclasses.replace(pool, subjects=None if subjects is None else subjects.tolist())
    return Lab(pool, sampler.resolve(EXAMPLES), learner(pool, CLASSES))


def play(lab, rounds=2):
    return measure_membership(lab, 6, rounds, np.random.default_rng(0))


def test_the_pooled_attack_finds_a_model_that_skipped_its_retraining():
    skipped, retrained = (play(make_lab(Uniform(0.3), kind))["erased"] for kind in (attack.Skipping, attack.Overfitted))
    assert skipped["after"]["above_chance"] and skipped["after"]["auc"]["low"] > STRONG
    assert skipped["after"]["auc"]["low"] > retrained["after"]["auc"]["high"]
    assert not retrained["after"]["above_chance"]


def test_pooling_finds_more_than_single_examples_and_its_intervals_count_people():
    pooled, single = (play(make_lab(Uniform(1.0), subjects=owners))["erased"]["before"] for owners in (OWNERS, None))
    assert pooled["auc"]["low"] > 0.8 > single["auc"]["high"]
    assert (pooled["members"], pooled["non_members"], single["members"]) == (PEOPLE / 2, PEOPLE / 2, EXAMPLES / 2)


def test_one_subject_an_example_gives_the_figures_of_no_subjects():
    def figures(subjects):
        lab, random = make_lab(GeneralBBQ(0.1), subjects=subjects), np.random.default_rng(0)
        curves = measure_accuracy(lab, lab.fresh_core, lab.examples[:200], CLASSES, (0.5,), random)
        return curves, measure_trace(lab, 2, random), play(lab, 1)

    assert figures(np.arange(EXAMPLES)[::-1]) == figures(None)


def test_every_simulated_dataset_and_request_holds_whole_people():
    datasets, requests = [], []

    class Watching(Uniform):
        def select(self, pool):
            assert pool.subjects == OWNERS[pool.ids].tolist()
            datasets.append(pool.ids)
            return super().select(pool)

    class Listening(ProbeSimulation):
        def erase(self, request):
            requests.append(request)
            super().erase(request)

    lab = make_lab(Watching(0.05), Listening)
    play(lab, 1)
    found = measure_trace(lab, 3, np.random.default_rng(0))
    assert {case: result["detected"] for case, result in found.items()} == {"never_used": 0, "core": 3}
    for seen in (datasets, requests):
        assert {count for examples in seen for count in np.bincount(OWNERS[examples])} == {0, EXAMPLES // PEOPLE}


def test_the_curves_delete_people_and_skewed_ones_by_their_class():
    cores = []

    class Listening(ProbeSimulation):
        def train(self, core):
            cores.append(core)
            super().train(core)

        def test(self):
            return self.scores(np.arange(EXAMPLES)), self.pool.labels

    lab = make_lab(Uniform(1.0), Listening, labels=OWNERS % CLASSES)
    curves = measure_accuracy(lab, lab.fresh_core, None, CLASSES, (1.0,), np.random.default_rng(0))
    _, after_random, after_skewed = cores[:3]
    assert curves["deletions"] == [0, PEOPLE // 2]
    assert sorted(np.bincount(OWNERS[after_random], minlength=PEOPLE)) == [0] * 80 + [10] * 80
    assert np.array_equal(after_skewed, np.flatnonzero(~np.isin(OWNERS % CLASSES, curves["skewed_classes"])))


def test_the_curves_reach_about_half_of_the_people_if_all_have_the_same_mix_of_classes():
    lab = make_lab(Uniform(0.1), labels=np.arange(EXAMPLES) // PEOPLE % CLASSES)
    for seed in range(3):
        curves = measure_accuracy(lab, lab.fresh_core, lab.examples[::7], CLASSES, (1.0,), np.random.default_rng(seed))
        assert 0.3 * PEOPLE < curves["deletions"][-1] < 0.7 * PEOPLE


def test_a_number_and_its_text_are_one_subject():
    lab = make_lab(Uniform(0.1), subjects=np.array([17, "17", "ann", 3] * (EXAMPLES // 4), dtype=object))
    assert lab.owners[:4].tolist() == [0, 0, 1, 2]
