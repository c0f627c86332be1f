"""Where the processes that work on one task leave things for each other.

A desk has two areas of shared memory. `work` holds the ledger, the pickled task and the pickled
results. `out` holds only the result's large arrays, and the batch is a view of it.

Say that two workers share a batch of 32 images:

    the loader   puts the task on the desk, and two tickets in the queue
    worker A     reads rows 0 to 15. It reserves room for 32 images in `out`, and fills the first half
    worker B     reads rows 16 to 31, and fills the second half
    the later    finds that it is the last, collates, puts the result on the desk, and tells the loader

So the loader's process does the same little for a batch, however many workers make it.
"""

from __future__ import annotations

import marshal
import math
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import numpy as np

from jax_dataloader._base.checks import Array
from jax_dataloader._runners.memory import SPACING, Area, aligned

LARGE = 64 << 10  # bytes of an array from which it is viewed, and not copied
MOST_SHARES = 256
_MOST_TILES = 64
_LEDGER = 32 << 10
_WORK, _OUT = 0, 1
TASK, RESULT = -1, -2  # what else lies on a desk is a share, under its number


def _copy(view: memoryview, offset: int, part: Any) -> None:
    if len(part) < LARGE:
        view[offset : offset + len(part)] = part
    else:  # NumPy lets go of the GIL
        np.frombuffer(view, np.uint8, len(part), offset)[:] = np.frombuffer(part, np.uint8)


class Desk:
    "One process's access to a desk. The ledger says where things lie, and what the task is for."

    def __init__(self, work: Area, out: Area, ledger: dict[str, Any]) -> None:
        self.areas = work, out
        self.ledger = ledger

    @classmethod
    def new(cls, work: Area, out: Area, task: list[Any], shares: int, **facts: int) -> Desk:
        ledger = {"tops": [_LEDGER, 0], "tiles": {}, "parcels": {}, "out": out.number, **facts}
        desk = cls(work, out, ledger | {"shares": 1})
        desk.put(TASK, task)
        desk.ledger["shares"] = shares
        desk._store()
        return desk

    @classmethod
    def open(cls, number: int, areas: Callable[[int], Area]) -> Desk:
        "In a worker."
        work = areas(number)
        with work.file.locked(number * SPACING):
            ledger = marshal.loads(work.view(_LEDGER))
        return cls(work, areas(ledger["out"]), ledger)

    def refresh(self) -> None:
        self.ledger = marshal.loads(self.areas[_WORK].view(_LEDGER))

    def _store(self) -> None:
        _copy(self.areas[_WORK].view(_LEDGER), 0, marshal.dumps(self.ledger))

    @contextmanager
    def _changing(self) -> Iterator[None]:
        work = self.areas[_WORK]
        with ExitStack() as stack:
            if self.ledger["shares"] > 1:
                stack.enter_context(work.file.locked(work.number * SPACING))
                self.refresh()
            yield
            self._store()

    def _reserve(self, zone: int, size: int) -> int:
        tops: list[int] = self.ledger["tops"]
        self.areas[zone].view(tops[zone] + size)  # if that fails, nothing is reserved
        tops[zone] += aligned(size)
        return tops[zone] - aligned(size)

    def view(self, zone: int) -> memoryview:
        return self.areas[zone].view(self.ledger["tops"][zone])

    def room(self, field: int, shape: tuple[int, ...], dtype: np.dtype[Any]) -> Array | None:
        "The batch's array for a field. `None` if it is small, or another share gave it another shape."
        size = math.prod(shape) * dtype.itemsize
        if size < LARGE or field >= _MOST_TILES:
            return None
        with self._changing():
            tiles = self.ledger["tiles"]
            if field not in tiles:
                tiles[field] = self._reserve(_OUT, size), shape, dtype.str
        offset, *layout = tiles[field]
        if layout != [shape, dtype.str]:
            return None
        return np.frombuffer(self.view(_OUT), dtype, math.prod(shape), offset).reshape(shape)

    def adjoined(self, arrays: list[Array]) -> Array | None:
        "The arrays as one, if each is the next part of one `room`."
        first = arrays[0]
        start = end = None
        for array in arrays:
            alike = array.dtype == first.dtype and array.shape[1:] == first.shape[1:]
            if not (
                alike and array.size and array.flags.c_contiguous and array.dtype.kind in "biufc"
            ):
                return None
            offset = self.areas[_OUT].offset_of(array)
            if offset is None or end not in (None, offset):
                return None
            start = offset if start is None else start
            end = offset + array.nbytes
        whole = np.frombuffer(self.view(_OUT)[start:end], first.dtype)
        return whole.reshape(-1, *first.shape[1:])

    def put(self, name: int, parts: list[Any]) -> bool:
        "Leave the parts of a pickle. Says whether all shares are now there."
        out = self.areas[_OUT]
        found = [out.offset_of(part) if name != TASK and len(part) else None for part in parts]
        spans = np.zeros((len(parts), 3), np.int64)  # each part's zone, offset and size
        needed = [aligned(spans.nbytes), 0]
        for i, (part, offset) in enumerate(zip(parts, found)):
            zone = _OUT
            if offset is None:
                zone = _OUT if name == RESULT and i and len(part) >= LARGE else _WORK
                offset = needed[zone]
                needed[zone] += aligned(len(part))
            spans[i] = zone, offset, len(part)
        with self._changing():
            starts = [self._reserve(zone, size) if size else 0 for zone, size in enumerate(needed)]
        for span, part, offset in zip(spans, parts, found):
            if offset is None:
                span[1] += starts[span[0]]
                _copy(self.view(span[0]), span[1], part)
        _copy(self.view(_WORK), starts[_WORK], spans.tobytes())
        return self.sign(name, (starts[_WORK], len(parts)))

    def sign(self, name: int, parcel: tuple[int, int] | None = None) -> bool:
        "Note that something is done, with or without a parcel. Says whether all shares are."
        with self._changing():
            self.ledger["parcels"][name] = parcel
        return bool(len(self.ledger["parcels"]) > self.ledger["shares"])

    def spans(self, name: int) -> list[list[int]] | None:
        if (parcel := self.ledger["parcels"].get(name)) is None:
            return None
        table = np.frombuffer(self.view(_WORK), np.int64, 3 * parcel[1], parcel[0])
        return table.reshape(-1, 3).tolist()

    def get(self, name: int, copy: bool = False) -> list[Any] | None:
        "In a worker: the parts of a pickle. Views of them are good until the task is done."
        if (spans := self.spans(name)) is None:
            return None
        views = [self.view(zone)[offset : offset + size] for zone, offset, size in spans]
        return [np.array(view) for view in views] if copy else views

    def result(self, lend: Callable[[Area, int], Array] | None) -> tuple[list[Any], bool]:
        """In the loader's process: the result's parts, and whether `out` was lent for them. Lesser
        arrays are copied, so that one who keeps the labels doesn't keep the images too."""
        spans = self.spans(RESULT) or []
        least = max(LARGE, max((size for _, _, size in spans), default=0) // 16)
        owner = None
        parts = []
        for zone, offset, size in spans:
            if lend and zone == _OUT and size >= least:
                if owner is None:
                    owner = lend(self.areas[_OUT], self.ledger["tops"][_OUT])
                parts.append(owner[offset : offset + size])
            else:
                parts.append(np.array(self.view(zone)[offset : offset + size]))
        return parts, owner is not None

    def map_whole(self) -> None:
        "So that clearing an area reaches all that the workers wrote to it."
        for zone, top in enumerate(self.ledger["tops"]):
            if top:
                self.view(zone)
