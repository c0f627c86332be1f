"""Which row comes at each position: a pure function of the seed and the epoch."""

from __future__ import annotations

import zlib

import numpy as np

from jax_dataloader._base.checks import Array
from jax_dataloader._base.permute import Lookup, hash_key, permutation
from jax_dataloader._base.tasks import Lane
from jax_dataloader._sources.base import Source
from jax_dataloader._sources.joined import Joined
from jax_dataloader._sources.traits import Files
from jax_dataloader._streams.base import Blocks, RowStep, Run, Stream, StreamTraits
from jax_dataloader._streams.block import ADDRESS, INDEX, ORIGIN, PART, PASS, POSITION, ROW, Block
from jax_dataloader._streams.passes import tagged
from jax_dataloader._streams.schedule import Schedule

_BLOCK = 4096  # rows that are looked up at a time


class Order:
    "An order of a source's rows."

    length: int | None  # `None` if it is endless
    mixed = False  # its rows come from the sources of a mixture
    schedule: Schedule  # if so

    def rows(self, seed: int, epoch: int, lane: Lane) -> Lookup:
        "From positions to rows. An endless order counts its positions within the lane."
        raise NotImplementedError

    def describe(self) -> str:
        "What decides the order, for a saved state."
        raise NotImplementedError

    def weights_so_far(self, count: int, lane: Lane) -> int:
        "A digest of the mixing weights that decided a lane's first `count` rows."
        return 0

    def only(self, source: int) -> Order:
        "Of a mixture, the order that draws just one of its sources."
        return self

    def passes(self, places: Array, lane: Lane) -> Array | None:
        "If it repeats its rows, the tag of the pass that each place lies in."
        return None

    def labels(self, rows: Array) -> tuple[Array, Array | None]:
        "The rows as the user numbers them, and in a mixture the number of each one's source."
        return rows, None

    @property
    def period(self) -> int | None:
        "If it is endless, a number of draws within which every row comes."
        return None


class EachOnce(Order):
    "Every row once, as stored or shuffled."

    length: int

    def __init__(self, length: int, shuffle: bool, files: Files = Files()) -> None:  # noqa: B008
        self.length = length
        self.shuffle = shuffle
        self.files = files

    def rows(self, seed: int, epoch: int, lane: Lane) -> Lookup:
        if self.shuffle:
            return permutation(self.length, hash_key(seed, epoch, "shuffle"))
        return np.asarray

    def describe(self) -> str:
        named = self.files and not self.files.sequential
        files = f"files #{zlib.crc32(self.files.digest.encode()):08x}, " if named else ""
        return f"{files}shuffle={self.shuffle}"


class Ordered(Stream[int]):
    "An indexed source in some order."

    def __init__(self, source: Source, order: Order, address: int = 0) -> None:
        self.source = source
        self.order = order
        self.address = address
        self.traits = StreamTraits.of_rows(source, mixed=order.mixed, endless=order.length is None)

    @property
    def size(self) -> int | None:
        return self.order.length

    def _block(self, rows: Array, positions: Array) -> Block:
        source = self.source
        block = Block.of(source, rows)
        if isinstance(source, Joined) and not source.traits.pure:  # each part keeps its own kind
            block = Block(source.parts, block.table, source.layouts())
            block.table[:, PART], block.table[:, ROW] = source.locate(rows)
        index, origin = self.order.labels(rows)
        block.table[:, POSITION] = positions
        block.table[:, INDEX] = index
        block.table[:, ORIGIN] = 0 if origin is None else origin
        block.table[:, ADDRESS] = self.address and rows + self.address
        return block

    def open(self, run: Run, size: int, state: int) -> Blocks[None]:
        span = range(2**62) if self.size is None else run.lane.span(self.size)
        order = self.order if run.only_source is None else self.order.only(run.only_source)
        lookup = order.rows(run.seed, run.epoch, run.lane)
        count = state
        while places := span[count : (count // _BLOCK + 1) * _BLOCK]:
            numbers = np.arange(places.start, places.stop)
            rows = lookup(numbers)
            block = self._block(rows, run.positions(count, len(rows)))
            if (passes := order.passes(numbers, run.lane)) is not None:
                block.table[:, PASS] = tagged(passes, run.first_position)
            yield block, None
            count += len(rows)

    def apply(self, step: RowStep) -> Stream:
        return Ordered(step(self.source), self.order, self.address)

    @property
    def mixing(self) -> Schedule | None:
        return self.order.schedule if self.order.mixed else None

    def describe(self) -> str:
        return self.order.describe()

    def weights_so_far(self, count: int, lane: Lane) -> int:
        return self.order.weights_so_far(count, lane)

    @property
    def period(self) -> int | None:
        return self.order.period
