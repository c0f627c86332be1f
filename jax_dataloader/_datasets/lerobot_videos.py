"""Decode the frames at given times of long videos, which are kept open."""

from __future__ import annotations

import math
import os
import threading
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager
from itertools import chain
from typing import Any, BinaryIO

from jax_dataloader._base.checks import require
from jax_dataloader._codecs.video.frames import video_stream

MOST_OPEN = 32  # videos, for each thread that reads
_NEAR = 0.1  # seconds ahead, up to which decoding goes on without a seek


class OpenVideo:
    def __init__(self, file: str | BinaryIO) -> None:
        self.container = require("av", "video").open(file, metadata_errors="replace")
        self.stream = video_stream(self.container)

    def _from(self, latest: float) -> Iterator[Any]:
        "The frames from a key frame at or before this time."
        back = 0.0
        while True:
            target = max(latest - back, 0)
            self.container.seek(int(target / self.stream.time_base), stream=self.stream)
            frames = self.container.decode(self.stream)
            first = next(frames, None)
            if not target or (first is not None and first.time <= latest):
                return chain([first] if first else [], frames)
            back = 2 * back or 0.5  # the key frame is decoded before this time, but shown after it

    def frames_at(self, times: Sequence[float], tolerance: float) -> Iterator[tuple[float, Any]]:
        "Each of the times, once and in ascending order, with its frame."
        now = -math.inf
        frame = None
        for time in sorted(set(times)):
            if time - now > _NEAR:
                frames = self._from(time + tolerance)
                frame = None
            if frame is None or frame.time < time - tolerance:
                frame = next((each for each in frames if each.time >= time - tolerance), None)
            if frame is None or frame.time > time + tolerance:
                raise ValueError(f"it has no frame within {tolerance:.4f} s of {time:.4f} s.")
            yield time, frame
            now = time


class OpenVideos:
    """Opening a decoder is dear, so those that were used last are kept. One thread at a time has
    each. A copy starts with none, and so does a forked child, which shares its parent's offsets."""

    def __init__(self) -> None:
        self._pid = os.getpid()
        self._lock = threading.Lock()
        self._idle: list[tuple[Hashable, OpenVideo]] = []  # the last was used last
        self._readers = 0
        self._most_readers = 0

    def __reduce__(self) -> tuple[Any, ...]:
        return OpenVideos, ()

    def _leave_parents(self) -> None:
        if self._pid != os.getpid():
            vars(self).update(vars(OpenVideos()))

    def _take(self, key: Hashable) -> OpenVideo | None:
        self._leave_parents()
        with self._lock:
            self._readers += 1
            self._most_readers = max(self._most_readers, self._readers)
            for place in reversed(range(len(self._idle))):
                if self._idle[place][0] == key:
                    return self._idle.pop(place)[1]
        return None

    def _put_back(self, key: Hashable, video: OpenVideo | None) -> None:
        with self._lock:
            self._readers -= 1
            if video:
                self._idle.append((key, video))
            if len(self._idle) > MOST_OPEN * self._most_readers:
                self._idle.pop(0)[1].container.close()

    @contextmanager
    def using(self, key: Hashable, open_file: Callable[[], str | BinaryIO]) -> Iterator[OpenVideo]:
        video = self._take(key)
        try:
            video = video or OpenVideo(open_file())
            yield video
        except BaseException:
            if video:
                video.container.close()
            video = None
            raise
        finally:
            self._put_back(key, video)

    def close(self) -> None:
        "They are opened again when they are needed."
        self._leave_parents()
        with self._lock:
            while self._idle:
                self._idle.pop()[1].container.close()

    __del__ = close
