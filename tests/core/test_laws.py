"""Laws 1, 2, 3 and 5 for `CoreSetClassifier`. Law 4 is the ledger's."""

import copy
import io

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from tests.core.cases import bits, buffers, cases, every_sampler, make_case, reachable, seeded, some_of
from torch_unlearn import CoreSetClassifier, GeneralBBQ, UnlearningError
from torch_unlearn.core import fixed

shares = st.sampled_from((0.5, 1.0, 0.1, 0.9))


@every_sampler
@seeded
@given(case=cases, share=shares)
def test_law_1_unused_examples_change_nothing(sampler, case, share):
    random = np.random.default_rng(case.seed)
    whole = case.fit(sampler)
    unused = [id_ for id_ in case.ids if id_ not in whole.queried_ids]
    kept = set(case.ids) - set(some_of(unused, share, random))
    if kept:
        assert bits(case.fit(sampler, kept, shuffle=random)) == bits(whole)


def test_law_1_holds_over_many_blocks_and_resting_rows():
    case, random = make_case(count=12_000, width=260), np.random.default_rng(0)
    sampler = GeneralBBQ(budget=600)
    whole = case.fit(sampler)
    for share in (0.01, 0.6):
        kept = set(whole.queried_ids) | set(some_of(case.ids, share, random))
        assert bits(case.fit(sampler, kept, shuffle=random)) == bits(whole)


@every_sampler
@seeded
@given(case=cases, share=shares, calls=st.integers(1, 6))
def test_law_2_forgetting_equals_a_fresh_fit_in_any_order_and_batching(sampler, case, share, calls):
    random = np.random.default_rng(case.seed)
    at_once = case.fit(sampler)
    piecemeal, core = copy.deepcopy(at_once), at_once.queried_ids
    erased = some_of(case.ids, share, random)
    at_once.unlearn(erased)
    for batch in np.array_split(random.permutation(len(erased)), calls):
        piecemeal.unlearn([erased[place] for place in batch])
        piecemeal.predict_proba(case.features)
    assert bits(piecemeal) == bits(at_once)
    assert at_once.queried_ids == [id_ for id_ in core if id_ not in erased]
    if at_once.queried_ids:
        fresh = case.fit(sampler, set(at_once.queried_ids), shuffle=random)
        assert bits(fresh) == bits(piecemeal)
        assert torch.equal(fresh.predict_proba(case.features), piecemeal.predict_proba(case.features))


def test_law_2_holds_for_single_requests_and_for_a_bulk_one_on_wide_rows():
    case, sampler = make_case(count=2000, width=300), GeneralBBQ(budget=500)
    bulk = case.fit(sampler)
    singly, erased = copy.deepcopy(bulk), np.random.default_rng(0).permutation(2000)[:1200]
    receipt = bulk.unlearn(erased)
    assert receipt.removed == [id_ for id_ in erased.tolist() if singly.unlearn(id_).retrained]
    assert bits(bulk) == bits(singly) == bits(case.fit(sampler, set(bulk.queried_ids)))


@every_sampler
@seeded
@given(seed=st.integers(0, 2**16), share=shares)
def test_law_3_nothing_is_left_in_memory_or_in_a_saved_state(sampler, seed, share):
    case = make_case(count=50, width=8, names="string", seed=seed)
    classifier = case.fit(sampler)
    classifier.unlearn(classifier.queried_ids[0])
    classifier.predict_proba(case.features)
    derived = [value.numpy().tobytes() for name, value in classifier.state_dict().items() if name == "weight"]
    classifier.unlearn([classifier.queried_ids[0], *some_of(case.ids, share, np.random.default_rng(seed))])
    held = list(buffers(classifier))
    texts = {thing for thing in reachable(classifier) if isinstance(thing, str)}
    file = io.BytesIO()
    torch.save(classifier.state_dict(), file)
    haystack = b"".join([*held, file.getvalue()])

    rows = fixed.quantize(case.features)
    for id_, row, raw, restored in zip(case.ids, rows, case.features, fixed.dequantize(rows), strict=True):
        survives = id_ in classifier.queried_ids
        assert (row.numpy().tobytes() in haystack) == survives
        assert (id_ in texts) == (id_.encode() in haystack) == survives
        assert raw.numpy().tobytes() not in haystack
        assert survives or restored.numpy().tobytes() not in haystack
    assert not any(old in haystack for old in derived if any(old))


@every_sampler
def test_law_3_every_buffer_is_zero_once_the_whole_core_is_erased(sampler):
    case = make_case()
    classifier = case.fit(sampler)
    for id_ in classifier.queried_ids:
        classifier.predict_proba(case.features)
        classifier.unlearn(id_)
    held = list(buffers(classifier))
    assert held and not any(map(any, held))


@every_sampler
@seeded
@given(case=cases, mistake=st.sampled_from((True, 1.5, None, b"7", [3], -(10**6))), place=st.integers(0, 5))
def test_law_5_a_refusal_changes_nothing(sampler, case, mistake, place):
    classifier = case.fit(sampler)
    before, request = bits(classifier), classifier.queried_ids[:5]
    request.insert(place, mistake)
    with pytest.raises(UnlearningError, match=r"Nothing was (changed|erased): \w"):
        classifier.unlearn(request)
    assert bits(classifier) == before


@every_sampler
@seeded
@given(case=cases, share=shares)
def test_law_5_a_receipt_is_true_and_the_old_model_is_not_served(sampler, case, share):
    classifier = case.fit(sampler)
    classifier.predict_proba(case.features)
    core, request = classifier.queried_ids, some_of(case.ids, share, np.random.default_rng(case.seed))
    untouched = copy.deepcopy(classifier)
    receipt = classifier.unlearn(request * 2)
    assert receipt.removed == [id_ for id_ in request if id_ in core]
    assert receipt.unused == receipt.unverified == [id_ for id_ in request if id_ not in core]
    assert receipt.done and receipt.retrained == bool(receipt.removed) == (bits(classifier) != bits(untouched))
    assert receipt.capacity.size == len(core) - len(receipt.removed)
    served = classifier(case.features)
    if classifier.queried_ids:
        assert torch.equal(served, case.fit(sampler, set(classifier.queried_ids))(case.features))
    else:
        assert not served.any()


def test_law_5_a_refused_fit_keeps_the_earlier_one():
    case = make_case()
    classifier = CoreSetClassifier().fit(case.features, case.labels)
    before = bits(classifier)
    with pytest.raises(UnlearningError, match="NaN"):
        classifier.fit(case.features / 0, case.labels)
    assert bits(classifier) == before


def test_classical_unlearning_is_not_given_for_a_core_example():
    case, sampler = make_case(), GeneralBBQ(budget=30)
    classifier = case.fit(sampler)
    erased = classifier.queried_ids[:3]
    classifier.unlearn(erased)
    assert case.fit(sampler, set(case.ids) - set(erased)).queried_ids != classifier.queried_ids
