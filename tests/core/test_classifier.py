"""Inputs, limits, prediction and saved state."""

import io
import subprocess
import sys
import tempfile

import numpy as np
import pytest
import torch
from torch import nn

from tests.core.cases import bits, every_sampler, make_case
from torch_unlearn import CoreSetClassifier, GeneralBBQ, KernelRidge, Ridge, Uniform, UnlearningError
from torch_unlearn.core import limits, pool

X, Y = make_case(8, 3).features, torch.arange(8) % 2


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"ids": [0, 1, 2, 3, 4, 5, 6, 6]}, "same id: 6"),
        ({"ids": [0, 1, 2, 3, 4, 5, 6, "6"]}, "same id: 6"),
        ({"ids": range(7)}, "7 ids for 8"),
        ({"ids": set(range(8))}, "no order"),
        ({"ids": np.arange(8.0)}, "ints or strings"),
        ({"features": X.index_fill(0, torch.tensor(5), torch.nan)}, "NaN or infinity: 5"),
        ({"features": X.index_fill(1, torch.tensor(1), -torch.inf)}, "NaN or infinity: 0, 1"),
        ({"features": X[:0], "labels": Y[:0]}, "non-empty"),
        ({"features": X[:, :0]}, "non-empty"),
        ({"features": X[:, :, None]}, "Flatten"),
        ({"features": iter(X)}, "matrix"),
        ({"features": X.to_sparse()}, "dense"),
        ({"features": X.to(torch.complex64)}, "real numbers"),
        ({"features": [[1.0], [1.0, 2.0]]}, "differ in shape"),
        ({"labels": Y + 1}, "Label 2 of id 1 is out of range"),
        ({"labels": Y - 1}, "-1, which means unlabelled"),
        ({"labels": Y / 2}, "whole class numbers"),
        ({"labels": Y / 0}, "whole class numbers"),
        ({"labels": ["cat"] * 8}, "whole class numbers"),
        ({"labels": Y[:7]}, "one for each"),
    ],
)
def test_bad_training_input_is_refused_by_its_cause(change, cause):
    classifier = CoreSetClassifier(num_classes=2)
    with pytest.raises(UnlearningError, match=cause):
        classifier.fit(**{"features": X, "labels": Y} | change)
    assert not classifier.state_dict()


@pytest.mark.parametrize("sampler", [GeneralBBQ, "bbq"])
def test_something_that_is_no_sampler_is_refused(sampler):
    with pytest.raises(UnlearningError, match="not a sampler"):
        CoreSetClassifier(sampler).fit(X, Y)


@pytest.mark.parametrize(
    "convert",
    [torch.Tensor.tolist, torch.Tensor.numpy, torch.Tensor.bfloat16, lambda t: t.numpy().astype(">f4"), nn.Parameter],
)
def test_the_container_of_the_input_does_not_matter(convert):
    features = X.bfloat16().float()
    expected, fitted = (CoreSetClassifier(Uniform(1.0)) for _ in range(2))
    expected.fit(features, Y)
    fitted.fit(convert(features), convert(Y.float()))
    assert bits(fitted) == bits(expected)
    assert torch.equal(fitted(convert(features)), expected(features))


def test_sizes_past_the_limits_are_refused_before_any_work():
    def huge(*shape):
        return np.broadcast_to(np.float32(1), shape)

    with pytest.raises(UnlearningError, match="examples, and the limit"):
        CoreSetClassifier().fit(huge(limits.MAX_EXAMPLES + 1, 2), Y)
    with pytest.raises(UnlearningError, match="features an example, and the limit"):
        CoreSetClassifier().fit(huge(8, limits.MAX_FEATURES + 1), Y)
    with pytest.raises(UnlearningError, match="classes, and the limit"):
        CoreSetClassifier().fit(X, Y * limits.MAX_CLASSES)
    with pytest.raises(UnlearningError, match="classes, and the limit"):
        CoreSetClassifier(num_classes=limits.MAX_CLASSES + 1)
    with pytest.raises(UnlearningError, match="core examples, and the limit"):
        Uniform(1.0).resolve(limits.MAX_CORE + 1)
    with pytest.raises(UnlearningError, match="KernelRidge, and the limit"):
        KernelRidge().fit(torch.ones(KernelRidge.max_core + 1, 1), Y, 2)


@every_sampler
def test_a_memory_mapped_input_and_a_scratch_pool_give_the_same_state(sampler, tmp_path, monkeypatch):
    case, scratch = make_case(names="string"), tmp_path / "scratch"
    expected = bits(case.fit(sampler))
    np.save(tmp_path / "features.npy", case.features.numpy())
    scratch.mkdir()
    opened, temporary_file = [], tempfile.TemporaryFile
    monkeypatch.setattr(pool, "IN_MEMORY_BYTES", 0)
    monkeypatch.setattr(tempfile, "TemporaryFile", lambda: opened.append(temporary_file(dir=scratch)) or opened[-1])
    mapped = np.load(tmp_path / "features.npy", mmap_mode="r")
    assert bits(CoreSetClassifier(sampler).fit(mapped, case.labels, case.ids)) == expected
    assert [file.closed for file in opened] == [True]
    assert not list(scratch.iterdir())


def test_a_lack_of_scratch_space_is_explained(tmp_path, monkeypatch):
    monkeypatch.setattr(pool, "IN_MEMORY_BYTES", 0)
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path / "absent"))
    with pytest.raises(UnlearningError, match="TMPDIR"):
        CoreSetClassifier().fit(X, Y)


@every_sampler
def test_prediction_takes_any_leading_shape_and_any_length(sampler):
    case = make_case()
    classifier = case.fit(sampler)
    scores = classifier(case.features)
    torch.testing.assert_close(classifier(case.features[0]), scores[0])
    torch.testing.assert_close(classifier(case.features.view(2, 60, 6)), scores.view(2, 60, 4))
    assert classifier(case.features[:0]).shape == (0, 4)
    assert classifier(case.features[:3] * torch.tensor([[0], [1e-35], [1e35]])).isfinite().all()
    with pytest.raises(UnlearningError, match="Expected 6 features"):
        classifier(X)
    with pytest.raises(UnlearningError, match="NaN"):
        classifier(case.features.log())


@every_sampler
def test_a_saved_state_loads_as_weights_only_and_goes_on_forgetting(sampler):
    case, file = make_case(names="mixed"), io.BytesIO()
    classifier = case.fit(sampler)
    classifier.unlearn(case.ids[:20])
    torch.save(nn.Sequential(classifier).state_dict(), file)
    state = torch.load(io.BytesIO(file.getvalue()), weights_only=True)
    untouched = {name: value.clone() for name, value in state.items()}
    loaded = CoreSetClassifier()
    nn.Sequential(loaded).load_state_dict(state)
    assert bits(loaded) == bits(classifier)
    assert loaded.unlearn(case.ids[20:50]) == classifier.unlearn(case.ids[20:50])
    assert bits(loaded) == bits(classifier)
    assert torch.equal(loaded.predict_proba(case.features), classifier.predict_proba(case.features))
    assert all(torch.equal(state[name], value) for name, value in untouched.items())


@pytest.mark.parametrize(
    ("saved", "built"), [(None, KernelRidge()), (KernelRidge(), Ridge()), (KernelRidge(), KernelRidge(penalty=5.0))]
)
def test_a_state_of_another_head_is_refused(saved, built):
    state = make_case().fit(GeneralBBQ(oracle=saved)).state_dict()
    with pytest.raises(UnlearningError, match="head differs"):
        CoreSetClassifier(GeneralBBQ(oracle=built)).load_state_dict(state)


def test_a_state_with_other_classes_or_missing_parts_is_refused():
    state = make_case().fit(GeneralBBQ()).state_dict()
    with pytest.raises(UnlearningError, match="4 classes"):
        CoreSetClassifier(num_classes=3).load_state_dict(state)
    del state["gram"]
    with pytest.raises(RuntimeError, match=r"Missing key.*gram"):
        CoreSetClassifier().load_state_dict(state)


def test_an_export_predicts_but_cannot_forget():
    case, served = make_case(), CoreSetClassifier()
    classifier = case.fit(GeneralBBQ())
    served.load_state_dict(classifier.serving_state())
    assert torch.equal(served.predict_proba(case.features), classifier.predict_proba(case.features))
    with pytest.raises(UnlearningError, match="export"):
        served.unlearn(0)
    with pytest.raises(UnlearningError, match="no weights to export"):
        case.fit(GeneralBBQ(oracle=KernelRidge())).serving_state()


@every_sampler
def test_casts_autocast_and_inference_mode_leave_the_state_alone(sampler):
    case = make_case()
    plain = case.fit(sampler)
    with torch.inference_mode(), torch.autocast("cpu"):
        shielded = case.fit(sampler).half()
        shielded.unlearn(case.ids[:30])
        bits(shielded)
    shielded.unlearn(case.ids[30:60])
    plain.unlearn(case.ids[:60])
    assert bits(shielded) == bits(plain)


def test_a_move_in_inference_mode_leaves_tensors_that_can_be_downdated():
    classifier = make_case().fit(GeneralBBQ())
    with torch.inference_mode():
        classifier.to("meta")
    assert classifier.core.rows.is_meta and not classifier.core.rows.is_inference()


def test_the_classifier_does_not_import_lightning():
    code = "import sys; from torch_unlearn import CoreSetClassifier; print(*sys.modules)"
    modules = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout.split()
    assert "torch" in modules
    assert not {"lightning", "torchvision", "torchmetrics"} & set(modules)
