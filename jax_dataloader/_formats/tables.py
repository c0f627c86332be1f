"""What Parquet and Arrow files share: every batch has the same columns and types, whichever file it
comes from.

An entry also holds each column's type, and the fields that have a null.
"""

from __future__ import annotations

import copy
import re
from collections import Counter
from collections.abc import Collection
from typing import TYPE_CHECKING

from jax_dataloader._base.checks import require
from jax_dataloader._columns.tree import Path
from jax_dataloader._formats.format import IN_COLUMNS, Entry, Format
from jax_dataloader._sources.arrow import Table, null_paths
from jax_dataloader._storage.storage import File

if TYPE_CHECKING:
    import pyarrow as pa


def _fits(narrow: str, wide: str) -> bool:
    "Whether two types are equal but for `null`, the type of a list's items where all are empty."
    return narrow == wide or bool(re.fullmatch(re.sub(r"\bnull\b", ".+", re.escape(narrow)), wide))


def _type_name(kind: pa.DataType) -> str:
    "Without what makes no difference to a batch, such as the width of offsets."
    return re.sub(
        r"large_|_view| not null|(?<=list<)\w+: |, indices=\w+, ordered=\d", "", str(kind)
    )


class Tables(Format):
    traits = IN_COLUMNS
    options = ("columns",)

    def __init__(self, columns: list[str] | None = None) -> None:
        require("pyarrow", "files")
        self.columns = columns
        self.identity = f"{self.suffixes[0]} table, columns={columns}"
        self.names: list[str] = []
        self.nullable: frozenset[Path] = frozenset()
        self.widened: dict[str, pa.DataType] = {}  # the types of columns that some files leave open

    def schema(self, file: File) -> pa.Schema:
        raise NotImplementedError

    def types(self, schema: pa.Schema) -> dict[str, str]:
        "The names of the types of the columns that are read."
        counts = Counter(schema.names)
        types = dict(zip(schema.names, schema.types))
        for name in self.columns or counts:
            if name not in counts:
                raise ValueError(f"it has no column {name!r}. Its columns are {schema.names}.")
            if counts[name] > 1:
                raise ValueError(f"it has several columns named {name!r}.")
        return {name: _type_name(types[name]) for name in self.columns or counts}

    def nulls(self, batch: pa.RecordBatch, names: Collection[str]) -> set[Path]:
        "The fields of a record batch that have a null."
        columns = zip(batch.schema.names, batch.columns)
        return {p for name, column in columns if name in names for p in null_paths(column, (name,))}

    def agree(self, files: list[File], entries: list[Entry]) -> None:
        filled = [
            (file, entry["types"]) for file, entry in zip(files, entries) if sum(entry["counts"])
        ]
        widest: dict[str, tuple[File, str]] = {}
        varying = set()
        for file, types in filled:
            if unshared := types.keys() ^ filled[0][1].keys():
                name = min(unshared)
                has, lacks = (file, filled[0][0]) if name in types else (filled[0][0], file)
                raise ValueError(
                    f"{has.url} has the column {name!r}, but {lacks.url} doesn't. "
                    "Pass columns= to choose those that all files have."
                )
            for name, kind in types.items():
                other, first = widest.setdefault(name, (file, kind))
                if first == kind:
                    continue
                varying.add(name)
                if _fits(first, kind):
                    widest[name] = file, kind
                elif not _fits(kind, first):
                    raise ValueError(
                        f"The column {name!r} is {first} in {other.url} but {kind} in {file.url}. "
                        "Write the files with one schema, or leave the column out with columns=."
                    )
        self.names = list(filled[0][1]) if filled else []
        self.widened = {name: self.schema(widest[name][0]).field(name).type for name in varying}
        self.nullable = frozenset(
            tuple(path) for entry in entries for path in entry.get("nulls", ())
        )

    def only(self, names: frozenset[str]) -> Format:
        if names.issuperset(self.names) or names.isdisjoint(self.names):
            return self
        narrow = copy.copy(self)
        narrow.names = [name for name in self.names if name in names]
        narrow.widened = {name: kind for name, kind in self.widened.items() if name in narrow.names}
        return narrow

    def table(self, batch: pa.RecordBatch) -> Table:
        "A record batch, with the columns and types that all files agree on."
        import pyarrow as pa

        batch = batch if batch.schema.names == self.names else batch.select(self.names)
        for name, kind in self.widened.items():
            batch = batch.set_column(self.names.index(name), name, batch[name].cast(kind))
        return Table(pa.Table.from_batches([batch]), None, self.nullable)
