"""Running the user's code under random state that is derived from a seed, and leaving every generator as it was."""

import os
import random
import sys
from collections import deque
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from itertools import islice
from types import (
    BuiltinMethodType,
    CodeType,
    FunctionType,
    MappingProxyType,
    MemberDescriptorType,
    ModuleType,
)
from typing import Any, NamedTuple, TypeVar

import numpy as np
import torch
from lightning.pytorch.utilities.seed import isolate_rng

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


T = TypeVar("T")

# It is odd, so its multiples also differ in the low 32 bits, which are all that torch reads of a seed.
_STREAM_STEP = 0x9E3779B97F4A7C15


class _Controls(NamedTuple):
    """The functions that read, set and seed one generator."""

    get_state: Callable[[], Any]
    set_state: Callable[[Any], Any]
    seed: Callable[[int], Any]


_GLOBAL = (
    _Controls(torch.get_rng_state, torch.set_rng_state, torch.default_generator.manual_seed),
    _Controls(np.random.get_state, np.random.set_state, lambda seed: np.random.seed(seed % 2**32)),
    _Controls(random.getstate, random.setstate, random.seed),
)


def seed_all(seed: int) -> None:
    """Seed the global generators of torch, on every device, of NumPy and of `random`."""
    for generator in _GLOBAL:
        generator.seed(seed)
    torch.manual_seed(seed)


def remember_random_state() -> Callable[[], None]:
    """A function that puts the global random state back as it is now. Only its first call has an effect."""
    stack = ExitStack()
    stack.enter_context(isolate_rng(include_cuda=torch.cuda.is_initialized()))
    if torch.backends.mps.is_available():
        stack.callback(torch.mps.set_rng_state, torch.mps.get_rng_state())
    # A function can be deep-copied with its holder, which the stack's own method cannot.
    return lambda: stack.close()


@contextmanager
def isolated() -> Iterator[None]:
    """Put the global random state back after the block. Unlike `isolate_rng`, also after an exception."""
    restore = remember_random_state()
    try:
        yield
    finally:
        restore()


def _controls(generator: OwnGenerator, stream: int) -> _Controls:
    """The controls of an owned generator. From one seed, each `stream` above 0 gets numbers of its own."""
    if isinstance(generator, torch.Generator):
        plain = _Controls(generator.get_state, generator.set_state, generator.manual_seed)
    elif isinstance(generator, random.Random):
        plain = _Controls(generator.getstate, generator.setstate, generator.seed)
    elif isinstance(generator, np.random.RandomState):
        get_state = partial(generator.get_state, legacy=False)
        seed = partial(_seed_random_state, generator, get_state()["bit_generator"])
        plain = _Controls(get_state, generator.set_state, seed)
    else:
        set_state = partial(setattr, generator, "state")
        plain = _Controls(lambda: generator.state, set_state, lambda seed: set_state(type(generator)(seed).state))
    return plain._replace(seed=lambda seed: plain.seed((seed + stream * _STREAM_STEP) % 2**64))


def _seed_random_state(generator: np.random.RandomState, algorithm: str, seed: int) -> None:
    if algorithm == "MT19937":
        generator.seed(seed % 2**32)
    else:
        # NumPy's `seed` refuses every other algorithm.
        generator.set_state(getattr(np.random, algorithm)(seed).state)


def _same_state(first: Any, second: Any) -> bool:
    if isinstance(first, torch.Tensor):
        return _same_state(first.numpy(), second.numpy())
    if isinstance(first, np.ndarray):
        return bool(first.tobytes() == second.tobytes())
    if isinstance(first, dict):
        return all(map(_same_state, first.values(), second.values()))
    if isinstance(first, tuple) and isinstance(first[0], str):
        # The global NumPy state is an algorithm's name, an array and some numbers.
        return all(map(_same_state, first, second))
    return bool(first == second)


class SeededCalls:
    """Calls a function on each item as if every generator had been seeded first with that item's seed.

    That covers the global generators and those that the owners hold. Seeding costs more than most reads, so only the
    generators that were seen in use are seeded. A batch that turns out to use another is done again.

    Args:
        owners: The objects to search for generators, such as a dataset and a transform. Each process searches them
            before and after its first call.
    """

    def __init__(self, *owners: object) -> None:
        self._owners = owners
        self._searched_by: int | None = None
        self._owned: dict[int, OwnGenerator] = {}
        self._generators = list(_GLOBAL)
        self._used: set[int] = set()
        self._drew = False

    def __getstate__(self) -> dict[str, Any]:
        # A spawned worker has its own module globals and class attributes, so it must search for itself.
        return {"owners": self._owners}

    def __setstate__(self, state: dict[str, Any]) -> None:
        SeededCalls.__init__(self, *state["owners"])

    def __deepcopy__(self, memo: dict[int, Any]) -> "SeededCalls":
        # Copies of a DataModule share its dataset, and so the dataset's generators.
        return self

    @property
    def uses_randomness(self) -> bool:
        """Whether any call so far, in this process, has drawn from a generator."""
        return self._drew

    def map(self, work: Callable[[Any], T], items: Sequence[Any], seeds: Sequence[int]) -> list[T]:
        """The result of `work` for each item, under that item's seed. Every generator is left as it was found."""
        if self._searched_by == os.getpid() or not len(items):
            return self._map(work, items, seeds)
        self._search()
        results = self._map(work, items, seeds)
        self._searched_by = os.getpid()
        # Some code makes its generator on first use, or makes a new one in each worker.
        return self._map(work, items, seeds) if self._search() else results

    def _search(self) -> bool:
        """Find the owners' generators, and say whether they differ from those found before."""
        owned: dict[int, OwnGenerator] = {}
        known: set[int] = set()
        for owner_number, owner in enumerate(self._owners):
            # Each owner counts for itself, so that a change to the dataset leaves the transform's streams alone.
            for stream, generator in enumerate(find_generators(owner), owner_number * 2**24 + 1):
                if id(generator) not in known:
                    known.add(id(generator))
                    owned[stream] = generator
        if owned == self._owned:
            return False
        self._owned = owned
        self._generators = [*_GLOBAL, *(_controls(generator, stream) for stream, generator in owned.items())]
        self._used = set()
        return True

    def _map(self, work: Callable[[Any], T], items: Sequence[Any], seeds: Sequence[int]) -> list[T]:
        states = [generator.get_state() for generator in self._generators]
        try:
            while True:
                seeders = [self._generators[number].seed for number in self._used]
                results = []
                for item, seed in zip(items, seeds, strict=True):
                    for seeder in seeders:
                        seeder(seed)
                    results.append(work(item))
                newly_used = {
                    number
                    for number, generator in enumerate(self._generators)
                    if number not in self._used and not _same_state(generator.get_state(), states[number])
                }
                if not newly_used:
                    return results
                self._used |= newly_used
                self._drew = True
        finally:
            for generator, state in zip(self._generators, states, strict=True):
                generator.set_state(state)
