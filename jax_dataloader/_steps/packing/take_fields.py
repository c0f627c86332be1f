"""Take the fields that `pack_fields` joins from each document, and name one that is at fault."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from contextlib import suppress
from typing import Any, cast

import numpy as np

from jax_dataloader._base.checks import Array
from jax_dataloader._base.draws import Visit
from jax_dataloader._base.failures import Misuse
from jax_dataloader._base.naming import Rows, name_rows
from jax_dataloader._columns.columns import Column, Ragged, split, unstack
from jax_dataloader._columns.joining import take_rows
from jax_dataloader._columns.ragged import as_ragged, regular, select, truncate
from jax_dataloader._columns.sequences import as_sequences
from jax_dataloader._columns.shapes import axis_lengths
from jax_dataloader._columns.tree import Path, dotted
from jax_dataloader._sources.base import Source, Want
from jax_dataloader._sources.held import Columns
from jax_dataloader._steps.filter import BlockWork, Kept
from jax_dataloader._steps.packing.nulls import as_without_nulls

UNKNOWN = np.dtype("V1")  # the dtype of empty lists, which show neither a dtype nor a shape


def name_document(rows: Rows | None, place: int) -> str:
    numbers = None if rows is None else rows[place : place + 1]
    return f"document ({name_rows(numbers, unnumbered='of a stream')})"


def wrong_shape(name: str, document: str, found: object, usual: object) -> Misuse:
    return Misuse(
        f"Cannot pack field {name!r}: after the first axis, a {document} has the shape {found}, but "
        f"others have {usual}. Only the first axis may vary. Reshape or pad the others in a map."
    )


def _sequences(leaf: Any, name: str) -> Ragged | None:
    "`None` unless every row is an array of numbers, and only the first axis varies."
    try:
        field = as_ragged(as_sequences({name: leaf})[name], (name,), UNKNOWN)
    except ValueError:
        return None
    if field is None or not isinstance(field.values, Ragged):
        return field
    values = regular(field.values) if len(field.values) else np.empty(0, UNKNOWN)
    return None if isinstance(values, Ragged) else Ragged(values, field.lengths)


def _checked(leaf: Any, name: str, rows: Rows | None) -> Ragged:
    "The field, or an error for the first document that is to blame."
    if (field := _sequences(leaf, name)) is not None:
        return field
    usual = None
    for place in range(len(leaf) if isinstance(leaf, Column | Ragged) else 1):
        one = take_rows(leaf, np.array([place]))
        if (field := _sequences(one, name)) is None:
            raise Misuse(
                f"Cannot pack field {name!r}: a {name_document(rows, place)} has "
                f"{unstack(one)[0]!r:.60}, which is no array of numbers with an axis to join along. "
                "Give a single number as [value], and a field that is absent as an empty array, or "
                "filter the document out."
            )
        shape = tuple(int(lengths.max(initial=0)) for lengths in axis_lengths(field))
        if shape[0] and usual not in (None, shape[1:]):
            raise wrong_shape(name, name_document(rows, place), shape[1:], usual)
        usual = shape[1:] if shape[0] else usual
    raise Misuse(f"Cannot pack field {name!r}: its rows have no one dtype and number of axes.")


class TakeFields(BlockWork):
    "Gives the fields of each document that isn't empty in all of them, in the order of their names."

    def __init__(self, lengths: Mapping[str, int], truncate: bool) -> None:
        self.lengths = dict(sorted(lengths.items()))
        self.truncate = truncate

    def _fields(self, node: Any, path: Path = ()) -> Iterator[tuple[str, Any]]:
        "A field that has a length is never taken apart."
        fields = None if dotted(path) in self.lengths else split(node, path)[1]
        if fields is None:
            yield dotted(path), node
        for key, field in (fields or {}).items():
            yield from self._fields(field, (*path, key))

    def _check_names(self, found: list[str], document: str) -> None:
        if missing := [name for name in self.lengths if name not in found]:
            raise Misuse(
                f"A {document} has no field {missing[0]!r}. Its fields are {found}. Give a field "
                "that is absent as an empty array, or filter the document out."
            )
        if others := [name for name in found if name not in self.lengths]:
            names = ", ".join(map(repr, self.lengths))
            raise Misuse(
                f"A {document} also has the fields {others}, which pack_fields has no length "
                f"for. Give them one, or drop them first with select_columns({names})."
            )

    def _named(self, columns: object, count: int, rows: Rows | None) -> dict[str, Any]:
        with suppress(ValueError):  # the documents differ in their fields
            if (found := dict(self._fields(columns))).keys() == self.lengths.keys():
                return found
        for place in range(count):
            one = dict(self._fields(take_rows(columns, np.array([place]))))
            self._check_names(list(one), name_document(rows, place))
        return dict(self._fields(columns))

    def process(self, source: Source, rows: Array, visit: Visit, skipped: dict[int, str]) -> Kept:
        columns, read = self.read(source, Want("columns"), rows, visit, skipped)
        if not len(read):
            return Kept(read)
        named = visit.select(read).rows
        found = self._named(columns, len(read), named)
        fields = [
            _checked(as_without_nulls(found[name], name, source, rows), name, named)
            for name in self.lengths
        ]
        if self.truncate:
            fields = list(map(truncate, fields, self.lengths.values()))
        usable = np.any([field.lengths for field in fields], 0)
        for (name, length), field in zip(self.lengths.items(), fields):
            for place in np.flatnonzero(field.lengths > length).tolist():
                error = ValueError(
                    f"A {name_document(named, place)} has {field.lengths[place]} entries in field "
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
