"""Sources that read through another source."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace
from typing import Any, cast

import numpy as np

from jax_dataloader._base.checks import Array, check_rows, is_a, reads_like
from jax_dataloader._base.draws import Draws, Visit
from jax_dataloader._columns.columns import convert
from jax_dataloader._columns.joining import join_columns
from jax_dataloader._sources.base import Chunks, Piece, Reader, Source, Want
from jax_dataloader._sources.samples import uses_getitems


class Wrapper(Source):
    "A view that is like the source that it wraps, except where it says otherwise."

    def __init__(self, inner: Source, **changed_traits: Any) -> None:
        self.inner = inner
        self.size = inner.size
        self.traits = replace(inner.traits, **changed_traits) if changed_traits else inner.traits

    def reader(self, want: Want) -> Reader:
        return self.inner.reader(want)

    @property
    def row_bytes(self) -> int:
        return self.inner.row_bytes

    def lengths(self, field: str, rows: Array) -> Array | None:
        return self.inner.lengths(field, rows)

    def narrowed(self, names: frozenset[str]) -> Source:
        inner = self.inner.narrowed(names)
        return self if inner is self.inner else self._changed(inner=inner)

    def held_bytes(self) -> int:
        return self.inner.held_bytes()

    def layouts(self) -> list[Any]:
        return self.inner.layouts()

    def where(self, row: int) -> tuple[str, str] | None:
        return self.inner.where(row)

    def file_names(self, rows: Array, relative: bool) -> Array | None:
        return self.inner.file_names(rows, relative)

    def chunks(self) -> Chunks | None:
        return self.inner.chunks()


class Selected(Wrapper):
    "The rows that `indices` names. A range needs no list of them."

    def __init__(self, inner: Source, indices: Array | range, **changed_traits: Any) -> None:
        super().__init__(inner, **changed_traits)
        self.indices = indices
        self.size = len(indices)

    def select(self, rows: Array) -> Array:
        "The inner source's numbers of these rows."
        if isinstance(self.indices, range):
            return cast(Array, rows * self.indices.step + self.indices.start)
        return self.indices.take(rows)

    def reader(self, want: Want) -> Reader:
        read = self.inner.reader(want)
        select = self.select if isinstance(self.indices, range) else self.indices.take
        return lambda rows, visit: read(select(rows), visit)

    def lengths(self, field: str, rows: Array) -> Array | None:
        return self.inner.lengths(field, self.select(rows))

    def where(self, row: int) -> tuple[str, str] | None:
        return self.inner.where(int(self.indices[row]))

    def file_names(self, rows: Array, relative: bool) -> Array | None:
        return self.inner.file_names(self.select(rows), relative)

    def chunks(self) -> Chunks | None:
        "The inner chunks, each with only the rows that are selected."
        if (inner := self.inner.chunks()) is None:
            return None
        if isinstance(self.indices, range) and self.indices.step == 1 and inner.rows is None:
            return self._chunks_of_run(inner, self.indices.start)
        return self._chunks_of_list(inner, self.select(np.arange(self.size)))

    def _chunks_of_run(self, inner: Chunks, first: int) -> Chunks:
        bounds = np.unique((inner.bounds - first).clip(0, self.size))

        def scan(chunk: int, skip: int, size: int) -> Iterator[Piece]:
            start, stop = (bounds[chunk : chunk + 2] + first).tolist()
            return inner.span(start + skip, stop, size)

        return inner._replace(bounds=bounds, scan=scan)

    def _chunks_of_list(self, inner: Chunks, indices: Array) -> Chunks:
        places = indices if inner.rows is None else inner.rows.argsort()[indices]
        order = places.argsort(kind="stable")
        places = places[order]
        bounds = np.unique(places.searchsorted(inner.bounds))

        def scan(chunk: int, skip: int, size: int) -> Iterator[Piece]:
            wanted = places[bounds[chunk] + skip : bounds[chunk + 1]]
            start = int(wanted[0])
            for source, rows in inner.span(start, int(wanted[-1]) + 1, size):
                low, high = wanted.searchsorted([start, start + len(rows)])
                if high - low >= len(rows):
                    yield source, rows[wanted[low:high] - start]
                elif high > low:  # or else a sparse selection would keep whole chunks in memory
                    yield source.extract(rows[wanted[low:high] - start])
                start += len(rows)

        in_order = (order[1:] > order[:-1]).all()
        return inner._replace(bounds=bounds, scan=scan, rows=None if in_order else order)


class Sliced(Wrapper):
    """Reads as if in slices of `width` rows, so that `get_rng()` gives the same draws however many
    rows are asked for. With `if_drawn`, whole batches are read until one draws; that one is read again."""

    def __init__(self, inner: Source, width: int, if_drawn: bool) -> None:
        super().__init__(inner, code=inner.traits.code if if_drawn else "row")
        self.width = width
        self.try_whole = if_drawn

    def reader(self, want: Want) -> Reader:
        read = self.inner.reader(want)
        width = self.width
        read_part = self.inner.reader(want.unstacked())

        def reader(rows: Array, visit: Visit | None) -> Any:
            visit = visit and visit._replace(key=None)
            if len(rows) <= width or (self.try_whole and visit is None):
                return read(rows, visit)
            if self.try_whole:
                with Draws(None) as around:
                    data = read(rows, visit)
                if not around.batch_drew:
                    return data
                self.try_whole = False
            slices = [slice(i, i + width) for i in range(0, len(rows), width)]
            return join_reads([read_part(rows[s], visit and visit.select(s)) for s in slices], want)

        return reader


def join_reads(pieces: list[Any], want: Want) -> Any:
    "Lists of samples, or columns, joined in the form that is wanted."
    if want.form == "samples":
        return [sample for piece in pieces for sample in piece]
    return convert(join_columns(pieces), want.form)


def as_samples(source: Source) -> Source:
    "The source for a view that gives its dataset the draws of one row at a time."
    code = source.traits.code
    if code in ("rows", "batch"):
        return Sliced(source, 1, if_drawn=code == "rows")
    return source


def _refuse_labels(series: Any, rows: Array) -> None:
    "`subset[i]` goes by a Series' labels, and the loader by its positions."
    labels = series.index
    if labels.dtype.kind not in "iu" or np.array_equal(labels[rows], rows):
        return
    if np.isin(rows, labels).all():
        raise ValueError(
            "The Subset's indices could be labels or positions of its Series, which give other "
            "rows. Pass series.loc[indices] for labels, or series.iloc[indices] for positions."
        )


def open_torch_subset(dataset: Any, opener: Any) -> Source | None:
    "torch's `Subset`, whose `__getitems__` would hide its dataset's own way of reading."
    if not reads_like(dataset, "torch.utils.data", "Subset"):
        return None
    inner = opener.source(dataset.dataset, "Subset")
    passes_on = uses_getitems(dataset.dataset)
    if (passes_on and inner.traits.code not in (None, "rows")) or len(dataset.indices) > 2**28:
        return None
    rows = check_rows("Subset.indices", dataset.indices, inner.size)
    if is_a(dataset.dataset, "pandas", "Series"):
        _refuse_labels(dataset.dataset, rows)
    return Selected(inner if passes_on else as_samples(inner), rows, stacked=False)
