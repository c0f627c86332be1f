"""Decode a recording, a segment of it or a crop of that, as float32 at a chosen rate."""

from __future__ import annotations

import math
from collections.abc import Iterator
from contextlib import closing, contextmanager
from fractions import Fraction
from typing import cast

import numpy as np

from jax_dataloader._base.checks import Array, require
from jax_dataloader._codecs.audio.ffmpeg import AnyRecording
from jax_dataloader._codecs.audio.recording import Recording, Samples, check_length
from jax_dataloader._codecs.audio.sndfile import open_plain
from jax_dataloader._codecs.containers import as_damage_to
from jax_dataloader._codecs.encoded import Segment, open_encoded, split_segment
from jax_dataloader._codecs.headers import read_header

_MARGIN = 0.02  # seconds that are decoded beyond a crop, so that the resampler's edges don't show
_SHORT = 60  # seconds of a segment, which is quicker to decode than the end of its file is to find


@contextmanager
def open_recording(value: object) -> Iterator[Recording]:
    with as_damage_to("recording"), open_encoded(value) as file:
        recording: Recording | None
        if file is None:
            recording = Samples(value)
        else:
            header = read_header(file)
            recording = open_plain(file, header) if header.plain else None
            recording = recording or AnyRecording(file, header)
        with closing(recording):
            yield recording


def _at_rate(samples: Array, given: int, rate: int, mono: bool) -> Array:
    if mono:
        channels = samples.shape[1]
        samples = (
            samples[:, 0]
            if channels == 1
            else samples @ np.full(channels, 1 / channels, np.float32)
        )
    if given == rate or not len(samples):
        return np.ascontiguousarray(samples)
    check_length(samples.size * rate / given)
    return cast(Array, require("soxr", "audio").resample(samples, given, rate))


def _seconds(recording: Recording) -> float:
    return (recording.count() + recording.delay) / recording.rate


def seconds_of(value: object) -> float:
    with open_recording(value) as recording:
        return _seconds(recording)


def _file_seconds(recording: Recording) -> float:
    return max(_seconds(recording), recording.video_seconds)


def file_seconds_of(value: object) -> float:
    "Up to where a segment may reach."
    with open_recording(value) as recording:
        return _file_seconds(recording)


def _padded(samples: Array, length: int) -> Array:
    out = np.zeros((length, *samples.shape[1:]), np.float32)
    out[: len(samples)] = samples
    return out


class _Resampled:
    "A recording at another rate. Any part of it is that part of the whole."

    def __init__(self, recording: Recording, rate: int, mono: bool) -> None:
        self.recording = recording
        self.rate = rate
        self.mono = mono

    def count(self) -> int:
        return int(self.recording.count() * self.rate / self.recording.rate + 0.5)  # as soxr rounds

    def read(self, start: int, stop: int) -> Array:
        "Silence comes before a sound that starts late. At its end, the samples are fewer."
        if start < 0:
            samples = self.read(0, max(stop, 1))[: max(stop, 0)]
            silence = np.zeros((min(stop, 0) - start, *samples.shape[1:]), np.float32)
            return np.concatenate([silence, samples])
        given = self.recording.rate
        margin = 0 if self.rate == given else math.ceil(_MARGIN * self.rate)
        # Decoding starts where a sample of the file and one of the result fall together.
        ratio = Fraction(given, self.rate)
        first = max(start - margin, 0) // ratio.denominator * ratio.denominator
        samples = self.recording.read(int(first * ratio), math.ceil((stop + margin) * ratio))
        return _at_rate(samples, given, self.rate, self.mono)[start - first : stop - first]

    def bounds(self, segment: Segment) -> tuple[int, int]:
        "Segments of one duration have one length."
        length = round((segment.end - segment.start) * self.rate)
        if not length:
            raise ValueError(f"{segment} is empty.")
        start = round((segment.start - self.recording.delay / self.recording.rate) * self.rate)
        return start, start + length

    def part(self, segment: Segment) -> Array:
        start, stop = self.bounds(segment)
        samples = self.read(start, stop)
        if len(samples) < stop - start:
            segment.check_within(_file_seconds(self.recording))
            if self.recording.video_seconds:  # silence follows a sound that ends early
                check_length((stop - start) * math.prod(samples.shape[1:]))
                return _padded(samples, stop - start)
        return samples

    def crop(self, segment: Segment | None, length: int, draw: float) -> Array:
        def chosen(start: int, stop: int) -> tuple[int, int]:
            start += int(draw * (max(stop - start - length, 0) + 1))
            return start, min(start + length, stop)

        if segment is None:
            return self.read(*chosen(0, self.count()))
        if isinstance(self.recording, AnyRecording) and segment.end - segment.start < _SHORT:
            samples = self.part(segment)
            return samples[slice(*chosen(0, len(samples)))]
        segment.check_within(_file_seconds(self.recording))
        start, stop = self.bounds(segment)
        if not self.recording.video_seconds:
            stop = min(stop, self.count())
        return self.read(*chosen(start, stop))


def decoded(value: object, rate: int, mono: bool) -> Array:
    value, segment = split_segment(value)
    with open_recording(value) as recording:
        if segment is None:
            return _at_rate(recording.read(0, None), recording.rate, rate, mono)
        return _Resampled(recording, rate, mono).part(segment)


def cropped(value: object, length: int, draw: float, rate: int, mono: bool) -> Array:
    "`length` samples of the whole or its segment, from the start that `draw` chooses."
    value, segment = split_segment(value)
    with open_recording(value) as recording:
        samples = _Resampled(recording, rate, mono).crop(segment, length, draw)
    return _padded(samples, length)
