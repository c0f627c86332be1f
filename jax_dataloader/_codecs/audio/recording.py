"""What the ways to read a recording have in common."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np

from jax_dataloader._base.checks import Array
from jax_dataloader._base.failures import Misuse
from jax_dataloader._codecs.media import refuse_row

MOST_SAMPLES = 2**29  # that are decoded at once, in all channels: three hours of 48 kHz


def check_length(samples: float) -> None:
    if samples > MOST_SAMPLES:
        raise ValueError(
            f"it has {samples:,.0f} samples or more, and at most {MOST_SAMPLES:,} are decoded at "
            "once. Crop it, or take segments of it."
        )


class Recording:
    "A frame is one sample of each channel."

    rate: int
    delay = 0  # frames by which the sound of a video starts after the file does
    video_seconds = 0.0  # of the video that the sound belongs to, which may outlast it

    def count(self) -> int:
        "Its frames."
        raise NotImplementedError

    def read(self, start: int, stop: int | None) -> Array:
        "float32 of (frames, channels). They are fewer if the recording ends before `stop`."
        raise NotImplementedError

    def close(self) -> None:
        pass


class Samples(Recording):
    "Samples in memory."

    def __init__(self, value: Any) -> None:
        if not (isinstance(value, Mapping) and {"array", "sampling_rate"} <= value.keys()):
            if not (isinstance(value, tuple) and value and isinstance(value[0], np.ndarray)):
                refuse_row(value, "a recording")
            raise Misuse(
                "A recording must be bytes, a path, or {'array': samples, 'sampling_rate': rate}, "
                f"but got {value!r:.60}."
            )
        samples = np.asarray(value["array"])
        if samples.dtype.kind != "f":
            raise Misuse(
                f"The samples are {samples.dtype}. Scale them to floats, as by dividing by 32768."
            )
        if samples.ndim not in (1, 2):
            raise Misuse(f"The samples must have one or two axes, but have shape {samples.shape}.")
        if samples.ndim == 1:
            samples = samples[:, None]
        elif 0 < len(samples) < samples.shape[1] or not samples.shape[1]:
            samples = samples.T
        self.samples = samples
        rate = np.asarray(value["sampling_rate"])
        if rate.shape or rate.dtype.kind not in "iuf" or not rate >= 1:
            raise Misuse(f"sampling_rate must be a positive number, but is {rate.tolist()!r:.60}.")
        self.rate = int(rate)

    def count(self) -> int:
        return len(self.samples)

    def read(self, start: int, stop: int | None) -> Array:
        return self.samples[start:stop].astype(np.float32)
