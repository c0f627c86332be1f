"""Sources for rows that a stream has given, or that were decoded ahead of use.

Reading them hands out copies, so the same rows can be read again after the user's code has changed
them.
"""

from __future__ import annotations

import copy
from collections.abc import Callable, Hashable
from functools import cached_property
from itertools import accumulate
from typing import Any

import numpy as np

from jax_dataloader._base.checks import Array
from jax_dataloader._columns.columns import Column, ListRule, Ragged
from jax_dataloader._columns.joining import join_columns, take_rows
from jax_dataloader._columns.tree import leaves, snapshot, tree_map
from jax_dataloader._sources.base import ColumnSource, Piece, Source, Want
from jax_dataloader._sources.borrowed import borrowing
from jax_dataloader._sources.traits import PURE, Traits


def _bytes_of(tree: object) -> int:
    "It counts what is the same in every process, since it decides whether data is refused."
    total = 0
    for leaf, _ in leaves(tree):
        if isinstance(leaf, Column | Ragged):
            total += _bytes_of(leaf.values)
        elif isinstance(leaf, str | bytes):
            total += len(leaf)
        elif isinstance(leaf, list):
            total += sum(map(_bytes_of, leaf))
        else:
            total += getattr(leaf, "nbytes", 8)
    return total


class Held(ColumnSource):
    "Rows that belong to the loader."

    def joined(self, alike: list[Any]) -> Source:
        raise NotImplementedError

    def merge(self, alike: list[Any]) -> tuple[Source, list[int]]:
        starts = [0, *accumulate(source.size for source in alike[:-1])]
        return self.joined(alike) if len(alike) > 1 else self, starts


class Items(Held):
    "A list of samples."

    def __init__(
        self, items: list[Any], stacked: bool = False, lists: ListRule = "structure"
    ) -> None:
        self.items = items
        self.size = len(items)
        self.traits = Traits(stacked=stacked, columnar=False, rereadable=True, lists=lists)

    def held_bytes(self) -> int:
        return _bytes_of(self.items)

    def holding(self, items: list[Any]) -> Items:
        "A source like this one, of other items."
        other = copy.copy(self)
        other.items = items
        other.size = len(items)
        return other

    def converted(self, fn: Callable[[Any], Any]) -> Items:
        return self.holding(list(map(fn, self.items)))

    def for_task(self) -> Any:
        return borrowing(self)

    def samples(self, rows: Array, want: Want) -> list[Any]:
        return [snapshot(self.items[i], deep=want.private) for i in rows.tolist()]

    def columns(self, rows: Array, want: Want) -> Any:
        return Column(self.samples(rows, want), lists=self.traits.lists)

    @property
    def kind(self) -> Hashable:
        return id(type(self)), self.traits.stacked, self.traits.lists

    def joined(self, alike: list[Any]) -> Source:
        return self.holding([item for source in alike for item in source.items])

    def extract(self, rows: Array) -> Piece:
        return self.holding([self.items[i] for i in rows.tolist()]), np.arange(len(rows))


class Columns(Held):
    "A tree of arrays, `Ragged` values and `Column`s."

    def __init__(self, tree: Any, size: int) -> None:
        self.tree = tree
        self.size = size
        pure = all(not isinstance(leaf, Column) or leaf.as_list for leaf, _ in leaves(tree))
        self.traits = PURE if pure else Traits(rereadable=True)

    @cached_property
    def row_bytes(self) -> int:
        arrays = (
            leaf.values if isinstance(leaf, Ragged) else leaf for leaf, _ in leaves(self.tree)
        )
        return sum(getattr(array, "nbytes", 0) for array in arrays) // max(self.size, 1)

    def held_bytes(self) -> int:
        return _bytes_of(self.tree)

    def converted(self, fn: Callable[[Any], Any]) -> Columns:
        "The same rows, with `fn` of each Python value."

        def convert(leaf: Any, _: object) -> Any:
            return leaf.holding(list(map(fn, leaf.values))) if isinstance(leaf, Column) else leaf

        return self._changed(tree=tree_map(convert, self.tree))

    def for_task(self) -> Any:
        has_values = any(isinstance(leaf, Column) for leaf, _ in leaves(self.tree))
        return borrowing(self) if has_values else None

    def columns(self, rows: Array, want: Want) -> Any:
        return take_rows(self.tree, rows, copy=not want.only)

    @property
    def kind(self) -> Hashable:
        return Columns, frozenset(path for _, path in leaves(self.tree))

    def joined(self, alike: list[Any]) -> Source:
        return Columns(join_columns([s.tree for s in alike]), sum(s.size for s in alike))

    def extract(self, rows: Array) -> Piece:
        return Columns(take_rows(self.tree, rows), len(rows)), np.arange(len(rows))


def whole(source: Source) -> Piece:
    "All rows of a source."
    return source, np.arange(source.size)
