import numpy as np
import pytest
import torch
from hypothesis import given
from sklearn.linear_model import Ridge

from tests.core.cases import cases, make_case, seeded
from torch_unlearn import CoreSetClassifier, Uniform
from torch_unlearn.core import fixed, regression


def design(features):
    features = features.double().numpy()
    length = np.linalg.norm(features, axis=1, keepdims=True)
    return np.hstack((features / length, np.log2(length) / 16))


def statistics_of(case):
    rows = fixed.quantize(case.features)
    statistics = regression.Statistics(rows.shape[1], 4, rows.device)
    statistics.add(rows, case.labels)
    return rows, statistics


@pytest.mark.parametrize(("count", "width", "spread"), [(300, 6, 0), (40, 90, 0), (900, 300, 2), (30_000, 8, 2)])
def test_the_head_agrees_with_a_dense_float64_reference(count, width, spread):
    case = make_case(count, width)
    features = case.features * torch.logspace(0, -spread, width)
    rows, targets = design(features), np.eye(4)[case.labels]
    covariance = np.cov(rows.T, bias=True)
    variance = np.trace(covariance)
    penalty = variance * np.clip(variance**2 / np.square(covariance).sum() / 20, 0.25, 4)
    plain, share = Ridge(alpha=penalty).fit(rows, targets).predict(rows), targets.mean(0)
    means = targets.T @ (plain - share) / targets.sum(0)[:, None]
    within = np.cov((plain - targets @ means).T, bias=True) + 1e-3 * (share @ means.diagonal()) / 4 * np.eye(4)
    directions = np.linalg.solve(within, means.T)
    distances = (means @ directions).diagonal()
    discriminant = (plain - share) @ directions + (np.log(share) - distances) / 2
    expected = 0.92 * means.trace() / distances.sum() * discriminant + 0.08 * plain
    scores = CoreSetClassifier(Uniform(1.0)).fit(features, case.labels)(features)
    np.testing.assert_allclose(scores, expected, atol=1e-3)


@seeded
@given(case=cases)
def test_the_quick_solve_agrees_with_the_float64_one(case):
    rows, statistics = statistics_of(case)
    quick, full = (regression.solve(statistics, quick=quick) for quick in (True, False))
    scores = [rows[:, :-1].double() @ solution.weight + solution.bias for solution in (quick, full)]
    torch.testing.assert_close(*scores, atol=1e-4, rtol=0)


def test_an_ill_conditioned_system_is_solved_in_float64():
    _, statistics = statistics_of(make_case(count=20, width=50))
    assert regression.solve(statistics, penalty=1.0, quick=True).factor.dtype == torch.float64


@pytest.mark.parametrize(("count", "width"), [(1, 5), (50, 5), (200, 300), (130, 600)])
def test_the_statistics_are_exact_integers(count, width):
    rows, statistics = statistics_of(case := make_case(count, width))
    whole = rows.long()
    assert torch.equal(statistics.gram.long(), whole.T @ whole)
    assert torch.equal(statistics.sums.long(), torch.eye(4, dtype=torch.int64)[case.labels].T @ whole)


@pytest.mark.parametrize("width", [6, 300])
def test_the_whitener_gives_the_widths_of_a_dense_inverse(width):
    rows, statistics = statistics_of(make_case(400, width))
    solution, rows = regression.solve(statistics), rows.double()
    matrix = rows.T @ rows + torch.diag(torch.tensor([solution.penalty] * (width + 1) + [0.0], dtype=torch.float64))
    expected = (rows @ matrix.inverse() * rows).sum(1)
    torch.testing.assert_close((rows @ regression.whitener(solution)).square().sum(1), expected)


def test_leave_one_out_scores_equal_refitting():
    rows, statistics = statistics_of(case := make_case(60))
    solution = regression.solve(statistics)
    scores, _ = regression.leave_one_out(statistics, rows, case.labels)
    statistics.add(rows[:1], case.labels[:1], sign=-1)
    without = regression.solve(statistics, solution.penalty)
    matrix, offset = regression.balance(solution)
    plain = rows[0, :-1].double() @ without.weight + without.bias
    torch.testing.assert_close(scores[0], (plain - solution.share) @ matrix + offset)


def test_a_class_that_is_thinned_out_is_not_buried():
    case = make_case(6000)
    classifier = CoreSetClassifier(Uniform(1.0)).fit(case.features[:4000], case.labels[:4000])
    members = case.features[4000:][case.labels[4000:] == 0]
    before = (classifier(members).argmax(1) == 0).float().mean()
    classifier.unlearn((case.labels[:3000] == 0).nonzero()[:, 0])
    assert (classifier(members).argmax(1) == 0).float().mean() > 0.75 * before


def test_probabilities_are_calibrated_on_new_rows():
    case = make_case(4000)
    classifier = CoreSetClassifier(Uniform(0.5)).fit(case.features[:2000], case.labels[:2000])
    confidence, predicted = classifier.predict_proba(case.features[2000:]).max(1)
    assert abs(confidence.mean() - (predicted == case.labels[2000:]).float().mean()) < 0.04


@seeded
@given(case=cases)
def test_a_fixed_point_row_does_not_depend_on_its_batch(case):
    alone = torch.cat([fixed.quantize(row[None]) for row in case.features])
    assert torch.equal(alone, fixed.quantize(case.features))


def test_fixed_point_keeps_three_digits_at_any_scale():
    features = make_case(200, 30).features.double() * torch.logspace(-8, 8, 200)[:, None]
    error = fixed.dequantize(fixed.quantize(features)) - features
    assert (error.norm(dim=1) / features.norm(dim=1)).max() < 1e-3
