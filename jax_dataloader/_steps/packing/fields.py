"""Pack several fields at once, each along its first axis, and shift nothing.

With `{"source": 4, "target": 3}`, a document of two tokens and one, and another of one and two:

    source               a a b .      target               a b b
    source_segment_ids   1 1 2 0      target_segment_ids   1 2 2
    source_positions     0 1 0 0      target_positions     0 0 1
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple, cast

import numpy as np

from jax_dataloader._base.checks import Array
from jax_dataloader._base.draws import Visit
from jax_dataloader._base.failures import Misuse
from jax_dataloader._base.naming import Rows, Where, name_rows
from jax_dataloader._base.runs import group_by, ranges
from jax_dataloader._columns.columns import Ragged, unstack
from jax_dataloader._columns.dtypes import check_fits, common_dtype
from jax_dataloader._columns.joining import take_rows
from jax_dataloader._columns.ragged import as_ragged, regular, select, truncate
from jax_dataloader._columns.sequences import as_sequences
from jax_dataloader._columns.shapes import axis_lengths
from jax_dataloader._columns.tree import dotted, leaves
from jax_dataloader._sources.base import Source, Want
from jax_dataloader._sources.held import Columns
from jax_dataloader._steps.filter import BlockWork, Kept
from jax_dataloader._steps.packing.placing import Placement
from jax_dataloader._steps.packing.windows import Packer
from jax_dataloader._streams.base import Run
from jax_dataloader._streams.block import PART, ROW, Block


def _document(rows: Rows | None, place: int) -> str:
    numbers = None if rows is None else rows[place : place + 1]
    return f"document ({name_rows(numbers, unnumbered='of a stream')})"


def _wrong_shape(name: str, document: str, found: object, usual: object) -> Misuse:
    return Misuse(
        f"Cannot pack field {name!r}: after the first axis, a {document} has the shape {found}, but "
        f"others have {usual}. Only the first axis may vary. Reshape or pad the others in a map."
    )


def _sequences(leaf: Any, name: str) -> Ragged | None:
    "`None` unless every row is an array of numbers, and only the first axis varies."
    try:
        field = as_ragged(leaf, (name,))
    except ValueError:
        return None
    if field is None or not isinstance(field.values, Ragged):
        return field
    values = regular(field.values) if len(field.values) else np.empty(0, np.int64)
    return None if isinstance(values, Ragged) else Ragged(values, field.lengths)


def _refusal(leaf: Any, name: str, rows: Rows | None) -> Exception:
    "The error for the first document that is to blame."
    usual = None
    for place in range(len(leaf)):
        one = take_rows(leaf, np.array([place]))
        if (field := _sequences(one, name)) is None:
            return Misuse(
                f"Cannot pack field {name!r}: a {_document(rows, place)} has "
                f"{unstack(one)[0]!r:.60}, which is no array of numbers with an axis to join along. "
                "Give a single number as [value], and a field that is absent as an empty array."
            )
        shape = tuple(int(lengths.max(initial=0)) for lengths in axis_lengths(field))
        if shape[0] and usual not in (None, shape[1:]):
            return _wrong_shape(name, _document(rows, place), shape[1:], usual)
        usual = shape[1:] if shape[0] else usual
    return Misuse(f"Cannot pack field {name!r}: its rows have no one dtype and number of axes.")


class TakeFields(BlockWork):
    "Gives the fields of each document that isn't empty in all of them."

    def __init__(self, lengths: Mapping[str, int], truncate: bool) -> None:
        self.lengths = lengths
        self.truncate = truncate

    def _fields(self, columns: object, rows: Rows | None) -> Iterator[Ragged]:
        found = {dotted(path): leaf for leaf, path in leaves(as_sequences(columns))}
        if missing := [name for name in self.lengths if name not in found]:
            raise Misuse(
                f"A {_document(rows, 0)} has no field {missing[0]!r}. Its fields are {list(found)}."
            )
        if others := [name for name in found if name not in self.lengths]:
            names = ", ".join(map(repr, self.lengths))
            raise Misuse(
                f"The documents also have the fields {others}, which pack_fields has no length "
                f"for. Give them one, or drop them first with select_columns({names})."
            )
        for name in self.lengths:
            if (field := _sequences(found[name], name)) is None:
                raise _refusal(found[name], name, rows)
            yield field

    def process(self, source: Source, rows: Array, visit: Visit, skipped: dict[int, str]) -> Kept:
        columns, read = self.read(source, Want("columns"), rows, visit, skipped)
        if not len(read):
            return Kept(read)
        named = visit.select(read).rows
        fields = list(self._fields(columns, named))
        if self.truncate:
            fields = list(map(truncate, fields, self.lengths.values()))
        usable = np.any([field.lengths for field in fields], 0)
        for (name, length), field in zip(self.lengths.items(), fields):
            for place in np.flatnonzero(field.lengths > length).tolist():
                error = ValueError(
                    f"A {_document(named, place)} has {field.lengths[place]} entries in field "
                    f"{name!r}, but its length is {length}. Raise that, filter the document out, or "
                    "pass truncate=True."
                )
                if not self.skip:
                    raise error
                skipped[int(read[place])] = repr(error)
                usable[place] = False
        kept = np.flatnonzero(usable)
        if len(kept) < len(read):
            fields = [cast(Ragged, select(field, kept)) for field in fields]
        return Kept(read[kept], Columns(tuple(fields), len(kept)))


class _Piece(NamedTuple):
    "One field of those of a window's documents that lie in one part."

    places: Array  # of the documents in the window
    field: Ragged

    @property
    def values(self) -> Array:
        return cast(Array, self.field.values)

    @property
    def has_type(self) -> bool:
        "Empty lists show neither a dtype nor a shape."
        return bool(len(self.values)) or self.values.ndim > 1 or self.values.dtype != np.int64


def _pieces(documents: Block, number: int) -> Iterator[_Piece]:
    for part, picks in group_by(documents.table[:, PART]):
        field = cast(Columns, documents.parts[part]).tree[number]
        yield _Piece(picks, cast(Ragged, select(field, documents.table[picks, ROW])))


class FieldPacker(Packer):
    def __init__(
        self,
        lengths: Mapping[str, int],
        padding: Mapping[str, Any],
        max_segments: int | None,
        where: Where,
    ) -> None:
        self.names = list(lengths)
        self.lengths = tuple(lengths.values())
        self.padding = padding
        self.max_segments = max_segments
        self.where = where
        self.types: dict[str, Array] = {}  # each field as it first was, with no entries

    def describe(self) -> str:
        return f"fields {self.names}"

    def _type(self, name: str, pieces: list[_Piece], documents: Block) -> Array:
        "An array with the field's dtype and inner axes."
        filled = [piece for piece in pieces if len(piece.values)]
        typed = filled or [piece for piece in pieces if piece.has_type]
        if typed:
            self.types.setdefault(name, typed[0].values[:0].copy())
        if name not in self.types:
            raise Misuse(
                f"Field {name!r} is empty in all of {documents.size:,} documents, so its shape and "
                "dtype aren't known. Where a document has nothing, give it an array with all its "
                "axes, such as np.zeros((0, 768), np.float32)."
            )
        usual = self.types[name]
        for piece in filled:
            if piece.values.shape[1:] != usual.shape[1:]:
                place = int(piece.places[piece.field.lengths.argmax()])
                document = _document(documents.numbers(self.where), place)
                raise _wrong_shape(name, document, piece.values.shape[1:], usual.shape[1:])
        return usual.astype(common_dtype([usual, *(piece.values for piece in filled)], (name,)))

    def _field(self, number: int, documents: Block, placed: Placement) -> dict[str, Array]:
        name = self.names[number]
        width = self.lengths[number]
        pieces = list(_pieces(documents, number))
        like = self._type(name, pieces, documents)
        check_fits(self.padding[name], like.dtype, (name,))
        lengths = np.zeros(documents.size, np.int64)
        for piece in pieces:
            lengths[piece.places] = piece.field.lengths

        counts = placed.counts
        sizes = lengths[placed.documents]
        before = sizes.cumsum() - sizes
        row_starts = np.arange(len(counts)) * width - before[counts.cumsum() - counts]
        starts = np.empty_like(lengths)  # of each document, in the rows laid end to end
        starts[placed.documents] = before + row_starts.repeat(counts)
        values = np.full((len(counts) * width, *like.shape[1:]), self.padding[name], like.dtype)
        for piece in pieces:
            if len(piece.values):
                values[ranges(starts[piece.places], piece.field.lengths)] = piece.values

        cells = ranges(starts[placed.documents], sizes)
        segments, positions = np.zeros((2, len(values)), np.int32)
        segments[cells] = ranges(np.ones_like(counts), counts).repeat(sizes)
        positions[cells] = ranges(np.zeros_like(sizes), sizes)
        flat = {name: values, f"{name}_segment_ids": segments, f"{name}_positions": positions}
        return {key: a.reshape(len(counts), width, *a.shape[1:]) for key, a in flat.items()}

    def rows(self, documents: Block, placed: Placement, run: Run) -> dict[str, Array]:
        rows = {}
        for number in range(len(self.names)):
            rows.update(self._field(number, documents, placed))
        return rows
