"""Several sources end to end, with one read of each for a batch."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from contextlib import suppress
from functools import cached_property
from typing import Any

import numpy as np

from jax_dataloader._base.checks import Array
from jax_dataloader._base.draws import Visit
from jax_dataloader._base.runs import group_by
from jax_dataloader._columns.columns import Column, convert, focus, with_lists_whole
from jax_dataloader._columns.gather import Scattered, in_native_order
from jax_dataloader._columns.joining import distinct_layouts, join_columns, keep_fields, take_rows
from jax_dataloader._columns.tree import leaves, tree_map
from jax_dataloader._sources.arrays import tree_reader
from jax_dataloader._sources.base import (
    Chunks,
    Piece,
    Reader,
    Source,
    Want,
    chunk_length,
    even_chunks,
)
from jax_dataloader._sources.traits import joint_traits
from jax_dataloader._sources.views import join_reads


def without_types(layouts: list[Any], fields: Iterable[str]) -> list[Any]:
    "The layouts that still differ if these fields may be of any type."
    untyped = []
    for layout in layouts:
        with suppress(ValueError):  # reading a row tells of a missing field
            for field in fields:
                layout = focus(layout, field)[1](Column([]))
            untyped.append(layout)
    return distinct_layouts(untyped)


class PartsReader:
    "Reads rows that lie in several sources, and puts them back in the order asked for."

    def __init__(self, parts: list[Source], want: Want, layouts: list[Any]) -> None:
        self.parts = parts
        self.want = want
        self.each = want.unstacked()
        self.readers: dict[int, Reader] = {}
        self.lists_differ = len({part.traits.keeps_lists for part in parts}) > 1
        if len(layouts) > 1 and want.exact:
            layouts = without_types(layouts, want.exact)
        self.layouts = layouts if len(layouts) > 1 and want.form != "samples" else []

    def __call__(self, which: Array, rows: Array, visit: Visit | None) -> Any:
        pieces = []
        groups = group_by(which)
        for number, picks in groups:
            part = self.parts[number]
            if number not in self.readers:
                self.readers[number] = part.reader(self.each)
            at = None if visit is None or part.traits.pure else visit.select(picks)
            pieces.append(self.readers[number](rows[picks], at))
        back = np.concatenate([picks for _, picks in groups]).argsort()
        if self.want.form == "samples":
            samples = join_reads(pieces, self.want)
            return [samples[i] for i in back.tolist()]
        if self.lists_differ:
            pieces = list(map(with_lists_whole, pieces))
        pieces = [keep_fields(piece, self.want.only) for piece in (*pieces, *self.layouts)]
        columns = pieces[0] if len(pieces) == 1 else join_columns(pieces)
        if (back[1:] < back[:-1]).any():
            columns = take_rows(columns, back)
        if visit is not None and isinstance(columns, Column):
            columns.rows = visit.rows
        return convert(columns, self.want.form)


class _Stacked:
    "Arrays of one dtype and row shape, gathered from as if they were one."

    def __init__(self, arrays: list[Array], starts: Array) -> None:
        self.memory = Scattered(arrays)
        self.strides = np.array([array.strides[0] for array in arrays])
        self.offsets = self.memory.offsets - starts[:-1] * self.strides
        self.ends, self.even = starts[1:], len(set(self.strides.tolist())) == 1

    @staticmethod
    def fits(arrays: list[Array]) -> bool:
        alike = len({(array.dtype, array.shape[1:]) for array in arrays}) == 1
        return alike and all(a[:1].nbytes and a[:1].flags.c_contiguous for a in arrays)

    def __call__(self, rows: Array, axis: int) -> Array:
        which = self.ends.searchsorted(rows, "right")
        places = rows * (self.strides[0] if self.even else self.strides.take(which))
        places += self.offsets.take(which)
        return self.memory.gather(places)


class Joined(Source):
    "Sources end to end."

    def __init__(self, parts: list[Source]) -> None:
        self.parts = parts
        self.starts = np.cumsum([0, *(part.size for part in parts)])
        self.size = int(self.starts[-1])
        self.traits = joint_traits([part.traits for part in parts])

    @property
    def row_bytes(self) -> int:
        return max((part.row_bytes for part in self.parts), default=0)

    def narrowed(self, names: frozenset[str]) -> Source:
        if not self.traits.files:
            return self
        narrow = self._changed(parts=[part.narrowed(names) for part in self.parts])
        vars(narrow).pop("_shortcuts", None)
        return narrow

    def held_bytes(self) -> int:
        return sum(part.held_bytes() for part in self.parts)

    def locate(self, rows: Array) -> tuple[Array, Array]:
        "Each row's part, and its number there."
        which = self.starts.searchsorted(rows, "right") - 1
        return which, rows - self.starts.take(which)

    def where(self, row: int) -> tuple[str, str] | None:
        which, within = self.locate(np.array([row]))
        return self.parts[int(which[0])].where(int(within[0]))

    def file_names(self, rows: Array, relative: bool) -> Array | None:
        which, numbers = self.locate(rows)
        names = np.empty(len(rows), object)
        for part, picks in group_by(which):
            if (found := self.parts[part].file_names(numbers[picks], relative)) is None:
                return None
            names[picks] = found
        return names

    def _stacked(self) -> Any:
        "Where all parts are arrays of one layout, that tree with a `_Stacked` for each leaf."
        used = [i for i, part in enumerate(self.parts) if part.size]
        trees = [self.parts[i].arrays for i in used]
        if not trees or any(tree is None for tree in trees):
            return None
        found = [{path: leaf for leaf, path in leaves(tree)} for tree in trees]
        if any(each.keys() != found[0].keys() for each in found):
            return None
        arrays = {path: [each[path] for each in found] for path in found[0]}
        if not all(map(_Stacked.fits, arrays.values())):
            return None
        starts = np.append(self.starts[used], self.size)
        return tree_map(lambda _, path: _Stacked(arrays[path], starts), trees[0])

    def reader(self, want: Want) -> Reader:
        if want.form != "samples" and (stacked := self._shortcuts[0]) is not None:
            fields = keep_fields(stacked, want.only)
            return tree_reader(fields, lambda gather: in_native_order(gather, gather.memory.dtype))
        read = PartsReader(self.parts, want, [] if want.form == "samples" else self.layouts())
        return lambda rows, visit: read(*self.locate(rows), visit)

    @cached_property
    def _shortcuts(self) -> tuple[Any, list[Any]]:
        each = (layout for part in self.parts if part.size for layout in part.layouts())
        return self._stacked(), distinct_layouts(each)

    def __getstate__(self) -> dict[str, object]:
        return {name: value for name, value in vars(self).items() if name != "_shortcuts"}

    def layouts(self) -> list[Any]:
        return self._shortcuts[1]

    def lengths(self, field: str, rows: Array) -> Array | None:
        which, numbers = self.locate(rows)
        lengths = np.zeros(len(rows), np.int64)
        for part, picks in group_by(which):
            if (known := self.parts[part].lengths(field, numbers[picks])) is None:
                return None
            lengths[picks] = known
        return lengths

    def chunks(self) -> Chunks | None:
        found = [part.chunks() for part in self.parts]
        if not any(found):
            return None
        if any(p.traits.files.sequential and not c for p, c in zip(self.parts, found)):
            return None
        each = [c or even_chunks(p, chunk_length(p.size, 1024)) for p, c in zip(self.parts, found)]
        return self._joined_chunks(each)

    def _joined_chunks(self, each: list[Chunks]) -> Chunks:
        "The chunks of each part, numbered through."
        firsts = np.cumsum([0, *(len(c.bounds) - 1 for c in each)])
        bounds = np.concatenate(
            [*(c.bounds[:-1] + s for c, s in zip(each, self.starts)), [self.size]]
        )

        def scan(chunk: int, skip: int, size: int) -> Iterator[Piece]:
            part = int(firsts.searchsorted(chunk, "right")) - 1
            return each[part].scan(chunk - int(firsts[part]), skip, size)

        rows = None
        if any(c.rows is not None for c in each):
            own = [np.arange(c.bounds[-1]) if c.rows is None else c.rows for c in each]
            rows = np.concatenate([numbers + start for numbers, start in zip(own, self.starts)])
        threads = max(c.threads for c in each)
        row_bytes = max(c.row_bytes for c in each)
        return Chunks(bounds, scan, rows, threads, self.layouts, row_bytes=row_bytes)
