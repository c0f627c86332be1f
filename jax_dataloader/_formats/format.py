"""The interface of a file format, and the format of a user's `read` function.

A format counts a file once. The result is its *entry* in the index: JSON with the rows of each
chunk as `counts`, and whatever else the format needs to find a chunk again.
"""

from __future__ import annotations

import copy
import gc
import hashlib
import os
import shutil
import tempfile
import threading
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from functools import partial
from itertools import islice
from types import CodeType, FunctionType, MethodType, ModuleType
from typing import Any, TypeVar, cast

import numpy as np

from jax_dataloader._base.checks import Array
from jax_dataloader._base.failures import Changed, Misuse, Outage, annotate
from jax_dataloader._base.secrets import without_secrets
from jax_dataloader._base.threads import closed_error
from jax_dataloader._columns.tree import snapshot
from jax_dataloader._sources.base import Source
from jax_dataloader._sources.foreign import frame_columns
from jax_dataloader._sources.held import Items
from jax_dataloader._sources.traits import Traits
from jax_dataloader._storage.index import Entry as Entry
from jax_dataloader._storage.storage import File, Handle

_MOST_CHUNKS = 256
_LONGEST_RUN = 16384
ROW_BYTES = 2**28  # the default of max_row_bytes
T = TypeVar("T")
_settling = threading.Lock()


def _parts_of(value: object) -> tuple[object, ...]:
    "The values that decide what a function or another object does."
    if isinstance(value, partial):
        return value.func, *value.args, *value.keywords.items()
    if isinstance(value, MethodType):
        return value.__func__, value.__self__
    if isinstance(value, FunctionType):
        cells = gc.get_referents(*(value.__closure__ or ()))
        return value.__code__, value.__defaults__, value.__kwdefaults__, *cells
    if isinstance(value, type | ModuleType):
        return ()
    return vars(type(value)).get("__call__"), *getattr(value, "__dict__", {}).items()


def _code_digest(value: object, depth: int = 3) -> str:
    "What a function is made of, as text that is the same in every process."
    if isinstance(value, CodeType):
        return (
            f"{value.co_code.hex()} {value.co_names} {[_code_digest(c) for c in value.co_consts]}"
        )
    if isinstance(value, str | bytes | int | float | os.PathLike | None):
        return repr(value)
    if not depth:
        return ""
    if isinstance(value, list | tuple | set | frozenset | dict):
        items = value.items() if isinstance(value, dict) else value
        texts = [_code_digest(item, depth - 1) for item in islice(items, 100)]
        return repr(sorted(texts) if isinstance(value, set | frozenset) else texts)
    parts = _parts_of(value)
    named = value if hasattr(value, "__qualname__") else type(value)
    module = getattr(named, "__module__", None)
    return f"{module}.{named.__qualname__} {[_code_digest(p, depth - 1) for p in parts]}"


class Format:
    "How the files of one dataset are counted and decoded."

    suffixes: tuple[str, ...] = ()  # that its files have
    compressible = False  # its files may also end with the suffix of a compression
    options: tuple[str, ...] = ()  # the arguments of `FileDataset` that it takes, as keywords
    counts_follow_file = True  # its counts depend on nothing but the file and the identity
    reads_to_count = False  # counting reads its files through
    files_are_arbitrary = False  # where one file ends and the next starts says nothing of the rows
    identity: str  # entries that were made under another identity are not used
    traits = Traits(stacked=False, columnar=False, lists="values")  # of its rows

    @classmethod
    def claims(cls, file: File) -> bool:
        "Whether the file is named as one of this format."
        return file.suffix in cls.suffixes and (cls.compressible or not file.compression)

    def count(self, file: File) -> Entry:
        raise NotImplementedError

    def check_files(self, files: list[File]) -> None:
        "Hear of all the files before any is read, and refuse those that can't be where they lie."
        self.first, *self.later = [file for file in files if file.size] or files
        self.first_entry: Entry | None = None

    def only(self, names: frozenset[str]) -> Format:
        "The format for reading just these columns, where that saves work."
        return self

    def may_be_empty(self, file: File) -> bool:
        "Whether the file is whole with 0 bytes."
        return False

    def name_row(self, entry: Entry, row: int) -> str:
        "A row of a file, as an error names it."
        return f"row {row}"

    def agree(self, files: list[File], entries: list[Entry]) -> None:
        "Settle what all batches will have in common, or refuse files that differ."

    def scan(self, file: File, entry: Entry, chunk: int, skip: int, size: int) -> Iterator[Source]:
        "A chunk's rows after the first `skip`, about `size` at a time."
        raise NotImplementedError

    # For data that isn't counted

    def is_text(self, file: File) -> bool:
        "Whether the file can be cut at any line end."
        return False

    def can_cut(self, file: File) -> bool:
        "Whether `stream` reads a part of the file without what lies before it."
        return self.is_text(file) or not self.reads_to_count

    def sample(self, file: File) -> Entry:
        "An entry that is good enough for `agree`."
        return self.count(file)

    def has_rows(self, sample: Entry) -> bool:
        return any(sample["counts"])

    def _first_with_rows(self) -> tuple[File, Entry]:
        "Spark's first part is often only a header, which says nothing of the types."
        entry = self.explained(self.sample, self.first)
        for file in () if self.has_rows(entry) else self.later:
            with suppress(ValueError):  # reading meets the damage in its place, and may skip it
                if self.has_rows(later := self.explained(self.sample, file)):
                    return file, later
        return self.first, entry

    def settle_by_first_file(self) -> Entry:
        "Every host takes the columns and their types from the same file."
        with _settling:
            if self.first_entry is None:
                self.first, entry = self._first_with_rows()
                self.agree([self.first], [entry])
                self.first_entry = entry
        return self.first_entry

    def stream(self, file: File, part: range, skip: int, size: int) -> Iterator[Source]:
        """The rows that start in a part of the file's bytes, after the first `skip`. By default a
        chunk lies where the share of the rows before it says."""
        first_entry = self.settle_by_first_file()
        entry = self.count(file)
        reader = copy.copy(self)
        try:
            reader.agree([self.first, file], [first_entry, entry])
        except ValueError as error:
            raise Misuse(str(error)) from None
        before = 0
        total = sum(entry["counts"])
        for chunk, count in enumerate(entry["counts"]):
            if count and before * file.size // total in part:
                if skip < count:
                    yield from reader.scan(file, entry, chunk, skip, size)
                skip = max(0, skip - count)
            before += count

    def explain(self, file: File, error: Exception) -> Exception:
        "The error to raise for one that reading a file has met."
        if isinstance(error, MemoryError | ImportError) or type(error) is type(closed_error()):
            return error
        # Decoders raise OSError for damage too, but only the system's errors have a number.
        outage = isinstance(error, Outage) or (isinstance(error, OSError) and error.errno)
        kind: type[Exception]
        if outage:
            kind = Outage
        elif isinstance(error, Misuse):
            kind = Misuse
        else:
            kind = Changed if isinstance(error, Changed) else ValueError
        cause = without_secrets(str(error)) or type(error).__name__
        explained = kind(
            cause if cause.startswith("Cannot read") else f"Cannot read {file.url}: {cause}"
        )
        explained.__cause__ = None if file.has_secrets else error
        return explained

    def explained(self, read: Callable[[File], T], file: File) -> T:
        "`read(file)`, with an error that names the file."
        try:
            return read(file)
        except Exception as error:
            raise self.explain(file, error)  # noqa: B904


IN_COLUMNS = Traits(lists="values")  # of a format that decodes many rows at a time


class RandomFormat(Format):
    "A format whose rows are as quick to read at random as in runs, where the files are local."

    def open_local(self, files: list[File], entries: list[Entry]) -> Source:
        "The rows of local files, end to end. None of the files is without rows."
        raise NotImplementedError

    def take(self, file: File, entry: Entry, rows: Array) -> Source | None:
        "Increasing rows of one chunk, numbered within the file; `None` if it must be scanned."
        return None

    def scan(self, file: File, entry: Entry, chunk: int, skip: int, size: int) -> Iterator[Source]:
        "For a file of `even_counts` that `take` can always read."
        yield cast(Source, self.take(file, entry, np.arange(*chunk_span(entry, chunk, skip))))


def even_counts(rows: int, row_bytes: int, multiple: int = 1) -> list[int]:
    "Chunks of about a megabyte, for a file that has none of its own."
    length = max(1, min((1 << 20) // max(row_bytes, 1), max(rows // _MOST_CHUNKS, 64)))
    length = max(length, rows >> 22)  # a header may claim any number of rows
    length = -(-length // multiple) * multiple
    return [min(length, rows - first) for first in range(0, rows, length)]


def chunk_span(entry: Entry, chunk: int, skip: int) -> tuple[int, int]:
    "The rows of a file of `even_counts` that are left of a chunk."
    first = entry["counts"][0] * chunk
    return first + skip, first + entry["counts"][chunk]


def runs_of(rows: Iterator[object], least: int, compressed: bool) -> Entry:
    """Cut a file into runs of rows, given where each row starts. Their length follows from the
    number of rows alone. A compressed file can be read only from its start, and is one run."""
    starts = []
    length = 2**62 if compressed else least
    total = 0
    for total, start in enumerate(rows, 1):
        if (total - 1) % length == 0:
            starts.append(start)
            if len(starts) > _MOST_CHUNKS and length < _LONGEST_RUN:
                starts = starts[::2]
                length = 2 * length
    return {
        "counts": [min(length, total - first) for first in range(0, total, length)],
        "starts": starts,
    }


AS_ONE_RUN: Entry = {"counts": [None], "starts": [0]}  # for a file that isn't counted


def rows_of_run(rows: Iterator[object], entry: Entry, chunk: int, skip: int) -> Iterator[Any]:
    "The last run goes on to the end of the file, so that rows that were not counted show."
    last = chunk == len(entry["counts"]) - 1
    return islice(rows, skip, None if last else entry["counts"][chunk])


def in_lists(rows: Iterator[object], size: int) -> Iterator[list[Any]]:
    return iter(lambda: list(islice(rows, size)), [])


class Custom(Format):
    "The items of a user's function of a path."

    traits = Traits(stacked=False, columnar=False)
    reads_to_count = True
    counts_follow_file = False  # the function may depend on anything

    def __init__(self, read: Callable[[str], Any]) -> None:
        self.read = read
        self.identity = f"read={hashlib.sha256(_code_digest(read).encode()).hexdigest()[:16]}"

    def _items(self, file: File) -> Iterator[Any]:
        if not file.cache:
            yield from self._checked(self.read(file.store.address(file.path)))
            return
        with tempfile.TemporaryDirectory() as folder:  # what is in the cache may go at any time
            with open(path := os.path.join(folder, file.name), "wb") as copy:
                shutil.copyfileobj(Handle(file), copy, 16 << 20)
            yield from self._checked(self.read(path))

    def _checked(self, items: Any) -> Iterator[Any]:
        if (
            isinstance(items, str | bytes | Mapping)
            or not np.iterable(items)
            or frame_columns(items)
        ):
            raise TypeError(
                f"read must return the file's rows, but returned a {type(items).__name__}. For one "
                "row, return [row]; for a DataFrame, frame.to_dict('records')."
            )
        return iter(items)

    def count(self, file: File) -> Entry:
        return {"counts": [sum(1 for _ in self._items(file))]}

    def scan(self, file: File, entry: Entry, chunk: int, skip: int, size: int) -> Iterator[Source]:
        return map(Items, in_lists(map(snapshot, islice(self._items(file), skip, None)), size))

    def stream(self, file: File, part: range, skip: int, size: int) -> Iterator[Source]:
        return self.scan(file, {}, 0, skip, size)

    def explain(self, file: File, error: Exception) -> Exception:
        return annotate(error, f"Raised while reading {file.url}.")
