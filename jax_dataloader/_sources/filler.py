"""The filler of packed rows: one row that is all padding.

It is a source, so the steps after the packing are put on top of it as they are on the real rows.
Whatever they rename or compute, they start from a row that has no targets and no segments.
"""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from jax_dataloader._base.checks import Array
from jax_dataloader._base.draws import Visit
from jax_dataloader._base.failures import add_note
from jax_dataloader._sources.base import ColumnSource, Source, Want
from jax_dataloader._sources.traits import PURE

_FIRST_POSITION = 2**62  # so that its draws are no real row's


class _Field(NamedTuple):
    shape: tuple[int, ...]
    dtype: np.dtype[Any]
    value: Any


class Padding(ColumnSource):
    "A stream knows its dtypes only once it has packed some rows, and calls `shape_like` then."

    size = 1
    traits = PURE

    def __init__(self, values: Mapping[str, Any]) -> None:
        self.values = values  # of the fields that aren't padded with 0
        self.fields: dict[str, _Field] = {}

    def shape_like(self, rows: Mapping[str, Array]) -> Padding:
        self.fields = self.fields or {
            name: _Field(array.shape[1:], array.dtype, self.values.get(name, 0))
            for name, array in rows.items()
        }
        return self

    def columns(self, rows: Array, want: Want) -> dict[str, Array]:
        return {
            name: np.full((len(rows), *field.shape), field.value, field.dtype)
            for name, field in self.fields.items()
        }


def read_filler(filler: Source, want: Want, count: int, seed: int = 0, epoch: int = 0) -> Any:
    "So many filler rows."
    visit = Visit(seed, epoch, _FIRST_POSITION + np.arange(count), np.full(count, -1))
    try:
        return filler.reader(want)(np.zeros(count, np.int64), visit)
    except Exception as error:
        add_note(
            error,
            "This is a filler row: all padding, with no targets. The steps after the packing must "
            "accept it, unless the loader has drop_last=True and skips no row.",
        )
        raise
