"""Repeat and mix indexed sources without reading them as streams.

The sources are joined end to end, and one order says which of their rows each draw takes. So a
mixture of arrays is read as fast as one array, and can start at any step.
"""

from __future__ import annotations

import zlib
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any, cast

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
from jax_dataloader._streams.base import Context, Run, Stream
from jax_dataloader._streams.block import ORIGIN, ROW
from jax_dataloader._streams.cursor import Cursor, Mark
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

    def only(self, source: int) -> Order:
        return Mixed(self.orders, self.starts, self.schedule.only(source), self.mixed, self.first)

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


class _Drawn(Order):
    "The order of a changed mixture of arrays, so that its batches are read as an unchanged one's."

    length = None
    mixed = True

    def __init__(self, mixture: Mixture, starts: Array) -> None:
        self.mixture = mixture
        self.schedule = mixture.schedule
        self.starts = starts

    def rows(self, seed: int, epoch: int, lane: Lane) -> Lookup:
        run = Run(Context.without_workers(seed, epoch), seed, epoch, lane)
        cursor = None

        def lookup(draws: Array) -> Array:
            "Each call takes the draws that follow the last one's."
            nonlocal cursor
            cursor = cursor or Cursor(self.mixture, run, 4096, Mark(count=int(draws[0])))
            table = cursor.take(len(draws)).table
            return cast(Array, table[:, ROW] + self.starts[table[:, ORIGIN]])

        return lookup

    def labels(self, rows: Array) -> tuple[Array, Array | None]:
        origin = self.starts.searchsorted(rows, "right") - 1
        return rows - self.starts[origin], origin

    def describe(self) -> str:
        return self.mixture.describe()

    def weights_so_far(self, count: int, lane: Lane) -> int:
        return self.mixture.weights_so_far(count, lane)


def as_order(stream: Stream) -> Stream:
    "A changed mixture as one order, if it only copies rows. Else the stream as it is."
    if not isinstance(stream, Mixture):
        return stream
    sources = []
    for each in stream.sources:
        inner = each.inner if isinstance(each, Repeated) else each
        if not (isinstance(inner, Ordered) and inner.source.traits.pure) or inner.traits.mixed:
            return stream
        sources.append(inner.source)
    joined = Joined(sources)
    return Ordered(joined, _Drawn(stream, joined.starts))


def open_mixture(
    opener: Opener,
    names: Sequence[object],
    open_source: Callable[[int, str], Stream],  # Takes a source's number, and its name for errors
    schedule: Schedule,
    by_name: bool,
) -> Stream:
    "A mixture, which goes on from the opener's recipe for it if a restore has changed it."
    path = opener.mixture_path
    changed = opener.changed.get(path)
    known = changed.sources if changed and len(changed.sources) == len(names) else []
    labels = [f"source {name!r}" for name in names]
    recipes_before = len(opener.recipes)
    streams = []
    places = []
    next_place = opener.next_place
    for i, label in enumerate(labels):
        opener.mixture_path = (*path, str(names[i]))
        opener.next_place = known[i].place if known else next_place
        places.append(opener.next_place)
        streams.append(open_source(i, label))
        next_place = max(next_place, opener.next_place)
    opener.mixture_path = path
    opener.next_place = next_place

    if changed and known:
        if changed.next_place is not None:
            opener.next_place = changed.next_place
        mixture = Mixture([_passes(opener, *each) for each in zip(streams, known)], schedule)
        sources = [each._replace(data=_digest(stream)) for each, stream in zip(known, streams)]
        stages: dict[str, Any] = {"firsts": schedule.firsts, "shares": schedule.shares.tolist()}
        mixture.recipe = opener.recipes[path] = replace(
            changed, sources=sources, next_place=opener.next_place, **stages
        )
        return mixture
    mixed = mix(opener, streams, schedule, labels)
    if by_name or len(opener.recipes) > recipes_before:  # one inside it may change
        ordered = isinstance(mixed, Ordered)
        sources = [
            Ingredient(str(name), _digest(streams[i]), i, places[i], ordered)
            for i, name in enumerate(names)
        ]
        shares = schedule.shares.tolist()
        opener.recipes[path] = Recipe(sources, schedule.firsts, shares, len(names), next_place)
    return mixed
