"""Shuffle data that is cheap to read only in runs.

The order is a pure function of the position:

1. The shuffled chunks are laid end to end, and cut into lanes that are equal to within a row.
2. A lane is cut, at chunk borders, into `max(8, 64 // num_lanes)` *strands* of about one length.
3. With `J` buffers in the lane, buffer `j` is a permutation of the `j`th of `J` equal pieces of every strand.

Each strand is read front to back. Threads decode the next buffer while this one is used.
"""

from __future__ import annotations

import operator
import queue
import warnings
import zlib
from bisect import bisect_right
from collections.abc import Iterator
from functools import partial
from itertools import chain
from typing import Any

import numpy as np

from jax_dataloader._base.checks import Array
from jax_dataloader._base.columns import convert, ranges
from jax_dataloader._base.failures import Failure, unwrap
from jax_dataloader._base.joining import cut_rows
from jax_dataloader._base.permute import hash_key, permutation
from jax_dataloader._base.threads import count_cores
from jax_dataloader._sources.base import Chunks, Piece, Reader, Source, Want
from jax_dataloader._sources.held import Held
from jax_dataloader._sources.views import Selected
from jax_dataloader._streams.base import Blocks, Run, Stream
from jax_dataloader._streams.block import ADDRESS, INDEX, PART, POSITION, ROW, WIDTH, Block

_UNSHUFFLED = 1024  # rows decoded ahead without shuffling
_FEW_CHUNKS = 32


class _Strand:
    "Reads runs of places in turn."

    def __init__(self, chunks: Chunks, runs: Iterator[tuple[int, int]], size: int) -> None:
        self.pieces = (piece for start, stop in runs for piece in chunks.span(start, stop, size))
        self.rest: Piece | None = None

    def take(self, count: int) -> list[Piece]:
        taken = []
        while count:
            source, rows = self.rest or next(self.pieces)
            taken.append((source, rows[:count]))
            self.rest = (source, rows[count:]) if len(rows) > count else None
            count -= len(taken[-1][1])
        return taken


class _Buffer(Selected):
    """Decoded rows in the order in which they will be used. Each NumPy call may have to wait for
    the decoding threads to give up the GIL, so many batches are gathered at once."""

    def __init__(self, inner: Source, indices: Array) -> None:
        super().__init__(inner, indices)
        inner.layouts()  # has it prepare for reading, while still in a decoding thread
        self.numbers, self.gathered = np.arange(self.size), 0
        self.batches: dict[bytes, Any] = {}  # by their rows; each is handed out only once

    def extract(self, rows: Array) -> Piece:
        return self.inner.extract(self.indices[rows])

    def reader(self, want: Want) -> Reader:
        if want.form == "samples" or want.exact or want.only:
            return super().reader(want)
        return lambda rows, _: convert(self._columns(rows, want.batch_size), want.form)

    def _columns(self, rows: Array, size: int) -> Any:
        if len(rows) == size and (start := int(rows[0])) >= self.gathered:
            count = min(
                32, (1 << 20) // max(1, size * self.row_bytes) or 1, (self.size - start) // size
            )
            self.gathered = stop = start + count * size
            columns = self.inner.reader(Want("columns"))(self.indices[start:stop], None)
            batches = cut_rows(columns, list(range(0, count * size + 1, size)))
            self.batches = dict(
                zip(map(bytes, self.numbers[start:stop].reshape(count, size)), batches)
            )
        found = self.batches.pop(rows.tobytes(), None)
        return (
            self.inner.reader(Want("columns"))(self.indices[rows], None) if found is None else found
        )


class _LaneReader:
    "One lane's buffers."

    def __init__(self, stream: Chunked, run: Run) -> None:
        self.stream, self.run, bounds = stream, run, stream.chunks.bounds
        order = np.arange(len(bounds) - 1)
        if stream.buffer:
            order = permutation(len(order), hash_key(run.seed, run.epoch, "chunks"))(order)
        # Chunk `k` of this order lies at the places from `firsts[k]`, and in line from `ends[k]`.
        self.firsts, self.ends = bounds[order], np.append(0, np.diff(bounds)[order].cumsum())
        span = run.lane.span(int(bounds[-1]))
        inside = self.ends[(self.ends > span.start) & (self.ends < span.stop)]
        borders = np.array([span.start, *inside, span.stop])
        count = min(max(8, 64 // run.lane.total) if stream.buffer else 1, len(borders) - 1)
        # The first border at or after each equal share, moved so that no strand is empty.
        turn = np.arange(count + 1)
        cuts = borders.searchsorted(span.start + turn * len(span) // count) - turn
        cuts = np.minimum(np.maximum.accumulate(cuts), len(borders) - 1 - count) + turn
        self.starts, self.lengths = borders[cuts[:-1]], np.diff(borders[cuts]).tolist()
        self.count = -(-len(span) // (stream.buffer or _UNSHUFFLED))
        self.strands: list[_Strand] = []
        # Many threads hide the delay of requests, but with none to make they slow each other down.
        most = stream.chunks.threads
        self.threads = min(most, count_cores()) if stream.chunks.at_hand() else most

    def before(self, number: int) -> Array:
        "How many rows of each strand lie in the buffers before this one."
        return np.array([length * number // self.count for length in self.lengths])

    def find(self, count: int) -> int:
        "The buffer that holds the lane's row number `count`."
        return bisect_right(range(self.count + 1), count, key=lambda n: self.before(n).sum()) - 1

    def _runs(self, start: int, stop: int) -> Iterator[tuple[int, int]]:
        while start < stop:
            chunk = int(self.ends.searchsorted(start, "right")) - 1
            end, shift = (
                min(stop, int(self.ends[chunk + 1])),
                int(self.firsts[chunk] - self.ends[chunk]),
            )
            yield start + shift, end + shift
            start = end

    def fetch(self, number: int) -> Iterator[Any]:
        """Start on a buffer, once the strands are done with the one before it. The iterator's first
        item waits for the strands again, and its second for the buffer."""
        chunks, done = self.stream.chunks, self.before(number)
        counts = self.before(number + 1) - done
        self.strands = self.strands or [
            _Strand(
                chunks, self._runs(int(start + skip), int(start + length)), length // self.count + 1
            )
            for start, skip, length in zip(self.starts, done, self.lengths)
        ]
        takes = [partial(strand.take, n) for strand, n in zip(self.strands, counts.tolist()) if n]
        line = ranges(self.starts + done, counts)
        if not chunks.threads:
            return iter([None, self._mix(number, line, [take() for take in takes])])
        threads, decoded = (
            self.run.context.resources.threads(self.threads),
            queue.SimpleQueue[Any](),
        )
        outcomes = [threads.submit(operator.call, take) for take in takes]

        def mix(_: None) -> Block:
            taken = list(map(threads.wait, outcomes))
            decoded.put(next((each for each in taken if type(each) is Failure), None))
            return self._mix(number, line, [each for each in taken if type(each) is not Failure])

        return map(unwrap, map(threads.wait, [decoded, threads.submit(mix, None)]))

    def _mix(self, number: int, line: Array, taken: list[list[Piece]]) -> Block:
        pieces, run, stream = list(chain.from_iterable(taken)), self.run, self.stream
        if not pieces or sum(len(rows) for _, rows in pieces) < len(line):  # or a strand has failed
            return Block.join([])
        table = np.zeros((len(line), WIDTH), np.int64)
        table[:, PART] = np.arange(len(pieces)).repeat([len(rows) for _, rows in pieces])
        table[:, ROW] = np.concatenate([rows for _, rows in pieces])
        chunk = self.ends.searchsorted(line, "right") - 1
        places = line + (self.firsts - self.ends[:-1])[chunk]
        table[:, INDEX] = places if stream.chunks.rows is None else stream.chunks.rows[places]
        table[:, ADDRESS] = table[:, INDEX] + stream.address
        block = Block([source for source, _ in pieces], table, stream.conform).merged()
        if stream.buffer:
            key = hash_key(run.seed, run.epoch, "chunk buffer", run.lane.number, number)
            block.table = block.table.take(permutation(len(line), key)(np.arange(len(line))), 0)
        if len(block.parts) == 1 and isinstance(part := block.parts[0], Held) and part.pure:
            block.parts = [_Buffer(part, block.table[:, ROW].copy())]
            block.table[:, ROW] = np.arange(block.size)
        block.table[:, POSITION] = run.positions(int(self.before(number).sum()), len(line))
        return block


class Chunked(Stream):
    "An indexed source in chunk order, or without a `buffer` in its own order."

    counted = indexed = has_lanes = True

    def __init__(
        self, source: Source, chunks: Chunks, buffer: int | None, address: int = 0
    ) -> None:
        self.address, self.examples = address, source
        self.source, self.chunks, self.buffer, self.size = source, chunks, buffer, source.size
        self.columnar, self.runs_code = source.columnar, source.code is not None
        self.conform = chunks.conform()
        digest = zlib.crc32(
            chunks.bounds.astype("<i8").tobytes(), zlib.crc32(source.files.digest.encode())
        )
        self.digest, count = f"#{digest:08x}", len(chunks.bounds) - 1
        if buffer and count < _FEW_CHUNKS and source.size > buffer:
            warnings.warn(
                f"The data has only {count} chunks, so a shuffle buffer of {buffer:,} rows mixes its "
                f"{source.size:,} rows poorly. Unless they are stored in random order, write more "
                "files or smaller row groups, or raise shuffle_buffer.",
                stacklevel=2,
            )

    def describe(self) -> str:
        return f"chunks {self.digest} of the files' names and sizes, shuffle_buffer={self.buffer}"

    def open(self, run: Run, size: int, state: Any) -> Blocks:
        "Decoding starts at once, so that lanes and the sources of a mixture start together."
        if state >= len(run.lane.span(self.source.size)):
            return iter(())
        reader = _LaneReader(self, run)
        first = reader.find(state)

        def blocks(pending: Iterator[Any], skip: int) -> Blocks:
            for number in range(first, reader.count):
                next(current := pending)
                pending = reader.fetch(number + 1) if number + 1 < reader.count else pending
                yield next(current).take(slice(skip, None)), None
                skip = 0

        return blocks(reader.fetch(first), state - int(reader.before(first).sum()))
