"""What the loader, and the datasets above it, ask of one branch of a chain."""

from __future__ import annotations

from dataclasses import dataclass, field

from jax_dataloader._adapters.passes import Passes
from jax_dataloader._plans.migrations import ALL_DATA
from jax_dataloader._plans.state import FORMAT
from jax_dataloader._steps.mix.recipe import Recipes

BUFFER = 10_000  # the default of shuffle_buffer


@dataclass(frozen=True)
class Restored:
    "What a restored state asks for, besides its position."

    lanes: int | None = None
    changed: Recipes = field(default_factory=dict)  # of the mixtures that a restore has changed
    first_shuffles: frozenset[str] = frozenset()  # see `migrations.first_shuffles`
    orders: int = FORMAT  # the run keeps the orders of the release that wrote this format


@dataclass(frozen=True)
class Scope:
    "It is passed down. A dataset that asks something else of those inside it passes a copy."

    shuffle: bool = False
    buffer: int | None = None  # if the user has given one
    skip: bool = False  # rows that can't be read are left out
    split_hosts: bool = False  # streams give each host other rows
    split_workers: int = 0  # streams give each of this many workers other rows
    block_rows: int | None = None  # that a filter takes at a time, if not the usual
    path: tuple[str, ...] = ()  # the names of the mixtures' sources that this branch lies in
    restored: Restored = Restored()
    passes: tuple[Passes, ...] | None = None  # the loader's so far; `None` outside a loader

    @property
    def buffer_rows(self) -> int | None:
        "The rows that a stream mixes at a time, or `None` without shuffling."
        return (self.buffer or BUFFER) if self.shuffle else None

    @property
    def keeps_first_shuffle(self) -> bool:
        return not self.restored.first_shuffles.isdisjoint({ALL_DATA, *self.path[:1]})
