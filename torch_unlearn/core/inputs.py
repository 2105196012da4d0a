"""Checks on the features and labels that a `CoreSetClassifier` is given."""

from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from torch_unlearn.core import limits
from torch_unlearn.core.fixed import OCTAVES
from torch_unlearn.core.ids import Id, dataset_ids, id_order
from torch_unlearn.core.labels import (
    MULTICLASS,
    MULTILABEL,
    OTHER_TARGETS,
    UNLABELLED,
    UNLABELLED_MARKS,
    count_classes,
    refuse_quantity,
)
from torch_unlearn.core.pool import Pool, as_tensor, check_finite, quantize_all
from torch_unlearn.core.subjects import check_subjects
from torch_unlearn.core.tables import Columns
from torch_unlearn.core.tracing import is_tracing
from torch_unlearn.errors import UnlearningError

SHORTEST, LONGEST = 2.0**-OCTAVES, 2.0**OCTAVES


def make_pool(
    features: Any,
    labels: Any,
    ids: Any,
    num_classes: int | None,
    device: torch.device,
    subjects: Any = None,
    task: str = MULTICLASS,
) -> tuple[Pool, int]:
    """The pool of an (n, d) tensor or array or of a table's columns, and the number of classes."""
    is_table = isinstance(features, Columns)
    features = features if is_table else _as_matrix(features)
    limits.check_count(len(features), "The number of examples")
    limits.check_examples(len(features))
    limits.check_features(features.shape[1])
    in_order = ids is None
    ids = dataset_ids(ids, len(features))
    labels = _as_array(labels, "labels")
    if num_classes is None and labels.ndim == 1 and labels.dtype.kind in "iuf":
        refuse_quantity(labels, labels.dtype.kind == "f")
    classes = num_classes or (labels.shape[1] if labels.ndim == 2 else 0)
    labels = check_labels(labels, ids, num_classes, task)
    subjects = None if subjects is None else check_subjects(subjects, ids)
    order = None if in_order else id_order(ids)
    if order is not None:
        ids, labels = [ids[position] for position in order], labels[torch.from_numpy(np.array(order))]
        subjects = subjects and [subjects[position] for position in order]
    rows = quantize_all(features, order, device, is_table)
    check_finite(rows, ids)
    pool = Pool(ids, labels.to(device), rows, device, subjects=subjects)
    return pool.labelled()[0], classes or len(count_classes(labels.numpy()))


def _as_matrix(features: Any) -> Any:
    if isinstance(features, Tensor):
        is_real = not features.is_complex() and features.layout == torch.strided
    else:
        features = _as_array(features, "features")
        is_real = features.dtype.kind in "biuf"
    if features.ndim != 2 or 0 in features.shape or not is_real:
        raise UnlearningError(
            f"The features must be a dense, non-empty (examples, features) matrix of real numbers, but have shape "
            f"{tuple(features.shape)} and type {features.dtype}. Flatten or embed each example first."
        )
    return features


def _as_array(values: Any, what: str) -> NDArray[Any]:
    if isinstance(values, Tensor):
        return (values.cpu().double() if values.is_floating_point() else values).numpy(force=True)
    try:
        return np.asarray(values)
    except ValueError as error:
        raise UnlearningError(f"The {what} differ in shape between examples. Give each the same shape.") from error


def check_labels(labels: Any, ids: list[Id], num_classes: int | None, task: str = MULTICLASS) -> Tensor:
    """Labels as int64 class numbers, with -1 for none, or for several labels an example, as rows of uint8 flags."""
    values = _as_array(labels, "labels")
    if task == MULTILABEL:
        return _check_flags(values, len(ids), num_classes)
    if values.ndim == 2 and values.shape[1] > 1 and len(values) == len(ids):
        if not (np.isin(values, (0, 1)).all() and (values.sum(1) == 1).all()):
            raise UnlearningError(f"The labels have shape {values.shape}, and are not one-hot. {OTHER_TARGETS}")
        values = values.argmax(1)
    if values.shape != (len(ids),):
        raise UnlearningError(f"Got labels of shape {values.shape} for {len(ids):,} examples. Pass one for each.")
    if values.dtype.kind not in "biuf" or not np.array_equal(values, np.floor(values)):
        raise UnlearningError(
            f"The labels must be whole class numbers, but are {values.dtype} values: {values[:3]}. "
            "Number the classes from 0, as numpy.unique(labels, return_inverse=True) does."
        )
    is_unlabelled = np.isin(values, UNLABELLED_MARKS)
    bad = np.flatnonzero(~is_unlabelled & ((values < 0) | (values >= (num_classes or np.inf))))
    if len(bad):
        allowed = f"0 to {num_classes - 1}" if num_classes else "from 0 up"
        raise UnlearningError(
            f"Label {values[bad[0]]} of id {ids[bad[0]]!r} is out of range: classes are numbered {allowed}. "
            f"Renumber the labels, or raise num_classes. {OTHER_TARGETS}"
        )
    limits.check_classes(int(min(values.max(initial=0).item(), 2**62)) + 1)
    return torch.from_numpy(np.where(is_unlabelled, UNLABELLED, values.astype(np.int64)))


def _check_flags(values: NDArray[Any], count: int, num_classes: int | None) -> Tensor:
    width = num_classes or (values.shape[1] if values.ndim == 2 else 0)
    if not width or values.shape != (count, width) or values.dtype.kind not in "biuf":
        raise UnlearningError(
            f'Got {values.dtype} labels of shape {values.shape}. With task="multilabel", pass a matrix of shape '
            f"({count}, {num_classes or 'classes'}) with a flag of 0 or 1 for each class."
        )
    if len(odd := values[(values != 0) & (values != 1)]):
        raise UnlearningError(f"The labels hold the value {odd[0]}, but a flag says yes or no. Give 0 or 1.")
    limits.check_classes(width)
    return torch.from_numpy(values.astype(np.uint8))


def measure(features: Any, width: int, device: torch.device) -> tuple[Tensor, Tensor]:
    """Float32 features to predict from, and their lengths, brought into the range that stored rows have."""
    if type(features) is not Tensor or features.dtype != torch.float32 or features.device != device:
        features = as_tensor(features).to(device, torch.float32)
    if not torch.jit.is_tracing() and features.shape[-1:] != (width,):
        raise UnlearningError(f"Expected {width} features an example, as at training, but got {tuple(features.shape)}.")
    if is_tracing():
        return _measure_without_branches(features)
    length = torch.linalg.vector_norm(features, 2, -1, True)
    if not length.numel():
        return features, length
    least, most = (bound.item() for bound in length.aminmax())
    if least >= SHORTEST and most <= LONGEST:
        return features, length
    if not features.isfinite().all():
        raise UnlearningError("The features hold NaN or infinity, so they have no prediction. Repair those examples.")
    true = torch.linalg.vector_norm(features, 2, -1, True, dtype=torch.float64)
    true = true.masked_fill(true == 0, 1)
    clipped = true.clamp(SHORTEST, LONGEST)
    return (features * (clipped / true)).float(), clipped.float()


def _measure_without_branches(features: Tensor) -> tuple[Tensor, Tensor]:
    """`measure` for a graph, in float32, which every runtime has. A graph cannot refuse, so NaN gives NaN."""
    peak = features.abs().amax(-1, keepdim=True)
    is_blank = peak == 0
    # With its largest value at 1, a row's squares can neither overflow nor vanish.
    scaled = features / peak.masked_fill(is_blank, 1)
    norm = (scaled * scaled).sum(-1, keepdim=True).sqrt().masked_fill(is_blank, 1)
    length = (norm * peak.masked_fill(is_blank, 1)).clamp(SHORTEST, LONGEST)
    return scaled * (length / norm), length
