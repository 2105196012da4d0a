"""The one check of who owns each example."""

from collections.abc import Mapping
from typing import Any

from torch_unlearn.core.ids import Id, aligned, key, keys
from torch_unlearn.errors import UnlearningError, some


def check_subjects(subjects: Any, ids: list[Id]) -> list[Id]:
    """The subject of each of `ids`, from a list in their order or a mapping from them."""
    if isinstance(subjects, Mapping):
        by_key = {key(id_): subject for id_, subject in subjects.items()}
        if missing := [k for k in keys(ids) if k not in by_key]:
            raise UnlearningError(f"`subjects` has no entry for the ids {some(missing)}. Give each an owner.")
        subjects = [by_key[k] for k in keys(ids)]
    return aligned(subjects, len(ids), "subjects")
