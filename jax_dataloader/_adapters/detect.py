"""Which adapter reads a dataset?

Each kind has a function that returns its adapter, or `None` for other data. The first that answers
is used.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from jax_dataloader._adapters.base import Adapter, open_iterable
from jax_dataloader._adapters.huggingface import open_hugging_face_stream
from jax_dataloader._adapters.ray import open_ray
from jax_dataloader._adapters.tensorflow import open_tf_data
from jax_dataloader._adapters.wrappers import open_wrapper

ADAPTERS: list[Callable[[Any], Adapter | None]] = [
    open_tf_data,
    open_hugging_face_stream,
    open_ray,
    lambda dataset: open_wrapper(dataset, open_adapter),
    open_iterable,
]


def open_adapter(dataset: Any) -> Adapter | None:
    for open_kind in ADAPTERS:
        if (adapter := open_kind(dataset)) is not None:
            return adapter
    return None
