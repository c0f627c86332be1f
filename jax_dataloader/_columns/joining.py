"""Pick rows from columns, and lay the columns of several datasets end to end.

Datasets that are read together may differ in dtype or raggedness. A join settles each field on one
type. A piece with no rows takes part in that, which is how a batch gets the types of datasets that
it has no row from.
"""

from __future__ import annotations

from collections.abc import Collection, Iterable, Mapping
from itertools import pairwise
from typing import Any

import numpy as np

from jax_dataloader._base.checks import Array
from jax_dataloader._columns.columns import Column, Ragged, Texts, split, unstack
from jax_dataloader._columns.dtypes import common_dtype
from jax_dataloader._columns.ragged import as_ragged, select
from jax_dataloader._columns.tree import Path, children, is_list, leaves, rebuild, snapshot


def take_rows(columns: Any, rows: Array, copy: bool = False) -> Any:
    "Some rows of columns. Arrays are always new, and with `copy` Python values are too."
    if isinstance(columns, np.ndarray | Ragged):
        return select(columns, rows)
    if isinstance(columns, Column):
        values = list(map(columns.values.__getitem__, rows.tolist()))
        numbers = None if columns.rows is None else columns.rows[rows]
        values = [snapshot(value) for value in values] if copy else values
        return Column(values, numbers, columns.as_list, columns.lists)
    fields = children(columns) or {}
    return rebuild(columns, {key: take_rows(field, rows, copy) for key, field in fields.items()})


def cut_rows(columns: object, bounds: list[int]) -> list[Any]:
    "The rows between each two bounds, as views."
    if isinstance(columns, np.ndarray):
        return [columns[a:b] for a, b in pairwise(bounds)]
    if isinstance(columns, Ragged):
        values = cut_rows(columns.values, np.append(0, columns.lengths.cumsum())[bounds].tolist())
        return list(map(Ragged, values, cut_rows(columns.lengths, bounds)))
    if isinstance(columns, Texts):
        return [Texts(columns.array[a:b]) for a, b in pairwise(bounds)]
    if isinstance(columns, Column):
        return [
            Column(columns.values[a:b], None, columns.as_list, columns.lists)
            for a, b in pairwise(bounds)
        ]
    fields = children(columns) or {}
    parts = zip(*(cut_rows(field, bounds) for field in fields.values()))
    return [rebuild(columns, dict(zip(fields, part))) for part in parts]


def keep_fields(columns: object, names: Collection[str]) -> Any:
    "Columns of dicts without the fields that `names` lacks. With no names, all are kept."
    if names and isinstance(columns, Column):
        return columns.holding([keep_fields(value, names) for value in columns.values])
    if names and isinstance(columns, Mapping):
        return {key: field for key, field in columns.items() if key in names}
    return columns


def _count(columns: object) -> int:
    return next((len(leaf) for leaf, _ in leaves(columns)), 0)


def python_values(leaf: object) -> list[Any]:
    if isinstance(leaf, Ragged):
        return [row if is_list(row) else python_values(row) for row in leaf.tolist()]
    if isinstance(leaf, np.ndarray) and leaf.dtype.kind not in "Mm":
        return list(leaf.tolist())
    return unstack(leaf)


def _as_beside_nulls(piece: Any) -> list[Any]:
    "The rows as Python values, such as a table gives for a column that has a null."
    if isinstance(piece, dict) and piece:
        return [dict(zip(piece, row)) for row in zip(*map(_as_beside_nulls, piece.values()))]
    if isinstance(piece, np.ndarray) and piece.dtype.kind in "Mm" and piece.ndim == 1:
        # NumPy gives an int for a time that Python's types can't hold.
        return [kept if type(time) is int else time for time, kept in zip(piece.tolist(), piece)]
    return python_values(piece)


def _has_null_dicts(piece: object) -> bool:
    if not (isinstance(piece, Column) and piece.as_list and len(piece)):
        return False
    return all(value is None or type(value) is dict for value in piece.values)


def _join_as_list(pieces: list[Any]) -> Column:
    return Column([value for piece in pieces for value in _as_beside_nulls(piece)], as_list=True)


def _join_leaves(pieces: list[Any], path: Path) -> Any:
    "One array if the rows have one shape, else `Ragged` if they can be, else Python values."
    arrays = [piece for piece in pieces if isinstance(piece, np.ndarray)]
    if len(arrays) == len(pieces) and len({array.shape[1:] for array in arrays}) == 1:
        return np.concatenate(arrays, dtype=common_dtype(arrays, path))
    if any(isinstance(piece, Column) and piece.as_list for piece in pieces):
        return _join_as_list(pieces)
    ragged = _join_ragged(pieces, path)
    return _join_values(pieces, arrays, path) if ragged is None else ragged


def _join_ragged(pieces: list[Any], path: Path) -> Ragged | None:
    "The pieces as one `Ragged`, if one of them is that and the others hold sequences of numbers."
    if not any(isinstance(piece, Ragged) for piece in pieces):
        return None
    converted = [as_ragged(p, path) for p in pieces if len(p) or not isinstance(p, Column)]
    ragged = [piece for piece in converted if piece is not None]
    if len(ragged) < len(converted):
        return None
    values = _join_leaves([piece.values for piece in ragged], path)
    if isinstance(values, Column):
        values = as_ragged(values, path)
    if values is None:
        return None
    return Ragged(values, np.concatenate([piece.lengths for piece in ragged]))


def _join_values(pieces: list[Any], arrays: list[Array], path: Path) -> Column:
    "The pieces as one Python value for each row. Those that are `arrays` get one dtype."
    if arrays:
        dtype = common_dtype(arrays, path)
        pieces = [p.astype(dtype, copy=False) if isinstance(p, np.ndarray) else p for p in pieces]
    rules = [p.lists for p in pieces if isinstance(p, Column) and p.lists != "structure"]
    values = [value for piece in pieces for value in unstack(piece)]
    return Column(values, lists=rules[0] if rules else "structure")


def join_columns(pieces: list[Any], path: Path = ()) -> Any:
    "The rows of all pieces in turn. The first piece that has rows gives the structure."
    if all(isinstance(piece, Column | np.ndarray | Ragged) for piece in pieces):
        return _join_leaves(pieces, path)
    if any(map(_has_null_dicts, pieces)):
        return _join_as_list(pieces)
    return _join_trees(pieces, path)


def _join_trees(pieces: list[Any], path: Path) -> Any:
    opened = [(piece, *split(piece, path)) for piece in pieces]
    _, template, first = next((each for each in opened if _count(each[0])), opened[0])
    keys = None if first is None else set(first)
    alike = []
    for piece, _, fields in opened:
        if (None if fields is None else set(fields)) == keys:
            alike.append(piece if fields is None else fields)
        elif _count(piece):  # as whole samples, they stack to an error that names the fields
            return _join_leaves([Column(unstack(piece)) for piece in pieces], path)
    if first is None:
        return _join_leaves(alike, path)
    joined = {key: join_columns([fields[key] for fields in alike], (*path, key)) for key in first}
    return rebuild(template, joined)


def distinct_layouts(empties: Iterable[Any]) -> list[Any]:
    "Of columns with no rows, one for each structure and set of types."

    def describe(leaf: Any) -> Any:
        if isinstance(leaf, Ragged):
            return ("ragged", describe(leaf.values))
        return leaf.as_list if isinstance(leaf, Column) else (leaf.dtype, leaf.shape)

    found = {tuple((path, describe(leaf)) for leaf, path in leaves(e)): e for e in empties}
    return list(found.values())
