"""MP3 has no index, but at a constant bit rate each frame's place can be worked out."""

from __future__ import annotations

from typing import BinaryIO

from jax_dataloader._codecs.encoded import read_at
from jax_dataloader._codecs.headers import Xing

_KILOBITS = {  # by the samples in a frame, and four bits of its header
    1152: (0, 32, 40, 48, 56, 64, 80, 96, 112, 128, 160, 192, 224, 256, 320, 0),
    576: (0, 8, 16, 24, 32, 40, 48, 56, 64, 80, 96, 112, 128, 144, 160, 0),
}
_DRIFT = 3  # bytes by which padding may move a frame


def excerpt(
    file: BinaryIO, xing: Xing, rate: int, start: int, stop: int
) -> tuple[bytes, int] | None:
    """A file that has these samples, and the sample with which it starts. It is made of the header's
    frame and the frames around them. `None` if the bit rate isn't constant."""
    samples = 1152 if rate >= 32_000 else 576
    head = read_at(file, xing.start, xing.first + 3 - xing.start)
    length = samples * _KILOBITS[samples][head[-1] >> 4] * 125 / rate
    if abs(xing.first + xing.frames * length - xing.stop) > _DRIFT:
        return None
    first = start // samples
    count = (stop - start) // samples + 12  # the encoder's delay and padding take up to 8 frames
    place = xing.first + int(first * length) - _DRIFT
    data = read_at(file, place, min(int(count * length), xing.stop - place))
    found = data.find(head[-3:-1], 0, 2 * _DRIFT + 2)
    if found < 0:
        return None
    return head[:-3] + data[found:], first * samples
