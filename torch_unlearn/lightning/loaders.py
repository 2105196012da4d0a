"""Taking a user's DataLoaders apart into datasets and settings, from which the library makes its own."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

from torch.utils.data import (
    BatchSampler,
    DataLoader,
    DistributedSampler,
    RandomSampler,
    SequentialSampler,
    Subset,
    SubsetRandomSampler,
    WeightedRandomSampler,
    default_collate,
)

from torch_unlearn.data.rows import check_dataset
from torch_unlearn.errors import UnlearningError

WORKER_OPTIONS = ("worker_init_fn", "multiprocessing_context", "prefetch_factor", "timeout")
LOADER_OPTIONS = (*WORKER_OPTIONS, "pin_memory", "persistent_workers")

Loaders = DataLoader | list[DataLoader] | dict[str, DataLoader]


@dataclass(frozen=True)
class HeldOut:
    """One validation or test set.

    Attributes:
        settings: The arguments of its own loader. Without one, it has none, and is loaded as the training set is.
    """

    dataset: Any
    ids: Any
    subjects: Any
    settings: dict[str, Any] = field(default_factory=dict)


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
    if isinstance(loader.sampler, SubsetRandomSampler):
        return Subset(loader.dataset, [int(index) for index in loader.sampler.indices])
    return loader.dataset


def settings_of(loader: DataLoader[Any]) -> dict[str, Any]:
    """How a loader reads and joins examples, as arguments of the DataModule."""
    settings = {name: getattr(loader, name) for name in ("batch_size", "num_workers", *LOADER_OPTIONS)}
    return settings | {"collate_fn": None if loader.collate_fn is default_collate else loader.collate_fn}


def is_shuffled(loader: DataLoader[Any]) -> bool:
    sampler = loader.sampler
    return sampler.shuffle if isinstance(sampler, DistributedSampler) else not isinstance(sampler, SequentialSampler)


def of_loader(loader: DataLoader[Any], what: str) -> list[str]:
    """The parts of a loader that the library's own could not stand in for."""
    check_dataset(loader.dataset, f"dataset of the {what} loader")
    problems, sampler = [], loader.sampler
    if type(loader).__iter__ is not DataLoader.__iter__:
        problems.append(
            f"The {what} loader, a {type(loader).__name__}, has an __iter__ of its own, which would be lost. "
            "Move its work to `collate_fn` or on_after_batch_transfer."
        )
    if loader.batch_size is None or type(loader.batch_sampler) is not BatchSampler:
        how = "batch_size=None" if loader.batch_sampler is None else f"a {type(loader.batch_sampler).__name__}"
        problems.append(
            f"The {what} loader has {how}, whose batches could not be made again without an erased example. "
            "Give it a `batch_size`, and no `batch_sampler`."
        )
    elif not (_is_plain(sampler) or (what == "training" and type(sampler) is WeightedRandomSampler)):
        problems.append(
            f"The {what} loader has a {type(sampler).__name__}, whose draws could not be repeated without an erased "
            "example. Remove it, and use `shuffle` or a Subset."
        )
    return problems


def _is_plain(sampler: Any) -> bool:
    """Whether a sampler gives each of its examples once an epoch."""
    if type(sampler) is RandomSampler:
        return not sampler.replacement and sampler.num_samples == len(sampler.data_source)
    return type(sampler) in (SequentialSampler, SubsetRandomSampler, DistributedSampler)


def refuse_loaders(problems: list[str]) -> None:
    if problems:
        raise UnlearningError("This cannot be carried over:\n" + "\n".join(f"- {text}" for text in problems))


def held_out_sets(split: str, given: Any, ids: Any, subjects: Any) -> dict[str, HeldOut]:
    """The sets of "val" or "test", from a dataset or from loaders, under names such as "val" and "val/set2"."""
    if given is None:
        if ids is not None or subjects is not None:
            raise UnlearningError(f"`{split}_ids` and `{split}_subjects` describe `{split}_dataset`. Pass that too.")
        return {}
    if not (loaders := loaders_in(given)):
        return {split: HeldOut(given, ids, subjects)}
    refuse_loaders([problem for loader in loaders for problem in of_loader(loader, split)])
    names = [split, *(f"{split}/set{number}" for number in range(2, len(loaders) + 1))]
    each_ids, each_subjects = _each(ids, given, f"{split}_ids"), _each(subjects, given, f"{split}_subjects")
    return {
        name: HeldOut(dataset_of(loader), own_ids, own_subjects, settings_of(loader))
        for name, loader, own_ids, own_subjects in zip(names, loaders, each_ids, each_subjects, strict=True)
    }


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
