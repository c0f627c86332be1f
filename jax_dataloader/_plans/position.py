"""Where a loader stands."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any


@dataclass(slots=True)
class Position:
    "How far an epoch has been handed to the user."

    epoch: int
    step: int = 0
    stream_state: Any = (
        None  # for data that isn't counted: its streams' positions, at this step or before
    )
    origin: tuple[int, int] = (0, 0)  # the step and row at which the batch size last changed
    end: int | None = None  # the step at which the epoch is over, once that is certain

    def row(self, stride: int, step: int | None = None) -> int:
        "How many rows come before a step, with `stride` in each global batch."
        return self.origin[1] + ((self.step if step is None else step) - self.origin[0]) * stride

    def moved(self, step: int, stride: int) -> Position:
        "Another step of the same epoch."
        if 0 < step < self.origin[0]:
            raise ValueError(
                f"The batch size changed at step {self.origin[0]}, so step {step} can't be made "
                "again. Build a loader with the earlier batch size for that."
            )
        on_the_way = (
            step and self.stream_state and self.stream_state["row"] <= self.row(stride, step)
        )
        return Position(
            self.epoch,
            step,
            self.stream_state if on_the_way else None,
            self.origin if step else (0, 0),
        )


class Progress:
    "The one object that holds a loader's position. Its iterators report to it."

    def __init__(self) -> None:
        self.move(Position(0), 1)

    def move(self, to: Position, next_epoch: int) -> None:
        self.start, self.next_epoch = (
            to,
            next_epoch,
        )  # where the next iter() starts, and the epoch after that
        self.latest = to  # of the iterator that was last made, or that last gave a batch

    def begin(self, endless: bool) -> Position:
        "The position of a new iterator."
        self.latest = self.start
        if not endless:
            self.start, self.next_epoch = Position(self.next_epoch), self.next_epoch + 1
        return self.latest

    def current(self) -> tuple[Position, int]:
        "The position that a state saves, and the epoch that follows its epoch."
        at = self.latest
        if at is self.start or (at.end is not None and at.step >= at.end):
            return self.start, self.next_epoch
        return at, self.start.epoch
