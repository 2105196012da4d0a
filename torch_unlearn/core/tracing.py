"""What a classifier needs to be traced, compiled and exported like any module."""

import contextlib
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

import torch

T = TypeVar("T")


def is_tracing() -> bool:
    """Whether the code is being recorded as a graph, which cannot branch on a tensor's values."""
    return torch.compiler.is_compiling() or torch.jit.is_tracing()


def untraced(work: Callable[[], T]) -> T:
    """Run `work` for real, and keep it out of any graph. A solve in a graph would put the core into it."""
    if not is_tracing():
        return work()
    # Every tracer records its own thread alone.
    with ThreadPoolExecutor(1) as pool:
        return pool.submit(work).result()


def readable(module: object, names: Iterable[str]) -> list[str]:
    """The names for `dir`, without properties that would refuse. torch.jit.trace reads every name that it lists."""

    def answers(name: str) -> bool:
        with contextlib.suppress(RuntimeError):
            return not isinstance(getattr(type(module), name, None), property) or hasattr(module, name)
        return False

    return list(filter(answers, names))
