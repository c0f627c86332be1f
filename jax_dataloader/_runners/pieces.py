"""Cut a batch, so that many workers can make it.

A batch is cut into *pieces* of about the square root of its size, and a worker process seeds its
generators for each. That depends on the size alone. A worker takes a *share*: one piece, or where
there are few workers several in a row, which changes no value.

    batch size     4    64    256    1,024
    pieces         2     8     16       32
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, Protocol, TypeAlias

import numpy as np

from jax_dataloader._base.checks import Array
from jax_dataloader._base.tasks import Task

# From a field's number, and its shape and dtype in the whole batch: that array, if there is one.
Room: TypeAlias = "Callable[[int, tuple[int, ...], np.dtype[Any]], Array | None]"
Adjoin: TypeAlias = "Callable[[list[Array]], Array | None]"  # as one array, if that needs no copy


class Cutter(Protocol):
    "Does a job's first stage in parts."

    runs_code: bool  # reading runs the user's code
    in_place: bool  # the later stages keep nothing that they get

    def fits(self, task: Task) -> bool: ...

    def read(self, task: Task, rows: range) -> Any:
        "A part: the rows at these places of the task."

    def placed(self, task: Task, parts: list[Any], room: Room) -> Any:
        "Neighbouring parts as one, with its arrays where the batch will have them."

    def join(self, task: Task, parts: list[Any], adjoin: Adjoin | None) -> Any:
        "What the stage would have given for the whole task."


def piece_rows(size: int) -> int:
    "The least power of two whose square is at least `size`."
    return 1 << ((max(size, 1) - 1).bit_length() + 1) // 2


def count_pieces(size: int) -> int:
    return -(-size // piece_rows(size))


def share_of(size: int, share: int, shares: int) -> range:
    "The places of a share's rows."
    start, stop = (count_pieces(size) * n // shares * piece_rows(size) for n in (share, share + 1))
    return range(start, min(stop, size))
