"""Any number of rows for each row.

The workers call the function on a few inputs at a time, and collect its rows up to a limit. If an
input has more, the loader's own process goes on with it as rows are wanted. The rows are then taken
in *windows*, which are shuffled if asked for. With windows of 4, and inputs of 3, 0 and 6 rows:

    rows       a0 a1 a2 c0 | c1 c2 c3 c4 | c5 ...
    starts at  input a     | c, offset 1 | c, offset 5
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from functools import partial
from itertools import islice
from typing import Any, TypedDict, cast

import numpy as np

from jax_dataloader._base.checks import Array
from jax_dataloader._base.draws import Draws, Visit
from jax_dataloader._base.failures import Misuse, add_note, is_damage
from jax_dataloader._base.marks import Mark
from jax_dataloader._base.naming import name_rows
from jax_dataloader._base.permute import hash_key
from jax_dataloader._base.tasks import Task
from jax_dataloader._columns.tree import snapshot
from jax_dataloader._sources.base import Source, Want
from jax_dataloader._sources.held import Items
from jax_dataloader._sources.traits import joint_lists
from jax_dataloader._steps.filter import BlockWork, Kept, Processed, report_skipped
from jax_dataloader._steps.map import Step
from jax_dataloader._streams.base import Blocks, Run, StreamStep
from jax_dataloader._streams.block import CHECK, PART, POSITION, ROW, Block
from jax_dataloader._streams.cursor import Cursor
from jax_dataloader._streams.groups import GROUP, shuffled_groups, shuffled_rows
from jax_dataloader._streams.memory import BufferMeter

_UNSHUFFLED = 64  # rows in a window
_MOST_ROWS, _MOST_BYTES = 4096, 16 << 20  # that a worker collects for one block of inputs
_AT_A_TIME = 16  # rows that are asked of the function


class Expansion:
    "The rows of one input: the `first` ones, and a way to get the others."

    def __init__(self, step: Step, sample: object, visit: Visit) -> None:
        self.step = step
        self.sample = sample
        self.visit = visit
        self.first: list[Any] = []
        self.error: str | None = None  # that cut the rows short, if errors are skipped
        self.finished = False
        self.running: tuple[Draws, Iterator[Any]] | None = None

    def __getstate__(self) -> dict[str, object]:
        "A generator can't be sent. The function is then called again, and its first rows passed over."
        return {**vars(self), "running": None, "sample": None if self.finished else self.sample}

    def _call(self) -> Iterator[Any]:
        rows = self.step.fn(snapshot(self.sample, deep=True))
        if isinstance(rows, str | bytes | Mapping) or not np.iterable(rows):
            raise Misuse(
                f"flat_map's function must give rows, but returned a {type(rows).__name__}. Return a "
                "list of them, or yield each."
            )
        yield from islice(rows, len(self.first), None) if self.first else rows

    def more(self, skip_errors: bool) -> list[Any]:
        "The next few rows."
        visit = self.visit
        key = (visit.seed, visit.epoch, *self.step.purpose, visit.positions[0])
        self.running = self.running or (Draws(key), self._call())
        draws, rows = self.running
        found = []
        try:
            with draws:
                for row in islice(rows, _AT_A_TIME):
                    found.append(snapshot(row))
        except Exception as error:
            if not (skip_errors and is_damage(error)):
                add_note(error, f"Raised by flat_map's function on {name_rows(visit.rows)}.")
                raise
            self.error = repr(error)
        self.finished = len(found) < _AT_A_TIME
        return found

    def rows(self, skip_errors: bool) -> Iterator[Any]:
        yield from self.first
        while not self.finished:
            yield from self.more(skip_errors)


class Expand(BlockWork):
    "Gives an `Expansion` for each input that has rows."

    block_rows = 16

    def __init__(self, step: Step) -> None:
        self.step = step

    def process(self, source: Source, rows: Array, visit: Visit, skipped: dict[int, str]) -> Kept:
        samples, read = self.read(source, Want("samples"), rows, visit, skipped)
        kept = {}
        count = size = 0
        for place, sample in zip(read.tolist(), samples or ()):
            expansion = Expansion(self.step, sample, visit.select(slice(place, place + 1)))
            while not expansion.finished and count < _MOST_ROWS and size < _MOST_BYTES:
                found = expansion.more(self.skip)
                expansion.first += found
                count += len(found)
                size += len(found) * Items(found[:1]).held_bytes()
            if expansion.error:
                skipped[place] = expansion.error
            if expansion.first or not expansion.finished:
                kept[place] = expansion
        lists = source.traits.lists_after_a_function
        return Kept(np.array(list(kept), np.int64), Items(list(kept.values()), lists=lists))


class FlatCheckpoint(TypedDict):
    inner: Mark  # at the window's first input
    offset: int  # that input's rows in earlier windows
    count: int  # the rows before the window


class _Reader:
    "Takes windows of rows from the inputs in turn."

    def __init__(self, cursor: Cursor, run: Run, offset: int, skip_errors: bool) -> None:
        self.cursor = cursor
        self.run = run
        self.offset = offset  # rows taken of the cursor's next input
        self.skip_errors = skip_errors
        self.rows: Iterator[Any] | None = None  # the others of that input

    def _take(self, inputs: Block, place: int, count: int) -> list[Any]:
        part, row = inputs.table[place, [PART, ROW]].tolist()
        expansion = cast(Items, inputs.parts[part]).items[row]
        self.rows = self.rows or islice(expansion.rows(self.skip_errors), self.offset, None)
        found = list(islice(self.rows, count))
        if expansion.error:
            task = Task(self.run.context.seed, self.run.context.epoch, 0, 0, inputs)
            report_skipped(
                self.run, task, {place: expansion.error}, self.cursor.stream.traits.mixed
            )
        return found

    def window(self, size: int, meter: BufferMeter | None) -> Block:
        "Each row has its input's identity."
        rows: list[Any] = []
        tables = []
        traits = []
        while len(rows) < size and self.cursor.has_rows():
            inputs = self.cursor.rest()
            traits += [part.traits for part in inputs.parts]
            counts = np.zeros(inputs.size, np.int64)
            finished = 0
            while finished < inputs.size and len(rows) < size:
                wanted = min(size - len(rows), _UNSHUFFLED)
                found = self._take(inputs, finished, wanted)
                rows += found
                counts[finished] += len(found)
                self.offset += len(found)
                if meter and len(rows) >= meter.rows + _AT_A_TIME:  # the last stands for the others
                    meter.add((Items(rows[-1:]), np.zeros(len(rows) - meter.rows, np.int64)))
                if len(found) < wanted:
                    self.rows = None
                    self.offset = 0
                    finished += 1
            self.cursor.take(finished)
            tables.append(inputs.table.repeat(counts, 0))
        table = np.concatenate(tables)
        table[:, PART] = 0
        table[:, ROW] = np.arange(len(rows))
        table[:, CHECK] = table[:, POSITION]
        return Block([Items(rows, lists=joint_lists(traits))], table)


def _first_row(step: Step, row: object) -> Any:
    for first in step.fn(row):
        return first
    raise Misuse(
        "A short batch is filled with a packed row of padding, but flat_map's function gave no row "
        "for that. Let it give one, or pass drop_last=True in place of pad_batches."
    )


def _first_rows(expansions: Processed) -> Source:
    "The filler of packed rows goes through the function too."
    step = cast(Expand, expansions.job.first).step
    first = Step(partial(_first_row, step), False, *step.purpose)
    return first(cast(Source, expansions.traits.filler))


class FlatMapped(StreamStep[FlatCheckpoint | None]):
    inner_key = "inner"

    def __init__(
        self,
        expansions: Processed,
        buffer: int | None,
        limited: bool,  # The buffer is the default one, so its memory has a limit
        together: bool,
        skip_errors: bool,
    ) -> None:
        super().__init__(
            expansions,
            stacked=False,
            packed=False,
            examples=None,
            filler=expansions.traits.filler and _first_rows(expansions),
            together=together,
            uses_buffer=buffer is not None or expansions.traits.uses_buffer,
        )
        self.buffer = buffer
        self.limited = limited
        self.skip_errors = skip_errors

    @property
    def period(self) -> None:
        return None

    def describe(self) -> str:
        return f"{self.inner.describe()}, its rows with shuffle_buffer={self.buffer}"

    def _shuffled(self, window: Block, run: Run, first: int) -> Block:
        key = hash_key(run.seed, run.epoch, "flat_map", run.lane.number, first)
        if self.traits.together:
            return shuffled_groups(window, key, first > 0, window.size == self.buffer)
        return shuffled_rows(window, key)

    def open(self, run: Run, size: int, state: FlatCheckpoint | None) -> Blocks[FlatCheckpoint]:
        cursor = Cursor(self.inner, run, size, state["inner"] if state else None)
        reader = _Reader(cursor, run, state["offset"] if state else 0, self.skip_errors)
        count = state["count"] if state else 0
        while cursor.has_rows():
            checkpoint = FlatCheckpoint(inner=cursor.mark(), offset=reader.offset, count=count)
            meter = BufferMeter(self.buffer) if self.buffer and self.limited else None
            block = reader.window(self.buffer or _UNSHUFFLED, meter)
            block.table[:, POSITION] = run.positions(count, block.size)
            if not self.inner.traits.together:  # else the rows stay in their input's group
                block.table[:, GROUP] = block.table[:, CHECK] + 1 if self.traits.together else 0
            if self.buffer:
                block = self._shuffled(block, run, count)
            count += block.size
            yield block, checkpoint
