"""Laws 1, 2, 3 and 5 for several labels and for tables."""

import copy
from dataclasses import dataclass

import numpy as np
import pandas as pd
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.core.cases import bits, buffers, seeded, some_of
from torch_unlearn import (
    CoreSetClassifier,
    GeneralBBQ,
    KernelRidge,
    RandomFeatures,
    Uniform,
    UnlearningError,
    check_sampler,
)
from torch_unlearn.core import fixed
from torch_unlearn.core.samplers import rankers

SETTINGS = {
    "ridge": (GeneralBBQ(24), None),
    "random features": (GeneralBBQ(24), RandomFeatures(16)),
    "kernel": (Uniform(24), KernelRidge()),
    "by subject": (GeneralBBQ(24, subjects=6), None),
}
few = settings(seeded, max_examples=8)
every_kind = pytest.mark.parametrize("kind", ["multilabel", "table", "multilabel table"])
every_setting = pytest.mark.parametrize("setting", SETTINGS)
seeds, shares = st.integers(0, 2**16), st.sampled_from((0.5, 1.0, 0.1, 0.9))


@dataclass
class Case:
    kind: str
    seed: int
    count: int = 90

    def __post_init__(self):
        self.random = random = np.random.default_rng(self.seed)
        values = random.standard_normal((self.count, 5))
        self.task = "multilabel" if "multilabel" in self.kind else "multiclass"
        self.labels = values[:, :4] > [0, 1, 2, 9] if self.task == "multilabel" else values[:, :4].argmax(1)
        self.features = self.values = (values * [1, 1e4, 1e-3, 1, 1] + [0, 0, 0, 2000, 0]).astype(np.float32)
        if "table" in self.kind:
            self.features = pd.DataFrame(self.values, columns=list("abcde"))
            self.features["town"] = pd.Series(random.choice(["Ely", "Rye", None], self.count), dtype="category")
            self.features.loc[::7, "e"] = np.nan

    def fit(self, setting, kept=None):
        ids = self.random.permutation(self.count if kept is None else list(kept))
        rows = self.features.iloc[ids] if "table" in self.kind else self.features[ids]
        sampler, head = SETTINGS[setting]
        return CoreSetClassifier(sampler, 4, head=head, task=self.task).fit(rows, self.labels[ids], ids, ids % 15)


@every_kind
@every_setting
@few
@given(seed=seeds, share=shares)
def test_laws_1_and_2(kind, setting, seed, share):
    case = Case(kind, seed)
    whole, everyone = case.fit(setting), list(range(case.count))
    erased = some_of(everyone, share, case.random)
    assert bits(case.fit(setting, set(everyone) - set(erased) | set(whole.queried_ids))) == bits(whole)

    piecemeal = copy.deepcopy(whole)
    whole.unlearn(erased)
    for batch in np.array_split(case.random.permutation(erased), 2):
        piecemeal.unlearn(batch)
        assert piecemeal.predict_proba(case.features).isfinite().all()
    assert bits(piecemeal) == bits(whole)
    if whole.queried_ids:
        fresh = case.fit(setting, whole.queried_ids)
        assert bits(fresh) == bits(whole)
        assert torch.equal(fresh.predict_proba(case.features), piecemeal.predict_proba(case.features))


@every_kind
@every_setting
def test_law_3_nothing_is_left(kind, setting):
    case = Case(kind, 0)
    classifier = case.fit(setting)
    classifier.predict_proba(case.features)
    derived = [bits(classifier)[name][2] for name in ("weight", "column_mean") if name in bits(classifier)]
    classifier.unlearn(classifier.queried_ids[:5])
    held = b"|".join(buffers(classifier))
    rows = case.values[:, :4] if "table" in kind else fixed.quantize(torch.tensor(case.values)).numpy()
    assert [id_ for id_, row in enumerate(rows) if row.tobytes() in held] == classifier.queried_ids
    assert not any(old in held for old in derived)
    classifier.unlearn(classifier.queried_ids)
    assert not any(map(any, buffers(classifier.core)))


@every_kind
@every_setting
def test_law_5_a_refusal_changes_nothing_and_a_state_loads_without_settings(kind, setting):
    case = Case(kind, 1)
    classifier, loaded = case.fit(setting), CoreSetClassifier()
    before = bits(classifier)
    with pytest.raises(UnlearningError, match="Nothing was"):
        classifier.unlearn([classifier.queried_ids[0], 1.5])
    assert bits(classifier) == before
    loaded.load_state_dict(classifier.state_dict())
    for one in (classifier, loaded):
        assert one.unlearn(one.queried_ids[:3]).retrained
    assert bits(loaded) == bits(classifier) != before
    if setting != "kernel":
        served = CoreSetClassifier()
        served.load_state_dict(classifier.serving_state())
        assert torch.equal(served.predict_proba(case.features), classifier.predict_proba(case.features))


def test_a_core_of_several_labels_sizes_itself_by_its_own_counts(monkeypatch):
    monkeypatch.setattr(rankers, "ENOUGH_EXAMPLES", 200)
    case = Case("multilabel", 0, 3000)
    whole = CoreSetClassifier(task="multilabel").fit(case.features, case.labels)
    core = whole.queried_ids
    assert 200 <= np.median(case.labels[core, :3].sum(0)) < 260 and len(core) < 1500
    kept = sorted({*core, *range(0, 3000, 2)})
    assert bits(CoreSetClassifier(task="multilabel").fit(case.features[kept], case.labels[kept], kept)) == bits(whole)


def test_the_core_favours_rare_labels():
    case = Case("multilabel", 0, 3000)
    check_sampler(GeneralBBQ(300), case.features, case.labels, trials=4)
    core = CoreSetClassifier(GeneralBBQ(300), task="multilabel").fit(case.features, case.labels).queried_ids
    assert case.labels[core, 2].mean() > 2 * case.labels[:, 2].mean()
