"""Reading a dataset in a loader's workers."""

from collections.abc import Callable, Iterable, Iterator
from typing import Any, TypeVar

import torch
from torch.utils.data import DataLoader, Dataset

from torch_unlearn.errors import UnlearningError

T = TypeVar("T")


def unchanged(batch: Any) -> Any:
    return batch


class _Calls(Dataset[Any]):
    def __init__(self, work: Callable[[Any], Any]) -> None:
        self.work = work

    def __getitem__(self, task: Any) -> Any:
        # A refusal is returned, not raised, or a worker would bury it in a traceback.
        try:
            return self.work(task)
        except UnlearningError as error:
            return error


def in_workers(work: Callable[[Any], T], tasks: Iterable[Any], loading: dict[str, Any]) -> Iterator[T]:
    """The result of `work` for each task, in order. `loading` has a DataLoader's options for its workers."""
    options: dict[str, Any] = {
        "sampler": list(tasks),
        "collate_fn": unchanged,
        "generator": torch.Generator(),
    } | loading
    for result in DataLoader(_Calls(work), batch_size=None, **options):
        if isinstance(result, UnlearningError):
            raise result
        yield result
