"""The first rows of a stream, or the rows after them."""

from __future__ import annotations

import sys
from typing import NamedTuple, TypedDict

from jax_dataloader._base.marks import Mark
from jax_dataloader._base.permute import hash_key
from jax_dataloader._base.tasks import Lane
from jax_dataloader._streams.base import REGROUPED, Blocks, Run, Stream, StreamStep
from jax_dataloader._streams.block import ROW, Block
from jax_dataloader._streams.cursor import Cursor
from jax_dataloader._streams.groups import GROUP, shuffled_groups, shuffled_rows
from jax_dataloader._streams.memory import BufferMeter

_UNSHUFFLED = 64  # rows in a block


class TakeCheckpoint(TypedDict):
    inner: Mark


class Buffer(NamedTuple):
    rows: int | None  # that are shuffled at a time, if any
    limited: bool  # it is the default one, so its memory has a limit


def _take_measured(cursor: Cursor, count: int) -> Block:
    meter = BufferMeter(count)
    pieces = []
    while meter.rows < count and cursor.has_rows():
        pieces.append(cursor.take(min(count - meter.rows, cursor.block.size - cursor.taken)))
        for _, part in pieces[-1].by_part():
            meter.add((part.parts[0], part.table[:, ROW]))
    return Block.join(pieces)


def _cursor_after(
    stream: Stream, run: Run, size: int, count: int, state: TakeCheckpoint | None
) -> Cursor:
    "A cursor at a checkpoint, or without one, after the first `count` rows."
    if state:
        return Cursor(stream, run, size, state["inner"])
    if stream.traits.counted:
        return Cursor(stream, run, size, Mark(count=count))
    cursor = Cursor(stream, run, size)
    while cursor.count < count and cursor.has_rows():
        cursor.take(min(count - cursor.count, _UNSHUFFLED))
    return cursor


class Part(StreamStep[TakeCheckpoint | None]):
    """Some consecutive rows of the inner stream, which is read in one order, whatever the seed,
    epoch and lane. With a `buffer`, that many rows at a time are then shuffled. Lanes take the rows
    in turn, unless they are each host's own."""

    def __init__(self, inner: Stream, rows: range, buffer: Buffer, presplit: bool) -> None:
        uses_buffer = buffer.rows is not None or inner.traits.uses_buffer
        super().__init__(
            inner,
            endless=False,
            packed=False,
            one_lane=False,
            uses_buffer=uses_buffer,
            presplit=presplit,
            **REGROUPED,
        )
        self.rows = rows
        self.buffer, self.limited = buffer

    @property
    def size(self) -> int | None:
        if self.inner.traits.endless:
            return len(self.rows)
        if self.inner.size is None:
            return None
        return len(range(self.inner.size)[self.rows.start : self.rows.stop])

    @property
    def mixing(self) -> None:
        return None

    def _inner_run(self, run: Run) -> Run:
        lane = run.lane._replace(passes=0) if self.traits.presplit else Lane()
        return run._replace(seed=0, epoch=0, lane=lane, only_source=None)

    def _windows(self, cursor: Cursor) -> Blocks[TakeCheckpoint]:
        while cursor.count < self.rows.stop and cursor.has_rows():
            checkpoint = TakeCheckpoint(inner=cursor.mark())
            left = self.rows.stop - cursor.count
            size = min(self.buffer or _UNSHUFFLED, left)
            if self.buffer and self.limited:
                yield _take_measured(cursor, size), checkpoint
            else:
                yield cursor.take(size), checkpoint

    def _shuffled(self, window: Block, run: Run, first: int) -> Block:
        key = hash_key(run.seed, run.epoch, "taken", first)
        if not self.traits.together:
            return shuffled_rows(window.merged(), key)
        follows = first > self.rows.start
        return shuffled_groups(window.merged(), key, follows, window.size == self.buffer)

    def _of_lane(self, window: Block, lane: Lane, first: int) -> Block:
        turn = lane.number + lane.passes
        if self.traits.presplit:
            return window
        if self.traits.together:
            return window.take((window.table[:, GROUP] - 1) % lane.total == turn % lane.total)
        return window.take(slice((turn - first) % lane.total, None, lane.total))

    def open(self, run: Run, size: int, state: TakeCheckpoint | None) -> Blocks[TakeCheckpoint]:
        at_a_time = max(min(self.rows.stop, _UNSHUFFLED), 1)
        cursor = _cursor_after(self.inner, self._inner_run(run), at_a_time, self.rows.start, state)
        for window, checkpoint in self._windows(cursor):
            first = checkpoint["inner"]["count"]
            mixed = self._shuffled(window, run, first) if self.buffer else window
            yield self._of_lane(mixed, run.lane, first), checkpoint


class Taken(Part):
    def __init__(self, inner: Stream, count: int, buffer: Buffer, presplit: bool) -> None:
        super().__init__(inner, range(count), buffer, presplit)

    def describe(self) -> str:
        count = len(self.rows)
        return f"the first {count} rows of {self.inner.describe()}, shuffle_buffer={self.buffer}"


class TakenOfShuffled(Taken):
    "The first rows that shuffled, endless data has on one lane, for this seed and epoch."

    def __init__(self, inner: Stream, count: int) -> None:
        super().__init__(inner, count, Buffer(None, False), inner.traits.presplit)

    def _inner_run(self, run: Run) -> Run:
        return super()._inner_run(run)._replace(seed=run.seed, epoch=run.epoch)


class Rest(Part):
    "The rows of a finite stream that `Taken` leaves."

    def __init__(
        self,
        inner: Stream,
        count: int,
        buffer: Buffer,
        must_fit: bool,  # Without `skip`, the data would be shuffled more widely than in a buffer
    ) -> None:
        super().__init__(inner, range(count, sys.maxsize), buffer, inner.traits.presplit)
        self.must_fit = must_fit

    def describe(self) -> str:
        count = self.rows.start
        return f"after {count} rows, {self.inner.describe()}, shuffle_buffer={self.buffer}"

    def _windows(self, cursor: Cursor) -> Blocks[TakeCheckpoint]:
        for found in super()._windows(cursor):
            if self.must_fit and cursor.has_rows():
                raise ValueError(
                    f"This skip must read its rows in their stored order, so shuffle=True would mix "
                    f"only {self.buffer:,} at a time. Call skip on the data itself, before filter, "
                    "flat_map or pack. Or if the rows are stored in random order, pass "
                    f"shuffle_buffer={self.buffer:_}."
                )
            yield found


class RestOfEndless(StreamStep[TakeCheckpoint | None]):
    "Endless data after the rows that `Taken` gives, which are the first of one lane's order."

    inner_key = "inner"

    def __init__(self, inner: Stream, count: int) -> None:
        super().__init__(inner, one_lane=not inner.traits.presplit, **REGROUPED)
        self.count = count

    def describe(self) -> str:
        return f"after {self.count} rows, {self.inner.describe()}"

    def open(self, run: Run, size: int, state: TakeCheckpoint | None) -> Blocks[TakeCheckpoint]:
        if self.traits.one_lane and run.lane.total > 1:
            raise ValueError(
                f"On {run.lane.total} lanes, skip of endless data would leave out other rows than "
                "take gives. Omit num_lanes, or call skip before repeat or the mixture."
            )
        cursor = _cursor_after(self.inner, run, _UNSHUFFLED, self.count, state)
        while True:
            checkpoint = TakeCheckpoint(inner=cursor.mark())
            yield cursor.take(_UNSHUFFLED), checkpoint
