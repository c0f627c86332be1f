"""Where a loader stands.

Each `iter()` over finite data begins an epoch, and moves the loader's start to the next one. A
*look* is an iterator that is dropped after at most one batch, as in `next(iter(loader))`. It gives
its epoch back. Of looks in a row only the first does, so a loop of them still gets new batches.
"""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Any

from jax_dataloader._plans.open_epoch import OpenEpoch


@dataclass(slots=True)
class Position:
    "How far an epoch has been handed to the user."

    epoch: int
    step: int = 0
    # For data that isn't counted: its streams' positions, at this step or before.
    stream_state: Any = None
    origin: tuple[int, int] = (0, 0)  # the step and row at which the batch size last changed
    end: int | None = None  # the step at which the epoch is over, once that is certain
    handed_over: int = 0  # batches, by the iterator that moves this position

    @property
    def at_end(self) -> bool:
        return self.end is not None and self.step >= self.end

    def row(self, stride: int, step: int | None = None) -> int:
        "How many rows come before a step, with `stride` in each global batch."
        first_step, first_row = self.origin
        step = self.step if step is None else step
        return first_row + (step - first_step) * stride

    def moved(self, step: int, stride: int) -> Position:
        "Another step of the same epoch."
        if step == 0:
            return Position(self.epoch)
        if step < self.origin[0]:
            raise ValueError(
                f"The batch size changed at step {self.origin[0]}, so step {step} can't be made "
                "again. Build a loader with the earlier batch size for that."
            )
        on_the_way = self.stream_state and self.stream_state["row"] <= self.row(stride, step)
        return Position(self.epoch, step, self.stream_state if on_the_way else None, self.origin)


class Progress:
    "The one object that holds a loader's position. Its iterators report to it."

    def __init__(self) -> None:
        self.move(Position(0), 1)

    def move(self, to: Position, next_epoch: int) -> None:
        self.opened: OpenEpoch | None = None  # at `start`, by a restore or a look
        self.start = to  # where the next iter() starts
        self.next_epoch = next_epoch  # the epoch after that
        self.latest = to  # of the iterator that was last made, or that last gave a batch
        self.look_is_free = True
        self._look: Position | None = None  # of the look that began at `start`
        self._begun: tuple[Position, Position] | None = None  # the newest iterator's, now and first

    def begin(self, endless: bool) -> Position:
        "The position of a new iterator."
        at = self.latest = self.start
        self._look = None
        if not endless:
            self._begun = at, replace(at)
            self.start = Position(self.next_epoch)
            self.next_epoch += 1
        return at

    def drop(self, at: Position) -> bool:
        "Hear that the iterator of `at` is gone, and say whether it has given its epoch back."
        if self._begun is None or self._begun[0] is not at:
            return False
        first = self._begun[1]
        self._begun = None
        if at.handed_over > 1 or at.at_end:
            self.look_is_free = True
        elif self.look_is_free and self.latest is at:
            self.next_epoch = self.start.epoch
            self.start = first
            self.look_is_free = False
            self._look = at
        return self._look is at

    def current(self) -> tuple[Position, int]:
        "The position that a state saves, and the epoch that follows its epoch."
        at = self.latest
        if at is self.start or at.at_end:
            return self.start, self.next_epoch
        if at is self._look:
            return at, self.next_epoch
        return at, self.start.epoch
