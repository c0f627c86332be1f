"""What the loader, and the datasets above it, ask of one branch of a chain."""

from __future__ import annotations

from dataclasses import dataclass, field

from jax_dataloader._adapters.passes import Passes
from jax_dataloader._plans.migrations import ALL_DATA, FIRST_MENDED
from jax_dataloader._plans.state import FORMAT
from jax_dataloader._steps.mix.recipe import Recipes

BUFFER = 10_000  # the default of shuffle_buffer
# A buffer of flat_map's inputs, each of which may be a whole episode.
_INPUT_BYTES = 64 << 20
_FEWEST_INPUTS = 8
_INPUTS_OF_UNKNOWN_SIZE = 16


@dataclass(frozen=True)
class KeptOrders:
    "A run keeps the orders that it began with, though a later release has mended them."

    format: int = FORMAT  # of the states that its first release wrote
    # States don't say whether they have the orders of `FIRST_MENDED`. This data turned out not to.
    first_shuffles: frozenset[str] = frozenset()

    def include(self, format: int, path: tuple[str, ...]) -> bool:
        "Whether the data at `path` takes the orders that came with a format."
        if format == FIRST_MENDED:
            return self.first_shuffles.isdisjoint({ALL_DATA, *path[:1]})
        return format <= self.format


@dataclass(frozen=True)
class Restored:
    "What a restored state asks for, besides its position."

    lanes: int | None = None
    changed: Recipes = field(default_factory=dict)  # of the mixtures that a restore has changed
    batch_sizes: tuple[int, ...] | None = None  # of buckets, if this many shards would have others
    orders: KeptOrders = KeptOrders()


@dataclass(frozen=True)
class Scope:
    "It is passed down. A dataset that asks something else of those inside it passes a copy."

    shuffle: bool = False
    buffer: int | None = None  # if the user has given one
    skip: bool = False  # rows that can't be read are left out
    split_hosts: bool = False  # streams give each host other rows
    split_workers: int = 0  # streams give each of this many workers other rows
    block_rows: int | None = None  # that a filter takes at a time, if not the usual
    expanded: bool = False  # a flat_map expands these rows, and `buffer` counts its results
    path: tuple[str, ...] = ()  # the names of the mixtures' sources that this branch lies in
    restored: Restored = Restored()
    passes: tuple[Passes, ...] | None = None  # the loader's so far; `None` outside a loader

    @property
    def buffer_rows(self) -> int | None:
        "The rows that a stream mixes at a time, or `None` without shuffling."
        return (self.buffer or BUFFER) if self.shuffle else None

    def buffer_for(self, row_bytes: int) -> int | None:
        "As `buffer_rows`, for rows of about this size, which is 0 if it isn't known."
        if not (self.expanded and self.buffer_rows):
            return self.buffer_rows
        if not row_bytes:
            return min(self.buffer_rows, _INPUTS_OF_UNKNOWN_SIZE)
        return min(self.buffer_rows, max(_INPUT_BYTES // row_bytes, _FEWEST_INPUTS))
