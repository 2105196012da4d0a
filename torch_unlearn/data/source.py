"""A training set with a stable identity for each example."""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from torch_unlearn.core import limits
from torch_unlearn.core.ids import Id, dataset_ids, id_hashes, key, keys, mix
from torch_unlearn.core.subjects import check_subjects
from torch_unlearn.data.rows import Label, Rows, check_dataset, fingerprint, is_folder, unwrap
from torch_unlearn.data.seeding import SeededCalls
from torch_unlearn.errors import UnlearningError, some
from torch_unlearn.store.record import Manifest
from torch_unlearn.store.roster import DatasetIds

_READ_AT_ONCE = 64


def file_ids(dataset: Any) -> list[Id] | None:
    """Paths relative to the root, for a dataset that has them."""
    base, indices = unwrap(dataset)
    if not is_folder(base):
        return None
    return [os.path.relpath(base.samples[index][0], base.root).replace(os.sep, "/") for index in indices]


def default_name(dataset: Any) -> str:
    """A name that stays the same when examples are removed or the data is moved."""
    base, _ = unwrap(dataset)
    if is_folder(base):
        return Path(base.root).resolve().name
    named = getattr(base, "name", None) or getattr(getattr(base, "info", None), "dataset_name", None)
    return named if isinstance(named, str) else type(base).__name__


def _column(dataset: Any, values: Any, what: str) -> Any:
    """A string names a column of a Hugging Face dataset."""
    if not isinstance(values, str):
        return values
    if values not in getattr(dataset, "column_names", ()):
        raise UnlearningError(f"`{what}` is {values!r}, which is no column of the dataset. Pass one value an example.")
    return list(dataset[values])


class Source:
    def __init__(self, dataset: Any, ids: Any, subjects: Any, input_key: str | None, label_key: str | None) -> None:
        check_dataset(dataset, "training set")
        limits.check_examples(len(dataset))
        self.rows = Rows(dataset, input_key, label_key)
        given = file_ids(dataset) if ids is None else _column(dataset, ids, "ids")
        ids = dataset_ids(given, len(dataset))
        base, indices = unwrap(dataset)
        if subjects is None and is_folder(base) and getattr(base, "subjects", None) is not None:
            subjects = [base.subjects[index] for index in indices]
        if subjects is not None:
            subjects = check_subjects(_column(dataset, subjects, "subjects"), ids)
        self.dataset_ids = DatasetIds(ids, subjects, positional=given is None)
        self._seeded = SeededCalls(dataset)

    def examples(self, indices: Sequence[int], hashes: NDArray[np.uint64]) -> list[tuple[Any, Label]]:
        """Inputs and labels, each read under random state that depends on its id alone."""
        ids, rows = self.dataset_ids.ids, self.rows
        return self._seeded.map(lambda i: rows.split(rows.read(i, ids[i]), ids[i]), indices, mix(hashes, 0).tolist())

    def indices_of(self, ids: list[Id]) -> list[int]:
        if missing := [id_ for id_ in ids if key(id_) not in self.dataset_ids.indices]:
            raise _lost(missing, [], [])
        return [self.dataset_ids.indices[k] for k in keys(ids)]

    def check_core(self, manifest: Manifest) -> None:
        """Refuse to train on anything but the examples that were queried. It reads those and no others."""
        missing: list[Id] = []
        changed: list[Id] = []
        causes: list[str] = []
        hashes, expected = id_hashes(manifest.ids), manifest.fingerprints.numpy()

        def check(slots: range) -> None:
            found = self.examples(self.indices_of(manifest.ids[slots.start : slots.stop]), hashes[slots])
            pairs = zip(slots, found, strict=True)
            changed.extend(manifest.ids[s] for s, example in pairs if fingerprint(*example) != expected[s].tobytes())

        for start in range(0, len(manifest.ids), _READ_AT_ONCE):
            slots = range(start, min(start + _READ_AT_ONCE, len(manifest.ids)))
            try:
                check(slots)
            except UnlearningError:
                for slot in slots:
                    try:
                        check(range(slot, slot + 1))
                    except UnlearningError as error:
                        missing.append(manifest.ids[slot])
                        causes += [str(error)] if error.__cause__ else []
        if missing or changed:
            raise _lost(missing, changed, causes)


def _lost(missing: list[Id], changed: list[Id], causes: list[str]) -> UnlearningError:
    found = [f"{what}: {some(ids)}" for what, ids in (("missing", missing), ("changed", changed)) if ids]
    lost = missing + changed
    remedy = (
        f"or erase them too by adding them to the request: unlearn(ids={lost!r})"
        if len(lost) <= 100
        else "with their preprocessing, or take a new core from the data as it is now with reselect()"
    )
    return UnlearningError(
        f"The model cannot be trained on its core, as core examples are {'; '.join(found)}. "
        f"{' '.join(causes[:1])}\nNothing was changed: restore them, {remedy}."
    )
