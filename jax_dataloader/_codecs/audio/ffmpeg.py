"""Any recording, by PyAV.

Samples are counted as they come from the start. Only in a long file is a place found by its time,
and only if that file's times count samples. Decoding then starts a little early, since a lossy
decoder depends on its past.
"""

from __future__ import annotations

import math
from collections.abc import Iterator
from itertools import chain, groupby, islice
from typing import Any, BinaryIO, Literal

import numpy as np

from jax_dataloader._base.checks import Array, require
from jax_dataloader._base.failures import Misuse
from jax_dataloader._codecs.audio.recording import Recording, check_length
from jax_dataloader._codecs.containers import (
    best_of,
    is_mp4,
    moving_pictures,
    open_container,
    packets_of,
)
from jax_dataloader._codecs.headers import Header, cut_short

NEAR = 30.0  # seconds into a file, up to which decoding begins at its start
_LEAD = 0.5  # seconds
_MP3_LEAD = 2.5  # a frame may keep its data in those before it
_COARSE = 0.002  # seconds by which rounded times may be off
_EVEN_FRAMES = {"aac", "alac", "ac3", "eac3", "flac", "mp2", "mp3", "opus"}
_BARE = ("mp3", "aac")  # formats of frames alone, whose duration may be a guess
_MOST_KEPT = 2**24  # samples that were decoded to count them
_TAGS = (b"TAG", b"ID3", b"APETAGEX", b"LYRICSBEGIN")


def _kind(frame: Any) -> tuple[int, str, str]:
    return frame.rate, frame.layout.name, frame.format.name


class AnyRecording(Recording):
    container: Any = None

    def __init__(self, file: BinaryIO, header: Header) -> None:
        self.file = file
        self.header = header
        self.kept: Array | None = None
        frames = self._from_start()
        first = next(frames, None)
        if first is None:
            raise ValueError("its audio stream is empty.")
        following = list(islice(frames, 1 if self._is_vorbis else 0))
        self.unread: Iterator[Any] | None = chain([first], following, frames)
        self.rate = first.rate
        self.layout = first.layout
        self.origin = self._stamp(first, *following)
        self.first_length = first.samples
        self.seconds = (self.container.duration or 0) / 1e6
        if self.stream.duration:
            self.seconds = float(self.stream.duration * self.stream.time_base)
        self.clock = None if self.origin is None else self._clock()
        if moving_pictures(self.container):
            self._place_in_video(first.time)

    def _place_in_video(self, time: float | None) -> None:
        "`time` is that of the first sample."
        self.video_seconds = (self.container.duration or 0) / 1e6
        if time is not None and self.container.start_time is not None:
            late = time - self.container.start_time / 1e6
            self.delay = round(late * self.rate) if late > _COARSE else 0

    def _clock(self) -> Literal["exact", "coarse"] | None:
        "How well the frames' times tell their positions."
        name = self.container.format.name
        codec = self.stream.codec_context.codec.canonical_name
        if name == "flac":
            return None if self.header.open_ended else "exact"
        if name in _BARE:
            return "exact"
        # After a seek, FFmpeg gives FLAC in Ogg wrong times.
        is_ogg = name == "ogg" and codec != "flac" and not self.header.open_ended
        has_times = is_ogg or is_mp4(self.container) or name in ("matroska,webm", "mpegts")
        if has_times and codec in _EVEN_FRAMES:
            return "coarse"  # it may have been copied from Matroska, which rounds its times
        has_exact_times = (is_ogg and codec == "vorbis") or codec.startswith("pcm_")
        return "exact" if has_exact_times and self.stream.time_base * self.rate == 1 else None

    def _from_start(self) -> Iterator[Any]:
        self.close()
        self.container = open_container(self.file, self.header)
        if not self.container.streams.audio:
            raise ValueError("it has no audio stream.")
        self.stream = best_of(self.container, self.container.streams.audio)
        decoder = self.stream.codec_context
        if decoder is None:
            raise Misuse("PyAV has no decoder for its sound.")
        decoder.thread_count = 1
        if decoder.name == "flac":
            decoder.options = {"err_detect": "crccheck+explode"}
        return self._frames(from_start=True)

    def _packets(self, from_start: bool) -> Iterator[Any]:
        "FFmpeg passes over damaged frames of FLAC, and fills up a last frame of AC-3 that is short."
        name = self.container.format.name
        due = math.inf
        sizes = 0, 0
        for packet in packets_of(self.container, self.stream, self.file, self.header, from_start):
            if name == "flac" and packet.duration:
                if packet.pts > due:
                    raise ValueError("the recording is damaged: some of its frames are missing.")
                due = packet.pts + packet.duration
            sizes = sizes[1], packet.size
            yield packet
        if name == "ac3" and sizes[1] < sizes[0] - 2:
            raise cut_short()

    def _frames(self, from_start: bool) -> Iterator[Any]:
        "From the container's position on."
        invalid = require("av", "audio").InvalidDataError
        decoder = self.stream.codec_context
        failure = None
        for packet in self._packets(from_start):
            if failure is not None:
                raise failure
            try:
                yield from decoder.decode(packet)
            except invalid as error:
                if self.container.format.name not in _BARE or bytes(packet).startswith(b"\xff"):
                    raise
                # Their parsers give tags, and whatever follows the last frame, as packets.
                if not bytes(packet).startswith(_TAGS):
                    failure = error
        yield from decoder.decode(None)

    @property
    def _is_vorbis(self) -> bool:
        return bool(self.stream.codec_context.name == "vorbis")

    def _stamp(self, frame: Any, following: Any = None) -> Any:
        "FFmpeg's time for Vorbis is too late where a short block follows a long one, but not twice running."
        if not self._is_vorbis or following is None or None in (frame.pts, following.pts):
            return frame.pts
        length = round(frame.samples / (self.rate * self.stream.time_base))
        return min(frame.pts, following.pts - length)

    def _position(self, frame: Any, following: Any) -> int | None:
        if (stamp := self._stamp(frame, following)) is None:
            return None
        position = round((stamp - self.origin) * self.stream.time_base * self.rate)
        if self._is_vorbis:
            # Its frames are multiples of 64 samples. Times copied from Matroska are off by less.
            return None if (position - self.first_length) % 64 else int(position)
        if self.clock == "exact":
            return int(position)
        # All frames but the first have one length, so only some positions are possible.
        steps = round((position - self.first_length) / frame.samples)
        possible = int(self.first_length + steps * frame.samples)
        fits = abs(possible - position) <= _COARSE * self.rate < frame.samples / 4
        return possible if fits else None

    def _seek(self, start: int) -> tuple[int, Iterator[Any]] | None:
        lead = _MP3_LEAD if self.stream.codec_context.name.startswith("mp3") else _LEAD
        back = lead + 0.5
        while (seconds := start / self.rate - back) > 0:
            stamp = self.origin + int(seconds / self.stream.time_base)
            try:
                self.container.seek(stamp, stream=self.stream)
            except require("av", "audio").FFmpegError:
                return None
            frames = self._frames(from_start=False)
            next(frames, None)  # its time may be a guess
            first, second = next(frames, None), next(frames, None)  # the last may be short
            if second is not None:
                position = self._position(first, second)
                if position is None:
                    return None
                if position <= start - lead * self.rate:
                    return position, chain([first, second], frames)
            back *= 2
        return None

    def _from(self, start: int) -> tuple[int, Iterator[Any]]:
        "Frames that begin at or before this position, and where they do."
        unread, self.unread = self.unread, None
        if self.clock and start > NEAR * self.rate:
            return self._seek(start) or (0, self._from_start())
        return 0, unread or self._from_start()

    def _samples(self, frames: Iterator[Any]) -> Iterator[Array]:
        "A stream may change its rate or channels. It is then converted to those of its start."
        for _, alike in groupby(frames, _kind):
            converter = require("av", "audio").AudioResampler("flt", self.layout, self.rate)
            for frame in chain(alike, [None]):
                for each in converter.resample(frame):
                    yield each.to_ndarray().reshape(each.samples, -1)

    def count(self) -> int:
        if self.kept is not None:
            return len(self.kept)
        first, frames = self._from(int(self.seconds * self.rate))
        total = first
        pieces = []
        for samples in self._samples(frames):
            total += len(samples)
            if not first and total * samples.shape[1] <= _MOST_KEPT:
                pieces.append(samples)
        if sum(map(len, pieces)) == total:
            self.kept = np.concatenate(pieces)
        return total

    def read(self, start: int, stop: int | None) -> Array:
        if self.kept is not None:
            return self.kept[start:stop]
        channels = self.layout.nb_channels
        if self.clock and self.container.format.name not in _BARE:
            stated = self.seconds * self.rate
            check_length((min(stated, stop or stated) - start) * channels)
        position, frames = self._from(start)
        pieces = [np.empty((0, channels), np.float32)]
        for samples in self._samples(frames):
            if position + len(samples) > start:
                pieces.append(samples[max(start - position, 0) : stop and stop - position])
            position += len(samples)
            if stop is not None and position >= stop:
                break
            check_length((position - start) * channels)
        return np.concatenate(pieces)

    def close(self) -> None:
        if self.container is not None:
            self.container.close()
