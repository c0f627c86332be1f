"""The interface of data that is read in order, and a cursor that takes rows from it.

`open` gives blocks, each with a *checkpoint*: JSON from which the stream can be opened again at
that same block. A step wraps another stream, and its checkpoint holds the position of a cursor on
that one. A position is then a checkpoint and a count of rows, and a restore reads one block again,
which shows whether it is the same.

A *counted* stream needs no checkpoints, since it can be opened at any count of rows.
"""

from __future__ import annotations

import dataclasses
import zlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple, TypeAlias
from weakref import WeakValueDictionary

import numpy as np

from jax_dataloader._base.checks import Array
from jax_dataloader._base.permute import hash_key
from jax_dataloader._base.tasks import Lane
from jax_dataloader._runners.base import EpochResources
from jax_dataloader._sources.base import Source
from jax_dataloader._sources.skipping import Skipped
from jax_dataloader._steps.map import Step
from jax_dataloader._steps.mix.recipe import Recipe
from jax_dataloader._streams.block import POSITION, Block

Blocks: TypeAlias = "Iterator[tuple[Block, Any]]"


@dataclass
class Context:
    "What all the streams of one iterator share."

    seed: int
    epoch: int
    resources: EpochResources
    # Anything but "train" must leave the user's iterables as they are: "peek" reads a first batch,
    # "copy" any batches, and "exact" must give those that training gives.
    purpose: Literal["train", "peek", "copy", "exact"] = "train"
    upcoming: bool = True  # no iterator has begun this epoch
    lanes_here: int = 1
    report_skipped: Callable[[Skipped], None] | None = None
    firsts: dict[Any, int] = dataclasses.field(default_factory=dict)  # for lanes to compare passes
    # Passes that are decoded whole, for as long as a lane reads them.
    decoded: WeakValueDictionary[Any, Any] = dataclasses.field(default_factory=WeakValueDictionary)


class Run(NamedTuple):
    "One lane's reading of one stream."

    context: Context
    seed: int
    epoch: int
    lane: Lane = Lane()
    first_position: int = 0
    origin: int | None = None  # the number of this stream in a mixture
    spent: bool = False  # the checkpoint's own block has been used up, and won't be read
    block_size: int = 0  # the rows that the checkpoint's own block had

    def branch(self, *name: int | str) -> Run:
        "The run of a mixture's source or of one pass, with a seed and positions of its own."
        seed = int(hash_key(self.seed, self.epoch, *name).view("<u8")[0])
        return self._replace(seed=seed, first_position=seed >> 2)

    def positions(self, start: int, count: int) -> Array:
        "The positions of this lane's rows from `start` on."
        numbers = np.arange(start, start + count)
        return numbers * self.lane.total + (self.lane.number + self.first_position)


class Stream:
    "Rows that are read in order."

    size: int | None = None
    endless = False
    counted = False
    columnar = True  # as for a source
    indexed = False  # its rows have numbers in a dataset
    mixed = False  # its rows come from the sources of a mixture
    has_lanes = False  # even where it is finite, each host should read only its own part
    whole_batches = False  # each block is a batch, whatever its size
    packed = False  # the last row of a pass is partly padding
    runs_code = False  # reading its blocks runs the user's code
    recipe: Recipe | None = None  # if it is a mixture by name, with at most functions on top
    examples: Source | None = None  # rows like its own, for a batch that has lost all of its rows

    def open(self, run: Run, size: int, state: Any) -> Blocks:
        """Blocks from `state` on: a count of rows if the stream is counted, and else a checkpoint or
        `None`. The reader will take `size` rows at a time."""
        raise NotImplementedError

    def describe(self) -> str:
        "What decides the order, for a saved state."
        raise NotImplementedError

    def weights_so_far(self, count: int, lane: Lane) -> int:
        "A digest of the mixing weights that decided a lane's first `count` rows."
        return 0

    @property
    def period(self) -> int | None:
        "If it is endless, a number of draws within which every row comes, where that is known."
        return None

    def apply(self, step: Step) -> Stream:
        "The stream with a function on top."
        return MappedStream(self, step)

    def wrap(self, inner: Stream, *kept: str) -> None:
        "Make this a step on `inner`, with the same values of the attributes named."
        self.inner, self.endless, self.examples = inner, inner.endless, inner.examples
        self.packed = inner.packed
        for name in kept:
            setattr(self, name, getattr(inner, name))


class MappedStream(Stream):
    "A stream whose blocks have a function to go through when they are read."

    runs_code = True

    def __init__(self, inner: Stream, step: Step) -> None:
        self.wrap(
            inner, "size", "counted", "indexed", "mixed", "has_lanes", "whole_batches", "recipe"
        )
        self.step, self.columnar = step, step.columnar(inner.columnar)
        self.examples = inner.examples and step(inner.examples)

    def open(self, run: Run, size: int, state: Any) -> Blocks:
        return (
            (block.apply(self.step), checkpoint)
            for block, checkpoint in self.inner.open(run, size, state)
        )

    def describe(self) -> str:
        return self.inner.describe()

    def weights_so_far(self, count: int, lane: Lane) -> int:
        return self.inner.weights_so_far(count, lane)

    @property
    def period(self) -> int | None:
        return self.inner.period


class CannotResume(ValueError):
    "The data did not lead back to a saved position."


def cannot_resume(cause: str) -> CannotResume:
    return CannotResume(
        f"Cannot resume exactly: {cause} To start an epoch afresh instead, call loader.set_epoch(n)."
    )


class Cursor:
    "Takes any number of rows from a stream, and knows its position."

    def __init__(
        self, stream: Stream, run: Run, size: int, at: dict[str, Any] | None = None
    ) -> None:
        at = at or {"count": 0}
        self.stream, self.lane, self.count = stream, run.lane, at["count"]
        self.block, self.checkpoint, self.taken, self.check = Block.join([]), None, 0, 0
        if at.get("weights", weights := stream.weights_so_far(self.count, run.lane)) != weights:
            raise cannot_resume("the mixture had other weights for rows that it has already drawn.")
        checkpoint = at.get("token")
        run = run._replace(
            spent=checkpoint is not None and at["skip"] == at["rows"], block_size=at.get("rows", 0)
        )
        self.blocks = stream.open(run, size, self.count if stream.counted else checkpoint)
        if checkpoint is not None:
            self.advance()
            self._cut(self.block.size if at["skip"] is None else at["skip"])
            self.count = at["count"]
            if at["check"] is not None and (self.taken, self.check) != (at["skip"], at["check"]):
                raise cannot_resume(
                    "the dataset gave other rows than before at the saved position. Its filters "
                    "must draw only from jdl.get_rng(), and its mixing weights must be the same."
                )

    def advance(self) -> bool:
        "Move to the next block, if there is one."
        if (found := next(self.blocks, None)) is not None:
            (self.block, self.checkpoint), self.taken, self.check = found, 0, 0
        return found is not None

    def has_rows(self) -> bool:
        while self.taken == self.block.size:
            if not self.advance():
                return False
        return True

    def _cut(self, count: int) -> Block:
        piece = self.block.take(slice(self.taken, self.taken + count))
        self.taken, self.count = self.taken + piece.size, self.count + piece.size
        if not self.stream.counted:
            self.check = zlib.crc32(piece.table[:, POSITION:].astype("<i8").tobytes(), self.check)
        return piece

    def take(self, count: int) -> Block:
        "The next `count` rows, or as many as are left."
        pieces = []
        while count and self.has_rows():
            pieces.append(self._cut(count))
            count -= pieces[-1].size
        return Block.join(pieces)

    def take_block(self) -> Block | None:
        "The next block, even if it is empty."
        return self._cut(self.block.size) if self.advance() else None

    def position(self) -> dict[str, Any]:
        at = {"count": self.count}
        if weights := self.stream.weights_so_far(self.count, self.lane):
            at["weights"] = weights
        if not self.stream.counted:
            at.update(
                token=self.checkpoint, rows=self.block.size, skip=self.taken, check=self.check
            )
        return at
