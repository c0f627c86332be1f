"""Fresh interpreters that end with their loader, or with their parent.

JAX hangs in a fork, so workers are started by loky, which also needs no main guard. An executor
would do most of the rest, but it can't take back queued work, has no worker numbers, and waits for
a hung worker when the interpreter exits.
"""

from __future__ import annotations

import errno
import os
import queue
import select
import signal
import time
import weakref
import zlib
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import partial
from importlib import import_module
from typing import Any

from jax_dataloader._base.permute import hash_seed
from jax_dataloader._base.tasks import Task
from jax_dataloader._base.threads import POLL, closed_error
from jax_dataloader._runners.base import Job, Start, WorkerOptions
from jax_dataloader._runners.cores import ONE_CORE
from jax_dataloader._runners.desk import MOST_SHARES, Desk
from jax_dataloader._runners.link import TICKET, Link, Parcel, Setup, pack
from jax_dataloader._runners.memory import Stock
from jax_dataloader._runners.pools import Pool, Ticket
from jax_dataloader._runners.program import Setting, checksums_of, settings_of
from jax_dataloader._runners.transport import Found, loads
from jax_dataloader._runners.worker import serve

_MOST_RESENT = 64 << 20  # bytes of a changed dataset that go to running workers; more restarts them
_MOST_UNPICKLED = 1 << 20  # bytes of a task, times the workers that each unpickle all of it
_LARGEST_FILE = 2**50  # bytes, of which nearly all are holes
_ATOMIC = 512  # bytes that every system writes to a pipe in one piece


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


def _check_file_size_limit() -> None:
    import resource

    if 0 <= resource.getrlimit(resource.RLIMIT_FSIZE)[0] < _LARGEST_FILE:
        raise OSError(
            errno.EFBIG,
            "Worker processes share memory through a sparse file, whose size the limit on files "
            "forbids. Run `ulimit -f unlimited`, or pass worker_type='thread'.",
        )


@contextmanager
def _naming_the_file_limit() -> Iterator[None]:
    try:
        yield
    except Exception as error:  # loky may fail anew as it cleans up
        if errno.EMFILE not in (getattr(each, "errno", 0) for each in (error, error.__context__)):
            raise
        message = "Too many open files to start a worker. Raise `ulimit -n`, or lower num_workers."
        raise OSError(errno.EMFILE, message) from error


def _environment() -> dict[str, str]:
    return {name: value for name, value in os.environ.items() if name not in ONE_CORE}


def _hash_seed() -> str:
    "All workers get the same, or `hash` of a string would depend on who reads the row."
    given = os.environ.get("PYTHONHASHSEED", "")
    return given if given.isdigit() else "0"


@contextmanager
def _variable(name: str, value: str) -> Iterator[None]:
    before = os.environ.get(name)
    os.environ[name] = value
    try:
        yield
    finally:
        if before is None:
            os.environ.pop(name, None)
        else:
            os.environ[name] = before


def _to_resend(pickles: list[Any]) -> list[Any] | None:
    "Copies of the pickles that aren't on the board, or `None` if they are too large."
    unkept = (each for each in pickles if not isinstance(each, Parcel))
    if sum(len(part) for each in unkept for part in each) > _MOST_RESENT:
        return None
    return [each if isinstance(each, Parcel) else list(map(bytearray, each)) for each in pickles]


class _Queue:
    "A pipe of tickets. Writing to it never blocks."

    def __init__(self, context: Any) -> None:
        self.theirs, self.ours = context.Pipe(duplex=False)
        os.set_blocking(self.ours.fileno(), False)
        self.unsent = bytearray()

    def flush(self) -> None:
        with suppress(OSError):  # it is full, or closed
            while self.unsent:
                del self.unsent[: os.write(self.ours.fileno(), self.unsent[:_ATOMIC])]


class _Crew:
    "The processes, and the tasks that they have. It outlives its pool, to end them."

    def __init__(self, link: Link, context: Any) -> None:
        self.link = link
        self.context = context
        self.pid = os.getpid()
        self.hash_seed = _hash_seed()
        self.processes: list[Any] = []
        self.queues: list[_Queue] = []
        self.work, self.out = Stock.pair(link.memory)
        self.under_way: dict[int, tuple[Desk, list[Any]]] = {}  # each list will get the result
        self.replies = select.poll()
        self.replies.register(link.replies, select.POLLIN)
        self.checked = time.monotonic()

    def launch(self, own_queue: bool) -> None:
        if own_queue or not self.queues:
            self.queues.append(_Queue(self.context))
        arguments = self.link, len(self.processes), self.queues[-1].theirs
        make = partial(self.context.Process, target=serve, args=arguments, daemon=True)
        if self.context.get_start_method() == "loky":
            # NumPy starts its threads when it is imported, which is before any code of ours runs.
            process = make(env=ONE_CORE | {"PYTHONHASHSEED": self.hash_seed})
            process.start()
        else:
            process = make()
            with _variable("PYTHONHASHSEED", self.hash_seed):
                process.start()
        self.processes.append(process)

    def send(self, parts: list[Any], shares: int, to: int, **facts: int) -> list[Any]:
        "Gives the list that will get the parts of the result."
        desk = Desk.new(self.work.take(), self.out.take(), parts, shares, **facts)
        number = desk.areas[0].number
        result: list[Any] = []
        self.under_way[number] = desk, result
        self.queues[to].unsent += b"".join(TICKET.pack(number, share) for share in range(shares))
        self.queues[to].flush()
        return result

    def receive(self, seconds: float) -> bool:
        "Collect the results that are ready, and say if there were any."
        for each in self.queues:
            if each.unsent:
                each.flush()
        tickets = b""
        with suppress(OSError):  # another thread has closed the loader
            if self.replies.poll(1000 * seconds):
                tickets = os.read(self.link.replies.fileno(), 4096)
        for number, _ in TICKET.iter_unpack(tickets):
            if found := self.under_way.pop(number, None):
                self._collect(*found)
        return bool(tickets)

    def _collect(self, desk: Desk, result: list[Any]) -> None:
        desk.refresh()
        desk.map_whole()
        parts, lent = desk.result(self.out.lend if self.out.can_lend else None)
        result.append(parts)
        self.work.give_back(desk.areas[0])
        if not lent:
            self.out.give_back(desk.areas[1])

    def dead(self) -> Any:
        "A process that has ended, if one has. They are looked at only now and then."
        if time.monotonic() - self.checked < POLL:
            return None
        self.checked = time.monotonic()
        return next((each for each in self.processes if each.exitcode is not None), None)

    def end(self) -> None:
        if self.pid != os.getpid():  # a forked child must leave its parent's workers alone
            return
        for process in self.processes:
            if process.is_alive():
                os.kill(process.pid, signal.SIGKILL)
        for process in self.processes:
            process.join()
        self.work.close()
        self.out.close()
        for desk, _ in list(self.under_way.values()):
            with suppress(Exception):  # its worker may have been killed as it wrote the ledger
                desk.refresh()
                desk.map_whole()
            for area in desk.areas:
                area.clear()
        self.under_way.clear()
        self.link.cut()
        if not self.out.lent:  # or else it closes with the last batch
            self.link.memory.close()
        for each in self.queues:
            each.ours.close()
            each.theirs.close()


class _Sent(Ticket):
    def __init__(self, pool: ProcessPool, result: list[Any], shares: int) -> None:
        self.pool = pool
        self.result = result
        self.shares = shares

    def ready(self) -> bool:
        return bool(self.result)

    def get(self) -> Any:
        while not self.result:
            self.pool.receive()
        return loads(self.result.pop())


class ProcessPool(Pool):
    "With `count`, it starts with only so many processes, and `grow` adds more."

    def __init__(
        self, workers: WorkerOptions, context: Any, loads_torch: bool, count: int | None = None
    ) -> None:
        super().__init__(workers)
        self.count = count or workers.count
        _check_file_size_limit()
        with _naming_the_file_limit():
            self.link = Link(workers.count, context, loads_torch)
        self.crew = _Crew(self.link, context)
        self.generation = 0  # a task is cancelled once another has begun
        self.setup: Setup | None = None
        self.checksums: list[int] = []  # of its payload
        self._end = weakref.finalize(self, self.crew.end)

    def begin(self, start: Start) -> bool:
        self.turn = 0
        self.seed = hash_seed(*start.key, "workers") >> 2
        self.found = Found()
        what = "the dataset, collate_fn and worker_init_fn"
        parts = pack(what, start.payload, True, found=self.found)
        self.known = {id(value): number for number, value in enumerate(self.found.shared)}
        checksums = list(map(zlib.crc32, parts))
        program = settings_of(self.found)
        setup: Setup | None
        if self.setup is None:
            keep: Any = self.link.board.keep
            program = [setting._replace(parts=keep(setting.parts)) for setting in program]
            setup = Setup(0, self.seed, start.settings, _environment(), program, 0, keep(parts))
        else:
            payload = None if checksums == self.checksums else parts
            setup = self._next_setup(self.setup, start.settings, program, payload)
        if setup is None:
            return False
        if setup is not self.setup:
            self.link.board.post(setup)
        self.setup = setup
        self.checksums = checksums
        self.grow(self.count)
        return True

    def _next_setup(
        self, old: Setup, jax: dict[str, Any], program: list[Setting], payload: list[Any] | None
    ) -> Setup | None:
        "What the running workers need now, or `None` if they must be replaced."
        before, now = checksums_of(old.program), checksums_of(program)
        if any(place.was_deleted() for place in before.keys() - now.keys()):
            return None
        environment = _environment()
        same = old.jax.items() >= jax.items() and environment == old.environment
        if payload is None and same and before == now:
            return old
        sent = {setting.checksum: setting.parts for setting in old.program}
        pickles = [payload or old.payload, *(sent.get(s.checksum, s.parts) for s in program)]
        if (copies := _to_resend(pickles)) is None:
            return None
        first, *others = copies
        program = [setting._replace(parts=parts) for setting, parts in zip(program, others)]
        payload_version = old.payload_version + (payload is not None)
        return Setup(old.version + 1, self.seed, jax, environment, program, payload_version, first)

    def grow(self, count: int) -> None:
        while len(self.crew.processes) < count:
            with _naming_the_file_limit():
                self.crew.launch(own_queue=self.workers.in_turn)
        self.count = count

    def submit(self, job: Job, task: Task, shares: int) -> Ticket:
        if self.pid != os.getpid() or self.closed or self.setup is None:
            raise closed_error()
        to = 0
        if job.pinned:
            to = task.shard
        elif self.workers.in_turn:
            to = self.turn % self.count
            self.turn += 1
        parts = pack("a stream's samples", (job, task), True, known=self.known)
        shares = max(1, min(shares, MOST_SHARES, _MOST_UNPICKLED // len(parts[0])))
        facts = {"version": self.setup.version, "generation": self.generation, "seed": self.seed}
        crew = self.crew
        result = crew.send(parts, shares, to, **facts)
        # Enough for all that is under way, and for the batches that a loop has in hand.
        crew.work.most_idle = crew.out.most_idle = max(crew.out.most_idle, self.held + 4)
        return _Sent(self, result, shares)

    def receive(self) -> None:
        "Raises `queue.Empty` if no result comes within `POLL`."
        received = self.crew.receive(POLL)
        if (process := self.crew.dead()) and not self.closed:
            raise RuntimeError(
                f"A worker process died (pid {process.pid}, exit code {process.exitcode}). If "
                "it ran out of memory, lower num_workers or prefetch_factor; to debug it, pass "
                "num_workers=0."
            )
        if not received:
            raise queue.Empty

    def collect(self) -> None:
        self.crew.receive(0)

    def count_started(self) -> int:
        return self.link.board.count_started(self.count)

    def starting(self) -> bool:
        with suppress(ValueError):  # another thread has closed the loader
            return self.count_started() < self.count
        return False

    def end(self) -> None:
        if self._end.alive and self.pid == os.getpid():  # an iterator may outlive the exit handlers
            self.generation += 1
            self.link.board.generation = self.generation

    def close(self) -> None:
        super().close()
        self._end()
