"""The head on random features."""

import copy
import math

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from tests.core.cases import CLASSES, bits, buffers, cases, make_case, seeded, some_of
from torch_unlearn import CoreSetClassifier, GeneralBBQ, RandomFeatures, Ridge, Uniform, UnlearningError
from torch_unlearn.core import fixed

HEAD = RandomFeatures(64, seed=3)


def fit(case, kept=None, head=HEAD, budget=200):
    index = [place for place, id_ in enumerate(case.ids) if kept is None or id_ in kept]
    classifier = CoreSetClassifier(GeneralBBQ(budget), CLASSES, head=head)
    return classifier.fit(case.features[index], case.labels[index], [case.ids[place] for place in index])


def reloaded(state):
    classifier = CoreSetClassifier()
    classifier.load_state_dict(state)
    return classifier


@seeded
@given(case=cases, share=st.sampled_from((0.5, 0.1, 0.9)))
def test_law_2_holds_when_downdated_and_when_summed_again_after_loading(case, share):
    live = fit(case)
    loaded, erased = reloaded(live.state_dict()), some_of(case.ids, share, np.random.default_rng(case.seed))
    live.unlearn(erased[::2])
    live.predict_proba(case.features)
    live.unlearn(erased[1::2])
    loaded.unlearn(erased)
    fresh = fit(case, set(live.queried_ids))
    assert bits(live) == bits(loaded) == bits(fresh)
    assert torch.equal(live.predict_proba(case.features), fresh.predict_proba(case.features))


def test_law_3_only_the_projection_is_left_and_it_is_the_same_for_any_data():
    classifier = fit(make_case(400))
    projection = classifier.state_dict()["projection"]
    classifier.unlearn(classifier.queried_ids)
    assert [held for held in buffers(classifier) if any(held)] == [projection.numpy().tobytes()]
    assert torch.equal(projection, fit(make_case(seed=1)).state_dict()["projection"])
    assert not classifier(torch.ones(2, 6)).any()


def test_it_learns_what_no_line_separates():
    features = torch.randn(3000, 4, generator=torch.Generator().manual_seed(0))
    labels = (features[:, 0] * features[:, 1] > 0).long()

    def accuracy(head):
        classifier = CoreSetClassifier(Uniform(1.0), head=head).fit(features[:2000], labels[:2000])
        return float((classifier(features[2000:]).argmax(1) == labels[2000:]).double().mean())

    assert accuracy(RandomFeatures(256)) > 0.9 and accuracy(Ridge()) < 0.6


def test_an_export_holds_no_row_and_predicts_by_the_documented_formula():
    case = make_case(400)
    classifier = fit(case)
    state = classifier.serving_state()
    assert state.keys() == {"weight", "bias", "projection", "temperature", "settings"}
    content = b"".join(tensor.numpy().tobytes() for tensor in state.values())
    assert not any(row.numpy().tobytes() in content for row in fixed.quantize(case.features))
    assert torch.equal(reloaded(state).predict_proba(case.features), classifier.predict_proba(case.features))
    lengths = case.features.norm(dim=1, keepdim=True)
    folded = (case.features / lengths @ (state["projection"] / 32)).abs() * math.sqrt(2 / 64)
    scores = torch.cat((folded, case.features / lengths, lengths.log2()), 1) @ state["weight"].T + state["bias"]
    assert torch.allclose(scores, classifier(case.features), atol=1e-5)


def test_a_state_brings_its_head_and_another_head_refuses_it():
    case = make_case()
    state = fit(case).state_dict()
    assert copy.deepcopy(reloaded(state)).fit(case.features, case.labels).settings["head"]["width"] == 64
    for other in (Ridge(), RandomFeatures(64, seed=4)):
        with pytest.raises(UnlearningError, match="head differs"):
            CoreSetClassifier(head=other).load_state_dict(state)


@pytest.mark.parametrize("options", [{"width": 0}, {"width": 2.5}, {"width": 10**6}, {"seed": -1}])
def test_bad_settings_are_refused(options):
    with pytest.raises(UnlearningError):
        RandomFeatures(**options)
