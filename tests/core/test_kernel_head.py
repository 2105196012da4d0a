import numpy as np
import pytest
import torch
from hypothesis import given
from sklearn import kernel_ridge

from tests.core.cases import CLASSES, bits, cases, make_case, seeded, some_of
from torch_unlearn import CoreSetClassifier, GeneralBBQ, KernelRidge, Uniform, UnlearningError


def fit(case, kept=None, sampler=None):
    index = [place for place, id_ in enumerate(case.ids) if kept is None or id_ in kept]
    classifier = CoreSetClassifier(sampler or GeneralBBQ(20), CLASSES, head=KernelRidge())
    return classifier.fit(case.features[index], case.labels[index], [case.ids[place] for place in index])


@pytest.mark.parametrize("penalty", [0.3, 1e-4], ids=["float32", "float64"])
def test_the_kernel_agrees_with_scikit_learn(penalty):
    case = make_case(300)
    features, targets = case.features.double() + 100, np.eye(CLASSES)[case.labels[:200]]
    reference = kernel_ridge.KernelRidge(penalty, kernel="rbf", gamma=1 / (2 * features[:200].numpy().var(0).sum()))
    expected = reference.fit(features[:200], targets / np.sqrt(CLASSES * targets.mean(0))).predict(features)
    predictor = KernelRidge(penalty, bandwidth=2).fit(features[:200], case.labels[:200], CLASSES)
    np.testing.assert_allclose(predictor.scores(features), expected, atol=1e-4)


def test_a_head_changes_the_predictions_and_not_the_core():
    features = torch.randn(3000, 2, generator=torch.Generator().manual_seed(0))
    labels = (features.prod(1) > 0).long()
    plain, curved = (CoreSetClassifier(head=head).fit(features, labels) for head in (None, KernelRidge()))
    assert plain.queried_ids == curved.queried_ids
    linear, bent = ((model(features).argmax(1) == labels).float().mean() for model in (plain, curved))
    assert bent > linear + 0.1


@seeded
@given(case=cases)
def test_laws_1_and_2_hold_under_a_head_of_its_own(case):
    classifier = fit(case)
    classifier.predict_proba(case.features)
    classifier.unlearn(some_of(case.ids, 0.3, np.random.default_rng(case.seed)))
    fresh, loaded = fit(case, set(classifier.queried_ids)), CoreSetClassifier(head=KernelRidge())
    loaded.load_state_dict(classifier.state_dict())
    assert bits(fresh) == bits(classifier)
    for other in (fresh, loaded):
        assert torch.equal(other.predict_proba(case.features), classifier.predict_proba(case.features))


def test_a_core_too_large_for_the_kernel_is_refused_before_selection(monkeypatch):
    monkeypatch.setattr(KernelRidge, "max_core", 50)
    with pytest.raises(UnlearningError, match="60 core examples for KernelRidge"):
        fit(make_case(), sampler=Uniform(0.5))


@pytest.mark.parametrize("head", [KernelRidge, "kernel"])
def test_what_is_no_head_is_refused(head):
    with pytest.raises(UnlearningError, match="not a head"):
        CoreSetClassifier(head=head)
