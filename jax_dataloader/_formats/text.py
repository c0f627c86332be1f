"""Cut text into blocks of whole lines, and the format whose rows are its lines."""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterable, Iterator

import numpy as np

from jax_dataloader._formats.format import ROW_BYTES, Entry, Format
from jax_dataloader._sources.base import Source
from jax_dataloader._sources.held import Items
from jax_dataloader._storage.storage import File

_BLOCK = 512 << 10
_FEWEST_BYTES = 8 << 10  # in a chunk


def last_line_end(data: bytes) -> int:
    "A final CR may be half of a CRLF."
    return data.rfind(b"\n") + 1 or data.rfind(b"\r", 0, -1) + 1


def count_lines(data: bytes) -> int:
    lone_returns = data.count(b"\r") - data.count(b"\r\n") if b"\r" in data else 0
    return data.count(b"\n") + lone_returns


class LongRow(ValueError):
    @classmethod
    def over(cls, limit: int) -> LongRow:
        return cls(
            f"a row is longer than max_row_bytes={limit}, or a quote is never closed. Raise that, "
            "if the file is as it should be."
        )


def _line_start(file: File, offset: int, most: int) -> int:
    "The first offset from this one on at which a line of a plain file starts; or else `most`."
    most = min(most, file.size)
    if not 0 < offset < most:
        return min(offset, most)
    start, size = offset - 1, 4096
    while start < most:
        stop = min(start + size, most)
        if end := file.read(start, stop).find(b"\n") + 1:
            return start + end
        start = stop
        size = min(2 * size, 2 << 20)  # so that a long line costs few requests
    return most


def chunk_bytes(file: File) -> int:
    "Of a plain file: few enough to give it some hundred chunks."
    return min(max(file.size // 256, _FEWEST_BYTES), _BLOCK)


def read_bytes(file: File, start: int, stop: int | None, size: int = _BLOCK) -> Iterator[bytes]:
    "The decompressed bytes. Only a plain file may have a `start` and a `stop`."
    left = sys.maxsize if stop is None else stop - start
    with file.open(start, stop) as stream:
        while data := stream.read(min(size, left)):
            left -= len(data)
            yield data


def whole_rows(
    pieces: Iterable[bytes], limit: int, last_end: Callable[[bytes], int] = last_line_end
) -> Iterator[bytes]:
    "The same bytes, in blocks that end with a row."
    held: list[bytes] = []
    size = searched = 0
    for piece in pieces:
        held.append(piece)
        size += len(piece)
        if size < 2 * searched and size <= limit:  # so that a long row is searched few times
            continue
        data = b"".join(held)
        end = last_end(data)
        if end:
            yield data[:end]
        held = [data[end:]]
        size = len(held[0])
        searched = 0 if end else size
        if size > limit:
            raise LongRow.over(limit)
    if size:
        yield b"".join(held)


def as_text(block: bytes, line: int, fix: str) -> str:
    "A block whose first line has that number."
    try:
        text = block.decode()
    except UnicodeDecodeError as error:
        line += count_lines(block[: error.start])
        raise ValueError(f"line {line} is not UTF-8. {fix}") from None
    if "\0" in text:
        line += count_lines(block[: block.index(0)])
        raise ValueError(f"line {line} has a NUL byte, as UTF-16 and damaged files do. {fix}")
    return text


def chunk_range(file: File, entry: Entry, chunk: int) -> tuple[int, int | None, int]:
    "Of an entry with `starts`: the chunk's first byte, its end, and its first line."
    (start, line), *following = entry["starts"][chunk : chunk + 2]
    return start, following[0][0] if following else None, line


def after_skipping(sources: Iterable[Source], skip: int) -> Iterator[Source]:
    for source in sources:
        if skip < source.size:
            yield source.extract(np.arange(skip, source.size))[0] if skip else source
        skip = max(0, skip - source.size)


class Lines(Format):
    "Each line is a row, a blank one too, without its ending."

    suffixes = ("lines",)
    compressible = reads_to_count = True
    options = ("max_row_bytes",)

    def __init__(self, max_row_bytes: int = ROW_BYTES) -> None:
        self.limit = max_row_bytes
        self.identity = f"lines of up to {max_row_bytes} bytes"

    @classmethod
    def claims(cls, file: File) -> bool:
        return False  # text lies beside data of all kinds, so this format must be asked for

    def may_be_empty(self, file: File) -> bool:
        return not file.compression

    def is_text(self, file: File) -> bool:
        return not file.compression

    def name_row(self, entry: Entry, row: int) -> str:
        return f"line {row + 1}"

    def _lines(self, block: bytes, line: int) -> list[str]:
        text = as_text(block, line, "Save the file as UTF-8.")
        lines = text.replace("\r\n", "\n").replace("\r", "\n").split("\n")
        lines = [each.removeprefix("\ufeff") for each in lines]  # joined files have it on any line
        return lines if lines[-1] else lines[:-1]

    def count(self, file: File) -> Entry:
        counts = []
        starts = []
        offset, line = 0, 1
        for block in whole_rows(read_bytes(file, 0, None, chunk_bytes(file)), self.limit):
            counts.append(len(self._lines(block, line)))
            starts.append((offset, line))
            offset += len(block)
            line += counts[-1]
        if file.compression:
            return {"counts": [sum(counts)], "starts": [(0, 1)]}
        return {"counts": counts, "starts": starts}

    def _sources(self, file: File, start: int, stop: int | None, line: int) -> Iterator[Source]:
        for block in whole_rows(read_bytes(file, start, stop), self.limit):
            lines = self._lines(block, line)
            line += len(lines)
            yield Items([{"text": each} for each in lines], lists="values")

    def scan(self, file: File, entry: Entry, chunk: int, skip: int, size: int) -> Iterator[Source]:
        return after_skipping(self._sources(file, *chunk_range(file, entry, chunk)), skip)

    def stream(self, file: File, part: range, skip: int, size: int) -> Iterator[Source]:
        return after_skipping(self._sources(file, *lines_of(file, part, self.limit), 1), skip)


def lines_of(file: File, part: range, limit: int = ROW_BYTES) -> tuple[int, int | None]:
    """The first byte and the end of the lines that start in a part of a file. Of a line over the
    limit, the end is just far enough for its reader to refuse it."""
    if len(part) == file.size:
        return 0, None
    start = _line_start(file, part.start, part.stop)
    if start == part.stop:
        return start, start
    return start, _line_start(file, part.stop, part.stop + limit + 3)
