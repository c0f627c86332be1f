"""Read Arrow tables, whether they are datasets or blocks of a stream."""

from __future__ import annotations

import sys
from collections.abc import Callable, Hashable, Mapping
from functools import cache, cached_property
from typing import TYPE_CHECKING, Any, cast

import numpy as np

from jax_dataloader._base.checks import Array, is_a
from jax_dataloader._columns.columns import Column, find_field
from jax_dataloader._columns.tree import Path, dotted, snapshot
from jax_dataloader._columns.typed import with_types
from jax_dataloader._sources.base import (
    Chunks,
    ColumnSource,
    Piece,
    Source,
    Want,
    chunk_length,
    even_chunks,
)
from jax_dataloader._sources.buffers import ColumnReader, Lists, Structs, build_reader
from jax_dataloader._sources.held import Held, whole
from jax_dataloader._sources.traits import Traits

if TYPE_CHECKING:
    import pyarrow as pa

_LARGE_ROW = 16 << 10  # bytes
_REUSED = 30 << 20  # bytes up to which malloc keeps a block for the next
_SMALL_CHUNK = 32 << 10  # bytes of one column


def _make_exact(node: dict[str, Any], path: Path, exact: frozenset[str], values: Any) -> None:
    for key, field in node.items():
        top = (*path, key)[0]
        if (name := dotted((*path, key))) in exact:
            node[key] = find_field({top: values(top)}, name)
        elif isinstance(field, dict):
            _make_exact(field, (*path, key), exact, values)


def _without_views(kind: pa.DataType) -> pa.DataType:
    "The type with large strings and bytes in place of views, from which pyarrow can't `take`."
    import pyarrow as pa

    if "_view" not in str(kind):
        return kind
    if pa.types.is_string_view(kind) or pa.types.is_binary_view(kind):
        return pa.large_string() if pa.types.is_string_view(kind) else pa.large_binary()
    if pa.types.is_struct(kind):
        return pa.struct([field.with_type(_without_views(field.type)) for field in kind])
    if pa.types.is_fixed_size_list(kind):
        return pa.list_(_without_views(kind.value_type), kind.list_size)
    if pa.types.is_list(kind) or pa.types.is_large_list(kind):
        return pa.large_list(_without_views(kind.value_type))
    if pa.types.is_map(kind):
        return pa.map_(_without_views(kind.key_type), _without_views(kind.item_type))
    if pa.types.is_dictionary(kind):
        return pa.dictionary(kind.index_type, _without_views(kind.value_type), kind.ordered)
    return kind


def _json_as_text(kind: pa.DataType) -> pa.DataType:
    "The type of the same layout, with its storage in place of `arrow.json`."
    import pyarrow as pa

    if "extension<arrow.json" not in str(kind):
        return kind
    if isinstance(kind, pa.BaseExtensionType):
        return kind.storage_type
    if pa.types.is_struct(kind):
        return pa.struct([field.with_type(_json_as_text(field.type)) for field in kind])
    if pa.types.is_map(kind):
        return pa.map_(_json_as_text(kind.key_type), _json_as_text(kind.item_type))
    if pa.types.is_fixed_size_list(kind):
        return pa.list_(_json_as_text(kind.value_type), kind.list_size)
    if pa.types.is_list(kind) or pa.types.is_large_list(kind):
        return (pa.list_ if pa.types.is_list(kind) else pa.large_list)(
            _json_as_text(kind.value_type)
        )
    return kind


def plain_column(column: Any) -> Any:
    "An array or a chunked one, without views. pyarrow 21 and older garble them in a cast from JSON."
    import pyarrow as pa

    if (text := _json_as_text(column.type)) != column.type:
        if isinstance(column, pa.ChunkedArray):
            column = pa.chunked_array([chunk.view(text) for chunk in column.chunks], text)
        else:
            column = column.view(text)
    return column.cast(_without_views(text)) if "_view" in str(text) else column


def cast_views(table: Any) -> Any:
    "A table or record batch, whose columns are plain."
    names = "".join(map(str, table.schema.types))
    if "_view" not in names and "extension<arrow.json" not in names:
        return table
    return type(table).from_arrays(list(map(plain_column, table.columns)), table.schema.names)


def null_paths(array: pa.Array, path: Path = ()) -> set[Path]:
    "The paths of the fields of an Arrow array that hold a null, in themselves or in their lists."
    import pyarrow as pa

    kind = array.type
    if array.null_count:
        return {path}
    if pa.types.is_map(kind):  # its rows are Python values, whatever they hold
        return set()
    if isinstance(kind, pa.BaseExtensionType):
        return {path} if null_paths(array.storage) else set()
    if pa.types.is_struct(kind):
        return {p for i, f in enumerate(kind) for p in null_paths(array.field(i), (*path, f.name))}
    return {path} if hasattr(array, "flatten") and null_paths(array.flatten()) else set()


class ArrowSource(ColumnSource):
    "An Arrow table, or the rows of it that `indices` names."

    stream = False  # more rows will follow, so a list of variable length counts as ragged
    nullable: frozenset[Path] = frozenset()  # fields that have nulls in rows beyond this table

    def __init__(
        self,
        table: pa.Table,
        indices: Array | None = None,
        decoders: Mapping[str, Callable[[list[Any]], list[Any]]] | None = None,  # By column
    ) -> None:
        self.names = table.column_names
        if len(set(self.names)) < len(self.names):
            raise ValueError(f"The table repeats a column name: {self.names}. Rename the columns.")
        self.table = table
        self.indices = indices
        self.decoders = decoders or {}
        self.size = table.num_rows if indices is None else len(indices)
        decoded = self.decoders.keys() & self.names
        lists_media = any("list<" in str(table.schema.field(name).type) for name in decoded)
        self.traits = Traits(
            pure=not self.decoders,
            rereadable=True,
            lists="all fields" if lists_media else "structure",
        )

    @cached_property
    def row_bytes(self) -> int:
        return int(self.table.get_total_buffer_size()) // max(int(self.table.num_rows), 1)

    def __getstate__(self) -> dict[str, object]:
        return {name: value for name, value in vars(self).items() if name != "layout"}

    @cached_property
    def layout(self) -> tuple[Array, dict[str, ColumnReader]]:
        "The first row of each chunk, and each column's reader."
        import pyarrow as pa

        batches = [batch for batch in self.table.to_batches() if len(batch)]
        bounds = np.cumsum([0, *map(len, batches)])
        indices = self.indices

        @cache
        def used() -> list[Any]:
            if indices is None:
                return [None] * max(len(batches), 1)
            mask = np.zeros(bounds[-1], bool)
            mask[indices] = True
            return np.split(mask, bounds[1:-1])

        readers = {}
        nulls = dict[str, set[Path]]()
        for name, *inner in self.nullable:
            nulls.setdefault(name, set()).add(tuple(inner))
        for i, field in enumerate(self.table.schema):
            chunks = [batch.column(i) for batch in batches] or [pa.nulls(0, field.type)]
            nullable = {()} if field.name in self.decoders else nulls.get(field.name, ())
            readers[field.name] = build_reader(chunks, used, self.stream, frozenset(nullable))
        return bounds[: max(len(batches), 1)], readers

    def _locate(self, rows: Array) -> tuple[Array, Array]:
        starts = self.layout[0]
        if self.indices is not None:
            rows = self.indices.take(rows)
        chunk = starts.searchsorted(rows, "right") - 1
        return chunk, rows - starts.take(chunk)

    def raw(self, rows: Array, want: Want) -> dict[str, Any]:
        "The columns as stored, with `None` for those that are wanted exactly."
        chunk, position = self._locate(rows)
        return {
            name: None if name in want.exact else reader.take(chunk, position)
            for name, reader in self.layout[1].items()
            if not want.only or name in want.only
        }

    def values(self, rows: Array) -> Callable[[str], list[Any]]:
        "A function that gives a column of these rows as `dataset[i]` has it."
        numbers = (rows if self.indices is None else self.indices.take(rows)).tolist()

        def values(name: str) -> list[Any]:
            column = self.table.column(name)
            found = [column[i].as_py() for i in numbers]
            decode = self.decoders.get(name)
            return decode(found) if decode else with_types(found, column.type)

        return values

    def columns(self, rows: Array, want: Want) -> Any:
        columns = self.raw(rows, want)
        for name, decode in self.decoders.items():
            if columns.get(name) is not None and name not in want.raw:
                decoded = [snapshot(value, True) for value in decode(columns[name].values)]
                columns[name] = Column(decoded, rows, lists="values")
        if want.exact:
            values = self.values(rows)
            _make_exact(
                columns, (), want.exact, lambda top: Column(values(top), rows, False, "values")
            )
        return columns

    def samples(self, rows: Array, want: Want) -> list[Any]:
        columns = map(self.values(rows), self.names)
        return [dict(zip(self.names, row)) for row in zip(*columns)]

    def lengths(self, field: str, rows: Array) -> Array | None:
        reader: ColumnReader | None = Structs(self.layout[1])
        for key in field.split("."):
            reader = reader.fields.get(key) if isinstance(reader, Structs) else None
        return reader.bounds(*self._locate(rows))[1] if isinstance(reader, Lists) else None

    def chunks(self) -> Chunks | None:
        if self.indices is None:
            return even_chunks(self, chunk_length(self.size, 1024))
        # The rows are taken in the order in which they are stored.
        order = self.indices.argsort(kind="stable")
        even = even_chunks(self, chunk_length(self.size, 1024))
        return even._replace(
            scan=lambda *at: ((self, order[places]) for _, places in even.scan(*at)), rows=order
        )


def _has_small_chunks(table: pa.Table, nbytes: int) -> bool:
    "Whether to copy the chunks into one is cheaper than to prepare each for reading."
    import pyarrow as pa

    # Joining the chunks of nested and dictionary columns can overflow their offsets or codes.
    is_flat = all(pa.types.is_primitive(kind) or kind == pa.string() for kind in table.schema.types)
    chunks = sum(column.num_chunks for column in table.columns)
    return is_flat and bool(nbytes < _SMALL_CHUNK * chunks)


class Table(ArrowSource, Held):
    """A table that a stream has given, or that was decoded from a file. Unless `nullable` is known,
    a field is a list in just the batches where it has a null."""

    stream = True

    def __init__(self, table: pa.Table, decoders: Any = None, nullable: Any = None) -> None:
        super().__init__(cast_views(table), None, decoders)
        self.known = nullable
        self.nullable = nullable or frozenset()

    @cached_property
    def _nulls_vary(self) -> bool:
        chunks = (chunk for column in self.table.columns for chunk in column.chunks)
        return self.known is None and any(map(null_paths, chunks))

    @cached_property
    def _nbytes(self) -> int:
        return int(self.table.nbytes)

    def held_bytes(self) -> int:
        return self._nbytes

    def view(self, rows: Array) -> Piece:
        "The source that decides the types of a batch of these rows, and their numbers in it."
        if not self._nulls_vary:
            return self, rows
        source = ArrowSource(self.table, rows, self.decoders)
        source.stream = True
        return whole(source)

    def columns(self, rows: Array, want: Want) -> Any:
        source, rows = self.view(rows)
        return ArrowSource.columns(cast(ArrowSource, source), rows, want)

    @property
    def kind(self) -> Hashable:
        return Table, tuple(self.names), id(self.decoders or None), id(self.known)

    def joined(self, alike: list[Any]) -> Source:
        import pyarrow as pa

        table = pa.concat_tables([each.table for each in alike], promote_options="permissive")
        if _has_small_chunks(table, sum(each.row_bytes * each.size for each in alike)):
            table = table.combine_chunks()
        return Table(table, self.decoders, self.known)

    def extract(self, rows: Array) -> Piece:
        "Chunk by chunk: `Table.take` first joins the chunks, which can overflow their offsets."
        import pyarrow as pa

        batches = self.table.to_batches()
        order = rows.argsort()
        bounds = np.cumsum([0, *map(len, batches)])
        if (table := self._large_rows(batches, bounds, rows)) is not None:
            return whole(Table(table, self.decoders, self.known))
        groups = np.split(rows[order], rows[order].searchsorted(bounds[1:-1]))
        taken = [b.take(g - start) for b, g, start in zip(batches, groups, bounds) if len(g)]
        table = pa.Table.from_batches(taken, self.table.schema)
        return Table(table, self.decoders, self.known), order.argsort()

    def _large_rows(
        self, batches: list[pa.RecordBatch], bounds: Array, rows: Array
    ) -> pa.Table | None:
        "Such as images. To join their slices is one plain copy, and thrice as quick as `take`."
        import pyarrow as pa

        if not len(rows) or self.row_bytes < _LARGE_ROW:
            return None
        chunks = bounds.searchsorted(rows, "right") - 1
        places = zip(chunks.tolist(), (rows - bounds[chunks]).tolist())
        slices = [batches[i].slice(row, 1) for i, row in places]
        step = max(1, _REUSED // self.row_bytes)
        pool = pa.system_memory_pool()  # Arrow's own would map fresh pages for each batch
        try:
            groups = (slices[i : i + step] for i in range(0, len(slices), step))
            return pa.Table.from_batches([pa.concat_batches(group, pool) for group in groups])
        except (pa.ArrowInvalid, pa.ArrowNotImplementedError):  # their offsets or codes overflow
            return None


def trimmed(piece: Piece) -> Piece:
    "Consecutive rows of a table, as a slice of it: merging then copies no other rows."
    source, rows = piece
    if type(source) is not Table or not 0 < len(rows) < source.size:
        return piece
    if (np.diff(rows) != 1).any():
        return piece
    part = Table(source.table.slice(int(rows[0]), len(rows)), source.decoders, source.known)
    part.row_bytes = source.row_bytes  # it shares the buffers of all the rows
    return whole(part)


def holds_objects(series: Any) -> bool:
    "Whether a polars column holds Python objects, of which Arrow would get the addresses."
    return bool(series.dtype == sys.modules["polars"].Object)


def polars_to_arrow(data: Any) -> Any:
    "A polars frame as a table, or a series as an array."
    try:
        return data.to_arrow()
    except ValueError as error:
        columns = [data] if is_a(data, "polars", "Series") else data.get_columns()
        wide = [column.name for column in columns if "Int128" in str(column.dtype)]
        if not wide:
            raise
        raise ValueError(
            f"The polars columns {wide} hold 128-bit integers, which NumPy and Arrow lack. In polars, "
            f"drop them or cast them, as with frame.cast({{{wide[0]!r}: pl.Int64}})."
        ) from error


def open_arrow(dataset: Any, opener: object) -> Source | None:
    "Arrow tables and polars frames."
    if is_a(dataset, "polars", "DataFrame") and not any(map(holds_objects, dataset)):
        return ArrowSource(polars_to_arrow(dataset))
    if is_a(dataset, "pyarrow", "Table") or is_a(dataset, "pyarrow", "RecordBatch"):
        return ArrowSource(sys.modules["pyarrow"].table(dataset))
    return None
