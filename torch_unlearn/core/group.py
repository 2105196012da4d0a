"""The processes that work on one pool. A lone process is a group of one."""

from collections.abc import Callable
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

T = TypeVar("T")


class Group:
    def __init__(self, distributed: bool = False) -> None:
        self.size = dist.get_world_size() if distributed else 1
        self.rank = dist.get_rank() if distributed else 0

    def shard(self, count: int) -> slice:
        """This rank's part of `count` things."""
        return slice(count * self.rank // self.size, count * (self.rank + 1) // self.size)

    def gather(self, value: T) -> list[T]:
        """Every rank's value, on every rank."""
        if self.size == 1:
            return [value]
        values: list[Any] = [None] * self.size
        dist.all_gather_object(values, value)
        return values

    def cat(self, tensor: Tensor) -> Tensor:
        """Every rank's tensor, joined in rank order."""
        if self.size == 1:
            return tensor
        parts = self.gather(tensor.cpu().numpy())
        return torch.cat([torch.from_numpy(part) for part in parts]).to(tensor.device)

    def on_all_ranks(self, work: Callable[[], T]) -> T:
        """Run `work` on every rank. If one fails, all do, so that none is left waiting."""
        return self._attempt(work, True)

    def on_rank_zero(self, work: Callable[[], T]) -> T:
        """Run `work` on rank 0 alone, and give its result or its error to every rank."""
        return self.gather(self._attempt(work, self.rank == 0))[0]

    def _attempt(self, work: Callable[[], T], mine: bool) -> Any:
        result, failure = None, None
        try:
            result = work() if mine else None
        except Exception as error:
            failure = error
        failures = [error for error in self.gather(failure) if error is not None]
        if failures:
            raise failure or failures[0]
        return result


ALONE = Group()
