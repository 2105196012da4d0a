"""One pass over the dataset that turns examples into fixed-point rows."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn
from tqdm.auto import tqdm

from torch_unlearn.core.fixed import EXTRA, exact_device, keep_whole, quantize
from torch_unlearn.core.ids import id_hashes
from torch_unlearn.core.pool import BATCH, allocate, check_finite, seating
from torch_unlearn.data.classes import Numbering, OtherTarget
from torch_unlearn.data.encoders import BuiltinEncoder, Encoder, NoEncoder, encode, eval_mode, modules_of
from torch_unlearn.data.preparation import ImageEncoder, Preparation, stack
from torch_unlearn.data.source import Source, in_workers
from torch_unlearn.data.text import TextEncoder
from torch_unlearn.errors import UnlearningError, some
from torch_unlearn.files.tensors import tensor_bytes
from torch_unlearn.requests.protocols import Identities

# A CPU gains little from larger batches, and on a small set most of their seats would be empty.
_CPU_SEATS = 16
# A TextEncoder makes its own batches, and the more texts it gets at once, the fewer of their seats are empty.
_FIRST_TEXTS, _TEXTS_AT_ONCE = 32, 16_384
_REMEDY = "Bring the inputs to one shape in the dataset, or in a `prepare` method of the encoder."

Table = NDArray[np.int64]


class Embedded(NamedTuple):
    """The fixed-point rows of some examples, and their identities."""

    rows: Tensor
    identities: Identities

    def labelled(self, numbering: Numbering) -> tuple[Tensor, Tensor]:
        """The rows and class numbers of those that have a class, to test a model on."""
        numbers = torch.tensor([numbering.of(label, "a held-out example") for label in self.identities.labels])
        return self.rows[numbers >= 0], numbers[numbers >= 0]


class _Read(NamedTuple):
    """The batches of some rows of a seating table, and the identities of the examples in them."""

    table: Table
    batches: list[Any]
    identities: Identities


def _seats(encoder: Encoder, device: torch.device) -> int:
    """The size of a batch. The data has no say in it, as it can change the last bits of a feature."""
    if device.type != "cpu":
        return BATCH
    return encoder.cpu_seats if isinstance(encoder, ImageEncoder) else _CPU_SEATS


def _parts(ids: list[Any], encoder: Encoder, device: torch.device) -> list[Table]:
    """The seating of all examples, in the parts that are read at once."""
    if isinstance(encoder, TextEncoder):
        return [row[None] for row in np.split(np.arange(len(ids)), range(_FIRST_TEXTS, len(ids), _TEXTS_AT_ONCE))]
    seats = _seats(encoder, device)
    table = seating(id_hashes(ids), seats)
    return np.split(table, range(BATCH // seats, len(table), BATCH // seats))


def _read(source: Source, indices: NDArray[np.int64], preparation: Preparation, table: Table) -> _Read:
    """One batch for each row of a table. An empty seat gets a copy of another example."""
    taken = indices[table[table >= 0]].tolist()
    inputs, identities = source.read_prepared(taken, preparation)
    ids = [source.dataset_ids.ids[index] for index in taken]
    sitters = np.maximum(np.cumsum(table >= 0) - 1, 0).reshape(table.shape).tolist()
    batches = [stack([inputs[place] for place in row], [ids[place] for place in row], _REMEDY) for row in sitters]
    return _Read(table, batches, identities)


def _encoded(read: _Read, encoder: Encoder, device: torch.device) -> list[Tensor]:
    """The features of each batch, without its empty seats."""
    blocks = []
    for seats, batch in zip(read.table, read.batches, strict=True):
        features = encode(encoder, batch, device)
        if len(features) != len(seats) or not features.numel():
            raise UnlearningError(
                f"The encoder turned {len(seats)} examples into shape {tuple(features.shape)}. It must give a row each."
            )
        blocks.append(features[torch.from_numpy(seats >= 0)])
    return blocks


def _half(table: Table) -> Table:
    """The same seats, with every other example gone."""
    half = np.where(np.isin(table, table[table >= 0][::2]), table, -1)
    return half[(half >= 0).any(1)]


def _check_repeatable(
    first: _Read,
    features: Tensor,
    again: _Read,
    encoder: Encoder,
    device: torch.device,
    to_rows: Callable[[Tensor], Tensor],
) -> None:
    """Compare a read, and the features of its first batch, with a second read of some examples in other company."""
    is_repeated = np.isin(first.table[first.table >= 0], again.table)
    if not np.array_equal(first.identities.fingerprints[is_repeated], again.identities.fingerprints):
        raise UnlearningError(
            "The dataset gave another example on a second read, even under the same seed, so a fit cannot be "
            "repeated. Let it depend on no clock, counter or unseeded source."
        )
    (repeated,) = _encoded(again._replace(table=again.table[:1], batches=again.batches[:1]), encoder, device)
    if not torch.equal(to_rows(features[::2]), to_rows(repeated)):
        raise UnlearningError(
            "The encoder gave other features on a second read of the same example, so a fit cannot be repeated. "
            "In eval mode it must use no randomness, no state and no statistics of the batch."
        )


@contextmanager
def _guarded(encoder: Encoder, device: torch.device) -> Iterator[None]:
    """Put the encoder on the device and in eval mode for the time being, and check that it learns nothing."""
    modules = nn.ModuleList(modules_of(encoder))
    tensors = dict(modules.named_parameters()) | dict(modules.named_buffers())
    if any(map(nn.parameter.is_lazy, tensors.values())):
        raise UnlearningError("The encoder has lazy parameters, which are not set yet. Call it once on a dummy batch.")
    homes = {name: tensor.device for name, tensor in tensors.items()}
    before = {name: tensor.detach().to("cpu", copy=True) for name, tensor in tensors.items()}
    if isinstance(encoder, nn.Module):
        encoder.to(device)
    try:
        with eval_mode(encoder):
            yield
    finally:
        if isinstance(encoder, nn.Module):
            encoder.to(next(iter(homes.values()), device))
        after = dict(modules.named_parameters()) | dict(modules.named_buffers())
        if after.keys() != before.keys() or not all(_same_bits(before[name], after[name]) for name in before):
            for name in before.keys() & after.keys():
                after[name].data = before[name].to(homes[name])
            raise UnlearningError(
                "The encoder's state changed while it read the data, so it would keep something of every example. "
                "The change was undone. In eval mode it must leave its parameters and buffers alone."
            )


def _same_bits(first: Tensor, second: Tensor) -> bool:
    # NaN is not equal to itself, so only the bytes can clear a tensor that holds one.
    return torch.equal(first, second.cpu()) or np.array_equal(tensor_bytes(first), tensor_bytes(second))


def _refuse_other_targets(read: Identities, ids: list[Any]) -> None:
    """Features serve to tell classes apart. Without classes, the rest of the pass would be in vain."""
    for id_, label in zip(ids, read.labels, strict=True):
        if isinstance(label, OtherTarget):
            raise label.refusal(id_)


def embed(
    source: Source, indices: list[int], encoder: Encoder, device: torch.device, loading: dict[str, Any], progress: bool
) -> Embedded:
    """The rows and identities of the examples at `indices`, of which there is at least one."""
    ids = [source.dataset_ids.ids[index] for index in indices]
    parts, frame = _parts(ids, encoder, device), source.rows.frame
    is_table = frame is not None and frame.columns is not None and isinstance(encoder, BuiltinEncoder)
    to_rows = keep_whole if is_table else quantize
    # A file's fingerprint cannot vary, so one batch is enough to try the encoder on.
    repeat = _half(parts[0][:1] if source.rows.plain_folders else parts[0])
    read_part = partial(_read, source, np.array(indices), Preparation.of(encoder))
    reads = in_workers(read_part, [repeat, *parts], loading)
    rows, identities = None, Identities.blank(len(indices))
    with (
        _guarded(encoder, device),
        tqdm(total=len(indices), desc="Embedding", disable=not progress, leave=False) as bar,
    ):
        again = next(reads)
        for read in reads:
            blocks, places = _encoded(read, encoder, device), read.table[read.table >= 0]
            if not isinstance(encoder, NoEncoder):
                _refuse_other_targets(read.identities, [ids[place] for place in places.tolist()])
            if rows is None:
                _check_repeatable(read, blocks[0], again, encoder, device, to_rows)
                width = blocks[0].shape[1]
                rows = allocate(len(indices), to_rows(blocks[0]).shape[1] - EXTRA, exact_device(device))
            for batch, features in zip(read.table, blocks, strict=True):
                if features.shape[1] != width:
                    odd = some([ids[place] for place in batch[batch >= 0]])
                    raise UnlearningError(f"{odd} have {features.shape[1]} features, and others {width}. {_REMEDY}")
            block = to_rows(torch.cat(blocks))
            check_finite(block, [ids[place] for place in places.tolist()])
            rows[torch.from_numpy(places)] = block.to(rows.device)
            identities.put(places, read.identities)
            bar.update(len(places))
    assert rows is not None
    return Embedded(rows, identities)
