"""What a worker process does."""

from __future__ import annotations

import os
import signal
import sys
import threading
from contextlib import suppress
from functools import cache, partial
from importlib import import_module
from typing import Any, NamedTuple

from jax_dataloader._base.failures import Failure, attempt
from jax_dataloader._base.permute import hash_seed
from jax_dataloader._base.tasks import Task
from jax_dataloader._runners.base import Job
from jax_dataloader._runners.cores import keep_to_one_core, limit_loaded_libraries
from jax_dataloader._runners.desk import RESULT, TASK, Desk
from jax_dataloader._runners.generators import Seeding
from jax_dataloader._runners.link import TICKET, Link, Setup, pack
from jax_dataloader._runners.memory import Area
from jax_dataloader._runners.pieces import Cutter, piece_rows, share_of
from jax_dataloader._runners.program import Place, adopt, changed_since, checksums_of
from jax_dataloader._runners.settings import adopt_jax_settings
from jax_dataloader._runners.torch import introduce_worker
from jax_dataloader._runners.transport import Found, dumps, loads, received_shared


class _Pickled(NamedTuple):
    parts: list[Any]


class Worker:
    def __init__(self, link: Link, number: int) -> None:
        self.link = link
        self.number = number
        self.areas = cache(partial(Area, link.memory))
        self.kept = link.board.map()
        self.version = self.payload_version = -1
        self.adopted: dict[Place, int] = {}
        self.environment: dict[str, str] = {}  # the loader's, as last adopted
        self.found = Found()  # in the payload
        self.seeding = Seeding()
        self.introduced = -1  # the seed that torch was last told
        self.dataset: Any = None
        self.load_failure: Failure | None = None

    def catch_up(self) -> None:
        setup = self.link.board.setup()
        self.version = setup.version
        self.load_failure = attempt(self._load, setup)
        self.seeding.settle()
        self.link.board.note_started(self.number)

    def _load(self, setup: Setup) -> None:
        parts = partial(self.link.board.parts, kept=self.kept)
        self._adopt_environment(setup.environment)
        adopt_jax_settings(setup.jax)
        for setting in changed_since(setup.program, self.adopted):
            adopt(setting._replace(parts=parts(setting.parts)), self.seeding)
        self.adopted = checksums_of(setup.program)
        if setup.payload_version == self.payload_version:
            return
        self.seeding.remove(self.found.generators)
        payload = loads(parts(setup.payload), self.found)
        received_shared[:] = self.found.shared
        self.seeding.add(self.found.generators, "")
        if self.link.loads_torch:
            import_module("torch")
        self.dataset = payload.dataset
        self.introduced = -1
        self._introduce(setup.seed)
        limit_loaded_libraries()
        self.link.board.note_started(self.number)  # the user's code counts towards the timeout
        self.seeding.start(setup.seed + self.number, payload.init_fn, self.number)
        self.payload_version = setup.payload_version

    def _adopt_environment(self, environment: dict[str, str]) -> None:
        "What has changed of it, as `worker_init_fn` may have set others."
        for name in self.environment.keys() - environment.keys():
            os.environ.pop(name, None)
        os.environ.update(environment.items() - self.environment.items())
        self.environment = environment

    def _introduce(self, seed: int) -> None:
        if seed != self.introduced and "torch" in sys.modules:
            introduce_worker(self.number, self.link.count, seed + self.number, self.dataset)
            self.introduced = seed

    def _is_wanted(self, desk: Desk) -> bool:
        "Timing must not decide how far a generator of the user's moves, so such work always is."
        current = desk.ledger["generation"] == self.link.board.generation
        return desk.ledger["version"] == self.version and (current or self.seeding.has_theirs)

    def _open_task(self, desk: Desk) -> tuple[Job, Task]:
        if self.load_failure:
            raise self.load_failure.error
        self._introduce(desk.ledger["seed"])
        return loads(desk.get(TASK) or [])  # type: ignore[no-any-return]

    def _read(self, cutter: Cutter, task: Task, rows: range) -> list[Any]:
        "The user's code draws from generators that are seeded for each piece, whoever reads it."
        if not cutter.runs_code:
            return [cutter.read(task, rows)]
        parts = []
        length = piece_rows(task.rows.size)
        entropy = task.entropy()
        for start in rows[::length]:
            self.seeding.seed(hash_seed(entropy, start), splitting=False)
            parts.append(cutter.read(task, range(start, min(start + length, rows.stop))))
        return parts

    def _whole(self, opened: tuple[Job, Task]) -> object:
        job, task = opened
        if not (job.cutter and job.cutter.runs_code and job.pieces(task) > 1):
            self.seeding.seed(task.entropy(), splitting=job.pinned)
            return job(task)
        return self._finish(job, task, self._read(job.cutter, task, range(task.rows.size)), None)

    def _finish(self, job: Job, task: Task, parts: list[Any], desk: Desk | None) -> object:
        assert job.cutter
        self.seeding.seed(task.entropy(), splitting=False)
        return job.finish(job.cutter.join(task, parts, desk.adjoined if desk else None))

    def _share(self, desk: Desk, share: int, opened: tuple[Job, Task]) -> list[Any]:
        job, task = opened
        assert job.cutter
        rows = share_of(task.rows.size, share, desk.ledger["shares"])
        parts = self._read(job.cutter, task, rows)
        return [job.cutter.placed(task, parts, desk.room)]

    def _join(self, desk: Desk, opened: tuple[Job, Task]) -> object:
        job, task = opened
        assert job.cutter
        parts = []
        for share in range(desk.ledger["shares"]):
            # The user's collate may keep what it gets, so it gets no view of the desk.
            if pickled := desk.get(share, copy=not job.cutter.in_place):
                if type(found := loads(pickled)) is Failure:
                    return _Pickled(pickled)  # pickled again, it would get a second traceback
                parts += found
            else:  # its samples can't be pickled
                rows = share_of(task.rows.size, share, desk.ledger["shares"])
                parts += self._read(job.cutter, task, rows)
        return self._finish(job, task, parts, desk)

    def work_on(self, desk: Desk, share: int) -> bool:
        "Says whether the task is now done."
        if desk.ledger["version"] > self.version:
            self.catch_up()
        if not self._is_wanted(desk):
            return desk.sign(share)
        opened = attempt(self._open_task, desk)
        if desk.ledger["shares"] == 1:
            result = attempt(self._whole, opened)
        elif not _leave_share(desk, share, attempt(partial(self._share, desk, share), opened)):
            return False
        elif self._is_wanted(desk):
            result = attempt(partial(self._join, desk), opened)
        else:
            return True
        failure = attempt(partial(_leave_result, desk), [result])
        if type(failure) is Failure:
            desk.put(RESULT, dumps(failure, False))
        return True


def _leave_share(desk: Desk, share: int, parts: object) -> bool:
    with suppress(Exception):
        return desk.put(share, dumps(parts, False))
    return desk.sign(share)


def _leave_result(desk: Desk, result: list[object]) -> None:
    (value,) = result  # in a list, as `attempt` would pass over a `Failure`
    pickled = (
        value.parts
        if isinstance(value, _Pickled)
        else pack("what collate_fn returns", value, False)
    )
    desk.put(RESULT, pickled)


def _watch(lifeline: Any, parent: int) -> None:
    "A fork of the loader's process may hold the lifeline after that has died."
    while not lifeline.poll(1) and os.getppid() == parent:
        pass
    os._exit(0)


def serve(link: Link, number: int, tickets: Any) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the parent answers Ctrl-C
    threading.Thread(target=_watch, args=(link.lifeline, os.getppid()), daemon=True).start()
    keep_to_one_core()
    worker = Worker(link, number)
    worker.catch_up()
    with suppress(ConnectionError):
        while ticket := os.read(tickets.fileno(), TICKET.size):
            desk, share = TICKET.unpack(ticket)
            if worker.work_on(Desk.open(desk, worker.areas), share):
                os.write(link.replying.fileno(), ticket)
