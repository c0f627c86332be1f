"""Pack a stream's documents, one window at a time.

The workers prepare each document's fields. The documents are then taken in *windows* of 128 rows'
worth of tokens, and each window is packed on its own, so a position is a window and a count of its
rows.

With `split`, a window may end inside a document. The next one then starts at that document, and
its `offset` says how many tokens to pass over.
"""

from __future__ import annotations

import math
import zlib
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple, TypeAlias, TypedDict, cast

import numpy as np

from jax_dataloader._base.checks import Array
from jax_dataloader._base.marks import Mark
from jax_dataloader._base.permute import hash_key, permutation
from jax_dataloader._base.runs import group_by
from jax_dataloader._sources.filler import Padding
from jax_dataloader._sources.held import Columns
from jax_dataloader._steps.filter import BlockWork, Processed
from jax_dataloader._steps.packing.passes import Passes, find_passes
from jax_dataloader._steps.packing.placing import Placement, cut, fitted
from jax_dataloader._streams.base import Blocks, Run, Stream, StreamStep
from jax_dataloader._streams.block import CHECK, PART, POSITION, ROW, Block
from jax_dataloader._streams.cursor import Cursor

_WINDOW = 128  # rows
_WINDOW_VALUES = 2**26  # rows of patches or logits are large, so their windows have fewer
_FEWEST_ROWS = 8
_MOST_ADDED = 8  # rows, so that a window doesn't end where a pass does
SavedTypes: TypeAlias = dict[str, list[Any]]  # for each field, its dtype's name and inner axes


class Packer:
    """What packed rows are made of. A part of a block of documents is a tuple of their fields, of
    which the first ones are those that `lengths` limits."""

    lengths: tuple[int, ...]
    max_segments: int | None
    split = False
    padding: Mapping[str, Any]  # the value of each field that isn't padded with 0

    def describe(self) -> str:
        "What decides the order, besides the lengths."
        raise NotImplementedError

    def prepare(self, documents: Stream, run: Run, saved: SavedTypes | None) -> None:
        "Before a run's first window."

    def saved_types(self) -> SavedTypes:
        "Of the fields whose types the documents decide."
        return {}

    def rows(self, documents: Block, placed: Placement, run: Run) -> dict[str, Array]:
        raise NotImplementedError

    def check(self, rows: Mapping[str, Array], is_last: Callable[[], bool]) -> None:
        "Sees the rows of each window, in a run that began at the start of the data."


class Window(NamedTuple):
    documents: Block
    sizes: Array  # of each document, with a column for each of a row's limits
    offset: int  # the tokens of the first document that earlier windows have used
    next_offset: int  # if the last document goes on in the next window, that window's offset

    def then(self, other: Window) -> Window:
        new = slice(1 if self.next_offset else 0, None)
        documents = Block.join([self.documents, other.documents.take(new)])
        sizes = np.concatenate([self.sizes, other.sizes[new]])
        return Window(documents, sizes, self.offset, other.next_offset)

    def checksum(self) -> int:
        "Of which documents it has."
        identity = np.append(self.documents.table[:, POSITION:], self.sizes)
        return zlib.crc32(identity.astype("<i8").tobytes())


class WindowCheckpoint(TypedDict):
    documents: Mark  # at the window's first document
    offset: int
    count: int  # the packed rows before the window
    # For a restore that changes the length. States of formats 1 to 4 lack these.
    lengths: list[int]
    new: list[int]  # for each row in turn, its documents that no earlier row of the window has
    types: SavedTypes


def describe_lengths(lengths: tuple[int, ...]) -> str:
    return f"rows of {' and '.join(map(str, lengths))}, "


def _weight(values: Array, length: int) -> int:
    if values.ndim == 1:
        return 1
    in_window = _WINDOW * length * math.prod(values.shape[1:])
    return min(max(in_window // _WINDOW_VALUES, 1), _WINDOW // _FEWEST_ROWS)


class Packed(StreamStep[WindowCheckpoint | None]):
    "Rows that each hold several of a stream's documents."

    inner: Processed
    inner_key = "documents"

    def __init__(
        self, documents: Processed, packer: Packer, shuffle: bool, passes_apart: bool
    ) -> None:
        self.filler = Padding(packer.padding)
        super().__init__(
            documents,
            packed=True,
            stacked=True,
            indexed=False,
            mixed=False,
            together=False,
            examples=None,
            filler=self.filler,
        )
        self.packer = packer
        self.shuffle = shuffle
        self.passes_apart = passes_apart
        limits = list(packer.lengths)
        if packer.max_segments:
            limits.append(packer.max_segments)
        self.capacity = np.array(limits)

    def describe(self) -> str:
        packer = self.packer
        rows = describe_lengths(packer.lengths) + packer.describe()
        most = f"max_segments={packer.max_segments}, " if packer.max_segments else ""
        return f"{rows}, {most}from {self.inner.describe()}"

    @property
    def period(self) -> int | None:
        return self.inner.period and self.inner.period + _WINDOW

    @property
    def drops_long_documents(self) -> bool:
        "Whether the length may decide which documents there are, as under `on_error='skip'`."
        return cast(BlockWork, self.inner.job.first).skip and not self.packer.split

    def _sizes(self, documents: Block) -> tuple[Array, Array]:
        "Each document's size by each limit, and what it counts for in a window."
        sizes = np.ones((documents.size, len(self.capacity)), np.int64)
        weights = np.ones_like(sizes)
        for part, picks in group_by(documents.table[:, PART]):
            fields = cast(Columns, documents.parts[part]).tree[: len(self.packer.lengths)]
            for column, field in enumerate(fields):
                sizes[picks, column] = field.lengths[documents.table[picks, ROW]]
                weights[picks, column] = _weight(field.values, self.packer.lengths[column])
        return sizes, sizes * weights

    def _take(self, cursor: Cursor, offset: int, rows: int) -> Window:
        "The next documents, until they fill so many rows by one of the limits."
        blocks = []
        sizes = []
        needed = rows * self.capacity
        needed[0] += offset
        next_offset = 0
        while (needed > 0).all() and cursor.has_rows():
            rest = cursor.rest()
            found, counted = self._sizes(rest)
            short = (counted.cumsum(0) < needed).all(1)
            count = min(int(short.sum()) + 1, rest.size)
            needed -= counted[:count].sum(0)
            blocks.append(rest.take(slice(count)))
            sizes.append(found[:count])
            if self.packer.split and needed[0] < 0:
                next_offset = int(found[count - 1, 0] + needed[0])
                count -= 1
            cursor.take(count)
        return Window(Block.join(blocks), np.concatenate(sizes), offset, next_offset)

    def _place(self, window: Window) -> tuple[Placement, Passes | None]:
        packer = self.packer
        passes = None
        if self.passes_apart:
            passes = find_passes(window.documents, window.sizes / self.capacity)
        if not packer.split:
            return fitted(window.sizes, self.capacity, passes), passes
        lengths = window.sizes[:, 0].copy()
        lengths[-1] = window.next_offset or lengths[-1]
        lengths[0] -= window.offset
        return cut(lengths, window.offset, packer.lengths[0], packer.max_segments, passes), passes

    def _window(self, cursor: Cursor, offset: int) -> tuple[Window, Placement, Passes | None]:
        window = self._take(cursor, offset, _WINDOW)
        placed, passes = self._place(window)
        for _ in range(_MOST_ADDED):
            if not (placed.has_copies and cursor.has_rows()):
                break
            window = window.then(self._take(cursor, window.next_offset, 1))
            placed, passes = self._place(window)
        return window, placed, passes

    def open(self, run: Run, size: int, state: WindowCheckpoint | None) -> Blocks[WindowCheckpoint]:
        self.packer.prepare(self.inner, run, state.get("types") if state else None)
        cursor = Cursor(self.inner, run, size, state["documents"] if state else None)
        offset = state["offset"] if state else 0
        count = state["count"] if state else 0
        while cursor.has_rows():
            start = cursor.mark()
            window, placed, passes = self._window(cursor, offset)
            self.inner.expect(window.documents.size)
            rows = self.packer.rows(window.documents, placed, run)
            self.filler.shape_like(rows)
            if state is None:
                self.packer.check(rows, lambda: run.lane.total == 1 and not cursor.has_rows())
            order = np.arange(len(placed.counts))
            if self.shuffle:  # the longest documents were placed first
                key = hash_key(run.seed, run.epoch, "packed", run.lane.number, count)
                order = permutation(len(order), key)(order)
            if passes:
                order = placed.by_pass(order, passes)
            block = Block.of(Columns(rows, len(order)), order)
            block.table[:, POSITION] = run.positions(count, len(order))
            block.table[:, CHECK] = window.checksum()
            checkpoint = WindowCheckpoint(
                documents=start,
                offset=offset,
                count=count,
                lengths=list(self.packer.lengths),
                new=placed.new_documents(order).tolist(),
                types=self.packer.saved_types(),
            )
            offset = window.next_offset
            count += len(order)
            yield block, checkpoint
