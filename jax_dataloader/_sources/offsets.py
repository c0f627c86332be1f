"""Each row, with some of its fields taken from the rows around it.

With the offsets -1, 0 and 1 for `x`, and an episode of the rows a, b and c:

    row a   x = a a b   x_is_pad = True False False
    row c   x = b c c   x_is_pad = False False True
"""

from __future__ import annotations

from collections.abc import Hashable, Iterable, Iterator, Mapping
from functools import partial
from itertools import accumulate
from typing import Any, TypeAlias

import numpy as np

from jax_dataloader._base.checks import Array, check_ints
from jax_dataloader._base.draws import Visit
from jax_dataloader._columns.columns import convert, find_field, focus, split, transpose, with_root
from jax_dataloader._columns.tree import tree_map
from jax_dataloader._sources.base import Chunks, Piece, Reader, Source, Want, even_chunks
from jax_dataloader._sources.decoded import merged
from jax_dataloader._sources.joined import Joined
from jax_dataloader._sources.traits import Traits
from jax_dataloader._sources.windows import SlidingRows, regroup

Offsets: TypeAlias = dict[str, Array]


def check_offsets(offsets: object) -> Offsets:
    if not (isinstance(offsets, Mapping) and offsets):
        raise TypeError(
            f"offsets must be a dict such as {{'action': range(50)}}, but got {offsets!r:.60}."
        )
    checked = {}
    for name, steps in offsets.items():
        numbers = check_ints(f"offsets[{name!r}]", steps if np.iterable(steps) else [])
        if not len(numbers):
            raise TypeError(
                f"offsets[{name!r}] must list one or more numbers of rows, such as [-1, 0]."
            )
        checked[str(name)] = numbers
    return checked


class Around(Source):
    "`bounds` are where the episodes start, and the end."

    def __init__(self, inner: Source, bounds: Array, offsets: Offsets, fields: list[Any]) -> None:
        self.inner = inner
        self.bounds = bounds
        self.offsets = offsets
        self.fields = fields  # of a row, in their order
        self.size = inner.size
        below = inner.traits
        self.traits = Traits(pure=below.pure, files=below.files, code=below.code and "steps")

    @property
    def row_bytes(self) -> int:
        return self.inner.row_bytes * max(map(len, self.offsets.values()))

    def _locate(self, rows: Array, steps: Array) -> tuple[Array, Array]:
        episode = self.bounds.searchsorted(rows, "right")[:, None]
        wanted = rows[:, None] + steps
        inside = wanted.clip(self.bounds[episode - 1], self.bounds[episode] - 1)
        return inside, inside != wanted

    def reader(self, want: Want) -> Reader:
        wanted = want.only | {name for name in self.offsets if f"{name}_is_pad" in want.only}
        fields = [name for name in self.fields if not wanted or name in wanted] or self.fields
        named = [name for name in self.offsets if not with_root(name).isdisjoint(fields)]
        own = [name for name in fields if name not in self.offsets]

        def reader_of(names: Iterable[str], rows_each: int) -> Reader:
            size = want.batch_size * rows_each
            inner = Want(
                "columns",
                batch_size=size,
                only=frozenset(names),
                private=want.private,
                raw=want.raw,
            )
            return self.inner.reader(inner)

        read_own = reader_of(own, 1)
        readers = {name: reader_of(with_root(name), len(self.offsets[name])) for name in named}

        def reader(rows: Array, visit: Visit | None) -> Any:
            found = (split(read_own(rows, visit))[1] or {}) if own else {}
            columns = {name: found[name] if name in own else None for name in fields}
            for name, read in readers.items():
                within, is_pad = self._locate(rows, self.offsets[name])
                length = within.shape[1]
                values = read(
                    within.ravel(), visit and visit.spread(np.full(len(rows), length), length)
                )
                field = transpose(find_field(values, name))
                columns = focus(columns, name)[1](
                    tree_map(partial(regroup, count=len(rows), length=length), field)
                )
                columns[f"{name}_is_pad"] = is_pad
            return convert(columns, want.form)

        return reader

    def held_bytes(self) -> int:
        return self.inner.held_bytes()

    def where(self, row: int) -> tuple[str, str] | None:
        return self.inner.where(row)

    def file_names(self, rows: Array, relative: bool) -> Array | None:
        return self.inner.file_names(rows, relative)

    def chunks(self) -> Chunks | None:
        inner = self.inner.chunks()
        if inner is None or inner.rows is not None:
            return None
        if not inner.threads:
            return even_chunks(self, int(inner.bounds[1]))
        steps = np.concatenate([[0], *self.offsets.values()])

        def scan(chunk: int, skip: int, size: int) -> Iterator[Piece]:
            first, stop = int(inner.bounds[chunk]) + skip, int(inner.bounds[chunk + 1])
            reach = self._locate(np.array([first, stop - 1]), steps)[0]
            held = SlidingRows(inner, int(reach.min()), int(reach.max()) + 1, size)
            for start in range(first, stop, size):
                rows = np.arange(start, min(start + size, stop))
                reach = self._locate(rows[[0, -1]], steps)[0]
                source = held.covering(int(reach.min()), int(reach.max()))
                yield self._of_rows(source, held.start), rows - held.start

        return Chunks(inner.bounds, scan, None, inner.threads)

    def _of_rows(self, decoded: Joined, first: int) -> _Decoded:
        "For the rows from `first` on. No row that is read from it reaches past their ends."
        low, high = self.bounds.searchsorted([first + 1, first + decoded.size])
        bounds = np.concatenate([[0], self.bounds[low:high] - first, [decoded.size]])
        return _Decoded(decoded, bounds, self.offsets, self.fields)


class _Decoded(Around):
    "Some rows of a chunk. Those in a shuffle's buffer are merged, so a field of a batch is one read."

    @property
    def kind(self) -> Hashable:
        return _Decoded, id(self.offsets)

    def merge(self, alike: list[Any]) -> tuple[Source, list[int]]:
        inners = [part for each in alike for part in getattr(each.inner, "parts", [each.inner])]
        inner = merged([(part.inner, part.indices) for part in inners])
        starts = [0, *accumulate(each.size for each in alike[:-1])]
        ends = [each.bounds[1:] + start for each, start in zip(alike, starts)]
        return _Decoded(inner, np.concatenate([[0], *ends]), self.offsets, self.fields), starts


def with_offsets(inner: Source, bounds: Array, offsets: Offsets, first_row: object) -> Around:
    "`first_row` shows which fields there are."
    if not isinstance(first_row, Mapping):
        raise TypeError("With offsets, rows must be dicts. Pass data such as {'x': array}.")
    for name in offsets:
        find_field(first_row, name)
        if f"{name}_is_pad" in first_row:
            raise ValueError(
                f"offsets adds the field '{name}_is_pad', which the rows have already. Rename it."
            )
    return Around(inner, bounds, offsets, list(first_row))
