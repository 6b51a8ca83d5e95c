"""HTML in which all text is escaped, unless it was itself built here."""

import html
from collections.abc import Iterable
from typing import TypeAlias


class Markup(str):
    """Text that is HTML already."""


Content: TypeAlias = "str | Iterable[Content] | None"


def tag(name: str, /, *children: Content, **attributes: object) -> Markup:
    """An element. `class_="a"` gives `class="a"`, and `text_anchor` gives `text-anchor`."""
    pairs = "".join(
        f' {key.rstrip("_").replace("_", "-")}="{html.escape(_plain(value))}"'
        for key, value in attributes.items()
    )
    return Markup(f"<{name}{pairs}>{_joined(children)}</{name}>")


def table(headings: Iterable[str], rows: Iterable[Iterable[Content]], kind: str = "") -> Markup:
    """A table that scrolls sideways on a narrow screen."""
    head = tag("thead", tag("tr", (tag("th", each, scope="col") for each in headings)))
    body = tag("tbody", (tag("tr", (tag("td", cell) for cell in row)) for row in rows))
    return tag("div", tag("table", head, body, class_=kind), class_="scroll")


def _joined(content: Content) -> str:
    if isinstance(content, str):
        return content if isinstance(content, Markup) else html.escape(content)
    return "".join(map(_joined, content or ()))


def _plain(value: object) -> str:
    return f"{value:.1f}" if isinstance(value, float) else str(value)
