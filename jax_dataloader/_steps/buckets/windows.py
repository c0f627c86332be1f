"""Cut a stream of measured rows into batches, a window of about 2,000 rows at a time.

A checkpoint is the window's start, so memory is bounded and no row is lost, whatever the lengths do.

**One reader** (`SortedWindows`). The window is sorted, widest first, and cut into full batches. Each
has the width of its first row. The window is extended until its last batch is full too.

**Several lanes** (`SlottedWindows`) must agree on each step's width without talking. So a window's
steps are fixed ahead, from the buckets' shares in a sample that all hosts read, with room to spare in
the wide ones. A lane takes rows until the next fits no slot of its own width or a wider one. With a
narrow step of 4 slots and a wide one of 2, and the rows n W n n n n W:

    narrow step   n n n n
    wide step     W n          the fifth narrow row took a wide slot; the next W starts a new window

Slots that are left over become filler.
"""

from __future__ import annotations

import math
import warnings
from dataclasses import replace
from typing import NotRequired, TypeAlias, TypedDict, cast

import numpy as np

from jax_dataloader._base.checks import Array
from jax_dataloader._base.marks import Mark
from jax_dataloader._base.permute import hash_key, permutation
from jax_dataloader._streams.base import Blocks, Run, Stream, StreamStep
from jax_dataloader._streams.block import BUCKET, Block
from jax_dataloader._streams.cursor import Cursor
from jax_dataloader._streams.groups import parted

_WINDOW = 2048  # rows, at least
_FEWEST_BATCHES = 16  # of the largest size that fit into a window
_SAMPLE = 2048  # rows
Cuts: TypeAlias = list[tuple[int, Array]]  # each one's bucket, and its places in the window


class BucketCheckpoint(TypedDict):
    inner: Mark  # at the window's first row
    window: int
    step: int  # within the window
    bucket: int  # of that step
    steps: list[int]  # on lanes: how many steps of each bucket the window has
    expected: int  # on lanes: about how many rows each has had before the window
    forwards: NotRequired[bool]  # an unshuffled epoch that 0.4.0 began lacks it, and goes backwards


class Bucketed(StreamStep[BucketCheckpoint | None]):
    "Each block is one lane's part of a batch. `limits` are its most rows, by bucket."

    inner_key = "inner"

    def __init__(self, measured: Stream, limits: list[int], shuffle: bool) -> None:
        super().__init__(measured, whole_batches=True)
        self.limits = np.array(limits)
        self.shuffle = shuffle
        self.window_rows = max(_WINDOW, _FEWEST_BATCHES * max(limits))

    def _window(self, cursor: Cursor, run: Run, at: BucketCheckpoint) -> tuple[Block, Cuts]:
        raise NotImplementedError

    def _next(self, run: Run, at: BucketCheckpoint | None) -> tuple[list[int], int]:
        "The `steps` and `expected` of the window after `at`, or of the first."
        return [], 0

    def open(self, run: Run, size: int, state: BucketCheckpoint | None) -> Blocks[BucketCheckpoint]:
        if self.traits.together:
            raise parted("Buckets", "Pass batch_size in their place, or omit together.")
        cursor = Cursor(self.inner, run, size, state["inner"] if state else None)
        at = state
        while cursor.has_rows():
            if not state:
                steps, expected = self._next(run, at)
                number = at["window"] + 1 if at else 0
                forwards = not self.shuffle and (at is None or "forwards" in at)
                at = BucketCheckpoint(
                    inner=cursor.mark(),
                    window=number,
                    step=0,
                    bucket=0,
                    steps=steps,
                    expected=expected,
                )
                if forwards:
                    at["forwards"] = True
            state = None
            assert at is not None
            window, batches = self._window(cursor, run, at)
            order = np.arange(len(batches))
            if self.shuffle:
                key = hash_key(run.seed, run.epoch, "bucket steps", at["window"])
                order = permutation(len(batches), key)(order)
            for step in range(at["step"], len(batches)):
                bucket, places = batches[order[step]]
                yield window.take(places), at | {"step": step, "bucket": bucket}


class SortedWindows(Bucketed):
    def _comes_out_even(self, counts: list[int]) -> bool:
        "Whether rows in these buckets fill all their batches."
        room = 0
        for count, limit in zip(reversed(counts), self.limits[::-1].tolist()):
            room = room - count if count <= room else (room - count) % limit
        return room == 0

    def _window(self, cursor: Cursor, run: Run, at: BucketCheckpoint) -> tuple[Block, Cuts]:
        blocks = [cursor.take(self.window_rows)]
        counts = np.bincount(blocks[0].table[:, BUCKET], minlength=len(self.limits)).tolist()
        for _ in range(self.window_rows):
            if self._comes_out_even(counts) or not cursor.has_rows():
                break
            blocks.append(cursor.take(1))
            counts[blocks[-1].table[0, BUCKET]] += 1
        window = Block.join(blocks).merged()
        buckets = window.table[:, BUCKET]
        widest_first = np.argsort(-buckets, kind="stable")
        batches = []
        start = 0
        while start < window.size:
            bucket = int(buckets[widest_first[start]])
            batches.append((bucket, widest_first[start : start + self.limits[bucket]]))
            start += self.limits[bucket]
        if "forwards" in at:
            return window, sorted(batches, key=lambda cut: cut[0])
        return window, batches[::-1] if not self.shuffle else batches


def _from_the_widest(counts: Array) -> Array:
    "For each bucket, the count of it and of all wider ones."
    return counts[..., ::-1].cumsum(-1)[..., ::-1]


class SlottedWindows(Bucketed):
    def __init__(self, measured: Stream, limits: list[int], shuffle: bool) -> None:
        super().__init__(measured, limits, shuffle)
        self.samples: dict[tuple[int, int, int | None], Array] = {}
        self.warned = False

    def _sample(self, run: Run, source: int | None) -> Array:
        "The buckets' shares in rows that are the same on every host."
        key = run.seed, run.epoch, source
        if key not in self.samples:
            context = replace(run.context, purpose="copy", report_skipped=None, lanes_here=1)
            # In another epoch, since a change of a mixture holds for the lanes of this one.
            sampling = Run(context, run.seed, run.epoch + 1, only_source=source)
            rows = Cursor(self.inner, sampling, 64).take(_SAMPLE)
            counts = np.bincount(rows.table[:, BUCKET], minlength=len(self.limits))
            self.samples[key] = counts / rows.size
        return self.samples[key]

    def _shares(self, run: Run, row: int) -> Array:
        schedule = self.inner.mixing
        if schedule is None or len(schedule.firsts) == 1:
            return self._sample(run, None)
        weights = schedule.shares_at(row).tolist()
        shares = [weight * self._sample(run, i) for i, weight in enumerate(weights) if weight]
        return cast(Array, np.sum(shares, 0))

    def _steps(self, shares: Array) -> list[int]:
        "Each bucket gets slots for its rows and the wider ones', and two standard deviations more."
        wide = _from_the_widest(shares).clip(0, 1)
        needed = self.window_rows * wide + 2 * np.sqrt(self.window_rows * wide * (1 - wide))
        steps: list[int] = []
        slots = 0
        for wanted, limit in zip(needed[::-1].tolist(), self.limits[::-1].tolist()):
            count = math.ceil(round(wanted - slots, 6) / limit)
            steps.append(max(count, 0 if steps else 1))  # any row must fit into an empty window
            slots += steps[-1] * limit
        return steps[::-1]

    def _next(self, run: Run, at: BucketCheckpoint | None) -> tuple[list[int], int]:
        expected = at["expected"] + int(self.limits @ at["steps"]) if at else 0
        return self._steps(self._shares(run, expected * run.lane.total)), expected

    def _take_fitting(self, cursor: Cursor, slots: Array) -> Block:
        blocks = []
        room = _from_the_widest(slots)
        while cursor.has_rows():
            buckets = cursor.rest().table[:, BUCKET]
            used = (buckets[:, None] >= np.arange(len(slots))).cumsum(0)
            count = int((used <= room).all(1).sum())
            blocks.append(cursor.take(count))
            if count < len(buckets):
                break
            room = room - used[-1]
        return Block.join(blocks).merged()

    def _window(self, cursor: Cursor, run: Run, at: BucketCheckpoint) -> tuple[Block, Cuts]:
        slots = self.limits * at["steps"]
        window = self._take_fitting(cursor, slots)
        if 2 * window.size < slots.sum() and not self.warned:
            self.warned = True
            warnings.warn(
                f"A window of buckets is {1 - window.size / slots.sum():.0%} filler, as its rows are "
                "longer than those that the data begins with. Shuffle the data more widely.",
                stacklevel=2,
            )
        batches = []
        waiting = np.empty(0, np.int64)
        for bucket, count in enumerate(at["steps"]):
            waiting = np.append(waiting, np.flatnonzero(window.table[:, BUCKET] == bucket))
            placed, waiting = np.split(waiting, [slots[bucket]])
            if count:
                batches += [(bucket, places) for places in np.array_split(placed, count)]
        return window, batches
