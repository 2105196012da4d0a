"""Drawing each class equally often, by the counts of the surviving core."""

from typing import Any

import numpy as np
from numpy.typing import NDArray
from torch.utils.data import WeightedRandomSampler

from torch_unlearn.core.ids import mix
from torch_unlearn.errors import UnlearningError


def balanced_draws(hashes: NDArray[np.uint64], labels: NDArray[Any]) -> tuple[NDArray[np.intp], NDArray[np.uint64]]:
    """An epoch of as many draws as there are examples, in which the classes take turns.

    Args:
        hashes: The examples' hashes for this epoch.
        labels: Their classes. How those are numbered does not matter.

    Returns:
        The position of each drawn example, and a number that tells apart the draws of one example.
    """
    order = np.argsort(hashes)
    _, firsts, classes, counts = np.unique(labels[order], return_index=True, return_inverse=True, return_counts=True)
    by_class, starts = order[np.argsort(classes, kind="stable")], np.cumsum(counts) - counts
    rounds, turns = np.divmod(np.arange(len(order)), len(counts))
    drawn_classes = np.argsort(firsts)[turns]
    # A class goes through all its examples before it repeats one.
    repeats, places = np.divmod(rounds, counts[drawn_classes])
    drawn, repeats = by_class[starts[drawn_classes] + places], repeats.astype(np.uint64)
    shuffled = np.argsort(mix(hashes[drawn] + repeats, 2), kind="stable")
    return drawn[shuffled], repeats[shuffled]


def sampler_weights(sampler: Any, count: int) -> NDArray[np.float64]:
    """The weights of a sampler that `balance=True` may stand in for, on a dataset of `count` examples."""
    if type(sampler) is not WeightedRandomSampler:
        raise UnlearningError(
            f"The sampler is a {type(sampler).__name__}, whose order a retraining on the surviving core could not "
            "repeat. Use `shuffle`, or `balance=True` to draw each class equally often."
        )
    if not sampler.replacement or len(sampler.weights) != count:
        raise UnlearningError(
            f"The WeightedRandomSampler has {len(sampler.weights):,} weights for {count:,} examples and "
            f"replacement={sampler.replacement}, so it does not balance the classes. Use `balance=True` in its place."
        )
    return sampler.weights.numpy(force=True)


def problems(labels: NDArray[Any], weights: NDArray[np.float64] | None) -> list[str]:
    """The problem of examples that have no one class, or of a sampler that weighs them by anything else."""
    if labels.ndim != 1 or labels.max() < 0:
        return [
            "`balance` or a weighted sampler needs one class for each example, and the targets are of another kind. "
            "Name a class column as `label_key`, or pass `balance=False` and weigh examples in the loss."
        ]
    _, firsts, classes = np.unique(labels, return_index=True, return_inverse=True)
    if weights is None or np.allclose(weights, weights[firsts][classes], rtol=1e-4, atol=0):
        return []
    return [
        "The WeightedRandomSampler gives examples of one class different weights, which could not be taken from the "
        "surviving core. Pass `balance=True` or `balance=False` in its place, and weigh examples in the loss."
    ]
