"""What runs a job's stages on each task, and hands the results back in order.

A runner serves one iterator at a time, and is kept for the next epoch unless it failed. An
exception in a stage is a result like any other, so the tasks after it still run.
"""

from __future__ import annotations

import os
import weakref
from collections.abc import Callable, Generator, Iterator, Sequence
from dataclasses import dataclass
from itertools import islice
from typing import Any, NamedTuple, TypeAlias

from jax_dataloader._base.failures import attempt
from jax_dataloader._base.tasks import Shared, Task
from jax_dataloader._base.threads import Threads
from jax_dataloader._runners.pieces import Cutter, count_pieces
from jax_dataloader._runners.settings import jax_settings, keeping_precision

Results: TypeAlias = (
    "Generator[tuple[Task, Any], None, None]"  # each task with its result or Failure
)


class Job(Shared):
    "Stages that a task goes through in turn. The first reads, and the others make the batch."

    ahead = 0  # tasks whose results will be needed all at once, and so are worth starting early

    def __init__(
        self,
        stages: Sequence[Callable[[Any], Any]],
        group: int = 0,  # For the loader's own job: how many tasks a native loader may run at once
        pinned: bool = False,  # A task's `shard` is the number of the worker that must run it
        cutter: Cutter | None = None,  # If several workers can share the first stage
    ) -> None:
        self.first, *self.rest = stages
        self.group = group
        self.pinned = pinned
        self.cutter = cutter

    def __getstate__(self) -> dict[str, object]:
        return {name: value for name, value in vars(self).items() if name != "ahead"}

    def pieces(self, task: Task) -> int:
        return count_pieces(task.rows.size) if self.cutter and self.cutter.fits(task) else 1

    def read(self, task: Task) -> Any:
        return attempt(self.first, task)

    def finish(self, value: object) -> Any:
        for stage in self.rest:
            value = attempt(stage, value)
        return value

    def __call__(self, task: Task) -> Any:
        return self.finish(attempt(self.first, task))


@dataclass(frozen=True)
class WorkerOptions:
    "How many workers there are, and how they behave."

    count: int
    kind: str  # "thread", "process", or "either": threads until processes are ready
    prefetch: int
    timeout: float
    persistent: bool
    auto: bool = False  # `count` is the most, and they start as they are needed
    in_turn: bool = False  # each has a state of its own, so they take whole tasks in turn


class Payload(NamedTuple):
    "What workers get before their first task."

    shared: list[Shared]
    dataset: Any  # for torch's `get_worker_info()`
    init_fn: Callable[[int], Any] | None


@dataclass(eq=False, repr=False)
class Start:
    "What a runner is told at the start of an epoch."

    payload: Payload
    key: tuple[int, ...]  # from which the workers' seeds follow
    settings: dict[str, Any]  # JAX's, for processes
    call: Callable[[Callable[[Any], Any], Any], Any]  # calls a function with those, for threads


class Runner:
    "A plain loop in the caller's thread."

    closed = False

    def begin(self, start: Start) -> bool:
        "Get ready for an epoch, or say that a new runner is needed."
        return True

    def map(self, job: Job, tasks: Iterator[Task]) -> Results:
        for task in tasks:
            yield task, job(task)

    def end(self) -> None:
        "Drop the work of an epoch that was left."

    def close(self) -> None:
        self.closed = True


def grouped(tasks: Iterator[Task], size: int) -> Iterator[list[Task]]:
    "Several tasks for each step of a native loader."
    return ([task, *islice(tasks, size - 1)] for task in tasks)


class LoaderResources:
    "A loader's runners and threads."

    def __init__(self, make: Callable[[], Runner], workers: WorkerOptions | None) -> None:
        self.make = make
        self.workers = workers
        self.pid = os.getpid()
        self.idle: list[Runner] = []
        self.all: weakref.WeakSet[Any] = weakref.WeakSet()
        self._ahead: Threads | None = None

    def take(self, resources: EpochResources) -> Runner:
        if self.pid != os.getpid():  # in a forked child, they are the parent's
            self.idle = []
            self.all = weakref.WeakSet()
            self.pid = os.getpid()
        if self.idle and not resources.temporary:
            resources.runner = runner = self.idle.pop()
            if runner.begin(resources):
                return runner
            runner.close()
        resources.runner = runner = self.make()
        self.all.add(runner)
        runner.begin(resources)
        return runner

    def ahead(self) -> Threads:
        "The one thread that works ahead of all the loader's iterators, so that no two read at once."
        if self._ahead is None or self._ahead.closed:
            self._ahead = Threads(1, "jdl-ahead")
        return self._ahead

    def close(self) -> None:
        self.idle.clear()
        for each in list(self.all):
            each.close()
        if self._ahead:
            self._ahead.close(wait=10)


class EpochResources(Start):
    "One iterator's use of a runner, which it gets when it first has work."

    def __init__(
        self,
        loader_resources: LoaderResources,
        payload: Payload,
        key: tuple[int, ...],
        temporary: bool,
    ) -> None:
        self.loader_resources = loader_resources
        self.payload = payload
        self.key = key
        self.temporary = temporary
        self.runner: Runner | None = None
        self.meter: Callable[..., Results] | None = None  # runs the jobs of filters and the like
        self.pools: dict[int, Threads] = {}
        self.note_settings()

    def note_settings(self) -> None:
        "Call this in the user's thread, whose JAX settings the workers must have."
        workers = self.loader_resources.workers
        self.settings = jax_settings() if workers and workers.kind == "process" else {}
        self.call = keeping_precision()

    @property
    def has_workers(self) -> bool:
        return bool(self.pools or (self.runner and self.loader_resources.workers))

    @property
    def timeout(self) -> float:
        workers = self.loader_resources.workers
        return workers.timeout if workers else 0

    def can_take(self, payload: Payload) -> bool:
        "Workers that have started keep the payload that they got."
        return payload is self.payload or not (self.runner and self.loader_resources.workers)

    def map(self, job: Job, tasks: Iterator[Task]) -> Results:
        run = (self.runner or self.loader_resources.take(self)).map
        return self.meter(run, job, tasks) if self.meter and not job.group else run(job, tasks)

    def threads(self, count: int) -> Threads:
        "Threads that decode files for this epoch."
        if count not in self.pools:
            self.pools[count] = Threads(count, "jdl-decode")
            self.loader_resources.all.add(self.pools[count])
        return self.pools[count]

    def release(self, failed: bool = False) -> None:
        runner = self.runner
        self.runner = None
        workers = self.loader_resources.workers
        while self.pools:
            self.pools.popitem()[1].close()
        if runner is None or runner.closed:
            return
        if failed or self.temporary or (workers and not workers.persistent):
            runner.close()
        else:
            runner.end()
            self.loader_resources.idle.append(runner)
