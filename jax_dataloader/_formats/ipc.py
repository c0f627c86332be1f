"""Read the record batches of Arrow's file format, and of its stream format, which Hugging Face
saves.

A large record batch of a local file is mapped, so that it needn't be read whole. Touching a mapped
page that has been cut off the file kills the process. So smaller batches are read, and the file's
size is checked before each copy.
"""

from __future__ import annotations

import os
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

from jax_dataloader._columns.tree import Path
from jax_dataloader._formats.format import Entry
from jax_dataloader._formats.tables import Tables
from jax_dataloader._sources.arrow import cast_views
from jax_dataloader._sources.base import Source
from jax_dataloader._storage.storage import File, Handle

if TYPE_CHECKING:
    import pyarrow as pa


_LARGE = 4 << 20  # bytes in a record batch from which it is mapped


def _open(file: File, mapped: bool = False) -> tuple[Any, Any]:
    "The file's bytes, and its reader."
    import pyarrow as pa

    source: Any = pa.BufferReader(file.mapped()) if mapped else Handle(file)
    is_file = source.read(6) == b"ARROW1"
    source.seek(0)
    return source, (pa.ipc.open_file if is_file else pa.ipc.open_stream)(source)


def _check_whole(file: File) -> None:
    if os.stat(file.path).st_size < file.size:
        raise ValueError("it was cut short while it was being read.")


class Ipc(Tables):
    """A stream's entry has the offset of each batch as `starts`. As `needs`, it has for each batch the
    last one before it whose dictionaries it depends on."""

    suffixes = ("arrow",)

    def schema(self, file: File) -> pa.Schema:
        return _open(file)[1].schema

    def count(self, file: File) -> Entry:
        source, reader = _open(file, mapped=file.local)
        types = self.types(reader.schema)
        indexed = hasattr(reader, "get_batch")
        counts = list[int]()
        starts = [source.tell()]
        needs = list[int | None]()
        nulls = set[Path]()
        before = reader.stats
        width = 0
        latest = None
        batches = map(reader.get_batch, range(reader.num_record_batches)) if indexed else reader
        for batch in batches:
            batch.validate(full=True)  # rows are gathered by their offsets, unchecked
            nulls |= self.nulls(batch, types)
            fresh = reader.stats.num_dictionary_batches - before.num_dictionary_batches
            extends = reader.stats.num_dictionary_deltas > before.num_dictionary_deltas
            width = width or fresh
            before = reader.stats
            needs.append(latest if extends or fresh < width else None)
            latest = len(counts) if fresh else latest
            counts.append(len(batch))
            starts.append(source.tell())
        if not indexed and source.tell() == starts[-1]:
            raise ValueError("it lacks the mark that ends an Arrow stream, so it was cut short.")
        entry = {"counts": counts, "types": types, "nulls": sorted(nulls)}
        return entry if indexed else {**entry, "starts": starts, "needs": needs}

    def scan(self, file: File, entry: Entry, chunk: int, skip: int, size: int) -> Iterator[Source]:
        import pyarrow as pa

        mapped = file.local and file.size * entry["counts"][chunk] > _LARGE * sum(entry["counts"])
        source, reader = _open(file, mapped)
        if "starts" in entry:
            needed = [chunk]
            while (earlier := entry["needs"][needed[-1]]) is not None:
                needed.append(earlier)
            for number in reversed(needed):
                source.seek(entry["starts"][number])
                batch = reader.read_next_batch()
        else:
            batch = reader.get_batch(chunk)
        batch = batch.select(self.stored)
        # To validate a slice of a nested column is to validate all its items, so that is done once.
        flat = [i for i, kind in enumerate(batch.schema.types) if "<" not in str(kind)]
        if len(flat) < batch.num_columns:
            batch.select(sorted(set(range(batch.num_columns)) - set(flat))).validate(full=True)
        for start in range(skip, len(batch), size := max(size, 64)):
            if mapped:
                _check_whole(file)
            some = batch.slice(start, size)
            (some if len(flat) == some.num_columns else some.select(flat)).validate(full=True)
            if mapped:  # through bytes, since a joined batch would keep its mapped dictionaries
                some = cast_views(some)  # a slice of views holds the text of all rows
                written = pa.BufferOutputStream()
                with pa.ipc.new_stream(written, some.schema) as writer:
                    writer.write_batch(some)
                some = pa.ipc.open_stream(written.getvalue()).read_next_batch()
            yield self.table(some if mapped else pa.concat_batches([some]), file)
