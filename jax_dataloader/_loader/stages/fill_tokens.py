"""Filler rows of tokens, from which nothing is learnt.

Other data is filled after the `collate_fn`. Tokens are filled before it, so that the filler's targets
are `ignore_index` whatever that function makes of them.
"""

from __future__ import annotations

from typing import Any

import numpy as np

from jax_dataloader._columns.columns import Column, as_columns, convert, unstack
from jax_dataloader._columns.joining import take_rows
from jax_dataloader._loader.stages.base import Stage, Work
from jax_dataloader._loader.stages.fill import Fill


class FillTokens(Stage):
    name = "collate"

    def __init__(
        self,
        fill: Fill,
        ignore_index: int | None,  # `None` if the rows have no targets until they are collated
    ) -> None:
        self.fill = fill
        self.ignore_index = ignore_index

    def __call__(self, work: Work) -> Work:
        size = self.fill.full_size(work)
        left_out = not work.count and work.skipped and not self.fill.keeps_steps
        if size == work.count or left_out:
            return work
        form = self.fill.read.want.form
        data = work.data if work.count else self.fill.one_row(work).data
        columns = as_columns(data)
        columns = take_rows(columns, np.arange(size) % max(work.count, 1), copy=True)
        if self.ignore_index is not None:
            self._ignore_targets(columns, work.count, self.ignore_index)
        work.data = convert(columns, form)
        work.size = size
        return work

    @staticmethod
    def _ignore_targets(columns: Any, first: int, ignore_index: int) -> None:
        "In place, from the row `first` on."
        samples = columns.values[first:] if isinstance(columns, Column) else []
        for fields in samples:
            if isinstance(fields, dict) and "targets" in fields:
                fields["targets"] = np.full_like(fields["targets"], ignore_index)
        if isinstance(columns, dict) and "targets" in columns:
            for row in unstack(columns["targets"])[first:]:
                row[...] = ignore_index
