"""Settle each packed field's dtype and inner axes once, for all windows, lanes and hosts.

They are those of a sample of the documents that is the same everywhere. A document with nothing in
a field has a say only if no other has anything there.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple, cast
from weakref import WeakValueDictionary

import numpy as np

from jax_dataloader._base.checks import Array
from jax_dataloader._base.failures import Misuse
from jax_dataloader._base.naming import Where
from jax_dataloader._base.runs import group_by
from jax_dataloader._columns.columns import Ragged
from jax_dataloader._columns.dtypes import common_dtype
from jax_dataloader._columns.ragged import select
from jax_dataloader._sources.held import Columns
from jax_dataloader._steps.packing.take_fields import UNKNOWN, name_document, wrong_shape
from jax_dataloader._streams.base import Run, Stream
from jax_dataloader._streams.block import PART, ROW, Block
from jax_dataloader._streams.cursor import Cursor

# In documents: the sample, and how far it goes on in search of a field's first entry.
_SAMPLE = 512
_SEARCH = 10_240  # if empty arrays have shown a type
_LONG_SEARCH = 1_024_000  # if only a refusal is left


class Piece(NamedTuple):
    "One field of those of a block's documents that lie in one part."

    places: Array  # of the documents in the block
    field: Ragged

    @property
    def values(self) -> Array:
        return cast(Array, self.field.values)

    def document(self, entry: int, documents: Block, where: Where) -> str:
        "Names the one that has this entry."
        place = self.places[self.field.lengths.cumsum().searchsorted(entry, "right")]
        return name_document(documents.numbers(where), int(place))


def pieces_of(documents: Block, number: int) -> Iterator[Piece]:
    for part, picks in group_by(documents.table[:, PART]):
        field = cast(Columns, documents.parts[part]).tree[number]
        yield Piece(picks, cast(Ragged, select(field, documents.table[picks, ROW])))


def _check_shape(name: str, piece: Piece, like: Array, documents: Block, where: Where) -> None:
    if piece.values.shape[1:] != like.shape[1:]:
        document = piece.document(0, documents, where)
        raise wrong_shape(name, document, piece.values.shape[1:], like.shape[1:])


def conformed(name: str, piece: Piece, like: Array, documents: Block, where: Where) -> Array:
    "The piece's values in the field's dtype, which must hold them exactly."
    _check_shape(name, piece, like, documents, where)
    given = piece.values
    if given.dtype == like.dtype:
        return given
    with np.errstate(over="ignore", invalid="ignore"):
        values = given.astype(like.dtype)
        changed = (values.astype(given.dtype) != given) | ((values < 0) != (given < 0))
    changed &= (given == given) | (values == values)  # NaN may stay NaN
    if changed.any():
        first = tuple(np.argwhere(changed)[0])
        raise Misuse(
            f"Cannot pack field {name!r}: a {piece.document(first[0], documents, where)} has "
            f"{given[first]}, which the field's dtype, {like.dtype} from earlier documents, can't "
            "hold. Give all documents one dtype first, with "
            f"map(lambda x: np.asarray(x, np.{np.result_type(given, like)}), field={name!r})."
        )
    return values


class Survey:
    "What documents have shown of each field, as an array with no entries."

    def __init__(self, names: list[str], where: Where) -> None:
        self.names = names
        self.where = where
        self.count = 0
        self.filled: dict[str, Array] = {}
        self.empty: dict[str, Array] = {}

    def see(self, documents: Block) -> None:
        self.count += documents.size
        for number, name in enumerate(self.names):
            for piece in pieces_of(documents, number):
                values = piece.values
                if len(values):
                    like = self.filled.get(name, values[:0])
                    _check_shape(name, piece, like, documents, self.where)
                    self.filled[name] = like.astype(common_dtype([like, values], (name,)))
                elif values.dtype != UNKNOWN and values.ndim > np.ndim(self.empty.get(name, 0)):
                    self.empty[name] = values.copy()

    def _is_done(self, period: int | None) -> bool:
        if len(self.filled) == len(self.names):
            return True
        limit = _SEARCH if len(self.empty | self.filled) == len(self.names) else _LONG_SEARCH
        return self.count >= min(limit, period or limit)

    def sample(self, stream: Stream, run: Run) -> None:
        "Sees the start of a reading that depends on no seed, epoch or lane."
        context = replace(
            run.context,
            seed=0,
            epoch=0,
            report_skipped=None,
            firsts={},
            decoded=WeakValueDictionary(),
            cursors=None,
        )
        cursor = Cursor(stream, Run(context, 0, 0), _SAMPLE)
        while not self._is_done(stream.period) and cursor.has_rows():
            self.see(cursor.take(_SAMPLE))

    def types(self) -> dict[str, Array]:
        types = self.empty | self.filled
        if unknown := [name for name in self.names if name not in types]:
            raise Misuse(
                f"Field {unknown[0]!r} is empty in all of {self.count:,} documents, so its shape and "
                "dtype aren't known. Give it both first, as with "
                f"map(lambda x: np.asarray(x, np.float32).reshape(-1, 768), field={unknown[0]!r})."
            )
        return types
