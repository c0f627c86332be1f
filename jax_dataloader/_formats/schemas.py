"""The one type in which a column of several Arrow or Parquet files is read."""

from __future__ import annotations

import hashlib
from typing import TYPE_CHECKING

from jax_dataloader._sources.arrow import plain_column

if TYPE_CHECKING:
    import pyarrow as pa

_UTC = ("UTC", "Etc/UTC", "+00:00")


class _Mismatch(Exception):
    "Two types give different values."


def signature(field: pa.Field) -> str:
    "Equal only for fields of one type, whichever extension types have been imported."
    import pyarrow as pa

    name = str(field.type)
    if "<" not in name and b"ARROW:extension:name" not in (field.metadata or ()):
        return name
    return hashlib.sha256(pa.schema([field]).serialize()).hexdigest()[:16]


def describe(kind: pa.DataType) -> str:
    "Hugging Face's arrays have one name for all shapes and dtypes."
    if hasattr(kind, "__arrow_ext_serialize__"):
        return f"{kind} of {kind.__arrow_ext_serialize__().decode(errors='replace')}"
    return str(kind)


def conformed(column: pa.Array, kind: pa.DataType) -> pa.Array:
    "Views go first, since pyarrow can't decode a dictionary of them."
    return column if column.type == kind else plain_column(column).cast(kind)


def _of_values(kind: pa.DataType) -> pa.DataType:
    "Without what makes no difference to a batch, such as codes and the width of offsets."
    import pyarrow as pa

    if pa.types.is_dictionary(kind):
        return _of_values(kind.value_type)
    if kind in (pa.string(), pa.string_view()) or isinstance(kind, pa.JsonType):
        return pa.large_string()
    if kind in (pa.binary(), pa.binary_view()):
        return pa.large_binary()
    if pa.types.is_timestamp(kind) and kind.tz in _UTC:
        return pa.timestamp(kind.unit, "UTC")
    return pa.large_list(kind.value_type) if pa.types.is_list(kind) else kind


def _common_nested(a: pa.DataType, b: pa.DataType) -> pa.DataType | None:
    "Of two types of one class."
    import pyarrow as pa

    if pa.types.is_large_list(a):
        return pa.large_list(common_type(a.value_type, b.value_type))
    if pa.types.is_fixed_size_list(a) and a.list_size == b.list_size:
        return pa.list_(common_type(a.value_type, b.value_type), a.list_size)
    if pa.types.is_map(a):
        return pa.map_(common_type(a.key_type, b.key_type), common_type(a.item_type, b.item_type))
    if pa.types.is_struct(a) and sorted(f.name for f in a) == sorted(f.name for f in b):
        return pa.struct([(f.name, common_type(f.type, b.field(f.name).type)) for f in a])
    return None


def common_type(a: pa.DataType, b: pa.DataType) -> pa.DataType:
    "`null` fits any type: it is that of a column with no values, and of lists that are all empty."
    import pyarrow as pa

    a, b = _of_values(a), _of_values(b)
    if pa.types.is_null(a) or pa.types.is_null(b):
        other = b if pa.types.is_null(a) else a
        return other if pa.types.is_null(other) else common_type(other, other)
    if a.id == b.id and (nested := _common_nested(a, b)) is not None:
        return nested
    if a != b or (hasattr(a, "__arrow_ext_serialize__") and describe(a) != describe(b)):
        raise _Mismatch
    return a


def fits(kind: pa.DataType, other: pa.DataType) -> bool:
    "Whether a column can be read beside one of the `other` type. Older pyarrows have fewer casts."
    import pyarrow as pa

    try:
        conformed(pa.nulls(0, kind), common_type(other, kind))
    except (_Mismatch, pa.ArrowException):
        return False
    return True
