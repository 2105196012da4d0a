"""The DataModule that wraps a dataset and takes requests."""

import warnings
from typing import Any, NoReturn

import torch
from lightning.pytorch import LightningDataModule, LightningModule, Trainer
from torch import Tensor
from torch.utils.data import Dataset, Subset

from torch_unlearn.core.ids import Id, distinct
from torch_unlearn.core.labels import MULTILABEL, count_classes
from torch_unlearn.core.receipt import Receipt
from torch_unlearn.data.batches import Batches
from torch_unlearn.data.source import Source
from torch_unlearn.errors import UnlearningError
from torch_unlearn.files.record import RunRecord
from torch_unlearn.lightning.checkpoint_io import GuardedIO
from torch_unlearn.lightning.converting import Converted, arguments_for
from torch_unlearn.lightning.datasets import Datasets
from torch_unlearn.lightning.extension import extend_run
from torch_unlearn.lightning.loaders import listed
from torch_unlearn.lightning.probe import LinearProbe
from torch_unlearn.lightning.run import Run, State
from torch_unlearn.requests.recording import readmit
from torch_unlearn.requests.request import Names, Reference


class UnlearningDataModule(Datasets, Converted):
    """A DataModule that gives the Trainer the core that `SelectiveSampling` picks, and erases people on request.

    Args:
        train_dataset: Any map-style dataset whose rows are (input, label) tuples or dicts, or a DataFrame.
        val_dataset: The validation set. Erased examples are left out of it too. For several sets, or settings of
            their own, pass DataLoaders: one, a list or a dict, with `val_ids` and `val_subjects` arranged alike.
        test_dataset: The test set, likewise.
        ids: An int or string for each example, or the name of a column. By default the file paths of an image
            folder, else the indices. Likewise `val_ids` and `test_ids`.
        subjects: The owner of each example: a list, a mapping from ids, or the name of a column. Likewise
            `val_subjects` and `test_subjects`.
        train_transform: Applied to inputs in training only, under random state seeded by (seed, id, epoch).
        name: The dataset's name. Runs with the same name have the same ids, on your word.
        ledger: The ledger's path, in a folder that exists. By default the project's.
        classes: Class names by number. By default in alphabetical order.
        input_key: Where a row has its input, if not in the usual place: a key of a dict, a place in a tuple, or
            columns of a DataFrame. Likewise `label_key`, which may name a class that stands beside another target.
        balance: Draw each class equally often in a network's training, by the counts of the surviving core.
        sampler: A WeightedRandomSampler with a weight for each class, which is taken to mean `balance=True`.
        loader_options: pin_memory, persistent_workers, prefetch_factor, worker_init_fn, multiprocessing_context
            and timeout, as for a DataLoader.

    Example:
        >>> data = UnlearningDataModule(train_set, subjects=owners)
        >>> Trainer(callbacks=[SelectiveSampling()]).fit(model, data)
        >>> data.unlearn(subjects=["ann"], reference="TICKET-17")
    """

    # The run of the latest fit, and while that is starting, the one before it.
    latest_run: Run | None = None
    _earlier_run: Run | None = None

    @classmethod
    def from_datamodule(
        cls, own: LightningDataModule, ids: Any = None, subjects: Any = None, **options: Any
    ) -> "UnlearningDataModule":
        """Take over a project's own DataModule: its datasets, the settings of its loaders, and its batch hooks.

        Args:
            own: The DataModule. Its `prepare_data` and `setup` are called now, the latter under a fixed seed.
            ids: As for the constructor. Values for the whole of a dataset that `own` splits, or the name of that
                dataset's attribute or column, serve the validation and test sets too. Likewise `subjects`.
            options: Further arguments of the constructor, which take precedence over what the loaders say.

        Returns:
            The DataModule to fit with.

        Raises:
            UnlearningError: If something cannot be carried over, such as a batch sampler. It names each such thing.

        Example:
            >>> data = UnlearningDataModule.from_datamodule(MyDataModule(), subjects="patient")
        """
        data = cls(**arguments_for(own, ids, subjects, options))
        data.stand_in_for(own)
        return data

    def __getstate__(self) -> dict[str, Any]:
        """A copy has the datasets and the ledger. It answers for no model until it is fitted."""
        ledger = self.ledger if self.found_ledger is None else self.found_ledger.path
        return (
            vars(self) | dict.fromkeys(("trainer", "found_ledger", "latest_run", "_earlier_run")) | {"ledger": ledger}
        )

    @property
    def run(self) -> Run:
        if self.latest_run is None:
            raise UnlearningError(
                "This DataModule has not been fitted. Call trainer.fit with the SelectiveSampling callback first, "
                "or use unlearn_checkpoint for a saved model."
            )
        return self.latest_run

    @property
    def train_dataset(self) -> Any:
        """The training set or, during a fit, its core."""
        dataset = self.source.rows.dataset
        return Subset(dataset, self.queried_indices) if self.latest_run and self.latest_run.is_busy else dataset

    @property
    def queried_ids(self) -> list[Id]:
        """The ids in the surviving core."""
        return list(self.run.read_core().manifest.ids)

    @property
    def queried_indices(self) -> list[int]:
        """Their indices in the training set."""
        return self.source.indices_of(self.queried_ids)

    @property
    def queried_subjects(self) -> list[Id]:
        """The subjects who own something of the surviving core."""
        if (subjects := self.run.read_core().manifest.subjects) is None:
            raise UnlearningError("This run was given no `subjects`. Pass them to the DataModule, and fit again.")
        return list(distinct(subjects).values())

    @property
    def class_counts(self) -> Tensor:
        """How many examples of each class the surviving core holds. Take loss weights from this, in `setup`."""
        record = self.run.read_core()
        return torch.from_numpy(count_classes(record.manifest.labels, record.num_classes))

    def unlearn(
        self,
        indices: Any = None,
        *,
        ids: Any = None,
        subjects: Any = None,
        reference: Reference = None,
        purge: bool = False,
    ) -> Receipt:
        """Erase examples or people. The model is retrained, in place and once, only if it used some of them.

        Under `ddp`, every rank must make the call. An empty request finishes whatever is pending.

        Args:
            indices: Indices in the training set.
            ids: Ids of training, validation or test examples.
            subjects: People, all of whose examples are to go.
            reference: Your ticket's number, or a mapping from names to their own. The ledger keeps it in clear.
            purge: Delete the stale files that cannot be updated, other programs' too.

        Returns:
            A receipt. It is not `done` while a file still holds an erased example.

        Raises:
            PendingError: If the request was recorded and could not be finished.
            UnlearningError: If the request was refused, which changes nothing.

        Example:
            >>> data.unlearn(subjects=["ann"], reference="TICKET-17").done
            True
        """
        with self.run.driver(purge) as driver:
            receipt = driver.erase(Names(indices, ids, subjects, reference))
        if not receipt.done:
            warnings.warn(f"The request is pending. {' '.join(receipt.pending)}", stacklevel=2)
        return receipt

    def reselect(
        self, train_dataset: Dataset | None = None, *, ids: Any = None, subjects: Any = None, drop_missing: bool = False
    ) -> None:
        """Select a new core from all that was not erased, and train anew: the same as a first fit on that data.

        Args:
            train_dataset: A grown dataset in place of the first, with `ids` and `subjects` if that had them.
            drop_missing: Go on even if the dataset lacks examples of the core. To add new data alone, use `extend`.

        Raises:
            PendingError: If the new core was recorded and the training or a file could not be finished.
            UnlearningError: If the reselection was refused, which changes nothing.

        Example:
            >>> data.reselect()
        """
        if train_dataset is None and (ids is not None or subjects is not None):
            raise UnlearningError("`ids` and `subjects` describe a new dataset. Pass that too.")
        training_set = self.training_set if train_dataset is None else (train_dataset, listed(ids), listed(subjects))
        with self.run.driver() as driver:
            driver.renew("reselect", lambda: self.run.select_again(training_set, self.run.current, drop_missing))

    def extend(self, train_dataset: Dataset | None = None, *, ids: Any = None, subjects: Any = None) -> None:
        """Query new examples against the core, keep all of that core, and train once. The old data may be gone.

        A share in the sampler is one of the new examples, and a count limits the whole core. A network needs its
        core's examples still. Under `ddp`, every rank must make the call.

        Args:
            train_dataset: The new data, which joins the training set. By default the training set itself, as it is now.
            ids: Ids that no earlier example had. Where the run goes by position, by default the next positions.
            subjects: The owner of each new example, if the run has subjects.

        Raises:
            PendingError: If the grown core was recorded and the training or a file could not be finished.
            UnlearningError: If the extension was refused, which changes nothing.

        Example:
            >>> data.extend(this_week, ids=file_names, subjects=owners)
        """
        if train_dataset is None and (ids is not None or subjects is not None):
            raise UnlearningError("`ids` and `subjects` describe a new dataset. Pass that too.")
        run, new = self.run, None if train_dataset is None else (train_dataset, listed(ids), listed(subjects))
        with run.driver() as driver:
            driver.renew("extend", lambda: extend_run(self, run.trainer, run.model, new, run.current))

    def readmit(self, indices: Any = None, *, ids: Any = None, subjects: Any = None) -> None:
        """Undo a mistaken erasure, on the record. The examples can come back at the next `reselect()` or fit.

        Args:
            indices: Indices in the training set. These, `ids` and `subjects` are as for `unlearn`.

        Example:
            >>> data.readmit(subjects=["ann"])
        """
        with self.run.driver() as driver:
            names = Names(indices, ids, subjects)
            driver.on_rank_zero(lambda: readmit(driver.ledger, driver.record, driver.splits, names))

    def setup(self, stage: str) -> None:
        if (trainer := self.trainer) is None:
            return
        self.share_trainer(trainer)
        model, run = trainer.lightning_module, self.latest_run
        guard = GuardedIO(trainer, self)
        if stage != "fit":
            trainer.strategy.checkpoint_io = guard
            if run is None and isinstance(model, LinearProbe) and model.record and model.loaded_from:
                guard.join_ledger(model.record, model.loaded_from)
                self.adopt(trainer, model, model.record)
            return
        if run is None or run.state is not State.RETRAINING:
            new = Run(self, trainer, model)
            new.prepare(guard)
            new.start()
            self.source, self.held_out = self.read_sources(*self.training_set)
            self._earlier_run, self.latest_run = run, new
        self.run.on_setup()

    def adopt(self, trainer: Trainer, model: LightningModule, record: RunRecord) -> Run:
        """Answer for a model whose record comes from a checkpoint."""
        self.latest_run = Run(self, trainer, model)
        self.latest_run.take(record)
        return self.latest_run

    def on_fit_over(self, has_failed: bool) -> None:
        """End the latest fit. If it was refused before it trained, the one before it still stands."""
        if self.latest_run is not None and not self.latest_run.on_fit_over(has_failed):
            self.latest_run = self._earlier_run
        self._earlier_run = None

    def state_dict(self) -> dict[str, Any]:
        """The core's ids, subjects, labels and digests, and the frozen settings."""
        learner = self.latest_run and self.latest_run.learner
        return {name: torch.from_numpy(a) for name, a in learner.record.manifest.state().items()} if learner else {}

    def load_state_dict(self, state_dict: dict[str, Any]) -> NoReturn:
        raise UnlearningError("A core is restored together with its model. Pass ckpt_path to the Trainer.")

    @classmethod
    def load_from_checkpoint(cls, *_: Any, **__: Any) -> NoReturn:
        raise UnlearningError(
            "A core is restored together with its model. Make the DataModule as for the first fit, and pass "
            "ckpt_path to the Trainer."
        )

    def train_dataloader(self) -> Any:
        return self.run.train_loader()

    def held_out_batches(self, source: Source, whole: bool) -> Batches:
        run, model = self.latest_run, self.trainer.lightning_module if self.trainer else None
        if run is not None and run.model is model and run.state is not State.STARTING:
            run.check_usable()
        record = model.record if isinstance(model, LinearProbe) else None
        record = record or (run.select_once() if run else None)
        classes = record.manifest.classes if record else self.classes or self.source.rows.class_names
        indices = range(len(source.dataset_ids.ids)) if whole or run is None else run.usable(source)
        if not isinstance(model, LinearProbe):
            return self.batches(source, indices, classes)
        width = record.num_classes if record and model.task == MULTILABEL else model.label_width
        return self.batches(source, indices, classes, model.preparation, width)
