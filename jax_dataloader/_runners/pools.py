"""Keep a bounded number of tasks with some workers; worker threads; running ahead."""

from __future__ import annotations

import os
import queue
import threading
import time
import warnings
from collections import deque
from collections.abc import Callable, Generator, Iterator
from contextlib import suppress
from functools import partial
from typing import Any

from jax_dataloader._base.failures import Failure, attempt, unwrap
from jax_dataloader._base.tasks import Task
from jax_dataloader._base.threads import POLL, T, Threads, closed_error, until
from jax_dataloader._runners.base import EpochResources, Job, Results, Runner, WorkerOptions
from jax_dataloader._runners.generators import seeded_by


class Pool(Runner):
    "Workers. Several maps may be under way at once, as a chain of datasets has jobs of its own."

    def __init__(self, workers: WorkerOptions) -> None:
        self.workers = workers
        self.pid = os.getpid()
        self.held = 0  # tasks that were submitted and not yet handed over

    def submit(self, job: Job, task: Task) -> Callable[[], Any]:
        "Start a task. The function returned waits `POLL` for its result, or raises `queue.Empty`."
        raise NotImplementedError

    def starting(self) -> bool:
        "Whether a worker is still importing, which doesn't count towards the timeout."
        return False

    def wait(self, poll: Callable[[], object]) -> Any:
        since = time.monotonic()
        timeout = self.workers.timeout
        while not self.closed and self.pid == os.getpid():
            with suppress(queue.Empty):
                return poll()
            if self.closed or self.starting():
                since = time.monotonic()
            elif timeout and time.monotonic() - since > timeout:
                raise TimeoutError(
                    f"No batch came from the workers within timeout={timeout} seconds. "
                    "Look for a read that hangs with num_workers=0, or raise the timeout."
                )
        raise closed_error()

    def map(self, job: Job, tasks: Iterator[Task]) -> Results:
        pending: deque[tuple[Task, Callable[[], Any]]] = deque()
        depth = self.workers.count * self.workers.prefetch
        failure = None

        def top_up() -> Failure | None:
            "The jobs of a mixture's many sources share one budget, and each keeps one task."
            while len(pending) < depth and (job.group or not pending or self.held < 4 * depth):
                task = attempt(lambda tasks: next(tasks, None), tasks)
                if task is None or type(task) is Failure or self.closed:
                    return Failure(closed_error()) if self.closed else task
                pending.append((task, self.submit(job, task)))
                self.held += 1
            return None

        try:
            failure = top_up()
            while pending:
                task, poll = pending.popleft()
                self.held -= 1
                result = self.wait(poll)
                failure = failure or top_up()
                if failure and not isinstance(failure.error, Exception):  # Ctrl-C
                    break
                yield task, result
            unwrap(failure)  # the plan's error comes after the batches that were read ahead of it
        finally:
            self.held -= len(pending)


class ThreadPool(Pool):
    "Threads that share one queue."

    def __init__(self, workers: WorkerOptions) -> None:
        super().__init__(workers)
        self.threads = Threads(workers.count, "jdl-worker")

    def _start(self, init_fn: Callable[[int], object]) -> None:
        for outcome in [self.threads.submit(init_fn, n) for n in range(self.workers.count)]:
            unwrap(self.wait(partial(outcome.get, timeout=POLL)))

    def begin(self, resources: EpochResources) -> bool:
        self.call = resources.call
        init_fn = resources.payload.init_fn
        if (
            init_fn
            and not self.threads.threads
            and (seeded := seeded_by(partial(self._start, init_fn)))
        ):
            warnings.warn(
                f"worker_init_fn seeded the global generator of {' and '.join(seeded)}, which "
                "worker threads share with your program. Pass worker_type='process', or draw from "
                "jdl.get_rng().",
                stacklevel=2,
            )
        return True

    def submit(self, job: Job, task: Task) -> Callable[[], Any]:
        return partial(self.threads.submit(partial(self.call, job), task).get, timeout=POLL)

    def end(self) -> None:
        self.threads.cancel()

    def close(self) -> None:
        super().close()
        self.threads.close()


def run_ahead(
    items: Generator[T, None, None], depth: int, resources: EpochResources
) -> Iterator[T]:
    "Advance `items` in the loader's thread for that, at most `depth` ahead of the consumer."
    thread = resources.loader_resources.ahead()
    end = object()
    left = threading.Event()

    def advance(items: Iterator[T]) -> object:
        with until(left):
            return end if left.is_set() else next(items, end)

    submit = partial(thread.submit, partial(resources.call, advance), items)
    pending = deque(submit() for _ in range(depth))
    try:
        while (item := unwrap(thread.wait(pending.popleft()))) is not end:
            pending.append(submit())
            yield item
    finally:
        left.set()
        if not thread.closed:  # as it is at exit, when other modules may be gone
            _stop_reading(thread, items, resources)


def _stop_reading(
    thread: Threads, items: Generator[Any, None, None], resources: EpochResources
) -> None:
    "The user's next line may read the same dataset, so a read under way must end."
    stopped = thread.submit(lambda items: items.close(), items)
    if threading.current_thread() in thread.threads:
        return
    try:
        stopped.get(timeout=1 if resources.loader_resources.workers else 10)
    except queue.Empty:
        if resources.runner:
            resources.runner.close()
