"""Saved configs and audits: files of the library's that may name people, and lose a name when it is erased."""

import html
import json
import re
from collections.abc import Callable
from pathlib import Path

from torch_unlearn.core.ids import Id
from torch_unlearn.core.subjects import ERASED, erased_key
from torch_unlearn.errors import UnlearningError
from torch_unlearn.files import disk
from torch_unlearn.files.record import RunRecord
from torch_unlearn.ledger import index
from torch_unlearn.ledger.ledger import Ledger

CONFIG_TITLE = "# Saved by torch_unlearn, which removes erased names from it.\n"
_SIGNS = (CONFIG_TITLE, '"generator": "torch_unlearn"', '<meta name="generator" content="torch_unlearn">')
# An audit of format 1 has no such sign.
_OLDER_SIGNS = ('"weights_sha256": ', "<title>Unlearning audit of ")

# Given "id", "subject" or "class" and a name, says whether that name is erased.
IsErased = Callable[[str, Id], bool]


def _own_text(path: Path) -> str | None:
    text = path.read_text(encoding="utf-8", errors="replace") if path.is_file() else ""
    return text if any(sign in text for sign in (*_SIGNS, *_OLDER_SIGNS)) else None


def refuse_foreign(path: Path) -> None:
    if path.exists() and _own_text(path) is None:
        raise UnlearningError(
            f"{path} was not written by torch_unlearn, and would be lost. Move it, or write elsewhere."
        )


def write_document(ledger: Ledger, path: Path, text: str, record: RunRecord, has_names: bool) -> None:
    """Write a config or a part of an audit, and track it if it has names."""
    refuse_foreign(path)
    with ledger.lock():
        if has_names:
            index.track(ledger, index.File(path, "", record.run, record.generation, "", index.DOCUMENT))
        write_text(path, text)


def write_text(path: Path, text: str) -> None:
    # A class name from a file name that is not valid UTF-8 holds surrogates.
    disk.write(path, text.encode(errors="backslashreplace"))


def without_erased(path: Path, is_erased: IsErased) -> str | None:
    """The text of a document without its erased names, or None if it has none."""
    if (text := _own_text(path)) is None:
        return None
    redacted = {".yaml": _redact_config, ".json": _redact_report}.get(path.suffix, _redact_page)(text, is_erased)
    return None if redacted == text else redacted


def _redact_page(text: str, is_erased: IsErased) -> str:
    def replace(name: re.Match[str]) -> str:
        return ERASED if is_erased("class", html.unescape(name[0])) else name[0]

    return re.sub(r'(?<=<span class="name">)[^<]*', replace, text)


def _redact_report(text: str, is_erased: IsErased) -> str:
    report = json.loads(text)
    erased = [entry for entry in report["classes"] if entry["name"] and is_erased("class", entry["name"])]
    for entry in erased:
        entry["name"] = None
    return json.dumps(report, indent=1) if erased else text


def _redact_config(text: str, is_erased: IsErased) -> str:
    import yaml

    config = yaml.safe_load(text)
    data = config["data"]
    before = dict(data)
    for split in ("", "val_", "test_"):
        ids, subjects = data.get(f"{split}ids"), data.get(f"{split}subjects")
        renamed = {}
        if isinstance(subjects, list):
            data[f"{split}subjects"] = [ERASED if is_erased("subject", name) else name for name in subjects]
        if isinstance(ids, list):
            renamed = {str(id_): f"{ERASED} {split}{n}" for n, id_ in enumerate(ids) if is_erased("id", id_)}
            data[f"{split}ids"] = [renamed.get(str(id_), id_) for id_ in ids]
        if isinstance(subjects, dict):
            gone = {id_ for id_, name in subjects.items() if is_erased("subject", name) or is_erased("id", id_)}
            # Without a list of ids, these are the dataset's own paths, and must still be found.
            data[f"{split}subjects"] = {
                renamed.get(str(id_)) or (erased_key(id_) if id_ in gone else id_): ERASED if id_ in gone else name
                for id_, name in subjects.items()
            }
    if data.get("classes"):
        data["classes"] = [None if name and is_erased("class", name) else name for name in data["classes"]]
    return text if data == before else CONFIG_TITLE + yaml.safe_dump(config, sort_keys=False, allow_unicode=True)
