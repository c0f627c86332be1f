"""Read a compressed stream of bytes."""

from __future__ import annotations

import io
import sys
import zlib
from importlib import import_module
from typing import Any, BinaryIO, cast

from jax_dataloader._base.checks import require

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


class _Zlib(io.RawIOBase):
    "The standard library has no file object for it. It reads only forward."

    def __init__(self, stream: BinaryIO) -> None:
        self.stream = stream
        self.inflater = zlib.decompressobj()

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        data = b""
        while not (data or self.inflater.eof):
            packed = self.inflater.unconsumed_tail or self.stream.read(1 << 16)
            data = self.inflater.decompress(packed, len(buffer))
            if not (packed or data or self.inflater.eof):
                raise EOFError("it is cut short.")
        buffer[: len(data)] = data
        return len(data)


def decompressed(stream: BinaryIO, compression: str | None) -> BinaryIO:
    opened: Any = stream
    if compression == "zlib":
        opened = io.BufferedReader(_Zlib(stream))
    elif compression == "zstd":  # fsspec's choice may take a cut file for a whole one
        home = "compression" if sys.version_info >= (3, 14) else "backports"
        zstd = require(f"{home}.zstd", "files")
        window = zstd.DecompressionParameter.window_log_max
        opened = zstd.ZstdFile(stream, options={window: window.bounds()[1]})
    elif compression:
        opened = import_module("fsspec.compression").compr[compression](stream, mode="rb")
    return cast(BinaryIO, opened)
