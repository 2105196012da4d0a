"""Where a Trainer's checkpoints go and what they hold. Those of a retraining wait in a hidden folder."""

import dataclasses
import logging
import warnings
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from lightning.pytorch import LightningModule, Trainer
from lightning.pytorch.callbacks import ModelCheckpoint, ModelSummary
from lightning.pytorch.cli import SaveConfigCallback
from lightning.pytorch.loggers.logger import DummyLogger
from lightning.pytorch.plugins import CheckpointIO
from lightning.pytorch.profilers import PassThroughProfiler
from lightning_utilities.core.apply_func import apply_to_collection

from torch_unlearn.core.group import Group
from torch_unlearn.errors import StorageError
from torch_unlearn.files import checkpoints, disk
from torch_unlearn.files.checkpoints import Model, made_plain
from torch_unlearn.files.exports import OUTPUTS
from torch_unlearn.ledger import index
from torch_unlearn.ledger.index import File
from torch_unlearn.ledger.ledger import Ledger
from torch_unlearn.lightning import _compat
from torch_unlearn.places import as_path, is_server, without_secrets

# Under Lightning's logger, so that messages appear wherever its own do.
log = logging.getLogger("lightning.pytorch.torch_unlearn")


class TrackedIO(CheckpointIO):
    """A checkpoint plugin whose files the ledger knows of."""


def model_checkpoints(trainer: Trainer) -> list[ModelCheckpoint]:
    return [callback for callback in trainer.checkpoint_callbacks if isinstance(callback, ModelCheckpoint)]


def output_folders(trainer: Trainer) -> list[Path]:
    """Where the Trainer's checkpoints go, or go below."""
    default = (trainer.logger and trainer.logger.save_dir) or trainer.default_root_dir
    return [disk.locate(str(saver.dirpath or default)).resolve() for saver in model_checkpoints(trainer)]


def is_top_k(trainer: Trainer, path: Path) -> bool:
    names = [name for saver in model_checkpoints(trainer) for name in (saver.best_model_path, *saver.best_k_models)]
    return any(name and disk.locate(name) == path for name in names)


def is_last(trainer: Trainer, path: Path) -> bool:
    names = [saver.last_model_path for saver in model_checkpoints(trainer)]
    return any(name and disk.locate(name) == path for name in names)


def best_path(trainer: Trainer) -> Path | None:
    """The checkpoint that the Trainer has ranked first, if it has ranked any."""
    ranked = [saver.best_model_path for saver in model_checkpoints(trainer) if saver.monitor]
    return next((as_path(path) for path in ranked if path), None)


def saved_hyperparameters(values: Mapping[Any, Any]) -> dict[Any, Any]:
    """Hyperparameters as a checkpoint has them: in plain containers, and without code, such as modules and partials."""

    def plain(value: Any) -> Any:
        if isinstance(value, Mapping):
            return saved_hyperparameters(value)
        if isinstance(value, Sequence) and not isinstance(value, str | bytes):
            return (tuple if isinstance(value, tuple) else list)(map(plain, value))
        return value

    return {name: plain(value) for name, value in values.items() if not callable(value)}


def as_saved(trainer: Trainer, checkpoint: dict[str, Any]) -> dict[str, Any]:
    """A Trainer's checkpoint without code, and without the DataModule, for which the record speaks."""
    left_out = (type(getattr(trainer, "datamodule", None)).__qualname__, "hparams_type")
    saved = {
        key: part for key, part in checkpoint.items() if key not in left_out and not key.startswith("datamodule_h")
    }
    if "hyper_parameters" in saved:
        saved["hyper_parameters"] = saved_hyperparameters(saved["hyper_parameters"])
    if OUTPUTS in saved and not _has_own_weights(trainer.lightning_module, saved["state_dict"]):
        del saved[OUTPUTS]
    return saved


def _has_own_weights(model: LightningModule, state: Mapping[str, Any]) -> bool:
    """Whether a checkpoint has the model's parameters, where a hook might have put an average of them."""
    return all(state[name].is_set_to(weight) for name, weight in model.named_parameters() if name in state)


def dump(trainer: Trainer, model: LightningModule) -> dict[str, Any]:
    """A model's checkpoint as it is now."""
    if trainer.lightning_module is not model:
        trainer.strategy.connect(model)
    return made_plain(as_saved(trainer, _compat.dump_checkpoint(trainer)))


def hide_passwords(trainer: Trainer) -> None:
    """Take a ledger's password out of the config that LightningCLI is about to save."""
    for callback in _compat.callbacks(trainer):
        if isinstance(callback, SaveConfigCallback):
            without_passwords(callback.config)


def without_passwords(config: Any) -> Any:
    """A LightningCLI config, changed so that no URL of a PostgreSQL server in it has a password."""
    for name, value in list(config.items()):
        if isinstance(value, str) and is_server(value):
            config[name] = without_secrets(value)[0]
        elif isinstance(value, dict):
            without_passwords(value)
    return config


def silence(trainer: Trainer) -> None:
    """Turn off what a Trainer writes other than through its checkpoint plugin, and what it prints."""
    trainer.loggers = [DummyLogger()] if trainer.loggers else []
    trainer.profiler = PassThroughProfiler()  # type: ignore[attr-defined]
    for saver in model_checkpoints(trainer):
        saver.save_last = bool(saver.save_last)
    callbacks = _compat.callbacks(trainer)
    callbacks[:] = [callback for callback in callbacks if not isinstance(callback, ModelSummary | SaveConfigCallback)]
    if trainer.progress_bar_callback is not None:
        trainer.progress_bar_callback.disable()


@contextmanager
def quiet() -> Iterator[None]:
    """Keep Lightning from announcing Trainers and fits that are not the user's."""
    loggers = [logging.getLogger(name) for name in ("lightning.pytorch", "lightning.fabric")]
    levels = [logger.level for logger in loggers]
    try:
        for logger in loggers:
            logger.setLevel(max(logger.level, logging.WARNING))
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Checkpoint directory .* exists and is not empty")
            yield
    finally:
        for logger, level in zip(loggers, levels, strict=True):
            logger.setLevel(level)


class Staging:
    """The checkpoints of one retraining.

    A half-trained model never takes the place of a whole one, and ModelCheckpoint, finding its folder empty, names the
    new files `last.ckpt` and not `last-v1.ckpt`.

    Args:
        old: The files that the new ones may replace.
    """

    def __init__(self, run: str, ledger: Ledger | None, old: Sequence[File]) -> None:
        self.name, self.ledger, self.old = disk.staging_name(run), ledger, old
        self._homes: dict[Path, Path] = {}
        self._folders: set[Path] = set()
        self._saved: dict[Path, File] = {}

    def start(self, trainer: Trainer) -> None:
        """Send each ModelCheckpoint to a hidden folder where the run's checkpoints lie, wherever the process runs."""
        savers = model_checkpoints(trainer)
        wanted = [disk.locate(str(saver.dirpath)).resolve() for saver in savers]
        own = sorted((file for file in self.old if not file.is_copy or file.is_top_k), key=lambda f: -f.generation)
        vacant = list(
            dict.fromkeys(file.path.parent for file in own if file.is_top_k and file.path.parent not in wanted)
        )
        for saver, folder in zip(savers, wanted, strict=True):
            if vacant and not any(file.path.is_relative_to(folder) for file in own):
                folder = vacant.pop(next((n for n, other in enumerate(vacant) if other.name == folder.name), 0))
            self._folders.add(folder / self.name)
            saver.dirpath = str(folder / self.name)

    def save(self, model: Model, path: Path, is_top_k: bool) -> None:
        assert self.ledger is not None
        if disk.staging_folder(path) is None:
            self._folders.add(path.parent / self.name)
            self._homes[path.parent / self.name / path.name] = path
            path = path.parent / self.name / path.name
        states = model.checkpoint.get("callbacks", {})
        states.update({name: self._rehome(state) for name, state in states.items()})
        self._saved[path] = checkpoints.save(self.ledger, path, model, self._home(path), is_top_k=is_top_k)

    def _home(self, staged: Path) -> Path:
        """Where a staged file belongs: under the same name, unless a file that must stay has that."""
        if staged not in self._homes:
            wanted = type(staged)(*(part for part in staged.parts if part != self.name))
            home, version = wanted, 0
            while staged not in self._folders and (home in self._homes.values() or not self._is_free(home)):
                version += 1
                home = wanted.with_stem(f"{wanted.stem}-v{version}")
            self._homes[staged] = home
        return self._homes[staged]

    def _is_free(self, path: Path) -> bool:
        return not path.exists() or any(file.path == path.resolve() for file in self.old)

    def _rehome(self, state: Any) -> Any:
        """A ModelCheckpoint's state, with the paths that its files will have."""
        if not isinstance(state, dict) or "best_k_models" not in state:
            return state

        def move(text: str) -> str:
            return str(self._home(as_path(text))) if self.name in Path(text).parts else text

        ranking = {move(name): score for name, score in state["best_k_models"].items()}
        return apply_to_collection(state, str, move) | {"best_k_models": ranking}

    def commit(self, trainer: Trainer, group: Group) -> list[Path]:
        """Move the files home, and return where they are."""
        savers = model_checkpoints(trainer)
        states, homes = group.on_rank_zero(lambda: ([self._rehome(s.state_dict()) for s in savers], self._move_home()))
        for saver, state in zip(savers, states, strict=True):
            saver.dirpath = state["dirpath"]
            saver.load_state_dict(state)
        return list(homes)

    def _move_home(self) -> list[Path]:
        assert self.ledger is not None
        with self.ledger.lock():
            return self._move()

    def _move(self) -> list[Path]:
        assert self.ledger is not None
        staged = sorted((path for folder in self._folders for path in folder.rglob("*") if not path.is_dir()), key=str)
        links = {path: self._home(path.resolve()) for path in staged if path.is_symlink()}
        for path in (path for path in staged if path not in links):
            if path in self._saved:
                index.track(self.ledger, dataclasses.replace(self._saved[path], path=self._home(path)))
            # Where links are not allowed, Lightning makes `last.ckpt` a copy, which it has not saved.
            disk.move(path, self._home(path))
        for link, target in links.items():
            disk.link(self._home(link), target)
        self.discard()
        return [self._home(path) for path in staged]

    def discard(self) -> None:
        for folder in self._folders if self.ledger else ():
            # A later search clears what cannot be deleted now.
            with suppress(OSError, StorageError):
                disk.discard(folder)
