"""Records that are read by number, through the array-record package."""

from __future__ import annotations

import os
import re
import threading
import warnings
from collections.abc import Callable
from contextlib import suppress
from functools import cache, lru_cache, partial
from typing import Any, BinaryIO, TypeVar, cast

import numpy as np

from jax_dataloader._base.checks import Array, require
from jax_dataloader._base.failures import Changed
from jax_dataloader._base.runs import group_by
from jax_dataloader._columns.columns import Column
from jax_dataloader._formats.format import Entry, RandomFormat, even_counts
from jax_dataloader._formats.records import Records, held_records
from jax_dataloader._sources.base import ColumnSource, Source, Want
from jax_dataloader._storage.storage import File

T = TypeVar("T")
_LARGE_GROUP = 64  # records that are compressed together, from which reading at random is slow


def _open(path: str, version: str) -> Any:
    module = require("array_record.python.array_record_module", "records")
    options = "readahead_buffer_size:0,max_parallelism:0"
    reader = module.ArrayRecordReader(path, options, file_reader_buffer_size=32 << 10)
    if not reader.ok():
        reader.close()  # raises the cause
    return reader


def _most_open() -> int:
    return min(os.sysconf("SC_OPEN_MAX") // 4, 4096)


@cache
def _readers() -> Callable[[str, str], Any]:
    "Each reader holds its file open, so only the latest are kept."
    return lru_cache(_most_open())(_open)


class _Copies:
    "The readers of copies in the cache. One whose copy was evicted is closed, to free the disk."

    def __init__(self) -> None:
        self.open: dict[int, tuple[BinaryIO, Any]] = {}  # by inode
        self.lock = threading.Lock()

    def reader(self, copy: BinaryIO) -> Any:
        inode = os.fstat(copy.fileno()).st_ino
        with self.lock:
            if inode in self.open:
                copy.close()
                return self.open[inode][1]
            reader = _open(f"/dev/fd/{copy.fileno()}", "")
            self.open[inode] = copy, reader
            oldest = list(self.open)[: -(_most_open() // 2)]
            evicted = [i for i, (held, _) in self.open.items() if not _is_linked(held)]
            for each in {*oldest, *evicted}:
                self.open.pop(each)[0].close()
            return reader


def _is_linked(copy: BinaryIO) -> bool:
    return os.fstat(copy.fileno()).st_nlink > 0


_copies = _Copies()


def _using(file: File, use: Callable[[Any], T]) -> T:
    "What `use` makes of the file's reader."
    if file.local:
        return use(_readers()(file.path, file.version))
    with suppress(RuntimeError):  # the copy may be damaged
        return use(_copies.reader(file.copy()))
    return use(_copies.reader(file.copy(renew=True)))


def _read(file: File, entry: Entry, rows: Array) -> list[bytes]:
    def read(reader: Any) -> list[bytes]:
        if (found := reader.num_records()) != entry["rows"]:
            raise Changed(f"it has {found} rows, but should have {entry['rows']}.")
        return cast("list[bytes]", reader.read(rows.tolist()))

    return _using(file, read)


class _LocalRecords(ColumnSource):
    def __init__(self, files: list[File], entries: list[Entry]) -> None:
        self.listed = list(zip(files, entries))
        self.firsts = np.cumsum([0, *(e["rows"] for e in entries)])
        self.size = int(self.firsts[-1])

    def columns(self, rows: Array, want: Want) -> Column:
        records = np.empty(len(rows), object)
        for number, picks in group_by(self.firsts.searchsorted(rows, "right") - 1):
            read = partial(
                _read, entry=self.listed[number][1], rows=rows[picks] - self.firsts[number]
            )
            records[picks] = ArrayRecord().explained(read, self.listed[number][0])
        return Column(records.tolist(), as_list=True)


class ArrayRecord(Records, RandomFormat):
    suffixes = ("array_record", "arrayrecord")
    identity = "array_record"

    def check_files(self, files: list[File]) -> None:
        super().check_files(files)
        for file in files:
            if not (file.local or file.cache):
                raise ValueError(
                    f"Cannot read {file.url}: array-record opens only local files. Pass cache= with "
                    "a folder to keep copies in, or mount the store."
                )

    def count(self, file: File) -> Entry:
        rows, options = _using(
            file, lambda reader: (reader.num_records(), reader.writer_options_string())
        )
        found = re.search(r"group_size:(\d+)", options or "")
        return self.of_length(file, rows, int(found[1]) if found else 1)

    def of_length(self, file: File, rows: int, group: int = 1) -> Entry:
        counts = even_counts(rows, file.size // max(rows, 1), group)
        return {"counts": counts, "rows": rows, "group": min(group, rows)}

    def agree(self, files: list[File], entries: list[Entry]) -> None:
        if (group := max(entry.get("group", 1) for entry in entries)) >= _LARGE_GROUP:
            warnings.warn(
                f"{files[0].url} compresses {group:,} records together, so reading one at random is "
                "slow. Pass shuffle_buffer= to the loader, or write the files with 'group_size:1'.",
                stacklevel=2,
            )

    def open_local(self, files: list[File], entries: list[Entry]) -> Source:
        return _LocalRecords(files, entries)

    def take(self, file: File, entry: Entry, rows: Array) -> Source:
        return held_records(_read(file, entry, rows))
