"""The files that `save` writes, read back as the rows that they were."""

from __future__ import annotations

import itertools
import json
import math
import posixpath
from collections.abc import Iterable, Iterator
from dataclasses import replace
from typing import TYPE_CHECKING, Any, cast

import numpy as np

from jax_dataloader._base.checks import Array, require
from jax_dataloader._columns.columns import Column, Ragged, unstack
from jax_dataloader._columns.dtypes import named_dtype
from jax_dataloader._columns.gather import Pieces
from jax_dataloader._columns.joining import keep_fields, python_values
from jax_dataloader._columns.tree import leaves, tree_map
from jax_dataloader._formats.format import IN_COLUMNS, Entry, RandomFormat
from jax_dataloader._formats.saved_filler import decode_filler
from jax_dataloader._formats.saves.layout import (
    SAVE_FORMAT,
    SAVE_KEY,
    SAVE_SUFFIX,
    UNFINISHED,
    Layout,
    part_name,
    part_number,
)
from jax_dataloader._formats.saves.values import PythonReader, is_json
from jax_dataloader._sources.base import ColumnSource, Source, Want
from jax_dataloader._sources.buffers import ColumnReader, Lists, build_reader
from jax_dataloader._sources.held import Columns
from jax_dataloader._sources.traits import first_given
from jax_dataloader._storage.listing import Listing
from jax_dataloader._storage.storage import File

if TYPE_CHECKING:
    import pyarrow as pa


_END_OF_BATCHES = b"\xff\xff\xff\xff\0\0\0\0"


def save_header(file: File) -> Entry:
    "A file's metadata, with its `schema` and the byte at which its batches `start`."
    pa = require("pyarrow", "files")
    head = file.read(0, min(16, file.size))
    start = 16 + int.from_bytes(head[12:], "little")
    if not head.startswith(b"ARROW1") or start > file.size:
        raise ValueError("it is cut short, or is no Arrow file.")
    schema = pa.ipc.read_schema(pa.py_buffer(file.read(8, start)))
    if SAVE_KEY not in (schema.metadata or {}):
        raise ValueError("it is named like a save, but lacks a save's metadata. Rename it.")
    entry: Entry = json.loads(schema.metadata[SAVE_KEY])
    if entry["format"] > SAVE_FORMAT:
        raise ValueError(
            f"it has format {entry['format']}, which is newer than this release. Upgrade jax_dataloader."
        )
    end = start + max(entry["ends"], default=0)
    if end + 8 > file.size or file.read(end, end + 8) != _END_OF_BATCHES:
        raise ValueError("it was cut short, or rewritten by another program.")
    return {
        **entry,
        "start": start,
        "schema": schema.remove_metadata().serialize().to_pybytes().hex(),
    }


def record_batches(
    file: File, entry: Entry, numbers: Iterable[int], mapped: bool
) -> list[pa.RecordBatch]:
    import pyarrow as pa

    schema = pa.ipc.read_schema(pa.py_buffer(bytes.fromhex(entry["schema"])))
    bounds = [entry["start"] + end for end in (0, *entry["ends"])]
    memory = mapped and file.mapped()
    batches = []
    for number in numbers:
        start, stop = bounds[number : number + 2]
        data = memory[start:stop] if memory else pa.py_buffer(file.read(start, stop))
        try:
            batches.append(pa.ipc.read_record_batch(data, schema))
        except (OSError, EOFError) as error:  # as pyarrow calls a damaged message
            raise ValueError(str(error)) from error
        if len(batches[-1]) != entry["counts"][number]:
            raise ValueError("a record batch has other rows than the file's metadata says.")
    return batches


def _viewed(values: Array | Ragged, dtype: np.dtype[Any]) -> Array | Ragged:
    if isinstance(values, Ragged):
        return Ragged(_viewed(values.values, dtype), values.lengths)
    return values.view(dtype)


class _SavedColumn:
    "Reads one field from record batches."

    def __init__(self, batches: list[pa.RecordBatch], layout: Layout, name: str) -> None:
        self.field = field = layout.fields[name]
        self.chunks, shapes = map(list, zip(*(layout.conform(batch, name) for batch in batches)))
        has_json = any(is_json(chunk.type) for chunk in self.chunks)
        self.values = PythonReader(self.chunks) if has_json else ColumnReader(self.chunks)
        self.width = math.prod(field.shape or ())
        if field.arrow_type() is not None:
            self._read_as_numbers(shapes)

    def _read_as_numbers(self, shapes: list[pa.Array]) -> None:
        field = self.field
        valid = [
            c.is_valid().to_numpy(False) if c.null_count else np.ones(len(c) * field.nulls, bool)
            for c in self.chunks
        ]
        masks = valid if field.nulls else [None] * len(self.chunks)
        self.valid = Pieces(valid) if field.nulls else None
        self.values = build_reader(self.chunks, lambda: masks, True)
        self.dtype = named_dtype(field.dtype or "")
        self.shapes = None
        if field.flat and field.varies:
            self.shapes = build_reader(shapes, lambda: masks, True)
        if isinstance(self.values, Lists) and not field.varies and (field.flat or field.rank == 1):
            self.values.width = self.width

    def check(self, number: int) -> None:
        "Rows are gathered by their offsets, unchecked."
        chunk = self.chunks[number]  # its record batch was just validated
        fixed = isinstance(self.values, Lists) and self.values.width is not None
        if (
            fixed
            and (
                np.diff(chunk.offsets.to_numpy())[chunk.is_valid().to_numpy(False)] != self.width
            ).any()
        ):
            raise ValueError("a row has another shape than the file's metadata says.")

    def _numbers(self, chunk: Array, position: Array) -> Any:
        leaf = _viewed(self.values.take(chunk, position), self.dtype)
        shape = self.field.shape
        if self.shapes:
            shapes = self.shapes.take(chunk, position).tolist()
            return Column(list(map(np.reshape, leaf.tolist(), shapes)), lists="apart")
        while shape is not None and isinstance(leaf, Ragged):
            leaf = leaf.values
        return leaf if shape is None else cast(Array, leaf).reshape(len(chunk), *shape)

    def take(self, chunk: Array, position: Array) -> Any:
        if type(self.values) in (ColumnReader, PythonReader):
            return self.values.take(chunk, position)
        if self.valid is None:
            return self._numbers(chunk, position)
        picks = np.flatnonzero(self.valid.take(chunk, position))
        leaf = self._numbers(chunk[picks], position[picks])
        found = dict(zip(picks.tolist(), (unstack if self.field.arrays else python_values)(leaf)))
        return Column([found.get(i) for i in range(len(chunk))], as_list=True)


class SavedRows(ColumnSource):
    "The rows of some record batches. Each batch is checked when it is first read."

    def __init__(self, batches: list[pa.RecordBatch], layout: Layout) -> None:
        self.batches = batches
        self.structure = layout.structure
        self.starts = np.cumsum([0, *map(len, batches)])
        self.unchecked = set(range(len(batches)))
        self.size = int(self.starts[-1])
        self.readers = {
            name: _SavedColumn(batches, layout, name) for name, _ in leaves(self.structure)
        }

    def columns(self, rows: Array, want: Want) -> Any:
        chunk = self.starts.searchsorted(rows, "right") - 1
        for number in self.unchecked.intersection(chunk.tolist()):
            self.batches[number].validate(full=True)
            for reader in self.readers.values():
                reader.check(number)
            self.unchecked.discard(number)
        position = rows - self.starts.take(chunk)
        structure = keep_fields(self.structure, want.only)
        return tree_map(lambda name, _: self.readers[name].take(chunk, position), structure)


class Saved(RandomFormat):
    suffixes = (SAVE_SUFFIX[1:],)
    options = ("columns",)
    traits = IN_COLUMNS
    identity = "save"
    files_are_arbitrary = True

    def __init__(self, columns: list[str] | None = None) -> None:
        self.columns = columns

    @classmethod
    def claims(cls, file: File) -> bool:
        return file.name.endswith(SAVE_SUFFIX)

    @classmethod
    def check_listing(cls, listing: Listing) -> None:
        folders: dict[str, list[File]] = {}
        for file in listing.files:
            if file.name == UNFINISHED or cls.claims(file):
                folders.setdefault(posixpath.dirname(file.path), []).append(file)
        for folder, files in folders.items():
            store = files[0].store
            url = posixpath.dirname(files[0].url)
            if store.info(f"{folder}/{UNFINISHED}"):
                raise ValueError(
                    f"The save in {url} is unfinished. Wait for it, or if it was stopped, complete "
                    "it with save(..., resume=True)."
                )
            if listing.of == "folder":
                cls._check_no_part_is_missing(url, files)

    @classmethod
    def _check_no_part_is_missing(cls, url: str, files: list[File]) -> None:
        parts = {n: file for file in files if (n := part_number(file.name)) is not None}
        if not parts:
            return
        gap = next(number for number in itertools.count() if number not in parts)
        if gap < len(parts) or not cls().explained(save_header, parts[gap - 1])["last"]:
            raise ValueError(
                f"The save in {url} lacks {part_name(gap)}. Copy it there, or to read only "
                f"the other files, pass the glob '*{SAVE_SUFFIX}'."
            )

    def count(self, file: File) -> Entry:
        return save_header(file)

    def agree(self, files: list[File], entries: list[Entry]) -> None:
        layout = None
        for file, entry in zip(files, entries):
            if entry["counts"]:
                found = Layout.from_json(entry)
                layout = self.explained(lambda _, a=layout or found, b=found: a | b, file)  # type: ignore[misc]
        if layout and self.columns:
            known = list(layout.structure) if isinstance(layout.structure, dict) else []
            if missing := set(self.columns) - set(known):
                name = min(missing)
                raise ValueError(f"{files[0].url} has no column {name!r}. Its columns are {known}.")
            layout = Layout({name: layout.structure[name] for name in self.columns}, layout.fields)
        self.layout = cast(Layout, layout)
        if layout and (saved := first_given(entry.get("filler") for entry in entries)):
            self.traits = replace(IN_COLUMNS, filler=decode_filler(saved, self.columns, SavedRows))

    def open_local(self, files: list[File], entries: list[Entry]) -> Source:
        each = (record_batches(f, e, range(len(e["counts"])), True) for f, e in zip(files, entries))
        return SavedRows([batch for batches in each for batch in batches], self.layout)

    def scan(self, file: File, entry: Entry, chunk: int, skip: int, size: int) -> Iterator[Source]:
        rows = SavedRows(record_batches(file, entry, [chunk], False), self.layout)
        yield Columns(rows.columns(np.arange(skip, rows.size), Want()), rows.size - skip)
