"""When each frame of a video is shown: by MP4's index, by the packets, or by decoding them all."""

from __future__ import annotations

import threading
from collections.abc import Callable, Hashable, Iterator
from itertools import chain, islice, pairwise
from typing import Any, NamedTuple

import numpy as np

from jax_dataloader._base.checks import Array
from jax_dataloader._codecs.containers import is_mp4
from jax_dataloader._codecs.encoded import Segment, version_of
from jax_dataloader._codecs.video.reader import Reader, Unreliable

LONG = 1000  # frames, from which on it pays not to read all packets for each clip
_MOST_KEPT = 2**22  # stamps, of all the timelines that are kept
_HEAD = 32  # packets, among which lie the frames that are shown before the first
# Each packet of theirs is a frame, except as `is_frame` says.
_COUNTABLE = {"h264", "hevc", "libdav1d", "vp8", "vp9", "mpeg1video", "mpeg2video", "mpeg4"}
_kept: dict[Hashable, Timeline] = {}
_lock = threading.Lock()


class Timeline(NamedTuple):
    stamps: Array  # ascending
    end: int  # of the last frame
    reordered: bool = False  # the stamps were seen to put the packets into another order


def remembered(reader: Reader, find: Callable[[], Timeline], way: str) -> Timeline:
    "A long file's timeline is found once in each process, as far as there is room."
    version = version_of(reader.file)
    timeline = _kept.get((version, way)) or find()
    if version is not None and len(timeline.stamps) >= LONG:
        with _lock:
            _kept[version, way] = timeline
            while sum(len(each.stamps) for each in _kept.values()) > _MOST_KEPT:
                del _kept[next(iter(_kept))]
    return timeline


def is_frame(codec: str, packet: Any) -> bool:
    if packet.pts is None:
        raise Unreliable
    if codec == "mpeg4" and packet.size < 12:  # it may be one that isn't coded
        raise Unreliable
    if codec == "vp8":
        return bool(memoryview(packet)[0] & 0x10)
    return not packet.is_discard


def _without_lost(reader: Reader, packets: Iterator[Any]) -> Iterator[Any]:
    "A video that was cut by copying may begin with frames that need others which are gone."
    head = []
    for packet in packets:
        head.append(packet)
        if packet.is_keyframe:
            break
    if not head:
        raise ValueError("its video has no frames.")
    key = head[-1]
    head += islice(packets, _HEAD)
    if any(packet.pts is None for packet in head):
        raise Unreliable
    if key is not head[0] or any(each.pts < key.pts and not each.is_discard for each in head):
        decoded = reader.decodable(head)
        head = [packet for packet in head if packet.pts >= key.pts or packet.pts in decoded]
    return chain(head, packets)


def _ending(stamps: Array, duration: int | None) -> int:
    "`duration` is that of the last frame, if the file gives it."
    if not duration:
        duration = int(stamps[-1] - stamps[-2]) if len(stamps) > 1 else 1
    return int(stamps[-1]) + duration


def by_packets(reader: Reader, segment: Segment | None) -> Timeline:
    "With a segment, only the frames around it."
    codec = reader.decoder.name
    if not (codec in _COUNTABLE or reader.decoder.codec.intra_only):
        raise Unreliable
    packets = reader.from_key(reader.stamp(segment.start)) if segment else reader.all_packets()
    stop = reader.stamp(segment.end) if segment else None
    stamps, keys = [], []
    duration = None
    for packet in _without_lost(reader, packets):
        if is_frame(codec, packet):
            stamps.append(packet.pts)
            duration = packet.duration
        if packet.is_keyframe:
            keys.append(packet.pts)
        if stop is not None and packet.dts is not None and packet.dts > stop:
            break
    ordered = np.unique(stamps)
    if not stamps or len(ordered) < len(stamps) or keys != sorted(keys):
        raise Unreliable
    return Timeline(ordered, _ending(ordered, duration), stamps != ordered.tolist())


def _even_steps(entries: Any) -> tuple[int, int]:
    "The step between an index's entries, and how many of them are shown."
    listed = []
    count = 0
    for entry in entries:
        listed.append(entry.timestamp)
        count += not entry.is_discard
    step = listed[1] - listed[0]
    if step <= 0 or (np.diff(listed) != step).any():
        raise Unreliable
    return step, count


def by_index(reader: Reader) -> Timeline:
    """Of a long MP4 file at a constant rate. Its index has only the times of decoding, so the stamps
    are held against the packets when those are read."""
    stream = reader.stream
    entries = stream.index_entries
    is_listed = is_mp4(reader.container) and min(stream.frames, len(entries)) >= LONG
    if not is_listed or reader.decoder.name not in _COUNTABLE - {"vp8", "mpeg4"}:
        raise Unreliable
    step, count = _even_steps(entries)
    head = list(islice(reader.from_start(), _HEAD))
    starts_whole = head[0].is_keyframe and all(p.pts >= head[0].pts or p.is_discard for p in head)
    if not starts_whole or abs(count * step - (stream.duration or 0)) > step:
        raise Unreliable
    stamps = stream.start_time + step * np.arange(count)
    reordered = any(a.pts > b.pts for a, b in pairwise(head))
    return Timeline(stamps, int(stamps[-1]) + step, reordered)


def by_decoding(reader: Reader, each: Callable[[Any], None]) -> Timeline:
    "`each` is shown every frame."
    found = []
    for frame in reader.frames(reader.from_start()):
        found.append(frame.pts)
        each(frame)
    if not found:
        raise ValueError("its video has no frames.")
    if None in found or len(set(found)) < len(found):
        step = 1 / (float(reader.stream.guessed_rate or 25) * reader.tick)
        stamps = reader.stamp(0) + (step * np.arange(len(found))).round().astype(np.int64)
    else:
        stamps = np.sort(found)
    return Timeline(stamps, _ending(stamps, None))
