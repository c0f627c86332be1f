"""The iterator that a user gets, and what becomes of its epoch when it fails or is dropped."""

from __future__ import annotations

from collections.abc import Callable, Generator, Iterator
from dataclasses import dataclass, field
from typing import Any, Self, TypeAlias

from jax_dataloader._adapters.passes import Passes
from jax_dataloader._base.failures import Failure
from jax_dataloader._base.marks import StreamState
from jax_dataloader._plans.open_epoch import OpenEpoch
from jax_dataloader._plans.position import Position, Progress
from jax_dataloader._runners.base import EpochResources

# Each batch, after the step and the stream state that follow it.
Batches: TypeAlias = Iterator[tuple[int, StreamState | None, Any]]


@dataclass
class Look:
    "What happens if an iterator turns out to be a look."

    is_free: bool  # the loader goes back to where it stood, though a batch was asked for
    kept: OpenEpoch | None = None  # waits for the next iterator, since its rows can't come twice
    undone: list[Passes] = field(default_factory=list)  # or else these are rewound

    def undo_passes(self, epoch: int) -> None:
        for passes in self.undone:
            if begun := passes.of_epoch(epoch):
                passes.rewind(begun)


class EpochIterator:
    """Hands over an epoch's batches, and moves its position with each. It goes on after a batch that
    is a `Failure`. Any other error, and Ctrl-C, ends the epoch, but not in silence."""

    def __init__(
        self, batches: Batches, resources: EpochResources | None, at: Position, progress: Progress
    ) -> None:
        self.batches = batches
        self.resources = resources
        self.at = at
        self.progress = progress
        self.usable = True  # it has met no error, and is not closed
        self.look: Look | None = None  # for as long as it may be one

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> Any:
        at = self.at
        try:
            step, stream_state, batch = next(self.batches)
            if type(batch) is not Failure:
                at.step = step
                at.stream_state = stream_state
                at.handed_over += 1
                self.progress.latest = at
                return batch
            if not isinstance(batch.error, Exception):
                batch.throw()
        except StopIteration:
            at.end = at.step
            self.progress.latest = at
            self.look = None
            self.close()
            raise
        except BaseException as error:
            self._break_off(error)
            raise
        self.usable = False
        batch.throw()

    def _break_off(self, cause: BaseException) -> None:
        if self.look:
            self.look.kept = None
        self.usable = False
        if self.resources:
            self.resources.release(failed=True)
        self.close()
        error = RuntimeError(
            f"This epoch can't go on after {cause!r}. Load a saved state, or call iter(loader) for "
            "a new epoch."
        )
        self.batches = iter([(0, None, Failure(error))])

    def close(self) -> None:
        "Drop the rest of the epoch."
        if isinstance(self.batches, Generator):
            self.batches.close()
        look = self.look if self._give_back() else None
        if look and look.kept and look.kept.can_go_on:
            self.progress.opened = look.kept
        elif self.resources:
            self.resources.release()
        if look:
            look.undo_passes(self.at.epoch)
        self.batches = iter(())
        self.resources = self.look = None
        self.at = Position(0)
        self.progress = Progress()
        self.usable = False

    def _give_back(self) -> bool:
        "If this was a look, put the loader where it stood before, and say so."
        if self.look is None:
            return False
        before = self.at.before
        used = not (self.usable and before and before.handed_over == self.at.handed_over)
        if used and not self.look.is_free:
            return False
        return self.progress.drop(self.at, used)

    def __del__(self) -> None:
        self.close()


class EndlessEpoch(EpochIterator):
    "The loader keeps it, so that each `iter(loader)` goes on where the last one stopped."

    def __init__(self, *arguments: Any, again: Callable[[], Batches]) -> None:
        super().__init__(*arguments)
        self.again = again  # gives the batches from its position on

    def take_back(self, before: Position) -> None:
        "Undo the one batch that was handed over since `before`."
        at = self.at
        if not self.usable or at.handed_over != before.handed_over + 1:
            return
        if not before.follows_look:
            if isinstance(self.batches, Generator):
                self.batches.close()
            at.step = before.step
            at.stream_state = before.stream_state
            at.handed_over = before.handed_over
            self.batches = self.again()
        at.note_look()


class EndlessIterator:
    "What `iter(loader)` gives for endless data. If it is dropped after one batch, that was a look."

    def __init__(self, epoch: EndlessEpoch) -> None:
        self.epoch = epoch
        self.before: Position | None = None  # its first batch

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> Any:
        if self.before is None:
            self.epoch.at.note_before()
            self.before = self.epoch.at.before
        return self.epoch.__next__()

    def close(self) -> None:
        self.epoch.close()

    def __del__(self) -> None:
        if self.before and self.before is self.epoch.at.before:
            self.epoch.take_back(self.before)
