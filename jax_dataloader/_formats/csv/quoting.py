"""Whether the quotes of a TSV file enclose its cells, as pandas writes them, or are just text."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass

from jax_dataloader._formats.csv.dialect import BadQuote, Dialect
from jax_dataloader._formats.text import LongRow, whole_rows

_ENOUGH = 16 << 20  # bytes of cells that need their quotes; a bad quote after them is an error
_NEEDS_QUOTES = re.compile(rb'""|[\t\r\n]|\\"(?=.)')


@dataclass
class _Quotes:
    "What a file's quotes are like, given that all are well formed."

    needed: bool = False  # a cell holds a quote, a tab or a line break, or is empty
    join_lines: bool = False
    lines_fit: bool = True  # all lines have equally many tabs
    in_every_row: bool = True
    rows: int = 0


def _survey(pieces: Iterator[bytes], dialect: Dialect, limit: int) -> _Quotes | None:
    "`None` if a quote isn't well formed."
    found = _Quotes()
    tabs: set[int] = set()
    size = 0
    try:
        for block in whole_rows(pieces, limit, dialect.last_row_end):
            rows = [row for row in dialect.rows(block, 1) if row.strip()]
            cells = dialect.quoted_cells(block + b"\n")
            if sum(cell.count(b'"') for cell in cells) < block.count(b'"'):
                return None
            lines = [line for line in block.splitlines() if line.strip()]
            tabs.update(line.count(b"\t") for line in lines)
            found.needed |= any(map(_NEEDS_QUOTES.search, cells))
            found.join_lines |= len(lines) > len(rows)
            found.lines_fit = len(tabs) == 1
            found.in_every_row &= all(b'"' in row for row in rows)
            found.rows += len(rows)
            size += len(block)
            if found.needed and size > _ENOUGH:
                break
    except (BadQuote, LongRow):
        return None
    return found


def find_quote(read: Callable[[], Iterator[bytes]], dialect: Dialect, limit: int) -> str:
    "The quote, or nothing. `read` gives the bytes of the file's rows."
    quoted = dialect._replace(quote='"')
    found = _survey(read(), quoted, limit)
    if found is None:
        if _survey(read(), quoted._replace(escape="\\"), limit):
            raise _ambiguous("a backslash stands before quotes in its cells", "'escape': '\\\\'")
        return ""
    if found.join_lines and found.lines_fit:
        raise _ambiguous("its quotes span lines that could be rows", "'quote': '\"'")
    if found.in_every_row and found.rows > 1 and not found.needed:
        raise _ambiguous("each of its rows has a cell in quotes", "'quote': '\"'")
    return '"' if found.needed else ""


def _ambiguous(cause: str, option: str) -> ValueError:
    return ValueError(
        f"{cause}. If quotes enclose the cells, pass csv={{{option}}}; if they are just text, "
        "csv={'quote': None}."
    )
