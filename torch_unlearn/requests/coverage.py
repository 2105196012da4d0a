"""Whether a dataset has a core's examples, so that a reselection from it loses none unasked."""

from itertools import compress

import numpy as np
from numpy.typing import NDArray

from torch_unlearn.core.ids import keys
from torch_unlearn.errors import UnlearningError, some
from torch_unlearn.requests.datasets import DatasetIds
from torch_unlearn.store.index import FileIndex
from torch_unlearn.store.marks import is_in
from torch_unlearn.store.record import RunRecord


def refuse_lacking(index: FileIndex, record: RunRecord, dataset: DatasetIds, contents: NDArray[np.uint8]) -> None:
    """Refuse a dataset that lacks a surviving core example. One that was only renamed, or only edited, is there.

    Args:
        contents: The digests of the dataset's examples.
    """
    core, digest = record.manifest, index.ledger.content_digests
    stored, met = digest(core.contents), digest(contents)
    has_id = np.array([k in dataset.indices for k in keys(core.ids)], dtype=bool)
    # Any dataset has positions, so they show nothing, unless the core has format 1 and no contents to go by.
    is_there = is_in(stored, met[met != 0]) | (has_id & ((stored == 0) | (not dataset.positional)))
    is_erased = index.cores.erased_in(record)[: len(core.ids)]
    if lacking := list(compress(core.ids, ~is_there & ~is_erased)):
        raise UnlearningError(
            f"The dataset lacks {len(lacking):,} of the core's {(~is_erased).sum():,} examples ({some(lacking)}), and "
            "a reselection would throw them away. Nothing was changed. To add new data to the core, use `extend`. To "
            "go on without them, pass drop_missing=True, or --drop-missing."
        )
