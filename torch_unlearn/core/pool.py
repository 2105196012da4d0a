"""The pool: the fixed-point rows that a sampler chooses from, for as long as selection lasts."""

import os
import tempfile
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from torch_unlearn.core import fixed
from torch_unlearn.core.group import ALONE, Group
from torch_unlearn.core.ids import Id, id_hashes, mix
from torch_unlearn.core.labels import labelled
from torch_unlearn.core.limits import check_features
from torch_unlearn.errors import UnlearningError, some

IN_MEMORY_BYTES = 3 * 2**29
BATCH = 64
# Some positions in a pool.
Index = NDArray[np.int64]
NO_POSITIONS: Index = np.zeros(0, np.int64)


@dataclass(frozen=True)
class Pool:
    """Examples in the order of their ids. A *position* is a place in that order.

    Under `ddp` every rank has all ids, labels and subjects, and the rows of its own shard only.
    """

    ids: list[Id]
    labels: Tensor
    rows: Tensor
    device: torch.device
    group: Group = ALONE
    subjects: list[Id] | None = None

    def __len__(self) -> int:
        return len(self.ids)

    @property
    def shard(self) -> slice:
        return self.group.shard(len(self))

    @cached_property
    def hashes(self) -> NDArray[np.uint64]:
        return id_hashes(self.ids)

    def shuffled(self, seed: int) -> Tensor:
        """All positions, ordered by a seeded hash of their ids. Two examples keep their order in any pool."""
        return torch.from_numpy(np.argsort(mix(self.hashes, seed))).to(self.device)

    @cached_property
    def owners(self) -> tuple[NDArray[np.uint64], NDArray[np.int64]]:
        """The distinct hashes of the subjects, and each example's place among them."""
        assert self.subjects is not None
        distinct = list(set(self.subjects))
        hashes = dict(zip(distinct, id_hashes(distinct).tolist(), strict=True))
        return np.unique(np.fromiter(map(hashes.__getitem__, self.subjects), np.uint64), return_inverse=True)

    def shuffled_owners(self, seed: int) -> NDArray[np.int64]:
        """Each example's subject, as a number from 0 in the order of a seeded hash of the subjects."""
        hashes, places = self.owners
        return np.argsort(np.argsort(mix(hashes, seed)))[places]

    def features(self, positions: Tensor | None = None) -> Tensor:
        """The features of some examples or of all, in float64."""
        return fixed.dequantize(self.take(torch.arange(len(self)) if positions is None else positions))

    def take(self, positions: Tensor) -> Tensor:
        """The rows at `positions`, from whichever rank has them. Every rank must ask for the same."""
        if self.group.size == 1:
            return self.local(positions)
        mine = (positions >= self.shard.start) & (positions < self.shard.stop)
        rows = self.group.cat(self.local(positions[mine] - self.shard.start))
        return rows[self.group.cat(mine.nonzero()[:, 0]).argsort()]

    def local(self, index: Tensor) -> Tensor:
        """Rows of this rank's share, on the device that does the arithmetic."""
        return self.rows.index_select(0, index.to(self.rows.device)).to(self.device)

    def part(self, positions: NDArray[np.int64]) -> "Pool":
        """The pool of a dataset that has only the examples at these ascending positions."""
        index, places = torch.from_numpy(positions), positions.tolist()
        rows = allocate(len(places), self.rows.shape[1] - fixed.EXTRA, self.device)
        step = fixed.block_rows(self.rows.shape[1], self.device)
        for some_positions, block in zip(index.split(step), rows.split(step), strict=True):
            block.copy_(self.take(some_positions))
        subjects = None if self.subjects is None else [self.subjects[place] for place in places]
        return Pool([self.ids[place] for place in places], self.labels[index], rows, self.device, subjects=subjects)

    def labelled(self) -> tuple["Pool", Tensor]:
        """The pool of the examples that have a label, and their positions in this one."""
        positions = labelled(self.labels.cpu().numpy())
        pool = self if len(positions) == len(self) else self.part(positions)
        return pool, torch.from_numpy(positions).to(self.device)

    def whole(self) -> "Pool":
        """The same pool with every row on every rank."""
        return Pool(self.ids, self.labels, self.group.cat(self.rows), self.device, subjects=self.subjects)


def allocate(count: int, features: int, device: torch.device) -> Tensor:
    """Room for `count` rows: on the device if they fit, else in a scratch file that has no name."""
    check_features(features)
    shape = (count, features + fixed.EXTRA)
    size = 2 * shape[0] * shape[1]
    if device.type == "cuda" and size <= torch.cuda.mem_get_info(device)[0] // 2:
        return torch.empty(shape, dtype=torch.int16, device=device)
    if size <= IN_MEMORY_BYTES:
        return torch.empty(shape, dtype=torch.int16, device="cpu")
    try:
        # The system frees a file without a name when its mapping goes, even if the process is killed.
        with tempfile.TemporaryFile() as scratch:
            if hasattr(os, "posix_fallocate"):
                os.posix_fallocate(scratch.fileno(), 0, size)
            return torch.from_numpy(np.memmap(scratch, dtype=np.int16, mode="w+", shape=shape))
    except OSError as error:
        raise UnlearningError(
            f"The pool needs {size / 1e9:.1f} GB of scratch space in {tempfile.gettempdir()}: {error}. "
            "Point TMPDIR at a disk with room."
        ) from error


def as_tensor(block: Any) -> Tensor:
    # The copy lets read-only, reversed and byte-swapped arrays through.
    if isinstance(block, np.ndarray):
        return torch.from_numpy(block.astype(np.float64 if block.dtype == np.float64 else np.float32))
    return torch.as_tensor(block)


def quantize_all(features: Any, order: list[int] | None, device: torch.device, whole: bool = False) -> Tensor:
    """The rows of a tensor or a (memory-mapped) array, put in `order`. The input is read once, front to back."""
    count, width = features.shape
    rows, to_rows = allocate(count, width * (2 if whole else 1), device), fixed.keep_whole if whole else fixed.quantize
    places = None if order is None else torch.tensor(order, device=rows.device).argsort()
    step = fixed.block_rows(width, device)
    for start in range(0, count, step):
        part = slice(start, start + step)
        block = to_rows(as_tensor(features[part]).detach().to(device)).to(rows.device)
        rows[part if places is None else places[part]] = block
    return rows


def check_finite(rows: Tensor, ids: list[Id]) -> None:
    bad = (rows[:, -1] == 0).nonzero()[:, 0].tolist()
    if bad:
        raise UnlearningError(
            f"The features of these ids hold NaN or infinity: {some([ids[i] for i in bad])}. "
            "No model can be fitted to them: repair or drop those examples."
        )


def seating(hashes: NDArray[np.uint64], size: int = BATCH) -> NDArray[np.int64]:
    """A (batches, size) table of positions, with -1 for an empty seat.

    Floating-point kernels can round differently with the shape of a batch and with a row's place in it. Here the
    shape is fixed and an example's seat follows from its id, so its result cannot depend on the other examples.
    """
    seats = (mix(hashes, 0) % np.uint64(size)).astype(np.int64)
    table = np.full((np.bincount(seats, minlength=1).max(), size), -1)
    table[turns(seats), seats] = np.arange(len(seats))
    return table


def turns(groups: NDArray[np.int64]) -> NDArray[np.int64]:
    """For each value, how many equal values stand before it."""
    order = np.argsort(groups, kind="stable")
    ascending, before = groups[order], np.empty_like(order)
    before[order] = np.arange(len(order)) - np.searchsorted(ascending, ascending)
    return before
