"""Where a loader stands.

Each `iter()` over finite data begins an epoch, and moves the loader's start to the next one. A
*look* is an iterator that is dropped after one batch, as in `next(iter(loader))`. The loader then
stands where it stood before, on endless data too. Of looks in a row only the first is free in this
way, so a loop of them still gets new batches.
"""

from __future__ import annotations

import json
from dataclasses import dataclass, field, replace
from typing import Any, cast

from jax_dataloader._base.marks import StreamState
from jax_dataloader._plans.open_epoch import OpenEpoch


def plain(value: Any) -> Any:
    "`value` as JSON holds it. A stream's checkpoint is completed only now."
    return json.loads(json.dumps(value, default=lambda checkpoint: checkpoint.saved()))


@dataclass(slots=True)
class Position:
    "How far an epoch has been handed to the user."

    epoch: int
    step: int = 0
    # For data that isn't counted: its streams' positions, at this step or before.
    stream_state: StreamState | None = None
    origin: tuple[int, int] = (0, 0)  # the step and row at which the batch size last changed
    end: int | None = None  # the step at which the epoch is over, once that is certain
    handed_over: int = 0  # batches, by the iterator that moves this position
    looked_at: int | None = field(default=None, compare=False)  # `handed_over` at the last look
    # This position as the newest iterator found it, until that is known to be no look.
    before: Position | None = field(default=None, compare=False, repr=False)

    @property
    def at_end(self) -> bool:
        return self.end is not None and self.step >= self.end

    def row(self, stride: int, step: int | None = None) -> int:
        "How many rows come before a step, with `stride` in each global batch."
        first_step, first_row = self.origin
        step = self.step if step is None else step
        return first_row + (step - first_step) * stride

    def at_rest(self) -> Position:
        return replace(self, stream_state=plain(self.stream_state), before=None)

    def note_before(self) -> None:
        self.before = replace(self, before=None)

    def first_step_needed(self) -> int:
        "The earliest step that may yet be asked for. Another thread may be moving the position."
        step = self.step
        before = self.before
        if before and self.handed_over - before.handed_over < 2:
            return before.step
        return step

    def note_look(self) -> None:
        self.looked_at = self.handed_over

    @property
    def follows_look(self) -> bool:
        "Whether no batch has been handed over since the last look."
        return self.looked_at == self.handed_over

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
        if not on_the_way and "since" in (self.stream_state or ()):
            raise ValueError(
                f"The length of packed rows was changed in this epoch, so step {step} can't be made "
                "again. Load a state from that step or before."
            )
        return Position(self.epoch, step, self.stream_state if on_the_way else None, self.origin)


class Progress:
    "The one object that holds a loader's position. Its iterators report to it."

    def __init__(self) -> None:
        self.move(Position(0), 1)

    def move(self, to: Position, next_epoch: int) -> None:
        self.opened: OpenEpoch | None = None  # at `start`, by a restore or a look
        to.looked_at = None
        self.start = to  # where the next iter() starts
        self.next_epoch = next_epoch  # the epoch after that
        self.latest = to  # of the iterator that was last made, or that last gave a batch
        self._begun: tuple[Position, Position] | None = None  # the newest iterator's, and the last

    def begin(self, endless: bool) -> Position:
        "The position of a new iterator."
        at = self.start
        if not endless:
            at.note_before()
            previous = at.before if self.latest is at else self.latest
            self._begun = at, cast(Position, previous)
            self.start = Position(self.next_epoch)
            self.next_epoch += 1
        self.latest = at
        return at

    def drop(self, at: Position, used: bool) -> bool:
        """Hear that the iterator of `at` is gone before its end, and say whether it has given its
        epoch back. If no batch was asked of it, it wasn't `used`, and is always free."""
        if self._begun is None or self._begun[0] is not at:
            return False
        before = cast(Position, at.before)
        previous = self._begun[1]
        self._begun = None
        if at.handed_over - before.handed_over > 1 or self.latest is not at:
            return False
        if used and previous.follows_look:
            at.note_look()
            return False
        if used:
            previous.note_look()
        self.next_epoch = self.start.epoch
        self.start = before
        self.latest = previous
        return True

    def current(self) -> tuple[Position, int]:
        "The position that a state saves, and the epoch that follows its epoch."
        at = self.latest
        if at is self.start or at.at_end:
            return self.start, self.next_epoch
        return at, self.start.epoch

    def for_a_copy(self) -> Progress:
        "The same position, with nothing that is open or running."
        other = Progress()
        other.move(self.start.at_rest(), self.next_epoch)
        if self.latest is not self.start:
            other.latest = self.latest.at_rest()
        return other
