"""Decode one region of a JPEG, at a reduced scale, without the GIL.

No Python binding offers `tj3SetCroppingRegion`, so this calls the TurboJPEG 3 library itself: the
one in the `turbojpeg` wheel, or else the system's.
"""

from __future__ import annotations

import ctypes
import re
import threading
import weakref
from collections.abc import Iterator
from contextlib import suppress
from functools import cache

import numpy as np

from jax_dataloader._base.checks import Array

_SUBSAMPLING, _WIDTH, _HEIGHT, _PRECISION, _COLORSPACE = 4, 5, 6, 7, 8  # parameters of tj3Get
_BLOCK_WIDTHS = (8, 16, 16, 8, 8, 32, 8)  # by subsampling
_GREY = 2  # a colour space
_PIXEL_FORMATS = {3: 0, 1: 6}  # by channels
_DAMAGE = re.compile("premature end|bad huffman|bad arithmetic|found marker", re.IGNORECASE)
_local = threading.local()


class _Scale(ctypes.Structure):
    _fields_ = [("numerator", ctypes.c_int), ("denominator", ctypes.c_int)]


class _Region(ctypes.Structure):
    _fields_ = [(name, ctypes.c_int) for name in ("x", "y", "width", "height")]


def _candidates() -> Iterator[str]:
    from ctypes.util import find_library
    from importlib.metadata import distributions

    for wheel in distributions(name="turbojpeg"):
        for file in wheel.files or ():
            if re.fullmatch(r"(lib)?turbojpeg[-.\w]*\.(so[.\d]+|dylib|dll)", file.name):
                yield str(file.locate())
    yield from filter(None, [find_library("turbojpeg")])


@cache
def turbo_library() -> ctypes.CDLL | None:
    "`None` if there is no TurboJPEG 3."
    pointer = ctypes.c_void_p
    size = ctypes.c_size_t
    number = ctypes.c_int
    for path in _candidates():
        with suppress(OSError, AttributeError):
            # Calls that take microseconds keep the GIL: getting it back would take longer.
            library = ctypes.PyDLL(path)
            library.tj3Decompress8 = ctypes.CDLL(path).tj3Decompress8  # type: ignore[attr-defined]
            library.tj3Init.restype = pointer
            library.tj3GetErrorStr.restype = ctypes.c_char_p
            library.tj3DecompressHeader.argtypes = pointer, ctypes.c_char_p, size
            library.tj3Decompress8.argtypes = (
                pointer,
                ctypes.c_char_p,
                size,
                pointer,
                number,
                number,
            )
            return library if library.tj3SetCroppingRegion else None
    return None


class Decompressor:
    "One thread's handle."

    def __init__(self, library: ctypes.CDLL) -> None:
        self.library = library
        self.handle = ctypes.c_void_p(library.tj3Init(1))
        weakref.finalize(self, library.tj3Destroy, self.handle).atexit = False

    @staticmethod
    def current() -> Decompressor | None:
        if (found := getattr(_local, "decompressor", None)) is None and (
            library := turbo_library()
        ):
            found = _local.decompressor = Decompressor(library)
        return found

    def header(self, data: bytes) -> tuple[int, int] | None:
        "The height and width; or `None` for a file that is left to Pillow, such as one in CMYK."
        get = self.library.tj3Get
        handle = self.handle
        if self.library.tj3DecompressHeader(handle, data, len(data)):
            _local.decompressor = None  # a failure can leave the handle in the middle of a file
            return None
        self.subsampling = get(handle, _SUBSAMPLING)
        self.is_grey = get(handle, _COLORSPACE) == _GREY
        plain = get(handle, _PRECISION) == 8 and 0 <= get(handle, _COLORSPACE) <= 2
        known = 0 <= self.subsampling < len(_BLOCK_WIDTHS)
        return (get(handle, _HEIGHT), get(handle, _WIDTH)) if plain and known else None

    def region(
        self,
        data: bytes,
        reduction: int,
        edges: tuple[int, int, int, int],
        channels: int,
    ) -> tuple[Array, int] | None:
        """Some pixels of the file whose header was read last, and the column at which they start: the
        first of a block. `edges` count pixels of the reduced image.

        After any complaint the result is `None`. TurboJPEG calls a fatal error a warning if a warning
        came first, and has then left the pixels unwritten.
        """
        library = self.library
        handle = self.handle
        top, left, bottom, right = edges
        left -= left % (_BLOCK_WIDTHS[self.subsampling] // reduction)
        out = np.empty((bottom - top, right - left, channels), np.uint8)
        # Fast upsampling stays off: with a region, the wheel's build gives wrong pixels, or crashes.
        refused = library.tj3SetScalingFactor(
            handle, _Scale(1, reduction)
        ) or library.tj3SetCroppingRegion(handle, _Region(left, top, right - left, bottom - top))
        if refused or library.tj3Decompress8(
            handle, data, len(data), out.ctypes.data, 0, _PIXEL_FORMATS[channels]
        ):
            _local.decompressor = None
            message = library.tj3GetErrorStr(handle).decode()
            if _DAMAGE.search(message):  # Pillow would fill in what is lost
                raise ValueError(f"the JPEG is damaged: {message}.")
            return None
        return out, left
