"""The protocol between a parent and its worker processes.

Each worker first gets a `Setup` with the dataset, and then one request for each task.
"""

from __future__ import annotations

import os
import signal
import sys
import threading
from contextlib import suppress
from functools import partial
from importlib import import_module
from typing import Any, NamedTuple

from jax_dataloader._base.failures import Failure, add_note, attempt
from jax_dataloader._runners.generators import Seeding
from jax_dataloader._runners.program import Setting, adopt
from jax_dataloader._runners.settings import adopt_jax_settings
from jax_dataloader._runners.torch import introduce_worker
from jax_dataloader._runners.transport import (
    Found,
    Parcel,
    SharedFile,
    dumps,
    loads,
    received_shared,
)

INLINE = 32 << 10  # bytes up to which a result goes through the pipe


def pack(what: str, value: object, outward: bool, **tables: Any) -> list[Any]:
    "`dumps`, with a note that names `what` could not be pickled."
    try:
        return dumps(value, outward, **tables)
    except Exception as error:
        add_note(
            error,
            f"Worker processes must pickle {what}. Change that, or pass worker_type='thread'.",
        )
        raise


class Setup(NamedTuple):
    "What a worker needs to load a `Payload`."

    content: list[bytearray] | Parcel | None  # `None` if the worker has it already
    settings: dict[str, Any]  # JAX's
    program: list[Setting]  # those that the worker hasn't had yet; their parts are like `content`


class Request(NamedTuple):
    slot: int  # of the worker's mailbox, for the result
    generation: int  # a request is cancelled once the parent has begun another generation
    seed: int  # of this epoch's first worker
    content: list[bytearray] | Setup


class Reply(NamedTuple):
    "A worker's result: a pickle's parts, or where they lie in its mailbox."

    worker: int
    slot: int
    content: list[bytearray] | Parcel


class Link:
    "What a parent shares with its workers. Each worker gets a copy of it."

    introduced: int  # in a worker: the seed that torch was last told

    def __init__(self, count: int, context: Any, loads_torch: bool) -> None:
        self.payload = SharedFile()  # its flag is the generation
        self.mailboxes = [SharedFile() for _ in range(count)]  # their flags say "started"
        self.lifeline, self.hold = context.Pipe(duplex=False)
        self.parent = os.getpid()
        self.loads_torch = loads_torch

    def __getstate__(self) -> dict[str, object]:
        return {name: value for name, value in vars(self).items() if name != "hold"}

    # In the parent

    def collect(self, reply: Reply) -> list[Any]:
        "The parts of a result. Its slot is then free."
        content = reply.content
        if isinstance(content, Parcel):
            return self.mailboxes[reply.worker].read(content)
        return content

    def cancel(self) -> None:
        if not self.payload.file.closed:  # as it is when an iterator outlives the exit handlers
            self.payload.flag += 1

    def starting(self) -> bool:
        return not all(mailbox.flag for mailbox in self.mailboxes)

    def cut(self) -> None:
        "End the workers, whatever they are doing."
        with suppress(OSError):
            self.hold.send_bytes(b"")
        for end in (self.hold, self.lifeline, self.payload, *self.mailboxes):
            end.close()

    # In a worker

    def start(self, number: int) -> None:
        signal.signal(signal.SIGINT, signal.SIG_IGN)  # the parent answers Ctrl-C
        threading.Thread(target=self._watch, daemon=True).start()
        self.number = number
        self.seeding = Seeding()
        self.found = Found()  # in the payload

    def _watch(self) -> None:
        while not self.lifeline.poll(1) and os.getppid() == self.parent:
            pass
        os._exit(0)

    def _introduce(self, seed: int) -> None:
        if seed != self.introduced and "torch" in sys.modules:
            introduce_worker(self.number, len(self.mailboxes), seed + self.number, self.dataset)
            self.introduced = seed

    def _parts(self, content: Any) -> list[Any]:
        return self.payload.map(content) if isinstance(content, Parcel) else list(content)

    def _load(self, setup: Setup, seed: int) -> None:
        adopt_jax_settings(setup.settings)
        for setting in setup.program:
            adopt(setting._replace(parts=self._parts(setting.parts)), self.seeding)
        if setup.content is None:
            return
        self.seeding.remove(self.found.generators)
        payload = loads(self._parts(setup.content), self.found)
        received_shared[:] = self.found.shared
        self.seeding.add(self.found.generators, "dataset")
        if self.loads_torch:
            import_module("torch")
        self.dataset = payload.dataset
        self.introduced = -1
        self._introduce(seed)
        self.mailboxes[self.number].flag = 1
        if torch := sys.modules.get("torch"):
            torch.set_num_threads(1)
        self.seeding.start(seed + self.number, payload.init_fn, self.number)

    def _run(self, parts: list[bytearray], seed: int) -> object:
        job, task = loads(parts)
        self._introduce(seed)
        self.seeding.seed(task.entropy(), splitting=job.pinned)
        return job(task)

    def answer(self, request: Request) -> Reply:
        slot, generation, seed, content = request
        result = None
        if isinstance(content, Setup):
            failure = attempt(partial(self._load, seed=seed), content)
            if failure or content.content is not None:
                self.load_failure = failure
            self.mailboxes[self.number].flag = 1
        elif generation == self.payload.flag or self.seeding.has_theirs:
            # Or else timing would decide how far a generator of the user's has moved.
            result = self.load_failure or attempt(partial(self._run, seed=seed), content)
        parts = attempt(lambda value: pack("what collate_fn returns", value[0], False), [result])
        if type(parts) is Failure:
            parts = dumps(parts, False)
        if sum(map(len, parts)) <= INLINE:
            return Reply(self.number, slot, list(map(bytearray, parts)))
        return Reply(self.number, slot, self.mailboxes[self.number].write(parts, slot))
