"""Walk the headers of a local tar file without reading its large members.

tarfile takes 30 µs for a header, under the GIL, which would hold a pipeline to about 15 cores. This
reads only what nearly all archives have: plain files and folders, with GNU's or POSIX's long names.
tarfile takes over at any other header, and so reports all damage and checks the archive's end.
"""

from __future__ import annotations

import os
import re
import zlib
from collections.abc import Generator

from jax_dataloader._sources.borrowed import Span
from jax_dataloader._storage.storage import File

_BLOCK = 512
_READ = 4096  # bytes at a time; a member that lies within them is kept
_SPACES = 8 * ord(" ")  # which stand for the checksum's own field
_OTHER_RECORD = re.compile(rb"\d+ (?!(?:[mac]time|[ug]id|[ug]name|path)=)[^=\n]+=")
_PATH_RECORD = re.compile(rb"(?m)^\d+ path=(.*)\n")


def _size(header: bytes) -> int | None:
    "Of what follows a header, if that is sound and plain."
    try:
        size = int(header[124:136].strip(b"\0 "), 8)
        checksum = int(header[148:156].strip(b"\0 "), 8)
    except ValueError:
        return None
    total = zlib.adler32(header[156:], zlib.adler32(header[:148], _SPACES)) & 0xFFFF  # a quick sum
    return size if total == checksum and size >= 0 and len(header) == _BLOCK else None


def _name(header: bytes) -> bytes:
    name = header[:100].partition(b"\0")[0]
    return header[345:500].partition(b"\0")[0] + b"/" + name if header[345] else name


def _long_name(kind: bytes, content: bytes) -> bytes | None:
    "What an extra header says: a name, nothing that matters (empty), or something else (`None`)."
    if kind == b"L":
        return content.partition(b"\0")[0]
    if _OTHER_RECORD.search(content):
        return None
    if b" path=" not in content:
        return b""
    found = _PATH_RECORD.search(content)
    return found[1] if found and int(found[0].split()[0]) == len(found[0]) else None


def plain_members(
    file: File, start: int, stop: int, limit: int
) -> Generator[tuple[str, bytes | Span], None, int]:
    """The name and content of each file from `start` on. Returns the offset of the first member
    that it leaves, which is `stop` if all is well."""
    version = (file.path, file.size, file.version)
    window, low = b"", start  # some bytes, and where they lie
    at = start
    long_name: bytes | None = b""
    while at < stop:
        if at + _BLOCK > low + len(window):
            window, low = _read(file.path, at), at
        header = window[at - low : at - low + _BLOCK]
        size = _size(header)
        kind = header[156:157]
        at += _BLOCK
        if size is None or size > limit or at + size > file.size:
            break
        inside = at + size <= low + len(window)
        if kind in (b"x", b"L") and size <= _READ:
            if not inside:
                window, low = _read(file.path, at), at
            if (long_name := _long_name(kind, window[at - low : at - low + size])) is None:
                break
            at += size + -size % _BLOCK
            continue
        if kind == b"0":
            content = window[at - low : at - low + size] if inside else Span(version, at, size)
            yield os.fsdecode(long_name or _name(header)), content
        elif kind != b"5" or size:
            break
        start = at = at + size + -size % _BLOCK
        long_name = b""
    return start


def _read(path: str, offset: int) -> bytes:
    "No file stays open, so that any number can be read side by side."
    descriptor = os.open(path, os.O_RDONLY)
    try:
        return os.pread(descriptor, _READ, offset)
    finally:
        os.close(descriptor)
