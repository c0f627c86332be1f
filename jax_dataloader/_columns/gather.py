"""`array[rows]`, as fast as the memory allows.

Small batches are a plain `take`. On large ones, page faults and a single core set the pace, so
several threads fill a recycled buffer. A buffer returns only once every view of it is gone.

A shuffled batch touches almost as many chunks of an Arrow table as it has rows, so one call for
each chunk would cost more than the copying. `Pieces` addresses all the chunks as one array instead,
and gathers in one call. Nothing is concatenated, and a mapped table stays mapped.
"""

from __future__ import annotations

import os
import weakref
from collections import deque
from collections.abc import Callable
from functools import cache
from types import SimpleNamespace
from typing import Any, cast

import numpy as np

from jax_dataloader._base.checks import Array
from jax_dataloader._base.failures import unwrap
from jax_dataloader._base.runs import ranges
from jax_dataloader._base.threads import Threads, count_cores
from jax_dataloader._columns.dtypes import native_dtype

LARGE = 2 << 20  # bytes in a batch from which threads pay
_ALIGNMENT = 64  # lets jax.device_put on the CPU use a buffer without copying it

_MOST_THREADS = 16  # memory is saturated before this


@cache
def _helpers(pid: int) -> tuple[Threads, int]:
    "Helper threads and how many cores to use. Keyed by process, as threads don't survive a fork."
    cores = min(count_cores(), _MOST_THREADS)
    return Threads(cores - 1, "jdl-gather"), cores


class LargeGather:
    "Gathers rows of a C-contiguous array in threads, into recycled buffers."

    def __init__(self, array: Array) -> None:
        self.array = array
        self.row_bytes = array[:1].nbytes
        self.free: deque[Array] = deque(maxlen=3)

    def _buffer(self, size: int) -> Array:
        try:
            raw = self.free.pop()
        except IndexError:
            raw = np.empty(0, np.uint8)
        if raw.size < size + _ALIGNMENT:
            raw = np.empty(size + _ALIGNMENT, np.uint8)
        # Through a memoryview, so that all later views keep `owner` alive, rather than `raw`.
        owner = np.frombuffer(raw.data, np.uint8, size, -raw.ctypes.data % _ALIGNMENT)
        weakref.finalize(owner, self.free.append, raw).atexit = False
        return owner

    def __call__(self, rows: Array, axis: int) -> Array:
        array = self.array
        size = len(rows) * self.row_bytes
        if size < LARGE:
            return array.take(rows, axis)
        out = self._buffer(size).view(array.dtype).reshape(len(rows), *array.shape[1:])
        pool, cores = _helpers(os.getpid())
        piece = -(-len(rows) // (1 if pool.closed else min(cores, 2 * size // LARGE)))
        # The plan has checked the rows; in the default mode, take would copy `out` twice more.
        parts: list[Any] = [
            (rows[i : i + piece], axis, out[i : i + piece], "clip")
            for i in range(0, len(rows), piece)
        ]
        running = [pool.submit(lambda part: array.take(*part).size, part) for part in parts[1:]]
        array.take(*parts[0])
        for outcome in running:
            unwrap(pool.wait(outcome))
        return out


def mapped_file(array: Array) -> np.memmap[Any, Any] | None:
    "The `np.memmap` of which `array` is a view, or `None`."
    root = None
    base = cast(Any, array)
    while base is not None:  # a strided view's base is a stand-in that has a base of its own
        root = base if isinstance(base, np.memmap) else root
        base = getattr(base, "base", None)
    return root


def in_native_order(read: Callable[..., Array], dtype: np.dtype[Any]) -> Callable[..., Array]:
    "`read`, with numbers in the machine's byte order."
    if (native := native_dtype(dtype)) == dtype:
        return read
    return lambda *args: read(*args).astype(native, copy=False)


def gatherer(array: Array, batch_size: int) -> Callable[[Array, int], Array]:
    "The fastest function like `array.take` for batches of about `batch_size` rows."
    if not (array.flags.c_contiguous and array.flags.aligned):
        # `take` would copy the whole array.
        return in_native_order(lambda rows, _: np.ascontiguousarray(array[rows]), array.dtype)
    take = LargeGather(array) if array[:1].nbytes * batch_size >= LARGE else array.take
    return in_native_order(take, array.dtype)


def _unowned(address: int, typestr: str, shape: tuple[int, ...], strides: tuple[int, ...]) -> Any:
    "Memory for `np.asarray`. It has gaps that are not ours, so that array is never kept."
    view = {"typestr": typestr, "data": (address, True), "shape": shape, "strides": strides}
    return SimpleNamespace(__array_interface__={"version": 3, **view})


class Pieces:
    "One-dimensional arrays of one dtype, indexed by (piece, position)."

    def __init__(self, arrays: list[Array]) -> None:
        self.dtype = arrays[0].dtype
        self.typestr = arrays[0].dtype.str
        size = self.dtype.itemsize
        # Holding the arrays keeps their memory alive.
        self.arrays = [a.copy() if a.ctypes.data % size else a for a in arrays]
        addresses = np.array([a.ctypes.data for a in self.arrays], np.int64)
        self.low = int(addresses.min())
        self.starts = (addresses - self.low) // size
        self.span = int((self.starts + [len(a) for a in arrays]).max())

    def __reduce__(self) -> tuple[object, ...]:
        return Pieces, (self.arrays,)  # addresses mean nothing in a copy

    def _whole(self, *shape: int) -> Array:
        strides = (self.dtype.itemsize,) * len(shape)
        return np.asarray(_unowned(self.low, self.typestr, shape, strides))

    def gather(self, places: Array, width: int | None = None) -> Array:
        "The items at `starts[piece] + position`, or rows of `width` items from there."
        if width is None:
            return self._whole(self.span).take(places)
        if not (len(places) and width):
            return np.empty((len(places), width), self.dtype)
        if self.span * width >= 2**59:  # more than NumPy allows, even for a view
            return self.runs(places, np.full(len(places), width)).reshape(-1, width)
        rows: Array = self._whole(self.span - width + 1, width)[places]
        return rows

    def runs(self, places: Array, lengths: Array) -> Array:
        "Runs of items from those places, end to end."
        if lengths.sum() <= 32 * len(lengths):  # an index for each item beats a slice for each run
            return self.gather(ranges(places, lengths))
        joined = bytearray()
        starts = places.tolist()
        stops = (places + lengths).tolist()
        with self._whole(self.span).data as whole:
            # More views at once would set off the garbage collector.
            for i in range(0, len(starts), 256):
                joined += b"".join(
                    [whole[a:b] for a, b in zip(starts[i : i + 256], stops[i : i + 256])]
                )
        return np.frombuffer(joined, self.dtype)

    def take(self, piece: Array, position: Array) -> Array:
        return self.gather(self.starts.take(piece) + position)


class Scattered:
    "Whole rows of several arrays of one dtype and row shape, found by their offset in bytes."

    def __init__(self, arrays: list[Array]) -> None:
        self.arrays = arrays  # holding them keeps their memory alive
        self.dtype = arrays[0].dtype
        self.shape = arrays[0].shape[1:]
        self.width = arrays[0][:1].nbytes
        firsts = np.array([array.ctypes.data for array in arrays], np.int64)
        lasts = firsts + [array.strides[0] * (len(array) - 1) for array in arrays]
        low = int(min(firsts.min(), lasts.min()))
        high = int(max(firsts.max(), lasts.max()))
        self.offsets = firsts - low
        self.whole = _unowned(low, f"V{self.width}", (high - low + 1,), (1,))

    def gather(self, offsets: Array) -> Array:
        rows: Array = np.asarray(self.whole)[offsets]
        return rows.view(self.dtype).reshape(len(offsets), *self.shape)
