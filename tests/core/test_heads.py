"""Heads: which one a classifier takes, and how a saved state finds its own again."""

from dataclasses import dataclass

import pytest
import torch

from tests.core.cases import CLASSES, bits, make_case
from torch_unlearn import CoreSetClassifier, GeneralBBQ, KernelRidge, Ridge, UnlearningError
from torch_unlearn.core import heads
from torch_unlearn.core.describe import describe
from torch_unlearn.core.heads.ridge import FittedRidge

CASE = make_case()


def fit(sampler=None, head=None):
    return CoreSetClassifier(sampler, CLASSES, head=head).fit(CASE.features, CASE.labels)


def reloaded(classifier, **options):
    loaded = CoreSetClassifier(**options)
    loaded.load_state_dict(classifier.state_dict())
    return loaded


def test_ridge_is_the_default_head_and_the_default_oracle():
    assert bits(fit(head=Ridge())) == bits(fit())
    assert torch.equal(reloaded(fit(GeneralBBQ(oracle=Ridge())))(CASE.features), fit()(CASE.features))


@pytest.mark.parametrize("head", [None, Ridge()])
def test_ridge_on_a_core_that_an_oracle_selected_loads_and_forgets(head):
    classifier = fit(GeneralBBQ(0.3, oracle=KernelRidge()), Ridge())
    rows, labels = classifier.core.survivors()
    bare = CoreSetClassifier().fit_core(rows, labels, classifier.queried_ids, classifier.settings, CLASSES)
    assert bits(bare) == bits(classifier) and "weight" in bits(bare)
    loaded = reloaded(bare, head=head)
    assert loaded.unlearn(CASE.ids[:40]) == classifier.unlearn(CASE.ids[:40])
    assert bits(loaded) == bits(classifier)


def test_a_built_in_head_is_rebuilt_with_its_settings():
    classifier = fit(head=KernelRidge(penalty=0.7, bandwidth=3))
    assert torch.equal(reloaded(classifier)(CASE.features), classifier(CASE.features))
    assert list(bits(classifier)) == ["rows", "labels", "ids", "gram", "sums", "settings"]


@dataclass(frozen=True)
class Stiff:
    def fit(self, features, labels, num_classes):
        return KernelRidge(penalty=9.0).fit(features, labels, num_classes)


def test_a_users_oracle_must_be_given_again():
    classifier = fit(head=Stiff())
    assert torch.equal(reloaded(classifier, head=Stiff())(CASE.features), classifier(CASE.features))
    with pytest.raises(UnlearningError, match=r"fitted with .*Stiff"):
        reloaded(classifier)


@dataclass(frozen=True)
class Recording(Ridge):
    """A further kind of head, which notes how many rows it is told to forget."""

    size: int = 1

    def settings(self):
        return {"head": describe(self)}

    def load(self, state, core):
        fitted = FittedRidge(core)
        fitted.remove = lambda rows, labels: setattr(fitted, "told", (self.size, len(rows), len(labels)))
        return fitted


def test_a_further_head_needs_only_an_entry_by_name(monkeypatch):
    monkeypatch.setitem(heads.BUILT_IN, "Recording", Recording)
    loaded = reloaded(fit(head=Recording(7)))
    loaded.unlearn(loaded.queried_ids[:3])
    assert loaded.fitted_head.told == (7, 3, 3)
