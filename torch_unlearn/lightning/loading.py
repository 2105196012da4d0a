"""The base of the library's own models, which never load a stale file."""

import os
from pathlib import Path
from typing import Any, Self

import torch
from lightning.pytorch import LightningModule

from torch_unlearn.files import checkpoints, disk, tracking
from torch_unlearn.files.project import find_ledger
from torch_unlearn.files.record import KEY, RunRecord
from torch_unlearn.lightning.blocking import watch


class CheckedModule(LightningModule):
    """A LightningModule whose `load_from_checkpoint` asks the ledger first."""

    loaded_from: Path | None = None

    def log_metric(self, path: str, dataloader_idx: int, *values: Any, **options: Any) -> None:
        """Update and log the metric at an attribute's path. Each further loader gets a copy of its own."""
        holder, _, name = path.rpartition(".")
        owner: Any = self.get_submodule(holder)
        suffix = f"_{dataloader_idx}" if dataloader_idx else ""
        if not hasattr(owner, name + suffix):
            with torch.inference_mode(False):
                owner.add_module(name + suffix, getattr(owner, name).clone())
                getattr(owner, name + suffix).reset()
        metric = getattr(owner, name + suffix)
        metric.update(*values)
        self.log(name, metric, metric_attribute=path + suffix, **options)

    @classmethod
    def load_from_checkpoint(cls, checkpoint_path: Any, *args: Any, **kwargs: Any) -> Self:
        """Lightning's method, for a file that holds no erased example.

        Raises:
            UnlearningError: If the file is stale, or its ledger is older than it is.
        """
        kwargs.setdefault("weights_only", True)
        if not isinstance(checkpoint_path, str | os.PathLike):
            return super().load_from_checkpoint(checkpoint_path, *args, **kwargs)
        path = disk.locate(checkpoint_path).resolve()
        checkpoint, record, ledger = checkpoints.load(path), None, None
        if KEY in checkpoint:
            record = RunRecord.of(checkpoint, path)
            if (ledger := find_ledger(record.ledger, path)) is not None:
                tracking.refuse_stale(ledger, record, path)
        cls.check_arguments(path, checkpoint, kwargs)
        # What was checked is what is loaded, even if another process replaces the file meanwhile.
        content = checkpoints.serialize(checkpoints.made_plain(checkpoint))
        content.seek(0)
        model: Self = super().load_from_checkpoint(content, *args, **kwargs)
        model.loaded_from = path
        watch(model, ledger, record)
        return model

    @classmethod
    def check_arguments(cls, path: Path, checkpoint: dict[str, Any], arguments: dict[str, Any]) -> None:
        """Refuse arguments with which the checkpoint cannot be loaded."""
