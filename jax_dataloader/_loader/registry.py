"""All that was opened for one loader. Entries are only ever added."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from jax_dataloader._adapters.passes import Passes
from jax_dataloader._adapters.replay import Replayed
from jax_dataloader._base.tasks import Shared
from jax_dataloader._sources.base import Source
from jax_dataloader._sources.detect import parts_of, same_parts
from jax_dataloader._steps.map import Step
from jax_dataloader._steps.mix.recipe import Recipes
from jax_dataloader._streams.block import Addresses


@dataclass
class Registry:
    sources: list[tuple[Any, Source]] = field(default_factory=list)  # each with its dataset
    parts: list[list[object]] = field(default_factory=list)  # what each of those was made from
    paths: list[tuple[str, ...]] = field(default_factory=list)  # where each lies in mixtures
    inputs: list[Source] = field(default_factory=list)  # that were put in order
    streams: list[Replayed] = field(default_factory=list)  # of the user's iterables
    passes: list[Passes] = field(default_factory=list)
    steps: list[Step] = field(default_factory=list)
    shared: list[Shared] = field(default_factory=list)  # what else a worker gets only once
    closers: list[Callable[[], None]] = field(default_factory=list)  # for `loader.close()`
    addresses: Addresses = field(default_factory=Addresses)
    recipes: Recipes = field(default_factory=dict)  # of the mixtures that can change at a restore
    # The state formats whose releases first gave some of this data the order that it has now.
    new_orders: set[int] = field(default_factory=set)

    def add_source(self, dataset: Any, source: Source) -> None:
        self.sources.append((dataset, source))
        self.parts.append(parts_of(dataset, source))

    def add_input(self, source: Source) -> int:
        "Note a source that is put in order, and give the address of its first row."
        self.inputs.append(source)
        return self.addresses.add(source)

    def resized(self) -> bool:
        return any(source.resized() for _, source in self.sources)

    def replaced(self) -> bool:
        "Whether a dataset now holds other objects than its source was made from."
        now = (parts_of(dataset, source) for dataset, source in self.sources)
        return not all(map(same_parts, self.parts, now))
