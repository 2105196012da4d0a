"""A training, validation or test set, with a stable identity for each example."""

import itertools
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import cached_property, partial
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
import torch
from torch.utils.data import DataLoader, Dataset, TensorDataset

from torch_unlearn.core import limits
from torch_unlearn.core.ids import Id, dataset_ids, id_hashes, key, keys, mix
from torch_unlearn.core.subjects import check_subjects
from torch_unlearn.core.tables import is_frame
from torch_unlearn.data.classes import Label
from torch_unlearn.data.digests import (
    ONE_EXAMPLE_A_ROW,
    TRANSFORMS,
    digests,
    file_content,
    file_fingerprint,
    per_example_attributes,
    reads_others,
    several_inputs,
    tapped,
    transforms_of,
)
from torch_unlearn.data.folders import is_folder, leaf_places, leaves, wrapped
from torch_unlearn.data.frames import (
    Frame,
    as_stored,
    is_hugging_face,
    stored_column,
    stored_input,
    stored_numbers,
    with_dict_rows,
)
from torch_unlearn.data.keys import Key
from torch_unlearn.data.preparation import Alone, Preparation
from torch_unlearn.data.rows import Rows, check_dataset, naming, read_photos, unwrap
from torch_unlearn.data.seeding import SeededCalls
from torch_unlearn.errors import LostExamplesError, UnlearningError, some
from torch_unlearn.files.record import DIGEST_SIZE, FORMAT, Examples, Manifest
from torch_unlearn.requests.protocols import DatasetIds, Identities

_READ_AT_ONCE, _ROWS_TRIED = 64, 16


def default_name(dataset: Any) -> str:
    """A name that stays the same when examples are removed or the data is moved."""
    if is_frame(dataset):
        return type(dataset).__name__
    base, _ = unwrap(dataset)
    if is_folder(base):
        return Path(base.root).resolve().name
    named = getattr(base, "name", None) or getattr(getattr(base, "info", None), "dataset_name", None)
    return named if isinstance(named, str) else type(base).__name__


def _column(dataset: Any, values: Any, what: str) -> Any:
    """A string names a column of a DataFrame or a Hugging Face dataset."""
    if not isinstance(values, str):
        return values
    base, indices = unwrap(dataset)
    if values not in getattr(base, "column_names", ()):
        raise UnlearningError(f"`{what}` is {values!r}, which is no column of the dataset. Pass one value an example.")
    if is_hugging_face(base):
        column = stored_column(base, values)
    else:
        column = base.frame[values].tolist() if isinstance(base, Frame) else list(base[values])
    return column if base is dataset else [column[index] for index in indices]


def _as_dataset(dataset: Any, row_keys: tuple[Key, Key], names: tuple[Any, Any], train: "Source | None") -> Any:
    """A dataset whose rows are tuples or dicts. A held-out table is read by the training table's columns."""
    if not is_frame(dataset):
        return with_dict_rows(dataset)
    reserved = [name for name in names if isinstance(name, str)]
    if train is None or train.rows.frame is None:
        return Frame(dataset, *row_keys, reserved)
    return Frame(dataset, *train.rows.frame.keys, reserved, train.rows.frame.kinds)


def _by_subject(subjects: list[Id]) -> list[Id]:
    """Each example's subject and its position among theirs, which stays the same when other people are deleted."""
    positions: dict[Id, Iterator[int]] = defaultdict(itertools.count)
    return [f"{subject}/{next(positions[subject])}" for subject in keys(subjects)]


class Source:
    """A dataset with its ids and subjects.

    Args:
        split: "val" or "test" for a held-out set. Its default ids are like "val/3" or, with subjects, "val/ann/0".
        train: The training set, for a held-out one.
        loading: The options of the loader's workers.
    """

    def __init__(
        self,
        dataset: Any,
        ids: Any,
        subjects: Any,
        row_keys: tuple[Key, Key],
        split: str = "",
        train: "Source | None" = None,
        loading: dict[str, Any] | None = None,
    ) -> None:
        prefix, split = split, split.partition("/")[0]
        check_dataset(dataset, {"": "training set", "val": "validation set", "test": "test set"}[split])
        limits.check_examples(len(dataset))
        dataset = _as_dataset(dataset, row_keys, (ids, subjects), train)
        self.rows = Rows(dataset, *row_keys)
        self._base, self._loading = unwrap(dataset)[0], loading or {}
        self._seeded = SeededCalls(dataset)
        self._given_subjects = subjects
        self._no_inputs = [name for name in (row_keys[1], ids, subjects) if isinstance(name, str)]

        given = _column(dataset, ids, f"{split}_ids".lstrip("_"))
        if ids is None and self.rows.folders is not None:
            given = self.rows.folders.ids()
        elif ids is None and isinstance(dataset, Frame):
            given = dataset.ids()
        own_ids = dataset_ids(given, len(dataset))
        if subjects is None:
            subjects = self._default_subjects(None if given is None else own_ids, train)
        numbers = stored_numbers(self._base, subjects, unwrap(dataset)[1])
        if subjects is not None:
            subjects = check_subjects(_column(dataset, subjects, f"{split}_subjects".lstrip("_")), own_ids, ids)
        if train is not None and ids is None and not self._shares_root(train):
            places = _by_subject(subjects) if given is None and subjects is not None else own_ids
            own_ids = [f"{prefix}/{place}" for place in places]
        self.dataset_ids = DatasetIds(own_ids, subjects, given is None and train is None, given is None, numbers)
        if train is not None and ids is not None:
            self._refuse_shared_ids(train, split)

    def _default_subjects(self, ids: list[Id] | None, train: "Source | None") -> Any:
        """A folder's own subjects, or the training set's column or mapping where that covers this set too."""
        if self.rows.folders is not None and (own := self.rows.folders.subjects()) is not None:
            return own
        given = None if train is None else train._given_subjects
        if isinstance(given, str) and given in getattr(self._base, "column_names", ()):
            return given
        if isinstance(given, Mapping) and ids is not None and set(keys(ids)) <= set(map(key, given)):
            return given
        return None

    def _shares_root(self, train: "Source") -> bool:
        ours, theirs = self.rows.folders, train.rows.folders
        return ours is not None and theirs is not None and set(ours.roots) == set(theirs.roots)

    def _refuse_shared_ids(self, train: "Source", split: str) -> None:
        shared = [k for k in self.dataset_ids.indices if k in train.dataset_ids.indices][:3]
        ours, theirs = (source.identify(source.indices_of(shared)).contents for source in (self, train))
        if not np.array_equal(ours, theirs):
            raise UnlearningError(
                f"`{split}_ids` has {some(shared)}, which mean other examples in the training set. A request could "
                "not tell them apart: give each example its own id."
            )

    def read_prepared(self, indices: Sequence[int], preparation: Preparation) -> tuple[list[Any], Identities]:
        """The inputs of some examples as an encoder takes them, and their identities."""
        ids = [self.dataset_ids.ids[index] for index in indices]
        if (folders := self.rows.plain_folders) is not None:
            photos = read_photos(folders, indices, ids, preparation)
            return [photo.inputs for photo in photos], self._of_files(indices, [photo.content for photo in photos])
        inputs, identities = self._read(indices)
        for place, id_ in enumerate(ids):
            with naming(id_):
                inputs[place] = preparation(inputs[place])
        return inputs, identities

    def _read(self, indices: Sequence[int], as_format: int = FORMAT) -> tuple[list[Any], Identities]:
        """The inputs that the dataset gives, and their identities. Each is read under a seed from its id alone."""
        ids, folders = [self.dataset_ids.ids[index] for index in indices], self.rows.folders
        # Format 1 took the labels of joined folders as numbers.
        by_number = as_format == 1 and folders is not None and len(folders.folders) > 1
        names, own = TRANSFORMS[:1] if as_format == 2 else TRANSFORMS, leaves(self._base)
        parts = np.full(len(ids), None, dtype=object)
        inside = {id(leaf): leaf for inner in wrapped(self._base) for leaf in leaves(inner)}
        with tapped(own, names) as heard, tapped(list(inside.values()), names) as heard_inside:

            def read_one(place: int) -> tuple[Any, Label, list[Any], bytes | None]:
                index, id_ = indices[place], ids[place]
                heard.clear()
                heard_inside.clear()
                row = self.rows.read(index, id_)
                inputs, label = self.rows.split(row, index, id_)
                rest = [] if as_format == 1 else self.rows.rest(row, label)
                parts[place] = several_inputs(row[self.rows.places(row, id_)[0]], rest, heard, heard_inside)
                content = self._file_content(index) or (self._stored_content(index) if as_format != 2 else None)
                content = content or next(iter(heard), None)
                return inputs, row[1] if by_number else label, self.rows.lasting(rest, label), content

            places = range(len(ids))
            examples = self._seeded.map(read_one, places, mix(id_hashes(ids), 0).tolist())
            pairs, several = [], parts.copy()
            for id_, (inputs, label, rest, _) in zip(ids, examples, strict=True):
                with naming(id_):
                    pairs.append(digests(inputs, label, rest))
            contents = [known or content for (*_, known), (content, _) in zip(examples, pairs, strict=True)]
            if self._seeded.uses_randomness and any(known is None for *_, known in examples):
                # A content must not depend on the id, so it is taken under one seed for all.
                again = self._seeded.map(read_one, places, [0] * len(ids))
                contents = [known or digests(inputs)[0] for inputs, *_, known in again]
        labels = np.array([label for _, label, *_ in examples], dtype=object)
        identities = Identities(_table(contents), _table([fingerprint for _, fingerprint in pairs]), labels, several)
        return [inputs for inputs, *_ in examples], identities

    @cached_property
    def _stored(self) -> tuple[list[Any], Any]:
        """Each Hugging Face dataset in this one without its transform, and each example's place in them."""
        parts = [as_stored(leaf) for leaf in leaves(self.rows.dataset)]
        return parts, leaf_places(self.rows.dataset) if any(part is not None for part in parts) else None

    def _stored_content(self, index: int) -> bytes | None:
        parts, places = self._stored
        if places is None or (part := parts[places[index, 0]]) is None:
            return None
        return digests(stored_input(part[int(places[index, 1])], self.rows.keys[0], self._no_inputs))[0]

    def _file_content(self, index: int) -> bytes | None:
        return None if self.rows.folders is None else file_content(self.rows.folders.path(index))

    def _of_files(self, indices: Sequence[int], contents: Sequence[bytes | None]) -> Identities:
        """The identities of a folder's examples, as far as their files' contents tell."""
        folders, blank = self.rows.folders, bytes(DIGEST_SIZE)
        assert folders is not None
        labels, is_plain = [folders.label(index) for index in indices], folders.is_plain()
        fingerprints = [
            file_fingerprint(content, folders.loader(index), label) if content and is_plain else blank
            for index, content, label in zip(indices, contents, labels, strict=True)
        ]
        return Identities(
            _table([c or blank for c in contents]),
            _table(fingerprints),
            np.array(labels, dtype=object),
            np.full(len(labels), None),
        )

    @property
    def has_new_contents(self) -> bool:
        """Whether format 2 took its contents after a transform, and so knows them otherwise."""
        is_joint = any(transforms_of(leaf, TRANSFORMS[1:]) for leaf in leaves(self._base))
        return self.rows.folders is None and (is_joint or self._stored[1] is not None)

    def identify(self, indices: Sequence[int], as_format: int = FORMAT) -> Identities:
        """Read some examples, passing over any that cannot be read.

        Image files are not decoded, so those with a transform get no fingerprint. With `as_format` 1, every example
        gets the fingerprint that format gave it, and with 2, the content.
        """
        if self.rows.folder_classes is not None and as_format != 1:
            return self._of_files(indices, [self._file_content(index) for index in indices])
        return self._identify(indices, as_format)[0]

    def _identify(self, indices: Sequence[int], as_format: int) -> tuple[Identities, list[str]]:
        """The identities with their fingerprints, and why some examples could not be read."""
        if self.rows.plain_folders is not None and as_format != 1:
            return self._of_files(indices, [self._file_content(index) for index in indices]), []
        # A dataset may open a file on its first read. Workers that start later would share that handle.
        is_inert = all(type(part) in (TensorDataset, list) for part in leaves(self.rows.dataset))
        loading = {} if is_inert or self.rows.plain_folders is not None or not len(indices) else self._loading
        parts = [indices[start : start + _READ_AT_ONCE] for start in range(0, len(indices), _READ_AT_ONCE)]
        if loading.get("num_workers", 0) > len(parts):
            loading = loading | {"num_workers": len(parts)}
        read = list(in_workers(partial(self._try_to_read, as_format=as_format), parts, loading))
        found = Identities.joined([Identities.blank(0), *(identities for identities, _ in read)])
        return found, [cause for _, causes in read for cause in causes]

    def _try_to_read(self, indices: Sequence[int], as_format: int) -> tuple[Identities, list[str]]:
        try:
            return self._read(indices, as_format)[1], []
        except UnlearningError as error:
            if len(indices) == 1:
                return Identities.blank(1), [str(error)]
        singles = [self._try_to_read([index], as_format) for index in indices]
        return Identities.joined([one for one, _ in singles]), [cause for _, causes in singles for cause in causes]

    def examples(self, indices: Sequence[int]) -> Examples:
        """Some examples as a record lists them."""
        ids, subjects = self.dataset_ids.ids, self.dataset_ids.subjects
        owners = None if subjects is None else [subjects[index] for index in indices]
        return Examples([ids[index] for index in indices], owners, self.identify(indices).contents)

    def check_rows_stand_alone(self, indices: Sequence[int]) -> None:
        """Refuse a dataset that reads other examples for one of a sample of these rows."""
        if any(map(per_example_attributes, leaves(self.rows.dataset))):
            list(in_workers(self._refuse_other_reads, [indices[:: len(indices) // _ROWS_TRIED + 1]], self._loading))

    def _refuse_other_reads(self, indices: Sequence[int]) -> None:
        parts, places = leaves(self.rows.dataset), leaf_places(self.rows.dataset)[list(indices)].tolist()
        names = self._seeded.map(lambda place: reads_others(parts[place[0]], place[1]), places, range(len(places)))
        for index, name in zip(indices, names, strict=True):
            if name is not None:
                id_ = self.dataset_ids.ids[index]
                raise UnlearningError(f"The row of {id_!r} reads other examples' `{name}` too. {ONE_EXAMPLE_A_ROW}")

    def texts(self, indices: Sequence[int]) -> Iterator[tuple[str, Label]]:
        """The inputs and labels of some examples, as long as the inputs are texts."""
        for index in indices:
            inputs, label = self.rows.split(self.rows.read(index, index), index, index)
            if not isinstance(text := inputs.values if isinstance(inputs, Alone) else inputs, str):
                return
            yield text, label

    def overlaps(self, other: "Source") -> bool:
        """Whether two sets are known to share an example, as parts of one dataset or by their files."""
        (ours, indices), (theirs, others) = unwrap(self.rows.dataset), unwrap(other.rows.dataset)
        if is_folder(ours) and is_folder(theirs):
            return not {ours.samples[i][0] for i in indices}.isdisjoint(theirs.samples[i][0] for i in others)
        return ours is theirs and not set(indices).isdisjoint(others)

    def indices_of(self, ids: list[Id]) -> list[int]:
        if missing := [id_ for id_ in ids if key(id_) not in self.dataset_ids.indices]:
            raise _lost(missing, [], [])
        return [self.dataset_ids.indices[k] for k in keys(ids)]

    def lost_examples(self, manifest: Manifest) -> tuple[list[Id], list[Id], list[str]]:
        """The ids of a core's missing examples, those of its changed ones, and why some could not be read."""
        known = self.dataset_ids.indices
        places = [place for place, k in enumerate(keys(manifest.ids)) if k in known]
        found = Identities.blank(len(manifest.ids))
        indices = [known[key(manifest.ids[place])] for place in places]
        read, causes = self._identify(indices, FORMAT if manifest.contents.any() else 1)
        found.put(places, read)
        is_read, differs = found.fingerprints.any(1), (found.fingerprints != manifest.fingerprints).any(1)
        missing, changed = ([manifest.ids[p] for p in np.flatnonzero(m)] for m in (~is_read, is_read & differs))
        return missing, changed, causes

    def check_core(self, manifest: Manifest) -> None:
        """Refuse to train on anything but the examples that were queried. It reads those and no others."""
        missing, changed, causes = self.lost_examples(manifest)
        if missing or changed:
            raise _lost(missing, changed, causes)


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


T = TypeVar("T")


def unchanged(batch: Any) -> Any:
    return batch


class _Calls(Dataset[Any]):
    def __init__(self, work: Callable[[Any], Any]) -> None:
        self.work = work

    def __getitem__(self, task: Any) -> Any:
        # A refusal is returned, not raised, or a worker would bury it in a traceback.
        try:
            return self.work(task)
        except UnlearningError as error:
            return error


def in_workers(work: Callable[[Any], T], tasks: Iterable[Any], loading: dict[str, Any]) -> Iterator[T]:
    """The result of `work` for each task, in order. `loading` has a DataLoader's options for its workers."""
    options: dict[str, Any] = {
        "sampler": list(tasks),
        "collate_fn": unchanged,
        "generator": torch.Generator(),
    } | loading
    for result in DataLoader(_Calls(work), batch_size=None, **options):
        if isinstance(result, UnlearningError):
            raise result
        yield result
