"""HTML that is escaped by default: a plain string is always text, and only `Html` is markup."""

from collections.abc import Iterable, Sequence
from html import escape


class Html(str):
    """Markup that the audit wrote itself. Joining or formatting it gives a plain string again."""


def join(*children: str) -> Html:
    return Html("".join(child if isinstance(child, Html) else escape(child) for child in children))


def tag(name: str, *children: str, kind: str = "") -> Html:
    """An element, with `kind` as its CSS class."""
    opening = f'{name} class="{escape(kind)}"' if kind else name
    return Html(f"<{opening}>{join(*children)}</{name}>")


def table(header: Sequence[str], rows: Iterable[Sequence[str]], kind: str = "") -> Html:
    head = tag("thead", tag("tr", *(tag("th", cell) for cell in header)))
    body = tag("tbody", *(tag("tr", *(tag("td", cell) for cell in row)) for row in rows))
    return tag("div", tag("table", head, body, kind=kind), kind="wide")
