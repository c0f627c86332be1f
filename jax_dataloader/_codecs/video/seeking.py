"""Decode the frames at given times of long videos, which are kept open."""

from __future__ import annotations

import math
import threading
from collections.abc import Callable, Hashable, Iterator, Sequence
from itertools import chain
from typing import Any, BinaryIO

from jax_dataloader._base.checks import require
from jax_dataloader._codecs.images.picture import Picture
from jax_dataloader._codecs.video.frames import as_damage_to, as_picture, video_stream

TOLERANCE = 1e-4  # seconds
MOST_OPEN = 32  # videos in each thread
_NEAR = 0.1  # seconds ahead, up to which decoding goes on without a seek
_own = threading.local()


class OpenVideo:
    def __init__(self, file: str | BinaryIO) -> None:
        self.container = require("av", "video").open(file)
        self.stream = video_stream(self.container)

    def _from(self, time: float) -> Iterator[Any]:
        "The frames from a key frame at or before this time."
        back = 0.0
        while True:
            target = max(time + TOLERANCE - back, 0)
            self.container.seek(int(target / self.stream.time_base), stream=self.stream)
            frames = self.container.decode(self.stream)
            first = next(frames, None)
            if not target or (first is not None and first.time <= time + TOLERANCE):
                return chain([first] if first else [], frames)
            back = 2 * back or 0.5  # the key frame is decoded before this time, but shown after it

    def pictures(self, times: Sequence[float]) -> list[Picture]:
        found = {}
        now = -math.inf
        for time in sorted(set(times)):
            if time - now > _NEAR:
                frames = self._from(time)
            frame = next((each for each in frames if each.time >= time - TOLERANCE), None)
            if frame is None or frame.time > time + TOLERANCE:
                raise ValueError(f"it has no frame within {TOLERANCE} s of {time:.4f} s.")
            found[time] = as_picture(frame)
            now = time
        return [found[time] for time in times]


def pictures_at(
    key: Hashable, open_file: Callable[[], str | BinaryIO], times: Sequence[float]
) -> list[Picture]:
    "Opening a decoder is dear, so each thread keeps those that it has used last."
    kept: dict[Hashable, OpenVideo] = vars(_own).setdefault("videos", {})
    with as_damage_to("video"):
        video = kept.pop(key, None) or OpenVideo(open_file())
        try:
            pictures = video.pictures(times)
        except BaseException:
            video.container.close()
            raise
    kept[key] = video
    if len(kept) > MOST_OPEN:
        kept.pop(next(iter(kept))).container.close()
    return pictures
