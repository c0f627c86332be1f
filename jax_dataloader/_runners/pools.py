"""Keep a bounded number of tasks with some workers; worker threads; running ahead."""

from __future__ import annotations

import itertools
import os
import queue
import threading
import time
import warnings
import weakref
from collections import deque
from collections.abc import Callable, Generator, Iterator
from contextlib import suppress
from functools import partial
from typing import Any

from jax_dataloader._base.failures import Failure, attempt, unwrap
from jax_dataloader._base.tasks import Task
from jax_dataloader._base.threads import POLL, Outcome, T, Threads, closed_error, until
from jax_dataloader._runners.base import EpochResources, Job, Results, Runner, Start, WorkerOptions
from jax_dataloader._runners.generators import seeded_by
from jax_dataloader._runners.pieces import Cutter, share_of


def count_shares(workers: int, first: bool) -> int:
    "Among how many workers a batch is shared. They make two at a time, but all make the first."
    return workers if first else -(-workers // 2)


class Ticket:
    "For a task that was started."

    shares = 1

    def ready(self) -> bool:
        return False

    def get(self) -> Any:
        "The result. Raises `queue.Empty` if it doesn't come within `POLL`."
        raise NotImplementedError


class _Line:
    "The tasks of one `map` that are under way."

    def __init__(self, job: Job, tasks: Iterator[Task]) -> None:
        self.job = job
        self.tasks = tasks
        self.pending: deque[tuple[Task, Ticket, int]] = deque()  # each with its load
        self.load = 0  # in shares
        self.first = True
        self.ended = False
        self.failure: Failure | None = None  # of the plan


class Pool(Runner):
    "Workers. Several maps may be under way at once, as a chain of datasets has jobs of its own."

    count: int  # of workers now

    def __init__(self, workers: WorkerOptions) -> None:
        self.workers = workers
        self.pid = os.getpid()
        self.held = 0  # tasks that were submitted and not yet handed over
        self.lines: weakref.WeakSet[_Line] = weakref.WeakSet()  # of filters and the like

    def submit(self, job: Job, task: Task, shares: int) -> Ticket:
        raise NotImplementedError

    def starting(self) -> bool:
        "Whether a worker is still importing, which doesn't count towards the timeout."
        return False

    def collect(self) -> None:
        "Bring the tickets' `ready` up to date."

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

    def result(self, job: Job, task: Task, ticket: Ticket) -> Any:
        return self.wait(ticket.get)

    def _start_next(self, line: _Line) -> None:
        task = attempt(lambda tasks: next(tasks, None), line.tasks)
        if task is None or type(task) is Failure or self.closed:
            line.ended = True
            line.failure = Failure(closed_error()) if self.closed else task
            return
        pieces = 1 if self.workers.in_turn else line.job.pieces(task)
        shares = 1 if pieces == 1 else min(pieces, count_shares(self.count, line.first))
        ticket = self.submit(line.job, task, shares)
        load = 1 if shares <= 1 else min(ticket.shares, count_shares(self.count, False))
        line.pending.append((task, ticket, load))
        line.load += load
        line.first = False
        self.held += 1

    def _top_up(self, line: _Line) -> None:
        "The jobs of a mixture's many sources share one budget, and each keeps one task."
        depth = self.count * self.workers.prefetch
        while not line.ended and (
            not line.pending or (line.load < depth and (line.job.group or self.held < 4 * depth))
        ):
            self._start_next(line)

    def _work_ahead(self) -> None:
        """Between batches, start tasks for the jobs that will need many at once. Only a few are
        unfinished at a time, as the batches' own tasks queue behind them."""
        lines = [line for line in self.lines if line.job.ahead]
        if not lines or self.workers.in_turn:
            return
        for _ in range(self.count * self.workers.prefetch - self._count_unfinished()):
            short = [n for n in lines if not n.ended and len(n.pending) < n.job.ahead]
            if not short:
                return
            self._start_next(min(short, key=lambda line: len(line.pending)))

    def _count_unfinished(self) -> int:
        self.collect()
        return sum(not ticket.ready() for line in self.lines for _, ticket, _ in line.pending)

    def _take(self, line: _Line) -> tuple[Task, Any]:
        task, ticket, load = line.pending.popleft()
        line.load -= load
        self.held -= 1
        result = self.result(line.job, task, ticket)
        self._top_up(line)
        if line.job.group and self.lines:
            self._work_ahead()
        if line.failure and not isinstance(line.failure.error, Exception):  # Ctrl-C
            line.failure.throw()
        return task, result

    def map(self, job: Job, tasks: Iterator[Task]) -> Results:
        line = _Line(job, tasks)
        if not job.group:
            self.lines.add(line)
        try:
            self._top_up(line)
            while line.pending:
                yield self._take(line)
            unwrap(line.failure)  # the plan's error comes after the batches that were read ahead
        finally:
            self.held -= len(line.pending)
            line.ended = True


class _Queued(Ticket):
    def __init__(self, outcome: Outcome, shares: int = 1) -> None:
        self.outcome = outcome
        self.shares = shares

    def ready(self) -> bool:
        return not self.outcome.empty()

    def get(self) -> Any:
        return self.outcome.get(timeout=POLL)


class _Shared:
    "A task that several threads work on. The last to finish its share makes the batch."

    def __init__(self, job: Job, cutter: Cutter, task: Task, shares: int) -> None:
        self.job = job
        self.cutter = cutter
        self.task = task
        self.parts: list[Any] = [None] * shares
        self.done = itertools.count(1)
        self.outcome: Outcome = queue.SimpleQueue()

    def _join(self, parts: list[Any]) -> Any:
        return self.cutter.join(self.task, list(map(unwrap, parts)), None)

    def __call__(self, share: int) -> None:
        rows = share_of(self.task.rows.size, share, len(self.parts))
        self.parts[share] = attempt(partial(self.cutter.read, self.task), rows)
        if next(self.done) == len(self.parts):
            self.outcome.put(self.job.finish(attempt(self._join, self.parts)))


class ThreadPool(Pool):
    "Threads that share one queue."

    def __init__(self, workers: WorkerOptions) -> None:
        super().__init__(workers)
        self.count = workers.count
        self.threads = Threads(workers.count, "jdl-worker")

    def _start(self, init_fn: Callable[[int], object]) -> None:
        for outcome in [self.threads.submit(init_fn, n) for n in range(self.count)]:
            unwrap(self.wait(_Queued(outcome).get))

    def begin(self, start: Start) -> bool:
        self.call = start.call
        init_fn = start.payload.init_fn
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

    def submit(self, job: Job, task: Task, shares: int) -> Ticket:
        if shares == 1 or not job.cutter:
            return _Queued(self.threads.submit(partial(self.call, job), task))
        shared = _Shared(job, job.cutter, task, shares)
        for share in range(shares):
            self.threads.submit(partial(self.call, shared), share)
        return _Queued(shared.outcome, shares)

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
