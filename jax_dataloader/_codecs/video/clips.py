"""Decode chosen frames of a video, counted in the order in which they are shown.

The packets' times give that order without decoding. For each wanted frame, decoding starts at the
last key frame that isn't shown after it, unless the decoder has come that far already. If the frames
don't come as those times say, the whole video is decoded, and its frames are counted.
"""

from __future__ import annotations

import math
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import closing, suppress
from functools import partial
from itertools import islice
from typing import Any, BinaryIO, NamedTuple, TypeAlias, cast

import numpy as np

from jax_dataloader._base.checks import Array, require
from jax_dataloader._codecs.containers import as_damage_to, is_mp4, states_duration
from jax_dataloader._codecs.encoded import Segment, open_encoded
from jax_dataloader._codecs.images.picture import Picture
from jax_dataloader._codecs.video.choosing import Shown, check_room
from jax_dataloader._codecs.video.frames import as_picture
from jax_dataloader._codecs.video.reader import Reader, Unreliable
from jax_dataloader._codecs.video.timeline import (
    Timeline,
    by_decoding,
    by_index,
    by_packets,
    is_frame,
    remembered,
)

_FAR = 10  # seconds ahead, from which on a seek is better than reading on
_MOST_DRAWN = 2**19  # pixels of the frames that are cropped together
_MOST_HELD = 2**26  # pixels of the frames that are held while they are counted
Found: TypeAlias = Iterable[Any]  # the wanted frames, in order


class Clip(NamedTuple):
    frames: Array
    times: Array


class Request(NamedTuple):
    segment: Segment | None
    choose: Callable[[Shown], Array]  # the numbers of the wanted frames, in any shape
    draw: Callable[[list[Picture]], Array]


class _Run:
    "Packets that are decoded from one key frame on. It checks that the frames come as listed."

    def __init__(self, reader: Reader, timeline: Timeline, wanted: set[int], start: int) -> None:
        self.reader = reader
        self.wanted = wanted
        self.stamps = timeline.stamps
        self.start = start  # frames that are shown before this may lack what they refer to
        # dav1d reads this setting only once.
        self.skips = reader.decoder.name == "h264" and timeline.reordered and not reader.lenient
        self.fed: set[int] = set()
        self.seen: list[int] = []

    def _checked(self, frames: list[Any]) -> Iterator[Any]:
        "Those of these frames that are wanted."
        for frame in frames:
            stamp = frame.pts
            if stamp is None or (self.seen and stamp <= self.seen[-1]):
                raise Unreliable
            if stamp >= self.start:
                if frame.is_corrupt:
                    raise ValueError("the video is damaged.")
                self.seen.append(stamp)
                if stamp in self.wanted:
                    yield frame

    def feed(self, packets: list[Any]) -> Iterator[Any]:
        decoder = self.reader.decoder
        codec = decoder.name
        self.fed.update(p.pts for p in packets if is_frame(codec, p) and p.pts >= self.start)
        for packet in packets:
            if self.skips:
                decoder.skip_frame = "DEFAULT" if packet.pts in self.wanted else "NONREF"
            if frames := decoder.decode(packet):
                yield from self._checked(frames)

    def finish(self) -> Iterator[Any]:
        yield from self._checked(self.reader.drain())
        due = self.fed & self.wanted if self.skips else self.fed
        fed = list(self.fed)
        listed = self.stamps.take(self.stamps.searchsorted(fed), mode="clip").tolist()
        if listed != fed or not due.issubset(self.seen):
            raise Unreliable


def _up_to(packets: Iterator[Any], stamp: int) -> tuple[list[Any], bool]:
    "The next packets that this frame needs, and whether a key frame has made some needless."
    needed: list[Any] = []
    skipped = False
    for packet in packets:
        if packet.pts is None:
            break
        if packet.is_keyframe and packet.pts <= stamp and needed:
            needed, skipped = [], True
        needed.append(packet)
        if packet.pts == stamp:
            return needed, skipped
    raise Unreliable


def _runs(reader: Reader, timeline: Timeline, wanted: set[int]) -> Iterator[Any]:
    "The frames of these stamps."
    run = None
    now = 0
    for stamp in sorted(wanted):
        if run and stamp in run.fed:
            continue
        if run and (stamp - now) * reader.tick > _FAR:
            yield from run.finish()
            run = None
        if run is None:
            packets = reader.from_key(stamp)
        needed, skipped = _up_to(packets, stamp)
        if run and skipped:
            yield from run.finish()
            run = None
        if run is None:
            start = min(needed[0].pts, stamp) if needed[0].is_keyframe else stamp
            run = _Run(reader, timeline, wanted, start)
        yield from run.feed(needed)
        now = stamp
    if run:
        yield from run.finish()


def _by_time(reader: Reader, timeline: Timeline, numbers: list[int]) -> Found:
    stamps = timeline.stamps
    due = deque(stamps[numbers].tolist())
    wanted = set(due)
    if not timeline.reordered:
        # The stamps may be those of decoding, as AVI has them. The next frame then comes too early.
        wanted.update(stamps.take(np.add(numbers, 1), mode="clip").tolist())
    for frame in _runs(reader, timeline, wanted):
        if due and frame.pts == due[0]:
            due.popleft()
            yield frame
    if due:
        raise Unreliable


def _clip(
    reader: Reader, request: Request, timeline: Timeline, find: Callable[[list[int]], Found]
) -> Clip:
    times = reader.seconds(timeline.stamps)
    end = timeline.end * reader.tick - reader.origin
    first, shown = 0, Shown(times, end)
    if request.segment:
        request.segment.check_within(max(end, reader.stated_seconds))
        first, shown = shown.within(request.segment)
    numbers = first + request.choose(shown)
    wanted, places = np.unique(numbers, return_inverse=True)
    pictures = (as_picture(frame, *reader.shape) for frame in find(wanted.tolist()))
    at_once = max(_MOST_DRAWN // max(math.prod(reader.shape), 1), 1)
    drawn = np.empty(0)
    done = 0
    while some := list(islice(pictures, at_once)):
        piece = request.draw(some)
        some.clear()  # the next frames then use their memory
        if not done:
            check_room(numbers.size, piece[0])
            drawn = np.empty((len(wanted), *piece.shape[1:]), piece.dtype)
        drawn[done : done + len(piece)] = piece
        done += len(piece)
    if done < len(wanted):
        raise ValueError("the video is damaged: it has fewer frames than it lists.")
    if not np.array_equal(places.ravel(), np.arange(numbers.size)):
        drawn = drawn[places.ravel()]
    return Clip(drawn.reshape(*numbers.shape, *drawn.shape[1:]), times[numbers])


def _timed(reader: Reader, request: Request, timeline: Timeline) -> Clip:
    find = partial(_by_time, reader, timeline)
    try:
        return _clip(reader, request, timeline, find)
    except require("av", "video").InvalidDataError:
        if reader.lenient or reader.decoder.name != "h264":
            raise
    reader.relax()
    return _clip(reader, request, timeline, find)


def _counted(reader: Reader, request: Request) -> Clip:
    held: list[Any] = []
    room = _MOST_HELD // max(math.prod(reader.shape), 1)

    def hold(frame: Any) -> None:
        if len(held) < room:
            held.append(frame)

    def find(numbers: list[int]) -> Found:
        frames = held if numbers[-1] < len(held) else reader.frames(reader.from_start())
        wanted = set(numbers)
        for number, frame in zip(range(numbers[-1] + 1), frames, strict=False):
            if frame.is_corrupt:
                raise ValueError("the video is damaged.")
            if number in wanted:
                yield frame

    reader.relax()
    timeline = remembered(reader, partial(by_decoding, reader, hold), "decoding")
    return _clip(reader, request, timeline, find)


def _by_packets(reader: Reader, segment: Segment | None) -> Timeline:
    if segment:
        return by_packets(reader, segment)
    return remembered(reader, partial(by_packets, reader, None), "packets")


def decode_clip(file: BinaryIO, request: Request) -> Clip:
    with as_damage_to("video"), closing(Reader(file)) as reader:
        if request.segment is None:
            with suppress(Unreliable):
                index = remembered(reader, partial(by_index, reader), "index")
                return _timed(reader, request, index)
        with suppress(Unreliable):
            return _timed(reader, request, _by_packets(reader, request.segment))
        return _counted(reader, request)


def seconds_of(value: object) -> float:
    "By the header if that gives it, and otherwise by the frames."
    with (
        as_damage_to("video"),
        open_encoded(value) as file,
        closing(Reader(cast(BinaryIO, file))) as reader,
    ):
        if is_mp4(reader.container) and reader.stream.frames and reader.stated_seconds:
            return float(reader.stated_seconds)
        if states_duration(reader.container, reader.header):
            return float(reader.stated_seconds - reader.origin)
        try:
            timeline = by_packets(reader, None)
        except Unreliable:
            reader.relax()
            timeline = by_decoding(reader, lambda frame: None)
        return float(timeline.end * reader.tick - reader.origin)
