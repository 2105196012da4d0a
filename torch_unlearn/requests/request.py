"""Whom a request names."""

import re
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from itertools import accumulate, combinations, groupby
from typing import Any, NamedTuple

from torch_unlearn.core.ids import Id, as_ids, distinct, key, keys
from torch_unlearn.errors import UnlearningError
from torch_unlearn.requests.datasets import DatasetIds

# One reference for the whole request, or one for each id, index or subject.
Reference = str | Mapping[Id, str | None] | None

_LONGEST_REFERENCE = 200


@dataclass(frozen=True)
class Request:
    """Ids and subjects by their keys, each once, and the user's references. Indices have become ids.

    Attributes:
        doubts: What is wrong with the names that were taken out of it, by their kinds and keys.
    """

    ids: dict[Id, Id] = field(default_factory=dict)
    subjects: dict[Id, Id] = field(default_factory=dict)
    reference: str | dict[Id, str] | None = None
    doubts: dict[tuple[str, Id], str] = field(default_factory=dict)

    def __bool__(self) -> bool:
        return bool(self.ids or self.subjects)

    def references(self, names: Iterable[Id]) -> Iterator[str | None]:
        """The reference of each of some keys."""
        return (self.reference.get(k) if isinstance(self.reference, dict) else self.reference for k in names)

    def without(self, doubts: dict[tuple[str, Id], str]) -> "Request":
        """The request less some doubtful names, which hold up no other. If there is no other, it is refused."""
        ids = {k: name for k, name in self.ids.items() if ("id", k) not in doubts}
        subjects = {k: name for k, name in self.subjects.items() if ("subject", k) not in doubts}
        if not (ids or subjects):
            raise UnlearningError(f"{' '.join(list(doubts.values())[:5])} Nothing was changed.")
        return Request(ids, subjects, self.reference, doubts)


class Names(NamedTuple):
    """A request as the user gives it."""

    indices: Any = None
    ids: Any = None
    subjects: Any = None
    reference: Reference = None

    @property
    def has_any(self) -> bool:
        """Whether it names anyone. An iterator is not used up to find out."""
        return any(isinstance(values, Iterator) or as_ids(values) for values in self[:3])


def parse_request(names: Names, dataset: DatasetIds | None, positional: bool, size: int | None) -> Request:
    """Check the form of a request to a run whose ids may be `size` positions, and whose dataset may be at hand."""
    indices, ids, subjects, reference = names
    given = as_ids(indices, "indices")
    if given and dataset is None and not positional:
        raise UnlearningError(
            "Indices mean nothing without the dataset, in a project or in a run with ids of its own. Nothing was "
            "changed: pass ids, or give the dataset through `build` or the config."
        )
    size = size if dataset is None else len(dataset.ids)
    if len(given) == size and size > 2 and set(keys(given)) <= {0, 1}:
        raise UnlearningError(
            f"The indices are {size:,} zeros and ones, which looks like a mask. Nothing was changed: "
            "pass the positions where it is true, as in numpy.flatnonzero(mask)."
        )
    for k in keys(given):
        # An index that is out of range puts the others in doubt too.
        if problem := not_a_position(k, size, "Index"):
            raise UnlearningError(f"{problem} Nothing was changed.")
    of_indices = {k: k if dataset is None else dataset.ids[int(k)] for k in keys(given)}
    request = Request(distinct([*as_ids(ids), *of_indices.values()]), distinct(as_ids(subjects, "subjects")))
    if isinstance(reference, Mapping):
        texts = {key(of_indices.get(key(name), name)): text for name, text in reference.items() if text}
        _check_references(texts.values(), request)
        return Request(request.ids, request.subjects, texts)
    _check_references([] if reference is None else [reference], request)
    return Request(request.ids, request.subjects, reference)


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


def not_a_position(k: Id, size: int | None, what: str) -> str | None:
    """What keeps a key from being a position."""
    if isinstance(k, str):
        return (
            f"{what} {k!r} is not a plain whole number. Write a position as digits alone, without leading zeros or a "
            "decimal point, and pass a name as one of the `ids`, where the run has ids of its own."
        )
    if k < 0:
        return f"{what} {k} is negative. Count from the start."
    return f"{what} {k} is past the dataset's {size:,} examples." if size is not None and k >= size else None
