"""The names of a request, from the command's arguments and files."""

from argparse import Namespace
from pathlib import Path
from typing import Any

from torch_unlearn.checkpoint.opened import Opened
from torch_unlearn.core.ids import Id, Lookalikes
from torch_unlearn.errors import UnlearningError, some
from torch_unlearn.files.lists import read_request
from torch_unlearn.requests.request import Names


def _core_names(arguments: Namespace) -> set[Id]:
    record = Opened.anything(arguments.checkpoint, arguments.ledger).header.record
    parts = (record.manifest, record.validation) if record else ()
    return {name for part in parts for name in (*part.ids, *(part.subjects or ()))}


def _refuse_slips(values: list[str], arguments: Namespace) -> None:
    """Slips of the keyboard that would pass for names outside the core. A dataset, where given, catches them itself."""
    unchecked = not (getattr(arguments, "config", None) or getattr(arguments, "build", None))
    core = _core_names(arguments) if unchecked and not all(map(str.isdigit, values)) else set()
    for place, value in enumerate(values):
        if value in core:
            continue
        if not value.strip() or (unchecked and "," in value):
            raise UnlearningError(
                f"{value!r} is not a single value. Separate values with spaces. If one really has a comma, "
                "put it in quotes in a CSV file and pass --file."
            )
        if unchecked and value.lower().endswith(".csv") and Path(value).is_file():
            raise UnlearningError(f"{value} is a file. To erase what it lists, pass it with --file.")
        if names := core.intersection(" ".join(values[place : place + words]) for words in range(2, 6)):
            raise UnlearningError(f"{some(names)} is one name in the core. Put it in quotes.")


def read_names(arguments: Namespace) -> Names:
    """The `ids`, `indices`, `subjects` and `reference` of a request."""
    names: dict[str, Any] = {kind: list(getattr(arguments, kind)) for kind in ("ids", "indices", "subjects")}
    for values in names.values():
        _refuse_slips(values, arguments)
    if not arguments.file and (arguments.column or arguments.kind):
        raise UnlearningError("--column and --kind describe a file. Pass it with --file.")
    references: dict[str, str] = {}
    for file in arguments.file:
        listed = read_request(Path(file), arguments.column, arguments.kind)
        names[listed.kind] += listed.values
        references |= {value: text for value, text in zip(listed.values, listed.references, strict=True) if text}
        if listed.title:
            _skip_title(listed.title, file, arguments)
    common = getattr(arguments, "reference", None)
    if not references:
        return Names(**names, reference=common)
    each = {value: references.get(value, common) for values in names.values() for value in values}
    return Names(**names, reference=each)


def _skip_title(title: list[str], file: str, arguments: Namespace) -> None:
    known = Lookalikes(_core_names(arguments))
    if any(known.match(line) is not None for line in title):
        raise UnlearningError(f"{some(title)} in {file} looks like a title, but is in the core. Add a header line.")
    print(f"Skipped as the title of {file}: {some(title)}")
