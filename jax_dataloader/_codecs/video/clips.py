"""Decode chosen frames of a video, counted in the order in which they are shown.

The packets' times give that order without decoding. For each wanted frame, decoding starts at the
last key frame that isn't shown after it, unless the decoder has come that far already.
"""

from __future__ import annotations

import bisect
import io
from collections.abc import Callable
from typing import Any, TypeAlias

from jax_dataloader._base.checks import require
from jax_dataloader._codecs.images.picture import Picture
from jax_dataloader._codecs.video.frames import (
    as_damage_to,
    as_picture,
    video_stream,
    whole_packets,
)

Choose: TypeAlias = Callable[[int], list[int]]  # from the number of frames to those that are wanted


def _needed(packets: list[Any], times: list[int]) -> list[list[int]]:
    "The start and stop of runs of packets, each from a key frame, that give the frames of these increasing times."
    places = {packet.pts: place for place, packet in enumerate(packets)}
    keys = [place for place, packet in enumerate(packets) if packet.is_keyframe]
    key_times = [packets[place].pts for place in keys]
    runs: list[list[int]] = []
    for time in times:
        before = bisect.bisect_right(key_times, time)
        start = keys[before - 1] if before else 0
        if runs and start <= runs[-1][1]:
            runs[-1][1] = max(runs[-1][1], places[time] + 1)
        else:
            runs.append([start, places[time] + 1])
    return runs


def _decoded(decoder: Any, run: list[Any], wanted: set[int]) -> dict[int, Picture]:
    may_skip = decoder.name == "h264"  # dav1d reads the setting only once
    found = {}
    try:
        for packet in [*run, None]:
            if may_skip and packet is not None:
                decoder.skip_frame = "DEFAULT" if packet.pts in wanted else "NONREF"
            for frame in decoder.decode(packet):
                if frame.pts in wanted:
                    found[frame.pts] = as_picture(frame)
    finally:
        decoder.flush_buffers()
    return found


def _by_time(stream: Any, packets: list[Any], choose: Choose) -> list[Picture]:
    shown = sorted(packet.pts for packet in packets if not packet.is_discard)
    times = [shown[number] for number in choose(len(shown))]
    wanted = set(times)
    found: dict[int, Picture] = {}
    for start, stop in _needed(packets, sorted(wanted)):
        try:
            found |= _decoded(stream.codec_context, packets[start:stop], wanted)
        except require("av", "video").InvalidDataError:
            # In H.264's open groups, packets after a key frame may refer to those before it.
            found |= _decoded(stream.codec_context, packets[:stop], wanted)
    if len(found) < len(wanted):
        raise ValueError("the video is damaged: a frame that it lists can't be decoded.")
    return [found[time] for time in times]


def _by_count(stream: Any, packets: list[Any], choose: Choose) -> list[Picture]:
    "For packets without times, as AVI has them, all frames up to the last wanted one are decoded."
    numbers = choose(len(packets))
    frames = (frame for packet in [*packets, None] for frame in stream.codec_context.decode(packet))
    found = {
        n: as_picture(frame) for n, frame in zip(range(max(numbers) + 1), frames) if n in numbers
    }
    if max(numbers) not in found:
        raise ValueError("the video is damaged: it has fewer frames than it lists.")
    return [found[number] for number in numbers]


def decode_clip(data: bytes, choose: Choose) -> list[Picture]:
    with as_damage_to("video"), require("av", "video").open(io.BytesIO(data)) as container:
        stream = video_stream(container)
        packets = [packet for packet in whole_packets(container, stream) if packet.size]
        if not packets:
            raise ValueError("its video has no frames.")
        timed = container.format.name != "avi" and all(packet.pts is not None for packet in packets)
        return (_by_time if timed else _by_count)(stream, packets, choose)
