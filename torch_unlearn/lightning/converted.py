"""Taking over a project's own DataModule: its datasets, the settings of its loaders, and its names for the data."""

import operator
from collections.abc import Callable, Iterator, Mapping, Sized
from contextlib import contextmanager
from functools import cached_property
from itertools import islice
from typing import Any, cast

import numpy as np
from lightning.pytorch import LightningDataModule, Trainer
from lightning.pytorch.utilities.model_helpers import is_overridden
from torch import Tensor
from torch.utils.data import DataLoader, Dataset, Subset, WeightedRandomSampler

from torch_unlearn.core.ids import as_list
from torch_unlearn.data.folders import leaf_places, leaves, wrapped
from torch_unlearn.data.frames import is_hugging_face
from torch_unlearn.data.rows import unwrap
from torch_unlearn.data.seeding import isolated, seed_all
from torch_unlearn.errors import UnlearningError
from torch_unlearn.lightning import datasets
from torch_unlearn.lightning._compat import refuse_other_lightning

# A list or dict with more entries than this holds examples, and is not searched for datasets.
_MOST_SPLITS = 100
BATCH_HOOKS = ("on_before_batch_transfer", "transfer_batch_to_device", "on_after_batch_transfer")


class _LentTrainer:
    """The Trainer, for the user's DataModule. A spawned worker, which gets that with any of its methods, gets None."""

    def __init__(self, trainer: Trainer) -> None:
        self._lent = trainer

    def __getattr__(self, name: str) -> Any:
        return getattr(self._lent, name)

    def __reduce__(self) -> tuple[Any, ...]:
        return type(None), ()


def share_trainer(own: LightningDataModule, trainer: Trainer) -> None:
    """Give the user's hooks the Trainer, which they may ask whether it is training."""
    if trainer.reload_dataloaders_every_n_epochs:  # type: ignore[attr-defined]
        raise UnlearningError(
            f"The Trainer has reload_dataloaders_every_n_epochs, but the loaders of {type(own).__name__} are "
            "read once, so a change between epochs would be lost. Remove the setting."
        )
    own.trainer = cast(Trainer, _LentTrainer(trainer))


class _CorePart(Dataset[Any]):
    """The core's examples of a dataset that has training examples. The core is selected when they are first needed.

    Its other attributes are the dataset's, and those with an entry for each example keep the core's entries.
    """

    def __init__(self, whole: Any, train: Any, core_indices: Callable[[], list[int]]) -> None:
        self._whole, self._train, self._core_indices = whole, train, core_indices

    @cached_property
    def _kept(self) -> list[int]:
        index_of, places = {place: index for index, place in enumerate(_places(self._whole))}, _places(self._train)
        if index_of.keys().isdisjoint(places):
            raise UnlearningError(
                f"The fit reads a {type(self._whole).__name__} of the DataModule's that has training examples, and it "
                "is not known which of them are in the core. Read trainer.datamodule.train_dataset, which is the core."
            )
        return [index_of[places[index]] for index in self._core_indices() if places[index] in index_of]

    def __len__(self) -> int:
        return len(self._kept)

    def __getitem__(self, index: Any) -> Any:
        if isinstance(index, str):
            return self._cut(self._whole[index])
        if isinstance(index, slice | list | Tensor | np.ndarray):
            return self._whole[np.array(self._kept)[index].tolist()]
        return self._whole[self._kept[index]]

    def __getitems__(self, indices: list[int]) -> list[Any]:
        return [self[index] for index in indices]

    def __getattr__(self, name: str) -> Any:
        value = getattr(self._whole, name)
        if name == "indices" and isinstance(self._whole, Subset):
            # They are to index `dataset`, which has the core's examples alone too.
            inner = {index: place for place, index in enumerate(self.dataset._kept)}
            return [inner[int(value[index])] for index in self._kept]
        return _CorePart(value, self._train, self._core_indices) if isinstance(value, Dataset) else self._cut(value)

    def _cut(self, value: Any) -> Any:
        if type(value) is tuple and len(value) != len(self._whole):
            return tuple(map(self._cut, value))
        if isinstance(value, str | Mapping) or not hasattr(value, "__getitem__") or not _has_length(value, self._whole):
            return value
        if hasattr(value, "iloc") or isinstance(value, Tensor | np.ndarray):
            return getattr(value, "iloc", value)[self._kept]
        return [value[index] for index in self._kept]

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy, as for a spawned worker, is a plain part of the dataset."""
        return Subset, (self._whole, self._kept)


def _has_length(value: Any, dataset: Any) -> bool:
    return isinstance(value, Sized) and getattr(value, "ndim", 1) > 0 and len(value) == len(dataset)


def _places(dataset: Any) -> list[tuple[int, int]]:
    """Each example as the object that holds it and its index there, whichever subsets and joins lead to it."""
    holders = [id(leaf) for leaf in leaves(dataset)]
    return [(holders[leaf], index) for leaf, index in leaf_places(dataset).tolist()]


def _shares_examples(dataset: Any, train: Any) -> bool:
    """Whether something is a dataset with examples of the training set, be it through a wrapper of the user's own."""
    ours, theirs = ([one, *wrapped(one)] for one in (dataset, train))
    holders = {id(leaf) for part in theirs for leaf in leaves(part)}
    related = [part for part in ours if not holders.isdisjoint(map(id, leaves(part)))]
    places = {place for part in theirs for place in _places(part)} if related else set()
    return any(not places.isdisjoint(_places(part)) for part in related)


def _with_core_parts(value: Any, train: Any, core_indices: Callable[[], list[int]]) -> Any:
    """An attribute with the core's part in the place of each dataset that has training examples."""
    if _shares_examples(value, train):
        return _CorePart(value, train, core_indices)
    if type(value) not in (dict, list, tuple) or len(value) > _MOST_SPLITS:
        return value
    old = list(value.values() if isinstance(value, dict) else value)
    new = [_with_core_parts(part, train, core_indices) for part in old]
    if all(map(operator.is_, old, new)):
        return value
    return dict(zip(value, new, strict=True)) if isinstance(value, dict) else type(value)(new)


@contextmanager
def core_only(holder: LightningDataModule, train: Any, core_indices: Callable[[], list[int]]) -> Iterator[None]:
    """For the time of a fit, have each of a DataModule's own names for training examples give the core's alone."""
    attributes, originals = vars(holder), dict(vars(holder))
    parts = {name: _with_core_parts(value, train, core_indices) for name, value in originals.items() if name != "sets"}
    attributes.update(parts)
    try:
        yield
    finally:
        attributes.update({name: originals[name] for name in parts if attributes.get(name) is parts[name]})


def loader_after_setup(own: LightningDataModule, stage: str) -> Any:
    """The test or prediction loader. If `setup` makes all datasets anew, the DataModule keeps those of the fit."""
    of_fit = {name: value for name, value in vars(own).items() if _has_datasets(value)}
    _set_up(own, stage)
    loader = getattr(own, f"{stage}_dataloader")()
    vars(own).update(of_fit)
    return loader


def _has_datasets(value: Any) -> bool:
    parts = value.values() if isinstance(value, dict) else value if isinstance(value, list | tuple) else [value]
    return any(isinstance(part, Dataset) or is_hugging_face(part) for part in islice(parts, _MOST_SPLITS))


def arguments_for(own: LightningDataModule, ids: Any, subjects: Any, options: dict[str, Any]) -> dict[str, Any]:
    """The arguments of an `UnlearningDataModule` that loads as `own` does. `options` take precedence."""
    refuse_other_lightning(own)
    if not isinstance(own, LightningDataModule) or not is_overridden("train_dataloader", own):
        raise UnlearningError(f"from_datamodule got {own!r:.80}. Pass a LightningDataModule with a train_dataloader.")
    given = _read_loaders(own)
    datasets.refuse_loaders(_problems(own, given))

    (loader,) = datasets.loaders_in(given.pop("training"))
    train = datasets.dataset_of(loader)
    arguments = datasets.settings_of(loader) | {"shuffle": datasets.is_shuffled(loader), "drop_last": loader.drop_last}
    arguments |= {"train_dataset": train} | {f"{split}_dataset": held_out for split, held_out in given.items()}
    if isinstance(loader.sampler, WeightedRandomSampler) and "balance" not in options:
        arguments["sampler"] = loader.sampler
    if options.get("num_workers") == 0:
        arguments |= {"prefetch_factor": None, "persistent_workers": False, "multiprocessing_context": None}
    for what, values in (("ids", datasets.listed(ids)), ("subjects", datasets.listed(subjects))):
        owner = _dataset_with(values, what, loader)
        of_train = _values_for(train, values, owner)
        arguments[what] = values if of_train is None else of_train
        for split, held_out in given.items():
            each = [_values_for(datasets.dataset_of(part), values, owner) for part in datasets.loaders_in(held_out)]
            arguments[f"{split}_{what}"] = datasets.arranged_like(held_out, each)
    return arguments | options


def _set_up(own: LightningDataModule, stage: str) -> None:
    # Every process must get the same split, also where `random_split` is given no generator.
    with isolated():
        seed_all(0)
        own.setup(stage)


def _read_loaders(own: LightningDataModule) -> dict[str, Any]:
    """What the loader hooks return, after the calls that a Trainer would make first."""
    given = {}
    try:
        with isolated():
            own.prepare_data()
            _set_up(own, "fit")
            seed_all(0)
            given["training"] = own.train_dataloader()
            if is_overridden("val_dataloader", own):
                given["val"] = own.val_dataloader()
            if is_overridden("test_dataloader", own):
                given["test"] = loader_after_setup(own, "test")
    except AttributeError as error:
        if own.trainer is not None or error.obj is not None or not hasattr(Trainer, error.name or ""):
            raise
        raise UnlearningError(
            f"{type(own).__name__} reads self.trainer.{error.name} to make its loaders, and is set up before there is "
            "a Trainer. Pass it the value as an argument."
        ) from error
    return {what: found for what, found in given.items() if what == "training" or found not in (None, [])}


def _problems(own: LightningDataModule, given: dict[str, Any]) -> list[str]:
    problems = []
    for what, found in given.items():
        parts = datasets.loaders_in(found)
        if not parts or (what == "training" and not isinstance(found, DataLoader)):
            wanted = "one DataLoader, over a ConcatDataset if need be" if what == "training" else "DataLoaders"
            problems.append(
                f"The {what} data is a {type(found).__name__}, which erased examples could not be taken out of. "
                f"Return {wanted}."
            )
        problems += [problem for loader in parts for problem in datasets.of_loader(loader, what)]
    if own.state_dict():
        problems.append(
            f"{type(own).__name__}.state_dict would put state into checkpoints that no request could update. Remove it."
        )
    return problems


def _dataset_with(values: Any, what: str, loader: DataLoader[Any]) -> Any:
    """The dataset under the training set, if a list of ids or subjects is in its order, not the training set's."""
    base, indices = unwrap(train := datasets.dataset_of(loader))
    if not isinstance(values, Sized) or isinstance(values, str | Mapping) or len(values) != len(base):
        return None
    if len(train) != len(base) or (train is not loader.dataset and loader.dataset is base):
        return base
    if list(indices) != list(range(len(base))):
        raise UnlearningError(
            f"The training set is a whole dataset in another order, so it is not known which order `{what}` has. Set "
            f"the list as an attribute of the whole dataset, in its order, and pass that attribute's name as `{what}`."
        )
    return None


def _values_for(dataset: Any, values: Any, owner: Any) -> Any:
    """A dataset's part of the ids or subjects, by their name or as a list for `owner`. None if they do not say."""
    base, indices = unwrap(dataset)
    if not isinstance(values, str):
        whole = as_list(values, "ids or subjects") if base is owner else None
        return whole and [whole[index] for index in indices]
    if values in getattr(base, "column_names", ()):
        return values
    lists = [getattr(leaf, values, None) for leaf in leaves(dataset)]
    if not all(map(_has_length, lists, leaves(dataset))):
        return None
    lists = [as_list(whole, "ids or subjects") for whole in lists]
    return [lists[leaf][index] for leaf, index in leaf_places(dataset).tolist()]
