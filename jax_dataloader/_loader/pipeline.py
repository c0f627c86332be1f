"""A dataset's plan and its list of stages, and the one loop that runs them.

Nothing here refers to the loader, so that dropping a loader ends its workers at once.
"""

from __future__ import annotations

import copy
import dataclasses
import itertools
from collections.abc import Callable, Generator, Iterator
from contextlib import closing
from dataclasses import dataclass
from itertools import islice
from typing import Any, Protocol, cast

from jax_dataloader._adapters.passes import Passes
from jax_dataloader._adapters.presplit import WorkerSplit
from jax_dataloader._base.checks import Array
from jax_dataloader._base.draws import Visit
from jax_dataloader._base.failures import Failure, attempt
from jax_dataloader._base.naming import Where
from jax_dataloader._base.tasks import Task
from jax_dataloader._loader.epoch import Batches
from jax_dataloader._loader.options import Options
from jax_dataloader._loader.stages.base import Read, Stage, Work
from jax_dataloader._loader.stages.collate import Collating
from jax_dataloader._loader.stages.describe import Describe
from jax_dataloader._loader.stages.fill import Fill
from jax_dataloader._loader.stages.fill_tokens import FillTokens
from jax_dataloader._loader.stages.flatten import goes_to_device
from jax_dataloader._loader.stages.place import SMALL, Pin, Place, RowNumbers, resident_arrays
from jax_dataloader._loader.stages.sharding import Target
from jax_dataloader._plans.base import SlicePlan
from jax_dataloader._plans.position import Position
from jax_dataloader._plans.streamed import StreamPlan
from jax_dataloader._runners.base import (
    Job,
    Payload,
    Results,
    Runner,
    WorkerOptions,
)
from jax_dataloader._runners.pools import run_ahead
from jax_dataloader._sources.base import Source, Want
from jax_dataloader._sources.skipping import SkipLog, identify
from jax_dataloader._steps.mix.recipe import Recipe
from jax_dataloader._streams.base import Context
from jax_dataloader._streams.block import Block
from jax_dataloader.collate import Collate
from jax_dataloader.samplers import PoissonBatchSampler


class Meter(Protocol):
    "Looks on while a pipeline runs."

    def tasks(self, tasks: Iterator[Task]) -> Iterator[Task]: ...

    def stages(
        self, remote: list[Stage], local: list[Stage]
    ) -> tuple[list[Stage], list[Stage]]: ...


@dataclass
class Parts:
    "What a loader keeps, however often its dataset changes."

    options: Options
    collate: Callable[[bool], Collate | None]  # given whether the data is columnar
    pins: bool
    workers: WorkerOptions | None = None  # their kind depends on the dataset as it first was
    lanes: int | None = None  # from a restored state
    recipe: Recipe | None = None  # likewise, of a mixture that was changed
    first_shuffles: frozenset[str] = frozenset()  # likewise; see `migrations.first_shuffles`
    passes: list[Passes] = dataclasses.field(default_factory=list)
    skipped: SkipLog = dataclasses.field(default_factory=SkipLog)


class Pipeline:
    "It is built anew when the dataset has changed."

    def __init__(self, dataset: Any, parts: Parts) -> None:
        self.parts, self.options = parts, (options := parts.options)
        self.target = None if options.device is None else Target(options.device)
        self.opener = options.opener(options.num_workers, parts.passes)
        self.opener.recipe = parts.recipe
        self.opener.first_shuffles = parts.first_shuffles
        self.plan = plan = options.plan(
            dataset, self.opener, options.shard(self.target), parts.lanes
        )
        options.check_shapes(plan, self.target)
        parts.passes = self.opener.passes
        self.collate = parts.collate(plan.columnar)
        self.builtin = self.collate is None or self.collate.builtin
        self.keeps_steps = plan.shard.total > 1 or isinstance(
            options.batch_sampler, PoissonBatchSampler
        )
        self._list_stages()
        # Where no code of the user's could tell, several batches are made at once.
        source = self.read.source
        self.builtin_only = bool(source and source.pure and self.builtin and plan.counted)
        self.batch_bytes = (
            source.row_bytes * self.read.want.batch_size if source and self.builtin_only else 0
        )
        small = (
            self.builtin_only
            and self.batch_bytes <= SMALL
            and not (self.target and self.target.is_global)
        )
        self.block_placer = self.place if small else None
        self.all_arrays = bool(source and self.block_placer) and all(
            map(goes_to_device, cast(Source, source).layouts())
        )
        self.job = Job(
            self.remote,
            min(32, (1 << 20) // max(self.batch_bytes, 1)) or 1 if self.builtin_only else 1,
        )
        streams = [stream.adapter for stream in self.opener.streams]
        split = [adapter for adapter in streams if isinstance(adapter, WorkerSplit)]
        shared = [
            self.job,
            *self.opener.steps,
            *self.opener.shared,
            *(s for _, s in self.opener.sources),
            *(a.job for a in split),
        ]
        self.payload = Payload(
            shared,
            split[0].iterable if split else None if streams else dataset,
            options.worker_init_fn,
        )
        self.first: Task | None = None  # for `element_spec`, where looking again would cost a pass

    def _list_stages(self) -> None:
        options, plan, collate, target = self.options, self.plan, self.collate, self.target
        few_shapes = bool(plan.limits or options.pad_batches)
        tables = (
            resident_arrays(plan.source, target) if target and not collate and few_shapes else []
        )
        source = RowNumbers(cast(Source, plan.source)) if tables else plan.source
        want = Want(collate.form, collate.exact) if collate else Want()
        where: Where | None = self.opener.addresses if self.opener.addresses.sources else None
        if plan.source:
            where = plan.source.where if plan.source.files else None
        skip, full = options.on_error == "skip", plan.drop_last or plan.endless
        want = want._replace(batch_size=max(plan.limits, default=0))
        self.read = Read(source, want, skip, skip and full and not options.pad_batches, where)
        plain = options.batch_size is not None and not isinstance(options.collate_fn, Collate)
        collating = Collating(collate, plain, plan.shard.total > 1, where) if collate else None
        self.remote: list[Stage] = [self.read, collating] if collating else [self.read]
        may_be_empty = skip or plan.shard.total > 1 or plan.whole_batches
        if options.pad_batches or options.microbatches or may_be_empty:
            examples = plan.stream.examples if skip and isinstance(plan, StreamPlan) else None
            shape = options.pad_batches, options.microbatches
            fill = Fill(self.read, collating, *shape, self.keeps_steps, examples)
            self.remote.append(fill)
            ignore_index = self.opener.ignore_index
            if ignore_index is not None or (collate and collate.makes_targets):
                self.remote.insert(1, FillTokens(fill, ignore_index))
        self.local: list[Stage] = [Pin()] if self.parts.pins else []
        if options.with_info or options.pad_batches:
            self.local.append(Describe(plan, options.microbatches))
        self.place = target and Place(
            target, 1 if options.microbatches else 0, not self.builtin, tables
        )
        self.local += [self.place] if self.place else []

    def stale(self, thorough: bool) -> bool:
        "Whether the dataset has changed its length, or if `thorough`, any of its parts."
        return self.opener.resized() or (thorough and self.opener.replaced())

    def tasks(self, at: Position, context: Context) -> Iterator[Task]:
        tasks = self.plan.tasks(copy.copy(at), context)  # the iterator moves `at`
        for task in () if self.plan.counted or self.first else islice(tasks, 1):
            rows = task.rows.compact() if isinstance(task.rows, Block) else task.rows
            extent = (
                task.extent._replace(probe=rows) if task.extent.probe is task.rows else task.extent
            )
            self.first = task._replace(rows=rows, extent=extent, stream_state=None)
            yield task
            del task
        yield from tasks

    def shortcut(self, seed: int, at: Position, runner: Callable[[], Runner]) -> Batches | None:
        "The epoch's batches by a quicker way than `run`, where the stages allow one."
        plan, at = self.plan, copy.copy(at)  # the iterator moves `at`
        if runner is not Runner or not (isinstance(plan, SlicePlan) and self.builtin):
            return None
        if (
            self.read.skip
            or self.options.microbatches
            or (plan.shard.total > 1 and not plan.endless)
        ):
            return None
        if not self.local and not self.read.where:
            return self._read_directly(plan, seed, at)
        if (
            self.block_placer
            and self.local == [self.block_placer]
            and not self.collate
            and self.all_arrays
        ):
            return self._read_in_blocks(self.block_placer, plan.rows(seed, at), at.step)
        return None

    def _read_directly(self, plan: SlicePlan, seed: int, at: Position) -> Batches:
        "Without tasks and stages, which cost a tenth of the speed on the mnist workload."
        read, collate, pure = self.read.reader, self.collate, self.read.pure
        first, shard = at.row(plan.stride) + plan.offset - at.step * plan.stride, plan.shard.number
        for step, rows in enumerate(plan.rows(seed, at), at.step):
            try:
                visit = None
                if not pure:  # as `Task.visit` gives it
                    positions = range(start := first + step * plan.stride, start + len(rows))
                    visit = tuple.__new__(
                        Visit, (seed, at.epoch, positions, rows, ("read", step, shard))
                    )
                batch = collate.apply(read(rows, visit)) if collate else read(rows, visit)
            except Exception as error:
                batch = Failure(error)
            yield step + 1, None, batch

    def _read_in_blocks(self, place: Place, rows: Iterator[Array], step: int) -> Batches:
        "One read for each block that goes to the device, which saves a third on small-steps."
        batches = place.read_blocks(self.read.reader, rows, self.batch_bytes)
        return zip(itertools.count(step + 1), itertools.repeat(None), batches)

    def _finish(
        self, results: Results, stages: list[Stage], training: bool
    ) -> Generator[Any, None, None]:
        with closing(results):
            for task, work in results:
                if type(work) is not Failure:
                    work.task = task
                    if training and work.skipped:
                        self._report(work)
                        if not (work.count or self.keeps_steps):
                            continue
                    for stage in stages:
                        work = attempt(stage, work)
                yield task.step + 1, task.stream_state, work if type(work) is Failure else work.data

    def _report(self, work: Work) -> None:
        index, origin = self.plan.labels(work.task.rows)
        skipped = identify(work.skipped, work.task.visit(), index, origin)
        self.parts.skipped.add(skipped, refilled=self.read.refill and bool(work.size))

    def run(self, tasks: Iterator[Task], context: Context, meter: Meter | None = None) -> Batches:
        "Take each task through the stages."
        job, local, resources = self.job, self.local, context.resources
        if meter:
            tasks, (remote, local) = meter.tasks(tasks), meter.stages(self.remote, local)
            job = Job(remote, job.group)
        results, training = resources.map(job, tasks), context.purpose == "train"
        if not self.place or self.place not in local:
            yield from self._finish(results, local, training)
        elif self.block_placer:
            with closing(self._finish(results, local[:-1], training)) as batches:
                yield from self.place.in_blocks(batches, self.batch_bytes)
        else:
            batches = self._finish(results, local, training)
            yield from run_ahead(batches, self.options.prefetch_factor, resources)
