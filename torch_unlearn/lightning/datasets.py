"""The part of the DataModule that knows the datasets, makes their loaders and finds the ledger."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import torch
from lightning.pytorch import LightningDataModule, Trainer
from torch.utils.data import DataLoader, Dataset

from torch_unlearn.core.group import Group
from torch_unlearn.core.ids import id_hashes
from torch_unlearn.core.limits import check_count
from torch_unlearn.data.batches import Batches, EpochBatchSampler
from torch_unlearn.data.classes import Numbering
from torch_unlearn.data.keys import Key
from torch_unlearn.data.preparation import Preparation
from torch_unlearn.data.source import Source, default_name
from torch_unlearn.data.workers import unchanged
from torch_unlearn.errors import UnlearningError
from torch_unlearn.lightning.saving import output_folders
from torch_unlearn.requests.screening import Screening
from torch_unlearn.store import files
from torch_unlearn.store.finding import ledger_for_run
from torch_unlearn.store.index import FileIndex
from torch_unlearn.store.record import RunRecord
from torch_unlearn.store.scopes import Scope

_WORKER_OPTIONS = ("worker_init_fn", "multiprocessing_context", "prefetch_factor", "timeout")
_LOADER_OPTIONS = (*_WORKER_OPTIONS, "pin_memory", "persistent_workers")


def listed(values: Any) -> Any:
    """Ids or subjects in a form that can be read again."""
    return list(values) if isinstance(values, Iterator) else values


class Datasets(LightningDataModule):
    """The datasets of an `UnlearningDataModule`, whose docstring has the arguments.

    Attributes:
        source: The training set.
        held_out: The validation and test sets, under "val" and "test".
        index: The index of the ledger that was first used, whichever Trainer comes later.
        held_out_beside: Once new data has joined, the first training set, which gave the held-out sets their
            default ids and subjects.
    """

    held_out_beside: Source | None = None

    def __init__(
        self,
        train_dataset: Dataset,
        val_dataset: Dataset | None = None,
        test_dataset: Dataset | None = None,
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
        **loader_options: Any,
    ) -> None:
        super().__init__()
        check_count(batch_size, "batch_size")
        check_count(num_workers, "num_workers", least=0)
        if unknown := sorted(loader_options.keys() - _LOADER_OPTIONS):
            raise UnlearningError(
                f"The options {unknown} are unknown or would take the order of training out of the seed's hands."
            )
        self.val_dataset, self.test_dataset = val_dataset, test_dataset
        self.row_keys = input_key, label_key
        self._held_out_names = {
            "val": (listed(val_ids), listed(val_subjects)),
            "test": (listed(test_ids), listed(test_subjects)),
        }
        self.training_set = train_dataset, listed(ids), listed(subjects)
        self.is_named = bool(name)
        self.ledger, self.classes = ledger, classes
        self.batch_size, self.num_workers, self.shuffle, self.drop_last = batch_size, num_workers, shuffle, drop_last
        self.train_transform, self.collate_fn, self.loader_options = train_transform, collate_fn, loader_options
        self.source, self.held_out = self.read_sources(*self.training_set)
        self.name: str = name or default_name(train_dataset)
        self.index: FileIndex | None = None
        if val_dataset is None and type(self).val_dataloader is Datasets.val_dataloader:
            # Lightning takes a hook that is not overridden to mean that there is no such data.
            self.val_dataloader = partial(LightningDataModule.val_dataloader, self)  # type: ignore[method-assign]

    def read_training_set(self, dataset: Any, ids: Any, subjects: Any) -> Source:
        return Source(dataset, ids, subjects, self.row_keys, loading=self.worker_options())

    def read_sources(self, dataset: Any, ids: Any, subjects: Any) -> tuple[Source, dict[str, Source]]:
        """A training set and the held-out sets, as they are now. A dataset may have grown in place."""
        train, held_out = self.read_training_set(dataset, ids, subjects), {}
        for split, other in (("val", self.val_dataset), ("test", self.test_dataset)):
            names = self._held_out_names[split]
            if other is not None:
                held_out[split] = Source(
                    other, *names, self.row_keys, split, self.held_out_beside or train, self.worker_options()
                )
            elif any(given is not None for given in names):
                raise UnlearningError(
                    f"`{split}_ids` and `{split}_subjects` describe `{split}_dataset`. Pass that too."
                )
        for source in (train, *held_out.values()):
            source.rows.is_padded = self.collate_fn is not None
        return train, held_out

    @property
    def splits(self) -> list[Source]:
        return [self.source, *self.held_out.values()]

    @property
    def own_index(self) -> FileIndex:
        """The ledger's index, for code that runs on the first rank once it has been opened."""
        assert self.index is not None
        return self.index

    def open_index(self, trainer: Trainer) -> FileIndex | None:
        """The ledger's index, on the first rank."""
        if self.index is None and trainer.is_global_zero:
            root = files.locate(trainer.default_root_dir).resolve()
            self.index = FileIndex(ledger_for_run(root, output_folders(trainer), self.ledger))
        return self.index

    def survivors(self, source: Source, record: RunRecord, writes: bool) -> Sequence[int]:
        """The indices of a held-out set that are not erased. If it `writes`, the ledger learns the others' content."""
        if self.index is None:
            return range(len(source.dataset_ids.ids))
        screening = Screening(self.index, source, record.dataset, self.is_named, Scope.of(record))
        keep = screening.survivors(may_read_erased=writes)
        if writes and not keep.all():
            with self.index.ledger.lock():
                screening.save()
        return keep.nonzero()[0].tolist()

    def worker_options(self) -> dict[str, Any]:
        options = {name: value for name, value in self.loader_options.items() if name in _WORKER_OPTIONS}
        return options | {"num_workers": self.num_workers}

    def _loader(self, batches: Batches, **order: Any) -> DataLoader[Any]:
        # With its own generator, a loader draws nothing from the global one, whatever its workers do.
        options = {"collate_fn": unchanged, "generator": torch.Generator(), "num_workers": self.num_workers}
        return DataLoader(batches, **order, **options, **self.loader_options)  # type: ignore[arg-type]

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
        order = EpochBatchSampler(batches, self.batch_size, self.shuffle, self.drop_last, group, epoch)
        return self._loader(batches, batch_size=None, sampler=order)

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
        numbering = Numbering(classes, width)
        return Batches(
            source.rows, indices, ids, id_hashes(ids), numbering, collate=self.collate_fn, preparation=preparation
        )

    def held_out_batches(self, split: str, whole: bool) -> Batches:
        """The validation or test set, without its erased examples unless it is wanted `whole`."""
        raise NotImplementedError

    def val_dataloader(self) -> DataLoader[Any]:
        return self._loader(self.held_out_batches("val", whole=False), batch_size=self.batch_size)

    def test_dataloader(self) -> DataLoader[Any]:
        return self._loader(self.held_out_batches("test", whole=False), batch_size=self.batch_size)

    def predict_dataloader(self) -> DataLoader[Any]:
        """The test set or, without one, the validation set. It is whole, so that predictions keep their indices."""
        split = "val" if self.test_dataset is None and self.val_dataset is not None else "test"
        return self._loader(self.held_out_batches(split, whole=True), batch_size=self.batch_size)
