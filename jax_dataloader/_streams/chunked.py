"""Shuffle data that is cheap to read only in runs.

The order is a pure function of the position:

1. The shuffled chunks are laid end to end, and cut into lanes that are equal to within a row.
2. A lane is cut, at chunk borders, into `max(8, 64 // num_lanes)` *tracks* of about one length.
3. With `J` buffers in the lane, buffer `j` is a permutation of the `j`th of `J` equal pieces of every
   track.

Say a lane has the chunks A, B, C and D of two rows each, and two tracks and two buffers:

    shuffled chunks   C0 C1 A0 A1 | D0 D1 B0 B1
    buffer 0          C0 C1 D0 D1, permuted
    buffer 1          A0 A1 B0 B1, permuted

So each track is read front to back, and each buffer has rows from all over the data. Threads decode
the next buffer while this one is used. A row's *turn* is its number in the line of shuffled chunks,
and its *place* is its number in the chunks as they are stored.
"""

from __future__ import annotations

import operator
import queue
import zlib
from bisect import bisect_right
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from itertools import chain
from typing import Any, Generic, NamedTuple, TypeVar

import numpy as np

from jax_dataloader._base.checks import Array
from jax_dataloader._base.failures import Failure, unwrap
from jax_dataloader._base.permute import Lookup, hash_key, permutation
from jax_dataloader._base.runs import ranges
from jax_dataloader._base.threads import count_cores
from jax_dataloader._columns.columns import convert
from jax_dataloader._columns.joining import cut_rows
from jax_dataloader._sources.base import Chunks, Piece, Reader, Source, Want
from jax_dataloader._sources.held import Held
from jax_dataloader._sources.views import Selected
from jax_dataloader._streams.base import Blocks, Run, Stream, StreamTraits
from jax_dataloader._streams.block import ADDRESS, INDEX, PART, POSITION, ROW, WIDTH, Block
from jax_dataloader._streams.memory import BufferMeter

T = TypeVar("T")

_UNSHUFFLED = 1024  # rows decoded ahead without shuffling
_UNSHUFFLED_BYTES = 32 << 20
_TRACKS = 64  # of all lanes together
_FEWEST_TRACKS = 8  # of one lane
_GATHER_BYTES = 1 << 20
_MOST_GATHERED = 32  # batches
_MEASURED = 1280  # rows that are decoded at a time, at most, for a buffer with a limit


class Track:
    "Reads one stretch of a lane, as many rows at a time as it is asked for."

    rest: Piece | None = None  # what is left of the last piece

    def _take_from(self, piece: Piece, count: int, meter: BufferMeter | None) -> Piece:
        "Up to `count` rows of a piece. The others become the `rest`."
        source, rows = piece
        taken = source, rows[:count]
        if meter:
            meter.add(taken)
        self.rest = (source, rows[count:]) if len(rows) > count else None
        return taken


class _ChunkTrack(Track):
    "Reads runs of places in turn."

    def __init__(self, chunks: Chunks, runs: Iterator[tuple[int, int]], size: int) -> None:
        self.pieces = (piece for start, stop in runs for piece in chunks.span(start, stop, size))

    def take(self, count: int, meter: BufferMeter | None) -> list[Piece]:
        taken = []
        while count:
            source, rows = self._take_from(self.rest or next(self.pieces), count, meter)
            taken.append((source, rows))
            count -= len(rows)
        return taken


class _Buffer(Selected):
    """Decoded rows in the order in which they will be used. Each NumPy call may have to wait for
    the decoding threads to give up the GIL, so many batches are gathered at once."""

    def __init__(self, inner: Source, indices: Array) -> None:
        super().__init__(inner, indices)
        self.order = indices
        inner.layouts()  # has it prepare for reading, while still in a decoding thread
        self.numbers = np.arange(self.size)
        self.gathered = 0  # the rows before this one were gathered already
        self.batches: dict[bytes, Any] = {}  # by their rows; each is handed out only once

    def extract(self, rows: Array) -> Piece:
        return self.inner.extract(self.order[rows])

    def reader(self, want: Want) -> Reader:
        if want.form == "samples" or want.exact or want.only:
            return super().reader(want)
        return lambda rows, _: convert(self._columns(rows, want.batch_size), want.form)

    def _read(self, rows: Array | slice) -> Any:
        return self.inner.reader(Want("columns"))(self.order[rows], None)

    def _gather(self, start: int, size: int) -> None:
        "Read the next batches of `size` rows."
        fitting = max(1, _GATHER_BYTES // max(1, size * self.row_bytes))
        count = min(fitting, _MOST_GATHERED, (self.size - start) // size)
        self.gathered = stop = start + count * size
        batches = cut_rows(self._read(slice(start, stop)), list(range(0, count * size + 1, size)))
        rows_of_each = self.numbers[start:stop].reshape(count, size)
        self.batches = dict(zip(map(bytes, rows_of_each), batches))

    def _columns(self, rows: Array, size: int) -> Any:
        if len(rows) == size and self.gathered <= rows[0] <= self.size - size:
            self._gather(int(rows[0]), size)
        found = self.batches.pop(rows.tobytes(), None)
        return self._read(rows) if found is None else found


def gathering_ahead(block: Block) -> Block:
    "The same rows, to be gathered many batches at a time if they are plain copies."
    part, *others = block.parts
    if others or not (isinstance(part, Held) and part.traits.pure):
        return block
    buffer = _Buffer(part, block.table[:, ROW].copy())
    return Block([buffer], block.tagged(ROW, np.arange(block.size)).table, block.conform)


class Fetch(NamedTuple, Generic[T]):
    "A buffer on its way."

    wait_for_decoding: Callable[[], object]  # after which the tracks are free for the next buffer
    wait_for_buffer: Callable[[], T]


def cut_at_borders(borders: Array, count: int) -> Array:
    "Of the `borders` of a lane's chunks, those at which its `count` tracks start, and its end."
    first = borders[0]
    last = borders[-1]
    numbers = np.arange(count + 1)
    cuts = borders.searchsorted(first + numbers * (last - first) // count)
    # Move the cuts so that each track has a chunk.
    spare = np.maximum.accumulate(cuts - numbers)
    spare = np.minimum(spare, len(borders) - 1 - count)
    chosen: Array = borders[spare + numbers]
    return chosen


class LaneReader:
    "One lane's buffers."

    def __init__(self, stream: Chunked, run: Run) -> None:
        self.stream = stream
        self.run = run
        bounds = stream.chunks.bounds
        order = np.arange(len(bounds) - 1)
        if stream.buffer:
            order = permutation(len(order), hash_key(run.seed, run.epoch, "chunks"))(order)
        self.first_places = bounds[order]  # of each chunk in that order
        self.first_turns = np.append(0, np.diff(bounds)[order].cumsum())  # and then the end

        span = run.lane.span(int(bounds[-1]))
        inside = (self.first_turns > span.start) & (self.first_turns < span.stop)
        borders = np.array([span.start, *self.first_turns[inside], span.stop])
        wanted = max(_FEWEST_TRACKS, _TRACKS // run.lane.total) if stream.buffer else 1
        if stream.buffer and stream.large_rows:  # a buffer holds a row of every track
            wanted = min(wanted, stream.buffer)
        cuts = cut_at_borders(borders, min(wanted, len(borders) - 1))
        self.track_starts = cuts[:-1]
        self.track_lengths = np.diff(cuts).tolist()
        self.tracks: list[_ChunkTrack] = []
        fitting = _UNSHUFFLED_BYTES // max(stream.chunks.row_bytes, 1)
        ahead = min(max(fitting, 16), _UNSHUFFLED)
        self.buffer_count = -(-len(span) // (stream.buffer or ahead))

        self.thread_count = stream.chunks.threads
        if stream.chunks.at_hand():  # with no requests to wait for, many threads slow each other
            self.thread_count = min(self.thread_count, count_cores())

    def rows_before(self, number: int) -> Array:
        "How many rows of each track lie in the buffers before this one."
        return np.array([length * number // self.buffer_count for length in self.track_lengths])

    def find(self, count: int) -> int:
        "The buffer that holds the lane's row number `count`."
        numbers = range(self.buffer_count + 1)
        return bisect_right(numbers, count, key=lambda n: self.rows_before(n).sum()) - 1

    def _runs(self, start: int, stop: int) -> Iterator[tuple[int, int]]:
        "The turns from `start` to `stop`, as runs of places."
        while start < stop:
            chunk = int(self.first_turns.searchsorted(start, "right")) - 1
            end = min(stop, int(self.first_turns[chunk + 1]))
            shift = int(self.first_places[chunk] - self.first_turns[chunk])
            yield start + shift, end + shift
            start = end

    def _open_tracks(self, skips: Array) -> None:
        for start, skip, length in zip(self.track_starts, skips, self.track_lengths):
            runs = self._runs(int(start + skip), int(start + length))
            size = self.stream.rows_at_a_time(length // self.buffer_count + 1)
            self.tracks.append(_ChunkTrack(self.stream.chunks, runs, size))

    def fetch(self, number: int) -> Fetch[Block]:
        "Start on a buffer. The one before it must have been decoded."
        return self.decode(number, partial(self._mix, number))

    def decode(self, number: int, assemble: Callable[[list[Piece]], T]) -> Fetch[T]:
        "As `fetch`, for what `assemble` makes of the tracks' pieces."
        done = self.rows_before(number)
        counts = self.rows_before(number + 1) - done
        if not self.tracks:
            self._open_tracks(done)
        meter = self.stream.meter()
        wanted = zip(self.tracks, counts.tolist())
        takes = [partial(track.take, count, meter) for track, count in wanted if count]
        if self.thread_count:
            return self._fetch_in_threads(takes, assemble)
        buffer = assemble([piece for take in takes for piece in take()])
        return Fetch(lambda: None, lambda: buffer)

    def _fetch_in_threads(
        self, takes: Sequence[Callable[[], list[Piece]]], assemble: Callable[[list[Piece]], T]
    ) -> Fetch[T]:
        resources = self.run.context.resources
        threads = resources.threads(self.thread_count)
        outcomes = [threads.submit(operator.call, take) for take in takes]
        decoded: queue.SimpleQueue[Failure | None] = queue.SimpleQueue()

        def mix(_: None) -> T | None:
            taken = [threads.wait(outcome) for outcome in outcomes]
            failure = next((each for each in taken if type(each) is Failure), None)
            decoded.put(failure)
            return None if failure else assemble(list(chain.from_iterable(taken)))

        mixed = threads.submit(mix, None)
        wait = partial(threads.wait, timeout=resources.timeout)
        return Fetch(lambda: unwrap(wait(decoded)), lambda: unwrap(wait(mixed)))

    def _row_numbers(self, turns: Array) -> Array:
        chunk = self.first_turns.searchsorted(turns, "right") - 1
        places: Array = turns + (self.first_places - self.first_turns[:-1])[chunk]
        rows = self.stream.chunks.rows
        return places if rows is None else rows[places]

    def table(self, turns: Array, parts: Array, rows: Array) -> Array:
        "A block's table, for the rows of these turns."
        table = np.zeros((len(turns), WIDTH), np.int64)
        table[:, PART] = parts
        table[:, ROW] = rows
        table[:, INDEX] = self._row_numbers(turns)
        table[:, ADDRESS] = table[:, INDEX] + self.stream.address
        return table

    def order(self, number: int, size: int) -> Lookup:
        "Of a buffer's rows."
        run = self.run
        key = hash_key(run.seed, run.epoch, "chunk buffer", run.lane.number, number)
        return permutation(size, key)

    def _mix(self, number: int, pieces: list[Piece]) -> Block:
        "A buffer, from what the tracks have given."
        if not pieces:
            return Block.join([])
        done = self.rows_before(number)
        turns = ranges(self.track_starts + done, self.rows_before(number + 1) - done)
        parts = np.arange(len(pieces)).repeat([len(rows) for _, rows in pieces])
        table = self.table(turns, parts, np.concatenate([rows for _, rows in pieces]))
        block = Block([source for source, _ in pieces], table, self.stream.conform).merged()
        if self.stream.buffer:
            order = self.order(number, block.size)(np.arange(block.size))
            block.table = block.table.take(order, 0)
        block.table[:, POSITION] = self.run.positions(int(done.sum()), block.size)
        return gathering_ahead(block)


class Chunked(Stream[int]):
    "An indexed source in chunk order, or without a `buffer` in its own order."

    def __init__(
        self,
        source: Source,
        chunks: Chunks,
        buffer: int | None,
        address: int = 0,
        limited: bool = False,  # The buffer is the default one, so its memory has a limit
        large_rows: bool = False,  # The buffer is small because its rows are large
    ) -> None:
        self.limited = limited
        self.large_rows = large_rows
        self.source = source
        self.chunks = chunks
        self.buffer = buffer
        self.address = address
        self.traits = StreamTraits.of_rows(source, has_lanes=True, uses_buffer=buffer is not None)
        self.conform = chunks.conform()
        of_files = zlib.crc32(source.traits.files.digest.encode())
        self.digest = f"#{zlib.crc32(chunks.bounds.astype('<i8').tobytes(), of_files):08x}"

    @property
    def size(self) -> int:
        return self.source.size

    def meter(self) -> BufferMeter | None:
        return BufferMeter(self.buffer) if self.buffer and self.limited else None

    def rows_at_a_time(self, share: int) -> int:
        "That a track decodes, if it gives so many to each buffer."
        return min(share, _MEASURED) if self.buffer and self.limited else share

    def describe(self) -> str:
        return f"chunks {self.digest} of the files' names and sizes, shuffle_buffer={self.buffer}"

    def open(self, run: Run, size: int, state: int) -> Blocks[None]:
        "Decoding starts at once, so that lanes and the sources of a mixture start together."
        if state >= len(run.lane.span(self.source.size)):
            return iter(())
        reader = LaneReader(self, run)
        first = reader.find(state)

        def blocks(upcoming: Fetch[Block], skip: int) -> Blocks[None]:
            for following in range(first + 1, reader.buffer_count + 1):
                current = upcoming
                current.wait_for_decoding()
                if following < reader.buffer_count:
                    upcoming = reader.fetch(following)
                yield current.wait_for_buffer().take(slice(skip, None)), None
                skip = 0

        return blocks(reader.fetch(first), state - int(reader.rows_before(first).sum()))
