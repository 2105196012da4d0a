"""The pool of the features and labels that a `CoreSetClassifier` is given, alone or joined to a stored core."""

from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from torch_unlearn.core import fixed, limits
from torch_unlearn.core.fixed import OCTAVES
from torch_unlearn.core.ids import Id, dataset_ids, id_order, keys
from torch_unlearn.core.labels import (
    MULTICLASS,
    MULTILABEL,
    OTHER_TARGETS,
    UNLABELLED,
    UNLABELLED_MARKS,
    count_classes,
    refuse_quantity,
)
from torch_unlearn.core.modes import is_tracing
from torch_unlearn.core.pool import Index, Pool, allocate, as_tensor, check_finite, quantize_all
from torch_unlearn.core.stored import StoredCore
from torch_unlearn.core.subjects import check_subjects
from torch_unlearn.core.tables import Columns
from torch_unlearn.errors import UnlearningError, some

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


def pool_of(core: StoredCore) -> Pool:
    """The surviving examples of a stored core."""
    rows, labels = core.survivors()
    subjects = None if core.subjects is None else list(core.subjects.of_id.values())
    return Pool(core.ids, labels, rows, rows.device, subjects=subjects)


def check_alike(stored: list[Id] | None, new: list[Id] | None) -> None:
    """Refuse a core in which only some examples have subjects, as a person's request would miss the others."""
    if (stored is None) != (new is None):
        has, remedy = ("has none", "Leave out `subjects`") if stored is None else ("has them", "Pass `subjects`")
        raise UnlearningError(
            f"The new examples have {'no ' * (new is None)}subjects and the core {has}, so a person's request would "
            f"miss some examples. Nothing was changed. {remedy}."
        )


def other_content(ids: list[Id]) -> UnlearningError:
    return UnlearningError(
        f"The ids {some(ids)} are in the core already, with another content, label or subject. A request could not "
        "tell the two apart. Nothing was changed: give the new examples ids of their own, or leave them out."
    )


def nothing_new() -> UnlearningError:
    return UnlearningError("Each of these examples is in the core already, was erased or has no label. Pass new ones.")


def without_stored(core: Pool, new: Pool) -> Pool:
    """The examples of `new` that are not in the core. One that has a core example's id must be that example."""
    check_alike(core.subjects, new.subjects)
    _check_widths(core, new)
    place_of = {k: place for place, k in enumerate(keys(core.ids))}
    shared = {place: place_of[k] for place, k in enumerate(keys(new.ids)) if k in place_of}
    if not shared:
        return new
    ours, theirs = new.part(np.array(list(shared))), core.part(np.array(list(shared.values())))
    differs = (
        (ours.rows != theirs.rows).any(1).cpu() | (ours.labels != theirs.labels).reshape(len(ours), -1).any(1).cpu()
    ).numpy()
    if ours.subjects is not None and theirs.subjects is not None:
        differs |= np.array([a != b for a, b in zip(keys(ours.subjects), keys(theirs.subjects), strict=True)])
    if differs.any():
        raise other_content([ours.ids[place] for place in np.flatnonzero(differs)])
    if len(shared) == len(new):
        raise nothing_new()
    return new.part(np.setdiff1d(np.arange(len(new)), list(shared)))


def join(core: Pool, new: Pool) -> tuple[Pool, Index]:
    """The pool of two whole pools that share no id, and where their examples stand in it, the core's first."""
    _check_widths(core, new)
    ids = core.ids + new.ids
    order = id_order(ids)
    places = np.argsort(order)
    rows = allocate(len(ids), new.rows.shape[1] - fixed.EXTRA, new.device)
    for part, own in zip((core, new), np.split(places, [len(core)]), strict=True):
        rows[torch.from_numpy(own)] = part.rows.to(rows.device)
    labels = torch.cat([core.labels.to(new.device), new.labels])[torch.from_numpy(np.array(order))]
    subjects = None
    if core.subjects is not None and new.subjects is not None:
        owners = check_subjects(core.subjects + new.subjects, ids)
        subjects = [owners[place] for place in order]
    return Pool([ids[place] for place in order], labels, rows, new.device, subjects=subjects), places


def _check_widths(core: Pool, new: Pool) -> None:
    stored, given = (pool.rows.shape[1] - fixed.EXTRA for pool in (core, new))
    if len(core) and (fixed.are_whole(core.rows), core.labels.shape[1:]) != (
        fixed.are_whole(new.rows),
        new.labels.shape[1:],
    ):
        raise UnlearningError(
            "The new examples come in another form than the core's. Nothing was changed: pass a DataFrame if and only "
            "if the first ones were one, and as many labels an example as they had."
        )
    if stored != given:
        raise UnlearningError(
            f"The new examples have {given:,} features and the core's have {stored:,}. Nothing was changed: prepare "
            "and encode them as the first ones were."
        )
