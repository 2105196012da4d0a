"""The five laws on a core that was selected by person, for requests by person and by example."""

import logging
import tempfile

import numpy as np
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from tests import helpers as h
from torch_unlearn import GeneralBBQ, LinearProbe, Uniform, UnlearningError
from torch_unlearn.core.fixed import quantize

law = settings(derandomize=True, database=None, max_examples=4, deadline=None, suppress_health_check=list(HealthCheck))
by = pytest.mark.parametrize("by", ["subjects", "ids"])
seeds, picks = st.integers(0, 99), st.lists(st.integers(0, 999), min_size=1, max_size=4)


class Crowd:
    """120 examples of about 25 people, a few of whom own most."""

    def __init__(self, seed):
        self.rows, self.ids = h.vectors(seed=seed), h.names()
        shares = 1 / np.arange(1, 31)
        numbers = np.random.default_rng(seed).choice(30, 120, p=shares / shares.sum())
        self.subjects = [f"person-{number:02}" for number in numbers]
        self.sampler = GeneralBBQ(32, seed, subjects=8)

    def fit(self, kept=range(120), kind=LinearProbe, root=None, rows=None, sampler=None):
        names = {by: [getattr(self, by)[index] for index in kept] for by in ("ids", "subjects")}
        options = {"sampler": sampler or self.sampler}
        return h.fit(kind(), rows or [self.rows[i] for i in kept], root or tempfile.mkdtemp(), options=options, **names)

    def request(self, data, by, picks):
        """Names to erase, the first of which is in the core, and the indices that they stand for."""
        core = data.queried_indices
        indices = [core[picks[0] % len(core)], *(pick % 120 for pick in picks[1:])]
        names = [getattr(self, by)[index] for index in indices]
        return {by: names}, {index for index, name in enumerate(getattr(self, by)) if name in names}


@by
@law
@given(seeds, st.floats(0.2, 1))
def test_law_1_unused_people_and_examples_change_nothing(by, seed, share):
    crowd = Crowd(seed)
    _, model, data = crowd.fit()
    names, random = getattr(crowd, by), np.random.default_rng(seed)
    unused = sorted(set(names) - {names[index] for index in data.queried_indices})
    gone = set(random.permutation(unused)[: round(share * len(unused))])
    _, again, less = crowd.fit([index for index in reversed(range(120)) if names[index] not in gone])
    assert gone and h.same(model, again) and h.same(data, less)


@pytest.mark.parametrize(("kind", "by"), [(LinearProbe, "subjects"), (LinearProbe, "ids"), (h.Net, "subjects")])
@law
@given(seeds, st.lists(picks, min_size=1, max_size=2))
def test_law_2_forgetting_equals_never_training(kind, by, seed, requests):
    crowd = Crowd(seed)
    trainer, model, data = crowd.fit(kind=kind)
    core = set(data.queried_indices)
    for picks in requests:
        request, erased = crowd.request(data, by, picks[:3])
        assert set(data.unlearn(**request).removed) == {crowd.ids[index] for index in core & erased}
        core -= erased
    _, fresh, fresh_data = crowd.fit(sorted(core), kind)
    assert h.same(model, fresh) and h.same(data, fresh_data)
    assert h.same(h.weights(trainer.checkpoint_callback.best_model_path), fresh)
    assert sorted(data.queried_subjects) == sorted({crowd.subjects[index] for index in core})


@by
@law
@given(seeds, picks)
def test_law_3_nothing_is_left(by, seed, picks):
    crowd, root = Crowd(seed), tempfile.mkdtemp()
    _, model, data = crowd.fit(root=root)
    request, erased = crowd.request(data, by, picks)
    data.unlearn(**request)
    left = h.reachable(model.head, model.record, data.state_dict()) + b"".join(h.contents(root).values())
    core, rows = set(data.queried_indices), quantize(crowd.rows.tensors[0]).numpy()
    assert not core & erased
    assert {index for index in range(120) if rows[index].tobytes() in left} == core
    assert {index for index in range(120) if crowd.ids[index].encode() in left} == core
    assert {name for name in crowd.subjects if name.encode() in left} == set(data.queried_subjects)


@by
@law
@given(seeds, picks)
def test_law_4_nobody_comes_back(by, seed, picks):
    crowd, root = Crowd(seed), tempfile.mkdtemp()
    _, _, data = crowd.fit(root=root)
    request, erased = crowd.request(data, by, picks)
    data.unlearn(**request)
    data.reselect()
    assert not erased & set(data.queried_indices)
    # The same photos, uploaded again under other names.
    crowd.ids, crowd.subjects = ([f"new-{name}" for name in names] for names in (crowd.ids, crowd.subjects))
    assert set(crowd.fit(root=root, sampler=Uniform(120))[2].queried_indices) == set(range(120)) - erased


@by
@law
@given(seeds, picks, st.sampled_from([lambda name: None, lambda name: 2.5, lambda name: True]))
def test_law_5_a_refusal_changes_nothing(by, seed, picks, spoil):
    crowd, root = Crowd(seed), tempfile.mkdtemp()
    _, model, data = crowd.fit(root=root)
    names = crowd.request(data, by, picks)[0][by]
    before = h.copy_state(model), h.contents(root), data.queried_subjects
    with pytest.raises(UnlearningError, match="Nothing was changed"):
        data.unlearn(**{by: [*names[1:], spoil(names[0])]})
    assert h.same(before[0], model) and before[1:] == (h.contents(root), data.queried_subjects)


@pytest.mark.parametrize("sampler", [GeneralBBQ, Uniform])
def test_a_fit_says_what_share_of_the_people_it_holds(sampler, caplog, monkeypatch):
    log = logging.getLogger("lightning.pytorch.torch_unlearn")
    monkeypatch.setattr(log, "handlers", [caplog.handler])
    owners = [f"person{index // 4}" for index in range(120)]
    with caplog.at_level(logging.INFO, log.name):
        _, _, data = h.fit(subjects=owners, options={"sampler": sampler(18, subjects=0.2)})
    assert len(data.queried_subjects) == 6 and set(data.queried_subjects) == {owners[i] for i in data.queried_indices}
    assert "18 of 120 examples (15.0%), from 6 of 30 subjects (20.0%)" in caplog.text


def test_people_cannot_be_asked_of_data_without_subjects():
    rows = h.Watched(h.vectors())
    with pytest.raises(UnlearningError, match="`subjects`"):
        h.fit(dataset=rows, options={"sampler": GeneralBBQ(24, subjects=0.2)})
    assert not rows.reads
    _, _, data = h.fit()
    for ask in (lambda: data.queried_subjects, lambda: data.unlearn(subjects="ann")):
        with pytest.raises(UnlearningError, match="no `subjects`"):
            ask()
