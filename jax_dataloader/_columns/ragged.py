"""Make, cut and pad rows of unequal length."""

from __future__ import annotations

from contextlib import suppress
from itertools import chain
from typing import Any, cast

import numpy as np

from jax_dataloader._base.checks import Array
from jax_dataloader._base.runs import ranges
from jax_dataloader._columns.columns import Column, Ragged, holds_numbers, is_numeric
from jax_dataloader._columns.dtypes import common_dtype, exact_array
from jax_dataloader._columns.tree import Path, field_name, is_array, is_list, to_numpy
from jax_dataloader._columns.typed import TypedList


def _stays(value: object) -> bool:
    return type(value) is not TypedList if is_list(value) else np.isscalar(value)


def _from_values(values: list[Any], path: Path, empty: object) -> Array | Ragged:
    "Numbers, arrays or nested lists, as nested `Ragged`."
    values = [v if _stays(v) else to_numpy(v) for v in values]
    nested = {is_list(v) or np.ndim(v) > 0 for v in values}
    if len(nested) > 1:
        raise ValueError(f"Cannot pad {field_name(path)}: its rows have different numbers of axes.")
    if True not in nested:
        return exact_array(values, path) if values else np.empty(0, empty)
    lengths = np.fromiter(map(len, values), np.int64, len(values))
    if (joined := _joined_arrays(values, path)) is not None:
        return Ragged(joined, lengths)
    if _differ_within(values):
        return _from_arrays(values, path)
    items = list(chain.from_iterable(values))
    if items and set(map(type, items)) <= {int, float, bool}:
        return Ragged(exact_array(items, path), lengths)
    return Ragged(_from_values(items, path, empty), lengths)


def _differ_within(values: list[Any]) -> bool:
    filled = all(type(value) is np.ndarray and value.size for value in values)
    return filled and len({value.shape[1:] for value in values}) > 1


def _from_arrays(arrays: list[Array], path: Path) -> Ragged:
    "Arrays that differ on inner axes too, with a level of `Ragged` for each axis up to the last of those."
    if odd := [array for array in arrays if array.ndim != arrays[0].ndim]:
        raise ValueError(
            f"Cannot pad {field_name(path)}: its rows have different numbers of axes, with the "
            f"shapes {arrays[0].shape} and {odd[0].shape}. Give them the same axes in a map."
        )
    shapes = np.array([array.shape for array in arrays])
    levels = 1 + int(np.flatnonzero((shapes != shapes[0]).any(0)).max(initial=0))
    flat = [array.reshape(-1, *array.shape[levels:]) for array in arrays]
    values: Array | Ragged = np.concatenate(flat, dtype=common_dtype(flat, path))
    for axis in reversed(range(levels)):
        values = Ragged(values, shapes[:, axis].repeat(shapes[:, :axis].prod(1)))
    return cast(Ragged, values)


def _joined_arrays(rows: list[Any], path: Path) -> Array | None:
    "The rows end to end, if some are arrays and one call of NumPy can join them all."
    typed = [row for row in rows if not is_list(row) or row]  # an empty list has no dtype
    if all(map(is_list, typed)):
        return None
    typed = [exact_array(v, path) if is_list(v) and not is_list(v[0]) else v for v in typed]
    if any(map(is_list, typed)) or len({row.shape[1:] for row in typed}) != 1:
        return None
    filled = list(filter(len, typed)) or typed
    with suppress(ValueError):  # large integers of both signs are looked at one by one
        return np.concatenate(filled, dtype=common_dtype(filled, path))
    return None


def _from_integers(rows: list[Any]) -> Ragged | None:
    "Lists of Python integers, such as tokens, which `array` converts several times as fast."
    from array import array

    if type(next((row[0] for row in rows if type(row) is list and row), None)) is not int:
        return None
    values = array("q")
    try:
        for row in rows:
            values.fromlist(row)
    except (TypeError, OverflowError):
        return None
    return Ragged(np.frombuffer(values, np.int64), np.fromiter(map(len, rows), np.int64, len(rows)))


def as_ragged(leaf: object, path: Path, empty: object = np.int64) -> Ragged | None:
    "A leaf of columns as `Ragged`, or `None` if its rows are not sequences of numbers."
    if isinstance(leaf, Column):
        if not leaf.as_list and (tokens := _from_integers(leaf.values)) is not None:
            return tokens
        if leaf.as_list or not holds_numbers(leaf, path):
            return None
        leaf = _from_values(leaf.values, path, empty)
    if isinstance(leaf, np.ndarray) and leaf.ndim > 1:
        count, width, *rest = leaf.shape
        return Ragged(leaf.reshape(count * width, *rest), np.full(count, width))
    return leaf if isinstance(leaf, Ragged) else None


def lists_of_arrays(column: Column, path: Path) -> Ragged | None:
    """A field that holds a list of arrays of one rank, as `Ragged`. A whole sample that is such a
    list stands for a tuple, as `[x, y]` does."""
    if not path or column.as_list or not all(map(is_list, column.values)):
        return None
    items = chain.from_iterable(column.values)
    if not is_array(first := next(items, None)) or not is_numeric(rest := [first, *items]):
        return None
    ranks = {np.ndim(cast(Array, item)) for item in rest}
    return cast(Ragged, _from_values(column.values, path, np.int64)) if len(ranks) == 1 else None


def _is_nested_numbers(value: Any) -> bool:
    if is_list(value):
        return all(map(_is_nested_numbers, value))
    return isinstance(value, np.ndarray) and value.dtype.kind in "biuf"


def ragged_again(column: Column, path: Path) -> Ragged | None:
    "Like `as_ragged`, but also for the nested lists of arrays that `Ragged.tolist` gives."
    if (ragged := as_ragged(column, path)) is not None:
        return ragged
    if not column.as_list and _is_nested_numbers(column.values):
        with suppress(ValueError):  # they differ in their numbers of axes
            return cast(Ragged, _from_values(column.values, path, np.int64))
    return None


def regular(ragged: Ragged) -> Array | Ragged:
    "As one array, if all rows have one shape."
    values = regular(ragged.values) if isinstance(ragged.values, Ragged) else ragged.values
    lengths = ragged.lengths
    if isinstance(values, Ragged) or not len(lengths) or (lengths != lengths[0]).any():
        return ragged
    return values.reshape(len(lengths), lengths[0], *values.shape[1:])


def select(values: Array | Ragged, keep: Array) -> Array | Ragged:
    "The rows that `keep` numbers, as a copy."
    if not isinstance(values, Ragged):
        return values.take(keep, 0)
    starts = (values.lengths.cumsum() - values.lengths)[keep]
    lengths = values.lengths[keep]
    return Ragged(select(values.values, ranges(starts, lengths)), lengths)


def truncate(ragged: Ragged, limit: int | None, keep_end: bool = False) -> Ragged:
    "Each row's first `limit` entries, or its last."
    lengths = ragged.lengths
    if limit is None or lengths.max(initial=0) <= limit:
        return ragged
    kept = np.minimum(lengths, limit)
    starts = lengths.cumsum() - (kept if keep_end else lengths)
    return Ragged(select(ragged.values, ranges(starts, kept)), kept)


def pad(ragged: Ragged, value: Any, width: int | None = None, left: bool = False) -> Array:
    "A rectangle in which each row's values are followed, or preceded, by `value`."
    values = ragged.values
    lengths = ragged.lengths
    if isinstance(values, Ragged):
        values = pad(values, value, None, left)
    width = int(lengths.max(initial=0)) if width is None else width
    # Runs of real and of padded cells take turns. NumPy copies through such a mask run by run.
    real = np.zeros(2 * len(lengths), bool)
    runs = np.empty(2 * len(lengths), np.int64)
    real[left::2] = True
    runs[left::2] = lengths
    runs[1 - left :: 2] = width - lengths
    out = np.full((len(lengths) * width, *values.shape[1:]), value, values.dtype)
    out[real.repeat(runs)] = values
    return out.reshape(len(lengths), width, *values.shape[1:])
