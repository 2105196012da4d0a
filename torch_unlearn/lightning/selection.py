"""From a dataset to a core: leave out who was erased, embed the rest, and run the sampler."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from torch_unlearn.core.fixed import full_precision
from torch_unlearn.core.group import Group
from torch_unlearn.core.ids import id_hashes, id_order
from torch_unlearn.core.pool import Pool
from torch_unlearn.core.samplers import BBQ, GeneralBBQ, Sampler, Uniform, describe, query, resolve
from torch_unlearn.data.classes import number_labels
from torch_unlearn.data.embedding import embed
from torch_unlearn.data.encoders import Encoder
from torch_unlearn.data.rows import FINGERPRINT, fingerprint
from torch_unlearn.data.seeding import isolated
from torch_unlearn.data.source import Source
from torch_unlearn.errors import UnlearningError
from torch_unlearn.lightning import preflight
from torch_unlearn.store import layouts
from torch_unlearn.store.ledger import Ledger
from torch_unlearn.store.record import Manifest
from torch_unlearn.store.renaming import check_name
from torch_unlearn.store.roster import DatasetIds

# Under Lightning's logger, so that messages appear wherever its own do.
log = logging.getLogger("lightning.pytorch.torch_unlearn")

_VALIDATION_SAMPLE = 64
_SPREAD = (GeneralBBQ, Uniform, BBQ)


@dataclass(frozen=True)
class Selection:
    """A core, the fixed-point rows of its examples, and the id of the dataset's layout if it needs one."""

    manifest: Manifest
    rows: Tensor
    layout: str | None
    num_classes: int


def surviving_indices(ledger: Ledger | None, roster: DatasetIds) -> list[int]:
    """The indices of the examples that were not erased, in the order of their ids."""
    order = id_order(roster.ids)
    if ledger is None or not (erased := ledger.erased()):
        return order
    if roster.subjects is None and not all(erased.subjects.values()):
        raise UnlearningError(
            f"{ledger.path} has erased subjects, and without `subjects` their examples cannot be left out. "
            "Pass `subjects` to the DataModule or, in a config, to the ImageFolder."
        )
    keep = erased.survivors(ledger.digests(roster.ids, roster.subjects))
    log.info(f"Leaving out {keep.count(False):,} erased example(s), as {ledger.path} records.")
    return [index for index in order if keep[index]]


@dataclass(frozen=True)
class Selector:
    """How to select. `ledger` is None on every rank but the first, and `named` says that the user chose its name."""

    sampler: Sampler
    encoder: Encoder
    num_classes: int | None
    device: torch.device
    group: Group
    ledger: Ledger | None
    named: bool
    loading: dict[str, Any]
    progress: bool

    def select(self, source: Source, classes: Sequence[str | None] | None, validation: Any = None) -> Selection:
        with isolated():
            return self._select(source, classes, validation)

    def _select(self, source: Source, classes: Sequence[str | None] | None, validation: Any) -> Selection:
        roster, group = source.dataset_ids, self.group
        indices = group.on_rank_zero(lambda: self._candidates(roster))
        sampler = resolve(self.sampler, len(indices))
        ids, mine = [roster.ids[index] for index in indices], indices[group.shard(len(indices))]
        progress = self.progress and group.rank == 0
        share = group.on_all_ranks(lambda: embed(source, mine, self.encoder, self.device, self.loading, progress))
        names = [label for labels in group.gather(share.labels) for label in labels]
        fingerprints = np.concatenate(group.gather(share.fingerprints))
        labels, classes = number_labels(names, ids, classes or source.rows.folder_classes, self.num_classes)
        if validation is not None:
            _refuse_shared(Source(validation, None, None, *source.rows.keys), fingerprints)
        layout = group.on_rank_zero(lambda: self._layout(roster, indices, fingerprints))
        pool = Pool(ids, labels.to(self.device), share.rows, self.device, group)
        # A user's sampler may reach for any row, so it gets them all on every rank.
        chosen = query(sampler, pool if group.size == 1 or type(sampler) in _SPREAD else pool.whole())
        places = chosen.tolist()
        manifest = Manifest(
            ids=[ids[place] for place in places],
            subjects=None if roster.subjects is None else [roster.subjects[indices[place]] for place in places],
            labels=labels[chosen.cpu()],
            fingerprints=torch.from_numpy(fingerprints[places]),
            classes=classes,
            sampler=describe(sampler),
        )
        with full_precision(self.device):
            return Selection(manifest, pool.take(chosen), layout, max(len(classes or ()), int(labels.max()) + 1))

    def _candidates(self, roster: DatasetIds) -> list[int]:
        if self.ledger is not None and roster.positional:
            # Blank check bytes match anything, so this refuses a changed length before the slow pass.
            layouts.refuse_shifted(self.ledger, np.zeros(len(roster.ids), dtype=np.uint8))
        if self.ledger is not None and not roster.positional:
            ids, subjects = roster.ids, roster.subjects
            check_name(self.ledger, self.named, lambda other: other.erased().touches(other.digests(ids, subjects)))
        indices = surviving_indices(self.ledger, roster)
        if len(indices) < self.group.size:
            raise UnlearningError(
                f"Only {len(indices)} examples have not been erased, too few to select from. Add data."
            )
        return indices

    def _layout(self, roster: DatasetIds, indices: list[int], fingerprints: NDArray[np.uint8]) -> str | None:
        if self.ledger is None or not roster.positional:
            return None
        checks = np.zeros(len(roster.ids), dtype=np.uint8)
        checks[indices] = np.maximum(fingerprints[:, 0], 1)
        layouts.refuse_shifted(self.ledger, checks)
        check_name(self.ledger, self.named, lambda other: layouts.resembles(other, checks))
        return layouts.store(self.ledger, checks)


def _refuse_shared(validation: Source, fingerprints: NDArray[np.uint8]) -> None:
    """Catch a validation set that was copied from the training set. A few equal examples are only chance."""
    count = len(validation.dataset_ids.ids)
    sample = list(range(0, count, -(-count // _VALIDATION_SAMPLE)))
    known = set(fingerprints.view(f"V{FINGERPRINT}")[:, 0].tolist())
    shared = sum(fingerprint(*example) in known for example in validation.examples(sample, id_hashes([*sample])))
    # Where training examples often repeat each other, new ones are expected to repeat them too.
    if shared / len(sample) > 0.5 + (1 - len(known) / len(fingerprints)):
        preflight.refuse([preflight.VALIDATION])
