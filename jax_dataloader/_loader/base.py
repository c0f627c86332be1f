"""What all backends share: the pipeline, the runners, and where in training the loader stands.

A backend subclass says only which runner it uses, and what a plain `collate_fn` gets.
"""

from __future__ import annotations

import copy
import dataclasses
import warnings
import weakref
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from importlib import import_module
from itertools import islice
from typing import Any, Self, cast

from jax_dataloader._base.checks import check_flag, check_int
from jax_dataloader._base.describing import describe_call
from jax_dataloader._loader.epoch import Batches, EndlessEpoch, EndlessIterator, EpochIterator, Look
from jax_dataloader._loader.numbering import numbering
from jax_dataloader._loader.options import Options
from jax_dataloader._loader.pipeline import Meter, Parts, Pipeline
from jax_dataloader._loader.restoring import fit_state, open_at
from jax_dataloader._loader.stages.collate import Unbatched
from jax_dataloader._loader.stages.flatten import spec_of
from jax_dataloader._plans.open_epoch import OpenEpoch
from jax_dataloader._plans.position import Position, Progress
from jax_dataloader._plans.state import combine, encode, gather_states, sealed
from jax_dataloader._runners.auto import runner_for
from jax_dataloader._runners.base import EpochResources, LoaderResources, Runner, WorkerOptions
from jax_dataloader._streams.base import Context, Purpose
from jax_dataloader.collate import Collate, Traced, Wrapped
from jax_dataloader.samplers import PoissonBatchSampler


def _collate_for(
    collate: Any, stacks_columns: bool, unbatched: bool, stacked: bool
) -> Collate | None:
    if collate is not None and not isinstance(collate, Collate):
        collate = Wrapped(collate, "batch" if stacked and stacks_columns else "samples")
    return Unbatched(collate) if unbatched else cast("Collate | None", collate)


def _run(pipeline: Pipeline, opened: OpenEpoch, at: Position) -> Batches:
    return pipeline.run(opened.tasks(at.first_step_needed), opened.context)


class BaseDataLoader:
    "A loader that runs in a plain loop. It takes the arguments of `DataLoader`, except `backend`."

    native_options: tuple[str, ...] = ()
    default_worker_type = "thread"
    stacks_columns = True  # a plain function gets a columnar dataset's batch, not its samples

    def __init__(
        self,
        dataset: Any,
        batch_size: int | None = 1,
        shuffle: bool | None = False,
        num_workers: int | str | None = None,
        drop_last: bool = False,
        generator: Any = None,
        collate_fn: Callable[[Any], Any] | None = None,
        **options: Any,
    ) -> None:
        options.update(batch_size=batch_size, shuffle=shuffle, num_workers=num_workers)
        options.update(drop_last=drop_last, generator=generator, collate_fn=collate_fn)
        given, self._native = Options.parse(options, self.native_options)
        self.dataset = dataset
        self.batch_size = given.batch_size
        self.collate_fn = collate_fn
        collate = self._trace(collate_fn) if isinstance(collate_fn, Traced) else collate_fn
        collate_for = partial(_collate_for, collate, self.stacks_columns, given.batch_size is None)
        self._data = dataset
        self._progress = Progress()
        parts = Parts(given, collate_for, given.pins(), self.default_worker_type)
        self._pipeline = pipeline = Pipeline(dataset, parts)
        self._parts = pipeline.parts
        self._start_afresh()
        spans = pipeline.target is not None and pipeline.target.is_global
        self._seed = given.seed(many=spans or pipeline.plan.shard.total > 1)
        self._seed_was_given = given.generator is not None
        given.generator = None

    def _start_afresh(self) -> None:
        "Have no workers and no iterator."
        workers = self._parts.workers
        self._resources = LoaderResources(self._runner(workers, **self._native), workers)
        self._iterators: weakref.WeakSet[EpochIterator] = weakref.WeakSet()  # that `iter` gave
        self._iterator: EpochIterator | None = None  # behind `next(loader)`, or of endless data

    def _runner(self, workers: WorkerOptions | None, **native: object) -> Callable[[], Runner]:
        "What makes this backend's runners."
        return runner_for(workers, loads_torch=self._parts.options.presplit in ("workers", "both"))

    def _trace(self, collate: Traced) -> Collate:
        raise ValueError(
            "collate_fn=on_tensors(fn) needs backend='tensorflow'. Use on_batch(fn) on the others."
        )

    def __getstate__(self) -> dict[str, object]:
        """A copy has its own workers, and its `next` goes on where this loader's does. A worker gets
        one if the `collate_fn` is a method of the loader's owner."""
        progress = self._progress.for_a_copy()
        if self._iterator is not None:
            progress.move(*progress.current())
        running = dict.fromkeys(("_pipeline", "_resources", "_iterators", "_iterator"))
        return {**vars(self), **running, "_progress": progress}

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        device = self._parts.options.device
        memo[id(device)] = device  # JAX's devices can't be copied
        other = memo[id(self)] = object.__new__(type(self))
        vars(other).update(copy.deepcopy(self.__getstate__(), memo))
        return other

    def _current(self, thorough: bool = False) -> Pipeline:
        "The pipeline for the dataset as it is now."
        if self._resources is None:  # in a copy, whose parts may not have existed when it was made
            self._start_afresh()  # type: ignore[unreachable]
        if self._pipeline is None or self._pipeline.stale(thorough):
            self._pipeline = Pipeline(self._data, self._parts)
            if self._pipeline.plan.traits.endless:
                self._iterator = None
        return self._pipeline

    def _context(
        self, pipeline: Pipeline, seed: int, at: Position, purpose: Purpose = "train"
    ) -> Context:
        # Workers that have state of their own must not have been used when the epoch starts.
        own_state = self._parts.options.worker_init_fn or pipeline.opener.scope.split_workers
        temporary = bool(own_state) and purpose != "train"
        key = seed, at.epoch, at.step, pipeline.plan.shard.number
        resources = EpochResources(self._resources, pipeline.payload, key, temporary)
        start = self._progress.start
        if purpose == "train":
            upcoming = at.step == 0
        else:
            upcoming = (start.epoch, start.step) == (at.epoch, 0) and not self._progress.opened
        report = self._parts.skipped.add if purpose == "train" else None
        return Context(seed, at.epoch, resources, purpose, upcoming, report_skipped=report)

    def _move(self, to: Position, next_epoch: int) -> None:
        opened = self._progress.opened if to is self._progress.start else None
        self._progress.move(to, next_epoch)
        self._progress.opened = opened
        if self._iterator and self._iterator.at is not to:
            self._iterator = None

    def __iter__(self) -> Iterator[Any]:
        if not self._current().plan.traits.endless:
            iterator = self._begin(may_be_look=True)
            self._iterators.add(iterator)
            return iterator
        if not (self._iterator and self._iterator.usable):
            self._iterator = self._begin()
        return EndlessIterator(cast(EndlessEpoch, self._iterator))

    def _begin(self, may_be_look: bool = False) -> EpochIterator:
        "An iterator from the loader's position on."
        pipeline = self._current(thorough=True)
        progress = self._progress
        opened = progress.opened
        progress.opened = None
        endless = pipeline.plan.traits.endless
        if endless:  # an earlier iterator must not move the new one's position
            progress.start = replace(progress.start, before=None)
        at = progress.begin(endless)
        at.end = pipeline.plan.end(self._seed, at) or None

        make: Callable[[], Any] = partial(pipeline.shortcut, self._seed, at, self._resources.make)
        batches: Batches | None = make()
        if batches is None:
            opened = self._open_epoch(pipeline, at, opened)
            make = partial(_run, pipeline, opened, at)
            batches = make()
        resources = opened.context.resources if opened else None
        if endless:
            return EndlessEpoch(batches, resources, at, progress, again=make)
        iterator = EpochIterator(batches, resources, at, progress)
        if may_be_look:
            iterator.look = self._as_look(pipeline, opened)
        return iterator

    def _as_look(self, pipeline: Pipeline, opened: OpenEpoch | None) -> Look:
        "What happens if the new iterator of this epoch turns out to be a look."
        # A Poisson draw that was given twice would spend more privacy than is accounted for.
        is_free = not isinstance(self.batch_sampler, PoissonBatchSampler)
        passes = pipeline.registry.passes
        if not (opened and any(each.moved_by_reading for each in passes)):
            return Look(is_free)
        if any(each.usable for each in self._iterators):
            return Look(is_free, undone=passes)  # a restore couldn't repeat a pass within another
        return Look(is_free, kept=opened)

    def _open_epoch(self, pipeline: Pipeline, at: Position, waiting: OpenEpoch | None) -> OpenEpoch:
        "The epoch that a restore or a look has left `waiting`, if it still serves, or a new one."
        opened = waiting
        if opened is None or not opened.context.resources.can_take(pipeline.payload):
            context = self._context(pipeline, self._seed, at)
            opened = OpenEpoch(pipeline.tasks(at, context), context, pipeline.plan.passes())
        opened.context.resources.payload = pipeline.payload
        opened.context.resources.note_settings()
        return opened

    def __next__(self) -> Any:
        iterator = self._iterator = self._iterator or self._begin()
        try:
            return next(iterator)
        except StopIteration:
            self._iterator = None
            raise
        except KeyboardInterrupt:
            if isinstance(iterator, EndlessEpoch):  # a new one goes on from the same position
                self._iterator = None
            raise

    def __len__(self) -> int:
        at, _ = self._progress.current()
        steps = self._current().plan.steps_in(self._seed, at.epoch)
        if steps is None:
            raise TypeError("The loader has no len(), as its data is endless or of unknown length.")
        return steps

    def __repr__(self) -> str:
        return self.describe(type(self).__name__)

    def describe(self, name: str, **others: object) -> str:
        "As the call that built it. The seed of private training is a secret."
        options = self._parts.options
        names = [field.name for field in dataclasses.fields(options) if options.given(field.name)]
        given = others | {name: getattr(options, name) for name in names}
        if self._seed_was_given:
            given["generator"] = (
                ... if getattr(options.batch_sampler, "private", False) else self._seed
            )
        return describe_call(name, self._data, **given)

    def __bool__(self) -> bool:
        return self._current().plan.steps != 0

    @property
    def epoch(self) -> int:
        return self._progress.start.epoch

    def set_epoch(self, epoch: int) -> None:
        if (epoch := check_int("epoch", epoch, 0)) == self.epoch:  # keeps a restored position
            self._move(self._progress.start, self._progress.next_epoch)
        else:
            self._move(Position(epoch), epoch + 1)

    @property
    def step(self) -> int:
        return self._progress.current()[0].step

    @property
    def sampler(self) -> Any:
        return self._parts.options.sampler

    @property
    def batch_sampler(self) -> Any:
        return self._parts.options.batch_sampler

    def _position(self, step: int, epoch: int | None, may_be_end: bool) -> Position:
        "A step of an epoch, by default the current one. It is `at_end` if no batch follows."
        at, _ = self._progress.current()
        plan = self._current().plan
        if epoch is not None and check_int("epoch", epoch, 0) != at.epoch:
            at = Position(int(epoch))
        at = at.moved(check_int("step", step, 0), plan.stride)
        plan.check_reachable(at)
        resized = at.origin[0] > 0
        end = plan.end(self._seed, at) if plan.traits.counted or resized else plan.steps
        if end is not None and (at.step > end or (at.step == end and not may_be_end)):
            raise IndexError(f"step is {step}, but epoch {at.epoch} has {end} steps.")
        at.end = end if at.step == end else None
        return at

    def set_step(self, step: int) -> None:
        at = self._position(step, None, may_be_end=True)
        _, next_epoch = self._progress.current()
        if at.step and at.at_end:
            self._move(Position(next_epoch), next_epoch + 1)
        else:
            self._move(at, next_epoch)

    def _preview(
        self, at: Position, purpose: Purpose, count: int, meter: Meter | None = None
    ) -> EpochIterator:
        "Batches from `at` on, by the same stages as an epoch's. The loader doesn't move."
        pipeline = self._current(thorough=True)
        context = self._context(pipeline, self._seed, at, purpose)
        known = pipeline.first if purpose == "peek" else None
        tasks = iter([known]) if known else islice(pipeline.tasks(at, context), count)
        return EpochIterator(pipeline.run(tasks, context, meter), context.resources, at, Progress())

    def batch_at(self, step: int, epoch: int | None = None) -> Any:
        at = self._position(step, epoch, may_be_end=False)
        batches = list(self._preview(at, "exact", 1))
        if not batches:
            raise IndexError(f"step is {step}, but epoch {at.epoch} has fewer steps.")
        return batches[0]

    @property
    def element_spec(self) -> Any:
        batches = list(self._preview(Position(self.epoch), "peek", 1))
        if not batches:
            raise ValueError("The loader has no batches, so it has no element_spec.")
        return spec_of(batches[0])

    def rehearse(self, steps: int, meter: Meter) -> tuple[Pipeline, Iterator[Any]]:
        "For `diagnose`: the pipeline, and the first batches of the next epoch under a meter."
        pipeline = self._current(thorough=True)
        presplit = pipeline.opener.scope.split_hosts
        adapters = [passes.adapter for passes in pipeline.registry.passes]
        moves_hosts_apart = pipeline.plan.shard.total > 1 and any(
            each.splits_reshuffled if presplit else each.reshuffles for each in adapters
        )
        if moves_hosts_apart:
            raise ValueError(
                "diagnose would move this tf.data stream's shuffle on, so shards could get other "
                "orders, and share rows. Build the stream anew, and diagnose a loader over it that "
                "has num_shards=1."
            )
        return pipeline, self._preview(Position(self.epoch), "copy", steps, meter)

    @property
    def skipped(self) -> list[Any]:
        return self._parts.skipped.rows()

    def state_dict(self, *, all_shards: bool = False) -> dict[str, Any]:
        at, next_epoch = self._progress.current()
        pipeline = self._pipeline if at.step and self._pipeline else self._current()
        plan = pipeline.plan
        opened = self._progress.opened
        state = encode(self._seed, at, next_epoch, plan, opened, numbering(pipeline.registry))
        if not (check_flag("all_shards", all_shards) and plan.lanes and not plan.traits.counted):
            return state
        if plan.shard.total > 1 and import_module("jax").process_count() == 1:
            raise ValueError(
                "all_shards=True gathers the shards' states under jax.distributed, which is not "
                "running. Save each shard's state, and give load_state_dict the list of them."
            )
        return sealed(combine(gather_states(state))) if plan.shard.total > 1 else state

    def load_state_dict(
        self, state: dict[str, Any] | list[dict[str, Any]], *, strict: bool = True
    ) -> None:
        saved = combine(state)
        seed = int(saved["seed"])
        next_epoch = saved["then"]
        pipeline, at, changes = fit_state(saved, self._data, self._current(thorough=True), strict)
        context = self._context(pipeline, seed, at)
        pipeline.plan.repeat_passes(saved["passes"], context)
        opened = open_at(pipeline, at, context)
        if at.step and at.at_end:
            at = Position(next_epoch)
            next_epoch += 1
        if not opened:
            context.resources.release()
        for message in changes:
            warnings.warn(message, stacklevel=3)

        self._move(at, next_epoch)
        self._progress.opened = opened
        self._seed = seed
        self._pipeline = pipeline
        self._parts = pipeline.parts

    get_state = state_dict
    set_state = load_state_dict

    def close(self) -> None:
        opened = self._progress.opened
        if opened and opened.context.resources.has_workers:
            self._progress.opened = None
        if self._resources is not None:
            self._resources.close()
        if self._pipeline is not None:
            for close in self._pipeline.registry.closers:
                close()
        self._iterator = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()
