"""What `unlearn` accepts, what it refuses, and what its receipt says."""

import numpy as np
import pytest
import torch

from tests.core.cases import bits, every_sampler, make_case
from torch_unlearn import CoreSetClassifier, GeneralBBQ, Uniform, UnlearningError
from torch_unlearn.core.receipt import RESELECT_BELOW
from torch_unlearn.core.regression import ABSENT

EVERYTHING = Uniform(1.0)


def with_ids(ids):
    case = make_case(len(ids))
    case.ids = ids
    return case.fit(EVERYTHING)


@pytest.mark.parametrize(
    "request_",
    [
        [3, 4],
        {3, 4},
        range(3, 5),
        np.array([4, 3, 3], dtype=np.uint8),
        torch.tensor([3, 4]),
        [np.int64(3), torch.tensor(4)],
        ["3", 3, "4"],
    ],
)
def test_ids_come_in_any_collection(request_):
    classifier = with_ids(list(range(6)))
    assert len(classifier.unlearn(request_).removed) == 2
    assert classifier.queried_ids == [0, 1, 2, 5]


@pytest.mark.parametrize("id_", [3, "3", np.int32(3), np.array(3), torch.tensor(3)])
def test_a_single_id_needs_no_list(id_):
    classifier = with_ids(list(range(5)))
    assert classifier.unlearn(id_).retrained
    assert classifier.queried_ids == [0, 1, 2, 4]


@pytest.mark.parametrize("convert", [np.array, torch.tensor, np.uint64, np.int16])
@pytest.mark.parametrize("names", ["position", "mixed"])
def test_a_bulk_request_gets_the_receipt_of_a_list(convert, names):
    case, request = make_case(300, names=names), np.random.default_rng(0).integers(400, size=250).tolist()
    bulk, listed = case.fit(GeneralBBQ()), case.fit(GeneralBBQ())
    assert bulk.unlearn(convert(request)) == listed.unlearn(request)
    assert bits(bulk) == bits(listed)


def test_negative_ids_are_ids_where_the_core_has_some():
    classifier = with_ids([-9, -5, 7])
    assert classifier.unlearn([-9, -5, -1]).removed == [-9, -5]
    assert classifier.unlearn(-5).unused == [-5]


def test_a_bulk_request_copes_with_huge_and_negative_ids():
    assert with_ids([-5, 7, 2**70]).unlearn(np.arange(10)).removed == [7]
    assert with_ids([-5, 7, 2**62]).unlearn(np.array([1, 2, 3, 2**62, -5])).removed == [2**62, -5]


@pytest.mark.parametrize("request_", [[], set(), np.array([]), torch.tensor([]), 3, [3, 3], 999])
def test_an_empty_repeated_or_unknown_request_is_harmless(request_):
    classifier = with_ids(list(range(6)))
    classifier.unlearn(3)
    before = bits(classifier)
    receipt = classifier.unlearn(request_)
    assert not receipt.retrained and receipt.unverified == receipt.unused
    assert bits(classifier) == before


@pytest.mark.parametrize(
    ("request_", "cause"),
    [
        (-1, "negative"),
        ([0, "-1"], "negative"),
        (np.arange(-1, 20), "negative"),
        (np.ones(20, dtype=bool), "mask"),
        (torch.ones(6, dtype=torch.bool), "mask"),
        (True, "mask"),
        (np.arange(20.0), "float"),
        (np.zeros((20, 1), dtype=int), "flat"),
        (None, "None"),
    ],
)
def test_a_malformed_request_is_refused(request_, cause):
    classifier = with_ids(list(range(6)))
    with pytest.raises(UnlearningError, match=cause):
        classifier.unlearn(request_)
    assert len(classifier.queried_ids) == 6


@pytest.mark.parametrize(
    ("known", "given"),
    [
        ("img_0042.jpg", "IMG_0042.JPG"),
        ("img_0042.jpg", " img_42.jpg\n"),
        ("cats/a.jpg", "cats\\a.jpg"),
        ("cats/a.jpg", "/data/cats/a.jpg"),
        ("caf\u00e9", "cafe\u0301"),
        (42, "042"),
        (42, "42.0"),
        ("0042", 42),
    ],
)
def test_a_lookalike_id_is_refused_until_its_twin_is_erased(known, given):
    classifier = with_ids([known, 1, 2])
    for request in (given, [1, given]):
        with pytest.raises(UnlearningError, match="is unknown, but") as refusal:
            classifier.unlearn(request)
        assert repr(known) in str(refusal.value)
    assert classifier.unlearn([1, known]).removed == [1, known]
    assert classifier.unlearn(given).unused == [given]


@pytest.mark.parametrize("erased", [[0], [0, 9], list(range(5, 10))])
def test_the_receipt_names_surviving_copies(erased):
    case = make_case(10, width=200)
    case.features[[4, 9]] = case.features[0].clone()
    case.features[2] = case.features[0]
    case.features[2, 1:3] = case.features[0, [2, 1]]
    receipt = case.fit(EVERYTHING).unlearn(erased)
    assert receipt.copies == [id_ for id_ in (0, 4, 9) if id_ not in erased]
    assert "Exact copies" in str(receipt)


def test_an_erased_copy_is_not_named_again():
    classifier = make_case(3, kind="equal").fit(EVERYTHING)
    assert [classifier.unlearn(id_).copies for id_ in range(3)] == [[1, 2], [2], []]


@every_sampler
def test_an_erased_class_is_never_predicted(sampler):
    case = make_case()
    classifier = case.fit(sampler)
    classifier.unlearn((case.labels == 1).nonzero()[:, 0])
    assert (classifier(case.features)[:, 1] == ABSENT).all()
    assert not classifier.predict_proba(case.features)[:, 1].any()


@every_sampler
def test_an_erased_core_predicts_every_class_alike_and_still_loads(sampler):
    case = make_case()
    classifier, loaded = case.fit(sampler), CoreSetClassifier(sampler)
    assert classifier.unlearn(case.ids).capacity.size == 0
    loaded.load_state_dict(classifier.state_dict())
    assert (loaded.predict_proba(case.features) == 0.25).all()
    assert not loaded.unlearn(np.arange(5)).retrained


def test_the_receipt_says_when_to_reselect():
    classifier = make_case(100).fit(EVERYTHING)
    spare = 100 - round(100 * RESELECT_BELOW)
    assert not classifier.unlearn(range(spare)).capacity.reselect_due
    receipt = classifier.unlearn(spare)
    assert receipt.capacity.reselect_due and receipt.capacity.left == (99 - spare) / 100
    assert "due now" in str(receipt) and "source records" in str(receipt)


def test_nothing_works_before_fit():
    for use in (lambda c: c.unlearn(0), lambda c: c(torch.ones(1, 3)), lambda c: c.queried_ids):
        with pytest.raises(UnlearningError, match="not been fitted"):
            use(CoreSetClassifier())
