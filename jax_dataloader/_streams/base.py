"""The interface of data that is read in order.

`open` gives blocks, each with a *checkpoint*: JSON from which the stream can be opened again at
that same block. Each kind of stream has a typed checkpoint beside it, and names that as its type
argument. A step wraps another stream, and its checkpoint holds the `Mark` of a cursor on that one.

A *counted* stream needs no checkpoints, since it can be opened at any count of rows.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any, Generic, Literal, NamedTuple, Protocol, TypeAlias, TypeVar
from weakref import WeakValueDictionary

import numpy as np

from jax_dataloader._base.checks import Array
from jax_dataloader._base.marks import Mark
from jax_dataloader._base.permute import hash_seed
from jax_dataloader._base.tasks import Lane
from jax_dataloader._runners.base import EpochResources, LoaderResources, Payload, Runner
from jax_dataloader._sources.base import Source
from jax_dataloader._sources.skipping import Skipped
from jax_dataloader._streams.block import Block
from jax_dataloader._streams.schedule import Schedule

# What a stream is opened at. A bare `Stream` is of any kind, and its checkpoints are only passed on.
if TYPE_CHECKING:
    import typing_extensions  # `typing` has `default` from Python 3.13 on

    State = typing_extensions.TypeVar("State", default=Any)
else:
    State = TypeVar("State")

Blocks: TypeAlias = Iterator[tuple[Block, State]]
# Anything but "train" must leave the user's iterables as they are: "peek" reads a first batch,
# "copy" any batches, and "exact" must give those that training gives.
Purpose: TypeAlias = Literal["train", "peek", "copy", "exact"]


class LazyCheckpoint(Protocol):
    "A checkpoint whose costly parts are added only if it is saved."

    def saved(self) -> dict[str, Any]: ...


class Progress(Protocol):
    "How far a cursor has come."

    stream: Stream
    count: int


class RowStep(Protocol):
    "A function that can be put on top of any source, and so on each of a stream's blocks."

    runs_code: bool

    def __call__(self, source: Source) -> Source: ...
    def stacked(self, before: bool) -> bool: ...
    def layouts(self, before: list[Any]) -> list[Any]: ...


class Remixing(Protocol):
    "A change of mixtures, on one lane's way down the streams."

    epoch: int
    lane: Lane

    def changes(self, stream: Stream) -> bool: ...
    def begin(self, mixture: Stream, draws: int) -> bool: ...
    def under_a_step(self) -> Remixing: ...


@dataclass
class Context:
    "What all the streams of one iterator share."

    seed: int
    epoch: int
    resources: EpochResources
    purpose: Purpose = "train"
    upcoming: bool = True  # no iterator has begun this epoch
    lanes_here: int = 1
    report_skipped: Callable[[Skipped], None] | None = None
    firsts: dict[Any, int] = dataclasses.field(default_factory=dict)  # for lanes to compare passes
    # Passes that are decoded whole, for as long as a lane reads them.
    decoded: WeakValueDictionary[Any, Any] = dataclasses.field(default_factory=WeakValueDictionary)

    # All that were opened, for one who asks how far they came.
    cursors: list[Progress] | None = None

    @classmethod
    def without_workers(cls, seed: int, epoch: int, purpose: Purpose = "train") -> Context:
        "For reading outside an iterator. Release its resources afterwards."
        nothing = Payload([], None, None)
        resources = EpochResources(LoaderResources(Runner, None), nothing, (0,), temporary=True)
        return cls(seed, epoch, resources, purpose)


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
    only_source: int | None = None  # of the outermost mixture, to take a sample of it

    def branch(self, *name: int | str) -> Run:
        "The run of a mixture's source or of one pass, with a seed and positions of its own."
        seed = hash_seed(self.seed, self.epoch, *name)
        return self._replace(seed=seed, first_position=seed >> 2)

    def positions(self, start: int, count: int) -> Array:
        "The positions of this lane's rows from `start` on."
        numbers = np.arange(start, start + count)
        return numbers * self.lane.total + (self.lane.number + self.first_position)


@dataclass(frozen=True)
class StreamTraits:
    "A step has the traits of the stream under it, except for those that it replaces."

    endless: bool = False
    counted: bool = False
    stacked: bool = True  # as for a source
    indexed: bool = False  # its rows have numbers in a dataset
    mixed: bool = False  # its rows come from the sources of a mixture
    has_lanes: bool = False  # even where it is finite, each host should read only its own part
    whole_batches: bool = False  # each block is a batch, whatever its size
    packed: bool = False  # the last row of a pass is partly padding
    runs_code: bool = False  # reading its blocks runs the user's code
    together: bool = False  # its rows come in groups; see `groups`
    one_lane: bool = False  # it counts the rows of one lane's order, so all hosts read that lane
    presplit: bool = False  # all its rows are this host's own already
    can_skip: bool = True  # `on_error` can leave out some of its rows
    uses_buffer: bool = False  # some of its rows are mixed in the loader's `shuffle_buffer`
    filler: Source | None = None  # as for a source
    examples: Source | None = None  # rows like its own, for a batch that has lost all of its rows

    @classmethod
    def of_rows(cls, source: Source, **others: bool) -> StreamTraits:
        "Of a stream that puts a source's rows in some order."
        return cls(
            counted=True,
            indexed=True,
            examples=source,
            stacked=source.traits.stacked,
            runs_code=source.traits.code is not None,
            filler=source.traits.filler,
            **others,
        )


class Stream(Generic[State]):
    "Rows that are read in order."

    traits = StreamTraits()

    @property
    def size(self) -> int | None:
        return None

    def open(self, run: Run, size: int, state: State) -> Blocks[State | LazyCheckpoint | None]:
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

    def apply(self, step: RowStep) -> Stream:
        "The stream with a function on top."
        return MappedStream(self, step)

    def after(self, count: int) -> Stream | None:
        "The stream without the first rows of its stored order, if it can leave them out itself."
        return None

    @property
    def mixing(self) -> Schedule | None:
        "The schedule of the outermost mixture that it reads."
        return None

    def remixed(self, mark: Mark, remix: Remixing) -> Mark:
        "A mark that was saved before a mixture in this stream was changed, for the stream as it is."
        return mark


class StreamStep(Stream[State]):
    "A stream that is like the one that it wraps, except where it says otherwise."

    inner_key: str | None = None  # under which its checkpoint has a mark on the inner stream

    def __init__(self, inner: Stream, **changed_traits: Any) -> None:
        self.inner = inner
        self.traits = replace(inner.traits, **changed_traits)

    def describe(self) -> str:
        return self.inner.describe()

    @property
    def period(self) -> int | None:
        return self.inner.period

    @property
    def mixing(self) -> Schedule | None:
        return self.inner.mixing

    def remixed(self, mark: Mark, remix: Remixing) -> Mark:
        checkpoint = mark.get("token")
        if not (checkpoint and self.inner_key):
            return mark
        inner = self.inner.remixed(checkpoint[self.inner_key], remix.under_a_step())
        # The checksum covers the sources' numbers, which may be others now.
        changed = mark.copy()
        changed["token"] = checkpoint | {self.inner_key: inner}
        changed["check"] = None
        return changed


# The traits that a step loses if its rows aren't one for each of the inner stream's.
REGROUPED = {"counted": False, "has_lanes": False, "whole_batches": False}


class MappedStream(StreamStep[State]):
    "A stream whose blocks have a function to go through when they are read."

    def __init__(self, inner: Stream[State], step: RowStep) -> None:
        examples = inner.traits.examples and step(inner.traits.examples)
        stacked = step.stacked(inner.traits.stacked)
        runs_code = step.runs_code or inner.traits.runs_code
        filler = inner.traits.filler and step(inner.traits.filler)
        super().__init__(
            inner,
            runs_code=runs_code,
            stacked=stacked,
            examples=examples,
            filler=filler,
            can_skip=True,
        )
        self.step = step

    @property
    def size(self) -> int | None:
        return self.inner.size

    def open(self, run: Run, size: int, state: State) -> Blocks[State | LazyCheckpoint | None]:
        blocks = self.inner.open(run, size, state)
        return ((self._applied(block), checkpoint) for block, checkpoint in blocks)

    def _applied(self, block: Block) -> Block:
        applied = block.apply(self.step)
        if block.conform:
            layouts = self.step.layouts(block.conform)
            applied.conform = layouts if len(layouts) > 1 else []
        return applied

    def after(self, count: int) -> Stream | None:
        rest = self.inner.after(count)
        return rest and rest.apply(self.step)

    def weights_so_far(self, count: int, lane: Lane) -> int:
        return self.inner.weights_so_far(count, lane)

    def remixed(self, mark: Mark, remix: Remixing) -> Mark:
        return self.inner.remixed(mark, remix)


def without_maps(stream: Stream) -> Stream:
    while isinstance(stream, MappedStream):
        stream = stream.inner
    return stream
