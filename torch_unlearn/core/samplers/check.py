"""A check of laws 1 and 2 for any sampler."""

from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from torch_unlearn.core.inputs import make_pool
from torch_unlearn.core.pool import Pool
from torch_unlearn.core.samplers.base import Sampler, query, resolve
from torch_unlearn.errors import UnlearningError, some


def check_sampler(sampler: Sampler, features: Any, labels: Any, trials: int = 20, seed: int = 0) -> None:
    """Raise an `UnlearningError` with a counterexample if the sampler breaks law 1 or law 2 on this data.

    Law 1: without any of the examples outside the core, it picks the same core. Law 2: given a part of its own
    core, it keeps all of that part. Passing is evidence, not proof.
    """
    pool, _ = make_pool(features, labels, None, None, torch.device("cpu"))
    frozen = resolve(sampler, len(pool))

    def core_of(kept: NDArray[np.bool_]) -> set[int]:
        index = np.flatnonzero(kept)
        part = Pool(list(index.tolist()), pool.labels[index], pool.rows[index], pool.device)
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
    for share in np.linspace(0, 1, max(trials, 2)):
        dropped = random.random(len(pool)) < share
        kept = inside & ~dropped
        expect(2, kept, set(np.flatnonzero(kept).tolist()), f"given {kept.sum()} of its {len(core)} core examples")
        expect(1, inside | ~dropped, core, f"without {(dropped & ~inside).sum()} examples outside its core")
