"""Read a Ray dataset through its own batch iterator.

`tests/streams/test_streams.py` runs this adapter against a local Ray. It uses the private argument
`_deep_copy`.
"""

from __future__ import annotations

from typing import Any

from jax_dataloader._adapters.base import Adapter, Reading
from jax_dataloader._base.checks import is_a
from jax_dataloader._sources.arrow import Table
from jax_dataloader._streams.base import Run


class RayStream(Adapter):
    stacked = on_a_copy = True

    def read(self, iterable: Any, run: Run, size: int, state: Any) -> Reading:
        ordered = type(iterable).copy(iterable, _deep_copy=True)  # the user's keeps its own options
        ordered.context.execution_options.preserve_order = True
        return map(Table, ordered.iter_batches(batch_size=size, batch_format="pyarrow")), None


def open_ray(dataset: object) -> Adapter | None:
    return RayStream(dataset) if is_a(dataset, "ray.data", "Dataset") else None
