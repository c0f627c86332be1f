"""The quick way, by libsndfile. It serves only the files of which it gives FFmpeg's samples."""

from __future__ import annotations

import io
import os
import sys
import tempfile
from contextlib import closing
from functools import cache
from typing import Any, BinaryIO

from jax_dataloader._base.checks import Array, require
from jax_dataloader._codecs.audio.even_mp3 import excerpt
from jax_dataloader._codecs.audio.ffmpeg import AnyRecording
from jax_dataloader._codecs.audio.recording import Recording, check_length
from jax_dataloader._codecs.encoded import RemoteFile, size_of
from jax_dataloader._codecs.headers import Header, Xing

_EXACT = {"PCM_S8", "PCM_U8", "PCM_16", "PCM_24", "PCM_32", "FLOAT", "DOUBLE", "ULAW", "ALAW"}
_MP3 = "MPEG_LAYER_III"
FAR = 20  # seconds into an MP3 file


@cache
def _sound_file() -> Any:
    class SoundFile(require("soundfile", "audio").SoundFile):  # type: ignore[misc]
        def seekable(self) -> bool:
            "If it were, each read would end with a seek, which in FLAC is a search."
            return False

    return SoundFile


def _for_libsndfile(file: BinaryIO) -> int | BinaryIO:
    "A descriptor if there can be one. It would take the GIL for each read of a Python object."
    file.seek(0)
    if isinstance(file, io.FileIO):
        return os.dup(file.fileno())
    if not isinstance(file, io.BytesIO):
        return file
    in_memory = sys.platform == "linux"
    with open(os.memfd_create("audio"), "w+b") if in_memory else tempfile.TemporaryFile() as copy:
        copy.write(file.getvalue())
        copy.seek(0)
        return os.dup(copy.fileno())


def _by_ffmpeg(file: BinaryIO, start: int, stop: int) -> Array:
    position = file.tell()  # libsndfile shares it
    with closing(AnyRecording(file, Header("mp3"))) as recording:
        samples = recording.read(start, stop)
    file.seek(position)
    return samples


class PlainRecording(Recording):
    def __init__(self, sound: Any, file: BinaryIO, xing: Xing | None) -> None:
        self.sound = sound
        self.xing = xing
        self.file = file
        self.rate = sound.samplerate

    def _first(self, start: int) -> int:
        """Where decoding begins. The data of an MP3 frame may start 511 bytes before it, or below
        32 kHz 255. At the lowest bit rates, that is 9 frames of 1,152 samples, or 2.1 seconds."""
        if self.sound.subtype != _MP3:
            return start
        if self.rate >= 32_000:
            return max(start - 10 * 1152, 0)
        first = start - self.rate * 5 // 2
        return first if first > FAR * self.rate else 0

    def count(self) -> int:
        return int(self.sound.frames)

    def _decode(self, start: int, stop: int) -> Array:
        if self.xing and stop > start > FAR * self.rate:
            # libsndfile would read all that comes before, and below 32 kHz print errors after a seek.
            found = excerpt(self.file, self.xing, self.rate, start, stop)
            if found is not None:
                data, first = found
                return _by_ffmpeg(io.BytesIO(data), start - first, stop - first)
            if self.rate < 32_000:
                return _by_ffmpeg(self.file, start, stop)
        if start < stop:
            self.sound.seek(start)
        if isinstance(self.file, RemoteFile):
            self.file.expected = size_of(self.file) * (stop - start) // max(self.count(), 1)
        samples: Array = self.sound.read(stop - start, "float32", always_2d=True)
        return samples

    def read(self, start: int, stop: int | None) -> Array:
        frames = self.count()
        stop = frames if stop is None else min(stop, frames)
        start = min(start, stop)
        first = self._first(start) if start < stop else stop
        check_length((stop - start) * self.sound.channels)
        try:
            samples = self._decode(first, stop)
        except require("soundfile", "audio").LibsndfileError as error:
            raise ValueError(
                f"the recording is damaged or cut short: {error.error_string}"
            ) from None
        if len(samples) < stop - first:
            raise ValueError("the recording is damaged or cut short.")
        return samples[start - first :]

    def close(self) -> None:
        self.sound.close()


def _ends_as_promised(sound: Any) -> bool:
    "FLAC from a pipe has no length, and one that was cut by copying has its original's."
    try:
        sound.seek(sound.frames - 1)
        return len(sound.read(1)) == 1
    except require("soundfile", "audio").LibsndfileError:
        return False


def open_plain(file: BinaryIO, header: Header) -> PlainRecording | None:
    "`None` if it is left to FFmpeg."
    try:
        sound = _sound_file()(_for_libsndfile(file))
    except require("soundfile", "audio").LibsndfileError:
        return None
    is_known = sound.subtype in _EXACT or (sound.format, sound.subtype) == ("MP3", _MP3)
    if is_known and (sound.format != "FLAC" or _ends_as_promised(sound)):
        return PlainRecording(sound, file, header.xing)
    sound.close()
    return None
