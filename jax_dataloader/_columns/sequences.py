"""Columns for padding and packing, in which a field that holds a list is one sequence."""

from __future__ import annotations

from itertools import chain
from typing import Any

import numpy as np

from jax_dataloader._columns.columns import Column, Ragged, transpose
from jax_dataloader._columns.ragged import as_ragged, lists_of_arrays
from jax_dataloader._columns.tree import Path, is_list, is_number_type


def _lists_of_tuples(column: Column, path: Path) -> Ragged | None:
    "A field with a plain tuple of numbers for each entry, such as a tokenizer's offsets."
    if not path or column.as_list or not all(map(is_list, column.values)):
        return None
    items = chain.from_iterable(column.values)
    if type(first := next(items, None)) is not tuple:
        return None
    tuples = [first, *items]
    if set(map(type, tuples)) != {tuple} or len(set(map(len, tuples))) != 1:
        return None
    if not all(map(is_number_type, set(map(type, chain.from_iterable(tuples))))):
        return None
    lengths = np.fromiter(map(len, column.values), np.int64)
    entries = as_ragged(Column(list(map(list, tuples))), path)
    return None if entries is None else Ragged(entries, lengths)


def _sequence(column: Column, path: Path) -> Ragged | None:
    found = lists_of_arrays(column, path)
    return _lists_of_tuples(column, path) if found is None else found


def as_sequences(columns: object) -> Any:
    return transpose(columns, leaf_for=_sequence)
