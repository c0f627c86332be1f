"""Decode a recording, or a part of it, as float32 at a chosen rate.

soundfile reads WAV, FLAC, MP3, Ogg and Opus, and PyAV reads M4A.
"""

from __future__ import annotations

import io
import math
import os
import re
import sys
import tempfile
from collections.abc import Mapping
from fractions import Fraction
from typing import Any, BinaryIO, cast

import numpy as np

from jax_dataloader._base.checks import Array, require
from jax_dataloader._base.failures import Misuse
from jax_dataloader._codecs.media import encoded_bytes, refuse_row
from jax_dataloader._codecs.video.frames import as_damage_to, whole_packets

MOST_SAMPLES = 2**29  # that are decoded at once, in all channels: three hours of 48 kHz
_MARGIN = 0.02  # seconds that are decoded beyond a crop, so that the resampler's edges don't show


class Recording:
    "Samples in memory, as (frames, channels)."

    def __init__(self, samples: Array, rate: int) -> None:
        self.samples = samples
        self.rate = rate
        self.frames = len(samples)

    def read(self, start: int, stop: int) -> Array:
        return self.samples[start:stop]

    def close(self) -> None:
        pass


def _check_length(samples: float) -> None:
    if samples > MOST_SAMPLES:
        raise ValueError(
            f"it has {samples:,.0f} samples, and at most {MOST_SAMPLES:,} are decoded at once. Crop it, "
            "or cut the file."
        )


def _as_file(data: bytes) -> BinaryIO:
    "libsndfile would take the GIL for each read of a Python object."
    if sys.platform == "linux":
        file = open(os.memfd_create("audio"), "w+b")  # noqa: SIM115
    else:
        file = tempfile.TemporaryFile()  # noqa: SIM115
    file.write(data)
    file.seek(0)
    return file


def _is_cut_short(data: bytes, sound: Any) -> bool:
    "libsndfile would read what is there in silence."
    if sound.format == "OGG":
        page = data[data.rfind(b"OggS\0") :]
        segments = page[26] if len(page) > 26 else 255
        return len(page) < 27 + segments + sum(page[27 : 27 + segments]) or not page[5] & 4
    if sound.format == "MP3":
        promised = _promised_bytes(data)
        return promised is not None and promised > len(data)
    found = re.search(r"data : (\d+) \(should be (\d+)\)", sound.extra_info)
    # A program that writes to a pipe gives the largest size.
    return bool(found and int(found[2]) < int(found[1]) < 0x7FFF0000)


def _promised_bytes(data: bytes) -> int | None:
    "By an MP3's Xing header, if it has one with the counts of its frames and bytes."
    start = 0
    if data.startswith(b"ID3"):
        start = 10 + sum(byte << 7 * (3 - i) for i, byte in enumerate(data[6:10]))
    found = re.search(
        rb"(?:Xing|Info)\0\0\0[\x03\x07\x0b\x0f].{4}(.{4})", data[start : start + 64], re.S
    )
    return int.from_bytes(found[1]) if found else None


class _SoundFile(Recording):
    def __init__(self, data: bytes) -> None:
        soundfile = require("soundfile", "audio")
        self.error_type = soundfile.LibsndfileError
        with _as_file(data) as file:
            try:
                self.sound = soundfile.SoundFile(os.dup(file.fileno()))
            except self.error_type as error:
                raise ValueError(
                    f"it is damaged, or no audio of a known format: {error.error_string}"
                ) from None
        self.rate = self.sound.samplerate
        self.frames = self.sound.frames
        if _is_cut_short(data, self.sound):
            raise ValueError("the recording is cut short.")

    def read(self, start: int, stop: int) -> Array:
        stop = min(stop, self.frames)
        _check_length((stop - start) * self.sound.channels)
        try:
            if start:
                self.sound.seek(start)
            samples: Array = self.sound.read(stop - start, "float32", always_2d=True)
        except self.error_type as error:
            raise ValueError(
                f"the recording is damaged or cut short: {error.error_string}"
            ) from None
        length_is_a_guess = self.sound.format == "MP3"
        if len(samples) < stop - start and not length_is_a_guess:
            raise ValueError("the recording is cut short.")
        return samples

    def close(self) -> None:
        self.sound.close()


def _from_container(data: bytes) -> Recording:
    av = require("av", "video")
    with as_damage_to("recording"), av.open(io.BytesIO(data)) as container:
        if not container.streams.audio:
            raise ValueError("it has no audio stream.")
        stream = container.streams.audio[0]
        _check_length((container.duration or 0) / av.time_base * stream.rate * stream.channels)
        planar = av.AudioResampler("fltp")
        frames = (frame for packet in whole_packets(container, stream) for frame in packet.decode())
        pieces = [each.to_ndarray() for frame in frames for each in planar.resample(frame)]
        if not pieces:
            raise ValueError("its audio stream is empty.")
        return Recording(np.concatenate(pieces, 1).T, stream.rate)


def _from_samples(value: Any) -> Recording:
    if not (isinstance(value, Mapping) and {"array", "sampling_rate"} <= value.keys()):
        refuse_row(value, "a recording")
        raise Misuse(
            "A recording must be bytes, a path, or {'array': samples, 'sampling_rate': rate}, but "
            f"got {value!r:.60}."
        )
    samples = np.asarray(value["array"])
    if samples.dtype.kind != "f":
        raise Misuse(
            f"The samples are {samples.dtype}. Scale them to floats, as by dividing by 32768."
        )
    shaped = samples[:, None] if samples.ndim == 1 else samples
    return Recording(shaped.astype(np.float32), int(value["sampling_rate"]))


def open_recording(value: object) -> Recording:
    data = encoded_bytes(value)
    if data is None:
        return _from_samples(value)
    is_container = data[4:8] == b"ftyp" or data.startswith(b"\x1a\x45\xdf\xa3")  # MP4, Matroska
    return _from_container(data) if is_container else _SoundFile(data)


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
    _check_length(samples.size * rate / given)
    return cast(Array, require("soxr", "audio").resample(samples, given, rate))


def cropped(recording: Recording, length: int, draw: float, rate: int, mono: bool) -> Array:
    "`length` samples of the whole at `rate`, from the start that `draw` chooses."
    total = round(recording.frames * rate / recording.rate)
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
