"""Cut one long JSON array into its elements, without holding it.

`json.loads` needs the whole text, and twenty times its size in objects. Here only the commas
between the elements are looked for. Each element is parsed later, as a line of JSON Lines is.
"""

from __future__ import annotations

from collections.abc import Iterator
from functools import partial
from itertools import chain, pairwise
from typing import BinaryIO

import numpy as np

from jax_dataloader._base.checks import Array

_BLOCK = 64 << 10
_STEPS = np.zeros(256, np.int8)  # how each byte changes the depth
_STEPS[list(b"[{")] = 1
_STEPS[list(b"]}")] = -1


class Nesting:
    "Follows the brackets of a JSON text that comes in blocks."

    def __init__(self) -> None:
        self.depth = 0
        self.quoted = False
        self.escape = b""

    def feed(self, block: bytes) -> tuple[Array, Array]:
        "The depth after each byte, and whether it is a comma outside any string."
        text = (self.escape + block).replace(b"\\\\", b"  ").replace(b'\\"', b"  ")
        codes = np.frombuffer(text, np.uint8)[len(self.escape) :]
        quoted = np.logical_xor.accumulate(codes == ord('"')) ^ self.quoted
        depths = (_STEPS.take(codes) * ~quoted).cumsum(dtype=np.int32) + self.depth
        self.depth = int(depths[-1])
        self.quoted = bool(quoted[-1])
        self.escape = b"\\" if text.endswith(b"\\") else b""
        return depths, (codes == ord(",")) & ~quoted


class MoreLines(ValueError):
    "An array ends on its first line and more follows, so the file holds JSON Lines."


def _after_bracket(stream: BinaryIO) -> tuple[Iterator[bytes], int]:
    "The blocks that follow the opening bracket, and the line that it is on."
    blocks = iter(partial(stream.read, _BLOCK), b"")
    line = 1
    for block in blocks:
        before, bracket, after = block.partition(b"[")
        line += before.count(b"\n")
        if bracket:
            return chain([after] if after else [], blocks), line
    return blocks, line


def _element_ends(nesting: Nesting, block: bytes) -> tuple[Array, bool]:
    "The offsets at which elements end in the next block, and whether the last closes the array."
    depths, commas = nesting.feed(block)
    ends = np.flatnonzero(commas & (depths == 0))
    closing = np.flatnonzero(depths < 0)[:1]
    if not len(closing):
        return ends, False
    return np.append(ends[ends < closing[0]], closing), True


def _check_lengths(ends: Array, block: bytes, held: int, limit: int) -> None:
    "Refuse a long element. The first one began `held` bytes before the block."
    stops = ends if len(ends) else [len(block)]
    if np.diff(stops, prepend=-held - 1).max() > limit + 1:
        raise ValueError(
            f"an element of its array is longer than max_row_bytes={limit}. Raise that, if "
            "the file is as it should be."
        )


def element_runs(stream: BinaryIO, limit: int) -> Iterator[tuple[bytes, Array, int]]:
    """Runs of whole elements of the array that a stream holds: their text, the offset of the comma
    or bracket that ends each, and the line on which the text starts."""
    blocks, line = _after_bracket(stream)
    nesting = Nesting()
    first_line = line
    held = list[bytes]()
    size = 0
    rows = False
    for block in blocks:
        ends, closed = _element_ends(nesting, block)
        _check_lengths(ends, block, size, limit)
        if not len(ends):
            held.append(block)
            size += len(block)
            continue
        text = b"".join([*held, block[: ends[-1] + 1]])
        rest = block[ends[-1] + 1 :]
        last = text[ends[-2] + size + 1 if len(ends) > 1 else 0 : -1]
        if closed and any(more.strip() for more in chain([rest], blocks)):
            kind = MoreLines if line + text.count(b"\n") == first_line else ValueError
            raise kind("more follows the array that it holds. Save it as JSON Lines.")
        if closed and not last.strip():
            if rows or len(ends) > 1:
                raise ValueError("its array ends with a comma, which JSON doesn't allow.")
            return
        yield text, ends + size, line
        if closed:
            return
        held = [rest]
        size = len(rest)
        line += text.count(b"\n")
        rows = True
    raise ValueError("its array has no end, so the file is cut short or damaged.")


def elements(stream: BinaryIO, limit: int) -> Iterator[tuple[bytes, int]]:
    "The text of each element, and the line on which it starts."
    for text, ends, line in element_runs(stream, limit):
        for start, stop in pairwise([-1, *ends.tolist()]):
            element = text[start + 1 : stop].lstrip()
            line += text.count(b"\n", start + 1, stop)
            yield element, line - element.count(b"\n")
