"""Say which rows a batch holds."""

from __future__ import annotations

import numpy as np

from jax_dataloader._base.checks import Array
from jax_dataloader._loader.stages.base import Stage, Work
from jax_dataloader._loader.stages.flatten import with_pytrees
from jax_dataloader._plans.base import Plan
from jax_dataloader.batch import Batch, MixedBatch


class Describe(Stage):
    "Wraps the data in a `Batch` that says which rows it holds."

    name = "place"

    def __init__(self, plan: Plan, microbatches: int | None) -> None:
        self.plan = plan
        self.microbatches = microbatches
        self.kind = MixedBatch if plan.traits.mixed else Batch
        self.kind()  # registers it with JAX

    def _filled(self, values: Array, work: Work) -> Array:
        values = values.copy() if work.kept is None else values[work.kept]
        if work.size > work.count:
            values = np.append(values, np.full(work.size - work.count, -1, values.dtype))
        return values.reshape(self.microbatches, -1) if self.microbatches else values

    def __call__(self, work: Work) -> Work:
        data = work.data
        index, origin = self.plan.labels(work.task.rows)
        index = self._filled(index, work)
        if self.plan.source:
            real = index
        else:
            real = self._filled(np.zeros(work.task.rows.size, np.int8), work)
        work.data = batch = object.__new__(self.kind)  # a frozen dataclass is slow to build
        fields = vars(batch)
        if type(data) is tuple and len(data) == 2:
            fields["data"] = with_pytrees(data[0])
            fields["label"] = with_pytrees(data[1])
        else:
            fields["data"] = with_pytrees(data)
            fields["label"] = None
        fields["index"] = index if self.plan.traits.indexed else None
        fields["mask"] = real >= 0
        fields["bucket_key"] = work.task.extent.bucket_key
        if origin is not None:
            fields["source"] = self._filled(origin.astype(np.int32), work)
        return work
