"""Refuse to skip rows of a user's stream that has another order in each pass.

`take` and `skip` each read a pass of their own, so they are disjoint only if those passes agree.
`take` alone is right for any order.
"""

from __future__ import annotations

from collections.abc import Iterator

from jax_dataloader._adapters.passes import Passes
from jax_dataloader._adapters.steering import epochs_of
from jax_dataloader._sources.held import whole
from jax_dataloader._streams.base import Run
from jax_dataloader._streams.block import Block

_ROWS = 16  # that are read of each trial pass
_TRIALS = 10  # as a shuffle of two files begins with the same one half of the time


def _start(passes: Passes, run: Run) -> int | None:
    "The checksum of a new pass's first rows."
    source = next(passes.adapter.read(passes.iterable, run, _ROWS, None)[0], None)
    return None if source is None else passes.adapter.digest(Block.of(*whole(source)), 0)


def _reads_on(iterable: object) -> bool:
    "Whether it is an iterator or holds one, such as an open file, that a trial pass may use up."
    held = getattr(iterable, "__dict__", {}).values()
    return any(isinstance(each, Iterator) for each in (iterable, *held))


def _starts_vary(passes: Passes, run: Run) -> bool:
    "Trial passes leave a stream that repeats itself as it was, unless it keeps its position."
    keeps_position = passes.stateful or _reads_on(passes.iterable)
    if keeps_position or passes.adapter.workers or not passes.has_memory:
        return False
    first = _start(passes, run)
    return any(_start(passes, run) != first for _ in range(_TRIALS - 1))


def check_epoch(passes: Passes) -> None:
    "The loader leaves such a stream at epoch 0, but the user may not."
    epoch = max(epochs_of(passes.iterable).values(), default=0)
    if epoch > 0 and hasattr(passes.iterable, "set_epoch"):
        raise ValueError(
            f"The stream under skip is at epoch {epoch}, and in a new order it would share rows with "
            "take. Don't call its set_epoch, and pass the loader shuffle=True. If it counts epochs "
            "itself, make a stream for each split."
        )


def check_repeats(passes: Passes, run: Run) -> None:
    if passes.adapter.reshuffles or _starts_vary(passes, run):
        raise ValueError(
            "skip needs a stream that gives the same rows each time that it is iterated, or it would "
            "share rows with take. This one doesn't. Turn off its shuffles and pass the loader "
            "shuffle=True, and move random changes of its rows into a map after the skip. If it "
            "can be read only once, pass iter(stream)."
        )
