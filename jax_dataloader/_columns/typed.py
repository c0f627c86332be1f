"""Lists that remember their column's type, which an empty list of Python's can't show.

A per-sample function gets a row of boxes as a list of lists. If it passes that list on, the batch
has the column's dtype and inner axes, even where no row has a box.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable
from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np

from jax_dataloader._base.checks import Array

if TYPE_CHECKING:
    import pyarrow as pa


class TypedList(list[Any]):
    "`empty` is its column's array of no items."

    def __init__(self, items: Iterable[Any] = (), empty: Array | None = None) -> None:
        super().__init__(items)
        self.empty = empty

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Array:
        "Items that were changed in place keep their values, in the dtype that those need."
        array = np.array(list(self), dtype)
        if self.empty is None:
            return array
        if not self:
            return np.array(self.empty, dtype)
        if dtype is not None or array.dtype.kind not in self.empty.dtype.kind.replace("u", "i"):
            return array
        with np.errstate(over="ignore"):
            stored = array.astype(self.empty.dtype)
        return stored if np.array_equal(stored, array, equal_nan=True) else array


def _typed(empty: Array, value: Any) -> Any:
    return value if value is None else TypedList(value, empty)


def _typed_if_empty(value: Any) -> Any:
    "Python's floats stack as float64."
    return TypedList((), np.empty(0)) if value == [] else value


def _of_struct(fields: dict[str, Callable[[Any], Any]], value: Any) -> Any:
    return value and value | {name: typed(value[name]) for name, typed in fields.items()}


def _as_tensor(kind: pa.FixedShapeTensorType, value: Any) -> Any:
    "Arrow gives a tensor as the flat list that stores it."
    if value is None:
        return None
    array = np.array(value, object if None in value else kind.value_type.to_pandas_dtype())
    return array.reshape(kind.shape).transpose(kind.permutation or range(len(kind.shape)))


def _is_tensor(kind: pa.DataType) -> bool:
    return getattr(kind, "extension_name", None) == "arrow.fixed_shape_tensor"


def _typing(kind: pa.DataType) -> Callable[[Any], Any] | None:
    import pyarrow as pa

    if _is_tensor(kind):
        return partial(_as_tensor, kind)
    if pa.types.is_struct(kind):
        fields = {field.name: typed for field in kind if (typed := _typing(field.type))}
        return partial(_of_struct, fields) if fields else None
    if not (pa.types.is_list(kind) or pa.types.is_large_list(kind)):
        return None
    item = kind.value_type
    if pa.types.is_floating(item):
        return _typed_if_empty
    shape = [0]
    while pa.types.is_fixed_size_list(item):
        shape.append(item.list_size)
        item = item.value_type
    if len(shape) == 1 or not (pa.types.is_floating(item) or pa.types.is_integer(item)):
        return None
    return partial(_typed, np.empty(shape, item.to_pandas_dtype()))


def with_types(values: list[Any], kind: pa.DataType) -> list[Any]:
    "The Python values of an Arrow column of this type."
    typed = _typing(kind) if kind.num_fields or _is_tensor(kind) else None
    return values if typed is None else list(map(typed, values))
