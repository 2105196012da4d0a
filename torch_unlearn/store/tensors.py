"""Digests of tensors: to compare states, and to recognise weights that a fit has produced."""

import hashlib
import platform
from collections.abc import Iterable, Mapping
from typing import Any

import torch
from torch import Tensor

from torch_unlearn.store.ledger import Ledger
from torch_unlearn.version import __version__

_SAMPLE = 4096
# Fewer values than this could agree by chance once they are rounded to half precision.
_FEWEST_TO_ROUND = 32


def tensor_bytes(tensor: Tensor) -> Any:
    """A buffer of a tensor's values, of any dtype."""
    if tensor.dtype is torch.float32 and tensor.ndim:
        # Every example of a dataset passes here, and this way makes fewer calls into torch.
        return tensor.contiguous().numpy(force=True).reshape(-1).view("u1")
    return tensor.detach().cpu().contiguous().reshape(-1).view(torch.uint8).numpy()


def state_digest(state: Mapping[str, Any]) -> str:
    digest = hashlib.sha256()
    for name, value in sorted(state.items()):
        if isinstance(value, Tensor):
            digest.update(name.encode())
            digest.update(tensor_bytes(value))
    return digest.hexdigest()


def environment(device: torch.device) -> dict[str, Any]:
    """What the bits of a floating-point result depend on, apart from its inputs."""
    cpu = f"{platform.machine()} {torch.backends.cpu.get_cpu_capability()}"
    return {
        "torch_unlearn": __version__,
        "torch": str(torch.__version__),
        "device": torch.cuda.get_device_name(device) if device.type == "cuda" else f"{device.type} {cpu}",
        "threads": torch.get_num_threads(),
    }


def weight_digests(tensor: Any, rounded: bool = False) -> set[int]:
    """The digest of a tensor's values and, if `rounded`, those that it has after a cast to half precision.

    A tensor that two models could share without any training, such as zeros or a mask, has none.
    """
    if not isinstance(tensor, Tensor) or not tensor.is_floating_point() or tensor.layout != torch.strided:
        return set()
    sample = tensor.detach().reshape(-1)[:: tensor.numel() // _SAMPLE | 1].float().cpu()
    if not ((sample != sample.round()).any() and (sample != sample[0]).any()):
        return set()
    forms = [sample, sample.half(), sample.bfloat16()] if rounded and len(sample) >= _FEWEST_TO_ROUND else [sample]
    digests = (hashlib.blake2b(tensor_bytes(form.float()), digest_size=8).digest() for form in forms)
    return {int.from_bytes(digest, signed=True) for digest in digests}


def all_weight_digests(tensors: Iterable[Any]) -> set[int]:
    return set().union(*(weight_digests(tensor, rounded=True) for tensor in tensors))


def note_trained(ledger: Ledger, digests: set[int]) -> None:
    """Enter the digests of weights that a fit produced."""
    with ledger.transaction() as db:
        db.executemany("INSERT OR IGNORE INTO trained VALUES (?)", [(digest,) for digest in digests])


def find_trained(ledger: Ledger, tensors: Mapping[str, Tensor]) -> list[str]:
    """The names of the tensors that a fit under this ledger produced."""
    with ledger.lock():
        if not ledger.query("SELECT 1 FROM trained LIMIT 1"):
            return []
        digests = [(name, digest) for name, tensor in tensors.items() for digest in weight_digests(tensor)]
        return [name for name, digest in digests if ledger.query("SELECT 1 FROM trained WHERE digest = ?", digest)]
