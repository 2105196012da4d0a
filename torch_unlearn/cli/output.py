"""What a command prints: its result on standard output, and all else on standard error."""

import dataclasses
import io
import json
import sys
from contextlib import AbstractContextManager, redirect_stdout
from dataclasses import dataclass
from typing import Any

DONE, DIFFERENT, REFUSED, PENDING, FAILED = 0, 1, 2, 3, 4


@dataclass(frozen=True)
class Outcome:
    text: str
    value: Any
    code: int = 0
    is_data: bool = False

    def show(self, as_json: bool) -> int:
        if as_json:
            print(json.dumps(self.value, indent=2, default=plain))
        elif self.is_data:
            # A list of ids is read back as UTF-8, whatever the terminal's encoding is.
            if isinstance(sys.stdout, io.TextIOWrapper):
                sys.stdout.reconfigure(encoding="utf-8", errors="surrogateescape")
            print(self.text, end="\n" * bool(self.text))
        elif self.text:
            print(self.text.encode(encoding := sys.stdout.encoding or "utf-8", "backslashreplace").decode(encoding))
        return self.code


def plain(value: Any) -> Any:
    """A dataclass as its fields and properties."""
    properties = [name for name, member in vars(type(value)).items() if isinstance(member, property)]
    return {name: getattr(value, name) for name in (*(field.name for field in dataclasses.fields(value)), *properties)}


def aside() -> AbstractContextManager[Any]:
    """Send progress bars and the user's own prints to standard error."""
    return redirect_stdout(sys.stderr)
