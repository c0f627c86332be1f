"""Which rows each window has."""

from __future__ import annotations

from typing import cast

import numpy as np

from jax_dataloader._base.checks import Array


class Spans:
    size: int  # how many windows there are
    length: int

    def locate(self, windows: Array) -> tuple[Array, Array | None]:
        "Each window's rows; and if there is padding, which of them stand in for a row beyond an episode."
        raise NotImplementedError


class ListedSpans(Spans):
    def __init__(self, rows: Array, is_pad: Array | None) -> None:
        self.rows = rows
        self.is_pad = is_pad
        self.size, self.length = rows.shape

    def locate(self, windows: Array) -> tuple[Array, Array | None]:
        return self.rows[windows], None if self.is_pad is None else self.is_pad[windows]


class Episodes(Spans):
    "Windows that start afresh at each of the `bounds`, and never cross one."

    def __init__(
        self, bounds: Array, length: int, stride: int, pad: tuple[int, int] | None
    ) -> None:
        self.bounds = bounds
        self.length = length
        self.stride = stride
        self.pad = pad
        self.before = pad[0] if pad else 0
        rows = np.diff(bounds)
        self.counts = np.maximum(0, (rows + sum(pad or ()) - length) // stride + 1) * (rows > 0)
        self.firsts = np.append(0, self.counts.cumsum())  # each episode's first window
        self.size = int(self.firsts[-1])
        self.plain = len(rows) == 1 and not pad
        # By episode: where window 0 would start, if all windows were in it; its first row; its last.
        starts = bounds[:-1] - self.before - self.firsts[:-1] * stride
        self.table = np.stack([starts, bounds[:-1], bounds[1:] - 1])
        self.steps = np.arange(length)[:, None]

    def locate(self, windows: Array) -> tuple[Array, Array | None]:
        starts, firsts, lasts = self.table.take(self.firsts[1:].searchsorted(windows, "right"), 1)
        # With the windows along the last axis, NumPy's inner loops are long.
        rows = starts + windows * self.stride + self.steps
        if self.pad is None:
            return rows.T, None
        inside = np.maximum(rows, firsts)
        np.minimum(inside, lasts, out=inside)
        return inside.T, (inside != rows).T.copy()

    def starting_before(self, rows: Array) -> Array:
        "For each row, how many windows have a first row before it."
        episode = self.bounds[1:-1].searchsorted(rows, "right")
        within = rows - self.bounds[episode]
        counts = np.minimum(-(-(within + self.before) // self.stride), self.counts[episode])
        return cast(Array, self.firsts[episode] + counts * (within > 0))
