"""Endless passes over a finite stream."""

from __future__ import annotations

import itertools
from typing import Any, NotRequired, TypedDict, cast

from jax_dataloader._base.tasks import Lane
from jax_dataloader._streams.base import Blocks, Run, Stream, StreamStep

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


class Repeated(StreamStep):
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
        lane = run.lane._replace(passes=number)
        branch = run.branch("pass", number)._replace(epoch=run.epoch + number, lane=lane)
        return self.inner.open(branch, size, state)

    def open(self, run: Run, size: int, state: Any) -> Blocks:
        if self.traits.counted:
            return self._counted(run, size, state)
        blocks = self._with_checkpoints(run, size, state or _START)
        if state is None and self.traits.packed and run.origin is not None and run.lane.total > 1:
            return self._unless_mostly_padding(blocks, run.lane)
        return blocks

    def _counted(self, run: Run, size: int, first: int) -> Blocks:
        rows = cast(int, self.inner.size)

        def start(count: int) -> tuple[Blocks, int]:
            "The pass that holds the lane's row `count`, and the count at its end."
            number, taken = run.lane.locate(count, rows)
            end = count - taken + len(run.lane._replace(passes=number).span(rows))
            return self._pass(run, number, size, taken), end

        def blocks(count: int, current: Blocks, end: int) -> Blocks:
            while True:
                block, _ = next(current)
                count += block.size
                if count == end:  # the next is decoded while this is used
                    current, end = start(count)
                yield block, None

        return blocks(first, *start(first))

    def _unless_mostly_padding(self, blocks: Blocks, lane: Lane) -> Blocks:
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

    def _with_checkpoints(self, run: Run, size: int, state: PassCheckpoint) -> Blocks:
        resumed = state["inner"]
        late = state.get("late", 0)
        alone = state.get("alone", False)
        lanes = run.lane.total
        empty = 0  # passes in a row that gave no rows
        for number in itertools.count(state["pass"]):
            reading = run._replace(lane=Lane()) if alone else run
            if 0 < empty == number and not self.shuffled:
                # Lanes whose first parts are empty all arrive at this one, and would stay in step.
                rows = sum(block.size for block, _ in self._pass(reading, number, size, None))
                late = rows * (run.lane.number if alone else number % lanes) // lanes

            count = 0
            for block, inner in self._pass(reading, number, size, resumed):
                checkpoint: PassCheckpoint = {"pass": number, "inner": inner}
                if late:
                    checkpoint["late"] = late
                if alone:
                    checkpoint["alone"] = True
                count += block.size
                yield block.take(slice(late, None)), checkpoint
                late = max(0, late - block.size)

            if resumed is None:  # it was a whole pass
                empty = 0 if count else empty + 1
                self.longest_pass = max(self.longest_pass, count * reading.lane.total)
            resumed = None
            no_lane_has_rows = empty == 1 and not self._has_rows(reading, number)
            if no_lane_has_rows or (alone and empty > 2 * _MOST_EMPTY_PASSES * lanes):
                raise ValueError(
                    f"A whole pass over {self.name} gave no rows, so it can't be repeated. It is "
                    "empty, or a filter rejects every row."
                )
            alone = alone or empty > _MOST_EMPTY_PASSES * lanes

    def _has_rows(self, run: Run, number: int) -> bool:
        "Whether other lanes may have had rows in a pass that gave this one none."
        alone = run._replace(lane=Lane())
        return run.lane.total > 1 and any(
            block.size for block, _ in self._pass(alone, number, 64, None)
        )
