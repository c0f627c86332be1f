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


def element_runs(stream: BinaryIO, limit: int) -> Iterator[tuple[bytes, Array, int]]:
    """Runs of whole elements of the array that a stream holds: their text, the offset of the comma
    or bracket that ends each, and the line on which the text starts."""
    blocks = iter(partial(stream.read, _BLOCK), b"")
    line = 1
    for block in blocks:
        before, bracket, block = block.partition(b"[")
        line += before.count(b"\n")
        if bracket:
            break
    nesting = Nesting()
    first_line = line
    held = list[bytes]()
    size = 0
    rows = False
    for block in chain([block] if block else [], blocks):  # noqa: B020
        depths, commas = nesting.feed(block)
        closing = np.flatnonzero(depths < 0)[:1]
        ends = np.flatnonzero(commas & (depths == 0))
        ends = np.append(ends[ends < closing[0]], closing) if len(closing) else ends
        if np.diff(ends if len(ends) else [len(block)], prepend=-size - 1).max() > limit + 1:
            raise ValueError(
                f"an element of its array is longer than max_row_bytes={limit}. Raise that, if "
                "the file is as it should be."
            )
        if not len(ends):
            held.append(block)
            size += len(block)
            continue
        text = b"".join([*held, block[: ends[-1] + 1]])
        rest = block[ends[-1] + 1 :]
        last = text[ends[-2] + size + 1 if len(ends) > 1 else 0 : -1]
        if len(closing) and any(more.strip() for more in chain([rest], blocks)):
            kind = MoreLines if line + text.count(b"\n") == first_line else ValueError
            raise kind("more follows the array that it holds. Save it as JSON Lines.")
        if len(closing) and not last.strip():
            if rows or len(ends) > 1:
                raise ValueError("its array ends with a comma, which JSON doesn't allow.")
            return
        yield text, ends + size, line
        if len(closing):
            return
        held = [rest]
        size = len(rest)
        line = line + text.count(b"\n")
        rows = True
    raise ValueError("its array has no end, so the file is cut short or damaged.")


def elements(stream: BinaryIO, limit: int) -> Iterator[tuple[bytes, int]]:
    "The text of each element, and the line on which it starts."
    for text, ends, line in element_runs(stream, limit):
        for start, stop in pairwise([-1, *ends.tolist()]):
            element = text[start + 1 : stop].lstrip()
            line += text.count(b"\n", start + 1, stop)
            yield element, line - element.count(b"\n")
