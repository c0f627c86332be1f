"""Passes over a finite stream: endless ones, or so many."""

from __future__ import annotations

import itertools
from collections.abc import Generator
from typing import Any, NotRequired, TypedDict, cast

import numpy as np

from jax_dataloader._base.checks import Array
from jax_dataloader._base.permute import Lookup, hash_key, permute_each
from jax_dataloader._base.tasks import Lane
from jax_dataloader._streams.base import Blocks, Run, Stream, StreamStep
from jax_dataloader._streams.block import PASS, Block
from jax_dataloader._streams.ordered import EachOnce, Ordered
from jax_dataloader._streams.passes import tagged

_MOST_EMPTY_PASSES = 64  # in a row, times the number of lanes; the lane then reads all the data
_FEWEST_PACKED = 4  # rows of a lane in one pass over a source of a mixture

PassCheckpoint = TypedDict(
    "PassCheckpoint",
    {
        "pass": int,
        "inner": Any,  # the checkpoint within that pass
        "late": NotRequired[int],  # rows at the start of the pass that the lane leaves out
        "alone": NotRequired[bool],  # the lane reads all the data, as its parts have had no rows
    },
)
_START: PassCheckpoint = {"pass": 0, "inner": None}


def _pass(
    inner: Stream, run: Run, number: int, epoch: int, passes: int, size: int, state: Any
) -> Blocks:
    "One pass, whose rows say which it is. The inner stream sees it as this `epoch`."
    lane = run.lane._replace(passes=passes)
    blocks = inner.open(run.branch("pass", number)._replace(epoch=epoch, lane=lane), size, state)
    return (
        (block.tagged(PASS, tagged(block.table[:, PASS], run.first_position, number)), checkpoint)
        for block, checkpoint in blocks
    )


class Repeated(StreamStep[PassCheckpoint | int | None]):
    "Each pass has a seed of its own, and moves a lane to another part of the data."

    def __init__(self, inner: Stream, name: str, shuffled: bool) -> None:
        super().__init__(inner, endless=True, whole_batches=False)
        self.name = name
        self.shuffled = shuffled
        self.longest_pass = inner.size or 0

    def describe(self) -> str:
        rows = f"{self.inner.size} rows, " if self.traits.counted else ""
        return f"passes over {rows}{self.inner.describe()}"

    @property
    def period(self) -> int | None:
        return 2 * self.longest_pass or None

    def _pass(self, run: Run, number: int, size: int, state: Any) -> Blocks:
        return _pass(self.inner, run, number, run.epoch + number, number, size, state)

    def open(
        self, run: Run, size: int, state: PassCheckpoint | int | None
    ) -> Blocks[PassCheckpoint | None]:
        if self.traits.counted:
            return self._counted(run, size, cast(int, state))
        blocks = self._with_checkpoints(run, size, cast(PassCheckpoint, state or _START))
        if state is None and self.traits.packed and run.origin is not None and run.lane.total > 1:
            return self._unless_mostly_padding(blocks, run.lane)
        return blocks

    def _counted(self, run: Run, size: int, first: int) -> Blocks[None]:
        rows = cast(int, self.inner.size)

        def start(count: int) -> tuple[Blocks, int]:
            "The pass that holds the lane's row `count`, and the count at its end."
            number, taken = run.lane.locate(count, rows)
            end = count - taken + len(run.lane._replace(passes=number).span(rows))
            return self._pass(run, number, size, taken), end

        def blocks(count: int, current: Blocks, end: int) -> Blocks[None]:
            while True:
                block, _ = next(current)
                count += block.size
                if count == end:  # the next is decoded while this is used
                    current, end = start(count)
                yield block, None

        return blocks(first, *start(first))

    def _unless_mostly_padding(
        self, blocks: Blocks[PassCheckpoint], lane: Lane
    ) -> Blocks[PassCheckpoint]:
        "Each pass ends in a row that isn't full, so short passes give fewer tokens than their weight."
        held = []
        rows = 0
        while rows < _FEWEST_PACKED:
            block, checkpoint = next(blocks)
            if checkpoint["pass"] > 0:
                raise ValueError(
                    f"A pass over {self.name} packs into fewer than {_FEWEST_PACKED} rows on each of "
                    f"{lane.total} lanes, so much of it would be padding. Call repeat() before pack."
                )
            held.append((block, checkpoint))
            rows += block.size
        yield from held
        del held
        yield from blocks

    def _late(self, run: Run, reading: Run, number: int, size: int) -> int:
        "Lanes whose first parts are empty all arrive at one that isn't, and would stay in step."
        rows = sum(block.size for block, _ in self._pass(reading, number, size, None))
        place = number % run.lane.total if reading is run else run.lane.number
        return rows * place // run.lane.total

    def _rest_of_pass(
        self, run: Run, size: int, at: PassCheckpoint
    ) -> Generator[tuple[Block, PassCheckpoint], None, tuple[int, int]]:
        "Returns the rows that it had, and those that are still to be left out."
        count = 0
        late = at.get("late", 0)
        for block, inner in self._pass(run, at["pass"], size, at["inner"]):
            checkpoint: PassCheckpoint = {"pass": at["pass"], "inner": inner}
            if late:
                checkpoint["late"] = late
            if at.get("alone"):
                checkpoint["alone"] = True
            count += block.size
            yield block.take(slice(late, None)), checkpoint
            late = max(0, late - block.size)
        return count, late

    def _check_not_empty(self, run: Run, reading: Run, number: int, empty: int) -> None:
        no_lane_has_rows = empty == 1 and not self._has_rows(reading, number)
        none_at_all = reading is not run and empty > 2 * _MOST_EMPTY_PASSES * run.lane.total
        if no_lane_has_rows or none_at_all:
            raise ValueError(
                f"A whole pass over {self.name} gave no rows, so it can't be repeated. It is "
                "empty, or a filter rejects every row."
            )

    def _with_checkpoints(
        self, run: Run, size: int, state: PassCheckpoint
    ) -> Blocks[PassCheckpoint]:
        resumed = state["inner"]
        late = state.get("late", 0)
        alone = state.get("alone", False)
        empty = 0  # passes in a row that gave no rows
        for number in itertools.count(state["pass"]):
            reading = run._replace(lane=Lane()) if alone else run
            if 0 < empty == number and not self.shuffled:
                late = self._late(run, reading, number, size)
            at: PassCheckpoint = {"pass": number, "inner": resumed, "late": late, "alone": alone}
            count, late = yield from self._rest_of_pass(reading, size, at)
            if resumed is None:  # it was a whole pass
                empty = 0 if count else empty + 1
                self.longest_pass = max(self.longest_pass, count * reading.lane.total)
            resumed = None
            self._check_not_empty(run, reading, number, empty)
            alone = alone or empty > _MOST_EMPTY_PASSES * run.lane.total

    def _has_rows(self, run: Run, number: int) -> bool:
        "Whether other lanes may have had rows in a pass that gave this one none."
        alone = run._replace(lane=Lane())
        return run.lane.total > 1 and any(
            block.size for block, _ in self._pass(alone, number, 64, None)
        )


class _EachSoOften(EachOnce):
    "The first passes of the endless order. Where it is repeated endlessly, that order is used."

    def __init__(self, once: EachOnce, size: int, count: int) -> None:
        super().__init__(once.length * count, once.shuffle, once.files)
        self.size = size

    def rows(self, seed: int, epoch: int, lane: Lane) -> Lookup:
        key = hash_key(seed, epoch, "passes")

        def lookup(places: Array) -> Array:
            passes, rows = np.divmod(places, self.size)
            if not self.shuffle:
                return rows
            return permute_each(rows, np.full_like(rows, self.size), key, rows * 0, passes)

        return lookup

    def passes(self, places: Array, lane: Lane) -> Array:
        return tagged(np.zeros_like(places), 0, places // self.size)

    def describe(self) -> str:
        return f"{self.length // self.size} passes over {self.size} rows, {super().describe()}"


class SomePasses(StreamStep[PassCheckpoint | int | None]):
    "So many passes, each with a seed of its own."

    def __init__(self, inner: Stream, count: int) -> None:
        super().__init__(inner, whole_batches=False)
        self.count = count

    @property
    def size(self) -> int | None:
        return None if self.inner.size is None else self.count * self.inner.size

    def describe(self) -> str:
        return f"{self.count} passes over {self.inner.describe()}"

    def _locate(self, lane: Lane, taken: int) -> tuple[int, int]:
        "After so many of a lane's rows: the pass, and the rows taken of it."
        rows = cast(int, self.inner.size)
        before = lane.passes * self.count
        earlier = len(range(lane.number, before * rows, lane.total))
        number, taken = lane.locate(earlier + taken, rows)
        return number - before, taken

    def open(
        self, run: Run, size: int, state: PassCheckpoint | int | None
    ) -> Blocks[PassCheckpoint | None]:
        counted = self.traits.counted
        resumed: Any
        if counted:
            first, resumed = self._locate(run.lane, cast(int, state))
        else:
            at = cast(PassCheckpoint, state or _START)
            first, resumed = at["pass"], at["inner"]
        for number in range(first, self.count):
            epoch = run.epoch * self.count + number
            passes = run.lane.passes * self.count + number
            for block, inner in _pass(self.inner, run, number, epoch, passes, size, resumed):
                yield block, None if counted else {"pass": number, "inner": inner}
            resumed = 0 if counted else None


def some_passes(stream: Stream, count: int) -> Stream:
    if stream.traits.endless:
        raise ValueError(
            f"Cannot repeat the dataset {count} times: it is endless. To end it, use take."
        )
    if isinstance(stream, Ordered) and isinstance(stream.order, EachOnce):
        order = _EachSoOften(stream.order, stream.source.size, count)
        return Ordered(stream.source, order, stream.address)
    return SomePasses(stream, count)
