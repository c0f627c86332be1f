"""Let each worker process iterate its own copy of a stream, as torch does.

Batches come from the workers in turn, and a worker that has run out is passed over. That is torch's
order.
"""

from __future__ import annotations

import copy
import itertools
import os
from collections.abc import Iterator
from typing import Any, NamedTuple, cast

import numpy as np

from jax_dataloader._adapters.base import Adapter, Reading
from jax_dataloader._adapters.steering import Epoch, epochs_of
from jax_dataloader._base.checks import Array
from jax_dataloader._base.failures import unwrap
from jax_dataloader._base.naming import Where
from jax_dataloader._base.tasks import Shared, Task
from jax_dataloader._runners.base import Job
from jax_dataloader._sources.base import Source
from jax_dataloader._streams.base import Context, Run


class _Request(NamedTuple):
    "A task's block, whose rows the worker has yet to read, so none has a position or number."

    pass_name: bytes  # random, and another for each pass
    size: int
    given_epoch: int | None  # to set on the stream

    @property
    def positions(self) -> Array:
        return np.arange(0)

    def numbers(self, where: Where | None) -> Array:
        return np.arange(0)


class _NextBatch(Shared):
    "In a worker: the next batch of its copy of the stream, or `None` at the end."

    def __init__(self, adapter: Adapter) -> None:
        self.adapter = adapter
        self.request: _Request | None = None

    def __call__(self, task: Task) -> Source | None:
        request = cast(_Request, task.rows)
        if request != self.request:
            self.request = request
            if request.given_epoch is not None:
                self.adapter.iterable.set_epoch(request.given_epoch)
            run = Run(cast(Context, None), task.seed, task.epoch)
            self.sources = self.adapter.read(self.adapter.iterable, run, request.size, None)[0]
        return next(self.sources, None)


class WorkerSplit(Adapter):
    "A stream that looks at torch's `get_worker_info()` to give each worker other rows."

    whole_batches = True
    one_epoch_late = False

    def __init__(self, inner: Adapter, count: int) -> None:
        self.inner = inner
        self.iterable = inner.iterable
        self.workers = count
        self.stacked = inner.stacked
        self.on_a_copy = inner.on_a_copy
        self.shuffles_files = inner.shuffles_files
        self.job = Job([_NextBatch(inner)], pinned=True)

    def __len__(self) -> int:
        raise TypeError("Each worker's last batch may be short.")

    def with_files_shuffled(self) -> Adapter | None:
        inner = self.inner.with_files_shuffled()
        return None if inner is None else WorkerSplit(inner, self.workers)

    def in_earlier_order(self) -> Adapter | None:
        "Workers learnt the epoch in time only if the stream kept the very object that it was given."
        if (inner := self.inner.in_earlier_order()) is not None:
            return WorkerSplit(inner, self.workers)
        kept = any(type(epoch) is Epoch for epoch in epochs_of(self.iterable).values())
        if kept or self.on_a_copy or not hasattr(self.iterable, "set_epoch"):
            return None
        late = copy.copy(self)
        late.one_epoch_late = True
        return late

    def check_shards(self) -> None:
        self.inner.check_shards()

    def check_split(self, hosts: int) -> None:
        self.inner.check_split(hosts)

    def read(self, iterable: Any, run: Run, size: int, state: Any) -> Reading:
        given_epoch = self.given_epoch
        if given_epoch and self.one_epoch_late:
            given_epoch -= 1
        request = _Request(os.urandom(8), size, given_epoch)
        active = list(range(self.workers))

        def tasks() -> Iterator[Task]:
            for turn in itertools.takewhile(lambda _: active, itertools.count()):
                step = turn * run.lane.total + run.lane.number
                yield from [Task(run.seed, run.epoch, step, worker, request) for worker in active]

        def sources() -> Iterator[Source]:
            for task, source in run.context.resources.map(self.job, tasks()):
                if unwrap(source) is not None:
                    yield source
                elif task.shard in active:
                    active.remove(task.shard)

        return sources(), None
