"""The format. Counting examines every cell. Without counting, each block is examined as it is read."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import suppress
from itertools import islice
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from jax_dataloader._base.failures import Misuse
from jax_dataloader._base.gaps import MISSING
from jax_dataloader._formats.csv.blocks import BLOCK, Block, Text, joined
from jax_dataloader._formats.csv.columns import (
    FALSE,
    TRUE,
    arrow_type,
    as_values,
    examine,
    explain_marks,
    kind_of,
)
from jax_dataloader._formats.csv.options import CsvOptions
from jax_dataloader._formats.csv.survey import Survey, checked_strings, first_cell
from jax_dataloader._formats.format import ROW_BYTES, Entry
from jax_dataloader._formats.tables import Tables
from jax_dataloader._formats.text import after_skipping, chunk_bytes, lines_of
from jax_dataloader._sources.base import Source
from jax_dataloader._storage.storage import File

if TYPE_CHECKING:
    import pyarrow as pa

_SAMPLE = 16 << 20  # bytes from which the types of data that isn't counted are judged
_FIRST_BLOCK = 256 << 10
_NARROW_FLOATS = ("float16", "float32")


class _Found(NamedTuple):
    "What one file has in a column."

    contents: set[str]
    marks: tuple[int, str] | None  # the line and the text of its first cell with such content


def _examined_bytes(text: Text) -> int:
    "At a time: enough to spread the cost of a column over many cells."
    return min(max(len(text.names) * (32 << 10), 2 << 20), 16 << 20)


def _column_names(header: list[str]) -> list[str]:
    "pandas gives its index no name."
    return [name or f"column_{place}" for place, name in enumerate(header)]


def _explain_name(entry: Entry, place: int) -> str:
    header = entry["names"]
    line = entry["first"][1] - 1
    fault = f"repeats {header[place]!r}" if header[place] else f"has none for field {place + 1}"
    message = (
        f"its header, line {line}, must name each column once, but {fault}. Pass csv= all "
        f"{len(header)} 'names' with 'header': True, or choose others with columns=."
    )
    if sum(map(bool, header)) > 1:
        return message
    return f"{message} If the line is a title, pass csv={{'skip_rows': {line}}}."


def _count_infinite(values: pa.Array) -> int:
    return int(np.isinf(values.to_numpy(zero_copy_only=False)).sum())


class Csv(Tables):
    "An entry has the file's `dialect` and `names`, where its chunks start, and each column's `contents`."

    suffixes = ("csv", "tsv")
    compressible = reads_to_count = has_plain_schema = True
    options = ("columns", "csv", "max_row_bytes")

    def __init__(
        self, columns: list[str] | None = None, csv: object = None, max_row_bytes: int = ROW_BYTES
    ) -> None:
        super().__init__(columns)
        self.csv = CsvOptions.checked({} if csv is None else csv)
        self.limit = max_row_bytes
        self.identity = f"contents and signs of {self.csv}, rows up to {max_row_bytes} bytes"
        self.contents: dict[str, set[str]] = {}  # of each column, in all files
        self.kinds: dict[str, str] = {}

    def is_text(self, file: File) -> bool:
        return not file.compression and self.csv.encoding == "utf-8"

    def can_cut(self, file: File) -> bool:
        "Whether a line break lies within quotes can be told only from the start of the file."
        return self.is_text(file) and self.csv.quote is False and not self.csv.escape

    def count(self, file: File) -> Entry:
        text = Text(file, self.csv, self.limit)
        counts = []
        starts = []

        def chunks() -> Iterator[Block]:
            offset = text.first_byte
            for block in text.blocks(0, None, 1, chunk_bytes(file) if text.seekable else BLOCK):
                counts.append(block.size)
                starts.append((offset, block.line))
                offset += len(block.data)
                yield block

        survey = Survey(text)
        for block in joined(chunks(), _examined_bytes(text)):
            survey.add(block)
        if not text.seekable:
            return {"counts": [sum(counts)], "starts": [(0, 1)], **survey.entry()}
        return {"counts": counts, "starts": starts, **survey.entry()}

    def sample(self, file: File) -> Entry:
        text = Text(file, self.csv, self.limit)
        survey = Survey(text)
        blocks = text.blocks(0, None, 1, _FIRST_BLOCK)
        if first := next((block for block in blocks if block.size), None):
            survey.add(first)
        with suppress(ValueError):  # reading meets later damage in its place, and may skip it
            for block in joined(islice(blocks, _SAMPLE // _FIRST_BLOCK), _examined_bytes(text)):
                survey.add(block)
        return survey.entry()

    def has_rows(self, sample: Entry) -> bool:
        return any(sample["contents"])

    def _found_in(self, file: File, entry: Entry) -> dict[str, _Found]:
        "By name. Spreadsheets add columns that have no name and are empty."
        header = entry["names"]
        found = {}
        for place, name in enumerate(_column_names(header)):
            contents = set(entry["contents"][place].split())
            if not header[place] and contents <= {"gap"} and len(header) > 1:
                continue
            is_read = not self.columns or name in self.columns
            if is_read and ((place and not header[place]) or name in found):
                raise ValueError(f"Cannot read {file.url}: {_explain_name(entry, place)}")
            found[name] = _Found(contents, entry["marks"].get(str(place)))
        return found

    def _shared_names(self, each: list[tuple[File, dict[str, _Found]]]) -> list[str]:
        first = each[0][1]
        names = self.stored_columns(first) or list(first)
        wanted = [*names, *self.csv.dtypes]
        if not self.columns:
            wanted += dict.fromkeys(name for _, found in each for name in found)
        for file, found in each:
            if lacking := [name for name in wanted if name not in found]:
                raise ValueError(
                    f"{file.url} has no column {lacking[0]!r}. Its columns are {list(found)}. "
                    "Pass columns= to choose those that all files have."
                )
        return names

    def agree(self, files: list[File], entries: list[Entry]) -> None:
        each = [(file, self._found_in(file, entry)) for file, entry in zip(files, entries)]
        names = self._shared_names(each)
        self.contents = {name: set() for name in names}
        self.kinds = {}
        for name, contents in self.contents.items():
            contents.update(*(found[name].contents for _, found in each))
            self.kinds[name] = self.csv.dtypes.get(name) or kind_of(contents)
            if self.kinds[name] == "marks":
                url, cell = next((f.url, cell) for f, found in each if (cell := found[name].marks))
                raise ValueError(f"Cannot read {url}: {explain_marks(name, *cell, self.csv)}")
        gaps = [name for name in names if "gap" in self.contents[name]]
        self.settle(names, {(name,) for name in gaps if self.kinds[name] in ("bool", "int64")})

    def _places(self, text: Text) -> dict[str, int]:
        places = {name: place for place, name in enumerate(_column_names(text.names))}
        if missing := [name for name in self.stored if name not in places]:
            raise Misuse(f"it has no column {missing[0]!r}. Its columns are {list(places)}.")
        return {name: places[name] for name in self.stored}

    def _as_given(self, column: pa.Array, name: str) -> pa.Array | None:
        "The values of a column whose type is in `dtypes`; `None` if a cell doesn't fit."
        values = as_values(column, self.kinds[name], self.csv)
        if values is None or (values.null_count and "int" in self.kinds[name]):
            return None
        if self.kinds[name] in _NARROW_FLOATS and (infinite := _count_infinite(values)):
            overflows = infinite > _count_infinite(as_values(column, "float64", self.csv))
            return None if overflows else values
        return values

    def _as_found(self, column: pa.Array, name: str) -> pa.Array | None:
        "The values of any other column; `None` if these cells would have given it another type."
        kind = self.kinds[name]
        contents, values = examine(column, self.csv)
        if kind_of(self.contents[name] | contents) != kind:
            return None
        return as_values(column, kind, self.csv) if values is None else values.cast(kind)

    def _values(self, block: Block, column: pa.Array, name: str) -> pa.Array:
        if self.kinds[name] == "text":
            return column
        convert = self._as_given if name in self.csv.dtypes else self._as_found
        if (values := convert(column, name)) is not None:
            return values
        line, cell = first_cell(block, column, lambda some: convert(some, name) is None)
        fitting = kind_of(self.contents[name] | examine(column, self.csv)[0])
        if fitting == "marks":
            raise ValueError(explain_marks(name, line, cell, self.csv))
        is_wider = fitting in ("int64", "float64") and fitting != self.kinds[name]
        wider = fitting if is_wider else "text"
        if wider == "int64" and "gap" in self.contents[name] | examine(column, self.csv)[0]:
            wider = "text"
        raise ValueError(
            f"the column {name!r} is {self.kinds[name]}, but line {line} has {cell!r}. Mend that, or "
            f"pass csv={{'dtypes': {{{name!r}: {wider!r}}}}}. If it stands for a gap among floats, "
            "name it in csv's 'missing'."
        )

    def _examined(self, block: Block, places: dict[str, int]) -> pa.RecordBatch:
        import pyarrow as pa

        strings = checked_strings(block)
        columns = [self._values(block, strings[place], name) for name, place in places.items()]
        return pa.RecordBatch.from_arrays(columns, list(places))

    def _counted(self, block: Block, places: dict[str, int]) -> pa.RecordBatch:
        "Counting has examined these cells, so the parser may convert them, which is quicker."
        if not self.csv.has_usual_numbers:
            return self._examined(block, places)
        types = {str(place): arrow_type(self.kinds[name]) for name, place in places.items()}
        spellings = {"null_values": MISSING, "true_values": TRUE, "false_values": FALSE}
        given = [name for name in places if "int" in self.csv.dtypes.get(name, "")]
        narrow = [name for name in places if self.kinds[name] in _NARROW_FLOATS]
        with suppress(ValueError, NotImplementedError):  # the parser has no float16
            batch = block.parse(types, decimal_point=self.csv.decimal, **spellings)
            batch = batch.rename_columns(list(places))
            has_gaps = any(batch[name].null_count for name in given)
            if not has_gaps and not any(_count_infinite(batch[name]) for name in narrow):
                return batch
        return self._examined(block, places)

    def scan(self, file: File, entry: Entry, chunk: int, skip: int, size: int) -> Iterator[Source]:
        text = Text(file, self.csv, self.limit, entry)
        places = self._places(text)
        blocks = text.chunk(entry, chunk)
        batches = (self._counted(block, places) for block in blocks if block.size)
        return after_skipping((self.table(batch, file) for batch in batches), skip)

    def stream(self, file: File, part: range, skip: int, size: int) -> Iterator[Source]:
        try:
            first = self.settle_by_first_file()
        except ValueError as error:  # no file can be read without the types, so none is skipped
            raise Misuse(str(error)) from error.__cause__
        start, stop = lines_of(file, part, self.limit)
        if start == stop:
            return iter(())
        text = Text(file, self.csv, self.limit)
        self._check_names(text, first["names"])
        places = self._places(text)
        blocks = text.blocks(start, stop, 1, BLOCK)
        batches = (self._examined(block, places) for block in blocks if block.size)
        return after_skipping((self.table(batch, file) for batch in batches), skip)

    def _check_names(self, text: Text, first: list[str]) -> None:
        "Of a file that isn't counted, against those of the first file."
        if text.names == first:
            return
        named = [name for name in text.names if name and (not self.columns or name in self.columns)]
        if len(set(named)) < len(named):
            raise Misuse(f"its header must name each column once, but has {text.names[:8]}.")
        if extra := set(named) - set(self.kinds) - set(self.partitions):
            raise Misuse(
                f"it has the column {min(extra)!r}, which {self.first.url} lacks. Pass columns=."
            )
