"""Bringing stale files up to date: mending a probe's, and replacing or removing the others."""

import dataclasses
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch

from torch_unlearn.core.ids import Id
from torch_unlearn.store import files
from torch_unlearn.store.catalogue import Catalogue, Entry
from torch_unlearn.store.exports import write_export
from torch_unlearn.store.probe_file import load_head, shrink_head, with_head
from torch_unlearn.store.record import Record, environment

Loaded = tuple[dict[str, Any], Record]
# Gives the up-to-date model that is to take a stale file's place.
Successor = Callable[[Entry], Loaded]

CPU = torch.device("cpu")
_TRAINING_STATE = ("callbacks", "optimizer_states", "lr_schedulers")


@dataclass
class Changes:
    replaced: list[str] = field(default_factory=list)
    deleted: list[str] = field(default_factory=list)
    copies: list[Id] = field(default_factory=list)


def open_checkpoint(path: Path) -> Loaded:
    checkpoint = files.load(path)
    return checkpoint, Record.of(checkpoint, path)


def mend_probe(catalogue: Catalogue, entry: Entry, loaded: Loaded, changes: Changes, device: torch.device) -> Loaded:
    """Rewrite a probe's checkpoint without the erased examples."""
    (checkpoint, record), ledger = loaded, catalogue.ledger
    ledger.remember(record.manifest, catalogue.core(entry).digests)
    manifest = ledger.shrink(record.manifest, ledger.erased().survivors(ledger.core(record.manifest)))
    head = load_head(checkpoint, entry.path)
    changes.copies += shrink_head(head, manifest.ids)
    checkpoint = checkpoint | {"state_dict": with_head(checkpoint["state_dict"], head.to(device).state_dict())}
    if "callbacks" in checkpoint:
        # They hold the old model's scores.
        checkpoint["callbacks"] = {}
    record = dataclasses.replace(record, manifest=manifest, conditions=environment(device))
    catalogue.save(entry.path, checkpoint, record, entry.ranked)
    changes.replaced.append(str(entry.path))
    return checkpoint, record


def replace(catalogue: Catalogue, entry: Entry, successor: Loaded, changes: Changes) -> None:
    checkpoint, record = successor
    if entry.kind == "export":
        write_export(catalogue, entry.path, checkpoint, record)
    else:
        if entry.weights_only:
            checkpoint = {name: value for name, value in checkpoint.items() if name not in _TRAINING_STATE}
        catalogue.save(entry.path, checkpoint, record, entry.ranked)
    changes.replaced.append(str(entry.path))


def delete(catalogue: Catalogue, entry: Entry, changes: Changes) -> None:
    catalogue.delete(entry.path)
    for link in entry.path.parent.iterdir():
        if link.is_symlink() and link.resolve() == entry.path:
            files.remove(link)
    changes.deleted.append(str(entry.path))


def supersede(
    catalogue: Catalogue, old: Iterable[Entry], successor: Successor, spare: Callable[[Entry], bool], changes: Changes
) -> None:
    """Replace a run's old files, then delete those that are `spare` because the run has new ones like them."""
    for entry in sorted(old, key=spare):
        if not entry.is_intact():
            continue
        if spare(entry):
            delete(catalogue, entry, changes)
        else:
            replace(catalogue, entry, successor(entry), changes)
