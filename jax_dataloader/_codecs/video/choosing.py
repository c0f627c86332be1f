"""Which frames a clip has. They are numbered from 0, within the video or its segment."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from jax_dataloader._base.checks import Array
from jax_dataloader._codecs.encoded import Segment

MOST_FRAMES = 2**16  # of one row
MOST_BYTES = 2**32
_ROUNDING = 0.00101  # seconds; Matroska keeps its times in thousandths
_STILL = 0.1  # seconds for which an earlier frame must stay in a segment to belong to it


class Shown(NamedTuple):
    "When the frames of a video are shown, in seconds."

    times: Array
    end: float

    def _rounding(self) -> float:
        return min(_ROUNDING, float(self.end - self.times[0]) / len(self.times) / 4)

    def at(self, times: Array) -> Array:
        "The frame that is shown at each time."
        return np.maximum(self.times.searchsorted(times + self._rounding(), "right") - 1, 0)

    def last_start(self, seconds: float) -> float:
        "Of a clip of so many seconds, such that rounding doesn't take it past the end."
        return self.end - seconds - 1.5 * self._rounding()

    def within(self, segment: Segment) -> tuple[int, Shown]:
        "The frames that begin in a segment, and the number of the first."
        first, stop = self.times.searchsorted(np.subtract(segment, self._rounding())).tolist()
        if first and (first == stop or self.times[first] > segment.start + _STILL):
            first -= 1
        if first == stop or segment.start >= self.end:
            raise ValueError(f"{segment} is empty: no frame is shown in it.")
        times = np.maximum(self.times[first:stop], segment.start)
        return first, Shown(times, min(segment.end, self.end))


def strided(count: int, starts: Array, frames: int, stride: int) -> Array:
    return np.minimum(starts[..., None] + min(stride, count) * np.arange(frames), count - 1)


def by_rate(shown: Shown, starts: Array, frames: int, fps: float) -> Array:
    "A start moves back to that of its frame if that is near, so that equal rates stay in step."
    begun = shown.times[shown.at(starts)]
    starts = np.where(starts - begun < 1 / fps, begun, starts)
    return shown.at(starts[..., None] + np.arange(frames) / fps)


def one_of_each_part(count: int, draws: Array) -> Array:
    bounds = np.arange(len(draws) + 1) * count // len(draws)
    numbers: Array = bounds[:-1] + (draws * np.diff(bounds)).astype(int)
    return numbers


def check_room(count: int, frame: Array) -> None:
    size = count * frame.nbytes
    if size > MOST_BYTES:
        raise ValueError(
            f"{count:,} frames of {frame.shape[0]:,} x {frame.shape[1]:,} take "
            f"{size / 2**30:,.0f} GiB, and a row may take {MOST_BYTES >> 30}. Take fewer, or pass a "
            "crop that makes them smaller."
        )
