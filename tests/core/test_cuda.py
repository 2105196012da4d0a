import pytest
import torch

from tests.core.cases import bits, every_sampler, make_case
from torch_unlearn import CoreSetClassifier, GeneralBBQ, KernelRidge, Uniform

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")


@every_sampler
def test_laws_1_and_2_hold_on_the_gpu(sampler):
    case = make_case(600, 20)
    case.features = case.features.cuda()
    classifier = case.fit(sampler)
    assert classifier.core.rows.is_cuda and classifier(case.features).is_cuda
    assert bits(case.fit(sampler, {*classifier.queried_ids, *case.ids[::2]})) == bits(classifier)
    classifier.unlearn(case.ids[::3])
    assert bits(case.fit(sampler, set(classifier.queried_ids))) == bits(classifier)


@pytest.mark.parametrize(
    "sampler", [GeneralBBQ(90, subjects=9), GeneralBBQ(90, oracle=KernelRidge(), subjects=9), Uniform(90, subjects=9)]
)
def test_laws_1_and_2_hold_by_subject_on_the_gpu(sampler):
    case = make_case(600, 20)

    def fit(ids):
        return CoreSetClassifier(sampler, 4).fit(
            case.features[ids].cuda(), case.labels[ids], ids, [i % 40 for i in ids]
        )

    classifier = fit(case.ids)
    assert bits(fit(list({*classifier.queried_ids, *case.ids[::2]}))) == bits(classifier)
    classifier.unlearn(subjects=classifier.queried_subjects[:3])
    assert bits(fit(classifier.queried_ids)) == bits(classifier)


def test_a_state_from_the_gpu_is_forgotten_from_on_the_cpu():
    case, loaded = make_case(600, 20), CoreSetClassifier()
    on_gpu = CoreSetClassifier(Uniform(100)).fit(case.features.cuda(), case.labels)
    loaded.load_state_dict(on_gpu.state_dict())
    loaded.unlearn(case.ids[::3])
    on_gpu.unlearn(case.ids[::3])
    assert all(bits(loaded)[name] == bits(on_gpu)[name] for name in ("rows", "labels", "ids", "gram", "sums"))
    torch.testing.assert_close(loaded(case.features), on_gpu(case.features).cpu(), atol=1e-3, rtol=0)
