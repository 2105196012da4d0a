"""The ledger's digests of the examples that each model was trained on, and of the datasets that they came from.

An example is stored once, however many cores have it. A core is a list of the examples' numbers.
"""

import dataclasses
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from torch_unlearn.core.ids import Id
from torch_unlearn.ledger.ledger import Digests, Ledger
from torch_unlearn.ledger.schema import pack, unpack

Mask = NDArray[np.bool_]

# The columns of a table. NEAR is the id in its folded spelling.
ID, NEAR, SUBJECT, CONTENT = range(4)


class Dataset(NamedTuple):
    """What one core was selected from, or extended with.

    Attributes:
        key: The run and the generation of that selection. A dataset that is only at hand has none.
        is_named: Whether the user chose the `name`. A default name proves nothing.
        size: The number of positions, where ids are those and it is known.
        began: The last request before the selection.
        read_until: The last request whose names have been looked up in this dataset.
    """

    key: str
    run: str
    name: str
    is_named: bool
    positional: bool
    has_subjects: bool
    size: int | None = None
    began: int = 0
    read_until: int = 0


@dataclass(frozen=True, eq=False)
class Table:
    """The digests of a dataset or of a core, with a row for each example.

    Attributes:
        known_repeats: For a core, those of its contents that its dataset has more than once, and 0 if that has any.
        numbers: The examples' numbers, for a core that is in the ledger.
        is_whole: Whether it is a dataset at hand.
    """

    dataset: Dataset
    rows: Digests
    known_repeats: Digests = field(default_factory=lambda: np.zeros(0, np.int64))
    numbers: Digests | None = None
    is_whole: bool = False

    @cached_property
    def repeats(self) -> Digests:
        """The contents that several examples have."""
        return np.union1d(self.known_repeats, repeated_in(self.rows[:, CONTENT]))

    @cached_property
    def is_alone(self) -> Mask:
        """For each example, whether its content is known, and no other example has it."""
        alone: Mask = (self.rows[:, CONTENT] != 0) & ~np.isin(self.rows[:, CONTENT], self.repeats)
        return alone

    def keeping(self, keep: Mask) -> "Table":
        numbers = None if self.numbers is None else self.numbers[keep]
        return dataclasses.replace(self, rows=self.rows[keep], known_repeats=self.repeats, numbers=numbers)


def repeated_in(contents: Digests) -> Digests:
    """The known contents that occur more than once."""
    distinct, counts = np.unique(contents, return_counts=True)
    return distinct[(counts > 1) & (distinct != 0)]


def digest_rows(ledger: Ledger, ids: Sequence[Id], subjects: Sequence[Id] | None, contents: Digests | int) -> Digests:
    """The rows of a table."""
    rows = np.zeros((len(ids), 4), np.int64)
    rows[:, ID], rows[:, NEAR] = ledger.digest_ids(ids)
    rows[:, SUBJECT] = 0 if subjects is None else ledger.digest_subjects(subjects)
    rows[:, CONTENT] = contents
    return rows


def datasets(ledger: Ledger, **equal: str) -> list[Dataset]:
    """All datasets, oldest first, or those of one `key` or `run`."""
    conditions = "".join(f" WHERE {column} = ?" for column in equal)
    statement = f"SELECT {', '.join(Dataset._fields)} FROM datasets{conditions} ORDER BY rowid"
    return [Dataset(*row) for row in ledger.query(statement, *equal.values())]


def mark_read(ledger: Ledger, dataset: Dataset, since: int, until: int) -> None:
    """Enter that the names of the requests after `since` have been looked up in a run's dataset as it is now."""
    statement = (
        "UPDATE datasets SET read_until = ?1 WHERE run = ?2 AND read_until BETWEEN ?3 AND ?1 AND has_subjects <= ?4"
    )
    ledger.change(statement, until, dataset.run, since, dataset.has_subjects)


def examples(ledger: Ledger, **digests: Digests | list[int]) -> Digests:
    """The number and then the row of each example, of any core, that has one of some values in a column."""
    condition = " OR ".join(f"{column} IN ?" for column in digests)
    columns = "number", "id", "near", "subject", "content"
    return ledger.numbers(f"examples WHERE {condition}", columns, *digests.values())


def has_format_1(ledger: Ledger) -> bool:
    """Whether any example is known by its fingerprint alone."""
    return bool(ledger.query("SELECT 1 FROM examples WHERE content < 0 LIMIT 1"))


def lack_subjects(ledger: Ledger) -> bool:
    """Whether there are cores, and none has a subject."""
    return ledger.column("SELECT MAX(subject) FROM examples") == [0]


def have_plain_ids(ledger: Ledger) -> bool:
    """Whether there are cores, and no id has two contents in them, so that an id needs no dataset beside it."""
    statement = "SELECT 1 FROM examples WHERE content > 0 GROUP BY id HAVING MIN(content) < MAX(content) LIMIT 1"
    return bool(ledger.query("SELECT 1 FROM examples LIMIT 1") and not ledger.query(statement))


def datasets_having(ledger: Ledger, numbers: Digests) -> list[str]:
    """The keys of the datasets with one of these examples in a core."""
    rows = ledger.query("SELECT key, examples FROM datasets") if len(numbers) else []
    return [key for key, packed in rows if np.isin(unpack(packed), numbers).any()]


def of_dataset(ledger: Ledger, key: str) -> Table:
    """All that a dataset's cores have ever had."""
    return _table(ledger, key, ledger.column("SELECT examples FROM datasets WHERE key = ?", key)[0])


def of_core(ledger: Ledger, key: str) -> Table | None:
    """The table of a core, if the ledger has it."""
    if key in ledger.tables:
        table: Table = ledger.tables[key]
        return table
    found = ledger.query("SELECT dataset, examples FROM cores WHERE key = ?", key)
    return _table(ledger, *found[0]) if found else None


def _table(ledger: Ledger, dataset: str, packed: bytes) -> Table:
    numbers = unpack(packed)
    found = examples(ledger, number=numbers)
    found = found[found[:, 0].argsort()]
    rows = found[found[:, 0].searchsorted(numbers), 1:]
    return Table(datasets(ledger, key=dataset)[0], rows, repeats(ledger, dataset), numbers)


def repeats(ledger: Ledger, dataset: str) -> Digests:
    """The `known_repeats` of a dataset's cores."""
    found = ledger.column("SELECT repeats FROM datasets WHERE key = ?", dataset)
    return unpack(found[0]) if found else np.zeros(0, np.int64)


def add_repeats(ledger: Ledger, dataset: str, contents: Digests) -> None:
    """Enter that a dataset has come to have some contents of its core more than once."""
    known = np.union1d(repeats(ledger, dataset), [0, *contents])
    ledger.change("UPDATE datasets SET repeats = ? WHERE key = ?", pack(known), dataset)
    ledger.tables.clear()


def sizes(ledger: Ledger) -> dict[str, tuple[str, int, int]]:
    """For each core, its dataset, its size, and the size that it was selected with."""
    return {key: rest for key, *rest in ledger.query("SELECT key, dataset, size, selected FROM cores")}


def latest_core(ledger: Ledger, run: str) -> list[str]:
    """The key of the last core that a run has entered, if there is one."""
    statement = "SELECT cores.key FROM cores JOIN datasets ON dataset = datasets.key WHERE run = ?"
    return ledger.column(f"{statement} ORDER BY cores.rowid DESC LIMIT 1", run)


def enter(ledger: Ledger, key: str, table: Table, size: int, selected: int) -> None:
    """Enter a core with its dataset, unless it is there. Rows after the first `size` are validation examples."""
    if ledger.query("SELECT 1 FROM cores WHERE key = ?", key):
        return
    with ledger.transaction():
        numbers = _enter_examples(ledger, table) if table.numbers is None else table.numbers
        row = (key, table.dataset.key, size, selected, pack(numbers))
        ledger.change("INSERT INTO cores VALUES (?, ?, ?, ?, ?)", *row)


def _enter_examples(ledger: Ledger, table: Table) -> Digests:
    known = {tuple(row): number for number, *row in examples(ledger, id=table.rows[:, ID]).tolist()}
    rows = list(map(tuple, table.rows.tolist()))
    first = ledger.column("SELECT COALESCE(MAX(number), 0) + 1 FROM examples")[0]
    new = {row: number for number, row in enumerate(dict.fromkeys(row for row in rows if row not in known), first)}
    ledger.change_each("INSERT INTO examples VALUES (?, ?, ?, ?, ?)", [(number, *row) for row, number in new.items()])
    numbers = np.array([known.get(row) or new[row] for row in rows], np.int64)

    # The ledger holds nothing of the examples outside the cores.
    repeated = np.union1d(np.intersect1d(table.repeats, table.rows[:, CONTENT]), np.zeros_like(table.repeats[:1]))
    before = ledger.column("SELECT examples FROM datasets WHERE key = ?", table.dataset.key)
    everything = pack(np.unique(np.concatenate([numbers, *map(unpack, before)])))
    ledger.change(
        "INSERT INTO datasets VALUES (?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?) "
        "ON CONFLICT (key) DO UPDATE SET examples = excluded.examples",
        *(*table.dataset, everything, pack(repeated)),
    )
    return numbers
