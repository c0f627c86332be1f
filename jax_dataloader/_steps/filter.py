"""Steps whose work on each block runs on the workers, and may drop rows.

A block that can be read again cheaply stays where it is, and only the choice of rows comes back.
Where reading ran the user's code, the results come back too, so that it runs once for each row.
"""

from __future__ import annotations

import warnings
from collections import deque
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple, TypedDict, cast

import numpy as np

from jax_dataloader._base.checks import Array
from jax_dataloader._base.draws import Visit
from jax_dataloader._base.failures import unwrap
from jax_dataloader._base.marks import Mark
from jax_dataloader._base.naming import Where
from jax_dataloader._base.tasks import Lane, Shared, Task
from jax_dataloader._columns.tree import to_numpy
from jax_dataloader._runners.base import Job
from jax_dataloader._sources.base import Source, Want
from jax_dataloader._sources.held import Columns, Items, whole
from jax_dataloader._sources.skipping import identify, read_skipping
from jax_dataloader._steps.calls import before_collating
from jax_dataloader._steps.map import Step
from jax_dataloader._streams.base import REGROUPED, Blocks, Run, Stream, StreamStep
from jax_dataloader._streams.block import BUCKET, INDEX, ORIGIN, PART, ROW, Block
from jax_dataloader._streams.cursor import Cursor

_MOST_AHEAD = 1024  # blocks
_SILENT_ROWS = 1_000_000  # dropped in a row from endless data of unknown size, before a warning


class Kept(NamedTuple):
    "What is left of some rows."

    places: Array
    held: Source | None = None  # just those rows, if they are now held anew
    buckets: Array | None = None


class BlockWork(Shared):
    "A job's one stage: what a step does to the rows of each part of a block."

    skip = False  # rows that can't be read are left out
    where: Where | None = None
    block_rows: int | None = None  # if it needs another number than the usual

    def read(
        self, source: Source, want: Want, rows: Array, visit: Visit, skipped: dict[int, str]
    ) -> tuple[Any, Array]:
        "The data, and the places in `rows` that it comes from. The others go into `skipped`."
        if not self.skip or source.traits.pure:
            return source.reader(want)(rows, visit), np.arange(len(rows))
        data, kept, errors = read_skipping(source, want, rows, visit)
        skipped.update(errors)
        return data, kept

    def hold(
        self, source: Source, rows: Array, visit: Visit, skipped: dict[int, str]
    ) -> tuple[Source | None, Array]:
        "As `read`, giving a source of the rows in the form that a plain collate_fn would get."
        stacked = source.traits.stacked
        data, read = self.read(
            source, Want("columns" if stacked else "samples"), rows, visit, skipped
        )
        if not len(read):
            return None, read
        return Columns(data, len(read)) if stacked else Items(data, lists=source.traits.lists), read

    def process(self, source: Source, rows: Array, visit: Visit, skipped: dict[int, str]) -> Kept:
        raise NotImplementedError

    def __call__(self, task: Task) -> tuple[list[Kept], dict[int, str]]:
        results = []
        skipped = dict[int, str]()
        visit = task.visit(self.where)
        for picks, part in cast(Block, task.rows).by_part():
            errors: dict[int, str] = {}
            kept = self.process(
                part.parts[0], part.table[:, ROW].copy(), visit.select(picks), errors
            )
            results.append(kept._replace(places=picks[kept.places]))
            skipped.update({int(picks[place]): error for place, error in errors.items()})
        return results, skipped


def report_skipped(run: Run, task: Task, errors: Mapping[int, str], mixed: bool) -> None:
    "Tell the loader of the rows of a task's block that couldn't be read."
    if run.context.report_skipped is None:
        return
    table = cast(Block, task.rows).table
    origin = table[:, ORIGIN] if mixed else None
    if run.origin is not None:
        origin = np.full(len(table), run.origin)
    run.context.report_skipped(identify(errors, task.visit(), table[:, INDEX], origin))


class Keep(BlockWork):
    "Asks a user's function which rows to keep."

    def __init__(self, step: Step) -> None:
        self.step = step

    def _mask(self, source: Source, rows: Array, visit: Visit) -> Array:
        step = self.step
        read = source.reader(Want("batch" if step.batched else "samples", private=True))
        data = before_collating(read, rows, visit) if step.batched else read(rows, visit)
        if not step.batched:
            return np.array(step.run(lambda sample: bool(step.fn(sample)), data, rows, visit), bool)
        mask = to_numpy(step.run(step.fn, data, rows, visit))
        if mask.shape != rows.shape or mask.dtype != bool:
            raise ValueError(
                f"A batched filter must return a bool for each of its {len(rows)} rows, but gave "
                f"{mask.dtype} values of shape {mask.shape}."
            )
        return mask

    def process(self, source: Source, rows: Array, visit: Visit, skipped: dict[int, str]) -> Kept:
        traits = source.traits
        if traits.pure or (traits.rereadable and not self.skip):
            return Kept(np.flatnonzero(self._mask(source, rows, visit)))
        held, read = self.hold(source, rows, visit, skipped)
        if held is None:
            return Kept(read)
        kept = np.flatnonzero(self._mask(*whole(held), visit.select(read)))
        return Kept(read[kept], held.extract(kept)[0])


class BlockCheckpoint(TypedDict):
    inner: Mark  # where the block starts
    rows: int  # how many it had before any were dropped


class Processed(StreamStep[BlockCheckpoint | None]):
    "The rows of a stream that some `BlockWork` keeps."

    inner_key = "inner"

    def __init__(self, inner: Stream, work: BlockWork, name: str, block_rows: int) -> None:
        super().__init__(inner, runs_code=False, can_skip=True, **REGROUPED)
        self.job = Job([work])
        self.name = name
        self.block_rows = block_rows
        self.blocks_seen = self.rows_kept = 0

    def expect(self, rows: int) -> None:
        "So many rows will be taken at once, and workers should have them ready by then."
        self.job.ahead = min(-(-rows * self.blocks_seen // max(self.rows_kept, 1)) + 1, _MOST_AHEAD)

    def describe(self) -> str:
        if self.inner.traits.counted and not self.traits.endless:
            return f"{self.name} of {self.inner.size} rows, {self.inner.describe()}"
        return f"{self.name} of {self.inner.describe()}"

    def _tasks(
        self, run: Run, state: BlockCheckpoint | None, checkpoints: deque[BlockCheckpoint]
    ) -> Iterator[Task]:
        "Each task's checkpoint is appended to `checkpoints`, and waits there for its result."
        cursor = Cursor(self.inner, run, self.block_rows, state["inner"] if state else None)
        size = state["rows"] if state else self.block_rows
        seed = run.context.seed
        epoch = run.context.epoch
        while cursor.has_rows():
            checkpoints.append(BlockCheckpoint(inner=cursor.mark(), rows=size))
            block = cursor.take(size)
            size = self.block_rows
            yield Task(seed, epoch, int(block.positions[0]), 0, block)

    def _kept(self, block: Block, results: list[Kept]) -> Block:
        parts = list(block.parts)
        table = block.table.copy()
        for picks, held, buckets in results:
            if buckets is not None:
                table[picks, BUCKET] = buckets
            if held is not None:
                table[picks, PART] = len(parts)
                table[picks, ROW] = np.arange(len(picks))
                parts.append(held)
        table = table[np.sort(np.concatenate([kept.places for kept in results]))]
        used, table[:, PART] = np.unique(table[:, PART], return_inverse=True)
        return Block([parts[number] for number in used], table, block.conform)

    def open(self, run: Run, size: int, state: BlockCheckpoint | None) -> Blocks[BlockCheckpoint]:
        dropped = 0  # in a row
        checkpoints = deque[BlockCheckpoint]()
        tasks = self._tasks(run, state, checkpoints)
        for task, outcome in run.context.resources.map(self.job, tasks):
            results, skipped = unwrap(outcome)
            if skipped:
                report_skipped(run, task, skipped, self.traits.mixed)
            block = self._kept(cast(Block, task.rows), results)
            self.blocks_seen += 1
            self.rows_kept += block.size
            before = dropped
            dropped = 0 if block.size else dropped + task.rows.size
            if self.traits.endless and dropped:
                self._check_starved(before, dropped, run.lane)
            yield block, checkpoints.popleft()

    def _check_starved(self, before: int, dropped: int, lane: Lane) -> None:
        # A lane sees other rows in each pass, so it takes many to be sure that it has seen all.
        period = self.period
        if period is not None and dropped > period * (20 if lane.total > 1 else 1):
            raise ValueError(
                f"{self.name} has dropped every row of the endless data beneath it, so no batch "
                "will ever come. Check its function, and that the documents aren't empty."
            )
        if period is None and before <= _SILENT_ROWS < dropped:
            warnings.warn(f"{self.name} has dropped {dropped:,} rows in a row.", stacklevel=2)
