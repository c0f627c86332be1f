"""Workers that start only when the loop has had to wait for them.

Where only this package's code runs, no value can depend on who runs it. The work then moves on as
the waiting adds up: from the caller's thread to threads, and on a large host to processes. The
user's code runs in processes from the start. Their number grows with the share of time spent waiting.
"""

from __future__ import annotations

import math
import os
import sys
import time
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

from jax_dataloader._base.failures import Failure
from jax_dataloader._base.tasks import Task
from jax_dataloader._runners.base import Job, Runner, Start, WorkerOptions
from jax_dataloader._runners.cores import free_memory, own_memory
from jax_dataloader._runners.pools import Pool, ThreadPool, Ticket

MOST_THREADS = 4  # more gain nothing, because of the GIL
# Seconds
_THREADS_AFTER = 0.02  # of waiting
_PROCESSES_AFTER = 1.0  # likewise; about what it takes to start them
_QUICK_ROW = 100e-6  # a quicker row holds the GIL for most of its time, and threads slow it down
_QUICK_TASK = 2e-3  # a quicker task is done before a process has got it
_COLD_START = 0.25  # the most that the first task may spend on imports
_WINDOW = 0.25  # over which the waiting is measured

_LITTLE_WAITING = 0.03  # of the time
_MOST_GROWTH = 8  # times, in one go
_LEAST_MEMORY = 128 << 20  # bytes for a process


def processes_for(
    workers: WorkerOptions, context: object, loads_torch: bool, count: int | None = None
) -> Any:
    from jax_dataloader._runners.processes import ProcessPool, process_context

    return ProcessPool(workers, context or process_context(), loads_torch, count)


def runner_for(
    workers: WorkerOptions | None, context: object = None, loads_torch: bool = False
) -> Callable[[], Runner]:
    "What makes the runners for these workers."
    if workers is None:
        return Runner
    if workers.kind == "thread":
        return partial(ThreadPool, workers)
    make = partial(processes_for, workers, context, loads_torch)
    return partial(AutoPool, workers, make) if workers.kind == "either" or workers.auto else make


class _Here(Ticket):
    "A task that runs in the thread that asks for its result."

    def __init__(self, pool: AutoPool, job: Job, task: Task) -> None:
        self.pool = pool
        self.job = job
        self.task = task

    def get(self) -> Any:
        began = time.perf_counter()
        result = self.job(self.task)
        self.pool.note_cost(self.job, self.task, time.perf_counter() - began)
        return result


class _Checked(Ticket):
    "A process may not reach what a thread does, such as a file system in memory."

    def __init__(self, pool: AutoPool, sent: Ticket, job: Job, task: Task) -> None:
        self.pool = pool
        self.sent = sent
        self.again = partial(job, task)
        self.shares = sent.shares
        self.ready = sent.ready  # type: ignore[method-assign]

    def get(self) -> Any:
        result = self.sent.get()
        if type(result) is Failure:
            result = self.again()
            if type(result) is not Failure:
                self.pool.may_have_processes = False
        return result


class AutoPool(Pool):
    def __init__(self, workers: WorkerOptions, make: Callable[[int], Any]) -> None:
        super().__init__(workers)
        self.make = make  # processes, given their number
        self.threads: ThreadPool | None = None
        self.processes: Any = None
        self.ready = False  # they have taken over
        self.either = workers.kind == "either"
        has_room = workers.count > MOST_THREADS and sys.platform != "win32"
        self.may_have_processes = has_room or not self.either
        self.memory: float | None = None  # that they may take
        self.costs: dict[int, list[tuple[float, float]]] = {}  # by job: of a task, and of its rows
        self.waited = 0.0  # in all
        self.window = time.monotonic(), 0.0  # its start, and `waited` at that time
        self.was_starting = (
            True  # a process, at that time; the waiting then says nothing of the need
        )

    @property
    def left_behind(self) -> bool:
        "In a forked child, which has none of the workers, and does their work itself."
        return self.either and self.pid != os.getpid()

    @property
    def current(self) -> Pool | None:
        if self.left_behind:
            return None
        return self.processes if self.ready and self.may_have_processes else self.threads

    @property
    def count(self) -> int:  # type: ignore[override]
        return self.current.count if self.current else 0

    def begin(self, start: Start) -> bool:
        # A copy, as the epoch's resources refer to this pool.
        self.start = Start(start.payload, start.key, start.settings, start.call)
        self.window = time.monotonic(), self.waited
        if self.threads:
            self.threads.begin(start)
        if self.processes:
            return self.may_have_processes and bool(self.processes.begin(start))
        if not self.either:
            self._start_processes(self.workers.count if self.workers.in_turn else 2)
            self.ready = True
        elif not self.workers.auto:
            self._start_threads()
            self._try_processes(self.workers.count)
        elif self.workers.timeout:
            self._start_threads()
        return True

    def _start_threads(self) -> None:
        if self.threads is None:
            count = min(self.workers.count, MOST_THREADS if self.workers.auto else math.inf)
            self.threads = ThreadPool(replace(self.workers, count=int(count)))
            self.threads.begin(self.start)

    def _start_processes(self, count: int) -> None:
        self.processes = self.make(self._within_limits(count))
        self.processes.begin(self.start)

    def _try_processes(self, count: int) -> None:
        try:
            self._start_processes(count)
        except Exception:  # such as data that can't be pickled, or a process that may have none
            self.may_have_processes = False
            if self.processes:
                self.processes.close()
            self.processes = None

    def _within_limits(self, count: float) -> int:
        if not self.workers.auto:
            return self.workers.count
        if self.memory is None:
            self.memory = free_memory() / 2
        each = own_memory(self.processes.crew.processes[0].pid) if self.processes else 0
        return max(1, int(min(count, self.workers.count, self.memory / max(each, _LEAST_MEMORY))))

    def note_cost(self, job: Job, task: Task, seconds: float) -> None:
        "Of a job's last two tasks, the quicker counts."
        costs = self.costs.setdefault(id(job), [])
        costs[1:] = [(seconds, seconds / max(task.rows.size, 1))]
        costs.reverse()

    def _least_costs(self) -> tuple[float, float]:
        "Of a task and of a row, in the slowest job."
        known = [min(c) for c in self.costs.values() if len(c) > 1 or c[0][0] > _COLD_START]
        return max(known, default=(0, 0))

    def result(self, job: Job, task: Task, ticket: Ticket) -> Any:
        if self.left_behind:
            return job(task)
        began = time.monotonic()
        result = self.wait(ticket.get)
        self._note_waiting(time.monotonic() - began)
        return result

    def _note_waiting(self, seconds: float) -> None:
        self.waited += seconds
        if self.closed:
            return
        if self.processes:
            if self.may_have_processes and not self.workers.in_turn:
                self._adjust()
            return
        task, row = self._least_costs() if self.costs else (math.inf, math.inf)
        if self.waited > _THREADS_AFTER and row > _QUICK_ROW and task > _QUICK_TASK:
            self._start_threads()
        worth_it = self.may_have_processes and self.waited > _PROCESSES_AFTER and task > _QUICK_TASK
        still_waits = worth_it and self._share_waited() > _LITTLE_WAITING
        if still_waits and self._within_limits(math.inf) > MOST_THREADS:
            self._try_processes(2 * MOST_THREADS)

    def _share_waited(self) -> float:
        "Of the window, if that has ended."
        began, waited = self.window
        now = time.monotonic()
        if now - began < _WINDOW:
            return 0
        self.window = now, self.waited
        return (self.waited - waited) / (now - began)

    def _adjust(self) -> None:
        share = self._share_waited()
        processes = self.processes
        if not self.ready:
            self.ready = processes.count_started() >= min(processes.count, MOST_THREADS)
        elif share > _LITTLE_WAITING and not self.was_starting:
            growth = min(1 / max(1 - share, 1e-3), _MOST_GROWTH)
            processes.grow(max(processes.count, self._within_limits(processes.count * growth + 1)))
        if self.window[1] == self.waited:  # a new one has begun
            self.was_starting = processes.starting()

    def submit(self, job: Job, task: Task, shares: int) -> Ticket:
        if (pool := self.current) is None:
            return _Here(self, job, task)
        pool.held = self.held
        if pool is self.threads or not self.either:
            return pool.submit(job, task, shares)
        try:
            return _Checked(self, pool.submit(job, task, shares), job, task)
        except Exception:
            self.may_have_processes = False
            return self.submit(job, task, shares)

    def _pools(self) -> list[Pool]:
        return [pool for pool in (self.threads, self.processes) if pool and not self.left_behind]

    def starting(self) -> bool:
        return self.current is not None and self.current.starting()

    def collect(self) -> None:
        for pool in self._pools():
            pool.collect()

    def end(self) -> None:
        for pool in self._pools():
            pool.end()

    def close(self) -> None:
        super().close()
        for pool in self._pools():
            pool.close()
