"""Repeat and mix indexed sources without reading them as streams.

The sources are joined end to end, and one order says which of their rows each draw takes. So a
mixture of arrays is read as fast as one array, and can start at any step.
"""

from __future__ import annotations

from typing import cast

import numpy as np

from jax_dataloader._base.checks import Array
from jax_dataloader._base.marks import Mark
from jax_dataloader._base.permute import Lookup, hash_key, hash_seed, permute_each
from jax_dataloader._base.tasks import Lane
from jax_dataloader._sources.joined import Joined
from jax_dataloader._steps.mix.dealing import Dealer
from jax_dataloader._steps.mix.mixture import (
    Mixture,
    describe_mixture,
    mixture_period,
    weights_so_far,
)
from jax_dataloader._steps.repeat import Repeated
from jax_dataloader._streams.base import Context, Run, Stream
from jax_dataloader._streams.block import ORIGIN, ROW
from jax_dataloader._streams.cursor import Cursor
from jax_dataloader._streams.ordered import EachOnce, Order, Ordered
from jax_dataloader._streams.passes import tagged
from jax_dataloader._streams.schedule import Schedule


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

    def passes(self, places: Array, lane: Lane) -> Array:
        which, count = Dealer(self.schedule, lane).deal(places)
        passes, _ = lane.dealt(count, self.sizes.take(which))
        inner = np.zeros_like(places)
        for i, order in self.nested.items():
            picks = np.flatnonzero(which == i)
            inner[picks] = order.passes(count[picks], lane)
            passes[picks] = 0
        return tagged(inner, which, passes)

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
