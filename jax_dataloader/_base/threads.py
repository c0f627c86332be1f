"""A pool of daemon threads, for all the work that this package does in the background.

`concurrent.futures` can't be used: it refuses work once the main thread has ended, and the
interpreter waits at exit for a thread of its that hangs. An idle thread here refers to nothing, so
it keeps no loader alive.
"""

from __future__ import annotations

import os
import queue
import threading
import time
import weakref
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import closing, contextmanager, suppress
from itertools import islice
from typing import Any, TypeAlias, TypeVar

from jax_dataloader._base.failures import Unskippable, attempt, unwrap

T = TypeVar("T")
R = TypeVar("R")
POLL = 0.1  # seconds between looks at whether the work can still finish
Outcome: TypeAlias = "queue.SimpleQueue[Any]"  # gets one value, or its Failure


most_cores = 2**31  # in a worker process, 1
_own = threading.local()  # `stops`: the events that say that nobody waits for this thread's work


@contextmanager
def until(stop: threading.Event) -> Iterator[None]:
    "Within this, the thread's long waits end with an error once the event is set."
    before = getattr(_own, "stops", ())
    _own.stops = *before, stop
    try:
        yield
    finally:
        _own.stops = before


def _stopped() -> bool:
    return any(stop.is_set() for stop in getattr(_own, "stops", ()))


def pause(seconds: float) -> None:
    "As `time.sleep`, but not for longer than the thread's work is wanted."
    end = time.monotonic() + seconds
    while not _stopped():
        if (left := end - time.monotonic()) <= 0:
            return
        time.sleep(min(left, POLL))
    raise closed_error()


def _serve(inbox: queue.SimpleQueue[Any], first: list[Any], stop: threading.Event) -> None:
    _own.stops = (stop,)
    while item := first.pop() if first else inbox.get():
        item[0].put(attempt(item[1], item[2]))
        del item
    inbox.put(None)


def _drain(inbox: queue.SimpleQueue[Any]) -> None:
    with suppress(queue.Empty):
        while True:
            inbox.get_nowait()


def _stop(
    inbox: queue.SimpleQueue[Any],
    threads: list[threading.Thread],
    stop: threading.Event,
    wait: float = 1,
) -> None:
    stop.set()
    _drain(inbox)
    inbox.put(None)
    deadline = time.monotonic() + wait  # a thread that hangs is abandoned
    for thread in threads:
        if thread is not threading.current_thread():
            thread.join(max(0, deadline - time.monotonic()))


def count_cores() -> int:
    "The cores that this process may use."
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    return min(cores or 1, most_cores)


class _Closed(RuntimeError, Unskippable):
    pass


def closed_error() -> RuntimeError:
    return _Closed(
        "The loader was closed during this epoch, or this process is a fork of the one that began "
        "it. Call iter(loader) to start another."
    )


class Threads:
    "Up to `count` threads, which start as work arrives and end with this object."

    def __init__(self, count: int, name: str) -> None:
        self.count = count
        self.name = name
        self.pid = os.getpid()
        self.inbox: queue.SimpleQueue[Any] = queue.SimpleQueue()
        self.threads: list[threading.Thread] = []
        self.stop = threading.Event()
        self._stop = weakref.finalize(self, _stop, self.inbox, self.threads, self.stop)

    @property
    def closed(self) -> bool:
        "Threads don't survive a fork, so in a forked child the pool is closed."
        return not self._stop.alive or self.pid != os.getpid()

    def submit(self, fn: Callable[[Any], object], value: object) -> Outcome:
        "Start `fn(value)`. Each of the first `count` calls gets a new thread."
        outcome: Outcome = queue.SimpleQueue()
        if len(self.threads) >= self.count or self.closed:
            self.inbox.put((outcome, fn, value))
        else:
            name = f"{self.name}-{len(self.threads)}"
            first = [(outcome, fn, value)]
            thread = threading.Thread(
                None, _serve, name, (self.inbox, first, self.stop), daemon=True
            )
            thread.start()
            self.threads.append(thread)
        return outcome

    def wait(self, outcome: Outcome, timeout: float = 0) -> Any:
        "The value or its `Failure`. `timeout` is the loader's, for a wait that holds up a batch."
        since = time.monotonic()
        while not self.closed:
            with suppress(queue.Empty):
                return outcome.get(timeout=POLL)
            pause(0)
            if timeout and time.monotonic() - since > timeout:
                raise TimeoutError(
                    f"No rows came from the files within timeout={timeout} seconds. Check their "
                    "server or disk, or raise the timeout."
                )
        raise closed_error()

    def cancel(self) -> None:
        "Forget the work that has not begun."
        if not self.closed:
            _drain(self.inbox)

    def close(self, wait: float = 1) -> None:
        if self._stop.detach():
            _stop(self.inbox, self.threads, self.stop, wait)


def in_threads(fn: Callable[[T], R], values: Iterable[T], count: int, name: str) -> Iterator[R]:
    "`map` in `count` threads, a bounded way ahead."
    with closing(Threads(count, name)) as threads:
        outcomes = (threads.submit(fn, value) for value in values)
        pending = deque(islice(outcomes, 16 * count))
        while pending:
            yield unwrap(threads.wait(pending.popleft()))
            pending.extend(islice(outcomes, 1))
