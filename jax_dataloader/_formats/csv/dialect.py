"""How one file writes its rows: where they end, and what their cells are.

pyarrow's parser takes any quote, so that a stray one joins rows. Here a quote that starts a cell
must be closed at the end of a cell. A quote within an unquoted cell, as in `6" nails`, is text.
"""

from __future__ import annotations

import re
import sys
from collections.abc import Mapping
from functools import cache
from importlib import import_module
from typing import TYPE_CHECKING, Any, NamedTuple, cast

from jax_dataloader._formats.text import count_lines, last_line_end

if TYPE_CHECKING:
    import pyarrow as pa


_WORTH_COMPILING = 24 << 10  # bytes; Arrow compiles a pattern anew for each call


class BadQuote(ValueError):
    "A quote that isn't well formed."


class OddRow(ValueError):
    "Its arguments are the row's number from 0, and how many cells it has."


class _Patterns(NamedTuple):
    all_rows: re.Pattern[bytes]  # as many whole rows as there are
    each_row: re.Pattern[bytes]  # a row; or the rest, with an empty group, at a bad quote
    broken_row: re.Pattern[bytes]  # one that no further bytes can mend
    quoted_cell: re.Pattern[bytes]
    escape: re.Pattern[bytes]  # with the character that it protects, if any


@cache
def _patterns(delimiter: str, quote: str, escape: str, spaced: bool) -> _Patterns:
    d, q, e = map(re.escape, (delimiter, quote, escape))
    protected = f"{q}{e}" if quote else rf'"{d}{e}\r\n'
    escaped = f"{e}[{protected}]?+" if escape else "(?!)"
    before = " *+" if spaced else ""
    after = "" if delimiter == " " else " *+"
    opening = f"{before}{q}" if quote else "(?!)"
    quoted = f"{q}(?:[^{q}{e}]++|{q}{q}|{escaped})*+{q}" if quote else "(?!)"
    bare = rf"(?:[^{d}{e}\r\n]++|{escaped})*+" if escape else rf"[^{d}\r\n]*+"
    cell = f"(?:{before}{quoted}{after}|(?!{opening}){bare})"
    row = rf"(?:[^{q}{e}\r\n]*+|{cell}(?:{d}{cell})*+)(?:\r?\n|\r(?=[^\n]))"
    sources = (
        f"(?:{row})*+",
        f"({row})|.+",
        rf"(?:{cell}{d})*+{before}{quoted}{after}[^{d}\r\n]",
        rf"(?<![^{d}\r\n]){before}({quoted})(?={after}[{d}\r\n])",
        escaped,
    )
    return _Patterns(*(re.compile(source.encode(), re.DOTALL) for source in sources))


class Dialect(NamedTuple):
    delimiter: str
    quote: str | None  # empty for none; `None` in TSV until a quote is met
    escape: str = ""
    spaced: bool = False  # a space follows each delimiter, and belongs to no value

    @property
    def _patterns(self) -> _Patterns:
        return _patterns(self.delimiter, self.quote or "", self.escape, self.spaced)

    def is_unquoted(self, data: bytes) -> bool:
        return not any(mark and mark.encode() in data for mark in (self.quote, self.escape))

    def _rows_are_lines(self, data: bytes, end: int) -> bool:
        "Whether all quotes before `end` are known to close in their line. Arrow's patterns are quicker."
        import pyarrow as pa

        if self.is_unquoted(data):
            return True
        if self.escape or self.spaced or end < _WORTH_COMPILING:
            return False
        d, q = (f"\\x{ord(mark):02x}" for mark in (self.delimiter, self.quote or '"'))
        cell = rf"(?:{q}(?:[^{q}\r\n]|{q}{q})*{q}|[^{q}{d}\r\n][^{d}\r\n]*|)"
        match = import_module("pyarrow.compute").match_substring_regex
        return bool(match(pa.scalar(data[:end]), rf"^(?:{cell}[{d}\r\n])*$").as_py())

    def last_row_end(self, data: bytes) -> int:
        "A line break inside quotes ends no row. A broken row ends at once, so that `rows` refuses it."
        if self._rows_are_lines(data, end := last_line_end(data)):
            return end
        end = cast("re.Match[bytes]", self._patterns.all_rows.match(data)).end()
        return len(data) if not end and self._patterns.broken_row.match(data) else end

    def rows(self, block: bytes, line: int) -> list[bytes]:
        "With their line ends, and the blank ones too. The block's first line has that number."
        if not block.endswith(b"\n"):
            block += b"\n"
        if self._rows_are_lines(block, len(block)):
            return block.splitlines(True)
        rows: list[bytes] = self._patterns.each_row.findall(block)
        if rows[-1]:
            return rows
        good = b"".join(rows)
        is_broken = self._patterns.broken_row.match(block, len(good))
        fault = "is closed in the middle of a cell" if is_broken else "is never closed"
        raise BadQuote(
            f"a quote in the row on line {line + count_lines(good)} {fault}. Mend it."
            f"{self.quote_advice(block[len(good) :])}"
        )

    def quote_advice(self, data: bytes) -> str:
        if not self.quote or self.quote.encode() not in data:
            return ""
        advice = " If quotes are just text here, pass csv={'quote': None}."
        if not self.escape and f"\\{self.quote}".encode() in data:
            return " If a backslash protects a quote, pass csv={'escape': '\\\\'}." + advice
        return advice

    def quoted_cells(self, data: bytes) -> list[bytes]:
        "With their quotes."
        return self._patterns.quoted_cell.findall(data)

    def for_parser(self, data: bytes) -> bytes:
        "Parsers see no quote after a space, and would drop the backslash of `C:\\data`."
        if self.spaced and self.quote and self.quote.encode() in data:
            data = self._patterns.quoted_cell.sub(rb"\1", data)
        if self.escape:
            data = self._patterns.escape.sub(lambda found: (found[0] * 2)[:2], data)
        return data

    def parse(
        self, data: bytes, width: int, types: Mapping[str, pa.DataType], **conversion: Any
    ) -> pa.RecordBatch:
        "Of one row or more, none of them blank. The columns are named by their places."
        arrow = import_module("pyarrow.csv")
        odd = []

        def note(row: Any) -> str:
            odd.append(OddRow(row.number - 1, row.actual_columns))
            return "error"

        data = self.for_parser(data)
        places = list(map(str, range(width)))
        try:
            table = arrow.read_csv(
                sys.modules["pyarrow"].BufferReader(data),
                arrow.ReadOptions(use_threads=False, block_size=len(data) + 1, column_names=places),
                arrow.ParseOptions(
                    delimiter=self.delimiter,
                    quote_char=self.quote or False,
                    escape_char=self.escape or False,
                    newlines_in_values=True,
                    ignore_empty_lines=False,
                    invalid_row_handler=note,
                ),
                arrow.ConvertOptions(column_types=types, include_columns=list(types), **conversion),
            )
        except ValueError:
            if odd:
                raise odd[0] from None
            raise
        (batch,) = table.combine_chunks().to_batches()
        return _without_leading_spaces(batch) if self.spaced else batch


def _without_leading_spaces(batch: pa.RecordBatch) -> pa.RecordBatch:
    trim = import_module("pyarrow.compute").utf8_ltrim
    columns = [trim(each, " ") if each.type == "string" else each for each in batch.columns]
    return batch.from_arrays(columns, schema=batch.schema)
