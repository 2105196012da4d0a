"""The figures that a probe logs."""

import torch
from torch import Tensor
from torchmetrics import Metric
from torchmetrics.functional.classification import binary_average_precision
from torchmetrics.utilities import dim_zero_cat


class MeanAveragePrecision(Metric):
    """Average precision, averaged over the labels that occur. It need not be told how many there are."""

    higher_is_better = True
    scores: list[Tensor]
    flags: list[Tensor]

    def __init__(self) -> None:
        super().__init__()
        self.add_state("scores", [], dist_reduce_fx="cat")
        self.add_state("flags", [], dist_reduce_fx="cat")

    def update(self, scores: Tensor, flags: Tensor) -> None:
        self.scores.append(scores)
        self.flags.append(flags.long())

    def compute(self) -> Tensor:
        # On a GPU, deterministic mode refuses the cumulative sums.
        scores, flags = dim_zero_cat(self.scores).cpu(), dim_zero_cat(self.flags).cpu()
        each = [binary_average_precision(scores[:, label], flags[:, label]) for label in flags.any(0).nonzero()[:, 0]]
        return (torch.stack(each).mean() if each else torch.zeros(())).to(self.device)
