"""Stack lists in one way in all batches of a mixture of streams.

A table keeps a field's list of strings whole, and a user's own rows are transposed, as in torch. A
batch may have rows of only one of them, so in a mixture of both, every source keeps its lists whole.
"""

from __future__ import annotations

from dataclasses import replace

from jax_dataloader._base.checks import Array
from jax_dataloader._columns.columns import convert, with_lists_whole
from jax_dataloader._sources.base import Reader, Source, Want
from jax_dataloader._sources.traits import Traits
from jax_dataloader._steps.map import Mapped, Step
from jax_dataloader._streams.block import Block


class _ListsWhole(Mapped):
    def lengths(self, field: str, rows: Array) -> Array | None:
        return self.inner.lengths(field, rows)

    def reader(self, want: Want) -> Reader:
        read = self.inner.reader(want.unstacked())
        if want.form == "samples":
            return read
        return lambda rows, visit: convert(with_lists_whole(read(rows, visit)), want.form)


class _KeepLists(Step):
    "As a step, it lets a buffer merge and extract the rows under it."

    def __init__(self) -> None:
        super().__init__(with_lists_whole, True, "lists", -1)

    def traits(self, before: Traits) -> Traits:
        return replace(before, lists="fields")

    def __call__(self, source: Source) -> Source:
        return source if source.traits.keeps_lists else _ListsWhole(source, self)


KEEP_LISTS = _KeepLists()


def lists_differ(blocks: list[Block]) -> bool:
    return len({part.traits.keeps_lists for block in blocks for part in block.parts}) > 1
