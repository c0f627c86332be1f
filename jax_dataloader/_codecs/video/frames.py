"""What clips and robots' cameras share: opening a stream, and turning its frames into pictures."""

from __future__ import annotations

import math
import sys
import threading
from importlib import import_module
from typing import Any

import numpy as np

from jax_dataloader._base.failures import Misuse
from jax_dataloader._codecs.containers import best_of, moving_pictures
from jax_dataloader._codecs.images.picture import Picture

MOST_SECONDS = 24 * 3600
MOST_FRAME_PIXELS = 2**26
# EXIF's numbers, by the upper left of a display matrix.
_ORIENTATIONS: dict[tuple[int, ...], int] = {
    (1, 0, 0, 1): 1,
    (-1, 0, 0, 1): 2,
    (-1, 0, 0, -1): 3,
    (1, 0, 0, -1): 4,
    (0, 1, 1, 0): 5,
    (0, 1, -1, 0): 6,
    (0, -1, -1, 0): 7,
    (0, -1, 1, 0): 8,
}
_own = threading.local()


def video_stream(container: Any) -> Any:
    "Its decoder has one thread, as the loader's workers run side by side."
    av = sys.modules["av"]
    streams = moving_pictures(container)
    if not streams:
        raise ValueError("it has no video stream.")
    stream = best_of(container, streams)
    if stream.codec_context is None:
        raise Misuse("PyAV has no decoder for its video.")
    if stream.width * stream.height > MOST_FRAME_PIXELS:
        raise ValueError(
            f"its frames of {stream.height:,} x {stream.width:,} have over {MOST_FRAME_PIXELS:,} pixels."
        )
    if (container.duration or 0) > MOST_SECONDS * av.time_base:
        raise ValueError(f"it lasts over {MOST_SECONDS // 3600} hours. Cut it.")
    stream.codec_context.thread_count = 1
    stream.codec_context.flags |= av.codec.context.Flags.unaligned  # or a left margin would stay
    stream.codec_context.options = {"err_detect": "explode"}
    return stream


def _orientation(frame: Any) -> int:
    # `frame.side_data` would make a cycle, which keeps the frame's pixels until the next collection.
    matrix = import_module("av.sidedata.sidedata").SideDataContainer(frame).get("DISPLAYMATRIX")
    if matrix is None:
        return 1
    a, b, _, c, d = np.frombuffer(matrix, np.int32)[:5].tolist()
    if not (a or c) or not (b or d):  # FFmpeg ignores such a matrix
        return 1
    first, second = math.hypot(a, c), math.hypot(b, d)
    turn = np.array([a / first, b / second, c / first, d / second])
    signs = turn.round().astype(int)
    orientation = _ORIENTATIONS.get(tuple(signs.tolist()))
    if orientation is None or np.abs(turn - signs).max() > 0.02:
        raise ValueError(
            f"it is to be shown turned by {frame.rotation} degrees, which is no right angle. "
            "Encode it again with FFmpeg, which turns it."
        )
    return orientation


def as_picture(frame: Any, height: int | None = None, width: int | None = None) -> Picture:
    "In RGB by the frame's own colour matrix and range, and upright."
    if frame.is_corrupt:
        raise ValueError("the video is damaged.")
    if not hasattr(_own, "converter"):  # it keeps its tables from frame to frame
        _own.converter = import_module("av.video.reformatter").VideoReformatter()
    rgb = _own.converter.reformat(frame, width, height, "rgb24", interpolation="BICUBIC", threads=1)
    picture = Picture(rgb.to_ndarray())
    picture.orientation = _orientation(frame)
    return picture
