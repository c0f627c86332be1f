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
from functools import cached_property
from itertools import islice
from typing import Any, Protocol

from jax_dataloader._adapters.passes import Passes
from jax_dataloader._adapters.presplit import WorkerSplit
from jax_dataloader._base.batch_facts import BatchFacts
from jax_dataloader._base.checks import Array
from jax_dataloader._base.draws import Visit
from jax_dataloader._base.failures import Failure, attempt
from jax_dataloader._base.naming import Where, name_rows
from jax_dataloader._base.tasks import Task
from jax_dataloader._columns.shapes import DoesNotFit
from jax_dataloader._loader.epoch import Batches
from jax_dataloader._loader.opener import Opener
from jax_dataloader._loader.options import Options
from jax_dataloader._loader.scope import Restored
from jax_dataloader._loader.stages.base import Read, Stage, Work
from jax_dataloader._loader.stages.collate import Collating
from jax_dataloader._loader.stages.describe import Describe
from jax_dataloader._loader.stages.fill import Fill
from jax_dataloader._loader.stages.fill_tokens import FillTokens
from jax_dataloader._loader.stages.flatten import goes_to_device
from jax_dataloader._loader.stages.parts import ReadInParts
from jax_dataloader._loader.stages.place import SMALL, Pin, Place, RowNumbers, resident_arrays
from jax_dataloader._loader.stages.sharding import Target
from jax_dataloader._loader.workload import Workload, survey
from jax_dataloader._plans.base import SlicePlan
from jax_dataloader._plans.position import Position
from jax_dataloader._runners.base import (
    Job,
    Payload,
    Results,
    Runner,
    WorkerOptions,
)
from jax_dataloader._runners.pools import run_ahead
from jax_dataloader._sources.base import Want
from jax_dataloader._sources.skipping import SkipLog, identify
from jax_dataloader._streams.base import Context
from jax_dataloader._streams.block import Block
from jax_dataloader.collate import Collate
from jax_dataloader.samplers import PoissonBatchSampler

_GROUP_BYTES = 1 << 20
_MOST_IN_GROUP = 32


class Meter(Protocol):
    "Looks on while a pipeline runs."

    def tasks(self, tasks: Iterator[Task]) -> Iterator[Task]: ...

    def job(self, run: Callable[..., Results], job: Job, tasks: Iterator[Task]) -> Results: ...

    def stages(
        self, remote: list[Stage], local: list[Stage]
    ) -> tuple[list[Stage], list[Stage]]: ...


@dataclass
class Parts:
    "What a loader keeps, however often its dataset changes."

    options: Options
    collate: Callable[[bool], Collate | None]  # given the data's trait `stacked`
    pins: bool
    default_worker_type: str  # the backend's
    workload: Workload | None = None  # of the dataset as it first was
    workers: WorkerOptions | None = None  # for that
    restored: Restored = Restored()
    passes: list[Passes] = dataclasses.field(default_factory=list)
    skipped: SkipLog = dataclasses.field(default_factory=SkipLog)


class Pipeline:
    "It is built anew when the dataset has changed."

    def __init__(self, dataset: Any, parts: Parts) -> None:
        self.parts = parts
        self.options = options = parts.options
        self.target = None if options.device is None else Target(options.device)
        self.opener = Opener(options.scope(options.fixed_workers, parts.passes, parts.restored))
        self.registry = self.opener.registry
        self.plan = plan = options.plan(dataset, self.opener, options.shard(self.target))
        options.check_shapes(plan, self.target)
        parts.passes = self.registry.passes

        self.collate = parts.collate(plan.traits.stacked)
        if self.collate and plan.traits.examples and not plan.traits.endless:
            self.collate.expect_rows(plan.traits.examples.size)
        self.builtin = self.collate is None or self.collate.builtin
        self.workload = survey(
            self.opener, not self.builtin, [options.sampler, options.batch_sampler]
        )
        if parts.workload is None:
            parts.workload = self.workload
            parts.workers = options.workers(parts.default_worker_type, self.workload)
        # Other shards, or a privacy accountant, count on a step even if all its rows are skipped.
        is_poisson = isinstance(options.batch_sampler, PoissonBatchSampler)
        self.keeps_steps = plan.shard.total > 1 or is_poisson
        on_device = self._arrays_on_device()
        self.read = self._read_stage(on_device)
        self.remote = self._remote_stages()
        self.place = self._place_stage(on_device)
        self.local = self._local_stages()

        # Where no code of the user's could tell, several batches are made at once.
        self.builtin_only = self.read.pure and self.builtin and plan.traits.counted
        self.batch_bytes = 0
        if self.read.source and self.builtin_only:
            self.batch_bytes = self.read.source.row_bytes * self.read.want.batch_size
        self.job = Job(self.remote, self._batches_per_task(), cutter=self._cutter())
        self.payload = self._payload(dataset)
        self.first: Task | None = None  # for `element_spec`, where looking again would cost a pass

    def _arrays_on_device(self) -> list[Any]:
        "The dataset's columns, if their rows can be gathered on the device where they lie."
        few_shapes = self.plan.limits or self.options.pad_batches
        if self.target and few_shapes and not self.collate:
            return resident_arrays(self.plan.source, self.target)
        return []

    def _read_stage(self, on_device: list[Any]) -> Read:
        plan = self.plan
        source = plan.source
        where: Where | None = None
        if source and source.traits.files:
            where = source.where
        elif not source and self.registry.addresses.sources:
            where = self.registry.addresses
        if source and on_device:
            source = RowNumbers(source)
        want = Want(self.collate.form, self.collate.exact) if self.collate else Want()
        want = want._replace(batch_size=max(plan.limits, default=0))
        skip = self.options.on_error == "skip"
        always_full = plan.drop_last or plan.traits.endless
        refill = skip and always_full and not self.options.pad_batches
        return Read(source, want, skip, refill, where)

    def _remote_stages(self) -> list[Stage]:
        "The stages that the workers run."
        options = self.options
        plan = self.plan
        collate = self.collate
        stages: list[Stage] = [self.read]
        collating = None
        if collate:
            plain = options.batch_size is not None and not isinstance(options.collate_fn, Collate)
            collating = Collating(collate, plain, self._shape_rules(), self.read.where)
            stages.append(collating)
        may_be_empty = self.read.skip or plan.shard.total > 1 or plan.traits.whole_batches
        if options.pad_batches or options.microbatches or may_be_empty:
            fill = Fill(
                self.read,
                collating,
                options.pad_batches,
                options.microbatches,
                self.keeps_steps,
                examples=plan.traits.examples if self.read.skip and not plan.source else None,
            )
            stages.append(fill)
            if plan.traits.filler or (collate and collate.makes_targets):
                stages.insert(1, FillTokens(fill, plan.traits.filler))
        return stages

    def _shape_rules(self) -> BatchFacts:
        "What a collate must know to give a batch the shape that other shards give theirs."
        follows = self.plan.follows_buckets or self.plan.shard.total > 1
        boundaries = getattr(self.options.batch_sampler, "boundaries", ()) if follows else ()
        is_global = self.target and self.target.is_global
        sharded = self.plan.shard.total > 1
        return BatchFacts(
            tuple(boundaries), sharded=sharded, sizes_so_far={} if is_global else None
        )

    def _place_stage(self, on_device: list[Any]) -> Place | None:
        if not self.target:
            return None
        options, parts = self.options, self.parts
        row_axis = 1 if options.microbatches else 0
        described = bool(options.with_info or options.pad_batches)
        # What comes from another process is the batch's own.
        copy = not (self.builtin or (parts.workers and parts.workers.kind == "process"))
        return Place(self.target, row_axis, copy, on_device, described)

    def _local_stages(self) -> list[Stage]:
        "The stages that run in the loader's own process."
        stages: list[Stage] = []
        if self.parts.pins:
            stages.append(Pin())
        if self.options.with_info or self.options.pad_batches:
            stages.append(Describe(self.plan, self.options.microbatches))
        if self.place:
            stages.append(self.place)
        return stages

    def _batches_per_task(self) -> int:
        if not self.builtin_only:
            return 1
        fitting = _GROUP_BYTES // max(self.batch_bytes, 1)
        return min(max(fitting, 1), _MOST_IN_GROUP)

    def _cutter(self) -> ReadInParts | None:
        if not (self.parts.workers and self.workload.can_be_cut):
            return None
        return ReadInParts(self.read, self.workload.by_row, in_place=self.builtin)

    def _payload(self, dataset: Any) -> Payload:
        registry = self.registry
        split = [each.adapter for each in registry.streams if isinstance(each.adapter, WorkerSplit)]
        shared = [self.job, *registry.steps, *registry.shared]
        shared += [source for _, source in registry.sources]
        shared += [adapter.job for adapter in split]
        if split:
            dataset = split[0].iterable
        elif registry.streams:  # it is read here, and may not be sendable
            dataset = None
        return Payload(shared, dataset, self.options.worker_init_fn)

    @property
    def _places_in_blocks(self) -> bool:
        if not self.target or self.target.is_global:
            return False
        return self.builtin_only and self.batch_bytes <= SMALL

    @cached_property
    def _has_only_arrays(self) -> bool:
        source = self.read.source
        return bool(source and not self.collate and all(map(goes_to_device, source.layouts())))

    def stale(self, thorough: bool) -> bool:
        "Whether the dataset has changed its length, or if `thorough`, any of its parts."
        return self.registry.resized() or (thorough and self.registry.replaced())

    def tasks(self, at: Position, context: Context) -> Iterator[Task]:
        tasks = self.plan.tasks(copy.copy(at), context)  # the iterator moves `at`
        for stage in self.remote:
            if isinstance(stage, FillTokens):
                tasks = map(stage.with_filler, tasks)
        if not (self.plan.traits.counted or self.first):
            yield from map(self._note_first, islice(tasks, 1))
        yield from tasks

    def _note_first(self, task: Task) -> Task:
        rows = task.rows
        extent = task.extent
        if isinstance(rows, Block):
            rows = rows.compact()
            if extent.probe is task.rows:
                extent = extent._replace(probe=rows)
        self.first = task._replace(rows=rows, extent=extent, stream_state=None)
        return task

    def shortcut(self, seed: int, at: Position, runner: Callable[[], Runner]) -> Batches | None:
        "The epoch's batches by a quicker way than `run`, where the stages allow one."
        plan, at = self.plan, copy.copy(at)  # the iterator moves `at`
        if runner is not Runner or not (isinstance(plan, SlicePlan) and self.builtin):
            return None
        may_be_empty = self.read.skip or (plan.shard.total > 1 and not plan.traits.endless)
        if may_be_empty or self.options.microbatches:
            return None
        if not self.local and not self.read.where:
            return self._read_directly(plan, seed, at)
        only_placed = self.local == [self.place] and self._places_in_blocks
        if self.place and only_placed and self._has_only_arrays:
            return self._read_in_blocks(self.place, plan.rows(seed, at), at.step)
        return None

    def _read_directly(self, plan: SlicePlan, seed: int, at: Position) -> Batches:
        "Without tasks and stages, which cost a tenth of the speed on the mnist workload."
        read = self.read.reader
        collate = self.collate
        pure = self.read.pure
        first = at.row(plan.stride) + plan.offset - at.step * plan.stride
        shard = plan.shard.number
        for step, rows in enumerate(plan.rows(seed, at), at.step):
            try:
                visit = None
                if not pure:  # as `Task.visit` gives it
                    start = first + step * plan.stride
                    positions = range(start, start + len(rows))
                    visit = tuple.__new__(
                        Visit, (seed, at.epoch, positions, rows, ("read", step, shard))
                    )
                batch = collate.apply(read(rows, visit)) if collate else read(rows, visit)
            except DoesNotFit as error:
                row = name_rows(plan.labels(rows[[error.place]])[0])
                batch = Failure(ValueError(error.naming(row)))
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
        job = self.job
        local = self.local
        resources = context.resources
        if meter:
            resources.meter = meter.job
            tasks = meter.tasks(tasks)
            remote, local = meter.stages(self.remote, local)
            job = job if remote is self.remote else Job(remote, job.group)
        results = resources.map(job, tasks)
        training = context.purpose == "train"
        if not self.place or self.place not in local:
            yield from self._finish(results, local, training)
        elif self._places_in_blocks:
            with closing(self._finish(results, local[:-1], training)) as batches:
                yield from self.place.in_blocks(batches, self.batch_bytes)
        else:
            batches = self._finish(results, local, training)
            yield from run_ahead(batches, self.options.prefetch_factor, resources)
