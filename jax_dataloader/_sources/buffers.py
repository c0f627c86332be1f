"""Gather rows of a chunked Arrow column straight from its value and offset buffers.

A column's reader mirrors its type. Whether it has nulls, or lists of unequal length, is decided
here, once, from all the rows that the dataset uses.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import cached_property
from typing import TYPE_CHECKING, Any, TypeAlias

import numpy as np

from jax_dataloader._base.checks import Array
from jax_dataloader._base.runs import group_by, ranges
from jax_dataloader._columns.columns import Column, Ragged, Texts
from jax_dataloader._columns.gather import Pieces
from jax_dataloader._columns.tree import Path

if TYPE_CHECKING:
    import pyarrow as pa


_CELLS_PER_TAKE = 16  # one call of Arrow's `take` costs as much as reading this many cells singly
_MOST_JOINED = 8 << 20  # bytes of one column
_THIS_AND_NEXT = np.array([[0], [1]])
Masks: TypeAlias = "Sequence[Array | None]"  # for each chunk, the entries in use; None for all


def _buffer(chunk: pa.Array, dtype: Any) -> Array:
    "The second buffer, with the values or the offsets, from its very start."
    buffer = chunk.buffers()[1]
    dtype = np.dtype(dtype)
    if buffer:
        return np.frombuffer(buffer, dtype, buffer.size // dtype.itemsize)
    return np.zeros(1, dtype)


class ColumnReader:
    "Reads Python values, which every type has. They stay a list."

    def __init__(self, chunks: list[pa.Array]) -> None:
        self.chunks = chunks

    def take(self, chunk: Array, position: Array) -> Any:
        return Column(
            [self.chunks[c][i].as_py() for c, i in zip(chunk.tolist(), position.tolist())],
            as_list=True,
        )

    def runs(self, chunk: Array, start: Array, lengths: Array) -> Any:
        "Runs of entries, end to end."
        return self.take(chunk.repeat(lengths), ranges(start, lengths))

    def rows(self, chunk: Array, start: Array, width: int) -> Any:
        "Runs of one width: stacked, unless the entries are ragged."
        lengths = np.full(len(chunk), width)
        values = self.runs(chunk, start, lengths)
        if isinstance(values, Ragged):
            return Ragged(values, lengths)
        return values.reshape(len(chunk), width, *values.shape[1:])


class Strings(ColumnReader):
    "Text, with or without nulls. Many rows of few chunks are gathered by Arrow, and stay there."

    def take(self, chunk: Array, position: Array) -> Any:
        import pyarrow as pa

        if len(chunk) < _CELLS_PER_TAKE:
            return super().take(chunk, position)
        if len(self.chunks) == 1:
            return Texts(self._taken(0, position))
        if self._joined:
            joined, starts = self._joined
            return Texts(joined.take(starts.take(chunk) + position))
        if len(chunk) < _CELLS_PER_TAKE * np.count_nonzero(np.bincount(chunk)):
            return super().take(chunk, position)
        groups = list(group_by(chunk))
        taken = pa.concat_arrays([self._taken(number, position[picks]) for number, picks in groups])
        places = np.empty(len(chunk), np.intp)
        places[np.concatenate([picks for _, picks in groups])] = np.arange(len(chunk))
        return Texts(taken.take(places))

    @cached_property
    def _joined(self) -> tuple[pa.Array, Array] | None:
        "A copy of a small column in one piece, and where each chunk starts in it."
        import pyarrow as pa

        is_coded = pa.types.is_dictionary(self.chunks[0].type)
        if is_coded or sum(chunk.get_total_buffer_size() for chunk in self.chunks) > _MOST_JOINED:
            return None
        return pa.concat_arrays(self.chunks), np.cumsum([0, *map(len, self.chunks)])

    def _taken(self, number: int, position: Array) -> pa.Array:
        taken = self.chunks[number].take(position)
        return taken.dictionary_decode() if hasattr(taken, "dictionary") else taken


class Numbers(ColumnReader):
    "Values of a fixed width: numbers, and times stored as numbers."

    def __init__(self, chunks: list[pa.Array], dtype: Any, cast: Any = None) -> None:
        self.values = Pieces([_buffer(c, dtype) for c in chunks])
        self.cast = cast
        self.starts = self.values.starts + [c.offset for c in chunks]

    def _typed(self, values: Array) -> Array:
        return values.astype(self.cast) if self.cast else values

    def take(self, chunk: Array, position: Array) -> Array:
        return self._typed(self.values.gather(self.starts.take(chunk) + position))

    def runs(self, chunk: Array, start: Array, lengths: Array) -> Array:
        return self._typed(self.values.runs(self.starts.take(chunk) + start, lengths))

    def rows(self, chunk: Array, start: Array, width: int) -> Array:
        return self._typed(self.values.gather(self.starts.take(chunk) + start, width))


class Bits(ColumnReader):
    "Booleans, which Arrow packs eight to a byte."

    def __init__(self, chunks: list[pa.Array]) -> None:
        self.bytes = Pieces([_buffer(c, np.uint8) for c in chunks])
        self.offsets = np.array([c.offset for c in chunks])

    def take(self, chunk: Array, position: Array) -> Array:
        bit = self.offsets.take(chunk) + position
        flags: Array = (self.bytes.take(chunk, bit >> 3) >> (bit & 7) & 1).astype(bool)
        return flags


class Lists(ColumnReader):
    "Lists found through offsets. They are `Ragged`, unless all have one `width`."

    def __init__(self, offsets: Pieces, items: ColumnReader, width: int | None) -> None:
        self.offsets = offsets
        self.items = items
        self.width = width

    def bounds(self, chunk: Array, position: Array) -> tuple[Array, Array]:
        "Where each list starts, and its length."
        start, end = self.offsets.take(chunk, position + _THIS_AND_NEXT).astype(np.int64)
        return start, end - start

    def take(self, chunk: Array, position: Array) -> Any:
        if self.width is not None:
            return self.items.rows(chunk, self.offsets.take(chunk, position), self.width)
        start, lengths = self.bounds(chunk, position)
        return Ragged(self.items.runs(chunk, start, lengths), lengths)


class FixedLists(ColumnReader):
    "Lists whose length is part of their type."

    def __init__(self, chunks: list[pa.Array], items: ColumnReader) -> None:
        self.offsets = np.array([c.offset for c in chunks])
        self.items = items
        self.width = chunks[0].type.list_size

    def take(self, chunk: Array, position: Array) -> Any:
        return self.items.rows(
            chunk, (self.offsets.take(chunk) + position) * self.width, self.width
        )


class Structs(ColumnReader):
    "A dict, with a reader for each field."

    def __init__(self, fields: dict[str, ColumnReader]) -> None:
        self.fields = fields

    def take(self, chunk: Array, position: Array) -> dict[str, Any]:
        return {name: reader.take(chunk, position) for name, reader in self.fields.items()}


class Coded(ColumnReader):
    "Values that are stored as codes into a dictionary for each chunk."

    def __init__(self, codes: ColumnReader, dictionaries: ColumnReader) -> None:
        self.codes = codes
        self.dictionaries = dictionaries

    def take(self, chunk: Array, position: Array) -> Any:
        return self.dictionaries.take(chunk, self.codes.take(chunk, position).astype(np.int64))


class Converted(ColumnReader):
    "Another reader's values, passed through `fn`."

    def __init__(self, inner: ColumnReader, fn: Callable[[Any], Any]) -> None:
        self.inner = inner
        self.fn = fn

    def take(self, chunk: Array, position: Array) -> Any:
        return self.fn(self.inner.take(chunk, position))


def _within(nullable: frozenset[Path], name: str) -> frozenset[Path]:
    return frozenset(path[1:] for path in nullable if path[:1] == (name,))


def _is_text(kind: pa.DataType) -> bool:
    import pyarrow as pa

    values = kind.value_type if pa.types.is_dictionary(kind) else kind
    return bool(pa.types.is_string(values) or pa.types.is_large_string(values))


def _has_nulls(chunks: list[pa.Array], used: Callable[[], Masks]) -> bool:
    if not any(chunk.null_count for chunk in chunks):
        return False
    return any(
        chunk.null_count
        and (mask is None or chunk.is_null().to_numpy(zero_copy_only=False)[mask].any())
        for chunk, mask in zip(chunks, used())
    )


def _lists(chunks: list[pa.Array], used: Callable[[], Masks], stream: bool) -> ColumnReader:
    import pyarrow as pa

    kind = chunks[0].type
    fixed = pa.types.is_fixed_size_list(kind)

    def offsets(chunk: pa.Array) -> Array:
        if fixed:
            return np.arange(chunk.offset, chunk.offset + len(chunk) + 1) * int(kind.list_size)
        width = np.int64 if pa.types.is_large_list(kind) else np.int32
        if len(chunk):
            return _buffer(chunk, width)[chunk.offset : chunk.offset + len(chunk) + 1]
        return np.zeros(1, width)

    def items_used() -> Masks:
        masks = []
        for chunk, mask in zip(chunks, used()):
            ends = offsets(chunk)
            masks.append(np.zeros(len(chunk.values), bool))
            masks[-1][ends[0] : ends[-1]] = True if mask is None else mask.repeat(np.diff(ends))
        return masks

    items = build_reader([chunk.values for chunk in chunks], items_used, stream)
    if type(items) in (ColumnReader, Strings, Structs):
        return ColumnReader(chunks)
    if fixed:
        return FixedLists(chunks, items)
    widths: set[int] = set()
    for chunk, mask in zip(chunks, () if stream else used()):
        lengths = np.diff(offsets(chunk))[... if mask is None else mask]
        widths.update((int(lengths.min()), int(lengths.max())) if lengths.size else ())
    return Lists(
        Pieces(list(map(offsets, chunks))), items, widths.pop() if len(widths) == 1 else None
    )


def _tensors(chunks: list[pa.Array], used: Callable[[], Masks]) -> ColumnReader:
    "Extension types with a `shape`: Hugging Face's `Array2D`, Arrow's and Ray's tensors."
    kind = chunks[0].type
    shape = getattr(kind, "shape", None)
    inner = build_reader(
        [chunk.storage for chunk in chunks], used, stream=not shape or None in shape
    )
    if not shape or type(inner) in (ColumnReader, Strings, Structs):
        return ColumnReader(chunks)
    if None in shape:
        return inner
    axes = [0, *(axis + 1 for axis in getattr(kind, "permutation", None) or range(len(shape)))]
    return Converted(
        inner,
        lambda values: np.ascontiguousarray(values.reshape(len(values), *shape).transpose(axes)),
    )


def _scalars(chunks: list[pa.Array], kind: pa.DataType, types: Any) -> ColumnReader | None:
    "The reader for numbers, flags or times. `types` is `pyarrow.types`."
    if types.is_floating(kind):
        return Numbers(chunks, f"f{kind.bit_width // 8}")
    if types.is_integer(kind):
        letter = "i" if types.is_signed_integer(kind) else "u"
        return Numbers(chunks, f"{letter}{kind.bit_width // 8}")
    if types.is_boolean(kind):
        return Bits(chunks)
    if types.is_timestamp(kind) and kind.tz is None:
        return Numbers(chunks, np.int64, f"M8[{kind.unit}]")
    if types.is_duration(kind):
        return Numbers(chunks, np.int64, f"m8[{kind.unit}]")
    if types.is_date(kind):
        unit = "D" if types.is_date32(kind) else "ms"
        return Numbers(chunks, f"i{kind.bit_width // 8}", f"M8[{unit}]")
    return None


def _structs(
    chunks: list[pa.Array], used: Callable[[], Masks], stream: bool, nullable: frozenset[Path]
) -> ColumnReader:
    fields = {}
    for i, field in enumerate(chunks[0].type):
        arrays = [chunk.field(i) for chunk in chunks]
        fields[field.name] = build_reader(arrays, used, stream, _within(nullable, field.name))
    return Structs(fields)


def _coded(chunks: list[pa.Array], used: Callable[[], Masks], stream: bool) -> ColumnReader:
    "The reader for a dictionary of numbers."
    if any(chunk.dictionary.null_count for chunk in chunks):
        return build_reader([chunk.dictionary_decode() for chunk in chunks], used, stream)
    return Coded(
        build_reader([chunk.indices for chunk in chunks], used, stream),
        build_reader([chunk.dictionary for chunk in chunks], used, stream),
    )


def build_reader(
    chunks: list[pa.Array],  # The column's arrays; at least one
    used: Callable[[], Masks],  # Called only when needed: masks of nested entries can be large
    stream: bool,  # More rows will follow, so a list of variable length counts as ragged
    nullable: frozenset[Path] = frozenset(),  # Fields with nulls in other rows; () is the column
) -> ColumnReader:
    "The reader for a column."
    import pyarrow as pa

    kind = chunks[0].type
    types = pa.types
    if _is_text(kind):
        return Strings(chunks)
    if () in nullable or _has_nulls(chunks, used):
        return ColumnReader(chunks)
    if isinstance(kind, pa.BaseExtensionType):
        return _tensors(chunks, used)
    if (scalars := _scalars(chunks, kind, types)) is not None:
        return scalars
    if types.is_list(kind) or types.is_large_list(kind) or types.is_fixed_size_list(kind):
        return _lists(chunks, used, stream)
    if types.is_struct(kind) and kind.num_fields:
        return _structs(chunks, used, stream, nullable)
    if types.is_dictionary(kind) and types.is_primitive(kind.value_type):
        return _coded(chunks, used, stream)
    return ColumnReader(chunks)
