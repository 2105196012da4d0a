"""The search for the random generators that a dataset, a transform or a collate function owns."""

import random
import sys
from collections import deque
from collections.abc import Collection, Iterator
from contextlib import suppress
from itertools import islice
from types import (
    BuiltinMethodType,
    CodeType,
    FunctionType,
    MappingProxyType,
    MemberDescriptorType,
    ModuleType,
)
from typing import Any

import numpy as np
import torch

OwnGenerator = np.random.BitGenerator | np.random.RandomState | random.Random | torch.Generator

# The code of these packages names no generator but the global ones. Their objects may still hold the user's.
_PLAIN_CODE = sys.stdlib_module_names | {
    *("torch", "torchvision", "torch_unlearn", "lightning", "numpy", "scipy"),
    *("pandas", "pyarrow", "datasets", "transformers", "PIL", "pydantic", "albumentations"),
}
# Their objects lead away from the data, to things that differ from one process to the next.
_UNRELATED = {"lightning", "pytorch_lightning", "logging", "weakref"}
_DATA = {int, float, bool, str, bytes, type(None), np.ndarray, torch.Tensor}
_MOST_ITEMS = 2048
_FEWEST_ITEMS = 32


def find_generators(owner: object) -> list[OwnGenerator]:
    """The generators that can be reached from `owner`, nearest first, without the global ones.

    The order is the same in every process. A long container holds rows, so only its start is searched: 2,048 items,
    and fewer in containers inside it.
    """
    found: list[OwnGenerator] = []
    # The objects are kept, as the id of a freed one could be used again.
    seen = {id(thing): thing for thing in _global_generators()}
    queue = deque([(owner, _MOST_ITEMS)])
    while queue:
        thing, limit = queue.popleft()
        if id(thing) in seen:
            continue
        seen[id(thing)] = thing
        kind = type(thing)
        if issubclass(kind, OwnGenerator) and not issubclass(kind, random.SystemRandom):
            found.append(thing)  # type: ignore[arg-type]
        elif _package(kind) not in _UNRELATED:
            items = _items(thing)
            inner_limit = max(limit // max(len(items), 1), _FEWEST_ITEMS)
            queue.extend((item, inner_limit) for item in islice(items, limit) if type(item) not in _DATA)
            queue.extend((part, limit) for part in _parts(thing) if type(part) not in _DATA)
    return found


def _global_generators() -> list[object]:
    methods: list[Any] = [random.random, np.random.random]
    bits = np.random.get_bit_generator()  # type: ignore[attr-defined]
    return [torch.default_generator, bits, *(method.__self__ for method in methods)]


def _package(thing: object) -> str:
    return str(getattr(thing, "__module__", "")).partition(".")[0]


def _items(thing: Any) -> Collection[object]:
    """What a built-in container holds."""
    if issubclass(type(thing), dict | MappingProxyType):
        return thing.values()
    return thing if issubclass(type(thing), list | tuple | set | frozenset | deque) else ()


def _parts(thing: Any) -> Iterator[object]:
    """What an object refers to besides its items. No property is evaluated."""
    kind = type(thing)
    if kind in (list, tuple, dict) or issubclass(kind, ModuleType):
        return
    if kind is FunctionType:
        yield from _function_parts(thing)
    elif kind is BuiltinMethodType:
        yield thing.__self__
    elif issubclass(kind, np.random.Generator):
        yield thing.bit_generator
    elif issubclass(kind, type):
        yield from thing.__bases__
        if _package(thing) not in _PLAIN_CODE:
            yield from list(vars(thing).values())
    else:
        yield from _attributes(thing)
        yield kind


def _attributes(thing: object) -> Iterator[object]:
    """An object's attributes. Partials, bound methods and properties keep theirs in slots."""
    with suppress(AttributeError):
        yield from list(object.__getattribute__(thing, "__dict__").values())
    for base in type(thing).__mro__[:-1]:
        for slot in [member for member in vars(base).values() if type(member) is MemberDescriptorType]:
            with suppress(AttributeError):
                yield slot.__get__(thing)


def _function_parts(function: FunctionType) -> Iterator[object]:
    """A function's closure, defaults and attributes, and the globals that its code names, also as `module.name`."""
    for cell in function.__closure__ or ():
        with suppress(ValueError):
            yield cell.cell_contents
    yield from (function.__defaults__, function.__kwdefaults__, vars(function))
    names = list(_names(function.__code__))
    namespaces = [function.__globals__]
    for namespace in namespaces:
        if str(namespace.get("__name__")).partition(".")[0] in _PLAIN_CODE:
            continue
        for value in [namespace[name] for name in names if name in namespace]:
            if type(value) is not ModuleType:
                yield value
            elif all(vars(value) is not other for other in namespaces):
                namespaces.append(vars(value))


def _names(code: CodeType) -> Iterator[str]:
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _names(constant)
