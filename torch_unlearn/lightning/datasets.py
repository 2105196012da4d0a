"""The datasets of an `UnlearningDataModule`, and how they are loaded. A user's DataLoaders are taken apart here."""

import uuid
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
from lightning.pytorch import LightningDataModule, Trainer
from torch.utils import data as torch_data
from torch.utils.data import DataLoader, Subset

from torch_unlearn.core.group import Group
from torch_unlearn.core.ids import id_hashes
from torch_unlearn.core.limits import check_count
from torch_unlearn.data.batches import Batches, EpochBatchSampler, PerClassBatchSampler, sampler_weights
from torch_unlearn.data.classes import Numbering
from torch_unlearn.data.folders import is_folder, leaves
from torch_unlearn.data.keys import Key
from torch_unlearn.data.rows import check_dataset
from torch_unlearn.data.source import Source, default_name, unchanged
from torch_unlearn.errors import UnlearningError
from torch_unlearn.files import disk, tracking
from torch_unlearn.files.project import ledger_for_run, ledger_path
from torch_unlearn.files.record import RunRecord
from torch_unlearn.ledger.cores import Dataset
from torch_unlearn.ledger.ledger import Ledger
from torch_unlearn.lightning.outputs import output_folders
from torch_unlearn.places import is_server
from torch_unlearn.requests.screening import Screening

WORKER_OPTIONS = ("worker_init_fn", "multiprocessing_context", "prefetch_factor", "timeout")
LOADER_OPTIONS = (*WORKER_OPTIONS, "pin_memory", "persistent_workers")

Loaders = DataLoader | list[DataLoader] | dict[str, DataLoader]


@dataclass
class Given:
    """A dataset with its ids and subjects, as the user gives them.

    Attributes:
        settings: The arguments of its own loader. Without one, it has none, and is loaded as the training set is.
    """

    dataset: Any
    ids: Any = None
    subjects: Any = None
    settings: dict[str, Any] = field(default_factory=dict)

    def __post_init__(self) -> None:
        self.ids, self.subjects = listed(self.ids), listed(self.subjects)


@dataclass(eq=False, repr=False)
class Datasets:
    """All that an `UnlearningDataModule` knows. Its docstring has the arguments.

    Attributes:
        source: The training set.
        held_out: The validation and test sets, under "val" and "test", and further ones under "val/set2" and so on.
        held_out_beside: Once new data has joined, the first training set, which gave the held-out sets their
            default ids and subjects.
        own: The user's DataModule, if these sets were taken from one.
        found_ledger: The ledger that was first used, whichever Trainer comes later.
        latest_run: The `Run` of the latest fit.
    """

    given: dict[str, Given]
    row_keys: tuple[Key, Key]
    batch_size: int
    num_workers: int
    train_transform: Callable | None
    name: str | None
    ledger: str | Path | None
    classes: list[str | None] | None
    collate_fn: Callable | None
    shuffle: bool
    drop_last: bool
    balance: bool
    per_class: int | None
    val_steers: bool
    sampler: Any
    loader_options: dict[str, Any]
    held_out_beside: Source | None = None
    own: LightningDataModule | None = None
    found_ledger: Ledger | None = None
    latest_run: Any = None

    def __post_init__(self) -> None:
        if self.ledger is not None and is_server(self.ledger):
            # From here on it has no password.
            self.ledger = ledger_path(self.ledger)
        check_count(self.batch_size, "batch_size")
        check_count(self.num_workers, "num_workers", least=0)
        if self.per_class is not None:
            check_count(self.per_class, "per_class")
            if self.batch_size % self.per_class:
                raise UnlearningError(f"A batch_size of {self.batch_size} is no multiple of per_class. Make it one.")
        if not isinstance(self.val_steers, bool):
            raise UnlearningError(f"val_steers must be True or False, but it is {self.val_steers!r}.")
        if unknown := sorted(self.loader_options.keys() - LOADER_OPTIONS):
            raise UnlearningError(
                f"The options {unknown} are unknown or would take the order of training out of the seed's hands."
            )
        self.source, self.held_out = self.read_sources(self.given["train"])
        self.is_named, self.name = bool(self.name), self.name or default_name(self.given["train"].dataset)
        self.balance = self.balance or self.sampler is not None
        size = len(self.source.dataset_ids.ids)
        self.sampler_weights = None if self.sampler is None else sampler_weights(self.sampler, size)

    def __getstate__(self) -> dict[str, Any]:
        """A copy has the datasets and the ledger's path. It answers for no model until it is fitted."""
        ledger = self.ledger if self.found_ledger is None else self.found_ledger.path
        return vars(self) | {"given": dict(self.given), "ledger": ledger, "found_ledger": None, "latest_run": None}

    @property
    def val_dataset(self) -> Any:
        return self.given["val"].dataset

    @property
    def test_dataset(self) -> Any:
        return self.given["test"].dataset

    def read_training_set(self, given: Given) -> Source:
        train = Source(given.dataset, given.ids, given.subjects, self.row_keys, loading=self.worker_options())
        train.rows.is_padded = self.collate_fn is not None
        return train

    def read_sources(self, given: Given) -> tuple[Source, dict[str, Source]]:
        """A training set and the held-out sets, as they are now. A dataset may have grown in place."""
        train, held_out, loading = self.read_training_set(given), {}, self.worker_options()
        beside = self.held_out_beside or train
        for name, other in self._held_out_sets().items():
            held_out[name] = Source(other.dataset, other.ids, other.subjects, self.row_keys, name, beside, loading)
            held_out[name].rows.is_padded = other.settings.get("collate_fn", self.collate_fn) is not None
        return train, held_out

    def _held_out_sets(self) -> dict[str, Given]:
        return _each_set("val", self.given["val"]) | _each_set("test", self.given["test"])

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

    def described(self, source: Source, before: RunRecord | None) -> Dataset:
        """A training set as the ledger is to know it, for a new run or for the next generation of one."""
        ids, keeps_name = source.dataset_ids, before is not None and not self.is_named
        name, is_named = (before.dataset, before.is_named) if before and keeps_name else (self.name, self.is_named)
        run = before.run if before else uuid.uuid4().hex
        return Dataset("", run, str(name), is_named, ids.positional, ids.subjects is not None, len(ids.ids))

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

    def loader(self, source: Source, batches: Batches, **order: Any) -> DataLoader[Any]:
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
        labels, order = record.manifest.labels, (batches, self.batch_size, self.shuffle, self.drop_last, group, epoch)
        if self.per_class is None:
            sampler: Any = EpochBatchSampler(*order, labels if self.balance else None)
        else:
            sampler = PerClassBatchSampler(batches, self.batch_size, group, epoch, labels, self.per_class)
        return self.loader(self.source, batches, batch_size=None, sampler=sampler)

    def batches(self, source: Source, indices: Sequence[int], classes: Sequence[str | None] | None) -> Batches:
        """Some examples as a model is evaluated on them."""
        ids = [source.dataset_ids.ids[index] for index in indices]
        numbering, collate = Numbering(classes), self._settings(source)["collate_fn"]
        return Batches(source.rows, indices, ids, id_hashes(ids), numbering, collate=collate)


def listed(values: Any) -> Any:
    """Ids or subjects in a form that can be read again."""
    return list(values) if isinstance(values, Iterator) else values


def loaders_in(given: Any) -> list[DataLoader[Any]]:
    """The loaders that something is, or is a list or dict of."""
    parts = list(given.values()) if isinstance(given, Mapping) else given
    parts = parts if isinstance(parts, list | tuple) else [parts]
    return list(parts) if all(isinstance(part, DataLoader) for part in parts) else []


def dataset_of(loader: DataLoader[Any]) -> Any:
    """The examples that a loader goes through."""
    if isinstance(loader.sampler, torch_data.SubsetRandomSampler):
        return Subset(loader.dataset, [int(index) for index in loader.sampler.indices])
    return loader.dataset


def settings_of(loader: DataLoader[Any]) -> dict[str, Any]:
    """How a loader reads and joins examples, as arguments of the DataModule."""
    settings = {name: getattr(loader, name) for name in ("batch_size", "num_workers", *LOADER_OPTIONS)}
    return settings | {"collate_fn": None if loader.collate_fn is torch_data.default_collate else loader.collate_fn}


def is_shuffled(loader: DataLoader[Any]) -> bool:
    sampler = loader.sampler
    return (
        sampler.shuffle
        if isinstance(sampler, torch_data.DistributedSampler)
        else not isinstance(sampler, torch_data.SequentialSampler)
    )


def of_loader(loader: DataLoader[Any], what: str) -> list[str]:
    """The parts of a loader that the library's own could not stand in for."""
    check_dataset(loader.dataset, f"dataset of the {what} loader")
    problems, sampler = [], loader.sampler
    if type(loader).__iter__ is not DataLoader.__iter__:
        problems.append(
            f"The {what} loader, a {type(loader).__name__}, has an __iter__ of its own, which would be lost. "
            "Move its work to `collate_fn` or on_after_batch_transfer."
        )
    if loader.batch_size is None or type(loader.batch_sampler) is not torch_data.BatchSampler:
        how = "batch_size=None" if loader.batch_sampler is None else f"a {type(loader.batch_sampler).__name__}"
        problems.append(
            f"The {what} loader has {how}, whose batches could not be made again without an erased example. "
            "Give it a `batch_size`, and no `batch_sampler`."
        )
    elif not (_is_plain(sampler) or (what == "training" and type(sampler) is torch_data.WeightedRandomSampler)):
        problems.append(
            f"The {what} loader has a {type(sampler).__name__}, whose draws could not be repeated without an erased "
            "example. Remove it, and use `shuffle` or a Subset."
        )
    return problems


def _is_plain(sampler: Any) -> bool:
    """Whether a sampler gives each of its examples once an epoch."""
    if type(sampler) is torch_data.RandomSampler:
        return not sampler.replacement and sampler.num_samples == len(sampler.data_source)
    return type(sampler) in (
        torch_data.SequentialSampler,
        torch_data.SubsetRandomSampler,
        torch_data.DistributedSampler,
    )


def refuse_loaders(problems: list[str]) -> None:
    if problems:
        raise UnlearningError("This cannot be carried over:\n" + "\n".join(f"- {text}" for text in problems))


def _each_set(split: str, given: Given) -> dict[str, Given]:
    """The sets of "val" or "test", from a dataset or from loaders, under names such as "val" and "val/set2"."""
    if given.dataset is None:
        if given.ids is not None or given.subjects is not None:
            raise UnlearningError(f"`{split}_ids` and `{split}_subjects` describe `{split}_dataset`. Pass that too.")
        return {}
    if not (loaders := loaders_in(given.dataset)):
        return {split: given}
    refuse_loaders([problem for loader in loaders for problem in of_loader(loader, split)])
    names = [split, *(f"{split}/set{number}" for number in range(2, len(loaders) + 1))]
    ids, subjects = (_each(getattr(given, what), given.dataset, f"{split}_{what}") for what in ("ids", "subjects"))
    sets = map(Given, map(dataset_of, loaders), ids, subjects, map(settings_of, loaders))
    return dict(zip(names, sets, strict=True))


def _each(values: Any, given: Any, what: str) -> list[Any]:
    """The ids or subjects of each loader. They come arranged as the loaders are, or as one column's name for all."""
    if values is None or isinstance(values, str) or isinstance(given, DataLoader):
        return [values] * len(loaders_in(given))
    if isinstance(given, Mapping) and isinstance(values, Mapping) and values.keys() == given.keys():
        return [values[name] for name in given]
    if not isinstance(given, Mapping) and isinstance(values, list | tuple) and len(values) == len(given):
        return list(values)
    raise UnlearningError(
        f"`{what}` is {values!r:.60}, for a {type(given).__name__} of {len(given)} loader(s). "
        f"Pass a {type(given).__name__} like it, with the values of each loader."
    )


def arranged_like(given: Any, parts: list[Any]) -> Any:
    """A part for each loader of `given`, in the list or dict that it has. Lightning names its metrics by that."""
    if not loaders_in(given) or isinstance(given, DataLoader):
        return parts[0]
    return dict(zip(given, parts, strict=True)) if isinstance(given, Mapping) else parts
