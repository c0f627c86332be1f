"""Repeat and mix indexed sources without reading them as streams.

The sources are joined end to end, and one order says which of their rows each draw takes. So a
mixture of arrays is read as fast as one array, and can start at any step.
"""

from __future__ import annotations

import zlib
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, cast

import numpy as np

from jax_dataloader._base.checks import Array
from jax_dataloader._base.permute import Lookup, hash_key, hash_seed, permute_each
from jax_dataloader._base.tasks import Lane
from jax_dataloader._sources.joined import Joined
from jax_dataloader._steps.mix.dealing import Dealer, Schedule
from jax_dataloader._steps.mix.mixture import (
    Mixture,
    describe_mixture,
    mixture_period,
    weights_so_far,
)
from jax_dataloader._steps.mix.recipe import Ingredient, Recipe
from jax_dataloader._steps.repeat import Repeated
from jax_dataloader._streams.base import Stream
from jax_dataloader._streams.ordered import EachOnce, Order, Ordered

if TYPE_CHECKING:
    from jax_dataloader._loader.opener import Opener


class Mixed(Order):
    "Endless passes over several orders, dealt by a schedule. One order alone is just repeated."

    length = None

    def __init__(
        self,
        orders: list[Order],
        starts: Array,
        schedule: Schedule,
        mixed: bool,
        first: int = 0,  # The number of the first order, on which its shuffle depends
    ) -> None:
        self.first = first
        self.orders = orders
        self.starts = starts
        self.schedule = schedule
        self.mixed = mixed
        self.sizes = np.diff(starts)
        self.nested = {i: order for i, order in enumerate(orders) if isinstance(order, Mixed)}
        self.shuffle = any(isinstance(order, EachOnce) and order.shuffle for order in orders)
        # The first row and the source of each dataset, those of inner mixtures too.
        firsts = [
            self.nested[i].firsts + s if i in self.nested else [s]
            for i, s in enumerate(starts[:-1])
        ]
        self.firsts: Array = np.concatenate(firsts)
        self.origins = np.arange(len(orders)).repeat(list(map(len, firsts)))

    def rows(self, seed: int, epoch: int, lane: Lane) -> Lookup:
        dealer = Dealer(self.schedule, lane)
        key = hash_key(seed, epoch, "passes")
        inner = {
            i: order.rows(hash_seed(seed, "source", self.first + i), epoch, lane)
            for i, order in self.nested.items()
        }

        def lookup(draws: Array) -> Array:
            which, count = dealer.deal(draws)
            sizes = self.sizes.take(which)
            passes, rows = lane.dealt(count, sizes)
            if self.shuffle:
                rows = permute_each(rows, sizes, key, self.first + which, passes)
            for i, look_up_inner in inner.items():
                picks = np.flatnonzero(which == i)
                rows[picks] = look_up_inner(count[picks])
            rows += self.starts.take(which)
            return rows

        return lookup

    def labels(self, rows: Array) -> tuple[Array, Array | None]:
        dataset = self.firsts.searchsorted(rows, "right") - 1
        return rows - self.firsts.take(dataset), self.origins.take(dataset) if self.mixed else None

    def describe(self) -> str:
        return describe_mixture(
            [f"{n} rows, {o.describe()}" for n, o in zip(self.sizes, self.orders)]
        )

    def weights_so_far(self, count: int, lane: Lane) -> int:
        return weights_so_far(self.schedule, self.nested, count, lane)

    @property
    def period(self) -> int | None:
        periods = [order.period or 2 * int(size) for order, size in zip(self.orders, self.sizes)]
        return mixture_period(self.schedule, periods)


def mix(
    opener: Opener, streams: list[Stream], schedule: Schedule, names: list[str] | None
) -> Stream:
    "A mixture of streams with these `names`, or without names, one stream repeated."
    if all(isinstance(stream, Ordered) for stream in streams):
        ordered = cast(list[Ordered], streams)
        joined = Joined([each.source for each in ordered])
        order = Mixed([each.order for each in ordered], joined.starts, schedule, names is not None)
        source = joined if len(ordered) > 1 else ordered[0].source
        return Ordered(source, order, opener.addresses.add(source))
    endless = [
        s if s.traits.endless else Repeated(s, n, opener.shuffle)
        for s, n in zip(streams, names or ["the dataset"])
    ]
    return Mixture(endless, schedule) if names else endless[0]


def _digest(stream: Stream) -> str:
    text = f"{stream.size} {stream.describe()} {stream.weights_so_far(0, Lane())}"
    return f"{zlib.crc32(text.encode()):08x}"


def _passes(opener: Opener, stream: Stream, source: Ingredient) -> Stream:
    "A source's endless rows, in the order that it had in the mixture where it began."
    if source.ordered and isinstance(stream, Ordered):
        starts = np.array([0, stream.source.size])
        alone = Schedule([0], np.ones((1, 1)))
        return Ordered(
            stream.source,
            Mixed([stream.order], starts, alone, False, source.number),
            stream.address,
        )
    if stream.traits.endless:
        return stream
    return Repeated(stream, f"source {source.name!r}", opener.shuffle)


def open_mixture(
    opener: Opener,
    names: Sequence[object],
    open_source: Callable[[int, str], Stream],  # Takes a source's number, and its name for errors
    schedule: Schedule,
    by_name: bool,
) -> Stream:
    "A mixture, which goes on from the opener's `recipe` if it has one."
    earlier = opener.recipe
    opener.recipe = None
    known = earlier.sources if earlier and len(earlier.sources) == len(names) else []
    labels = [f"source {name!r}" for name in names]
    streams = []
    places = []
    end = opener.next_place
    outermost = opener.source_name is None
    for i, label in enumerate(labels):
        if outermost:
            opener.source_name = str(names[i])
        opener.next_place = known[i].place if known else end
        places.append(opener.next_place)
        streams.append(open_source(i, label))
        opener.next_place = end = max(end, opener.next_place)
    if known:
        mixture: Stream = Mixture(
            [_passes(opener, *each) for each in zip(streams, known)], schedule
        )
    else:
        mixture = mix(opener, streams, schedule, labels)
    if by_name:
        sources = [
            Ingredient(
                str(name),
                _digest(stream),
                *(known[i][2:] if known else (i, places[i], isinstance(mixture, Ordered))),
            )
            for i, (name, stream) in enumerate(zip(names, streams))
        ]
        kept = (earlier.numbers_used, earlier.change) if earlier and known else (len(names), None)
        recipe = Recipe(sources, schedule.firsts, schedule.shares.tolist(), *kept)
        mixture.traits = replace(mixture.traits, recipe=recipe)
    return mixture
