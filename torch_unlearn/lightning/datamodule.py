"""The DataModule that wraps a dataset and takes requests."""

import warnings
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from lightning.pytorch import LightningDataModule, Trainer
from torch.utils.data import DataLoader, Dataset

from torch_unlearn.core.ids import Id, id_hashes
from torch_unlearn.core.limits import check_count
from torch_unlearn.core.receipt import Receipt
from torch_unlearn.data.batches import Batches, EpochBatchSampler
from torch_unlearn.data.classes import Numbering
from torch_unlearn.data.embedding import unchanged
from torch_unlearn.data.rows import Rows, check_dataset
from torch_unlearn.data.source import Source, default_name
from torch_unlearn.errors import UnlearningError
from torch_unlearn.lightning.custody import Custody
from torch_unlearn.lightning.forgetting import Forgetting
from torch_unlearn.lightning.probe import LinearProbe
from torch_unlearn.lightning.run import Run
from torch_unlearn.lightning.saving import GuardedIO
from torch_unlearn.store.readmission import readmit
from torch_unlearn.store.roster import parse_request

_WORKER_OPTIONS = ("worker_init_fn", "multiprocessing_context", "prefetch_factor", "timeout")
_LOADER_OPTIONS = (*_WORKER_OPTIONS, "pin_memory", "persistent_workers")


class UnlearningDataModule(LightningDataModule):
    """Gives the Trainer the core that `SelectiveSampling` picks, and erases examples on request.

    Args:
        train_dataset: Any map-style dataset whose rows are (input, label) tuples or dicts.
        ids: An int or string for each example, or the name of a column. By default the file paths of an image
            folder, else the indices.
        subjects: The owner of each example: a list, a mapping from ids, or the name of a column.
        train_transform: Applied to inputs in training only, under random state seeded by (seed, id, epoch).
        name: The dataset's name in the ledger. By default its folder's name or its class name.
        ledger: The ledger's path. By default unlearning.sqlite in the Trainer's root folder.
        classes: Class names by number. By default in alphabetical order.
        input_key: Which entry of a dict row is the input, if not one of the usual names. Likewise `label_key`.
        loader_options: pin_memory, persistent_workers, prefetch_factor, worker_init_fn, multiprocessing_context
            and timeout, as for a DataLoader.
    """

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
        classes: list[str | None] | None = None,
        input_key: str | None = None,
        label_key: str | None = None,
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
        for dataset, what in ((val_dataset, "validation set"), (test_dataset, "test set")):
            if dataset is not None:
                check_dataset(dataset, what)
        self.source = Source(train_dataset, ids, subjects, input_key, label_key)
        self.val_dataset, self.test_dataset = val_dataset, test_dataset
        self.name: str = name or default_name(train_dataset)
        self.named = bool(name)
        self.ledger, self.classes = ledger, classes
        self.batch_size, self.num_workers, self.shuffle, self.drop_last = batch_size, num_workers, shuffle, drop_last
        self.train_transform, self.collate_fn, self.loader_options = train_transform, collate_fn, loader_options
        self.custody = Custody(self)
        if val_dataset is None and type(self).val_dataloader is UnlearningDataModule.val_dataloader:
            # Lightning takes a hook that is not overridden to mean that there is no such data.
            self.val_dataloader = partial(LightningDataModule.val_dataloader, self)  # type: ignore[method-assign]

    @property
    def train_dataset(self) -> Any:
        return self.source.rows.dataset

    @property
    def run(self) -> Run:
        if self.custody.run is None:
            raise UnlearningError(
                "This DataModule has not been fitted. Call trainer.fit with the SelectiveSampling callback first, "
                "or use unlearn_checkpoint for a saved model."
            )
        return self.custody.run

    @property
    def queried_ids(self) -> list[Id]:
        """The ids in the surviving core."""
        return list(self.run.current.manifest.ids)

    @property
    def queried_indices(self) -> list[int]:
        """Their indices in the training set."""
        return self.source.indices_of(self.queried_ids)

    def unlearn(self, indices: Any = None, *, ids: Any = None, subjects: Any = None, purge: bool = False) -> Receipt:
        """Erase examples. The model is retrained, in place and once, only if some are in its core.

        Stale checkpoints and exports of this run are replaced. Those of other runs are mended where that needs no
        training; otherwise the receipt is pending and names them, unless `purge` allows deleting them.
        Under `ddp`, every rank must make the call.
        """
        receipt = Forgetting(self.run).unlearn(indices, ids, subjects, purge)
        if not receipt.done:
            warnings.warn(f"The request is pending. {' '.join(receipt.pending)}", stacklevel=2)
        return receipt

    def reselect(self, train_dataset: Dataset | None = None, *, ids: Any = None, subjects: Any = None) -> None:
        """Select a new core from all that was not erased, and train anew: the same as a first fit on that data.

        To take in new examples, pass the grown dataset, with `ids` and `subjects` if the first one had them.
        """
        source = self.source
        if train_dataset is not None:
            source = Source(train_dataset, ids, subjects, *source.rows.keys)
        elif ids is not None or subjects is not None:
            raise UnlearningError("`ids` and `subjects` describe a new dataset. Pass that too.")
        Forgetting(self.run).reselect(source)

    def readmit(self, indices: Any = None, *, ids: Any = None, subjects: Any = None) -> None:
        """Undo a mistaken erasure, on the record. The examples can come back at the next `reselect()` or fit."""
        run, roster = self.run, self.source.dataset_ids
        request = parse_request(indices, ids, subjects, roster, roster.positional, None)
        run.group.on_rank_zero(lambda: run.catalogue and readmit(run.catalogue.ledger, request))

    def setup(self, stage: str) -> None:
        if self.trainer is not None:
            self.custody.on_setup(self.trainer, stage == "fit")
            self.guard(self.trainer)

    def guard(self, trainer: Trainer) -> None:
        trainer.strategy.checkpoint_io = GuardedIO(trainer, self.custody)

    def state_dict(self) -> dict[str, Any]:
        """The core's ids, subjects, labels and fingerprints, and the frozen settings."""
        run = self.custody.run
        return run.record.manifest.state() if run and run.record else {}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        raise UnlearningError("A core is restored together with its model. Pass ckpt_path to the Trainer.")

    def without_own_state(self, checkpoint: dict[str, Any]) -> dict[str, Any]:
        """Lightning files the state under the class name, where a subclass would miss it. The record has it."""
        return {name: value for name, value in checkpoint.items() if name != type(self).__qualname__}

    def worker_options(self) -> dict[str, Any]:
        options = {name: value for name, value in self.loader_options.items() if name in _WORKER_OPTIONS}
        return options | {"num_workers": self.num_workers}

    def _loader(self, batches: Batches, **order: Any) -> DataLoader[Any]:
        # With its own generator, a loader draws nothing from the global one, whatever its workers do.
        options = {"collate_fn": unchanged, "generator": torch.Generator(), "num_workers": self.num_workers}
        return DataLoader(batches, **order, **options, **self.loader_options)  # type: ignore[arg-type]

    def train_dataloader(self) -> Any:
        run = self.run
        run.select_once()
        if run.probe is not None:
            # The head was solved at selection. One empty step lets the Trainer validate and save as usual.
            return range(1)
        manifest = run.current.manifest
        indices, numbering = self.source.indices_of(manifest.ids), Numbering(manifest.classes)
        batches = Batches(
            self.source.rows,
            indices,
            manifest.ids,
            id_hashes(manifest.ids),
            numbering,
            run.current.seed,
            self.train_transform,
            self.collate_fn,
        )
        tickets = EpochBatchSampler(
            batches, self.batch_size, self.shuffle, self.drop_last, run.group, run.trainer.current_epoch
        )
        return self._loader(batches, batch_size=None, sampler=tickets)

    def _held_out(self, dataset: Any, what: str) -> DataLoader[Any]:
        if dataset is None:
            raise UnlearningError(f"This DataModule has no {what}. Pass one.")
        run, rows = self.custody.run, Rows(dataset, *self.source.rows.keys)
        model = self.trainer.lightning_module if self.trainer else None
        if run is not None and run.model is model:
            run.check_usable()
        record = getattr(model, "record", None) if isinstance(model, LinearProbe) else run and run.record
        classes = record.manifest.classes if record else self.classes or self.source.rows.folder_classes
        encoder = model.encoder if isinstance(model, LinearProbe) else None
        places = range(len(dataset))
        hashes = np.arange(len(dataset), dtype=np.uint64)
        batches = Batches(rows, places, places, hashes, Numbering(classes), collate=self.collate_fn, encoder=encoder)
        return self._loader(batches, batch_size=self.batch_size)

    def val_dataloader(self) -> DataLoader[Any]:
        return self._held_out(self.val_dataset, "val_dataset")

    def test_dataloader(self) -> DataLoader[Any]:
        return self._held_out(self.test_dataset, "test_dataset")

    def predict_dataloader(self) -> DataLoader[Any]:
        """The test set or, without one, the validation set."""
        return self._held_out(self.val_dataset if self.test_dataset is None else self.test_dataset, "test_dataset")
