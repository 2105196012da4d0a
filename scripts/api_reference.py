"""Write docs/api.md from the docstrings of the public names: python -m scripts.api_reference"""

import inspect
import re
import textwrap
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch_unlearn

PAGE = Path(__file__).parents[1] / "docs" / "api.md"
INTRODUCTION = """Import these names from `torch_unlearn`.
`python -m scripts.api_reference` writes this page from their docstrings."""
# Each group takes the names whose module starts with one of these.
GROUPS = {
    "Training": ("lightning",),
    "Checkpoints, audits and plans": ("checkpoint", "audit", "planning"),
    "Data and encoders": ("data",),
    "Samplers": ("core.samplers", "core.pool"),
    "The classifier and its heads": ("core.classifier", "core.heads"),
    "Receipts and errors": ("core.receipt", "errors"),
}
SECTION = re.compile(r"^(Args|Attributes|Returns|Raises|Example):\n((?:(?:    .*)?(?:\n|\Z))+)", re.MULTILINE)
# The members that are for users. The others are called by Lightning or by the library.
MEMBERS = {
    "UnlearningDataModule": (
        *("from_datamodule", "unlearn", "extend", "reselect", "readmit"),
        *("queried_ids", "queried_indices", "queried_subjects", "class_counts", "train_dataset"),
    ),
    "LinearProbe": ("forward", "predict_proba", "classes"),
    "CoreSetClassifier": (
        *("fit", "unlearn", "extend", "forward", "predict_proba", "serving_state"),
        *("queried_ids", "queried_subjects"),
    ),
    "Budgeted": ("choose",),
    "Pool": ("features", "shuffled"),
    "Sampler": ("resolve", "select"),
    "Oracle": ("fit",),
    "Receipt": ("outcomes",),
}
# Classes that a user receives or implements, and does not call.
NOT_CALLED = {"Oracle", "PendingError", "Pool", "Receipt", "Sampler", "UnlearningError"}


def section(match: re.Match[str]) -> str:
    """One section of a docstring, as Markdown."""
    title, body = match[1], textwrap.dedent(match[2]).strip()
    if title == "Example":
        return f"```pycon\n{body.replace('  # doctest: +SKIP', '')}\n```\n\n"
    if title == "Returns":
        return f"**Returns**\n\n{body}\n\n"
    items = re.sub(r"^(\w+): ", r"- `\1`: ", re.sub(r"\n +", " ", body), flags=re.MULTILINE)
    return f"**{title}**\n\n{items}\n\n"


def signature(name: str, function: Callable[..., Any]) -> str:
    """The call, with its defaults and without its types."""
    parameters = inspect.signature(function).parameters.values()
    bare = [parameter.replace(annotation=parameter.empty) for parameter in parameters if parameter.name != "self"]
    return textwrap.fill(f"{name}{inspect.Signature(bare)}", 116, subsequent_indent="    ", break_long_words=False)


def entry(level: int, name: str, value: Any) -> str:
    parts = [f"{'#' * level} `{name}`"]
    if callable(value) and name not in NOT_CALLED:
        parts.append(f"```text\n{signature(name.rpartition('.')[2], value)}\n```")
    return "\n\n".join([*parts, SECTION.sub(section, inspect.cleandoc(value.__doc__)).strip()])


def group_of(name: str) -> str:
    module = getattr(torch_unlearn, name).__module__.removeprefix("torch_unlearn.")
    (title,) = (title for title, modules in GROUPS.items() if module.startswith(modules))
    return title


def render() -> str:
    contents, parts = ["| topic | names |", "| --- | --- |"], []
    for title in GROUPS:
        names = [name for name in torch_unlearn.__all__ if group_of(name) == title]
        contents.append(f"| {title} | {', '.join(f'[`{name}`](#{name.lower()})' for name in names)} |")
        parts.append(f"## {title}")
        for name in names:
            value = getattr(torch_unlearn, name)
            parts.append(entry(3, name, value))
            parts += [entry(4, f"{name}.{member}", getattr(value, member)) for member in MEMBERS.get(name, ())]
    return "\n\n".join(["# API reference", INTRODUCTION, "\n".join(contents), *parts]) + "\n"


if __name__ == "__main__":
    PAGE.write_text(render(), encoding="utf-8")
