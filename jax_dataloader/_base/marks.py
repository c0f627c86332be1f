"""Where streams stand, in the form that a state saves."""

from __future__ import annotations

from typing import Any, NotRequired, TypedDict


class Mark(TypedDict, total=False):
    "Where a cursor stands. On a counted stream it has only the first two keys."

    count: int  # rows taken in all
    weights: int  # `weights_so_far`, if there is a mixture
    token: Any  # the checkpoint of the current block, whose type only its stream knows
    rows: int  # that block's size
    skip: int | None  # the rows taken of it; `None` for all
    check: int | None  # the checksum of those, if it is known


class StreamState(TypedDict):
    "Where a shard's lanes stand, in data that isn't counted."

    row: int  # the rows of the global batches so far
    lanes: dict[str, Mark]  # by number
    since: NotRequired[int]  # the row at which the length of packed rows changed
