"""Take each step's rows from cursors.

With several lanes, a shard has a cursor for each of its own. Without them, every shard reads the
whole stream and keeps its slice of each global batch.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any, cast

from jax_dataloader._adapters.base import Indices
from jax_dataloader._adapters.passes import Passes
from jax_dataloader._adapters.replay import Replayed
from jax_dataloader._base.checks import Array
from jax_dataloader._base.marks import Mark, StreamState
from jax_dataloader._base.tasks import Extent, Lane, Shard, Task
from jax_dataloader._plans.base import SteadyPlan, cut_task
from jax_dataloader._plans.position import Position, plain
from jax_dataloader._sources.base import Source
from jax_dataloader._streams.base import Context, Run
from jax_dataloader._streams.block import INDEX, ORIGIN, Block
from jax_dataloader._streams.cursor import Cursor
from jax_dataloader._streams.groups import check_whole
from jax_dataloader.samplers import Group


def _mark_of(lane: Lane, marks: Mapping[str, Mark]) -> Mark:
    if str(lane.number) not in marks:
        raise ValueError(
            f"The state is another shard's: it has the lanes {list(marks)}, and this shard reads "
            f"lane {lane.number}. Load this shard's own state, the list of all shards' states, or "
            "one from state_dict(all_shards=True). Orbax's JsonSave keeps only host 0's, so it needs "
            "that last one."
        )
    return cast(Mark, plain(marks[str(lane.number)]))


class StreamPlan(SteadyPlan):
    "Tasks that bring their rows as a block."

    replayed: Replayed | None = None  # the user's iterable at the bottom of a finite stream

    @property
    def _reads_all(self) -> bool:
        return self.lanes is None or self.lanes < self.shard.total

    def _lanes(self) -> list[Lane]:
        return [Lane()] if self._reads_all else self.shard.lanes(self.lanes or 1)

    def _cursors(self, at: Position, context: Context, size: int) -> list[Cursor]:
        cursors = []
        lanes = self._lanes()
        context.lanes_here = len(lanes)
        for lane in lanes:
            start = Mark(count=at.row(self.stride) // lane.total) if self.traits.counted else None
            if at.stream_state:
                start = _mark_of(lane, at.stream_state["lanes"])
            cursors.append(
                Cursor(self.stream, Run(context, context.seed, at.epoch, lane), size, start)
            )
        return cursors

    def _take(self, cursors: list[Cursor], size: int) -> Block | None:
        "The next step's rows, or `None` at the end of the stream."
        if not self.traits.whole_batches:
            parts = [cursor.take(size) for cursor in cursors]
            if self.traits.together and (self.lanes or 1) > 1:
                for part, cursor in zip(parts, cursors):
                    check_whole(part, cursor)
            block = Block.join(parts)
            return None if block.size < (size * len(cursors) if self.drop_last else 1) else block
        while (found := cursors[0].take_block()) and self.drop_last and found.size < size:
            pass
        return found

    def tasks(self, at: Position, context: Context) -> Iterator[Task]:
        size = self.rows_at_a_time
        row = at.row(self.stride)
        end = self.end(context.seed, at)
        if context.purpose in ("train", "exact"):
            self.check_reachable(at)
        cursors = self._cursors(at, context, size)
        if not self._catch_up(cursors, at, size):
            return
        steps = itertools.count(at.step) if end is None else range(at.step, end)
        for step in steps:
            if (block := self._take(cursors, size)) is None and end is None:
                return
            stream_state: StreamState | None = None
            if not self.traits.counted:
                marks = {str(cursor.lane.number): cursor.mark() for cursor in cursors}
                stream_state = {"row": row + self.stride, "lanes": marks}
                if at.stream_state:
                    stream_state = at.stream_state | stream_state
            yield self._task(context, step, row, block or Block.join([]), stream_state)
            row += self.stride

    def _catch_up(self, cursors: list[Cursor], at: Position, size: int) -> bool:
        "Move the cursors from their marks to the position. False if the stream ends before it."
        behind = 0
        if not self.traits.counted:
            marked = at.stream_state["row"] if at.stream_state else 0
            behind = at.row(self.stride) - marked
        steps, rest = divmod(behind, self.stride)
        for _ in range(steps):
            if self._take(cursors, size) is None:
                return False
        for cursor in cursors:
            cursor.take(rest // (self.lanes or 1))
        return True

    def _task(
        self, context: Context, step: int, row: int, block: Block, stream_state: StreamState | None
    ) -> Task:
        shard = self.shard
        size = self.batch_size
        widest = block.size
        probe = block
        if self._reads_all:
            widest = shard.widest(block.size, size)
            block = block.take(shard.cut(block.size, size))
            probe = block if block.size else probe.take(slice(1))
        elif self.traits.counted and not self.traits.endless and block.size < size:
            widest = self.extent((self.stream.size or 0) - row).widest
            if block.size:
                probe = block
            else:
                probe = Cursor(self.stream, Run(context, context.seed, context.epoch), 1).take(1)
        extent = Extent(widest, size, None, probe)
        return Task(context.seed, context.epoch, step, shard.number, block, 0, extent, stream_state)

    def labels(self, rows: Any) -> tuple[Array, Array | None]:
        return rows.table[:, INDEX], rows.table[:, ORIGIN] if self.traits.mixed else None

    def passes(self) -> dict[str, Any]:
        last = self.replayed and self.replayed.last_pass()
        return {str(self._lanes()[0].number): last} if last else {}

    def repeat_passes(self, saved: dict[str, Any], context: Context) -> None:
        lane = self._lanes()[0]
        if self.replayed and (last := saved.get(str(lane.number))):
            self.replayed.repeat_last_pass(Run(context, context.seed, context.epoch, lane), last)


class SamplerPlan(StreamPlan):
    "Any iterable of indices, or of lists of them."

    def __init__(
        self, source: Source, passes: Passes, batch_size: int, drop_last: bool, shard: Shard
    ) -> None:
        self.replayed = Replayed(passes)
        super().__init__(self.replayed, batch_size, drop_last, shard, None)
        self.source = source
        self.traits = replace(
            self.traits,
            stacked=source.traits.stacked,
            indexed=True,
            can_skip=True,
            filler=source.traits.filler,
        )
        if self.traits.whole_batches:
            self.stride = self.rows_at_a_time = 1
            self.limits = []

    def row_counts(self) -> set[int] | None:
        return None if self.traits.whole_batches else super().row_counts()

    def _task(
        self, context: Context, step: int, row: int, block: Block, stream_state: StreamState | None
    ) -> Task:
        limit, first = (None, None) if self.traits.whole_batches else (self.batch_size, row)
        task = cut_task(context, step, self.shard, Group(Indices.rows(block), limit), first)
        return task._replace(stream_state=stream_state)

    def labels(self, rows: Any) -> tuple[Array, Array | None]:
        return rows, None

    def describe(self, at: Position) -> dict[str, Any]:
        return {
            **super().describe(at),
            "global batch size": 0 if self.traits.whole_batches else self.stride,
        }
