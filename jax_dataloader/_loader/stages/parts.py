"""The `Read` stage, for a batch that several workers share."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Mapping
from contextlib import suppress
from functools import cached_property
from typing import Any, NamedTuple, cast

import numpy as np

from jax_dataloader._base.checks import Array
from jax_dataloader._base.tasks import Task
from jax_dataloader._columns.columns import Column, convert, split
from jax_dataloader._columns.dtypes import native_dtype
from jax_dataloader._columns.joining import join_columns, take_rows
from jax_dataloader._columns.tree import Path, rebuild
from jax_dataloader._loader.stages.base import NONE_SKIPPED, Read, Work
from jax_dataloader._runners.pieces import Adjoin, Room
from jax_dataloader._sources.base import Reader, Source
from jax_dataloader._sources.held import whole
from jax_dataloader._sources.skipping import read_skipping, set_rows
from jax_dataloader._streams.block import Block


class Part(NamedTuple):
    start: int  # the place of its first row in the batch
    data: Any  # columns or a list of samples; `None` if all were skipped
    skipped: Mapping[int, str]  # by place in the batch


def _fields(node: object) -> Mapping[Any, Any]:
    return split(node)[1] or {}


def _joined(pieces: list[Any], adjoin: Adjoin | None, path: Path = ()) -> Any:
    "As `join_columns`, with no copy of arrays that lie end to end already."
    first = pieces[0]
    if len(pieces) == 1:
        return first
    if not adjoin or len(set(map(type, pieces))) > 1:
        return join_columns(pieces, path)
    if type(first) is np.ndarray and (array := adjoin(pieces)) is not None:
        return array
    if (
        type(first) in (dict, tuple)
        and len(set(map(tuple, fields := list(map(_fields, pieces))))) == 1
    ):
        joined = {k: _joined([f[k] for f in fields], adjoin, (*path, k)) for k in fields[0]}
        return rebuild(first, joined)
    return join_columns(pieces, path)


def _stacks_plainly(column: Column) -> bool:
    "Whether it holds arrays of one shape and dtype, that will become one array."
    values = column.values
    if column.lists in ("apart", "ragged") or set(map(type, values)) != {np.ndarray}:
        return False
    return len({(value.shape, value.dtype) for value in values}) == 1


class _Placing:
    "Copies a part's large arrays to where the batch will have them."

    def __init__(self, room: Room, start: int, size: int, stacks: bool) -> None:
        self.room = room
        self.start = start
        self.size = size
        self.stacks = stacks  # the columns will be stacked, and go to no collate
        self.numbers: Iterator[int] = itertools.count()

    def _rows(self, like: Array, count: int) -> Array | None:
        if like.dtype.kind not in "biufc":
            return None
        array = self.room(next(self.numbers), (self.size, *like.shape), native_dtype(like.dtype))
        return None if array is None else array[self.start : self.start + count]

    def _column(self, column: Column) -> Any:
        values = column.values
        if set(map(type, values)) in ({dict}, {tuple}):
            with suppress(ValueError):  # their structures differ, which the whole batch must judge
                template, fields = split(column)
                return rebuild(template, {key: self(each) for key, each in (fields or {}).items()})
        if _stacks_plainly(column) and (rows := self._rows(values[0], len(values))) is not None:
            return np.stack(values, out=rows)
        return column

    def __call__(self, node: Any) -> Any:
        if type(node) is np.ndarray and (rows := self._rows(node[0, ...], len(node))) is not None:
            rows[...] = node
            return rows
        if type(node) in (dict, tuple):
            return rebuild(node, {key: self(each) for key, each in _fields(node).items()})
        if type(node) is Column and self.stacks and not node.as_list:
            return self._column(node)
        return node


class ReadInParts:
    def __init__(self, stage: Read, runs_code: bool, in_place: bool) -> None:
        self.stage = stage
        self.want = stage.want.unstacked()
        self.runs_code = runs_code
        self.in_place = in_place

    @cached_property
    def reader(self) -> Reader:
        return cast(Source, self.stage.source).reader(self.want)

    def __getstate__(self) -> dict[str, object]:
        return {name: value for name, value in vars(self).items() if name != "reader"}

    def fits(self, task: Task) -> bool:
        "Plain copies are quicker made in one go."
        reading = self.stage if self.stage.source else cast(Block, task.rows)
        return bool(task.rows.size) and not reading.pure

    def read(self, task: Task, rows: range) -> Part:
        stage = self.stage
        picks = slice(rows.start, rows.stop)
        visit = task.visit(stage.where).select(picks)
        if stage.source:
            source, numbers = stage.source, cast(Array, task.rows)[picks]
            if not stage.skip:
                return Part(rows.start, self.reader(numbers, visit), NONE_SKIPPED)
        else:
            block = cast(Block, task.rows).take(picks)
            if not stage.skip:
                return Part(rows.start, block.read(self.want, visit), NONE_SKIPPED)
            source, numbers = whole(block)
        data, _, errors = read_skipping(source, self.want, numbers, visit)
        return Part(rows.start, data, {rows.start + at: error for at, error in errors.items()})

    def _merged(self, parts: list[Part], adjoin: Adjoin | None) -> Part:
        pieces = [part.data for part in parts if part.data is not None]
        skipped = {at: error for part in parts for at, error in part.skipped.items()}
        if not pieces:
            return Part(parts[0].start, None, skipped)
        if self.want.form == "samples":
            return Part(parts[0].start, [sample for piece in pieces for sample in piece], skipped)
        return Part(parts[0].start, _joined(pieces, adjoin), skipped)

    def placed(self, task: Task, parts: list[Part], room: Room) -> Part:
        part = self._merged(parts, None)
        if part.data is None or self.want.form == "samples":
            return part
        data = part.data
        if self.in_place:
            stacks = self.stage.want.form == "batch"
            data = _Placing(room, part.start, task.rows.size, stacks)(data)
        set_rows(data, None)  # their names refer to the whole dataset
        return part._replace(data=data)

    def join(self, task: Task, parts: list[Part], adjoin: Adjoin | None) -> Work:
        stage = self.stage
        size = task.rows.size
        _, data, skipped = self._merged(parts, adjoin)
        work = Work(task, data, size - len(skipped))
        visit = task.visit(stage.where)
        if stage.skip:
            work.kept = np.delete(np.arange(size), list(skipped))
            work.skipped = skipped
            visit = visit.select(work.kept)
        if data is None:
            return work
        if self.want.form == "samples":
            data = Column(data)
        set_rows(data, visit.rows)
        if stage.refill and skipped:
            data = take_rows(data, np.arange(size) % work.count, copy=True)
            work.size = size
        work.data = convert(data, stage.want.form)
        return work
