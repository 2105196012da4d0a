"""The stored core: its rows, labels, ids and subjects, and their statistics."""

import json
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from torch_unlearn.core.ids import Id, Lookalikes, as_ids, distinct, id_order, key, keys, partition
from torch_unlearn.core.regression import Statistics
from torch_unlearn.errors import UnlearningError

STATE_KEYS = ("rows", "labels", "ids", "gram", "sums")


def pack(value: Any) -> Tensor:
    """Plain data as a tensor, so that a state holds tensors alone."""
    return torch.frombuffer(bytearray(json.dumps(value, separators=(",", ":")).encode()), dtype=torch.uint8).clone()


def unpack(tensor: Tensor) -> Any:
    return json.loads(tensor.cpu().numpy().tobytes())


class StoredSubjects:
    """Who owns the examples in a core. A subject's name goes with their last example."""

    def __init__(self, subjects: list[Id], ids: list[Id]) -> None:
        # Both hold ids as keys, in the core's order.
        self.of_id = dict(zip(keys(ids), subjects, strict=True))
        self.owned: dict[Id, dict[Id, None]] = {}
        for id_key, subject_key in zip(self.of_id, keys(subjects), strict=True):
            self.owned.setdefault(subject_key, {})[id_key] = None
        self.lookalikes = Lookalikes(self.owned)

    @property
    def names(self) -> list[Id]:
        """Each subject once, in order."""
        names = [self.of_id[next(iter(id_keys))] for id_keys in self.owned.values()]
        return [names[place] for place in id_order(names)]

    def split_request(self, subjects: Any) -> tuple[list[Id], list[Id]]:
        """The keys of these subjects' examples, and the subjects who own none. Refuses one that looks mistaken."""
        request = distinct(as_ids(subjects, "subjects"))
        absent = {k: subject for k, subject in request.items() if k not in self.owned}
        self.lookalikes.refuse(absent, "Subject")
        return [id_key for k in request for id_key in self.owned.get(k, ())], list(absent.values())

    def remove(self, erased: list[Id]) -> None:
        for id_key in erased:
            subject_key = key(self.of_id.pop(id_key))
            del self.owned[subject_key][id_key]
            if not self.owned[subject_key]:
                del self.owned[subject_key]
                self.lookalikes.discard(subject_key)


class StoredCore:
    """The examples in a core. Rows stay in their slots, in the order of their ids, and an erased one's is zeroed."""

    def __init__(
        self, rows: Tensor, labels: Tensor, ids: list[Id], subjects: list[Id] | None, statistics: Statistics
    ) -> None:
        self.rows, self.labels, self.statistics = rows, labels, statistics
        self.num_classes = len(statistics.sums)
        self.slots = dict(zip(keys(ids), range(len(ids)), strict=True))
        self.subjects = None if subjects is None else StoredSubjects(subjects, ids)
        self._ids: list[Any] = list(ids)
        self._checksums: NDArray[np.int32] | None = None
        self.lookalikes = Lookalikes(self.slots)
        self.signed = any(isinstance(k, int) and k < 0 for k in keys(ids[:1]))

    @classmethod
    def of(cls, rows: Tensor, labels: Tensor, ids: list[Id], subjects: list[Id] | None, classes: int) -> "StoredCore":
        statistics = Statistics(rows.shape[1], classes, rows.device)
        statistics.add(rows, labels)
        return cls(rows, labels, ids, subjects, statistics)

    @property
    def ids(self) -> list[Id]:
        return [id_ for id_ in self._ids if id_ is not None]

    def survivors(self) -> tuple[Tensor, Tensor]:
        """Copies of the rows and labels that are left. A view would carry the erased slots with it."""
        index = self.rows[:, -1].nonzero()[:, 0]
        return self.rows.index_select(0, index), self.labels.index_select(0, index)

    def split_request(self, ids: Any) -> tuple[list[Id], list[Id]]:
        """The distinct ids of a request that are in the core, and the others. Refuses one that looks mistaken."""
        if isinstance(ids, Tensor) and ids.dtype in (torch.int32, torch.int64):
            ids = ids.numpy(force=True)
        if isinstance(ids, np.ndarray) and self._is_bulk(ids):
            return partition(ids, self.slots)
        request = distinct(as_ids([None] if ids is None else ids))
        removed = [request.pop(k) for k in [k for k in request if k in self.slots]]
        if not self.signed and (negative := [k for k in request if type(k) is int and k < 0]):
            raise UnlearningError(
                f"Id {negative[0]} is negative, but no id in the core is, and none counts from the end. "
                "Nothing was erased: pass the id as it was given at training or, if this is it, leave it out."
            )
        self.lookalikes.refuse(request)
        return removed, list(request.values())

    def owned_by(self, subjects: Any) -> tuple[list[Id], list[Id]]:
        """The ids of these subjects' examples in the core, and the subjects who own none of it."""
        id_keys, absent = self.known_subjects().split_request(subjects)
        return [self._ids[self.slots[k]] for k in id_keys], absent

    def known_subjects(self) -> StoredSubjects:
        if self.subjects is None:
            raise UnlearningError(
                "The classifier was fitted without subjects, so it cannot tell whose its examples are. "
                "Nothing was changed: use ids, or fit with `subjects`."
            )
        return self.subjects

    def _is_bulk(self, ids: NDArray[Any]) -> bool:
        """Whether no check could refuse these ids, and they are many and dense enough for a look-up table."""
        if ids.dtype.kind not in "iu" or ids.ndim != 1 or len(ids) <= len(self.slots) or not self.lookalikes.numeric:
            return False
        return bool(ids.min() >= 0 and ids.max() < 256 * len(ids))

    def remove(self, erased: list[Id]) -> tuple[Tensor, Tensor, list[Id]]:
        """Erase the examples with these keys. Returns their rows, their labels and the ids of surviving copies."""
        slots = [self.slots.pop(k) for k in erased]
        for slot in slots:
            self._ids[slot] = None
        for k in () if self.lookalikes.numeric else erased:
            self.lookalikes.discard(k)
        if self.subjects is not None:
            self.subjects.remove(erased)
        index = torch.from_numpy(np.array(slots, dtype=np.int64)).to(self.rows.device)
        rows, labels = self.rows.index_select(0, index), self.labels.index_select(0, index)
        suspects = self._suspects(slots)
        self.statistics.add(rows, labels, sign=-1)
        self.rows.index_fill_(0, index, 0)
        self.labels.index_fill_(0, index, 0)
        if not suspects:
            return rows, labels, []
        gone = {row.tobytes() for row in rows.cpu().numpy()}
        pairs = zip(suspects, self.rows[suspects].cpu().numpy(), strict=True)
        return rows, labels, [self._ids[slot] for slot, row in pairs if row.tobytes() in gone]

    def _suspects(self, slots: list[int]) -> list[int]:
        """Erase the checksums of these slots, and return the other slots that have one of them."""
        if self._checksums is None:
            self._checksums = _checksums(self.rows)
        gone = np.sort(self._checksums[slots])
        self._checksums[slots] = 0
        nearest = gone.take(gone.searchsorted(self._checksums), mode="clip")
        return [slot for slot in (self._checksums == nearest).nonzero()[0].tolist() if self._ids[slot] is not None]

    def to(self, device: torch.device) -> None:
        self.rows, self.labels = self.rows.to(device), self.labels.to(device)
        self.statistics.to(device)

    def state(self) -> dict[str, Tensor]:
        rows, labels = self.survivors()
        gram = self.statistics.gram.cpu().numpy()
        return {
            "rows": rows,
            "labels": labels,
            "ids": pack(self.ids),
            "gram": torch.from_numpy(gram[_triangle(len(gram))].astype(np.int64)),
            "sums": self.statistics.sums.long(),
        } | ({} if self.subjects is None else {"subjects": pack(list(self.subjects.of_id.values()))})

    @classmethod
    def from_state(cls, state: dict[str, Tensor]) -> "StoredCore":
        classes, columns = state["sums"].shape
        statistics = Statistics(columns, classes, torch.device("cpu"))
        gram, lower = statistics.gram.numpy(), _triangle(columns)
        gram[lower] = gram.T[lower] = state["gram"].cpu().numpy()
        statistics.sums.copy_(state["sums"])
        subjects = unpack(state["subjects"]) if "subjects" in state else None
        return cls(state["rows"].clone(), state["labels"].clone(), unpack(state["ids"]), subjects, statistics)


def _triangle(size: int) -> NDArray[np.bool_]:
    return np.tri(size, dtype=np.bool_)


def _checksums(rows: Tensor) -> NDArray[np.int32]:
    """Equal rows have equal checksums, and few others do."""
    sample = rows.cpu().numpy()[:, :: -(-rows.shape[1] // 32)].astype(np.int32)
    sums: NDArray[np.int32] = sample @ (np.arange(1, sample.shape[1] + 1, dtype=np.int32) ** 2 * 7919)
    return sums
