"""Some consecutive rows of a stream.

A block doesn't hold rows itself. It lists the sources that they lie in, and has a line of numbers
for each row. So cutting, joining, shuffling and mixing blocks moves no data, and the user's
functions run only when a block is read.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterator
from itertools import accumulate
from typing import Any

import numpy as np

from jax_dataloader._base.checks import Array
from jax_dataloader._base.draws import Visit
from jax_dataloader._base.naming import FileRows, Rows, Where
from jax_dataloader._base.runs import group_by
from jax_dataloader._base.tasks import Shared
from jax_dataloader._sources.base import Reader, Source, Want
from jax_dataloader._sources.joined import PartsReader
from jax_dataloader._sources.traits import Traits, joint_traits

# What a block knows of each row. Where the row lies may change; the last four are its identity.
WIDTH = 9
PART, ROW, ADDRESS, BUCKET, PASS, POSITION, INDEX, ORIGIN, CHECK = range(WIDTH)


class Addresses(Shared):
    "Numbers the rows of all of a loader's files, so that a row can name its file after any step."

    def __init__(self) -> None:
        self.sources: list[Source] = []

    def add(self, source: Source) -> int:
        "The address of the source's first row."
        if not source.traits.files:
            return 0
        self.sources.append(source)
        return len(self.sources) << 44

    def __call__(self, address: int) -> tuple[str, str] | None:
        number, row = divmod(address, 1 << 44)
        return self.sources[number - 1].where(row) if number else None


class Block(Source):
    "Rows of several sources, in some order."

    def __init__(self, parts: list[Source], table: Array, conform: list[Any] | None = None) -> None:
        self.parts = parts
        self.table = table
        self.size = len(table)
        self.conform = conform or []  # layouts of data that other batches have rows of

    @classmethod
    def of(cls, source: Source, rows: Array) -> Block:
        table = np.zeros((len(rows), WIDTH), np.int64)
        table[:, ROW] = rows
        table[:, INDEX] = -1
        return cls([source], table)

    @classmethod
    def join(cls, blocks: list[Block]) -> Block:
        if len(blocks) == 1:
            return blocks[0]
        table = np.concatenate(
            [block.table for block in blocks] or [np.zeros((0, WIDTH), np.int64)]
        )
        firsts = [0, *accumulate(len(block.parts) for block in blocks)][:-1]
        table[:, PART] += np.array(firsts, np.int64).repeat([block.size for block in blocks])
        conform = next((block.conform for block in blocks if block.conform), None)
        return cls([part for block in blocks for part in block.parts], table, conform)

    @property
    def positions(self) -> Array:
        "What `get_rng()` depends on for each row."
        return self.table[:, POSITION]

    def numbers(self, where: Where | None) -> Rows:
        "The rows' numbers in their dataset, or -1."
        index = self.table[:, INDEX]
        return FileRows(index, self.table[:, ADDRESS], where) if where else index

    @property
    def pure(self) -> bool:
        "As in `traits`, which are too slow to join for each batch."
        return all(part.traits.pure for part in self.parts)

    @property
    def traits(self) -> Traits:  # type: ignore[override]
        return joint_traits([part.traits for part in self.parts])

    def take(self, picks: Array | slice) -> Block:
        return Block(self.parts, self.table[picks], self.conform)

    def tagged(self, column: int, values: object) -> Block:
        "The block with other values in a column of its table."
        table = self.table.copy()
        table[:, column] = values
        return Block(self.parts, table, self.conform)

    def apply(self, step: Callable[[Source], Source]) -> Block:
        "The same rows, to be passed through a step when they are read."
        return Block(list(map(step, self.parts)), self.table)

    def by_part(self) -> Iterator[tuple[Array, Block]]:
        "For each part in use, the places of its rows, and a block of those alone."
        for number, picks in group_by(self.table[:, PART]):
            yield picks, Block([self.parts[number]], self.take(picks).tagged(PART, 0).table)

    def merged(self) -> Block:
        "The same rows in as few parts as can be, which are quicker to read."
        if len(self.parts) == 1:
            return self
        kinds: dict[Hashable, list[int]] = {}
        for number, part in enumerate(self.parts):
            kinds.setdefault(part.kind, []).append(number)
        parts = list[Source]()
        moves = np.zeros((len(self.parts), 2), np.int64)
        for numbers in kinds.values():
            part, starts = self.parts[numbers[0]].merge([self.parts[n] for n in numbers])
            moves[numbers, PART] = len(parts)
            moves[numbers, ROW] = starts
            parts.append(part)
        table = self.table.copy()
        moved = moves[self.table[:, PART]]
        table[:, PART], table[:, ROW] = moved[:, PART], table[:, ROW] + moved[:, ROW]
        return Block(parts, table, self.conform)

    def compact(self) -> Block:
        "The same rows, in parts that keep no other rows in memory."
        parts = list[Source]()
        table = self.table.copy()
        for number, picks in group_by(table[:, PART]):
            part, table[picks, ROW] = self.parts[number].extract(table[picks, ROW])
            table[picks, PART] = len(parts)
            parts.append(part)
        return Block(parts, table, self.conform)

    def __reduce__(self) -> tuple[object, ...]:
        block = self.compact()
        return Block, (block.parts, block.table, block.conform)

    def layouts(self) -> list[Any]:
        return [*self.conform, *(layout for part in self.parts for layout in part.layouts())]

    def read(self, want: Want, visit: Visit | None, picks: Array | slice = slice(None)) -> Any:
        "The rows, or some of them."
        table = self.table[picks]
        if len(self.parts) == 1 and not self.conform:
            return self.parts[0].reader(want)(table[:, ROW].copy(), visit)
        return PartsReader(self.parts, want, self.conform)(table[:, PART], table[:, ROW], visit)

    def reader(self, want: Want) -> Reader:
        return lambda picks, visit: self.read(want, visit, picks)


def rebatch(blocks: Iterator[Block], size: int) -> Iterator[Block]:
    "Blocks of exactly `size` rows, then the rest. Reads no further than it must."
    held: list[Block] = []
    count = 0
    for block in blocks:
        start = 0
        while count + block.size - start >= size:
            stop = start + size - count
            held.append(block.take(slice(start, stop)))
            start = stop
            yield Block.join(held).merged()
            held = []
            count = 0
        if start < block.size:
            held.append(block.take(slice(start, None)))
            count += block.size - start
    if count:
        yield Block.join(held).merged()
