"""One pool of a core's examples and new ones."""

import numpy as np
import torch

from torch_unlearn.core import fixed
from torch_unlearn.core.ids import Id, id_order, keys
from torch_unlearn.core.pool import Pool, allocate
from torch_unlearn.core.samplers.subject_stages import Index
from torch_unlearn.core.stored import StoredCore
from torch_unlearn.core.subjects import check_subjects
from torch_unlearn.errors import UnlearningError, some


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
