"""One step's work, and all the arithmetic of shards and lanes.

A plan makes *global* batches of `batch_size * num_shards` rows, and a shard keeps its slice of
each. So all shards take the same number of steps, and a position means the same for any number of
shards.

Where a host should read only what it trains on, a global batch is made of equal slices called
*lanes*. Each lane runs through its own part of the data, and a shard serves consecutive lanes.

With 12 rows in order, 4 lanes and a global batch of 4:

    lane      0       1       2       3
    its rows  0 1 2   3 4 5   6 7 8   9 10 11
    step 0    0       3       6       9
    step 1    1       4       7       10

Of two shards, the first reads lanes 0 and 1, and the second lanes 2 and 3. Four shards read one lane
each. The global batches are the same, so a state moves between such numbers of shards.
"""

from __future__ import annotations

from typing import Any, NamedTuple, Protocol

import numpy as np

from jax_dataloader._base.checks import Array
from jax_dataloader._base.draws import Visit
from jax_dataloader._base.marks import StreamState
from jax_dataloader._base.naming import FileRows, Rows, Where
from jax_dataloader._base.permute import hash_seed


class Lane(NamedTuple):
    "One of several readers, each of its own part of the data."

    number: int = 0
    total: int = 1
    passes: int = 0  # how many passes over the data came before this one

    def span(self, size: int) -> range:
        """This lane's part of `size` rows. Rows are dealt to the lanes in turn across passes, so the
        parts are equal to within a row. Each pass moves a lane to the next part."""
        share, extra = divmod(size, self.total)
        lanes = (np.arange(self.total) - self.passes % self.total) % self.total
        longer = (lanes - self.passes * size % self.total) % self.total < extra
        place = (self.number + self.passes) % self.total
        start = place * share + int(longer[:place].sum())
        return range(start, start + share + int(longer[place]))

    def dealt(self, counts: Array, sizes: Array) -> tuple[Array, Array]:
        """The pass, and the place in it, of this lane's rows when single rows of endless passes are
        dealt in turn. Each pass starts the turn at another lane."""
        rounds = counts * self.total
        first: Any = 0
        if self.total > 1:
            first = (rounds // sizes % 2**24 * 0x9E3779B9) >> 32  # a hash of the pass's number
        passes, places = np.divmod(rounds + (first + self.number) % self.total, sizes)
        return passes, places

    def locate(self, count: int, size: int) -> tuple[int, int]:
        "After `count` rows of endless passes over `size` rows: the pass, and the rows taken of it."
        passes, taken = divmod(count * self.total + self.number, size)
        return passes, taken // self.total


class Shard(NamedTuple):
    "One of the hosts that share an epoch."

    number: int = 0
    total: int = 1

    def cut(self, count: int, limit: int | None) -> slice:
        "This shard's part of a global batch: `limit` rows for each in turn, or else equal parts."
        if limit:
            return slice(min(self.number * limit, count), min((self.number + 1) * limit, count))
        return slice(self.number * count // self.total, (self.number + 1) * count // self.total)

    def widest(self, count: int, limit: int | None) -> int:
        "How many rows of that batch the fullest shard has."
        return min(limit or -(-count // self.total), count)

    def lanes(self, total: int) -> list[Lane]:
        "This shard's lanes, of `total`."
        return [Lane(number, total) for number in range(total)[self.cut(total, None)]]

    def rest(self, count: int, limit: int, lanes: int) -> int:
        "This shard's rows of a last global batch of `count` rows."
        if lanes > 1:
            return sum(len(lane.span(count)) for lane in self.lanes(lanes))
        return len(range(count)[self.cut(count, limit)])


class RowBlock(Protocol):
    "A stream's `Block`, as far as the layers under the streams know it."

    @property
    def size(self) -> int: ...
    @property
    def positions(self) -> Array: ...
    def numbers(self, where: Where | None) -> Rows: ...


class Extent(NamedTuple):
    "What filling a batch needs to know, beyond its own rows."

    widest: int = 0  # rows on the fullest shard
    limit: int | None = None  # the most rows that a batch like this one has
    bucket_key: float | None = None
    # A row to collate when there is none: its number, or a block that holds it.
    probe: int | RowBlock = 0


class Task(NamedTuple):
    "One step on one shard."

    seed: int
    epoch: int
    step: int
    shard: int
    rows: Array | RowBlock  # row numbers, or a stream's rows
    position: int = 0  # of the first row in the global plan
    extent: Extent = Extent()
    stream_state: StreamState | None = None  # where a stream stands after this step

    def __reduce__(self) -> tuple[object, ...]:
        return Task, self[:-1]  # the stream_state stays with the loader

    def entropy(self) -> int:
        "A seed for a worker process's global generators."
        return hash_seed(self.seed, self.epoch, "worker", self.step, self.shard)

    def visit(self, where: Where | None = None) -> Visit:
        "With `where`, an error will name the rows' files."
        rows = self.rows
        if not isinstance(rows, np.ndarray):
            return Visit(self.seed, self.epoch, rows.positions, rows.numbers(where))
        positions = range(self.position, self.position + len(rows))
        named = FileRows(rows, rows, where) if where else rows
        return Visit(self.seed, self.epoch, positions, named, ("read", self.step, self.shard))


class Shared:
    """An object that worker processes get once, with the dataset. Tasks and results then refer to
    it by number."""

    def for_task(self) -> Any:
        "If it comes with a task instead, and in a way of its own: what `__reduce__` would give."
        return None
