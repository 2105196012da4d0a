from statistics import NormalDist

import numpy as np
import pytest
from sklearn.metrics import roc_auc_score, roc_curve

from torch_unlearn.audit.statistics import auc, non_members_needed, summarize, true_positive_rate, wilson


def test_estimates_match_scikit_learn_with_ties():
    random = np.random.default_rng(0)
    members, others = random.normal(1, 1, 700).round(1), random.normal(0, 1, 4321).round(1)
    truth, scores = np.arange(5021) < 700, np.concatenate([members, others])
    assert auc(members, others)["value"] == pytest.approx(roc_auc_score(truth, scores))
    false, true, _ = roc_curve(truth, scores, drop_intermediate=False)
    for rate in (0.01, 0.001):
        assert true_positive_rate(members, others, rate)["value"] == pytest.approx(true[false <= rate].max())


@pytest.mark.parametrize("shift", [0.0, 1.0, 2.5])
def test_intervals_cover_the_truth(shift):
    random, normal = np.random.default_rng(1), NormalDist()
    true_auc, true_rate = normal.cdf(shift / 2**0.5), normal.cdf(shift - normal.inv_cdf(0.99))
    covered = []
    for _ in range(400):
        members, others = random.normal(shift, 1, (2, 500)) - [[0], [shift]]
        area, rate = auc(members, others), true_positive_rate(members, others, 0.01)
        covered.append([area["low"] <= true_auc <= area["high"], rate["low"] <= true_rate <= rate["high"]])
    for_auc, for_rate = np.mean(covered, 0)
    assert 0.92 <= for_auc <= 0.98
    assert for_rate >= 0.95


def test_a_rate_needs_enough_non_members():
    assert (non_members_needed(0.01), non_members_needed(0.001)) == (368, 3688)
    members = np.ones(50)
    for rate in (0.01, 0.001):
        assert true_positive_rate(members, np.zeros(non_members_needed(rate) - 1), rate) is None
        others = np.linspace(0, 2, non_members_needed(rate))
        assert true_positive_rate(members + 2, others, rate)["low"] > 0.9
        assert true_positive_rate(members, others, rate)["high"] < 0.1


def test_too_few_examples_give_no_verdict():
    result = summarize(np.ones(19), np.zeros(5000))
    assert [result[name] for name in ("auc", "tpr_at_1%", "tpr_at_0.1%", "above_chance")] == [None] * 4


def test_equal_scores_are_chance_and_perfect_ones_keep_an_interval():
    tied = summarize(np.zeros(500), np.zeros(500))
    assert (tied["auc"]["value"], tied["tpr_at_1%"]["value"], tied["above_chance"]) == (0.5, 0, False)
    assert 0.8 < auc(np.ones(30), np.zeros(30))["low"] < 1
    assert wilson(0.5, 100) == pytest.approx((0.4038, 0.5962), abs=1e-4)


def test_a_few_exposed_members_count_even_at_an_auc_of_one_half():
    others = np.linspace(0, 1, 1000)
    result = summarize(np.concatenate([np.linspace(0, 1, 800), np.full(100, 2), np.full(100, -1)]), others)
    assert result["auc"]["value"] == pytest.approx(0.5, abs=0.01)
    assert result["above_chance"]
