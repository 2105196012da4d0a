"""Lists and CSV files as people save them: request files, and the table of an image folder's subjects."""

import csv
import io
import re
from collections.abc import Collection, Iterator
from functools import partial
from itertools import islice
from pathlib import Path
from typing import NamedTuple

from torch_unlearn.core.ids import loose_form
from torch_unlearn.errors import UnlearningError

MAX_BYTES = 2**26
MAX_LINES = 2**21
KINDS = {
    "id": "ids",
    "ids": "ids",
    "index": "indices",
    "indices": "indices",
    "subject": "subjects",
    "subjects": "subjects",
}
_MAX_ROW = 2**17
_HEADER_WITHIN = 50
_SEPARATORS = ",;\t|"
_USUAL_HEADERS = ("name", "user", "user id", "person", "owner", "email", "file", "filename", "file name", "path")
_DIGIT = re.compile(r"\d")
_ROUNDED = re.compile(r"\d([.,]\d+)?[Ee]\+\d+")
_QUOTED = re.compile(r'=?"([^"]*)"')
_SPACE_AFTER_QUOTE = re.compile(r'" +(?=[,;\t|]|$)')
_FENCE = re.compile(r"```\w*\s*")

Row = tuple[int, list[str]]


class TextFile:
    """A UTF-8 file within the limits. It is decoded a line at a time, which keeps its memory small."""

    def __init__(self, path: Path) -> None:
        self.path = path
        try:
            with path.open("rb") as file:
                self.content = file.read(MAX_BYTES + 1)
        except OSError as error:
            raise UnlearningError(f"Cannot read {path}: {error.strerror}.") from error
        line_ends = self.content.count(b"\n") + self.content.count(b"\r") - self.content.count(b"\r\n")
        if len(self.content) > MAX_BYTES or line_ends > MAX_LINES:
            raise UnlearningError(
                f"{path} is past the limit for a list, {MAX_BYTES // 2**20} MB and {MAX_LINES:,} lines. Split it."
            )

    def error(self, line: int, problem: str) -> UnlearningError:
        """The refusal of one line."""
        return UnlearningError(f"Line {line} of {self.path} {problem}")

    def rows(self, separator: str, strict: bool = True) -> Iterator[Row]:
        """The line number and the stripped cells of each row that is not blank."""
        row_length = 0

        def lines() -> Iterator[str]:
            nonlocal row_length
            for line in self.lines():
                row_length += len(line)
                if row_length > _MAX_ROW:
                    raise csv.Error(f"a row is longer than {_MAX_ROW:,} characters")
                yield _SPACE_AFTER_QUOTE.sub('"', line) if '" ' in line else line

        reader = csv.reader(lines(), delimiter=separator, skipinitialspace=True, strict=strict)
        start = 1
        try:
            for row in reader:
                if any(cells := list(map(str.strip, row))):
                    yield start, cells
                start, row_length = reader.line_num + 1, 0
        except csv.Error as error:
            raise self.error(start, f"is not valid CSV: {error}. Check its quotes and line ends.") from error

    def lines(self) -> Iterator[str]:
        """Each line, without the byte-order marks of joined files or the code fences of a pasted list."""
        text = io.TextIOWrapper(io.BytesIO(self.content), encoding="utf-8")
        not_text = UnlearningError(f'{self.path} is not UTF-8 text. Save it as "CSV UTF-8" or as a UTF-8 text file.')
        if b"\0" in self.content:
            raise not_text
        try:
            for number, line in enumerate(iter(partial(text.readline, _MAX_ROW), ""), 1):
                if len(line) == _MAX_ROW:
                    raise self.error(number, f"has {_MAX_ROW:,} characters or more. Put one value on each line.")
                line = line.lstrip("\ufeff")
                yield "\n" if _FENCE.fullmatch(line) else line
        except UnicodeDecodeError as error:
            raise not_text from error

    def value(self, line: int, cell: str) -> str:
        """A cell without the quotes or the formula that keep it text in a spreadsheet."""
        if _ROUNDED.fullmatch(cell):
            raise self.error(line, f"holds {cell}, a number that a spreadsheet has rounded. Save the column as text.")
        return quoted[1].strip() if (quoted := _QUOTED.fullmatch(cell)) else cell


def _fold(name: str) -> str:
    return re.sub(r"[\s_-]+", " ", name).strip().casefold()


class Table(NamedTuple):
    """A CSV file's header, the line on which it starts, and the rows above it."""

    file: TextFile
    separator: str
    line: int
    header: list[str]
    above: list[Row]

    def place(self, names: Collection[str]) -> int:
        """The number of the one column that has one of these names."""
        wanted = set(map(_fold, names))
        found = [place for place, name in enumerate(self.header) if _fold(name) in wanted]
        if len(found) != 1:
            raise UnlearningError(
                f"{self.file.path} needs exactly one column named {' or '.join(names)}, but its columns are "
                f"{', '.join(filter(None, self.header))}. Choose one by name, or rename the others."
            )
        return found[0]

    def column(self, place: int, required: bool = True) -> list[str]:
        """A column's value in each row below the header. A repeated header is no row."""
        values, width, names = [], len(self.header), set(self.header)
        for line, row in self.file.rows(self.separator):
            if line <= self.line or row == self.header:
                continue
            if any(row[width:]):
                raise self.file.error(line, "has more cells than the header. Quote its values.")
            if names.issuperset(row):
                raise self.file.error(line, "is a header with other columns. Give each table a file of its own.")
            value = row[place] if place < len(row) else ""
            if required and not (value := self.file.value(line, value)):
                raise self.file.error(line, f"has no {self.header[place]}. Fill it in or remove the line.")
            if required and "\n" in value:
                raise self.file.error(
                    line, "has several lines in one cell. Give each value a row, or check its quotes."
                )
            values.append(value)
        return values


def find_table(file: TextFile, names: Collection[str]) -> Table | None:
    """The table whose header has one of these names, if the file has such a header near its top."""
    wanted, tables = set(map(_fold, names)), []
    for separator in _SEPARATORS:
        above: list[Row] = []
        for line, row in islice(file.rows(separator, strict=False), _HEADER_WITHIN):
            if wanted.intersection(map(_fold, row)):
                tables.append(Table(file, separator, line, row, above))
                break
            above.append((line, row))
    # The true separator is the one that cuts the header into the most cells.
    return min(tables, key=lambda table: (table.line, -len(table.header)), default=None)


class Listed(NamedTuple):
    """What a request file says.

    Attributes:
        kind: "ids", "indices" or "subjects".
        values: The values, in the file's order.
        title: The lines, or a table's cells, that were skipped as a title.
        references: For each value, its cell in a column named reference or ticket, or None.
    """

    kind: str
    values: list[str]
    title: list[str]
    references: list[str | None]


def read_request(path: Path, column: str | None = None, kind: str | None = None) -> Listed:
    """Read a plain list or a CSV file.

    Args:
        path: The file, in UTF-8.
        column: The header of the column to read. By default id, index or subject.
        kind: What the values are, where the header does not say. By default ids.

    Raises:
        UnlearningError: If the file is unreadable, past the limits or empty, or a line can be read in two ways.
    """
    file = TextFile(path)
    names = [column] if column else [name for name, meaning in KINDS.items() if kind in (None, meaning)]
    table = find_table(file, names)
    if table is None and column:
        raise UnlearningError(f"{path} has no column named {column!r}. Check the name against the file's header.")
    listed = _read_list(file, kind or "ids") if table is None else _read_table(table, table.place(names), kind)
    if not listed.values:
        raise UnlearningError(f"{path} lists nobody. Check that it is the right file.")
    return listed


def _read_table(table: Table, place: int, kind: str | None) -> Listed:
    header, values = list(map(_fold, table.header)), table.column(place)
    kind = kind or KINDS.get(header[place], "ids")
    for line, row in table.above:
        # A list that was put above a table has its values in the first column.
        cell = row[place] if place < len(row) and row[place] else row[0]
        if cell and _could_be_value(cell, values, kind):
            raise table.file.error(
                line, f"({cell[:60]!r}) is above the header, but could be a value. Move it below, or remove it."
            )
    title = [cell for _, row in table.above for cell in row if cell]
    others = [header.index(name) for name in ("reference", "ticket") if name in header and name != header[place]]
    references = table.column(others[0], required=False) if others else [""] * len(values)
    return Listed(kind, values, title, [reference or None for reference in references])


def _read_list(file: TextFile, kind: str) -> Listed:
    cells = (text.strip().strip(_SEPARATORS + " ") for text in file.lines())
    lines = [file.value(line, cell) for line, cell in enumerate(cells, 1)]
    values = list(filter(None, lines))
    # Only above numbered codes can a few lines of words be told from the values.
    worded = next((place for place, value in enumerate(values[:4]) if " " not in value), 0)
    title, codes = values[:worded], values[worded:]
    numbered = all(" " not in code and _DIGIT.search(code) for code in codes)
    if numbered and not any(_could_be_value(text, codes, "ids") for text in title):
        values = codes
    else:
        title = []
    if title and kind == "subjects":
        problem = "could be a title or a name. Put a line that says subject directly above the first name."
        raise file.error(lines.index(title[0]) + 1, f"({title[0]!r}) {problem}")
    for value in values:
        if not set(_SEPARATORS).isdisjoint(value) or value.casefold() in KINDS:
            raise file.error(
                lines.index(value) + 1,
                f"({value[:60]!r}) is not a single value, and no header names the column to read. "
                "Put one value on each line, or name the column with --column.",
            )
    if len(values) > 1 and _could_be_header(values):
        raise file.error(
            lines.index(values[0]) + 1,
            f"({values[0]!r}) could be a header or a value. If it is a header, pass --column {values[0]!r}. "
            "If it is a value, add a first line that says id or subject.",
        )
    return Listed(kind, values, title, [None] * len(values))


def _could_be_header(values: list[str]) -> bool:
    word_above_codes = not re.search(r"[\d./]", values[0]) and all(map(_DIGIT.search, values[1:]))
    return word_above_codes or _fold(values[0]) in _USUAL_HEADERS


def _could_be_value(text: str, values: list[str], kind: str) -> bool:
    """Whether a line above the values could be one of them, and not a title."""
    if text.endswith(":") or text.startswith(("sep=", "# ")):
        return False
    if text.istitle() and not _DIGIT.search(text) and kind == "subjects":
        # Capitalised words could be a name, unless every value is a numbered code.
        return not all(map(_DIGIT.search, values))
    if text.istitle() and text.isalpha():
        return any(value.istitle() and value.isalpha() for value in values)
    words = str(loose_form(text)).split()
    is_code = len(words) == 1 or all(map(_DIGIT.search, words)) or (len(words) == 2 and words[1].isdigit())
    is_file = re.search(r"\.[A-Za-z]\w*$", text) is not None
    return is_code or is_file or _pattern(text) in map(_pattern, values[:1000])


def _pattern(text: str) -> str:
    """What is left of a text when each word and number is cut to its sort: "Ann Li 27" gives "A A 0"."""
    return re.sub(r"\w+", lambda word: "0" if word[0].isdigit() else "A" if word[0][0].isupper() else "a", text)
