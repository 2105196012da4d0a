"""Fixed-point rows.

A row of d features is stored as d + 2 int16 values: its direction, the logarithm of its length, and a constant.
Each row is scaled by itself alone, and every rounded sum is a sum of integers, so a row does not depend on the
other rows, on its place in a batch or on the number of threads.
"""

from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor

from torch_unlearn.core.modes import is_tracing

ONE = 2**14
EXTRA = 2
# A doubling of the length moves the length column by this much; lengths outside 2**±OCTAVES are clipped.
PER_OCTAVE = 2**10
OCTAVES = 31
_FINE = 2**18
# In the length column, a value that no length has. It marks a row that keeps its features whole.
_WHOLE = -(2**15)


def exact_device(device: torch.device) -> torch.device:
    """Where the exact arithmetic for a device is done. It needs float64, which Apple's GPUs do not have."""
    return torch.device("cpu") if device.type == "mps" else device


def block_rows(columns: int, device: torch.device) -> int:
    """How many rows to work on at once: a block that fits a CPU's cache, or that keeps a GPU busy."""
    return max(256, 2 ** (19 if device.type == "cpu" else 25) // columns)


def quantize(features: Tensor) -> Tensor:
    """(n, d) features to (n, d + 2) int16 rows. A row that is not finite gets 0 in place of its constant."""
    features = features.to(torch.float64 if features.dtype == torch.float64 else torch.float32)
    peak = torch.maximum(features.amax(1, keepdim=True), -features.amin(1, keepdim=True))
    finite = peak.isfinite()
    blank = peak == 0
    fine = (features / peak.masked_fill(blank, 1)).mul_(_FINE).round_()
    # The squares are integers with a sum below 2**53, so the order of summation cannot matter.
    length = torch.linalg.vector_norm(fine, dim=1, keepdim=True, dtype=torch.float64).masked_fill_(blank, 1)
    level = (length * peak / _FINE).log2().clamp_(-OCTAVES, OCTAVES).masked_fill_(blank, 0)
    rows = torch.empty(len(features), features.shape[1] + EXTRA, dtype=torch.int16, device=features.device)
    rows[:, :-EXTRA] = fine.mul_((ONE / length).to(fine.dtype)).round_()
    rows[:, -2:-1] = level.mul_(PER_OCTAVE).round_()
    rows[:, -1:] = finite * ONE
    return rows


def keep_whole(features: Tensor) -> Tensor:
    """(n, d) features to (n, 2d + 2) int16 rows that hold their float32 bits, for a table's columns.

    A direction would round away a small column beside a large one. NaN stands for a missing value.
    """
    values = features.float().nan_to_num(torch.nan, torch.inf, -torch.inf).contiguous()
    marks = torch.full((len(values), EXTRA), _WHOLE, dtype=torch.int16, device=values.device)
    marks[:, -1] = ~values.isinf().any(1) * ONE
    return torch.cat((values.view(torch.int16), marks), 1)


def are_whole(rows: Tensor) -> bool:
    """Whether these rows come from `keep_whole`."""
    return bool((rows[:1, -2] == _WHOLE).any())


def dequantize(rows: Tensor) -> Tensor:
    """The features that the rows stand for, in float64, to about three digits."""
    if are_whole(rows):
        return rows[:, :-EXTRA].clone(memory_format=torch.contiguous_format).view(torch.float32).double()
    steps = torch.arange(PER_OCTAVE, dtype=torch.float64).div(PER_OCTAVE).exp2().to(rows.device)
    level = rows[:, -2:-1].long()
    # A table and a power of two give the same bits wherever the row stands; a vectorised exp2 need not.
    return torch.ldexp(rows[:, :-EXTRA] * steps[level % PER_OCTAVE], level // PER_OCTAVE) / ONE


def to_grid(matrix: Tensor, bits: int) -> tuple[Tensor, float]:
    """A matrix, overwritten by integers of at most `bits` bits, and the unit that turns them back into about it."""
    least, most = matrix.aminmax()
    unit = max(float(most), -float(least), 1e-300) / 2**bits
    return matrix.div_(unit).round_(), unit


def full_precision(device: torch.device) -> AbstractContextManager[Any]:
    """Shield a computation from the caller's autocast, gradient and inference modes."""
    if torch.compiler.is_dynamo_compiling():
        # torch 2.10 cannot compile an ExitStack.
        return torch.autocast(device.type, enabled=False)
    return _shielded(device)


@contextmanager
def _shielded(device: torch.device) -> Iterator[None]:
    with ExitStack() as modes:
        # A graph records each change of mode, even an idle one, and torch.export cannot load one inside another.
        if not is_tracing():
            modes.enter_context(torch.inference_mode(False))
            modes.enter_context(torch.no_grad())
        if torch.is_autocast_enabled(device.type):
            modes.enter_context(torch.autocast(device.type, enabled=False))
        yield
