"""The core that sizes itself: laws 1 and 2, where it stops, and what a fit says."""

import logging

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.core.cases import CLASSES, KINDS, NAMES, bits, make_case, seeded, some_of
from torch_unlearn import CoreSetClassifier, GeneralBBQ, KernelRidge, Uniform, UnlearningError, check_sampler
from torch_unlearn.core.confidence import Tally

large_cases = st.builds(
    make_case,
    count=st.sampled_from((4000, 1500, 200)),
    width=st.sampled_from((12, 5, 1)),
    kind=st.sampled_from(KINDS),
    names=st.sampled_from(list(NAMES)),
    seed=st.integers(0, 2**16),
    classes=st.sampled_from((CLASSES, 2, 1)),
)


def frozen(classifier):
    return GeneralBBQ(**{name: value for name, value in classifier.settings.items() if name != "name"})


@settings(seeded, max_examples=15)
@given(case=large_cases, share=st.sampled_from((0.5, 1.0, 0.1)))
def test_law_1_holds_with_nothing_frozen_and_with_the_frozen_size(case, share):
    random, whole = np.random.default_rng(case.seed), case.fit(GeneralBBQ())
    kept = set(whole.queried_ids) | set(some_of(case.ids, 1 - share, random))
    assert whole.settings["budget"] == len(whole.queried_ids)
    assert bits(case.fit(GeneralBBQ(), kept, shuffle=random)) == bits(whole)
    assert bits(case.fit(frozen(whole), kept, shuffle=random)) == bits(whole)


@settings(seeded, max_examples=15)
@given(case=large_cases, share=st.sampled_from((0.5, 0.02, 0.9)))
def test_law_2_a_fresh_fit_with_the_settings_keeps_any_surviving_part(case, share):
    random, classifier = np.random.default_rng(case.seed), case.fit(GeneralBBQ())
    classifier.unlearn(some_of(case.ids, share, random))
    assert bits(case.fit(frozen(classifier), set(classifier.queried_ids), shuffle=random)) == bits(classifier)


def test_another_oracle_keeps_the_laws():
    case, sampler = make_case(1500, 12), GeneralBBQ(oracle=KernelRidge())
    assert len(case.fit(sampler).queried_ids) < 1500
    check_sampler(sampler, case.features, case.labels, trials=2)


def test_the_size_follows_from_the_difficulty_and_the_confidence():
    easy, hard, noise = make_case(6000, 16), make_case(6000, 3), make_case(2000, 8)
    noise.labels = noise.labels[torch.randperm(2000, generator=torch.Generator().manual_seed(0))]
    of_easy, of_hard, of_noise = (len(case.fit(GeneralBBQ()).queried_ids) for case in (easy, hard, noise))
    assert of_easy < 1200 < of_hard < 6000 and of_noise == 2000
    assert set(hard.fit(GeneralBBQ()).queried_ids) < set(hard.fit(GeneralBBQ(confidence=0.85)).queried_ids)
    assert len(make_case(300).fit(GeneralBBQ()).queried_ids) == 300


def test_it_is_as_accurate_as_all_rows_where_a_tenth_is_not():
    case = make_case(5000, 200)
    features = case.features + 4 * torch.randn(5000, 200, generator=torch.Generator().manual_seed(0))

    def accuracy(sampler):
        classifier = CoreSetClassifier(sampler).fit(features[:2000], case.labels[:2000])
        return float((classifier(features[2000:]).argmax(1) == case.labels[2000:]).double().mean())

    assert accuracy(GeneralBBQ()) > accuracy(Uniform(1.0)) - 0.005 > accuracy(GeneralBBQ(0.05)) + 0.01


def test_the_latest_close_calls_count_and_the_oracle_must_be_mostly_right():
    tally, guesses = Tally(), torch.tensor([[0, 1]])
    tally.add(guesses.expand(999, 2), torch.tensor([0] * 399 + [2] * 600))
    assert tally.share == 0.5
    tally.add(guesses.expand(101, 2), torch.tensor([0] + [1] * 100))
    assert tally.share == 0.75 and not tally.reaches(0.7)
    tally.add(guesses.expand(500, 2), torch.tensor([0] * 300 + [1] * 100 + [2] * 100))
    assert tally.reaches(0.75) and not tally.reaches(0.76)


def test_it_stops_at_the_largest_core_that_the_head_takes(monkeypatch, caplog):
    monkeypatch.setattr(KernelRidge, "max_core", 500)
    case = make_case(2000, 2)
    with caplog.at_level(logging.INFO):
        classifier = CoreSetClassifier(head=KernelRidge()).fit(case.features, case.labels)
    assert len(classifier.queried_ids) == 500 and "the most examples that this head" in caplog.text
    assert bits(case.fit(GeneralBBQ(500, confidence=0.7)))["ids"] == bits(classifier)["ids"]


@pytest.mark.parametrize(
    ("count", "budget", "level", "words"),
    [
        (4000, None, logging.INFO, "the oracle is confident"),
        (200, None, logging.INFO, "all are kept"),
        (4000, 0.9, logging.INFO, "stopped at its budget."),
        (4000, 0.02, logging.WARNING, "far short"),
    ],
)
def test_a_fit_says_how_large_the_core_is_and_why(caplog, count, budget, level, words):
    with caplog.at_level(logging.INFO):
        size = len(make_case(count).fit(GeneralBBQ(budget)).queried_ids)
    [record] = caplog.records
    assert record.levelno == level and words in record.message and f"{size:,} of {count:,}" in record.message


@pytest.mark.parametrize("options", [{"confidence": value} for value in (0.5, 1, "high", True, float("nan"))])
def test_a_confidence_out_of_range_is_refused(options):
    with pytest.raises(UnlearningError, match=r"between 0\.5 and 1"):
        GeneralBBQ(**options)


def test_a_confidence_that_would_be_ignored_is_refused():
    with pytest.raises(UnlearningError, match="would do nothing"):
        GeneralBBQ(subjects=0.2, confidence=0.7)
