"""Shuffle data whose chunks are too few to mix, by decoding all of it.

Chunk order mixes the chunks that it reads side by side. pandas writes a table as one row group, so
sorted rows would stay sorted. Such data is decoded whole for each pass, and permuted. The lanes of a
host share that work, and each takes its own part of the permutation.
"""

from __future__ import annotations

from functools import cached_property
from typing import Any

import numpy as np

from jax_dataloader._base.tasks import Lane
from jax_dataloader._sources.base import Chunks, Source
from jax_dataloader._streams.base import Blocks, Run
from jax_dataloader._streams.block import POSITION, Block
from jax_dataloader._streams.chunked import Chunked, LaneReader

_MOST_BYTES = 2**30
_SAMPLE = 64  # rows from which the decoded size is judged


def too_few_chunks(chunks: Chunks, buffer: int) -> bool:
    "Whether a buffer of this size would mix the data poorly."
    rows = int(chunks.bounds[-1])
    return rows > buffer and int(np.diff(chunks.bounds).max()) > rows / 16


def _decoded_bytes(chunks: Chunks) -> int:
    largest = int(np.diff(chunks.bounds).argmax())
    source, rows = next(chunks.scan(largest, 0, _SAMPLE))
    sample, rows = source.extract(rows)
    return sample.held_bytes() * int(chunks.bounds[-1]) // len(rows)


class _DecodedPass:
    "All rows in the order of one pass. Decoding starts at once."

    def __init__(self, stream: Chunked, run: Run) -> None:
        self.fetch = LaneReader(stream, run._replace(lane=Lane())).fetch(0)

    @cached_property
    def block(self) -> Block:
        self.fetch.wait_for_decoding()
        return self.fetch.wait_for_buffer()


class ShuffledWhole(Chunked):
    def __init__(self, source: Source, chunks: Chunks, address: int) -> None:
        super().__init__(source, chunks, source.size, address)
        if (size := _decoded_bytes(chunks)) > _MOST_BYTES:
            raise ValueError(
                f"The data is stored in too few chunks to be shuffled in a buffer, and at about "
                f"{size / 1e9:,.1f} GB it is too large to be shuffled whole. Write it once with "
                "dataset.save(folder), and read that. Or if its rows are stored in random order, "
                "pass shuffle_buffer=10_000."
            )

    def describe(self) -> str:
        return f"chunks {self.digest} of the files' names and sizes, shuffled whole"

    def open(self, run: Run, size: int, state: Any) -> Blocks:
        places = run.lane.span(self.source.size)[state:]
        if not places:
            return iter(())
        key = id(self), run.seed, run.epoch
        decoded = run.context.decoded.get(key) or _DecodedPass(self, run)
        run.context.decoded[key] = decoded

        def blocks() -> Blocks:
            block = decoded.block.take(slice(places.start, places.stop))
            yield block.tagged(POSITION, run.positions(state, len(places))), None

        return blocks()
