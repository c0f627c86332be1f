"""The weights of a mixture, as they change in the course of a run."""

from __future__ import annotations

import zlib
from bisect import bisect_right
from typing import cast

import numpy as np

from jax_dataloader._base.checks import Array
from jax_dataloader._base.tasks import Lane


class Schedule:
    "Weights for each stage, and the mixture's row at which each stage starts."

    def __init__(self, firsts: list[int], weights: Array, rounded: bool = False) -> None:
        # Rounded, so that 70/30 and 0.7/0.3 are the same to the last bit.
        shares = weights if rounded else weights / weights.sum(1, keepdims=True)
        self.firsts = firsts
        self.shares = np.array([[float(f"{share:.12g}") for share in stage] for stage in shares])
        self.digests = []  # of each stage, with those before it
        crc = 0
        for stage in zip(firsts, self.shares.tolist()):
            crc = zlib.crc32(repr(stage).encode(), crc)
            self.digests.append(crc)

    def only(self, source: int) -> Schedule:
        "One that draws a single source of the same mixture."
        return Schedule([0], np.eye(self.shares.shape[1])[[source]])

    def shares_at(self, row: int) -> Array:
        return cast(Array, self.shares[bisect_right(self.firsts, row) - 1])

    def digest(self, count: int, lane: Lane) -> int:
        "Of the stages that a lane has begun after `count` draws, and always of the first."
        return self.digests[max(0, bisect_right(self.firsts, (count - 1) * lane.total) - 1)]
