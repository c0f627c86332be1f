"""The iterator that a user gets, and what becomes of its epoch when it fails or is dropped."""

from __future__ import annotations

from collections.abc import Callable, Generator, Iterator
from typing import Any, Self, TypeAlias

from jax_dataloader._adapters.passes import Passes
from jax_dataloader._base.failures import Failure
from jax_dataloader._base.marks import StreamState
from jax_dataloader._plans.open_epoch import OpenEpoch
from jax_dataloader._plans.position import Position, Progress
from jax_dataloader._runners.base import EpochResources

# Each batch, after the step and the stream state that follow it.
Batches: TypeAlias = Iterator[tuple[int, StreamState | None, Any]]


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
        self.may_be_look = False
        self.looks_are_free = True
        self.kept_after_look: OpenEpoch | None = None
        self.undone_after_look: list[Passes] = []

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
            self.may_be_look = False
            self.close()
            raise
        except BaseException as error:
            self._break_off(error)
            raise
        self.usable = False
        batch.throw()

    def _break_off(self, cause: BaseException) -> None:
        self.kept_after_look = None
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
        looked = self.may_be_look and self._give_back()
        kept = self.kept_after_look
        if looked and kept and kept.can_go_on:
            self.progress.opened = kept
        elif self.resources:
            self.resources.release()
        if looked:
            self._undo_passes()
        self.batches = iter(())
        self.resources = self.kept_after_look = None
        self.at = Position(0)
        self.progress = Progress()
        self.usable = False

    def _give_back(self) -> bool:
        before = self.at.before
        used = not (self.usable and before and before.handed_over == self.at.handed_over)
        return (self.looks_are_free or not used) and self.progress.drop(self.at, used)

    def _undo_passes(self) -> None:
        for passes in self.undone_after_look:
            if begun := passes.of_epoch(self.at.epoch):
                passes.rewind(begun)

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
