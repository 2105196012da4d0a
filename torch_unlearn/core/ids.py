"""Ids: what counts as one, when two are the same or nearly so, their order, and their hash."""

import hashlib
import re
import unicodedata
from collections import Counter
from collections.abc import Collection, Iterable, Mapping, Sequence
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

from torch_unlearn.errors import UnlearningError, some

Id = int | str

_INTEGER = re.compile(r"0|-?[1-9][0-9]{0,99}")
_PUNCTUATION = re.compile(r"[,;|\t\n]")
_MOST_WORDS = 5


def key(id_: Id) -> Id:
    """The form in which ids are compared: 17 and "17" are one id."""
    return int(id_) if isinstance(id_, str) and _INTEGER.fullmatch(id_) else id_


def keys(ids: list[Id]) -> list[Id]:
    """The key of each id."""
    return ids if _all_ints(ids) else [key(id_) for id_ in ids]


def _all_ints(values: Iterable[object]) -> bool:
    return set(map(type, values)) <= {int}


def as_list(values: Any, what: str) -> list[Any]:
    """The values of a list, set, range, array, tensor or column, or a single value in a list."""
    if isinstance(values, Mapping) or hasattr(values, "columns") or hasattr(values, "column_names"):
        raise UnlearningError(
            f"The {what} are a {type(values).__name__}, which would be read as its keys or column names. "
            "Nothing was changed: pass one column of it, or a list."
        )
    if hasattr(values, "tolist"):
        values = values.tolist()
    is_single = isinstance(values, str | bytes) or not isinstance(values, Iterable)
    return [values] if is_single else list(values)


def as_ids(values: Any, what: str = "ids") -> list[Id]:
    """A list of plain ints and strings from anything that `as_list` reads. None gives an empty list."""
    if values is None:
        return []
    ids = list(values) if type(values) is list else as_list(values, what)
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
    """The bytes of a key, for hashing."""
    # File names that are not valid UTF-8 reach Python with surrogates in them.
    return str(k).encode(errors="surrogatepass")


def loose_form(k: Id) -> Id:
    """The form that all spellings of a name share, by which near misses are found. Its own loose form is itself.

    It ignores letter case, Unicode forms, invisible characters, stray spaces, surrounding quotes, bullets, list
    numbering, leading zeros, a whole number's decimal point and the direction of slashes.

    Example:
        >>> loose_form(" - 'Ann  Smith'"), loose_form("007")
        ('ann smith', 7)
    """
    return key(plain_spelling(k)) if isinstance(k, str) else k


class Lookalikes:
    """Finds the known id or subject that an unknown one was probably meant to be.

    Args:
        known: The keys of the known names. It may shrink later, if `discard` is told.

    Attributes:
        numeric: Whether all known names are ints.
    """

    def __init__(self, known: Collection[Id]) -> None:
        self._known = known
        self._spellings: dict[Id, list[Id]] = {}
        for k in () if _all_ints(known) else known:
            if isinstance(k, str):
                self._spellings.setdefault(loose_form(k), []).append(k)
        self.numeric = not self._spellings

    def discard(self, k: Id) -> None:
        """Forget a name that has left `known`."""
        if isinstance(k, str):
            loose = loose_form(k)
            self._spellings[loose].remove(k)
            if not self._spellings[loose]:
                del self._spellings[loose]
            self.numeric = not self._spellings

    def confusable(self) -> list[Id]:
        """Some known names that look like each other, if there are any."""
        for loose, spellings in self._spellings.items():
            if isinstance(loose, int) and loose in self._known:
                spellings = [loose, *spellings]
            if len(spellings) > 1:
                return sorted(spellings, key=str)
        return []

    def match(self, k: Id) -> Id | None:
        """The known name that looks like `k`, if there is one."""
        loose = loose_form(k)
        # A path may have been given with the dataset's root in front of it.
        while (meant := self._find(loose)) is None and isinstance(loose, str) and "/" in loose:
            loose = loose.partition("/")[2]
        return meant

    def doubt(self, k: Id, what: str, where: str) -> str | None:
        """What is wrong with an unknown name, if it looks like a known one, or like several on one line."""
        if (meant := self.match(k)) is not None:
            return (
                f"{what} {k!r} is unknown, but {meant!r} is in {where}. "
                f"Pass the {what.lower()} as it was given at training."
            )
        if isinstance(k, str) and (pasted := self._pasted(k)):
            return (
                f"{what} {k!r:.200} is unknown, but looks like several on one line, and {where} has "
                f"{some(pasted)}. Pass each {what.lower()} on its own."
            )
        return None

    def refuse(self, unknown: Iterable[Id], what: str = "Id") -> None:
        """Raise an UnlearningError for the first unknown name that is in doubt."""
        for k in [k for k in unknown if type(k) is not int] if self.numeric else unknown:
            if problem := self.doubt(k, what, "the core"):
                raise UnlearningError(f"{problem} Nothing was changed.")

    def _find(self, loose: Id) -> Id | None:
        if loose in self._spellings:
            return self._spellings[loose][0]
        return loose if loose in self._known else None

    def _pasted(self, line: str) -> list[Id]:
        """The known names on a line that seems to list several.

        One is enough where no known name has such a separator in it, as the line's other names may be unknown.
        """
        parts = _PUNCTUATION.split(line)
        if len(parts) > 1:
            found = [meant for meant in map(self.match, parts) if meant is not None]
            if len(found) > 1 or (found and not self._has_punctuation):
                return found
        words = " ".join(parts).split()
        found = self._among(words) if len(words) > 1 else []
        return found if len(found) > 1 or (found and not self._has_spaces) else []

    def _among(self, words: list[str]) -> list[Id]:
        """The known names among some words, taking the longest at each place."""
        found, start = [], 0
        most_words = _MOST_WORDS if self._has_spaces else 1
        loose = [str(loose_form(word)) for word in words]
        while start < len(loose):
            for stop in range(min(start + most_words, len(loose)), start, -1):
                if (meant := self._find(key(" ".join(loose[start:stop])))) is not None:
                    found.append(meant)
                    break
            start = stop
        return found

    @cached_property
    def _has_spaces(self) -> bool:
        return any(" " in str(loose) for loose in self._spellings)

    @cached_property
    def _has_punctuation(self) -> bool:
        return any(_PUNCTUATION.search(str(loose)) for loose in self._spellings)


_LEADING_ZEROS = re.compile(r"(?<![0-9])0+(?=[0-9])")
_WHOLE_DECIMAL = re.compile(r"(-?[0-9]+)[.,]0+")
# Terminal colours, control characters other than white space, and Unicode's default ignorable code points.
_INVISIBLE = re.compile(
    "\x1b\\[[0-9;]*m|"
    "[\x00-\x08\x0e-\x1b\x7f-\x84\x86-\x9f\xad\u034f\u061c\u115f\u1160\u17b4\u17b5\u180b-\u180f\u200b-\u200f"
    "\u202a-\u202e\u2060-\u206f\u3164\ufe00-\ufe0f\ufeff\uffa0\U000e0000-\U000e0fff]"
)
_QUOTE = re.compile("[\xab\xb4\xbb\u02bc\u2018-\u201f\u2032\u2033\u2039\u203a\u300c-\u300f\u301d-\u301f]")
_SURROUNDING = " '\"`,;<>[]*"
# A bullet, a dash that is no minus sign, a number such as "1." or "(a)", or the sign of a spreadsheet's ="007".
_LIST_MARK = re.compile(
    "(?:[\xb7\u2022\u2023\u2043\u2219\u25a0-\u25ff\u2610-\u2612\u2713\u2714\u27a2\u27a4\uf0a7\uf0b7]"
    r"|[-+\u2010-\u2015](?![0-9])|[0-9]+\. |\(?(?:[0-9]+|[a-z])\) |=(?=\"))(?=.)"
)


def plain_spelling(text: str) -> str:
    """The text that all spellings of a name share. `ids.loose_form` lists what it ignores."""
    text = _without_form(text)
    # Removing one wrapper can uncover another, as in a quoted name behind a bullet.
    while not text.isalnum() and (inner := _unwrap(text)) != text:
        text = inner
    return _LEADING_ZEROS.sub("", text) if "0" in text else text


def _without_form(text: str) -> str:
    """The text in one letter case, Unicode form, and kind of space, quote and slash."""
    if not (text.isascii() and text.isprintable()):
        text = _QUOTE.sub("'", _INVISIBLE.sub("", text))
        text = unicodedata.normalize("NFKD", text).casefold()
        # Decomposing can bring out more quotes, and letters that have a case.
        text = unicodedata.normalize("NFKC", _QUOTE.sub("'", unicodedata.normalize("NFKD", text).casefold()))
    else:
        text = text.lower()
    return " ".join(text.split()).replace("\\", "/")


def _unwrap(text: str) -> str:
    """The text without its outermost wrapper: quotes, a list mark, or a decimal point and zeros."""
    text = text.strip(_SURROUNDING) or text
    if mark := _LIST_MARK.match(text):
        return text[mark.end() :]
    return number[1] if (number := _WHOLE_DECIMAL.fullmatch(text)) else text
