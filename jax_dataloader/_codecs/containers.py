"""What sound and video share: opening a file with PyAV, and reading the packets of one stream."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, BinaryIO

from jax_dataloader._base.checks import require
from jax_dataloader._codecs.encoded import RemoteFile
from jax_dataloader._codecs.headers import Header, check_elements, cut_short

# Their headers give the duration. Of some others, FFmpeg guesses it from the bit rate.
_WITH_DURATION = {"matroska,webm", "nistsphere", "wv", "tta", "ape"}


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


def states_duration(container: Any, header: Header) -> bool:
    has_one = container.format.name in _WITH_DURATION and bool(container.duration)
    return has_one and not header.open_ended


def _pass_over_others(container: Any, stream: Any) -> None:
    "The other streams' bytes are then not read."
    for other in container.streams:
        if other.index != stream.index:
            other.discard = type(other.discard).all


def _check_end(missing: float, file: BinaryIO, header: Header) -> None:
    "`missing` are the seconds by which the packets end before the header says."
    if missing <= 0.5:
        return
    if not header.open_ended:
        raise cut_short()
    check_elements(file)  # what is cut into a pipe keeps its original's duration


def packets_of(container: Any, stream: Any, file: BinaryIO, header: Header) -> Iterator[Any]:
    "From the container's position on. If they are read to the end, that must be where it belongs."
    has_duration = container.format.name in _WITH_DURATION and container.duration
    in_blocks = stream.codec_context.name.startswith("pcm_") or header.open_ended
    if is_mp4(container):
        _pass_over_others(container, stream)
    ends: dict[Any, int] = {}
    for packet in container.demux():
        if has_duration and packet.pts is not None:
            end = packet.pts + (packet.duration or 0)
            ends[packet.stream] = max(ends.get(packet.stream, end), end)
        if packet.size and packet.stream is stream:
            if packet.is_corrupt and not in_blocks:  # of which the last may well be short
                raise ValueError("the file is damaged or cut short.")
            yield packet
    if ends:
        reached = max(end * each.time_base for each, end in ends.items())
        _check_end(container.duration / 1e6 - reached, file, header)
