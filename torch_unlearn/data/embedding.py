"""One pass over the dataset that turns examples into fixed-point rows."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn
from torch.utils.data import DataLoader, Dataset, default_collate
from tqdm.auto import tqdm

from torch_unlearn.core.fixed import EXTRA, exact_device, quantize
from torch_unlearn.core.ids import id_hashes
from torch_unlearn.core.pool import BATCH, allocate, check_finite, seating
from torch_unlearn.data.encoders import Encoder, encode, prepare
from torch_unlearn.data.source import Source
from torch_unlearn.errors import UnlearningError
from torch_unlearn.requests.datasets import Identities
from torch_unlearn.store.tensors import state_digest


class Embedded(NamedTuple):
    """The fixed-point rows of some examples, and their identities."""

    rows: Tensor
    identities: Identities


def unchanged(batch: Any) -> Any:
    return batch


class _Seated(Dataset[Any]):
    """Reads one batch for each row of a seating table. An empty seat gets a copy of another example."""

    def __init__(self, source: Source, indices: list[int], encoder: Encoder) -> None:
        self.source, self.indices, self.encoder = source, indices, encoder
        self.hashes = id_hashes([source.dataset_ids.ids[index] for index in indices])

    def __getitem__(self, seats: Any) -> Any:
        # A refusal is returned, not raised, or a worker would bury it in a traceback.
        try:
            return self._read(seats)
        except UnlearningError as error:
            return error

    def _read(self, seats: NDArray[np.int64]) -> Any:
        taken = seats[seats >= 0]
        examples, identities = self.source.read([self.indices[place] for place in taken.tolist()])
        inputs = [prepare(self.encoder, example) for example in examples]
        try:
            batch = default_collate([inputs[place] for place in np.maximum(np.cumsum(seats >= 0) - 1, 0).tolist()])
        except (RuntimeError, TypeError) as error:
            raise UnlearningError(
                f"The inputs cannot be put in one batch: {error}. Bring them to one shape in the dataset, or in a "
                "`prepare` method of the encoder."
            ) from error
        return seats, batch, identities


def _rows(read: Any, encoder: Encoder, device: torch.device) -> tuple[NDArray[np.int64], Tensor, Identities]:
    if isinstance(read, UnlearningError):
        raise read
    seats, batch, identities = read
    features = encode(encoder, batch, device)
    if len(features) != BATCH or not features.numel():
        raise UnlearningError(
            f"The encoder turned {BATCH} examples into shape {tuple(features.shape)}. It must give a row each."
        )
    rows = quantize(features)[torch.from_numpy(seats >= 0)]
    return seats[seats >= 0], rows, identities


def _check_repeatable(reader: _Seated, seats: NDArray[np.int64], device: torch.device) -> int:
    """Read and encode a batch, then half of it in other company. Return the number of features."""
    places, rows, first = _rows(reader[seats], reader.encoder, device)
    half = np.where(np.isin(seats, places[::2]), seats, -1)
    _, rows_again, second = _rows(reader[half], reader.encoder, device)
    if not np.array_equal(first.fingerprints[::2], second.fingerprints):
        raise UnlearningError(
            "The dataset gave another example on a second read, even under the same seed, so a fit cannot be "
            "repeated. Let it depend on no clock, counter or unseeded source."
        )
    if not torch.equal(rows[::2], rows_again):
        raise UnlearningError(
            "The encoder gave other features on a second read of the same example, so a fit cannot be repeated. "
            "In eval mode it must use no randomness, no state and no statistics of the batch."
        )
    return rows.shape[1] - EXTRA


@contextmanager
def _guarded(encoder: Encoder, device: torch.device) -> Iterator[None]:
    """Put the encoder on the device for the time being, and check that it learns nothing."""
    if not isinstance(encoder, nn.Module):
        yield
        return
    tensors = dict(encoder.named_parameters()) | dict(encoder.named_buffers())
    if any(map(nn.parameter.is_lazy, tensors.values())):
        raise UnlearningError("The encoder has lazy parameters, which are not set yet. Call it once on a dummy batch.")
    home = next((tensor.device for tensor in tensors.values()), device)
    before = {name: tensor.detach().to("cpu", copy=True) for name, tensor in tensors.items()}
    encoder.to(device)
    try:
        yield
    finally:
        encoder.to(home)
        after = dict(encoder.named_parameters()) | dict(encoder.named_buffers())
        if state_digest(after) != state_digest(before):
            for name in before.keys() & after.keys():
                after[name].data = before[name].to(home)
            raise UnlearningError(
                "The encoder's state changed while it read the data, so it would keep something of every example. "
                "The change was undone. In eval mode it must leave its parameters and buffers alone."
            )


def embed(
    source: Source, indices: list[int], encoder: Encoder, device: torch.device, loading: dict[str, Any], progress: bool
) -> Embedded:
    """The rows and identities of the examples at `indices`, of which there is at least one."""
    reader = _Seated(source, indices, encoder)
    table = seating(reader.hashes)
    identities = Identities.blank(len(indices))
    loader = DataLoader(reader, None, sampler=list(table), collate_fn=unchanged, generator=torch.Generator(), **loading)
    with (
        _guarded(encoder, device),
        tqdm(total=len(indices), desc="Embedding", disable=not progress, leave=False) as bar,
    ):
        rows = allocate(len(indices), _check_repeatable(reader, table[0], device), exact_device(device))
        for read in loader:
            places, block, of_block = _rows(read, encoder, device)
            if block.shape[1] != rows.shape[1]:
                widths = f"{rows.shape[1] - EXTRA} and {block.shape[1] - EXTRA}"
                raise UnlearningError(f"Examples have {widths} features. Bring the inputs to one shape.")
            check_finite(block, [source.dataset_ids.ids[indices[place]] for place in places.tolist()])
            rows[torch.from_numpy(places)] = block.to(rows.device)
            identities.put(places, of_block)
            bar.update(len(places))
    return Embedded(rows, identities)
