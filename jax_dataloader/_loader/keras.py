"""A loader as the data of Keras 3's `fit`, `evaluate` and `predict`.

Keras's public forms won't do. A generator gives one epoch, and a `PyDataset` needs batches by number.
So this is one of its private `DataAdapter`s, which it takes as they are. `tests/chains/test_keras.py`
fails if that changes.
"""

from __future__ import annotations

import sys
from collections.abc import Iterator
from importlib import import_module
from typing import Any

from keras.src.trainers.data_adapters import data_adapter_utils
from keras.src.trainers.data_adapters.data_adapter import DataAdapter

from jax_dataloader._loader.base import BaseDataLoader
from jax_dataloader.batch import Batch


def _for_keras(batch: Any) -> Any:
    "Filler rows get the weight 0."
    if not isinstance(batch, Batch):
        return batch
    if batch.label is None:
        return (batch.data,)
    return batch.data, batch.label, batch.mask.astype("float32")


class KerasData(DataAdapter):  # type: ignore[misc]
    batch_size = has_partial_batch = partial_batch_size = None

    def __init__(self, loader: BaseDataLoader) -> None:
        self.loader = loader

    @property
    def num_batches(self) -> int | None:
        try:
            return len(self.loader)
        except TypeError:
            return None

    def on_epoch_begin(self) -> None:
        "Keras would cut each epoch to the length of the first, though a filter's may be longer."
        epochs = sys._getframe(1).f_locals.get("self")
        if hasattr(epochs, "_num_batches") and not getattr(epochs, "steps_per_epoch", None):
            vars(epochs)["_num_batches"] = self.num_batches

    def get_numpy_iterator(self) -> Iterator[Any]:
        "To build a model, Keras looks at one batch, or on an accelerator at two. That is no epoch."
        length = self.num_batches
        state = self.loader.state_dict()
        count = 0
        try:
            for batch in self.loader:
                count += 1
                yield _for_keras(batch)
        except GeneratorExit:
            if count == 2 != length:
                self.loader.load_state_dict(state)
            raise

    def get_jax_iterator(self, super_batch: int | None = None) -> Iterator[Any]:
        batches: Iterator[Any] = data_adapter_utils.get_jax_iterator(self.get_numpy_iterator())
        if super_batch:
            stack = import_module("jax.numpy").stack
            batches = data_adapter_utils.super_batch_iterator(batches, super_batch, stack_fn=stack)
        return batches
