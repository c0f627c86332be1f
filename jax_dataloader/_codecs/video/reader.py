"""The packets and frames of a video's stream, from its start or from a key frame."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import suppress
from itertools import chain
from typing import Any, BinaryIO

from jax_dataloader._base.checks import Array, require
from jax_dataloader._codecs.containers import open_container, packets_of
from jax_dataloader._codecs.headers import read_header
from jax_dataloader._codecs.video.frames import video_stream

MOST_HELD = 16 << 20  # bytes


class Unreliable(Exception):
    "The packets' times don't tell which frames there are, or in which order they are shown."


class Reader:
    "A *stamp* is a time in the stream's own unit."

    container: Any = None

    def __init__(self, file: BinaryIO) -> None:
        self.file = file
        self.header = read_header(file)
        self.lenient = False
        self._open()
        self.shape = self.stream.height, self.stream.width
        self.tick = float(self.stream.time_base)
        self.origin = (self.container.start_time or 0) / 1e6
        self.stated_seconds = (self.container.duration or 0) / 1e6

    def _open(self) -> None:
        self.close()
        self.container = open_container(self.file, self.header)
        self.stream = video_stream(self.container)
        self.decoder = self.stream.codec_context
        if self.lenient and self.decoder.name == "h264":
            self.decoder.options = {}
        self.at_start = True
        self.held: list[Any] | None = None

    def relax(self) -> None:
        """In H.264's open groups, packets after a key frame may refer to those before it, which a
        strict decoder takes for damage. A lenient one still marks the frames that are damaged."""
        self.lenient = True
        self._open()

    def seconds(self, stamps: Array) -> Array:
        "From the start of the file, as a player shows them."
        return stamps * self.tick - self.origin

    def stamp(self, seconds: float) -> int:
        return round((seconds + self.origin) / self.tick)

    def _packets(self) -> Iterator[Any]:
        from_start, self.at_start = self.at_start, False
        return packets_of(self.container, self.stream, self.file, self.header, from_start)

    def from_start(self) -> Iterator[Any]:
        if not self.at_start:
            self._open()
        return self._packets()

    def all_packets(self) -> Iterator[Any]:
        "Those of a small file are held, so that they are read only once."
        packets = self.from_start()
        if self.container.size > MOST_HELD:
            return packets
        self.held = list(packets)
        return iter(self.held)

    def from_key(self, stamp: int) -> Iterator[Any]:
        "The packets from a key frame that isn't shown after this stamp, or else from the start."
        if self.held is not None:
            return iter(self.held)
        back = 0
        while True:
            try:
                self.at_start = False
                self.container.seek(stamp - back, stream=self.stream)
            except require("av", "video").FFmpegError:
                break
            packets = self._packets()
            key = next((packet for packet in packets if packet.is_keyframe), None)
            if key is not None and key.pts is not None and key.pts <= stamp:
                return chain([key], packets)
            if stamp - back < self.stamp(0):
                break
            back = 2 * back or max(round(1 / self.tick), 1)
        return self.from_start()

    def frames(self, packets: Iterator[Any]) -> Iterator[Any]:
        "All that FFmpeg gives. What comes before the first key frame needn't make sense."
        seen_key = False
        for packet in packets:
            seen_key = seen_key or packet.is_keyframe
            try:
                yield from self.decoder.decode(packet)
            except require("av", "video").InvalidDataError:
                if seen_key:
                    raise
        yield from self.drain()

    def decodable(self, packets: list[Any]) -> set[int]:
        "The stamps of the frames that these packets give."
        frames = []
        for packet in packets:
            with suppress(require("av", "video").InvalidDataError):
                frames += [frame.pts for frame in self.decoder.decode(packet)]
        return {*frames, *(frame.pts for frame in self.drain())}

    def drain(self) -> list[Any]:
        "The frames that the decoder has held back. It can then start anew."
        frames: list[Any] = self.decoder.decode(None)
        self.decoder.flush_buffers()
        return frames

    def close(self) -> None:
        if self.container is not None:
            self.container.close()
