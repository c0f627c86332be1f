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
from jax_dataloader._codecs.encoded import LEEWAY, Segment, open_encoded, split_segment
from jax_dataloader._codecs.headers import read_header

_MARGIN = 0.02  # seconds that are decoded beyond a crop, so that the resampler's edges don't show


class _Part(Recording):
    "A segment, as if it had been cut from the decoded samples."

    def __init__(self, whole: Recording, segment: Segment) -> None:
        self.whole = whole
        self.rate = whole.rate
        self.segment = segment
        self.start = round(segment.start * self.rate) - whole.delay
        self.stop = round(segment.end * self.rate) - whole.delay
        if self.stop == self.start:
            raise ValueError(f"{segment} is empty.")
        self.kept: Array | None = None

    def _check(self, end: int) -> None:
        "`end` is where its samples were seen to end."
        if end <= self.start or end < self.stop - LEEWAY * self.rate:
            self.segment.check_within((self.whole.count() + self.whole.delay) / self.rate)

    def _decoded(self, start: int, stop: int) -> Array:
        "These frames of the whole, with silence before a sound that starts late."
        samples = self.whole.read(max(start, 0), max(stop, 1))[: max(stop, 0)]
        if start < 0:
            return np.pad(samples, [(min(stop, 0) - start, 0), (0, 0)])
        return samples

    def count(self) -> int:
        if isinstance(self.whole, AnyRecording) and self.stop - self.start < 60 * self.rate:
            self.kept = self.read(0, None)  # which is quicker than finding the end of the whole
            return len(self.kept)
        end = min(self.whole.count(), self.stop)
        self._check(end)
        return end - self.start

    def read(self, start: int, stop: int | None) -> Array:
        if self.kept is not None:
            return self.kept[start:stop]
        first = self.start + start
        last = self.stop if stop is None else min(self.start + stop, self.stop)
        samples = self._decoded(first, last)
        if len(samples) < last - first:
            self._check(first + len(samples))
        return samples


@contextmanager
def open_recording(value: object) -> Iterator[Recording]:
    value, segment = split_segment(value)
    with as_damage_to("recording"), open_encoded(value) as file:
        recording: Recording | None
        if file is None:
            recording = Samples(value)
        else:
            header = read_header(file)
            recording = open_plain(file, header) if header.plain else None
            recording = recording or AnyRecording(file, header)
        with closing(recording):
            yield recording if segment is None else _Part(recording, segment)


def at_rate(samples: Array, given: int, rate: int, mono: bool) -> Array:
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


def cropped(recording: Recording, length: int, draw: float, rate: int, mono: bool) -> Array:
    "`length` samples of the whole at `rate`, from the start that `draw` chooses."
    total = int(recording.count() * rate / recording.rate + 0.5)  # as soxr rounds
    start = int(draw * (max(total - length, 0) + 1))
    margin = 0 if rate == recording.rate else math.ceil(_MARGIN * rate)
    # Decoding starts where a sample of the file and one of the result fall together.
    ratio = Fraction(recording.rate, rate)
    first = max(start - margin, 0) // ratio.denominator * ratio.denominator
    samples = recording.read(int(first * ratio), math.ceil((start + length + margin) * ratio))
    samples = at_rate(samples, recording.rate, rate, mono)[start - first :][:length]
    out = np.zeros((length, *samples.shape[1:]), np.float32)
    out[: len(samples)] = samples
    return out


def seconds_of(value: object) -> float:
    with open_recording(value) as recording:
        return (recording.count() + recording.delay) / recording.rate
