"""When GeneralBBQ's oracle is confident, judged from the queried examples alone.

A stage queries the examples nearest to a border. While the pool has many that lie right on one, the oracle's first
guess beats its second half of the time. Once those are used up, the first guess starts to win.
"""

import torch
from torch import Tensor

# The share of close calls that the oracle must get right, by the model. A richer one needs more examples.
FOR_RIDGE, FOR_NON_LINEAR_HEADS, FOR_NETWORKS = 0.65, 0.7, 0.85
# Over this many close calls, chance alone stays well below these shares.
FEWEST_CALLS = 400


class CloseCalls:
    """The latest queried examples whose label was one of the oracle's top two just before they were queried."""

    def __init__(self) -> None:
        self.won = torch.zeros(0, dtype=torch.bool)

    def add(self, guesses: Tensor, labels: Tensor) -> None:
        """Note a stage: each example's best two classes, and its label."""
        is_right = (guesses == labels[:, None]).cpu()
        won = is_right[is_right.any(1), 0]
        self.won = torch.cat((self.won, won))[-max(FEWEST_CALLS, len(won)) :]

    @property
    def share(self) -> float:
        """How often the first guess was the right one. It is a half until there are enough close calls to tell."""
        return int(self.won.sum()) / len(self.won) if len(self.won) >= FEWEST_CALLS else 0.5
