"""What a loader's process shares with its worker processes.

Pipes carry only *tickets* of eight bytes: the number of a desk, and of a share of its task. All else
lies in shared memory. The workers take tickets from one pipe, so a free worker takes the next.
Workers that have a state of their own get a pipe each, and take whole tasks in turn.
"""

from __future__ import annotations

import mmap
import os
import pickle
import struct
from contextlib import suppress
from typing import Any, NamedTuple

from jax_dataloader._base.failures import add_note
from jax_dataloader._runners.memory import SPACING, SharedFile, aligned
from jax_dataloader._runners.program import Setting
from jax_dataloader._runners.transport import dumps

TICKET = struct.Struct("II")
# What lies where on the board
_GENERATION, _SETUP_SIZE, _STARTED, _SETUP, _FIRST_PICKLES = 0, 8, 16, 1 << 16, SPACING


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


class Parcel(NamedTuple):
    "Where the parts of a pickle lie on the board."

    spans: list[tuple[int, int]]


class Setup(NamedTuple):
    "All that a worker must have before a task. It loads what has changed since its last."

    version: int
    seed: int  # of the first worker, in the epoch that made this version
    jax: dict[str, Any]
    environment: dict[str, str]
    program: list[Setting]  # their parts are like `payload`
    payload_version: int
    payload: list[bytearray] | Parcel


class Board:
    "A shared file with the setup, the generation of tasks that is wanted, and who has started."

    def __init__(self) -> None:
        self.file = SharedFile()
        self.end = _FIRST_PICKLES

    @property
    def generation(self) -> int:
        return int.from_bytes(self.file.read(_GENERATION, 8))

    @generation.setter
    def generation(self, value: int) -> None:
        self.file.write(value.to_bytes(8), _GENERATION)

    def note_started(self, worker: int) -> None:
        self.file.write(b"\1", _STARTED + worker)

    def count_started(self, workers: int) -> int:
        return self.file.read(_STARTED, workers).count(1)

    def post(self, setup: Setup) -> None:
        data = pickle.dumps(setup, 5)
        with self.file.locked(_SETUP):
            self.file.write(data, _SETUP)
            self.file.write(len(data).to_bytes(8), _SETUP_SIZE)

    def setup(self) -> Setup:
        with self.file.locked(_SETUP):
            data = self.file.read(_SETUP, int.from_bytes(self.file.read(_SETUP_SIZE, 8)))
        return pickle.loads(data)  # type: ignore[no-any-return]

    def keep(self, parts: list[Any]) -> Parcel:
        "Write a pickle for good."
        spans = []
        for part in parts:
            self.file.write(part, self.end)
            spans.append((self.end, len(part)))
            self.end += aligned(len(part))
        return Parcel(spans)

    def map(self) -> memoryview:
        "All that is kept, copy-on-write, so that the workers share one copy of a dataset."
        fd = self.file.file.fileno()
        size = os.fstat(fd).st_size - _FIRST_PICKLES
        return memoryview(mmap.mmap(fd, size, access=mmap.ACCESS_COPY, offset=_FIRST_PICKLES))

    @staticmethod
    def parts(content: Any, kept: memoryview) -> list[Any]:
        if not isinstance(content, Parcel):
            return list(content)
        return [kept[offset - _FIRST_PICKLES :][:size] for offset, size in content.spans]


class Link:
    "Each worker gets a copy of it."

    def __init__(self, count: int, context: Any, loads_torch: bool) -> None:
        self.count = count  # the most workers that there will be
        self.loads_torch = loads_torch
        self.board = Board()
        self.memory = SharedFile()
        self.lifeline, self.hold = context.Pipe(duplex=False)
        self.replies, self.replying = context.Pipe(duplex=False)

    def __getstate__(self) -> dict[str, object]:
        return {k: v for k, v in vars(self).items() if k not in ("hold", "replies")}

    def cut(self) -> None:
        "End the workers, whatever they are doing."
        with suppress(OSError):
            self.hold.send_bytes(b"")
        for end in (self.hold, self.lifeline, self.replies, self.replying):
            end.close()
        self.board.file.close()
