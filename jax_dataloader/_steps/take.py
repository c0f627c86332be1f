"""The first rows of a stream."""

from __future__ import annotations

from typing import TypedDict

import numpy as np

from jax_dataloader._base.permute import hash_key, permutation
from jax_dataloader._base.tasks import Lane
from jax_dataloader._streams.base import REGROUPED, Blocks, Run, Stream, StreamStep
from jax_dataloader._streams.cursor import Cursor, Mark

_UNSHUFFLED = 64  # rows in a block


class TakeCheckpoint(TypedDict):
    inner: Mark


class Taken(StreamStep):
    """The inner stream is read from its start in one order, whatever the seed, epoch and lane. With
    a `buffer`, that many rows at a time are then shuffled. Lanes take the rows in turn."""

    def __init__(self, inner: Stream, count: int, buffer: int | None) -> None:
        uses_buffer = buffer is not None or inner.traits.uses_buffer
        super().__init__(inner, endless=False, packed=False, uses_buffer=uses_buffer, **REGROUPED)
        self.count = count
        self.buffer = buffer

    @property
    def size(self) -> int | None:
        if self.inner.traits.endless:
            return self.count
        return None if self.inner.size is None else min(self.count, self.inner.size)

    @property
    def mixing(self) -> None:
        return None

    def describe(self) -> str:
        return (
            f"the first {self.count} rows of {self.inner.describe()}, shuffle_buffer={self.buffer}"
        )

    def open(self, run: Run, size: int, state: TakeCheckpoint | None) -> Blocks:
        from_start = run._replace(seed=0, epoch=0, lane=Lane(), only_source=None)
        at_a_time = max(min(self.count, _UNSHUFFLED), 1)
        cursor = Cursor(self.inner, from_start, at_a_time, state["inner"] if state else None)
        lane = run.lane
        while cursor.count < self.count and cursor.has_rows():
            checkpoint = TakeCheckpoint(inner=cursor.mark())
            first = cursor.count
            block = cursor.take(min(self.buffer or _UNSHUFFLED, self.count - first))
            if self.buffer:
                key = hash_key(run.seed, run.epoch, "taken", first)
                block = block.merged().take(permutation(block.size, key)(np.arange(block.size)))
            mine = slice((lane.number + lane.passes - first) % lane.total, None, lane.total)
            yield block.take(mine), checkpoint
