"""Decode row groups, a few rows at a time.

Which fields have nulls is taken from the footer. A footer counts an empty list as a null, so where
a column of lists has a count above zero, its first rows are read to tell the two apart.
"""

from __future__ import annotations

import base64
import operator
import os
import re
import threading
from collections.abc import Iterator
from contextlib import ExitStack
from functools import cache, partial
from importlib import import_module
from itertools import islice
from typing import TYPE_CHECKING, Any

from jax_dataloader._columns.tree import Path
from jax_dataloader._formats.format import Entry
from jax_dataloader._formats.tables import Tables
from jax_dataloader._sources.base import Source
from jax_dataloader._storage.storage import File, Handle

if TYPE_CHECKING:
    import pyarrow as pa


_ONE_REQUEST = 8 << 20  # bytes of a remote row group that are fetched together
_SAMPLE = 1024  # rows that tell empty lists from nulls


@cache
def _spare_files() -> threading.Semaphore:
    "A quarter of the files that the process may have open."
    return threading.Semaphore(
        min(os.sysconf("SC_OPEN_MAX") // 4, 1024) if hasattr(os, "sysconf") else 0
    )


def _always_a_list(kind: pa.DataType) -> bool:
    "Whether a batch has Python values of this type, with or without nulls."
    return bool(
        re.match(r"(large_)?(string|binary)|map<|.*?list<.*(struct|string|binary)", str(kind))
    ) and not str(kind).startswith("struct")


def _null_counts(groups: list[Any], column: int) -> dict[int, int | None]:
    "A column's nulls in each row group that has rows; `None` where the footer doesn't say."
    found = {k: group.column(column).statistics for k, group in enumerate(groups) if group.num_rows}
    return {k: s.null_count if s and s.has_null_count else None for k, s in found.items()}


def _int96_unit(footer: Any) -> str:
    """Spark's and Hive's timestamps reach from the year 1 to 9999, and would wrap as nanoseconds.
    Those that Arrow wrote from nanoseconds fit."""
    if all(footer.schema.column(i).physical_type != "INT96" for i in range(footer.num_columns)):
        return "us"
    if not (stored := (footer.metadata or {}).get(b"ARROW:schema")):
        return "us"
    import pyarrow as pa

    types = pa.ipc.read_schema(pa.py_buffer(base64.b64decode(stored))).types
    units = set(re.findall(r"timestamp\[(\w+)", str(types)))
    return "ns" if units == {"ns"} else "us"


class Parquet(Tables):
    suffixes = ("parquet", "parq", "pq")

    def __init__(self, columns: list[str] | None = None) -> None:
        super().__init__(columns)
        self.footers: dict[File, tuple[Any, str]] = {}  # of the latest files, with `_int96_unit`

    @classmethod
    def claims(cls, file: File) -> bool:
        "In pandas' `df.parquet.gzip`, the last suffix says how the pages within are compressed."
        return file.suffix in cls.suffixes

    def check_files(self, files: list[File]) -> None:
        super().check_files(files)
        paths = {file.path for file in files}
        for file in files:
            if file.compression and file.path.rpartition(".")[0] in paths:
                raise ValueError(
                    f"{file.url} may be a copy of {file.name.rpartition('.')[0]}. Pass a glob of "
                    "one kind, such as '*.parquet'."
                )

    def __getstate__(self) -> dict[str, object]:
        return {**vars(self), "footers": {}}

    def _open(self, file: File, handle: Any, buffer: int = 64 << 10) -> Any:
        "Each column that is read gets a `buffer` of its own."
        open_file = partial(
            import_module("pyarrow.parquet").ParquetFile,
            handle,
            buffer_size=buffer,
            pre_buffer=False,
            page_checksum_verification=True,
        )
        footer, unit = self.footers.get(file, (None, "us"))
        reader = open_file(metadata=footer, coerce_int96_timestamp_unit=unit)
        if footer is not None:
            return reader
        footer, unit = reader.metadata, _int96_unit(reader.metadata)
        if len(self.footers) > 256:
            self.footers.clear()
        self.footers[file] = footer, unit
        return reader if unit == "us" else open_file(metadata=footer)

    def schema(self, file: File) -> pa.Schema:
        return self._open(file, Handle(file)).schema_arrow

    def count(self, file: File) -> Entry:
        if file.compression and file.read(0, min(4, file.size)) != b"PAR1":
            raise ValueError(
                "a Parquet file can't be read if it is compressed as a whole. Unpack it."
            )
        reader = self._open(file, Handle(file))
        footer = reader.metadata
        types = self.types(reader.schema_arrow)
        groups = list(map(footer.row_group, range(footer.num_row_groups)))
        nulls = self._fields_with_nulls(reader, types, groups)
        counts = [group.num_rows for group in groups]
        return {"counts": counts, "types": types, "nulls": sorted(nulls)}

    def _fields_with_nulls(
        self, reader: Any, types: dict[str, str], groups: list[Any]
    ) -> set[Path]:
        "From the footer's statistics, and where those leave it open, from the rows."
        schema = reader.schema_arrow
        footer = reader.metadata
        nulls: set[Path] = set()
        unsure: dict[tuple[str, bool], set[int]] = {}  # row groups, by column and whether of lists
        for i, (name, *inner) in enumerate(reader.reader.column_paths):
            column = footer.schema.column(i)
            if name not in types or not column.max_definition_level:
                continue
            counts = _null_counts(groups, i)
            if any(counts.values()) and not inner:
                nulls.add((name,))
            elif not _always_a_list(schema.field(name).type):
                doubtful = unsure.setdefault((name, column.max_repetition_level > 0), set())
                doubtful.update(k for k, count in counts.items() if count != 0)
        for (name, of_lists), doubtful in unsure.items():
            if doubtful:
                batches = reader.iter_batches(_SAMPLE, sorted(doubtful), [name], use_threads=False)
                for batch in islice(batches, 1 if of_lists else None):
                    nulls |= self.nulls(batch, [name])
        return nulls

    def _extent(self, file: File, chunk: int) -> tuple[int, int, int]:
        "Where a row group's columns start and stop, and how many of the bytes between are theirs."
        reader = self._open(file, Handle(file))
        names = set(self.stored)
        group = reader.metadata.row_group(chunk)
        paths = reader.reader.column_paths
        columns = [group.column(i) for i, path in enumerate(paths) if path[0] in names]
        starts = [c.dictionary_page_offset or c.data_page_offset for c in columns]
        sizes = [c.total_compressed_size for c in columns]
        return min(starts), max(map(operator.add, starts, sizes)), sum(sizes)

    def scan(self, file: File, entry: Entry, chunk: int, skip: int, size: int) -> Iterator[Source]:
        with ExitStack() as stack:
            handle: Any = Handle(file)
            buffer = max((256 << 10) // len(self.stored), 4096)
            if file.local and _spare_files().acquire(blocking=False):  # it reads without the GIL
                stack.callback(_spare_files().release)
                handle = stack.enter_context(import_module("pyarrow").OSFile(file.path))
            if not file.local:
                start, stop, used = self._extent(file, chunk)
                buffer = max((2 << 20) // len(self.stored), 256 << 10)  # a request for each column
                if stop - start <= min(_ONE_REQUEST, 2 * used):
                    handle.fetch_ahead(start, stop)
                    buffer = 0  # pyarrow then decodes those bytes in place
            reader = self._open(file, handle, buffer)
            for batch in reader.iter_batches(
                max(size, 64), [chunk], self.stored, use_threads=False
            ):
                if skip < len(batch):
                    yield self.table(batch.slice(skip) if skip else batch, file)
                skip = max(0, skip - len(batch))
