"""Ids: what counts as one, when two are the same, their order, and their hash."""

import hashlib
import re
import unicodedata
from collections import Counter
from collections.abc import Collection, Container, Iterable, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from torch_unlearn.errors import UnlearningError, some

Id = int | str

_INTEGER = re.compile(r"0|-?[1-9][0-9]{0,99}")
_LEADING_ZEROS = re.compile(r"(?<![0-9])0+(?=[0-9])")
_TRAILING_POINT = re.compile(r"[.,]0+$")


def key(id_: Id) -> Id:
    """The form in which ids are compared: 17 and "17" are one id."""
    return int(id_) if isinstance(id_, str) and _INTEGER.fullmatch(id_) else id_


def keys(ids: list[Id]) -> list[Id]:
    return ids if _all_ints(ids) else [key(id_) for id_ in ids]


def _all_ints(values: Iterable[object]) -> bool:
    return set(map(type, values)) <= {int}


def as_ids(values: Any, what: str = "ids") -> list[Id]:
    """A list of plain ints and strings from a list, set, range, array, tensor or single value."""
    if values is None:
        return []
    if hasattr(values, "tolist"):
        values = values.tolist()
    if type(values) is not list and (isinstance(values, str | bytes) or not isinstance(values, Iterable)):
        values = [values]
    ids = list(values)
    return ids if set(map(type, ids)) <= {int, str} else [_plain(value, what) for value in ids]


def _plain(value: Any, what: str) -> Id:
    value = value.tolist() if hasattr(value, "tolist") else value
    if isinstance(value, bool):
        raise UnlearningError(
            f"The {what} are booleans, which would be read as 0 and 1. Nothing was changed: "
            "for a mask, pass the positions where it is true, as in numpy.flatnonzero(mask)."
        )
    if isinstance(value, int):
        return int(value)
    if isinstance(value, str):
        return str.__str__(value)
    raise UnlearningError(
        f"The {what} must be a flat collection of ints or strings, but one is {value!r:.60} "
        f"({type(value).__name__}). Nothing was changed: convert them with int() or str()."
    )


def dataset_ids(values: Any, count: int) -> list[Id]:
    """One distinct id for each of `count` examples. Without `values`, the positions."""
    if values is None:
        return list(range(count))
    ids = aligned(values, count, "ids")
    if len(set(keys(ids))) != count:
        repeated = [id_ for id_, times in Counter(keys(ids)).items() if times > 1]
        raise UnlearningError(
            f"Several examples have the same id: {some(repeated)}. A request could not tell them apart: "
            "give each example its own id, and use `subjects` for a person who owns several."
        )
    return ids


def aligned(values: Any, count: int, what: str) -> list[Id]:
    """One value for each of `count` examples."""
    if isinstance(values, set | frozenset):
        raise UnlearningError(f"The {what} are a set, which has no order. Pass a list in the order of the examples.")
    ids = as_ids(values, what)
    if len(ids) != count:
        raise UnlearningError(f"Got {len(ids):,} {what} for {count:,} examples. Pass one for each example.")
    return ids


def distinct(ids: list[Id]) -> dict[Id, Id]:
    """Each id once, by its key."""
    return dict(zip(keys(ids), ids, strict=True))


def partition(request: NDArray[np.integer], known: Collection[Any]) -> tuple[list[Id], list[Id]]:
    """The distinct ids of an array of small natural numbers that are among the `known` ints, and the others."""
    size = int(request.max()) + 1
    asked, wanted = np.zeros((2, size), dtype=bool)
    asked[request] = True
    if np.count_nonzero(asked) < len(request):
        request = request[np.sort(np.unique(request, return_index=True)[1])]
    wanted[[k for k in known if 0 <= k < size]] = True
    inside = wanted.take(request)
    return request[inside].tolist(), request[~inside].tolist()


def id_order(ids: list[Id]) -> list[int]:
    """The positions that sort ids: numbers first, then strings. Pools and cores are kept in this order."""
    sortable: Sequence[Any] = keys(ids)
    if len(set(map(type, sortable))) > 1:
        sortable = [(isinstance(k, str), k) for k in sortable]
    return sorted(range(len(ids)), key=sortable.__getitem__)


def mix(values: NDArray[np.uint64], seed: int) -> NDArray[np.uint64]:
    """A seeded bijection of 64-bit words (the SplitMix64 finaliser), the same on every machine."""
    salt = int.from_bytes(hashlib.blake2b(str(seed).encode(), digest_size=8).digest())
    words = values + np.uint64(salt)
    words = (words ^ (words >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    words = (words ^ (words >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return words ^ (words >> np.uint64(31))


def id_hashes(ids: list[Id]) -> NDArray[np.uint64]:
    """A 64-bit word for each id, to be passed through `mix`."""
    if ids and _all_ints(ids) and int(min(ids)) >= 0 and int(max(ids)) < 2**63:
        return np.array(ids, dtype=np.uint64)
    return np.array(
        [k if isinstance(k, int) and 0 <= k < 2**63 else int.from_bytes(_hash(k)) | 2**63 for k in keys(ids)],
        dtype=np.uint64,
    )


def _hash(k: Id) -> bytes:
    return hashlib.blake2b(encode(k), digest_size=8).digest()


def encode(k: Id) -> bytes:
    # File names that are not valid UTF-8 reach Python with surrogates in them.
    return str(k).encode(errors="surrogatepass")


def loose_form(k: Id) -> Id:
    if isinstance(k, int):
        return k
    text = unicodedata.normalize("NFKC", k).casefold().strip().replace("\\", "/")
    return key(_LEADING_ZEROS.sub("", _TRAILING_POINT.sub("", text)))


class Lookalikes:
    """Finds the known id that an unknown one was probably meant to be. `numeric` says that all known are ints."""

    def __init__(self, known: Collection[Id]) -> None:
        """`known` holds keys. It may shrink later, if `discard` is told."""
        self._known: Container[Id] = known
        self._texts: dict[Id, list[Id]] = {}
        for k in () if _all_ints(known) else known:
            if isinstance(k, str):
                self._texts.setdefault(loose_form(k), []).append(k)
        self.numeric = not self._texts

    def discard(self, k: Id) -> None:
        if isinstance(k, str):
            loose = loose_form(k)
            self._texts[loose].remove(k)
            if not self._texts[loose]:
                del self._texts[loose]
            self.numeric = not self._texts

    def confusable(self) -> list[Id]:
        """Some known strings that look like each other, if there are any."""
        return next((sorted(group) for group in self._texts.values() if len(group) > 1), [])

    def match(self, k: Id) -> Id | None:
        loose = loose_form(k)
        while True:
            if loose in self._texts:
                return self._texts[loose][0]
            if loose in self._known:
                return loose
            if isinstance(loose, int) or "/" not in loose:
                return None
            # A path may have been given with the dataset's root in front of it.
            loose = loose.partition("/")[2]

    def refuse(self, unknown: Iterable[Id], what: str = "Id", where: str = "the core") -> None:
        for k in [k for k in unknown if type(k) is not int] if self.numeric else unknown:
            if (meant := self.match(k)) is not None:
                raise UnlearningError(
                    f"{what} {k!r} is unknown, but {meant!r} is in {where}. "
                    f"Nothing was changed: pass the {what.lower()} as it was given at training."
                )
