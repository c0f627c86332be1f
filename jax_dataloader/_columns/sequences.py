"""Columns for padding and packing, in which a field that holds a list is one sequence."""

from __future__ import annotations

from collections.abc import Callable
from itertools import chain
from typing import Any

import numpy as np

from jax_dataloader._columns.columns import Column, Ragged, transpose
from jax_dataloader._columns.ragged import as_ragged, lists_of_arrays
from jax_dataloader._columns.tree import Path, field_name, is_list, is_number_type, leaves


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


def _is_missing(item: object) -> bool:
    return item is None or (isinstance(item, str) and item.lower() == "nan")


def refuse_missing(column: Column, path: Path) -> None:
    if not path or column.as_list:
        return
    for row, items in enumerate(column.values):
        if not (is_list(items) and any(map(is_number_type, set(map(type, items))))):
            continue
        if missing := list(filter(_is_missing, items)):
            raise ValueError(
                f"Cannot pad {field_name(path)}: {column.row(row)} has {missing[0]!r} among its "
                "numbers. Replace it in a map, with a number such as -100 or float('nan'), or drop "
                "the field."
            )


def _are_vectors(entries: list[Any]) -> bool:
    "Whether all are plain tuples or lists of numbers, of one length."
    if not set(map(type, entries)) <= {tuple, list} or len(set(map(len, entries))) != 1:
        return False
    return all(map(is_number_type, set(map(type, chain.from_iterable(entries)))))


def _refuse_missing_tuples(column: Column, path: Path) -> None:
    """Such as a tokenizer's offsets, with `None` outside the context. Any other list that has `None`
    at the same places in all rows may be a structure."""
    if not path or column.as_list or not all(map(is_list, column.values)):
        return
    gaps = [[item is None for item in items] for items in column.values]
    if not any(map(any, gaps)):
        return
    entries = [item for item in chain.from_iterable(column.values) if item is not None]
    if not _are_vectors(entries):
        return
    if str(path[-1]).endswith("offset_mapping") or any(each != gaps[0] for each in gaps):
        row = list(map(any, gaps)).index(True)
        raise ValueError(
            f"Cannot pad {field_name(path)}: {column.row(row)} has None among entries such as "
            f"{entries[0]!r:.60}. Replace it in a map, with one such as "
            f"{type(entries[0])([-1] * len(entries[0]))!r:.60}, or drop the field."
        )


def as_full_sequences(data: object, is_padded: Callable[[Path], bool]) -> Any:
    """`as_sequences`, but refuses a list of numbers with a missing one. Such a list passes for a
    structure, so only a batch with one needs a closer look."""

    def checked(column: Column, path: Path) -> Ragged | None:
        if is_padded(path):
            refuse_missing(column, path)
            _refuse_missing_tuples(column, path)
        return _sequence(column, path)

    try:
        columns = as_sequences(data)
    except ValueError:
        transpose(data, leaf_for=checked)
        raise
    if any(len(path) > 1 and isinstance(path[-1], int) for _, path in leaves(columns)):
        transpose(data, leaf_for=checked)
    return columns
