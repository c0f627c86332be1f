"""Values that stay Python's, such as text and chats, as a column.

Arrow gives all dicts in a column the same keys, in one order. Where that would change them, as in a
chat of which only some turns have `tool_calls`, each value is stored as JSON.
"""

from __future__ import annotations

import json
from collections.abc import Callable
from contextlib import suppress
from typing import TYPE_CHECKING, Any

import numpy as np

from jax_dataloader._base.checks import Array
from jax_dataloader._columns.columns import Column
from jax_dataloader._columns.tree import is_list
from jax_dataloader._sources.buffers import ColumnReader

if TYPE_CHECKING:
    import pyarrow as pa

_UNFIT = (ValueError, TypeError, OverflowError, NotImplementedError)


def _same_keys(given: dict[Any, Any], kept: object, in_order: bool) -> bool:
    if not isinstance(kept, dict):
        return False
    return list(given) == list(kept) if in_order else given.keys() == kept.keys()


def _same(given: object, kept: Any, exactly: bool) -> bool:
    "With `exactly`, keys must keep their order too, and whole numbers their type."
    if isinstance(given, dict):
        alike = _same_keys(given, kept, exactly)
        return alike and all(_same(value, kept[key], exactly) for key, value in given.items())
    if isinstance(given, list | np.ndarray):
        alike = is_list(kept) and len(given) == len(kept)
        return alike and all(_same(a, b, exactly) for a, b in zip(given, kept))
    if exactly and type(given) in (int, bool) and type(kept) is not type(given):
        return False
    return bool(given == kept) or (given != given and kept != kept)


def is_json(kind: pa.DataType) -> bool:
    return getattr(kind, "extension_name", None) == "arrow.json"


def _as_json(values: list[Any]) -> pa.Array | None:
    "`None` unless they are lists or dicts that JSON gives back as they are."
    import pyarrow as pa

    if not all(isinstance(value, list | dict | None) for value in values):
        return None
    with suppress(*_UNFIT):
        texts = [
            None if value is None else json.dumps(value, ensure_ascii=False) for value in values
        ]
        if _same(values, [text and json.loads(text) for text in texts], exactly=True):
            return pa.array(texts, pa.json_(pa.large_string()))
    return None


def _has_tuple(value: object) -> bool:
    if isinstance(value, list | dict):
        return any(map(_has_tuple, value.values() if isinstance(value, dict) else value))
    return type(value) is tuple


def _refuse_tuples(values: list[Any]) -> None:
    if any(_has_tuple(value) for value in values if isinstance(value, list)):
        raise ValueError(
            "the tuples in its lists would come back as lists. Make them lists, as "
            "[list(pair) for pair in pairs] does"
        )


def _stored(values: list[Any], arrow_type: Callable[[], pa.DataType | None]) -> pa.Array:
    import pyarrow as pa

    try:
        array = pa.array(values, arrow_type())
    except _UNFIT:
        if (texts := _as_json(values)) is None:
            _refuse_tuples(values)
            raise
        return texts
    kept = array.to_pylist()
    if _same(values, kept, exactly=True):
        return array
    if (texts := _as_json(values)) is not None:
        return texts
    if _same(values, kept, exactly=False):
        return array
    _refuse_tuples(values)
    raise ValueError("its values would come back changed, as they differ in their types or keys")


def python_column(values: list[Any]) -> pa.Array:
    import pyarrow as pa

    kinds = set(map(type, values))
    if kinds == {str}:
        return pa.array(values, pa.large_string())
    if kinds == {bytes}:
        return pa.array(values, pa.large_binary())
    return _stored(values, lambda: None)


def _values_of(chunk: pa.Array) -> list[Any]:
    values: list[Any] = chunk.to_pylist()
    return [text and json.loads(text) for text in values] if is_json(chunk.type) else values


def in_one_type(chunks: list[pa.Array]) -> pa.ChunkedArray:
    "A file's column, from those of its batches, whose types were inferred for each."
    import pyarrow as pa

    kinds = list(dict.fromkeys(chunk.type for chunk in chunks))
    if len(kinds) == 1:
        return pa.chunked_array(chunks)

    def joint_type() -> pa.DataType:
        if any(map(is_json, kinds)):
            raise ValueError("its values differ in their types or keys")
        schemas = [pa.schema({"values": kind}) for kind in kinds]
        return pa.unify_schemas(schemas, promote_options="permissive")[0].type

    same = [_stored(_values_of(chunk), joint_type) for chunk in chunks]
    if any(is_json(chunk.type) for chunk in same):
        same = [each if is_json(each.type) else _as_json(each.to_pylist()) for each in same]
    if any(chunk is None for chunk in same):
        raise ValueError("its values differ in their types or keys")
    return pa.chunked_array(same)


class PythonReader(ColumnReader):
    "Reads a column that some files hold as JSON."

    def take(self, chunk: Array, position: Array) -> Any:
        values = [
            _values_of(self.chunks[c].slice(i, 1))[0]
            for c, i in zip(chunk.tolist(), position.tolist())
        ]
        return Column(values, as_list=True)
