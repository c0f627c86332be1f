"""Hold a file against what its headers promise. Decoders read a file that is cut short in silence."""

from __future__ import annotations

import re
import struct
from typing import BinaryIO, Literal, NamedTuple

from jax_dataloader._codecs.encoded import read_at, size_of

_SEARCHED = 1 << 20  # bytes
_LONGEST_PAGE = 65_307  # of Ogg
_XING = re.compile(rb"(?:Xing|Info)\0\0\0[\x03\x07\x0b\x0f](.{4})(.{4})", re.S)
_MP3_FRAME = re.compile(rb"\xff[\xe2\xe3\xf2\xf3\xfa\xfb]")


class Xing(NamedTuple):
    "What the first frame of an MP3 file says of the others."

    start: int  # of that frame, in bytes
    first: int  # where the others start
    stop: int
    frames: int


class Header(NamedTuple):
    format: str | None = None  # FFmpeg's name, where it may not tell the format by itself
    plain: bool = False  # a WAV, AIFF, FLAC or MP3 file whose header says just what it holds
    open_ended: bool = (
        False  # it was written without knowing its length, or others are joined to it
    )

    xing: Xing | None = None  # of a plain MP3 file
    end: int = 0  # of the pages of Ogg or the elements of Matroska, which tags may follow


def cut_short() -> ValueError:
    return ValueError(
        "the file is cut short. Fetch it again, or keep what is left with `ffmpeg -i OLD NEW`."
    )


def damaged_near(place: int) -> ValueError:
    return ValueError(f"the file is damaged or cut short near byte {place:,}.")


def _is_unknown(length: int, room: int) -> bool:
    "A program that writes to a pipe gives the length 0, or about the largest."
    is_largest = 0x7F000000 <= length <= 0x80001000 or length >= 0xFFFF0000
    return length == 0 or (is_largest and length > room)


def _caf(file: BinaryIO, size: int) -> Header:
    start = 8
    while len(chunk := read_at(file, start, 12)) == 12:
        length = int.from_bytes(chunk[4:], signed=True)
        if length < 0:  # it lasts to the end
            break
        start += 12 + length
        if start > size:
            raise cut_short()
    return Header()


def _sized(length: int, size: int) -> Header:
    if length > size and not _is_unknown(length, size):
        raise cut_short()
    return Header()


def _chunks(file: BinaryIO, size: int, name: bytes, order: Literal["little", "big"]) -> Header:
    "WAV and AIFF, whose samples lie in the chunk `name`."
    start = 12
    long_length = 0
    while len(chunk := read_at(file, start, 24)) >= 8:
        length = int.from_bytes(chunk[4:8], order)
        room = size - start - 8
        if chunk.startswith(b"ds64"):
            long_length = int.from_bytes(chunk[16:24], order)
        if chunk.startswith(name):
            if length == 0xFFFFFFFF and long_length:
                length = long_length
            elif room and _is_unknown(length, room):
                return Header(plain=name == b"SSND", open_ended=True)  # FFmpeg refuses such AIFF
            if length > room:
                raise cut_short()
            return Header(plain=True)
        start += 8 + length + length % 2
    return Header()


def _is_joined(file: BinaryIO, start: int, size: int, facts: int) -> bool:
    "Whether the FLAC frames from `start` on are those of several files, under the first one's header."
    channels, bits, samples = (facts >> 41 & 7) + 1, (facts >> 36 & 31) + 1, facts % 2**36
    if samples and size - start > samples * channels * bits / 7 + 1024:  # more than bare samples
        return True
    if size > _SEARCHED:
        return False
    frames = read_at(file, start, size)
    numbered_0 = re.compile(re.escape(frames[:3]) + rb".\0", re.S)
    return numbered_0.search(frames, 1) is not None


def _flac(file: BinaryIO, size: int, start: int) -> Header:
    "One that was cut by copying its frames keeps their numbers, and the length of its original."
    facts = int.from_bytes(read_at(file, start + 18, 8))
    start += 4
    while len(block := read_at(file, start, 4)) == 4:
        start += 4 + int.from_bytes(block[1:])
        if block[0] & 0x80:  # the last block before the frames
            if _is_joined(file, start, size, facts):
                return Header("flac", open_ended=True)
            return Header("flac", plain=read_at(file, start, 5)[4:] == b"\0")
    raise cut_short()


def _mp3(file: BinaryIO, size: int, start: int) -> Header:
    head = read_at(file, start, 2048)
    xing = _XING.search(head[:64])
    if xing is None:
        return Header("mp3")
    frames, promised = map(int.from_bytes, xing.groups())
    if promised > size:  # some encoders count the tags too
        raise cut_short()
    rest = size - start - promised
    ends_there = rest == 0 or (rest == 128 and read_at(file, size - rest, 3) == b"TAG")
    has_delays = head[xing.start() + 120 :].startswith((b"LAME", b"Lavf", b"Lavc"))
    # A frame may keep its data in those before it, which a file that was cut from another lacks.
    first = _MP3_FRAME.search(head, xing.start() + 156)
    if first is None or not head[first.end() + 2 :].startswith(b"\0"):
        return Header("mp3")
    # FFmpeg trims less of a few frames, and reads those of 8 kbit/s that overflow in another way.
    is_tiny = frames < 16 or promised < 44 * frames
    if is_tiny or not (ends_there and has_delays):
        return Header("mp3")
    return Header(
        "mp3", plain=True, xing=Xing(start, start + first.start(), start + promised, frames)
    )


def page_length(page: bytes) -> int:
    "Of the Ogg page with which these bytes begin."
    count = page[26] if len(page) > 26 else 255
    return 27 + count + sum(page[27 : 27 + count])


def _ogg(file: BinaryIO, size: int) -> Header:
    tail = read_at(file, max(size - 8192, 0), 8192)
    if b"OggS\0" not in tail:
        tail = read_at(file, max(size - _LONGEST_PAGE, 0), _LONGEST_PAGE)
    page = tail[tail.rfind(b"OggS\0") :]
    if len(page) < page_length(page) or not page[5] & 4:  # the flag of a stream's last page
        raise cut_short()
    is_chain = page[14:18] != read_at(file, 14, 4)  # by the streams' serial numbers
    return Header(open_ended=is_chain, end=size - len(page) + page_length(page))


def element(file: BinaryIO, start: int) -> tuple[int, int | None]:
    "Where the content of a Matroska element starts, and where it ends if that is known."
    head = read_at(file, start, 18).ljust(18, b"\0")
    named = 9 - head[0].bit_length()
    width = 9 - head[named].bit_length()
    if named > 4 or width > 8:
        raise damaged_near(start)
    unknown = 2 ** (7 * width) - 1
    length = int.from_bytes(head[named : named + width]) & unknown
    content = start + named + width
    return content, None if length == unknown else content + length


def _matroska(file: BinaryIO, size: int) -> Header:
    _, end = element(file, element(file, 0)[1] or 0)  # the second element holds all else
    if end is not None and end > size:
        raise cut_short()
    return Header(open_ended=end is None, end=end or size)


def _asf(file: BinaryIO, size: int) -> Header:
    head = read_at(file, 0, 8192)
    found = re.search(rb"\xa1\xdc\xab\x8c\x47\xa9.{34}(.{8})", head, re.S)  # the file's properties
    if found and int.from_bytes(found[1], "little") > size:
        raise cut_short()
    return Header()


def _flv(file: BinaryIO, size: int) -> Header:
    found = re.search(rb"\0\x08filesize\0(.{8})", read_at(file, 0, 8192), re.S)  # in its metadata
    if found and struct.unpack(">d", found[1])[0] > size:
        raise cut_short()
    return Header()


def _after_tags(file: BinaryIO) -> int:
    start = 0
    while (tag := read_at(file, start, 10)).startswith(b"ID3"):
        start += 10 + sum(byte << 7 * (3 - i) for i, byte in enumerate(tag[6:]))
    return start


def read_header(file: BinaryIO) -> Header:
    size = size_of(file)
    start = _after_tags(file)
    head = read_at(file, start, 128)
    if head[8:12] == b"WAVE" and head.startswith((b"RIFF", b"RF64")):
        return _chunks(file, size, b"data", "little")
    if head[8:11] == b"AIF":
        return _chunks(file, size, b"SSND", "big")
    if head[8:12] == b"AVI ":
        return _sized(int.from_bytes(head[4:8], "little"), size)
    if head.startswith(b"riff"):  # Wave64
        return _sized(int.from_bytes(head[16:24], "little"), size)
    if head.startswith(b".snd"):
        return _sized(int.from_bytes(head[4:8]) + int.from_bytes(head[8:12]), size)
    if head.startswith(b"caff"):
        return _caf(file, size)
    if head.startswith(b"fLaC"):
        return _flac(file, size, start)
    if head.startswith(b"\x30\x26\xb2\x75"):
        return _asf(file, size)
    if head.startswith(b"FLV"):
        return _flv(file, size)
    if head.startswith(b"OggS"):
        return _ogg(file, size)
    if head.startswith(b"\x1a\x45\xdf\xa3"):
        return _matroska(file, size)
    return _mp3(file, size, start) if _MP3_FRAME.match(head) else Header()
