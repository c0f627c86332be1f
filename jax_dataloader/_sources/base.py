"""The interface between a kind of indexed data and the rest of the loader.

A source has one way to read: `reader(want)` returns a function from row numbers to data. A view
wraps that function, and so is as fast as what it wraps. The other methods serve blocks of a stream
and chunk order, and have defaults.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterator, Sequence
from functools import partial
from typing import Any, NamedTuple, Self, TypeAlias

import numpy as np

from jax_dataloader._base.checks import Array
from jax_dataloader._base.draws import Visit
from jax_dataloader._base.tasks import Shared
from jax_dataloader._base.threads import count_cores
from jax_dataloader._columns.columns import Column, Form, stack, unstack
from jax_dataloader._sources.traits import Traits

Reader: TypeAlias = "Callable[[Array, Visit | None], Any]"  # without a visit, no loader is asking
Piece: TypeAlias = "tuple[Source, Array]"  # some rows of a source


class Want(NamedTuple):
    "What the next stage takes."

    form: Form = "batch"
    exact: frozenset[str] = frozenset()  # fields of columns to give just as `dataset[i]` has them
    batch_size: int = 0  # about how many rows each read has
    only: frozenset[str] = frozenset()  # if any, these fields are only looked at, and no others
    private: bool = False  # samples will be changed, so even unknown objects in them are copied
    raw: frozenset[str] = frozenset()  # fields whose images a transform will decode by itself
    unconverted: bool = False  # the columns will become samples again

    @property
    def as_given(self) -> bool:
        "Whether a sample's tensors and images must stay what they are, and not become NumPy."
        return self.form == "samples" or self.unconverted or bool(self.exact or self.raw)

    def unstacked(self) -> Want:
        "For reads whose results will be joined before they are stacked."
        return self._replace(form="columns") if self.form == "batch" else self


# From a chunk's number, the rows to skip of it, and about how many rows to read at a time.
Scan: TypeAlias = "Callable[[int, int, int], Iterator[Piece]]"


class Chunks(NamedTuple):
    """Runs of rows that are cheap to read front to back. Laid end to end, they give each row a
    *place*."""

    bounds: Array  # the place at which each chunk starts, and then the end
    scan: Scan
    rows: Array | None = None  # the row at each place, if that is another number
    threads: int = 0  # how many threads help to scan them
    conform: Callable[[], list[Any]] = list  # if the chunks' types may differ, gives their layouts
    at_hand: Callable[[], bool] = bool  # whether they are remote, but now need no requests
    row_bytes: int = 0  # about how large a row is as it is stored, if that is known

    def span(self, start: int, stop: int, size: int) -> Iterator[Piece]:
        "The rows at the places from `start` to `stop`."
        while start < stop:
            chunk = int(self.bounds.searchsorted(start, "right")) - 1
            for source, rows in self.scan(chunk, start - int(self.bounds[chunk]), size):
                yield source, rows[: stop - start]
                start += len(rows)
                if start >= stop:
                    return


class Source(Shared):
    "Reads rows of an indexed dataset. They are an int64 array that has been checked already."

    size: int
    traits = Traits()
    listed: Sequence[Any] = ()  # the files that it reads itself, whose versions a save records
    reopen: Any = None  # how a worker process gets it: a function and its arguments
    rows_are_listed_files = False  # as those of a folder of images, which are sorted as text

    def reader(self, want: Want) -> Reader:
        raise NotImplementedError

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self.reopen or super().__reduce_ex__(protocol)

    @property
    def row_bytes(self) -> int:
        "About how large a row is, if the source is pure."
        return 0

    @property
    def arrays(self) -> Any:
        "The tree of NumPy arrays that it indexes, if that is all it does."
        return None

    def resized(self) -> bool:
        "Whether the user's data has another length than when this source was opened."
        return False

    def held_bytes(self) -> int:
        "About how much memory the rows take that were decoded for it."
        return 0

    def lengths(self, field: str, rows: Array) -> Array | None:
        "The lengths of a field's sequences, if they are known without reading them."
        return None

    def where(self, row: int) -> tuple[str, str] | None:
        "The file that a row comes from and its place there, for errors."
        return None

    def file_names(self, rows: Array, relative: bool) -> Array | None:
        "Each row's file, by its URL or by its path under the folder that was given."
        return None

    def file_starts(self) -> Array:
        "The first row of each file, if it reads files of rows itself."
        return np.zeros(1, np.int64)

    def numeric_order(self) -> list[int]:
        "Its files, as they would come if each folder or glob were sorted by the numbers in its paths."
        return list(range(len(self.file_starts())))

    def layouts(self) -> list[Any]:
        "Its columns with no rows, if their types are known without running the user's code."
        return [self.reader(Want("columns"))(np.arange(0), None)] if self.traits.pure else []

    def narrowed(self, names: frozenset[str]) -> Source:
        "The same rows, whose chunks may be decoded without the other fields."
        return self

    def _changed(self, **attributes: object) -> Self:
        other = object.__new__(type(self))
        vars(other).update(vars(self), reopen=None, **attributes)
        return other

    def chunks(self) -> Chunks | None:
        "The chunks that it is stored in, if any."
        return None

    @property
    def kind(self) -> Hashable:
        "Sources of one kind can be merged."
        return id(self)

    def merge(self, alike: list[Any]) -> tuple[Source, list[int]]:
        "One source for several of this kind, and the row at which each starts in it."
        return self, [0] * len(alike)

    def extract(self, rows: Array) -> Piece:
        "The same rows in a source that holds no others in memory. A dataset's source holds none."
        return self, rows


def even_chunks(source: Source, rows_in_chunk: int, scan: Any = None) -> Chunks:
    "Chunks of one length. Without a `scan`, their rows are read only when they are used."
    bounds = np.append(np.arange(0, source.size, rows_in_chunk), source.size)

    def unread(start: int, stop: int, size: int) -> Iterator[Piece]:
        for first in range(start, stop, size):
            yield source, np.arange(first, min(first + size, stop))

    def scan_chunk(chunk: int, skip: int, size: int) -> Any:
        return (scan or unread)(int(bounds[chunk]) + skip, int(bounds[chunk + 1]), size)

    return Chunks(bounds, scan_chunk, None, count_cores() if scan else 0)


def chunk_length(size: int, most: int) -> int:
    "Rows in a chunk of data that has none of its own: short enough to give 256 chunks."
    return max(1, min(most, size // 256))


class ColumnSource(Source):
    "A source that reads a whole batch at a time, and defines `columns`."

    def columns(self, rows: Array, want: Want) -> Any:
        raise NotImplementedError

    def samples(self, rows: Array, want: Want) -> list[Any]:
        "What `dataset[i]` gives for each row."
        return unstack(self.columns(rows, want))

    def reader(self, want: Want) -> Reader:
        read = partial(self.samples if want.form == "samples" else self.columns, want=want)
        plain = self.traits.pure
        stacked = want.form == "batch"

        def reader(rows: Array, visit: Visit | None) -> Any:
            data = read(rows) if plain or visit is None else visit.call(read, rows)
            if visit is not None and type(data) is Column:
                data.rows = visit.rows
            return stack(data) if stacked else data

        return reader
