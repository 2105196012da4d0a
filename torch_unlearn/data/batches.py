"""Batches whose order and augmentation depend on the seed, the ids and the epoch, and on nothing else."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import repeat
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from PIL.Image import Image
from torch.utils.data import Dataset, DistributedSampler, WeightedRandomSampler

from torch_unlearn.core.group import Group
from torch_unlearn.core.ids import Id, mix
from torch_unlearn.core.pool import turns
from torch_unlearn.data.classes import Numbering
from torch_unlearn.data.pixels import image_tensor
from torch_unlearn.data.preparation import Preparation, stack
from torch_unlearn.data.rows import Rows, naming, read_photos
from torch_unlearn.data.seeding import SeededCalls
from torch_unlearn.errors import UnlearningError

_REMEDY = (
    "Give images one size and colour mode, as ImageFolder(size=...) or a transform does, remove columns that the "
    "model does not read, or pass a `collate_fn`."
)


class EpochBatch(NamedTuple):
    """The slots of one batch. It carries the epoch, so that persistent workers need not be told.

    Attributes:
        repeats: Tells apart the draws of one example in a balanced epoch, so that each is augmented anew.
    """

    epoch: int
    slots: list[int]
    repeats: NDArray[np.uint64]


def epoch_hashes(hashes: NDArray[np.uint64], seed: int, epoch: int) -> NDArray[np.uint64]:
    """A hash of each example for one epoch. Sorting them gives the epoch's order."""
    return mix(mix(hashes, seed), epoch)


@dataclass
class Batches(Dataset[Any]):
    """A dataset of some examples, each read and transformed under a seed from its id and the epoch.

    Attributes:
        rows: The user's dataset.
        indices: The examples' indices in it. An example's slot is its position in this list.
        ids: Their ids, for messages.
        hashes: The hashes of their ids, from which order and seeds are derived.
        numbering: Turns class names into class numbers.
        seed: The run's seed.
        transform: Applied to each input.
        collate: Joins rows into a batch, in place of torch's default.
        preparation: With one, a row is an input that is prepared for an encoder, and a label.
    """

    rows: Rows
    indices: Sequence[int]
    ids: Sequence[Id]
    hashes: NDArray[np.uint64]
    numbering: Numbering
    seed: int = 0
    transform: Callable[[Any], Any] | None = None
    collate: Callable[[list[Any]], Any] | None = None
    preparation: Preparation | None = None
    _reading: SeededCalls = field(init=False)
    _collating: SeededCalls = field(init=False)

    def __post_init__(self) -> None:
        self._reading = SeededCalls(self.rows.dataset, self.transform)
        self._collating = SeededCalls(self.collate)

    def __len__(self) -> int:
        return len(self.indices)

    def __getitem__(self, item: int | EpochBatch) -> Any:
        if isinstance(item, EpochBatch):
            return self.__getitems__(item.slots, item.epoch, item.repeats)
        return self._rows([item], self._seeds([item], 0))[0]

    def __getitems__(self, slots: list[int], epoch: int = 0, repeats: NDArray[np.uint64] | int = 0) -> Any:
        seeds = self._seeds(slots, epoch, repeats)
        rows = self._rows(slots, seeds)
        if self.collate is None or self.preparation is not None:
            return stack(rows, [self.ids[slot] for slot in slots], _REMEDY)
        return self._collating.map(self.collate, [rows], [seeds[0] ^ 1])[0]

    def _seeds(self, slots: list[int], epoch: int, repeats: NDArray[np.uint64] | int = 0) -> list[int]:
        draws = epoch_hashes(self.hashes[slots], self.seed, epoch) + np.asarray(repeats, np.uint64)
        seeds: list[int] = mix(draws, 1).tolist()
        return seeds

    def _rows(self, slots: list[int], seeds: list[int]) -> list[Any]:
        if self.preparation is None or (folders := self.rows.plain_folders) is None:
            return self._reading.map(self._row, slots, seeds)
        indices, ids = [self.indices[slot] for slot in slots], [self.ids[slot] for slot in slots]
        photos = read_photos(folders, indices, ids, self.preparation)
        return [(photo.inputs, self.numbering.of(photo.label, id_)) for photo, id_ in zip(photos, ids, strict=True)]

    def _row(self, slot: int) -> Any:
        """One example as the model gets it: transformed, and with a class number as its label."""
        index, id_, number = self.indices[slot], self.ids[slot], None
        row = self.rows.read(index, id_)
        if self.preparation is not None:
            original, label = self.rows.split(row, index, id_)
            with naming(id_):
                return self.preparation(original), self.numbering.of(label, id_)
        # Class numbers and other targets go to the model as they are, and parsing them would slow every epoch.
        if self.numbering.named and isinstance(label := self.rows.split(row, index, id_)[1], str):
            number = self.numbering(label)
        original = row[self.rows.places(row, id_)[0]]
        inputs = original if self.transform is None else self.transform(original)
        if isinstance(inputs, Image) and self.collate is None:
            inputs = image_tensor(inputs)
        return row if inputs is original and number is None else self.rows.rebuild(row, inputs, number)


class EpochBatchSampler(DistributedSampler[EpochBatch]):
    """This rank's batches of an epoch. Being a DistributedSampler keeps Lightning from putting in its own.

    Args:
        balance: The examples' classes, if each is to be drawn equally often.
    """

    def __init__(
        self,
        batches: Batches,
        size: int,
        shuffle: bool,
        drop_last: bool,
        group: Group,
        epoch: int,
        balance: NDArray[Any] | None = None,
    ) -> None:
        super().__init__(batches, group.size, group.rank, shuffle, batches.seed)
        self.hashes, self.epoch, self.balance = batches.hashes, epoch, balance
        # BatchNorm cannot train on one example: a lone one is read twice, and a last one joins the batch before it.
        self.count = max(self.num_samples, min(size, 2))
        self.stops = [*range(size, self.count + 1, size)]
        rest = self.count % size
        if not self.stops or (rest > 1 and not drop_last):
            self.stops.append(self.count)
        elif rest == 1 and not drop_last:
            self.stops[-1] = self.count

    def __len__(self) -> int:
        return len(self.stops)

    def __iter__(self) -> Iterator[EpochBatch]:
        hashes = epoch_hashes(self.hashes, self.seed, self.epoch)
        if self.balance is None:
            order = np.argsort(hashes) if self.shuffle else np.arange(len(hashes))
            repeats = np.zeros_like(hashes)
        else:
            order, repeats = balanced_draws(hashes, self.balance)
        # Ranks must take equal numbers of steps, so the order wraps around to fill the last places.
        mine = np.arange(self.rank, self.count * self.num_replicas, self.num_replicas) % len(order)
        batches = np.split(mine, self.stops)[:-1]
        return iter([EpochBatch(self.epoch, order[places].tolist(), repeats[places]) for places in batches])


class PerClassBatchSampler(DistributedSampler[EpochBatch]):
    """This rank's batches of an epoch, each with `per_class` examples of as many different classes as fit into it.

    An epoch has about as many draws as there are examples. The classes take turns, in a new order each round, and
    each goes through all its examples before it repeats one.
    """

    def __init__(
        self, batches: Batches, size: int, group: Group, epoch: int, labels: NDArray[Any], per_class: int
    ) -> None:
        super().__init__(batches, group.size, group.rank, True, batches.seed)
        self.hashes, self.epoch, self.labels, self.per_class = batches.hashes, epoch, labels, per_class
        self.classes_each = min(size // per_class, len(np.unique(labels)))
        self.count = -(-self.num_samples // (self.classes_each * per_class))

    def __len__(self) -> int:
        return self.count

    def __iter__(self) -> Iterator[EpochBatch]:
        hashes = epoch_hashes(self.hashes, self.seed, self.epoch)
        order = np.argsort(hashes)
        _, firsts, classes, counts = np.unique(self.labels[order], True, True, True)
        by_class, starts = order[np.argsort(classes, kind="stable")], np.cumsum(counts) - counts
        # A class is ordered by its first example's hash, so its number does not matter.
        needed, each_round = self.count * self.num_replicas, len(counts) // self.classes_each
        rounds = (np.argsort(mix(hashes[order[firsts]], number)) for number in range(-(-needed // each_round)))
        drawn = np.concatenate([one[: each_round * self.classes_each] for one in rounds]).repeat(self.per_class)
        repeats, places = np.divmod(turns(drawn), counts[drawn])
        shape, mine = (-1, self.classes_each * self.per_class), slice(self.rank, needed, self.num_replicas)
        slots, repeats = by_class[starts[drawn] + places].reshape(shape), repeats.astype(np.uint64).reshape(shape)
        return map(EpochBatch, repeat(self.epoch), slots[mine].tolist(), repeats[mine])


def balanced_draws(hashes: NDArray[np.uint64], labels: NDArray[Any]) -> tuple[NDArray[np.intp], NDArray[np.uint64]]:
    """An epoch of as many draws as there are examples, in which the classes take turns.

    Args:
        hashes: The examples' hashes for this epoch.
        labels: Their classes. How those are numbered does not matter.

    Returns:
        The position of each drawn example, and a number that tells apart the draws of one example.
    """
    order = np.argsort(hashes)
    _, firsts, classes, counts = np.unique(labels[order], return_index=True, return_inverse=True, return_counts=True)
    by_class, starts = order[np.argsort(classes, kind="stable")], np.cumsum(counts) - counts
    rounds, turns = np.divmod(np.arange(len(order)), len(counts))
    drawn_classes = np.argsort(firsts)[turns]
    # A class goes through all its examples before it repeats one.
    repeats, places = np.divmod(rounds, counts[drawn_classes])
    drawn, repeats = by_class[starts[drawn_classes] + places], repeats.astype(np.uint64)
    shuffled = np.argsort(mix(hashes[drawn] + repeats, 2), kind="stable")
    return drawn[shuffled], repeats[shuffled]


def sampler_weights(sampler: Any, count: int) -> NDArray[np.float64]:
    """The weights of a sampler that `balance=True` may stand in for, on a dataset of `count` examples."""
    if type(sampler) is not WeightedRandomSampler:
        raise UnlearningError(
            f"The sampler is a {type(sampler).__name__}, whose order a retraining on the surviving core could not "
            "repeat. Use `shuffle`, or `balance=True` to draw each class equally often."
        )
    if not sampler.replacement or len(sampler.weights) != count:
        raise UnlearningError(
            f"The WeightedRandomSampler has {len(sampler.weights):,} weights for {count:,} examples and "
            f"replacement={sampler.replacement}, so it does not balance the classes. Use `balance=True` in its place."
        )
    return sampler.weights.numpy(force=True)


def problems(labels: NDArray[Any], weights: NDArray[np.float64] | None) -> list[str]:
    """The problem of examples that have no one class, or of a sampler that weighs them by anything else."""
    if labels.ndim != 1 or labels.max() < 0:
        return [
            "`balance`, `per_class` and weighted samplers need one class an example, and the targets are otherwise. "
            "Name a class column as `label_key`, or pass `balance=False` and weigh examples in the loss."
        ]
    _, firsts, classes = np.unique(labels, return_index=True, return_inverse=True)
    if weights is None or np.allclose(weights, weights[firsts][classes], rtol=1e-4, atol=0):
        return []
    return [
        "The WeightedRandomSampler gives examples of one class different weights, which could not be taken from the "
        "surviving core. Pass `balance=True` or `balance=False` in its place, and weigh examples in the loss."
    ]
