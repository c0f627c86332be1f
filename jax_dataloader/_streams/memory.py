"""Measure a shuffle's memory as its buffer fills.

Rows differ in size, and a small file can decode to gigabytes, so no sample of them would do. Only
buffers that the user hasn't chosen have a limit.
"""

from __future__ import annotations

import threading
from collections.abc import Iterator

import numpy as np

from jax_dataloader._sources.base import Piece, Source

MOST_IN_BUFFER = 4 * 10**9
MOST_WHOLE = 2**30
BLOCK_OVERHEAD = 192  # bytes for each row of a block: its line of the table, and two copies of that


class BufferMeter:
    "Counts the bytes of one default buffer of so many `rows`. Several threads may fill it."

    limit = MOST_IN_BUFFER

    def __init__(self, rows: int, overhead: int = BLOCK_OVERHEAD) -> None:
        self.capacity = rows
        self.overhead = overhead
        self.rows = 0
        self.bytes = 0
        self.lock = threading.Lock()

    def add(self, piece: Piece) -> None:
        source, rows = piece
        held = source.held_bytes() * len(rows) // max(source.size, 1)
        with self.lock:
            self.rows += len(rows)
            self.bytes += held + self.overhead * len(rows)
        if self.bytes > self.limit:
            raise ValueError(self.refusal())

    def while_filling(self, sources: Iterator[Source]) -> Iterator[Source]:
        "Measure a stream's rows until they have filled the buffer."
        for source in sources:
            if self.rows < self.capacity:
                self.add((source, np.arange(source.size)))
            yield source

    def fitting_rows(self) -> int:
        "A round number of rows like these that take at most half of a default buffer's limit."
        rows = min(max(MOST_IN_BUFFER // 2 * self.rows // self.bytes, 1), 10_000)
        unit: int = 10 ** (len(str(rows)) - 1)
        return rows // unit * unit

    def refusal(self) -> str:
        return (
            f"A shuffle buffer of {self.capacity:,} of these rows takes over {self.limit / 1e9:.0f} "
            f"GB. Pass shuffle_buffer={self.fitting_rows():_}, or a larger one if you have the memory."
        )


def mixes_poorly(largest: int, total: int) -> bool:
    "Whether data must be shuffled whole, as its largest chunk or file is over a sixteenth of it."
    return 16 * largest > total


class WholeMeter(BufferMeter):
    "Counts the bytes of data that is shuffled whole."

    limit = MOST_WHOLE

    def refusal(self) -> str:
        return (
            "The data is stored in too few chunks to be shuffled in a buffer, and at over 1 GB it is "
            "too large to be shuffled whole. Write it once with dataset.save(folder), and read that. "
            f"Or if its rows are stored in random order, pass shuffle_buffer={self.fitting_rows():_}."
        )
