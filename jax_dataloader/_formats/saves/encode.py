"""From a batch's columns to a record batch, in the workers."""

from __future__ import annotations

import json
import zlib
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import TYPE_CHECKING, Any, NamedTuple, cast

import numpy as np

from jax_dataloader._base.checks import Array
from jax_dataloader._columns.columns import STRUCTURE_ADVICE, Column, Ragged, holds_numbers, split
from jax_dataloader._columns.dtypes import common_dtype, exact_array
from jax_dataloader._columns.ragged import as_ragged, lists_of_arrays
from jax_dataloader._columns.tree import (
    Path,
    dotted,
    field_name,
    is_array,
    is_array_like,
    is_list,
    is_number_type,
    rebuild,
    to_numpy,
)
from jax_dataloader._formats.saves.layout import ONE_STRUCTURE, Field, Layout, stored_dtype
from jax_dataloader._formats.saves.values import python_column
from jax_dataloader.collate import Collate

if TYPE_CHECKING:
    import pyarrow as pa


_PYTHONS = (np.int64, np.float64, np.bool_)  # the dtypes in which Python's numbers stack
_GAPS_AS_NULLS = (
    "For a DataFrame, save pyarrow.Table.from_pandas(frame, preserve_index=False), whose gaps come "
    "back as None."
)


class _LosesArrays(Exception):
    "A field has NumPy's values where only Python's can be stored."


class Encoded(NamedTuple):
    batch: pa.RecordBatch
    layout: Layout

    def checksum(self) -> int:
        layout = json.dumps(self.layout.to_json()).encode()
        return zlib.crc32(self.batch.serialize(), zlib.crc32(layout))


def _numbers(values: Array) -> pa.Array:
    import pyarrow as pa

    flat = np.ascontiguousarray(values, values.dtype.newbyteorder("=")).ravel()
    if (array := pa.array(flat.view(stored_dtype(flat.dtype)))).null_count:
        raise ValueError("Arrow has no NaT")
    return array


def _lists(items: pa.Array, lengths: Array) -> pa.Array:
    import pyarrow as pa

    return pa.LargeListArray.from_arrays(np.append(0, lengths.cumsum()), items)


def _dtype(values: Array) -> str:
    return str(values.dtype.newbyteorder("="))


def _flat(values: Array, shapes: Array) -> tuple[list[pa.Array], Field]:
    "Rows of these shapes, whose values lie end to end."
    rank = shapes.shape[1]
    varies = bool((shapes != shapes[0]).any())
    field = Field(_dtype(values), rank, rank > 1, None if varies else shapes[0].tolist(), varies)
    arrays = [_lists(_numbers(values), shapes.prod(1)) if rank else _numbers(values)]
    if rank > 1:
        arrays.append(_lists(_numbers(shapes), np.full(len(shapes), rank)))
    return arrays, field


def _nested(ragged: Ragged, typed: bool) -> tuple[list[pa.Array], Field]:
    "Lists of lists. Unless they are `typed`, lists that are all empty say nothing of their numbers."
    import pyarrow as pa

    levels = list[Array]()
    values = cast(Any, ragged)
    while (inner := as_ragged(values, ())) is not None:
        levels = [*levels, inner.lengths]
        values = inner.values
    known = bool(typed or len(values))
    array = _numbers(values) if known else pa.nulls(0)
    for lengths in reversed(levels):
        array = _lists(array, lengths)
    varies = any((lengths != lengths[:1]).any() for lengths in levels)
    shape = None if varies else [int(lengths.max(initial=0)) for lengths in levels]
    return [array], Field(
        _dtype(values) if known else None, len(levels) if known else None, False, shape, varies
    )


def _numpy_within(value: object) -> Iterator[Any]:
    "The NumPy values in a list or dict that wouldn't come back as they are from Python's."
    if not isinstance(value, list | dict):
        return
    for item in value.values() if isinstance(value, dict) else value:
        if not isinstance(item, np.ndarray | np.generic):
            yield from _numpy_within(item)
        elif item.dtype.kind not in "OSUT" and (item.ndim or item.dtype not in _PYTHONS):
            yield item


def _python(values: list[Any], path: Path) -> tuple[list[pa.Array], Field]:
    "Values that aren't numbers. Lists of vectors of one dtype are lists of lists of that."
    kinds = {(item.dtype, item.ndim) for value in values for item in _numpy_within(value)}
    if not kinds:
        return [python_column(values)], Field(python=True)
    are_vectors = [ndim for _, ndim in kinds] == [1]
    if are_vectors and (ragged := lists_of_arrays(Column(values), path)) is not None:
        return _nested(ragged, True)
    raise _LosesArrays


def _with_nulls(leaf: Column, path: Path) -> tuple[list[pa.Array], Field]:
    import pyarrow as pa

    values = [value for value in leaf.values if value is not None]
    arrays, field = _leaf(Column(values), path) if values else ([pa.nulls(0)], Field())
    absent = np.array([value is None for value in leaf.values])
    picks = pa.array((~absent).cumsum() - 1, mask=absent)
    firsts = [value[0] if is_list(value) and value else value for value in values]
    typed = any(map(is_array_like, values)) or any(map(is_array, firsts))
    field = replace(field, nulls=True, arrays=typed)
    return [array.take(picks) for array in arrays], field


def _numeric(values: list[Any], path: Path) -> tuple[list[pa.Array], Field]:
    if all(is_number_type(type(value)) for value in values):
        return _leaf(exact_array(values, path), path)
    rows = [exact_array(value, path) if is_list(value) else to_numpy(value) for value in values]
    if len({row.ndim for row in rows}) > 1:
        raise ValueError("its rows have different numbers of axes")
    filled = [row for row in rows if row.size] or rows
    joined = np.concatenate([row.ravel() for row in filled], dtype=common_dtype(filled, path))
    return _flat(joined, np.array([row.shape for row in rows], np.int64))


def _leaf(leaf: object, path: Path) -> tuple[list[pa.Array], Field]:
    "A leaf's column, with that of its shapes if it has one."
    if isinstance(leaf, Ragged):
        if isinstance(leaf.values, Ragged):
            return _nested(leaf, True)
        rest = np.tile(np.array(leaf.values.shape[1:], np.int64), (len(leaf), 1))
        return _flat(leaf.values, np.column_stack([leaf.lengths, rest]))
    if not isinstance(leaf, Column):
        stacked = to_numpy(leaf)
        return _flat(stacked, np.tile(np.array(stacked.shape[1:], np.int64), (len(stacked), 1)))
    values = list(leaf.values)
    if any(value is None for value in values):
        return _with_nulls(leaf, path)
    if all(map(is_list, values)) and (ragged := as_ragged(Column(values), path)) is not None:
        return _nested(ragged, False)
    if not holds_numbers(leaf, ()):
        return _python(values, path)
    arrays, field = _numeric(values, path)
    return arrays, replace(field, arrays=any(map(is_array_like, values)))


def _check_structure(template: object, parts: Mapping[Any, Any], path: Path) -> None:
    if not (isinstance(template, Mapping) or type(template) in (tuple, list)):
        raise TypeError(
            f"Cannot save {field_name(path)}: a {type(template).__name__} couldn't be "
            "rebuilt from a file. Map it to a dict or a tuple first."
        )
    if not all(isinstance(key, str | int) for key in parts):
        raise TypeError(
            f"Cannot save {field_name(path)}: its keys must be strings or integers. Convert them "
            "in a map."
        )


def _split(node: object, path: Path) -> tuple[Any, Mapping[Any, Any] | None]:
    "`split`, with advice that suits a save."
    try:
        return split(node, path)
    except ValueError as error:
        message = str(error).replace("Cannot stack", "Cannot save", 1)
        error.args = (message.replace(STRUCTURE_ADVICE, ONE_STRUCTURE),)
        raise


def _advice(leaf: object) -> str:
    "How to make a leaf fit that Arrow has refused."
    values = leaf.values if isinstance(leaf, Column) else [leaf]
    times = [v for v in values if isinstance(v, np.ndarray | np.generic) and v.dtype.kind in "Mm"]
    if any(np.isnat(time).any() for time in times):
        return f"{_GAPS_AS_NULLS} Or map the field to its numbers, with astype('int64')."
    if times:
        return f"Map it to a unit that Arrow has, as with astype('{times[0].dtype.kind}8[s]')."
    has_nan = any(isinstance(value, float) and np.isnan(value) for value in values)
    if has_nan and any(isinstance(value, str) for value in values):
        return f"{_GAPS_AS_NULLS} Or map each NaN to None."
    return "Map it to numbers, arrays, text or bytes first."


def _leaf_or_advice(node: object, path: Path) -> tuple[list[pa.Array], Field]:
    try:
        return _leaf(node, path)
    except _LosesArrays:
        raise TypeError(
            f"Cannot save {field_name(path)}: NumPy values in a list, or in a dict that may be "
            "None, would come back as Python's, without their dtypes. In a map, make arrays that "
            "are fields, as {'box': np.stack(boxes)} or with np.concatenate, or call .tolist() on each."
        ) from None
    except (ValueError, TypeError, OverflowError, NotImplementedError) as error:
        cause = str(error).rstrip(".")
        raise TypeError(f"Cannot save {field_name(path)}: {cause}. {_advice(node)}") from error


def _encode(
    node: object, path: Path, columns: dict[str, pa.Array], fields: dict[str, Field]
) -> Any:
    "Add each leaf to `columns` and `fields`, and give the structure."
    listed = path and isinstance(node, Column) and any(map(is_list, node.values))
    template, parts = (node, None) if listed else _split(node, path)
    if type(template) is list and all(isinstance(item, str | bytes) for item in template):
        parts = None
    if parts is not None:
        _check_structure(template, parts, path)
        names = {key: _encode(part, (*path, key), columns, fields) for key, part in parts.items()}
        return names if isinstance(template, Mapping) else rebuild(template, names)
    name = dotted(path) or "value"
    arrays, fields[name] = _leaf_or_advice(node, path)
    for column, array in zip((name, f"{name}.shape"), arrays):
        if columns.setdefault(column, array) is not array:
            raise ValueError(f"Cannot save two fields as the column {column!r}. Rename one.")
    return name


class Encode(Collate):
    def apply(self, data: Any) -> Encoded:
        import pyarrow as pa

        columns: dict[str, pa.Array] = {}
        fields: dict[str, Field] = {}

        structure = _encode(data, (), columns, fields)
        if not columns:
            raise TypeError("Cannot save rows that hold no values. Give them a field.")
        return Encoded(pa.record_batch(columns), Layout(structure, fields))
