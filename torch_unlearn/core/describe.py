"""Samplers and heads as plain data, for saved states and records."""

import dataclasses
import json
from typing import Any

# The metadata of a field that is left out while it is None, so that adding it changes no saved state.
OMIT_NONE = {"omit_none": True}


def describe(thing: object) -> dict[str, Any]:
    """The name of a sampler, an oracle or a head and, for a dataclass, its settings, as plain data."""
    fields = list(dataclasses.fields(thing)) if dataclasses.is_dataclass(thing) else []
    fields = [field for field in fields if field.metadata != OMIT_NONE or getattr(thing, field.name) is not None]
    settings = {"name": type(thing).__name__} | {field.name: getattr(thing, field.name) for field in fields}
    plain: dict[str, Any] = json.loads(json.dumps(settings, default=_plain))
    return plain


def _plain(value: Any) -> Any:
    return value.tolist() if hasattr(value, "tolist") else describe(value)
