"""Where the rows of a view are stored.

The tables and files under a view, laid end to end, give each stored row a *place*. With parts of 3
and 4 rows, `Subset(ConcatDataset([a, b[2:]]), [0, 3])` has the places 0 and 5.
"""

from __future__ import annotations

from collections.abc import Iterator
from functools import cached_property
from typing import Any

import numpy as np

from jax_dataloader._base.checks import Array, is_a
from jax_dataloader._base.naming import numeric_key
from jax_dataloader._base.runs import group_by
from jax_dataloader._sources.base import Source
from jax_dataloader._sources.joined import Joined
from jax_dataloader._sources.samples import OwnMethods
from jax_dataloader._sources.views import Selected, Wrapper


def _ascends(indices: Array | range) -> bool:
    if isinstance(indices, range):
        return indices.step > 0 or len(indices) < 2
    return bool((indices[1:] > indices[:-1]).all())


def _torch_part_starts(source: Source) -> list[int]:
    dataset = source.dataset if isinstance(source, OwnMethods) else None
    if dataset is not None and is_a(dataset, "torch.utils.data", "ConcatDataset"):
        return [0, *dataset.cumulative_sizes[:-1]]
    return []


def _in_numeric_order(source: Source) -> tuple[Array, list[int]]:
    "The first row of each file, and the order of the files by the numbers in their paths."
    if source.rows_are_listed_files:
        rows = np.arange(source.size)
        if (names := source.file_names(rows, True)) is not None:
            return rows, sorted(rows.tolist(), key=lambda row: numeric_key(str(names[row])))
    return source.file_starts(), source.numeric_order()


class Origins:
    def __init__(self, source: Source) -> None:
        self.source = source
        self.below: list[Origins] = []
        if isinstance(source, Joined):
            self.below = list(map(Origins, source.parts))
        elif isinstance(source, Wrapper):
            self.below = [Origins(source.inner)]
        self.firsts = np.cumsum([0, *(each.size for each in self.below)])
        self.size: int = int(self.firsts[-1]) if self.below else source.size  # in places

    @cached_property
    def in_order(self) -> bool:
        "Whether the places of the rows are known to ascend."
        if isinstance(self.source, Selected) and not _ascends(self.source.indices):
            return False
        return all(each.in_order for each in self.below)

    @property
    def leaves_out_rows(self) -> bool:
        return self.source.size < self.size

    @property
    def has_listed_rows(self) -> bool:
        "Whether a list picks some of the rows, which may leave gaps that a slice doesn't."
        listed = isinstance(self.source, Selected) and not isinstance(self.source.indices, range)
        return listed or any(each.has_listed_rows for each in self.below)

    @property
    def is_joined(self) -> bool:
        "Whether it is a `ConcatDataset`, or a view of one."
        joined = isinstance(self.source, Joined) or _torch_part_starts(self.source)
        return bool(joined) or any(each.is_joined for each in self.below)

    def _stored(self, first: int = 0) -> Iterator[tuple[int, Source]]:
        "Each source that has no other below it, with its first place."
        if not self.below:
            yield first, self.source
        for each, start in zip(self.below, self.firsts.tolist()):
            yield from each._stored(first + start)

    @cached_property
    def part_starts(self) -> Array:
        "The first place of each dataset that was joined."
        each = (np.add(first, _torch_part_starts(s) or [0]) for first, s in self._stored())
        return np.concatenate(list(each))

    @cached_property
    def table_starts(self) -> Array:
        "The first place of each part and of each file."
        files = (first + source.file_starts() for first, source in self._stored())
        return np.unique(np.concatenate([self.part_starts, *files]))

    def listed_files(self) -> dict[int, Any]:
        "Each file of rows, by its first place."
        found: dict[int, Any] = {}
        for first, source in self._stored():
            starts = source.file_starts()
            if len(source.listed) == len(starts):  # an empty file gives way to the next
                found.update(zip((first + starts).tolist(), source.listed))
        return found

    def numeric_shifts(self) -> tuple[Array, Array]:
        """The first place of each file or table, and how far it would move if files were sorted by
        their numbers."""
        firsts, shifts = [], []
        for first, source in self._stored():
            starts, order = _in_numeric_order(source)
            sizes = np.diff(starts, append=source.size)
            moved = np.empty_like(starts)
            moved[order] = sizes[order].cumsum() - sizes[order]
            firsts.append(first + starts[sizes > 0])
            shifts.append((moved - starts)[sizes > 0])
        return np.concatenate(firsts), np.concatenate(shifts)

    def places(self, rows: Array) -> Array:
        source = self.source
        if isinstance(source, Joined):
            which, within = source.locate(rows)
            places = self.firsts[which]
            for part, picks in group_by(which):
                places[picks] += self.below[part].places(within[picks])
            return places
        if isinstance(source, Selected):
            rows = source.select(rows)
        return self.below[0].places(rows) if self.below else rows

    def _parts_at(self, places: Array) -> Array:
        return self.part_starts.searchsorted(places, "right") - 1

    def parts(self, rows: Array) -> Array:
        "The number of each row's part."
        return self._parts_at(self.places(rows))

    def steps(self, rows: Array) -> Array:
        """How far each row lies after the one before it. A part that begins further in than the last
        one ended is taken for more of the same data, as in `ConcatDataset([a[:3], a[3:]])`."""
        here = self.places(rows)
        before = self.places(rows - 1)
        steps = here - before
        starts = self.part_starts
        between_parts = starts[self._parts_at(here)] - starts[self._parts_at(before)]
        return np.where(steps > between_parts, steps - between_parts, steps)

    def tables(self, rows: Array) -> Array:
        "The number of each row's file or table."
        return self.table_starts.searchsorted(self.places(rows), "right") - 1

    def spans(self, starts: Array) -> bool:
        "Whether rows whose places ascend lie on both sides of one of these places."
        ends = self.places(np.array([0, self.source.size - 1]))
        first, last = starts.searchsorted(ends, "right")
        return bool(first != last)
