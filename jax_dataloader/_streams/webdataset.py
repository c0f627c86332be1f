"""Warn of a pipeline that would give each shard another order.

Without `presplit`, every shard must read the same rows in the same order. A WebDataset pipeline
shows in its stages whether it would.
"""

from __future__ import annotations

import re
import warnings
from typing import Any

from jax_dataloader._base.checks import is_a
from jax_dataloader._streams.adapters import Adapter


class WebStream(Adapter):
    def check_shards(self) -> None:
        def varies(stage: Any) -> bool:
            name = getattr(getattr(stage, "f", stage), "__name__", type(stage).__name__)
            switched_off = getattr(stage, "args", ())[:1] == (0,)
            return bool(re.search("shuffle|Resampled|split_by_node", name)) and not switched_off

        if any(map(varies, self.iterable.pipeline)):
            warnings.warn(
                "Every shard reads the whole WebDataset and keeps its slice, but this one shuffles "
                "or splits itself. Unless all hosts get the same order, rows are lost. Pass "
                "presplit='hosts' with a nodesplitter, or leave the shuffling to the loader.",
                stacklevel=2,
            )


def open_webdataset(dataset: object) -> Adapter | None:
    return WebStream(dataset) if is_a(dataset, "webdataset", "DataPipeline") else None
