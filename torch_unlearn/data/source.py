"""A training, validation or test set, with a stable identity for each example."""

import itertools
import os
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from torch_unlearn.core import limits
from torch_unlearn.core.ids import Id, dataset_ids, id_hashes, key, keys, mix
from torch_unlearn.core.subjects import check_subjects
from torch_unlearn.data.digests import digests, file_content, tapped
from torch_unlearn.data.rows import Label, Rows, check_dataset, is_folder, unwrap
from torch_unlearn.data.seeding import SeededCalls
from torch_unlearn.errors import LostExamplesError, UnlearningError, some
from torch_unlearn.requests.datasets import DatasetIds, Identities
from torch_unlearn.store.record import DIGEST_SIZE, Manifest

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


def _by_subject(subjects: list[Id]) -> list[Id]:
    """Each example's subject and its position among theirs, which stays the same when other people are deleted."""
    positions: dict[Id, Iterator[int]] = defaultdict(itertools.count)
    return [f"{subject}/{next(positions[subject])}" for subject in keys(subjects)]


class Source:
    """A dataset with its ids and subjects.

    Args:
        split: "val" or "test" for a held-out set. Its default ids are like "val/3" or, with subjects, "val/ann/0".
        train: The training set, for a held-out one.
    """

    def __init__(
        self,
        dataset: Any,
        ids: Any,
        subjects: Any,
        row_keys: tuple[str | None, str | None],
        split: str = "",
        train: "Source | None" = None,
    ) -> None:
        check_dataset(dataset, {"": "training set", "val": "validation set", "test": "test set"}[split])
        limits.check_examples(len(dataset))
        self.rows = Rows(dataset, *row_keys)
        self._base, self._base_indices = unwrap(dataset)
        self._seeded = SeededCalls(dataset)
        self._given_subjects = subjects

        given = file_ids(dataset) if ids is None else _column(dataset, ids, f"{split}_ids".lstrip("_"))
        own_ids = dataset_ids(given, len(dataset))
        if subjects is None:
            subjects = self._default_subjects(None if given is None else own_ids, train)
        if subjects is not None:
            subjects = check_subjects(_column(dataset, subjects, f"{split}_subjects".lstrip("_")), own_ids, ids)
        if train is not None and ids is None and not self._shares_root(train):
            places = _by_subject(subjects) if given is None and subjects is not None else own_ids
            own_ids = [f"{split}/{place}" for place in places]
        self.dataset_ids = DatasetIds(own_ids, subjects, positional=given is None and train is None)
        if train is not None and ids is not None:
            self._refuse_shared_ids(train, split)

    def _default_subjects(self, ids: list[Id] | None, train: "Source | None") -> Any:
        """A folder's own subjects, or the training set's column or mapping where that covers this set too."""
        if is_folder(self._base) and getattr(self._base, "subjects", None) is not None:
            return [self._base.subjects[index] for index in self._base_indices]
        given = None if train is None else train._given_subjects
        if isinstance(given, str) and given in getattr(self.rows.dataset, "column_names", ()):
            return given
        if isinstance(given, Mapping) and ids is not None and set(keys(ids)) <= set(map(key, given)):
            return given
        return None

    def _shares_root(self, train: "Source") -> bool:
        bases = self._base, train._base
        return all(map(is_folder, bases)) and len({Path(base.root).resolve() for base in bases}) == 1

    def _refuse_shared_ids(self, train: "Source", split: str) -> None:
        shared = [k for k in self.dataset_ids.indices if k in train.dataset_ids.indices][:3]
        ours, theirs = (source.identify(source.indices_of(shared)).contents for source in (self, train))
        if not np.array_equal(ours, theirs):
            raise UnlearningError(
                f"`{split}_ids` has {some(shared)}, which mean other examples in the training set. A request could "
                "not tell them apart: give each example its own id."
            )

    def read(self, indices: Sequence[int]) -> tuple[list[Any], Identities]:
        """The inputs of some examples, and their identities. Each is read under a seed from its id alone."""
        seeds = mix(id_hashes([self.dataset_ids.ids[index] for index in indices]), 0).tolist()
        with tapped(self._base) as tap:

            def read_one(index: int) -> tuple[Any, Label, bytes | None]:
                tap.content, id_ = None, self.dataset_ids.ids[index]
                inputs, label = self.rows.split(self.rows.read(index, id_), id_)
                return inputs, label, self._file_content(index) or tap.content

            examples = self._seeded.map(read_one, indices, seeds)
            pairs = [digests(inputs, label) for inputs, label, _ in examples]
            contents = [known or content for (_, _, known), (content, _) in zip(examples, pairs, strict=True)]
            if self._seeded.uses_randomness and any(known is None for _, _, known in examples):
                # A content must not depend on the id, so it is taken under one seed for all.
                again = self._seeded.map(read_one, indices, [0] * len(indices))
                contents = [known or digests(inputs)[0] for inputs, _, known in again]
        labels = np.array([label for _, label, _ in examples], dtype=object)
        identities = Identities(_table(contents), _table([fingerprint for _, fingerprint in pairs]), labels)
        return [inputs for inputs, _, _ in examples], identities

    def _file_content(self, index: int) -> bytes | None:
        return file_content(self._base.samples[self._base_indices[index]][0]) if is_folder(self._base) else None

    def identify(self, indices: Sequence[int], decode: bool = False) -> Identities:
        """Read some examples, passing over any that cannot be read. Image files get fingerprints only with `decode`."""
        found = Identities.blank(len(indices))
        if self.rows.folder_classes is not None and not decode:
            for place, index in enumerate(indices):
                found.contents[place] = _table([self._file_content(index) or bytes(DIGEST_SIZE)])[0]
                found.labels[place] = self.rows.folder_classes[self._base.samples[self._base_indices[index]][1]]
            return found
        waiting = [range(len(indices))[start:][:_READ_AT_ONCE] for start in range(0, len(indices), _READ_AT_ONCE)]
        while waiting:
            places = waiting.pop(0)
            try:
                found.put(places, self.read([indices[place] for place in places])[1])
            except UnlearningError:
                waiting += [range(place, place + 1) for place in places if len(places) > 1]
        return found

    def indices_of(self, ids: list[Id]) -> list[int]:
        if missing := [id_ for id_ in ids if key(id_) not in self.dataset_ids.indices]:
            raise _lost(missing, [], [])
        return [self.dataset_ids.indices[k] for k in keys(ids)]

    def lost_examples(self, manifest: Manifest) -> tuple[list[Id], list[Id]]:
        """The ids of a core's examples that are missing, and of those that have changed. It reads no others."""
        known = self.dataset_ids.indices
        places = [place for place, k in enumerate(keys(manifest.ids)) if k in known]
        found = Identities.blank(len(manifest.ids))
        found.put(places, self.identify([known[key(manifest.ids[place])] for place in places], decode=True))
        is_read, differs = found.fingerprints.any(1), (found.fingerprints != manifest.fingerprints).any(1)
        missing, changed = ([manifest.ids[p] for p in np.flatnonzero(m)] for m in (~is_read, is_read & differs))
        return missing, changed

    def check_core(self, manifest: Manifest) -> None:
        """Refuse to train on anything but the examples that were queried."""
        known, (missing, changed) = self.dataset_ids.indices, self.lost_examples(manifest)
        if missing or changed:
            raise _lost(missing, changed, self._causes([known[k] for k in keys(missing) if k in known][:1]))

    def _causes(self, unreadable: list[int]) -> list[str]:
        try:
            self.read(unreadable)
        except UnlearningError as error:
            return [str(error)]
        return []


def _table(digests: list[bytes]) -> np.ndarray:
    return np.frombuffer(b"".join(digests), np.uint8).reshape(-1, DIGEST_SIZE)


def _lost(missing: list[Id], changed: list[Id], causes: list[str]) -> UnlearningError:
    found = [f"{what}: {some(ids)}" for what, ids in (("missing", missing), ("changed", changed)) if ids]
    lost = missing + changed
    erase = f"unlearn(ids={lost!r})" if len(lost) <= 100 else "`torch-unlearn core CKPT --lost` lists them for `forget`"
    return LostExamplesError(
        f"The model cannot be trained on its core, as core examples are {'; '.join(found)}. "
        f"{' '.join(causes[:1])}\nRestore them, with their preprocessing, or erase them too: {erase}. "
        "Or take a new core from the data as it is now, with reselect(drop_missing=True)."
    )
