"""What a saved file says of its rows. nbs/stored.md has the format, which is a promise."""

from __future__ import annotations

import dataclasses
import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np

from jax_dataloader._columns.dtypes import named_dtype

if TYPE_CHECKING:
    import pyarrow as pa


SAVE_FORMAT = 2
SAVE_KEY = b"jax_dataloader"
SAVE_SUFFIX = ".jdl.arrow"
UNFINISHED = "UNFINISHED.save"  # the file that marks a folder while it is being written
ONE_STRUCTURE = (
    "Give all rows one structure in a map, or save a dict whose keys vary as text, with "
    "dataset.map(json.dumps, field=name)."
)


def part_name(number: int) -> str:
    return f"part-{number:05}{SAVE_SUFFIX}"


def part_number(name: str) -> int | None:
    found = re.fullmatch(rf"part-(\d+){re.escape(SAVE_SUFFIX)}", name)
    return int(found[1]) if found else None


def stored_dtype(dtype: np.dtype[Any]) -> np.dtype[Any]:
    return np.dtype(f"u{dtype.itemsize}") if dtype.type.__module__ == "ml_dtypes" else dtype


@dataclass(frozen=True)
class Field:
    "What is known of a column's values. Nothing is, of one that has only `None`."

    dtype: str | None = None  # of its numbers, if it has any
    rank: int | None = None  # the axes of a row, if it has numbers
    flat: bool = False  # it has a column of shapes
    shape: list[int] | None = None  # of every row, unless that `varies`
    varies: bool = False
    python: bool = False  # it holds text or other values that stay Python's
    nulls: bool = False
    arrays: bool = False  # beside its nulls, it was given NumPy's values and not Python's

    def _check_axes(self, other: Field) -> None:
        ranks = {field.rank for field in (self, other) if field.dtype}
        flat = {f.flat for f in (self, other) if f.shape is not None or f.varies or f.python}
        if len(ranks) > 1 or len(flat) > 1:
            raise ValueError(
                "its rows have different numbers of axes, or are arrays and lists in turn"
            )

    def _joint_dtype(self, other: Field) -> str | None:
        dtypes = [named_dtype(field.dtype) for field in (self, other) if field.dtype]
        viewed = any(stored_dtype(dtype) != dtype for dtype in dtypes)
        differ = self.python or other.python or len(set(dtypes)) > 1
        times_and_numbers = len({dtype.kind in "mM" for dtype in dtypes}) > 1
        if (viewed and differ) or times_and_numbers:
            raise ValueError(f"it has {dtypes[0]} values in some rows, and others in others")
        return str(np.result_type(*dtypes)) if dtypes else None

    def __or__(self, other: Field) -> Field:
        "Of the values of both."
        if self == other:
            return self
        self._check_axes(other)
        shapes = [field.shape for field in (self, other) if field.shape is not None]
        varies = self.varies or other.varies or shapes[:1] != shapes[-1:]
        return Field(
            dtype=self._joint_dtype(other),
            rank=self.rank if self.dtype else other.rank,
            flat=self.flat or other.flat,
            shape=shapes[0] if shapes and not varies else None,
            varies=varies,
            python=self.python or other.python,
            nulls=self.nulls or other.nulls,
            arrays=self.arrays or other.arrays,
        )

    def arrow_type(self) -> pa.DataType | None:
        "`None` unless it holds numbers."
        import pyarrow as pa

        if self.python or self.dtype is None:
            return None
        kind = pa.from_numpy_dtype(stored_dtype(named_dtype(self.dtype)))
        for _ in range(1 if self.flat else self.rank or 0):
            kind = pa.large_list(kind)
        return kind


def _to_json(node: Any) -> Any:
    if isinstance(node, dict):
        return {"dict": [[key, _to_json(value)] for key, value in node.items()]}
    return node if isinstance(node, str) else {type(node).__name__: list(map(_to_json, node))}


def _from_json(node: Any) -> Any:
    if isinstance(node, str):
        return node
    ((kind, items),) = node.items()
    if kind == "dict":
        return {key: _from_json(value) for key, value in items}
    return (tuple if kind == "tuple" else list)(map(_from_json, items))


@dataclass(frozen=True)
class Layout:
    structure: Any  # a row, with the name of a column in place of each leaf
    fields: dict[str, Field]

    def __or__(self, other: Layout) -> Layout:
        if self.structure != other.structure:
            raise ValueError(
                f"some rows have the fields {self.structure} and others {other.structure}. "
                + ONE_STRUCTURE
            )
        fields = {}
        for name, field in self.fields.items():
            try:
                fields[name] = field | other.fields[name]
            except ValueError as error:
                raise ValueError(f"field {name!r} has no one type: {error}.") from None
        return Layout(self.structure, fields)

    def to_json(self) -> dict[str, Any]:
        fields = {name: dataclasses.asdict(field) for name, field in self.fields.items()}
        return {"structure": _to_json(self.structure), "fields": fields}

    @classmethod
    def from_json(cls, saved: Mapping[str, Any]) -> Layout:
        return cls(
            _from_json(saved["structure"]), {k: Field(**v) for k, v in saved["fields"].items()}
        )

    def conform(self, batch: pa.RecordBatch, name: str) -> tuple[pa.Array, pa.Array | None]:
        "A column in the type of all the rows, and its shapes if it is flat."
        import pyarrow as pa

        column = batch[name]
        field = self.fields[name]
        shapes = f"{name}.shape"
        if (kind := field.arrow_type()) is not None and column.type != kind:
            column.validate(full=True)
            column = column.cast(kind)
        if not field.flat:
            return column, None
        has_shapes = shapes in batch.schema.names
        return column, batch[shapes] if has_shapes else pa.nulls(
            len(batch), pa.large_list(pa.int64())
        )
