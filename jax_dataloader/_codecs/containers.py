"""What sound and video share: opening a file with PyAV, and reading the packets of one stream."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any, BinaryIO

from jax_dataloader._base.checks import require
from jax_dataloader._codecs.encoded import RemoteFile
from jax_dataloader._codecs.framing import framing_of
from jax_dataloader._codecs.headers import Header, cut_short

# Their headers give the duration. Of some others, FFmpeg guesses it from the bit rate.
_WITH_DURATION = {"matroska,webm", "mxf", "nistsphere", "wv", "tta", "ape"}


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


def open_container(file: BinaryIO, header: Header) -> Any:
    "A playlist can't make it open other files."
    file.seek(0)
    container = require("av", "video").open(
        file,
        "r",
        header.format,
        container_options={"protocol_whitelist": "none"},
        metadata_errors="replace",
        buffer_size=8192 if isinstance(file, RemoteFile) else 32_768,  # a search reads many places
    )
    if is_mp4(container):
        lasts = [each.index_entries[-1] for each in container.streams if len(each.index_entries)]
        if any(entry.pos + entry.size > container.size for entry in lasts):
            container.close()
            raise cut_short()
    return container


def is_mp4(container: Any) -> bool:
    return "mp4" in container.format.name


def moving_pictures(container: Any) -> list[Any]:
    "Its video streams. FFmpeg lists cover art among them."
    cover = require("av", "video").stream.Disposition.attached_pic
    return [each for each in container.streams.video if not each.disposition & cover]


def best_of(container: Any, streams: Sequence[Any]) -> Any:
    "The track that FFmpeg chooses, unless it finds none or chooses cover art."
    best = container.streams.best(streams[0].type)
    return best if best in streams else streams[0]


def states_duration(container: Any, header: Header) -> bool:
    has_one = container.format.name in _WITH_DURATION and bool(container.duration)
    return has_one and not header.open_ended


def _pass_over_others(container: Any, stream: Any) -> None:
    "The other streams' bytes are then not read."
    for other in container.streams:
        if other.index != stream.index:
            other.discard = type(other.discard).all


def _checked(container: Any, file: BinaryIO, header: Header, from_start: bool) -> Iterator[Any]:
    "The packets of all streams. If they are read to the end, that must be where it belongs."
    framing = framing_of(container.format.name, file, header)
    # A seek may pass over the packet that ends last, such as a long subtitle's.
    sees_last = from_start or len(container.streams) == 1
    has_duration = sees_last and states_duration(container, header)
    ends: dict[Any, int] = {}
    for packet in container.demux():
        if framing:
            framing.see(packet)
        if has_duration and packet.pts is not None:
            end = packet.pts + (packet.duration or 0)
            ends[packet.stream] = max(ends.get(packet.stream, end), end)
        yield packet
    if framing:
        framing.finish()
    reached = max((end * each.time_base for each, end in ends.items()), default=None)
    if reached is not None and reached < container.duration / 1e6 - 0.5:
        raise cut_short()


def _unmarked(packets: Iterator[Any], grace: int) -> Iterator[Any]:
    "Refuses a packet that is marked as corrupt, unless a key frame is among the next `grace`."
    left = None
    for packet in packets:
        if left is not None:
            left = None if packet.is_keyframe else left - 1
        if packet.is_corrupt and left is None:
            left = grace
        if left == 0:
            break
        yield packet
    if left is not None:
        raise ValueError("the file is damaged or cut short.")


def packets_of(
    container: Any, stream: Any, file: BinaryIO, header: Header, from_start: bool
) -> Iterator[Any]:
    "From the container's position on."
    if is_mp4(container):
        _pass_over_others(container, stream)
    checked = _checked(container, file, header, from_start)
    packets = (p for p in checked if p.size and p.stream is stream)
    if stream.codec_context.name.startswith("pcm_") or header.open_ended:
        return packets  # they are read in blocks, of which the last is marked if it is short
    # Where MPEG-TS files were joined, the last frames before the joint are marked.
    return _unmarked(packets, grace=3 if container.format.name == "mpegts" else 0)
