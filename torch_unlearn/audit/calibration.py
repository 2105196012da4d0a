"""The likelihood-ratio attack (LiRA: Carlini et al., 2022), for a small number of reference models."""

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from torch_unlearn.audit.statistics import Scores

# A class that is missing from a core scores −10,000, which would swamp every variance.
_LARGEST_MARGIN = 100.0
# The group's variance counts as this many more observations of each example's own.
_PRIOR = 8


def margins(scores: Tensor, labels: NDArray[np.int64]) -> Scores:
    """By how much the true class leads the best other one. This suits logits and regression scores alike."""
    index = torch.from_numpy(labels)[:, None]
    scores = scores.double()
    lead = scores.gather(1, index)[:, 0] - scores.scatter(1, index, -torch.inf).amax(1)
    return lead.clamp(-_LARGEST_MARGIN, _LARGEST_MARGIN).numpy()


def _moments(references: Scores, chosen: NDArray[np.bool_]) -> tuple[Scores, Scores, Scores]:
    """Each example's mean over the chosen references, its variance, and the variance of that mean."""
    count = chosen.sum(0)
    mean = (references * chosen).sum(0) / count
    squares = ((references - mean) ** 2 * chosen).sum(0)
    pooled = max(squares.sum() / (count - 1).sum(), 1e-12)
    variance = (squares + _PRIOR * pooled) / (count - 1 + _PRIOR)
    return mean, variance, variance / count


def likelihood_ratio(observed: Scores, references: Scores, inside: NDArray[np.bool_]) -> Scores:
    """log p(margin | member) − log p(margin | non-member) for each example, under two Gaussians of its own.

    Args:
        observed: The margins that the attacked model gives a group of examples.
        references: The (models, examples) margins that the reference models give them.
        inside: Which reference model's data held which example. Each is in two or more, and out of two or more.
    """
    if not len(observed):
        return observed
    mean_in, variance_in, error_in = _moments(references, inside)
    mean_out, variance_out, error_out = _moments(references, ~inside)
    # A few references measure an example's own gap badly, so it is drawn to the group's as far as it is noise.
    gap = mean_in - mean_out
    trust = max(0.0, 1 - (error_in + error_out).mean() / max(gap.var(), 1e-12))
    excess = (1 - trust) * (gap - gap.mean()) / (error_in + error_out)
    mean_in, mean_out = mean_in - excess * error_in, mean_out + excess * error_out
    return _log_density(observed, mean_in, variance_in) - _log_density(observed, mean_out, variance_out)


def _log_density(value: Scores, mean: Scores, variance: Scores) -> Scores:
    """The log density of a Gaussian, up to a constant."""
    return -((value - mean) ** 2 / variance + np.log(variance)) / 2
