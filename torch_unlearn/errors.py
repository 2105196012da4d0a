"""The errors of the library. This module imports nothing heavy, so that the command starts quickly."""

import importlib
from collections.abc import Collection
from itertools import islice
from types import ModuleType


class UnlearningError(RuntimeError):
    """A refusal. Nothing was changed, and the message says why and what to do."""


class PendingError(UnlearningError):
    """A request was recorded, and could not be finished. `apply_requests`, or an empty request, finishes it."""


class BusyError(UnlearningError):
    """Another process is retraining the run."""


class StorageError(UnlearningError):
    """A remote file system or a registry cannot be reached, so it is not known what it holds."""


class LostExamplesError(UnlearningError):
    """A network cannot be trained on its core, as some of those examples are gone or have changed."""


def explain(error: BaseException) -> str:
    """An error as a part of another message."""
    text = str(error) if isinstance(error, UnlearningError) else f"{type(error).__name__}: {error}"
    # That was true of the step that failed, and need not be of the request.
    return text.replace("Nothing was changed: ", "To go on, ").replace(" Nothing was changed.", "")


def some(values: Collection[object], limit: int = 5) -> str:
    """The first few values, for a message."""
    shown = ", ".join(repr(value) for value in islice(values, limit))
    return shown if len(values) <= limit else f"{shown} and {len(values) - limit:,} more"


def require(module: str, extra: str) -> ModuleType:
    """Import a module that comes with one of the package's extras."""
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise UnlearningError(
            f"This needs {module.partition('.')[0]}, which is not installed. "
            f"In the torch_unlearn checkout, run: pip install '.[{extra}]'"
        ) from error
