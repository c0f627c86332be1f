"""One file's rows, in blocks. Every reading of a file goes through here, and so meets the same checks."""

from __future__ import annotations

import codecs
from collections.abc import Iterable, Iterator
from dataclasses import replace
from functools import cached_property
from itertools import repeat
from typing import TYPE_CHECKING, Any

from jax_dataloader._formats.csv.dialect import Dialect, OddRow
from jax_dataloader._formats.csv.header import LINES_LOOKED_AT, read_header
from jax_dataloader._formats.csv.options import CsvOptions
from jax_dataloader._formats.csv.quoting import find_quote
from jax_dataloader._formats.format import Entry
from jax_dataloader._formats.text import (
    LongRow,
    as_text,
    chunk_range,
    count_lines,
    read_bytes,
    whole_rows,
)
from jax_dataloader._storage.storage import File

if TYPE_CHECKING:
    import pyarrow as pa

BLOCK = 1 << 20  # bytes that are read at a time
_HEAD = 64 << 10
_ENCODING_HINT = (
    "Save the file as UTF-8, or pass its encoding, as in csv={'encoding': 'utf-16'} or 'cp1252'."
)


class Block:
    "Whole rows. A row is blank, and doesn't count, if it has only spaces and delimiters."

    def __init__(self, text: Text, data: bytes, line: int, size: int, has_blanks: bool) -> None:
        self.text = text
        self.data = data
        self.line = line  # the number of its first line
        self.size = size
        self.has_blanks = has_blanks

    @classmethod
    def join(cls, blocks: list[Block]) -> Block:
        data = b"".join(block.data for block in blocks)
        size = sum(block.size for block in blocks)
        has_blanks = any(block.has_blanks for block in blocks)
        return cls(blocks[0].text, data, blocks[0].line, size, has_blanks)

    @cached_property
    def rows(self) -> list[bytes]:
        "With the blank ones."
        return self.text.dialect.rows(self.data, self.line)

    def _filled(self) -> list[int]:
        return self.text.filled(self.rows)

    def line_of(self, row: int) -> int:
        return self.line + count_lines(b"".join(self.rows[: self._filled()[row]]))

    def parse(self, types: dict[str, pa.DataType], **conversion: Any) -> pa.RecordBatch:
        "The columns at some places."
        data = b"".join(self.rows[i] for i in self._filled()) if self.has_blanks else self.data
        names = self.text.names
        try:
            return self.text.dialect.parse(data, len(names), types, **conversion)
        except OddRow as error:
            row, width = error.args
            raise ValueError(
                f"line {self.line_of(row)} has {width} fields, but there are {len(names)} names: "
                f"{names[:5]}. Mend it, or pass csv= the right 'delimiter', 'skip_rows' for lines "
                "above the header, or 'names' for all fields with 'header': True."
                f"{self.text.dialect.quote_advice(self.rows[self._filled()[row]])}"
            ) from None

    def strings(self) -> list[pa.Array]:
        "All its columns, as text."
        import pyarrow as pa

        as_text(self.data, self.line, _ENCODING_HINT)
        types = dict.fromkeys(map(str, range(len(self.text.names))), pa.string())
        columns: list[pa.Array] = self.parse(types, check_utf8=False).columns
        return columns


def joined(blocks: Iterable[Block], nbytes: int) -> Iterator[Block]:
    "Blocks of about that many bytes. None is without rows."
    held = []
    size = 0
    for block in blocks:
        held.append(block)
        size += len(block.data)
        if size >= nbytes:
            if any(each.size for each in held):
                yield Block.join(held)
            held = []
            size = 0
    if any(each.size for each in held):
        yield Block.join(held)


class Text:
    "A file, with its dialect and its names."

    def __init__(
        self, file: File, options: CsvOptions, limit: int, known: Entry | None = None
    ) -> None:
        self.file = file
        self.options = options
        self.limit = limit
        self.seekable = not file.compression and options.encoding == "utf-8"
        if known:
            self.dialect = Dialect(*known["dialect"])
            self.names: list[str] = known["names"]
            self.first_byte, self.first_line = known["first"]
            return
        head = self._head()
        self._read_header(head, options)
        if self.dialect.quote is None and b'"' in head[self.first_byte :]:
            self._settle_quote()
            self._read_header(head, replace(options, quote=self.dialect.quote or False))

    @property
    def blank(self) -> bytes:
        return f" \t\r\n{self.dialect.delimiter}".encode()

    @property
    def row_of_gaps(self) -> bytes:
        return self.dialect.delimiter.encode() * (len(self.names) - 1)

    def filled(self, rows: list[bytes]) -> list[int]:
        "The places of those that count."
        blank = self.blank
        kept = self.row_of_gaps if self.options.blank_rows == "keep" else None
        return [i for i, row in enumerate(rows) if row.strip(blank) or row.rstrip(b"\r\n") == kept]

    def _check_gaps(self, rows: list[bytes], line: int, earlier: int | None) -> int | None:
        "Refuse a line of gaps that a row follows; gives the number of one that none has yet."
        of_gaps = self.row_of_gaps
        if not of_gaps and b"\r\n" in rows and any(row.endswith(b"\r") for row in rows):
            return None  # csv.writer on Windows may end each line with \r\r\n
        for row in rows:
            if earlier and row.strip(self.blank):
                raise ValueError(
                    f"line {earlier} has no values. If it is a row of gaps, as pandas and polars "
                    "write one, pass csv={'blank_rows': 'keep'}; if it is a spreadsheet's empty "
                    "line, csv={'blank_rows': 'skip'}."
                )
            if row.rstrip(b"\r\n") == of_gaps and not earlier:
                earlier = line
            line += count_lines(row)
        return earlier

    def layout(self) -> Entry:
        "What need not be found again."
        first = self.first_byte, self.first_line
        return {"dialect": self.dialect, "names": self.names, "first": first}

    def _head(self) -> bytes:
        blocks = []
        lines = 0
        for block in whole_rows(self._bytes(0, None, _HEAD), self.limit):
            blocks.append(block)
            lines += count_lines(block)
            if lines > self.options.skip_rows + LINES_LOOKED_AT:
                break
            if lines > self.options.skip_rows + 2 and len(block) > BLOCK:
                break
        return b"".join(blocks)

    def _read_header(self, head: bytes, options: CsvOptions) -> None:
        bom = len(codecs.BOM_UTF8) if head.startswith(codecs.BOM_UTF8) else 0
        text = as_text(head[bom:], 1, _ENCODING_HINT)
        self.dialect, self.names, lines = read_header(text, options, self.file.suffix == "tsv")
        self.first_byte = bom + sum(map(len, head[bom:].splitlines(True)[:lines]))
        self.first_line = lines + 1

    def _bytes(self, start: int, stop: int | None, size: int) -> Iterator[bytes]:
        pieces = read_bytes(self.file, start, stop, size)
        if self.options.encoding == "utf-8":
            return pieces
        return map(str.encode, codecs.iterdecode(pieces, self.options.encoding))

    def _after_header(self, start: int, stop: int | None, size: int) -> Iterator[bytes]:
        if not self.seekable:
            return _without_first(self._bytes(0, None, size), self.first_byte)
        return self._bytes(max(start, self.first_byte), stop and max(stop, self.first_byte), size)

    def _settle_quote(self) -> None:
        quote = find_quote(lambda: self._after_header(0, None, BLOCK), self.dialect, self.limit)
        self.dialect = self.dialect._replace(quote=quote)

    def _last_row_end(self, data: bytes) -> int:
        return self.dialect.last_row_end(data)

    def _watching_quotes(self, pieces: Iterator[bytes]) -> Iterator[bytes]:
        "The rows before the first quote are the same in either reading of TSV."
        for piece in pieces:
            if self.dialect.quote is None and b'"' in piece:
                self._settle_quote()
            yield piece

    def blocks(self, start: int, stop: int | None, line: int, size: int) -> Iterator[Block]:
        "From the `start` 0, the header is passed over."
        line = line if start else self.first_line
        gaps_line = None
        pieces = self._watching_quotes(self._after_header(start, stop, size))
        for data in whole_rows(pieces, self.limit, self._last_row_end):
            rows = self.dialect.rows(data, line)
            if len(data) > self.limit and len(max(rows, key=len).rstrip(b"\r\n")) > self.limit:
                raise LongRow.over(self.limit)
            blanks = list(map(bytes.strip, rows, repeat(self.blank))).count(b"")
            if self.options.blank_rows is None and (blanks or gaps_line):
                gaps_line = self._check_gaps(rows, line, gaps_line)
            if blanks:
                blanks = len(rows) - len(self.filled(rows))
            yield Block(self, data, line, len(rows) - blanks, has_blanks=blanks > 0)
            line += len(rows) if self.dialect.is_unquoted(data) else count_lines(data)

    def chunk(self, entry: Entry, number: int) -> Iterator[Block]:
        "Where counting found a row on each line, the rows need not be found again."
        start, stop, line = chunk_range(self.file, entry, number)
        size = entry["counts"][number]
        if stop is None or entry["starts"][number + 1][1] - line != size:
            return self.blocks(start, stop, line, BLOCK)
        return iter([Block(self, self.file.read(start, stop), line, size, has_blanks=False)])


def _without_first(pieces: Iterator[bytes], count: int) -> Iterator[bytes]:
    for piece in pieces:
        if count < len(piece):
            yield piece[count:]
        count = max(0, count - len(piece))
