"""What the driver needs of a model that can forget."""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol

from torch_unlearn.errors import UnlearningError
from torch_unlearn.files.record import RunRecord
from torch_unlearn.ledger.cores import Mask
from torch_unlearn.ledger.index import File

if TYPE_CHECKING:
    from torch import Tensor


class CoreRows(NamedTuple):
    """The fixed-point rows of a new core, and the number of classes."""

    rows: "Tensor"
    num_classes: int

    def keeping(self, keep: Mask) -> "CoreRows":
        return self if keep.all() else self._replace(rows=self.rows[keep.nonzero()[0].tolist()])


class NewCore(NamedTuple):
    """A core that has been selected, and has changed nothing yet.

    Attributes:
        enter: Tests it and writes it to the ledger, on the first rank. It returns the record, and which of the
            rows that has: a request may have come in while they were selected.
        take_effect: Lets the run use it, on every rank.
    """

    rows: CoreRows
    enter: Callable[[], tuple[RunRecord, Mask]]
    take_effect: Callable[[], None]


class Learner(Protocol):
    """A model that can forget. There is one for probes, and one for networks.

    Attributes:
        record: What the model is, or is to be, trained on.
        best: The checkpoint that the last refit ranked first, if it ranked any.
    """

    record: RunRecord
    best: Path | None

    def check(self, record: RunRecord | None) -> None:
        """Refuse a refit that could not be done, on `record` or on a core yet to be selected. Nothing changes."""

    def refit(self, record: RunRecord, rows: CoreRows | None = None, old: Sequence[File] = ()) -> list[Path]:
        """Become the model of `record`, and return the files written, which may take the places of `old` ones."""

    def checkpoint(self) -> dict[str, Any]:
        """The model's checkpoint as it is now. Under `ddp` every rank must ask."""

    def verify(self, checkpoint: dict[str, Any]) -> bool:
        """Whether a checkpoint has the bits of a fresh fit on `record`."""


class CannotCompare(UnlearningError):
    """Equal bits are not to be expected of a fresh fit."""

    def __init__(self, reason: str) -> None:
        super().__init__(f"Verification cannot compare the checkpoint with a fresh fit: {reason}")
        self.reason = reason


def differences(before: dict[str, Any], now: dict[str, Any]) -> str:
    """The settings of `now` that were otherwise `before`, in words. One that was not recorded is passed over."""
    changed = [name for name in now if name in before and repr(before[name]) != repr(now[name])]
    return "; ".join(f"{name} was {before[name]} and is {now[name]}" for name in changed)


def expect_conditions(record: RunRecord, now: dict[str, Any]) -> None:
    if changed := differences(record.conditions, now):
        raise CannotCompare(f"{changed}. Verify under the conditions of training.")
