"""Samplers and heads as plain data, for saved states and records."""

import dataclasses
import json
from typing import Any


def describe(thing: object) -> dict[str, Any]:
    """The name of a sampler, an oracle or a head and, for a dataclass, its settings, as plain data."""
    fields = dataclasses.fields(thing) if dataclasses.is_dataclass(thing) else ()
    settings = {"name": type(thing).__name__} | {field.name: getattr(thing, field.name) for field in fields}
    plain: dict[str, Any] = json.loads(json.dumps(settings, default=_plain))
    return plain


def _plain(value: Any) -> Any:
    return value.tolist() if hasattr(value, "tolist") else describe(value)
