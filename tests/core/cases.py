"""Small, awkward datasets for the property tests, and ways to compare and to search a classifier."""

import gc
from collections.abc import Iterator
from dataclasses import dataclass
from types import FunctionType, ModuleType

import numpy as np
import pytest
import torch
from hypothesis import HealthCheck, settings
from hypothesis import strategies as st

from torch_unlearn import BBQ, CoreSetClassifier, GeneralBBQ, KernelRidge, Uniform

CLASSES = 4
SAMPLERS = {
    "general": GeneralBBQ(budget=0.3),
    "kernel": GeneralBBQ(budget=0.2, oracle=KernelRidge()),
    "uniform": Uniform(budget=0.3),
    "bbq": BBQ(kappa=0.4),
}
every_sampler = pytest.mark.parametrize("sampler", SAMPLERS.values(), ids=SAMPLERS)
seeded = settings(
    max_examples=20, derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck)
)
NAMES = {
    "position": lambda i: i,
    "string": lambda i: f"photo-{i}.jpg",
    "mixed": lambda i: (i, f"p{i}", str(i), 2**70 + i)[i % 4],
}


@dataclass
class Case:
    features: torch.Tensor
    labels: torch.Tensor
    ids: list
    seed: int

    def fit(self, sampler, kept=None, shuffle=None):
        """Fit to the examples whose ids are `kept`, under the settings that the whole dataset resolves."""
        index = [place for place, id_ in enumerate(self.ids) if kept is None or id_ in kept]
        if shuffle is not None:
            shuffle.shuffle(index)
        classifier = CoreSetClassifier(sampler.resolve(len(self.ids)), CLASSES)
        return classifier.fit(self.features[index], self.labels[index], [self.ids[place] for place in index])


def make_case(count=120, width=6, kind="blobs", names="position", seed=0, classes=CLASSES):
    random = np.random.default_rng(seed)
    labels = random.integers(classes, size=count)
    features = random.standard_normal((classes, width))[labels] + random.standard_normal((count, width))
    if kind == "duplicates":
        features = features[random.integers(max(count // 4, 1), size=count)]
    elif kind == "ties":
        features = np.sign(features.round())
    elif kind == "equal":
        features[:] = features[0]
    elif kind == "scales":
        features *= 10.0 ** random.integers(-12, 12, size=(count, 1))
    ids = [NAMES[names](place) for place in range(count)]
    return Case(torch.tensor(features, dtype=torch.float32), torch.tensor(labels), ids, seed)


KINDS = ("blobs", "duplicates", "ties", "scales", "equal")
cases = st.builds(
    make_case,
    count=st.sampled_from((150, 61, 23, 6)),
    width=st.sampled_from((5, 12, 2, 1)),
    kind=st.sampled_from(KINDS),
    names=st.sampled_from(list(NAMES)),
    seed=st.integers(0, 2**16),
    classes=st.sampled_from((CLASSES, 2, 1)),
)


def some_of(ids, share, random):
    return [ids[place] for place in random.permutation(len(ids))[: round(share * len(ids))]]


def bits(classifier):
    """The state as bytes, which tell 0.0 from -0.0."""
    state = classifier.state_dict()
    return {name: (value.dtype, value.shape, value.cpu().numpy().tobytes()) for name, value in state.items()}


def reachable(root) -> Iterator[object]:
    """Every object that `root` keeps alive, short of code."""
    seen, stack = {}, [root]
    while stack:
        thing = stack.pop()
        if id(thing) not in seen and not isinstance(thing, type | ModuleType | FunctionType):
            seen[id(thing)] = thing
            yield thing
            stack += gc.get_referents(thing)
            stack += thing.keys() if isinstance(thing, dict) else ()
            stack += [thing.base] if isinstance(thing, np.ndarray) else ()


def buffers(root) -> Iterator[bytes]:
    """The whole storage behind every tensor and array that `root` keeps alive."""
    for thing in reachable(root):
        if isinstance(thing, torch.Tensor):
            yield torch.empty(0, dtype=torch.uint8).set_(thing.untyped_storage()).numpy().tobytes()
        elif isinstance(thing, np.ndarray):
            yield thing.tobytes()
