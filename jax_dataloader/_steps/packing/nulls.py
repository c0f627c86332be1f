"""A column with a null is read as Python values, even after a filter has removed those rows."""

from __future__ import annotations

from typing import Any

import numpy as np

from jax_dataloader._base.checks import Array
from jax_dataloader._columns.columns import Column
from jax_dataloader._sources.arrow import ArrowSource
from jax_dataloader._sources.base import Source, Want


def as_without_nulls(leaf: Any, name: str, source: Source, rows: Array) -> Any:
    "A field that was read from these rows, as it would be if no other row had a null."
    if not (isinstance(leaf, Column) and leaf.as_list):
        return leaf
    stored = source.extract(rows[:1])[0] if source.traits.code is None else None
    if isinstance(stored, ArrowSource) and name in stored.names and name not in stored.decoders:
        import pyarrow as pa

        values = pa.array(leaf.values, stored.table.schema.field(name).type)
        leaf = ArrowSource(pa.table({name: values})).columns(np.arange(len(leaf)), Want("columns"))
        leaf = leaf[name]
    return Column(leaf.values) if isinstance(leaf, Column) else leaf
