"""A check of laws 1 and 2 for any sampler."""

from itertools import product
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from torch_unlearn.core.heads import Ridge
from torch_unlearn.core.inputs import make_pool
from torch_unlearn.core.labels import MULTICLASS, MULTILABEL
from torch_unlearn.core.pool import Pool
from torch_unlearn.core.samplers.growth import grow
from torch_unlearn.core.samplers.sampler import Sampler, query
from torch_unlearn.core.tables import Columns, is_frame
from torch_unlearn.errors import UnlearningError, some


def check_sampler(
    sampler: Sampler, features: Any, labels: Any, trials: int = 20, seed: int = 0, subjects: Any = None
) -> None:
    """Test a sampler against laws 1 and 2, by running it again on random parts of the data.

    Law 1: without any of the examples outside the core, it picks the same core. Law 2: given a part of its own
    core, it keeps all of that part. Passing is evidence, not proof.

    Args:
        sampler: The sampler to test.
        features: An (n, d) tensor or array.
        labels: n class numbers, or n rows with a 0 or 1 for each class, which make the task multi-label.
        trials: How many parts to try, from nearly all of the data to nearly none.
        seed: Seeds the choice of the parts.
        subjects: The owner of each example. With them, whole subjects are removed as well as single examples.

    Raises:
        UnlearningError: With the law and a counterexample, if the sampler breaks one.

    Example:
        >>> check_sampler(GeneralBBQ(subjects=0.2), features, labels, subjects=owners)
    """
    task = MULTILABEL if np.ndim(labels) == 2 else MULTICLASS
    features = Columns.first(features) if is_frame(features) else features
    pool, _ = make_pool(features, labels, None, None, torch.device("cpu"), subjects, task)
    frozen = grow(sampler, pool, Ridge()).sampler

    def core_of(kept: NDArray[np.bool_]) -> set[int]:
        index = np.flatnonzero(kept)
        owners = pool.subjects and [pool.subjects[position] for position in index]
        part = Pool(list(index.tolist()), pool.labels[index], pool.rows[index], pool.device, subjects=owners)
        return set(index[query(frozen, part).numpy()].tolist()) if len(index) else set()

    def expect(law: int, kept: NDArray[np.bool_], wanted: set[int], setting: str) -> None:
        if differing := sorted(core_of(kept) ^ wanted):
            raise UnlearningError(
                f"{type(sampler).__name__} breaks law {law}: {setting}, its choice differs on examples "
                f"{some(differing)}. Score each example from itself and the examples queried before it, "
                "and keep a pool that is within the budget whole."
            )

    core = core_of(np.ones(len(pool), dtype=bool))
    inside = np.isin(np.arange(len(pool)), list(core))
    random = np.random.default_rng(seed)
    # Examples with the same number are dropped together.
    units = [np.arange(len(pool))] + ([] if pool.subjects is None else [pool.shuffled_owners(0)])
    for unit, share in product(units, np.linspace(0, 1, max(trials, 2))):
        dropped = (random.random(len(pool)) < share)[unit]
        kept = inside & ~dropped
        expect(2, kept, set(np.flatnonzero(kept).tolist()), f"given {kept.sum()} of its {len(core)} core examples")
        expect(1, inside | ~dropped, core, f"without {(dropped & ~inside).sum()} examples outside its core")
