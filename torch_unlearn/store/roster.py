"""Who is in a dataset, and whom a request names."""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from torch_unlearn.core.ids import Id, Lookalikes, as_ids, distinct, keys
from torch_unlearn.errors import UnlearningError, some


@dataclass(frozen=True)
class DatasetIds:
    """The ids and subjects of a dataset's examples, by index. `positional` ids are no more than the indices."""

    ids: list[Id]
    subjects: list[Id] | None
    positional: bool

    @cached_property
    def indices(self) -> dict[Id, int]:
        return dict(zip(keys(self.ids), range(len(self.ids)), strict=True))

    @cached_property
    def owned(self) -> dict[Id, list[Id]]:
        owned: dict[Id, list[Id]] = {}
        for subject, id_ in zip(keys(self.subjects or []), self.ids, strict=False):
            owned.setdefault(subject, []).append(id_)
        return owned


@dataclass
class Request:
    """Ids and subjects by their keys, each once. Indices have become ids."""

    ids: dict[Id, Id] = field(default_factory=dict)
    subjects: dict[Id, Id] = field(default_factory=dict)

    def __bool__(self) -> bool:
        return bool(self.ids or self.subjects)


def parse_request(
    indices: Any, ids: Any, subjects: Any, roster: DatasetIds | None, positional: bool, size: int | None
) -> Request:
    """Check the form of a request. `size` is the length of a positional dataset, where the ledger knows it."""
    named = as_ids(ids)
    if roster is None and positional:
        _positions(named, size, "Id")
    if given := as_ids(indices, "indices"):
        if roster is None and not positional:
            raise UnlearningError(
                "This run has ids of its own, so indices mean nothing without the dataset. Nothing was changed: "
                "pass ids, or give the dataset through `build` or the config."
            )
        if not positional and (names := [k for k in keys(given) if isinstance(k, str)]):
            raise UnlearningError(f"{names[0]!r} is no index. Nothing was changed: pass it as one of the `ids`.")
        size = size if roster is None else len(roster.ids)
        positions = _positions(given, size, "Index")
        if len(positions) == size and size > 2 and max(positions) <= 1:
            raise UnlearningError(
                f"The indices are {size:,} zeros and ones, which looks like a mask. Nothing was changed: "
                "pass the positions where it is true, as in numpy.flatnonzero(mask)."
            )
        named += positions if roster is None else [roster.ids[position] for position in positions]
    return Request(distinct(named), distinct(as_ids(subjects, "subjects")))


def _positions(values: list[Id], size: int | None, what: str) -> list[int]:
    numbers = keys(values)
    if texts := [k for k in numbers if isinstance(k, str)]:
        raise UnlearningError(
            f"{what} {texts[0]!r} is not a plain whole number, and here examples are known by their position. "
            "Nothing was changed: write it as digits alone, without leading zeros or a decimal point."
        )
    positions: list[int] = numbers  # type: ignore[assignment]
    if positions and min(positions) < 0:
        raise UnlearningError(f"{what} {min(positions)} is negative. Nothing was changed: count from the start.")
    if positions and size is not None and max(positions) >= size:
        raise UnlearningError(f"{what} {max(positions)} is past the dataset's {size:,} examples. Nothing was changed.")
    return positions


def refuse_mixed_up(unknown: list[Id], given_as: str, others: list[Id], kind: str) -> None:
    """Refuse a subject that was sent as an id, or the reverse. Numbers are both too often for that to mean anything."""
    names = {k for k in unknown if isinstance(k, str)} if others else set()
    if names and (mixed := names.intersection(others)):
        raise UnlearningError(
            f"No {given_as} is {some(mixed)}, but a {kind} in the core is. Nothing was changed: pass it as one of the "
            f"{kind}s (on the command line, --{kind}s, or --kind {kind}s for a file)."
        )


def refuse_unknown(unknown: list[Id], what: str, core: Callable[[], list[Id]], dataset: list[Id] | None) -> None:
    """Refuse keys that the dataset lacks or, without a dataset, that are misspellings of the core's."""
    if not unknown:
        return
    Lookalikes(set(keys(core()))).refuse(unknown, what)
    if dataset is not None:
        Lookalikes(set(keys(dataset))).refuse(unknown, what, "the dataset")
        raise UnlearningError(
            f"The dataset has no {what.lower()} {some(unknown)}. Nothing was changed: check the spelling. If the "
            "records were already deleted from the dataset, send the request to a checkpoint without the dataset."
        )
