"""Read a compressed stream of bytes."""

from __future__ import annotations

import io
import re
import sys
import zlib
from collections.abc import Callable
from importlib import import_module
from typing import Any, BinaryIO, cast

from jax_dataloader._base.checks import require

_AT_A_TIME = 1 << 16  # bytes
# By a file's last suffix.
COMPRESSIONS = {
    "gz": "gzip",
    "gzip": "gzip",
    "tgz": "gzip",
    "zst": "zstd",
    "zstd": "zstd",
    "bz2": "bz2",
    "xz": "xz",
    "zz": "zlib",
    "zlib": "zlib",
}
_MAGICS = {
    "gz": rb"\x1f\x8b\x08",
    "bz2": rb"BZh[1-9]",
    "xz": rb"\xfd7zXZ",
    "zst": rb"\x28\xb5\x2f\xfd",
}


def missing_suffix(head: bytes) -> str | None:
    "The suffix that a file with these first bytes should have, if they are compressed."
    return next((suffix for suffix, magic in _MAGICS.items() if re.match(magic, head)), None)


class _Inflater:
    "zlib's decompressor, with the interface of bz2's and lzma's."

    def __init__(self) -> None:
        self.inner = zlib.decompressobj()
        self.needs_input = True
        self.eof = False
        self.unused_data = b""

    def decompress(self, packed: bytes, most: int) -> bytes:
        data = self.inner.decompress(self.inner.unconsumed_tail + packed, most)
        self.needs_input = len(data) < most
        self.eof, self.unused_data = self.inner.eof, self.inner.unused_data
        return data


_DECOMPRESSORS: dict[str, Callable[[], Any]] = {
    "zlib": _Inflater,
    "bz2": lambda: import_module("bz2").BZ2Decompressor(),
    "xz": lambda: import_module("lzma").LZMADecompressor(),
}


class _Streams(io.RawIOBase):
    """Compressed streams end to end, as pbzip2 and cat make them, perhaps with zeros between. The
    standard library's file objects take a later stream that they can't read for the file's end."""

    def __init__(self, stream: BinaryIO, new: Callable[[], Any]) -> None:
        self.stream = stream
        self.new = new
        self.decompressor = new()
        self.position = 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def tell(self) -> int:
        return self.position

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        if whence == io.SEEK_END:
            raise io.UnsupportedOperation("the end of compressed data is not known.")
        offset += self.position if whence == io.SEEK_CUR else 0
        if offset < self.position:
            self.stream.seek(0)
            self.decompressor, self.position = self.new(), 0
        while self.position < offset and self.read(min(offset - self.position, _AT_A_TIME)):
            pass
        return self.position

    def _start_of_next(self) -> bytes:
        packed: bytes = self.decompressor.unused_data.lstrip(b"\0")
        while not packed and (more := self.stream.read(_AT_A_TIME)):
            packed = more.lstrip(b"\0")
        return packed

    def readinto(self, buffer: Any) -> int:
        data = packed = b""
        while not data:
            if self.decompressor.eof:
                if not (packed := self._start_of_next()):
                    return 0
                self.decompressor = self.new()
            elif not self.decompressor.needs_input:
                packed = b""
            elif not (packed := self.stream.read(_AT_A_TIME)):
                raise EOFError("it is cut short.")
            data = self.decompressor.decompress(packed, len(buffer))
        buffer[: len(data)] = data
        self.position += len(data)
        return len(data)


def decompressed(stream: BinaryIO, compression: str | None) -> BinaryIO:
    opened: Any = stream
    if compression in _DECOMPRESSORS:
        opened = io.BufferedReader(_Streams(stream, _DECOMPRESSORS[compression]))
    elif compression == "zstd":  # fsspec's choice may take a cut file for a whole one
        home = "compression" if sys.version_info >= (3, 14) else "backports"
        zstd = require(f"{home}.zstd", "files")
        window = zstd.DecompressionParameter.window_log_max
        opened = zstd.ZstdFile(stream, options={window: window.bounds()[1]})
    elif compression:
        opened = import_module("fsspec.compression").compr[compression](stream, mode="rb")
    return cast(BinaryIO, opened)
