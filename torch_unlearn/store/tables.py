"""Lists and CSV files as people save them: request files, and the table of an image folder's subjects."""

import csv
import io
import re
from collections.abc import Collection
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from torch_unlearn.errors import UnlearningError

MAX_BYTES = 2**28
KINDS = {
    "id": "ids",
    "ids": "ids",
    "index": "indices",
    "indices": "indices",
    "subject": "subjects",
    "subjects": "subjects",
}
_SEPARATORS = ",;\t|"
_HEADER_WITHIN = 50
_USUAL_HEADERS = ("name", "user", "user id", "person", "owner", "email", "file", "filename", "file name", "path")


def _read(path: Path) -> str:
    try:
        if path.stat().st_size > MAX_BYTES:
            raise UnlearningError(f"{path} is larger than {MAX_BYTES // 2**20} MB, the limit for a list. Split it.")
        text = path.read_text(encoding="utf-8-sig")
    except OSError as error:
        raise UnlearningError(f"Cannot read {path}: {error.strerror}.") from error
    except UnicodeDecodeError:
        text = "\0"
    if "\0" in text:
        raise UnlearningError(f'{path} is not UTF-8 text. Save it as "CSV UTF-8" or as a UTF-8 text file.')
    # A list that was pasted from a chat or a ticket may still have its code fences.
    return re.sub(r"^```\w*$", "", text, flags=re.MULTILINE)


def _fold(name: str) -> str:
    return re.sub(r"[\s_-]+", " ", name).strip().casefold()


@dataclass(frozen=True)
class Table:
    """The rows below a header, each with its line number."""

    path: Path
    header: list[str]
    rows: list[tuple[int, list[str]]]

    def column(self, names: Collection[str]) -> tuple[str, list[str]]:
        """The name and the values of the one column that has one of these names."""
        wanted = set(map(_fold, names))
        found = [place for place, name in enumerate(self.header) if name in wanted]
        if len(found) != 1:
            raise UnlearningError(
                f"{self.path} needs exactly one column named {' or '.join(names)}, but its columns are "
                f"{', '.join(filter(None, self.header))}. Choose one by name, or rename the others."
            )
        place, name = found[0], self.header[found[0]]
        for line, row in self.rows:
            if any(row[len(self.header) :]):
                raise UnlearningError(f"Line {line} of {self.path} has more cells than the header. Quote its values.")
            if place >= len(row) or not row[place]:
                raise UnlearningError(f"Line {line} of {self.path} has no {name}. Fill it in or remove the line.")
            _refuse_rounded(row[place], line, self.path)
        return name, [row[place] for _, row in self.rows]


def _refuse_rounded(value: str, line: int, path: Path) -> None:
    if re.fullmatch(r"\d[.,]\d+E\+\d+", value, re.IGNORECASE):
        raise UnlearningError(
            f"Line {line} of {path} holds {value}, a number that a spreadsheet has rounded. Save the column as text."
        )


def _rows(text: str, separator: str, path: Path, limit: int | None = None) -> list[tuple[int, list[str]]]:
    reader = csv.reader(io.StringIO(text), delimiter=separator, skipinitialspace=True, strict=limit is None)
    rows: list[tuple[int, list[str]]] = []
    try:
        for row in reader:
            if any(cells := [cell.strip() for cell in row]):
                rows.append((reader.line_num, cells))
            if len(rows) == limit:
                break
    except csv.Error as error:
        raise UnlearningError(
            f"Line {reader.line_num} of {path} is not valid CSV: {error}. Check its quotes."
        ) from error
    return rows


def find_table(path: Path, names: Collection[str], text: str | None = None) -> Table | None:
    """The table whose header has one of these names, below any title."""
    text = _read(path) if text is None else text
    # A space after a closing quote is stray, and would otherwise count as broken quoting.
    text = re.sub(r'" +(?=[,;\t|]|$)', '"', text, flags=re.MULTILINE)
    wanted = set(map(_fold, names))
    # The true separator is the one that cuts the header into the most cells.
    headers = [
        (-len(row), line, place, separator)
        for place, separator in enumerate(_SEPARATORS)
        for line, row in _rows(text, separator, path, _HEADER_WITHIN)
        if wanted.intersection(map(_fold, row))
    ]
    if not headers:
        return None
    _, start, _, separator = min(headers, key=lambda found: (found[1], found[0], found[2]))
    (_, header), *rows = [(line, row) for line, row in _rows(text, separator, path) if line >= start]
    return Table(path, list(map(_fold, header)), [(line, row) for line, row in rows if row != header])


class Listed(NamedTuple):
    """A request file's `kind` ("ids", "indices" or "subjects"), its values, and lines that were taken as a title."""

    kind: str
    values: list[str]
    title: list[str]


def read_request(path: Path, column: str | None = None, kind: str | None = None) -> Listed:
    """Read a plain list or a CSV file.

    Args:
        column: The header of the column to read. By default id, index or subject.
        kind: What the values are, where the header does not say. By default ids.
    """
    text, title = _read(path), list[str]()
    names = [column] if column else [name for name, meaning in KINDS.items() if kind in (None, meaning)]
    if table := find_table(path, names, text):
        name, values = table.column(names)
        kind = kind or KINDS.get(name, "ids")
    elif column:
        raise UnlearningError(f"{path} has no column named {column!r}. Check the name against the file's header.")
    else:
        title, values = _plain_list(text, path, kind)
    if not values:
        raise UnlearningError(f"{path} lists nobody. Check that it is the right file.")
    return Listed(kind or "ids", values, title)


def _plain_list(text: str, path: Path, kind: str | None) -> tuple[list[str], list[str]]:
    numbered = [(line, value.strip().strip(_SEPARATORS + " ")) for line, value in enumerate(text.split("\n"), 1)]
    lines = [(line, re.sub(r'^"([^"]*)"$', r"\1", value).strip()) for line, value in numbered]
    lines = [(line, value) for line, value in lines if value]
    # Words with spaces above a list of numbered codes are its title. Among subjects they could be a name.
    titles = next((place for place, (_, value) in enumerate(lines) if " " not in value), 0)
    wordy = all(
        not re.search(r"\.\w+$|[/\\]\S+$", value) or re.search(r"\d\d[./]\d+$", value) for _, value in lines[:titles]
    )
    if not (titles <= 3 and wordy and all(re.fullmatch(r"\S*\d\S*", value) for _, value in lines[titles:])):
        titles = 0
    if titles and kind == "subjects":
        raise UnlearningError(
            f"Line {lines[0][0]} of {path} ({lines[0][1]!r}) could be a title or a name. "
            "Put a line that says subject directly above the first name."
        )
    title, lines = [value for _, value in lines[:titles]], lines[titles:]
    for line, value in lines:
        _refuse_rounded(value, line, path)
        if any(separator in value for separator in _SEPARATORS) or value.casefold() in KINDS:
            raise UnlearningError(
                f"Line {line} of {path} ({value[:60]!r}) is not a single value, and no header names the column to "
                "read. Put one value on each line, or name the column with --column."
            )
    values = [value for _, value in lines]
    if len(values) > 1 and (
        _fold(values[0]) in _USUAL_HEADERS
        or (not re.search(r"\d|[./]", values[0]) and all(re.search(r"\d", value) for value in values[1:]))
    ):
        raise UnlearningError(
            f"Line {lines[0][0]} of {path} ({values[0]!r}) could be a header or a value. If it is a header, pass "
            f"--column {values[0]!r}. If it is a value, add a first line that says id or subject."
        )
    return title, values
