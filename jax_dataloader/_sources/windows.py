"""Runs of consecutive rows as the rows of a source."""

from __future__ import annotations

from collections import deque
from collections.abc import Iterator, Mapping
from dataclasses import replace
from functools import partial
from typing import Any, cast

import numpy as np

from jax_dataloader._base.checks import Array
from jax_dataloader._base.draws import Visit
from jax_dataloader._columns.columns import (
    Column,
    Form,
    Ragged,
    convert,
    stack,
    transpose,
    unstack,
)
from jax_dataloader._columns.gather import gatherer
from jax_dataloader._columns.ragged import regular
from jax_dataloader._columns.tree import Path, tree_map
from jax_dataloader._sources.arrays import tree_reader
from jax_dataloader._sources.axes import check_same_axes
from jax_dataloader._sources.base import Chunks, Piece, Reader, Source, Want
from jax_dataloader._sources.held import Columns, whole
from jax_dataloader._sources.joined import Joined
from jax_dataloader._sources.runs import run_reader
from jax_dataloader._sources.spans import Episodes, ListedSpans, Spans
from jax_dataloader._sources.traits import Traits
from jax_dataloader._sources.views import Selected

_COPIED_BYTES = 4096  # larger windows share their rows until they are read, as they overlap


class SlidingRows:
    "Decodes the rows from `start` to `stop` in turn, and holds those that windows still need."

    def __init__(self, chunks: Chunks, start: int, stop: int, size: int) -> None:
        self.pieces = chunks.span(start, stop, size)
        self.start = self.end = start  # of the rows that are held
        self.held: deque[Selected] = deque()

    def covering(self, first: int, last: int) -> Joined:
        "The rows from `self.start` on."
        held = self.held
        while self.end <= last or self.start + held[0].size <= first:
            if held and self.start + held[0].size <= first:
                self.start += held.popleft().size
            else:
                held.append(Selected(*next(self.pieces)))
                self.end += held[-1].size
        return Joined(list(held))


def regroup(leaf: object, path: Path, count: int, length: int) -> Any:
    if isinstance(leaf, Ragged):
        leaf = regular(leaf)
    if isinstance(leaf, Ragged):
        return Ragged(leaf, np.full(count, length))
    values = leaf if type(leaf) is np.ndarray else stack(leaf, path)
    if isinstance(values, np.ndarray):
        return values.reshape(count, length, *values.shape[1:])
    return Column([values[i * length : (i + 1) * length] for i in range(count)], as_list=True)


def _with_mask(columns: object, is_pad: Array) -> dict[Any, Any]:
    if not isinstance(columns, Mapping) or "is_pad" in columns:
        raise TypeError(
            "With pad, each row gains the field 'is_pad', so rows must be dicts without one. Pass "
            "data such as {'x': array}."
        )
    return {**columns, "is_pad": is_pad}


class Windows(Source):
    "Each row is the inner rows that `spans` names."

    def __init__(self, inner: Source, spans: Spans) -> None:
        self.inner = inner
        self.spans = spans
        self.size = spans.size
        self.length = spans.length
        below = inner.traits
        self.traits = Traits(pure=below.pure, files=below.files, code=below.code and "steps")

    @property
    def row_bytes(self) -> int:
        return self.inner.row_bytes * self.length

    @property
    def arrays(self) -> Any:
        "Windows of arrays are arrays themselves, with strides that overlap."
        spans = self.spans
        inner = self.inner.arrays
        if inner is None or not (isinstance(spans, Episodes) and spans.plain):
            return None

        def windows(array: Array, _: Path) -> Array:
            shape = (self.size, self.length, *array.shape[1:])
            strides = (spans.stride * array.strides[0], *array.strides)
            return np.lib.stride_tricks.as_strided(array, shape, strides, writeable=False)

        return tree_map(windows, inner)

    def reader(self, want: Want) -> Reader:
        if (arrays := self.arrays) is not None:
            take = tree_reader(arrays, partial(gatherer, batch_size=want.batch_size))
            return (lambda rows, at: unstack(take(rows, at))) if want.form == "samples" else take
        length = self.length
        locate = self.spans.locate
        inner = Want(
            "columns", batch_size=want.batch_size * length, only=want.only, private=want.private
        )
        read = run_reader(self.inner) or self.inner.reader(inner)

        def reader(rows: Array, visit: Visit | None) -> Any:
            within, is_pad = locate(rows)
            count = len(rows)
            columns = read(within.ravel(), visit and visit.spread(np.full(count, length), length))
            if type(columns) is dict and all(type(x) is np.ndarray for x in columns.values()):
                # The usual case, where walking the tree would take as long as a small batch.
                columns = {k: x.reshape(count, length, *x.shape[1:]) for k, x in columns.items()}
                form: Form = "columns" if want.form == "batch" else want.form
            else:
                columns = tree_map(partial(regroup, count=count, length=length), transpose(columns))
                form = want.form
            return convert(columns if is_pad is None else _with_mask(columns, is_pad), form)

        return reader

    def narrowed(self, names: frozenset[str]) -> Source:
        return Windows(self.inner.narrowed(names), self.spans)

    def held_bytes(self) -> int:
        return self.inner.held_bytes()

    def where(self, row: int) -> tuple[str, str] | None:
        found = self.inner.where(int(self.spans.locate(np.array([row]))[0][0, 0]))
        return found and (found[0], f"from {found[1]}")

    def file_names(self, rows: Array, relative: bool) -> Array | None:
        return self.inner.file_names(self.spans.locate(rows)[0][:, 0], relative)

    def chunks(self) -> Chunks | None:
        "A window belongs to the chunk in which it starts."
        inner = self.inner.chunks()
        if inner is None or inner.rows is not None:
            return None
        bounds = np.unique(cast(Episodes, self.spans).starting_before(inner.bounds))

        def scan(chunk: int, skip: int, size: int) -> Iterator[Piece]:
            first = int(bounds[chunk]) + skip
            stop = int(bounds[chunk + 1])
            if inner.threads:
                return self._scan(inner, first, stop, size)
            return iter([(self, np.arange(first, stop))])

        return Chunks(bounds, scan, None, inner.threads)

    def _scan(self, inner: Chunks, first: int, stop: int, size: int) -> Iterator[Piece]:
        ends = self.spans.locate(np.array([first, stop - 1]))[0]
        stride = cast(Episodes, self.spans).stride
        held = SlidingRows(inner, int(ends[0, 0]), int(ends[1, -1]) + 1, size * stride)
        for window in range(first, stop, size):
            within, is_pad = self.spans.locate(np.arange(window, min(window + size, stop)))
            rows = held.covering(int(within[0, 0]), int(within[-1, -1]))
            windows = Windows(rows, ListedSpans(within - held.start, is_pad))
            # A read that runs code, or may fail, must wait for the workers.
            if windows.traits.pure and windows.row_bytes <= _COPIED_BYTES:
                columns = windows.reader(Want("columns"))(np.arange(windows.size), None)
                yield whole(Columns(columns, windows.size))
            else:
                yield whole(windows)


class _Concatenated(Joined):
    "Windows of several HDF5 files are read as those of one dataset, with no cost for each file."

    def __init__(self, parts: list[Source]) -> None:
        super().__init__(parts)
        self.traits = replace(self.traits, stacked=False)
        self.together = self._as_one_dataset()

    def _as_one_dataset(self) -> Windows | None:
        windows = [part for part in self.parts if isinstance(part, Windows)]
        each = [cast(Episodes, part.spans) for part in windows]
        shapes = {(episodes.length, episodes.stride, episodes.pad) for episodes in each}
        if len(windows) < len(self.parts) or len(shapes) != 1:
            return None
        inner = Joined([part.inner for part in windows])
        if not run_reader(inner):
            return None
        ends = [episodes.bounds[1:] + start for episodes, start in zip(each, inner.starts)]
        return Windows(inner, Episodes(np.concatenate([[0], *ends]), *shapes.pop()))

    def reader(self, want: Want) -> Reader:
        return self.together.reader(want) if self.together else super().reader(want)


def concatenate(parts: list[Source]) -> Joined:
    "The source of a `ConcatDataset`."
    check_same_axes(parts)
    return _Concatenated(parts)
