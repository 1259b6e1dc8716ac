"""Shows a result as text and as HTML. A name from a model stays text in both."""

import html
import io
import json
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import rich.box
import rich.console
import rich.table
import rich.text

from ..errors import printable


class Table(NamedTuple):
    header: Sequence[str]
    rows: Sequence[Sequence[str]]


Block = str | Table  # a paragraph or a table


class Displayed:
    """Prints as text, shows as HTML in a notebook, and converts to JSON."""

    def _blocks(self) -> list[Block]:
        raise NotImplementedError

    def _data(self) -> dict[str, Any]:
        return vars(self)

    def to_json(self) -> str:
        """All of it as strict JSON, in which an infinite number is null."""
        return json.dumps(_strict(self._data()), indent=1)

    def __repr__(self) -> str:
        return "\n".join(map(_as_text, self._blocks()))

    def _repr_html_(self) -> str:
        return "\n".join(map(as_html, self._blocks()))


def _strict(item: Any) -> Any:
    if hasattr(item, "_asdict"):
        item = item._asdict()
    if isinstance(item, dict):
        return {key: _strict(part) for key, part in item.items()}
    if isinstance(item, list | tuple):
        return list(map(_strict, item))
    return None if isinstance(item, float) and not math.isfinite(item) else item


def _as_text(block: Block) -> str:
    if isinstance(block, str):
        return printable(block)
    table = rich.table.Table(*block.header, box=rich.box.SIMPLE_HEAD, show_edge=False)
    for row in block.rows:
        table.add_row(*(rich.text.Text(printable(cell)) for cell in row))
    text = io.StringIO()
    console = rich.console.Console(file=text, width=10_000, color_system=None, force_jupyter=False)
    console.print(table)
    return "\n".join(["", *map(str.rstrip, text.getvalue().splitlines()), ""])


def as_html(block: Block) -> str:
    def element(tag: str, text: str) -> str:
        # The class keeps a notebook from typesetting what stands between two dollar signs.
        plain = 'class="tex2jax_ignore mathjax_ignore" style="text-align:left"'
        return f"<{tag} {plain}>{html.escape(printable(text))}</{tag}>"

    if isinstance(block, str):
        return element("p", block)
    lines = [("th", block.header), *(("td", row) for row in block.rows)]
    rows = ("".join(element(tag, cell) for cell in cells) for tag, cells in lines)
    return "<table>\n" + "".join(f"<tr>{row}</tr>\n" for row in rows) + "</table>"
