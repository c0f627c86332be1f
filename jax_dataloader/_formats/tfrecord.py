"""Each record is its length, a checksum of that, its bytes, and a checksum of those."""

from __future__ import annotations

import math
import struct
from collections.abc import Callable, Iterator
from functools import cache

from jax_dataloader._base.checks import require
from jax_dataloader._formats.format import (
    AS_ONE_RUN,
    ROW_BYTES,
    Entry,
    in_lists,
    rows_of_run,
    runs_of,
)
from jax_dataloader._formats.records import Records, held_records
from jax_dataloader._sources.base import Source
from jax_dataloader._storage.compression import decompressed
from jax_dataloader._storage.storage import File

_HEAD = struct.Struct("<8sI")


@cache
def _checksum() -> Callable[[bytes], int]:
    crc = require("google_crc32c", "records").value

    def masked(data: bytes) -> int:
        value: int = crc(data)
        return ((value >> 15 | value << 17) + 0xA282EAD8) & 0xFFFFFFFF

    return masked


def _is_head(head: bytes) -> bool:
    return len(head) == 12 and _checksum()(head[:8]) == _HEAD.unpack(head)[1]


class TFRecord(Records):
    suffixes = ("tfrecord", "tfrecords")
    compressible = reads_to_count = True
    options = ("max_row_bytes",)

    def __init__(self, max_row_bytes: int = ROW_BYTES) -> None:
        _checksum()
        self.limit = max_row_bytes
        self.identity = f"tfrecord, rows up to {max_row_bytes} bytes"

    def _hidden_compression(self, file: File) -> str | None:
        "TensorFlow's writer leaves the name as it is when it compresses."
        if file.compression or _is_head(head := file.read(0, min(12, file.size))):
            return None
        if head[:1] == b"\x78" and int.from_bytes(head[:2]) % 31 == 0:
            return "zlib"
        return "gzip" if head.startswith(b"\x1f\x8b") else None

    def _records(
        self, file: File, compression: str | None, offset: int, stop: int | None, skip: float
    ) -> Iterator[tuple[int, bytes]]:
        "Each record's offset, and after the first `skip` its bytes."
        checksum = _checksum()
        with file.open(offset, stop) as raw, decompressed(raw, compression) as stream:
            while head := stream.read(12):
                if not _is_head(head):
                    raise ValueError(
                        f"the record at byte {offset} is damaged or cut short, or this is no TFRecord."
                    )
                if (length := int.from_bytes(head[:8], "little")) > self.limit:
                    raise ValueError(
                        f"the record at byte {offset} is larger than max_row_bytes={self.limit}."
                    )
                passed = skip > 0
                skip -= 1
                if passed and stream.seekable():
                    data = b""
                    stream.seek(length, 1)
                else:
                    data = stream.read(length)
                tail = stream.read(4)
                if len(tail) < 4:
                    raise ValueError(f"the record at byte {offset} is cut short.")
                if not passed and checksum(data) != int.from_bytes(tail, "little"):
                    raise ValueError(f"the record at byte {offset} doesn't match its checksum.")
                yield offset, data
                offset += length + 16

    def count(self, file: File) -> Entry:
        hidden = self._hidden_compression(file)
        offsets = (offset for offset, _ in self._records(file, hidden, 0, None, math.inf))
        runs = runs_of(offsets, 64, bool(hidden or file.compression))
        return {**runs, "gzipped": hidden == "gzip", "zlib": hidden == "zlib"}

    def stream(self, file: File, part: range, skip: int, size: int) -> Iterator[Source]:
        hidden = self._hidden_compression(file)
        entry = {**AS_ONE_RUN, "gzipped": hidden == "gzip", "zlib": hidden == "zlib"}
        return self.scan(file, entry, 0, skip, size)

    def of_length(self, file: File, rows: int) -> Entry:
        return {"counts": [rows], "starts": [0], "gzipped": False}

    def scan(self, file: File, entry: Entry, chunk: int, skip: int, size: int) -> Iterator[Source]:
        start, *following = entry["starts"][chunk : chunk + 2]
        hidden = "gzip" if entry["gzipped"] else None
        if entry.get("zlib"):
            hidden = "zlib"
        records = self._records(file, hidden, start, following[0] if following else None, skip)
        rows = rows_of_run((data for _, data in records), entry, chunk, skip)
        return map(held_records, in_lists(rows, size))
