"""When GeneralBBQ's oracle is confident, judged from the queried examples alone.

A stage queries the examples nearest to a border. While the pool has many that lie right on one, the oracle's first
guess beats its second half of the time. Once those are used up, the first guess starts to win.
"""

import torch
from torch import Tensor

# The share of close calls that the oracle must get right, by the model. A richer one needs more examples.
FOR_RIDGE, FOR_NON_LINEAR_HEADS, FOR_NETWORKS = 0.65, 0.7, 0.9
# Over this many close calls, chance alone stays well below these shares.
FEWEST_CALLS = 400
# With many classes, both guesses may often be wrong. So the first must also be right on this share of all queries.
MOSTLY_RIGHT = 0.55


class Tally:
    """How the oracle did on the latest queried examples, as it stood just before they were queried.

    A *close call* is an example whose label was one of its top two guesses.
    """

    def __init__(self) -> None:
        self.of_close_calls = self.of_all = torch.zeros(0, dtype=torch.bool)

    def add(self, guesses: Tensor, labels: Tensor) -> None:
        """Note a stage: each example's best two classes, and its label."""
        is_right = (guesses == labels[:, None]).cpu()
        self.of_all = _latest(self.of_all, is_right[:, 0])
        self.of_close_calls = _latest(self.of_close_calls, is_right[is_right.any(1), 0])

    @property
    def share(self) -> float:
        """The share of close calls that the first guess won. It is a half until there are enough to tell."""
        count = len(self.of_close_calls)
        return int(self.of_close_calls.sum()) / count if count >= FEWEST_CALLS else 0.5

    def reaches(self, confidence: float) -> bool:
        """Whether the oracle is that confident."""
        return self.share >= confidence and int(self.of_all.sum()) >= MOSTLY_RIGHT * len(self.of_all)


def _latest(earlier: Tensor, stage: Tensor) -> Tensor:
    return torch.cat((earlier, stage))[-max(FEWEST_CALLS, len(stage)) :]
