"""The part of the DataModule that knows the datasets, makes their loaders and finds the ledger."""

import uuid
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import torch
from lightning.pytorch import LightningDataModule, Trainer
from torch.utils.data import DataLoader, Dataset

from torch_unlearn.core.group import Group
from torch_unlearn.core.ids import id_hashes
from torch_unlearn.core.limits import check_count
from torch_unlearn.data.batches import Batches, EpochBatchSampler, sampler_weights
from torch_unlearn.data.classes import Numbering
from torch_unlearn.data.folders import is_folder, leaves
from torch_unlearn.data.keys import Key
from torch_unlearn.data.preparation import Preparation
from torch_unlearn.data.source import Source, default_name, unchanged
from torch_unlearn.errors import UnlearningError
from torch_unlearn.files import disk, tracking
from torch_unlearn.files.project import ledger_for_run
from torch_unlearn.files.record import RunRecord
from torch_unlearn.ledger.cores import Dataset as DatasetEntry
from torch_unlearn.ledger.ledger import Ledger
from torch_unlearn.lightning.loaders import (
    LOADER_OPTIONS,
    WORKER_OPTIONS,
    HeldOut,
    Loaders,
    arranged_like,
    held_out_sets,
    listed,
)
from torch_unlearn.lightning.saving import output_folders
from torch_unlearn.requests.screening import Screening


class Datasets(LightningDataModule):
    """The datasets of an `UnlearningDataModule`, whose docstring has the arguments.

    Attributes:
        source: The training set.
        held_out: The validation and test sets, under "val" and "test", and further ones under "val/set2" and so on.
        sampler_weights: Those of the sampler that `balance` stands in for, which a selection checks.
        found_ledger: The ledger that was first used, whichever Trainer comes later.
        held_out_beside: Once new data has joined, the first training set, which gave the held-out sets their
            default ids and subjects.
    """

    held_out_beside: Source | None = None

    def __init__(
        self,
        train_dataset: Dataset,
        val_dataset: Dataset | Loaders | None = None,
        test_dataset: Dataset | Loaders | None = None,
        ids: Any = None,
        subjects: Any = None,
        batch_size: int = 128,
        num_workers: int = 0,
        train_transform: Callable | None = None,
        name: str | None = None,
        ledger: str | Path | None = None,
        *,
        val_ids: Any = None,
        val_subjects: Any = None,
        test_ids: Any = None,
        test_subjects: Any = None,
        classes: list[str | None] | None = None,
        input_key: Key = None,
        label_key: Key = None,
        collate_fn: Callable | None = None,
        shuffle: bool = True,
        drop_last: bool = False,
        balance: bool = False,
        sampler: Any = None,
        **loader_options: Any,
    ) -> None:
        super().__init__()
        check_count(batch_size, "batch_size")
        check_count(num_workers, "num_workers", least=0)
        if unknown := sorted(loader_options.keys() - LOADER_OPTIONS):
            raise UnlearningError(
                f"The options {unknown} are unknown or would take the order of training out of the seed's hands."
            )
        self.val_dataset, self.test_dataset = val_dataset, test_dataset
        self.row_keys = input_key, label_key
        self._held_out_names = {
            "val": (listed(val_ids), listed(val_subjects)),
            "test": (listed(test_ids), listed(test_subjects)),
        }
        self.balance = balance or sampler is not None
        self.training_set = train_dataset, listed(ids), listed(subjects)
        self.is_named = bool(name)
        self.ledger, self.classes = ledger, classes
        self.batch_size, self.num_workers, self.shuffle, self.drop_last = batch_size, num_workers, shuffle, drop_last
        self.train_transform, self.collate_fn, self.loader_options = train_transform, collate_fn, loader_options
        self.source, self.held_out = self.read_sources(*self.training_set)
        self.name: str = name or default_name(train_dataset)
        self.found_ledger: Ledger | None = None
        self.sampler_weights = None if sampler is None else sampler_weights(sampler, len(self.source.dataset_ids.ids))
        if val_dataset is None and type(self).val_dataloader is Datasets.val_dataloader:
            # Lightning takes a hook that is not overridden to mean that there is no such data.
            self.val_dataloader = partial(LightningDataModule.val_dataloader, self)  # type: ignore[method-assign]

    def read_training_set(self, dataset: Any, ids: Any, subjects: Any) -> Source:
        train = Source(dataset, ids, subjects, self.row_keys, loading=self.worker_options())
        train.rows.is_padded = self.collate_fn is not None
        return train

    def read_sources(self, dataset: Any, ids: Any, subjects: Any) -> tuple[Source, dict[str, Source]]:
        """A training set and the held-out sets, as they are now. A dataset may have grown in place."""
        train, held_out, loading = self.read_training_set(dataset, ids, subjects), {}, self.worker_options()
        beside = self.held_out_beside or train
        for name, other in self._held_out_sets().items():
            held_out[name] = Source(other.dataset, other.ids, other.subjects, self.row_keys, name, beside, loading)
            held_out[name].rows.is_padded = other.settings.get("collate_fn", self.collate_fn) is not None
        return train, held_out

    def _held_out_sets(self) -> dict[str, HeldOut]:
        validation = held_out_sets("val", self.val_dataset, *self._held_out_names["val"])
        return validation | held_out_sets("test", self.test_dataset, *self._held_out_names["test"])

    def sets_of(self, split: str) -> list[Source]:
        """All the sets of "val" or of "test"."""
        return [source for name, source in self.held_out.items() if name.startswith(split)]

    @property
    def splits(self) -> list[Source]:
        return [self.source, *self.held_out.values()]

    @property
    def folders(self) -> list[Path]:
        """The image folders that the sets are read from, which a search for models leaves out."""
        parts = (part for source in self.splits for part in leaves(source.rows.dataset))
        return [Path(part.root).resolve() for part in parts if is_folder(part)]

    @property
    def own_ledger(self) -> Ledger:
        """The ledger, for code that runs on the first rank once it has been opened."""
        assert self.found_ledger is not None
        return self.found_ledger

    def ledger_for(self, trainer: Trainer, make: bool) -> Ledger | None:
        root = disk.locate(trainer.default_root_dir).resolve()
        return self.found_ledger or ledger_for_run(root, output_folders(trainer), self.folders, self.ledger, make)

    def open_ledger(self, trainer: Trainer) -> None:
        """Find or make the ledger, on the first rank."""
        self.found_ledger = self.ledger_for(trainer, make=True) if trainer.is_global_zero else None

    def described(self, source: Source, before: RunRecord | None) -> DatasetEntry:
        """A training set as the ledger is to know it, for a new run or for the next generation of one."""
        ids, keeps_name = source.dataset_ids, before is not None and not self.is_named
        name, is_named = (before.dataset, before.is_named) if before and keeps_name else (self.name, self.is_named)
        run = before.run if before else uuid.uuid4().hex
        return DatasetEntry("", run, name, is_named, ids.positional, ids.subjects is not None, len(ids.ids))

    def survivors(self, source: Source, record: RunRecord, writes: bool) -> Sequence[int]:
        """The indices of a run's set that are not erased. If it `writes`, the ledger learns the others' content."""
        if self.found_ledger is None:
            return range(len(source.dataset_ids.ids))
        screening = Screening(self.found_ledger, tracking.dataset_of(self.found_ledger, record), [source])
        keep = screening.survivors(reads_erased=writes)
        if writes and not keep.all():
            screening.learn(record.selection)
        return keep.nonzero()[0].tolist()

    def worker_options(self) -> dict[str, Any]:
        options = {name: value for name, value in self.loader_options.items() if name in WORKER_OPTIONS}
        return options | {"num_workers": self.num_workers}

    def _settings(self, source: Source) -> dict[str, Any]:
        """How a dataset is loaded: as the training set is, unless it came with a loader."""
        usual = {"batch_size": self.batch_size, "num_workers": self.num_workers, "collate_fn": self.collate_fn}
        name = next((name for name, other in self.held_out.items() if other is source), None)
        return usual | self.loader_options | (self._held_out_sets()[name].settings if name else {})

    def _loader(self, source: Source, batches: Batches, **order: Any) -> DataLoader[Any]:
        # With its own generator, a loader draws nothing from the global one, whatever its workers do.
        own: dict[str, Any] = {"collate_fn": unchanged, "generator": torch.Generator()}
        return DataLoader(batches, **self._settings(source) | own | order)

    def core_loader(self, record: RunRecord, group: Group, epoch: int) -> DataLoader[Any]:
        """The batches that train a network."""
        ids, numbering = record.manifest.ids, Numbering(record.manifest.classes)
        batches = Batches(
            self.source.rows,
            self.source.indices_of(ids),
            ids,
            id_hashes(ids),
            numbering,
            record.seed,
            self.train_transform,
            self.collate_fn,
        )
        balance = record.manifest.labels if self.balance else None
        order = EpochBatchSampler(batches, self.batch_size, self.shuffle, self.drop_last, group, epoch, balance)
        return self._loader(self.source, batches, batch_size=None, sampler=order)

    def batches(
        self,
        source: Source,
        indices: Sequence[int],
        classes: Sequence[str | None] | None,
        preparation: Preparation | None = None,
        width: int | None = None,
    ) -> Batches:
        """Some examples as a model is evaluated on them. With a `width`, each label becomes that many flags."""
        ids = [source.dataset_ids.ids[index] for index in indices]
        numbering, collate = Numbering(classes, width), self._settings(source)["collate_fn"]
        return Batches(source.rows, indices, ids, id_hashes(ids), numbering, collate=collate, preparation=preparation)

    def held_out_batches(self, source: Source, whole: bool) -> Batches:
        """A validation or test set, without its erased examples unless it is wanted `whole`."""
        raise NotImplementedError

    def _held_out_loaders(self, split: str, whole: bool) -> Any:
        if not (sources := self.sets_of(split)):
            raise UnlearningError(f"This DataModule has no {split}_dataset. Pass one.")
        made = [self._loader(source, self.held_out_batches(source, whole)) for source in sources]
        return arranged_like(self.val_dataset if split == "val" else self.test_dataset, made)

    def val_dataloader(self) -> Any:
        return self._held_out_loaders("val", whole=False)

    def test_dataloader(self) -> Any:
        return self._held_out_loaders("test", whole=False)

    def predict_dataloader(self) -> Any:
        """The test set or, without one, the validation set. It is whole, so that predictions keep their indices."""
        split = "val" if self.test_dataset is None and self.val_dataset is not None else "test"
        return self._held_out_loaders(split, whole=True)
