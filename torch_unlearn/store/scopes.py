"""Scopes: the datasets that a ledger knows. Within a scope, an id or a subject has one meaning."""

import zlib
from collections.abc import Sequence
from dataclasses import dataclass
from enum import IntEnum

import numpy as np

from torch_unlearn.core.ids import Id, encode, keys, loose_form
from torch_unlearn.store.layouts import Layout
from torch_unlearn.store.ledger import Ledger
from torch_unlearn.store.marks import COLUMNS, CONTENT, ID, LOOSE_ID, LOOSE_SUBJECT, SUBJECT, Digests
from torch_unlearn.store.record import Examples, RunRecord


class Match(IntEnum):
    """Whether the ids, or the subjects, of two scopes mean the same. The numbers are part of the ledger's format."""

    NO = 0
    PERHAPS = 1
    YES = 2


@dataclass(frozen=True)
class Scope:
    """A dataset in the ledger. Its `name` keys the digests of its ids and subjects."""

    id: str
    name: str
    positional: bool

    @classmethod
    def of(cls, record: RunRecord) -> "Scope":
        return cls(record.scope, record.dataset, record.positional)


@dataclass(frozen=True)
class Link:
    """How a scope stands to another.

    Attributes:
        overlaps: Whether they have, or may have, some of the same examples, under whichever names.
    """

    other: Scope
    ids: Match
    subjects: Match
    overlaps: bool = True

    def __bool__(self) -> bool:
        return bool(self.overlaps or self.ids or self.subjects)

    def match(self, kind: str) -> Match:
        """The match of an "id" or a "subject"."""
        return self.ids if kind == "id" else self.subjects


def all_scopes(ledger: Ledger) -> list[Scope]:
    return [Scope(id_, name, bool(flag)) for id_, name, flag in ledger.query("SELECT id, name, positional FROM scopes")]


def reach(ledger: Ledger, scope: Scope) -> list[Link]:
    """The scopes that a request in `scope` concerns, itself first."""
    links = [Link(scope, Match.YES, Match.YES)]
    for id_, name, positional, ids, subjects, overlaps in ledger.query(
        "SELECT id, name, positional, ids, subjects, overlaps FROM links JOIN scopes ON other = id WHERE scope = ?",
        scope.id,
    ):
        links.append(Link(Scope(id_, name, bool(positional)), Match(ids), Match(subjects), bool(overlaps)))
    return links


def read_layout(ledger: Ledger, scope: Scope) -> Layout | None:
    rows = ledger.query("SELECT layout FROM scopes WHERE id = ? AND layout IS NOT NULL", scope.id)
    return np.frombuffer(rows[0][0], np.uint8) if rows else None


def save_scope(ledger: Ledger, scope: Scope, links: Sequence[Link] = (), layout: Layout | None = None) -> None:
    """Enter a scope, unless it is there, and its links. What was once confirmed stays so."""
    row = (scope.id, scope.name, scope.positional, None if layout is None else layout.tobytes())
    with ledger.transaction() as db:
        db.execute("INSERT OR IGNORE INTO scopes VALUES (?, ?, ?, ?)", row)
        for link in (link for link in links if link and link.other != scope):
            for pair in ((scope.id, link.other.id), (link.other.id, scope.id)):
                db.execute(
                    "INSERT INTO links VALUES (?, ?, ?, ?, ?) ON CONFLICT (scope, other) DO UPDATE SET "
                    "ids = MAX(ids, excluded.ids), subjects = MAX(subjects, excluded.subjects), "
                    "overlaps = MAX(overlaps, excluded.overlaps)",
                    (*pair, link.ids, link.subjects, link.overlaps),
                )


def loose_digests(ledger: Ledger, names: Sequence[Id], exact: Digests, dataset: str, kind: str) -> Digests:
    """The digests of the names' loose forms, given those of the names themselves."""
    texts = {place: loose_form(name) for place, name in enumerate(names) if isinstance(name, str)}
    changed = {place: loose for place, loose in texts.items() if loose != names[place]}
    digests = exact.copy()
    digests[list(changed)] = ledger.digest(changed.values(), dataset, kind)
    return digests


def digest_table(ledger: Ledger, examples: Examples, dataset: str, loose: bool = True) -> Digests:
    """A row of digests for each example. Its label column is left empty."""
    table = np.zeros((len(examples.ids), len(COLUMNS)), "<u8")
    table[:, CONTENT] = ledger.content_digests(examples.contents)
    table[:, ID] = ledger.digest(examples.ids, dataset, "id")
    if loose:
        table[:, LOOSE_ID] = loose_digests(ledger, examples.ids, table[:, ID], dataset, "id")
    if examples.subjects is not None:
        number: dict[Id, int] = {}
        owners = [number.setdefault(subject, len(number)) for subject in keys(examples.subjects)]
        exact = ledger.digest(number, dataset, "subject")
        table[:, SUBJECT] = exact[owners]
        table[:, LOOSE_SUBJECT] = loose_digests(ledger, list(number), exact, dataset, "subject")[owners]
    return table


def label_checks(labels: Sequence[object]) -> Digests:
    """A byte for each label, by which datasets with the same ids are told apart. Any other target gets 0."""
    checks = {
        label: zlib.crc32(encode(label)) % 255 + 1 if isinstance(label, int | str) else 0 for label in set(labels)
    }
    return np.array([checks[label] for label in labels], np.uint64)
