"""Pack documents into rows as they come.

The workers shift each document into inputs and targets. The documents are then taken in *windows*
of 128 rows' worth of tokens, and each window is packed on its own, so a position is a window and a
count of its rows.
"""

from __future__ import annotations

import math
import zlib
from collections.abc import Iterator
from typing import Any, cast

import numpy as np

from jax_dataloader._base.checks import Array
from jax_dataloader._base.draws import Visit
from jax_dataloader._base.naming import name_rows
from jax_dataloader._base.permute import hash_key, permutation
from jax_dataloader._codecs.text.best_fit import best_fit
from jax_dataloader._codecs.text.shifting import Shift
from jax_dataloader._columns.columns import Ragged, find_field, split, stack
from jax_dataloader._columns.joining import keep_fields
from jax_dataloader._columns.ragged import select
from jax_dataloader._sources.base import Source, Want
from jax_dataloader._sources.held import Columns
from jax_dataloader._sources.joined import group_by
from jax_dataloader._steps.filter import BlockWork, Processed
from jax_dataloader._streams.base import Blocks, Cursor, Run, Stream
from jax_dataloader._streams.block import CHECK, INDEX, ORIGIN, PART, POSITION, ROW, Block

_OWN_FIELDS = ("__row__", "__source__")  # that `keep` may name
_WINDOW = 128


class ShiftDocuments(BlockWork):
    "Gives the inputs and targets of each document that has any."

    def __init__(self, shift: Shift, limit: int | None, truncate: bool, keep: list[str]) -> None:
        self.shift, self.limit, self.truncate = shift, limit, truncate
        self.keep = [name for name in keep if name not in _OWN_FIELDS]
        self.fields = shift.fields | {*self.keep, *(name.partition(".")[0] for name in self.keep)}

    def _numbers(self, columns: object, name: str) -> Array:
        values = stack(find_field(columns, name), (name,))
        if not (
            isinstance(values, np.ndarray) and values.ndim == 1 and values.dtype.kind in "biuf"
        ):
            raise TypeError(
                f"keep takes fields with one number for each document, but {name!r} has "
                f"{values[0]!r:.60}. Keep '__row__', and look the field up by that."
            )
        return values

    def process(
        self, source: Source, rows: Array, visit: Visit, skipped: dict[int, str]
    ) -> tuple[Array, Source | None]:
        columns, read = self.read(source, Want("columns", only=self.fields), rows, visit, skipped)
        if not len(read):
            return read, None
        fields = split(columns := keep_fields(columns, self.fields))[1]
        for name in self.keep if fields is None else ["input_ids", *self.keep]:
            if not {name, name.partition(".")[0]} & set(fields or ()):
                # The error should list all the fields that there are, and not only those that were read.
                find_field(source.reader(Want("columns"))(rows[read], visit.select(read)), name)
        columns = (
            columns if fields is None else dict(fields)
        )  # so that the samples are split only once
        inputs, targets = self.shift(columns, self.limit if self.truncate else None)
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
        numbers = [self._numbers(columns, name)[kept] for name in self.keep]
        return read[kept], Columns((*pair, *numbers), len(kept))


class Packed(Stream):
    "Rows that each hold several of a stream's shifted documents."

    def __init__(
        self,
        documents: Processed,
        shift: Shift,
        length: int,
        split: bool,
        shuffle: bool,
        keep: list[str],
    ) -> None:
        if "__row__" in keep and not documents.indexed:
            raise ValueError(
                "keep has '__row__', but the documents come from a stream. Keep a field of theirs."
            )
        self.keep, self.of_mixture = keep, documents.mixed
        self.wrap(documents)
        self.examples = None
        self.packed = True
        self.shift, self.length, self.split, self.shuffle = shift, length, split, shuffle

    def describe(self) -> str:
        return f"rows of {self.length}, split={self.split}, from {self.inner.describe()}"

    @property
    def period(self) -> int | None:
        return self.inner.period and self.inner.period + _WINDOW

    def _window(self, cursor: Cursor, offset: int) -> tuple[Block, int]:
        """The next documents, of which `offset` tokens are used already. With `split`, the last may
        be left for the next window too; the number returned is then that window's offset."""
        blocks, needed = [], _WINDOW * self.length + offset
        while needed > 0 and cursor.has_rows():
            rest = cursor.block.take(slice(cursor.taken, None))
            lengths = np.zeros(rest.size, np.int64)
            for part, picks in group_by(rest.table[:, PART]):
                lengths[picks] = (
                    cast(Columns, rest.parts[part]).tree[0].lengths[rest.table[picks, ROW]]
                )
            count = min(int(lengths.cumsum().searchsorted(needed)) + 1, rest.size)
            needed -= int(lengths[:count].sum())
            blocks.append(rest.take(slice(count)))
            if self.split and needed < 0:
                cursor.take(count - 1)
                return Block.join(blocks), int(lengths[count - 1]) + needed
            cursor.take(count)
        return Block.join(blocks), 0

    def _rows(
        self, inputs: Ragged, targets: Ragged, offset: int
    ) -> tuple[dict[str, Array], Array, Array]:
        "The rows; and the documents in the order in which they stand there, each with its tokens' count."
        if not self.split:
            order, starts = best_fit(inputs.lengths, self.length)
            pair: Any = select(inputs, order), select(targets, order)
            rows = self.shift.rows(pair[0], pair[1], np.diff(starts), self.length)
            return rows, order, pair[0].lengths
        total = min(len(inputs.values) - offset, _WINDOW * self.length)
        ends = np.append(
            inputs.lengths.cumsum() - offset, np.arange(self.length, total, self.length)
        )
        ends = np.unique(
            np.minimum(ends, total)
        )  # of the pieces: each lies in one document and one row
        lengths, kept = np.diff(ends, prepend=0), slice(offset, offset + total)
        pair = [Ragged(cast(Array, each.values)[kept], lengths) for each in (inputs, targets)]
        rows = self.shift.rows(
            pair[0], pair[1], np.bincount((ends - 1) // self.length), self.length
        )
        return rows, (inputs.lengths.cumsum() - offset).searchsorted(ends), lengths

    def _kept(
        self, documents: Block, numbers: list[Array], run: Run
    ) -> Iterator[tuple[str, Array]]:
        "Each field of `keep`, with a number for each document."
        table, given = documents.table, iter(numbers)
        origin = table[:, ORIGIN] if self.of_mixture else np.full(len(table), run.origin or 0)
        own = {"__row__": table[:, INDEX], "__source__": origin.astype(np.int32)}
        return ((name, own[name] if name in own else next(given)) for name in self.keep)

    def open(self, run: Run, size: int, state: Any) -> Blocks:
        cursor = Cursor(self.inner, run, size, state and state["documents"])
        offset, count = (state["offset"], state["count"]) if state else (0, 0)
        while cursor.has_rows():
            checkpoint = {"documents": cursor.position(), "offset": offset, "count": count}
            documents, following = self._window(cursor, offset)
            documents.conform = []
            inputs, targets, *numbers = documents.read(Want("columns"), None)
            rows, placed, lengths = self._rows(inputs, targets, offset)
            for name, values in self._kept(documents, numbers, run) if self.keep else ():
                rows[name] = np.full(rows["inputs"].shape, -(name in _OWN_FIELDS), values.dtype)
                rows[name][rows["segment_ids"] > 0] = values[placed].repeat(lengths)
            order = np.arange(len(rows["inputs"]))
            if self.shuffle:  # best fit puts the longest documents first
                key = hash_key(run.seed, run.epoch, "packed", run.lane.number, count)
                order = permutation(len(order), key)(order)
            block = Block.of(Columns(rows, len(order)), order)
            block.table[:, POSITION] = run.positions(count, len(order))
            identity = np.append(documents.table[:, POSITION:], inputs.lengths)
            block.table[:, CHECK] = zlib.crc32(identity.astype("<i8").tobytes())
            offset, count = following, count + len(order)
            yield block, checkpoint
