"""Running the user's code under random state that is derived from a seed, and leaving the global state alone."""

import random
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple, TypeVar

import numpy as np
import torch

T = TypeVar("T")


class _Generator(NamedTuple):
    get: Callable[[], Any]
    set: Callable[[Any], Any]
    seed: Callable[[int], Any]
    comparable: Callable[[Any], Any]


_GENERATORS = (
    _Generator(
        torch.get_rng_state, torch.set_rng_state, torch.default_generator.manual_seed, lambda s: s.numpy().tobytes()
    ),
    _Generator(
        np.random.get_state,
        np.random.set_state,
        lambda seed: np.random.seed(seed % 2**32),
        lambda s: (s[1].tobytes(), s[2:]),
    ),
    _Generator(random.getstate, random.setstate, random.seed, lambda s: s),
)


def seed_all(seed: int) -> None:
    for generator in _GENERATORS:
        generator.seed(seed)
    torch.manual_seed(seed)


def remember_random_state() -> Callable[[], None]:
    """A function that puts the global random state back as it is now."""
    states = [generator.get() for generator in _GENERATORS]
    cuda = torch.cuda.get_rng_state_all() if torch.cuda.is_initialized() else []

    def restore() -> None:
        for generator, state in zip(_GENERATORS, states, strict=True):
            generator.set(state)
        for device, state in enumerate(cuda):
            torch.cuda.set_rng_state(state, device)

    return restore


@contextmanager
def isolated() -> Iterator[None]:
    restore = remember_random_state()
    try:
        yield
    finally:
        restore()


class SeededCalls:
    """Calls a function on each item as if every generator had been seeded first with that item's seed.

    Seeding costs more than most reads, so only the generators that were seen in use are seeded. A batch that turns
    out to use another is done again.
    """

    def __init__(self, *owners: object) -> None:
        self._used: set[int] = set()

    @property
    def uses_randomness(self) -> bool:
        """Whether any call so far has drawn from a generator."""
        return bool(self._used)

    def map(self, work: Callable[[Any], T], items: Sequence[Any], seeds: Sequence[int]) -> list[T]:
        states = [generator.get() for generator in _GENERATORS]
        try:
            while True:
                seeders = [_GENERATORS[number].seed for number in self._used]
                results = []
                for item, seed in zip(items, seeds, strict=True):
                    for seeder in seeders:
                        seeder(seed)
                    results.append(work(item))
                fresh = {
                    number
                    for number, (generator, state) in enumerate(zip(_GENERATORS, states, strict=True))
                    if number not in self._used and generator.comparable(generator.get()) != generator.comparable(state)
                }
                if not fresh:
                    return results
                self._used |= fresh
        finally:
            for generator, state in zip(_GENERATORS, states, strict=True):
                generator.set(state)
