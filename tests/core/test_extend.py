"""`CoreSetClassifier.extend`: the laws over any mix of extensions and requests, and what each budget means."""

import copy
import dataclasses

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.core.cases import CLASSES, bits, buffers, cases, make_case, seeded, some_of
from torch_unlearn import BBQ, CoreSetClassifier, GeneralBBQ, KernelRidge, Uniform, UnlearningError
from torch_unlearn.core import fixed
from torch_unlearn.core.ids import id_order

SAMPLERS = {
    "self-sized": GeneralBBQ(),
    "share": GeneralBBQ(0.3),
    "kernel": GeneralBBQ(0.2, oracle=KernelRidge()),
    "people": GeneralBBQ(0.3, subjects=0.4),
    "people alone": GeneralBBQ(subjects=0.4),
    "uniform": Uniform(0.3),
    "uniform people": Uniform(0.2, subjects=0.4),
    "bbq": BBQ(kappa=0.4),
}


def frozen(classifier, sampler):
    """The sampler with the settings that a classifier has frozen."""
    numbers = {name: value for name, value in classifier.settings.items() if isinstance(value, int | float)}
    return dataclasses.replace(sampler, **numbers)


def part(case, places, owners):
    places = list(places)
    return case.features[places], case.labels[places], [case.ids[p] for p in places], [owners[p] for p in places]


@pytest.mark.parametrize("sampler", SAMPLERS.values(), ids=SAMPLERS)
@settings(seeded, max_examples=12)
@given(case=cases, shares=st.lists(st.sampled_from((0.0, 0.3, 0.8, 1.0)), min_size=1, max_size=3), late=st.booleans())
def test_the_laws_hold_over_any_mix_of_extensions_and_requests(sampler, case, shares, late):
    random = np.random.default_rng(case.seed)
    order = np.array(id_order(case.ids)) if isinstance(sampler, BBQ) else random.permutation(len(case.ids))
    if late and not isinstance(sampler, BBQ):
        # The classes arrive one after another.
        order = order[case.labels[order].argsort(stable=True)]
    owners = random.integers(len(order) // 3, size=len(order)).tolist()
    first, *batches = np.array_split(order, len(shares) + 1)
    model = CoreSetClassifier(sampler, CLASSES).fit(*part(case, first, owners))

    for batch, share in zip(batches, shares, strict=True):
        model.unlearn(subjects=some_of(model.queried_subjects, share / 2, random))
        model.unlearn(some_of(model.queried_ids, share, random))
        before, twin = model.queried_ids, copy.deepcopy(model)
        model.extend(*part(case, batch, owners))
        core = set(model.queried_ids)
        assert core >= set(before) and len(model.queried_subjects) <= model.settings.get("subjects", len(core))

        # Law 1: under the same settings, unused examples of the batch change nothing.
        fewer = [place for place in random.permutation(batch) if case.ids[place] in core or random.random() < 0.4]
        if len(core) > len(before):
            twin.sampler = sampler if sampler == GeneralBBQ() else frozen(model, sampler)
            assert bits(twin.extend(*part(case, fewer, owners))) == bits(model)

    # Law 2: the state is that of a first fit on the surviving core.
    model.unlearn(some_of(model.queried_ids, 0.3, random))
    left = [place for place, id_ in enumerate(case.ids) if id_ in model.queried_ids]
    if left:
        assert bits(CoreSetClassifier(frozen(model, sampler), CLASSES).fit(*part(case, left, owners))) == bits(model)

    # Law 3: no other row is anywhere in the classifier.
    rows, memory = [row.numpy().tobytes() for row in fixed.quantize(case.features)], b"|".join(buffers(model))
    assert len(rows[0]) < 12 or not any(row in memory for row in set(rows) - {rows[place] for place in left})


def test_an_extension_that_sizes_itself_stops_early_and_obeys_law_1():
    case, random = make_case(count=6000, width=12), np.random.default_rng(0)
    owners = [0] * 6000
    model = CoreSetClassifier().fit(*part(case, range(5000), owners))
    twin, before = copy.deepcopy(model), len(model.queried_ids)
    core = set(model.extend(*part(case, range(5000, 6000), owners)).queried_ids)
    assert 0 < len(core) - before < 300
    fewer = [place for place in range(5000, 6000) if place in core or random.random() < 0.2]
    assert bits(twin.extend(*part(case, fewer, owners))) == bits(model)


def test_a_share_is_of_the_new_data_and_a_count_refills_the_core():
    case, owners = make_case(count=400), list(range(400))
    by_share = CoreSetClassifier(GeneralBBQ(0.1)).fit(*part(case, range(300), owners))
    assert len(by_share.extend(*part(case, range(300, 400), owners)).queried_ids) == 30 + 10

    by_count = CoreSetClassifier(GeneralBBQ(30)).fit(*part(case, range(300), owners))
    by_count.unlearn(by_count.queried_ids[:12])
    assert len(by_count.extend(*part(case, [by_count.queried_ids[0], *range(300, 400)], owners)).queried_ids) == 30
    assert by_count.unlearn([]).capacity.left == 1


@pytest.mark.parametrize("kind", [GeneralBBQ, Uniform])
def test_people_who_return_count_towards_the_share_of_people(kind):
    case, owners = make_case(count=600), [place % 20 + 20 * (place >= 400) for place in range(600)]
    model = CoreSetClassifier(kind(0.1, subjects=0.25)).fit(*part(case, range(200), owners))
    stored = model.queried_subjects
    assert model.extend(*part(case, range(200, 400), owners)).queried_subjects == stored
    assert len(model.extend(*part(case, range(400, 600), owners)).queried_subjects) == 5 + 5
    assert len(model.queried_ids) == 60


def test_a_new_class_is_learned():
    labels = torch.arange(600) % torch.where(torch.arange(600) < 400, 2, 3)
    features = torch.randn(600, 6, generator=torch.Generator().manual_seed(0)) + 5 * torch.eye(6)[labels]
    model = CoreSetClassifier(GeneralBBQ(0.1)).fit(features[:400], labels[:400])
    model.extend(features[400:], labels[400:], range(400, 600))
    assert (model(features).argmax(1) == labels)[labels == 2].float().mean() > 0.9


def test_a_refused_extension_changes_nothing():
    case, owners = make_case(count=200), [f"p{place % 9}" for place in range(200)]
    model = CoreSetClassifier(GeneralBBQ(20)).fit(*part(case, range(100), owners))
    x, y, ids, people = part(case, range(100, 200), owners)
    stored, before = part(case, model.queried_ids[:1], owners), bits(model)
    for arguments, why in (
        ((x, y, None, people), "no `ids`"),
        ((x, y, range(100), people), "in the core already, with another"),
        ((*stored[:3], ["someone else"]), "in the core already, with another"),
        (stored, "Pass new ones"),
        ((x, y, ids), "Pass `subjects`"),
        ((x, y, ids, [name.upper() for name in people]), "spell the name one way"),
        ((x[:, :3], y, ids, people), "3 features"),
        ((x, y, ids, people), "leaves no room"),
    ):
        with pytest.raises(UnlearningError, match=why):
            model.extend(*arguments)
        assert bits(model) == before

    linear = CoreSetClassifier(BBQ()).fit(x, y, ids)
    with pytest.raises(UnlearningError, match="sort after"):
        linear.extend(*part(case, range(100), owners)[:3])
