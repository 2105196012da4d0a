"""Taking over a project's own DataModule: its datasets, the settings of its loaders, its hooks and its attributes."""

from collections.abc import Mapping, Sized
from typing import TYPE_CHECKING, Any, cast

import numpy as np
from lightning.pytorch import LightningDataModule, Trainer
from lightning.pytorch.utilities.model_helpers import is_overridden
from torch import Tensor
from torch.utils.data import DataLoader, WeightedRandomSampler

from torch_unlearn.data.rows import unwrap
from torch_unlearn.data.seeding import isolated, seed_all
from torch_unlearn.errors import UnlearningError
from torch_unlearn.lightning import loaders
from torch_unlearn.lightning.imports import refuse_other_lightning

_BATCH_HOOKS = ("on_before_batch_transfer", "transfer_batch_to_device", "on_after_batch_transfer")


class _LentTrainer:
    """The Trainer, for the user's DataModule. A spawned worker, which gets that with any of its methods, gets None."""

    def __init__(self, trainer: Trainer) -> None:
        self._lent = trainer

    def __getattr__(self, name: str) -> Any:
        return getattr(self._lent, name)

    def __reduce__(self) -> tuple[Any, ...]:
        return type(None), ()


class Converted(LightningDataModule):
    """The part of an `UnlearningDataModule` that stands in for the user's own DataModule.

    Attributes:
        own: That DataModule, if there is one. Its public attributes can be read from this one too.
    """

    own: LightningDataModule | None = None

    def stand_in_for(self, own: LightningDataModule) -> None:
        self.own = own
        for hook in _BATCH_HOOKS:
            if is_overridden(hook, own):
                setattr(self, hook, getattr(own, hook))
        if is_overridden("predict_dataloader", own):
            self.predict_dataloader = self._own_predict_dataloader  # type: ignore[method-assign]

    def _own_predict_dataloader(self) -> Any:
        assert self.own is not None
        _set_up(self.own, "predict")
        return self.own.predict_dataloader()

    def share_trainer(self, trainer: Trainer) -> None:
        """Give the user's hooks the Trainer, which they may ask whether it is training."""
        if self.own is None:
            return
        if trainer.reload_dataloaders_every_n_epochs:  # type: ignore[attr-defined]
            raise UnlearningError(
                f"The Trainer has reload_dataloaders_every_n_epochs, but the loaders of {type(self.own).__name__} are "
                "read once, so a change between epochs would be lost. Remove the setting."
            )
        self.own.trainer = cast(Trainer, _LentTrainer(trainer))

    def __setattr__(self, name: str, value: Any) -> None:
        # A Trainer of the other package does this first, and would next fail with "Expected a parent".
        if name == "trainer":
            refuse_other_lightning(value)
        super().__setattr__(name, value)

    # Hidden from the type checker, which would otherwise accept any name.
    if not TYPE_CHECKING:

        def __getattr__(self, name: str) -> Any:
            if self.own is None or name.startswith("_"):
                return object.__getattribute__(self, name)
            return getattr(self.own, name)


def arguments_for(own: LightningDataModule, ids: Any, subjects: Any, options: dict[str, Any]) -> dict[str, Any]:
    """The arguments of an `UnlearningDataModule` that loads as `own` does. `options` take precedence."""
    refuse_other_lightning(own)
    if not isinstance(own, LightningDataModule) or not is_overridden("train_dataloader", own):
        raise UnlearningError(f"from_datamodule got {own!r:.80}. Pass a LightningDataModule with a train_dataloader.")
    given = _read_loaders(own)
    loaders.refuse_loaders(_problems(own, given))

    (loader,) = loaders.loaders_in(given.pop("training"))
    train = loaders.dataset_of(loader)
    arguments = loaders.settings_of(loader) | {"shuffle": loaders.is_shuffled(loader), "drop_last": loader.drop_last}
    arguments |= {"train_dataset": train} | {f"{split}_dataset": held_out for split, held_out in given.items()}
    if isinstance(loader.sampler, WeightedRandomSampler) and "balance" not in options:
        arguments["sampler"] = loader.sampler
    if options.get("num_workers") == 0:
        arguments |= {"prefetch_factor": None, "persistent_workers": False, "multiprocessing_context": None}
    for what, values in (("ids", loaders.listed(ids)), ("subjects", loaders.listed(subjects))):
        owner = _dataset_with(values, what, loader)
        of_train = _values_for(train, values, owner)
        arguments[what] = values if of_train is None else of_train
        for split, held_out in given.items():
            datasets = [loaders.dataset_of(part) for part in loaders.loaders_in(held_out)]
            each = [_values_for(dataset, values, owner) for dataset in datasets]
            arguments[f"{split}_{what}"] = loaders.arranged_like(held_out, each)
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
                _set_up(own, "test")
                given["test"] = own.test_dataloader()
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
        parts = loaders.loaders_in(found)
        if not parts or (what == "training" and not isinstance(found, DataLoader)):
            wanted = "one DataLoader, over a ConcatDataset if need be" if what == "training" else "DataLoaders"
            problems.append(
                f"The {what} data is a {type(found).__name__}, which erased examples could not be taken out of. "
                f"Return {wanted}."
            )
        problems += [problem for loader in parts for problem in loaders.of_loader(loader, what)]
    if is_overridden("state_dict", own):
        problems.append(
            f"{type(own).__name__}.state_dict would put state into checkpoints that no request could update. Remove it."
        )
    return problems


def _dataset_with(values: Any, what: str, loader: DataLoader[Any]) -> Any:
    """The dataset under the training set, if a list of ids or subjects is in its order, not the training set's."""
    base, indices = unwrap(train := loaders.dataset_of(loader))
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
    if isinstance(values, str):
        if values in getattr(base, "column_names", ()):
            return values
        whole = getattr(base, values, None)
    else:
        whole = values if base is owner else None
    if whole is None or len(whole) != len(base):
        return None
    whole = whole.tolist() if isinstance(whole, Tensor | np.ndarray) else list(whole)
    return [whole[index] for index in indices]
