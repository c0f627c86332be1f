"""What Parquet and Arrow files share: every batch has the same columns and types, whichever file it
comes from.

An entry also holds the signature of each column's type, and the fields that have a null.
"""

from __future__ import annotations

import copy
from collections import Counter
from collections.abc import Callable, Collection
from functools import cache
from typing import TYPE_CHECKING, Any

from jax_dataloader._base.checks import require
from jax_dataloader._columns.tree import Path
from jax_dataloader._formats.format import IN_COLUMNS, Entry, Format
from jax_dataloader._formats.partitions import partitions_of
from jax_dataloader._formats.schemas import common_type, conformed, describe, fits, signature
from jax_dataloader._sources.arrow import Table, null_paths
from jax_dataloader._storage.storage import File

if TYPE_CHECKING:
    import pyarrow as pa


_FLOATS = ("halffloat", "float", "double")


def _common_type(name: str, files: list[File], schema: Callable[[File], pa.Schema]) -> pa.DataType:
    "Of a column that each of the files has with another signature."
    types = {file: schema(file).field(name).type for file in files}
    common = types[files[0]]
    for file, kind in types.items():
        if not fits(kind, common):
            other = next((each for each in files if not fits(kind, types[each])), files[0])
            raise ValueError(
                f"The column {name!r} is {describe(types[other])} in {other.url} but "
                f"{describe(kind)} in {file.url}. Write the files with one schema, or leave the "
                "column out with columns=."
            )
        common = common_type(common, kind)
    return common


def _check_same_columns(
    file: File, types: dict[str, str], first: File, first_types: dict[str, str]
) -> None:
    if unshared := types.keys() ^ first_types.keys():
        name = min(unshared)
        has, lacks = (file, first) if name in types else (first, file)
        raise ValueError(
            f"{has.url} has the column {name!r}, but {lacks.url} doesn't. "
            "Pass columns= to choose those that all files have."
        )


class Tables(Format):
    traits = IN_COLUMNS
    options: tuple[str, ...] = ("columns",)
    has_plain_schema = False  # no file's has metadata or required fields, in which files may differ

    def __init__(self, columns: list[str] | None = None) -> None:
        require("pyarrow", "files")
        self.columns = columns
        self.identity = f"{self.suffixes[0]} signatures, columns={columns}"
        self.names: list[str] = []
        self.stored: list[str] = []  # those of them that are read from the files
        self.partitions: dict[str, dict[str, Any]] = {}
        self.nullable: frozenset[Path] = frozenset()
        self.widened: dict[str, pa.DataType] = {}  # the types of columns in which files differ

    def schema(self, file: File) -> pa.Schema:
        raise NotImplementedError

    def check_files(self, files: list[File]) -> None:
        super().check_files(files)
        self.partitions = partitions_of(files)

    def stored_columns(self, in_file: Collection[str]) -> list[str]:
        "Those of `columns` that no folder's name gives."
        return [
            name for name in self.columns or () if name in in_file or name not in self.partitions
        ]

    def settle(self, stored: list[str], nullable: set[Path]) -> None:
        "Fix the columns of all batches, from those that are read from the files."
        self.stored = stored
        self.partitions = {k: values for k, values in self.partitions.items() if k not in stored}
        self.names = self.columns or [*stored, *self.partitions]
        gaps = {(name,) for name, values in self.partitions.items() if None in values.values()}
        self.nullable = frozenset(nullable | gaps)
        self.partition_types = {
            name: "string" if str in set(map(type, values.values())) else "int32"
            for name, values in self.partitions.items()
        }

    def types(self, schema: pa.Schema) -> dict[str, str]:
        "The signatures of the columns that are read."
        counts = Counter(schema.names)
        fields = dict(zip(schema.names, schema))
        names = (self.stored_columns(counts) or schema.names[:1]) if self.columns else schema.names
        for name in names:
            if name not in counts:
                raise ValueError(f"it has no column {name!r}. Its columns are {schema.names}.")
            if counts[name] > 1:
                raise ValueError(f"it has several columns named {name!r}.")
        return {name: signature(fields[name]) for name in names}

    def nulls(self, batch: pa.RecordBatch, names: Collection[str]) -> set[Path]:
        "The fields of a record batch that have a null."
        columns = zip(batch.schema.names, batch.columns)
        return {p for name, column in columns if name in names for p in null_paths(column, (name,))}

    def agree(self, files: list[File], entries: list[Entry]) -> None:
        filled = [
            (file, entry["types"]) for file, entry in zip(files, entries) if sum(entry["counts"])
        ]
        examples: dict[str, dict[str, File]] = {}  # by column and signature
        for file, types in filled:
            _check_same_columns(file, types, *filled[0])
            for name, kind in types.items():
                examples.setdefault(name, {}).setdefault(kind, file)
        schema = cache(lambda file: self.explained(self.schema, file))
        self.widened = {
            name: _common_type(name, list(found.values()), schema)
            for name, found in examples.items()
            if len(found) > 1
        }
        floats = {(name,) for name, found in examples.items() if found.keys() & _FLOATS}
        nullable = {tuple(path) for entry in entries for path in entry.get("nulls", ())}
        self.settle(list(examples), nullable - floats)

    def only(self, names: frozenset[str]) -> Format:
        if names.issuperset(self.names) or names.isdisjoint(self.names):
            return self
        narrow = copy.copy(self)
        narrow.names = [name for name in self.names if name in names]
        narrow.stored = [name for name in self.stored if name in names] or self.stored[:1]
        return narrow

    def table(self, batch: pa.RecordBatch, file: File) -> Table:
        "A record batch, with the columns and types that all files agree on."
        import pyarrow as pa

        columns = dict(zip(batch.schema.names, batch.columns))
        changed = {
            name: pa.repeat(pa.scalar(values[file.path], self.partition_types[name]), len(batch))
            for name, values in self.partitions.items()
        }
        for name in self.widened.keys() & columns.keys():
            changed[name] = conformed(columns[name], self.widened[name])
        for name, column in (columns | changed).items():
            if column.null_count and pa.types.is_floating(column.type):  # as pandas saves NaN
                changed[name] = pa.array(column.to_numpy(False))
        if changed or list(columns) != self.names or not self.has_plain_schema:
            columns |= changed
            batch = pa.RecordBatch.from_arrays([columns[name] for name in self.names], self.names)
        return Table(pa.Table.from_batches([batch]), None, self.nullable)
