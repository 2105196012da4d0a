"""Batches whose order and augmentation depend on the seed, the ids and the epoch, and on nothing else."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from PIL.Image import Image
from torch.utils.data import Dataset, DistributedSampler, default_collate

from torch_unlearn.core.group import Group
from torch_unlearn.core.ids import Id, mix
from torch_unlearn.data.balance import balanced_draws
from torch_unlearn.data.classes import Numbering
from torch_unlearn.data.encoders import Encoder, image_tensor, prepare
from torch_unlearn.data.rows import Rows, places
from torch_unlearn.data.seeding import SeededCalls
from torch_unlearn.errors import UnlearningError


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


def _stack(rows: list[Any], what: str = "Some examples") -> Any:
    """Collate rows as torch does, and name the column that cannot be stacked."""
    try:
        return default_collate(rows)
    except (RuntimeError, TypeError) as error:
        for column in rows[0] if isinstance(rows[0], Mapping) else ():
            _stack([row[column] for row in rows], f"Some values of {column!r}")
        raise UnlearningError(
            f"{what} cannot share a batch: {error}\nGive images one size and colour mode, as ImageFolder(size=...) or "
            "a transform does, remove columns that the model does not read, or pass a `collate_fn`."
        ) from error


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
        encoder: With one, a row is an input that is prepared for it, and a label.
    """

    rows: Rows
    indices: Sequence[int]
    ids: Sequence[Id]
    hashes: NDArray[np.uint64]
    numbering: Numbering
    seed: int = 0
    transform: Callable[[Any], Any] | None = None
    collate: Callable[[list[Any]], Any] | None = None
    encoder: Encoder | None = None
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
        return self._reading.map(self._row, [item], self._seeds([item], 0))[0]

    def __getitems__(self, slots: list[int], epoch: int = 0, repeats: NDArray[np.uint64] | int = 0) -> Any:
        seeds = self._seeds(slots, epoch, repeats)
        rows = self._reading.map(self._row, slots, seeds)
        if self.collate is None or self.encoder is not None:
            return _stack(rows)
        return self._collating.map(self.collate, [rows], [seeds[0] ^ 1])[0]

    def _seeds(self, slots: list[int], epoch: int, repeats: NDArray[np.uint64] | int = 0) -> list[int]:
        draws = epoch_hashes(self.hashes[slots], self.seed, epoch) + np.asarray(repeats, np.uint64)
        seeds: list[int] = mix(draws, 1).tolist()
        return seeds

    def _row(self, slot: int) -> Any:
        """One example as the model gets it: transformed, and with a class number as its label."""
        row = self.rows.read(self.indices[slot], self.ids[slot])
        number = None
        if self.encoder is not None or self.numbering.named:
            original, label = self.rows.split(row, self.ids[slot])
            if self.encoder is not None:
                return prepare(self.encoder, original), self.numbering(label) if isinstance(label, str) else label
            number = self.numbering(label) if isinstance(label, str) else None
        else:
            # Class numbers go to the model as they are, and parsing them would slow every epoch.
            original = row[places(row, *self.rows.keys)[0]]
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
