import math

import pytest

from tests.core.cases import bits, make_case
from torch_unlearn import BBQ, GeneralBBQ, KernelRidge, Uniform, UnlearningError
from torch_unlearn.core import bounds


def test_theorem_3_gives_the_memory_and_the_capacity_of_bbq():
    assert bounds.bbq_memory(3, 10_000, 0.5) == pytest.approx(300 * math.log(10_000))
    assert bounds.bbq_capacity(5, 10_000, 0.5, margin=0.5, delta=1 / math.e) == pytest.approx(5 / math.log(10_000))


@pytest.mark.parametrize("kappa", [0.2, 0.5])
def test_theorem_3_bounds_what_bbq_stores(kappa):
    stored = len(make_case(5000, 6).fit(BBQ(kappa)).queried_ids)
    assert stored < bounds.bbq_memory(6, 5000, kappa) < 20 * stored


def test_theorem_4_gives_the_memory_and_the_capacity_of_general_bbq():
    assert bounds.general_memory(rate=2, dimension=5, margin=0.1) == pytest.approx(1000)
    assert bounds.general_capacity(rate=4, size=100, stability=0.01) == pytest.approx(20)


@pytest.mark.parametrize("oracle", [None, KernelRidge()])
def test_stability_is_the_largest_change_over_refits(oracle):
    case, sampler = make_case(), GeneralBBQ(16, oracle=oracle)
    classifier = case.fit(sampler)
    before, core = bits(classifier), set(classifier.queried_ids)
    changes = [(case.fit(sampler, core - {id_})(case.features) - classifier(case.features)).abs().max() for id_ in core]
    assert bounds.measure_stability(classifier, case.features, trials=None) == max(changes)
    assert bits(classifier) == before


def test_a_larger_core_is_more_stable():
    case = make_case(2000)
    small, large = (bounds.measure_stability(case.fit(Uniform(size)), case.features, 20) for size in (50, 1000))
    assert 0 < large < small / 4


def test_the_last_example_of_a_class_does_not_swamp_stability():
    case = make_case(30, classes=3)
    case.labels[0] = 3
    assert bounds.measure_stability(case.fit(Uniform(1.0)), case.features, None) < 2


@pytest.mark.parametrize(
    ("function", "arguments", "cause"),
    [
        (bounds.bbq_memory, (3, 1, 0.5), "horizon"),
        (bounds.bbq_memory, (3, 100, 1.0), "kappa"),
        (bounds.bbq_capacity, (3, 100, 0.5, 0.1, 1.0), "delta"),
        (bounds.general_memory, (1, 1, 0), "margin"),
        (bounds.general_capacity, (1, 10, math.nan), "stability"),
    ],
)
def test_arguments_outside_a_theorem_are_refused(function, arguments, cause):
    with pytest.raises(UnlearningError, match=cause):
        function(*arguments)
