"""Which rows each step reads on this shard.

The plans on this page compute the rows from the seed, the epoch and the step, so they can start
anywhere at once.
"""

from __future__ import annotations

import itertools
import zlib
from collections.abc import Iterator
from itertools import chain
from typing import Any

import numpy as np

from jax_dataloader._base.checks import Array
from jax_dataloader._base.permute import Listed
from jax_dataloader._base.tasks import Extent, Lane, Shard, Task
from jax_dataloader._plans.position import Position
from jax_dataloader._sources.base import Source
from jax_dataloader._sources.views import Sliced
from jax_dataloader._steps.mix.mixture import Mixture
from jax_dataloader._steps.mix.recipe import Recipes
from jax_dataloader._streams.base import Context, Stream, StreamTraits, without_maps
from jax_dataloader._streams.ordered import Ordered
from jax_dataloader.samplers import BatchSampler, Group

_BLOCK = 16384  # rows planned at a time
_STEP_SPAN = 2**48  # positions set aside for each step, where batch sizes vary


class Plan:
    "The steps of every epoch."

    source: Source | None = None  # what its row numbers refer to; a stream's tasks bring their rows
    shard: Shard
    limits: list[int]  # the row limits of its batches; empty if they have none
    stride = 1  # rows in a global batch
    lanes: int | None = None
    drop_last = False
    # Those of its stream. If it is counted, it can start at any step at once, and runs no user code.
    traits: StreamTraits
    recipes: Recipes = {}  # of the mixtures that can change at a restore
    orders: int | None = None  # the earlier format of states whose orders it keeps, if any
    reads_mixture_directly = False  # its rows are a mixture's draws, with no filter between
    follows_buckets = False  # a batch is padded to its bucket's width, even on a single shard

    @property
    def steps(self) -> int | None:
        "The number of steps in an epoch, if it is known."
        raise NotImplementedError

    def steps_in(self, seed: int, epoch: int) -> int | None:
        "As `steps`, where epochs may differ."
        return self.steps

    def end(self, seed: int, at: Position) -> int | None:
        "The step at which the epoch of `at` is over, if that is certain."
        return self.steps_in(seed, at.epoch) if self.traits.counted else None

    def row_counts(self) -> set[int] | None:
        "The numbers of rows that this shard's batches have, if they are known."
        return None

    def tasks(self, at: Position, context: Context) -> Iterator[Task]:
        raise NotImplementedError

    def describe(self, at: Position) -> dict[str, Any]:
        "What has decided the order up to `at`, for a saved state."
        raise NotImplementedError

    def labels(self, rows: Any) -> tuple[Array, Array | None]:
        "A task's rows as the user numbers them, and in a mixture the number of each one's source."
        return rows, None

    def check_reachable(self, at: Position) -> None:
        "Refuse a step that only the mixture before a change could lead to."
        change = self.recipes[()].change if () in self.recipes else None
        if not (change and change.epoch == at.epoch and change.row):
            return
        if at.row(self.stride) < change.row:
            raise ValueError(
                f"The mixture was changed after step {at.step}, so that step can't be made again. "
                "Load an earlier state into a loader of the earlier mixture."
            )
        if not (self.traits.counted or at.stream_state):
            raise ValueError(
                f"The mixture was changed, and filters or packs, so it can't go back to step "
                f"{at.step}. Load a state from that step or before."
            )

    def passes(self) -> dict[str, Any]:
        "What the epochs so far have done to a stream or sampler of the user's."
        return {}

    def repeat_passes(self, saved: dict[str, Any], context: Context) -> None:
        "Do that to it again."


def cut_task(
    context: Context, step: int, shard: Shard, group: Group, first: int | None = None
) -> Task:
    "This shard's part of a global batch whose `first` row has that position."
    rows, limit, key, bounds = group
    cut = shard.cut(len(rows), limit)
    widest = shard.widest(len(rows), limit)
    if bounds is not None:
        cut = slice(*bounds[shard.number :][:2].tolist())
        widest = int(np.diff(bounds).max())
    position = (step * _STEP_SPAN if first is None else first) + cut.start
    extent = Extent(widest, limit, key, int(rows[0]) if len(rows) else 0)
    return Task(context.seed, context.epoch, step, shard.number, rows[cut], position, extent)


class SteadyPlan(Plan):
    "Global batches of one size, cut from a stream in turn."

    def __init__(
        self, stream: Stream, batch_size: int, drop_last: bool, shard: Shard, lanes: int | None
    ) -> None:
        self.stream = stream
        self.batch_size = batch_size
        self.drop_last = drop_last
        self.shard = shard
        self.lanes = lanes
        self.limits = [batch_size]
        self.stride = batch_size * shard.total
        self.traits = stream.traits
        self.mixture_stream = stream  # as the dataset gave it, if the plan reads it in another form
        self.rows_at_a_time = self.stride // (lanes or 1)  # that it takes of a lane
        self.reads_mixture_directly = isinstance(without_maps(stream), Ordered | Mixture)

    def _steps_for(self, rows: int) -> int:
        return rows // self.stride if self.drop_last else -(-rows // self.stride)

    @property
    def steps(self) -> int | None:
        size = self.stream.size
        return None if size is None else self._steps_for(size)

    def end(self, seed: int, at: Position) -> int | None:
        if not self.traits.counted or (size := self.stream.size) is None:
            return None
        return at.origin[0] + self._steps_for(size - at.origin[1])

    def row_counts(self) -> set[int] | None:
        if self.traits.endless or self.drop_last:
            return {self.batch_size}
        if (size := self.stream.size) is None or self.traits.whole_batches:
            return None
        full, left = divmod(size, self.stride)
        last = self.shard.rest(left, self.batch_size, self.lanes or 1)
        return {count for count, occurs in ((self.batch_size, full), (last, left)) if occurs}

    def extent(self, left: int) -> Extent:
        "For a step with `left` rows of the epoch still to come."
        first = Shard(0, self.shard.total)
        widest = first.rest(min(left, self.stride), self.batch_size, self.lanes or 1)
        return Extent(widest, self.batch_size)

    def describe(self, at: Position) -> dict[str, Any]:
        length = self.source.size if self.source and not self.traits.endless else self.stream.size
        found = {
            "dataset length": length,
            "global batch size": self.stride,
            "drop_last": self.drop_last,
            "order": self.stream.describe(),
        }
        if self.lanes:
            found["num_lanes"] = self.lanes
        if self.lanes and self.traits.counted and self.traits.endless:
            count = at.row(self.stride) // self.lanes
            each = {self.stream.weights_so_far(count, lane) for lane in Shard().lanes(self.lanes)}
            found["weights so far"] = f"#{zlib.crc32(repr(sorted(each)).encode()):08x}"
        return found


class SlicePlan(SteadyPlan):
    "Consecutive slices of an order. Only this shard's rows are computed."

    stream: Ordered

    def __init__(
        self, stream: Ordered, batch_size: int, drop_last: bool, shard: Shard, lanes: int | None
    ) -> None:
        super().__init__(stream, batch_size, drop_last, shard, lanes)
        self.source, self.offset = stream.source, shard.cut(self.stride, batch_size).start
        if lanes and stream.source.traits.code not in (None, "row"):
            self.source = Sliced(stream.source, self.stride // lanes, if_drawn=True)

    def _finite(self, seed: int, at: Position, length: int) -> Iterator[Array]:
        order = self.stream.order.rows(seed, at.epoch, Lane())
        size = self.batch_size
        firsts = range(at.row(self.stride), length - self.stride + 1, self.stride)
        if isinstance(order, Listed):
            steps = order.rows[firsts.start :][: len(firsts) * self.stride].reshape(-1, self.stride)
            yield steps[:, self.offset : self.offset + size]
        else:
            at_once = max(1, _BLOCK // size)
            for i in range(0, len(firsts), at_once):
                some = firsts[i : i + at_once]
                starts = np.arange(some.start, some.stop, some.step) + self.offset
                yield order(np.add.outer(starts, np.arange(size)).ravel()).reshape(-1, size)
        first = at.row(self.stride) + len(firsts) * self.stride
        if first < length and not self.drop_last:
            yield order(np.arange(first, length)[self.shard.cut(length - first, size)])[None]

    def _endless(self, seed: int, at: Position, lanes: int) -> Iterator[Array]:
        orders = [self.stream.order.rows(seed, at.epoch, lane) for lane in self.shard.lanes(lanes)]
        size = self.stride // lanes
        span = size * max(1, _BLOCK // self.batch_size, 2048 // size)
        for first in itertools.count(at.row(self.stride) // lanes, span):
            places = np.arange(first, first + span)
            yield np.concatenate([order(places).reshape(-1, size) for order in orders], 1)

    def rows(self, seed: int, at: Position) -> Iterator[Array]:
        "Each step's rows."
        if (length := self.stream.size) is None:
            return chain.from_iterable(self._endless(seed, at, self.lanes or 1))
        return chain.from_iterable(self._finite(seed, at, length))

    def tasks(self, at: Position, context: Context) -> Iterator[Task]:
        seed = context.seed
        epoch = at.epoch
        shard = self.shard.number
        stride = self.stride
        length = self.stream.size or 2**63
        first = at.row(stride)
        full = self.extent(stride)
        for step, rows in enumerate(self.rows(seed, at), at.step):
            extent = full if length - first >= stride else self.extent(length - first)
            yield tuple.__new__(
                Task, (seed, epoch, step, shard, rows, first + self.offset, extent, None)
            )
            first += stride

    def labels(self, rows: Any) -> tuple[Array, Array | None]:
        return self.stream.order.labels(rows)


class GroupPlan(Plan):
    "The batches of a built-in batch sampler."

    def __init__(self, source: Source, sampler: BatchSampler, shard: Shard) -> None:
        self.source = source
        self.sampler = sampler
        self.shard = shard
        self.sizes = sampler.global_limits(shard.total)
        self.limits = [-(-size // shard.total) for size in self.sizes]
        self.drop_last = getattr(sampler, "drop_last", False)
        self.traits = StreamTraits.of_rows(source, whole_batches=True)

    @property
    def steps(self) -> int:
        return self.sampler.count(self.shard.total)

    def steps_in(self, seed: int, epoch: int) -> int:
        return self.sampler.steps_in(seed, epoch, self.shard.total)

    def tasks(self, at: Position, context: Context) -> Iterator[Task]:
        groups = self.sampler.groups(context.seed, at.epoch, at.step, self.shard.total)
        return (
            cut_task(context, step, self.shard, group) for step, group in enumerate(groups, at.step)
        )

    def describe(self, at: Position) -> dict[str, Any]:
        sizes = self.sizes
        found = {
            "dataset length": self.sampler.size,
            "global batch size": sizes[0] if len(set(sizes)) == 1 else sizes,
            "order": self.sampler.describe(),
        }
        if self.sampler.by_shard:
            found["num_shards"] = self.shard.total
        return found
