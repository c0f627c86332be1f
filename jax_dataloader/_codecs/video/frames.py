"""What clips and robots' cameras share: opening a stream, and turning its frames into pictures."""

from __future__ import annotations

import math
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from importlib import import_module
from typing import Any

from jax_dataloader._base.checks import require
from jax_dataloader._base.failures import Misuse
from jax_dataloader._codecs.images.picture import Picture

MOST_SECONDS = 24 * 3600
MOST_FRAME_PIXELS = 2**26
_ORIENTATIONS = {90: 8, 180: 3, 270: 6}  # EXIF's numbers, by the degrees to turn to the left
_own = threading.local()


@contextmanager
def as_damage_to(what: str) -> Iterator[None]:
    "FFmpeg gives some damage the number of a system's error."
    try:
        yield
    except require("av", "video").FFmpegError as error:
        if isinstance(error, MemoryError | FileNotFoundError | PermissionError):
            raise
        raise ValueError(
            f"the {what} is damaged, cut short or of no known format: {error.strerror}."
        ) from None


def video_stream(container: Any) -> Any:
    "Its decoder has one thread, as the loader's workers run side by side."
    av = sys.modules["av"]
    covers = av.stream.Disposition.attached_pic
    stream = next((each for each in container.streams.video if not each.disposition & covers), None)
    if stream is None:
        raise ValueError("it has no video stream.")
    if stream.codec_context is None:
        raise Misuse("PyAV has no decoder for its video.")
    if stream.width * stream.height > MOST_FRAME_PIXELS:
        raise ValueError(
            f"its frames of {stream.height:,} x {stream.width:,} have over {MOST_FRAME_PIXELS:,} pixels."
        )
    if (container.duration or 0) > MOST_SECONDS * av.time_base:
        raise ValueError(f"it lasts over {MOST_SECONDS // 3600} hours. Cut it.")
    stream.codec_context.thread_count = 1
    stream.codec_context.options = {"err_detect": "explode"}
    return stream


def whole_packets(container: Any, stream: Any) -> list[Any]:
    "All of a stream's packets, and last the empty one that drains its decoder."
    packets = []
    lasts: dict[int, Any] = {}  # by stream, the packet that is shown last
    for packet in container.demux():
        index = packet.stream.index
        if index == stream.index:
            packets.append(packet)
        if packet.pts is not None and (index not in lasts or packet.pts > lasts[index].pts):
            lasts[index] = packet
    end = max(((p.pts + (p.duration or 0)) * p.time_base for p in lasts.values()), default=math.inf)
    # Matroska lists no frames, and only says how long it is.
    ends_early = not stream.frames and end < (container.duration or 0) / 1e6 - 0.5
    listed = len(stream.index_entries) if "mp4" in container.format.name else 0
    if ends_early or len(packets) <= listed or any(packet.is_corrupt for packet in packets):
        raise ValueError("the file is cut short.")
    return packets


def as_picture(frame: Any) -> Picture:
    "In RGB by the frame's own colour matrix and range, and upright."
    if frame.is_corrupt:
        raise ValueError("the video is damaged.")
    if not hasattr(_own, "converter"):  # it keeps its tables from frame to frame
        _own.converter = import_module("av.video.reformatter").VideoReformatter()
    picture = Picture(_own.converter.reformat(frame, format="rgb24", threads=1).to_ndarray())
    picture.orientation = _ORIENTATIONS.get(round(frame.rotation) % 360, 1)
    return picture
