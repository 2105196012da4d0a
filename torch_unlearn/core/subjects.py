"""The one check of who owns each example."""

import hashlib
import unicodedata
from collections.abc import Iterable, Mapping
from typing import Any

from torch_unlearn.core.ids import Id, Lookalikes, aligned, as_list, encode, key, keys
from torch_unlearn.errors import UnlearningError, some

# What stands in a saved config in place of an erased name. An example with such an id or subject is never read.
ERASED = "(erased)"


def erased_key(id_: Id) -> str:
    """What stands in a saved config's `subjects` for an erased example's id, which may have its owner's name in it."""
    return str(id_) if str(id_).startswith(ERASED) else f"{ERASED} {hashlib.sha256(encode(id_)).hexdigest()[:16]}"


def check_subjects(subjects: Any, ids: list[Id], given_ids: Any = None) -> list[Id]:
    """The subject of each example, with each person spelled one way.

    Args:
        subjects: A list, array or column in the order of `ids`, a mapping from ids, or a pandas Series.
        ids: The examples' ids.
        given_ids: The ids as the user passed them, or None. A Series among them shows how `subjects` lines up.

    Returns:
        One subject for each of `ids`. A name that occurs in several Unicode forms is given in the composed one.

    Raises:
        UnlearningError: If a subject is missing, two names could be one person, or a Series can be read in two ways.

    Example:
        >>> check_subjects({"b.jpg": "bo", "a.jpg": "ann"}, ["a.jpg", "b.jpg"])
        ['ann', 'bo']
    """
    if _is_series(subjects):
        subjects = _read_series(subjects, ids, given_ids)
    elif isinstance(subjects, Mapping):
        subjects = _look_up(subjects.items(), ids)
    if not isinstance(subjects, set | frozenset):
        subjects = as_list(subjects, "subjects")
        _refuse_missing(subjects, ids)
    names = _join_unicode_forms(aligned(subjects, len(ids), "subjects"))
    if spellings := Lookalikes(set(keys(list(set(names))))).confusable():
        raise UnlearningError(
            f"The subjects include {some(spellings)}, which a request takes for one name. "
            "If they are one person, spell the name one way. If not, give them names that differ more."
        )
    return names


def _is_series(values: Any) -> bool:
    return hasattr(values, "iloc") and values.ndim == 1


def _look_up(pairs: Iterable[tuple[Any, Any]], ids: list[Id]) -> list[Any]:
    """The subject of each of `ids`, from (id, subject) pairs in any order."""
    by_key: dict[Id, Any] = {}
    for id_, subject in pairs:
        first = by_key.setdefault(key(id_), subject)
        if first is not subject and str(first) != str(subject):
            raise UnlearningError(f"`subjects` gives id {id_!r} two subjects, {first!r} and {subject!r}. Keep one.")
    wanted = [k if k in by_key or erased_key(k) not in by_key else erased_key(k) for k in keys(ids)]
    if missing := [k for k in wanted if k not in by_key]:
        raise UnlearningError(
            f"`subjects` has no entry for the ids {some(missing)}; it has entries for {some(by_key, 3)}. "
            "Give each id an owner, or pass a list in the order of the examples."
        )
    return [by_key[k] for k in wanted]


def _read_series(series: Any, ids: list[Id], given_ids: Any) -> list[Any]:
    """A Series' values in the order of `ids`, by its index."""
    index, values = series.index, series.tolist()
    pairs = list(zip(index.tolist(), values, strict=True))
    frame_rows = None
    if _is_series(given_ids) and given_ids.index.name == index.name:
        if given_ids.index.equals(index):
            # They are two columns of one frame.
            return values
        frame_rows = given_ids.index.tolist()
    positional = given_ids is None and ids == list(range(len(ids)))
    if index.dtype.kind in "iu" and (index.name is None or positional):
        return _read_numbered(pairs, ids, frame_rows, positional)
    return _look_up(pairs, frame_rows if frame_rows and index.name is not None else ids)


def _read_numbered(pairs: list[tuple[int, Any]], ids: list[Id], frame_rows: Any, positional: bool) -> list[Any]:
    """Read a Series whose index could hold ids, positions, or the row numbers that a filtered frame has kept.

    Every reading that is possible must give the same subjects.
    """
    numbers = {number for number, _ in pairs}
    counts_rows = numbers == set(range(len(pairs)))
    in_order = [subject for _, subject in pairs]
    readings = []
    if frame_rows is not None and numbers.issuperset(frame_rows):
        readings.append(_look_up(pairs, frame_rows))
    could_be_ids = numbers.issuperset(keys(ids))
    # A longer frame's row numbers include small ids by chance, so alone they prove nothing.
    if could_be_ids and (readings or len(pairs) == len(ids) or not (counts_rows or positional)):
        readings.append(_look_up(pairs, ids))
    if len(pairs) == len(ids):
        if counts_rows:
            readings += [in_order, _look_up(pairs, list(range(len(ids))))]
        elif not readings and (positional or numbers.isdisjoint(keys(ids))):
            readings.append(in_order)
    if len({tuple(map(str, reading)) for reading in readings}) != 1:
        raise UnlearningError(
            f"`subjects` is a Series of {len(pairs):,} values for {len(ids):,} examples, and its index "
            f"({some([number for number, _ in pairs], 3)}) could hold ids or row numbers. A wrong guess would erase "
            "the wrong person. Pass subjects.tolist() if it is in the order of the examples, or subjects.to_dict() "
            "if its index holds their ids."
        )
    return readings[0]


def _refuse_missing(subjects: list[Any], ids: list[Id]) -> None:
    if len(subjects) != len(ids):
        return
    if missing := [id_ for id_, subject in zip(ids, subjects, strict=True) if _is_missing(subject)]:
        raise UnlearningError(
            f"The subject is empty or missing for the ids {some(missing)}, so a request would miss those examples. "
            "Give each an owner. An example that belongs to nobody can have its id as its subject."
        )


def _is_missing(subject: Any) -> bool:
    if isinstance(subject, str):
        return not subject.strip()
    return type(subject) is not int and str(subject) in ("None", "nan", "<NA>", "NaT")


def _join_unicode_forms(names: list[Id]) -> list[Id]:
    """An accent can be stored in ways that look the same. A name that occurs in one way only stays as it is."""
    forms: dict[str, list[str]] = {}
    for name in set(names):
        if isinstance(name, str):
            forms.setdefault(unicodedata.normalize("NFC", name), []).append(name)
    joined: dict[Id, Id] = {name: composed for composed, group in forms.items() if len(group) > 1 for name in group}
    return [joined.get(name, name) for name in names] if joined else names
