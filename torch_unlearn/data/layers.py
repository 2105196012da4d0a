"""Reading a pretrained network at several depths, in one forward pass, for a probe or an oracle."""

from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import Tensor, nn

from torch_unlearn.core.modes import is_tracing
from torch_unlearn.errors import UnlearningError, some

SEVERAL, LAST = "several", "last"
_PRECISIONS = ("auto", "32", "bf16")
# How the encoder of a checkpoint from before these settings was read.
FORMER_SETTINGS = {"layers": LAST, "mirror": False, "precision": "32"}


class LayeredEncoder(nn.Module):
    """The base of the encoders that give a probe more than their output. Calling one gives that output alone."""

    def __init__(self, layers: str, precision: str, mirror: bool = False) -> None:
        super().__init__()
        for name, value, allowed in (
            ("layers", layers, (SEVERAL, LAST)),
            ("precision", precision := str(precision), _PRECISIONS),
            ("mirror", mirror, (False, True)),
        ):
            if value not in allowed:
                raise UnlearningError(f"`{name}` is {value!r}. Give one of {some(allowed)}.")
        self.layers, self.precision, self.mirror = layers, precision, bool(mirror)

    def features(self, inputs: Any) -> Tensor:
        """(n, d) features for a probe or an oracle, by `layers`, `mirror` and `precision`."""
        raise NotImplementedError

    def autocast(self, device: torch.device) -> AbstractContextManager[Any]:
        """The precision of `features`. A graph is always traced in full precision."""
        is_half = self.precision == "bf16" or (self.precision == "auto" and _is_faster_in_bfloat16(device))
        if is_half and not is_tracing():
            return torch.autocast(device.type, torch.bfloat16)
        return nullcontext()


def _is_faster_in_bfloat16(device: torch.device) -> bool:
    """Whether a device has instructions for it. Elsewhere it is emulated, and slower."""
    if device.type == "cuda":
        return torch.cuda.get_device_capability(device)[0] >= 8
    # Older versions of torch do not say what a CPU has.
    found: Any = getattr(torch.cpu, "get_capabilities", dict)() if device.type == "cpu" else {}
    return bool(found.get("amx_bf16") or found.get("avx512_bf16"))


def joined(parts: Sequence[Tensor], weights: Sequence[float]) -> Tensor:
    """Several layers' (n, ...) outputs side by side, each centred by itself and as long as its weight."""
    rows = (part.float().flatten(1) for part in parts)
    units = (nn.functional.normalize(part - part.mean(1, keepdim=True)) for part in rows)
    return torch.cat([unit * weight for unit, weight in zip(units, weights, strict=True)], 1)
