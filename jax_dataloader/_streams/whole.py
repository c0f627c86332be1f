"""Shuffle data whose chunks are too few to mix, by decoding all of it.

Chunk order mixes the chunks that it reads side by side. pandas writes a table as one row group, so
sorted rows would stay sorted. Such data is decoded whole for each pass, and permuted. The lanes of a
host share that work, and each takes its own part of the permutation.
"""

from __future__ import annotations

from functools import cached_property

import numpy as np

from jax_dataloader._base.checks import Array
from jax_dataloader._base.tasks import Lane
from jax_dataloader._sources.base import Chunks, Piece, Source
from jax_dataloader._streams.base import Blocks, Run
from jax_dataloader._streams.block import PART, POSITION, ROW, Block
from jax_dataloader._streams.chunked import Chunked, LaneReader, gathering_ahead
from jax_dataloader._streams.memory import WholeMeter, mixes_poorly

_BLOCK = 2**17  # rows that are listed at a time, since a row's line can be larger than its data
_OVERHEAD = 12  # bytes for each row: its number in its piece, while decoding and afterwards
_PIECES = 256  # in which the data is decoded and measured


def too_few_chunks(chunks: Chunks, buffer: int) -> bool:
    "Whether a buffer of this size would mix the data poorly."
    rows = int(chunks.bounds[-1])
    return rows > buffer and mixes_poorly(int(np.diff(chunks.bounds).max()), rows)


class _Decoded:
    "All rows, by their turns."

    def __init__(self, pieces: list[Piece]) -> None:
        self.starts = np.cumsum([0, *(len(rows) for _, rows in pieces)])
        self.rows = np.concatenate([rows for _, rows in pieces], dtype=np.int32)
        firsts = [Block.of(source, np.zeros(1, np.int64)) for source, _ in pieces]
        self.firsts = Block.join(firsts).merged()  # says where each piece now lies

    def locate(self, turns: Array) -> tuple[Array, Array]:
        "The parts that hold these rows, and their numbers there."
        pieces = self.starts.searchsorted(turns, "right") - 1
        table = self.firsts.table
        return table[pieces, PART], table[pieces, ROW] + self.rows[turns]


class _DecodedPass:
    "All rows in the order of one pass. Decoding starts at once."

    def __init__(self, stream: Chunked, run: Run) -> None:
        self.reader = LaneReader(stream, run._replace(lane=Lane()))
        self.fetch = self.reader.decode(0, _Decoded)
        self.order = self.reader.order(0, stream.size)

    @cached_property
    def decoded(self) -> _Decoded:
        self.fetch.wait_for_decoding()
        return self.fetch.wait_for_buffer()

    def block(self, places: range) -> Block:
        turns = self.order(np.arange(places.start, places.stop))
        table = self.reader.table(turns, *self.decoded.locate(turns))
        return Block(self.decoded.firsts.parts, table, self.reader.stream.conform)


class ShuffledWhole(Chunked):
    def __init__(self, source: Source, chunks: Chunks, address: int) -> None:
        super().__init__(source, chunks, source.size, address)

    def meter(self) -> WholeMeter:
        return WholeMeter(self.size, _OVERHEAD)

    def rows_at_a_time(self, share: int) -> int:
        return min(share, max(self.size // _PIECES, 256), _BLOCK)

    def describe(self) -> str:
        return f"chunks {self.digest} of the files' names and sizes, shuffled whole"

    def open(self, run: Run, size: int, state: int) -> Blocks[None]:
        places = run.lane.span(self.source.size)[state:]
        if not places:
            return iter(())
        key = id(self), run.seed, run.epoch
        decoded = run.context.decoded.get(key) or _DecodedPass(self, run)
        run.context.decoded[key] = decoded

        def blocks() -> Blocks[None]:
            for first in range(0, len(places), _BLOCK):
                block = decoded.block(places[first : first + _BLOCK])
                block.table[:, POSITION] = run.positions(state + first, block.size)
                yield gathering_ahead(block), None

        return blocks()
