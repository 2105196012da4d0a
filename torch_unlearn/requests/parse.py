"""Whom a request names, and the checks of its spelling."""

import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import accumulate, combinations, groupby
from typing import Any

from torch_unlearn.core.ids import Id, Lookalikes, as_ids, distinct, key, keys
from torch_unlearn.errors import UnlearningError, some
from torch_unlearn.requests.datasets import DatasetIds

# One reference for the whole request, or one for each id, index or subject.
Reference = str | Mapping[Id, str | None] | None
_LONGEST_REFERENCE = 200


@dataclass
class Request:
    """Ids and subjects by their keys, each once, and the user's references. Indices have become ids."""

    ids: dict[Id, Id] = field(default_factory=dict)
    subjects: dict[Id, Id] = field(default_factory=dict)
    reference: str | dict[Id, str] | None = None

    def __bool__(self) -> bool:
        return bool(self.ids or self.subjects)


def parse_request(
    indices: Any,
    ids: Any,
    subjects: Any,
    dataset: DatasetIds | None,
    positional: bool,
    size: int | None = None,
    reference: Reference = None,
) -> Request:
    """Check the form of a request. `size` is the length of a positional dataset, where the ledger knows it."""
    named, given = as_ids(ids), as_ids(indices, "indices")
    if dataset is None and positional:
        _positions([id_ for id_ in named if not str(id_).startswith(("val/", "test/"))], size, "Id")
    of_indices = _ids_at(given, dataset, positional, size) if given else []
    request = Request(distinct(named + of_indices), distinct(as_ids(subjects, "subjects")))
    if isinstance(reference, Mapping):
        renamed = dict(zip(keys(given), keys(of_indices), strict=True))
        request.reference = {renamed.get(key(name), key(name)): text for name, text in reference.items() if text}
        _check_references(request.reference.values(), request)
    elif reference is not None:
        _check_references([reference], request)
        request.reference = reference
    return request


def _check_references(texts: Iterable[object], request: Request) -> None:
    names = {name.casefold() for name in (*request.ids, *request.subjects) if isinstance(name, str) and len(name) > 2}
    for text, _ in groupby(texts):
        if not isinstance(text, str) or len(text) > _LONGEST_REFERENCE or not text.isprintable():
            raise UnlearningError(
                f"The reference is {text!r:.60}. Nothing was changed: give a line of text of at most "
                f"{_LONGEST_REFERENCE} characters, such as 'TICKET-17'."
            )
        if not names.isdisjoint(_runs_of_words(text.casefold())):
            raise UnlearningError(
                f"The reference {text!r} holds a name that is to be erased, and the ledger keeps references in "
                "clear. Nothing was changed: use a ticket number."
            )


def _runs_of_words(text: str) -> Iterator[str]:
    """Each part of a text that cuts no word in two."""
    cuts = [0, *accumulate(map(len, re.findall(r"[^\W_]+|.", text)))]
    return (text[start:end] for start, end in combinations(cuts, 2))


def _ids_at(indices: list[Id], dataset: DatasetIds | None, positional: bool, size: int | None) -> list[Id]:
    if dataset is None and not positional:
        raise UnlearningError(
            "This run has ids of its own, so indices mean nothing without the dataset. Nothing was changed: "
            "pass ids, or give the dataset through `build` or the config."
        )
    if not positional and (names := [k for k in keys(indices) if isinstance(k, str)]):
        raise UnlearningError(f"{names[0]!r} is no index. Nothing was changed: pass it as one of the `ids`.")
    size = size if dataset is None else len(dataset.ids)
    positions = _positions(indices, size, "Index")
    if len(positions) == size and size > 2 and max(positions) <= 1:
        raise UnlearningError(
            f"The indices are {size:,} zeros and ones, which looks like a mask. Nothing was changed: "
            "pass the positions where it is true, as in numpy.flatnonzero(mask)."
        )
    return [*positions] if dataset is None else [dataset.ids[position] for position in positions]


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


def refuse_mixed_up(unknown: list[Id], given_as: str, others: Sequence[Id], kind: str) -> None:
    """Refuse a subject that was sent as an id, or the reverse. Numbers are both too often for that to mean anything."""
    names = {k for k in unknown if isinstance(k, str)} if others else set()
    if names and (mixed := names.intersection(others)):
        raise UnlearningError(
            f"No {given_as} is {some(mixed)}, but a {kind} is. Nothing was changed: pass it as one of the "
            f"{kind}s (on the command line, --{kind}s, or --kind {kind}s for a file)."
        )


def refuse_near_misses(unknown: list[Id], what: str, known: list[Id], where: str) -> None:
    """Refuse a name that is a misspelling of a known one."""
    if unknown:
        Lookalikes(set(keys(known))).refuse(unknown, what, where)
