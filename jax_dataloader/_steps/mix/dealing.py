"""Which source each draw of a mixture goes to: evenly, and in constant time at any draw.

The sources are the leaves of a binary tree. Each node sends its draws to its two children in the
ratio of their weights, as a line is drawn on a grid: after `n` draws the lighter child has had
`floor(phase + n * share)`. A node is never a whole draw off, so a source stays within a few draws
of its share. A new stage of a schedule starts from the phases that the last one left, and each lane
has another phase, so that lanes don't draw in step.

With the weights A 1/2, B 1/4 and C 1/4, the root parts (A, B) from C in the ratio 3 to 1, and the
node under it parts A from B in the ratio 2 to 1:

    draw             0  1  2  3  4  5  6  7
    sent to C        .  x  .  .  .  x  .  .     when floor(0.5 + n / 4) goes up
    of the rest, B   .     x  .  .     x  .     when floor(0.5 + n / 3) goes up
    source           A  C  B  A  A  C  B  A
"""

from __future__ import annotations

import numpy as np

from jax_dataloader._base.checks import Array
from jax_dataloader._base.tasks import Lane
from jax_dataloader._streams.schedule import Schedule

_ALMOST_ONE = 1 - 2.0**-16


class Dealer:
    "Deals one lane's draws."

    def __init__(self, schedule: Schedule, lane: Lane) -> None:
        stages, self.sources = schedule.shares.shape
        self.depth = (self.sources - 1).bit_length()
        self.starts = np.array([-(-first // lane.total) for first in schedule.firsts])
        # Node 1 is the root, node n has the children 2n and 2n + 1, and the leaves start at `width`.
        width = self.width = 1 << self.depth
        weights = np.zeros((stages, 2 * width))
        weights[:, width : width + self.sources] = schedule.shares
        for level in reversed(range(self.depth)):
            below = weights[:, 2 << level : 4 << level]
            weights[:, 1 << level : 2 << level] = below[:, ::2] + below[:, 1::2]
        left = weights[:, ::2]
        right = weights[:, 1::2]
        self.right_is_light = right < left
        self.share = np.minimum(left, right) / np.maximum(left + right, 1e-300)
        self.phase = np.zeros((stages, width))
        self.before = np.zeros((stages, width), np.int64)
        phase = np.full(width, (lane.number + 0.5) / lane.total)  # of the left child
        for stage, flipped in enumerate(self.right_is_light):
            self.phase[stage] = np.where(flipped, 1 - phase, phase).clip(0, _ALMOST_ONE)
            if stage + 1 < stages:
                counts = self._counts(stage, int(self.starts[stage + 1] - self.starts[stage]))
                self.before[stage + 1] = self.before[stage] + counts[width:]
                phase = (self.phase[stage] + counts[:width] * self.share[stage]) % 1
                phase = np.where(flipped, 1 - phase, phase)

    def _counts(self, stage: int, draws: int) -> Array:
        "How many of a stage's first draws pass through each node."
        counts = np.zeros(2 * self.width, np.int64)
        counts[1] = draws
        for level in range(self.depth):
            nodes = np.arange(1 << level, 2 << level)
            reached = self.phase[stage, nodes] + counts[nodes] * self.share[stage, nodes]
            light = reached.astype(np.int64)
            heavy = counts[nodes] - light
            counts[2 * nodes] = np.where(self.right_is_light[stage, nodes], heavy, light)
            counts[2 * nodes + 1] = counts[nodes] - counts[2 * nodes]
        return counts

    def counts(self, draws: int) -> list[int]:
        "How many of the first draws each source gets."
        stage = int(self.starts.searchsorted(draws, "right")) - 1
        in_stage = self._counts(stage, draws - int(self.starts[stage]))
        counts = self.before[stage] + in_stage[self.width :]
        return list(counts[: self.sources].tolist())

    def deal(self, draws: Array) -> tuple[Array, Array]:
        "Each draw's source, and how many draws that source has had before it."
        stage = self.starts.searchsorted(draws, "right") - 1
        count = draws - self.starts.take(stage)
        nodes = np.ones_like(draws)
        offset = stage * self.width
        for _ in range(self.depth):
            at = offset + nodes
            phase = self.phase.take(at)
            share = self.share.take(at)
            had = (phase + count * share).astype(np.int64)
            light = (phase + (count + 1) * share).astype(np.int64) > had
            count = np.where(light, had, count - had)
            nodes = 2 * nodes + (light == self.right_is_light.take(at))
        nodes -= self.width
        return nodes, count + self.before.take(offset + nodes)
