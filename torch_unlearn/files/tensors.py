"""Digests of tensors: to compare states, and to recognise weights that a fit has produced."""

import hashlib
import platform
from collections.abc import Iterable, Mapping
from functools import cache
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.parameter import is_lazy

from torch_unlearn.files import disk, tracking
from torch_unlearn.files.record import RunRecord
from torch_unlearn.ledger import cores, index
from torch_unlearn.ledger.erased import judge
from torch_unlearn.ledger.ledger import Ledger
from torch_unlearn.version import __version__

_SAMPLE = 4096
_WHOLE = {2: torch.int16, 4: torch.int32, 8: torch.int64}
# Fewer values than this could agree by chance once they are rounded to half precision.
_FEWEST_TO_ROUND = 32


def tensor_bytes(tensor: Tensor) -> Any:
    """A buffer of a tensor's values, of any dtype."""
    if tensor.layout != torch.strided:
        entries = tensor.detach().to_sparse().coalesce()
        return np.concatenate([tensor_bytes(entries.indices()), tensor_bytes(entries.values())])
    if tensor.dtype is torch.float32 and tensor.ndim:
        # Every example of a dataset passes here, and this way makes fewer calls into torch.
        return tensor.contiguous().numpy(force=True).reshape(-1).view("u1")
    return tensor.detach().cpu().contiguous().reshape(-1).view(torch.uint8).numpy()


def uncompiled(name: str) -> str:
    """A name as it is before `torch.compile` has wrapped a part of the model, which `setup` may do."""
    return name.replace("._orig_mod", "")


def _bits(tensor: Tensor) -> Tensor:
    """A tensor's values as whole numbers, among which NaN equals itself and 0 does not equal -0."""
    kind = _WHOLE.get(tensor.element_size()) if tensor.layout == torch.strided else None
    return tensor.detach().view(kind) if kind else torch.from_numpy(tensor_bytes(tensor))


def have_same_bits(first: Tensor, second: Any) -> bool:
    is_alike = isinstance(second, Tensor) and (first.dtype, first.shape) == (second.dtype, second.shape)
    return is_alike and torch.equal(_bits(first).cpu(), _bits(second).cpu())


def state_sums(state: Mapping[str, Any]) -> dict[str, int]:
    """The sum of each tensor's bits. It tells whether a model has been changed in a tenth of the time of a digest."""
    bits = {name: _bits(part) for name, part in state.items() if isinstance(part, Tensor) and not is_lazy(part)}
    return {name: int(part.sum(dtype=torch.promote_types(part.dtype, torch.int32))) for name, part in bits.items()}


def state_digest(state: Mapping[str, Any]) -> str:
    digest = hashlib.sha256()
    for name, value in sorted(state.items()):
        if isinstance(value, Tensor) and not is_lazy(value):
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


def _checksums(tensor: Tensor) -> set[int]:
    """The checksums that a tensor has in a file: in its own order in memory or the usual one, and in half precision."""
    tensor = tensor.detach().cpu()
    forms = [tensor, tensor.half(), tensor.bfloat16()] if tensor.numel() >= _FEWEST_TO_ROUND else [tensor]
    if not tensor.is_contiguous():
        forms += [form.permute(*form.dim_order()) for form in forms]
    return {disk.checksum_of(tensor_bytes(form)) for form in forms}


def note_weights(ledger: Ledger, record: RunRecord, tensors: Iterable[Any]) -> None:
    """Enter some tensors as the product of a record's core, by which another program's file is known to hold it."""
    checksums = set().union(*(_checksums(tensor) for tensor in tensors if weight_digests(tensor)))
    with ledger.transaction():
        tracking.enter_core(ledger, record)
        index.note_checksums(ledger, record.core_key, checksums)


def stale_among(ledger: Ledger, record: RunRecord, tensors: Iterable[tuple[str, Tensor]]) -> list[str]:
    """The names of the tensors that another core than the record's has produced, by training on an erased example."""

    @cache
    def is_stale(core: str) -> bool:
        table = None if core == record.core_key else cores.of_core(ledger, core)
        # Without some of its validation examples, a fit may well give the same weights again.
        return table is not None and bool(judge(ledger, table).erased[: cores.sizes(ledger)[core][1]].any())

    producers = ((name, index.producers(ledger, [disk.checksum_of(tensor_bytes(tensor))])) for name, tensor in tensors)
    return [name for name, found in producers if any(is_stale(core) for _, core in found)]


def find_trained(ledger: Ledger, tensors: Mapping[str, Tensor]) -> list[str]:
    """The names of the tensors that a fit under this ledger produced."""
    names = {digest: name for name, tensor in tensors.items() for digest in weight_digests(tensor)}
    found = index.trained_among(ledger, names)
    if ledger.old_names:
        # Format 1 noted no weights. Their checksums come from its checkpoints.
        checksums = {digest: [disk.checksum_of(tensor_bytes(tensors[name]))] for digest, name in names.items()}
        found |= {digest for digest in names if index.producers(ledger, checksums[digest])}
    return [name for digest, name in names.items() if digest in found]
