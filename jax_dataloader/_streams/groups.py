"""Keep the rows that `flat_map(together=True)` gives for one input next to each other.

Each row of a block has its group's number, which is its input's position plus 1. Other rows have 0.
A later `flat_map` passes an input's number on to its rows.
"""

from __future__ import annotations

import numpy as np

from jax_dataloader._base.checks import Array
from jax_dataloader._base.permute import permutation
from jax_dataloader._streams.base import Blocks, Run, Stream, StreamStep
from jax_dataloader._streams.block import BUCKET, Block
from jax_dataloader._streams.cursor import Cursor

GROUP = BUCKET  # buckets refuse groups, so one column serves both


def parted(cause: str, fix: str) -> ValueError:
    return ValueError(f"{cause} would part the rows that flat_map keeps together. {fix}")


class _RefusedForPacking(StreamStep[object]):
    "It refuses only when it is read, since a state from before groups were kept may be loaded first."

    def open(self, run: Run, size: int, state: object) -> Blocks[None]:
        raise parted("Packing", "Omit together, or join each group into one document with map.")


def for_packing(documents: Stream) -> Stream:
    return _RefusedForPacking(documents) if documents.traits.together else documents


def shuffled_rows(window: Block, key: Array) -> Block:
    return window.take(permutation(window.size, key)(np.arange(window.size)))


def shuffled_groups(window: Block, key: Array, follows: bool, goes_on: bool) -> Block:
    """The groups in another order. If the window `follows` another, its first group may have begun
    there, and stays first. If the data `goes_on`, so may its last group, which stays last."""
    if not window.size:
        return window
    numbers = np.append(0, np.diff(window.table[:, GROUP]) != 0).cumsum()
    count = int(numbers[-1]) + 1
    ranks = permutation(count, key)(np.arange(count))
    if follows:
        ranks[0] = -1
    if goes_on:
        ranks[-1] = count
    return window.take(ranks[numbers].argsort(kind="stable"))


def check_whole(taken: Block, cursor: Cursor) -> None:
    "A lane's part of a batch must end with a group, since another lane's rows follow it."
    if not (taken.size and cursor.has_rows()):
        return
    if 0 != taken.table[-1, GROUP] == cursor.rest().table[0, GROUP]:
        raise parted(
            f"Lanes that each give {taken.size} rows of a batch",
            "Make that a multiple of a group's rows, or omit num_lanes and presplit.",
        )
