"""From a dataset to a core: leave out who was erased, embed the rest, and run the sampler."""

import dataclasses
import logging
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from lightning.pytorch import LightningModule, Trainer
from torch import Tensor

from torch_unlearn.core.describe import describe
from torch_unlearn.core.fixed import exact_device, full_precision
from torch_unlearn.core.group import Group
from torch_unlearn.core.heads import Head
from torch_unlearn.core.ids import id_order
from torch_unlearn.core.labels import count_classes
from torch_unlearn.core.pool import Pool
from torch_unlearn.core.samplers.bbq import BBQ
from torch_unlearn.core.samplers.general_bbq import GeneralBBQ
from torch_unlearn.core.samplers.growth import grow
from torch_unlearn.core.samplers.sampler import Sampler, Uniform, resolve
from torch_unlearn.data import batches
from torch_unlearn.data.classes import Classes, names_in
from torch_unlearn.data.embedding import Embedded, embed
from torch_unlearn.data.encoders import modules_of
from torch_unlearn.data.seeding import isolated
from torch_unlearn.data.source import Source
from torch_unlearn.errors import UnlearningError
from torch_unlearn.files import disk
from torch_unlearn.files.checkpoints import frozen_digest
from torch_unlearn.files.record import NO_EXAMPLES, Manifest, RunRecord
from torch_unlearn.files.search import search
from torch_unlearn.files.walk import Walk
from torch_unlearn.ledger import index
from torch_unlearn.ledger.cores import Mask
from torch_unlearn.lightning import leaks, observing, preflight
from torch_unlearn.lightning.datasets import Datasets
from torch_unlearn.lightning.networks import ImageClassifier
from torch_unlearn.lightning.probe import LinearProbe
from torch_unlearn.lightning.sampling import sampling_of
from torch_unlearn.lightning.targets import number_targets, selection_encoder, takes_any_target, with_renamed_classes
from torch_unlearn.requests.protocols import CoreRows, Identities, NewCore
from torch_unlearn.requests.screening import Screening

# Under Lightning's logger, so that messages appear wherever its own do.
log = logging.getLogger("lightning.pytorch.torch_unlearn")

_VALIDATION_SAMPLE = 256
# The share of validation examples that may equal a training example by chance, beyond the training set's own repeats.
_CHANCE_COPIES = 0.1
_SHARDED_SAMPLERS = (GeneralBBQ, Uniform, BBQ)


@dataclass(frozen=True)
class Selection:
    """A core and its fixed-point rows. `classes` still has the names of those that are not in the core."""

    manifest: Manifest
    rows: Tensor
    classes: Classes | None
    num_classes: int


def head_of(model: LightningModule) -> Head | None:
    """A probe's head, or None for a network."""
    return model.head.active_head if isinstance(model, LinearProbe) else None


class Selector:
    """One selection. It writes nothing: `screening.enter` enters what it has learned. Only the first rank has that.

    Args:
        before: The run's record, for a reselection.
    """

    def __init__(
        self, data: Datasets, trainer: Trainer, model: LightningModule, source: Source, before: RunRecord | None
    ) -> None:
        self.data, self.trainer, self.model, self.source, self.before = data, trainer, model, source, before
        self.group, self.device = Group(trainer.world_size > 1), trainer.strategy.root_device
        self.exact = exact_device(self.device)
        self.encoder = selection_encoder(trainer, model)

    def select(self, constants: dict[str, Any]) -> Selection:
        """Select a core. `constants` is what the model knew beforehand, which must not come from the data."""
        with isolated():
            dataset, group = self.source.dataset_ids, self.group
            indices = group.on_rank_zero(self._candidates)
            ids = [dataset.ids[index] for index in indices]
            subjects = None if dataset.subjects is None else [dataset.subjects[index] for index in indices]
            sampler = resolve(sampling_of(self.trainer).sampler, len(indices), subjects)
            if head := head_of(self.model):
                head.check_size(min(getattr(sampler, "budget", None) or 0, len(indices)))
            if subjects is None and getattr(sampler, "subjects", None) is not None:
                raise UnlearningError(
                    "The sampler limits `subjects`, and the data has none. Pass `subjects` to the DataModule."
                )

            shard = group.on_all_ranks(lambda: self._embed(indices[group.shard(len(indices))]))
            seen = Identities.joined(group.gather(shard.identities))
            labels, classes = group.on_rank_zero(lambda: self._number_and_check(indices, ids, seen, constants))
            pool = Pool(ids, labels.to(self.exact), shard.rows, self.exact, group, subjects)
            chosen, settings = self._choose(sampler, pool)

            schema = () if (frame := self.source.rows.frame) is None else (frame.columns, frame.kinds)
            numbered = classes is not None and not names_in(seen.labels)
            everyone = Manifest(
                ids, subjects, seen.contents, labels.numpy(), seen.fingerprints, classes, settings, numbered, *schema
            )
            manifest = everyone.keeping(np.isin(np.arange(len(ids)), chosen.cpu().numpy()))
            num_classes = len(count_classes(labels.numpy(), len(classes or ())))
            with full_precision(self.exact):
                return Selection(manifest, pool.take(chosen), classes, num_classes)

    def _choose(self, sampler: Sampler, everyone: Pool) -> tuple[Tensor, dict[str, Any]]:
        """The positions of the core, and the sampler's frozen settings."""
        pool, positions = everyone, torch.arange(len(everyone), device=everyone.device)
        if not takes_any_target(self.trainer, self.model):
            pool, positions = everyone.labelled()
        if len(pool) < len(everyone) and self.group.rank == 0:
            log.info(f"Leaving out {len(everyone) - len(pool):,} unlabelled example(s).")
        # A user's sampler may reach for any row, so it gets them all on every rank.
        is_sharded = pool.group.size == 1 or type(sampler) in _SHARDED_SAMPLERS
        choice = grow(sampler, pool if is_sharded else pool.whole(), head_of(self.model))
        if self.group.rank == 0:
            choice.report(pool, log)
        return positions[choice.positions], describe(choice.sampler)

    def _candidates(self) -> list[int]:
        """The indices of the examples that were not erased, in the order of their ids."""
        ledger = self.data.own_ledger
        # This refuses a ledger that is older than its files.
        search(ledger, None, Walk())
        for module in modules_of(self.encoder):
            preflight.refuse(observing.of_weights(ledger, module, "encoder"))
        self.screening = self._screening()
        keep = self.screening.survivors()
        if not keep.all():
            log.info(f"Leaving out {(~keep).sum():,} erased example(s), as {ledger.path} records.")
        if keep.sum() < self.group.size:
            raise UnlearningError(f"Only {keep.sum()} examples have not been erased, too few to select from. Add data.")
        flags = keep.tolist()
        return [index for index in id_order(self.source.dataset_ids.ids) if flags[index]]

    def _screening(self) -> Screening:
        data = self.data
        return Screening(data.own_ledger, data.described(self.source, self.before), [self.source, *data.splits[1:]])

    def _embed(self, indices: list[int]) -> Embedded:
        bar = self.trainer.progress_bar_callback
        progress = bar is not None and getattr(bar, "is_enabled", True) and self.group.rank == 0
        return embed(self.source, indices, self.encoder, self.device, self.data.worker_options(), progress)

    def _numbered_as(self, seen: Identities) -> RunRecord | None:
        """The record whose classes keep their numbers."""
        return self.before and with_renamed_classes(self.before, seen)

    def _number_and_check(
        self, indices: list[int], ids: list[Any], seen: Identities, constants: dict[str, Any]
    ) -> tuple[Tensor, Classes | None]:
        self.screening.note(indices, seen)
        given = seen.labels.tolist()
        before = self._numbered_as(seen)
        labels, classes = number_targets(self.trainer, self.model, self.data, self.source, before, given, ids)
        problems = leaks.of_rows(constants, self.source.dataset_ids, seen.contents)
        problems += leaks.of_class_weights(constants, count_classes(labels.numpy()), len(self.source.dataset_ids.ids))
        if self.data.balance:
            # A reselection may bring another dataset than the one that the sampler weighed.
            weights = self.data.sampler_weights if self.before is None else None
            problems += batches.problems(labels.numpy(), None if weights is None else weights[indices])
        for validation in () if isinstance(self.model, LinearProbe) else self.data.sets_of("val"):
            problems += self._of_copied_validation(validation, seen)
        preflight.refuse(problems)
        return labels, classes

    def _of_copied_validation(self, validation: Source, seen: Identities) -> list[str]:
        usable = np.flatnonzero(~self.screening.erased_in(validation))
        sample = validation.identify(usable[:: -(-len(usable) // _VALIDATION_SAMPLE) or 1].tolist()).contents
        known, repeats = np.unique(np.ascontiguousarray(seen.contents).view("<u8")[:, 0], return_counts=True)
        shared = np.isin(sample.view("<u8")[:, 0], known).sum()
        # Where training examples often repeat each other, new ones are expected to repeat them too.
        expected = _CHANCE_COPIES + repeats[repeats > 1].sum() / repeats.sum()
        return [preflight.VALIDATION] if shared > expected * len(sample) else []


def select_core(
    data: Datasets,
    trainer: Trainer,
    model: LightningModule,
    source: Source,
    before: RunRecord | None,
    constants: dict[str, Any],
    drop_missing: bool = False,
) -> NewCore:
    """Select a core for a new run or, given its record `before`, for the next generation of one."""
    selector = Selector(data, trainer, model, source, before)
    selection = selector.select(constants)
    if before is not None and not drop_missing:
        selector.group.on_rank_zero(lambda: selector.screening.refuse_lacking(before))
    return new_core(selector, selection)


def new_core(selector: Selector, selection: Selection, is_grown: bool = False) -> NewCore:
    """A selection or an extension, ready to be entered in the ledger."""
    data, trainer, model, before = selector.data, selector.trainer, selector.model, selector.before
    is_probe = isinstance(model, LinearProbe)
    num_classes = max(selection.num_classes, before.num_classes if before else 0)
    num_classes = (model.num_classes if isinstance(model, LinearProbe | ImageClassifier) else None) or num_classes

    def enter() -> tuple[RunRecord, Mask]:
        ledger, dataset = data.own_ledger, selector.screening.dataset
        with ledger.transaction():
            root = disk.locate(trainer.default_root_dir).resolve()
            generation = index.next_generation(ledger, dataset.run, root, before.generation if before else -1)
            fields: dict[str, Any] = {
                "manifest": selection.manifest,
                "generation": generation,
                "selected_in": generation,
                "selected": len(selection.manifest.ids),
                "dataset": dataset.name,
                "is_named": bool(dataset.is_named),
                "positional": bool(dataset.positional),
                "num_classes": num_classes,
                "validation": NO_EXAMPLES,
                "frozen": frozen_digest(model.state_dict()) if is_probe else None,
            }
            if before is None:
                record = RunRecord(run=dataset.run, probe=is_probe, seed=sampling_of(trainer).seed, **fields)
            else:
                record = dataclasses.replace(before, **fields)
            index.save_classes(ledger, dataset.run, selection.classes or [])
            for folder in data.folders:
                index.track(ledger, index.File(folder, "", dataset.run, generation, "", index.DATA))
            return selector.screening.enter(record, before if is_grown else None)

    return NewCore(CoreRows(selection.rows, num_classes), enter, lambda: None)
