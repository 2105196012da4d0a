"""What a run needs of its examples: which features, and which classes."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import torch
from lightning.pytorch import LightningModule, Trainer
from torch import Tensor, nn

from torch_unlearn.core.labels import MULTICLASS, UNLABELLED
from torch_unlearn.core.samplers.sampler import Uniform
from torch_unlearn.data.classes import Classes, names_in, number_labels
from torch_unlearn.data.encoders import BuiltinEncoder, Encoder, NoEncoder
from torch_unlearn.data.source import Source
from torch_unlearn.errors import UnlearningError
from torch_unlearn.files.record import RunRecord
from torch_unlearn.ledger.index import class_digests
from torch_unlearn.lightning.datasets import Datasets
from torch_unlearn.lightning.networks import ImageClassifier
from torch_unlearn.lightning.probe import LinearProbe
from torch_unlearn.lightning.sampling import sampling_of
from torch_unlearn.requests.protocols import Identities


def task_of(trainer: Trainer, model: LightningModule) -> str:
    task = sampling_of(trainer).task
    if isinstance(model, LinearProbe) and task not in (MULTICLASS, model.task):
        raise UnlearningError(f'SelectiveSampling is {task} and the probe {model.task}. Give the probe task="{task}".')
    return model.task if isinstance(model, LinearProbe) else task


def takes_any_target(trainer: Trainer, model: LightningModule) -> bool:
    """Whether neither the sampler nor the model needs features or classes."""
    return type(sampling_of(trainer).sampler) is Uniform and not isinstance(model, LinearProbe)


def encoder_of(trainer: Trainer, model: LightningModule) -> Encoder:
    """The encoder that a sampler's features come from."""
    encoder = model.encoder if isinstance(model, LinearProbe) else sampling_of(trainer).encoder
    # A model that looks integers up in a table takes them as names, and so must its sampler.
    has_tokens = any(isinstance(module, nn.Embedding | nn.EmbeddingBag) for module in model.modules())
    return BuiltinEncoder(has_tokens) if encoder is None else encoder


def selection_encoder(trainer: Trainer, model: LightningModule) -> Encoder:
    return NoEncoder() if takes_any_target(trainer, model) else encoder_of(trainer, model)


def with_renamed_classes(record: RunRecord, seen: Identities) -> RunRecord:
    """The record, in which a class whose name has left the data has the new name that its core examples now carry."""
    manifest = record.manifest
    if manifest.classes is None or manifest.numbered or manifest.labels.ndim != 1:
        return record
    classes, names = list(manifest.classes), names_in(seen.labels.tolist())
    gone = [number for number, name in enumerate(classes) if name is not None and name not in names]
    label_of = dict(zip(map(bytes, seen.contents), seen.labels, strict=True)) if gone else {}
    for number in gone:
        now = {label_of.get(bytes(content)) for content in manifest.contents[manifest.labels == number]}
        if len(new := (now & names).difference(classes)) == 1:
            classes[number] = new.pop()
    return dataclasses.replace(record, manifest=dataclasses.replace(manifest, classes=classes))


def known_classes(
    data: Datasets, source: Source, before: RunRecord | None, labels: list[Any]
) -> tuple[Sequence[str | None] | None, list[int]]:
    """The numbering so far, and the numbers that it has used. The ledger's digests know a name that has gone."""
    if before is None or before.manifest.classes is None or before.manifest.numbered or data.found_ledger is None:
        return data.classes or source.rows.class_names, []
    names = names_in(labels)
    by_digest = dict(zip(data.found_ledger.digest(names, "class").tolist(), names, strict=True))
    known, digests = list(before.manifest.classes), class_digests(data.found_ledger, before.run).tolist()
    for number, digest in enumerate(digests[: len(known)]):
        known[number] = known[number] or by_digest.get(digest)
    return known, [number for number, digest in enumerate(digests) if digest]


def number_targets(
    trainer: Trainer,
    model: LightningModule,
    data: Datasets,
    source: Source,
    before: RunRecord | None,
    labels: list[Any],
    ids: list[Any],
) -> tuple[Tensor, Classes | None]:
    """The classes of some examples, and their names. Targets that are no classes, and need not be, all get -1."""
    task, declared = task_of(trainer, model), getattr(model, "num_classes", None)
    limit = declared if isinstance(model, LinearProbe | ImageClassifier) else None
    if before is not None and before.manifest.labels.ndim == 2:
        limit = limit or before.num_classes
    are_classes = isinstance(declared, int) or (before is not None and before.num_classes > 0)
    known, reserved = known_classes(data, source, before, labels)
    try:
        return number_labels(labels, ids, known, limit, reserved, task, are_classes)
    except UnlearningError:
        if limit or data.classes or task != MULTICLASS or not takes_any_target(trainer, model):
            raise
    return torch.full((len(labels),), UNLABELLED), None
