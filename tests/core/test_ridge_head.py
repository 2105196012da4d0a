import pytest
import torch

from tests.core.cases import make_case
from torch_unlearn import GeneralBBQ, UnlearningError

CASE = make_case()


@pytest.mark.parametrize("scale", [1.0, 0.0, 1e-30, 1e30])
def test_one_row_scores_as_it_does_in_a_batch(scale):
    classifier, features = CASE.fit(GeneralBBQ(0.5)), CASE.features * scale
    torch.testing.assert_close(torch.cat([classifier(row[None]) for row in features]), classifier(features))


def test_one_bad_row_is_refused():
    classifier = CASE.fit(GeneralBBQ(0.5))
    for row, cause in ((CASE.features[:1] / 0, "NaN or infinity"), (CASE.features[:1, 1:], "Expected 6 features")):
        with pytest.raises(UnlearningError, match=cause):
            classifier(row)


def test_one_row_has_a_gradient():
    classifier, rows = CASE.fit(GeneralBBQ(0.5)), CASE.features[:2].clone().requires_grad_()
    alone, together = (torch.autograd.grad(classifier(part)[0, 0], rows)[0] for part in (rows[:1], rows))
    assert alone.any()
    torch.testing.assert_close(alone, together)


@pytest.mark.filterwarnings("ignore")
def test_a_trace_of_one_row_serves_other_rows():
    classifier = CASE.fit(GeneralBBQ(0.5))
    expected = classifier(CASE.features[1:2])
    torch.testing.assert_close(
        torch.jit.trace(lambda row: classifier(row), CASE.features[:1])(CASE.features[1:2]), expected
    )
