"""Shuffle rows that can be read only in order."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np

from jax_dataloader._base.permute import hash_key
from jax_dataloader._streams.block import Block, rebatch


def shuffled(blocks: Iterator[Block], buffer: int, seed: int, epoch: int) -> Iterator[Block]:
    """Whenever the buffer is full, let a random quarter of it go. The order depends on row counts
    alone."""
    random = np.random.RandomState(hash_key(seed, epoch, "buffer"))
    step = -(-buffer // 4)
    held: list[Block] = []
    for block in rebatch(blocks, step):
        held.append(block)
        count = sum(block.size for block in held)
        if count + step > buffer:
            full = Block.join(held).merged()
            order = random.permutation(count)
            held = [full.take(order[step:]).compact()]
            yield full.take(order[:step])
            del full
    if count := sum(block.size for block in held):
        yield Block.join(held).merged().take(random.permutation(count))
