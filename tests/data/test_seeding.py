import copy
import pickle
import random
from functools import cached_property, partial
from types import ModuleType, SimpleNamespace

import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader, Subset

from tests import helpers as h
from torch_unlearn.core.ids import id_hashes
from torch_unlearn.data.batches import Batches
from torch_unlearn.data.classes import Numbering
from torch_unlearn.data.rows import Rows
from torch_unlearn.data.seeding import SeededCalls, find_generators, isolated

KINDS = {
    "Generator": np.random.default_rng,
    "Philox": lambda: np.random.Generator(np.random.Philox()),
    "RandomState": np.random.RandomState,
    "RandomState on PCG64": lambda: np.random.RandomState(np.random.PCG64()),
    "Random": random.Random,
    "torch": torch.Generator,
}
MODULE_GENERATOR = np.random.default_rng()
utilities = ModuleType("utilities")
utilities.generator = random.Random()


def draw(generator, _=None):
    return torch.rand((), generator=generator).item() if isinstance(generator, torch.Generator) else generator.random()


def from_module(_):
    return MODULE_GENERATOR.random()


class Jitter:
    def __init__(self):
        self.parts = {"noise": [SimpleNamespace(generator=np.random.default_rng())]}

    def __call__(self, x):
        return x + self.parts["noise"][0].generator.random() + from_module(x)


class Slotted:
    __slots__ = ("generator", "unset")

    def __init__(self):
        self.generator = random.Random()

    def method(self, _):
        return self.generator.random()


class Base:
    generator = np.random.RandomState()


class Inherits(Base):
    def __call__(self, _):
        return self.generator.random()


class Lazy:
    @cached_property
    def generator(self):
        return np.random.default_rng()

    def __call__(self, _):
        return self.generator.random()


def closure():
    method = np.random.default_rng().random
    return lambda _: method()


PLACES = {
    "nested": Jitter,
    "slot and bound method": lambda: Slotted().method,
    "class attribute": Inherits,
    "made on first use": Lazy,
    "closure": closure,
    "default": lambda: lambda _, method=random.Random().random: method(),  # noqa: B008
    "partial": lambda: partial(draw, random.Random()),
    "global of a called function": lambda: lambda x: [from_module(x) for _ in "a"].pop(),
    "global of another module": lambda: lambda _: utilities.generator.random(),
}


@pytest.mark.parametrize("kind", KINDS)
def test_an_owned_generator_is_seeded_for_each_item_and_left_as_it_was(kind):
    generator = KINDS[kind]()
    twin, calls = copy.deepcopy(generator), SeededCalls(generator)
    assert calls.map(str, [0], [5]) == ["0"] and not calls.uses_randomness
    first, second = calls.map(partial(draw, generator), [0, 0], [5, 6])
    assert first != second and calls.uses_randomness and draw(generator) == draw(twin)
    assert calls.map(partial(draw, generator), [0], [6]) == [second]


@pytest.mark.parametrize("place", PLACES)
def test_a_generator_is_found_wherever_it_is_kept(place):
    one, other = PLACES[place](), PLACES[place]()
    first, second = SeededCalls(one).map(one, [0, 0], [5, 6])
    other(0)
    assert first != second and SeededCalls(other).map(other, [0], [6]) == [second]


def test_no_two_generators_share_a_stream():
    owners = [[make() for make in KINDS.values() for _ in "ab"] for _ in "ab"]
    generators = [*owners[0], *owners[1], np.random, random, torch.default_generator]
    (numbers,) = SeededCalls(*owners).map(lambda _: list(map(draw, generators)), [0], [5])
    assert len(set(numbers)) == len(generators)


def test_the_global_generators_get_the_plain_seed_even_where_they_are_held():
    held = [random.random, np.random.random, partial(draw, torch.default_generator)]
    plain = [random.Random(5), np.random.RandomState(5), torch.Generator().manual_seed(5)]
    assert SeededCalls(held).map(lambda _: [method() for method in held], [0], [5]) == [list(map(draw, plain))]


def test_every_generator_is_put_back_after_an_exception():
    generators = [random.Random(), np.random, random, torch.default_generator]

    def fail(_):
        raise ValueError(list(map(draw, generators)))

    with pytest.raises(ValueError) as first:
        SeededCalls(generators).map(fail, [0], [5])
    with pytest.raises(ValueError) as second, isolated():
        fail(0)
    assert first.value.args == second.value.args and list(map(draw, generators[1:])) == first.value.args[0][1:]


def test_the_search_reads_only_the_start_of_the_rows():
    class Counted(list):
        reads = 0

        def __iter__(self):
            for row in super().__iter__():
                Counted.reads += 1
                yield row

    dataset = SimpleNamespace(rows=Counted([("a.jpg", 0)] * 1_000_000), transform=Jitter())
    assert len(find_generators(Subset(dataset, [0]))) == 2 and Counted.reads < 5000


def batches():
    ids = list(range(4))
    return Batches(Rows(h.vectors(4)), ids, ids, id_hashes(ids), Numbering(None), transform=Jitter())


def test_workers_and_pickled_copies_give_the_same_batches():
    def inputs(dataset, **options):
        loader = DataLoader(dataset, None, **options)
        return torch.stack([row[0] for row in loader])

    dataset = batches()
    expected = inputs(dataset)
    assert not torch.equal(expected, h.blobs(4)[0])
    assert torch.equal(inputs(pickle.loads(pickle.dumps(dataset))), expected)
    for method in ("fork", "spawn"):
        assert torch.equal(inputs(dataset, num_workers=1, multiprocessing_context=method), expected)


class Augmented(h.Watched):
    def __init__(self, rows):
        super().__init__(rows)
        self.generator = random.Random()

    def __getitem__(self, index):
        return self.rows[index][0] * self.generator.uniform(0.9, 1.1), self.rows[index][1]


def test_forgetting_equals_never_training_with_owned_generators():
    def options():
        generator = np.random.default_rng()

        def collate(rows):
            inputs, labels = torch.utils.data.default_collate(rows)
            return inputs * generator.uniform(0.9, 1.1), labels

        return {"train_transform": Jitter(), "collate_fn": collate}

    _, model, data = h.fit(h.Net(), Augmented(h.vectors()), **options())
    data.unlearn(data.queried_indices[:1])
    survivors = Subset(Augmented(h.vectors()), data.queried_indices)
    assert h.same(model, h.fit(h.Net(), survivors, "fresh", ids=data.queried_ids, **options())[1])
