"""A recording or video as a file that can seek, so that only the bytes that are needed are read."""

from __future__ import annotations

import io
import math
import numbers
import os
from collections.abc import Callable, Hashable, Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from typing import Any, BinaryIO, NamedTuple, TypeVar, cast

from jax_dataloader._base.checks import require
from jax_dataloader._base.failures import Misuse, Outage
from jax_dataloader._base.secrets import without_secrets

T = TypeVar("T")
LEEWAY = 0.01  # seconds by which a segment may end after its file, as tables round their times
SMALL_FILE = 256 << 10  # bytes, up to which one request for all is quicker than several
_LONGEST = 10**7  # seconds
_LEAST_REQUEST = 16 << 10
_MOST_REQUEST = 4 << 20
_KEPT_REQUESTS = 12


class Segment(NamedTuple):
    "A part of a recording or video, in seconds."

    start: float
    end: float

    def check_within(self, duration: float) -> None:
        if self.start >= duration or self.end > duration + LEEWAY:
            raise ValueError(f"{self} lies outside the file, which lasts {duration:.3f} s.")

    def __str__(self) -> str:
        return f"the segment from {self.start} to {self.end} s"


def check_segment(start: object, end: object) -> Segment:
    for name, value in (("start", start), ("end", end)):
        if value is None or (isinstance(value, float) and math.isnan(value)):
            raise ValueError(f"the segment has no {name}. Fill it in, in seconds.")
    if not (isinstance(start, numbers.Real) and isinstance(end, numbers.Real)):
        raise ValueError(
            f"a segment's start and end must be seconds, but are {start!r:.40} and {end!r:.40}."
        )
    segment = Segment(float(start), float(end))
    if not (0 <= segment.start < _LONGEST and segment.end < _LONGEST):
        raise ValueError(f"{segment} lies outside the file.")
    if segment.end <= segment.start:
        raise ValueError(f"{segment} is empty.")
    return segment


def split_segment(value: Any) -> tuple[Any, Segment | None]:
    "A value without its `start` and `end`, and the segment that they give."
    if not (isinstance(value, Mapping) and value.keys() & {"start", "end"}):
        return value, None
    rest = {key: each for key, each in value.items() if key not in ("start", "end")}
    is_file = rest and rest.keys() <= {"bytes", "path"}
    if not (is_file or "array" in rest):
        if {"path", "start", "end"} <= value.keys():
            raise TypeError(
                f"A transform takes one segment, but got a row with the fields {list(value)}. Put "
                "'path', 'start' and 'end' into a dict of their own, and name that as field=."
            )
        return value, None
    if not {"start", "end"} <= value.keys():
        raise Misuse(f"A segment needs both 'start' and 'end', but has only {list(value)}.")
    return rest, check_segment(value["start"], value["end"])


class Unread:
    "A file in a store, of which nothing has been fetched yet."

    def __init__(self, read: Callable[[int, int], bytes], size: int, key: Hashable) -> None:
        self.read = read
        self.size = size
        self.key = key  # tells this version of it from any other file, unless it is `None`


class Local:
    "A file of a folder, which names it in errors by itself."

    def __init__(self, path: str) -> None:
        self.path = path


def is_unread(value: object) -> bool:
    return isinstance(value.get("bytes") if type(value) is dict else value, Unread)


class RemoteFile(io.RawIOBase):
    """Requests grow as long as the reads follow each other. A decoder would take a request that
    fails for the end of the file, so the error is kept, and raised by `open_encoded`."""

    def __init__(self, unread: Unread) -> None:
        self.unread = unread
        self.position = 0
        self.fetched: list[tuple[int, bytes]] = []
        self.expected = 0  # bytes that the next request should get at least
        self.failure: BaseException | None = None

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = 0) -> int:
        self.position = max(offset + (0, self.position, self.unread.size)[whence], 0)
        return self.position

    def _piece(self, wanted: int) -> tuple[int, bytes]:
        "Bytes that hold the position, and where they start."
        size = max(wanted, self.expected, _LEAST_REQUEST)
        for start, data in self.fetched:
            if start <= self.position < start + len(data):
                return start, data
            if start + len(data) == self.position:
                size = max(size, min(len(data) * 3 // 2, _MOST_REQUEST))
        start, stop = self.position, min(self.position + size, self.unread.size)
        if self.unread.size <= SMALL_FILE:
            start, stop = 0, self.unread.size
        self.expected = 0
        self.fetched = [*self.fetched[-_KEPT_REQUESTS:], (start, self.unread.read(start, stop))]
        return self.fetched[-1]

    def readinto(self, buffer: Any) -> int:
        filled = 0
        wanted = min(len(buffer), self.unread.size - self.position)
        while filled < wanted and self.failure is None:
            try:
                start, data = self._piece(wanted - filled)
            except BaseException as error:
                self.failure = error
                break
            part = data[self.position - start : self.position - start + wanted - filled]
            buffer[filled : filled + len(part)] = part
            filled += len(part)
            self.position += len(part)
        return filled


def _asking(url: str, request: Callable[[], T]) -> T:
    try:
        return request()
    except Exception as error:
        cause = f"{type(error).__name__}: {error.__cause__ or error}"
        raise Outage(without_secrets(f"Cannot read {url} ({cause})")) from None


def _open_url(url: str) -> BinaryIO:
    fs, path = _asking(url, partial(require("fsspec", "files").core.url_to_fs, url))
    size = _asking(url, partial(fs.size, path))
    if size is None or size <= SMALL_FILE:
        return io.BytesIO(_asking(url, partial(fs.cat_file, path)))
    whole = b""  # from a server that ignores ranges

    def read(start: int, stop: int) -> bytes:
        nonlocal whole
        data: bytes = whole or _asking(url, partial(fs.cat_file, path, start=start, end=stop))
        if len(data) == size:
            whole = data
            return data[start:stop]
        if len(data) != stop - start:
            raise Outage(f"Cannot read {without_secrets(url)}: it changed while it was read.")
        return data

    return cast(BinaryIO, RemoteFile(Unread(read, size, None)))


def _open_local(path: str) -> BinaryIO:
    file = io.FileIO(path)
    file.name = ""  # FFmpeg would judge it by its suffix, which its bytes alone don't have
    return file


def _open(value: object) -> BinaryIO | None:
    # After a filter or a map, a Hugging Face stream gives decoders. They keep their file.
    value = getattr(value, "_hf_encoded", value)
    if isinstance(value, Mapping) and value and value.keys() <= {"bytes", "path"}:
        value = value.get("path") if value.get("bytes") is None else value["bytes"]
    if isinstance(value, bytes | bytearray | memoryview):
        return io.BytesIO(value)
    if isinstance(value, Unread):
        return cast(BinaryIO, RemoteFile(value))
    if isinstance(value, Local):
        return _open_local(value.path)
    if not isinstance(value, str | os.PathLike):
        return None
    path = os.fspath(value)
    return _open_url(path) if "://" in path else _open_local(path)


def _raise_failure(file: object) -> None:
    "A decoder may have swallowed the error of a remote file."
    if isinstance(file, RemoteFile) and file.failure is not None:
        raise file.failure from file.failure.__cause__


@contextmanager
def open_encoded(value: object) -> Iterator[BinaryIO | None]:
    "Bytes, a path, or Hugging Face's dict of the two, as a file. `None` for anything else."
    file = _open(value)
    try:
        yield file
    finally:
        if file is not None:
            file.close()
        _raise_failure(file)


def size_of(file: BinaryIO) -> int:
    position = file.tell()
    size = file.seek(0, os.SEEK_END)
    file.seek(position)
    return size


def read_at(file: BinaryIO, start: int, count: int) -> bytes:
    "The position stays where a decoder has left it."
    position = file.tell()
    file.seek(start)
    data = file.read(count)
    file.seek(position)
    return data


def version_of(file: object) -> Hashable:
    "A key for what is learnt about a file. `None` if there is none."
    if isinstance(file, RemoteFile):
        return file.unread.key
    if isinstance(file, io.FileIO):
        status = os.fstat(file.fileno())
        return status.st_dev, status.st_ino, status.st_size, status.st_ctime_ns
    return None
