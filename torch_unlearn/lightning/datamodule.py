"""The DataModule that wraps a dataset and takes requests, and the plugin that its checkpoints pass through."""

import copy
import warnings
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, NoReturn

import torch
from lightning.pytorch import LightningDataModule, LightningModule, Trainer
from lightning.pytorch.utilities.model_helpers import is_overridden
from torch import Tensor
from torch.utils.data import Dataset, Subset

from torch_unlearn.core.group import Group
from torch_unlearn.core.ids import Id, distinct
from torch_unlearn.core.labels import count_classes
from torch_unlearn.core.receipt import Receipt
from torch_unlearn.data.batches import Batches
from torch_unlearn.data.keys import Key
from torch_unlearn.data.source import Source
from torch_unlearn.errors import UnlearningError
from torch_unlearn.files import checkpoints, disk, tracking
from torch_unlearn.files.project import find_ledger, lost
from torch_unlearn.files.record import KEY, RunRecord
from torch_unlearn.files.search import locked_search
from torch_unlearn.files.walk import Walk
from torch_unlearn.ledger.ledger import Ledger
from torch_unlearn.lightning import _compat, converted
from torch_unlearn.lightning.datasets import Datasets, Given, Loaders, arranged_like
from torch_unlearn.lightning.guard import is_watched, watch
from torch_unlearn.lightning.linear_probe import LinearProbe
from torch_unlearn.lightning.network_run import NetworkRun
from torch_unlearn.lightning.outputs import TrackedIO, as_saved
from torch_unlearn.lightning.probe_run import ProbeRun
from torch_unlearn.lightning.run import Run, State
from torch_unlearn.places import is_server
from torch_unlearn.requests.recording import readmit
from torch_unlearn.requests.request import Names, Reference


def kind_of_run(model: LightningModule | None) -> type[Run]:
    """The one place where a model is asked whether it is a probe or a network."""
    return ProbeRun if isinstance(model, LinearProbe) else NetworkRun


def check_kind(model: LightningModule, record: RunRecord, path: Path) -> None:
    if record.kind != kind_of_run(model).kind:
        raise UnlearningError(
            f"{path} holds another kind of model than a {type(model).__name__}. Use one that matches."
        )


class UnlearningDataModule(LightningDataModule):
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
        ledger: The ledger's path, in a folder that exists, or its postgresql:// URL. By default the project's.
        classes: Class names by number. By default in alphabetical order.
        input_key: Where a row has its input, if not in the usual place: a key of a dict, a place in a tuple, or
            columns of a DataFrame. Likewise `label_key`, which may name a class that stands beside another target.
        balance: Draw each class equally often in a network's training, by the counts of the surviving core.
        per_class: Draw batches with this many examples of each of their classes, as metric learning needs.
        val_steers: Whether the validation that runs in a network's fit counts as used, so that erasing one of its
            examples retrains. With False, it may neither be monitored nor change the model.
        sampler: A WeightedRandomSampler with a weight for each class, which is taken to mean `balance=True`.
        loader_options: pin_memory, persistent_workers, prefetch_factor, worker_init_fn, multiprocessing_context
            and timeout, as for a DataLoader.

    Example:
        >>> data = UnlearningDataModule(train_set, subjects=owners)
        >>> Trainer(callbacks=[SelectiveSampling()]).fit(model, data)
        >>> data.unlearn(subjects=["ann"], reference="TICKET-17")
    """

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
        per_class: int | None = None,
        val_steers: bool = True,
        sampler: Any = None,
        **loader_options: Any,
    ) -> None:
        super().__init__()
        given = {
            "train": Given(train_dataset, ids, subjects),
            "val": Given(val_dataset, val_ids, val_subjects),
            "test": Given(test_dataset, test_ids, test_subjects),
        }
        usual = (input_key, label_key), batch_size, num_workers, train_transform, name, ledger, classes
        order = shuffle, drop_last, balance, per_class
        self.sets = Datasets(given, *usual, collate_fn, *order, val_steers, sampler, loader_options)
        # Lightning's class has an attribute of this name, which would hide the argument.
        vars(self)["name"] = self.sets.name
        if val_dataset is None and type(self).val_dataloader is UnlearningDataModule.val_dataloader:
            # Lightning takes a hook that is not overridden to mean that there is no such data.
            self.val_dataloader = partial(LightningDataModule.val_dataloader, self)  # type: ignore[method-assign]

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
        data = cls(**converted.arguments_for(own, ids, subjects, options))
        data.sets.own, vars(data)["name"] = own, own.name or data.name
        for hook in (hook for hook in converted.BATCH_HOOKS if is_overridden(hook, own)):
            setattr(data, hook, getattr(own, hook))
        return data

    # Hidden from the type checker, which would otherwise accept any name.
    if not TYPE_CHECKING:

        def __getattr__(self, name: str) -> Any:
            """A converted DataModule's own attributes come first, and then the arguments of this one."""
            if name.startswith("_") or "sets" not in vars(self):
                return object.__getattribute__(self, name)
            return getattr(self.sets.own if hasattr(self.sets.own, name) else self.sets, name)

    def __setattr__(self, name: str, value: Any) -> None:
        # A Trainer of the other package does this first, and would next fail with "Expected a parent".
        if name == "trainer":
            _compat.refuse_other_lightning(value)
        if "sets" in vars(self) and name in ("val_dataset", "test_dataset"):
            self.sets.given[name.removesuffix("_dataset")].dataset = value
        elif "sets" in vars(self) and name in Datasets.__dataclass_fields__:
            setattr(self.sets, name, value)
        else:
            super().__setattr__(name, value)

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"trainer": None, "sets": copy.copy(self.sets)}

    @property
    def hparams(self) -> Any:
        return super().hparams if self.sets.own is None else self.sets.own.hparams

    @property
    def run(self) -> Run:
        run: Run | None = self.sets.latest_run
        if run is None:
            raise UnlearningError(
                "This DataModule has not been fitted. Call trainer.fit with the SelectiveSampling callback first, "
                "or use unlearn_checkpoint for a saved model."
            )
        return run

    @property
    def train_dataset(self) -> Any:
        """The training set or, during a fit, its core."""
        dataset, run = self.sets.source.rows.dataset, self.sets.latest_run
        return Subset(dataset, self.queried_indices) if run and run.is_busy else dataset

    @property
    def queried_ids(self) -> list[Id]:
        """The ids in the surviving core."""
        return list(self.run.read_core().manifest.ids)

    @property
    def queried_indices(self) -> list[int]:
        """Their indices in the training set."""
        return self.run.core_indices()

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
        given = _new_data(train_dataset, ids, subjects)
        with self.run.driver() as driver:
            driver.renew("reselect", lambda: self.run.reselected(given, drop_missing))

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
        given = _new_data(train_dataset, ids, subjects)
        with self.run.driver() as driver:
            driver.renew("extend", lambda: self.run.extended(given))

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
        if self.sets.own is not None:
            converted.share_trainer(self.sets.own, trainer)
        model, run, guard = trainer.lightning_module, self.sets.latest_run, GuardedIO(trainer, self)
        if stage != "fit":
            trainer.strategy.checkpoint_io = guard
            if run is None and (loaded := kind_of_run(model).loaded(model)):
                guard.join_ledger(*loaded)
                self.adopt(trainer, model, loaded[0])
            return
        if run is None or run.state is not State.RETRAINING:
            kind_of_run(model)(self, trainer, model).begin(guard)
        self.run.on_setup()

    def adopt(self, trainer: Trainer, model: LightningModule, record: RunRecord) -> None:
        """Answer for a model whose record comes from a checkpoint."""
        self.sets.latest_run = kind_of_run(model)(self, trainer, model)
        self.run.take(record)

    def state_dict(self) -> dict[str, Any]:
        """The core's ids, subjects, labels and digests, and the frozen settings."""
        record = self.sets.latest_run and self.run.record_so_far
        return {name: torch.from_numpy(array) for name, array in record.manifest.state().items()} if record else {}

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

    def val_dataloader(self) -> Any:
        return self._held_out_loaders("val", whole=False)

    def test_dataloader(self) -> Any:
        return self._held_out_loaders("test", whole=False)

    def predict_dataloader(self) -> Any:
        """The test set or, without one, the validation set. It is whole, so that predictions keep their indices."""
        if (own := self.sets.own) is not None and is_overridden("predict_dataloader", own):
            return converted.loader_after_setup(own, "predict")
        split = "val" if self.sets.test_dataset is None and self.sets.val_dataset is not None else "test"
        return self._held_out_loaders(split, whole=not (self.sets.latest_run and self.run.is_busy))

    def _held_out_loaders(self, split: str, whole: bool) -> Any:
        if not (sources := self.sets.sets_of(split)):
            raise UnlearningError(f"This DataModule has no {split}_dataset. Pass one.")
        loaders = [self.sets.loader(source, self._held_out_batches(source, whole)) for source in sources]
        return arranged_like(self.sets.given[split].dataset, loaders)

    def _held_out_batches(self, source: Source, whole: bool) -> Batches:
        run, model = self.sets.latest_run, self.trainer.lightning_module if self.trainer else None
        if run is not None and run.model is model and run.state is not State.STARTING:
            run.check_usable()
        indices = range(len(source.dataset_ids.ids)) if whole or run is None else run.held_out_indices(source)
        return kind_of_run(model).batches(self.sets, model, source, indices, run and run.select_once())


def _new_data(dataset: Dataset | None, ids: Any, subjects: Any) -> Given | None:
    if dataset is None and (ids is not None or subjects is not None):
        raise UnlearningError("`ids` and `subjects` describe a new dataset. Pass that too.")
    return None if dataset is None else Given(dataset, ids, subjects)


class GuardedIO(TrackedIO):
    """Saves durably, tracks what it saves, and refuses to load what is stale. Lightning's own does none of that."""

    def __init__(self, trainer: Trainer, data: UnlearningDataModule) -> None:
        self.trainer, self.data, self.sets = trainer, data, data.sets

    def __deepcopy__(self, memo: dict[int, Any]) -> "GuardedIO":
        return self

    def _run(self) -> Run | None:
        run: Run | None = self.sets.latest_run
        return run if run is not None and run.model is self.trainer.lightning_module else None

    def save_checkpoint(self, checkpoint: dict[str, Any], path: Any, storage_options: Any = None) -> None:
        checkpoint, place = as_saved(self.trainer, checkpoint), disk.locate(path)
        if (run := self._run()) is not None:
            run.save(checkpoint, place, self.trainer)
        elif is_watched(self.trainer.lightning_module):
            raise UnlearningError("This DataModule now answers for another model. Give each model its own DataModule.")
        else:
            disk.write(place, partial(checkpoints.dump, checkpoint))

    def remove_checkpoint(self, path: Any) -> None:
        if (run := self.sets.latest_run) is not None:
            run.remove(disk.locate(path))
        elif self.trainer.is_global_zero:
            disk.remove(disk.locate(path))

    def load_checkpoint(self, path: Any, map_location: Any = None, weights_only: bool | None = None) -> dict[str, Any]:
        path, run, model = disk.locate(path), self._run(), self.trainer.lightning_module
        path = (replayed := run and run.replayed_file(path)) or path.resolve()
        checkpoint = checkpoints.load(path, may_run_code=weights_only is False)
        if replayed or (KEY not in checkpoint and run is None):
            return dict(checkpoint)
        check_kind(model, record := RunRecord.of(checkpoint, path), path)
        Group(self.trainer.world_size > 1).on_rank_zero(lambda: self._admit(record, path, run))
        if run is not None and run.state is State.STARTING:
            run.resume(record)
        elif run is not None and not run.is_busy:
            run.take(record)
            run.loaded_from = path
        elif self.sets.latest_run is None:
            self.data.adopt(self.trainer, model, record)
        elif run is None:
            watch(model, self.sets.found_ledger, record)
        return dict(checkpoint)

    def join_ledger(self, record: RunRecord, path: Path) -> Ledger | None:
        """A checkpoint's ledger, which the DataModule takes unless it has one. It may be missing."""
        sets = self.sets
        if self.trainer.is_global_zero:
            chosen = sets.found_ledger.path if sets.found_ledger else sets.ledger
            if chosen is not None and not is_server(chosen) and not Path(chosen).expanduser().exists():
                return None
            if (ledger := find_ledger(record.ledger, path, chosen)) is not None:
                sets.found_ledger = sets.found_ledger or ledger
        return sets.found_ledger

    def _admit(self, record: RunRecord, path: Path, run: Run | None) -> None:
        """Refuse a stale checkpoint, and track any other."""
        if (ledger := self.join_ledger(record, path)) is None:
            if run is not None:
                raise lost(record.ledger, path)
            return
        tracking.refuse_stale(ledger, record, path)
        if ledger.engine.is_writable() and not ledger.is_scratch:
            with locked_search(ledger, path, Walk()):
                pass
