"""A file's rows are held until it is full, since its header describes them all."""

from __future__ import annotations

import functools
import json
import operator
from collections.abc import Iterable, Iterator, Mapping
from typing import TYPE_CHECKING, BinaryIO

from jax_dataloader._columns.dtypes import named_dtype
from jax_dataloader._formats.saves.encode import Encoded
from jax_dataloader._formats.saves.layout import SAVE_KEY, Layout
from jax_dataloader._formats.saves.values import in_one_type, is_json

if TYPE_CHECKING:
    import pyarrow as pa


_BATCH_BYTES = 2 << 20


def merged(layouts: Iterable[Layout]) -> Layout:
    try:
        return functools.reduce(operator.or_, layouts)
    except ValueError as error:
        raise ValueError(f"Cannot save the dataset: {error}") from None


def large_integers(rows: Encoded) -> set[str]:
    "The fields with an integer that no float holds exactly."
    found = set()
    for name, field in rows.layout.fields.items():
        if field.dtype in ("int64", "uint64"):
            values = rows.batch[name]
            while hasattr(values, "offsets"):
                values = values.flatten()
            numbers = values.drop_null().to_numpy()
            if len(numbers) and max(int(numbers.max()), -int(numbers.min())) > 2**53:
                found.add(name)
    return found


def check_widening(layout: Layout, large: Iterable[str]) -> None:
    "All files are read in the types of their joint layout, which must round no integer."
    for name in large:
        field = layout.fields[name]
        if not field.python and named_dtype(field.dtype or "").kind not in "iu":
            raise ValueError(
                f"Cannot save field {name!r}: no dtype holds all its values exactly. Give it one "
                "dtype in all rows."
            )


def _table(pieces: list[Encoded], layout: Layout) -> pa.Table:
    import pyarrow as pa

    columns = {}
    for name, field in layout.fields.items():
        try:
            chunks, shapes = map(
                list, zip(*(layout.conform(piece.batch, name) for piece in pieces))
            )
            columns[name] = in_one_type(chunks)
        except (ValueError, TypeError, NotImplementedError) as error:
            raise TypeError(
                f"Cannot save field {name!r}: {error}. Give it one type in all rows."
            ) from error
        if field.flat:
            columns[f"{name}.shape"] = pa.chunked_array(shapes)
    return pa.table(columns)


def _batches(table: pa.Table) -> Iterator[pa.RecordBatch]:
    import pyarrow as pa

    size = max(1, _BATCH_BYTES * len(table) // max(table.nbytes, 1))
    for start in range(0, len(table), size):
        yield pa.concat_batches(table.slice(start, size).to_batches())


def _token_column(layout: Layout) -> str | None:
    if isinstance(layout.structure, dict):
        name = layout.structure.get("input_ids")
    else:
        name = layout.structure
    if not isinstance(name, str) or (field := layout.fields[name]).nulls or field.python:
        return None
    empty = field.dtype is None and field.shape == [0]
    if empty or (field.rank == 1 and named_dtype(field.dtype or "").kind in "iu"):
        return name
    return None


def write_part(sink: BinaryIO, pieces: list[Encoded], facts: Mapping[str, object]) -> None:
    "`facts` join the metadata."
    import pyarrow as pa

    layout = merged(piece.layout for piece in pieces) if pieces else Layout({}, {})
    table = _table(pieces, layout)
    tokens = _token_column(layout)
    counts = []
    ends = [0]
    runs = []
    for batch in _batches(table):
        message = batch.serialize()
        if tokens and len(values := pa.ipc.read_record_batch(message, table.schema)[tokens].values):
            runs.append([ends[-1] + values.buffers()[1].address - message.address, len(values)])
        counts.append(len(batch))
        ends.append(ends[-1] + message.size)
    metadata = {
        "format": 2 if any(map(is_json, table.schema.types)) else 1,  # the oldest that holds it
        **layout.to_json(),
        "counts": counts,
        "ends": ends[1:],
        **facts,
    }
    metadata["tokens"] = tokens and {"dtype": layout.fields[tokens].dtype, "runs": runs}
    with pa.ipc.new_file(
        sink, table.schema.with_metadata({SAVE_KEY: json.dumps(metadata)})
    ) as writer:
        for batch in _batches(table):
            writer.write_batch(batch)
