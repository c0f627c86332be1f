"""Rows whose large bytes lie elsewhere until they are read: in a local file, or in shared memory.

So the loader's process pickles no encoded file, and a worker copies only those of its own rows.
"""

from __future__ import annotations

import os
from collections.abc import Callable
from pickle import PickleBuffer
from typing import Any, NamedTuple

from jax_dataloader._base.checks import Array
from jax_dataloader._base.draws import Visit
from jax_dataloader._base.failures import Changed, Outage
from jax_dataloader._columns.tree import COMMON_LEAVES, snapshot
from jax_dataloader._sources.base import Piece, Reader, Source, Want

_LARGE = 4096  # bytes


class Span(NamedTuple):
    "Some bytes of a local file."

    file: tuple[str, int, str]  # its path, and the size and version that it was listed with
    offset: int
    size: int

    def read(self) -> bytes:
        path, size, version = self.file
        try:
            with open(path, "rb") as file:
                file.seek(self.offset)
                data = file.read(self.size)
                now = os.fstat(file.fileno())
        except OSError as error:
            raise Outage(f"Cannot read {path}: {error}") from error
        if (now.st_size, str(now.st_mtime)) != (size, version):
            raise Changed(f"Cannot read {path}: it has changed. Build the FileDataset again.")
        return data


def lent(value: Any) -> Any:
    "A value or a sample, with its large bytes marked to travel beside the pickle."
    if type(value) is dict:
        return {name: lent(field) for name, field in value.items()}
    return PickleBuffer(value) if type(value) is bytes and len(value) >= _LARGE else value


def _owned(value: Any) -> Any:
    "What `lent` was given, with nothing in it that lies in the shared memory after a read."
    if type(value) is dict:
        return {name: _owned(field) for name, field in value.items()}
    if type(value) is memoryview:
        return bytes(value)
    return value if type(value) in COMMON_LEAVES else snapshot(value, deep=True)


class Borrowed(Source):
    "In a worker process: held rows that have come with a task."

    def __init__(self, kind: type[Any], attributes: dict[str, Any]) -> None:
        self.held = object.__new__(kind)
        vars(self.held).update(attributes)
        self.size = self.held.size
        self.traits = self.held.traits

    def extract(self, rows: Array) -> Piece:
        held, rows = self.held.extract(rows)
        return held.converted(_owned), rows

    def reader(self, want: Want) -> Reader:
        def read(rows: Array, visit: Visit | None) -> Any:
            held, rows = self.extract(rows)
            return held.reader(want)(rows, visit)

        return read


def borrowing(held: Any) -> tuple[Callable[..., Source], tuple[Any, ...]]:
    "How held rows are pickled for a task."
    return Borrowed, (type(held), vars(held.converted(lent)))
