"""The steps of buckets over a stream. `_steps/buckets/windows.py` has the method."""

from __future__ import annotations

from typing import Any, cast

import numpy as np

from jax_dataloader._base.marks import StreamState
from jax_dataloader._base.tasks import Extent, Shard, Task
from jax_dataloader._plans.position import Position
from jax_dataloader._plans.streamed import StreamPlan
from jax_dataloader._steps.buckets.windows import Bucketed, SlottedWindows, SortedWindows
from jax_dataloader._streams.base import Context, Stream
from jax_dataloader._streams.block import Block
from jax_dataloader._streams.cursor import Cursor
from jax_dataloader.samplers import BucketBatchSampler


def _lane_limits(sampler: BucketBatchSampler, lanes_here: int) -> list[int]:
    "They depend only on the global budget, so they stay the same on another number of hosts."
    limits = sampler.limits(lanes_here)
    if (sampler.batch_size or 0) % lanes_here or not min(limits):
        raise ValueError(
            f"Each shard has {lanes_here} lanes. So batch_size must be a multiple of that, and "
            f"max_tokens at least {lanes_here} times the last boundary. Raise them, or lower num_lanes."
        )
    return limits


class BucketPlan(StreamPlan):
    follows_buckets = True

    def __init__(
        self, measured: Stream, sampler: BucketBatchSampler, shard: Shard, lanes: int | None
    ) -> None:
        self.sampler = sampler
        self.has_slots = bool(lanes and lanes > 1)
        stream: Bucketed
        if lanes and self.has_slots:
            lane_limits = _lane_limits(sampler, lanes // shard.total)
            stream = SlottedWindows(measured, lane_limits, sampler.shuffle)
            self.sizes = [limit * lanes for limit in lane_limits]
        else:
            self.sizes = sampler.global_limits(shard.total)
            stream = SortedWindows(measured, self.sizes, sampler.shuffle)
        super().__init__(stream, 1, sampler.drop_last, shard, lanes)
        self.limits = [-(-size // shard.total) for size in self.sizes]
        self.stride = 1
        self.rows_at_a_time = 64

    def row_counts(self) -> None:
        return None

    def _take(self, cursors: list[Cursor], size: int) -> Block | None:
        while all(blocks := [cursor.take_block() for cursor in cursors]):
            block = Block.join(cast("list[Block]", blocks))
            limit = self.sizes[cursors[0].checkpoint["bucket"]]
            if self.has_slots or not self.drop_last or block.size == limit:
                return block
        return None

    def _task(
        self, context: Context, step: int, row: int, block: Block, stream_state: StreamState | None
    ) -> Task:
        assert stream_state is not None  # buckets are never counted
        bucket = next(iter(stream_state["lanes"].values()))["token"]["bucket"]
        limit = self.limits[bucket]
        widest = limit
        probe = block
        if not self.has_slots:
            widest = self.shard.widest(block.size, limit)
            block = block.take(self.shard.cut(block.size, limit))
        elif not block.size:  # any row of its window will do
            probe = Block.of(block.parts[0], np.zeros(1, np.int64))
        extent = Extent(
            widest, limit, self.sampler.boundaries[bucket], block if block.size else probe
        )
        return Task(
            context.seed, context.epoch, step, self.shard.number, block, 0, extent, stream_state
        )

    def describe(self, at: Position) -> dict[str, Any]:
        found = super().describe(at)
        found["global batch size"] = self.sizes
        found["buckets"] = self.sampler.describe()
        return found
