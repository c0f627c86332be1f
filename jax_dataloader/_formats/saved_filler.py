"""A save of packed rows keeps their filler in its metadata, as the steps after the packing made it."""

from __future__ import annotations

import base64
import zlib
from collections.abc import Callable, Mapping
from typing import Any

from jax_dataloader._base.failures import Misuse
from jax_dataloader._formats.saves.encode import Encode
from jax_dataloader._formats.saves.layout import Layout
from jax_dataloader._sources.base import Source, Want
from jax_dataloader._sources.filler import read_filler
from jax_dataloader._sources.held import Columns
from jax_dataloader._sources.skipping import Unreadable
from jax_dataloader._sources.traits import PURE


def _text(data: Any) -> str:
    return base64.b64encode(zlib.compress(data)).decode()


def encode_filler(filler: Source) -> dict[str, Any]:
    "If a step refuses the filler, the rows are saved all the same, but can't be filled."
    try:
        batch, layout = Encode().apply(read_filler(filler, Want("columns"), 1))
    except Exception as error:
        return {"error": repr(error)}
    data = {"schema": _text(batch.schema.serialize()), "row": _text(batch.serialize())}
    return layout.to_json() | data


def decode_filler(
    saved: Mapping[str, Any],
    columns: list[str] | None,
    rows_of: Callable[[list[Any], Layout], Source],  # Reads record batches
) -> Source:
    import pyarrow as pa

    if "error" in saved:
        error = Misuse(
            f"The save has no filler row, as a step after the packing raised {saved['error']} on "
            "one. Mend that step, and save again."
        )
        return Unreadable(error, 1, PURE)
    schema, row = (
        pa.py_buffer(zlib.decompress(base64.b64decode(saved[key]))) for key in ("schema", "row")
    )
    layout = Layout.from_json(saved)
    if columns:
        layout = Layout({name: layout.structure[name] for name in columns}, layout.fields)
    batch = pa.ipc.read_record_batch(row, pa.ipc.read_schema(schema))
    return Columns(read_filler(rows_of([batch], layout), Want("columns"), 1), 1)
