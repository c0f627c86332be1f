"""Check the bytes between the packets that were read.

Where the framing of Ogg, Matroska or MPEG-TS is damaged, FFmpeg searches for the next sound place
and goes on in silence. What follows would then come too early, or refer to frames that are lost.
"""

from __future__ import annotations

import zlib
from typing import Any, BinaryIO

from jax_dataloader._codecs.encoded import SMALL_FILE, read_at, size_of
from jax_dataloader._codecs.headers import Header, cut_short, damaged_near, element, page_length

_BITS_REVERSED = bytes(int(f"{byte:08b}"[::-1], 2) for byte in range(256))
_BLOCKS = b"\xa1\xa3"
_HOLDERS = (b"\x18\x53\x80\x67", b"\x1f\x43\xb6\x75", b"\xa0")  # segment, cluster, block group
_OVERHEAD = 64  # bytes that may lie between two blocks of Matroska, where a cluster starts


class Framing:
    "It is shown the packets of all streams, from any place on."

    def __init__(self, file: BinaryIO, header: Header) -> None:
        self.file = file
        self.end = header.end or size_of(file)
        self.last: int | None = None  # where the last packet starts

    def check(self, start: int, stop: int) -> None:
        "From where one packet starts to where another does, or to the end."

    def see(self, packet: Any) -> None:
        if packet.pos is None:
            return
        if self.last is None and packet.pos < SMALL_FILE:
            self.last = 0
        if self.last is None or packet.pos > self.last:
            if self.last is not None:
                self.check(self.last, packet.pos)
            self.last = packet.pos

    def finish(self) -> None:
        if self.last is not None:
            self.check(self.last, self.end)


class _Ogg(Framing):
    def check(self, start: int, stop: int) -> None:
        while start < stop:
            page = read_at(self.file, start, page_length(read_at(self.file, start, 282)))
            summed = page[:22] + bytes(4) + page[26:]
            # Ogg's sum is zlib's with the bits in the other order, and without its inversions.
            found = zlib.crc32(summed.translate(_BITS_REVERSED), 0xFFFFFFFF) ^ 0xFFFFFFFF
            if page[:4] != b"OggS" or found.to_bytes(4).translate(_BITS_REVERSED) != page[22:26]:
                raise damaged_near(start)
            start += len(page)


class _Matroska(Framing):
    "Its elements are followed only where more lies between two packets than usual."

    given = 0  # bytes, of the packets of the last block

    def see(self, packet: Any) -> None:
        last = self.last
        super().see(packet)
        self.given = packet.size + (self.given if self.last == last else 0)

    def _block_end(self, content: int) -> int | None:
        "A packet's place is that of its block's content. The block's name and size lie before it."
        for start in range(content - 2, max(content - 10, 0), -1):
            name, size = read_at(self.file, start, 2)
            if name in _BLOCKS and 9 - size.bit_length() == content - start - 1:
                end = element(self.file, start)[1]
                if end is not None and 0 <= end - content - self.given < _OVERHEAD:
                    return end
        return None

    def check(self, start: int, stop: int) -> None:
        if stop < self.end and stop - start - self.given <= _OVERHEAD:
            return
        place = self._block_end(start) if start else 0
        while place is not None and place < stop:
            content, end = element(self.file, place)
            if content == stop:
                return
            if end is not None and end > self.end:
                raise cut_short() if stop == self.end else damaged_near(place)
            if end is None or read_at(self.file, place, 4).startswith(_HOLDERS):
                end = content
            if end > stop:
                raise damaged_near(place)
            place = end


class _TransportStream(Framing):
    length = 188  # of a packet
    sync = 0  # where it has the byte "G"

    @classmethod
    def starts(cls, file: BinaryIO) -> bool:
        return read_at(file, cls.sync, 2 * cls.length)[:: cls.length] == b"GG"

    def check(self, start: int, stop: int) -> None:
        if stop == self.end and stop % self.length:
            raise cut_short()
        start -= start % self.length
        if read_at(self.file, start, stop - start)[self.sync :: self.length].strip(b"G"):
            raise damaged_near(start)


class _M2ts(_TransportStream):
    "Cameras and discs put a time before each packet."

    length = 192
    sync = 4


class _Y4m(Framing):
    "FFmpeg drops a last frame that is short."

    reached = 0

    def see(self, packet: Any) -> None:
        if packet.size:
            self.reached = packet.pos + packet.size

    def finish(self) -> None:
        if 0 < self.reached < self.end:
            raise cut_short()


def framing_of(format: str, file: BinaryIO, header: Header) -> Framing | None:
    if format == "ogg" and header.end:
        return _Ogg(file, header)
    if format == "matroska,webm" and header.end:
        return _Matroska(file, header)
    if format == "mpegts" and _TransportStream.starts(file):
        return _TransportStream(file, header)
    if format == "mpegts" and _M2ts.starts(file):
        return _M2ts(file, header)
    if format == "yuv4mpegpipe":
        return _Y4m(file, header)
    return None
