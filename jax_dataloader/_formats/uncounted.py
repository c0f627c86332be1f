"""Files that are read as a stream, with no pass to count their rows.

The files are cut into *units*: pieces of a file that can be cut, and else whole files. In each pass:

1. The units are shuffled and laid end to end, and that line of bytes is cut into equal lanes.
2. A lane is cut into *tracks* likewise. A cut that falls into a whole file moves to that file's edge.
3. Each buffer takes equally many rows from every track that has any left, and is permuted.

With plain files of 60 and 40 bytes, in pieces of 20, and two lanes:

    shuffled units   B[20:40]  A[0:20]  A[40:60]  B[0:20]  A[20:40]
    lane 0           B[20:40]  A[0:20]  A[40:50]
    lane 1                              A[50:60]  B[0:20]  A[20:40]

A row belongs to the piece in which it starts. A checkpoint has each track's unit and the rows taken
of it, so a restore reads only the units that were open.
"""

from __future__ import annotations

import copy
import sys
import warnings
from collections.abc import Iterator
from dataclasses import replace
from functools import cached_property, partial
from typing import TypedDict

import numpy as np

from jax_dataloader._base.checks import Array
from jax_dataloader._base.failures import add_note, is_damage, unwrap
from jax_dataloader._base.permute import hash_key, permutation
from jax_dataloader._base.runs import ranges
from jax_dataloader._base.threads import Outcome
from jax_dataloader._formats.format import Format
from jax_dataloader._formats.source import files_digest, size_up_cache
from jax_dataloader._sources.arrow import trimmed
from jax_dataloader._sources.base import Piece, Source
from jax_dataloader._sources.held import whole
from jax_dataloader._sources.skipping import Unreadable
from jax_dataloader._sources.traits import Files
from jax_dataloader._storage.index import count_one
from jax_dataloader._storage.storage import File, threads_for
from jax_dataloader._streams.base import Blocks, Run, Stream, StreamTraits
from jax_dataloader._streams.block import ADDRESS, CHECK, POSITION, Block
from jax_dataloader._streams.chunked import Track, cut_at_borders, gathering_ahead
from jax_dataloader._streams.memory import MOST_WHOLE, BufferMeter, WholeMeter, mixes_poorly

_TRACKS, _FEWEST_TRACKS = 64, 8  # of all lanes together, and of one lane
_UNSHUFFLED = 256  # rows that are read ahead without shuffling
_SMALLEST_PIECE, _LARGEST_PIECE = 16 << 10, 16 << 20
_MOST_AT_ONCE = 1024  # rows that are decoded before their memory is measured


class UncountedFiles(Source):
    "The files and their units. As a source it only names files in errors: a row is a file's number."

    passed_over = 0  # rows that are left out of the first unit, which then is never cut

    def __init__(self, files: list[File], reader: Format, skip: bool) -> None:
        reader.check_files(files)
        size_up_cache(files)
        self.listed = files
        self.format = reader
        self.skip = skip  # a damaged file is left out from the damage on
        self.skipped: list[str] = []
        for file in files:
            if not file.size and "error" in count_one(reader, skip, file):
                self.leave_out(file, "it has 0 bytes")
        self.sizes = np.array([file.size for file in files])
        self.is_text = np.array([reader.is_text(file) for file in files])
        self.size = len(files)
        self.traits = replace(reader.traits, files=Files(files_digest(files, self.sizes.tolist())))
        self._cut(np.array([reader.can_cut(file) for file in files]))

    def _cut(self, can_cut: Array) -> None:
        sizes = self.sizes
        self.can_cut = can_cut
        piece = min(max(int(sizes.sum()) // 256, _SMALLEST_PIECE), _LARGEST_PIECE)
        counts = np.where(self.can_cut, -(-sizes // piece), sizes > 0)
        self.unit_files = np.arange(self.size).repeat(counts)
        self.unit_starts = ranges(np.zeros_like(counts), counts) * piece
        left = sizes[self.unit_files] - self.unit_starts
        self.unit_sizes = np.where(self.can_cut[self.unit_files], np.minimum(left, piece), left)

    @property
    def may_have_quotes(self) -> bool:
        "Whether plain text stays whole, since its values may span lines."
        return bool((self.is_text & ~self.can_cut).any())

    def with_all_text_cut(self) -> UncountedFiles:
        "As states of formats 1 to 4 count their bytes."
        files = copy.copy(self)
        files._cut(self.can_cut | self.is_text)
        return files

    def cutting_advice(self) -> str:
        if not self.may_have_quotes:
            return ""
        return " If no value is in quotes, pass csv={'quote': None}: the files can then be cut."

    def where(self, row: int) -> tuple[str, str]:
        return self.listed[row].url, ""

    def leave_out(self, file: File, cause: object) -> None:
        if file.url not in self.skipped:
            self.skipped.append(file.url)
            warnings.warn(
                f"Skipped the rest of {file.url}: {cause}. See dataset.skipped.", stacklevel=2
            )

    def _in_stored_order(self) -> _ByteTrack:
        line = _Line(self, np.arange(len(self.unit_sizes)))
        return _ByteTrack(line, 0, 0, int(line.bounds[-1]), 1)

    def first_row_bytes(self) -> int:
        "About how large its first few rows are once they are read."
        taken = self._in_stored_order().take(4)
        sizes = [source.held_bytes() // max(source.size, 1) for _, (source, _) in taken]
        return max(sizes, default=0)

    def after(self, count: int) -> UncountedFiles:
        "The files without their first rows, which are read to find where they end."
        track = self._in_stored_order()
        for first in range(0, count, _UNSHUFFLED):
            if not track.take(min(count - first, _UNSHUFFLED)):
                break
        unit = track.line.unit_at(track.start)
        rest = copy.copy(self)
        rest.unit_files = self.unit_files[unit:]
        rest.unit_starts = self.unit_starts[unit:]
        rest.unit_sizes = self.unit_sizes[unit:]
        rest.passed_over = track.taken
        return rest

    def is_cuttable(self, unit: int) -> bool:
        return bool(self.can_cut[self.unit_files[unit]]) and not (unit == 0 and self.passed_over)

    def buffer_for_few_files(self) -> int | None:
        "One that holds all the rows, if the files are too few to be mixed in the usual one."
        total = int(self.sizes.sum())
        largest = int(self.sizes[~(self.is_text & self.can_cut)].max(initial=0))
        if not mixes_poorly(largest, total):
            return None
        if total > MOST_WHOLE:
            raise ValueError(
                f"The files are too few to be shuffled in a buffer, and at {total / 1e9:,.1f} GB too "
                "large to be shuffled whole. Write them once with dataset.save(folder), and read that. "
                "Or if their rows are stored in random order, pass shuffle_buffer=10_000."
                + self.cutting_advice()
            )
        return sys.maxsize


class _Line:
    "The units of one pass, end to end."

    def __init__(self, files: UncountedFiles, order: Array) -> None:
        self.files = files
        self.order = order
        self.bounds = np.append(0, files.unit_sizes[order].cumsum())

    def unit_at(self, byte: int) -> int:
        return int(self.bounds.searchsorted(byte, "right")) - 1

    def _movable(self, byte: int) -> int:
        "The nearest byte at which the line can be cut."
        unit = self.unit_at(byte)
        if unit == len(self.order) or self.files.is_cuttable(self.order[unit]):
            return byte
        before, after = self.bounds[unit : unit + 2].tolist()
        return int(before if byte - before < after - byte else after)

    def cuts(self, start: int, stop: int, count: int) -> list[int]:
        if not self.files.can_cut.any():  # then each part must get a file, if there are enough
            borders = self.bounds[(self.bounds >= start) & (self.bounds <= stop)]
            return list(cut_at_borders(borders, max(min(count, len(borders) - 1), 1)).tolist())
        return [self._movable(start + i * (stop - start) // count) for i in range(count + 1)]

    def part(self, start: int, stop: int) -> tuple[int, range]:
        "The file, and its bytes, from a byte of the line to the end of that unit or to `stop`."
        unit = self.unit_at(start)
        first = int(self.files.unit_starts[self.order[unit]] + start - self.bounds[unit])
        length = min(stop, int(self.bounds[unit + 1])) - start
        return int(self.files.unit_files[self.order[unit]]), range(first, first + length)


class _ByteTrack(Track):
    "Reads the bytes of a line from `start` to `stop`, after `taken` rows of the first part."

    def __init__(self, line: _Line, start: int, taken: int, stop: int, fewest: int) -> None:
        self.fewest = fewest  # rows that are read at a time
        self.line = line
        self.start = start
        self.taken = taken
        self.stop = stop
        self.sources: Iterator[Source] | None = None  # of the current part

    def _read(self, number: int, part: range, size: int) -> Iterator[Source]:
        files = self.line.files
        file = files.listed[number]
        is_first = self.line.order[self.line.unit_at(self.start)] == 0
        skip = self.taken + (files.passed_over if is_first else 0)
        try:
            file.check_unchanged()
            yield from files.format.stream(file, part, skip, size)
            file.check_unchanged()
        except Exception as error:
            explained = files.format.explain(file, error)
            if part.start and files.is_text[number]:
                add_note(
                    explained, f"Lines are counted from about byte {part.start:,} of the file."
                )
            if not is_damage(explained):
                raise explained  # noqa: B904
            if files.skip:
                files.leave_out(file, explained)
            else:  # one row stands for the rest, so that the loader may skip it
                yield Unreadable(explained, 1, files.traits)

    def take(self, count: int, meter: BufferMeter | None = None) -> list[tuple[int, Piece]]:
        "Up to `count` rows, each piece with its file's number."
        found = []
        while count and self.start < self.stop:
            number, part = self.line.part(self.start, self.stop)
            size = min(max(count, self.fewest), _MOST_AT_ONCE)
            self.sources = self.sources or self._read(number, part, size)
            if not self.rest and (source := next(self.sources, None)):
                self.rest = whole(source)
            ended = self.rest is None
            if self.rest:
                source, rows = self._take_from(self.rest, count, meter)
                found.append((number, (source, rows)))
                self.taken += len(rows)
                count -= len(rows)
                ended = isinstance(source, Unreadable)
            if ended:
                self.start += len(part)
                self.taken = 0
                self.sources = None
        return found


class FilesCheckpoint(TypedDict):
    tracks: list[list[int]]  # each one's byte in the line, and its rows taken from there
    count: int  # the rows before the buffer


class Uncounted(Stream[FilesCheckpoint | None]):
    first = 0  # rows of the stored order that are left out

    def __init__(
        self,
        files: UncountedFiles,
        buffer: int | None,
        address: int,
        large_rows: bool = False,
        limited: bool = False,  # The user hasn't chosen the buffer, so its memory has a limit
    ) -> None:
        self.limited = limited
        self.large_rows = large_rows
        self.files = files
        self.buffer = buffer
        self.address = address
        self.traits = StreamTraits(stacked=files.traits.stacked, uses_buffer=buffer is not None)

    def describe(self) -> str:
        buffer = "all" if self.buffer == sys.maxsize else self.buffer
        text = f"files #{self.files.traits.files.digest} by name and size, shuffle_buffer={buffer}"
        return f"after {self.first} rows, {text}" if self.first else text

    def after(self, count: int) -> Uncounted:
        rest = Uncounted(self.files, self.buffer, self.address, self.large_rows, self.limited)
        rest.first = self.first + count
        return rest

    @cached_property
    def _rest(self) -> UncountedFiles:
        return self.files.after(self.first) if self.first else self.files

    def _tracks(self, run: Run, state: FilesCheckpoint | None) -> list[_ByteTrack]:
        order = np.arange(len(self._rest.unit_sizes))
        lanes = run.lane.total
        if len(order) < lanes and not self.files.can_cut.any() and lanes > 1:
            raise ValueError(
                f"There are {len(order)} files for {lanes} lanes, and they can be read only from their "
                "start. Write more files, lower num_lanes, or omit count=False."
                + self.files.cutting_advice()
            )
        if self.buffer:
            order = permutation(len(order), hash_key(run.seed, run.epoch, "files"))(order)
        line = _Line(self._rest, order)
        place = (run.lane.number + run.lane.passes) % lanes
        start, stop = line.cuts(0, int(line.bounds[-1]), lanes)[place : place + 2]
        wanted = max(_FEWEST_TRACKS, _TRACKS // lanes) if self.buffer else 1
        if self.buffer and self.large_rows:  # a buffer holds a row of every track
            wanted = min(wanted, self.buffer)
        cuts = line.cuts(start, stop, wanted)
        starts = state["tracks"] if state else [[cut, 0] for cut in cuts[:-1]]
        fewest = 1 if self.large_rows else 64
        return [
            _ByteTrack(line, at, taken, end, fewest) for (at, taken), end in zip(starts, cuts[1:])
        ]

    def _block(self, run: Run, count: int, taken: list[tuple[int, Piece]]) -> Block:
        pieces = [trimmed(piece) if len(taken) > 1 else piece for _, piece in taken]
        block = Block.join([Block.of(*piece) for piece in pieces])
        sizes = [len(rows) for _, (_, rows) in taken]
        block.table[:, ADDRESS] = np.repeat([self.address + number for number, _ in taken], sizes)
        block.table[:, CHECK] = block.table[:, ADDRESS] - self.address
        block = block.merged()
        if self.buffer:
            key = hash_key(run.seed, run.epoch, "file buffer", run.lane.number, count)
            block = block.take(permutation(block.size, key)(np.arange(block.size)))
        block.table[:, POSITION] = run.positions(count, block.size)
        return gathering_ahead(block)

    def _meter(self) -> BufferMeter | None:
        if self.buffer == sys.maxsize:
            return WholeMeter(self.buffer)
        return BufferMeter(self.buffer) if self.buffer and self.limited else None

    def open(self, run: Run, size: int, state: FilesCheckpoint | None) -> Blocks[FilesCheckpoint]:
        tracks = self._tracks(run, state)
        threads = run.context.resources.threads(threads_for(self.files.listed[:1]))
        wait = partial(threads.wait, timeout=run.context.resources.timeout)

        def fetch(count: int) -> tuple[FilesCheckpoint, list[Outcome]]:
            checkpoint = FilesCheckpoint(tracks=[[t.start, t.taken] for t in tracks], count=count)
            live = [track for track in tracks if track.start < track.stop]
            share = max((self.buffer or _UNSHUFFLED) // max(len(live), 1), 1)
            meter = self._meter()
            return checkpoint, [
                threads.submit(partial(track.take, meter=meter), share) for track in live
            ]

        def blocks(checkpoint: FilesCheckpoint, outcomes: list[Outcome]) -> Blocks[FilesCheckpoint]:
            while outcomes:
                taken = [piece for each in outcomes for piece in unwrap(wait(each))]
                current = checkpoint
                checkpoint, outcomes = fetch(current["count"] + sum(len(p[1]) for _, p in taken))
                if taken:
                    yield self._block(run, current["count"], taken), current

        return blocks(*fetch(state["count"] if state else 0))
