"""Selecting and erasing by subject: the limits, and laws 1, 2, 3 and 5 by subject and by example."""

import copy
import dataclasses
import io
import threading
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from tests.core.cases import CLASSES, KINDS, Case, bits, buffers, cases, make_case, reachable, seeded, some_of
from torch_unlearn import Budgeted, CoreSetClassifier, GeneralBBQ, KernelRidge, Uniform, UnlearningError, check_sampler
from torch_unlearn.core import fixed
from torch_unlearn.core.describe import describe
from torch_unlearn.core.group import Group
from torch_unlearn.core.inputs import make_pool
from torch_unlearn.core.samplers.sampler import query, resolve
from torch_unlearn.core.samplers.stages import within_limits

SAMPLERS = {
    "general": GeneralBBQ(0.3, subjects=0.3),
    "subjects alone": GeneralBBQ(subjects=0.4),
    "tight": GeneralBBQ(9, subjects=7),
    "few": GeneralBBQ(0.5, subjects=2),
    "kernel": GeneralBBQ(0.2, oracle=KernelRidge(), subjects=5),
    "uniform": Uniform(0.2, subjects=0.3),
}
every_sampler = pytest.mark.parametrize("sampler", SAMPLERS.values(), ids=SAMPLERS)
OWNERSHIPS = {
    "even": lambda labels, random: random.integers(len(labels) // 6 + 1, size=len(labels)),
    "a few own most": lambda labels, random: np.where(
        random.random(len(labels)) < 0.7, random.integers(2, size=len(labels)), np.arange(len(labels))
    ),
    "one each": lambda labels, random: np.arange(len(labels)),
    "one class each": lambda labels, random: 5 * labels + random.integers(5, size=len(labels)),
    "one owner": lambda labels, random: 0 * labels,
}
shares = st.sampled_from((0.5, 1.0, 0.1, 0.9))


@dataclass
class Owned:
    case: Case
    ownership: str = "even"

    def __post_init__(self):
        self.random = np.random.default_rng(self.case.seed + 1)
        numbers = OWNERSHIPS[self.ownership](self.case.labels.numpy(), self.random)
        self.subjects = [f"<person {number}>" for number in numbers]
        self.owner = dict(zip(self.case.ids, self.subjects, strict=True))
        self.people = sorted(set(self.subjects))

    def fit(self, sampler, kept=None):
        """Fit to the `kept` ids in a random order, under the settings that the whole dataset resolves."""
        case = self.case
        index = [place for place in self.random.permutation(len(case.ids)) if kept is None or case.ids[place] in kept]
        classifier = CoreSetClassifier(resolve(sampler, len(case.ids), self.subjects), CLASSES)
        return classifier.fit(case.features[index], case.labels[index], [case.ids[i] for i in index], self.owner)

    def ids_of(self, people):
        return {id_ for id_, subject in self.owner.items() if subject in people}


large = st.builds(make_case, st.just(400), kind=st.sampled_from(KINDS), seed=st.integers(0, 2**16))
owned = st.builds(Owned, cases | large, st.sampled_from(list(OWNERSHIPS)))


@every_sampler
@seeded
@given(data=owned, share=shares)
def test_law_1_unused_subjects_and_examples_change_nothing(sampler, data, share):
    whole = data.fit(sampler)
    assert len(whole.queried_ids) <= whole.settings["budget"]
    assert len(whole.queried_subjects) <= whole.settings["subjects"]
    strangers = [subject for subject in data.people if subject not in whole.queried_subjects]
    assert bits(data.fit(sampler, set(data.owner) - data.ids_of(some_of(strangers, share, data.random)))) == bits(whole)
    kept = {*whole.queried_ids, *some_of(data.case.ids, 1 - share, data.random)}
    assert bits(data.fit(sampler, kept)) == bits(whole)


@pytest.mark.parametrize("ownership", OWNERSHIPS)
@pytest.mark.parametrize("sampler", [GeneralBBQ(30, subjects=2), GeneralBBQ(16, subjects=3), Uniform(5, subjects=3)])
def test_law_1_holds_without_any_one_unused_example(sampler, ownership):
    data = Owned(make_case(40), ownership)
    core = data.fit(sampler).queried_ids
    for id_ in set(data.owner) - set(core):
        assert data.fit(sampler, set(data.owner) - {id_}).queried_ids == core


def test_law_1_the_first_stage_ends_at_the_same_place_without_the_next_subject():
    owners = np.array([0, 1, 2, 0, 1])
    assert [within_limits(np.array(order), owners, 9, 2).tolist() for order in ([0, 1, 2, 3, 4], [0, 1, 3, 4])] == [
        [0, 1]
    ] * 2


@every_sampler
@seeded
@given(data=owned, share=shares)
def test_law_2_forgetting_subjects_and_examples_equals_a_fresh_fit(sampler, data, share):
    at_once = data.fit(sampler)
    piecemeal, core = copy.deepcopy(at_once), at_once.queried_ids
    people, ids = some_of(data.people, share / 2, data.random), some_of(core, (1 - share) / 2, data.random)
    at_once.unlearn(ids, people)
    for subject in reversed(people):
        piecemeal.unlearn(subjects=subject)
    piecemeal.predict_proba(data.case.features)
    piecemeal.unlearn(ids)
    assert bits(piecemeal) == bits(at_once)
    assert set(at_once.queried_ids) == set(core) - set(ids) - data.ids_of(people)
    if at_once.queried_ids:
        fresh = data.fit(sampler, set(at_once.queried_ids))
        assert bits(fresh) == bits(piecemeal) and fresh.queried_subjects == piecemeal.queried_subjects


@every_sampler
@seeded
@given(seed=st.integers(0, 2**16), share=shares)
def test_law_3_nothing_of_a_subject_is_left(sampler, seed, share):
    data = Owned(make_case(count=50, width=8, names="string", seed=seed))
    classifier, file = data.fit(sampler), io.BytesIO()
    by_id, people = classifier.queried_subjects[0], some_of(data.people, share, data.random)
    classifier.predict_proba(data.case.features)
    classifier.unlearn(data.ids_of([by_id]), people)
    texts = "".join(thing for thing in reachable(classifier) if isinstance(thing, str))
    torch.save(classifier.state_dict(), file)
    haystack = b"".join([*buffers(classifier), file.getvalue()])
    left = {data.owner[id_] for id_ in classifier.queried_ids}
    assert left == set(classifier.queried_subjects) and not left & {by_id, *people}
    for subject in data.people:
        assert (subject in texts) == (subject.encode() in haystack) == (subject in left)
    for id_, row in zip(data.case.ids, fixed.quantize(data.case.features), strict=True):
        assert (row.numpy().tobytes() in haystack) == (id_ in texts) == (id_ in classifier.queried_ids)


@seeded
@given(data=owned, mistake=st.sampled_from((True, 1.5, None, [3], str.upper, " {}".format)))
def test_law_5_a_refused_request_changes_nothing(data, mistake):
    classifier = data.fit(SAMPLERS["general"])
    before, people = bits(classifier), classifier.queried_subjects
    with pytest.raises(UnlearningError, match="Nothing was changed"):
        classifier.unlearn(classifier.queried_ids[0], [*people, mistake(people[0]) if callable(mistake) else mistake])
    with pytest.raises(UnlearningError, match="Nothing was changed"):
        classifier.unlearn(1.5, people)
    assert bits(classifier) == before


@seeded
@given(data=owned, share=shares)
def test_law_5_a_receipt_by_subject_is_true(data, share):
    classifier = data.fit(SAMPLERS["general"])
    classifier(data.case.features)
    core, stored, request = (
        classifier.queried_ids,
        classifier.queried_subjects,
        some_of(data.people, share, data.random),
    )
    receipt = classifier.unlearn(subjects=request * 2)
    assert sorted(receipt.removed, key=core.index) == [id_ for id_ in core if data.owner[id_] in request]
    assert receipt.unverified_subjects == [subject for subject in request if subject not in stored]
    assert receipt.retrained == bool(receipt.removed) and receipt.capacity.size == len(classifier.queried_ids)
    if classifier.queried_ids:
        fresh = data.fit(SAMPLERS["general"], set(classifier.queried_ids))
        assert torch.equal(classifier(data.case.features), fresh(data.case.features))


def test_a_saved_state_goes_on_forgetting_by_subject():
    case, loaded = make_case(), CoreSetClassifier()
    subjects = [place % 9 if place % 2 else str(place % 9) for place in range(120)]
    classifier = CoreSetClassifier(Uniform(1.0)).fit(case.features, case.labels, subjects=subjects)
    loaded.load_state_dict(classifier.state_dict())
    assert loaded.unlearn(119, subjects="4").removed == [119, *range(4, 120, 9)]
    assert list(map(int, loaded.queried_subjects)) == [0, 1, 2, 3, 5, 6, 7, 8]


@pytest.mark.parametrize("sampler", [GeneralBBQ(subjects=0.5), Uniform(5, subjects=9), Uniform(1.0, subjects=2)])
def test_subjects_are_refused_on_data_without_them(sampler):
    case = make_case()
    assert resolve(sampler, 1).subjects == sampler.subjects
    with pytest.raises(UnlearningError, match="have no subjects"):
        CoreSetClassifier(sampler).fit(case.features, case.labels)
    with pytest.raises(UnlearningError, match="fitted without subjects"):
        case.fit(Uniform()).unlearn(subjects=["ann"])


def test_settings_are_frozen_as_counts_and_left_as_they_were_without_subjects():
    subjects = [place % 50 for place in range(1000)]
    frozen = resolve(GeneralBBQ(subjects=0.15), 1000, subjects)
    assert describe(frozen) == {"name": "GeneralBBQ", "budget": 70, "seed": 0, "subjects": 7, "oracle": None}
    assert resolve(frozen, 9, subjects[:9]) == dataclasses.replace(GeneralBBQ(subjects=0.15), budget=70, subjects=7)
    assert list(describe(GeneralBBQ(0.1)).items()) == [
        ("name", "GeneralBBQ"),
        ("budget", 0.1),
        ("seed", 0),
        ("oracle", None),
    ]
    assert describe(resolve(Uniform(0.5, 3), 1000, subjects)) == {"name": "Uniform", "budget": 500, "seed": 3}


@pytest.mark.parametrize("kind", [GeneralBBQ, Uniform])
def test_a_budget_below_the_number_of_subjects_selects_by_example(kind):
    data = Owned(make_case())
    assert data.fit(kind(8, subjects=8)).queried_ids == data.case.fit(kind(8)).queried_ids


@pytest.mark.parametrize(("ownership", "rows"), [("a few own most", 200), ("one each", 12), ("one class each", 200)])
def test_the_limits_are_used_up_and_every_class_is_found(ownership, rows):
    data = Owned(make_case(1200), ownership)
    classifier = data.fit(GeneralBBQ(200, subjects=12))
    assert (len(classifier.queried_ids), len(classifier.queried_subjects)) == (rows, 12)
    assert len(classifier.core.labels.unique()) == CLASSES


def test_general_bbq_queries_the_subjects_who_stand_at_the_border():
    random = torch.Generator().manual_seed(0)
    subjects, labels = torch.arange(4000) // 40, torch.arange(4000) % 2
    features = torch.randn(4000, 4, generator=random)
    features[:, 0] = (2 * labels - 1) * (features[:, 0].abs() + 3 * (subjects >= 10))
    classifier = CoreSetClassifier(GeneralBBQ(subjects=10)).fit(features, labels, subjects=subjects)
    assert sum(subject < 10 for subject in classifier.queried_subjects) >= 8


class Threads(Group):
    """One rank of a group whose ranks are threads."""

    def __init__(self, rank, board, barrier):
        self.rank, self.size, self.board, self.barrier = rank, len(board), board, barrier

    def gather(self, value):
        self.board[self.rank] = value
        self.barrier.wait()
        values = list(self.board)
        self.barrier.wait()
        return values


@every_sampler
@pytest.mark.parametrize("sorted_by_owner", [False, True])
def test_a_sharded_pool_gives_the_same_core(sampler, sorted_by_owner):
    data = Owned(make_case(300))
    subjects = sorted(data.subjects) if sorted_by_owner else data.subjects
    pool, _ = make_pool(data.case.features, data.case.labels, None, None, torch.device("cpu"), subjects)
    frozen, board, barrier = resolve(sampler, len(pool), subjects), [None] * 3, threading.Barrier(3, timeout=20)

    def select(rank):
        group = Threads(rank, board, barrier)
        return query(frozen, dataclasses.replace(pool, rows=pool.rows[group.shard(len(pool))], group=group)).tolist()

    with ThreadPoolExecutor(3) as threads:
        assert list(threads.map(select, range(3))) == [query(frozen, pool).tolist()] * 3


@dataclass(frozen=True)
class SeededByHeadcount(Budgeted):
    """Changes its mind once a whole subject has gone, which dropping single examples does not bring about."""

    def choose(self, pool, budget):
        return pool.shuffled(0 if len(set(pool.subjects)) == 20 or len(pool) < 300 else 1)[:budget]


def test_check_sampler_removes_whole_subjects():
    case, subjects = make_case(2000), np.arange(2000) % 20
    assert check_sampler(GeneralBBQ(subjects=0.3), case.features, case.labels, 3, subjects=subjects) is None
    with pytest.raises(UnlearningError, match="breaks law 1"):
        check_sampler(SeededByHeadcount(5), case.features, case.labels, 3, subjects=subjects)
