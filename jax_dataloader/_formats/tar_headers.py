"""Walk the headers of a local tar file without reading its large members.

tarfile takes ten times as long, under the GIL, which would hold a pipeline to about ten cores. This
reads only what nearly all archives have: plain files and folders, with GNU's or POSIX's long names.
tarfile takes over at any other header, and so reports all damage and checks the archive's end.
"""

from __future__ import annotations

import os
import re
import zlib
from typing import TypeAlias

from jax_dataloader._sources.borrowed import Span
from jax_dataloader._storage.storage import File

Member: TypeAlias = tuple[str, bytes | Span]  # a name and its content
_AT_A_TIME = 64  # members
_BLOCK = 512
_GNU = b"ustar  \0"  # the magic of its headers
_READ = 4096  # bytes at a time; a member that is no larger is read at once
_SPACES = 8 * ord(" ")  # which stand for the checksum's own field
_HEADER = re.compile(rb"(?s).{124}([0-7]{11})[\0 ].{20}([05xL]).{355}")  # with its size and kind
_IDLE = rb"(?:\d+ (?:[mac]time|[ug]id|[ug]name)=.*\n)*"  # POSIX records that change no sample
_RECORDS = re.compile(_IDLE + rb"((\d+) path=(.*)\n)?" + _IDLE)


def _name(header: bytes) -> bytes | None:
    "`None` unless the header's checksum is right."
    total = zlib.adler32(header[156:], zlib.adler32(header[:148], _SPACES)) & 0xFFFF  # a quick sum
    if not header.startswith((b"%06o\0" % total, b"%07o" % total), 148):
        return None
    name = header[:100].partition(b"\0")[0]
    if not header[345] or header.startswith(_GNU, 257):
        return name
    return header[345:500].partition(b"\0")[0] + b"/" + name


def without_time(name: str, header: bytes) -> str:
    "GNU's incremental archives have a time where POSIX's have the folder. tarfile reads it as that."
    if not header.startswith(_GNU, 257) or not header[345]:
        return name
    return name.removeprefix(os.fsdecode(header[345:500].partition(b"\0")[0]) + "/")


def _long_name(kind: bytes, content: bytes | Span) -> bytes | None:
    "What a header of no file says of the next: a name, nothing that matters (empty), or something else (`None`)."
    if isinstance(content, Span):
        return None
    if kind == b"5":  # a folder
        return None if content else b""
    if kind == b"L":
        return content.partition(b"\0")[0]
    if not (found := _RECORDS.fullmatch(content)):
        return None
    if not found[1]:
        return b""
    return found[3] if int(found[2]) == len(found[1]) else None


def plain_members(file: File, start: int, stop: int, limit: int) -> tuple[list[Member], int]:
    """Some files from `start` on, and the offset after them. There are none at a header that is left
    to tarfile. No file stays open, so that any number can be read side by side."""
    descriptor = os.open(file.path, os.O_RDONLY)
    try:
        return _walk(descriptor, (file.path, file.size, file.version), start, stop, limit)
    finally:
        os.close(descriptor)


def _walk(
    descriptor: int, file: tuple[str, int, str], start: int, stop: int, limit: int
) -> tuple[list[Member], int]:
    members: list[Member] = []
    window, low = b"", start  # some bytes, and where they lie
    at = start
    long_name: bytes | None = b""
    while at < stop and long_name is not None:
        if at + _BLOCK > low + len(window):
            window, low = os.pread(descriptor, _READ, at), at
        here = at - low
        if not (header := _HEADER.match(window, here)) or (size := int(header[1], 8)) > limit:
            break
        at += _BLOCK
        content: bytes | Span
        if size > _READ:
            content = Span(file, at, size)
        elif len(content := window[here + _BLOCK : here + _BLOCK + size]) < size:
            content = os.pread(descriptor, size, at)
        at += size + -size % _BLOCK
        if header[2] != b"0":  # damage in such a header shows in the next
            long_name = _long_name(header[2], content)
            continue
        if at > file[1] or not (name := _name(header[0])):
            break
        members.append((os.fsdecode(long_name or name), content))
        start, long_name = at, b""
        if len(members) == _AT_A_TIME:
            break
    return members, start
