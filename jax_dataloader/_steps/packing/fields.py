"""Pack several fields at once, each along its first axis, and shift nothing.

With `{"source": 4, "target": 3}`, a document of two tokens and one, and another of one and two:

    source               a a b .      target               a b b
    source_segment_ids   1 1 2 0      target_segment_ids   1 2 2
    source_positions     0 1 0 0      target_positions     0 0 1
"""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np

from jax_dataloader._base.checks import Array
from jax_dataloader._base.naming import Where
from jax_dataloader._base.runs import ranges
from jax_dataloader._columns.dtypes import check_fits, named_dtype
from jax_dataloader._steps.packing.field_types import Survey, conformed, pieces_of
from jax_dataloader._steps.packing.placing import Placement
from jax_dataloader._steps.packing.windows import Packer, SavedTypes
from jax_dataloader._streams.base import Run, Stream
from jax_dataloader._streams.block import Block


class FieldPacker(Packer):
    def __init__(
        self,
        lengths: Mapping[str, int],
        padding: Mapping[str, Any],
        max_segments: int | None,
        where: Where,
        can_sample: bool,  # Not a user's iterable, which a second reading might use up or change
    ) -> None:
        self.given = list(lengths)
        self.names = sorted(lengths)  # so that the dict's order decides no row
        self.lengths = tuple(lengths[name] for name in self.names)
        self.padding = padding
        self.max_segments = max_segments
        self.where = where
        self.can_sample = can_sample
        self.types: dict[str, Array] = {}  # for each field, an array with no entries

    def describe(self) -> str:
        return f"fields {self.names}"

    def prepare(self, documents: Stream, run: Run, saved: SavedTypes | None) -> None:
        if saved:
            self.types = {
                name: np.empty((0, *shape), named_dtype(dtype))
                for name, (dtype, *shape) in saved.items()
            }
        elif not self.types and self.can_sample:
            survey = Survey(self.names, self.where)
            survey.sample(documents, run)
            self.types = survey.types() if survey.count else {}

    def saved_types(self) -> SavedTypes:
        return {name: [like.dtype.name, *like.shape[1:]] for name, like in self.types.items()}

    def _field(self, number: int, documents: Block, placed: Placement) -> dict[str, Array]:
        name = self.names[number]
        width = self.lengths[number]
        pieces = list(pieces_of(documents, number))
        like = self.types[name]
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
                entries = conformed(name, piece, like, documents, self.where)
                values[ranges(starts[piece.places], piece.field.lengths)] = entries

        cells = ranges(starts[placed.documents], sizes)
        segments, positions = np.zeros((2, len(values)), np.int32)
        segments[cells] = ranges(np.ones_like(counts), counts).repeat(sizes)
        positions[cells] = ranges(np.zeros_like(sizes), sizes)
        flat = {name: values, f"{name}_segment_ids": segments, f"{name}_positions": positions}
        return {key: a.reshape(len(counts), width, *a.shape[1:]) for key, a in flat.items()}

    def rows(self, documents: Block, placed: Placement, run: Run) -> dict[str, Array]:
        if not self.types:  # a user's iterable shows them in its first window
            survey = Survey(self.names, self.where)
            survey.see(documents)
            self.types = survey.types()
        rows = {}
        for name in self.given:
            rows.update(self._field(self.names.index(name), documents, placed))
        return rows
