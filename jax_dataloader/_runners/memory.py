"""Memory that a loader's process shares with its workers.

It is one sparse file with no name, so `/dev/shm` plays no part, and the kernel frees it however the
processes end. The file is cut into *areas*, which lie so far apart that each can grow as it likes.
Only what is written takes memory.
"""

from __future__ import annotations

import ctypes
import io
import itertools
import mmap
import os
import select
import weakref
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any

import numpy as np

from jax_dataloader._base.checks import Array

SPACING = 2**36  # bytes between areas
ALIGNMENT = 64  # lets jax.device_put on the CPU use a buffer without copying it
_MAP_FIXED = 0x10  # on Linux and macOS
_SMALLEST_MAP = 1 << 20
_MOST_LENT = 4096  # areas; a process may have only so many maps


def aligned(size: int) -> int:
    return size + -size % ALIGNMENT


def _inherit(handle: Any) -> SharedFile:
    return SharedFile(handle.detach())


class SharedFile:
    "A nameless file that a child process inherits."

    def __init__(self, fd: int | None = None) -> None:
        if fd is None and hasattr(os, "memfd_create"):
            fd = os.memfd_create("jax_dataloader")
        elif fd is None:
            import tempfile

            with tempfile.TemporaryFile() as unnamed:
                fd = os.dup(unnamed.fileno())
        self.file = io.FileIO(fd, "r+")
        self.close = weakref.finalize(self, self.file.close)

    def __reduce__(self) -> tuple[object, ...]:
        from multiprocessing.reduction import DupFd

        return _inherit, (DupFd(self.file.fileno()),)

    def write(self, data: Any, offset: int) -> None:
        view = memoryview(data)
        done = 0
        while done < len(view):  # one call moves 2 GB at most
            done += os.pwrite(self.file.fileno(), view[done:], offset + done)

    def read(self, offset: int, size: int) -> bytes:
        return os.pread(self.file.fileno(), size, offset)

    @contextmanager
    def locked(self, offset: int) -> Iterator[None]:
        "Among processes. The kernel frees the lock of one that dies."
        import fcntl

        fcntl.lockf(self.file, fcntl.LOCK_EX, 1, offset)
        try:
            yield
        finally:
            fcntl.lockf(self.file, fcntl.LOCK_UN, 1, offset)


@cache
def _libc() -> Any:
    libc: Any = ctypes.CDLL(None, use_errno=True)
    span = [ctypes.c_void_p, ctypes.c_size_t]
    libc.mmap.argtypes = [*span, ctypes.c_int, ctypes.c_int, ctypes.c_int, ctypes.c_int64]
    libc.mmap.restype = ctypes.c_ssize_t
    libc.munmap.argtypes = span
    libc.madvise.argtypes = [*span, ctypes.c_int]
    return libc


def _mmap(at: int | None, size: int, sharing: int, file: SharedFile, offset: int) -> int:
    access = mmap.PROT_READ | mmap.PROT_WRITE
    address: int = _libc().mmap(at, size, access, sharing, file.file.fileno(), offset)
    if address == -1:
        raise MemoryError(
            f"Cannot map {size:,} bytes for a batch: {os.strerror(ctypes.get_errno())}. Lower "
            "batch_size, num_workers or prefetch_factor, or keep fewer batches."
        )
    return address


def _map(file: SharedFile, offset: int, size: int) -> tuple[memoryview, int]:
    "A view and its address. Python's own `mmap` would hold a descriptor for each batch that is kept."
    address = _mmap(None, size, mmap.MAP_SHARED, file, offset)
    memory = (ctypes.c_char * size).from_address(address)
    weakref.finalize(memory, _libc().munmap, address, size).atexit = False
    return memoryview(memory).cast("B"), address


class Area:
    "One process's view of an area."

    def __init__(self, file: SharedFile, number: int) -> None:
        self.file = file
        self.number = number
        self.maps: list[tuple[memoryview, int]] = []  # each is at least twice the one before
        self.private = False

    def view(self, size: int) -> memoryview:
        "Of at least the first `size` bytes."
        if not self.maps or len(self.maps[-1][0]) < size:
            size = max(1 << (size - 1).bit_length(), _SMALLEST_MAP)
            if size > SPACING:
                raise MemoryError(f"A batch may have at most {SPACING >> 30} GB. Lower batch_size.")
            self.maps.append(_map(self.file, self.number * SPACING, size))
        return self.maps[-1][0]

    def offset_of(self, buffer: Any) -> int | None:
        "Where some bytes lie in the area, if they do."
        address: int = np.frombuffer(buffer, np.uint8).ctypes.data
        for view, start in self.maps:
            if start <= address < start + len(view):
                return address - start
        return None

    def make_private(self, private: bool) -> None:
        "What is written to a private area is copied first, and no other process sees it."
        if private != self.private and not self.file.file.closed:
            sharing = _MAP_FIXED | (mmap.MAP_PRIVATE if private else mmap.MAP_SHARED)
            for view, address in self.maps:
                _mmap(address, len(view), sharing, self.file, self.number * SPACING)
            self.private = private

    def clear(self) -> None:
        "Give its memory back to the system."
        if self.maps and hasattr(mmap, "MADV_REMOVE"):
            view, address = self.maps[-1]
            _libc().madvise(address, len(view), mmap.MADV_REMOVE)


class _Forks:
    """A forked child sees the batches that its parent held, so their memory must stay as it is, and
    what either writes to them must be its own. Each child inherits a pipe, which closes when it ends."""

    def __init__(self) -> None:
        self.count = 0
        self.pipes: dict[int, int] = {}  # the end that is read, by the fork's number
        self.writing: list[int] = []
        if hasattr(os, "register_at_fork"):
            os.register_at_fork(before=self._before, after_in_parent=self._after)

    def _before(self) -> None:
        self.alive_since(0)
        lent = [area for stock in list(_stocks) for area in list(stock.lent)]
        for area in lent:
            area.make_private(True)
        if lent:
            self.count += 1
            self.pipes[self.count], writing = os.pipe()
            self.writing.append(writing)

    def _after(self) -> None:
        while self.writing:
            os.close(self.writing.pop())

    def alive_since(self, count: int) -> bool:
        "Whether a child is running that was forked after the first `count`."
        for number, pipe in list(self.pipes.items()):
            poll = select.poll()
            poll.register(pipe, select.POLLIN)
            if poll.poll(0) and self.pipes.pop(number, None) is not None:
                os.close(pipe)
        return any(number > count for number in list(self.pipes))


_stocks: weakref.WeakSet[Stock] = weakref.WeakSet()
_forks = _Forks()


class Stock:
    """The areas of the loader's process. One that is lent to a batch comes back when the last view
    of it is gone, which may be in any thread and after `close`."""

    def __init__(self, file: SharedFile, numbers: Iterator[int]) -> None:
        self.file = file
        self.numbers = numbers  # of new areas
        self.pid = os.getpid()
        self.most_idle = 0
        self.idle: deque[Area] = deque()
        self.cleared: deque[int] = deque()
        self.lent: set[Area] = set()
        self.seen_by_forks: deque[tuple[Area, int]] = deque()
        _stocks.add(self)

    @classmethod
    def pair(cls, file: SharedFile) -> tuple[Stock, Stock]:
        numbers = itertools.count()
        return cls(file, numbers), cls(file, numbers)

    def take(self) -> Area:
        for _ in range(len(self.seen_by_forks)):
            self._return(*self.seen_by_forks.popleft())
        if self.idle:
            return self.idle.pop()
        if self.cleared:
            return Area(self.file, self.cleared.pop())
        number = next(self.numbers)
        self.file.file.truncate((number + 1) * SPACING)
        return Area(self.file, number)

    def give_back(self, area: Area) -> None:
        if len(self.idle) < self.most_idle:
            self.idle.append(area)
        else:
            area.clear()
            self.cleared.append(area.number)

    @property
    def can_lend(self) -> bool:
        return len(self.lent) < _MOST_LENT

    def lend(self, area: Area, size: int) -> Array:
        "The area's bytes. Every view of them, however it was made, keeps this array alive."
        owner = np.frombuffer(area.view(size), np.uint8)
        self.lent.add(area)
        weakref.finalize(owner, self._return, area, _forks.count).atexit = False
        return owner

    def _return(self, area: Area, forks: int) -> None:
        if self.pid != os.getpid():
            return
        if forks != _forks.count and _forks.alive_since(forks):
            self.seen_by_forks.append((area, forks))
            return
        self.lent.discard(area)
        area.make_private(False)
        self.give_back(area)

    def close(self) -> None:
        "A batch that is kept holds the file open, so all else is cleared."
        self.most_idle = 0
        while self.idle:
            self.give_back(self.idle.pop())
