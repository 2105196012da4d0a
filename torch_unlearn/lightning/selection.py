"""From a dataset to a core: leave out who was erased, embed the rest, and run the sampler. It writes nothing."""

import dataclasses
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
from lightning.pytorch import Trainer
from torch import Tensor
from torch.utils.data import ConcatDataset, Subset

from torch_unlearn.core import inputs
from torch_unlearn.core.describe import describe
from torch_unlearn.core.fixed import exact_device, full_precision
from torch_unlearn.core.group import ALONE, Group
from torch_unlearn.core.heads import Head
from torch_unlearn.core.ids import id_order, key, keys
from torch_unlearn.core.labels import MULTICLASS, UNLABELLED, UNLABELLED_MARKS, count_classes, labelled
from torch_unlearn.core.pool import Index, Pool
from torch_unlearn.core.samplers.bbq import BBQ
from torch_unlearn.core.samplers.general_bbq import GeneralBBQ
from torch_unlearn.core.samplers.growth import Choice, check_size, grow
from torch_unlearn.core.samplers.sampler import Sampler, Uniform, resolve
from torch_unlearn.data import batches
from torch_unlearn.data.classes import Classes, entries_of, names_in, number_labels
from torch_unlearn.data.digests import refuse_borrowed
from torch_unlearn.data.embedding import Embedded, embed
from torch_unlearn.data.encoders import Encoder, NoEncoder, modules_of
from torch_unlearn.data.source import Source
from torch_unlearn.errors import UnlearningError, some
from torch_unlearn.files import tracking
from torch_unlearn.files.record import Manifest, RunRecord
from torch_unlearn.files.search import search
from torch_unlearn.files.walk import Walk
from torch_unlearn.ledger.index import class_digests
from torch_unlearn.ledger.ledger import Ledger
from torch_unlearn.lightning import preflight
from torch_unlearn.lightning.datasets import Datasets, Given
from torch_unlearn.lightning.outputs import log
from torch_unlearn.lightning.weights import of_weights
from torch_unlearn.requests.protocols import Identities
from torch_unlearn.requests.screening import Screening

_VALIDATION_SAMPLE = 256
# The share of validation examples that may equal a training example by chance, beyond the training set's own repeats.
_CHANCE_COPIES = 0.1
_SHARDED_SAMPLERS = (GeneralBBQ, Uniform, BBQ)


class Candidates(NamedTuple):
    """Some examples in the order of their ids: as a sampler gets them, and as a record would list them.

    Attributes:
        classes: The class names by number, with those that none of these examples has.
        num_classes: How many classes the data has.
    """

    pool: Pool
    manifest: Manifest
    classes: Classes | None
    num_classes: int

    def part(self, positions: Index) -> "Candidates":
        if len(positions) == len(self.pool):
            return self
        manifest = self.manifest.keeping(np.isin(np.arange(len(self.pool)), positions))
        return self._replace(pool=self.pool.part(positions), manifest=manifest)

    def chosen(self, choice: Choice, group: Group) -> "Candidates":
        """The core that a sampler has chosen of these. Every rank gets all its rows."""
        if group.rank == 0:
            choice.report(self.pool, log)
        with full_precision(self.pool.device):
            core = self.part(choice.positions.cpu().numpy())
        manifest = dataclasses.replace(core.manifest, sampler=describe(choice.sampler))
        return core._replace(pool=core.pool.whole(), manifest=manifest)


@dataclass(frozen=True)
class Selector:
    """The one way from a dataset to a pool, for a selection, an extension, a plan or an audit.

    Attributes:
        head: What predicts from the core, or None where the model is trained on it.
        limit: The number of classes, where the model has fixed it.
        has_classes: Whether the model says that its targets are classes.
        takes_any_target: Whether neither the sampler nor the model needs features or classes.
        progress: Whether to show a progress bar. By default, if the Trainer has one.
    """

    sets: Datasets
    trainer: Trainer
    sampler: Sampler
    encoder: Encoder
    head: Head | None
    task: str
    limit: int | None
    has_classes: bool
    takes_any_target: bool
    group: Group = ALONE
    progress: bool | None = None

    def embed(self, source: Source, indices: Sequence[int]) -> Embedded:
        """This rank's rows of some examples, and the identities of all."""
        group, bar, device = self.group, self.trainer.progress_bar_callback, self.trainer.strategy.root_device
        has_bar = bar is not None and getattr(bar, "is_enabled", True) and group.rank == 0
        progress = has_bar if self.progress is None else self.progress
        encoder, mine = NoEncoder() if self.takes_any_target else self.encoder, list(indices)[group.shard(len(indices))]
        shard = group.on_all_ranks(lambda: embed(source, mine, encoder, device, self.sets.worker_options(), progress))
        return Embedded(shard.rows, Identities.joined(group.gather(shard.identities)))

    def read(
        self, source: Source, indices: list[int], numbered_as: Callable[[Identities], RunRecord | None]
    ) -> Candidates:
        """Some examples in the order of their ids. The first rank asks which record's classes keep their numbers."""
        dataset, (rows, seen) = source.dataset_ids, self.embed(source, indices)
        ids = [dataset.ids[index] for index in indices]
        subjects = None if dataset.subjects is None else [dataset.subjects[index] for index in indices]
        refuse_borrowed(seen, ids)
        labels, classes = self.group.on_rank_zero(lambda: self._number(source, numbered_as(seen), seen, ids))
        device = exact_device(self.trainer.strategy.root_device)
        schema = () if (frame := source.rows.frame) is None else (frame.columns, frame.kinds)
        numbered = classes is not None and not names_in(seen.labels)
        manifest = Manifest(
            ids, subjects, seen.contents, labels.numpy(), seen.fingerprints, classes, {}, numbered, *schema
        )
        pool = Pool(ids, labels.to(device), rows, device, self.group, subjects)
        return Candidates(pool, manifest, classes, len(count_classes(manifest.labels, len(classes or ()))))

    def labelled(self, examples: Candidates) -> Candidates:
        """Those of some examples that the sampler and the model can use."""
        return examples if self.takes_any_target else examples.part(labelled(examples.manifest.labels))

    def _number(
        self, source: Source, before: RunRecord | None, seen: Identities, ids: list[Any]
    ) -> tuple[Tensor, Classes | None]:
        """The classes of some examples, and their names. Targets that are no classes, and need not be, all get -1."""
        labels, limit = seen.labels.tolist(), self.limit
        if before is not None and before.manifest.labels.ndim == 2:
            limit = limit or before.num_classes
        are_classes = self.has_classes or (before is not None and before.num_classes > 0)
        known, reserved = _known_classes(self.sets, source, before, labels)
        try:
            return number_labels(labels, ids, known, limit, reserved, self.task, are_classes)
        except UnlearningError:
            if limit or self.sets.classes or self.task != MULTICLASS or not self.takes_any_target:
                raise
        return torch.full((len(labels),), UNLABELLED), None

    def held_out(self, splits: Sequence[str], usable: Callable[[Source], Sequence[int]]) -> "HeldOut | None":
        """The first of some sets that a model can be tested on. One that is trained on says nothing."""
        for split in splits:
            source = self.sets.held_out.get(split)
            if source is not None and not self.sets.source.overlaps(source) and (indices := usable(source)):
                return HeldOut({"val": "validation set", "test": "test set"}[split], source, indices)
        return None

    def _candidates(self, screening: Screening) -> list[int]:
        """The indices of the examples that were not erased, in the order of their ids."""
        ledger = screening.ledger
        # This refuses a ledger that is older than its files.
        search(ledger, None, Walk())
        for module in () if self.takes_any_target else modules_of(self.encoder):
            preflight.refuse(of_weights(ledger, module, "encoder"))
        keep = screening.survivors()
        if not keep.all():
            log.info(f"Leaving out {(~keep).sum():,} erased example(s), as {ledger.path} records.")
        if keep.sum() < self.group.size:
            raise UnlearningError(f"Only {keep.sum()} examples have not been erased, too few to select from. Add data.")
        flags = keep.tolist()
        return [index for index in id_order(screening.splits[0].dataset_ids.ids) if flags[index]]

    def select(self, source: Source, screening: Any, before: RunRecord | None, constants: dict[str, Any]) -> Candidates:
        """A new core. `constants` is what the model knew beforehand, and only the first rank has a `screening`."""
        indices, owners = self.group.on_rank_zero(lambda: self._candidates(screening)), source.dataset_ids.subjects
        sampler = resolve(self.sampler, len(indices), owners and [owners[index] for index in indices])
        check_size(sampler, len(indices), self.head)
        if owners is None and getattr(sampler, "subjects", None) is not None:
            raise UnlearningError(
                "The sampler limits `subjects`, and the data has none. Pass `subjects` with the data."
            )

        def numbered_as(seen: Identities) -> RunRecord | None:
            screening.note(indices, seen)
            return before and _with_renamed_classes(before, seen)

        everyone = self.read(source, indices, numbered_as)
        self.group.on_rank_zero(lambda: self._check(source, screening, indices, everyone.manifest, before, constants))
        usable = self.labelled(everyone)
        if len(usable.pool) < len(indices) and self.group.rank == 0:
            log.info(f"Leaving out {len(indices) - len(usable.pool):,} unlabelled example(s).")
        # A user's sampler may reach for any row, so it gets them all on every rank.
        pool = usable.pool if type(sampler) in _SHARDED_SAMPLERS else usable.pool.whole()
        return usable.chosen(grow(sampler, pool, self.head), self.group)

    def _check(
        self,
        source: Source,
        screening: Screening,
        indices: list[int],
        everyone: Manifest,
        before: RunRecord | None,
        constants: dict[str, Any],
    ) -> None:
        """Refuse what would let examples outside the core shape the model."""
        sets, size = self.sets, len(source.dataset_ids.ids)
        source.check_rows_stand_alone(indices)
        problems = preflight.of_rows(constants, source, indices, everyone.contents)
        problems += preflight.of_class_weights(constants, count_classes(everyone.labels), size)
        if sets.balance or sets.per_class:
            # A reselection may bring another dataset than the one that the sampler weighed.
            weights = sets.sampler_weights if before is None else None
            problems += batches.problems(everyone.labels, None if weights is None else weights[indices])
        # Validation cannot steer a head, which is solved.
        for validation in sets.sets_of("val") if self.head is None else ():
            problems += _of_copied_validation(validation, screening, everyone)
        preflight.refuse(problems)

    def extend(self, source: Source, screening: Any, before: RunRecord, rows: Callable[[], Tensor]) -> Candidates:
        """A core grown by new data. `rows` gives those of the stored core, whose examples are not read here."""
        core, sets = before.manifest, self.sets
        indices = self.group.on_rank_zero(lambda: _new_examples(source, self._candidates(screening), core, self.group))
        stored_rows = rows() if core.ids else None

        def numbered_as(seen: Identities) -> RunRecord:
            screening.note(indices, seen)
            _check_kind_of_labels(seen, core, bool(sets.classes), bool(source.rows.class_names))
            # New data need not have every class, so one that it lacks has not been renamed.
            return before

        new = self.read(source, indices, numbered_as)
        self.group.on_rank_zero(lambda: self._check(source, screening, indices, new.manifest, before, {}))
        new = new._replace(pool=new.pool.whole())
        if new.manifest.labels.ndim == 1 and not self.takes_any_target:
            new = new.part(np.flatnonzero(new.manifest.labels != UNLABELLED))
        if not len(new.pool):
            raise inputs.nothing_new()
        stored_rows = new.pool.rows[:0] if stored_rows is None else stored_rows
        stored = Pool(core.ids, torch.from_numpy(core.labels), stored_rows, new.pool.device, subjects=core.subjects)
        pool, places = inputs.join(stored, new.pool)
        arrays: dict[str, Any] = {
            name: np.concatenate([getattr(core, name), getattr(new.manifest, name)])[places.argsort()]
            for name in ("contents", "fingerprints", "labels")
        }
        manifest = dataclasses.replace(core, ids=pool.ids, subjects=pool.subjects, classes=new.classes, **arrays)
        choice = grow(self.sampler, pool, self.head, places[: len(stored)], core.sampler)
        return new._replace(pool=pool, manifest=manifest).chosen(choice, self.group)


class HeldOut(NamedTuple):
    """A set to test on, with the indices in it that are not erased."""

    name: str
    source: Source
    indices: Sequence[int]


def _of_copied_validation(validation: Source, screening: Screening, everyone: Manifest) -> list[str]:
    usable = np.flatnonzero(~screening.erased_in(validation))
    sample = validation.identify(usable[:: -(-len(usable) // _VALIDATION_SAMPLE) or 1].tolist()).contents
    known, repeats = np.unique(np.ascontiguousarray(everyone.contents).view("<u8")[:, 0], return_counts=True)
    shared = np.isin(sample.view("<u8")[:, 0], known).sum()
    # Where training examples often repeat each other, new ones are expected to repeat them too.
    expected = _CHANCE_COPIES + repeats[repeats > 1].sum() / repeats.sum()
    return [preflight.VALIDATION] if shared > expected * len(sample) else []


def _with_renamed_classes(record: RunRecord, seen: Identities) -> RunRecord:
    """The record, in which a class whose name has left the data has the new name that its core examples now carry."""
    manifest = record.manifest
    if manifest.classes is None or manifest.numbered or manifest.labels.ndim != 1:
        return record
    classes, names = list(manifest.classes), names_in(seen.labels.tolist())
    gone = [number for number, name in enumerate(classes) if name is not None and name not in names]
    label_of = dict(zip(map(bytes, seen.contents), seen.labels, strict=True)) if gone else {}
    for number in gone:
        now = {label_of.get(bytes(content)) for content in manifest.contents[manifest.labels == number]}
        if len(new := (now & names).difference(classes)) == 1:
            classes[number] = new.pop()
    return dataclasses.replace(record, manifest=dataclasses.replace(manifest, classes=classes))


def _known_classes(
    sets: Datasets, source: Source, before: RunRecord | None, labels: list[Any]
) -> tuple[Sequence[str | None] | None, list[int]]:
    """The numbering so far, and the numbers that it has used. The ledger's digests know a name that has gone."""
    if before is None or before.manifest.classes is None or before.manifest.numbered or sets.found_ledger is None:
        return sets.classes or source.rows.class_names, []
    names = names_in(labels)
    by_digest = dict(zip(sets.found_ledger.digest(names, "class").tolist(), names, strict=True))
    known, digests = list(before.manifest.classes), class_digests(sets.found_ledger, before.run).tolist()
    for number, digest in enumerate(digests[: len(known)]):
        known[number] = known[number] or by_digest.get(digest)
    return known, [number for number, digest in enumerate(digests) if digest]


def _check_kind_of_labels(seen: Identities, core: Manifest, are_listed: bool, are_named: bool) -> None:
    """Refuse new names beside old numbers, or the reverse, unless the DataModule or the dataset relates the two."""
    labels = seen.labels.tolist()
    if names_in(labels):
        new, old, is_known = "names", "numbers", core.classes is not None or (core.labels == UNLABELLED).all()
    else:
        has_numbers = any(entries_of(label) for label in set(labels) - {*UNLABELLED_MARKS})
        new, old, is_known = "numbers", "names", not (has_numbers and core.classes) or core.numbered or are_named
    if not (is_known or are_listed):
        raise UnlearningError(
            f"The new labels are {new} and the core's are {old}, so it is not known which class each means. Nothing "
            f"was changed: give {old}, or list the names in the order of the model's classes as the DataModule's "
            "`classes`."
        )


def _new_examples(source: Source, candidates: list[int], core: Manifest, group: Group) -> list[int]:
    """Those of some examples that are not in the core. One that has a core example's id must be that example."""
    dataset = source.dataset_ids
    shared = core.keeping(np.array([k in dataset.indices for k in keys(core.ids)], dtype=bool))
    _, changed, _ = source.lost_examples(shared)
    for id_, subject in zip(shared.ids, shared.subjects or (), strict=False):
        assert dataset.subjects is not None
        if key(subject) != key(dataset.subjects[dataset.indices[key(id_)]]) and id_ not in changed:
            changed.append(id_)
    if changed:
        raise inputs.other_content(changed)
    stored = set(source.indices_of(shared.ids))
    if len(new := [index for index in candidates if index not in stored]) < group.size:
        raise inputs.nothing_new()
    return new


def screening_of_new(sets: Datasets, source: Source, before: RunRecord) -> Screening:
    """New data shares no content with the old, and is the same dataset on the user's word."""
    ledger, ids = sets.own_ledger, source.dataset_ids.indices
    dataset = tracking.dataset_of(ledger, before)._replace(key="")
    if dataset.positional and (size := dataset.size) is not None:
        taken = [k for k in ids if isinstance(k, int) and 0 <= k < size]
        if taken and not _has_positions(source, before):
            raise UnlearningError(
                f"The run's ids are the positions of its {size:,} examples, so {some(taken, 3)} mean other "
                f"examples than these. Nothing was changed: pass ids=range({size}, {size + len(ids)})."
            )
        added = len(ids) - len(taken)
        dataset = dataset._replace(positional=all(k in ids for k in range(size, size + added)), size=size + added)
    return Screening(ledger, dataset, [source, *sets.splits[1:]])


def source_of_new(sets: Datasets, new: Given, record: RunRecord, first_free: int | None) -> Source:
    """The new data. Without ids of its own, it is numbered from `first_free` or, with None, from 0."""
    source = sets.read_training_set(new)
    if source.dataset_ids.positional and not record.positional:
        raise UnlearningError("The run has ids of its own and this dataset has none. Pass `ids` for the new examples.")
    if source.dataset_ids.positional and first_free is not None:
        source = sets.read_training_set(dataclasses.replace(new, ids=range(first_free, first_free + len(new.dataset))))
    inputs.check_alike(record.manifest.subjects, source.dataset_ids.subjects)
    if (columns := source.rows.frame and source.rows.frame.columns) != record.manifest.columns:
        raise UnlearningError(
            f"The new inputs have the columns {columns}, and the core's {record.manifest.columns}. Nothing was "
            "changed: pass a table with the same columns, in the same order."
        )
    if source.rows.frame is not None and record.manifest.kinds:
        source.rows.frame.convert(record.manifest.kinds)
    for name, held_out in sets.held_out.items():
        if shared := [k for k in source.dataset_ids.indices if k in held_out.dataset_ids.indices]:
            raise UnlearningError(
                f"The ids {some(shared)} are in the {name} set too, and a request could not tell them apart. Nothing "
                "was changed: leave those examples out, or give them ids of their own."
            )
    return source


def first_free_id(sets: Datasets, new: Given, record: RunRecord) -> int | None:
    """The id of the first new example in a run that goes by position, unless the dataset starts with the old ones."""
    size = tracking.dataset_of(sets.own_ledger, record).size if record.positional else None
    return None if size is None or new.ids is not None or _has_positions(sets.read_training_set(new), record) else size


def _has_positions(source: Source, record: RunRecord) -> bool:
    """Whether a dataset has some of a core's examples at their positions, and no others there."""
    known, core = source.dataset_ids.indices, record.manifest
    shared = core.keeping(np.array([isinstance(k, int) and k in known for k in keys(core.ids)], dtype=bool))
    return bool(shared.ids) and np.array_equal(source.identify(source.indices_of(shared.ids)).contents, shared.contents)


def surviving(ledger: Ledger, record: RunRecord) -> RunRecord:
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


def joined_sets(old: Source, new: Source, is_positional: bool) -> Given:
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
    return Given(ConcatDataset(parts) if rest else new.rows.dataset, None if are_positions else ids, subjects)
