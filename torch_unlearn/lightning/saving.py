"""Every checkpoint that a Trainer saves or loads passes through here."""

import shutil
from collections.abc import Callable
from pathlib import Path
from typing import Any, Protocol

from lightning.pytorch import Trainer
from lightning.pytorch.callbacks import ModelCheckpoint, ModelSummary
from lightning.pytorch.loggers.logger import DummyLogger
from lightning.pytorch.plugins import CheckpointIO
from lightning.pytorch.profilers import PassThroughProfiler
from torch.utils._pytree import tree_map_only

from torch_unlearn.store import files
from torch_unlearn.store.catalogue import Catalogue
from torch_unlearn.store.record import Record


class Keeper(Protocol):
    def save(self, trainer: Trainer, checkpoint: dict[str, Any], path: Path) -> None: ...
    def load(self, trainer: Trainer, path: Path, weights_only: bool) -> dict[str, Any]: ...
    def remove(self, trainer: Trainer, path: Path) -> None: ...


class GuardedIO(CheckpointIO):
    """Hands a Trainer's checkpoints to a keeper. Lightning's own save is neither atomic nor durable."""

    def __init__(self, trainer: Trainer, keeper: Keeper) -> None:
        self.trainer, self.keeper = trainer, keeper

    def __deepcopy__(self, memo: dict[int, Any]) -> "GuardedIO":
        return self

    def save_checkpoint(self, checkpoint: dict[str, Any], path: Any, storage_options: Any = None) -> None:
        self.keeper.save(self.trainer, checkpoint, files.locate(path))

    def load_checkpoint(self, path: Any, map_location: Any = None, weights_only: bool | None = None) -> dict[str, Any]:
        return self.keeper.load(self.trainer, files.locate(path).resolve(), weights_only is not False)

    def remove_checkpoint(self, path: Any) -> None:
        self.keeper.remove(self.trainer, files.locate(path))


def model_checkpoints(trainer: Trainer) -> list[ModelCheckpoint]:
    return [callback for callback in trainer.checkpoint_callbacks if isinstance(callback, ModelCheckpoint)]


def is_ranked(trainer: Trainer, path: Path) -> bool:
    names = [name for saver in model_checkpoints(trainer) for name in (saver.best_model_path, *saver.best_k_models)]
    return any(name and files.locate(name) == path for name in names)


def silence(trainer: Trainer) -> None:
    """Turn off what a Trainer writes other than through its checkpoint plugin, and what it prints."""
    trainer.loggers = [DummyLogger()] if trainer.loggers else []
    trainer.profiler = PassThroughProfiler()  # type: ignore[attr-defined]
    for saver in model_checkpoints(trainer):
        saver.save_last = bool(saver.save_last)
    callbacks = trainer.callbacks  # type: ignore[attr-defined]
    callbacks[:] = [callback for callback in callbacks if not isinstance(callback, ModelSummary)]
    if trainer.progress_bar_callback is not None:
        trainer.progress_bar_callback.disable()


def dump(trainer: Trainer, weights_only: bool) -> dict[str, Any]:
    """What `trainer.save_checkpoint` would write."""
    return trainer._checkpoint_connector.dump_checkpoint(weights_only)


class Staging:
    """Keeps a retraining's checkpoints in a hidden folder until it has finished.

    A half-trained model thus never takes the place of a whole one, and ModelCheckpoint, finding its folder empty,
    names the new files `last.ckpt` and not `last-v1.ckpt`.
    """

    def __init__(self, run: str, catalogue: Catalogue | None) -> None:
        self.name, self.catalogue = f"{files.STAGING}-{run[:8]}", catalogue
        self.old = [entry for entry in catalogue.entries() if entry.run == run] if catalogue else []
        self._homes: dict[Path, Path] = {}
        self._folders: set[Path] = set()

    def start(self, trainer: Trainer) -> None:
        for saver in model_checkpoints(trainer):
            self._folders.add(folder := files.locate(str(saver.dirpath)).resolve() / self.name)
            saver.dirpath = str(folder)

    def save(self, checkpoint: dict[str, Any], path: Path, record: Record, ranked: bool) -> None:
        assert self.catalogue is not None
        if files.staging_folder(path) is None:
            self._folders.add(path.parent / self.name)
            self._homes[path.parent / self.name / path.name] = path
            path = path.parent / self.name / path.name
        if "callbacks" in checkpoint:
            checkpoint["callbacks"] = {name: self._rehome(state) for name, state in checkpoint["callbacks"].items()}
        self.catalogue.save(path, checkpoint, record, ranked, self._home(path))

    def _home(self, staged: Path) -> Path:
        """Where a staged file belongs: under the same name, unless a file of another run has that."""
        if staged not in self._homes:
            wanted = Path(*(part for part in staged.parts if part != self.name))
            home, version = wanted, 0
            while staged not in self._folders and (home in self._homes.values() or not self._is_free(home)):
                version += 1
                home = wanted.with_stem(f"{wanted.stem}-v{version}")
            self._homes[staged] = home
        return self._homes[staged]

    def _is_free(self, path: Path) -> bool:
        return not path.exists() or any(entry.path == path.resolve() and entry.is_intact() for entry in self.old)

    def _rehome(self, state: Any) -> Any:
        if not isinstance(state, dict) or "best_k_models" not in state:
            return state

        def move(text: str) -> str:
            return str(self._home(Path(text))) if self.name in Path(text).parts else text

        ranking = {move(name): score for name, score in state["best_k_models"].items()}
        return tree_map_only(str, move, state) | {"best_k_models": ranking}

    def commit(self, trainer: Trainer, share: Callable[[Callable[[], Any]], Any]) -> set[Path]:
        """Move the files home and return where they are. `share` runs a step on the first rank, for all."""
        savers = model_checkpoints(trainer)
        states, homes = share(lambda: ([self._rehome(saver.state_dict()) for saver in savers], self._move()))
        for saver, state in zip(savers, states, strict=True):
            saver.dirpath = state["dirpath"]
            saver.load_state_dict(state)
        return set(homes)

    def _move(self) -> list[Path]:
        assert self.catalogue is not None
        staged = [entry for entry in self.catalogue.entries() if files.staging_folder(entry.path) and entry.is_intact()]
        links = [path for folder in self._folders for path in folder.rglob("*") if path.is_symlink()]
        targets = {link: self._home(link.resolve()) for link in links}
        homes = [self._home(entry.path) for entry in staged]
        for entry, home in zip(staged, homes, strict=True):
            self.catalogue.move(entry, home)
        for link, target in targets.items():
            files.relink(link, self._home(link), target)
        self.discard()
        return homes + [self._home(link) for link in links]

    def discard(self) -> None:
        for folder in self._folders if self.catalogue else ():
            shutil.rmtree(folder, ignore_errors=True)
