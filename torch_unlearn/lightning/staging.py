"""Keeping a retraining's checkpoints in a hidden folder until it has finished."""

import dataclasses
import shutil
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from lightning.pytorch import Trainer
from lightning_utilities.core.apply_func import apply_to_collection

from torch_unlearn.core.group import Group
from torch_unlearn.files import checkpoints, disk
from torch_unlearn.files.checkpoints import Model
from torch_unlearn.ledger import index
from torch_unlearn.ledger.index import File
from torch_unlearn.ledger.ledger import Ledger
from torch_unlearn.lightning.saving import model_checkpoints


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
            wanted = Path(*(part for part in staged.parts if part != self.name))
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
            return str(self._home(Path(text))) if self.name in Path(text).parts else text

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
        staged = sorted(path for folder in self._folders for path in folder.rglob("*") if not path.is_dir())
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
            shutil.rmtree(folder, ignore_errors=True)
