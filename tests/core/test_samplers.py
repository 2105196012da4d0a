from dataclasses import dataclass

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from sklearn.datasets import load_digits, make_circles
from sklearn.svm import SVC

from tests.core.cases import KINDS, bits, cases, every_sampler, make_case, seeded
from torch_unlearn import (
    BBQ,
    Budgeted,
    CoreSetClassifier,
    GeneralBBQ,
    KernelRidge,
    Uniform,
    UnlearningError,
    check_sampler,
)
from torch_unlearn.core import fixed
from torch_unlearn.core.inputs import make_pool
from torch_unlearn.core.samplers import rankers, stages


def accuracy(sampler, features, labels, split):
    classifier = CoreSetClassifier(sampler).fit(features[:split], labels[:split])
    return (classifier(features[split:]).argmax(1).numpy() == labels[split:]).mean()


def measure_every_width(ranker, awake, margins, size):
    return torch.arange(len(awake)), margins / ranker.widths(awake)


@seeded
@given(case=cases | st.builds(make_case, st.just(1500), st.just(20), st.sampled_from(KINDS), seed=st.integers(0, 99)))
def test_lazy_widths_pick_what_measuring_every_width_picks(case):
    lazy = case.fit(GeneralBBQ(0.2))
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(stages, "_contenders", measure_every_width)
        assert case.fit(GeneralBBQ(0.2)).queried_ids == lazy.queried_ids


def row_by_row(features, kappa, penalty):
    rows = fixed.quantize(features)[:, : -fixed.EXTRA].double().numpy() / fixed.ONE
    matrix, queried = penalty * np.eye(rows.shape[1]), []
    for position, row in enumerate(rows):
        # An exact tie is not above the threshold, whichever way the solve rounds it.
        if row @ np.linalg.solve(matrix, row) > len(rows) ** -kappa * (1 + 1e-9):
            matrix += np.outer(row, row)
            queried.append(position)
    return queried


@seeded
@given(case=cases, kappa=st.sampled_from((0.2, 0.5, 0.9)), penalty=st.sampled_from((1.0, 1e-3, 5.0)))
def test_bbq_picks_what_a_row_by_row_loop_picks(case, kappa, penalty):
    classifier = CoreSetClassifier(BBQ(kappa, penalty=penalty)).fit(case.features, case.labels)
    assert classifier.queried_ids == row_by_row(case.features, kappa, penalty)


@pytest.mark.parametrize("precision", ["highest", "medium"])
def test_bbq_matches_the_loop_over_many_blocks_at_any_matmul_precision(precision):
    case, before = make_case(count=18_000, width=60), torch.get_float32_matmul_precision()
    torch.set_float32_matmul_precision(precision)
    try:
        picked = CoreSetClassifier(BBQ(0.3)).fit(case.features, case.labels).queried_ids
    finally:
        torch.set_float32_matmul_precision(before)
    assert picked == row_by_row(case.features, 0.3, 1.0)


@pytest.mark.parametrize("kind", [GeneralBBQ, Uniform])
@pytest.mark.parametrize(("budget", "size"), [(0.07, 7), (0.001, 1), (1, 1), (3, 3), (1.0, 100), (500, 100)])
def test_a_float_budget_is_a_fraction_and_an_int_a_count(kind, budget, size):
    assert len(make_case(100).fit(kind(budget)).queried_ids) == size


@pytest.mark.parametrize("kind", [GeneralBBQ, Uniform])
def test_the_seed_changes_the_core(kind):
    case = make_case()
    assert case.fit(kind(0.1, seed=0)).queried_ids != case.fit(kind(0.1, seed=1)).queried_ids


def test_the_first_stage_finds_a_rare_class():
    case = make_case(2000, classes=3)
    case.labels[1234] = 3
    assert 1234 in case.fit(GeneralBBQ(20)).queried_ids


def test_general_bbq_beats_a_uniform_sample_on_digits():
    features, labels = load_digits(return_X_y=True)
    scores = [[accuracy(kind(0.1, seed=s), features, labels, 1300) for s in range(5)] for kind in (GeneralBBQ, Uniform)]
    assert np.mean(scores[0]) > np.mean(scores[1]) + 0.02


def test_kernel_ridge_wins_where_no_line_separates():
    features, labels = make_circles(1200, noise=0.05, factor=0.5, random_state=0)
    # The ridge head sees a row's length, so the circles are moved to where that tells nothing.
    features += 20
    assert accuracy(GeneralBBQ(0.1, oracle=KernelRidge()), features, labels, 800) > 0.98
    assert accuracy(GeneralBBQ(0.1), features, labels, 800) < 0.75


def test_numpy_settings_are_recorded_as_numbers():
    case = make_case()
    assert bits(case.fit(BBQ(np.float32(0.5)))) == bits(case.fit(BBQ(0.5)))


@every_sampler
def test_check_sampler_accepts_the_built_in_samplers(sampler):
    case = make_case(kind="duplicates")
    assert check_sampler(sampler, case.features, case.labels, trials=5) is None


@dataclass(frozen=True)
class FarFromTheMean(Budgeted):
    def choose(self, pool, budget):
        features = pool.features()
        return (features - features.mean(0)).norm(dim=1).topk(budget).indices


@dataclass(frozen=True)
class HalfTheBudget(Budgeted):
    def choose(self, pool, budget):
        return pool.shuffled(0)[: budget // 2]


@dataclass(frozen=True)
class Picks:
    pick: object

    def resolve(self, count):
        return self

    def select(self, pool):
        return self.pick(pool)


def support_vectors(pool):
    if len(pool.labels.unique()) < 2:
        return torch.arange(len(pool))
    return torch.tensor(SVC(kernel="linear", C=1e6, tol=1e-8).fit(pool.features(), pool.labels).support_)


@pytest.mark.parametrize("sampler", [FarFromTheMean(), HalfTheBudget(0.5)])
def test_check_sampler_catches_a_dependence_on_unused_examples(sampler):
    case = make_case()
    with pytest.raises(UnlearningError, match="breaks law 1"):
        check_sampler(sampler, case.features, case.labels)


def test_check_sampler_catches_bare_support_vectors():
    features = torch.randn(200, 6, generator=torch.Generator().manual_seed(0))
    features[:, 0] += features[:, 0].sign()
    with pytest.raises(UnlearningError, match="breaks law 2"):
        check_sampler(Picks(support_vectors), features, features[:, 0] > 0)


@pytest.mark.parametrize("positions", [[-1], [120], [0.5], [True, False]])
def test_a_sampler_must_return_positions(positions):
    with pytest.raises(UnlearningError, match="integer positions"):
        make_case().fit(Picks(lambda pool: positions))


@dataclass(frozen=True)
class Broken:
    def fit(self, features, labels, num_classes):
        return self

    def scores(self, features):
        return features * torch.nan


def test_an_oracle_that_gives_nan_is_named():
    with pytest.raises(UnlearningError, match="Broken gave NaN"):
        make_case().fit(GeneralBBQ(0.1, oracle=Broken()))


@pytest.mark.parametrize(
    ("kind", "options"),
    [
        *[(GeneralBBQ, {"budget": budget}) for budget in (0, -1, 0.0, 1.5, float("nan"), True, "10%")],
        *[(Uniform, {"subjects": subjects}) for subjects in (0, 1.5, True, ["ann"])],
        (Uniform, {"seed": -1, "subjects": 3}),
        (Uniform, {"seed": -1}),
        (Uniform, {"seed": 0.5}),
        (BBQ, {"kappa": 1}),
        (BBQ, {"penalty": 0}),
        (BBQ, {"horizon": 0}),
        (KernelRidge, {"bandwidth": 0}),
    ],
)
def test_bad_settings_are_refused(kind, options):
    with pytest.raises(UnlearningError, match=next(iter(options))):
        kind(**options)


def test_unused_means_unused_where_examples_take_turns(monkeypatch):
    features, labels = torch.randn(900, 12, generator=torch.Generator().manual_seed(0)), torch.arange(900) % 6
    whole = CoreSetClassifier(GeneralBBQ(90)).fit(features, labels).queried_ids
    monkeypatch.setattr("torch_unlearn.core.samplers.stages._WEIGHTS_A_PART", 20)
    core = CoreSetClassifier(GeneralBBQ(90)).fit(features, labels).queried_ids
    for kept in (core, sorted({*core, *range(0, 900, 3)})):
        assert CoreSetClassifier(GeneralBBQ(90)).fit(features[kept], labels[kept], kept).queried_ids == core != whole


def test_the_number_of_threads_changes_no_margin_among_wide_features():
    """Ranks share a machine's threads, so the core would otherwise depend on their number."""
    case, margins = make_case(600, width=1300), []
    pool, _ = make_pool(case.features, case.labels, None, None, torch.device("cpu"))
    try:
        for threads in (2, 1):
            torch.set_num_threads(threads)
            (ranker := rankers.RidgeRanker(pool)).learn(torch.arange(300))
            margins.append(ranker.margins(torch.arange(600)))
    finally:
        torch.set_num_threads(1)
    torch.testing.assert_close(*margins, rtol=0, atol=1e-9)
