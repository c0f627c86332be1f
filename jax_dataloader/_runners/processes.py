"""Fresh interpreters that end with their loader, or with their parent.

JAX hangs in a fork, so workers are started by loky, which also needs no main guard. An executor
would do most of the rest, but it can't take back queued work, has no worker numbers, and waits for
a hung worker when the interpreter exits.
"""

from __future__ import annotations

import itertools
import os
import queue
import signal
import threading
import weakref
import zlib
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from importlib import import_module
from typing import Any, cast

from jax_dataloader._base.permute import hash_seed
from jax_dataloader._base.tasks import Task
from jax_dataloader._base.threads import POLL, closed_error
from jax_dataloader._runners.base import EpochResources, Job, WorkerOptions
from jax_dataloader._runners.link import Link, Reply, Request, Setup, pack
from jax_dataloader._runners.pools import Pool
from jax_dataloader._runners.program import Place, changed_since, settings_of
from jax_dataloader._runners.transport import Found, loads

_MOST_RESENT = 64 << 20  # bytes of a changed dataset that go to running workers; more restarts them


def _work(link: Link, number: int, pipe: Any) -> None:
    inbox: queue.SimpleQueue[Any] = queue.SimpleQueue()

    def receive() -> None:  # always reading, so that the two sides never both block on a send
        with suppress(EOFError, OSError):
            while True:
                inbox.put(pipe.recv())

    threading.Thread(target=receive, daemon=True).start()
    link.start(number)
    with suppress(ConnectionError):
        while True:
            pipe.send(link.answer(inbox.get()))


def _end(link: Link, processes: list[Any], pipes: list[Any]) -> None:
    if link.parent != os.getpid():  # a forked child must leave its parent's workers alone
        return
    for process in processes:
        if process.is_alive():
            os.kill(process.pid, signal.SIGKILL)
    for process in processes:
        process.join()
    link.cut()
    for pipe in pipes:
        pipe.close()


def process_context(given: object = None) -> object:
    "The context that `multiprocessing_context` names."
    import multiprocessing

    if given in (None, "loky"):
        return import_module("loky.backend.context").get_context("loky")
    context = multiprocessing.get_context(given) if isinstance(given, str) else given
    if (
        not isinstance(context, multiprocessing.context.BaseContext)
        or context.get_start_method() == "fork"
    ):
        raise ValueError(
            "multiprocessing_context must be 'spawn', 'forkserver' or omitted, as JAX hangs in "
            f"a fork; got {given!r}."
        )
    return context


class ProcessPool(Pool):
    "Processes that take tasks in turn. Each has a pipe of its own."

    def __init__(self, workers: WorkerOptions, context: Any, loads_torch: bool) -> None:
        super().__init__(workers)
        self.link = Link(workers.count, context, loads_torch)
        self.context = context
        self.checksums: list[int] = []  # of what the workers have
        self.sent: dict[Place, int] = {}  # likewise, of the program's settings
        self.settings: dict[str, Any] = {}
        # For each worker, the slots in use, each with the list that will get its result.
        self.slots: list[dict[int, list[Any]]] = [{} for _ in range(workers.count)]
        self.processes: list[Any] = []
        self.pipes: list[Any] = []
        self._end = weakref.finalize(self, _end, self.link, self.processes, self.pipes)

    def _launch(self) -> None:
        for number in range(self.workers.count):
            ours, theirs = self.context.Pipe()
            process = self.context.Process(
                target=_work, args=(self.link, number, theirs), daemon=True
            )
            process.start()
            theirs.close()
            self.processes.append(process)
            self.pipes.append(ours)

    def begin(self, resources: EpochResources) -> bool:
        self.turn = 0
        self.seed = hash_seed(*resources.key, "workers") >> 2
        self.found = Found()
        what = "the dataset, collate_fn and worker_init_fn"
        parts = pack(what, resources.payload, True, found=self.found)
        self.known = {id(value): number for number, value in enumerate(self.found.shared)}
        checksums = list(map(zlib.crc32, parts))
        same = checksums == self.checksums and self.settings.items() >= resources.settings.items()
        program = settings_of(self.found.code)
        sent = {place: setting.checksum for setting in program for place in setting.places}
        new = changed_since(program, self.sent)
        if self.sent.keys() - sent.keys():  # only a new worker has what the module began with
            return False
        if same and not new:
            return True
        pickles = [setting.parts for setting in new] + ([] if same else [parts])
        contents: list[Any]
        if not self.processes:
            contents = [self.link.payload.write(each, n) for n, each in enumerate(pickles, 1)]
            self._launch()
        elif sum(len(part) for each in pickles for part in each) <= _MOST_RESENT:
            contents = [list(map(bytearray, each)) for each in pickles]
        else:
            return False
        self.checksums = checksums
        self.sent = sent
        self.settings = resources.settings
        new = [setting._replace(parts=content) for setting, content in zip(new, contents)]
        for number in range(self.workers.count):
            self._request(number, Setup(None if same else contents[-1], resources.settings, new))
        return True

    def _request(self, number: int, content: list[bytearray] | Setup) -> list[Any]:
        slots = self.slots[number]
        slot = next(slot for slot in itertools.count(1) if slot not in slots)
        slots[slot] = []
        with suppress(ConnectionError):  # a dead worker is reported when its result is due
            self.pipes[number].send(Request(slot, self.link.payload.flag, self.seed, content))
        return slots[slot]

    def submit(self, job: Job, task: Task) -> Callable[[], Any]:
        if self.pid != os.getpid():
            raise closed_error()
        number = task.shard if job.pinned else self.turn % self.workers.count
        if not job.pinned:
            self.turn += 1
        parts = pack("a stream's samples", (job, task), True, known=self.known)
        return partial(self._poll, self._request(number, list(map(bytearray, parts))))

    def _poll(self, result: list[Any]) -> Any:
        while not result:
            reply = self._receive()
            self.slots[reply.worker].pop(reply.slot).append(self.link.collect(reply))
        return loads(result[0])

    def starting(self) -> bool:
        return self.link.starting()

    def end(self) -> None:
        if self.pid == os.getpid():
            self.link.cancel()

    def close(self) -> None:
        super().close()
        self._end()

    def _receive(self) -> Reply:
        "Some worker's next reply. Raises `queue.Empty` after `POLL`."
        from multiprocessing.connection import wait

        with suppress(EOFError, OSError, ValueError):
            if ready := wait(self.pipes, POLL):
                return cast(Reply, cast(Any, ready[0]).recv())
        for process in self.processes:
            if process.exitcode is not None and not self.closed:
                raise RuntimeError(
                    f"A worker process died (pid {process.pid}, exit code {process.exitcode}). If "
                    "it ran out of memory, lower num_workers or prefetch_factor; to debug it, pass "
                    "num_workers=0."
                )
        raise queue.Empty
