"""From a core and new data to a grown core. None of the old data is read, but for a network's core examples."""

import dataclasses
from typing import Any

import numpy as np
import torch
from lightning.pytorch import LightningModule, Trainer
from torch import Tensor
from torch.utils.data import ConcatDataset, Subset

from torch_unlearn.core import inputs
from torch_unlearn.core.describe import describe
from torch_unlearn.core.group import Group
from torch_unlearn.core.ids import key, keys
from torch_unlearn.core.labels import UNLABELLED, UNLABELLED_MARKS, count_classes
from torch_unlearn.core.pool import Pool
from torch_unlearn.core.samplers.growth import grow
from torch_unlearn.data.classes import entries_of, names_in
from torch_unlearn.data.seeding import isolated
from torch_unlearn.data.source import Source
from torch_unlearn.errors import UnlearningError, some
from torch_unlearn.files import tracking
from torch_unlearn.files.record import Manifest, RunRecord
from torch_unlearn.ledger.ledger import Ledger
from torch_unlearn.lightning.datasets import Datasets
from torch_unlearn.lightning.probe import LinearProbe
from torch_unlearn.lightning.sampling import sampling_of
from torch_unlearn.lightning.selection import Selection, Selector, head_of, log, new_core
from torch_unlearn.lightning.targets import takes_any_target
from torch_unlearn.requests.protocols import Identities, NewCore
from torch_unlearn.requests.screening import Screening

# A dataset with its ids and its subjects, as the user gives them.
TrainingSet = tuple[Any, Any, Any]


class Extender(Selector):
    """One extension. Like a selection, it writes nothing.

    Args:
        source: The new data.
        whole: The training set with the new data in it.
        before: The run's record, without its erased examples.
    """

    before: RunRecord

    def __init__(
        self, data: Datasets, trainer: Trainer, model: LightningModule, source: Source, whole: Source, before: RunRecord
    ) -> None:
        super().__init__(data, trainer, model, source, before)
        self.whole, self.core = whole, before.manifest

    def extend(self) -> Selection:
        dataset, group, core = self.source.dataset_ids, self.group, self.core
        with isolated():
            indices = group.on_rank_zero(self._new_examples)
            stored_rows = self._stored_rows()
            ids = [dataset.ids[index] for index in indices]
            subjects = None if dataset.subjects is None else [dataset.subjects[index] for index in indices]
            rows, seen = self._embed_all(self.source, indices)
            labels, classes = group.on_rank_zero(lambda: self._number_and_check(indices, ids, seen, {}))

            fresh = Pool(ids, labels.to(self.exact), rows, self.exact, subjects=subjects)
            usable = np.arange(len(ids))
            if labels.ndim == 1 and not takes_any_target(self.trainer, self.model):
                usable = np.flatnonzero(labels.numpy() != UNLABELLED)
            if not len(usable):
                raise inputs.nothing_new()

            stored_rows = rows[:0] if stored_rows is None else stored_rows
            stored = Pool(core.ids, torch.from_numpy(core.labels), stored_rows, self.exact, subjects=core.subjects)
            pool, places = inputs.join(stored, fresh if len(usable) == len(fresh) else fresh.part(usable))
            sampler = sampling_of(self.trainer).sampler
            choice = grow(sampler, pool, head_of(self.model), places[: len(stored)], core.sampler)
            if group.rank == 0:
                choice.report(pool, log)

            order = places.argsort()
            everyone = dataclasses.replace(
                core,
                ids=pool.ids,
                subjects=pool.subjects,
                contents=np.concatenate([core.contents, seen.contents[usable]])[order],
                fingerprints=np.concatenate([core.fingerprints, seen.fingerprints[usable]])[order],
                labels=pool.labels.cpu().numpy(),
                classes=classes,
                sampler=describe(choice.sampler),
            )
            manifest = everyone.keeping(np.isin(np.arange(len(pool)), choice.positions.cpu().numpy()))
            self._check_readable(manifest)
            num_classes = len(count_classes(labels.numpy(), len(classes or ())))
            return Selection(manifest, pool.take(choice.positions), classes, num_classes)

    def _screening(self) -> Screening:
        """New data shares no content with the old, and is the same dataset on the user's word."""
        ledger, ids = self.data.own_ledger, self.source.dataset_ids.indices
        dataset = tracking.dataset_of(ledger, self.before)._replace(key="")
        if dataset.positional and (size := dataset.size) is not None:
            taken = [k for k in ids if isinstance(k, int) and 0 <= k < size]
            if taken and not _has_positions(self.source, self.before):
                raise UnlearningError(
                    f"The run's ids are the positions of its {size:,} examples, so {some(taken, 3)} mean other "
                    f"examples than these. Nothing was changed: pass ids=range({size}, {size + len(ids)})."
                )
            added = len(ids) - len(taken)
            dataset = dataset._replace(positional=all(k in ids for k in range(size, size + added)), size=size + added)
        return Screening(ledger, dataset, [self.source, *self.data.splits[1:]])

    def _numbered_as(self, seen: Identities) -> RunRecord:
        """New data need not have every class, so one that it lacks has not been renamed."""
        core, labels = self.core, seen.labels.tolist()
        has_names = bool(names_in(labels))
        has_numbers = not has_names and any(entries_of(label) for label in set(labels) - {*UNLABELLED_MARKS})
        if has_names and core.classes is None and (core.labels != UNLABELLED).any() and not self.data.classes:
            raise _other_labels("names", "numbers")
        if has_numbers and core.classes and not (core.numbered or self.data.classes or self.source.rows.class_names):
            raise _other_labels("numbers", "names")
        return self.before

    def _new_examples(self) -> list[int]:
        """The indices of the examples that are neither erased nor in the core, in the order of their ids."""
        dataset, core, indices = self.source.dataset_ids, self.core, self._candidates()
        shared = core.keeping(np.array([k in dataset.indices for k in keys(core.ids)], dtype=bool))
        _, changed, _ = self.source.lost_examples(shared)
        for id_, subject in zip(shared.ids, shared.subjects or (), strict=False):
            assert dataset.subjects is not None
            if key(subject) != key(dataset.subjects[dataset.indices[key(id_)]]) and id_ not in changed:
                changed.append(id_)
        if changed:
            raise inputs.other_content(changed)
        stored = set(self.source.indices_of(shared.ids))
        if len(new := [index for index in indices if index not in stored]) < self.group.size:
            raise inputs.nothing_new()
        return new

    def _embed_all(self, source: Source, indices: list[int]) -> tuple[Tensor, Identities]:
        """Each rank embeds a part of some examples, and gets the rows of all."""
        group, selector = self.group, Selector(self.data, self.trainer, self.model, source, self.before)
        shard = group.on_all_ranks(lambda: selector._embed(indices[group.shard(len(indices))]))
        return group.cat(shard.rows), Identities.joined(group.gather(shard.identities))

    def _stored_rows(self) -> Tensor | None:
        """The core's rows. A probe has kept them, and a network's are made again from its examples."""
        ids = self.core.ids
        if not ids:
            return None
        if not isinstance(self.model, LinearProbe):
            self._check_readable(self.core)
            return self._embed_all(self.whole, self.whole.indices_of(ids))[0]
        stored = self.model.head.core
        if absent := [k for k in keys(ids) if k not in stored.slots]:
            raise UnlearningError(
                f"The probe's head lacks {some(absent)} of the core, as it was changed without the ledger's "
                "knowledge. Nothing was changed: use extend_checkpoint, or load a checkpoint with ckpt_path."
            )
        return stored.rows[[stored.slots[k] for k in keys(ids)]]

    def _check_readable(self, manifest: Manifest) -> None:
        if not isinstance(self.model, LinearProbe):
            self.group.on_rank_zero(lambda: self.whole.check_core(manifest))


def _other_labels(new: str, old: str) -> UnlearningError:
    return UnlearningError(
        f"The new labels are {new} and the core's are {old}, so it is not known which class each means. Nothing was "
        f"changed: give {old}, or list the names in the order of the model's classes as the DataModule's `classes`."
    )


def _source_of(data: Datasets, new: TrainingSet, record: RunRecord, first_free: int | None) -> Source:
    """The new data. Without ids of its own, it is numbered from `first_free` or, with None, from 0."""
    dataset, _, subjects = new
    source = data.read_training_set(*new)
    if source.dataset_ids.positional and not record.positional:
        raise UnlearningError("The run has ids of its own and this dataset has none. Pass `ids` for the new examples.")
    if source.dataset_ids.positional and first_free is not None:
        source = data.read_training_set(dataset, range(first_free, first_free + len(dataset)), subjects)
    inputs.check_alike(record.manifest.subjects, source.dataset_ids.subjects)
    if (columns := source.rows.frame and source.rows.frame.columns) != record.manifest.columns:
        raise UnlearningError(
            f"The new inputs have the columns {columns}, and the core's {record.manifest.columns}. Nothing was "
            "changed: pass a table with the same columns, in the same order."
        )
    if source.rows.frame is not None and record.manifest.kinds:
        source.rows.frame.convert(record.manifest.kinds)
    for name, held_out in data.held_out.items():
        if shared := [k for k in source.dataset_ids.indices if k in held_out.dataset_ids.indices]:
            raise UnlearningError(
                f"The ids {some(shared)} are in the {name} set too, and a request could not tell them apart. Nothing "
                "was changed: leave those examples out, or give them ids of their own."
            )
    return source


def _first_free(data: Datasets, new: TrainingSet, record: RunRecord) -> int | None:
    """The id of the first new example in a run that goes by position, unless the dataset starts with the old ones."""
    size = tracking.dataset_of(data.own_ledger, record).size if record.positional else None
    return None if size is None or new[1] is not None or _has_positions(data.read_training_set(*new), record) else size


def _has_positions(source: Source, record: RunRecord) -> bool:
    """Whether a dataset has some of a core's examples at their positions, and no others there."""
    known, core = source.dataset_ids.indices, record.manifest
    shared = core.keeping(np.array([isinstance(k, int) and k in known for k in keys(core.ids)], dtype=bool))
    return bool(shared.ids) and np.array_equal(source.identify(source.indices_of(shared.ids)).contents, shared.contents)


def _surviving(ledger: Ledger, record: RunRecord) -> RunRecord:
    """The record without its erased examples."""
    if len(record.manifest.ids) and not record.manifest.contents.any():
        raise UnlearningError(
            "This core has format 1, which does not know its examples by content, so new ones cannot be checked "
            "against it. Nothing was changed: reselect once, with the data that the run was trained on."
        )
    verdict = tracking.verdict_of(ledger, record)
    for doubt in verdict.doubts:
        raise UnlearningError(f"The core may hold an erased example: {doubt.why}. Nothing was changed.")
    return tracking.without(ledger, record, verdict.erased)


def _joined(old: Source, new: Source, is_positional: bool) -> TrainingSet:
    """The old training set and then the new. An id that both have is read from the new."""
    before, after = old.dataset_ids, new.dataset_ids
    inputs.check_alike(before.subjects, after.subjects)
    rest = [index for k, index in before.indices.items() if k not in after.indices]
    first = old.rows.dataset if len(rest) == len(before.ids) else Subset(old.rows.dataset, rest)
    # One flat list keeps reading as quick after many extensions as after one.
    parts = [*(first.datasets if type(first) is ConcatDataset else [first]), new.rows.dataset]
    ids = [before.ids[index] for index in rest] + after.ids
    subjects = before.subjects and after.subjects and [before.subjects[index] for index in rest] + after.subjects
    are_positions = is_positional and ids == list(range(len(ids)))
    return ConcatDataset(parts) if rest else new.rows.dataset, None if are_positions else ids, subjects


def extend_run(
    data: Datasets, trainer: Trainer, model: LightningModule, new: TrainingSet | None, record: RunRecord
) -> NewCore:
    """A core grown by `new`, which joins the training set when it takes effect, or with None, by the training set."""
    on_rank_zero = Group(trainer.world_size > 1).on_rank_zero
    record = on_rank_zero(lambda: _surviving(data.own_ledger, record))
    if new is None:
        training_set = data.training_set
        whole = source = _source_of(data, training_set, record, None)
    else:
        source = _source_of(data, new, record, on_rank_zero(lambda: _first_free(data, new, record)))
        training_set = _joined(data.source, source, record.positional)
        whole = data.read_training_set(*training_set)

    def take_effect() -> None:
        data.held_out_beside = data.held_out_beside or (None if new is None else data.source)
        data.training_set, data.source = training_set, whole

    extender = Extender(data, trainer, model, source, whole, record)
    return new_core(extender, extender.extend(), is_grown=True)._replace(take_effect=take_effect)
