"""Counting reads a file as text, and takes a census of each column. Scanning converts as it parses."""

from __future__ import annotations

import codecs
import re
from bisect import bisect_left
from collections.abc import Iterator
from contextlib import suppress
from importlib import import_module
from itertools import islice
from typing import TYPE_CHECKING

import numpy as np

from jax_dataloader._base.failures import Misuse
from jax_dataloader._formats.csv.columns import (
    FALSE,
    MISSING,
    TRUE,
    Census,
    arrow_type,
    as_values,
    kinds_of,
    trimmed,
    type_of,
)
from jax_dataloader._formats.csv.dialect import ENCODING_HINT, CsvOptions, Dialect, read_header
from jax_dataloader._formats.format import ROW_BYTES, Entry
from jax_dataloader._formats.tables import Tables
from jax_dataloader._formats.text import (
    after_skipping,
    as_text,
    chunk_bytes,
    chunk_range,
    count_lines,
    lines_of,
    read_bytes,
    whole_rows,
)
from jax_dataloader._sources.base import Source
from jax_dataloader._storage.storage import File

if TYPE_CHECKING:
    import pyarrow as pa

_HEAD = 1 << 20  # bytes in which the header must lie
_SAMPLE = 256 << 10  # bytes from which the types of data that isn't counted are judged


class _Text:
    "One file's rows, in blocks."

    def __init__(
        self, file: File, options: CsvOptions, limit: int, known: Entry | None = None
    ) -> None:
        self.file = file
        self.options = options
        self.limit = limit
        self.seekable = not file.compression and options.encoding == "utf-8"
        if known:
            self.dialect = Dialect(*known["dialect"])
            self.first_byte, self.first_line = known["first"]
            return
        head = next(whole_rows(self._bytes(0, None, 64 << 10), _HEAD), b"")
        text = as_text(head, 1, ENCODING_HINT)
        self.dialect, before = read_header(
            text.removeprefix("\ufeff"), options, file.suffix == "tsv"
        )
        bom = len(codecs.BOM_UTF8) if text.startswith("\ufeff") else 0
        self.first_byte = bom + sum(map(len, head[bom:].splitlines(True)[:before]))
        self.first_line = before + 1

    def _bytes(self, start: int, stop: int | None, size: int) -> Iterator[bytes]:
        pieces = read_bytes(self.file, start, stop, size)
        if self.options.encoding == "utf-8":
            return pieces
        return map(str.encode, codecs.iterdecode(pieces, self.options.encoding))

    def blocks(
        self, start: int, stop: int | None, line: int, size: int
    ) -> Iterator[tuple[bytes, int]]:
        "Each with the number of its first line. From the `start` 0, the header is passed over."
        if self.seekable:
            pieces = self._bytes(
                max(start, self.first_byte), stop and max(stop, self.first_byte), size
            )
        else:
            pieces = _without_first(self._bytes(0, None, size), self.first_byte)
        line = line if start else self.first_line
        for block in whole_rows(pieces, self.limit, self.dialect.last_row_end):
            self._check_closed(block, line, stop)
            yield block, line
            line += block.count(b"\n") or block.count(b"\r")

    def _check_closed(self, block: bytes, line: int, stop: int | None) -> None:
        end = self.dialect.last_row_end(block + b"\n")
        if end < len(block):
            raise ValueError(
                f"a quote in the row on line {line + count_lines(block[:end])} is never closed. If "
                "quotes are just text here, pass csv={'quote': None}. With count=False, no value may "
                "span lines."
            )

    def as_strings(self, block: bytes, line: int) -> pa.Table:
        "All its columns, without the blank rows."
        import pyarrow as pa

        text = as_text(block, line, ENCODING_HINT)
        width = len(self.dialect.names)
        try:
            table = self.dialect.parse(block + b"\n", {str(i): pa.string() for i in range(width)})
        except pa.ArrowInvalid as error:
            odd = next((row for row in self.dialect.records(text) if len(row[1]) != width), None)
            if odd is None:
                raise
            raise ValueError(
                f"line {line + odd[0]} has {len(odd[1])} fields, but the header has {width}: "
                f"{self.dialect.names[:5]}. Mend it, or pass csv= the right 'delimiter' or 'quote', or "
                "'skip_rows' for lines above the header."
            ) from error
        filled = np.zeros(len(table), bool)
        for column in table.columns:
            if not filled.all():
                filled |= (
                    import_module("pyarrow.compute").not_equal(trimmed(column), "").to_numpy(False)
                )
        return table if filled.all() else table.filter(filled)

    def line_of(self, block: bytes, line: int, row: int) -> int:
        found = next(islice(self.dialect.records(block.decode()), row, None), None)
        return line + (found[0] if found else 0)


def _without_first(pieces: Iterator[bytes], count: int) -> Iterator[bytes]:
    for piece in pieces:
        if count < len(piece):
            yield piece[count:]
        count = max(0, count - len(piece))


def _column_names(header: list[str]) -> list[str]:
    return [name or f"column_{place}" for place, name in enumerate(header)]


class Csv(Tables):
    "An entry has the file's `dialect`, where its rows and its chunks start, and each column's `census`."

    suffixes = ("csv", "tsv")
    compressible = reads_to_count = last_resort = True
    options = ("columns", "csv", "max_row_bytes")

    def __init__(
        self, columns: list[str] | None = None, csv: object = None, max_row_bytes: int = ROW_BYTES
    ) -> None:
        super().__init__(columns)
        self.csv = CsvOptions.checked({} if csv is None else csv)
        self.limit = max_row_bytes
        self.identity = f"{self.csv}, rows up to {max_row_bytes} bytes"
        self.kinds: dict[str, str] = {}  # of the columns

    def is_text(self, file: File) -> bool:
        return not file.compression and self.csv.encoding == "utf-8"

    def _add_to_census(self, censuses: list[Census], text: _Text, block: bytes, line: int) -> int:
        table = text.as_strings(block, line)
        repeats_header = np.full(len(table), len(censuses) > 1)
        for census, name, column in zip(censuses, text.dialect.names, table.columns):
            column = column.combine_chunks()
            kinds = kinds_of(column, self.csv.decimal)
            for kind, places in kinds.items():
                if kind not in census:
                    odd = kind in ("text", "bool", "commas")
                    where = text.line_of(block, line, int(places[0])) if odd else line
                    census[kind] = [0, where, column[places[0]].as_py()[:60]]
                census[kind][0] += len(places)
            if repeats_header.any():
                repeats_header &= (
                    import_module("pyarrow.compute").equal(column, name).to_numpy(False)
                )
        if repeats_header.any():
            raise ValueError(
                f"line {text.line_of(block, line, int(repeats_header.argmax()))} repeats the names of "
                "the columns. Remove it, or if it is the header, omit csv's 'names'."
            )
        return len(table)

    def _survey(self, file: File, size: int, most_blocks: int | None = None) -> Entry:
        text = _Text(file, self.csv, self.limit)
        censuses: list[Census] = [{} for _ in text.dialect.names]
        counts = []
        starts = []
        offset = text.first_byte
        for block, line in islice(text.blocks(0, None, 1, size), most_blocks):
            counts.append(self._add_to_census(censuses, text, block, line))
            starts.append((offset, line))
            offset += len(block)
        if not text.seekable:
            counts, starts = [sum(counts)], [(0, 1)]
        layout = {"dialect": text.dialect, "first": (text.first_byte, text.first_line)}
        return {"counts": counts, "starts": starts, "census": censuses, **layout}

    def count(self, file: File) -> Entry:
        return self._survey(file, chunk_bytes(file) if self.is_text(file) else _SAMPLE)

    def sample(self, file: File) -> Entry:
        return self._survey(file, _SAMPLE, 1)

    def _censuses(self, file: File, entry: Entry) -> dict[str, Census]:
        "By name. Spreadsheets add columns that are empty, and pandas gives its index no name."
        header = entry["dialect"][2]
        found = {}
        for place, (name, census) in enumerate(zip(_column_names(header), entry["census"])):
            if not header[place] and census.keys() <= {"missing"}:
                continue
            if (place and not header[place]) or name in found:
                raise ValueError(
                    f"Cannot read {file.url}: its header, line {entry['first'][1] - 1}, must name each "
                    f"column once, but has {header[:8]}. If it is a title, pass csv={{'skip_rows': 1}}; "
                    "to rename the columns, also pass 'names'."
                )
            found[name] = census
        return found

    def agree(self, files: list[File], entries: list[Entry]) -> None:
        each = [(file.url, self._censuses(file, entry)) for file, entry in zip(files, entries)]
        names = self.stored_columns(each[0][1]) or list(each[0][1])
        for url, censuses in each:
            wanted = names if self.columns else {*names, *censuses}
            for name in [*wanted, *self.csv.dtypes]:
                if name not in censuses or name not in each[0][1]:
                    lacking = each[0] if name in censuses else (url, censuses)
                    raise ValueError(
                        f"{lacking[0]} has no column {name!r}. Its columns are {list(lacking[1])}. "
                        "Pass columns= to choose those that all files have."
                    )
        self.kinds = {
            name: self.csv.dtypes.get(name) or type_of(name, [(url, c[name]) for url, c in each])
            for name in names
        }
        gaps = [name for name in names if any("missing" in c[name] for _, c in each)]
        self.settle(names, {(name,) for name in gaps if self.kinds[name] == "bool"})

    def _places(self, text: _Text) -> dict[str, str]:
        header = _column_names(text.dialect.names)
        if missing := [name for name in self.stored if name not in header]:
            raise Misuse(f"it has no column {missing[0]!r}. Its columns are {header}.")
        return {name: str(header.index(name)) for name in self.stored}

    def _quickly(self, text: _Text, block: bytes) -> pa.Table | None:
        "`None` if the block needs more care."
        blank = rb"[ \t\"%b]*+[\r\n]" % re.escape(text.dialect.delimiter).encode()
        if re.match(blank, block) or re.search(rb"\n" + blank, block) or not block.endswith(b"\n"):
            return None
        types = {place: arrow_type(self.kinds[name]) for name, place in self._places(text).items()}
        spellings = {"null_values": MISSING, "true_values": TRUE, "false_values": FALSE}
        with suppress(ValueError):
            table = text.dialect.parse(block, types, decimal_point=self.csv.decimal, **spellings)
            if not any(column.null_count and "int" in str(column.type) for column in table.columns):
                return table.rename_columns(self.stored)
        return None

    def _with_care(self, text: _Text, block: bytes, line: int) -> pa.Table:
        import pyarrow as pa

        strings = text.as_strings(block, line)
        columns = {}
        for name, place in self._places(text).items():
            column = strings[place].combine_chunks()
            if (values := self._values(column, name)) is None:
                row = bisect_left(
                    range(len(column)), True, key=lambda n: self._fails(column[: n + 1], name)
                )
                raise ValueError(
                    f"the column {name!r} is {self.kinds[name]}, but line {text.line_of(block, line, row)} "
                    f"has {column[row].as_py()!r:.60}. Mend that, or pass csv={{'dtypes': {{{name!r}: "
                    "'float64'}}, or 'text'."
                )
            columns[name] = values
        return pa.table(columns)

    def _values(self, column: pa.Array, name: str) -> pa.Array | None:
        with suppress(ValueError):
            values = as_values(column, self.kinds[name], self.csv.decimal)
            return None if values.null_count and "int" in self.kinds[name] else values
        return None

    def _fails(self, column: pa.Array, name: str) -> bool:
        return self._values(column, name) is None

    def _tables(self, text: _Text, start: int, stop: int | None, line: int) -> Iterator[Source]:
        for block, first in text.blocks(start, stop, line, 1 << 20):
            table = self._quickly(text, block)
            table = self._with_care(text, block, first) if table is None else table
            for batch in table.to_batches():
                yield self.table(batch, text.file)

    def scan(self, file: File, entry: Entry, chunk: int, skip: int, size: int) -> Iterator[Source]:
        text = _Text(file, self.csv, self.limit, entry)
        return after_skipping(self._tables(text, *chunk_range(file, entry, chunk)), skip)

    def stream(self, file: File, part: range, skip: int, size: int) -> Iterator[Source]:
        self.settle_by_first_file()
        text = _Text(file, self.csv, self.limit)
        if not self.columns and (extra := set(filter(None, text.dialect.names)) - set(self.kinds)):
            raise Misuse(
                f"it has the column {min(extra)!r}, which {self.first.url} lacks. Pass columns=."
            )
        return after_skipping(self._tables(text, *lines_of(file, part), 1), skip)
