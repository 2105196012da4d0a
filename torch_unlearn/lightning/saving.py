"""Small things that concern a Trainer's checkpoints."""

from pathlib import Path
from typing import Any

from lightning.pytorch import LightningModule, Trainer
from lightning.pytorch.callbacks import ModelCheckpoint, ModelSummary
from lightning.pytorch.loggers.logger import DummyLogger
from lightning.pytorch.plugins import CheckpointIO
from lightning.pytorch.profilers import PassThroughProfiler

from torch_unlearn.files import disk
from torch_unlearn.files.checkpoints import made_plain
from torch_unlearn.lightning import _compat


class TrackedIO(CheckpointIO):
    """A checkpoint plugin whose files the ledger knows of."""


def model_checkpoints(trainer: Trainer) -> list[ModelCheckpoint]:
    return [callback for callback in trainer.checkpoint_callbacks if isinstance(callback, ModelCheckpoint)]


def output_places(trainer: Trainer) -> list[str]:
    """Where the Trainer's checkpoints go, or go below. A place may be remote."""
    default = (trainer.logger and trainer.logger.save_dir) or trainer.default_root_dir
    return [str(saver.dirpath or default) for saver in model_checkpoints(trainer)]


def output_folders(trainer: Trainer) -> list[Path]:
    return [disk.locate(place).resolve() for place in output_places(trainer)]


def is_top_k(trainer: Trainer, path: Path) -> bool:
    names = [name for saver in model_checkpoints(trainer) for name in (saver.best_model_path, *saver.best_k_models)]
    return any(name and disk.locate(name) == path for name in names)


def without_data(trainer: Trainer, checkpoint: dict[str, Any]) -> dict[str, Any]:
    """Lightning files a DataModule's state under its class name, where a subclass misses it. The record has it."""
    name = type(getattr(trainer, "datamodule", None)).__qualname__
    return {key: value for key, value in checkpoint.items() if key != name}


def dump(trainer: Trainer, model: LightningModule) -> dict[str, Any]:
    """A model's checkpoint as it is now, in a form that can be read again."""
    if trainer.lightning_module is not model:
        trainer.strategy.connect(model)
    return made_plain(without_data(trainer, _compat.dump_checkpoint(trainer)))


def silence(trainer: Trainer) -> None:
    """Turn off what a Trainer writes other than through its checkpoint plugin, and what it prints."""
    trainer.loggers = [DummyLogger()] if trainer.loggers else []
    trainer.profiler = PassThroughProfiler()  # type: ignore[attr-defined]
    for saver in model_checkpoints(trainer):
        saver.save_last = bool(saver.save_last)
    callbacks = _compat.callbacks(trainer)
    callbacks[:] = [callback for callback in callbacks if not isinstance(callback, ModelSummary)]
    if trainer.progress_bar_callback is not None:
        trainer.progress_bar_callback.disable()
