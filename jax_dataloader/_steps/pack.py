"""Pack documents into rows as they come.

The workers shift each document into inputs and targets. The documents are then taken in *windows*
of 128 rows' worth of tokens, and each window is packed on its own, so a position is a window and a
count of its rows.

With rows of 8 and documents of 5, 4, 3 and 2 tokens, named A to D:

    whole documents   AAAAACCC   BBBBDD..    the longest first, each into the fullest row that fits it
    split=True        AAAAABBB   BCCCDD..    in turn, and cut at the ends of rows

With `split`, a window may end inside a document. The next one then starts at that document, and
its `offset` says how many tokens to pass over.
"""

from __future__ import annotations

import math
import zlib
from collections.abc import Callable
from typing import Any, NamedTuple, TypedDict, cast

import numpy as np

from jax_dataloader._base.checks import Array
from jax_dataloader._base.draws import Visit
from jax_dataloader._base.naming import name_rows
from jax_dataloader._base.permute import hash_key, permutation
from jax_dataloader._base.runs import group_by, ranges
from jax_dataloader._codecs.text.best_fit import best_fit
from jax_dataloader._codecs.text.shifting import Shift
from jax_dataloader._columns.columns import Ragged, find_field, split, stack, with_root
from jax_dataloader._columns.joining import keep_fields
from jax_dataloader._columns.ragged import select
from jax_dataloader._sources.base import Source, Want
from jax_dataloader._sources.held import Columns
from jax_dataloader._steps.filter import BlockWork, Kept, Processed
from jax_dataloader._streams.base import Blocks, Run, StreamStep
from jax_dataloader._streams.block import CHECK, INDEX, ORIGIN, PART, POSITION, ROW, Block
from jax_dataloader._streams.cursor import Cursor, Mark

_OWN_FIELDS = ("__row__", "__source__")  # that `keep` may name
_WINDOW = 128


class ShiftDocuments(BlockWork):
    "Gives the inputs and targets of each document that has any."

    def __init__(self, shift: Shift, limit: int | None, truncate: bool, keep: list[str]) -> None:
        self.shift = shift
        self.limit = limit
        self.truncate = truncate
        self.keep = [name for name in keep if name not in _OWN_FIELDS]
        self.fields = shift.fields | {*self.keep, *(name.partition(".")[0] for name in self.keep)}

    def _numbers(self, columns: object, name: str, limit: int | None) -> Array | Ragged:
        "A field of `keep`: a number for each document, or one for each target."
        if (along := self.shift.along(columns, name, limit)) is not None:
            return along
        values = stack(find_field(columns, name), (name,))
        if not (
            isinstance(values, np.ndarray) and values.ndim == 1 and values.dtype.kind in "biuf"
        ):
            raise TypeError(
                f"keep takes fields with one number for each document or token, but {name!r} has "
                f"{values[0]!r:.60}. Keep '__row__', and look the field up by that."
            )
        return values

    def _check_fields(self, fields: Any, read_all: Callable[[], object]) -> None:
        "The error should list all the fields that there are, and not only those that were read."
        needed = self.keep if fields is None else ["input_ids", *self.keep]
        for name in needed:
            if with_root(name).isdisjoint(fields or ()):
                find_field(read_all(), name)

    def process(self, source: Source, rows: Array, visit: Visit, skipped: dict[int, str]) -> Kept:
        columns, read = self.read(source, Want("columns", only=self.fields), rows, visit, skipped)
        if not len(read):
            return Kept(read)
        columns = keep_fields(columns, self.fields)
        fields = split(columns)[1]
        self._check_fields(
            fields, lambda: source.reader(Want("columns"))(rows[read], visit.select(read))
        )
        if fields is not None:  # so that the samples are split only once
            columns = dict(fields)
        limit = self.limit if self.truncate else None
        inputs, targets = self.shift(columns, limit)
        too_long = inputs.lengths > (self.limit or math.inf)
        for i in np.flatnonzero(too_long).tolist():
            error = ValueError(
                f"A document ({name_rows(visit.select(read[[i]]).rows)}) has {inputs.lengths[i]} "
                f"tokens, but length is {self.limit}. Raise length, or pass split=True or truncate=True."
            )
            if not self.skip:
                raise error
            skipped[int(read[i])] = repr(error)
        kept = np.flatnonzero((inputs.lengths > 0) & ~too_long)
        pair = [
            select(each, kept) if too_long.any() else Ragged(each.values, each.lengths[kept])
            for each in (inputs, targets)
        ]
        numbers = [select(self._numbers(columns, name, limit), kept) for name in self.keep]
        return Kept(read[kept], Columns((*pair, *numbers), len(kept)))


class _Placement(NamedTuple):
    "How a window is laid out in segments, each of which lies in one document and one row."

    tokens: Array | slice  # the places of the documents' tokens, in their new order
    lengths: Array  # of the segments
    documents: Array  # that they come from
    counts: Array  # of segments in each row

    def of(self, field: Ragged) -> Ragged:
        return Ragged(cast(Array, field.values)[self.tokens], self.lengths)


class WindowCheckpoint(TypedDict):
    documents: Mark  # at the window's first document
    offset: int  # the tokens of that document that earlier windows have used
    count: int  # the packed rows before the window


class Packed(StreamStep):
    "Rows that each hold several of a stream's shifted documents."

    inner_key = "documents"

    def __init__(
        self,
        documents: Processed,
        shift: Shift,
        length: int,
        split: bool,
        shuffle: bool,
        keep: list[str],
    ) -> None:
        if "__row__" in keep and not documents.traits.indexed:
            raise ValueError(
                "keep has '__row__', but the documents come from a stream. Keep a field of theirs."
            )
        super().__init__(
            documents,
            packed=True,
            stacked=True,
            indexed=False,
            mixed=False,
            examples=None,
            ignore_index=shift.ignore_index,
        )
        self.keep = keep
        self.shift = shift
        self.length = length
        self.split = split
        self.shuffle = shuffle

    def describe(self) -> str:
        return f"rows of {self.length}, split={self.split}, from {self.inner.describe()}"

    @property
    def period(self) -> int | None:
        return self.inner.period and self.inner.period + _WINDOW

    def _window(self, cursor: Cursor, offset: int) -> tuple[Block, int]:
        """The next documents, of which `offset` tokens are used already. With `split`, the last may
        be left for the next window too; the number returned is then that window's offset."""
        blocks = []
        needed = _WINDOW * self.length + offset
        while needed > 0 and cursor.has_rows():
            rest = cursor.rest()
            lengths = np.zeros(rest.size, np.int64)
            for part, picks in group_by(rest.table[:, PART]):
                inputs = cast(Columns, rest.parts[part]).tree[0]
                lengths[picks] = inputs.lengths[rest.table[picks, ROW]]
            count = min(int(lengths.cumsum().searchsorted(needed)) + 1, rest.size)
            needed -= int(lengths[:count].sum())
            blocks.append(rest.take(slice(count)))
            if self.split and needed < 0:
                cursor.take(count - 1)
                return Block.join(blocks), int(lengths[count - 1]) + needed
            cursor.take(count)
        return Block.join(blocks), 0

    def _fitted(self, lengths: Array) -> _Placement:
        documents, starts = best_fit(lengths, self.length)
        kept = lengths[documents]
        tokens = ranges((lengths.cumsum() - lengths)[documents], kept)
        return _Placement(tokens, kept, documents, np.diff(starts))

    def _cut(self, lengths: Array, offset: int) -> _Placement:
        document_ends = lengths.cumsum() - offset
        total = min(int(document_ends[-1]), _WINDOW * self.length)
        row_ends = np.arange(self.length, total, self.length)
        ends = np.unique(np.minimum(np.append(document_ends, row_ends), total))
        return _Placement(
            tokens=slice(offset, offset + total),
            lengths=np.diff(ends, prepend=0),
            documents=document_ends.searchsorted(ends),
            counts=np.bincount((ends - 1) // self.length),
        )

    def _kept(self, documents: Block, numbers: list[Any], run: Run) -> dict[str, Array | Ragged]:
        "Each field of `keep`, with a number for each document or for each token."
        table = documents.table
        origin = np.full(len(table), run.origin or 0)
        if self.inner.traits.mixed:
            origin = table[:, ORIGIN]
        own = {"__row__": table[:, INDEX], "__source__": origin.astype(np.int32)}
        given = iter(numbers)
        return {name: own[name] if name in own else next(given) for name in self.keep}

    def _rows(self, documents: Block, offset: int, run: Run) -> tuple[dict[str, Array], int]:
        "A window's rows, and a checksum of which documents they are made of."
        documents.conform = []
        inputs, targets, *numbers = documents.read(Want("columns"), None)
        placed = self._cut(inputs.lengths, offset) if self.split else self._fitted(inputs.lengths)
        rows = self.shift.rows(placed.of(inputs), placed.of(targets), placed.counts, self.length)
        for name, values in self._kept(documents, numbers, run).items():
            if isinstance(values, Ragged):
                by_token = cast(Array, placed.of(values).values)
            else:
                by_token = values[placed.documents].repeat(placed.lengths)
            filler = -1 if name in _OWN_FIELDS else 0
            rows[name] = np.full(rows["inputs"].shape, filler, by_token.dtype)
            rows[name][rows["segment_ids"] > 0] = by_token
        identity = np.append(documents.table[:, POSITION:], inputs.lengths)
        return rows, zlib.crc32(identity.astype("<i8").tobytes())

    def open(self, run: Run, size: int, state: WindowCheckpoint | None) -> Blocks:
        cursor = Cursor(self.inner, run, size, state["documents"] if state else None)
        offset = state["offset"] if state else 0
        count = state["count"] if state else 0
        while cursor.has_rows():
            checkpoint = WindowCheckpoint(documents=cursor.mark(), offset=offset, count=count)
            documents, next_offset = self._window(cursor, offset)
            rows, checksum = self._rows(documents, offset, run)
            order = np.arange(len(rows["inputs"]))
            if self.shuffle:  # best fit puts the longest documents first
                key = hash_key(run.seed, run.epoch, "packed", run.lane.number, count)
                order = permutation(len(order), key)(order)
            block = Block.of(Columns(rows, len(order)), order)
            block.table[:, POSITION] = run.positions(count, len(order))
            block.table[:, CHECK] = checksum
            offset = next_offset
            count += len(order)
            yield block, checkpoint
