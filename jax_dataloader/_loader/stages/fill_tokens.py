"""Filler rows of tokens, from which nothing is learnt.

Other data is filled after the `collate_fn`. Tokens are filled before it, so that the filler has no
targets whatever that function makes of them. Packed rows bring their own filler. Documents that the
collate will shift are copied, and it is told which rows are the copies.
"""

from __future__ import annotations

from typing import Any, cast

import numpy as np

from jax_dataloader._base.tasks import Task
from jax_dataloader._columns.columns import as_columns, convert
from jax_dataloader._columns.joining import take_rows
from jax_dataloader._loader.stages.base import Stage, Work
from jax_dataloader._loader.stages.fill import Fill
from jax_dataloader._sources.base import Source
from jax_dataloader._sources.filler import read_filler
from jax_dataloader._sources.views import join_reads
from jax_dataloader._streams.block import Block


class FillTokens(Stage):
    name = "collate"

    def __init__(self, fill: Fill, filler: Source | None) -> None:
        self.fill = fill
        self.is_packed = filler is not None
        self.filler = filler

    def __getstate__(self) -> dict[str, object]:
        return vars(self) if self.fill.read.source else {**vars(self), "filler": None}

    def with_filler(self, task: Task) -> Task:
        """A stream's filler takes its shape while the stream is read, after the workers have got this
        stage. So it goes with each task that may need it, as its probe."""
        read = self.fill.read
        pads = self.fill.pad_batches
        is_full = not pads or (pads is True and task.rows.size == task.extent.limit)
        if self.filler is None or read.source or (is_full and not read.skip):
            return task
        probe = Block.of(self.filler, np.zeros(1, np.int64))
        return task._replace(extent=task.extent._replace(probe=probe))

    def _copies(self, work: Work, size: int) -> Any:
        data = work.data if work.count else self.fill.one_row(work).data
        columns = take_rows(as_columns(data), np.arange(size) % max(work.count, 1), copy=True)
        return convert(columns, self.fill.read.want.form)

    def _padded(self, work: Work, size: int) -> Any:
        want = self.fill.read.want
        task = work.task
        filler = cast(Source, self.filler if self.fill.read.source else task.extent.probe)
        added = read_filler(filler, want, size - work.count, task.seed, task.epoch)
        if not work.count:
            return added
        if want.form == "samples":
            return work.data[: work.count] + added
        real = take_rows(as_columns(work.data), np.arange(work.count))
        return join_reads([real, as_columns(added)], want)

    def __call__(self, work: Work) -> Work:
        size = self.fill.full_size(work)
        left_out = not work.count and work.skipped and not self.fill.keeps_steps
        if size == work.count or left_out:
            return work
        work.data = self._padded(work, size) if self.is_packed else self._copies(work, size)
        work.size = size
        return work
